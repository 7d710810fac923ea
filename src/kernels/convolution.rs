//! The short causal convolution of recurrent layers, and the concatenation that builds its input.
//!
//! ggml lays that input out by channel, and computes both element by element. These take blocks of channels instead.

use std::cell::Cell;
use std::ops::Range;

use super::UpdateLog;
use super::output::Output;
use super::strided_rows::StridedRows;
use super::worker::Worker;

/// One cache line of channels.
const BLOCK_SIZE: usize = 16;
const TASK_SIZE: usize = 16 * BLOCK_SIZE;
const MAX_TAP_COUNT: usize = 8;

type Block = [f32; BLOCK_SIZE];

thread_local! {
    static COLUMNS: Cell<Vec<Block>> = Cell::default();
}

/// The sizes of one layer's convolution over a batch of equally long sequences.
#[derive(Clone, Copy)]
pub struct ConvolutionShape {
    pub sequence_count: usize,
    pub channel_count: usize,
    /// The inputs per channel in the state: one less than the taps.
    pub state_width: usize,
    pub token_count: usize,
}

/// Where one sequence keeps its state and the inputs of its last `rollback_count` tokens.
pub struct ConvolutionLog<'a> {
    /// One per task.
    pub logs: &'a [UpdateLog],
    pub rollback_count: usize,
}

impl ConvolutionShape {
    pub fn is_supported(self) -> bool {
        self.channel_count.is_multiple_of(BLOCK_SIZE) && self.state_width < MAX_TAP_COUNT
    }

    pub fn count_tasks_per_sequence(self) -> usize {
        self.channel_count.div_ceil(TASK_SIZE)
    }

    /// Writes each channel's state, then its tokens. `tokens` has a head per sequence and a position per token.
    pub fn concatenate(self, states: &[f32], tokens: StridedRows<f32>, output: Output, worker: Worker) {
        let column_count = self.state_width + self.token_count;
        let mut rows = vec![0.0; BLOCK_SIZE * column_count];
        self.run_tasks(worker, |sequence, _, channels| {
            for channel in channels.step_by(BLOCK_SIZE) {
                let first_row = sequence * self.channel_count + channel;
                let states = &states[first_row * self.state_width..][..BLOCK_SIZE * self.state_width];
                for column in 0..self.state_width {
                    scatter(&gather(&states[column..], self.state_width), &mut rows[column..], column_count);
                }
                for token in 0..self.token_count {
                    let block = &tokens.get_row(token, sequence)[channel..].as_chunks().0[0];
                    scatter(block, &mut rows[self.state_width + token..], column_count);
                }
                // SAFETY: only this task writes these channels.
                unsafe { output.write(first_row * column_count, &rows) };
            }
        });
    }

    /// `inputs` is the result of `concatenate`, and `weights` has each channel's taps. `logs` is empty, or has an
    /// element per sequence. The output is indexed by sequence, token and channel.
    pub fn convolve(self, inputs: &[f32], weights: &[f32], logs: &[ConvolutionLog], output: Output, worker: Worker) {
        let (column_count, tap_count) = (self.state_width + self.token_count, self.state_width + 1);
        let (mut columns, mut taps) = (COLUMNS.take(), [[0.0; BLOCK_SIZE]; MAX_TAP_COUNT]);
        self.run_tasks(worker, |sequence, task, channels| {
            let mut log = logs.get(sequence).map(|log| (log.logs[task].lock(), log.rollback_count));
            log.iter_mut().for_each(|(values, _)| values.clear());
            for channel in channels.step_by(BLOCK_SIZE) {
                let inputs = &inputs[(sequence * self.channel_count + channel) * column_count..];
                columns.clear();
                columns.extend((0..column_count).map(|column| gather(&inputs[column..], column_count)));
                for (index, tap) in taps[..tap_count].iter_mut().enumerate() {
                    *tap = gather(&weights[channel * tap_count + index..], tap_count);
                }
                for (token, window) in columns.windows(tap_count).enumerate() {
                    let mut sums = [0.0; BLOCK_SIZE];
                    for (column, tap) in window.iter().zip(&taps) {
                        sums = std::array::from_fn(|lane| sums[lane] + column[lane] * tap[lane]);
                    }
                    // SAFETY: only this task writes these channels.
                    unsafe {
                        output.write((sequence * self.token_count + token) * self.channel_count + channel, &sums)
                    };
                }
                if let Some((values, rollback_count @ 1..)) = &mut log {
                    values.extend_from_slice(columns[self.token_count - *rollback_count..].as_flattened());
                }
            }
        });
        COLUMNS.set(columns);
    }

    /// The state after the first `token_count` of the logged tokens.
    pub fn restore_state(self, logs: &[UpdateLog], token_count: usize) -> Vec<f32> {
        let mut state = vec![0.0; self.channel_count * self.state_width];
        for (log, state) in logs.iter().zip(state.chunks_mut(TASK_SIZE * self.state_width)) {
            let (log, blocks) = (log.lock(), state.chunks_exact_mut(BLOCK_SIZE * self.state_width));
            for (logged, rows) in log.chunks_exact(log.len() / blocks.len()).zip(blocks) {
                for (column, block) in logged.as_chunks().0[token_count..][..self.state_width].iter().enumerate() {
                    scatter(block, &mut rows[column..], self.state_width);
                }
            }
        }
        state
    }

    /// `task` gets a sequence, the task's index within it, and its channels.
    fn run_tasks(self, worker: Worker, mut task: impl FnMut(usize, usize, Range<usize>)) {
        let task_count = self.count_tasks_per_sequence();
        worker.run_tasks(self.sequence_count * task_count, |index| {
            let start = index % task_count * TASK_SIZE;
            task(index / task_count, index % task_count, start..self.channel_count.min(start + TASK_SIZE));
        });
    }
}

#[inline(always)]
fn gather(values: &[f32], stride: usize) -> Block {
    std::array::from_fn(|lane| values[lane * stride])
}

#[inline(always)]
fn scatter(block: &Block, values: &mut [f32], stride: usize) {
    (0..BLOCK_SIZE).for_each(|lane| values[lane * stride] = block[lane]);
}
