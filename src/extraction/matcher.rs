//! Intersects a JSON Schema's matcher with the rule that each free string is a span of the source.
//!
//! The grammar itself says which strings are free and how long they may be, so references and unions need no analysis.

use std::sync::Arc;

use toktrie::Recognizer;

use super::ExtractionOptions;
use super::source::{Source, SpanPrefix};
use crate::grammar::schema::is_at_free_string;
use crate::grammar::{ByteCursor, GrammarError, KeyHint, Matcher, llguidance};
use crate::reply::JsonNesting;
use crate::vocab::{Token, TokenSet, Vocabulary};

#[derive(Clone, Copy, Default)]
pub struct CopyState {
    pub nesting: JsonNesting,
    /// Set inside a free string.
    pub(super) prefix: Option<SpanPrefix>,
    copies_strings: bool,
    is_single_member: bool,
    /// Whether the single member is complete.
    has_ended: bool,
}

impl CopyState {
    /// Does not detect the start of a free string, which takes the grammar.
    fn step(self, byte: u8, source: &Source) -> Option<Self> {
        let nesting = self.nesting.step(byte);
        let prefix = match self.prefix {
            _ if self.has_ended => return None,
            Some(prefix) if nesting.is_in_string() => Some(source.extend_prefix(prefix, byte)?),
            Some(prefix) if !source.is_span(prefix) => return None,
            _ => None,
        };
        let has_ended = self.is_single_member && self.nesting.is_in_root() && matches!(byte, b',' | b'}');
        Some(Self { nesting, prefix, has_ended, ..self })
    }
}

/// The state before the pushed bytes, and the state after each.
struct StateStack<'a> {
    source: &'a Source,
    states: Vec<CopyState>,
}

impl StateStack<'_> {
    fn get_state(&self) -> CopyState {
        self.states[self.states.len() - 1]
    }
}

impl Recognizer for StateStack<'_> {
    fn try_push_byte(&mut self, byte: u8) -> bool {
        self.get_state().step(byte, self.source).map(|state| self.states.push(state)).is_some()
    }

    fn pop_bytes(&mut self, count: usize) {
        self.states.truncate(self.states.len() - count);
    }

    fn collapse(&mut self) {}

    fn trie_finished(&mut self) {}
}

struct CopyCursor<'a> {
    grammar: &'a mut dyn ByteCursor,
    stack: StateStack<'a>,
}

impl CopyCursor<'_> {
    /// The state after `text`, if the output can be completed from there. The cursor is unchanged afterwards.
    fn try_text(&mut self, text: &[u8]) -> Option<CopyState> {
        let pushed_count = text.iter().take_while(|&&byte| self.push(byte)).count();
        let state = self.stack.get_state();
        let is_viable = pushed_count == text.len() && state.prefix.is_none_or(|prefix| self.can_close_string(prefix));
        self.pop(pushed_count);
        is_viable.then_some(state)
    }

    /// Whether a span that begins with `prefix` has a length that the grammar allows.
    fn can_close_string(&mut self, prefix: SpanPrefix) -> bool {
        let grammar = &mut *self.grammar;
        (prefix.length == 0 && grammar.is_allowed(b'"'))
            || self.stack.source.iter_continuations(prefix).any(|(text, is_end)| {
                let mut length = 0;
                let can_close = loop {
                    if is_end[length] && grammar.is_allowed(b'"') {
                        break true;
                    }
                    if !text.get(length).is_some_and(|&byte| grammar.push(byte)) {
                        break false;
                    }
                    length += 1;
                };
                grammar.pop(length);
                can_close
            })
    }
}

impl ByteCursor for CopyCursor<'_> {
    fn push(&mut self, byte: u8) -> bool {
        let previous = self.stack.get_state();
        let Some(mut state) = previous.step(byte, self.stack.source).filter(|_| self.grammar.push(byte)) else {
            return false;
        };
        let opens_string = state.nesting.is_in_string() && !previous.nesting.is_in_string();
        if opens_string && state.copies_strings && is_at_free_string(self.grammar) {
            state.prefix = Some(self.stack.source.get_empty_prefix());
        }
        self.stack.states.push(state);
        true
    }

    fn pop(&mut self, count: usize) {
        self.grammar.pop(count);
        self.stack.pop_bytes(count);
    }

    fn get_key_hint(&mut self) -> Option<KeyHint> {
        self.grammar.get_key_hint()
    }
}

pub struct CopyMatcher {
    grammar: Box<dyn Matcher>,
    source: Arc<Source>,
    factory: Arc<llguidance::Factory>,
    /// The initial state, and the state after each consumed token.
    states: Vec<CopyState>,
}

