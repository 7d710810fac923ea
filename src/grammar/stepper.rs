//! A matcher for callers who run their own decoding loop. It checks their arguments and fills their buffers.

use std::sync::Arc;

use super::{ByteCursor, CacheStats, Grammar, GrammarError, Matcher};
use crate::error::ErrorCode;
use crate::vocab::{Token, TokenSet, Vocabulary};

const MAX_FORCED_BYTES: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error(transparent)]
    Grammar(#[from] GrammarError),
    #[error("token {token} is out of range for a vocabulary of size {size}")]
    UnknownToken { token: Token, size: usize },
    #[error("cannot roll back {count} steps: only {consumed_count} have been consumed")]
    RollbackOutOfRange { count: usize, consumed_count: usize },
    #[error("the buffer has {actual} {unit}, and this vocabulary requires {required}")]
    BufferTooShort { unit: &'static str, actual: usize, required: usize },
}

impl ErrorCode for StepError {
    fn code(&self) -> &'static str {
        match self {
            Self::Grammar(error) => error.code(),
            _ => "ERR_INVALID_ARGUMENT",
        }
    }
}

/// The allowed continuations, as text.
pub struct Expected {
    /// The characters that must come next.
    pub forced: String,
    /// The values that the next byte may have.
    pub bytes: Vec<u8>,
}

pub struct Stepper {
    vocabulary: Arc<Vocabulary>,
    matcher: Box<dyn Matcher>,
    /// The number of tokens in each step. An accepted string is one step.
    step_lengths: Vec<usize>,
}

impl Clone for Stepper {
    fn clone(&self) -> Self {
        Self {
            vocabulary: self.vocabulary.clone(),
            matcher: self.matcher.fork(),
            step_lengths: self.step_lengths.clone(),
        }
    }
}

impl Stepper {
    pub fn new(grammar: &Grammar, vocabulary: &Arc<Vocabulary>) -> Result<Self, GrammarError> {
        Ok(Self {
            vocabulary: vocabulary.clone(),
            matcher: grammar.create_matcher(vocabulary)?,
            step_lengths: Vec::new(),
        })
    }

    pub fn compute_mask(&mut self) -> Result<Mask, StepError> {
        Ok(Mask { tokens: self.matcher.compute_mask()?, size: self.vocabulary.size() })
    }

    pub fn consume_token(&mut self, token: Token) -> Result<bool, StepError> {
        if !self.vocabulary.contains(token) {
            return Err(StepError::UnknownToken { token, size: self.vocabulary.size() });
        }
        self.consume_step(&[token])
    }

    /// Consumes all of `text` or none of it.
    pub fn consume_text(&mut self, text: &str) -> Result<bool, StepError> {
        self.vocabulary.tokenize_exact(text).map_or(Ok(false), |tokens| self.consume_step(&tokens))
    }

    pub fn rollback(&mut self, count: usize) -> Result<(), StepError> {
        let consumed_count = self.step_lengths.len();
        let start = consumed_count.checked_sub(count).ok_or(StepError::RollbackOutOfRange { count, consumed_count })?;
        Ok(self.matcher.rollback(self.step_lengths.drain(start..).sum())?)
    }

    pub fn reset(&mut self) -> Result<(), StepError> {
        self.rollback(self.step_lengths.len())
    }

    pub fn is_complete(&mut self) -> Result<bool, GrammarError> {
        self.matcher.is_complete()
    }

    pub fn get_cache_stats(&self) -> Option<CacheStats> {
        self.matcher.get_cache_stats()
    }

    pub fn get_expected(&mut self) -> Result<Expected, StepError> {
        let (mut bytes, mut unique_path) = (Vec::new(), Vec::new());
        self.matcher.with_byte_cursor(&mut |cursor| {
            (bytes, unique_path) = (list_allowed_bytes(cursor), Vec::new());
            while let (&[byte], ..MAX_FORCED_BYTES) = (&list_allowed_bytes(cursor)[..], unique_path.len()) {
                cursor.push(byte);
                unique_path.push(byte);
            }
        })?;
        // The cursor does not report where the text may end, and nothing past that point is forced.
        let (mut fork, mut forced) = (self.clone(), String::new());
        for character in unique_path.utf8_chunks().next().map_or("", |chunk| chunk.valid()).chars() {
            if fork.is_complete()? || !fork.consume_text(character.encode_utf8(&mut [0; 4]))? {
                break;
            }
            forced.push(character);
        }
        Ok(Expected { forced, bytes })
    }

    fn consume_step(&mut self, tokens: &[Token]) -> Result<bool, StepError> {
        for (consumed_count, &token) in tokens.iter().enumerate() {
            let result = self.matcher.consume_token(token);
            if result != Ok(true) {
                self.matcher.rollback(consumed_count)?;
                return Ok(result?);
            }
        }
        self.step_lengths.push(tokens.len());
        Ok(true)
    }
}

fn list_allowed_bytes(cursor: &mut dyn ByteCursor) -> Vec<u8> {
    let is_allowed = |&byte: &u8| {
        let pushed = cursor.push(byte);
        cursor.pop(pushed.into());
        pushed
    };
    (0..=u8::MAX).filter(is_allowed).collect()
}

/// The tokens that may come next. A buffer may be longer than the vocabulary: the padding is never allowed.
pub struct Mask {
    tokens: Arc<TokenSet>,
    size: usize,
}

impl Mask {
    pub fn list_tokens(&self) -> Vec<Token> {
        self.tokens.to_list()
    }

    pub fn write(&self, words: &mut [u32]) -> Result<(), StepError> {
        let (actual, required) = (words.len(), self.size.div_ceil(32));
        let (bits, padding) = words.split_at_mut_checked(required).ok_or(StepError::BufferTooShort {
            unit: "words",
            actual,
            required,
        })?;
        bits.copy_from_slice(&self.tokens.as_slice()[..required]);
        padding.fill(0);
        Ok(())
    }

    /// Sets the logit of every other token to minus infinity.
    pub fn apply(&self, logits: &mut [f32]) -> Result<(), StepError> {
        if logits.len() < self.size {
            return Err(StepError::BufferTooShort { unit: "logits", actual: logits.len(), required: self.size });
        }
        for (logits, &word) in logits.chunks_mut(32).zip(self.tokens.as_slice().iter().chain(std::iter::repeat(&0))) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }
}
