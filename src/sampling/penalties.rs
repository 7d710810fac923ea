//! Lowers the logits of tokens that would repeat the history.

use rustc_hash::FxHashMap;

use super::SamplingOptions;
use crate::vocab::{Token, Vocabulary};

/// Scratch buffers, reused across decode steps.
#[derive(Default)]
pub struct Penalties {
    counts: FxHashMap<Token, usize>,
    match_lengths: Vec<usize>,
    text: Vec<u8>,
}

/// The last `len` tokens, or all for -1.
fn get_window(history: &[Token], len: i32) -> &[Token] {
    &history[history.len().saturating_sub(len.try_into().unwrap_or(usize::MAX))..]
}

impl Penalties {
    /// The repetition, frequency and presence penalties.
    pub fn apply_repetition_penalties(&mut self, options: &SamplingOptions, logits: &mut [f32], history: &[Token]) {
        let &SamplingOptions { penalty_last_n, penalty_repeat, penalty_freq, penalty_present, .. } = options;
        if (penalty_repeat, penalty_freq, penalty_present) == (1.0, 0.0, 0.0) {
            return;
        }
        for &token in get_window(history, penalty_last_n) {
            *self.counts.entry(token).or_default() += 1;
        }
        for (token, count) in self.counts.drain() {
            let Some(logit) = logits.get_mut(token as usize) else { continue };
            *logit = if *logit > 0.0 { *logit / penalty_repeat } else { *logit * penalty_repeat };
            *logit -= count as f32 * penalty_freq + penalty_present;
        }
    }

    /// The penalty of a token is exponential in the length of the repeated sequence that it would extend.
    pub fn apply_dry_penalty(
        &mut self,
        options: &SamplingOptions,
        vocabulary: Option<&Vocabulary>,
        logits: &mut [f32],
        history: &[Token],
    ) {
        let &SamplingOptions { dry_multiplier, dry_base, dry_allowed_length, dry_penalty_last_n, .. } = options;
        if dry_multiplier == 0.0 || dry_base < 1.0 {
            return;
        }
        let recent = get_window(history, dry_penalty_last_n);
        let get_piece =
            |token| vocabulary.filter(|vocab| vocab.contains(token)).map_or(&[][..], |vocab| vocab.get_piece(token));
        let breakers = &options.dry_sequence_breakers;

        self.text.clear();
        self.text.extend(recent.iter().flat_map(|&token| get_piece(token)));
        let mut remaining_bytes = count_bytes_after_last_breaker(&self.text, breakers).unwrap_or(usize::MAX);
        let is_after_breaker = |&&token: &&Token| {
            remaining_bytes
                .checked_sub(get_piece(token).len())
                .inspect(|&remaining| remaining_bytes = remaining)
                .is_some()
        };
        let max_match_len = recent.iter().rev().take_while(is_after_breaker).count();

        self.compute_suffix_matches(recent);
        for (offset, &len) in self.match_lengths.iter().enumerate().skip(1) {
            if len.min(max_match_len) >= dry_allowed_length {
                let max_len = self.counts.entry(recent[recent.len() - offset]).or_default();
                *max_len = len.min(max_match_len).max(*max_len);
            }
        }
        for (token, len) in self.counts.drain() {
            let is_breaker = count_bytes_after_last_breaker(get_piece(token), breakers).is_some();
            if let Some(logit) = logits.get_mut(token as usize).filter(|_| !is_breaker) {
                // Clamp to a finite value, so that a token forced by a constraint can still be sampled.
                *logit -= (dry_multiplier * dry_base.powf((len - dry_allowed_length) as f32)).min(1e30);
            }
        }
    }

    /// The Z algorithm: for each `offset`, the length of the longest suffix that also ends `offset` tokens earlier.
    fn compute_suffix_matches(&mut self, tokens: &[Token]) {
        let get_from_end = |offset: usize| tokens[tokens.len() - 1 - offset];
        self.match_lengths.clear();
        self.match_lengths.resize(tokens.len(), 0);
        let mut z_box = 0..0;
        for offset in 1..tokens.len() {
            let mut len =
                if offset < z_box.end { self.match_lengths[offset - z_box.start].min(z_box.end - offset) } else { 0 };
            while offset + len < tokens.len() && get_from_end(len) == get_from_end(offset + len) {
                len += 1;
            }
            self.match_lengths[offset] = len;
            if offset + len > z_box.end {
                z_box = offset..offset + len;
            }
        }
    }
}

/// Returns `None` if `text` contains no sequence breaker.
fn count_bytes_after_last_breaker(text: &[u8], breakers: &[String]) -> Option<usize> {
    let ends_with_breaker =
        |text: &[u8]| breakers.iter().any(|breaker| !breaker.is_empty() && text.ends_with(breaker.as_bytes()));
    (0..text.len()).find(|suffix_len| ends_with_breaker(&text[..text.len() - suffix_len]))
}
