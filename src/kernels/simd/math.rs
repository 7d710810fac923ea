//! Functions built from the vector operations.

use std::f32::consts::{LN_2, LOG2_E};

use super::Simd;

#[inline(always)]
pub fn abs<S: Simd>(simd: S, x: S::Float) -> S::Float {
    simd.cast_to_float(simd.and(simd.cast_to_int(x), simd.splat_int(i32::MAX)))
}

/// `e` to the power of `x`, for `x` up to 80. From -88 down, minus infinity included, it is exactly zero.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::Float) -> S::Float {
    // Adding this leaves the nearest integer, biased as a float's exponent is, in the low bits.
    const ROUNDING_BIAS: f32 = 12_582_912.0 + 127.0;
    let x = simd.max(x, simd.splat(-88.0));
    let rounded = simd.mul_add(x, simd.splat(LOG2_E), simd.splat(ROUNDING_BIAS));
    let remainder = simd.mul_add(simd.add(rounded, simd.splat(-ROUNDING_BIAS)), simd.splat(-LN_2), x);
    let mut series = simd.splat(1.0 / 120.0);
    for coefficient in [1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = simd.mul_add(series, remainder, simd.splat(coefficient));
    }
    simd.mul(series, simd.cast_to_float(simd.shift_left(simd.cast_to_int(rounded), 23)))
}

#[inline(always)]
pub fn tanh<S: Simd>(simd: S, x: S::Float) -> S::Float {
    let decay = exp(simd, simd.mul(simd.max(x, simd.splat(-20.0)), simd.splat(-2.0)));
    simd.div(simd.mul_add(decay, simd.splat(-1.0), simd.splat(1.0)), simd.add(decay, simd.splat(1.0)))
}
