//! The inner loop of a matrix multiplication with 16-bit float weights, which a panel holds column by column.
#![allow(clippy::needless_range_loop, reason = "only counted loops are reliably unrolled into registers")]

use std::marker::PhantomData;
use std::ops::Range;

use super::panel::{Block, PANEL_ROWS, PanelMatmul, Sums};
use super::simd::{Kernel, Simd};

/// In bytes.
const PREFETCH_DISTANCE: usize = 4096;
const TILE_SIZE: usize = 6;

pub trait FloatBlock {
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::Float;
}

impl<B: FloatBlock> Block for B {
    const SIZE: usize = 64;
    const GROUP_COUNT: usize = 1;
    const SCALARS: Range<usize> = 0..64;
}

pub struct F16;

impl FloatBlock for F16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::Float {
        simd.load_f16(bytes)
    }
}

pub struct BF16;

impl FloatBlock for BF16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::Float {
        simd.cast_to_float(simd.shift_left(simd.load_u16(bytes), 16))
    }
}

pub struct FloatKernel<'a, B>(pub PanelMatmul<'a>, pub PhantomData<B>);

impl<B: FloatBlock> Kernel for FloatKernel<'_, B> {
    #[inline(always)]
    fn run<S: Simd, const ROWS: usize, const TOKENS: usize, const WIDTH: usize>(self, simd: S) {
        let PanelMatmul { panel, inputs, input_indices, sums, .. } = self.0;
        let columns = panel.as_chunks().0;
        for (indices, sums) in input_indices.chunks(TILE_SIZE).zip(sums.chunks_mut(TILE_SIZE)) {
            match indices.len() {
                // A whole panel per strip, so that one token reads memory sequentially.
                1 => multiply_tile::<S, B, 8, 1>(simd, columns, inputs, indices, sums),
                2 => multiply_tile::<S, B, 4, 2>(simd, columns, inputs, indices, sums),
                3 | 4 => multiply_tile::<S, B, WIDTH, 4>(simd, columns, inputs, indices, sums),
                _ => multiply_tile::<S, B, WIDTH, TILE_SIZE>(simd, columns, inputs, indices, sums),
            }
        }
    }
}

/// With fewer than `TOKENS` indices, the last is repeated.
#[inline(always)]
fn multiply_tile<S: Simd, B: FloatBlock, const WIDTH: usize, const TOKENS: usize>(
    simd: S,
    columns: &[[u8; 2 * PANEL_ROWS]],
    all_inputs: &[&[f32]],
    indices: &[u32],
    sums: &mut [Sums],
) {
    let vector_count = WIDTH.min(PANEL_ROWS / S::LANES);
    let mut inputs: [&[f32]; TOKENS] = [&[]; TOKENS];
    for token in 0..TOKENS {
        inputs[token] = &all_inputs[indices[token.min(indices.len() - 1)] as usize][..columns.len()];
    }
    for strip in 0..PANEL_ROWS / (vector_count * S::LANES) {
        let get_row = |vector: usize| (strip * vector_count + vector) * S::LANES;
        let mut totals = [[simd.splat(0.0); WIDTH]; TOKENS];
        for (index, column) in columns.iter().enumerate() {
            simd.prefetch(column.as_ptr().wrapping_add(PREFETCH_DISTANCE));
            let mut weights = [simd.splat(0.0); WIDTH];
            for vector in 0..vector_count {
                weights[vector] = B::load(simd, &column[2 * get_row(vector)..]);
            }
            for token in 0..TOKENS {
                let input = simd.splat(inputs[token][index]);
                for vector in 0..vector_count {
                    totals[token][vector] = simd.mul_add(weights[vector], input, totals[token][vector]);
                }
            }
        }
        for token in 0..TOKENS {
            let Some(sums) = sums.get_mut(token) else { break };
            for vector in 0..vector_count {
                simd.store(&mut sums.0[get_row(vector)..], totals[token][vector]);
            }
        }
    }
}
