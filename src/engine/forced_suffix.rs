//! `on_limit: 'close'`: reserves tokens for a suffix that completes the constraint.
//!
//! A search takes time in proportion to the suffix, so a long suffix is searched for only once in several tokens.
//! The tokens since the last search may have to be rolled back, and must not be emitted yet.

use crate::grammar::{GrammarError, Matcher};
use crate::vocab::{Token, Vocabulary};

/// A suffix lengthens the interval between searches by one token for each this many of its own.
const SUFFIX_TOKENS_PER_INTERVAL: usize = 16;
const MAX_INTERVAL: usize = 32;

pub struct ForcedSuffix {
    /// The result of the last search, if it was within the remaining token count.
    tokens: Option<Vec<Token>>,
    /// The tokens that the matcher has consumed since the position of `tokens`.
    unchecked_count: usize,
    interval: usize,
}

/// How to end the output.
pub struct Closing {
    /// The tokens that were rolled back from the matcher.
    pub rollback_count: usize,
    pub suffix: Vec<Token>,
}

pub fn find_suffix(matcher: &mut dyn Matcher, vocabulary: &Vocabulary) -> Option<Vec<Token>> {
    let (trie, suffix) = (vocabulary.trie(), matcher.find_completion_suffix()?);
    // Tokenization skips a byte for which the vocabulary has no token.
    Some(trie.greedy_tokenize(&suffix)).filter(|tokens| tokens.iter().flat_map(|&token| trie.token(token)).eq(&suffix))
}

impl ForcedSuffix {
    pub fn new(matcher: &mut dyn Matcher, vocabulary: &Vocabulary, remaining_tokens: usize) -> Self {
        Self::from_search(find_suffix(matcher, vocabulary), remaining_tokens)
    }

    fn from_search(suffix: Option<Vec<Token>>, remaining_tokens: usize) -> Self {
        let interval = match &suffix {
            Some(suffix) => (suffix.len() / SUFFIX_TOKENS_PER_INTERVAL).min(remaining_tokens),
            // A failed search has run to its limit. Near the end of the output, no opportunity may be missed.
            None => remaining_tokens / SUFFIX_TOKENS_PER_INTERVAL,
        };
        let tokens = suffix.filter(|suffix| suffix.len() <= remaining_tokens);
        Self { tokens, unchecked_count: 0, interval: interval.min(MAX_INTERVAL) }
    }

    /// How many of the consumed tokens a later `check_token` may roll back.
    pub fn count_revocable_tokens(&self) -> usize {
        if self.tokens.is_some() { self.unchecked_count } else { 0 }
    }

    /// Call after the matcher has consumed a token. If the suffix no longer fits in `remaining_tokens`, rolls the
    /// matcher back to the last position at which it did.
    pub fn check_token(
        &mut self,
        matcher: &mut dyn Matcher,
        vocabulary: &Vocabulary,
        remaining_tokens: usize,
    ) -> Result<Option<Closing>, GrammarError> {
        self.unchecked_count += 1;
        if self.unchecked_count < self.interval {
            return Ok(None);
        }
        let suffix = find_suffix(matcher, vocabulary);
        let is_exhausted = suffix.as_ref().map_or(remaining_tokens == 0, |suffix| suffix.len() > remaining_tokens);
        // A guarded value may have a suffix again once it is closed.
        if suffix.is_none() && !is_exhausted && self.tokens.is_some() && self.unchecked_count < MAX_INTERVAL {
            return Ok(None);
        }
        let Some(last_suffix) = self.tokens.take_if(|_| is_exhausted) else {
            *self = Self::from_search(suffix, remaining_tokens);
            return Ok(None);
        };
        for rollback_count in 1..self.unchecked_count {
            matcher.rollback(1)?;
            let suffix = find_suffix(matcher, vocabulary);
            if let Some(suffix) = suffix.filter(|suffix| suffix.len() <= remaining_tokens + rollback_count) {
                return Ok(Some(Closing { rollback_count, suffix }));
            }
        }
        matcher.rollback(1)?;
        Ok(Some(Closing { rollback_count: self.unchecked_count, suffix: last_suffix }))
    }
}
