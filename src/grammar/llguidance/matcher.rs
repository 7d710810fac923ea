//! The matcher over llguidance's Earley parser.
//!
//! Forks share one lexer, which builds its DFA lazily, and one mask cache. A fork that finds another thread using
//! them copies both. A lexer that has exceeded a limit rejects every byte from then on, so each operation checks for
//! that afterwards, and is retried on a new lexer.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use llguidance::earley::Parser;

use super::completion_suffix::{self, SuffixValidator};
use super::cursor::{ParserCursor, run_speculatively};
use super::factory::Factory;
use super::limits::{REFUEL_INTERVAL_BYTES, check_parser_limits, create_row_limit_error, refuel_lexer};
use super::lock;
use super::mask_cache::{self, HistoryId, MaskCache, ParserPosition, ScanEvent};
use super::size::{GrammarSize, estimate_lexer_bytes};
use crate::grammar::memory::estimate_mask_bytes;
use crate::grammar::{ByteCursor, CacheStats, GrammarError, Matcher, MemoryUsage, check_cancellation};
use crate::vocab::{Token, TokenSet};

/// A suffix search that exceeds a limit takes about a second, so it is not repeated within this many tokens.
const SEARCH_BACKOFF_TOKENS: usize = 64;

/// What all forks have in common.
struct SharedState {
    factory: Arc<Factory>,
    costs: Arc<[u8]>,
    /// Never run, only copied.
    prototype: Parser,
    prototype_bytes: usize,
    /// What a fork at the start of the text clones, with the newest lexer.
    initial: Mutex<CachingParser>,
}

/// A parser, and the mask cache that is valid for its lexer.
#[derive(Clone)]
struct CachingParser {
    parser: Parser,
    masks: Arc<Mutex<MaskCache>>,
    size: Arc<RecordedSize>,
}

/// Recorded after each operation, because llguidance has no non-blocking access to the lexer, and even a `try_lock`
/// on the mask cache would make a concurrent `compute_mask` copy both.
#[derive(Default)]
struct RecordedSize {
    lexer_bytes: AtomicUsize,
    mask_cache_bytes: AtomicUsize,
}

impl RecordedSize {
    fn get_total_bytes(&self) -> usize {
        self.lexer_bytes.load(Ordering::Relaxed) + self.mask_cache_bytes.load(Ordering::Relaxed)
    }
}

impl CachingParser {
    fn new(parser: &Parser, masks: MaskCache) -> Self {
        Self { parser: parser.deep_clone(), masks: Arc::new(Mutex::new(masks)), size: Arc::default() }
    }

    fn record_lexer_size(&self) -> usize {
        let size_bytes = estimate_lexer_bytes(&self.parser);
        self.size.lexer_bytes.fetch_max(size_bytes, Ordering::Relaxed);
        size_bytes
    }

    fn record_mask_cache_size(&self, masks: &MaskCache, factory: &Factory) {
        let size_bytes = masks.estimate_size_bytes(estimate_mask_bytes(&factory.vocabulary));
        self.size.mask_cache_bytes.store(size_bytes, Ordering::Relaxed);
    }

    fn check_limits(&self) -> Result<(), GrammarError> {
        check_parser_limits(&self.parser, self.record_lexer_size())
    }
}

#[derive(Clone, Copy)]
struct ConsumedToken {
    token: Token,
    byte_count: usize,
    history: HistoryId,
}

#[derive(Clone)]
pub struct LlguidanceMatcher {
    shared: Arc<SharedState>,
    current: CachingParser,
    tokens: Vec<ConsumedToken>,
    /// Whether the parser is at the start of the text, and has yet to consume `tokens`.
    needs_replay: bool,
    /// The token count at which a suffix search last exceeded a limit.
    failed_search_position: Option<usize>,
}

impl LlguidanceMatcher {
    pub(super) fn new(prototype: Parser, factory: Arc<Factory>, costs: Arc<[u8]>, size: GrammarSize) -> Self {
        let current = CachingParser::new(&prototype, MaskCache::new());
        current.record_mask_cache_size(&lock(&current.masks), &factory);
        let prototype_bytes = size.estimate_parser_bytes() + current.record_lexer_size();
        let shared = SharedState { factory, costs, prototype, prototype_bytes, initial: Mutex::new(current.clone()) };
        Self {
            shared: Arc::new(shared),
            current,
            tokens: Vec::new(),
            needs_replay: false,
            failed_search_position: None,
        }
    }

    pub fn fork_matcher(&self) -> Self {
        if !self.tokens.is_empty() {
            return self.clone();
        }
        let current = lock(&self.shared.initial).clone();
        Self {
            shared: self.shared.clone(),
            current,
            tokens: Vec::new(),
            needs_replay: false,
            failed_search_position: None,
        }
    }

