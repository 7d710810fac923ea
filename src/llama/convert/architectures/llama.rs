//! Llama, and SmolLM3, which omits RoPE in every fourth layer.

use std::f64::consts::TAU;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::ModelMapping;
use crate::llama::convert::config::{Config, TransformerSizes};
use crate::llama::convert::mapping::{FileMapping, Module::*};
use crate::llama::convert::{ConvertError, Quant};

/// llama.cpp has this value built in.
const SMOLLM3_NO_ROPE_INTERVAL: usize = 4;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Llama3Scaling {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

pub fn map_llama(mut config: Config, _: &Path) -> Result<ModelMapping, ConvertError> {
    let mapping = map_decoder(&mut config, "llama", "model.")?;
    check_decoder_settings(&config, json!({ "architectures": ["LlamaForCausalLM"] })).map(|()| mapping)
}

pub fn map_smollm3(mut config: Config, _: &Path) -> Result<ModelMapping, ConvertError> {
    config.set_default("tie_word_embeddings", true);
    config.set_default("rope_theta", 2e6);
    config.ignore_keys(&["max_window_layers"]);
    let mapping = map_decoder(&mut config, "smollm3", "model.")?;
    let layers = 1..=mapping.model.metadata["smollm3.block_count"].as_u64().unwrap_or(0) as usize;
    let supported = json!({
        "architectures": ["SmolLM3ForCausalLM"],
        "layer_types": Vec::from_iter(layers.clone().map(|_| "full_attention")),
        "no_rope_layers": Vec::from_iter(layers.map(|number| u8::from(number % SMOLLM3_NO_ROPE_INTERVAL != 0))),
        "no_rope_layer_interval": SMOLLM3_NO_ROPE_INTERVAL,
        "use_sliding_window": false,
    });
    check_decoder_settings(&config, supported).map(|()| mapping)
}

/// `supported` has the values that an architecture allows beyond a plain decoder's.
pub fn check_decoder_settings(config: &Config, mut supported: Value) -> Result<(), ConvertError> {
    supported["hidden_act"] = "silu".into();
    ["attention_bias", "mlp_bias", "rope_interleaved"].into_iter().for_each(|key| supported[key] = false.into());
    config.check_remaining(&supported)
}

/// `source_prefix` starts the name of every tensor but the output layer.
pub fn map_decoder(config: &mut Config, gguf_name: &str, source_prefix: &str) -> Result<ModelMapping, ConvertError> {
    let TransformerSizes { hidden_size, feed_forward_size, layer_count, head_count } =
        config.take_transformer_sizes()?;
    let (vocabulary_size, kv_head_count) =
        (config.take_size("vocab_size")?, config.take_size_or("num_key_value_heads", head_count)?);
    let head_size = config.take_size_or("head_dim", hidden_size / head_count)?;
    config.check_sizes(head_size % 2 == 0 && head_count % kv_head_count == 0, "the attention heads")?;
    let (theta, scaling) = take_rope_settings(config)?;

    let mut model = FileMapping::default();
    model.add_metadata("general.", json!({ "architecture": gguf_name }));
    let metadata = json!({
        "block_count": layer_count,
        "context_length": config.take::<u32>("max_position_embeddings")?,
        "embedding_length": hidden_size,
        "feed_forward_length": feed_forward_size,
        "attention.head_count": head_count,
        "attention.head_count_kv": kv_head_count,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "rope.dimension_count": head_size,
        "vocab_size": vocabulary_size,
        "rope.freq_base": theta,
        "attention.layer_norm_rms_epsilon": config.take::<f64>("rms_norm_eps")?,
    });
    model.add_metadata(&format!("{gguf_name}."), metadata);

    let (query_size, key_size) = (head_size * head_count, head_size * kv_head_count);
    let layer = [
        ("input_layernorm", "attn_norm", RmsNorm(hidden_size)),
        ("self_attn.q_proj", "attn_q", RopeMatrix(query_size, hidden_size, head_size)),
        ("self_attn.k_proj", "attn_k", RopeMatrix(key_size, hidden_size, head_size)),
        ("self_attn.v_proj", "attn_v", Matrix(key_size, hidden_size)),
        ("self_attn.o_proj", "attn_output", Matrix(hidden_size, query_size)),
        ("post_attention_layernorm", "ffn_norm", RmsNorm(hidden_size)),
        ("mlp.gate_proj", "ffn_gate", Matrix(feed_forward_size, hidden_size)),
        ("mlp.up_proj", "ffn_up", Matrix(feed_forward_size, hidden_size)),
        ("mlp.down_proj", "ffn_down", Matrix(hidden_size, feed_forward_size)),
    ];
    model.add_modules(source_prefix, "", &[("embed_tokens", "token_embd", Matrix(vocabulary_size, hidden_size))]);
    model.add_layers(&format!("{source_prefix}layers"), "blk", layer_count, &layer);
    model.add_modules(source_prefix, "", &[("norm", "output_norm", RmsNorm(hidden_size))]);
    if config.take::<Option<bool>>("tie_word_embeddings")? != Some(true) {
        model.add_modules("", "", &[("lm_head", "output", Matrix(vocabulary_size, hidden_size))]);
    }
    let divisors = scaling.map(|scaling| scaling.compute_divisors(theta, head_size));
    model.computed_tensors.extend(divisors.map(|divisors| ("rope_freqs.weight", divisors)));
    Ok(ModelMapping {
        model,
        projector: None,
        vocabulary_size,
        eos_token_ids: config.take("eos_token_id")?,
        unused_tensors: &["lm_head.weight", ".rotary_emb.inv_freq"],
        default_quant: Quant::Q8_0,
    })
}

/// Returns RoPE's base and scaling.
fn take_rope_settings(config: &mut Config) -> Result<(f64, Option<Llama3Scaling>), ConvertError> {
    let (mut theta, mut scaling) = (config.take::<Option<f64>>("rope_theta")?.unwrap_or(10_000.0), None);
    for key in ["rope_scaling", "rope_parameters"] {
        let Some(mut settings) = config.take::<Option<Map<String, Value>>>(key)? else { continue };
        let error = config.create_unmapped_error(key, &settings.clone().into());
        let mut parse_settings = || {
            theta = settings.remove("rope_theta").map_or(Some(theta), |value| value.as_f64())?;
            let legacy_type = settings.remove("type");
            match settings.remove("rope_type").or(legacy_type)?.as_str()? {
                "default" if settings.is_empty() => {}
                "llama3" => scaling = Some(serde_json::from_value(settings.clone().into()).ok()?),
                _ => return None,
            }
            Some(())
        };
        parse_settings().ok_or(error)?;
    }
    Ok((theta, scaling))
}

impl Llama3Scaling {
    /// What each rotary frequency is divided by. Llama 3 scales the low frequencies, and interpolates the middle ones.
    fn compute_divisors(&self, theta: f64, head_size: usize) -> Vec<f32> {
        let compute_divisor = |index: usize| {
            let wavelength = TAU * theta.powf(index as f64 / head_size as f64);
            let period_count = self.original_max_position_embeddings / wavelength;
            let band_width = self.high_freq_factor - self.low_freq_factor;
            let unscaled_fraction = ((period_count - self.low_freq_factor) / band_width).clamp(0.0, 1.0);
            (1.0 / (unscaled_fraction + (1.0 - unscaled_fraction) / self.factor)) as f32
        };
        (0..head_size).step_by(2).map(compute_divisor).collect()
    }
}
