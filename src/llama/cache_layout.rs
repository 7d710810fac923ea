//! Selects the limits of a generation context from the kind of state that the model keeps.

use super::runner::ContextLimits;
use super::{ContextOptions, Model, shim};

/// Our kernels are at full speed well below this, and ggml's buffers grow with it.
pub const KERNEL_BATCH_SIZE: usize = 192;
const GGML_BATCH_SIZE: usize = 512;
/// Bounds the logits of a forward pass, and so the length of a draft.
const DEFAULT_MAX_OUTPUTS: usize = 48;
/// A GPU verifies long drafts for every request at little cost.
const GPU_OUTPUTS_PER_REQUEST: usize = 12;
const MAX_GPU_OUTPUTS: usize = 256;
/// llama.cpp's `LLAMA_MAX_SEQ`.
const MAX_SEQUENCE_COUNT: usize = 256;
/// Sequences beyond those of running requests form the prefix cache. They use no extra memory unless each has its own
/// state.
const DEFAULT_SEQUENCE_COUNT: usize = 16;
const MIN_SEQUENCE_COUNT: usize = 4;
const SEQUENCE_STATE_BUDGET: usize = 64 << 20;
const MAX_SNAPSHOT_COUNT: usize = 15;

pub struct CacheLayout {
    pub limits: ContextLimits,
    /// The maximum token count of a batch other than a non-causal image chunk.
    pub batch_size: usize,
    /// The sequences that the engine may use.
    pub sequence_count: usize,
    /// Zero for a model without sliding-window attention.
    pub window_size: usize,
    /// The bytes of recurrent and sliding-window state in one sequence.
    pub state_bytes: usize,
}

impl CacheLayout {
    pub fn new(model: &Model, options: &ContextOptions) -> Self {
        let (context_size, parallel_count) =
            (options.get_max_sequence_length(model), options.parallel_count.unwrap_or(1));
        let cell_count = options
            .context_size
            .filter(|&size| size != usize::MAX)
            .unwrap_or(context_size)
            .min(context_size * parallel_count);
        let default_batch_size = if model.kernels.is_some() { KERNEL_BATCH_SIZE } else { GGML_BATCH_SIZE };
        let batch_size = options.batch_size.unwrap_or(default_batch_size).min(context_size).max(2);
        let is_on_gpu = !model.devices.is_empty();
        let gpu_outputs = if is_on_gpu { MAX_GPU_OUTPUTS.min(GPU_OUTPUTS_PER_REQUEST * parallel_count) } else { 0 };

        // SAFETY: the model is alive.
        let shape = unsafe {
            shim::tramline_get_state_shape(model.as_ptr(), options.cache.keys.to_ggml(), options.cache.values.to_ggml())
        };
        let window_size = shape.window_size;
        let state_bytes = shape.recurrent_bytes + shape.window_token_bytes * window_size.min(cell_count);
        let cached_count =
            (SEQUENCE_STATE_BUDGET / state_bytes.max(1)).clamp(MIN_SEQUENCE_COUNT, DEFAULT_SEQUENCE_COUNT);
        // Classifier-free guidance takes a second sequence per request.
        let sequence_count = cached_count.max(2 * parallel_count);

        // Our kernels roll back without snapshots. Elsewhere each one multiplies the state's memory.
        let snapshot_budget =
            ((model.get_weight_bytes() as usize).max(model.get_free_device_memory()) / 4).max(SEQUENCE_STATE_BUDGET);
        let snapshot_count = match snapshot_budget.checked_div(shape.recurrent_bytes * sequence_count) {
            Some(count) if model.kernels.is_none() && window_size == 0 => {
                count.min(MAX_SNAPSHOT_COUNT).min(batch_size - 2)
            }
            _ => 0,
        };
        let limits = ContextLimits {
            cell_count,
            // A sliding window is exported through a scratch sequence.
            sequence_count: (sequence_count + usize::from(window_size > 0)).min(MAX_SEQUENCE_COUNT),
            batch_size: batch_size.max(options.image_batch_size.min(context_size)),
            max_outputs: DEFAULT_MAX_OUTPUTS.max(2 * parallel_count).max(gpu_outputs).min(batch_size),
            snapshot_count,
        };
        Self { limits, batch_size, sequence_count, window_size, state_bytes }
    }

    /// Zero unless the model is recurrent or has a sliding window that is shorter than `context_size`.
    pub fn get_checkpoint_bytes(&self, is_recurrent: bool, context_size: usize) -> usize {
        let has_scratch_sequence = self.sequence_count < self.limits.sequence_count;
        let has_window_checkpoints = (1..context_size).contains(&self.window_size) && has_scratch_sequence;
        // The margin covers llama.cpp's metadata.
        if is_recurrent || has_window_checkpoints { self.state_bytes + self.state_bytes / 64 + 4096 } else { 0 }
    }
}
