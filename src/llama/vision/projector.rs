//! Loads a projector file, and tokenizes images for it.

use std::ffi::CString;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use llama_cpp_sys_2::*;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::chunk::LlamaImageChunk;
use super::encoder::Encoder;
use crate::backend::{BackendError, ImageChunk, ImagePart, Projector, ProjectorLoader, ProjectorOptions};
use crate::error::SerializedError;
use crate::image::RgbImage;
use crate::llama::placement::Device;
use crate::llama::shim::{self, ProjectorUsage};
use crate::llama::threadpool::Threadpool;
use crate::llama::{ContextOptions, LlamaError, Model, file, info, log};
use crate::vocab::Token;

/// Their tokens depend on what precedes the image in the prompt, and images are tokenized separately.
const UNSUPPORTED_TYPES: [&str; 2] = ["deepseek4v", "hunyuanvl"];
/// That of Gemma 3, the only non-causal encoder with a fixed resolution.
const FIXED_NON_CAUSAL_TOKENS: usize = 256;

pub struct LlamaProjectorLoader {
    pub model: Arc<Model>,
    pub options: ContextOptions,
}

struct LlamaProjector {
    encoder: Arc<Encoder>,
    fingerprint: u64,
    max_non_causal_tokens: usize,
}

/// Validates the file, and returns its path and fingerprint.
fn inspect_projector(ProjectorOptions { path, .. }: &ProjectorOptions) -> Result<(CString, u64), LlamaError> {
    let metadata = info::read_file_metadata(path)?;
    let has_type =
        |name: &&&str| metadata["clip.projector_type"] == **name || metadata["clip.vision.projector_type"] == **name;
    let cause = match UNSUPPORTED_TYPES.iter().find(has_type) {
        Some(name) => format!("its type {name} is not supported"),
        None if metadata["clip.has_vision_encoder"] != "true" => "it has no vision encoder".into(),
        None => return file::inspect_file(path).map_err(|source| LlamaError::Unreadable { path: path.into(), source }),
    };
    Err(LlamaError::Projector { path: path.into(), cause })
}

fn create_parameters(model: &Model, options: &ProjectorOptions) -> mtmd_context_params {
    let gpu = Device::list_all().into_iter().find(|device| model.devices.contains(&device.name));
    let gpu = gpu.filter(|_| options.use_gpu != Some(false));
    mtmd_context_params {
        use_gpu: gpu.is_some(),
        device: gpu.map_or(ptr::null_mut(), |device| device.raw),
        print_timings: false,
        image_min_tokens: options.image_min_tokens.unwrap_or(-1),
        image_max_tokens: options.image_max_tokens.unwrap_or(-1),
        // SAFETY: it has no preconditions.
        ..unsafe { mtmd_context_params_default() }
    }
}

/// Reads no weights. Also returns the maximum token count of a non-causal chunk, or zero.
pub fn measure_projector(model: &Model, options: &ProjectorOptions) -> Result<(ProjectorUsage, usize), LlamaError> {
    let (path, _) = inspect_projector(options)?;
    // SAFETY: the path outlives the call.
    let usage = unsafe { shim::tramline_measure_projector(path.as_ptr(), create_parameters(model, options)) };
    let max_tokens = usage.max_image_tokens.try_into().unwrap_or(FIXED_NON_CAUSAL_TOKENS);
    Ok((usage, if usage.is_non_causal { max_tokens } else { 0 }))
}

