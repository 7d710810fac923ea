//! The grammar's matcher, minus the tokens that the guard rejects, and with key hints for drafts.

use std::sync::Arc;

use toktrie::Recognizer;

use super::guard::{Checkpoint, Guard};
use super::key_hints::{HintingCursor, KeyHints};
use crate::grammar::llguidance::{self, Factory, LlguidanceMatcher, SuffixValidator};
use crate::grammar::{ByteCursor, CacheStats, GrammarError, Matcher, MemoryUsage};
use crate::vocab::{Token, TokenSet, Vocabulary};

pub struct GuardedMatcher {
    grammar: LlguidanceMatcher,
    guard: Guard,
    key_hints: Option<Arc<KeyHints>>,
    factory: Arc<Factory>,
    /// The guard's checkpoint before each consumed token.
    checkpoints: Vec<Checkpoint>,
}

impl GuardedMatcher {
    pub fn new(
        grammar: LlguidanceMatcher,
        guard: Guard,
        key_hints: Option<Arc<KeyHints>>,
        vocabulary: &Arc<Vocabulary>,
    ) -> Self {
        Self { grammar, guard, key_hints, factory: llguidance::prepare_vocabulary(vocabulary), checkpoints: Vec::new() }
    }

    /// The tokens of `mask` that the guard could reject. Most tokens only extend a string, and need no check.
    fn collect_tokens_to_check(&self, mask: &TokenSet) -> Vec<Token> {
        let (guard, factory) = (&self.guard, &*self.factory);
        let allowed =
            |tokens: &[Token]| tokens.iter().copied().filter(|&token| mask.is_allowed(token)).collect::<Vec<_>>();
        if guard.get_checks().is_key_check_only() {
            let in_key = guard.document.get_open_node().is_some_and(|node| guard.document.is_key(node));
            let duplicate_prefixes = in_key && guard.iter_duplicate_suffixes().next().is_some();
            return allowed(if duplicate_prefixes {
                &factory.tokens_with_quote
            } else {
                &factory.tokens_with_two_quotes
            });
        }
        if !guard.document.is_in_string() {
            return mask.iter().filter(|&token| !factory.vocabulary.is_eos(token)).collect();
        }
        let mut tokens_to_check = allowed(&factory.tokens_with_quote);
        if guard.is_duplicate_prefix() {
            let trie = factory.vocabulary.trie();
            let mut duplicate_prefixes = trie.alloc_token_set();
            // The suffixes are sorted, and those that share all the bytes that a traversal read have the same tokens.
            let mut traversed = None;
            for text in guard.iter_duplicate_suffixes() {
                if traversed.is_none_or(|traversed| !text.starts_with(traversed)) {
                    let mut recognizer = PrefixRecognizer { text, length: 0, max_length: 0 };
                    trie.add_bias(&mut recognizer, &mut duplicate_prefixes, &[]);
                    traversed = text.get(..=recognizer.max_length);
                }
            }
            duplicate_prefixes.and(mask);
            tokens_to_check.extend(duplicate_prefixes.iter());
        }
        tokens_to_check
    }
}

impl Matcher for GuardedMatcher {
    fn compute_mask(&mut self) -> Result<Arc<TokenSet>, GrammarError> {
        let mut mask = self.grammar.compute_mask()?;
        if self.guard.get_checks().is_empty() {
            return Ok(mask);
        }
        let mut rejected = self.collect_tokens_to_check(&mask);
        let (guard, vocabulary) = (&mut self.guard, &self.factory.vocabulary);
        self.grammar.with_byte_cursor(&mut |grammar| {
            rejected.retain(|&token| !guard.speculate(|guard| guard.try_append(vocabulary.get_text(token), grammar)));
        })?;
        if mask.is_allowed(vocabulary.get_eos_tokens()[0]) && !guard.may_end() {
            rejected.extend(vocabulary.get_eos_tokens());
        }
        rejected.into_iter().for_each(|token| Arc::make_mut(&mut mask).disallow_token(token));
        guard.take_limit_error().map(|()| mask)
    }

    fn consume_token(&mut self, token: Token) -> Result<bool, GrammarError> {
        if !self.grammar.consume_token(token)? {
            return Ok(false);
        }
        let (guard, vocabulary) = (&mut self.guard, &self.factory.vocabulary);
        self.checkpoints.push(guard.get_checkpoint());
        let mut is_accepted =
            if vocabulary.is_eos(token) { guard.may_end() } else { guard.write(vocabulary.get_text(token)) };
        let mut lookahead = Ok(());
        if is_accepted && guard.is_duplicate_prefix() {
            lookahead =
                self.grammar.with_byte_cursor(&mut |grammar| is_accepted = guard.has_unique_continuation(grammar));
        }
        let result = guard.take_limit_error().and(lookahead).map(|()| is_accepted);
        if result != Ok(true) {
            self.rollback(1)?;
        }
        result
    }

    fn rollback(&mut self, count: usize) -> Result<(), GrammarError> {
        if let Some(checkpoint) = self.checkpoints.drain(self.checkpoints.len().saturating_sub(count)..).next() {
            self.guard.restore(checkpoint);
        }
        self.grammar.rollback(count)
    }

    fn is_complete(&mut self) -> Result<bool, GrammarError> {
        let is_complete = self.grammar.is_complete()? && self.guard.may_end();
        self.guard.take_limit_error().map(|()| is_complete)
    }

    fn find_completion_suffix(&mut self) -> Option<Vec<u8>> {
        let suffix = self.guard.speculate(|guard| self.grammar.find_validated_suffix(guard));
        self.guard.take_limit_error().ok().and(suffix)
    }

    fn with_byte_cursor(&mut self, visit: &mut dyn FnMut(&mut dyn ByteCursor)) -> Result<(), GrammarError> {
        let Some(hints) = self.key_hints.as_deref() else { return self.grammar.with_byte_cursor(visit) };
        let document = &mut self.guard.document;
        self.grammar
            .with_byte_cursor(&mut |grammar| visit(&mut HintingCursor { grammar, hints, document, pushed: Vec::new() }))
    }

    fn may_reach_dead_end(&mut self) -> bool {
        self.guard.may_reach_dead_end()
    }

    fn fork(&self) -> Box<dyn Matcher> {
        let (grammar, guard) = (self.grammar.fork_matcher(), self.guard.clone());
        Box::new(Self {
            grammar,
            guard,
            key_hints: self.key_hints.clone(),
            factory: self.factory.clone(),
            checkpoints: self.checkpoints.clone(),
        })
    }

    fn get_cache_stats(&self) -> Option<CacheStats> {
        self.grammar.get_cache_stats()
    }

    fn try_estimate_memory_usage(&self) -> Option<MemoryUsage> {
        self.grammar.try_estimate_memory_usage()
    }
}

/// Restricts a trie traversal to the tokens that are prefixes of `text`.
struct PrefixRecognizer<'a> {
    text: &'a [u8],
    length: usize,
    max_length: usize,
}

impl Recognizer for PrefixRecognizer<'_> {
    fn try_push_byte(&mut self, byte: u8) -> bool {
        let is_match = self.text.get(self.length) == Some(&byte);
        self.length += usize::from(is_match);
        self.max_length = self.max_length.max(self.length);
        is_match
    }

    fn pop_bytes(&mut self, count: usize) {
        self.length -= count;
    }

    fn collapse(&mut self) {}

    fn trie_finished(&mut self) {}
}
