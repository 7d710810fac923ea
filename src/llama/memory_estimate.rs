//! The memory of a model with a full context, from llama.cpp's simulated allocation.

use std::sync::Arc;

use llama_cpp_sys_2::llama_get_causal_attn;
use serde::Serialize;

use super::cache_layout::CacheLayout;
use super::runner::Runner;
use super::shim::{self, BufferSizes};
use super::vision::measure_projector;
use super::{ContextOptions, LlamaError, LlamaPoolingModel, Model, memory};
use crate::backend::{MAX_IMAGE_CACHE_BYTES, ProjectorOptions, get_default_checkpoint_budget};

/// llama.cpp's vocabulary and merges, and our token trie and its slices. `bench/memory.mjs` checks it.
const BYTES_PER_VOCABULARY_TOKEN: usize = 700;

/// Each size is in bytes. The first five sum to `total_bytes`.
#[derive(Default, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct MemoryEstimate {
    pub weight_bytes: usize,
    /// The KV cache and recurrent state.
    pub context_bytes: usize,
    /// The checkpoints of a recurrent or sliding-window model, once their budget is used.
    pub checkpoint_bytes: usize,
    /// Compute buffers, logits and the vocabulary.
    pub working_bytes: usize,
    /// The vision encoder, its buffers and a full image cache.
    pub projector_bytes: usize,
    pub total_bytes: usize,
    /// The part of `total_bytes` that is on GPUs.
    pub gpu_bytes: usize,
    /// The system memory that is available now, if the operating system reports it.
    pub available_bytes: Option<u64>,
}

impl MemoryEstimate {
    pub fn new() -> Self {
        Self { available_bytes: memory::get_available_bytes(), ..Self::default() }
    }

    /// `model` is simulated. `checkpoint_budget` is in bytes.
    pub fn add_model(
        &mut self,
        model: Arc<Model>,
        options: &ContextOptions,
        checkpoint_budget: Option<usize>,
    ) -> Result<(), LlamaError> {
        let (layout, context_size) = (CacheLayout::new(&model, options), options.get_max_sequence_length(&model));
        let runner = Runner::new(model.clone(), options, layout.limits, None)?;
        // SAFETY: each context is alive.
        let (BufferSizes { weight_bytes, state_bytes, compute_bytes }, logit_row_count) = unsafe {
            if runner.get_memory().is_null() || !llama_get_causal_attn(runner.as_ptr()) {
                let mut encoder = LlamaPoolingModel::new(model.clone(), options.clone(), None, false);
                (shim::tramline_get_buffer_sizes(encoder.get_runner(context_size)?.as_ptr()), 0)
            } else {
                (shim::tramline_get_buffer_sizes(runner.as_ptr()), layout.limits.max_outputs)
            }
        };
        let checkpoint_size = layout.get_checkpoint_bytes(model.has_recurrent_state(), context_size);
        let budget = checkpoint_budget.unwrap_or(get_default_checkpoint_budget(layout.sequence_count, checkpoint_size));
        let token_bytes = BYTES_PER_VOCABULARY_TOKEN + logit_row_count * size_of::<f32>();

        self.weight_bytes += weight_bytes.iter().sum::<usize>();
        self.context_bytes += state_bytes.iter().sum::<usize>();
        self.checkpoint_bytes += budget.checked_div(checkpoint_size).map_or(0, |count| count * checkpoint_size);
        self.working_bytes += compute_bytes.iter().sum::<usize>() + model.vocabulary.size() * token_bytes;
        self.gpu_bytes += weight_bytes[1] + state_bytes[1] + compute_bytes[1];
        self.update_total();
        Ok(())
    }

    /// Returns the batch size that its images require.
    pub fn add_projector(&mut self, model: &Model, options: &ProjectorOptions) -> Result<usize, LlamaError> {
        let (usage, image_batch_size) = measure_projector(model, options)?;
        self.projector_bytes += usage.bytes.iter().sum::<usize>() + MAX_IMAGE_CACHE_BYTES;
        self.gpu_bytes += usage.bytes[1];
        self.update_total();
        Ok(image_batch_size)
    }

    fn update_total(&mut self) {
        self.total_bytes =
            self.weight_bytes + self.context_bytes + self.checkpoint_bytes + self.working_bytes + self.projector_bytes;
    }
}
