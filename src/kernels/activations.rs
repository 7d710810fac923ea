//! Quantizes the inputs of a matrix multiplication to 8 bits.
//!
//! With 32-bit accumulators a group has one float scale, as in ggml's Q8_0.
//!
//! Without VNNI, x86 has 16-bit accumulators: one for the first two columns of each step in a run, and one for the
//! last two. Each accumulator's columns get their own scale, the smallest at which no weights can overflow it. That
//! scale is an integer multiple of the row's, so the instruction that widens the sums also applies it.
#![allow(clippy::needless_range_loop, reason = "only counted loops are reliably unrolled into registers")]

use std::mem::transmute;
use std::ops::Range;

use super::encoding::{Encoding, GROUP_SIZE, MAX_RUN_COUNT, STEP_COUNT};
use super::output::Output;
use super::simd::{Kernel, MAX_LANES, Simd, abs};

const MAX_QUANT: f32 = 127.0;
/// The multiplier of a row's largest element, unless the overflow limits raise it. They raise it less than
/// fivefold, so six widened sums still fit in 32 bits.
const ROW_MULTIPLIER: f32 = 2048.0;
/// Keeps the scales of an all-zero input normal.
const MIN_MAGNITUDE: f32 = 1e-30;
/// Adding this leaves the nearest integer in a float's low bits.
const ROUNDING_BIAS: f32 = 12_582_912.0;
const WORD_COUNT: usize = size_of::<InputGroup>() / 4;

/// One group of one input row. With 16-bit accumulators, each scale and offset is a pair of 16-bit integers.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct InputGroup {
    pub quants: [[i8; 4]; STEP_COUNT],
    /// Per run, in units of the row's scale. With 32-bit accumulators, the bits of a float.
    pub scales: [i32; MAX_RUN_COUNT],
    /// Per run, the initial value of an accumulator, which cancels the weights' zero point.
    pub offsets: [i32; MAX_RUN_COUNT],
    /// Per weight scale, the sum of the dequantized inputs, in units of the row's scale.
    pub sums: [f32; 2],
}

/// Quantizes `rows` of `inputs`. Only this kernel may write those rows of the outputs.
pub struct QuantizeKernel<'a> {
    pub inputs: &'a [&'a [f32]],
    pub rows: Range<usize>,
    pub encoding: Encoding,
    /// Indexed by group, then row.
    pub groups: Output<'a, InputGroup>,
    pub row_scales: Output<'a>,
}

impl Kernel for QuantizeKernel<'_> {
    #[inline(always)]
    fn run<S: Simd, const ROWS: usize, const TOKENS: usize, const WIDTH: usize>(self, simd: S) {
        for row in self.rows {
            let input = self.inputs[row];
            let row_scale =
                if S::IS_NARROW { get_max_magnitude(simd, input) / (MAX_QUANT * ROW_MULTIPLIER) } else { 1.0 };
            // SAFETY: this kernel is the only writer of the row.
            unsafe { self.row_scales.write(row, &[row_scale]) };
            for (chunk_index, chunk) in input.as_chunks().0.chunks(S::LANES).enumerate() {
                let words = quantize_columns(simd, &load_columns(simd, chunk), self.encoding, row_scale);
                for (lane, group) in transpose_words(simd, &words)[..chunk.len()].iter().enumerate() {
                    let index = (chunk_index * S::LANES + lane) * self.inputs.len() + row;
                    // SAFETY: as above, and any bits are a valid `InputGroup`.
                    unsafe { self.groups.write(index, &[transmute::<[f32; WORD_COUNT], InputGroup>(*group)]) };
                }
            }
        }
    }
}

#[inline(always)]
fn get_max_magnitude<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut maximums = [simd.splat(MIN_MAGNITUDE); 2];
    for pair in values.chunks_exact(2 * S::LANES) {
        for index in 0..2 {
            maximums[index] = simd.max(maximums[index], abs(simd, simd.load(&pair[index * S::LANES..])));
        }
    }
    simd.reduce_max(simd.max(maximums[0], maximums[1]))
}

/// Transposes up to `S::LANES` groups to one group per lane.
#[inline(always)]
fn load_columns<S: Simd>(simd: S, groups: &[[f32; GROUP_SIZE]]) -> [S::Float; GROUP_SIZE] {
    let mut columns = [simd.splat(0.0); GROUP_SIZE];
    for block in 0..GROUP_SIZE / S::LANES {
        let mut square = [simd.splat(0.0); MAX_LANES];
        for lane in 0..S::LANES {
            square[lane] = simd.load(&groups[lane.min(groups.len() - 1)][block * S::LANES..]);
        }
        columns[block * S::LANES..][..S::LANES].copy_from_slice(&simd.transpose(square)[..S::LANES]);
    }
    columns
}

#[inline(always)]
fn transpose_words<S: Simd>(simd: S, words: &[S::Int; WORD_COUNT]) -> [[f32; WORD_COUNT]; MAX_LANES] {
    let mut groups = [[0.0; WORD_COUNT]; MAX_LANES];
    for block in 0..WORD_COUNT / S::LANES {
        let mut square = [simd.splat(0.0); MAX_LANES];
        for lane in 0..S::LANES {
            square[lane] = simd.cast_to_float(words[block * S::LANES + lane]);
        }
        let square = simd.transpose(square);
        for lane in 0..S::LANES {
            simd.store(&mut groups[lane][block * S::LANES..], square[lane]);
        }
    }
    groups
}

