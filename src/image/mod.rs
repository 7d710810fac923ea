//! Reads and decodes the images of a request.

mod decoder;
mod error;
mod source;

pub use decoder::{RgbImage, decode_image};
pub use error::ImageError;
pub use source::{AllowedDirectories, ImageSource};
