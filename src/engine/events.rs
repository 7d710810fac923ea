//! The wire types from the engine to a host.

use serde::Serialize;

use crate::error::SerializedError;
use crate::extraction::TokenScore;
use crate::reply::Delta;
use crate::vocab::Token;

/// Assigned by the host in ascending order, which is the order in which commands start.
pub type RequestId = u32;

/// A completion yields any number of `delta` events and then `finish`. Another command yields `done`.
/// Either may end with `error` instead.
#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    Delta {
        id: RequestId,
        delta: OutputDelta,
    },
    Finish {
        id: RequestId,
        finish: Finish,
        usage: Usage,
    },
    Done {
        id: RequestId,
        values: Vec<f32>,
    },
    Error {
        id: RequestId,
        error: SerializedError,
    },
    /// A tracked request was submitted, changed its status or ended.
    StatusChanged,
}

/// The output since the previous delta.
#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct OutputDelta {
    /// The raw text, including the markup of thinking and tool calls.
    pub text: String,
    pub parts: Delta,
    pub probabilities: Vec<TokenProbabilities>,
    /// In an extraction, one for each token.
    pub token_scores: Vec<TokenScore>,
}

/// An output token, and the most probable tokens at its position.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct TokenProbabilities {
    pub token: Token,
    pub text: String,
    pub top: Vec<TokenProbability>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct TokenProbability {
    pub token: Token,
    pub text: String,
    pub probability: f32,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    Stop,
    Length,
    ContextFull,
    Repetition,
    ToolCalls,
    Abort,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Finish {
    pub reason: FinishReason,
    /// Whether the text is whole, and so satisfies the constraint if there is one.
    pub is_complete: bool,
    /// Whether the content is JSON that was validated against the schema.
    pub is_json: bool,
    pub stop_string: Option<String>,
}

impl Finish {
    pub(super) const ABORTED: Self = Self::new(FinishReason::Abort, false);

    pub(super) const fn new(reason: FinishReason, is_complete: bool) -> Self {
        Self { reason, is_complete, is_json: false, stop_string: None }
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Usage {
    pub prompt_tokens: usize,
    /// The prompt tokens that came from the prefix cache. Zero until prefill has ended.
    pub cached_tokens: usize,
    /// The prompt tokens that were evaluated for this request.
    pub prefill_tokens: usize,
    pub generated_tokens: usize,
    pub draft_tokens: usize,
    pub accepted_draft_tokens: usize,
    /// The forward passes that it sampled from.
    pub decode_passes: usize,
    pub prefill_ms: f64,
    pub decode_ms: f64,
    /// Whether a context shift dropped tokens.
    pub is_truncated: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "snake_case")]
pub enum RequestStatus {
    /// Admitted. Its input is being rendered, tokenized and compiled.
    Preprocessing,
    Prefill,
    Decode,
    /// Its KV cells are freed, and recomputed on resume.
    Preempted,
    /// Its output is final, and its session files are being written.
    Saving,
    /// The host has not yet acknowledged its last event.
    Finished,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "snake_case")]
pub enum RequestKind {
    Completion,
    Scoring,
    Embedding,
    Rerank,
    Bench,
    LoadSession,
    SaveSession,
    NgramCache,
    SetConcurrency,
    /// Clears the KV cache.
    Reset,
}

/// The tracked requests.
#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct QueueStatus {
    pub concurrency: usize,
    pub active: Vec<ActiveRequest>,
    pub waiting: Vec<WaitingRange>,
}

#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct ActiveRequest {
    pub id: RequestId,
    pub kind: RequestKind,
    pub status: RequestStatus,
    pub usage: Usage,
}

/// Waiting requests with consecutive ids, so that a snapshot of a long queue is small.
#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct WaitingRange {
    pub first_id: RequestId,
    pub count: RequestId,
    pub kind: RequestKind,
}
