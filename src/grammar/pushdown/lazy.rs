//! A lazy grammar: the text is unconstrained until a trigger, and follows the grammar from the trigger on.

use std::sync::Arc;

use parking_lot::Mutex;
use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::Cache;
use regex_automata::util::start;
use rustc_hash::FxHashMap;

use super::matcher::{Input, PushdownMatcher};
use super::triggers::{Triggers, create_trigger_error};
use crate::grammar::memory::estimate_mask_bytes;
use crate::grammar::{ByteCursor, CacheStats, GrammarError, Matcher, MemoryUsage};
use crate::vocab::{Token, TokenSet, Vocabulary};

/// The detector states whose masks are cached.
const MAX_CACHED_STATES: usize = 256;

#[derive(Clone)]
pub struct LazyMatcher {
    shared: Arc<SharedState>,
    grammar: PushdownMatcher,
    /// The tokens before the one that activated the grammar, and their text, with control tokens by name.
    unconstrained_tokens: Vec<UnconstrainedToken>,
    text: Vec<u8>,
    /// Once the grammar is active: its input count after the token that activated it.
    activation_input_count: Option<usize>,
}

#[derive(Clone, Copy)]
struct UnconstrainedToken {
    token: Token,
    offset: usize,
    detector_after: LazyStateID,
}

struct SharedState {
    triggers: Arc<Triggers>,
    vocabulary: Arc<Vocabulary>,
    trigger_tokens: Vec<Token>,
    /// Whether the detector's state alone decides which tokens may complete a trigger.
    is_mask_cacheable: bool,
    start: LazyStateID,
    cache: Mutex<Cache>,
    /// By detector state: the tokens that complete a word or pattern, and the last mask computed there.
    cached_states: Mutex<FxHashMap<LazyStateID, CachedState>>,
}

#[derive(Clone)]
struct CachedState {
    triggering_tokens: Arc<[Token]>,
    mask: Arc<TokenSet>,
}

fn create_too_complex_error<E>(_: E) -> GrammarError {
    GrammarError::TooComplex { problem: "the trigger patterns have too many states; simplify them".into() }
}

impl SharedState {
    /// The detector's state after the token, or `None` if a word or pattern matches by its end.
    fn advance_detector(
        &self,
        cache: &mut Cache,
        mut state: LazyStateID,
        token: Token,
    ) -> Result<Option<LazyStateID>, GrammarError> {
        let detector = &self.triggers.detector;
        for &byte in self.vocabulary.get_piece(token) {
            state = detector.next_state(cache, state, byte).map_err(create_too_complex_error)?;
            if state.is_match() {
                return Ok(None);
            }
        }
        let at_end = detector.next_eoi_state(cache, state).map_err(create_too_complex_error)?;
        Ok(Some(state).filter(|_| !at_end.is_match()))
    }

    fn find_triggering_tokens(&self, state: LazyStateID) -> Result<Arc<[Token]>, GrammarError> {
        let cache = &mut self.cache.lock();
        let mut triggering_tokens = Vec::new();
        for token in 0..self.vocabulary.size() as Token {
            if self.advance_detector(cache, state, token)?.is_none() {
                triggering_tokens.push(token);
            }
        }
        Ok(triggering_tokens.into())
    }
}

