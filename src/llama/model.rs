//! A model's weights and metadata.

use std::ffi::{CStr, CString, c_void};
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use llama_cpp_sys_2::*;
use parking_lot::Mutex;

use super::adapters::Adapters;
use super::placement::{Device, Placement};
use super::runner::ContextLimits;
use super::special_tokens::SpecialTokens;
use super::strings::{copy_c_string, read_formatted_string};
use super::tensor::Tensor;
use super::tokenizer::{extract_special_tokens, read_vocabulary};
use super::{CacheSetup, LlamaError, file, log, memory, shim, weights};
use crate::backend::{Adapter, AdapterLoader, BackendError};
use crate::kernels::InstructionSet;
use crate::vocab::Vocabulary;

#[derive(Debug, Clone)]
pub struct ModelOptions {
    /// `None` offloads all layers, if there is a GPU.
    pub gpu_layers: Option<u32>,
    /// The devices to use, by name. Empty selects all devices.
    pub devices: Vec<String>,
    /// The number of layers whose experts stay on the CPU.
    pub cpu_expert_layers: usize,
    /// `None` disables our kernels.
    pub kernels: Option<InstructionSet>,
    /// `None` maps the file unless the weights are repacked, which would keep two copies in memory while loading.
    pub mmap: Option<bool>,
    pub mlock: bool,
    pub vocabulary_only: bool,
    /// Allocates and reads no weights. Such a model and its contexts only report their sizes.
    pub is_simulated: bool,
}

impl Default for ModelOptions {
    fn default() -> Self {
        Self {
            gpu_layers: None,
            devices: Vec::new(),
            cpu_expert_layers: 0,
            kernels: InstructionSet::available().first().copied(),
            mmap: None,
            mlock: false,
            vocabulary_only: false,
            is_simulated: false,
        }
    }
}

impl ModelOptions {
    pub fn uses_gpu(&self) -> bool {
        Placement::select_devices(self).is_ok_and(|placement| !placement.gpus.is_empty())
    }

    fn get_load_mode(&self, is_repacked: bool) -> llama_load_mode {
        match (self.mmap.or(is_repacked.then_some(false)), self.mlock) {
            _ if self.is_simulated => LLAMA_LOAD_MODE_NONE,
            (Some(false), false) => LLAMA_LOAD_MODE_NONE,
            (Some(false), true) => LLAMA_LOAD_MODE_MLOCK,
            (_, true) => LLAMA_LOAD_MODE_MMAP_MLOCK,
            (Some(true), false) => LLAMA_LOAD_MODE_MMAP,
            (None, false) => LLAMA_LOAD_MODE_AUTO,
        }
    }
}

pub struct Model {
    /// Declared before the handle, so that it is dropped first.
    adapters: Mutex<Arc<Adapters>>,
    handle: Handle,
    pub(super) vocabulary: Arc<Vocabulary>,
    pub(super) special_tokens: SpecialTokens,
    pub(super) kernels: Option<InstructionSet>,
    /// The GPUs in use, by name.
    pub(super) devices: Vec<String>,
    pub(super) device_reason: String,
    pub(super) fingerprint: u64,
}

struct Handle(NonNull<llama_model>);

// SAFETY: llama.cpp only reads a loaded model, except to list its adapters, which one thread at a time changes.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    fn as_ptr(&self) -> *mut llama_model {
        self.0.as_ptr()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: contexts keep their model alive, so none exists.
        unsafe { llama_model_free(self.0.as_ptr()) };
        super::trim_heap();
    }
}

/// Receives the fraction loaded so far, and returns false to abort.
type ProgressCallback<'a> = &'a mut dyn FnMut(f32) -> bool;

unsafe extern "C" fn report_progress(fraction: f32, progress: *mut c_void) -> bool {
    // SAFETY: `load` passes a `ProgressCallback` that outlives the call.
    unsafe { (*progress.cast::<ProgressCallback>())(fraction) }
}

/// Reads a GGUF file's vocabulary without its weights.
pub fn load_vocabulary(path: &Path) -> Result<Arc<Vocabulary>, LlamaError> {
    let options = ModelOptions { vocabulary_only: true, gpu_layers: Some(0), ..ModelOptions::default() };
    Ok(Model::load(path, &options, &mut |_| true)?.vocabulary)
}

impl AdapterLoader for Model {
    /// Each context applies them before its next forward pass.
    fn set_adapters(&self, adapters: &[Adapter]) -> Result<(), BackendError> {
        *self.adapters.lock() = Arc::new(Adapters::load(self, adapters)?);
        Ok(())
    }
}

