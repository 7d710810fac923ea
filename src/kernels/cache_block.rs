//! Converts one head's keys and values in a block of cells to 32-bit floats.
#![allow(clippy::needless_range_loop, reason = "only counted loops are reliably unrolled into registers")]

use std::ops::Range;

use super::simd::{CACHE_LINE_SIZE, MAX_LANES, Simd};
use super::span::KEYS_PER_BLOCK;
use super::strided_rows::StridedRows;

/// A line holds one dimension of a block's keys, or this many dimensions of one vector.
pub const LINE_LENGTH: usize = KEYS_PER_BLOCK;
const Q8_0_BLOCK_LENGTH: usize = 32;
const Q8_0_BLOCK_SIZE: usize = 2 + Q8_0_BLOCK_LENGTH;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Line(pub [f32; LINE_LENGTH]);

impl Line {
    pub const ZERO: Self = Self([0.0; LINE_LENGTH]);
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CacheFormat {
    F16,
    Q8_0,
}

/// The keys or the values of one layer. A position is a cell of the KV cache.
#[derive(Clone, Copy)]
pub struct CacheRows<'a> {
    pub bytes: StridedRows<'a, u8>,
    pub format: CacheFormat,
}

/// One head of some cells.
pub struct CacheBlock<'a, 'p> {
    pub cells: &'a [u32],
    pub head: usize,
    /// Advanced once per cell, since a burst of prefetches would exceed the processor's miss buffers.
    pub prefetcher: &'a mut Prefetcher<'p>,
}

/// Prefetches some heads of some cells, in memory order. Their stride defeats the hardware prefetcher.
pub struct Prefetcher<'a> {
    rows: StridedRows<'a, u8>,
    cells: &'a [u32],
    heads: Range<usize>,
    next_head: usize,
}

impl<'a> Prefetcher<'a> {
    #[inline(always)]
    pub fn new(rows: &CacheRows<'a>, cells: &'a [u32], heads: Range<usize>) -> Self {
        Self { rows: rows.bytes, cells, next_head: heads.start, heads }
    }

    /// Prefetches one head of one cell. Returns false after the last.
    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, simd: S) -> bool {
        let Some((&cell, remaining_cells)) = self.cells.split_first() else { return false };
        let StridedRows { data, width, position_stride, head_stride, .. } = self.rows;
        let row = data.as_ptr().wrapping_add(cell as usize * position_stride + self.next_head * head_stride);
        let (mut line, end) = (row.wrapping_sub(row.addr() % CACHE_LINE_SIZE), row.wrapping_add(width));
        while line < end {
            simd.prefetch(line);
            line = line.wrapping_add(CACHE_LINE_SIZE);
        }
        self.next_head += 1;
        if self.next_head == self.heads.end {
            (self.cells, self.next_head) = (remaining_cells, self.heads.start);
        }
        true
    }
}

impl CacheRows<'_> {
    #[inline(always)]
    pub(super) fn get_head_size(&self) -> usize {
        match self.format {
            CacheFormat::F16 => self.bytes.width / 2,
            CacheFormat::Q8_0 => self.bytes.width / Q8_0_BLOCK_SIZE * Q8_0_BLOCK_LENGTH,
        }
    }

    /// Writes one line per dimension, with one key per element. `block` has a multiple of `S::LANES` cells.
    #[inline(always)]
    pub(super) fn unpack_keys<S: Simd>(&self, simd: S, block: CacheBlock, lines: &mut [Line]) {
        match self.format {
            CacheFormat::F16 => self.transpose_rows::<S, 16, 32>(simd, block, lines),
            CacheFormat::Q8_0 => self.transpose_rows::<S, Q8_0_BLOCK_LENGTH, Q8_0_BLOCK_SIZE>(simd, block, lines),
        }
    }

    /// Writes lines that are indexed by chunk of `LINE_LENGTH` dimensions, then by cell.
    #[inline(always)]
    pub(super) fn unpack_values<S: Simd>(&self, simd: S, block: CacheBlock, lines: &mut [[Line; KEYS_PER_BLOCK]]) {
        match self.format {
            CacheFormat::F16 => self.copy_rows::<S, 16, 32>(simd, block, lines),
            CacheFormat::Q8_0 => self.copy_rows::<S, Q8_0_BLOCK_LENGTH, Q8_0_BLOCK_SIZE>(simd, block, lines),
        }
    }

    /// A row is a sequence of units of `LENGTH` elements in `SIZE` bytes.
    #[inline(always)]
    fn transpose_rows<S: Simd, const LENGTH: usize, const SIZE: usize>(
        &self,
        simd: S,
        block: CacheBlock,
        lines: &mut [Line],
    ) {
        let lines = lines.as_chunks_mut::<LENGTH>().0;
        for (cells, first_key) in block.cells.chunks_exact(S::LANES).zip((0..KEYS_PER_BLOCK).step_by(S::LANES)) {
            let mut rows: [&[[u8; SIZE]]; MAX_LANES] = [&[]; MAX_LANES];
            for lane in 0..S::LANES {
                block.prefetcher.advance(simd);
                rows[lane] = &self.bytes.get_row(cells[lane] as usize, block.head).as_chunks().0[..lines.len()];
            }
            for (index, lines) in lines.iter_mut().enumerate() {
                for start in (0..LENGTH).step_by(S::LANES) {
                    let mut square = [simd.splat(0.0); MAX_LANES];
                    for lane in 0..S::LANES {
                        square[lane] = load_vector(simd, &rows[lane][index], start);
                    }
                    let square = simd.transpose(square);
                    for lane in 0..S::LANES {
                        simd.store(&mut lines[start + lane].0[first_key..], square[lane]);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn copy_rows<S: Simd, const LENGTH: usize, const SIZE: usize>(
        &self,
        simd: S,
        block: CacheBlock,
        lines: &mut [[Line; KEYS_PER_BLOCK]],
    ) {
        for (key, &cell) in (0..KEYS_PER_BLOCK).zip(block.cells) {
            block.prefetcher.advance(simd);
            let units = self.bytes.get_row(cell as usize, block.head).as_chunks::<SIZE>().0;
            for (units, lines) in units.chunks(LINE_LENGTH / LENGTH).zip(&mut *lines) {
                for (unit, values) in units.iter().zip(lines[key].0.as_chunks_mut::<LENGTH>().0) {
                    for start in (0..LENGTH).step_by(S::LANES) {
                        simd.store(&mut values[start..], load_vector(simd, unit, start));
                    }
                }
            }
        }
    }
}

/// Converts one vector of a unit, from element `start` on. The unit's size determines its format.
#[inline(always)]
fn load_vector<S: Simd, const SIZE: usize>(simd: S, unit: &[u8; SIZE], start: usize) -> S::Float {
    if SIZE != Q8_0_BLOCK_SIZE {
        return simd.load_f16(&unit[2 * start..]);
    }
    let scale = simd.load_f16([[unit[0], unit[1]]; MAX_LANES].as_flattened());
    // In the top byte of a lane, a quant has its sign and 2^24 times its value.
    let quants = simd.shift_left(simd.load_u8(&unit[2 + start..]), 24);
    simd.mul(simd.convert_to_float(quants), simd.mul(scale, simd.splat(1.0 / (1 << 24) as f32)))
}
