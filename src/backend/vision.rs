//! What the engine requires of a vision encoder.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use serde::Deserialize;

use super::BackendError;
use crate::error::SerializedError;
use crate::image::RgbImage;
use crate::vocab::Token;

/// For the pixels and embeddings of cached images. The newest image is kept at any size.
pub const MAX_IMAGE_CACHE_BYTES: usize = 128 << 20;

#[derive(Debug, Clone, Default, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(default, deny_unknown_fields)]
pub struct ProjectorOptions {
    /// The projector's GGUF file, often named `mmproj`.
    pub path: PathBuf,
    /// False keeps the encoder on the CPU when the model is on a GPU.
    pub use_gpu: Option<bool>,
    /// Bounds on an image's resolution, in tokens, for the encoders that take several. Zero or less is the default.
    pub image_min_tokens: Option<i32>,
    pub image_max_tokens: Option<i32>,
}

pub trait ProjectorLoader: Send + Sync {
    fn load_projector(&self, options: &ProjectorOptions) -> Result<Arc<dyn Projector>, SerializedError>;
}

/// A vision encoder and its projection to the model's embeddings.
pub trait Projector: Send + Sync {
    /// Equal fingerprints give equal embeddings for an image.
    fn get_fingerprint(&self) -> u64;

    /// The maximum token count of a non-causal chunk, or zero if every chunk is causal.
    fn get_max_non_causal_tokens(&self) -> usize;

    /// Resizes and tiles the image, and adds the tokens that the model expects around the tiles. Encodes nothing.
    fn tokenize_image(&self, image: &RgbImage) -> Result<Vec<ImagePart>, BackendError>;
}

pub enum ImagePart {
    Text(Vec<Token>),
    Chunk(Arc<dyn ImageChunk>),
}

#[derive(Debug, Clone, Copy)]
pub struct ChunkShape {
    pub token_count: usize,
    pub position_count: usize,
    /// Otherwise its tokens attend to each other, and must be in one forward pass.
    pub is_causal: bool,
}

/// An image, or one tile of it: the unit that is encoded.
pub trait ImageChunk: Send + Sync {
    fn get_shape(&self) -> ChunkShape;

    /// Computes the embeddings, which the chunk then keeps instead of its pixels.
    fn encode(&self, interrupt: &AtomicBool) -> Result<(), BackendError>;

    /// One row per token. `None` until it is encoded.
    fn get_embeddings(&self) -> Option<&[f32]>;

    /// The M-RoPE position of the token at `index`, in llama.cpp's order of sections.
    fn get_position(&self, first_position: usize, index: usize) -> [u32; 4];

    fn get_size_bytes(&self) -> usize;
}

/// A chunk in a sequence, whose placeholder tokens begin at index `start`.
#[derive(Clone)]
pub struct ImageSpan {
    pub start: usize,
    pub chunk: Arc<dyn ImageChunk>,
}

impl ImageSpan {
    pub fn get_end(&self) -> usize {
        self.start + self.chunk.get_shape().token_count
    }
}