impl ProjectorLoader for LlamaProjectorLoader {
    fn load_projector(&self, options: &ProjectorOptions) -> Result<Arc<dyn Projector>, SerializedError> {
        let to_error = |cause| LlamaError::Projector { path: options.path.clone(), cause };
        let (path, file_fingerprint) = inspect_projector(options)?;
        let mut parameters = create_parameters(&self.model, options);
        parameters.n_threads = self.options.get_thread_count() as i32;
        let threadpool =
            log::capture_error_log(|| Threadpool::for_vision(&self.options, &self.model, parameters.use_gpu));
        let (threadpool, mut cpu_backend) = (threadpool.map_err(to_error)?, ptr::null_mut());
        // SAFETY: the path outlives the call, and the encoder holds the model and the pool until it is freed.
        let raw = log::capture_error_log(|| unsafe {
            let (model, packs_weights) = (self.model.as_ptr(), threadpool.has_kernels());
            let raw = shim::tramline_load_projector(path.as_ptr(), model, parameters, packs_weights, &mut cpu_backend);
            NonNull::new(raw).inspect(|_| ggml_backend_cpu_set_threadpool(cpu_backend, threadpool.as_ptr()))
        });
        let (raw, model) = (raw.map_err(to_error)?, self.model.clone());
        let encoder = Arc::new(Encoder { raw, cpu_backend, threadpool: Mutex::new(threadpool), model });
        // SAFETY: the context is alive, and a null chunk stands for any image.
        let is_causal = !unsafe { mtmd_decode_use_non_causal(raw.as_ptr(), ptr::null()) };
        let max_non_causal_tokens = if is_causal { 0 } else { measure_projector(&self.model, options)?.1 };
        let limits = [parameters.image_min_tokens, parameters.image_max_tokens].map(|count| count.max(0) as u64);
        let fingerprint = xxh3_64(bytemuck::cast_slice(&[file_fingerprint, limits[0], limits[1]]));
        Ok(Arc::new(LlamaProjector { encoder, fingerprint, max_non_causal_tokens }))
    }
}

impl LlamaProjector {
    /// # Safety
    /// `chunk` is a live chunk from this projector.
    unsafe fn copy_part(&self, chunk: *const mtmd_input_chunk) -> Result<ImagePart, BackendError> {
        // SAFETY: guaranteed by the caller. A text chunk is not empty, and mtmd gives its length.
        unsafe {
            if mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_TEXT {
                let mut token_count = 0;
                let first = mtmd_input_chunk_get_tokens_text(chunk, &mut token_count);
                let tokens = std::slice::from_raw_parts(first.cast::<Token>(), token_count);
                return match tokens.iter().all(|&token| self.encoder.model.vocabulary.contains(token)) {
                    true => Ok(ImagePart::Text(tokens.to_vec())),
                    false => Err(BackendError::Unsupported("the model lacks this projector's image tokens")),
                };
            }
            let fits_batch = |chunk: &LlamaImageChunk| {
                let shape = chunk.get_shape();
                shape.is_causal || shape.token_count <= self.max_non_causal_tokens
            };
            let chunk = LlamaImageChunk::new(&self.encoder, chunk).filter(fits_batch);
            let error =
                BackendError::Unsupported("the projector gives this image an unsupported token count; resize it");
            Ok(ImagePart::Chunk(Arc::new(chunk.ok_or(error)?)))
        }
    }
}

impl Projector for LlamaProjector {
    fn get_fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn get_max_non_causal_tokens(&self) -> usize {
        self.max_non_causal_tokens
    }

    fn tokenize_image(&self, image: &RgbImage) -> Result<Vec<ImagePart>, BackendError> {
        // SAFETY: the context is alive, the pixels have that size, and each index is below the list's length.
        unsafe {
            let (context, (width, height)) = (self.encoder.raw.as_ptr(), image.dimensions());
            let tokenize = || NonNull::new(shim::tramline_tokenize_image(context, width, height, image.as_ptr()));
            let chunks = log::capture_error_log(tokenize).map_err(BackendError::Tokenizer)?.as_ptr();
            let indices = 0..mtmd_input_chunks_size(chunks);
            let parts = indices.map(|index| self.copy_part(mtmd_input_chunks_get(chunks, index))).collect();
            mtmd_input_chunks_free(chunks);
            parts
        }
    }
}