    pub fn find_validated_suffix(&mut self, validator: &mut dyn SuffixValidator) -> Option<Vec<u8>> {
        if self.is_after_eos() {
            return Some(Vec::new());
        }
        if self
            .failed_search_position
            .is_some_and(|position| position.abs_diff(self.tokens.len()) < SEARCH_BACKOFF_TOKENS)
        {
            return None;
        }
        // The validator keeps the bytes of a failed attempt, so only the refueling is retried.
        self.run_with_retry(|this| {
            refuel_lexer(&mut this.current.parser, &this.shared.factory.vocabulary);
            Ok(())
        })
        .ok()?;
        self.run_once(|this| {
            Ok(completion_suffix::find_suffix(&mut this.current.parser, &this.shared.costs, validator))
        })
        .inspect_err(|_| self.failed_search_position = Some(self.tokens.len()))
        .ok()?
    }

    fn is_after_eos(&self) -> bool {
        self.tokens.last().is_some_and(|last| self.shared.factory.vocabulary.is_eos(last.token))
    }

    fn get_history(&self) -> HistoryId {
        self.tokens.last().map(|last| last.history).unwrap_or_default()
    }

    fn references_tokens(&self) -> bool {
        self.current.parser.grammar().lexer_spec().special_token_rx.is_some()
    }

    /// Retries on a new lexer, because other texts may have used up the limits of a shared one.
    fn run_with_retry<T>(
        &mut self,
        mut operation: impl FnMut(&mut Self) -> Result<T, GrammarError>,
    ) -> Result<T, GrammarError> {
        let has_new_lexer = self.needs_replay;
        match self.run_once(&mut operation) {
            Err(_) if !has_new_lexer => self.run_once(operation),
            result => result,
        }
    }

    /// After an error the matcher has its previous tokens, and a new lexer.
    fn run_once<T>(&mut self, operation: impl FnOnce(&mut Self) -> Result<T, GrammarError>) -> Result<T, GrammarError> {
        let token_count = self.tokens.len();
        let result = self.replay_tokens().and_then(|()| operation(self));
        let result = self.current.check_limits().and(result);
        if result.is_err() {
            self.tokens.truncate(token_count);
            self.current = CachingParser::new(&self.shared.prototype, MaskCache::new());
            *lock(&self.shared.initial) = self.current.clone();
            self.needs_replay = true;
        }
        result
    }

    fn replay_tokens(&mut self) -> Result<(), GrammarError> {
        if !self.needs_replay {
            return Ok(());
        }
        let tokens = std::mem::take(&mut self.tokens);
        // These tokens were allowed before, so only a limit can reject one.
        let result = tokens.iter().try_for_each(|consumed| {
            check_cancellation()?;
            self.apply_token(consumed.token)?;
            self.current.check_limits()
        });
        match result {
            Ok(()) => self.needs_replay = false,
            Err(_) => self.tokens = tokens,
        }
        result
    }

    fn get_or_compute_mask(&mut self) -> Arc<TokenSet> {
        let shared_masks = self.current.masks.clone();
        let Ok(mut masks) = shared_masks.try_lock() else {
            self.current = CachingParser::new(&self.current.parser, lock(&shared_masks).clone());
            return self.get_or_compute_mask();
        };
        let (history, references_tokens) = (self.get_history(), self.references_tokens());
        let (parser, factory) = (&mut self.current.parser, &self.shared.factory);
        let lexer_state = parser.with_recognizer(|recognizer| recognizer.lexer_state());
        let position = ParserPosition { history, lexer_state, is_inside_lexeme: parser.has_pending_lexeme_bytes() };
        if let Some(mask) = masks.get(position) {
            return mask;
        }
        // The parser's own one-entry cache is stale after a rollback.
        parser.invalidate_bias_cache();
        let mut mask = parser.compute_bias(&*factory.parsers.slicer(), &[]);
        if !references_tokens {
            mask.sub(&factory.control_tokens);
        }
        let is_complete = parser.is_accepting();
        factory.vocabulary.get_eos_tokens().iter().for_each(|&eos| mask.set(eos as usize, is_complete));
        let mask = Arc::new(mask);
        if parser.get_error().is_none() {
            masks.insert(position, mask.clone());
            self.current.record_mask_cache_size(&masks, factory);
        }
        mask
    }

