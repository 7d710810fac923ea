//! The N-API binding. It only converts.

#[cfg(feature = "llama")]
pub mod context;
#[cfg(feature = "llama")]
pub mod convert;
pub mod error;
pub mod grammar;
#[cfg(feature = "llama")]
pub mod info;
pub mod sampler;
pub mod task;
