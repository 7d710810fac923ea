//! A llama.cpp context as a `Backend`.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use llama_cpp_sys_2::*;
use xxhash_rust::xxh3::xxh3_64;

use super::batch_input::BatchInput;
use super::cache_layout::CacheLayout;
use super::matmul_statistics::GGML_TOKEN_COST;
use super::positions::PositionMap;
use super::recurrent::{RecurrentState, RollbackMethod};
use super::runner::Runner;
use super::state_export::write_state;
use super::state_log::StateLog;
use super::{ContextOptions, LlamaError, Model, info, shim};
use crate::backend::{
    Backend, BackendCapabilities, BackendError, BatchEntry, CostTable, SequenceId, StateFingerprint, iter_image_chunks,
    measure_cost_table,
};
use crate::vocab::Token;

const WHOLE_STATE: llama_state_seq_flags = 0;
/// `LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY`, a macro that the bindings lack. `shim.cpp` asserts its value.
const PARTIAL_STATE: llama_state_seq_flags = 1;

pub struct Context {
    /// `None` if `llama_memory_seq_rm` alone can truncate a sequence.
    recurrent_state: Option<RecurrentState>,
    runner: Runner,
    layout: CacheLayout,
    options: ContextOptions,
    context_size: usize,
    /// llama.cpp's id for each sequence.
    ids: Vec<llama_seq_id>,
    /// For each sequence.
    positions: Vec<PositionMap>,
    /// The batch index of each logit row of the last forward pass.
    output_indices: Vec<usize>,
    /// For a CPU, from the last probe. Any other forward pass may skip the output layer or be aborted.
    estimated_costs: CostTable,
}

impl Context {
    pub fn new(model: Arc<Model>, options: &ContextOptions) -> Result<Self, LlamaError> {
        let (layout, context_size) = (CacheLayout::new(&model, options), options.get_max_sequence_length(&model));
        let cell_count = layout.limits.cell_count;
        model.check_kv_cache_memory(layout.limits, options.cache)?;
        let runner = Runner::new(model, options, layout.limits, None)?;
        // SAFETY: the context is alive.
        if runner.get_memory().is_null() || !unsafe { llama_get_causal_attn(runner.as_ptr()) } {
            return Err(LlamaError::Encoder);
        }
        let ids = (0..layout.sequence_count as llama_seq_id).collect();
        let mut context = Self {
            recurrent_state: None,
            runner,
            positions: vec![PositionMap::default(); layout.sequence_count],
            layout,
            options: options.clone(),
            context_size,
            ids,
            output_indices: Vec::new(),
            estimated_costs: CostTable::from_roofline(GGML_TOKEN_COST),
        };
        match context.probe_rollback() {
            Ok(()) => Ok(context),
            Err(_) if context.runner.threadpool.has_unsupported_operation() => Err(LlamaError::UnsupportedRepacking),
            Err(error) => Err(LlamaError::Context { cell_count, cause: error.to_string() }),
        }
    }

    /// Runs one forward pass to find the rollback method that works for this model.
    fn probe_rollback(&mut self) -> Result<(), BackendError> {
        let (model, memory, sequence_count) = (self.runner.model.clone(), self.runner.get_memory(), self.ids.len());
        // SAFETY: the runner owns the memory, which has these sequences, and is dropped after the state.
        let create_state = |method| Some(unsafe { RecurrentState::new(memory, sequence_count, method) });
        if model.has_recurrent_state() {
            let kernels = model.kernels.filter(|_| self.layout.window_size == 0);
            // SAFETY: as above.
            let log = kernels.and_then(|instructions| unsafe { StateLog::new(memory, sequence_count, instructions) });
            // SAFETY: the context is alive. llama.cpp reports zero for an architecture without snapshots.
            let snapshot_count = unsafe { shim::tramline_get_snapshot_count(memory) } as usize;
            self.recurrent_state = create_state(match log {
                Some(log) => RollbackMethod::Log(Arc::new(log)),
                None if snapshot_count > 0 => RollbackMethod::Snapshots(snapshot_count),
                None => RollbackMethod::None,
            });
        }
        self.run_probe_forward()?;
        let has_rollback = match self.recurrent_state.as_ref().map(|state| &state.method) {
            Some(RollbackMethod::Log(log)) => log.covers_all_state(),
            Some(_) => true,
            // SAFETY: the memory is alive and has this sequence.
            None => unsafe { llama_memory_seq_rm(memory, self.ids[0], 1, -1) },
        };
        if !has_rollback {
            self.recurrent_state = create_state(RollbackMethod::None);
        }
        self.clear();
        Ok(())
    }

