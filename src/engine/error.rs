use super::ContextLimit;
use crate::backend::BackendError;
use crate::chat::ChatError;
use crate::error::ErrorCode;
use crate::file_format::FileError;
use crate::grammar::GrammarError;
use crate::image::ImageError;
use crate::sampling::SamplingError;

#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    #[error("{0}")]
    InvalidOption(String),
    #[error("the prompt is empty; give a prompt or messages with some text")]
    EmptyPrompt,
    #[error("the prompt has {token_count} tokens and {limit}")]
    PromptTooLong { token_count: usize, limit: ContextLimit },
    #[error("the prompt has {byte_count} bytes, which is far too many tokens: {limit}")]
    PromptTextTooLong { byte_count: usize, limit: ContextLimit },
    #[error(
        "the prompt is too long after its first {image_count} images, whose tokens image_max_tokens bounds: {limit}"
    )]
    TooManyImageTokens { image_count: usize, limit: ContextLimit },
    #[error("the image at index {index} {source}")]
    Image { index: usize, source: ImageError },
    #[error(
        "the model has no vision projector, so it cannot read image parts or media_paths; load a vision model with its mmproj"
    )]
    NoProjector,
    #[error("the model has no chat template; pass one as chat_template, or use prompt")]
    NoChatTemplate,
    #[error("no token can follow {tail:?} and still satisfy the constraint; loosen it, or try another seed or prompt")]
    DeadEnd { tail: String },
    #[error("the queue is full with {limit} waiting requests; wait for some to finish")]
    QueueFull { limit: usize },
    #[error("the model has been released; load it again")]
    Released,
    #[error("the call was aborted")]
    Aborted,
    #[error("saveSession is ambiguous because several completions overlap; pass save_state_path to the completion")]
    AmbiguousSession,
    #[error(
        "there is no session to save: the last completion failed or was aborted before its output, or the KV cache was cleared"
    )]
    EmptySession,
    #[error(transparent)]
    Backend(#[from] BackendError),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Chat(#[from] ChatError),
    #[error(transparent)]
    Grammar(#[from] GrammarError),
    #[error(transparent)]
    Sampling(#[from] SamplingError),
}

impl ErrorCode for EngineError {
    fn code(&self) -> &'static str {
        match self {
            Self::InvalidOption(_) => "ERR_INVALID_OPTION",
            Self::EmptyPrompt => "ERR_PROMPT_EMPTY",
            Self::PromptTooLong { .. } | Self::PromptTextTooLong { .. } | Self::TooManyImageTokens { .. } => {
                "ERR_PROMPT_TOO_LONG"
            }
            Self::Image { source, .. } => source.code(),
            Self::NoProjector => "ERR_UNSUPPORTED",
            Self::NoChatTemplate => "ERR_CHAT_TEMPLATE",
            Self::DeadEnd { .. } => "ERR_CONSTRAINT_DEAD_END",
            Self::QueueFull { .. } => "ERR_QUEUE_FULL",
            Self::Released => "ERR_RELEASED",
            Self::Aborted => "ERR_ABORTED",
            Self::AmbiguousSession => "ERR_SESSION_AMBIGUOUS",
            Self::EmptySession => "ERR_SESSION_EMPTY",
            Self::Backend(error) => error.code(),
            Self::File(error) => error.code(),
            Self::Chat(error) => error.code(),
            Self::Grammar(error) => error.code(),
            Self::Sampling(error) => error.code(),
        }
    }
}
