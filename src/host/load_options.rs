//! The options of `loadModel`, and their validation.

use std::path::PathBuf;

use serde::Deserialize;

use super::LoadError;
use crate::backend::Adapter;
use crate::kernels::InstructionSet;
use crate::llama::cpu_topology::{MAX_CPU_COUNT, parse_cpu_mask};
use crate::llama::{CacheSetup, CacheType, ContextOptions, FlashAttention, ModelOptions, Pooling};

#[derive(Debug, Clone, Default, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(default, deny_unknown_fields)]
pub struct LoadOptions {
    pub model: PathBuf,
    pub model_draft: Option<PathBuf>,
    /// 0 is the length that the model was trained for.
    pub n_ctx: Option<usize>,
    /// Drops the middle of a text that outgrows the context, and flags the result as `truncated`.
    pub ctx_shift: bool,
    pub n_batch: Option<usize>,
    pub n_ubatch: Option<usize>,
    /// How many completions run at once.
    pub n_parallel: Option<usize>,
    /// 0 is the default.
    pub n_threads: Option<usize>,
    /// A hexadecimal mask such as `0xfc`, or a list such as `0-3,6`.
    pub cpu_mask: String,
    pub cpu_strict: bool,
    /// A negative number is all layers.
    pub n_gpu_layers: Option<i64>,
    /// Names from `getBackendDevicesInfo`.
    pub devices: Vec<String>,
    pub n_cpu_moe: usize,
    pub use_mmap: Option<bool>,
    pub use_mlock: bool,
    /// Leaves the weights as they are in the file, and all arithmetic to llama.cpp.
    pub no_extra_bufts: bool,
    /// The instruction set for Tramline's kernels, instead of the fastest.
    pub kernels: Option<String>,
    pub flash_attn_type: FlashAttention,
    pub cache_type_k: CacheType,
    pub cache_type_v: CacheType,
    /// The memory for checkpoints of recurrent and sliding-window state.
    pub state_cache_budget_mb: Option<usize>,
    pub rope_freq_base: f32,
    pub rope_freq_scale: f32,
    pub lora_list: Vec<Adapter>,
    /// Loads only what `tokenize`, `detokenize` and `getFormattedChat` need.
    pub vocab_only: bool,
    /// Makes `classifyText` compare embeddings, on a model that could also generate.
    pub embedding: bool,
    pub pooling_type: Option<Pooling>,
    /// Jinja source, or the name of one of llama.cpp's formats, to use instead of the model's own template.
    pub chat_template: Option<String>,
    /// The directories whose files an image part of a message may name. The default is none.
    pub image_directories: Vec<PathBuf>,
    pub speculative: Option<bool>,
    /// Whether drafts learn from earlier completions.
    pub ngram_learning: Option<bool>,
    pub ngram_cache_mb: Option<usize>,
}

impl LoadOptions {
    /// Finds the errors that need no file.
    pub fn validate(&self) -> Result<(), LoadError> {
        let count_range = |option, value: Option<usize>, min, max| (option, value.map(|count| count as f64), min, max);
        let frequency_range = |option, value: f32| (option, (value != 0.0).then_some(value.into()), 1e-6, 1e12);
        let ranges = [
            count_range("n_ctx", self.n_ctx.filter(|&size| size != 0), 2.0, 16_777_216.0),
            count_range("n_batch", self.n_batch, 2.0, 16_777_216.0),
            count_range("n_ubatch", self.n_ubatch, 2.0, 16_777_216.0),
            count_range("n_parallel", self.n_parallel, 1.0, 128.0),
            count_range("n_threads", self.n_threads, 0.0, MAX_CPU_COUNT as f64),
            count_range("n_cpu_moe", Some(self.n_cpu_moe), 0.0, 1000.0),
            count_range("ngram_cache_mb", self.ngram_cache_mb, 1.0, 4096.0),
            frequency_range("rope_freq_base", self.rope_freq_base),
            frequency_range("rope_freq_scale", self.rope_freq_scale),
        ];
        for (option, value, min, max) in ranges {
            if let Some(value) = value.filter(|value| !(min..=max).contains(value)) {
                return Err(LoadError::OutOfRange { option, value, min, max });
            }
        }
        if self.model.as_os_str().is_empty() {
            return Err(LoadError::MissingModel);
        }
        self.to_model_options().and(self.to_context_options()).map(drop)
    }

    /// In bytes.
    pub(super) fn get_checkpoint_budget(&self) -> Option<usize> {
        self.state_cache_budget_mb.map(|megabytes| megabytes.saturating_mul(1 << 20))
    }

    pub(super) fn to_model_options(&self) -> Result<ModelOptions, LoadError> {
        let available = InstructionSet::available();
        let kernels = available.iter().copied().find(|set| self.kernels.as_ref().is_none_or(|name| name == set.name()));
        if let (Some(name), None) = (&self.kernels, kernels) {
            let names: Vec<_> = available.iter().map(|set| set.name()).collect();
            return Err(LoadError::UnknownKernels { name: name.clone(), available: names.join(", ") });
        }
        Ok(ModelOptions {
            gpu_layers: self.n_gpu_layers.and_then(|layers| layers.try_into().ok()),
            devices: self.devices.clone(),
            cpu_expert_layers: self.n_cpu_moe,
            kernels: kernels.filter(|_| !self.no_extra_bufts),
            mmap: self.use_mmap,
            mlock: self.use_mlock,
            vocabulary_only: self.vocab_only,
            is_simulated: false,
        })
    }

    pub(super) fn to_context_options(&self) -> Result<ContextOptions, LoadError> {
        Ok(ContextOptions {
            context_size: self.n_ctx.map(|size| if size == 0 { usize::MAX } else { size }),
            // llama.cpp would split a batch into graphs of `n_ubatch` tokens. The scheduler splits prompts itself.
            batch_size: self.n_ubatch.into_iter().chain(self.n_batch).min(),
            image_batch_size: 0,
            parallel_count: self.n_parallel,
            thread_count: self.n_threads.filter(|&count| count != 0),
            cpu_affinity: parse_cpu_mask(&self.cpu_mask)
                .ok_or(LoadError::InvalidCpuMask { max_count: MAX_CPU_COUNT })?,
            pins_threads: self.cpu_strict,
            cache: CacheSetup {
                keys: self.cache_type_k,
                values: self.cache_type_v,
                flash_attention: self.flash_attn_type,
                rope_base: self.rope_freq_base,
                rope_scale: self.rope_freq_scale,
            },
        })
    }
}
