//! Constraints: from their source text to token masks.

mod cache;
mod compiled;
mod constraint;
mod description;
mod error;
mod graph;
mod language;
pub mod llguidance;
pub(crate) mod lru_cache;
mod matcher;
pub(crate) mod memory;
mod pushdown;
pub mod schema;
mod stepper;

pub use cache::GrammarCache;
pub use compiled::{Grammar, PreparedVocabulary, prepare_vocabulary};
pub use constraint::{ConstraintOptions, NamedSchema, ResponseFormat, Trigger};
pub use description::ConstraintDescription;
pub use error::GrammarError;
pub(crate) use error::check_cancellation;
pub use language::Language;
pub use matcher::{ByteCursor, CacheStats, KeyHint, Matcher};
pub use memory::MemoryUsage;
pub use schema::KeyOrder;
pub use stepper::{Expected, Mask, StepError, Stepper};
