//! Embeddings and reranking, in a context of their own that is created on first use.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use llama_cpp_sys_2::*;

use super::batch_input::BatchInput;
use super::cache_layout::KERNEL_BATCH_SIZE;
use super::runner::{ContextLimits, Runner};
use super::weights::read_weight_row;
use super::{ContextOptions, LlamaError, Model, Pooling};
use crate::backend::{BackendError, BatchEntry, PooledChunk, PoolingModel, PoolingTask};
use crate::vocab::Token;

const MIN_CONTEXT_SIZE: usize = 512;
const MAX_BATCHED_TEXTS: usize = 32;

pub struct LlamaPoolingModel {
    model: Arc<Model>,
    options: ContextOptions,
    pooling: Pooling,
    /// Whether a text can be split into chunks. An encoder requires all of it in one forward pass.
    is_causal: bool,
    runner: Option<Runner>,
}

/// Whether the model has the weights that turn a pooled vector into a score.
fn has_classifier_head(model: &Model) -> bool {
    model.find_tensor("cls.output.weight").is_some()
        || model.find_tensor("cls.weight").is_some_and(|weights| weights.get_shape()[1] == 1)
}

impl LlamaPoolingModel {
    /// `pooling` defaults to the model's, then to ranking if it has a classifier head, and then to the mean.
    pub fn new(model: Arc<Model>, options: ContextOptions, pooling: Option<Pooling>, is_causal: bool) -> Self {
        let metadata = model.get_architecture_metadata("pooling_type");
        let stored = Pooling::ALL.into_iter().find(|pooling| metadata == Some(pooling.to_llama().to_string()));
        let default = if has_classifier_head(&model) { Pooling::Rank } else { Pooling::Mean };
        Self { model, options, pooling: pooling.or(stored).unwrap_or(default), is_causal, runner: None }
    }

    /// Returns a runner that fits a text of `token_count` tokens.
    pub(super) fn get_runner(&mut self, token_count: usize) -> Result<&mut Runner, LlamaError> {
        let runner = match self.runner.take().filter(|runner| runner.limits.cell_count >= token_count) {
            Some(runner) => runner,
            None => {
                let max_tokens = self.options.get_max_sequence_length(&self.model);
                let cell_count = token_count.next_power_of_two().max(MIN_CONTEXT_SIZE).min(max_tokens);
                let batch_size = if self.is_causal { KERNEL_BATCH_SIZE.min(cell_count) } else { cell_count };
                // llama.cpp would split recurrent sequences of different lengths over several graphs.
                let sequence_count =
                    if self.model.has_recurrent_state() { 1 } else { MAX_BATCHED_TEXTS.min(batch_size) };
                let limits = ContextLimits {
                    cell_count,
                    sequence_count,
                    batch_size,
                    max_outputs: batch_size,
                    snapshot_count: 0,
                };
                Runner::new(self.model.clone(), &self.options, limits, Some(self.pooling.to_llama()))?
            }
        };
        Ok(self.runner.insert(runner))
    }

    /// llama.cpp adds BERT's embedding of segment 0 to every token. These input embeddings add the difference to that
    /// of segment 1 after the first separator. `None` for a model without segments.
    fn embed_segments(&self, entries: &[BatchEntry]) -> Option<Vec<f32>> {
        let segments = self.model.find_tensor("token_types.weight").filter(|table| table.get_shape()[1] > 1)?;
        let (table, separator) = (self.model.find_tensor("token_embd.weight")?, self.model.get_wordpiece_separator()?);
        let read_row = |table, index| {
            let mut row = vec![0.0; segments.get_shape()[0]];
            // SAFETY: llama.cpp checked that both tables have this width and a row per token or segment.
            unsafe { read_weight_row(table, index, &mut row) };
            row
        };
        let (first_segment, second_segment) = (read_row(segments, 0), read_row(segments, 1));
        let mut embeddings = Vec::new();
        for entry in entries {
            let mut is_second = false;
            for &token in entry.tokens {
                let offsets = first_segment.iter().zip(&second_segment).map(|(first, second)| second - first);
                let row = read_row(table, token as usize).into_iter().zip(offsets);
                embeddings.extend(row.map(|(value, offset)| if is_second { value + offset } else { value }));
                is_second |= token == separator;
            }
        }
        Some(embeddings)
    }
}

