//! What the engine requires of a model. `llama` implements it, and the tests mock it.

mod checkpoints;
mod cost_table;
mod error;
mod image_tokens;
mod kv_cache;
mod pooling;
mod profiling;
mod tokenizer;
mod vision;

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use self::checkpoints::CheckpointKind;
pub use self::cost_table::{CostTable, ExpertTraffic, Roofline};
pub use self::error::BackendError;
pub use self::image_tokens::{create_image_tokens, floor_to_chunk_boundary, is_image_token, iter_image_chunks};
pub use self::kv_cache::{KvCacheManager, ScheduledTokens, count_common_prefix, get_default_checkpoint_budget};
pub use self::pooling::{Adapter, AdapterLoader, PooledChunk, PoolingModel, PoolingTask};
pub use self::profiling::measure_cost_table;
pub use self::tokenizer::Tokenizer;
pub use self::vision::{
    ChunkShape, ImageChunk, ImagePart, ImageSpan, MAX_IMAGE_CACHE_BYTES, Projector, ProjectorLoader, ProjectorOptions,
};
use crate::vocab::{Token, TokenSet};

pub type SequenceId = usize;

/// The tokens whose logits are required at one position. `None` is all of them.
pub type Mask = Option<Arc<TokenSet>>;

/// Constant for the lifetime of a backend.
#[derive(Debug, Clone, Copy)]
pub struct BackendCapabilities {
    /// The maximum token count of one request. Concurrent requests can fill the KV cache earlier.
    pub context_size: usize,
    /// `n_ctx` cannot raise `context_size` beyond this.
    pub training_context_size: usize,
    pub sequence_count: usize,
    /// The maximum token count of one forward pass.
    pub batch_size: usize,
    /// The maximum number of logit rows from one forward pass.
    pub max_outputs: usize,
    /// The maximum `BatchEntry::rollback_count`. At zero, a rejected draft is undone by checkpoint and replay.
    pub max_rollback: usize,
    /// The approximate size of a checkpoint. Zero if any prefix can be reused without one.
    pub checkpoint_bytes: usize,
    /// Whether a forward pass updates state in place. All entries of a batch must then have the same token count,
    /// and a failed pass with several entries invalidates the state of every sequence.
    pub is_recurrent: bool,
    pub weight_bytes: u64,
}

/// Identifies the model and configuration that can import a serialized state.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct StateFingerprint {
    pub model: u64,
    /// Everything else that affects the state, such as adapters and the version of its format.
    pub configuration: u64,
}

/// The tokens that one forward pass appends to one sequence.
#[derive(Clone, Copy, Default)]
pub struct BatchEntry<'a> {
    pub sequence: SequenceId,
    /// The index of `tokens[0]`, which is the sequence's current length.
    pub start: usize,
    pub tokens: &'a [Token],
    /// One mask for each of the last tokens that require logits. Logits outside a mask are unspecified.
    pub output_masks: &'a [Mask],
    /// How many of the last tokens can be truncated until the next forward pass. Less than `tokens.len()`.
    pub rollback_count: usize,
    /// The encoded chunk that all of `tokens` are part of. Such an entry is the only one of its batch.
    pub image: Option<&'a ImageSpan>,
}

/// A model and the KV cache of its sequences. Only `KvCacheManager` calls the methods that change a sequence.
pub trait Backend: Send {
    fn get_capabilities(&self) -> BackendCapabilities;

    fn get_fingerprint(&self) -> StateFingerprint;

    /// May run forward passes. Every sequence must be empty, and is empty afterwards.
    fn measure_costs(&mut self) -> Result<CostTable, BackendError>;

    /// After an error, each entry's sequence must be truncated to its `start`, subject to `get_min_length`.
    fn forward(&mut self, entries: &[BatchEntry], interrupt: &AtomicBool) -> Result<(), BackendError>;

    /// Allows a non-causal image chunk of `token_count` tokens, beyond `batch_size`. Every sequence must be empty.
    fn reserve_image_batch(&mut self, token_count: usize) -> Result<(), BackendError>;

    /// The expert weights that the last forward pass read, as a multiple of those that one token uses.
    fn get_expert_ratio(&self) -> f32 {
        1.0
    }

    /// The logit rows of the last forward pass, in the order of its entries.
    fn get_logits(&mut self) -> Vec<&mut [f32]>;

    /// The shortest non-empty prefix of `sequence` that is usable without a checkpoint.
    /// It exceeds the sequence's length if a failed forward pass has invalidated the state.
    fn get_min_length(&self, sequence: SequenceId) -> usize;

    /// `length` is zero or at least `get_min_length`.
    fn truncate(&mut self, sequence: SequenceId, length: usize);

    /// Makes `target` the first `length` tokens of `source`, which may be the same sequence. The two share KV cells.
    /// `checkpoint` is required below `get_min_length`. Returns false, and empties `target`, on failure.
    fn copy_prefix(&mut self, source: SequenceId, target: SequenceId, length: usize, checkpoint: Option<&[u8]>)
    -> bool;

    /// Replaces `bytes` with the part of the state at `length` that later tokens overwrite, and returns whether it
    /// could. `length` is at least `get_min_length`, which may rise to it.
    fn export_checkpoint(&mut self, sequence: SequenceId, length: usize, bytes: &mut Vec<u8>) -> bool;

    /// Writes the sequence's whole state, possibly in many small pieces.
    fn export_state(&mut self, sequence: SequenceId, writer: &mut dyn Write) -> io::Result<()>;

    /// Fills an empty sequence with `tokens`, exported under the same fingerprint. It stays empty on failure.
    fn import_state(&mut self, sequence: SequenceId, tokens: &[Token], state: &[u8]) -> bool;

    /// Empties every sequence.
    fn clear(&mut self);

    /// Stops worker threads from spinning until the next forward pass.
    fn pause_threadpool(&mut self) {}
}
