//! The gated delta rule, with deferred state updates for draft tokens.
//!
//! A token updates a head's state matrix to `decay * state + outer(delta, key)`. For a draft token the kernel logs
//! those three factors and leaves the stored state unchanged. The next call replays the accepted entries, with
//! bit-identical results, so rollback needs no copy of the state.

use std::cell::Cell;
use std::ops::Range;

use super::UpdateLog;
use super::output::Output;
use super::simd::{InstructionSet, Kernel, MAX_LANES, Simd};
use super::strided_rows::StridedRows;
use super::worker::Worker;

const MAX_HEAD_SIZE: usize = 256;
/// Independent accumulators in a dot product, to hide the latency of a multiply-add.
const UNROLL: usize = 4;

thread_local! {
    static SPARE_LOG: Cell<Vec<f32>> = Cell::default();
}

/// One sequence's tokens in one layer.
pub struct DeltaNetInputs<'a> {
    pub queries: StridedRows<'a, f32>,
    pub keys: StridedRows<'a, f32>,
    pub values: StridedRows<'a, f32>,
    /// The logarithm of the decay, indexed by token and then head.
    pub log_decays: &'a [f32],
    pub betas: &'a [f32],
    /// How many of the last tokens are logged instead of committed.
    pub rollback_count: usize,
    /// Indexed by token, head and row.
    pub output: Output<'a>,
}

/// One sequence's state in one layer.
pub struct DeltaNetState<'a> {
    pub head_size: usize,
    /// The matrices, indexed by head, row and column. `source` is only read, and may alias `destination`.
    pub source: Output<'a>,
    pub destination: Output<'a>,
    /// One per head. Each update is the decay, the key and the delta.
    pub logs: &'a [UpdateLog],
    /// The logged updates to apply first.
    pub replay: Range<usize>,
}

impl DeltaNetState<'_> {
    pub fn supports_head_size(head_size: usize) -> bool {
        head_size.is_multiple_of(MAX_LANES) && head_size <= MAX_HEAD_SIZE
    }

    /// Applies `replay` on the calling thread, and leaves the logs unchanged.
    pub fn flush(&self, instructions: InstructionSet) {
        for (head, log) in self.logs.iter().enumerate() {
            instructions.run(HeadKernel { state: self, inputs: None, head, old_log: &log.lock(), new_log: &mut [] });
        }
    }
}

/// Runs one layer for every sequence of a batch. The sequences have the same head count.
pub fn run_delta_net(sequences: &[(DeltaNetState, DeltaNetInputs)], worker: Worker) {
    let (instructions, head_count) = (worker.instructions(), sequences[0].0.logs.len());
    worker.run_tasks(sequences.len() * head_count, |task| {
        let ((state, inputs), head) = (&sequences[task / head_count], task % head_count);
        let (mut log, mut new_log) = (state.logs[head].lock(), SPARE_LOG.take());
        new_log.resize(inputs.rollback_count * get_entry_size(state.head_size), 0.0);
        instructions.run(HeadKernel { state, inputs: Some(inputs), head, old_log: &log, new_log: &mut new_log });
        SPARE_LOG.set(std::mem::replace(&mut log, new_log));
    });
}

fn get_entry_size(head_size: usize) -> usize {
    1 + 2 * head_size
}

struct HeadKernel<'a> {
    state: &'a DeltaNetState<'a>,
    inputs: Option<&'a DeltaNetInputs<'a>>,
    head: usize,
    old_log: &'a [f32],
    new_log: &'a mut [f32],
}

