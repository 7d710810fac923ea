//! ggml's integer block formats, and how each one's weights are unpacked from a panel.

use std::ops::Range;

use super::layouts::{FIFTH_BITS, K_FIELDS_PER_WORD, K_SCALES, Q6_K_QUANT_WORD_COUNT, Q6_K_STEPS};
use crate::kernels::encoding::{Encoding, STEP_COUNT};
use crate::kernels::panel::{Block, BlockReader, IntegerBlock, WeightGroup, WordLayout};
use crate::kernels::simd::Simd;

const LOW_BITS: i32 = 0x0101_0101;
const LOW_NIBBLES: i32 = 15 * LOW_BITS;
const IQ4_VALUES: [u8; 16] =
    add_zero_point([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], 128);
/// Twice the E2M1 floats.
const FP4_VALUES: [u8; 16] = add_zero_point([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], 12);

const fn add_zero_point(values: [i8; 16], zero_point: u8) -> [u8; 16] {
    let (mut table, mut index) = ([0; 16], 0);
    while index < 16 {
        table[index] = zero_point.wrapping_add_signed(values[index]);
        index += 1;
    }
    table
}

macro_rules! define_block {
    ($name:ident: $size:literal bytes, $group_count:literal groups, scalars $scalars:expr $(, $item:item)*) => {
        pub struct $name;

        impl Block for $name {
            const SIZE: usize = $size;
            const GROUP_COUNT: usize = $group_count;
            const SCALARS: Range<usize> = $scalars;
            $($item)*
        }
    };
}

/// `std::array::from_fn` for the steps of a group. A closure would not inherit the caller's target features.
macro_rules! map_steps {
    ($reader:ident, |$step:ident| $quants:expr) => {{
        let mut quants = [$reader.simd.splat_int(0); STEP_COUNT];
        for ($step, quants) in quants.iter_mut().enumerate() {
            *quants = $quants;
        }
        quants
    }};
}

impl<S: Simd> BlockReader<'_, S> {
    /// Puts `high` above the `low_width` bits of `low`.
    #[inline(always)]
    fn join(self, low: S::Int, high: S::Int, low_width: usize) -> S::Int {
        self.simd.or(low, self.simd.shift_left(high, low_width))
    }

    /// Reads the four words from `first_word` on, whose low nibbles are a group's first 16 columns.
    #[inline(always)]
    fn read_nibbles(self, first_word: usize, step: usize) -> S::Int {
        self.read_bits(first_word + step % 4, 4 * (step / 4), LOW_NIBBLES)
    }

    #[inline(always)]
    fn read_five_bits(self, step: usize) -> S::Int {
        self.join(self.read_nibbles(1, step), self.read_bits(0, step, LOW_BITS), 4)
    }

    /// Reads the 2-bit fields of Q2_K and Q3_K, which start at `first_word`.
    #[inline(always)]
    fn read_two_bits(self, first_word: usize, group: usize, step: usize) -> S::Int {
        self.read_bits(first_word + 8 * (group / 4) + step, 2 * (group % 4), 3 * LOW_BITS)
    }

    /// The block's scale at `index`, times `integer + offset`.
    #[inline(always)]
    fn scale_integer(self, index: usize, integer: S::Int, offset: f32) -> S::Float {
        self.simd.mul(self.read_f16(index), self.simd.add(self.simd.convert_to_float(integer), self.simd.splat(offset)))
    }

    /// Minus the block's minimum, times `integer`.
    #[inline(always)]
    fn scale_minimum(self, integer: S::Int) -> S::Float {
        self.simd.mul(self.simd.mul(self.read_f16(1), self.simd.splat(-1.0)), self.simd.convert_to_float(integer))
    }

    /// One of the fields in `K_SCALES`.
    #[inline(always)]
    fn read_k_field(self, index: usize) -> S::Int {
        if index < 3 * K_FIELDS_PER_WORD {
            return self.read_bits(index / K_FIELDS_PER_WORD, 6 * (index % K_FIELDS_PER_WORD), 63);
        }
        self.join(self.join(self.read_bits(0, 30, 3), self.read_bits(1, 30, 3), 2), self.read_bits(2, 30, 3), 4)
    }

    /// The scale and the bias of Q4_K and Q5_K.
    #[inline(always)]
    fn read_k_scales(self, group: usize) -> (S::Float, S::Float) {
        (self.scale_integer(0, self.read_k_field(group), -0.0), self.scale_minimum(self.read_k_field(8 + group)))
    }

    /// One of Q3_K's sixteen 6-bit scales.
    #[inline(always)]
    fn read_q3_scale(self, index: usize) -> S::Float {
        let low = self.read_bits(24 + index / 4 % 2, 8 * (index % 4) + 4 * (index / 8), 15);
        self.scale_integer(0, self.join(low, self.read_bits(26, 8 * (index % 4) + 2 * (index / 4), 3), 4), -32.0)
    }

    /// One of Q6_K's sixteen 8-bit scales.
    #[inline(always)]
    fn read_q6_scale(self, index: usize) -> S::Float {
        self.scale_integer(0, self.read_bits(Q6_K_QUANT_WORD_COUNT + index / 4, 8 * (index % 4), 0xFF), -128.0)
    }

    /// One of the steps in `Q6_K_STEPS`.
    #[inline(always)]
    fn read_q6_step(self, index: usize) -> S::Int {
        let (simd, word) = (self.simd, 3 * (index / 4));
        if index % 4 < 3 {
            return self.read_bits(word + index % 4, 0, 63 * LOW_BITS);
        }
        let bits = simd.xor(self.read_bits(word, 6, -1), self.read_bits(word + 1, 4, -1));
        simd.and(simd.xor(bits, self.read_bits(word + 2, 2, -1)), simd.splat_int(63 * LOW_BITS))
    }
}

