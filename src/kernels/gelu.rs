//! The GELU activation, in its tanh approximation. ggml looks each element up in a table of 16-bit floats.

use super::output::Output;
use super::simd::{Kernel, MAX_LANES, Simd, tanh};
use super::worker::Worker;

/// The square root of 2/π.
const LINEAR_COEFFICIENT: f32 = 0.797_884_6;
const CUBIC_COEFFICIENT: f32 = 0.044_715 * LINEAR_COEFFICIENT;

/// `input` is initialized, and may be the same buffer as `output`.
#[derive(Clone, Copy)]
pub struct Gelu<'a> {
    pub input: Output<'a>,
    pub output: Output<'a>,
    pub row_count: usize,
    pub column_count: usize,
}

impl Gelu<'_> {
    pub fn is_supported(self) -> bool {
        self.column_count.is_multiple_of(MAX_LANES)
    }

    pub fn run(self, worker: Worker) {
        let instructions = worker.instructions();
        worker.run_tasks(self.row_count, |row| instructions.run(RowKernel { gelu: self, row }));
    }
}

struct RowKernel<'a> {
    gelu: Gelu<'a>,
    row: usize,
}

impl Kernel for RowKernel<'_> {
    #[inline(always)]
    fn run<S: Simd, const ROWS: usize, const TOKENS: usize, const WIDTH: usize>(self, simd: S) {
        let (Gelu { input, output, column_count, .. }, mut result) = (self.gelu, [0.0; MAX_LANES]);
        for start in (self.row * column_count..(self.row + 1) * column_count).step_by(S::LANES) {
            // SAFETY: only this task accesses the row, and the slice is not used after the write below.
            let x = simd.load(unsafe { input.read(start, S::LANES) });
            let slope = simd.mul_add(simd.mul(x, x), simd.splat(CUBIC_COEFFICIENT), simd.splat(LINEAR_COEFFICIENT));
            let half = simd.mul(x, simd.splat(0.5));
            simd.store(&mut result, simd.mul_add(half, tanh(simd, simd.mul(x, slope)), half));
            // SAFETY: only this task accesses the row.
            unsafe { output.write(start, &result[..S::LANES]) };
        }
    }
}
