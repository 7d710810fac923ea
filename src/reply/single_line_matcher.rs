//! What `SingleLineLayout` requires of a JSON grammar's matcher: its nesting, and drafts without line breaks.

use std::sync::Arc;

use super::JsonNesting;
use super::single_line::SingleLineCursor;
use crate::grammar::{ByteCursor, GrammarError, Matcher};
use crate::vocab::{Token, TokenSet, Vocabulary};

/// For a reply that is only JSON. Its masks keep the line breaks, whose logits the layout reads.
pub struct SingleLineMatcher {
    matcher: Box<dyn Matcher>,
    vocabulary: Arc<Vocabulary>,
    /// The nesting after each consumed token.
    nestings: Vec<JsonNesting>,
}

impl SingleLineMatcher {
    pub fn new(matcher: Box<dyn Matcher>, vocabulary: Arc<Vocabulary>) -> Self {
        Self { matcher, vocabulary, nestings: Vec::new() }
    }

    fn get_nesting(&self) -> JsonNesting {
        self.nestings.last().copied().unwrap_or_default()
    }

    /// The current nesting, and the nesting after each of `draft_tokens`.
    pub fn list_nestings(&self, draft_tokens: &[Token]) -> Vec<Option<JsonNesting>> {
        let mut nesting = self.get_nesting();
        let mut nestings = vec![Some(nesting)];
        for &token in draft_tokens {
            nesting = nesting.step_text(self.vocabulary.get_text(token));
            nestings.push(Some(nesting));
        }
        nestings
    }
}

impl Matcher for SingleLineMatcher {
    fn compute_mask(&mut self) -> Result<Arc<TokenSet>, GrammarError> {
        self.matcher.compute_mask()
    }

    fn consume_token(&mut self, token: Token) -> Result<bool, GrammarError> {
        let is_accepted = self.matcher.consume_token(token)?;
        if is_accepted {
            self.nestings.push(self.get_nesting().step_text(self.vocabulary.get_text(token)));
        }
        Ok(is_accepted)
    }

    fn rollback(&mut self, count: usize) -> Result<(), GrammarError> {
        self.nestings.truncate(self.nestings.len().saturating_sub(count));
        self.matcher.rollback(count)
    }

    fn is_complete(&mut self) -> Result<bool, GrammarError> {
        self.matcher.is_complete()
    }

    fn find_completion_suffix(&mut self) -> Option<Vec<u8>> {
        self.matcher.find_completion_suffix()
    }

    fn with_byte_cursor(&mut self, visit: &mut dyn FnMut(&mut dyn ByteCursor)) -> Result<(), GrammarError> {
        self.matcher.with_byte_cursor(&mut |cursor| visit(&mut SingleLineCursor(cursor)))
    }

    fn may_reach_dead_end(&mut self) -> bool {
        self.matcher.may_reach_dead_end()
    }

    fn fork(&self) -> Box<dyn Matcher> {
        let (vocabulary, nestings) = (self.vocabulary.clone(), self.nestings.clone());
        Box::new(Self { matcher: self.matcher.fork(), vocabulary, nestings })
    }
}
