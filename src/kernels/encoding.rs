//! The integer range of unpacked weights, which determines how inputs are quantized and how products are summed.

use std::ops::Range;

/// Columns per group, the unit in which weights are unpacked and inputs are quantized.
pub const GROUP_SIZE: usize = 32;
/// A step is four consecutive columns, which one dot-product instruction multiplies.
pub const STEP_COUNT: usize = GROUP_SIZE / 4;
pub const MAX_RUN_COUNT: usize = 3;

/// An unpacked weight is an unsigned byte from 0 to `max_value`, which represents `scale * (byte - zero_point)`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Encoding {
    pub max_value: u8,
    pub zero_point: u8,
    /// Weight scales per group: 1 or 2.
    pub scale_count: usize,
    /// With 16-bit accumulators, the step at which each run ends. A run is summed in 16 bits and then widened, so
    /// longer runs are faster, but need coarser inputs where the weights are large.
    pub narrow_run_ends: &'static [usize],
}

impl Encoding {
    /// Weights of at most five bits, for which a whole group fits in 16 bits.
    pub const fn with_one_scale(max_value: u8, zero_point: u8) -> Self {
        Self { max_value, zero_point, scale_count: 1, narrow_run_ends: &[STEP_COUNT] }
    }

    pub const fn with_two_scales(max_value: u8, zero_point: u8) -> Self {
        Self { max_value, zero_point, scale_count: 2, narrow_run_ends: &[STEP_COUNT / 2, STEP_COUNT] }
    }

    pub const fn get_run_count(self, is_narrow: bool) -> usize {
        if is_narrow { self.narrow_run_ends.len() } else { self.scale_count }
    }

    /// The steps of a run. With 32-bit accumulators, a run is the steps that share a weight scale.
    #[inline(always)]
    pub const fn get_steps(self, is_narrow: bool, run: usize) -> Range<usize> {
        if is_narrow {
            (if run == 0 { 0 } else { self.narrow_run_ends[run - 1] })..self.narrow_run_ends[run]
        } else {
            run * STEP_COUNT / self.scale_count..(run + 1) * STEP_COUNT / self.scale_count
        }
    }

    /// The index of the weight scale that applies to `step`.
    #[inline(always)]
    pub const fn get_scale_index(self, step: usize) -> usize {
        step * self.scale_count / STEP_COUNT
    }

    /// Whether an instruction that takes signed weights needs the zero point subtracted first.
    #[inline(always)]
    pub const fn exceeds_i8(self) -> bool {
        self.max_value > i8::MAX as u8
    }
}
