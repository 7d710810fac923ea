use std::path::PathBuf;

use crate::error::ErrorCode;
use crate::vocab::Token;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum BackendError {
    #[error("the forward pass was interrupted")]
    Interrupted,
    #[error("KV cache full: no cells for a batch of {token_count} tokens; raise n_ctx")]
    KvCacheFull { token_count: usize },
    #[error("the forward pass failed: {0}")]
    Evaluation(String),
    #[error("tokenization failed: {0}")]
    Tokenizer(String),
    #[error("token {token} is not in the vocabulary, whose ids run from 0 to {}", size - 1)]
    UnknownToken { token: Token, size: usize },
    #[error("the LoRA adapter {} failed to load: {cause}", path.display())]
    Adapter { path: PathBuf, cause: String },
    #[error(
        "the text at index {index} has {token_count} tokens and the model's maximum is {max_tokens}; shorten or split it"
    )]
    TextTooLong { index: usize, token_count: usize, max_tokens: usize },
    #[error("the text at index {index} is empty")]
    EmptyText { index: usize },
    #[error("{0}")]
    Unsupported(&'static str),
}

impl ErrorCode for BackendError {
    fn code(&self) -> &'static str {
        match self {
            Self::Interrupted => "ERR_ABORTED",
            Self::KvCacheFull { .. } | Self::Evaluation(_) => "ERR_MODEL_EVALUATION",
            Self::Tokenizer(_) => "ERR_TOKENIZER",
            Self::UnknownToken { .. } => "ERR_INVALID_TOKEN",
            Self::Adapter { .. } => "ERR_ADAPTER",
            Self::TextTooLong { .. } => "ERR_PROMPT_TOO_LONG",
            Self::EmptyText { .. } => "ERR_PROMPT_EMPTY",
            Self::Unsupported(_) => "ERR_MODEL_UNSUPPORTED",
        }
    }
}
