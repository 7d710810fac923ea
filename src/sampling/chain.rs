//! The sampler chain, in llama.cpp's order: bias, penalties, DRY, top-n-sigma, top-k, typical, top-p, min-p, XTC and
//! temperature. Mirostat replaces the stages from top-n-sigma to XTC.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::candidates::{Candidate, Candidates, scan_logits};
use super::penalties::Penalties;
use super::{SamplingError, SamplingOptions, filters};
use crate::vocab::{Token, TokenSet, Vocabulary};

/// A token whose logit is this far below the maximum has a relative probability below `f32` precision.
const MAX_LOGIT_GAP: f32 = 24.0;
/// Mirostat 1 estimates the Zipf exponent from this many tokens.
const ZIPF_SAMPLE_SIZE: usize = 100;

/// The independent random numbers at one position.
#[derive(Clone, Copy)]
enum RandomStream {
    Token,
    Xtc,
}

pub struct Sampler {
    options: SamplingOptions,
    vocabulary: Option<Arc<Vocabulary>>,
    seed: u64,
    /// Mirostat's `mu`, in bits.
    max_surprise: f32,
    candidates: Candidates,
    penalties: Penalties,
}

/// The softmax denominator, relative to `max_logit`, over the allowed tokens whose logits exceed `threshold`.
fn sum_weights(logits: &[f32], mask: Option<&TokenSet>, max_logit: f32, threshold: f32, temperature: f32) -> f64 {
    let mut total = 0.0;
    let threshold = threshold.max(max_logit - MAX_LOGIT_GAP * temperature).min(max_logit.next_down());
    scan_logits(logits, mask, threshold, |candidate, _| {
        total += f64::from(((candidate.logit - max_logit) / temperature).exp());
    });
    total
}

impl Sampler {
    /// `dry_sequence_breakers` and `ignore_eos` require `vocabulary`.
    pub fn new(options: SamplingOptions, vocabulary: Option<Arc<Vocabulary>>) -> Result<Self, SamplingError> {
        options.validate(vocabulary.is_some())?;
        vocabulary.iter().try_for_each(|vocabulary| options.validate_token_ids(vocabulary.size()))?;
        let seed =
            options.seed.filter(|&seed| seed != -1).map_or_else(|| RandomState::new().hash_one(()), |seed| seed as u64);
        let (candidates, penalties) = Default::default();
        Ok(Self { max_surprise: 2.0 * options.mirostat_tau, options, vocabulary, seed, candidates, penalties })
    }

    /// Classifier-free guidance: extrapolates `logits` away from the negative prompt's logits by `cfg_scale`.
    pub fn apply_guidance(&self, logits: &mut [f32], negative_logits: &[f32]) {
        for (logit, negative) in
            logits.iter_mut().zip(negative_logits).filter(|(logit, negative)| (**logit - **negative).is_finite())
        {
            *logit += (self.options.cfg_scale - 1.0) * (*logit - negative);
        }
    }

    /// Samples the token after `history`. Applies bias and penalties to `logits` in place.
    ///
    /// The random numbers depend only on the seed and `history.len()`, so speculative decoding does not change them.
    pub fn sample(
        &mut self,
        logits: &mut [f32],
        mask: Option<&TokenSet>,
        history: &[Token],
    ) -> Result<Token, SamplingError> {
        self.apply_bias_and_penalties(logits, history)?;
        let SamplingOptions { temperature, dynatemp_range, top_k, typ_p, xtc_probability, mirostat, .. } = self.options;
        let may_exclude_top = dynatemp_range > 0.0 || typ_p < 1.0 || xtc_probability > 0.0;
        let is_greedy = temperature <= 0.0 && (mirostat > 0 || !may_exclude_top);
        let count = match mirostat {
            _ if is_greedy => 1,
            0 => top_k.max(1) as usize,
            _ => ZIPF_SAMPLE_SIZE,
        };
        let top = *self.candidates.select_top(logits, mask, count).first().ok_or(SamplingError::NoCandidate)?;
        if is_greedy || top.logit == f32::INFINITY {
            return Ok(top.token);
        }
        if mirostat > 0 {
            return Ok(self.sample_mirostat(logits, mask, top.logit, history));
        }
        self.apply_filters(logits, mask, top.logit, history);
        Ok(self.sample_candidate(self.compute_temperature(), history).0)
    }

    /// The `count` most probable tokens and their probabilities, normalized over the allowed tokens.
    pub fn get_top_probabilities(
        &mut self,
        logits: &[f32],
        mask: Option<&TokenSet>,
        count: usize,
    ) -> Vec<(Token, f32)> {
        let top = self.candidates.select_top(logits, mask, count);
        let Some(first) = top.first() else { return Vec::new() };
        let total = sum_weights(logits, mask, first.logit, f32::NEG_INFINITY, 1.0);
        let weights = filters::iter_weights(top);
        top.iter().zip(weights).map(|(candidate, weight)| (candidate.token, (weight / total) as f32)).collect()
    }

