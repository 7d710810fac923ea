//! The latency of a forward pass on one device, by its token count.

/// Larger batches are compute-bound on every device, so their cost is extrapolated linearly.
const MAX_TABULATED_TOKENS: usize = 256;

/// How a mixture of experts reads more weights for more tokens. The default is a dense model.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct ExpertTraffic {
    /// The fraction of a one-token pass's memory traffic that is expert weights.
    pub fraction: f32,
    /// The probability that a token's expert is not among those of another token in the batch.
    pub miss_rate: f32,
}

impl ExpertTraffic {
    /// The expected number of distinct experts, as a multiple of one token's.
    pub fn predict_ratio(self, token_count: usize) -> f32 {
        let miss_rate = self.miss_rate.min(0.999);
        (1.0 - miss_rate.powi(token_count as i32)) / (1.0 - miss_rate)
    }

    pub fn get_memory_cost(self, expert_ratio: f32) -> f32 {
        1.0 + self.fraction * (expert_ratio - 1.0).max(0.0)
    }
}

/// A memory latency that grows with the batch's distinct experts, and partly overlaps with its arithmetic.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Roofline {
    /// Arithmetic per token, in units of the memory-bound latency.
    pub token_cost: f32,
    pub experts: ExpertTraffic,
}

impl Roofline {
    pub fn get_cost(self, token_count: usize, expert_ratio: f32) -> f32 {
        (token_count as f32 * self.token_cost).hypot(self.experts.get_memory_cost(expert_ratio))
    }

    pub fn predict_cost(self, token_count: usize) -> f32 {
        self.get_cost(token_count, self.experts.predict_ratio(token_count))
    }

    pub fn to_table(self, is_adaptive: bool) -> CostTable {
        CostTable {
            adaptive_model: is_adaptive.then_some(self),
            ..CostTable::from_fn(|count| self.predict_cost(count))
        }
    }
}

/// Costs are in units of the memory-bound latency, which is about that of a one-token pass.
#[derive(Debug, Clone, PartialEq)]
pub struct CostTable {
    /// Indexed by token count.
    costs: Vec<f32>,
    /// The extra cost of changing the batch shape from one pass to the next, for building and capturing a graph.
    pub shape_change_cost: f32,
    /// The model to fit to observed latencies. That makes batch sizes depend on timing, so it requires
    /// batch-invariant logits.
    pub adaptive_model: Option<Roofline>,
}

impl CostTable {
    pub fn from_fn(get_cost: impl FnMut(usize) -> f32) -> Self {
        Self { costs: (0..=MAX_TABULATED_TOKENS).map(get_cost).collect(), shape_change_cost: 0.0, adaptive_model: None }
    }

    /// For a dense model. See `Roofline`.
    pub fn from_roofline(token_cost: f32) -> Self {
        Roofline { token_cost, experts: ExpertTraffic::default() }.to_table(false)
    }

    /// Interpolates `(token count, cost)` samples, of which there are at least two, in ascending order.
    pub fn from_samples(samples: &[(usize, f32)]) -> Self {
        Self::from_fn(|token_count| {
            let index = samples.partition_point(|sample| sample.0 < token_count).clamp(1, samples.len() - 1);
            let ((low_count, low_cost), (high_count, high_cost)) = (samples[index - 1], samples[index]);
            low_cost
                + (high_cost - low_cost) * (token_count as f32 - low_count as f32) / (high_count - low_count) as f32
        })
    }

    pub fn get_cost(&self, token_count: usize) -> f32 {
        match self.costs.get(token_count) {
            Some(&cost) => cost,
            None => {
                self.costs[MAX_TABULATED_TOKENS]
                    + (token_count - MAX_TABULATED_TOKENS) as f32 * self.get_compute_bound_token_cost()
            }
        }
    }

    /// The mean cost of one more token, from `low_count` to `high_count` tokens.
    pub fn get_slope(&self, low_count: usize, high_count: usize) -> f32 {
        (self.get_cost(high_count) - self.get_cost(low_count)) / (high_count - low_count) as f32
    }

    fn get_compute_bound_token_cost(&self) -> f32 {
        self.get_slope(MAX_TABULATED_TOKENS / 2, MAX_TABULATED_TOKENS)
    }
}
