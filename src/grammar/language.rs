use std::sync::Arc;

use super::{GrammarError, Matcher};
use crate::vocab::Vocabulary;

/// A compiled constraint, independent of any vocabulary.
pub trait Language: Send + Sync {
    /// A matcher at the start of the text. This may be slow: keep the result and fork it.
    fn start(&self, vocabulary: &Arc<Vocabulary>) -> Result<Box<dyn Matcher>, GrammarError>;

    /// The heap size, excluding matchers. Must not block.
    fn estimate_size_bytes(&self) -> usize;
}
