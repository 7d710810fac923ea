//! The vector operations that the kernels are written in, and the choice of instruction set.

mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

pub use math::{abs, exp, tanh};
#[cfg(target_arch = "aarch64")]
use neon::Level;
#[cfg(target_arch = "x86_64")]
use x86::Level;

use super::encoding::STEP_COUNT;

pub const MAX_LANES: usize = 16;
pub const CACHE_LINE_SIZE: usize = 64;

pub type Square<S> = [<S as Simd>::Float; MAX_LANES];

/// The quantized inputs of one group.
pub type InputSteps = [[i8; 4]; STEP_COUNT];

/// Repeats `$body` with the constant `$name` set to each value. The compiler does not unroll loops with large bodies.
macro_rules! unroll {
    ($name:ident in $($value:literal)*, $body:expr) => {$({
        const $name: usize = $value;
        $body;
    })*};
}
pub(super) use unroll;

/// Vectors of 32-bit lanes. Holding a value proves that the processor has the instructions.
pub trait Simd: Copy {
    type Int: Copy;
    type Float: Copy;
    const LANES: usize;
    /// Whether `dot` accumulates in two 16-bit halves per lane, each for two of its four bytes.
    const IS_NARROW: bool = false;
    /// Whether `dot` reads weights as signed bytes. Values below 128 read the same either way.
    const HAS_SIGNED_WEIGHTS: bool = false;

    fn load_int(self, source: &[u8]) -> Self::Int;
    /// Reads one zero-extended byte per lane.
    fn load_u8(self, source: &[u8]) -> Self::Int;
    fn load_u16(self, source: &[u8]) -> Self::Int;
    fn splat_int(self, value: i32) -> Self::Int;
    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn or(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn xor(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn shift_left(self, a: Self::Int, count: usize) -> Self::Int;
    fn shift_right(self, a: Self::Int, count: usize) -> Self::Int;
    /// Replaces each byte, which is below 16, with that element of `table`.
    fn look_up(self, table: &[u8; 16], indices: Self::Int) -> Self::Int;
    /// Adds to each lane of `sum` its four weights times `inputs[step]`.
    fn dot(self, sum: Self::Int, weights: Self::Int, inputs: &InputSteps, step: usize) -> Self::Int;

    /// Converts a group's weights to the layout that `dot_tile` reads.
    #[inline(always)]
    fn interleave_steps(self, weights: [Self::Int; STEP_COUNT]) -> [Self::Int; STEP_COUNT] {
        weights
    }

    /// For each input and vector of weights, the input's offset plus their products over `steps`.
    #[inline(always)]
    fn dot_tile<const ROWS: usize, const TOKENS: usize>(
        self,
        weights: [&[Self::Int; STEP_COUNT]; ROWS],
        inputs: [&InputSteps; TOKENS],
        offsets: [i32; TOKENS],
        steps: Range<usize>,
    ) -> [[Self::Int; ROWS]; TOKENS] {
        dot_tile_by_step(self, weights, inputs, offsets, steps)
    }

    /// With `IS_NARROW`, adds to `sum` each 16-bit half of `products` times that half of `multipliers`. Otherwise a
    /// weight scale has only one run, so this returns `products`.
    #[inline(always)]
    fn add_widened(self, _sum: Self::Int, products: Self::Int, _multipliers: Self::Int) -> Self::Int {
        products
    }

    fn load(self, source: &[f32]) -> Self::Float;
    fn load_f16(self, source: &[u8]) -> Self::Float;
    fn store(self, destination: &mut [f32], a: Self::Float);
    fn splat(self, value: f32) -> Self::Float;
    fn convert_to_float(self, a: Self::Int) -> Self::Float;
    /// `a` must be an integer.
    fn convert_to_int(self, a: Self::Float) -> Self::Int;
    /// Keeps the bits.
    fn cast_to_int(self, a: Self::Float) -> Self::Int;
    fn cast_to_float(self, a: Self::Int) -> Self::Float;
    fn add(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn mul(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn div(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn max(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;
    fn reduce_max(self, a: Self::Float) -> f32;
    /// Transposes the square that the first `LANES` vectors form.
    fn transpose(self, square: Square<Self>) -> Square<Self>;
    /// The address need not be valid.
    fn prefetch(self, address: *const u8);
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "only counted loops are reliably unrolled into registers")]
fn dot_tile_by_step<S: Simd, const ROWS: usize, const TOKENS: usize>(
    simd: S,
    weights: [&[S::Int; STEP_COUNT]; ROWS],
    inputs: [&InputSteps; TOKENS],
    offsets: [i32; TOKENS],
    steps: Range<usize>,
) -> [[S::Int; ROWS]; TOKENS] {
    let mut sums = [[simd.splat_int(0); ROWS]; TOKENS];
    for token in 0..TOKENS {
        sums[token] = [simd.splat_int(offsets[token]); ROWS];
    }
    unroll!(STEP in 0 1 2 3 4 5 6 7, if steps.contains(&STEP) {
        for vector in 0..ROWS {
            for token in 0..TOKENS {
                sums[token][vector] = simd.dot(sums[token][vector], weights[vector][STEP], inputs[token], STEP);
            }
        }
    });
    sums
}

/// Work that is compiled once per instruction set. `run` and all that it calls must be `#[inline(always)]`.
pub trait Kernel {
    /// The constants fit a tile to the register file: `ROWS` vectors of weights by `TOKENS` tokens in a
    /// matrix multiplication, and `WIDTH` vectors of keys or values in attention.
    fn run<S: Simd, const ROWS: usize, const TOKENS: usize, const WIDTH: usize>(self, simd: S);
}

/// Implements `Simd` methods, each from an expression over intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` exists only where the processor has these instructions, and every load and store
            // goes through a slice that was first truncated to the vector's length.
            unsafe { $body }
        }
    )*};
}
use intrinsics;

/// Repeats a perfect shuffle of the first `$count` vectors until they are transposed. `$zip` interleaves `$a` and `$b`.
macro_rules! transpose_by_zip {
    ($square:ident, $count:expr, |$a:ident, $b:ident| $zip:expr) => {{
        let mut square = $square;
        for _ in 0..usize::ilog2($count) {
            let previous = square;
            for index in 0..$count / 2 {
                let ($a, $b) = (previous[index], previous[index + $count / 2]);
                (square[2 * index], square[2 * index + 1]) = $zip;
            }
        }
        square
    }};
}
use transpose_by_zip;

/// An instruction set that this processor has and that the kernels are compiled for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct InstructionSet(Level);

impl InstructionSet {
    /// The fastest comes first.
    pub fn available() -> Vec<Self> {
        Level::detect().map(Self).collect()
    }

    pub fn name(self) -> &'static str {
        self.0.name()
    }

    /// The fastest instruction set for `input_count` inputs, of those whose results are identical to this one's.
    pub(super) fn select_for_batch(self, input_count: usize) -> Self {
        Self(self.0.select_for_batch(input_count))
    }

    pub(super) fn run(self, kernel: impl Kernel) {
        self.0.run(kernel);
    }
}
