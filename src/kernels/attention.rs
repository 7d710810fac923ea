//! Attention over the KV cache.
//!
//! Keys are processed in blocks at fixed positions of their sequence, and a masked key adds exactly zero. So a
//! query's result is independent of the batch and of the cells that hold its keys.
#![allow(clippy::needless_range_loop, reason = "only counted loops are reliably unrolled into registers")]

use std::cell::Cell;
use std::ops::Range;

use super::cache_block::{CacheBlock, CacheRows, LINE_LENGTH, Line, Prefetcher};
use super::output::Output;
use super::simd::{Kernel, MAX_LANES, Simd};
use super::softmax::Softmax;
use super::span::{AttentionSpan, KEYS_PER_BLOCK};
use super::strided_rows::StridedRows;
use super::worker::Worker;

/// Queries that share each loaded vector of keys or values.
const TILE_SIZE: usize = 6;
/// Bounds a task's queries and accumulators, so that they stay in the L2 cache.
const QUERIES_PER_TASK: usize = 192;

type TileLines = [Line; TILE_SIZE];

/// The output is indexed by query position, then head.
pub struct Attention<'a> {
    pub queries: StridedRows<'a, f32>,
    pub keys: CacheRows<'a>,
    pub values: CacheRows<'a>,
    /// Every query position is in one of them.
    pub spans: &'a [AttentionSpan],
    pub scale: f32,
    /// Limits scores to plus or minus this value, through `tanh`.
    pub soft_cap: Option<f32>,
    /// Per head, the score of an extra key whose value is zero.
    pub sinks: Option<&'a [f32]>,
    pub output: Output<'a>,
}

struct Task<'a> {
    span: &'a AttentionSpan,
    key_heads: Range<usize>,
    /// Of each key head, numbered by position and then by query head.
    queries: Range<usize>,
}

impl Attention<'_> {
    pub fn is_supported(&self) -> bool {
        self.keys.get_head_size().is_multiple_of(MAX_LANES)
            && self.values.get_head_size().is_multiple_of(MAX_LANES)
            && self.keys.bytes.head_count == self.values.bytes.head_count
    }

    pub fn run(&self, worker: Worker) {
        let (instructions, mut tasks) = (worker.instructions(), Vec::new());
        let min_task_count = worker.thread_count().div_ceil(self.spans.len());
        self.spans.iter().for_each(|span| self.split_span(span, min_task_count, &mut tasks));
        let mut scratch = SCRATCH.take();
        worker.run_tasks(tasks.len(), |index| {
            instructions.run(AttentionKernel { attention: self, task: &tasks[index], scratch: &mut scratch });
        });
        SCRATCH.set(scratch);
    }

    fn split_span<'s>(&self, span: &'s AttentionSpan, min_task_count: usize, tasks: &mut Vec<Task<'s>>) {
        let (head_count, group_size) = (self.keys.bytes.head_count, self.get_group_size());
        let queries = span.queries.start * group_size..span.queries.end * group_size;
        // Few queries are memory-bound, and adjacent heads are contiguous in the cache.
        let head_part_count = head_count
            .div_ceil((QUERIES_PER_TASK / 4 / queries.len()).max(1))
            .next_multiple_of(min_task_count)
            .min(head_count);
        let mut query_part_count = queries.len().div_ceil(QUERIES_PER_TASK).max(min_task_count.div_ceil(head_count));
        // With many queries, an even load on the threads is worth unpacking the keys twice.
        if queries.len() >= 8 * TILE_SIZE && head_count < 4 * min_task_count {
            query_part_count = query_part_count.next_multiple_of(2);
        }
        let part_size = queries.len().div_ceil(query_part_count).next_multiple_of(if queries.len() > 2 * TILE_SIZE {
            TILE_SIZE
        } else {
            1
        });
        for part in 0..head_part_count {
            for start in queries.clone().step_by(part_size) {
                let key_heads = part * head_count / head_part_count..(part + 1) * head_count / head_part_count;
                tasks.push(Task { span, key_heads, queries: start..queries.end.min(start + part_size) });
            }
        }
    }

    /// Query heads per key head.
    #[inline(always)]
    fn get_group_size(&self) -> usize {
        self.queries.head_count / self.keys.bytes.head_count
    }
}

/// Up to `TILE_SIZE` queries of one key head.
struct Tile {
    query_count: usize,
    positions: [usize; TILE_SIZE],
    heads: [usize; TILE_SIZE],
    softmaxes: [Softmax; TILE_SIZE],
    visible_range: Range<usize>,
}

#[derive(Default)]
struct Scratch {
    /// Indexed by key head first.
    tiles: Vec<Tile>,
    /// These two are indexed by tile, then by chunk of `LINE_LENGTH` dimensions.
    queries: Vec<TileLines>,
    accumulators: Vec<TileLines>,
    keys: Vec<Line>,
    values: Vec<[Line; KEYS_PER_BLOCK]>,
}

