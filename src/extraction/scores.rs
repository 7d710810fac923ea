//! Scores each sampled token by the model's distribution from before the mask.
//!
//! A forbidden token may only be another spelling of an allowed choice: a word in another letter case, or other
//! punctuation after a value. Its probability is first transferred, so that it neither loses that choice nor counts
//! as overruled.

use std::sync::Arc;

use serde::Serialize;

use super::{CopyState, Source};
use crate::sampling::{MIN_LOG_PROBABILITY, compute_log_sum_exp};
use crate::vocab::{Token, TokenSet, Vocabulary};

/// A forbidden token below this log-probability is not transferred. That bounds their count.
const MIN_TRANSFERRED_LOG_PROBABILITY: f32 = -7.0;
/// A small model answers `null` for many facts that the text has, so a value is read unless `null` wins by this margin.
/// Its score then decides. Nested values get a lower margin, since later items imitate a wrong one.
const ROOT_NULL_MARGIN: f32 = 3.0;
const NESTED_NULL_MARGIN: f32 = 1.0;
/// How many tokens `min_log_probability` applies to. Beyond a few, it would reject a value for its length.
const CHECKED_TOKEN_COUNT: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct TokenScore {
    /// The UTF-16 code units of the characters that start in the token.
    pub length: usize,
    pub log_probability: f32,
    /// That of the most probable token that the constraint forbade.
    pub forbidden_log_probability: f32,
    /// Whether the token starts inside a string that is copied from the source.
    pub is_copied: bool,
}

/// What `RowScorer::score_token` requires of a row.
#[derive(Clone, Copy)]
pub struct RowStatistics {
    normalizer: f32,
    max_forbidden_logit: f32,
    /// Among the allowed tokens, that of any but `null`. Only with `is_start_renormalized`.
    value_log_probability: Option<f32>,
    state: CopyState,
}

pub struct RowScorer {
    pub source: Arc<Source>,
    pub vocabulary: Arc<Vocabulary>,
    pub min_log_probability: Option<f32>,
    pub is_start_renormalized: bool,
}

impl RowScorer {
    /// `logits` must be complete, whatever `mask` allows.
    pub fn transfer_logits(&self, logits: &mut [f32], mask: &TokenSet, state: CopyState) -> RowStatistics {
        let (normalizer, mut max_forbidden_logit) = (compute_log_sum_exp(logits), f32::NEG_INFINITY);
        for token in 0..logits.len().min(self.vocabulary.size()) as Token {
            let logit = logits[token as usize];
            if logit > normalizer + MIN_TRANSFERRED_LOG_PROBABILITY && !mask.is_allowed(token) {
                match self.find_equivalent(self.vocabulary.get_text(token), logits, mask, state) {
                    Some(target) => logits[target as usize] = compute_log_sum_exp(&[logits[target as usize], logit]),
                    None => max_forbidden_logit = max_forbidden_logit.max(logit),
                }
            }
        }
        let value_log_probability = (self.is_start_renormalized && state.nesting.is_in_structure()).then(|| {
            let sum_logits = |includes_null: bool| {
                let tokens = mask.iter().filter(|&token| includes_null || self.get_null_margin(token, state) == 0.0);
                compute_log_sum_exp(&Vec::from_iter(tokens.map(|token| logits[token as usize])))
            };
            sum_logits(false) - sum_logits(true)
        });
        if state.nesting.is_in_structure() {
            mask.iter().for_each(|token| logits[token as usize] -= self.get_null_margin(token, state));
        }
        RowStatistics { normalizer, max_forbidden_logit, value_log_probability, state }
    }

