//! Reads a checkpoint's settings. A setting that is not mapped is refused, never ignored.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::ConvertError;
use super::text_files::require_json;

const MAX_LAYER_COUNT: usize = 512;
const MAX_SIZE: usize = 1 << 20;

/// Keys for training, tooling, the tokenizer or transformers' own sampling, which do not affect the logits.
const IGNORED_KEYS: &str = "attention_dropout attention_probs_dropout_prob bad_words_ids begin_suppress_tokens \
    bos_token_id chunk_size_feed_forward classifier_dropout diversity_penalty do_sample dtype early_stopping \
    encoder_no_repeat_ngram_size gradient_checkpointing hidden_dropout_prob id2label initializer_range \
    is_llama_config label2id length_penalty max_length max_sequence_length min_length neftune_noise_alpha \
    no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_attentions output_hidden_states \
    output_scores pad_token_id pretraining_tp remove_invalid_values repetition_penalty return_dict \
    return_dict_in_generate temperature tf_legacy_loss tie_encoder_decoder top_k top_p torch_dtype torchscript \
    typical_p use_bfloat16 use_cache";
const IGNORED_PREFIXES: [&str; 5] = ["_", "sbert_", "sentence_transformers", "transformers", "unsloth"];
/// These must be false or empty in every architecture.
const DISABLED_KEYS: [&str; 4] = ["add_cross_attention", "is_decoder", "is_encoder_decoder", "pruned_heads"];

/// The settings of a JSON file, or of a section of it, that have not been taken yet.
pub struct Config {
    path: PathBuf,
    fields: Map<String, Value>,
}

/// The sizes that every transformer has.
#[derive(Clone, Copy)]
pub struct TransformerSizes {
    pub hidden_size: usize,
    pub feed_forward_size: usize,
    pub layer_count: usize,
    pub head_count: usize,
}

impl Config {
    pub fn read(directory: &Path, file_name: &str) -> Result<Self, ConvertError> {
        Ok(Self { path: directory.join(file_name), fields: require_json(directory, file_name)? })
    }

    /// A missing key is null, so `T` is an `Option` for an optional one.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<T, ConvertError> {
        serde_json::from_value(self.fields.remove(key).unwrap_or_default())
            .map_err(|error| ConvertError::create_invalid(&self.path, format!("{key}: {error}")))
    }

    pub fn take_section(&mut self, key: &str) -> Result<Self, ConvertError> {
        Ok(Self { fields: self.take(key)?, path: self.path.clone() })
    }

    pub fn take_size(&mut self, key: &str) -> Result<usize, ConvertError> {
        let size = self.take(key)?;
        self.check_sizes((1..=MAX_SIZE).contains(&size), key).map(|()| size)
    }

    pub fn take_size_or(&mut self, key: &str, default: usize) -> Result<usize, ConvertError> {
        self.set_default(key, default);
        self.take_size(key)
    }

    pub fn take_transformer_sizes(&mut self) -> Result<TransformerSizes, ConvertError> {
        let sizes = TransformerSizes {
            hidden_size: self.take_size("hidden_size")?,
            feed_forward_size: self.take_size("intermediate_size")?,
            layer_count: self.take_size("num_hidden_layers")?,
            head_count: self.take_size("num_attention_heads")?,
        };
        self.check_sizes(sizes.layer_count <= MAX_LAYER_COUNT, "num_hidden_layers").map(|()| sizes)
    }

    pub fn set_default(&mut self, key: &str, value: impl Into<Value>) {
        if self.fields.get(key).is_none_or(Value::is_null) {
            self.fields.insert(key.into(), value.into());
        }
    }

    pub fn ignore_keys(&mut self, keys: &[&str]) {
        self.fields.retain(|key, _| !keys.contains(&key.as_str()));
    }

    pub fn check_sizes(&self, is_valid: bool, key: &str) -> Result<(), ConvertError> {
        let problem = || format!("its sizes are out of range or inconsistent: {key}");
        if is_valid { Ok(()) } else { Err(ConvertError::create_invalid(&self.path, problem())) }
    }

    /// Fails unless each remaining setting is ignored, null, or has its value in `supported`.
    pub fn check_remaining(&self, supported: &Value) -> Result<(), ConvertError> {
        let is_supported = |key: &str, value: &Value| {
            let is_disabled = *value == false || value.as_object().is_some_and(Map::is_empty);
            value.is_null()
                || supported[key] == *value
                || (is_disabled && DISABLED_KEYS.contains(&key))
                || IGNORED_KEYS.split(' ').any(|ignored| ignored == key)
                || IGNORED_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
        };
        match self.fields.iter().find(|(key, value)| !is_supported(key, value)) {
            Some((key, value)) => Err(self.create_unmapped_error(key, value)),
            None => Ok(()),
        }
    }

    pub fn create_unmapped_error(&self, key: &str, value: &Value) -> ConvertError {
        let file_name = self.path.file_name().unwrap_or_default().display();
        ConvertError::Unsupported(format!("{file_name} sets {key} to {value}, which the conversion does not map"))
    }
}
