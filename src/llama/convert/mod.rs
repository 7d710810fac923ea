//! Converts a safetensors checkpoint to GGUF.

mod architectures;
mod checkpoint;
mod config;
mod error;
mod mapping;
mod pre_tokenizer;
mod quant;
mod shards;
mod text_files;
mod tokenizer;
mod wordpiece;

pub use checkpoint::Checkpoint;
pub use error::ConvertError;
pub use quant::Quant;
