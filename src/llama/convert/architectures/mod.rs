//! The supported architectures. Each maps its config to GGUF metadata, and lists its tensors in tables.

mod bert;
mod idefics3;
mod llama;

use std::path::Path;

use serde_json::Value;

use super::config::Config;
use super::mapping::FileMapping;
use super::{ConvertError, Quant};

pub struct ModelMapping {
    pub model: FileMapping,
    /// The vision encoder, which is a separate file.
    pub projector: Option<FileMapping>,
    pub vocabulary_size: usize,
    /// The config's `eos_token_id`: one id or a list.
    pub eos_token_ids: Value,
    /// The names of the tensors that a checkpoint may have and that are not converted contain one of these.
    pub unused_tensors: &'static [&'static str],
    pub default_quant: Quant,
}

type MapModel = fn(Config, &Path) -> Result<ModelMapping, ConvertError>;

/// By `model_type`.
const ARCHITECTURES: [(&str, MapModel); 4] = [
    ("llama", llama::map_llama),
    ("smollm3", llama::map_smollm3),
    ("bert", bert::map_bert),
    ("idefics3", idefics3::map_idefics3),
];

pub fn map_model(directory: &Path) -> Result<ModelMapping, ConvertError> {
    let mut config = Config::read(directory, "config.json")?;
    let model_type: Value = config.take("model_type")?;
    let Some((_, map_model)) = ARCHITECTURES.iter().find(|(name, _)| model_type == *name) else {
        let names = ARCHITECTURES.map(|(name, _)| name).join(", ");
        return Err(ConvertError::Unsupported(format!(
            "its architecture is {model_type}, and only {names} are converted"
        )));
    };
    map_model(config, directory)
}
