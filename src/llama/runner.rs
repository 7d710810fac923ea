//! A llama.cpp context with its thread pool, which runs batches.

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use llama_cpp_sys_2::*;

use super::adapters::Adapters;
use super::batch_input::BatchInput;
use super::state_log::LoggedBatch;
use super::threadpool::{Threadpool, is_interrupted};
use super::{ContextOptions, LlamaError, Model, log, shim};
use crate::backend::{BackendError, BatchEntry};

const DECODE_KV_CACHE_FULL: i32 = 1;
const DECODE_ABORTED: i32 = 2;

/// The limits of a context. llama.cpp aborts the process when one is exceeded.
#[derive(Clone, Copy)]
pub struct ContextLimits {
    pub cell_count: usize,
    pub sequence_count: usize,
    pub batch_size: usize,
    pub max_outputs: usize,
    /// Per-token snapshots of recurrent state, where the architecture has them.
    pub snapshot_count: usize,
}

pub struct Runner {
    raw: NonNull<llama_context>,
    pub threadpool: Threadpool,
    /// The adapters that are applied to the context.
    adapters: Arc<Adapters>,
    pub model: Arc<Model>,
    pub limits: ContextLimits,
}

// SAFETY: llama.cpp lets any one thread at a time use a context and its pool.
unsafe impl Send for Runner {}

impl Runner {
    /// With `pooling`, forward passes compute embeddings.
    pub fn new(
        model: Arc<Model>,
        options: &ContextOptions,
        limits: ContextLimits,
        pooling: Option<llama_pooling_type>,
    ) -> Result<Self, LlamaError> {
        let to_error = |cause| LlamaError::Context { cell_count: limits.cell_count, cause };
        let threadpool = log::capture_error_log(|| Threadpool::for_model(options, &model)).map_err(to_error)?;
        // SAFETY: the runner holds the model and the pool until it is freed.
        let raw = log::capture_error_log(|| unsafe {
            let mut params = llama_context_default_params();
            options.apply_to_params(&mut params);
            // llama.cpp keeps a row of output for each sequence, and bounds the batch by the context.
            params.n_ctx = limits.cell_count.max(limits.sequence_count) as u32;
            (params.n_seq_max, params.kv_unified) = (limits.sequence_count as u32, true);
            // The compute hook requires one graph per forward pass.
            params.n_batch = limits.batch_size.max(limits.sequence_count) as u32;
            params.n_ubatch = params.n_batch;
            params.n_outputs_max = limits.max_outputs.max(limits.sequence_count) as u32;
            (params.swa_full, params.n_rs_seq) = (false, limits.snapshot_count as u32);
            (params.embeddings, params.pooling_type) = (pooling.is_some(), pooling.unwrap_or(LLAMA_POOLING_TYPE_NONE));
            let raw = NonNull::new(shim::tramline_create_context(model.as_ptr(), params))?;
            llama_attach_threadpool(raw.as_ptr(), threadpool.as_ptr(), threadpool.as_ptr());
            Some(raw)
        });
        Ok(Self { raw: raw.map_err(to_error)?, threadpool, adapters: Arc::default(), model, limits })
    }

    pub fn as_ptr(&self) -> *mut llama_context {
        self.raw.as_ptr()
    }

    /// Null for an encoder.
    pub fn get_memory(&self) -> llama_memory_t {
        // SAFETY: the context is alive.
        unsafe { llama_get_memory(self.as_ptr()) }
    }

    /// Runs `entries` as one batch, and returns the batch index of each output.
    pub fn decode(
        &mut self,
        entries: &[BatchEntry],
        input: &BatchInput,
        logged_batch: Option<LoggedBatch>,
        interrupt: &AtomicBool,
    ) -> Result<Vec<usize>, BackendError> {
        let (mut tokens, mut sequences, mut output_flags) = (Vec::new(), Vec::new(), Vec::new());
        for entry in entries {
            assert!(entry.sequence < self.limits.sequence_count);
            let first_output = entry.tokens.len().strict_sub(entry.output_masks.len());
            for (index, &token) in entry.tokens.iter().enumerate() {
                tokens.push(token as llama_token);
                sequences.push(entry.sequence as llama_seq_id);
                output_flags.push(i8::from(index >= first_output));
            }
        }
        // SAFETY: the model is alive.
        let row_length = unsafe { llama_model_n_embd_inp(self.model.as_ptr()) } as usize;
        assert!(input.embeddings.is_none_or(|embeddings| embeddings.len() == tokens.len() * row_length));
        let outputs: Vec<_> = (0..output_flags.len()).filter(|&index| output_flags[index] == 1).collect();
        assert!(tokens.len() <= self.limits.batch_size && outputs.len() <= self.limits.max_outputs);
        let mut sequence_lists: Vec<_> = sequences.iter_mut().map(ptr::from_mut).collect();
        let mut list_lengths = vec![1; tokens.len()];
        let batch = llama_batch {
            n_tokens: tokens.len() as i32,
            token: if input.embeddings.is_some() { ptr::null_mut() } else { tokens.as_mut_ptr() },
            embd: input.embeddings.map_or(ptr::null(), <[f32]>::as_ptr).cast_mut(),
            pos: input.positions.as_ptr().cast_mut(),
            n_seq_id: list_lengths.as_mut_ptr(),
            seq_id: sequence_lists.as_mut_ptr(),
            logits: output_flags.as_mut_ptr(),
        };

        self.sync_adapters();
        let (raw, memory, mut status) = (self.as_ptr(), self.get_memory(), 0);
        self.threadpool.begin_forward(entries, logged_batch, memory);
        // SAFETY: the arrays and the flag outlive the call, and llama.cpp checks the token ids and the positions.
        let decode = || unsafe {
            let is_causal = llama_get_causal_attn(raw);
            llama_set_causal_attn(raw, is_causal && !input.is_non_causal);
            llama_set_abort_callback(raw, Some(is_interrupted), ptr::from_ref(interrupt).cast_mut().cast());
            status = shim::tramline_decode(raw, batch);
            llama_synchronize(raw);
            llama_set_abort_callback(raw, None, ptr::null_mut());
            llama_set_causal_attn(raw, is_causal);
            (status == 0).then_some(outputs)
        };
        let result = self.threadpool.run_graph(interrupt, || log::capture_error_log(decode))?;
        result.map_err(|cause| match status {
            DECODE_KV_CACHE_FULL => BackendError::KvCacheFull { token_count: tokens.len() },
            DECODE_ABORTED => BackendError::Interrupted,
            _ => BackendError::Evaluation(cause),
        })
    }

    /// Whether the last forward pass ran with the model's current adapters.
    pub fn has_current_adapters(&self) -> bool {
        self.model.get_adapters().get_fingerprints() == self.adapters.get_fingerprints()
    }

    fn sync_adapters(&mut self) {
        let current = self.model.get_adapters();
        if !Arc::ptr_eq(&current, &self.adapters) {
            // SAFETY: the context is alive and idle, and the adapters are kept until it has others.
            unsafe { current.apply_to_context(self.as_ptr()) };
            self.adapters = current;
        }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the context. Its pool, adapters and model are dropped after it.
        unsafe { llama_free(self.as_ptr()) }
    }
}
