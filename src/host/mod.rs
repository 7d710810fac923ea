//! The calls that every JavaScript host shares. Wire types cross as JSON text, so a binding only converts arguments.

#[cfg(feature = "llama")]
mod context;
#[cfg(feature = "llama")]
mod load_error;
#[cfg(feature = "llama")]
mod load_options;
#[cfg(feature = "llama")]
mod loading;
#[cfg(feature = "llama")]
mod memory;
#[cfg(feature = "llama")]
mod progress;
#[cfg(all(test, feature = "llama"))]
mod typescript;

use std::sync::Arc;

#[cfg(feature = "llama")]
pub use self::{
    context::{Context, LoadJob},
    load_error::LoadError,
    load_options::LoadOptions,
    loading::{LoadedModel, load},
    memory::estimate_memory,
    progress::JobProgress,
};
use crate::error::SerializedError;
use crate::grammar::{ConstraintOptions, Grammar, GrammarError};

pub type HostResult<T> = Result<T, SerializedError>;

pub fn compile_grammar(options_json: &str) -> HostResult<Arc<Grammar>> {
    Ok(Arc::new(Grammar::compile(&ConstraintOptions::from_json(options_json)?)?.ok_or(GrammarError::Missing)?))
}
