//! Image input through llama.cpp's mtmd library.

mod chunk;
mod encoder;
mod projector;

pub use projector::LlamaProjectorLoader;
pub(super) use projector::measure_projector;
