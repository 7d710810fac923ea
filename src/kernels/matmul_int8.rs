//! The inner loop of a matrix multiplication with integer weights.
//!
//! Each group of a panel is unpacked once and then multiplied by every tile of inputs, so weights stream from memory
//! at an even rate and one more token adds only its multiply-adds.
#![allow(clippy::needless_range_loop, reason = "only counted loops are reliably unrolled into registers")]

use std::hint::black_box;
use std::marker::PhantomData;
use std::slice::ChunksExact;

use super::activations::InputGroup;
use super::encoding::STEP_COUNT;
use super::panel::{BlockReader, IntegerBlock, PANEL_ROWS, PanelMatmul, Sums, WeightGroup};
use super::simd::{CACHE_LINE_SIZE, Kernel, Simd, unroll};

/// In bytes.
const PREFETCH_DISTANCE_PER_INPUT: usize = 1536;

pub struct IntegerKernel<'a, B>(pub PanelMatmul<'a>, pub PhantomData<B>);

impl<B: IntegerBlock> Kernel for IntegerKernel<'_, B> {
    #[inline(always)]
    fn run<S: Simd, const ROWS: usize, const TOKENS: usize, const WIDTH: usize>(self, simd: S) {
        let PanelMatmul { panel, inputs, groups, row_scales, input_indices, sums } = self.0;
        let (groups, sums) = (groups.chunks_exact(inputs.len()), &mut sums[..input_indices.len()]);
        // Storing the unpacked weights costs more than it saves for a few inputs. With VNNI or NEON that is not known.
        match input_indices.len() {
            1 if S::IS_NARROW => multiply_in_registers::<S, B, 1>(simd, panel, groups, input_indices, sums),
            2 if S::IS_NARROW => multiply_in_registers::<S, B, 2>(simd, panel, groups, input_indices, sums),
            3 if S::IS_NARROW => multiply_in_registers::<S, B, 3>(simd, panel, groups, input_indices, sums),
            4 if S::IS_NARROW => multiply_in_registers::<S, B, 4>(simd, panel, groups, input_indices, sums),
            _ => multiply_tiles::<S, B, ROWS, TOKENS>(simd, panel, groups, input_indices, sums),
        }
        if S::IS_NARROW {
            for (sums, &index) in sums.iter_mut().zip(input_indices) {
                let scale = row_scales[index as usize];
                sums.0.iter_mut().for_each(|sum| *sum *= scale);
            }
        }
    }
}

/// Multiplies each vector of weights as soon as it is unpacked, so that it is never stored.
#[inline(always)]
fn multiply_in_registers<S: Simd, B: IntegerBlock, const TOKENS: usize>(
    simd: S,
    panel: &[u8],
    mut groups: ChunksExact<InputGroup>,
    input_indices: &[u32],
    sums: &mut [Sums],
) {
    let (Some(indices), Some(sums)) = (input_indices.first_chunk(), sums.first_chunk_mut()) else { unreachable!() };
    // An opaque count keeps the loop rolled, and so within the instruction cache.
    let vector_count = black_box(usize::MAX).min(PANEL_ROWS / S::LANES);
    for block in panel.chunks_exact(PANEL_ROWS * B::SIZE) {
        unroll!(INDEX in 0 1 2 3 4 5 6 7, if INDEX < B::GROUP_COUNT {
            let inputs = groups.next().expect("the inputs have as many groups as the weights");
            // A copy cannot alias `sums`, so its broadcasts move out of the loop. Those of two inputs would spill.
            let first_input = [inputs[indices[0] as usize]];
            let (inputs, indices) = if TOKENS == 1 { (&first_input[..], &[0; TOKENS]) } else { (inputs, indices) };
            for vector in 0..vector_count {
                let (mut weights, first_row) = (create_strip(simd), vector * S::LANES);
                unpack_strip::<S, B>(simd, block, INDEX, first_row, TOKENS, &mut weights);
                accumulate_tile::<S, B, 1, TOKENS>(simd, &weights, inputs, indices, sums, first_row);
            }
        });
    }
}

