//! NEON with the dot-product extension, and optionally with the 8-bit matrix multiplication extension (i8mm).
#![allow(clippy::needless_range_loop, reason = "only counted loops are reliably unrolled into registers")]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::ops::Range;

use super::{InputSteps, Kernel, Simd, Square, dot_tile_by_step, intrinsics, transpose_by_zip};
use crate::kernels::encoding::STEP_COUNT;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Level {
    I8mm(Neon<true>),
    Dotprod(Neon<false>),
}

impl Level {
    pub fn detect() -> impl Iterator<Item = Self> {
        let levels =
            [is_aarch64_feature_detected!("i8mm").then_some(Self::I8mm(Neon(()))), Some(Self::Dotprod(Neon(())))];
        levels.into_iter().flatten().filter(|_| is_aarch64_feature_detected!("dotprod"))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::I8mm(_) => "neon-i8mm",
            Self::Dotprod(_) => "neon",
        }
    }

    /// i8mm multiplies pairs of inputs, and needs interleaved weights, which pays from two tiles on.
    pub fn select_for_batch(self, input_count: usize) -> Self {
        if input_count < 8 { Self::Dotprod(Neon(())) } else { self }
    }

    pub fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "dotprod,i8mm")]
        fn i8mm(kernel: impl Kernel, simd: Neon<true>) {
            kernel.run::<_, 2, 4, 4>(simd);
        }
        #[target_feature(enable = "dotprod")]
        fn dotprod(kernel: impl Kernel, simd: Neon<false>) {
            kernel.run::<_, 2, 4, 4>(simd);
        }
        // SAFETY: a level exists only if `detect` found the features that its function enables.
        unsafe {
            match self {
                Self::I8mm(simd) => i8mm(kernel, simd),
                Self::Dotprod(simd) => dotprod(kernel, simd),
            }
        }
    }
}

/// Stable Rust has no intrinsics for these two instructions. Marking them `pure` lets the compiler reorder and spill.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const LANE: usize>(mut sum: int32x4_t, weights: int32x4_t, inputs: int8x16_t) -> int32x4_t {
    // SAFETY: it accesses only the named registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
            inout(vreg) sum, in(vreg) weights, in(vreg) inputs, const LANE,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// Each operand is two rows of eight bytes. The lanes of `sum` are indexed by input row, then weight row.