    fn run_probe_forward(&mut self) -> Result<(), BackendError> {
        let entry =
            BatchEntry { sequence: 0, start: 0, tokens: &[0, 0], output_masks: &[None], ..BatchEntry::default() };
        let result = self.forward(&[entry], &AtomicBool::new(false));
        self.pause_threadpool();
        if let (Ok(()), Some(statistics)) = (&result, self.runner.threadpool.get_matmul_statistics()) {
            self.estimated_costs = statistics.estimate_roofline().to_table(self.runner.threadpool.is_batch_invariant());
        }
        result
    }

    /// Removes the sequence's KV cells after its first `length` tokens. Its recurrent state must not be past those.
    fn remove_cells(&mut self, sequence: SequenceId, length: usize) -> bool {
        self.positions[sequence].truncate(length);
        let (id, position) = (self.ids[sequence], self.positions[sequence].get_position(length));
        // SAFETY: the memory is alive and has this sequence.
        unsafe { llama_memory_seq_rm(self.runner.get_memory(), id, position, -1) }
    }

    /// Also records the positions of an image.
    fn create_input<'a>(&mut self, entries: &[BatchEntry<'a>]) -> BatchInput<'a> {
        let [entry @ BatchEntry { image: Some(span), .. }] = entries else {
            return BatchInput::from_text(entries, |entry| self.positions[entry.sequence].get_position(entry.start));
        };
        let positions = &mut self.positions[entry.sequence];
        positions.push_chunk(span.start..span.get_end(), span.chunk.get_shape().position_count);
        BatchInput::from_image(entry, span, positions.get_position(span.start))
    }

    /// Without attention layers, llama.cpp runs sequences in one graph only if their ids are consecutive.
    fn assign_consecutive_ids(&mut self, entries: &[BatchEntry]) {
        for (id, entry) in (0..).zip(entries) {
            let owner = self.ids.iter().position(|&other| other == id).expect("the ids are a permutation");
            // SAFETY: the memory is alive, is recurrent, and has both sequences.
            unsafe { shim::tramline_swap_state_ids(self.runner.get_memory(), id, self.ids[entry.sequence]) };
            self.ids.swap(owner, entry.sequence);
        }
    }

    /// llama.cpp reuses a cell behind the window only if one sequence has it, so forks can fill the window's cache.
    fn trim_sliding_windows(&mut self) {
        for &id in self.ids.iter().filter(|_| self.layout.window_size > 0) {
            // SAFETY: the memory is alive and has this sequence.
            unsafe { shim::tramline_trim_window(self.runner.get_memory(), id, self.layout.window_size as llama_pos) };
        }
    }

    /// Replaces `bytes` with the state that later tokens overwrite, and returns whether it could.
    fn serialize_checkpoint(&self, id: llama_seq_id, bytes: &mut Vec<u8>) -> bool {
        // SAFETY: the context is alive and has this sequence, and the buffer has `size` bytes.
        unsafe {
            let size = llama_state_seq_get_size_ext(self.runner.as_ptr(), id, PARTIAL_STATE);
            bytes.reserve_exact(size.saturating_sub(bytes.len()));
            bytes.resize(size, 0);
            let written =
                llama_state_seq_get_data_ext(self.runner.as_ptr(), bytes.as_mut_ptr(), size, id, PARTIAL_STATE);
            bytes.truncate(written);
            written > 0
        }
    }

    /// Loads the state after `length` tokens. On failure the sequence is emptied.
    fn deserialize_state(
        &mut self,
        sequence: SequenceId,
        length: usize,
        flags: llama_state_seq_flags,
        bytes: &[u8],
    ) -> bool {
        let id = self.ids[sequence];
        // SAFETY: the context is alive and has this sequence, and the slice has that length.
        let is_valid = unsafe {
            shim::tramline_import_state(self.runner.as_ptr(), bytes.as_ptr(), bytes.len(), id, flags) == bytes.len()
                && llama_memory_seq_pos_max(self.runner.get_memory(), id)
                    == self.positions[sequence].get_last_position(length)
        } && self.remove_cells(sequence, length);
        match &mut self.recurrent_state {
            Some(state) if is_valid => state.reset_sequence(sequence, length),
            None if is_valid => {}
            _ => self.truncate(sequence, 0),
        }
        is_valid
    }
}