impl CopyMatcher {
    /// `grammar` is a JSON Schema's matcher at the start of its text.
    pub fn new(
        grammar: Box<dyn Matcher>,
        source: Arc<Source>,
        options: &ExtractionOptions,
        vocabulary: &Arc<Vocabulary>,
    ) -> Self {
        let (copies_strings, is_single_member) = (options.source_segments.is_some(), options.is_single_member);
        let states = vec![CopyState { copies_strings, is_single_member, ..CopyState::default() }];
        Self { grammar, source, factory: llguidance::prepare_vocabulary(vocabulary), states }
    }

    /// The current state, and the state after each of `draft_tokens`.
    pub fn list_states(&mut self, draft_tokens: &[Token]) -> Result<Vec<CopyState>, GrammarError> {
        let (factory, mut states) = (self.factory.clone(), Vec::new());
        self.with_copy_cursor(|cursor| {
            states = vec![cursor.stack.get_state()];
            for &token in draft_tokens {
                factory.vocabulary.get_text(token).iter().for_each(|&byte| _ = cursor.push(byte));
                states.push(cursor.stack.get_state());
            }
            cursor.pop(cursor.stack.states.len() - 1);
        })?;
        Ok(states)
    }

    fn get_state(&self) -> CopyState {
        self.states[self.states.len() - 1]
    }

    fn with_copy_cursor(&mut self, mut visit: impl FnMut(&mut CopyCursor)) -> Result<(), GrammarError> {
        let (state, source) = (self.get_state(), &*self.source);
        self.grammar.with_byte_cursor(&mut |grammar| {
            visit(&mut CopyCursor { grammar, stack: StateStack { source, states: vec![state] } })
        })
    }
}

impl Matcher for CopyMatcher {
    fn compute_mask(&mut self) -> Result<Arc<TokenSet>, GrammarError> {
        let (mut mask, factory, state) = (self.grammar.compute_mask()?, self.factory.clone(), self.get_state());
        let vocabulary = &factory.vocabulary;
        let mut rejected: Vec<_> = if state.prefix.is_some() || state.has_ended {
            let mut copied = vocabulary.trie().alloc_token_set();
            vocabulary.trie().add_bias(&mut StateStack { source: &self.source, states: vec![state] }, &mut copied, &[]);
            Arc::make_mut(&mut mask).and(&copied);
            mask.iter().collect()
        } else if !state.nesting.is_in_string() {
            mask.iter().collect()
        } else {
            // Only a quote changes the state inside a string, where most tokens are allowed.
            factory.tokens_with_quote.iter().copied().filter(|&token| mask.is_allowed(token)).collect()
        };
        self.with_copy_cursor(|cursor| {
            rejected.retain(|&token| cursor.try_text(vocabulary.get_text(token)).is_none())
        })?;
        rejected.into_iter().for_each(|token| Arc::make_mut(&mut mask).disallow_token(token));
        Ok(mask)
    }

    fn consume_token(&mut self, token: Token) -> Result<bool, GrammarError> {
        let (factory, mut state) = (self.factory.clone(), None);
        self.with_copy_cursor(|cursor| state = cursor.try_text(factory.vocabulary.get_text(token)))?;
        let is_accepted = state.is_some() && self.grammar.consume_token(token)?;
        self.states.extend(state.filter(|_| is_accepted));
        Ok(is_accepted)
    }

    fn rollback(&mut self, count: usize) -> Result<(), GrammarError> {
        self.states.truncate(self.states.len().saturating_sub(count).max(1));
        self.grammar.rollback(count)
    }

    fn is_complete(&mut self) -> Result<bool, GrammarError> {
        Ok(self.get_state().has_ended || self.grammar.is_complete()?)
    }

    fn find_completion_suffix(&mut self) -> Option<Vec<u8>> {
        let (suffix, mut is_copied) = (self.grammar.find_completion_suffix()?, false);
        self.with_copy_cursor(|cursor| is_copied = cursor.try_text(&suffix).is_some()).ok()?;
        is_copied.then_some(suffix)
    }

    fn with_byte_cursor(&mut self, visit: &mut dyn FnMut(&mut dyn ByteCursor)) -> Result<(), GrammarError> {
        self.with_copy_cursor(|cursor| visit(cursor))
    }

    fn may_reach_dead_end(&mut self) -> bool {
        self.grammar.may_reach_dead_end()
    }

    fn fork(&self) -> Box<dyn Matcher> {
        let (source, factory, states) = (self.source.clone(), self.factory.clone(), self.states.clone());
        Box::new(Self { grammar: self.grammar.fork(), source, factory, states })
    }
}