impl Model {
    pub fn load(path: &Path, options: &ModelOptions, progress: ProgressCallback) -> Result<Self, LlamaError> {
        let Placement { gpus, reason: device_reason } = Placement::select_devices(options)?;
        let kernels = options.kernels.filter(|_| gpus.is_empty());
        let (c_path, fingerprint) =
            file::inspect_file(path).map_err(|source| LlamaError::Unreadable { path: path.into(), source })?;
        let mut devices: Vec<_> = gpus.iter().map(|gpu| gpu.raw).chain([ptr::null_mut()]).collect();
        let layers: Vec<_> = (0..options.cpu_expert_layers).map(|layer| layer.to_string()).collect();
        let expert_pattern = CString::new(format!(r"^blk\.({})\.ffn_\w+exps", layers.join("|")))
            .expect("the pattern contains no NUL byte");

        let mut is_aborted = false;
        let mut tracked_progress: ProgressCallback = &mut |fraction| {
            is_aborted = !progress(fraction);
            !is_aborted
        };
        // SAFETY: llama.cpp is initialized, and the path, the lists and the callback's data outlive the call.
        let loaded = log::capture_error_log(|| unsafe {
            let overrides = [(expert_pattern.as_ptr(), ggml_backend_cpu_buffer_type()), (ptr::null(), ptr::null_mut())]
                .map(|(pattern, buft)| llama_model_tensor_buft_override { pattern, buft });
            let mut params = llama_model_default_params();
            params.progress_callback = Some(report_progress);
            params.progress_callback_user_data = ptr::from_mut(&mut tracked_progress).cast();
            params.n_gpu_layers = options.gpu_layers.map_or(-1, |layers| layers.try_into().unwrap_or(-1));
            // By default, llama.cpp skips a GPU that two backends both list.
            if gpus.is_empty() || !options.devices.is_empty() {
                params.devices = devices.as_mut_ptr();
            }
            if !gpus.is_empty() && !layers.is_empty() {
                params.tensor_buft_overrides = overrides.as_ptr();
            }
            params.use_extra_bufts = kernels.is_some();
            params.load_mode = options.get_load_mode(kernels.is_some());
            (params.vocab_only, params.no_alloc) = (options.vocabulary_only, options.is_simulated);
            NonNull::new(shim::tramline_load_model(c_path.as_ptr(), params))
        });
        let handle = loaded.map(Handle).map_err(|cause| {
            if is_aborted { LlamaError::Aborted } else { LlamaError::Invalid { path: path.into(), cause } }
        })?;
        let raw = handle.as_ptr();
        // SAFETY: the model is alive, and reading its vocabulary does not access its weights.
        let vocabulary = unsafe {
            let is_runnable =
                !llama_model_has_encoder(raw) && llama_model_has_decoder(raw) && !llama_model_is_diffusion(raw);
            let (vocabulary, _) = rayon::join(
                || read_vocabulary(llama_model_get_vocab(handle.as_ptr())),
                || (!options.is_simulated).then(|| weights::pack_weights(handle.as_ptr())),
            );
            vocabulary.filter(|_| is_runnable || options.vocabulary_only)
        };
        let vocabulary = Arc::new(vocabulary.ok_or_else(|| LlamaError::NotGenerative { path: path.into() })?);
        // SAFETY: the model is alive, no other thread has it yet, and `vocabulary` is its own.
        let special_tokens = unsafe { extract_special_tokens(llama_model_get_vocab(raw), &vocabulary) };
        let devices = gpus.into_iter().map(|gpu| gpu.name).collect();
        Ok(Self {
            adapters: Mutex::default(),
            handle,
            vocabulary,
            special_tokens,
            kernels,
            devices,
            device_reason,
            fingerprint,
        })
    }

    pub(super) fn as_ptr(&self) -> *mut llama_model {
        self.handle.as_ptr()
    }

    pub(super) fn get_vocab(&self) -> *const llama_vocab {
        // SAFETY: the model is alive.
        unsafe { llama_model_get_vocab(self.as_ptr()) }
    }

