//! The wire type that makes a completion an extraction.

use serde::Deserialize;

/// The constraint must be a JSON Schema. The reply has no thinking, and each of its tokens is scored.
#[derive(Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct ExtractionOptions {
    /// Each free string is a run of these, whose first and last are not whitespace. `None` leaves strings free.
    pub source_segments: Option<Vec<String>>,
    /// Ends the output with the comma or brace after the first member of the root object.
    pub is_single_member: bool,
    /// Ends the output, incomplete, if the start of a copied value is less probable than this.
    pub min_log_probability: Option<f32>,
    /// Whether a value's first token is scored only against `null`, for a model that prefers other forms than JSON.
    #[serde(default)]
    pub is_start_renormalized: bool,
}