impl Backend for Context {
    fn get_capabilities(&self) -> BackendCapabilities {
        let CacheLayout { limits, batch_size, sequence_count, .. } = self.layout;
        BackendCapabilities {
            context_size: self.context_size,
            sequence_count,
            training_context_size: self.runner.model.get_training_context_size(),
            batch_size,
            max_outputs: limits.max_outputs,
            max_rollback: self.recurrent_state.as_ref().map_or(usize::MAX, RecurrentState::get_max_rollback),
            checkpoint_bytes: self.layout.get_checkpoint_bytes(self.recurrent_state.is_some(), self.context_size),
            is_recurrent: self.recurrent_state.is_some(),
            weight_bytes: self.runner.model.get_weight_bytes(),
        }
    }

    fn get_fingerprint(&self) -> StateFingerprint {
        let model = &self.runner.model;
        // Saved sessions hold the hash of this text, so a change to it discards their state.
        let configuration = (
            shim::tramline_get_state_version(),
            info::get_version(),
            self.options.cache,
            model.get_adapters().get_fingerprints(),
        );
        StateFingerprint { model: model.fingerprint, configuration: xxh3_64(format!("{configuration:?}").as_bytes()) }
    }

    fn measure_costs(&mut self) -> Result<CostTable, BackendError> {
        if !self.runner.model.devices.is_empty() {
            let table = measure_cost_table(self);
            self.pause_threadpool();
            return table;
        }
        // Timing a CPU would double the load time. With batch-invariant kernels, later timings refine the table.
        if !self.runner.has_current_adapters() {
            let result = self.run_probe_forward();
            self.clear();
            result?;
        }
        Ok(self.estimated_costs.clone())
    }

    fn reserve_image_batch(&mut self, token_count: usize) -> Result<(), BackendError> {
        // llama.cpp fixes the batch size when it creates a context.
        let options = ContextOptions { image_batch_size: token_count, ..self.options.clone() };
        let context = Self::new(self.runner.model.clone(), &options);
        *self = context.map_err(|error| BackendError::Evaluation(error.to_string()))?;
        Ok(())
    }

    fn get_expert_ratio(&self) -> f32 {
        self.runner.threadpool.get_matmul_statistics().map_or(1.0, |statistics| statistics.get_expert_ratio())
    }

    fn forward(&mut self, entries: &[BatchEntry], interrupt: &AtomicBool) -> Result<(), BackendError> {
        if self.recurrent_state.is_some() {
            assert!(entries.iter().all(|entry| entry.tokens.len() == entries[0].tokens.len()));
        }
        if entries.len() > 1 && self.runner.model.is_attention_free() {
            self.assign_consecutive_ids(entries);
        }
        let input = self.create_input(entries);
        let map_id = |entry: &BatchEntry<'_>| self.ids[entry.sequence] as SequenceId;
        let mapped: Vec<_> = entries.iter().map(|entry| BatchEntry { sequence: map_id(entry), ..*entry }).collect();
        let decode = |context: &mut Self| {
            let logged = context.recurrent_state.as_ref().and_then(|state| state.describe_batch(entries, &context.ids));
            context.runner.decode(&mapped, &input, logged, interrupt)
        };
        let mut result = decode(self);
        if self.layout.window_size > 0 && matches!(result, Err(BackendError::KvCacheFull { .. })) {
            self.trim_sliding_windows();
            result = decode(self);
        }
        match (&mut self.recurrent_state, &result) {
            (None, _) | (_, Err(BackendError::KvCacheFull { .. })) => {}
            (Some(state), Ok(_)) => state.finish_forward(entries),
            (Some(state), Err(_)) => state.invalidate_sequences(entries),
        }
        self.output_indices.clear();
        result.map(|indices| self.output_indices = indices)
    }