impl<S: Simd> WeightGroup<S> {
    #[inline(always)]
    fn new(quants: [S::Int; STEP_COUNT], scale: S::Float, bias: S::Float) -> Self {
        Self { quants, scales: [scale; 2], biases: [bias; 2] }
    }

    /// The biases are not read.
    #[inline(always)]
    fn without_bias(quants: [S::Int; STEP_COUNT], scale: S::Float) -> Self {
        Self::new(quants, scale, scale)
    }

    /// For unsigned 5-bit weights, whose sums fit in 16 bits only around a zero point of 16.
    #[inline(always)]
    fn center(self, simd: S) -> Self {
        Self::new(self.quants, self.scales[0], simd.mul_add(self.scales[0], simd.splat(16.0), self.biases[0]))
    }
}

define_block!(Q4_0: 18 bytes, 1 groups, scalars 0..2);

impl IntegerBlock for Q4_0 {
    const ENCODING: Encoding = Encoding::with_one_scale(15, 8);

    #[inline(always)]
    fn unpack_group<S: Simd>(reader: BlockReader<S>, _: usize) -> WeightGroup<S> {
        WeightGroup::without_bias(map_steps!(reader, |step| reader.read_nibbles(0, step)), reader.read_f16(0))
    }
}

define_block!(Q4_1: 20 bytes, 1 groups, scalars 0..4);

impl IntegerBlock for Q4_1 {
    const ENCODING: Encoding = Encoding::with_one_scale(15, 0);
    const HAS_BIAS: bool = true;

    #[inline(always)]
    fn unpack_group<S: Simd>(reader: BlockReader<S>, _: usize) -> WeightGroup<S> {
        WeightGroup::new(
            map_steps!(reader, |step| reader.read_nibbles(0, step)),
            reader.read_f16(0),
            reader.read_f16(1),
        )
    }
}

define_block!(Q5_0: 22 bytes, 1 groups, scalars 0..2, const LAYOUT: WordLayout = FIFTH_BITS;);

impl IntegerBlock for Q5_0 {
    const ENCODING: Encoding = Encoding::with_one_scale(31, 16);