impl Kernel for HeadKernel<'_> {
    /// Rows are independent, so it takes `S::LANES` of them at a time, transposed to one row per lane.
    #[inline(always)]
    fn run<S: Simd, const ROWS: usize, const TOKENS: usize, const WIDTH: usize>(self, simd: S) {
        let Self { state, inputs, head, old_log, new_log } = self;
        let (head_size, head_count, entry_size) = (state.head_size, state.logs.len(), get_entry_size(state.head_size));
        let scale = simd.splat((head_size as f32).sqrt().recip());
        let mut columns = [simd.splat(0.0); MAX_HEAD_SIZE];
        let columns = &mut columns[..head_size];
        for first_row in (0..head_size).step_by(S::LANES) {
            let offset = (head * head_size + first_row) * head_size;
            load_columns(simd, state.source, offset, columns);
            for entry in old_log[state.replay.start * entry_size..state.replay.end * entry_size].chunks(entry_size) {
                let (key, deltas) = entry[1..].split_at(head_size);
                let (decay, delta) = (simd.splat(entry[0]), simd.load(&deltas[first_row..]));
                for (column, &key) in columns.iter_mut().zip(key) {
                    *column = update_column(simd, *column, decay, delta, key);
                }
            }
            let Some(inputs) = inputs else {
                store_columns(simd, columns, state.destination, offset);
                continue;
            };
            let token_count = inputs.values.position_count;
            let commit_count = token_count - inputs.rollback_count;
            for token in 0..token_count {
                let query = inputs.queries.get_row(token, head % inputs.queries.head_count);
                let key = inputs.keys.get_row(token, head % inputs.keys.head_count);
                let gate_index = token * head_count + head;
                let decay = inputs.log_decays[gate_index].exp();
                let value = simd.load(&inputs.values.get_row(token, head)[first_row..]);
                let error = simd.mul_add(dot_columns(simd, columns, key), simd.splat(-decay), value);
                let delta = simd.mul(error, simd.splat(inputs.betas[gate_index]));

                let mut result = [0.0; MAX_LANES];
                let product = update_and_dot_columns(simd, columns, simd.splat(decay), delta, key, query);
                simd.store(&mut result, simd.mul(product, scale));
                // SAFETY: only this task writes this head's output.
                unsafe { inputs.output.write(gate_index * head_size + first_row, &result[..S::LANES]) };

                if token + 1 == commit_count {
                    store_columns(simd, columns, state.destination, offset);
                } else if token >= commit_count {
                    let entry = &mut new_log[(token - commit_count) * entry_size..][..entry_size];
                    if first_row == 0 {
                        entry[0] = decay;
                        entry[1..][..head_size].copy_from_slice(key);
                    }
                    simd.store(&mut entry[1 + head_size + first_row..], delta);
                }
            }
        }
    }
}

#[inline(always)]
fn update_column<S: Simd>(simd: S, column: S::Float, decay: S::Float, delta: S::Float, key: f32) -> S::Float {
    simd.mul_add(delta, simd.splat(key), simd.mul(column, decay))
}

#[inline(always)]
fn add_sums<S: Simd>(simd: S, sums: [S::Float; UNROLL]) -> S::Float {
    simd.add(simd.add(sums[0], sums[1]), simd.add(sums[2], sums[3]))
}

#[inline(always)]
fn dot_columns<S: Simd>(simd: S, columns: &[S::Float], vector: &[f32]) -> S::Float {
    let mut sums = [simd.splat(0.0); UNROLL];
    for (columns, vector) in columns.as_chunks::<UNROLL>().0.iter().zip(vector.as_chunks::<UNROLL>().0) {
        for index in 0..UNROLL {
            sums[index] = simd.mul_add(columns[index], simd.splat(vector[index]), sums[index]);
        }
    }
    add_sums(simd, sums)
}

/// Returns the updated state times `query`.
#[inline(always)]
fn update_and_dot_columns<S: Simd>(
    simd: S,
    columns: &mut [S::Float],
    decay: S::Float,
    delta: S::Float,
    key: &[f32],
    query: &[f32],
) -> S::Float {
    let mut sums = [simd.splat(0.0); UNROLL];
    let vectors = key.as_chunks::<UNROLL>().0.iter().zip(query.as_chunks::<UNROLL>().0);
    for (columns, (key, query)) in columns.as_chunks_mut::<UNROLL>().0.iter_mut().zip(vectors) {
        for index in 0..UNROLL {
            columns[index] = update_column(simd, columns[index], decay, delta, key[index]);
            sums[index] = simd.mul_add(columns[index], simd.splat(query[index]), sums[index]);
        }
    }
    add_sums(simd, sums)
}

/// Reads the `S::LANES` rows at `offset`.
#[inline(always)]
fn load_columns<S: Simd>(simd: S, source: Output, offset: usize, columns: &mut [S::Float]) {
    let head_size = columns.len();
    // SAFETY: only this task accesses this head's matrix, and the slice is dropped before the task writes to it.
    let rows = unsafe { source.read(offset, S::LANES * head_size) };
    for (block, columns) in columns.chunks_exact_mut(S::LANES).enumerate() {
        let mut square = [simd.splat(0.0); MAX_LANES];
        for (row, vector) in square.iter_mut().enumerate().take(S::LANES) {
            *vector = simd.load(&rows[row * head_size + block * S::LANES..]);
        }
        columns.copy_from_slice(&simd.transpose(square)[..S::LANES]);
    }
}

#[inline(always)]
fn store_columns<S: Simd>(simd: S, columns: &[S::Float], destination: Output, offset: usize) {
    for (block, block_columns) in columns.chunks_exact(S::LANES).enumerate() {
        let mut square = [simd.splat(0.0); MAX_LANES];
        square[..S::LANES].copy_from_slice(block_columns);
        for (row, &vector) in simd.transpose(square).iter().enumerate().take(S::LANES) {
            let mut values = [0.0; MAX_LANES];
            simd.store(&mut values, vector);
            // SAFETY: only this task writes this head's matrix.
            unsafe { destination.write(offset + row * columns.len() + block * S::LANES, &values[..S::LANES]) };
        }
    }
}
