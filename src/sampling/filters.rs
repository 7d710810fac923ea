//! The truncation stages. Each expects candidates by descending logit, preserves that order and keeps at least one.

use super::candidates::{Candidate, compare_candidates, scan_logits};
use crate::vocab::TokenSet;

/// Each candidate's weight: its probability relative to the first candidate's, at temperature 1.
pub fn iter_weights(candidates: &[Candidate]) -> impl Iterator<Item = f64> + Clone {
    candidates.iter().map(|candidate| f64::from(candidate.logit - candidates[0].logit).exp())
}

pub fn compute_entropy(candidates: &[Candidate]) -> f64 {
    let total: f64 = iter_weights(candidates).sum();
    iter_weights(candidates).filter(|&weight| weight > 0.0).map(|weight| -weight / total * (weight / total).ln()).sum()
}

/// The standard deviation of the allowed tokens' logits.
pub fn compute_standard_deviation(logits: &[f32], mask: Option<&TokenSet>) -> f32 {
    let (mut count, mut sum, mut square_sum) = (0.0, 0.0, 0.0);
    scan_logits(logits, mask, f32::NEG_INFINITY, |candidate, _| {
        let logit = f64::from(candidate.logit);
        (count, sum, square_sum) = (count + 1.0, sum + logit, square_sum + logit * logit);
    });
    (square_sum / count - (sum / count).powi(2)).max(0.0).sqrt() as f32
}

/// Keeps the tokens whose surprise is nearest the entropy, until their cumulative probability exceeds `typ_p`.
pub fn apply_typical_p(candidates: &mut Vec<Candidate>, typ_p: f32) {
    let (max_logit, total) = (candidates[0].logit, iter_weights(candidates).sum::<f64>());
    let entropy = compute_entropy(candidates);
    let surprise = |candidate: &Candidate| total.ln() - f64::from(candidate.logit - max_logit);
    let distance = |candidate: &Candidate| (surprise(candidate) - entropy).abs();
    candidates.sort_unstable_by(|a, b| distance(a).total_cmp(&distance(b)).then(a.token.cmp(&b.token)));
    let mut cumulative = 0.0;
    candidates.retain(|candidate| {
        let is_kept = cumulative <= f64::from(typ_p);
        cumulative += (-surprise(candidate)).exp();
        is_kept
    });
    candidates.sort_unstable_by(compare_candidates);
}

/// `total` is the sum of the weights, including those of tokens below the candidate selection threshold.
pub fn apply_top_p_and_min_p(candidates: &mut Vec<Candidate>, total: f64, top_p: f32, min_p: f32) {
    let mut cumulative = 0.0;
    let is_kept = |&weight: &f64| {
        let in_nucleus = top_p == 1.0 || cumulative < f64::from(top_p) * total;
        cumulative += weight;
        in_nucleus && weight >= f64::from(min_p)
    };
    let kept_count = iter_weights(candidates).take_while(is_kept).count();
    candidates.truncate(kept_count.max(1));
}

/// Of the tokens whose probability is at least `threshold`, keeps only the least probable.
pub fn apply_xtc(candidates: &mut Vec<Candidate>, threshold: f32) {
    let min_weight = f64::from(threshold) * iter_weights(candidates).sum::<f64>();
    let above_count = iter_weights(candidates).take_while(|&weight| weight >= min_weight).count();
    candidates.drain(..above_count.saturating_sub(1));
}

/// Mirostat 1: the top-k that gives a surprise of `target` bits, using the Zipf exponent estimated from `top`.
pub fn estimate_mirostat_top_k(top: &[Candidate], temperature: f32, target: f32, vocabulary_size: usize) -> usize {
    let (mut product_sum, mut square_sum) = (0.0, 0.0);
    for (rank, pair) in (1_u8..).zip(top.windows(2)) {
        let log_rank_ratio = (1.0 + f32::from(rank).recip()).ln();
        product_sum += log_rank_ratio * (pair[0].logit - pair[1].logit) / temperature;
        square_sum += log_rank_ratio * log_rank_ratio;
    }
    let exponent = product_sum / square_sum;
    let epsilon = exponent - 1.0;
    let count = (epsilon * target.exp2() / (1.0 - (vocabulary_size as f32).powf(-epsilon))).powf(exponent.recip());
    (count as usize).clamp(1, vocabulary_size)
}
