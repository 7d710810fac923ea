//! Converts errors and panics to a JavaScript `Error` whose message is the JSON of a `SerializedError`.

use crate::error::SerializedError;
use crate::panics::catch_panic;

/// Wraps the body of every function and task that JavaScript can call.
pub fn catch_error<T, E: Into<SerializedError>>(body: impl FnOnce() -> Result<T, E>) -> napi::Result<T> {
    catch_panic(body).map_err(|error| napi::Error::from_reason(error.to_json()))
}
