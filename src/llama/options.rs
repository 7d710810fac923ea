//! The options of a context.

use llama_cpp_sys_2::*;
use serde::Deserialize;

use super::thread_count::get_heterogeneous_thread_count;

const DEFAULT_CONTEXT_SIZE: usize = 8192;

#[allow(non_camel_case_types)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "lowercase")]
pub enum CacheType {
    #[default]
    F16,
    F32,
    Q8_0,
    Q4_0,
    Q4_1,
    Iq4_nl,
    Q5_0,
    Q5_1,
}

impl CacheType {
    pub(super) fn to_ggml(self) -> ggml_type {
        match self {
            Self::F16 => GGML_TYPE_F16,
            Self::F32 => GGML_TYPE_F32,
            Self::Q8_0 => GGML_TYPE_Q8_0,
            Self::Q4_0 => GGML_TYPE_Q4_0,
            Self::Q4_1 => GGML_TYPE_Q4_1,
            Self::Iq4_nl => GGML_TYPE_IQ4_NL,
            Self::Q5_0 => GGML_TYPE_Q5_0,
            Self::Q5_1 => GGML_TYPE_Q5_1,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "lowercase")]
pub enum FlashAttention {
    #[default]
    Auto,
    On,
    Off,
}

/// The reduction from token embeddings to one embedding per text.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "lowercase")]
pub enum Pooling {
    Mean,
    Cls,
    Last,
    Rank,
}

impl Pooling {
    pub(super) const ALL: [Self; 4] = [Self::Mean, Self::Cls, Self::Last, Self::Rank];

    pub(super) fn to_llama(self) -> llama_pooling_type {
        match self {
            Self::Mean => LLAMA_POOLING_TYPE_MEAN,
            Self::Cls => LLAMA_POOLING_TYPE_CLS,
            Self::Last => LLAMA_POOLING_TYPE_LAST,
            Self::Rank => LLAMA_POOLING_TYPE_RANK,
        }
    }
}

/// The options that affect the KV cache's contents. Saved sessions hold a hash of this struct's `Debug` output, so
/// renaming it, a field or a variant discards their state.
#[derive(Debug, Clone, Copy, Default)]
pub struct CacheSetup {
    pub keys: CacheType,
    pub values: CacheType,
    pub flash_attention: FlashAttention,
    /// Zero selects the model's value.
    pub rope_base: f32,
    pub rope_scale: f32,
}

#[derive(Debug, Clone, Default)]
pub struct ContextOptions {
    pub context_size: Option<usize>,
    pub batch_size: Option<usize>,
    /// The token count of the largest non-causal image chunk, which is one batch even if it exceeds `batch_size`.
    pub image_batch_size: usize,
    /// The maximum number of concurrent requests.
    pub parallel_count: Option<usize>,
    pub thread_count: Option<usize>,
    /// The CPUs that threads may run on. Empty allows all.
    pub cpu_affinity: Vec<usize>,
    /// Whether each thread is pinned to one of those CPUs.
    pub pins_threads: bool,
    pub cache: CacheSetup,
}

impl ContextOptions {
    pub fn get_thread_count(&self) -> usize {
        let get_default = || {
            // An explicit `cpu_affinity` selects the cores itself, and pinning assigns them in index order.
            let heterogeneous_count = self.cpu_affinity.is_empty().then(get_heterogeneous_thread_count).flatten();
            heterogeneous_count.unwrap_or_else(num_cpus::get_physical)
        };
        // Threads that share a CPU spin against each other. `num_cpus::get` includes a container's quota.
        let max_count = if self.cpu_affinity.is_empty() { usize::MAX } else { self.cpu_affinity.len() };
        self.thread_count.unwrap_or_else(get_default).min(num_cpus::get()).min(max_count)
    }

    /// The options of a draft model's context, if these are the options of `target`'s.
    pub fn for_draft_model(&self, target: &super::Model) -> Self {
        let context_size = Some(self.get_max_sequence_length(target));
        Self { context_size, cache: CacheSetup::default(), image_batch_size: 0, ..self.clone() }
    }

    /// At most the training context size, unless RoPE scaling is set.
    pub(super) fn get_max_sequence_length(&self, model: &super::Model) -> usize {
        let (training_size, size) =
            (model.get_training_context_size().max(2), self.context_size.unwrap_or(DEFAULT_CONTEXT_SIZE));
        let has_rope_scaling = model.has_rope() && (self.cache.rope_base, self.cache.rope_scale) != (0.0, 0.0);
        if has_rope_scaling && self.context_size.is_some_and(|size| size != usize::MAX) {
            size
        } else {
            size.min(training_size)
        }
    }

    pub(super) fn apply_to_params(&self, params: &mut llama_context_params) {
        let CacheSetup { keys, values, flash_attention, rope_base, rope_scale } = self.cache;
        (params.type_k, params.type_v) = (keys.to_ggml(), values.to_ggml());
        (params.rope_freq_base, params.rope_freq_scale) = (rope_base, rope_scale);
        params.flash_attn_type = match flash_attention {
            FlashAttention::Auto => LLAMA_FLASH_ATTN_TYPE_AUTO,
            FlashAttention::On => LLAMA_FLASH_ATTN_TYPE_ENABLED,
            FlashAttention::Off => LLAMA_FLASH_ATTN_TYPE_DISABLED,
        };
        params.n_threads = self.get_thread_count() as i32;
        params.n_threads_batch = params.n_threads;
    }
}
