//! Turns image files into placeholder tokens and chunks, and caches those by content.

use std::sync::Arc;

use lru::LruCache;
use parking_lot::{Mutex, RwLock};

use super::EngineError;
use crate::backend::{ImagePart, ImageSpan, MAX_IMAGE_CACHE_BYTES, Projector, create_image_tokens};
use crate::image::{ImageSource, decode_image};
use crate::vocab::Token;

/// Tokens, and the chunks of the placeholder tokens among them.
#[derive(Clone, Default)]
pub struct MultimodalTokens {
    pub tokens: Vec<Token>,
    /// Ascending.
    pub images: Vec<ImageSpan>,
}

impl MultimodalTokens {
    pub fn append(&mut self, other: &Self) {
        let offset = self.tokens.len();
        self.images.extend(other.images.iter().map(|span| ImageSpan { start: offset + span.start, ..span.clone() }));
        self.tokens.extend(&other.tokens);
    }

    fn get_size_bytes(&self) -> usize {
        self.images.iter().map(|span| span.chunk.get_size_bytes()).sum()
    }
}

pub struct ImageProcessor {
    projector: RwLock<Option<Arc<dyn Projector>>>,
    cache: Mutex<LruCache<blake3::Hash, Arc<MultimodalTokens>>>,
}

impl Default for ImageProcessor {
    fn default() -> Self {
        Self { projector: RwLock::default(), cache: Mutex::new(LruCache::unbounded()) }
    }
}

impl ImageProcessor {
    pub fn set_projector(&self, projector: Option<Arc<dyn Projector>>) {
        *self.projector.write() = projector;
        self.clear_cache();
    }

    pub fn clear_cache(&self) {
        self.cache.lock().clear();
    }

    /// Returns the image's hash and tokens. `index` is the image's number in error messages.
    pub fn tokenize_image(
        &self,
        source: &ImageSource,
        index: usize,
    ) -> Result<(blake3::Hash, Arc<MultimodalTokens>), EngineError> {
        let to_error = |source| EngineError::Image { index, source };
        let projector = self.projector.read().clone().ok_or(EngineError::NoProjector)?;
        let bytes = source.read_bytes().map_err(to_error)?;
        // A cryptographic hash, so that one user's image cannot be made to collide with another's.
        let mut hasher = blake3::Hasher::new();
        let hash = hasher.update(&projector.get_fingerprint().to_le_bytes()).update(&bytes).finalize();

        // Holding the lock decodes an image once for concurrent requests, and bounds the memory of decoding.
        let mut cache = self.cache.lock();
        let image = cache.try_get_or_insert(hash, || {
            let parts = projector.tokenize_image(&decode_image(&bytes).map_err(to_error)?)?;
            Ok::<_, EngineError>(Arc::new(assemble_parts(parts, hasher.finalize_xof())))
        });
        let image = image?.clone();
        let mut size_bytes: usize = cache.iter().map(|(_, image)| image.get_size_bytes()).sum();
        while size_bytes > MAX_IMAGE_CACHE_BYTES && cache.len() > 1 {
            size_bytes = size_bytes.saturating_sub(cache.pop_lru().map_or(0, |(_, image)| image.get_size_bytes()));
        }
        Ok((hash, image))
    }
}

fn assemble_parts(parts: Vec<ImagePart>, mut hash_stream: blake3::OutputReader) -> MultimodalTokens {
    let mut image = MultimodalTokens::default();
    for part in parts {
        match part {
            ImagePart::Text(tokens) => image.tokens.extend(tokens),
            ImagePart::Chunk(chunk) => {
                let shape = chunk.get_shape();
                let mut hash_words = vec![0_u32; shape.token_count];
                hash_stream.fill(bytemuck::cast_slice_mut(&mut hash_words));
                image.images.push(ImageSpan { start: image.tokens.len(), chunk });
                image.tokens.extend(create_image_tokens(&hash_words, shape.position_count));
            }
        }
    }
    image
}
