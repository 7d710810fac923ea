//! The time that a draft is expected to save.

use crate::backend::CostTable;

/// The tokens per request in a typical forward pass, to estimate the cost of a token that is deferred to a later pass.
const TYPICAL_TOKEN_COUNT: usize = 6;

/// The marginal costs of one request in a typical forward pass.
#[derive(Clone, Copy)]
pub struct TypicalCosts {
    /// The cost of one more token.
    pub token: f32,
    /// The cost of one more forward pass.
    pub pass: f32,
}

impl TypicalCosts {
    /// `request_count` requests split the fixed cost of a pass.
    pub fn new(table: &CostTable, request_count: usize) -> Self {
        let token_count = TYPICAL_TOKEN_COUNT * request_count;
        let token = table.get_slope(token_count - 2 * request_count, token_count + 3 * request_count);
        // With several requests the batch shape changes in nearly every pass.
        let shape_cost = if request_count > 1 { table.shape_change_cost } else { 0.0 };
        let fixed_cost = (table.get_cost(token_count) - token_count as f32 * token).max(0.0) + shape_cost;
        Self { token, pass: fixed_cost / request_count as f32 + 2.0 * token }
    }

    /// The expected saving for each draft length from zero. `probabilities[i]` is the acceptance probability of draft
    /// token `i`, given that those before it are accepted, and its last element belongs to the token after the draft.
    ///
    /// An accepted token needs no slot in a later pass. It also yields the token after it, which would take a pass
    /// of its own whenever it cannot be drafted.
    pub fn get_expected_savings(self, probabilities: &[f32]) -> Vec<f32> {
        let (mut prefix_probability, mut savings) = (1.0, vec![0.0]);
        for pair in probabilities.windows(2) {
            prefix_probability *= pair[0];
            savings.push(savings[savings.len() - 1] + prefix_probability * (self.token + (1.0 - pair[1]) * self.pass));
        }
        savings
    }
}
