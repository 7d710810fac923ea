//! Idefics3, which SmolVLM is: a Llama decoder, and a SigLIP encoder with a linear projection.

use std::path::Path;

use serde_json::json;

use super::ModelMapping;
use super::llama::{check_decoder_settings, map_decoder};
use crate::llama::convert::ConvertError;
use crate::llama::convert::config::{Config, TransformerSizes};
use crate::llama::convert::mapping::{FileMapping, Module::*};

/// Pillow's constant.
const LANCZOS_RESAMPLING: u32 = 1;

pub fn map_idefics3(mut config: Config, directory: &Path) -> Result<ModelMapping, ConvertError> {
    let mut text_config = config.take_section("text_config")?;
    text_config.ignore_keys(&["architectures", "perceiver_config", "pixel_shuffle_factor", "tie_word_embeddings"]);
    text_config.set_default("tie_word_embeddings", config.take::<Option<bool>>("tie_word_embeddings")?);
    let mut mapping = map_decoder(&mut text_config, "llama", "model.text_model.")?;
    check_decoder_settings(
        &text_config,
        json!({ "model_type": "llama", "qk_layer_norms": false, "use_resampler": false }),
    )?;

    let text_size = mapping.model.metadata["llama.embedding_length"].as_u64().unwrap_or(0) as usize;
    let (vision_config, scale_factor) =
        (config.take_section("vision_config")?, config.take_size_or("scale_factor", 2)?);
    mapping.projector = Some(map_projector(vision_config, directory, scale_factor, text_size)?);
    config.ignore_keys(&["image_seq_len", "image_token_id", "vocab_size"]);
    config.check_remaining(&json!({ "architectures": ["Idefics3ForConditionalGeneration"] })).map(|()| mapping)
}

/// A block of `scale_factor` by `scale_factor` patches becomes one embedding of `text_size` floats.
fn map_projector(
    mut config: Config,
    directory: &Path,
    scale_factor: usize,
    text_size: usize,
) -> Result<FileMapping, ConvertError> {
    let TransformerSizes { hidden_size, feed_forward_size, layer_count, head_count } =
        config.take_transformer_sizes()?;
    let (image_size, patch_size) = (config.take_size("image_size")?, config.take_size("patch_size")?);
    let mut preprocessor = Config::read(directory, "preprocessor_config.json")?;

    let mut projector = FileMapping::default();
    projector.add_metadata("general.", json!({ "architecture": "clip" }));
    projector
        .add_metadata("clip.", json!({ "projector_type": "idefics3", "has_vision_encoder": true, "use_gelu": true }));
    let metadata = json!({
        "block_count": layer_count,
        "embedding_length": hidden_size,
        "feed_forward_length": feed_forward_size,
        "projection_dim": text_size,
        "attention.head_count": head_count,
        "attention.layer_norm_epsilon": config.take::<Option<f64>>("layer_norm_eps")?.unwrap_or(1e-6),
        "image_size": image_size,
        "patch_size": patch_size,
        "projector.scale_factor": scale_factor,
        "preproc_image_size": preprocessor.take_section("size")?.take_size("longest_edge")?,
        "image_mean": preprocessor.take::<[f32; 3]>("image_mean")?,
        "image_std": preprocessor.take::<[f32; 3]>("image_std")?,
    });
    projector.add_metadata("clip.vision.", metadata);
    config.ignore_keys(&["max_image_size", "model_type", "size", "tie_word_embeddings", "use_base_siglip"]);
    config.check_remaining(&json!({ "hidden_act": "gelu_pytorch_tanh", "num_channels": 3 }))?;
    preprocessor.ignore_keys(&["do_convert_rgb", "do_pad", "image_processor_type", "processor_class"]);
    preprocessor.check_remaining(&json!({
        "do_image_splitting": true,
        "do_normalize": true,
        "do_rescale": true,
        "do_resize": true,
        "max_image_size": { "longest_edge": image_size },
        "resample": LANCZOS_RESAMPLING,
        "rescale_factor": 1.0 / 255.0,
    }))?;

    let modules = [
        ("embeddings.patch_embedding", "patch_embd", PatchEmbedding(hidden_size, patch_size)),
        ("embeddings.position_embedding", "position_embd", Table((image_size / patch_size).pow(2), hidden_size)),
        ("post_layernorm", "post_ln", LayerNorm(hidden_size)),
    ];
    let layer = [
        ("layer_norm1", "ln1", LayerNorm(hidden_size)),
        ("self_attn.q_proj", "attn_q", Linear(hidden_size, hidden_size)),
        ("self_attn.k_proj", "attn_k", Linear(hidden_size, hidden_size)),
        ("self_attn.v_proj", "attn_v", Linear(hidden_size, hidden_size)),
        ("self_attn.out_proj", "attn_out", Linear(hidden_size, hidden_size)),
        ("layer_norm2", "ln2", LayerNorm(hidden_size)),
        ("mlp.fc1", "ffn_up", Linear(feed_forward_size, hidden_size)),
        ("mlp.fc2", "ffn_down", Linear(hidden_size, feed_forward_size)),
    ];
    let projection = ("modality_projection.proj", "fc", Matrix(text_size, hidden_size * scale_factor.pow(2)));
    projector.add_modules("model.vision_model.", "v.", &modules);
    projector.add_layers("model.vision_model.encoder.layers", "v.blk", layer_count, &layer);
    projector.add_modules("model.connector.", "mm.model.", &[projection]);
    Ok(projector)
}
