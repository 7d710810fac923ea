//! What generation needs from a constraint, whichever engine enforces it.

use std::sync::Arc;

use super::{GrammarError, MemoryUsage};
use crate::vocab::{Token, TokenSet};

/// A position in a constraint's language, over one vocabulary.
pub trait Matcher: Send {
    /// The tokens that may come next. The EOS tokens are in it exactly when the text is complete.
    fn compute_mask(&mut self) -> Result<Arc<TokenSet>, GrammarError>;

    /// Consumes `token` if it is in the mask. Otherwise returns false and changes nothing.
    fn consume_token(&mut self, token: Token) -> Result<bool, GrammarError>;

    /// Rolls back the last `count` consumed tokens.
    fn rollback(&mut self, count: usize) -> Result<(), GrammarError>;

    /// Whether the text may end here.
    fn is_complete(&mut self) -> Result<bool, GrammarError>;

    /// A short suffix that completes the text, if one is found. The matcher is unchanged afterwards.
    /// The search returns `None` when it is cancelled.
    fn find_completion_suffix(&mut self) -> Option<Vec<u8>>;

    /// Calls `visit` with a cursor at the current position. The matcher is unchanged afterwards.
    /// `visit` must not call a fork of this matcher: their shared tables may be locked.
    /// If the cursor exceeds a limit, `visit` is called again or the result is an error.
    fn with_byte_cursor(&mut self, visit: &mut dyn FnMut(&mut dyn ByteCursor)) -> Result<(), GrammarError>;

    /// Whether the text so far may have no valid completion, although every token of it was allowed.
    fn may_reach_dead_end(&mut self) -> bool {
        false
    }

    /// An independent matcher at the same position.
    fn fork(&self) -> Box<dyn Matcher>;

    /// The statistics of the mask cache that this matcher shares with its forks, if it keeps any.
    fn get_cache_stats(&self) -> Option<CacheStats> {
        None
    }

    /// The state that this matcher shares with its forks, excluding the language and the vocabulary.
    /// Must not block: returns `None` if that state is locked.
    fn try_estimate_memory_usage(&self) -> Option<MemoryUsage> {
        Some(MemoryUsage::default())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheStats {
    pub hits: u64,
    pub misses: u64,
}

/// A cheap lookahead, for drafts. It may accept a byte that a mask would reject.
pub trait ByteCursor {
    /// Advances over `byte` if the language allows it here.
    fn push(&mut self, byte: u8) -> bool;

    /// Removes the last `count` pushed bytes.
    fn pop(&mut self, count: usize);

    fn is_allowed(&mut self, byte: u8) -> bool {
        let is_accepted = self.push(byte);
        self.pop(is_accepted.into());
        is_accepted
    }

    /// Inside a key of a JSON object whose key order is free, the next byte of the next key in declared order.
    fn get_key_hint(&mut self) -> Option<KeyHint> {
        None
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KeyHint {
    pub byte: u8,
    /// Whether the object requires the key.
    pub is_required: bool,
}