/// The entries of one batch: a chunk of the first input if it does not fit, and otherwise whole inputs.
fn select_entries(inputs: &[Vec<Token>], start: usize, limits: ContextLimits) -> Vec<BatchEntry<'_>> {
    let first_tokens = &inputs[0][start..inputs[0].len().min(start + limits.batch_size)];
    let mut entries = vec![BatchEntry { start, tokens: first_tokens, ..BatchEntry::default() }];
    let mut token_count = start + first_tokens.len();
    for (sequence, tokens) in inputs.iter().enumerate().take(limits.sequence_count).skip(1) {
        token_count += tokens.len();
        if token_count > limits.batch_size {
            break;
        }
        entries.push(BatchEntry { sequence, tokens, ..BatchEntry::default() });
    }
    entries
}

impl PoolingModel for LlamaPoolingModel {
    fn validate_inputs(&self, task: PoolingTask, inputs: &[Vec<Token>]) -> Result<(), BackendError> {
        let problem = match (task, self.pooling == Pooling::Rank) {
            (PoolingTask::Rank, _) if !has_classifier_head(&self.model) => {
                Some("rerank requires a reranking model, and this one has no classifier head")
            }
            (PoolingTask::Rank, false) => Some("rerank requires this model to be loaded with pooling_type: 'rank'"),
            (PoolingTask::Embed, true) => Some("this model is a reranker and has no embeddings; use rerank"),
            _ => None,
        };
        problem.map_or(Ok(()), |problem| Err(BackendError::Unsupported(problem)))?;
        let max_tokens = self.options.get_max_sequence_length(&self.model);
        inputs.iter().enumerate().try_for_each(|(index, tokens)| match tokens.len() {
            0 => Err(BackendError::EmptyText { index }),
            token_count if token_count > max_tokens => {
                Err(BackendError::TextTooLong { index, token_count, max_tokens })
            }
            _ => Ok(()),
        })
    }

    fn pool_batch(
        &mut self,
        inputs: &[Vec<Token>],
        start: usize,
        interrupt: &AtomicBool,
    ) -> Result<Vec<PooledChunk>, BackendError> {
        let to_error = |error: LlamaError| BackendError::Evaluation(error.to_string());
        let (limits, pooling) = (self.get_runner(inputs[0].len()).map_err(to_error)?.limits, self.pooling);
        // An empty mask skips the output layer.
        let masks = vec![Some(Arc::new(self.model.vocabulary.trie().alloc_token_set())); limits.batch_size];
        let mut entries = select_entries(inputs, start, limits);
        entries.iter_mut().for_each(|entry| entry.output_masks = &masks[..entry.tokens.len()]);
        let mut input = BatchInput::from_text(&entries, |entry| entry.start as llama_pos);
        let embeddings = if pooling == Pooling::Rank { self.embed_segments(&entries) } else { None };
        if let Some(embeddings) = &embeddings {
            input = input.with_embeddings(embeddings);
        }
        // SAFETY: the model is alive.
        let width = if pooling == Pooling::Rank { 1 } else { unsafe { llama_model_n_embd_out(self.model.as_ptr()) } };
        let runner = self.get_runner(inputs[0].len()).map_err(to_error)?;
        if start == 0 {
            // SAFETY: the context is alive, and the call accepts the null memory of an encoder.
            unsafe { llama_memory_clear(runner.get_memory(), false) };
        }
        runner.decode(&entries, &input, None, interrupt)?;

        let read_chunk = |(entry, input): (&BatchEntry, &Vec<Token>)| {
            let token_count = entry.tokens.len();
            let weight = match pooling {
                Pooling::Mean => token_count as f32 / input.len() as f32,
                Pooling::Cls => f32::from(entry.start == 0),
                Pooling::Last | Pooling::Rank => f32::from(entry.start + token_count == input.len()),
            };
            // SAFETY: the context is alive. Unless null, the vector has `width` elements until the next forward pass.
            let vector = unsafe {
                let first = llama_get_embeddings_seq(runner.as_ptr(), entry.sequence as llama_seq_id);
                (!first.is_null()).then(|| std::slice::from_raw_parts(first, width as usize))
            };
            let vector = vector.ok_or(BackendError::Unsupported("this model has no embeddings"))?;
            Ok(PooledChunk { token_count, vector: vector.iter().map(|value| weight * value).collect() })
        };
        entries.iter().zip(inputs).map(read_chunk).collect()
    }

    fn pause_threadpool(&mut self) {
        self.runner.iter_mut().for_each(|runner| runner.threadpool.pause());
    }
}
