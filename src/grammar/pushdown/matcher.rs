//! The matcher: a stack of visited states, in an automaton that its forks share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;

use super::automaton::{Automaton, DEAD, StateId};
use super::budget::{LimitExceeded, StepBudget};
use super::completion_suffix::find_shortest_suffix;
use super::masks::TextMaskComputer;
use super::program::Program;
use super::tokens::TokenElements;
use crate::grammar::memory::estimate_mask_bytes;
use crate::grammar::{ByteCursor, CacheStats, GrammarError, Matcher, MemoryUsage};
use crate::vocab::{Token, TokenSet, Vocabulary};

/// Tables only grow. Past this size, matchers move to new ones and the old are freed.
const TABLE_ROTATION_BYTES: usize = 32 << 20;
/// `SharedState` and empty `Tables`, mostly the class automata of `TextMaskComputer`.
const SHARED_BASE_BYTES: usize = 8 << 10;

#[derive(Clone, Copy)]
pub enum Input {
    Token(Token),
    Byte(u8),
}

#[derive(Clone)]
pub struct PushdownMatcher {
    shared: Arc<SharedState>,
    tables: Arc<Mutex<Tables>>,
    /// The size of `tables` at which this matcher moves to new ones.
    rotation_bytes: usize,
    start: StateId,
    /// Each input, with the state after it.
    history: Vec<(Input, StateId)>,
}

struct SharedState {
    program: Arc<Program>,
    vocabulary: Arc<Vocabulary>,
    elements: TokenElements,
    text_mask_computer: TextMaskComputer,
    cache_size: usize,
    newest_tables: Mutex<Arc<Mutex<Tables>>>,
    hits: AtomicU64,
    misses: AtomicU64,
}

struct Tables {
    automaton: Automaton,
    masks: LruCache<StateId, Arc<TokenSet>, FxBuildHasher>,
}

impl Tables {
    fn new(program: &Arc<Program>) -> Arc<Mutex<Self>> {
        let masks = LruCache::unbounded_with_hasher(FxBuildHasher);
        Arc::new(Mutex::new(Self { automaton: Automaton::new(program.clone()), masks }))
    }

    fn estimate_size_bytes(&self, vocabulary: &Vocabulary) -> usize {
        self.automaton.estimate_size_bytes() + self.masks.len() * estimate_mask_bytes(vocabulary)
    }
}

impl SharedState {
    fn get_next_state(
        &self,
        automaton: &mut Automaton,
        state: StateId,
        input: Input,
    ) -> Result<StateId, LimitExceeded> {
        automaton.budget = StepBudget::default();
        let token = match input {
            Input::Byte(byte) => return automaton.get_next_state(state, byte),
            Input::Token(token) if !self.vocabulary.contains(token) => return Ok(DEAD),
            Input::Token(token) if self.vocabulary.is_eos(token) => {
                return if automaton.is_complete(state) { automaton.get_final_state() } else { Ok(DEAD) };
            }
            Input::Token(token) => token,
        };
        let as_text = match self.vocabulary.get_text(token) {
            [] => DEAD,
            text => text.iter().try_fold(state, |state, &byte| automaton.get_next_state(state, byte))?,
        };
        if self.elements.is_empty() {
            return Ok(as_text);
        }
        let advance = |&item| self.elements.advance(&self.program, &self.vocabulary, item, token);
        let as_token = automaton.get_items(state).iter().filter_map(advance);
        automaton.intern_state(as_token.chain(automaton.get_items(as_text).iter().copied()).collect())
    }

    fn compute_mask(&self, automaton: &mut Automaton, state: StateId) -> Result<TokenSet, LimitExceeded> {
        automaton.budget = StepBudget::default();
        let mut mask = self.text_mask_computer.compute(automaton, &self.vocabulary, state)?;
        for &item in automaton.get_items(state) {
            self.elements.add_allowed_tokens(&self.program, &self.vocabulary, item, &mut mask);
        }
        for &eos in self.vocabulary.get_eos_tokens() {
            mask.set(eos as usize, automaton.is_complete(state));
        }
        Ok(mask)
    }
}

impl PushdownMatcher {
    pub fn new(program: &Arc<Program>, vocabulary: &Arc<Vocabulary>, cache_size: usize) -> Result<Self, GrammarError> {
        let tables = Tables::new(program);
        let start = tables.lock().automaton.get_start_state()?;
        let shared = Arc::new(SharedState {
            program: program.clone(),
            vocabulary: vocabulary.clone(),
            elements: TokenElements::resolve(program, vocabulary)?,
            text_mask_computer: TextMaskComputer::new(program),
            cache_size,
            newest_tables: Mutex::new(tables.clone()),
            hits: AtomicU64::new(0),
            misses: AtomicU64::new(0),
        });
        Ok(Self { shared, tables, rotation_bytes: TABLE_ROTATION_BYTES, start, history: Vec::new() })
    }

    pub fn count_inputs(&self) -> usize {
        self.history.len()
    }

    pub fn consume_input(&mut self, input: Input) -> Result<bool, GrammarError> {
        let next =
            self.with_tables(|shared, tables, state| shared.get_next_state(&mut tables.automaton, state, input))?;
        if next != DEAD {
            self.history.push((input, next));
        }
        Ok(next != DEAD)
    }