impl LazyMatcher {
    pub fn new(
        grammar: PushdownMatcher,
        references_tokens: bool,
        triggers: &Arc<Triggers>,
        vocabulary: &Arc<Vocabulary>,
    ) -> Result<Self, GrammarError> {
        let mut trigger_tokens = triggers.tokens.clone();
        for &token in &trigger_tokens {
            if !vocabulary.contains(token) || !replay_token(&mut grammar.clone(), vocabulary, token)? {
                return Err(create_trigger_error(format!("the grammar cannot begin with token {token}, as it must")));
            }
        }
        for word in &triggers.words {
            match vocabulary.find_token(word) {
                Some(token) if replay_token(&mut grammar.clone(), vocabulary, token)? => trigger_tokens.push(token),
                _ if grammar.clone().consume_bytes(word.as_bytes())? => {}
                _ => return Err(create_trigger_error(format!("the grammar cannot begin with {word:?}, as it must"))),
            }
        }
        let mut cache = triggers.detector.create_cache();
        let shared = Arc::new(SharedState {
            start: triggers
                .detector
                .start_state(&mut cache, &start::Config::new())
                .map_err(create_too_complex_error)?,
            triggers: triggers.clone(),
            vocabulary: vocabulary.clone(),
            trigger_tokens,
            is_mask_cacheable: triggers.is_literal_only && !references_tokens,
            cache: Mutex::new(cache),
            cached_states: Mutex::default(),
        });
        Ok(Self { shared, grammar, unconstrained_tokens: Vec::new(), text: Vec::new(), activation_input_count: None })
    }

    fn get_detector_state(&self) -> LazyStateID {
        self.unconstrained_tokens.last().map_or(self.shared.start, |last| last.detector_after)
    }

    fn is_after_eos(&self) -> bool {
        self.unconstrained_tokens.last().is_some_and(|last| self.shared.vocabulary.is_eos(last.token))
    }

    fn consume_unconstrained(&mut self, token: Token) -> Result<bool, GrammarError> {
        let SharedState { vocabulary, trigger_tokens, cache, .. } = &*self.shared;
        let offset = self.text.len();
        let detector_after = if vocabulary.is_eos(token) {
            Some(self.get_detector_state())
        } else if self.is_after_eos() || !vocabulary.contains(token) {
            return Ok(false);
        } else if trigger_tokens.contains(&token) {
            return self.activate_grammar(offset, token);
        } else {
            self.shared.advance_detector(&mut cache.lock(), self.get_detector_state(), token)?
        };
        self.text.extend(vocabulary.get_piece(token));
        if let Some(detector_after) = detector_after {
            self.unconstrained_tokens.push(UnconstrainedToken { token, offset, detector_after });
            return Ok(true);
        }
        let begin = self.shared.triggers.find_grammar_start(&self.text).expect("the detector found a match");
        self.text.truncate(offset);
        self.activate_grammar(begin, token)
    }

    /// Feeds the grammar the text from offset `begin` through the token `last`. Changes nothing if it is rejected.
    fn activate_grammar(&mut self, begin: usize, last: Token) -> Result<bool, GrammarError> {
        let vocabulary = &self.shared.vocabulary;
        let first = self.unconstrained_tokens.partition_point(|entry| entry.offset <= begin).saturating_sub(1);
        let tokens = self.unconstrained_tokens[first..]
            .iter()
            .map(|entry| (entry.token, entry.offset))
            .chain([(last, self.text.len())]);
        let mut grammar = self.grammar.clone();
        for (token, offset) in tokens {
            let is_allowed = match begin.saturating_sub(offset) {
                0 => replay_token(&mut grammar, vocabulary, token)?,
                skipped => grammar.consume_bytes(vocabulary.get_piece(token).get(skipped..).unwrap_or_default())?,
            };
            if !is_allowed {
                return Ok(false);
            }
        }
        self.activation_input_count = Some(grammar.count_inputs());
        self.grammar = grammar;
        Ok(true)
    }

    /// Every token, except those that complete a trigger and continue with text that the grammar rejects.
    fn compute_unconstrained_mask(&mut self) -> Result<Arc<TokenSet>, GrammarError> {
        let (shared, state) = (self.shared.clone(), self.get_detector_state());
        let cached = shared.cached_states.lock().get(&state).cloned();
        let triggering_tokens = match cached {
            Some(cached) if shared.is_mask_cacheable => return Ok(cached.mask),
            Some(cached) => cached.triggering_tokens,
            None => shared.find_triggering_tokens(state)?,
        };
        let mut mask = shared.vocabulary.trie().alloc_token_set();
        mask.allow_range(0..=shared.vocabulary.size() as Token - 1);
        for &token in triggering_tokens.iter() {
            if self.consume_unconstrained(token)? {
                self.rollback(1)?;
            } else {
                mask.disallow_token(token);
            }
        }
        let mask = Arc::new(mask);
        let mut cached_states = shared.cached_states.lock();
        if cached_states.len() == MAX_CACHED_STATES {
            cached_states.clear();
        }
        cached_states.insert(state, CachedState { triggering_tokens, mask: mask.clone() });
        Ok(mask)
    }
}