    #[inline(always)]
    fn unpack_group<S: Simd>(reader: BlockReader<S>, _: usize) -> WeightGroup<S> {
        WeightGroup::without_bias(map_steps!(reader, |step| reader.read_five_bits(step)), reader.read_f16(0))
    }
}

define_block!(Q5_1: 24 bytes, 1 groups, scalars 0..4, const LAYOUT: WordLayout = FIFTH_BITS;);

impl IntegerBlock for Q5_1 {
    const ENCODING: Encoding = Q5_0::ENCODING;
    const HAS_BIAS: bool = true;

    #[inline(always)]
    fn unpack_group<S: Simd>(reader: BlockReader<S>, _: usize) -> WeightGroup<S> {
        let quants = map_steps!(reader, |step| reader.read_five_bits(step));
        WeightGroup::new(quants, reader.read_f16(0), reader.read_f16(1)).center(reader.simd)
    }
}

define_block!(Q8_0: 34 bytes, 1 groups, scalars 0..2);

impl IntegerBlock for Q8_0 {
    /// With these runs, normally distributed inputs are as precise as ggml's Q8_0 inputs.
    const ENCODING: Encoding =
        Encoding { max_value: 255, zero_point: 128, scale_count: 1, narrow_run_ends: &[3, 6, 8] };

    #[inline(always)]
    fn unpack_group<S: Simd>(reader: BlockReader<S>, _: usize) -> WeightGroup<S> {
        let simd = reader.simd;
        let quants = map_steps!(reader, |step| simd.xor(reader.read_bits(step, 0, -1), simd.splat_int(LOW_BITS << 7)));
        WeightGroup::without_bias(quants, reader.read_f16(0))
    }
}

define_block!(Q2_K: 84 bytes, 8 groups, scalars 80..84);

impl IntegerBlock for Q2_K {
    const ENCODING: Encoding = Encoding::with_two_scales(3, 0);
    const HAS_BIAS: bool = true;

    #[inline(always)]
    fn unpack_group<S: Simd>(reader: BlockReader<S>, group: usize) -> WeightGroup<S> {
        let quants = map_steps!(reader, |step| reader.read_two_bits(4, group, step));
        let mut weights = WeightGroup::without_bias(quants, reader.simd.splat(0.0));
        for index in 0..2 {
            let shift = 16 * (group % 2) + 8 * index;
            weights.scales[index] = reader.scale_integer(0, reader.read_bits(group / 2, shift, 15), -0.0);
            weights.biases[index] = reader.scale_minimum(reader.read_bits(group / 2, shift + 4, 15));
        }
        weights
    }
}

define_block!(Q3_K: 110 bytes, 8 groups, scalars 108..110);

impl IntegerBlock for Q3_K {
    const ENCODING: Encoding = Encoding::with_two_scales(7, 4);

    #[inline(always)]
    fn unpack_group<S: Simd>(reader: BlockReader<S>, group: usize) -> WeightGroup<S> {
        let quants = map_steps!(reader, |step| {
            reader.join(reader.read_two_bits(8, group, step), reader.read_bits(step, group, LOW_BITS), 2)
        });
        let scales = [reader.read_q3_scale(2 * group), reader.read_q3_scale(2 * group + 1)];
        WeightGroup { quants, scales, biases: scales }
    }
}

define_block!(Q4_K: 144 bytes, 8 groups, scalars 0..4, const LAYOUT: WordLayout = K_SCALES;);

impl IntegerBlock for Q4_K {
    const ENCODING: Encoding = Q4_1::ENCODING;
    const HAS_BIAS: bool = true;

    #[inline(always)]
    fn unpack_group<S: Simd>(reader: BlockReader<S>, group: usize) -> WeightGroup<S> {
        let (scale, bias) = reader.read_k_scales(group);
        let quants =
            map_steps!(reader, |step| reader.read_bits(3 + 8 * (group / 2) + step, 4 * (group % 2), LOW_NIBBLES));
        WeightGroup::new(quants, scale, bias)
    }
}