    fn get_logits(&mut self) -> Vec<&mut [f32]> {
        let (model, mut suppressed_count) = (&self.runner.model, 0);
        // SAFETY: the model is alive and owns the list of ids.
        let suppressed: Vec<_> = unsafe {
            let ids = llama_vocab_get_suppress_tokens(model.get_vocab(), &mut suppressed_count);
            (0..suppressed_count as usize).map(|index| ids.add(index).read() as usize).collect()
        };
        let get_row = |&index: &usize| {
            // SAFETY: the last batch computed these rows, which are disjoint and stay valid until the next batch.
            let logits = unsafe {
                std::slice::from_raw_parts_mut(
                    llama_get_logits_ith(self.runner.as_ptr(), index as i32),
                    model.vocabulary.size(),
                )
            };
            for &token in &suppressed {
                logits.get_mut(token).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY);
            }
            logits
        };
        self.output_indices.iter().map(get_row).collect()
    }

    fn get_min_length(&self, sequence: SequenceId) -> usize {
        if let Some(state) = &self.recurrent_state {
            return state.get_min_length(sequence);
        }
        let (memory, id) = (self.runner.get_memory(), self.ids[sequence]);
        // SAFETY: the memory is alive and has this sequence.
        let (first, last) = unsafe { (llama_memory_seq_pos_min(memory, id), llama_memory_seq_pos_max(memory, id)) };
        // Cells behind the sliding window may have been overwritten.
        let min_position = (first + self.layout.window_size.max(1) as llama_pos - 1).min(last + 1);
        if first <= 0 { 0 } else { self.positions[sequence].count_tokens_before(min_position as usize) }
    }

    fn truncate(&mut self, sequence: SequenceId, length: usize) {
        let id = self.ids[sequence];
        match &mut self.recurrent_state {
            Some(state) if length == 0 => state.reset_sequence(sequence, 0),
            Some(state) => drop(state.seek_sequence(sequence, id, length, &self.positions[sequence])),
            None => {}
        }
        assert!(self.remove_cells(sequence, length), "llama.cpp failed to truncate a sequence to {length} tokens");
    }

    fn copy_prefix(
        &mut self,
        source: SequenceId,
        target: SequenceId,
        length: usize,
        checkpoint: Option<&[u8]>,
    ) -> bool {
        // llama.cpp's shared recurrent cells ignore a pending rollback, so the target gets a copy.
        let mut exported = Vec::new();
        let needs_export = checkpoint.is_none() && self.recurrent_state.is_some();
        if needs_export && !self.export_checkpoint(source, length, &mut exported) {
            self.truncate(target, 0);
            return false;
        }
        if source != target {
            self.truncate(target, 0);
            // SAFETY: the memory is alive and has both sequences.
            unsafe { llama_memory_seq_cp(self.runner.get_memory(), self.ids[source], self.ids[target], -1, -1) };
            self.positions[target] = self.positions[source].clone();
        }
        let Some(bytes) = checkpoint.or(needs_export.then_some(&exported)) else {
            self.truncate(target, length);
            return true;
        };
        self.deserialize_state(target, length, PARTIAL_STATE, bytes)
    }

    fn export_checkpoint(&mut self, sequence: SequenceId, length: usize, bytes: &mut Vec<u8>) -> bool {
        let (id, positions) = (self.ids[sequence], &self.positions[sequence]);
        let Some(mut state) = self.recurrent_state.take() else {
            // llama.cpp exports the window that ends at a sequence's last position.
            let scratch_id = self.ids.len() as llama_seq_id;
            // SAFETY: the memory is alive, and has the scratch sequence whenever it has checkpoints.
            unsafe {
                let memory = self.runner.get_memory();
                llama_memory_seq_cp(memory, id, scratch_id, 0, positions.get_position(length));
                let is_exported = self.serialize_checkpoint(scratch_id, bytes);
                llama_memory_seq_rm(memory, scratch_id, 0, -1);
                return is_exported;
            }
        };
        let current_length = state.seek_sequence(sequence, id, length, positions);
        state.flush_sequence(sequence, id);
        let is_exported = self.serialize_checkpoint(id, bytes);
        state.seek_sequence(sequence, id, current_length, positions);
        self.recurrent_state = Some(state);
        is_exported
    }

    fn export_state(&mut self, sequence: SequenceId, writer: &mut dyn Write) -> io::Result<()> {
        let id = self.ids[sequence];
        self.recurrent_state.iter_mut().for_each(|state| state.flush_sequence(sequence, id));
        write_state(&self.runner, id, writer)
    }

    fn import_state(&mut self, sequence: SequenceId, tokens: &[Token], state: &[u8]) -> bool {
        for (range, position_count) in iter_image_chunks(tokens) {
            self.positions[sequence].push_chunk(range, position_count);
        }
        self.deserialize_state(sequence, tokens.len(), WHOLE_STATE, state)
    }

    fn clear(&mut self) {
        // SAFETY: the memory is alive.
        unsafe { llama_memory_clear(self.runner.get_memory(), false) };
        self.positions.fill(PositionMap::default());
        if let Some(state) = &mut self.recurrent_state {
            (0..self.ids.len()).for_each(|sequence| state.reset_sequence(sequence, 0));
        }
    }

    fn pause_threadpool(&mut self) {
        self.runner.threadpool.pause();
    }
}