#[inline(always)]
fn multiply_tiles<S: Simd, B: IntegerBlock, const ROWS: usize, const TOKENS: usize>(
    simd: S,
    panel: &[u8],
    mut groups: ChunksExact<InputGroup>,
    input_indices: &[u32],
    sums: &mut [Sums],
) {
    let (index_tiles, last_indices) = input_indices.as_chunks::<TOKENS>();
    let (sum_tiles, last_sums) = sums[..input_indices.len()].as_chunks_mut::<TOKENS>();
    let mut weights = create_strip(simd);

    for block in panel.chunks_exact(PANEL_ROWS * B::SIZE) {
        for (group, inputs) in (0..B::GROUP_COUNT).zip(&mut groups) {
            for strip in 0..PANEL_ROWS / (ROWS * S::LANES) {
                let first_row = strip * ROWS * S::LANES;
                // A constant group index makes every shift and offset an immediate operand.
                unroll!(INDEX in 0 1 2 3 4 5 6 7, if INDEX < B::GROUP_COUNT && group == INDEX {
                    unpack_strip::<S, B>(simd, block, INDEX, first_row, input_indices.len(), &mut weights);
                });
                for (indices, sums) in index_tiles.iter().zip(&mut *sum_tiles) {
                    accumulate_tile::<S, B, ROWS, TOKENS>(simd, &weights, inputs, indices, sums, first_row);
                }
                let ((index_pairs, last_index), (sum_pairs, last_sum)) =
                    (last_indices.as_chunks(), last_sums.as_chunks_mut());
                if let (true, Some(indices), Some(sums)) = (TOKENS > 2, index_pairs.first(), sum_pairs.first_mut()) {
                    accumulate_tile::<S, B, ROWS, 2>(simd, &weights, inputs, indices, sums, first_row);
                }
                if let (Some(index), Some(sum)) = (last_index.first_chunk(), last_sum.first_chunk_mut()) {
                    accumulate_tile::<S, B, ROWS, 1>(simd, &weights, inputs, index, sum, first_row);
                }
            }
        }
    }
    const { assert!(TOKENS == 2 || TOKENS == 4, "the remainder is at most one pair and one single input") };
}

#[inline(always)]
fn create_strip<S: Simd, const ROWS: usize>(simd: S) -> [WeightGroup<S>; ROWS] {
    let (quants, zeros) = ([simd.splat_int(0); STEP_COUNT], [simd.splat(0.0); 2]);
    [WeightGroup { quants, scales: zeros, biases: zeros }; ROWS]
}

/// Prefetches as many bytes as one vector of one group has. A longer burst would stall on the miss buffers.
#[inline(always)]
fn prefetch_weights<S: Simd, B: IntegerBlock>(simd: S, block: &[u8], vector_index: usize, input_count: usize) {
    let vector_size = S::LANES * B::SIZE / B::GROUP_COUNT;
    // A block is not read in order, so all of it must have arrived. More arithmetic needs more slack.
    let distance = PANEL_ROWS * B::SIZE + PREFETCH_DISTANCE_PER_INPUT * input_count.min(4);
    let upcoming = block.as_ptr().wrapping_add(distance + vector_index * vector_size);
    for line in 0..vector_size.div_ceil(CACHE_LINE_SIZE) {
        simd.prefetch(upcoming.wrapping_add(line * CACHE_LINE_SIZE));
    }
}

#[inline(always)]
fn unpack_strip<S: Simd, B: IntegerBlock>(
    simd: S,
    block: &[u8],
    group: usize,
    first_row: usize,
    input_count: usize,
    strip: &mut [WeightGroup<S>],
) {
    for (vector, destination) in strip.iter_mut().enumerate() {
        prefetch_weights::<S, B>(simd, block, (group * PANEL_ROWS + first_row) / S::LANES + vector, input_count);
        let mut weights = B::unpack_group(BlockReader::new::<B>(simd, block, first_row + vector * S::LANES), group);
        if S::HAS_SIGNED_WEIGHTS && B::ENCODING.exceeds_i8() {
            for quants in &mut weights.quants {
                *quants = simd.xor(*quants, simd.splat_int(i32::from_ne_bytes([B::ENCODING.zero_point; 4])));
            }
        }
        destination.quants = simd.interleave_steps(weights.quants);
        for index in 0..B::ENCODING.scale_count {
            destination.scales[index] = weights.scales[index];
            if B::HAS_BIAS {
                destination.biases[index] = weights.biases[index];
            }
        }
    }
}

