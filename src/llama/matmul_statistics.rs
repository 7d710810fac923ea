//! The memory traffic and the arithmetic of a forward pass's weight matrices, from which its cost is estimated.

use super::tensor::Tensor;
use crate::backend::{ExpertTraffic, Roofline};

/// The time of a multiply-add in our kernels, relative to reading one byte from memory, on a typical CPU.
const KERNEL_MULTIPLY_ADD_COST: f32 = 0.13;
/// The time that ggml takes per extra token, relative to reading the weights from memory.
pub const GGML_TOKEN_COST: f32 = 0.6;

/// Sizes are in bytes. A `token_` field counts only the weights that one token uses.
#[derive(Debug, Clone, Copy, Default)]
pub struct MatmulStatistics {
    token_size: f32,
    token_expert_size: f32,
    /// The weights that ggml multiplies.
    token_fallback_size: f32,
    token_multiply_add_count: f32,
    total_expert_size: f32,
    read_expert_size: f32,
}

impl MatmulStatistics {
    /// `read_count` is the number of distinct matrices that our kernel read, or `None` if ggml runs `op`.
    pub fn record(&mut self, op: Tensor, read_count: Option<usize>) {
        let Some(weights) = op.get_source(0).filter(|weights| weights.is_weight()) else { return };
        let [column_count, row_count, matrix_count, _] = weights.get_shape();
        let matrix_size = (weights.get_byte_count() / matrix_count) as f32;
        let expert_ids = op.get_source(2);
        let used_count = expert_ids.map_or(matrix_count, |ids| ids.get_shape()[0]) as f32;
        self.token_size += used_count * matrix_size;
        match read_count {
            Some(_) => self.token_multiply_add_count += used_count * (column_count * row_count) as f32,
            None => self.token_fallback_size += used_count * matrix_size,
        }
        if expert_ids.is_some() {
            self.token_expert_size += used_count * matrix_size;
            self.total_expert_size += matrix_count as f32 * matrix_size;
            self.read_expert_size += read_count.map_or(used_count, |count| count as f32) * matrix_size;
        }
    }

    /// See `Backend::get_expert_ratio`.
    pub fn get_expert_ratio(&self) -> f32 {
        (self.read_expert_size / self.token_expert_size.max(1.0)).max(1.0)
    }

    /// Assumes that tokens select their experts uniformly and independently.
    pub fn estimate_roofline(&self) -> Roofline {
        let arithmetic =
            KERNEL_MULTIPLY_ADD_COST * self.token_multiply_add_count + GGML_TOKEN_COST * self.token_fallback_size;
        let experts = ExpertTraffic {
            fraction: self.token_expert_size / self.token_size,
            miss_rate: 1.0 - self.token_expert_size / self.total_expert_size.max(1.0),
        };
        Roofline { token_cost: arithmetic / self.token_size, experts }
    }
}