define_block!(Q5_K: 176 bytes, 8 groups, scalars 0..4, const LAYOUT: WordLayout = K_SCALES;);

impl IntegerBlock for Q5_K {
    const ENCODING: Encoding = Q5_0::ENCODING;
    const HAS_BIAS: bool = true;

    #[inline(always)]
    fn unpack_group<S: Simd>(reader: BlockReader<S>, group: usize) -> WeightGroup<S> {
        let (scale, bias) = reader.read_k_scales(group);
        let quants = map_steps!(reader, |step| {
            let low = reader.read_bits(11 + 8 * (group / 2) + step, 4 * (group % 2), LOW_NIBBLES);
            reader.join(low, reader.read_bits(3 + step, group, LOW_BITS), 4)
        });
        WeightGroup::new(quants, scale, bias).center(reader.simd)
    }
}

define_block!(Q6_K: 210 bytes, 8 groups, scalars 208..210, const LAYOUT: WordLayout = Q6_K_STEPS;);

impl IntegerBlock for Q6_K {
    const ENCODING: Encoding = Encoding::with_two_scales(63, 32);

    #[inline(always)]
    fn unpack_group<S: Simd>(reader: BlockReader<S>, group: usize) -> WeightGroup<S> {
        let quants = map_steps!(reader, |step| reader.read_q6_step(STEP_COUNT * group + step));
        let scales = [reader.read_q6_scale(2 * group), reader.read_q6_scale(2 * group + 1)];
        WeightGroup { quants, scales, biases: scales }
    }
}

define_block!(IQ4_NL: 18 bytes, 1 groups, scalars 0..2);

impl IntegerBlock for IQ4_NL {
    const ENCODING: Encoding = Q8_0::ENCODING;

    #[inline(always)]
    fn unpack_group<S: Simd>(reader: BlockReader<S>, _: usize) -> WeightGroup<S> {
        let quants = map_steps!(reader, |step| reader.simd.look_up(&IQ4_VALUES, reader.read_nibbles(0, step)));
        WeightGroup::without_bias(quants, reader.read_f16(0))
    }
}

define_block!(IQ4_XS: 136 bytes, 8 groups, scalars 0..4);

impl IntegerBlock for IQ4_XS {
    /// ggml's inputs have one scale per 256 columns for this format, so longer runs match their precision.
    const ENCODING: Encoding = Encoding { max_value: IQ4_VALUES[15], narrow_run_ends: &[4, 8], ..Q8_0::ENCODING };

    #[inline(always)]
    fn unpack_group<S: Simd>(reader: BlockReader<S>, group: usize) -> WeightGroup<S> {
        let simd = reader.simd;
        let high = simd.and(simd.shift_right(reader.read_u16(1), 2 * group), simd.splat_int(3));
        let scale = reader.scale_integer(0, reader.join(reader.read_bits(0, 4 * group, 15), high, 4), -32.0);
        let quants = map_steps!(reader, |step| simd.look_up(&IQ4_VALUES, reader.read_nibbles(1 + 4 * group, step)));
        WeightGroup::without_bias(quants, scale)
    }
}

define_block!(MXFP4: 17 bytes, 1 groups, scalars 0..1, const SCALAR_SIZE: usize = 1;);

impl IntegerBlock for MXFP4 {
    const ENCODING: Encoding = Encoding::with_one_scale(24, 12);

    #[inline(always)]
    fn unpack_group<S: Simd>(reader: BlockReader<S>, _: usize) -> WeightGroup<S> {
        let simd = reader.simd;
        // The scale is a float's exponent field. The smallest, 2^-127, is flushed to zero.
        let scale = simd.mul(simd.cast_to_float(simd.shift_left(reader.read_u8(), 23)), simd.splat(0.5));
        WeightGroup::without_bias(
            map_steps!(reader, |step| simd.look_up(&FP4_VALUES, reader.read_nibbles(0, step))),
            scale,
        )
    }
}