    pub fn score_token(&self, token: Token, logits: &[f32], mask: &TokenSet, row: RowStatistics) -> TokenScore {
        let text = self.vocabulary.get_text(token);
        // Doubt about what follows a value is no doubt about the value.
        let logit = match ends_value(text, row.state) {
            true => compute_log_sum_exp(&Vec::from_iter(
                self.iter_endings(mask, row.state).map(|token| logits[token as usize]),
            )),
            false => logits[token as usize] + self.get_null_margin(token, row.state),
        };
        let normalize_logit = |logit: f32| (logit - row.normalizer).max(MIN_LOG_PROBABILITY);
        // The layout puts a space before each value.
        let starts_value =
            text.starts_with(b" ") && !ends_value(text, row.state) && self.get_null_margin(token, row.state) == 0.0;
        let renormalized = row.value_log_probability.filter(|_| starts_value);
        let count_code_units = |&byte: &u8| usize::from(byte & 0xC0 != 0x80) + usize::from(byte >= 0xF0);
        TokenScore {
            length: text.iter().map(count_code_units).sum(),
            // The layout may have raised the logit.
            log_probability: renormalized.unwrap_or(normalize_logit(logit)).clamp(MIN_LOG_PROBABILITY, 0.0),
            forbidden_log_probability: normalize_logit(row.max_forbidden_logit),
            is_copied: row.state.prefix.is_some(),
        }
    }

    /// `scores` are those of the whole output so far.
    pub fn is_improbable(&self, scores: &[TokenScore]) -> bool {
        let Some((first, rest)) = scores.split_first().filter(|_| scores.len() <= CHECKED_TOKEN_COUNT) else {
            return false;
        };
        let copied_sum: f32 = rest.iter().filter(|score| score.is_copied).map(|score| score.log_probability).sum();
        self.min_log_probability.is_some_and(|min| first.log_probability + copied_sum < min)
    }

    fn get_null_margin(&self, token: Token, CopyState { nesting, .. }: CopyState) -> f32 {
        match nesting.is_in_structure() && self.vocabulary.get_text(token).trim_ascii_start().starts_with(b"n") {
            false => 0.0,
            true if nesting.is_in_root() => ROOT_NULL_MARGIN,
            true => NESTED_NULL_MARGIN,
        }
    }

    fn iter_endings(&self, mask: &TokenSet, state: CopyState) -> impl Iterator<Item = Token> {
        mask.iter().filter(move |&token| ends_value(self.vocabulary.get_text(token), state))
    }

    /// The allowed token that makes the same choice as the forbidden `text`.
    fn find_equivalent(&self, text: &[u8], logits: &[f32], mask: &TokenSet, state: CopyState) -> Option<Token> {
        let compare_logits = |&left: &Token, &right: &Token| logits[left as usize].total_cmp(&logits[right as usize]);
        if ends_value(text, state) {
            return self.iter_endings(mask, state).max_by(compare_logits);
        }
        if !state.nesting.is_in_string() {
            // The model means a value of another type: a number in quotes, or a string without them.
            let is_same_choice =
                |&token: &Token| match (text.trim_ascii_start().first(), self.vocabulary.get_text(token)) {
                    (Some(b'0'..=b'9'), allowed) => allowed.trim_ascii_start().starts_with(b"\""),
                    (Some(b'"'), allowed) => {
                        allowed == b" "
                            || allowed.trim_ascii_start().first().is_some_and(|byte| b"0123456789[{".contains(byte))
                    }
                    _ => false,
                };
            // After a colon, the layout bans the tokens without a space.
            let has_space = |&token: &Token| self.vocabulary.get_text(token).starts_with(b" ");
            return mask
                .iter()
                .filter(is_same_choice)
                .max_by(|left, right| has_space(left).cmp(&has_space(right)).then(compare_logits(left, right)));
        }
        let prefix = state.prefix?;
        let word = if prefix.length == 0 { text.trim_ascii_start() } else { text };
        let mut spellings = self.source.iter_continuations(prefix).filter_map(|(text, _)| text.get(..word.len()));
        let spelling = spellings.find(|spelling| spelling.eq_ignore_ascii_case(word))?;
        self.vocabulary.trie().all_prefixes(spelling).into_iter().rfind(|&token| mask.is_allowed(token))
    }
}

fn ends_value(text: &[u8], state: CopyState) -> bool {
    match state.nesting.is_in_string() {
        true => text.starts_with(b"\""),
        false => matches!(text.trim_ascii_start().first(), Some(b',' | b'}' | b']')),
    }
}