    fn apply_bias_and_penalties(&mut self, logits: &mut [f32], history: &[Token]) -> Result<(), SamplingError> {
        self.options.validate_token_ids(logits.len())?;
        for &(token, bias) in &self.options.logit_bias {
            logits[token as usize] += bias.to_f32();
        }
        let vocabulary = self.vocabulary.as_deref();
        for &eos_token in vocabulary.filter(|_| self.options.ignore_eos).map_or(&[][..], Vocabulary::get_eos_tokens) {
            logits.get_mut(eos_token as usize).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY);
        }
        self.penalties.apply_repetition_penalties(&self.options, logits, history);
        self.penalties.apply_dry_penalty(&self.options, vocabulary, logits, history);
        Ok(())
    }

    /// Expects `self.candidates` to hold the top `top_k` tokens, or only the top token if `top_k` is disabled.
    fn apply_filters(&mut self, logits: &[f32], mask: Option<&TokenSet>, max_logit: f32, history: &[Token]) {
        let SamplingOptions { top_n_sigma, top_k, typ_p, top_p, min_p, xtc_probability, xtc_threshold, .. } =
            self.options;
        let max_distance = if top_n_sigma > 0.0 {
            top_n_sigma * filters::compute_standard_deviation(logits, mask)
        } else {
            f32::INFINITY
        };
        let threshold = (max_logit - max_distance).next_down();
        let is_xtc_active =
            xtc_threshold <= 0.5 && self.sample_uniform(RandomStream::Xtc, history) < f64::from(xtc_probability);

        let mut total = None;
        if top_k > 0 {
            self.candidates.0.retain(|candidate| candidate.logit > threshold);
        } else {
            let mut min_log_weight = -MAX_LOGIT_GAP * (self.options.temperature + self.options.dynatemp_range).max(1.0);
            if typ_p == 1.0 {
                total = Some(sum_weights(logits, mask, max_logit, threshold, 1.0));
                // Tokens whose total probability is below `1 - top_p` are outside the nucleus, so skip sorting them.
                min_log_weight = min_log_weight.max(min_p.max((1.0 - top_p) / logits.len() as f32).ln());
            }
            self.candidates.select_above(logits, mask, threshold.max((max_logit + min_log_weight).next_down()));
        }
        let candidates = &mut self.candidates.0;
        if typ_p < 1.0 {
            filters::apply_typical_p(candidates, typ_p);
        }
        let total = total.unwrap_or_else(|| filters::iter_weights(candidates).sum());
        filters::apply_top_p_and_min_p(candidates, total, top_p, min_p);
        if is_xtc_active {
            filters::apply_xtc(candidates, xtc_threshold);
        }
    }

    /// A dynamic temperature rises with the candidates' entropy.
    fn compute_temperature(&self) -> f32 {
        let SamplingOptions { temperature, dynatemp_range: range, dynatemp_exponent: exponent, .. } = self.options;
        let candidates = &self.candidates.0;
        if range == 0.0 || candidates.len() == 1 {
            return temperature;
        }
        let (min, max) = ((temperature - range).max(0.0), temperature + range);
        min + (max - min)
            * ((filters::compute_entropy(candidates) / (candidates.len() as f64).ln()) as f32).powf(exponent)
    }

    fn sample_mirostat(&mut self, logits: &[f32], mask: Option<&TokenSet>, max_logit: f32, history: &[Token]) -> Token {
        let SamplingOptions { mirostat, mirostat_tau, mirostat_eta, temperature, .. } = self.options;
        if mirostat == 1 {
            let count =
                filters::estimate_mirostat_top_k(&self.candidates.0, temperature, self.max_surprise, logits.len());
            self.candidates.select_top(logits, mask, count);
        } else {
            let total = sum_weights(logits, mask, max_logit, f32::NEG_INFINITY, temperature) as f32;
            let min_log_weight = (total.ln() - self.max_surprise * std::f32::consts::LN_2).clamp(-MAX_LOGIT_GAP, 0.0);
            self.candidates.select_above(logits, mask, (max_logit + temperature * min_log_weight).next_down());
        }
        let (token, probability) = self.sample_candidate(temperature, history);
        self.max_surprise -= mirostat_eta * (-probability.log2() - mirostat_tau);
        token
    }

    /// Returns the sampled token and its probability.
    fn sample_candidate(&self, temperature: f32, history: &[Token]) -> (Token, f32) {
        let candidates = &self.candidates.0[..if temperature > 0.0 { self.candidates.0.len() } else { 1 }];
        let temperature = temperature.max(f32::MIN_POSITIVE);
        let weight = |candidate: &Candidate| f64::from((candidate.logit - candidates[0].logit) / temperature).exp();
        let total: f64 = candidates.iter().map(weight).sum();
        let mut remaining = self.sample_uniform(RandomStream::Token, history) * total;
        let sampled = candidates.iter().find(|candidate| {
            remaining -= weight(candidate);
            remaining < 0.0
        });
        let sampled = sampled.unwrap_or(&candidates[0]);
        (sampled.token, (weight(sampled) / total) as f32)
    }

    /// A random number in `[0, 1)`.
    fn sample_uniform(&self, stream: RandomStream, history: &[Token]) -> f64 {
        let key = (stream as u64) << 32 | history.len() as u64;
        (xxh3_64_with_seed(&key.to_le_bytes(), self.seed) >> 11) as f64 / (1_u64 << 53) as f64
    }
}
