//! The error interface for hosts.

use serde::Serialize;

/// An error with a stable code. Its message states the cause and the remedy.
pub trait ErrorCode: std::error::Error {
    fn code(&self) -> &'static str;
}

/// An error serialized for a host, which converts it to its own exception type.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct SerializedError {
    pub code: &'static str,
    pub message: String,
}

impl SerializedError {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("SerializedError contains only strings")
    }
}

impl<E: ErrorCode> From<E> for SerializedError {
    fn from(error: E) -> Self {
        Self { code: error.code(), message: error.to_string() }
    }
}
