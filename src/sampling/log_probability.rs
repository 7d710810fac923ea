//! Converts logits to log-probabilities.

/// Replaces a log-probability that is not finite, which JSON cannot carry.
pub const MIN_LOG_PROBABILITY: f32 = -1e4;
/// A million terms this far below the largest add less than 0.01%.
const NEGLIGIBLE_LOGIT_GAP: f32 = 24.0;

/// A token's log-probability is its logit less this.
pub fn compute_log_sum_exp(logits: &[f32]) -> f32 {
    let max_logit = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let gaps = logits.iter().map(|logit| logit - max_logit).filter(|&gap| gap > -NEGLIGIBLE_LOGIT_GAP);
    max_logit + gaps.map(f32::exp).sum::<f32>().ln()
}