thread_local! {
    static SCRATCH: Cell<Scratch> = Cell::default();
}

struct AttentionKernel<'a> {
    attention: &'a Attention<'a>,
    task: &'a Task<'a>,
    scratch: &'a mut Scratch,
}

impl Kernel for AttentionKernel<'_> {
    #[inline(always)]
    fn run<S: Simd, const ROWS: usize, const TOKENS: usize, const WIDTH: usize>(mut self, simd: S) {
        self.initialize();
        let (Attention { keys, values, .. }, Task { span, key_heads, queries }) = (self.attention, self.task);
        let (group_size, tile_count) = (self.attention.get_group_size(), queries.len().div_ceil(TILE_SIZE));
        let visible_range = span.get_visible_range(queries.start / group_size..queries.end.div_ceil(group_size));
        let get_cells = |start: usize| match visible_range.end.saturating_sub(start) {
            0 => &[],
            count => &span.get_cells(start)[..KEYS_PER_BLOCK.min(count.next_multiple_of(S::LANES))],
        };
        let first_start = visible_range.start - visible_range.start % KEYS_PER_BLOCK;
        let create_prefetchers =
            |start| [keys, values].map(|rows| Prefetcher::new(rows, get_cells(start), key_heads.clone()));
        for mut prefetcher in create_prefetchers(first_start) {
            while prefetcher.advance(simd) {}
        }
        for block_start in (first_start..visible_range.end).step_by(KEYS_PER_BLOCK) {
            let (cells, [key_prefetcher, value_prefetcher]) =
                (get_cells(block_start), &mut create_prefetchers(block_start + KEYS_PER_BLOCK));
            for (head_index, head) in key_heads.clone().enumerate() {
                keys.unpack_keys(simd, CacheBlock { cells, head, prefetcher: key_prefetcher }, &mut self.scratch.keys);
                values.unpack_values(
                    simd,
                    CacheBlock { cells, head, prefetcher: value_prefetcher },
                    &mut self.scratch.values,
                );
                for index in head_index * tile_count..(head_index + 1) * tile_count {
                    // Fewer queries take more vectors at once, to hide the latency of a multiply-add.
                    match self.scratch.tiles[index].query_count {
                        1 => self.accumulate_block::<S, 8, 1>(simd, index, block_start),
                        2 => self.accumulate_block::<S, 4, 2>(simd, index, block_start),
                        3 | 4 => self.accumulate_block::<S, WIDTH, 4>(simd, index, block_start),
                        _ => self.accumulate_block::<S, WIDTH, TILE_SIZE>(simd, index, block_start),
                    }
                }
            }
        }
        self.write_output();
    }
}

