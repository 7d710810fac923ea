//! Constrained generation for local models. `docs/architecture.md` maps the modules.

pub mod backend;
pub mod cancellation;
pub mod chat;
pub mod draft;
pub mod engine;
pub mod error;
pub mod extraction;
pub mod file_format;
pub mod grammar;
pub mod host;
mod huge_pages;
pub mod image;
pub mod kernels;
#[cfg(feature = "llama")]
pub mod llama;
#[cfg(feature = "mobile")]
mod mobile;
pub mod native_calls;
#[cfg(feature = "node")]
pub mod node;
mod panics;
pub mod reply;
pub mod sampling;
mod stack;
pub mod vocab;
