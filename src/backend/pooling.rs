//! The model's operations other than generation.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use serde::Deserialize;

use super::BackendError;
use crate::vocab::Token;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(deny_unknown_fields)]
pub struct Adapter {
    pub path: PathBuf,
    #[serde(default = "get_default_scale")]
    #[cfg_attr(test, ts(as = "Option<f32>", optional))]
    pub scaled: f32,
}

fn get_default_scale() -> f32 {
    1.0
}

pub trait AdapterLoader: Send + Sync {
    /// Replaces the LoRA adapters, which invalidates the KV cache. On an error nothing changes.
    fn set_adapters(&self, adapters: &[Adapter]) -> Result<(), BackendError>;
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum PoolingTask {
    Embed,
    /// The pooled vector has one element, the score.
    Rank,
}

/// One forward pass's contribution to the vector of one input.
pub struct PooledChunk {
    pub token_count: usize,
    pub vector: Vec<f32>,
}

/// Pools each text's hidden states into one vector. It has its own KV cache.
pub trait PoolingModel: Send {
    fn validate_inputs(&self, task: PoolingTask, inputs: &[Vec<Token>]) -> Result<(), BackendError>;

    /// Runs one forward pass over as many of the valid `inputs` as fit, the first of them from token index `start`.
    /// Returns a chunk for each of those, and only the last may end before its input does.
    fn pool_batch(
        &mut self,
        inputs: &[Vec<Token>],
        start: usize,
        interrupt: &AtomicBool,
    ) -> Result<Vec<PooledChunk>, BackendError>;

    /// Stops worker threads from spinning until the next forward pass.
    fn pause_threadpool(&mut self) {}
}
