//! The decoding side of `extractObject`: free strings are copied from a source text, and each token gets a score.

mod matcher;
mod options;
mod scores;
mod source;

pub use matcher::{CopyMatcher, CopyState};
pub use options::ExtractionOptions;
pub use scores::{RowScorer, TokenScore};
pub use source::Source;