/// A control token that is part of a trigger may stand for its name: grammars for llama.cpp write it as text.
fn replay_token(grammar: &mut PushdownMatcher, vocabulary: &Vocabulary, token: Token) -> Result<bool, GrammarError> {
    Ok(grammar.consume_input(Input::Token(token))? || grammar.consume_bytes(vocabulary.get_piece(token))?)
}

impl Matcher for LazyMatcher {
    fn compute_mask(&mut self) -> Result<Arc<TokenSet>, GrammarError> {
        match self.activation_input_count {
            Some(_) => self.grammar.compute_mask(),
            None if self.is_after_eos() => Ok(Arc::new(self.shared.vocabulary.trie().eos_token_set())),
            None => self.compute_unconstrained_mask(),
        }
    }

    fn consume_token(&mut self, token: Token) -> Result<bool, GrammarError> {
        if self.activation_input_count.is_some() {
            self.grammar.consume_token(token)
        } else {
            self.consume_unconstrained(token)
        }
    }

    fn rollback(&mut self, mut count: usize) -> Result<(), GrammarError> {
        if let Some(replayed) = self.activation_input_count {
            let since = self.grammar.count_inputs() - replayed;
            if count <= since {
                return self.grammar.rollback(count);
            }
            self.grammar.rollback(since + replayed)?;
            self.activation_input_count = None;
            count -= since + 1;
        }
        if let Some(oldest) =
            self.unconstrained_tokens.drain(self.unconstrained_tokens.len().saturating_sub(count)..).next()
        {
            self.text.truncate(oldest.offset);
        }
        Ok(())
    }

    fn is_complete(&mut self) -> Result<bool, GrammarError> {
        Ok(self.activation_input_count.is_none() || self.grammar.is_complete()?)
    }

    fn find_completion_suffix(&mut self) -> Option<Vec<u8>> {
        if self.activation_input_count.is_some() { self.grammar.find_completion_suffix() } else { Some(Vec::new()) }
    }

    fn with_byte_cursor(&mut self, visit: &mut dyn FnMut(&mut dyn ByteCursor)) -> Result<(), GrammarError> {
        if self.activation_input_count.is_some() {
            return self.grammar.with_byte_cursor(visit);
        }
        visit(&mut UnconstrainedCursor { is_open: !self.is_after_eos() });
        Ok(())
    }

    fn fork(&self) -> Box<dyn Matcher> {
        Box::new(self.clone())
    }

    fn get_cache_stats(&self) -> Option<CacheStats> {
        self.grammar.get_cache_stats()
    }

    fn try_estimate_memory_usage(&self) -> Option<MemoryUsage> {
        let mut usage = self.grammar.try_estimate_memory_usage()?;
        let mask_bytes = estimate_mask_bytes(&self.shared.vocabulary);
        usage.size_bytes += self.shared.cache.try_lock()?.memory_usage();
        for cached in self.shared.cached_states.try_lock()?.values() {
            usage.size_bytes += mask_bytes + size_of_val(&*cached.triggering_tokens);
        }
        Some(usage)
    }
}

struct UnconstrainedCursor {
    is_open: bool,
}

impl ByteCursor for UnconstrainedCursor {
    fn push(&mut self, _: u8) -> bool {
        self.is_open
    }

    fn pop(&mut self, _: usize) {}
}
