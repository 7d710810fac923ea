//! The online softmax of one attention query.

use super::cache_block::Line;
use super::simd::{MAX_LANES, Simd, exp, tanh};

/// Below any score, yet finite: infinity minus infinity would be NaN.
const MIN_SCORE: f32 = f32::MIN / 2.0;
/// Scores may exceed the reference by this much, so that earlier weights are rarely rescaled.
const MAX_EXCESS: f32 = 10.0;

#[derive(Clone, Copy)]
pub struct Softmax {
    /// A weight is `exp(score - reference_score)`.
    reference_score: f32,
    /// The sum of the weights, by lane.
    totals: [f32; MAX_LANES],
}

impl Softmax {
    pub fn new(sink_score: Option<f32>) -> Self {
        let mut totals = [0.0; MAX_LANES];
        totals[0] = f32::from(sink_score.is_some());
        Self { reference_score: sink_score.unwrap_or(MIN_SCORE), totals }
    }

    /// Converts a score to a weight for each of `biases`. Returns a factor if earlier weights must be rescaled.
    #[inline(always)]
    pub fn compute_weights<S: Simd>(
        &mut self,
        simd: S,
        scores: &mut Line,
        biases: &[u16],
        soft_cap: Option<f32>,
    ) -> Option<S::Float> {
        let (scores, mut max_score) = (&mut scores.0[..biases.len()], simd.splat(MIN_SCORE));
        for (scores, biases) in scores.chunks_exact_mut(S::LANES).zip(biases.chunks_exact(S::LANES)) {
            let mut score = simd.load(scores);
            if let Some(cap) = soft_cap {
                score = simd.mul(simd.splat(cap), tanh(simd, score));
            }
            score = simd.add(score, simd.load_f16(bytemuck::cast_slice(biases)));
            max_score = simd.max(max_score, score);
            simd.store(scores, score);
        }
        let (max_score, mut totals, mut rescale_factor) = (simd.reduce_max(max_score), simd.load(&self.totals), None);
        if max_score > self.reference_score + MAX_EXCESS {
            let factor = exp(simd, simd.splat(self.reference_score - max_score));
            (totals, rescale_factor, self.reference_score) = (simd.mul(totals, factor), Some(factor), max_score);
        }
        let offset = simd.splat(-self.reference_score);
        for scores in scores.chunks_exact_mut(S::LANES) {
            let weight = exp(simd, simd.add(simd.load(scores), offset));
            totals = simd.add(totals, weight);
            simd.store(scores, weight);
        }
        simd.store(&mut self.totals, totals);
        rescale_factor
    }

    /// The factor that makes the weights sum to one. Zero if every key was masked.
    pub fn get_normalizer(&self) -> f32 {
        let total: f32 = self.totals.iter().sum();
        if total == 0.0 { 0.0 } else { total.recip() }
    }
}