/// The smallest scale at which the 16-bit accumulator of column pair `pair` cannot overflow within `steps`.
#[inline(always)]
fn get_narrow_scale<S: Simd>(simd: S, steps: &[[S::Float; 4]], pair: usize, encoding: Encoding) -> S::Float {
    // One multiply-add instruction saturates, and sees the unsigned weights. The sum over the run may wrap around,
    // provided that its final value fits. Both limits leave a margin of 0.5 per column for rounding.
    let pair_limit = f32::from(i16::MAX / i16::from(encoding.max_value) - 1);
    let (radius, zero_point) = (f32::from(encoding.max_value) / 2.0, f32::from(encoding.zero_point));
    let center = (radius - zero_point).abs();
    let run_limit = 0.998 * f32::from(i16::MAX) - (radius + center) * steps.len() as f32;
    let [mut max_column, mut max_pair, mut sum, mut magnitude_sum] = [simd.splat(0.0); 4];
    for step in steps {
        let (first, second) = (step[2 * pair], step[2 * pair + 1]);
        max_column = simd.max(max_column, simd.max(abs(simd, first), abs(simd, second)));
        max_pair = simd.max(max_pair, abs(simd, simd.add(first, second)));
        sum = simd.add(sum, simd.add(first, second));
        magnitude_sum = simd.add(magnitude_sum, simd.add(abs(simd, first), abs(simd, second)));
    }
    // Every weight is within `radius` of the center of the weights' range.
    let max_run = simd.mul_add(magnitude_sum, simd.splat(radius), simd.mul(abs(simd, sum), simd.splat(center)));
    let scale = simd
        .max(simd.mul(max_column, simd.splat(MAX_QUANT.recip())), simd.mul(max_pair, simd.splat(pair_limit.recip())));
    simd.max(scale, simd.mul(max_run, simd.splat(run_limit.recip())))
}

/// Returns the words of an `InputGroup`, with one group per lane.
#[inline(always)]
fn quantize_columns<S: Simd>(
    simd: S,
    columns: &[S::Float; GROUP_SIZE],
    encoding: Encoding,
    row_scale: f32,
) -> [S::Int; WORD_COUNT] {
    let (zero, one, inverse_row_scale) = (simd.splat(0.0), simd.splat(1.0), simd.splat(row_scale.recip()));
    let mut words = [simd.splat_int(0); WORD_COUNT];
    let (quants, header) = words.split_at_mut(STEP_COUNT);
    let (scales, header) = header.split_at_mut(MAX_RUN_COUNT);
    let (offsets, sums) = header.split_at_mut(MAX_RUN_COUNT);
    let mut group_scale = simd.splat(MIN_MAGNITUDE);
    if !S::IS_NARROW {
        for &column in columns {
            group_scale = simd.max(group_scale, abs(simd, column));
        }
        group_scale = simd.mul(group_scale, simd.splat(MAX_QUANT.recip()));
    }
    for run in 0..encoding.get_run_count(S::IS_NARROW) {
        let range = encoding.get_steps(S::IS_NARROW, run);
        let (steps, sum) =
            (&columns.as_chunks::<4>().0[range.clone()], &mut sums[encoding.get_scale_index(range.start)]);
        let (mut multipliers, mut totals) = ([group_scale; 2], [zero; 2]);
        for pair in 0..2 {
            if S::IS_NARROW {
                // Rounds up, except within 0.001 of an integer, which the margins for rounding cover.
                let scale = get_narrow_scale(simd, steps, pair, encoding);
                multipliers[pair] =
                    simd.max(round(simd, simd.mul_add(scale, inverse_row_scale, simd.splat(0.499))), one);
            }
            let factor = simd.div(inverse_row_scale, multipliers[pair]);
            let (mut correlation, mut square_sum) = (zero, zero);
            for (step, word) in steps.iter().zip(&mut quants[range.clone()]) {
                for byte in 2 * pair..2 * pair + 2 {
                    let biased = simd.mul_add(step[byte], factor, simd.splat(ROUNDING_BIAS));
                    let quant = simd.add(biased, simd.splat(-ROUNDING_BIAS));
                    totals[pair] = simd.add(totals[pair], quant);
                    (correlation, square_sum) =
                        (simd.mul_add(quant, step[byte], correlation), simd.mul_add(quant, quant, square_sum));
                    *word = simd
                        .or(*word, simd.shift_left(simd.and(simd.cast_to_int(biased), simd.splat_int(0xFF)), 8 * byte));
                }
            }
            if S::IS_NARROW {
                // With so few columns per scale, its least-squares value removes up to a quarter of the squared error.
                multipliers[pair] =
                    round(simd, simd.div(simd.mul(correlation, inverse_row_scale), simd.max(square_sum, one)));
            }
            *sum = simd.cast_to_int(simd.mul_add(totals[pair], multipliers[pair], simd.cast_to_float(*sum)));
        }
        let zero_point = simd.splat(-f32::from(encoding.zero_point));
        (scales[run], offsets[run]) = if S::IS_NARROW {
            (pack_pair(simd, multipliers, one), pack_pair(simd, totals, zero_point))
        } else {
            (simd.cast_to_int(group_scale), simd.convert_to_int(simd.mul(simd.add(totals[0], totals[1]), zero_point)))
        };
    }
    words
}

#[inline(always)]
fn round<S: Simd>(simd: S, value: S::Float) -> S::Float {
    simd.add(simd.add(value, simd.splat(ROUNDING_BIAS)), simd.splat(-ROUNDING_BIAS))
}

/// The low 16 bits of two integers, each multiplied by `factor`.
#[inline(always)]
fn pack_pair<S: Simd>(simd: S, [low, high]: [S::Float; 2], factor: S::Float) -> S::Int {
    let low = simd.and(simd.convert_to_int(simd.mul(low, factor)), simd.splat_int(0xFFFF));
    simd.or(low, simd.shift_left(simd.convert_to_int(simd.mul(high, factor)), 16))
}
