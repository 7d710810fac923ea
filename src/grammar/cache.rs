use std::sync::Arc;

use super::lru_cache::{ByteLruCache, DEFAULT_MAX_BYTES};
use super::{ConstraintOptions, Grammar, GrammarError};

/// The grammars of recent requests, with the masks they have already computed.
pub struct GrammarCache {
    grammars: ByteLruCache<Grammar>,
}

impl Default for GrammarCache {
    fn default() -> Self {
        Self::new(DEFAULT_MAX_BYTES)
    }
}

impl GrammarCache {
    /// `max_bytes` is enforced by `trim`, not on insertion.
    pub fn new(max_bytes: usize) -> Self {
        Self { grammars: ByteLruCache::new(max_bytes) }
    }

    /// Returns `None` if `options` holds no constraint. Concurrent calls with equal `options` share one compilation.
    pub fn get_or_compile(&self, options: &ConstraintOptions) -> Result<Option<Arc<Grammar>>, GrammarError> {
        // Keyed by JSON text: equal `Value`s may differ in the order of their keys, which is the order of the output.
        let key = serde_json::to_string(options).expect("options hold only JSON");
        match self.grammars.get_or_build(key, || Grammar::compile(options)?.ok_or(GrammarError::Missing)) {
            Err(GrammarError::Missing) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Evicts least recently used grammars until the estimate is at most `max_bytes`. It waits for no matcher.
    pub fn trim(&self) {
        self.grammars.trim();
    }

    /// Also prevents compilations in progress from inserting their results.
    pub fn clear(&self) {
        self.grammars.clear();
    }

    /// The estimate as of the last `trim`, plus the grammars inserted since.
    pub fn get_size_bytes(&self) -> usize {
        self.grammars.get_size_bytes()
    }
}