#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sum: int32x4_t, inputs: int32x4_t, weights: int32x4_t) -> int32x4_t {
    // SAFETY: it accesses only the named registers.
    unsafe {
        asm!(
            "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sum, in(vreg) inputs, in(vreg) weights,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// The low halves of `a` and `b`, and their high halves.
#[inline]
#[target_feature(enable = "neon")]
fn zip_halves(a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] {
    let (a, b) = (vreinterpretq_s64_s32(a), vreinterpretq_s64_s32(b));
    [vreinterpretq_s32_s64(vzip1q_s64(a, b)), vreinterpretq_s32_s64(vzip2q_s64(a, b))]
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Neon<const I8MM: bool>(());

impl<const I8MM: bool> Simd for Neon<I8MM> {
    type Int = int32x4_t;
    type Float = float32x4_t;
    const LANES: usize = 4;
    const HAS_SIGNED_WEIGHTS: bool = true;

    /// With i8mm, two steps of four rows become eight columns of rows 0 and 1, and of rows 2 and 3.
    #[inline(always)]
    fn interleave_steps(self, mut weights: [int32x4_t; STEP_COUNT]) -> [int32x4_t; STEP_COUNT] {
        if I8MM {
            for pair in weights.as_chunks_mut().0 {
                let [a, b] = *pair;
                // SAFETY: `self` exists only where the processor has these instructions.
                *pair = unsafe { [vzip1q_s32(a, b), vzip2q_s32(a, b)] };
            }
        }
        weights
    }

    #[inline(always)]
    fn dot_tile<const ROWS: usize, const TOKENS: usize>(
        self,
        weights: [&[int32x4_t; STEP_COUNT]; ROWS],
        inputs: [&InputSteps; TOKENS],
        offsets: [i32; TOKENS],
        steps: Range<usize>,
    ) -> [[int32x4_t; ROWS]; TOKENS] {
        if !I8MM {
            return dot_tile_by_step(self, weights, inputs, offsets, steps);
        }
        let mut sums = [[self.splat_int(0); ROWS]; TOKENS];
        for pair_index in 0..TOKENS.div_ceil(2) {
            // A single input is paired with itself.
            let (first, second) = (2 * pair_index, (2 * pair_index + 1).min(TOKENS - 1));
            // SAFETY: with `I8MM`, `self` exists only where the processor has these instructions.
            unsafe {
                let mut squares =
                    [[zip_halves(self.splat_int(offsets[first]), self.splat_int(offsets[second]))[0]; 2]; ROWS];
                for quad in steps.start / 4..steps.end / 4 {
                    let load = |token: usize| self.load_int(bytemuck::cast_slice(&inputs[token][4 * quad..]));
                    let input_pairs = zip_halves(load(first), load(second));
                    for index in 0..4 {
                        for vector in 0..ROWS {
                            let square = &mut squares[vector][index % 2];
                            *square = smmla(*square, input_pairs[index / 2], weights[vector][4 * quad + index]);
                        }
                    }
                }
                for vector in 0..ROWS {
                    [sums[first][vector], sums[second][vector]] = zip_halves(squares[vector][0], squares[vector][1]);
                }
            }
        }
        sums
    }

    intrinsics! {
        fn load_int(source: &[u8]) -> int32x4_t = vreinterpretq_s32_u8(vld1q_u8(source[..16].as_ptr()));
        fn load_u8(source: &[u8]) -> int32x4_t = {
            let bytes = vcreate_u8(bytemuck::pod_read_unaligned::<u32>(&source[..4]).into());
            vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes))))
        };
        fn load_u16(source: &[u8]) -> int32x4_t =
            vreinterpretq_s32_u32(vmovl_u16(vreinterpret_u16_u8(vld1_u8(source[..8].as_ptr()))));
        fn splat_int(value: i32) -> int32x4_t = vdupq_n_s32(value);
        fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t = vandq_s32(a, b);
        fn or(a: int32x4_t, b: int32x4_t) -> int32x4_t = vorrq_s32(a, b);
        fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t = veorq_s32(a, b);
        fn shift_left(a: int32x4_t, count: usize) -> int32x4_t = vshlq_s32(a, vdupq_n_s32(count as i32));
        fn shift_right(a: int32x4_t, count: usize) -> int32x4_t =
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vdupq_n_s32(-(count as i32))));
        fn look_up(table: &[u8; 16], indices: int32x4_t) -> int32x4_t =
            vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(indices)));
        fn dot(sum: int32x4_t, weights: int32x4_t, inputs: &InputSteps, step: usize) -> int32x4_t = {
            let inputs = vld1q_s8(inputs[step / 4 * 4..][..4].as_ptr().cast());
            match step % 4 {
                0 => sdot::<0>(sum, weights, inputs),
                1 => sdot::<1>(sum, weights, inputs),
                2 => sdot::<2>(sum, weights, inputs),
                _ => sdot::<3>(sum, weights, inputs),
            }
        };

        fn load(source: &[f32]) -> float32x4_t = vld1q_f32(source[..4].as_ptr());
        fn load_f16(source: &[u8]) -> float32x4_t = {
            let wide;
            asm!(
                "fcvtl {0:v}.4s, {1:v}.4h",
                lateout(vreg) wide, in(vreg) vld1_u8(source[..8].as_ptr()),
                options(pure, nomem, nostack, preserves_flags),
            );
            wide
        };
        fn store(destination: &mut [f32], a: float32x4_t) = vst1q_f32(destination[..4].as_mut_ptr(), a);
        fn splat(value: f32) -> float32x4_t = vdupq_n_f32(value);
        fn convert_to_float(a: int32x4_t) -> float32x4_t = vcvtq_f32_s32(a);
        fn convert_to_int(a: float32x4_t) -> int32x4_t = vcvtnq_s32_f32(a);
        fn cast_to_int(a: float32x4_t) -> int32x4_t = vreinterpretq_s32_f32(a);
        fn cast_to_float(a: int32x4_t) -> float32x4_t = vreinterpretq_f32_s32(a);
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t = vdivq_f32(a, b);
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmaxq_f32(a, b);
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
        fn reduce_max(a: float32x4_t) -> f32 = vmaxvq_f32(a);
        fn transpose(square: Square<Self>) -> Square<Self> =
            transpose_by_zip!(square, 4, |a, b| (vzip1q_f32(a, b), vzip2q_f32(a, b)));
        fn prefetch(address: *const u8) =
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}
