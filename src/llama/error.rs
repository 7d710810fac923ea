use std::path::PathBuf;

use crate::error::ErrorCode;

#[derive(Debug, thiserror::Error)]
pub enum LlamaError {
    #[error("the model file {} cannot be read: {source}", path.display())]
    Unreadable { path: PathBuf, source: std::io::Error },
    #[error("{} is not a usable GGUF model: {cause}", path.display())]
    Invalid { path: PathBuf, cause: String },
    #[error("{} does not generate text token by token; load a decoder-only language model", path.display())]
    NotGenerative { path: PathBuf },
    #[error("the model is an encoder, which does not generate text")]
    Encoder,
    #[error("{} is not a usable vision projector for this model: {cause}", path.display())]
    Projector { path: PathBuf, cause: String },
    #[error(
        "the model uses its weights in an operation that does not support repacking; load it with no_extra_bufts: true"
    )]
    UnsupportedRepacking,
    #[error("the option devices names {name}, and the available devices are [{available}]")]
    NoSuchDevice { name: String, available: String },
    #[error("a context of {cell_count} tokens could not be created ({cause}); try a smaller n_ctx")]
    Context { cell_count: usize, cause: String },
    #[error("loading was aborted")]
    Aborted,
}

impl ErrorCode for LlamaError {
    fn code(&self) -> &'static str {
        match self {
            Self::Unreadable { source, .. } if source.kind() == std::io::ErrorKind::NotFound => "ERR_MODEL_NOT_FOUND",
            Self::Unreadable { .. } => "ERR_MODEL_UNREADABLE",
            Self::Invalid { .. } => "ERR_MODEL_INVALID",
            Self::NotGenerative { .. } | Self::Encoder | Self::Projector { .. } | Self::UnsupportedRepacking => {
                "ERR_MODEL_UNSUPPORTED"
            }
            Self::NoSuchDevice { .. } => "ERR_INVALID_OPTION",
            Self::Context { .. } => "ERR_CONTEXT_CREATION",
            Self::Aborted => "ERR_ABORTED",
        }
    }
}
