use crate::backend::BackendError;
use crate::error::ErrorCode;
use crate::llama::LlamaError;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("the option model is missing; give the path of a GGUF file, or hf:owner/repo")]
    MissingModel,
    #[error("the option {option} must be between {min} and {max}, and is {value}")]
    OutOfRange { option: &'static str, value: f64, min: f64, max: f64 },
    #[error("the option cpu_mask must be a mask such as 0xfc or a list such as 0-3,6, of CPUs below {max_count}")]
    InvalidCpuMask { max_count: usize },
    #[error("the option kernels names {name}, and this processor supports [{available}]")]
    UnknownKernels { name: String, available: String },
    #[error("model_draft has a different vocabulary than model; use a smaller model of the same family")]
    DraftVocabularyMismatch,
    #[error(transparent)]
    Backend(#[from] BackendError),
    #[error(transparent)]
    Llama(#[from] LlamaError),
}

impl ErrorCode for LoadError {
    fn code(&self) -> &'static str {
        match self {
            Self::DraftVocabularyMismatch => "ERR_MODEL_UNSUPPORTED",
            Self::Backend(error) => error.code(),
            Self::Llama(error) => error.code(),
            _ => "ERR_INVALID_OPTION",
        }
    }
}