    /// The scans that `token` would cause, if it is allowed.
    fn validate_token(&mut self, token: Token) -> Option<Vec<ScanEvent>> {
        if self.references_tokens() {
            return (self.current.parser.validate_tokens(&[token]) == 1).then(|| vec![ScanEvent::Token(token)]);
        }
        let text = self.shared.factory.vocabulary.get_text(token);
        let mut events = Vec::new();
        let is_allowed = run_speculatively(&mut self.current.parser, |recognizer| {
            text.iter().all(|&byte| mask_cache::push_byte(recognizer, byte, |event| events.push(event)))
        });
        (is_allowed && !text.is_empty()).then_some(events)
    }

    /// After an error the parser may hold a part of `token`.
    fn apply_token(&mut self, token: Token) -> Result<bool, GrammarError> {
        let history = self.get_history();
        if self.shared.factory.vocabulary.is_eos(token) {
            let is_complete = self.current.parser.is_accepting();
            self.tokens.extend(is_complete.then_some(ConsumedToken { token, byte_count: 0, history }));
            return Ok(is_complete);
        }
        let Some(events) = self.validate_token(token) else { return Ok(false) };
        let (parser, factory) = (&mut self.current.parser, &self.shared.factory);
        let start = parser.get_bytes().len();
        parser.apply_token(&factory.vocabulary.trie().decode_raw(&[token]), token).map_err(create_row_limit_error)?;
        let end = parser.get_bytes().len();
        if start.div_ceil(REFUEL_INTERVAL_BYTES) != end.div_ceil(REFUEL_INTERVAL_BYTES) {
            refuel_lexer(parser, &factory.vocabulary);
        }
        let history = events.into_iter().fold(history, |history, event| {
            let mut masks = lock(&self.current.masks);
            let extended = masks.extend_history(history, event);
            self.current.record_mask_cache_size(&masks, factory);
            extended
        });
        self.tokens.push(ConsumedToken { token, byte_count: end - start, history });
        Ok(true)
    }
}

impl Matcher for LlguidanceMatcher {
    fn compute_mask(&mut self) -> Result<Arc<TokenSet>, GrammarError> {
        if self.is_after_eos() {
            let vocabulary = &self.shared.factory.vocabulary;
            let mut mask = vocabulary.trie().alloc_token_set();
            vocabulary.get_eos_tokens().iter().for_each(|&eos| mask.allow_token(eos));
            return Ok(Arc::new(mask));
        }
        self.run_with_retry(|this| Ok(this.get_or_compute_mask()))
    }

    fn consume_token(&mut self, token: Token) -> Result<bool, GrammarError> {
        let vocabulary = &self.shared.factory.vocabulary;
        if !vocabulary.contains(token) || (self.is_after_eos() && !vocabulary.is_eos(token)) {
            return Ok(false);
        }
        self.run_with_retry(|this| this.apply_token(token))
    }

    fn rollback(&mut self, count: usize) -> Result<(), GrammarError> {
        let start = self.tokens.len().saturating_sub(count);
        let byte_count = self.tokens.drain(start..).map(|consumed| consumed.byte_count).sum();
        if !self.needs_replay {
            self.current.parser.rollback(byte_count).expect("a parser that has failed is replaced");
        }
        Ok(())
    }

    fn is_complete(&mut self) -> Result<bool, GrammarError> {
        self.run_with_retry(|this| Ok(this.current.parser.is_accepting()))
    }

    fn find_completion_suffix(&mut self) -> Option<Vec<u8>> {
        self.find_validated_suffix(&mut ())
    }

    fn with_byte_cursor(&mut self, visit: &mut dyn FnMut(&mut dyn ByteCursor)) -> Result<(), GrammarError> {
        let is_after_eos = self.is_after_eos();
        self.run_with_retry(|this| {
            let parser = &mut this.current.parser;
            run_speculatively(parser, |recognizer| visit(&mut ParserCursor { recognizer, is_after_eos }));
            Ok(())
        })
    }

    fn fork(&self) -> Box<dyn Matcher> {
        Box::new(self.fork_matcher())
    }

    fn get_cache_stats(&self) -> Option<CacheStats> {
        Some(lock(&self.current.masks).stats)
    }

    fn try_estimate_memory_usage(&self) -> Option<MemoryUsage> {
        let may_grow = Arc::strong_count(&self.shared) > 1;
        let initial = self.shared.initial.try_lock().ok()?;
        let mut size_bytes = self.shared.prototype_bytes + initial.size.get_total_bytes();
        // After a fork has replaced the shared lexer, this matcher still keeps its own alive.
        if !Arc::ptr_eq(&initial.size, &self.current.size) {
            size_bytes += self.current.size.get_total_bytes();
        }
        Some(MemoryUsage { size_bytes, may_grow })
    }
}