    pub(super) fn find_tensor(&self, name: &str) -> Option<Tensor<'_>> {
        // SAFETY: the model outlives the borrow.
        unsafe { weights::iter_model_tensors(self.as_ptr()) }.find(|tensor| tensor.get_name() == name.as_bytes())
    }

    pub(super) fn get_adapters(&self) -> Arc<Adapters> {
        self.adapters.lock().clone()
    }

    /// The context length that the model was trained for.
    pub(super) fn get_training_context_size(&self) -> usize {
        // SAFETY: the model is alive.
        unsafe { llama_model_n_ctx_train(self.as_ptr()) as usize }
    }

    pub(super) fn get_weight_bytes(&self) -> u64 {
        // SAFETY: the model is alive.
        unsafe { llama_model_size(self.as_ptr()) }
    }

    /// Whether it keeps a recurrent state, of which each sequence needs its own.
    pub(super) fn has_recurrent_state(&self) -> bool {
        // SAFETY: the model is alive.
        unsafe { llama_model_is_recurrent(self.as_ptr()) || llama_model_is_hybrid(self.as_ptr()) }
    }

    pub(super) fn is_attention_free(&self) -> bool {
        // SAFETY: the model is alive.
        unsafe { llama_model_is_recurrent(self.as_ptr()) }
    }

    /// In bytes, the minimum over the GPUs that the model uses. Zero on a CPU.
    pub(super) fn get_free_device_memory(&self) -> usize {
        let devices = Device::list_all().into_iter().filter(|device| self.devices.contains(&device.name));
        devices.map(|device| device.free_memory).min().unwrap_or(0)
    }

    pub(super) fn has_rope(&self) -> bool {
        // SAFETY: the model is alive.
        unsafe { llama_model_rope_type(self.as_ptr()) != LLAMA_ROPE_TYPE_NONE }
    }

    pub(super) fn get_metadata(&self, key: &str) -> Option<String> {
        let key = CString::new(key).ok()?;
        // SAFETY: the model is alive, and `read_formatted_string` passes the buffer's capacity.
        read_formatted_string(|buffer, capacity| unsafe {
            llama_model_meta_val_str(self.as_ptr(), key.as_ptr(), buffer, capacity)
        })
    }

    /// The metadata value `{architecture}.{key}`.
    pub(super) fn get_architecture_metadata(&self, key: &str) -> Option<String> {
        self.get_metadata(&format!("{}.{key}", self.get_metadata("general.architecture")?))
    }

    /// An overcommitted KV cache would trigger the OOM killer as it is written.
    pub(super) fn check_kv_cache_memory(&self, limits: ContextLimits, cache: CacheSetup) -> Result<(), LlamaError> {
        let cell_count = limits.cell_count;
        // The estimate is far too high for models with latent attention or with few attention layers.
        if !self.devices.is_empty()
            || self.has_recurrent_state()
            || self.get_architecture_metadata("attention.kv_lora_rank").is_some()
        {
            return Ok(());
        }
        // SAFETY: the model is alive, and the types are ggml's.
        let required_bytes = unsafe {
            let default_head_size = llama_model_n_embd(self.as_ptr()) / llama_model_n_head(self.as_ptr()).max(1);
            let head_bytes = [("attention.key_length", cache.keys), ("attention.value_length", cache.values)].map(
                |(key, cache_type)| {
                    let width = self
                        .get_architecture_metadata(key)
                        .and_then(|width| width.parse().ok())
                        .unwrap_or(default_head_size);
                    width as u64 * ggml_type_size(cache_type.to_ggml()) as u64
                        / ggml_blck_size(cache_type.to_ggml()) as u64
                },
            );
            let head_count = llama_model_n_layer(self.as_ptr()) as u64 * llama_model_n_head_kv(self.as_ptr()) as u64;
            let window = shim::tramline_get_state_shape(self.as_ptr(), cache.keys.to_ggml(), cache.values.to_ggml());
            let window_cell_count = cell_count.min(window.window_size * limits.sequence_count + limits.batch_size);
            let unused_bytes = (cell_count - window_cell_count) as u64 * window.window_token_bytes as u64;
            (cell_count as u64 * head_count * (head_bytes[0] + head_bytes[1])).saturating_sub(unused_bytes)
        };
        if let Some(available_bytes) =
            memory::get_available_bytes().filter(|&available_bytes| required_bytes > available_bytes)
        {
            let cause = format!(
                "the KV cache requires {} MiB of memory, and {} MiB are available",
                required_bytes >> 20,
                available_bytes >> 20
            );
            return Err(LlamaError::Context { cell_count, cause });
        }
        Ok(())
    }

    /// The template called `name`, or the default one.
    pub fn get_chat_template(&self, name: Option<&CStr>) -> Option<String> {
        // SAFETY: the model is alive, and owns the string.
        unsafe { copy_c_string(llama_model_chat_template(self.as_ptr(), name.map_or(ptr::null(), CStr::as_ptr))) }
    }

    /// The names of the BOS and EOS tokens, each empty if there is none.
    pub fn get_boundary_token_names(&self) -> [String; 2] {
        let vocab = self.get_vocab();
        // SAFETY: the model is alive and owns the strings, and the ids are its own.
        unsafe {
            [llama_vocab_bos(vocab), llama_vocab_eos(vocab)].map(|token| {
                (token >= 0).then(|| copy_c_string(llama_vocab_get_text(vocab, token))).flatten().unwrap_or_default()
            })
        }
    }
}
