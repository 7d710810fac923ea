//! Decodes an image file to upright RGB pixels.

use std::io::Cursor;

pub use image::RgbImage;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, Rgba};

use super::ImageError;

/// Covers a 50-megapixel camera.
const MAX_PIXEL_COUNT: u64 = 64_000_000;
/// llama.cpp asserts a bound on each side.
const MAX_SIDE_LENGTH: u32 = 32_768;
/// Beyond this, a preprocessor may scale the short side to zero.
const MAX_ASPECT_RATIO: u32 = 200;

pub fn decode_image(bytes: &[u8]) -> Result<RgbImage, ImageError> {
    let to_error = |error: image::ImageError| ImageError::Invalid(error.to_string());
    let format = image::guess_format(bytes).map_err(to_error)?;
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder().map_err(to_error)?;
    check_dimensions(decoder.dimensions())?;
    if format == ImageFormat::Jpeg && !has_jpeg_end_marker(bytes) {
        return Err(ImageError::Invalid("the JPEG file is truncated".into()));
    }
    let orientation = decoder.orientation().map_err(to_error)?;
    let mut image = DynamicImage::from(remove_alpha(DynamicImage::from_decoder(decoder).map_err(to_error)?));
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

fn check_dimensions((width, height): (u32, u32)) -> Result<(), ImageError> {
    let limit = match (width.min(height), width.max(height)) {
        _ if u64::from(width) * u64::from(height) > MAX_PIXEL_COUNT => format!("{MAX_PIXEL_COUNT} in total"),
        (_, long) if long > MAX_SIDE_LENGTH => format!("{MAX_SIDE_LENGTH} on a side"),
        (short, long) if long > short * MAX_ASPECT_RATIO => format!("an aspect ratio of {MAX_ASPECT_RATIO}"),
        _ => return Ok(()),
    };
    Err(ImageError::TooManyPixels { width, height, limit })
}

/// The JPEG decoder fills the rest of a truncated file with gray. Segments are skipped by length, since an embedded
/// thumbnail has its own end marker.
fn has_jpeg_end_marker(mut bytes: &[u8]) -> bool {
    loop {
        bytes = match bytes {
            [0xFF, 0xD9, ..] => return true,
            [0xFF, 0xC0..=0xCF | 0xDA..=0xFE, high, low, ..] => {
                bytes.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, rest @ ..] => rest,
            [] => return false,
        }
    }
}

/// Composites on white. Transparent pixels are usually black, and would hide black text.
fn remove_alpha(image: DynamicImage) -> RgbImage {
    if !image.has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let Rgba([red, green, blue, alpha]) = image[(x, y)];
        Rgb([red, green, blue].map(|value| 255 - ((u16::from(255 - value) * u16::from(alpha) + 127) / 255) as u8))
    })
}