/// Adds one group's products to the sums of `ROWS` vectors of rows and `TOKENS` inputs.
#[inline(always)]
fn accumulate_tile<S: Simd, B: IntegerBlock, const ROWS: usize, const TOKENS: usize>(
    simd: S,
    weights: &[WeightGroup<S>; ROWS],
    all_inputs: &[InputGroup],
    indices: &[u32; TOKENS],
    sums: &mut [Sums; TOKENS],
    first_row: usize,
) {
    let mut inputs = [&all_inputs[indices[0] as usize]; TOKENS];
    for token in 0..TOKENS {
        inputs[token] = &all_inputs[indices[token] as usize];
    }
    let mut dots = [[simd.splat_int(0); ROWS]; TOKENS];
    unroll!(RUN in 0 1 2, accumulate_run::<S, B, ROWS, TOKENS, RUN>(simd, weights, inputs, &mut dots, sums, first_row));
}

/// Adds a run's products to `dots`, and moves those to `sums` if the next run has another weight scale.
#[inline(always)]
fn accumulate_run<S: Simd, B: IntegerBlock, const ROWS: usize, const TOKENS: usize, const RUN: usize>(
    simd: S,
    weights: &[WeightGroup<S>; ROWS],
    inputs: [&InputGroup; TOKENS],
    dots: &mut [[S::Int; ROWS]; TOKENS],
    sums: &mut [Sums; TOKENS],
    first_row: usize,
) {
    if RUN >= const { B::ENCODING.get_run_count(S::IS_NARROW) } {
        return;
    }
    let (encoding, steps) = (B::ENCODING, B::ENCODING.get_steps(S::IS_NARROW, RUN));
    let has_offset = encoding.zero_point != 0 && !(S::HAS_SIGNED_WEIGHTS && encoding.exceeds_i8());
    let (mut offsets, mut input_quants) = ([0; TOKENS], [&inputs[0].quants; TOKENS]);
    for token in 0..TOKENS {
        offsets[token] = if has_offset { inputs[token].offsets[RUN] } else { 0 };
        input_quants[token] = &inputs[token].quants;
    }
    let mut weight_quants = [&weights[0].quants; ROWS];
    for vector in 0..ROWS {
        weight_quants[vector] = &weights[vector].quants;
    }
    let products = simd.dot_tile(weight_quants, input_quants, offsets, steps.clone());

    let scale_index = encoding.get_scale_index(steps.start);
    for token in 0..TOKENS {
        let (input_scale, input_sum) =
            (simd.splat_int(inputs[token].scales[RUN]), simd.splat(inputs[token].sums[scale_index]));
        for vector in 0..ROWS {
            let dot = simd.add_widened(dots[token][vector], products[token][vector], input_scale);
            dots[token][vector] = dot;
            if encoding.get_scale_index(steps.end) == scale_index {
                continue;
            }
            dots[token][vector] = simd.splat_int(0);
            let (weights, sums) = (&weights[vector], &mut sums[token].0[first_row + vector * S::LANES..]);
            let (mut sum, mut scale) = (simd.load(sums), weights.scales[scale_index]);
            if B::HAS_BIAS {
                sum = simd.mul_add(weights.biases[scale_index], input_sum, sum);
            }
            if !S::IS_NARROW {
                scale = simd.mul(scale, simd.cast_to_float(input_scale));
            }
            simd.store(sums, simd.mul_add(simd.convert_to_float(dot), scale, sum));
        }
    }
}