impl AttentionKernel<'_> {
    #[inline(always)]
    fn initialize(&mut self) {
        let (attention, task, group_size) = (self.attention, self.task, self.attention.get_group_size());
        let Scratch { tiles, queries, accumulators, keys, values } = self.scratch;
        let (tile_count, key_size) =
            (task.key_heads.len() * task.queries.len().div_ceil(TILE_SIZE), attention.keys.get_head_size());
        keys.resize(key_size, Line::ZERO);
        values.resize(attention.values.get_head_size().div_ceil(LINE_LENGTH), [Line::ZERO; KEYS_PER_BLOCK]);
        queries.resize(queries.len().max(tile_count * key_size.div_ceil(LINE_LENGTH)), [Line::ZERO; TILE_SIZE]);
        accumulators.clear();
        accumulators.resize(tile_count * values.len(), [Line::ZERO; TILE_SIZE]);
        tiles.clear();
        let scale = attention.scale / attention.soft_cap.unwrap_or(1.0);
        for key_head in task.key_heads.clone() {
            for start in task.queries.clone().step_by(TILE_SIZE) {
                let query_count = TILE_SIZE.min(task.queries.end - start);
                let indices: [usize; TILE_SIZE] = std::array::from_fn(|slot| start + slot.min(query_count - 1));
                let (positions, heads) = (
                    indices.map(|index| index / group_size),
                    indices.map(|index| key_head * group_size + index % group_size),
                );
                let chunks = &mut queries[tiles.len() * key_size.div_ceil(LINE_LENGTH)..];
                for slot in 0..query_count {
                    for (query, lines) in
                        attention.queries.get_row(positions[slot], heads[slot]).chunks(LINE_LENGTH).zip(&mut *chunks)
                    {
                        lines[slot].0.iter_mut().zip(query).for_each(|(scaled, value)| *scaled = value * scale);
                    }
                }
                let softmaxes = heads.map(|head| Softmax::new(attention.sinks.map(|sinks| sinks[head])));
                let visible_range = task.span.get_visible_range(positions[0]..positions[TILE_SIZE - 1] + 1);
                tiles.push(Tile { query_count, positions, heads, softmaxes, visible_range });
            }
        }
    }

    /// Adds the unpacked block to a tile of at most `QUERY_COUNT` queries.
    #[inline(always)]
    fn accumulate_block<S: Simd, const WIDTH: usize, const QUERY_COUNT: usize>(
        &mut self,
        simd: S,
        tile_index: usize,
        block_start: usize,
    ) {
        let Scratch { tiles, queries, accumulators, keys, values } = self.scratch;
        let tile = &mut tiles[tile_index];
        if tile.visible_range.start >= block_start + KEYS_PER_BLOCK || tile.visible_range.end <= block_start {
            return;
        }
        let key_count = KEYS_PER_BLOCK.min((tile.visible_range.end - block_start).next_multiple_of(S::LANES));
        let accumulators = &mut accumulators[tile_index * values.len()..][..values.len()];
        let mut weights = [Line::ZERO; QUERY_COUNT];
        for (keys, queries) in keys.chunks(LINE_LENGTH).zip(&queries[tile_index * keys.len().div_ceil(LINE_LENGTH)..]) {
            accumulate_product::<S, WIDTH, QUERY_COUNT>(simd, &mut weights, queries, keys, key_count);
        }
        for (slot, scores) in weights.iter_mut().enumerate().take(tile.query_count) {
            let biases = &self.task.span.get_biases(tile.positions[slot], block_start)[..key_count];
            let Some(factor) = tile.softmaxes[slot].compute_weights(simd, scores, biases, self.attention.soft_cap)
            else {
                continue;
            };
            for lines in &mut *accumulators {
                for vector in lines[slot].0.chunks_exact_mut(S::LANES) {
                    simd.store(vector, simd.mul(simd.load(vector), factor));
                }
            }
        }
        for (chunk, (accumulators, values)) in accumulators.iter_mut().zip(&*values).enumerate() {
            let length = self.attention.values.get_head_size() - chunk * LINE_LENGTH;
            accumulate_product::<S, WIDTH, QUERY_COUNT>(simd, accumulators, &weights, &values[..key_count], length);
        }
    }

    #[inline(always)]
    fn write_output(&mut self) {
        let (attention, head_size) = (self.attention, self.attention.values.get_head_size());
        let Scratch { tiles, accumulators, values, .. } = self.scratch;
        for (tile, accumulators) in tiles.iter().zip(accumulators.chunks_mut(values.len())) {
            for slot in 0..tile.query_count {
                let factor = tile.softmaxes[slot].get_normalizer();
                let row_start = (tile.positions[slot] * attention.queries.head_count + tile.heads[slot]) * head_size;
                for (start, lines) in (0..head_size).step_by(LINE_LENGTH).zip(&mut *accumulators) {
                    let line = &mut lines[slot].0;
                    line.iter_mut().for_each(|value| *value *= factor);
                    // SAFETY: each query belongs to one task.
                    unsafe { attention.output.write(row_start + start, &line[..LINE_LENGTH.min(head_size - start)]) };
                }
            }
        }
    }
}

/// `sums[query] += factors[query][i] * lines[i]`, for each `i` in order. Elements from `length` on are unspecified.
#[inline(always)]
fn accumulate_product<S: Simd, const WIDTH: usize, const QUERY_COUNT: usize>(
    simd: S,
    sums: &mut [Line],
    factors: &[Line],
    lines: &[Line],
    length: usize,
) {
    let (sums, factors, lines) =
        (&mut sums[..QUERY_COUNT], &factors[..QUERY_COUNT], &lines[..lines.len().min(LINE_LENGTH)]);
    let vector_count = WIDTH.min(LINE_LENGTH / S::LANES);
    for strip in 0..length.min(LINE_LENGTH).div_ceil(vector_count * S::LANES) {
        let start = strip * vector_count * S::LANES;
        let mut tile = [[simd.splat(0.0); WIDTH]; QUERY_COUNT];
        for query in 0..QUERY_COUNT {
            for vector in 0..vector_count {
                tile[query][vector] = simd.load(&sums[query].0[start + vector * S::LANES..]);
            }
        }
        for (index, line) in lines.iter().enumerate() {
            let mut operands = [simd.splat(0.0); WIDTH];
            for vector in 0..vector_count {
                operands[vector] = simd.load(&line.0[start + vector * S::LANES..]);
            }
            for query in 0..QUERY_COUNT {
                let factor = simd.splat(factors[query].0[index]);
                for vector in 0..vector_count {
                    tile[query][vector] = simd.mul_add(factor, operands[vector], tile[query][vector]);
                }
            }
        }
        for query in 0..QUERY_COUNT {
            for vector in 0..vector_count {
                simd.store(&mut sums[query].0[start + vector * S::LANES..], tile[query][vector]);
            }
        }
    }
}
