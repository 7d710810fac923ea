use std::sync::Arc;

use super::{ReplyNfa, ReplySpec, ThinkingBudget};
use crate::grammar::lru_cache::{ByteLruCache, DEFAULT_MAX_BYTES};
use crate::grammar::{Grammar, GrammarCache, GrammarError};
use crate::vocab::Vocabulary;

/// The NFAs of recent requests. Each counts the grammars that it keeps alive, including shared ones.
pub struct NfaCache {
    nfas: ByteLruCache<ReplyNfa>,
}

impl Default for NfaCache {
    fn default() -> Self {
        Self::new(DEFAULT_MAX_BYTES)
    }
}

impl NfaCache {
    /// `max_bytes` is enforced by `trim`, not on insertion.
    pub fn new(max_bytes: usize) -> Self {
        Self { nfas: ByteLruCache::new(max_bytes) }
    }

    /// `grammar` constrains the answer. Tool schemas are compiled through `grammars`.
    pub fn get_or_build(
        &self,
        spec: &ReplySpec,
        budget: &ThinkingBudget,
        grammar: Option<Arc<Grammar>>,
        vocabulary: &Arc<Vocabulary>,
        grammars: &GrammarCache,
    ) -> Result<Arc<ReplyNfa>, GrammarError> {
        // An NFA keeps alive whichever of the two it depends on, so those addresses are not reused.
        let addresses = (grammar.as_ref().map(|grammar| Arc::as_ptr(grammar).addr()), Arc::as_ptr(vocabulary).addr());
        let key = serde_json::to_string(&(spec, budget, addresses)).expect("spec and budget hold only JSON");
        self.nfas.get_or_build(key, || ReplyNfa::new(spec, budget, grammar, vocabulary.clone(), grammars))
    }

    /// Evicts least recently used NFAs until the estimate is at most `max_bytes`. It waits for no matcher.
    pub fn trim(&self) {
        self.nfas.trim();
    }

    /// Also prevents builds in progress from inserting their results.
    pub fn clear(&self) {
        self.nfas.clear();
    }

    /// The estimate as of the last `trim`, plus the NFAs inserted since.
    pub fn get_size_bytes(&self) -> usize {
        self.nfas.get_size_bytes()
    }
}
