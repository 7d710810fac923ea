//! Speculative decoding: proposes the next tokens, so that one forward pass can verify several.

mod approximate_bpe;
mod byte_features;
mod cost;
mod cost_estimator;
mod draft_model;
mod drafter;
mod layout;
mod ngram_index;
mod predictions;
mod proposal;
mod ranker;

pub use cost::TypicalCosts;
pub use cost_estimator::CostEstimator;
pub use drafter::{
    Draft, DraftBudget, DraftContext, Drafter, DrafterOptions, RequestDraftState, RowSummary, Verification,
};
