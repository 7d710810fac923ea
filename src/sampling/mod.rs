//! Token sampling.

mod candidates;
mod chain;
mod filters;
mod log_probability;
mod options;
mod penalties;
mod standalone;

pub use candidates::{Candidate, Candidates};
pub use chain::Sampler;
pub use log_probability::{MIN_LOG_PROBABILITY, compute_log_sum_exp};
pub use options::{Bias, SamplingError, SamplingOptions};
pub use standalone::StandaloneSampler;
