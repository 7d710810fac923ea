//! A panic must not unwind into a host, where it would abort the process.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::SerializedError;

/// Runs `task`, and converts a panic to an `ERR_INTERNAL` error.
pub fn catch_panic<T, E: Into<SerializedError>>(task: impl FnOnce() -> Result<T, E>) -> Result<T, SerializedError> {
    match catch_unwind(AssertUnwindSafe(task)) {
        Ok(result) => result.map_err(Into::into),
        Err(panic) => {
            let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            let message = format!("internal error in Tramline, please report it: {}", cause.unwrap_or("unknown cause"));
            Err(SerializedError { code: "ERR_INTERNAL", message })
        }
    }
}