    /// Consumes all of `bytes` or none.
    pub fn consume_bytes(&mut self, bytes: &[u8]) -> Result<bool, GrammarError> {
        for (consumed_count, &byte) in bytes.iter().enumerate() {
            if !self.consume_input(Input::Byte(byte))? {
                self.rollback(consumed_count)?;
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn get_state(&self) -> StateId {
        self.history.last().map_or(self.start, |&(_, state)| state)
    }

    fn with_tables<T>(
        &mut self,
        operation: impl FnOnce(&SharedState, &mut Tables, StateId) -> Result<T, LimitExceeded>,
    ) -> Result<T, LimitExceeded> {
        let mut tables = self.tables.lock();
        if tables.automaton.estimate_size_bytes() > self.rotation_bytes {
            drop(tables);
            self.rotate_tables()?;
            tables = self.tables.lock();
        }
        operation(&self.shared, &mut tables, self.get_state())
    }

    /// Replays the inputs, which rebuilds only the states on their path.
    fn rotate_tables(&mut self) -> Result<(), LimitExceeded> {
        let tables = {
            let mut newest = self.shared.newest_tables.lock();
            if newest.lock().automaton.estimate_size_bytes() > TABLE_ROTATION_BYTES {
                *newest = Tables::new(&self.shared.program);
            }
            newest.clone()
        };
        {
            let automaton = &mut tables.lock().automaton;
            automaton.budget = StepBudget::default();
            let start = automaton.get_start_state()?;
            let (mut history, mut state) = (self.history.clone(), start);
            for (input, after) in &mut history {
                state = self.shared.get_next_state(automaton, state, *input)?;
                *after = state;
            }
            // A long text may fill the tables by itself. Doubling keeps its replays linear in total.
            self.rotation_bytes = TABLE_ROTATION_BYTES.max(2 * automaton.estimate_size_bytes());
            (self.start, self.history) = (start, history);
        }
        self.tables = tables;
        Ok(())
    }
}

impl Matcher for PushdownMatcher {
    fn compute_mask(&mut self) -> Result<Arc<TokenSet>, GrammarError> {
        Ok(self.with_tables(|shared, tables, state| {
            if let Some(mask) = tables.masks.get(&state) {
                shared.hits.fetch_add(1, Ordering::Relaxed);
                return Ok(mask.clone());
            }
            shared.misses.fetch_add(1, Ordering::Relaxed);
            let mask = Arc::new(shared.compute_mask(&mut tables.automaton, state)?);
            tables.masks.put(state, mask.clone());
            if tables.masks.len() > shared.cache_size {
                tables.masks.pop_lru();
            }
            Ok(mask)
        })?)
    }

    fn consume_token(&mut self, token: Token) -> Result<bool, GrammarError> {
        self.consume_input(Input::Token(token))
    }

    fn rollback(&mut self, count: usize) -> Result<(), GrammarError> {
        self.history.truncate(self.history.len().saturating_sub(count));
        Ok(())
    }

    fn is_complete(&mut self) -> Result<bool, GrammarError> {
        Ok(self.tables.lock().automaton.is_complete(self.get_state()))
    }

    fn find_completion_suffix(&mut self) -> Option<Vec<u8>> {
        find_shortest_suffix(&self.tables.lock().automaton, self.get_state())
    }

    fn with_byte_cursor(&mut self, visit: &mut dyn FnMut(&mut dyn ByteCursor)) -> Result<(), GrammarError> {
        let automaton = &mut self.tables.lock().automaton;
        automaton.budget = StepBudget::default();
        let mut cursor = Cursor { automaton, path: vec![self.get_state()], result: Ok(()) };
        visit(&mut cursor);
        Ok(cursor.result?)
    }

    fn fork(&self) -> Box<dyn Matcher> {
        Box::new(self.clone())
    }

    fn get_cache_stats(&self) -> Option<CacheStats> {
        let SharedState { hits, misses, .. } = &*self.shared;
        Some(CacheStats { hits: hits.load(Ordering::Relaxed), misses: misses.load(Ordering::Relaxed) })
    }

    fn try_estimate_memory_usage(&self) -> Option<MemoryUsage> {
        let may_grow = Arc::strong_count(&self.shared) > 1;
        let vocabulary = &self.shared.vocabulary;
        let mut size_bytes = SHARED_BASE_BYTES + self.tables.try_lock()?.estimate_size_bytes(vocabulary);
        let newest = self.shared.newest_tables.try_lock()?;
        if !Arc::ptr_eq(&newest, &self.tables) {
            size_bytes += newest.try_lock()?.estimate_size_bytes(vocabulary);
        }
        Some(MemoryUsage { size_bytes, may_grow })
    }
}

struct Cursor<'a> {
    automaton: &'a mut Automaton,
    /// Never empty.
    path: Vec<StateId>,
    result: Result<(), LimitExceeded>,
}

impl ByteCursor for Cursor<'_> {
    fn push(&mut self, byte: u8) -> bool {
        let next = self
            .automaton
            .get_next_state(self.path[self.path.len() - 1], byte)
            .map_err(|error| self.result = Err(error))
            .unwrap_or(DEAD);
        if next != DEAD {
            self.path.push(next);
        }
        next != DEAD
    }

    fn pop(&mut self, count: usize) {
        self.path.truncate(self.path.len().saturating_sub(count).max(1));
    }
}
