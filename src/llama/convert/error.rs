use std::path::{Path, PathBuf};

use crate::error::ErrorCode;

#[derive(Debug, thiserror::Error)]
pub enum ConvertError {
    #[error("this model cannot be converted: {0}. Load a repository of GGUF files instead")]
    Unsupported(String),
    #[error("a model cannot be converted to {given}; choose one of {known}")]
    UnknownQuant { given: String, known: String },
    #[error("{} is not valid: {problem}", path.display())]
    Invalid { path: PathBuf, problem: String },
    #[error("the converted model could not be written: {0}")]
    Write(#[from] std::io::Error),
    #[error("the conversion was aborted")]
    Aborted,
}

impl ConvertError {
    pub(super) fn create_invalid(path: &Path, problem: impl ToString) -> Self {
        Self::Invalid { path: path.into(), problem: problem.to_string() }
    }
}

impl ErrorCode for ConvertError {
    fn code(&self) -> &'static str {
        match self {
            Self::Unsupported(_) => "ERR_MODEL_UNSUPPORTED",
            Self::UnknownQuant { .. } => "ERR_INVALID_OPTION",
            Self::Invalid { .. } => "ERR_MODEL_INVALID",
            Self::Write(_) => "ERR_MODEL_CONVERSION",
            Self::Aborted => "ERR_ABORTED",
        }
    }
}
