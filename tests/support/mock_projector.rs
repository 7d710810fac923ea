//! A projector that gives an image one chunk per row of pixels, with one token per column.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use tramline::backend::{
    BackendError, ChunkShape, ImageChunk, ImagePart, Projector, ProjectorLoader, ProjectorOptions,
};
use tramline::error::SerializedError;
use tramline::image::RgbImage;

const MAX_NON_CAUSAL_TOKENS: usize = 100;

/// Gets the number of chunks that were encoded before.
type EncodeHook = dyn Fn(usize) -> Result<(), BackendError> + Send + Sync;

#[derive(Clone)]
pub struct MockProjector {
    pub is_causal: bool,
    pub on_encode: Arc<OnceLock<Box<EncodeHook>>>,
    encode_count: Arc<AtomicUsize>,
}

struct MockChunk {
    projector: MockProjector,
    token_count: usize,
    embeddings: OnceLock<Vec<f32>>,
}

impl MockProjector {
    pub fn new(is_causal: bool) -> Self {
        Self { is_causal, on_encode: Arc::default(), encode_count: Arc::default() }
    }

    pub fn count_encoded_chunks(&self) -> usize {
        self.encode_count.load(SeqCst)
    }
}

impl ProjectorLoader for MockProjector {
    fn load_projector(&self, _: &ProjectorOptions) -> Result<Arc<dyn Projector>, SerializedError> {
        Ok(Arc::new(self.clone()))
    }
}

impl Projector for MockProjector {
    fn get_fingerprint(&self) -> u64 {
        1
    }

    fn get_max_non_causal_tokens(&self) -> usize {
        if self.is_causal { 0 } else { MAX_NON_CAUSAL_TOKENS }
    }

    fn tokenize_image(&self, image: &RgbImage) -> Result<Vec<ImagePart>, BackendError> {
        let create_parts = |_| {
            let chunk =
                MockChunk { projector: self.clone(), token_count: image.width() as usize, embeddings: OnceLock::new() };
            [ImagePart::Text(vec![b'#'.into()]), ImagePart::Chunk(Arc::new(chunk))]
        };
        Ok((0..image.height()).flat_map(create_parts).collect())
    }
}

impl ImageChunk for MockChunk {
    fn get_shape(&self) -> ChunkShape {
        ChunkShape { token_count: self.token_count, position_count: 1, is_causal: self.projector.is_causal }
    }

    fn encode(&self, interrupt: &AtomicBool) -> Result<(), BackendError> {
        let encode_count = self.projector.encode_count.fetch_add(1, SeqCst);
        self.projector.on_encode.get().map_or(Ok(()), |hook| hook(encode_count))?;
        if interrupt.load(SeqCst) {
            return Err(BackendError::Interrupted);
        }
        self.embeddings.set(vec![0.0; self.token_count]).expect("a chunk is encoded once");
        Ok(())
    }

    fn get_embeddings(&self) -> Option<&[f32]> {
        self.embeddings.get().map(Vec::as_slice)
    }

    fn get_position(&self, first_position: usize, _: usize) -> [u32; 4] {
        [first_position as u32; 4]
    }

    fn get_size_bytes(&self) -> usize {
        self.token_count
    }
}
