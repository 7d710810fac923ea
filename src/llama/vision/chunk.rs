//! An mtmd image chunk as an `ImageChunk`.

use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};

use llama_cpp_sys_2::*;
use parking_lot::Mutex;

use super::encoder::Encoder;
use crate::backend::{BackendError, ChunkShape, ImageChunk};

/// 64x64 RGB pixels as floats, which is the most that a common encoder reduces to one token.
const MAX_PIXEL_BYTES_PER_TOKEN: usize = 64 * 64 * 3 * size_of::<f32>();

struct OwnedChunk(NonNull<mtmd_input_chunk>);

// SAFETY: a chunk is plain data, which is only read.
unsafe impl Send for OwnedChunk {}
// SAFETY: as above.
unsafe impl Sync for OwnedChunk {}

impl Drop for OwnedChunk {
    fn drop(&mut self) {
        // SAFETY: it is a copy that `self` owns.
        unsafe { mtmd_input_chunk_free(self.0.as_ptr()) }
    }
}

pub struct LlamaImageChunk {
    /// Weak, so that a cancelled background task does not keep the model alive.
    encoder: Weak<Encoder>,
    shape: ChunkShape,
    /// The chunk without its pixels, for its positions.
    metadata: OwnedChunk,
    /// `None` once it is encoded.
    pixels: Mutex<Option<OwnedChunk>>,
    embeddings: OnceLock<Vec<f32>>,
}

impl LlamaImageChunk {
    /// Copies `chunk`. `None` if that fails, or if it has no tokens.
    ///
    /// # Safety
    /// `chunk` is a live image chunk from `encoder`.
    pub unsafe fn new(encoder: &Arc<Encoder>, chunk: *const mtmd_input_chunk) -> Option<Self> {
        // SAFETY: guaranteed by the caller.
        unsafe {
            let shape = ChunkShape {
                token_count: Some(mtmd_input_chunk_get_n_tokens(chunk)).filter(|&count| count > 0)?,
                position_count: mtmd_input_chunk_get_n_pos(chunk) as usize,
                is_causal: !mtmd_decode_use_non_causal(encoder.raw.as_ptr(), chunk),
            };
            Some(Self {
                encoder: Arc::downgrade(encoder),
                shape,
                metadata: OwnedChunk(NonNull::new(mtmd_input_chunk_get_placeholder(chunk))?),
                pixels: Mutex::new(Some(OwnedChunk(NonNull::new(mtmd_input_chunk_copy(chunk))?))),
                embeddings: OnceLock::new(),
            })
        }
    }
}

impl ImageChunk for LlamaImageChunk {
    fn get_shape(&self) -> ChunkShape {
        self.shape
    }

    fn encode(&self, interrupt: &AtomicBool) -> Result<(), BackendError> {
        let mut pixels = self.pixels.lock();
        if let Some(OwnedChunk(chunk)) = &*pixels {
            let encoder = self.encoder.upgrade().ok_or(BackendError::Unsupported("the projector was released"))?;
            // SAFETY: the chunk is from this encoder.
            let embeddings = unsafe { encoder.encode_chunk(chunk.as_ptr(), interrupt) }?;
            self.embeddings.get_or_init(|| embeddings);
            *pixels = None;
        }
        Ok(())
    }

    fn get_embeddings(&self) -> Option<&[f32]> {
        self.embeddings.get().map(Vec::as_slice)
    }

    fn get_position(&self, first_position: usize, index: usize) -> [u32; 4] {
        // SAFETY: the chunk is alive, and is an image.
        let position = unsafe {
            let tokens = mtmd_input_chunk_get_tokens_image(self.metadata.0.as_ptr());
            mtmd_image_tokens_get_decoder_pos(tokens, first_position as llama_pos, index)
        };
        [position.t, position.y, position.x, position.z]
    }

    fn get_size_bytes(&self) -> usize {
        self.get_embeddings().map_or(self.shape.token_count * MAX_PIXEL_BYTES_PER_TOKEN, size_of_val)
    }
}
