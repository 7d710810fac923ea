//! BERT, as a sentence-transformers embedder or as a cross-encoder.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::ModelMapping;
use crate::llama::Pooling;
use crate::llama::convert::config::{Config, TransformerSizes};
use crate::llama::convert::mapping::{FileMapping, Module::*};
use crate::llama::convert::text_files::read_json;
use crate::llama::convert::{ConvertError, Quant};

/// An entry of sentence-transformers' modules.json.
#[derive(Deserialize)]
struct PipelineModule {
    r#type: String,
}

pub fn map_bert(mut config: Config, directory: &Path) -> Result<ModelMapping, ConvertError> {
    let TransformerSizes { hidden_size, feed_forward_size, layer_count, head_count } =
        config.take_transformer_sizes()?;
    let (vocabulary_size, position_count) =
        (config.take_size("vocab_size")?, config.take_size("max_position_embeddings")?);
    let (segment_count, classes) = (config.take_size("type_vocab_size")?, config.take::<Value>("architectures")?);
    let label_count = config.take::<Option<Map<String, Value>>>("id2label")?.map_or(2, |labels| labels.len());
    let (pooling, prefix) = match classes[0].as_str() {
        Some("BertModel") | None => (read_pooling(directory)?, ""),
        Some("BertForSequenceClassification") if label_count == 1 => (Pooling::Rank, "bert."),
        Some(class) => {
            let cause = format!("it is a {class}, and neither a BertModel nor a cross-encoder with one label");
            return Err(ConvertError::Unsupported(cause));
        }
    };

    let mut model = FileMapping::default();
    model.add_metadata("", json!({ "general.architecture": "bert", "tokenizer.ggml.token_type_count": segment_count }));
    let metadata = json!({
        "block_count": layer_count,
        "context_length": position_count,
        "embedding_length": hidden_size,
        "feed_forward_length": feed_forward_size,
        "attention.head_count": head_count,
        "attention.layer_norm_epsilon": config.take::<f64>("layer_norm_eps")?,
        "attention.causal": false,
        "pooling_type": pooling.to_llama(),
    });
    model.add_metadata("bert.", metadata);
    config.ignore_keys(&["eos_token_id", "output_past", "tie_word_embeddings"]);
    config.check_remaining(&json!({ "hidden_act": "gelu", "position_embedding_type": "absolute" }))?;

    let embeddings = [
        ("embeddings.word_embeddings", "token_embd", Matrix(vocabulary_size, hidden_size)),
        ("embeddings.position_embeddings", "position_embd", Table(position_count, hidden_size)),
        ("embeddings.token_type_embeddings", "token_types", Table(segment_count, hidden_size)),
        ("embeddings.LayerNorm", "token_embd_norm", LayerNorm(hidden_size)),
    ];
    let layer = [
        ("attention.self.query", "attn_q", Linear(hidden_size, hidden_size)),
        ("attention.self.key", "attn_k", Linear(hidden_size, hidden_size)),
        ("attention.self.value", "attn_v", Linear(hidden_size, hidden_size)),
        ("attention.output.dense", "attn_output", Linear(hidden_size, hidden_size)),
        ("attention.output.LayerNorm", "attn_output_norm", LayerNorm(hidden_size)),
        ("intermediate.dense", "ffn_up", Linear(feed_forward_size, hidden_size)),
        ("output.dense", "ffn_down", Linear(hidden_size, feed_forward_size)),
        ("output.LayerNorm", "layer_output_norm", LayerNorm(hidden_size)),
    ];
    let classifier = [
        ("bert.pooler.dense", "cls", Linear(hidden_size, hidden_size)),
        ("classifier", "cls.output", Linear(1, hidden_size)),
    ];
    model.add_modules(prefix, "", &embeddings);
    model.add_layers(&format!("{prefix}encoder.layer"), "blk", layer_count, &layer);
    if pooling == Pooling::Rank {
        model.add_modules("", "", &classifier);
    }
    Ok(ModelMapping {
        model,
        projector: None,
        vocabulary_size,
        eos_token_ids: Value::Null,
        unused_tensors: &["embeddings.position_ids", "pooler.dense."],
        // These models are small, and their vectors are compared with those of other implementations.
        default_quant: Quant::F16,
    })
}

/// Without a configuration, sentence-transformers takes the mean.
fn read_pooling(directory: &Path) -> Result<Pooling, ConvertError> {
    let Some(modules) = read_json::<Vec<PipelineModule>>(&directory.join("modules.json"))? else {
        return Ok(Pooling::Mean);
    };
    let is_supported =
        |name: &str| [".Transformer", ".Pooling", ".Normalize"].iter().any(|suffix| name.ends_with(suffix));
    if let Some(module) = modules.iter().find(|module| !is_supported(&module.r#type)) {
        return Err(ConvertError::Unsupported(format!("modules.json has a {} module", module.r#type)));
    }
    let settings: Map<String, Value> = read_json(&directory.join("1_Pooling/config.json"))?.unwrap_or_default();
    let enabled_modes = settings.iter().filter_map(|(key, value)| match key.strip_prefix("pooling_mode")? {
        "" => value.as_str(),
        suffix => suffix.strip_prefix('_').filter(|_| *value == true),
    });
    match enabled_modes.collect::<Vec<_>>()[..] {
        ["mean" | "mean_tokens"] => Ok(Pooling::Mean),
        ["cls" | "cls_token"] => Ok(Pooling::Cls),
        ["lasttoken"] => Ok(Pooling::Last),
        ref modes => Err(ConvertError::Unsupported(format!(
            "its pooling modes are {modes:?}, not one of mean, cls and lasttoken"
        ))),
    }
}
