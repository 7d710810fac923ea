//! Bounded rollback of recurrent state, which llama.cpp updates in place.

use std::ptr;
use std::sync::Arc;

use llama_cpp_sys_2::*;

use super::positions::PositionMap;
use super::shim;
use super::state_log::{LoggedBatch, LoggedEntry, StateLog};
use crate::backend::{BatchEntry, SequenceId};

/// Bounds the log, which takes under a megabyte per token in a small model.
const MAX_LOGGED_TOKENS: usize = 32;

pub enum RollbackMethod {
    /// The KV cache manager checkpoints and replays instead.
    None,
    /// llama.cpp keeps a copy of the state for this many tokens.
    Snapshots(usize),
    /// Our kernels log the updates of draft tokens.
    Log(Arc<StateLog>),
}

/// Token counts of one sequence.
#[derive(Clone, Copy, Default)]
struct Lengths {
    current: usize,
    /// The lower bound of rollback. `usize::MAX` if the state is invalid.
    min: usize,
    /// At the end of its last forward pass.
    evaluated: usize,
    /// Before the first logged token.
    log_start: usize,
    /// The tokens that the stored delta-net state includes. The logged tokens from here to `current` are still to be
    /// applied.
    committed: usize,
}

pub struct RecurrentState {
    /// The address of the context's memory, which outlives this.
    memory: usize,
    pub method: RollbackMethod,
    lengths: Vec<Lengths>,
}

impl RecurrentState {
    /// # Safety
    /// `memory` has `sequence_count` sequences and outlives the result. No method is called during a forward pass.
    pub unsafe fn new(memory: llama_memory_t, sequence_count: usize, method: RollbackMethod) -> Self {
        Self { memory: memory.expose_provenance(), method, lengths: vec![Lengths::default(); sequence_count] }
    }

    pub fn get_max_rollback(&self) -> usize {
        match self.method {
            RollbackMethod::None => 0,
            RollbackMethod::Snapshots(count) => count,
            RollbackMethod::Log(_) => MAX_LOGGED_TOKENS,
        }
    }

    pub fn get_min_length(&self, sequence: SequenceId) -> usize {
        self.lengths[sequence].min
    }

    /// Records that the sequence was emptied, or loaded with the state after `length` tokens.
    pub fn reset_sequence(&mut self, sequence: SequenceId, length: usize) {
        self.lengths[sequence] =
            Lengths { current: length, min: length, evaluated: length, log_start: length, committed: length };
        if let RollbackMethod::Log(log) = &self.method {
            log.clear(sequence);
        }
    }

    /// The kernels' view of the next forward pass. `ids` maps each sequence to llama.cpp's id for it.
    pub fn describe_batch(&self, entries: &[BatchEntry], ids: &[llama_seq_id]) -> Option<LoggedBatch> {
        let RollbackMethod::Log(log) = &self.method else { return None };
        let describe_entry = |entry: &BatchEntry| {
            let Lengths { current, log_start, committed, .. } = self.lengths[entry.sequence];
            let replay = committed - log_start..current - log_start;
            LoggedEntry { sequence: entry.sequence, replay, rollback_count: entry.rollback_count }
        };
        // llama.cpp moves states unless they are in consecutive rows already.
        let rows: Option<Vec<_>> = entries.iter().map(|entry| self.get_row(ids[entry.sequence])).collect();
        let first_row = rows.filter(|rows| rows.windows(2).all(|pair| pair[0] + 1 == pair[1])).map(|rows| rows[0]);
        Some(LoggedBatch { log: log.clone(), entries: entries.iter().map(describe_entry).collect(), first_row })
    }

    pub fn finish_forward(&mut self, entries: &[BatchEntry]) {
        // A forward pass may move any sequence's state, without its snapshots.
        self.lengths.iter_mut().for_each(|lengths| lengths.min = lengths.min.max(lengths.current));
        for entry in entries {
            let length = entry.start + entry.tokens.len();
            let min = length - entry.rollback_count;
            self.lengths[entry.sequence] =
                Lengths { current: length, min, evaluated: length, log_start: min, committed: min };
        }
    }

    /// A failed forward pass leaves some layers updated. With several entries it may have been moving other states.
    pub fn invalidate_sequences(&mut self, entries: &[BatchEntry]) {
        match entries {
            [entry] => self.lengths[entry.sequence].min = usize::MAX,
            _ => self.lengths.iter_mut().for_each(|lengths| lengths.min = usize::MAX),
        }
    }

    /// Selects the state after `length` tokens, within the rollback range. Returns the previous length.
    pub fn seek_sequence(
        &mut self,
        sequence: SequenceId,
        id: llama_seq_id,
        length: usize,
        positions: &PositionMap,
    ) -> usize {
        let Lengths { current, min, evaluated, log_start, .. } = self.lengths[sequence];
        if length == current {
            return current;
        }
        assert!((min..=evaluated).contains(&length), "length {length} is outside the rollback range");
        let mut snapshot_index = 0;
        if let RollbackMethod::Log(log) = &self.method {
            let row = self.get_row(id).expect("a non-empty sequence has a state");
            // SAFETY: no forward pass is running, and the row is this sequence's.
            unsafe { log.restore_convolution_state(sequence, row, length - log_start) };
        } else {
            snapshot_index = evaluated - length;
        }
        // SAFETY: the memory is alive and has this sequence, and the snapshot is within `n_rs_seq`.
        unsafe {
            shim::tramline_seek_state(self.get_memory(), id, positions.get_last_position(length), snapshot_index as u32)
        };
        self.lengths[sequence].current = length;
        current
    }

    /// Applies the pending logged updates, so that llama.cpp can serialize the state.
    pub fn flush_sequence(&mut self, sequence: SequenceId, id: llama_seq_id) {
        let Lengths { current, log_start, committed, .. } = self.lengths[sequence];
        if let RollbackMethod::Log(log) = &self.method
            && committed < current
        {
            let row = self.get_row(id).expect("a non-empty sequence has a state");
            // SAFETY: no forward pass is running, and the row is this sequence's.
            unsafe { log.flush_delta_net_state(sequence, row, committed - log_start..current - log_start) };
            (self.lengths[sequence].committed, self.lengths[sequence].min) = (current, current);
        }
    }

    fn get_memory(&self) -> llama_memory_t {
        ptr::with_exposed_provenance_mut(self.memory)
    }

    fn get_row(&self, id: llama_seq_id) -> Option<usize> {
        // SAFETY: the memory is alive and has this sequence.
        unsafe { shim::tramline_get_state_row(self.get_memory(), id) }.try_into().ok()
    }
}
