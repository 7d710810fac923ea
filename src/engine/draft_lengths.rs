//! Chooses how many draft tokens each request verifies in a forward pass, from the device's cost table.

use crate::backend::{BackendCapabilities, CostTable};
use crate::draft::TypicalCosts;

/// Minimum expected saving of a draft, in units of memory-bound latency. Acceptance probabilities are estimates.
const MIN_SAVING: f32 = 0.05;
/// Below this, padding to keep the batch shape costs more than a change of shape.
const MIN_SHAPE_CHANGE_COST: f32 = 0.2;
/// The draft lengths that a fixed batch shape may have.
const FIXED_LENGTHS: [usize; 6] = [0, 1, 3, 7, 15, 31];
const INITIAL_FIXED_INDEX: usize = 3;

/// A request that samples from the forward pass.
pub struct DraftCandidate<'a> {
    /// As in `Draft::probabilities`.
    pub probabilities: &'a [f32],
    /// The request's sequences, each of which verifies the draft.
    pub sequence_count: usize,
    /// The tokens per sequence that precede the draft in this pass.
    pub uncached_count: usize,
    /// The maximum of draft tokens and padding together.
    pub max_length: usize,
}

pub struct DraftPlanner {
    capabilities: BackendCapabilities,
    fixed_index: usize,
    /// For each fixed length, how much more it would have saved than the current one.
    regrets: [f32; FIXED_LENGTHS.len()],
}

impl DraftPlanner {
    pub fn new(capabilities: BackendCapabilities) -> Self {
        Self { capabilities, fixed_index: INITIAL_FIXED_INDEX, regrets: Default::default() }
    }

    /// Returns how many tokens to append for each candidate. What exceeds its draft is padding.
    /// `token_count` is the size of the batch without drafts.
    pub fn choose_lengths(
        &mut self,
        candidates: &[DraftCandidate],
        token_count: usize,
        costs: &CostTable,
    ) -> Vec<usize> {
        let BackendCapabilities { batch_size, max_outputs, max_rollback, is_recurrent, .. } = self.capabilities;
        let row_count: usize = candidates.iter().map(|candidate| candidate.sequence_count).sum();
        let free_count = (batch_size - token_count).min(max_outputs - row_count);
        // Replays would give the sequences different lengths, and so split the batch.
        if candidates.is_empty() || (max_rollback == 0 && candidates.len() > 1) {
            return vec![0; candidates.len()];
        }
        let typical_costs = TypicalCosts::new(costs, candidates.len());
        let savings: Vec<_> = candidates.iter().map(|candidate| self.get_savings(candidate, typical_costs)).collect();
        let get_added_cost = |base: usize, added: usize| costs.get_cost(base + added) - costs.get_cost(base);

        let keeps_shape = costs.shape_change_cost > MIN_SHAPE_CHANGE_COST
            && max_rollback > 0
            && candidates.len() == 1
            && token_count == row_count;
        if is_recurrent || keeps_shape {
            let max_length =
                candidates.iter().map(|candidate| candidate.max_length).fold(free_count / row_count, usize::min);
            let get_value = |length: usize| {
                let saving: f32 = savings.iter().map(|savings| savings[length.min(savings.len() - 1)]).sum();
                saving - get_added_cost(token_count, length * row_count)
            };
            let length = match keeps_shape {
                true => self.choose_fixed_length(max_length, costs.shape_change_cost, get_value),
                false => find_best_length(max_length, get_value),
            };
            return vec![length; candidates.len()];
        }

        let mut added_count = 0;
        let choose_length = |(index, (candidate, savings)): (usize, (&DraftCandidate, Vec<f32>))| {
            let fair_count = (free_count - added_count).div_ceil(candidates.len() - index);
            let max_length = (fair_count / candidate.sequence_count).min(candidate.max_length).min(savings.len() - 1);
            let length = find_best_length(max_length, |length| {
                savings[length] - get_added_cost(token_count + added_count, length * candidate.sequence_count)
            });
            added_count += length * candidate.sequence_count;
            length
        };
        candidates.iter().zip(savings).enumerate().map(choose_length).collect()
    }

    /// The expected saving by draft length, less the expected replay on a backend without rollback.
    fn get_savings(&self, candidate: &DraftCandidate, typical_costs: TypicalCosts) -> Vec<f32> {
        let mut savings = typical_costs.get_expected_savings(candidate.probabilities);
        if self.capabilities.max_rollback == 0 {
            let (mut prefix_probability, mut replayed_count) = (1.0, 0.0);
            for (index, &probability) in candidate.probabilities[..savings.len() - 1].iter().enumerate() {
                replayed_count += prefix_probability * (1.0 - probability) * (candidate.uncached_count + index) as f32;
                prefix_probability *= probability;
                savings[index + 1] -= replayed_count * typical_costs.token;
            }
        }
        savings
    }

    /// Keeps the current length until another would have saved more than the change of shape costs.
    fn choose_fixed_length(&mut self, max_length: usize, change_cost: f32, get_value: impl Fn(usize) -> f32) -> usize {
        let values = FIXED_LENGTHS.map(|length| get_value(length.min(max_length)));
        for (regret, value) in self.regrets.iter_mut().zip(values) {
            *regret = (*regret + value - values[self.fixed_index]).max(0.0);
        }
        // Twice the cost, since a change is often followed by a change back.
        let indices = (0..FIXED_LENGTHS.len()).filter(|&index| self.regrets[index] > 2.0 * change_cost);
        if let Some(index) = indices.max_by(|&left, &right| self.regrets[left].total_cmp(&self.regrets[right])) {
            (self.fixed_index, self.regrets) = (index, Default::default());
        }
        FIXED_LENGTHS[self.fixed_index].min(max_length)
    }
}

fn find_best_length(max_length: usize, get_value: impl Fn(usize) -> f32) -> usize {
    let values = (1..=max_length).map(|length| (get_value(length), length));
    values.fold((MIN_SAVING, 0), |best, next| if next.0 > best.0 { next } else { best }).1
}
