//! Small vision projectors with random weights.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;
use tramline::llama::gguf::{GgufWriter, Tensor, TensorType};

use super::Random;

const HIDDEN_SIZE: usize = 64;
const PATCH_SIZE: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ProjectorKind {
    /// Any resolution, at one token per 4x4 pixels, with M-RoPE positions if the model has them.
    Qwen2Vl,
    /// 256 tokens that attend to each other.
    Gemma3,
}

/// `embedding_size` is the language model's.
pub fn write_projector(kind: ProjectorKind, embedding_size: usize, directory: &Path) -> io::Result<PathBuf> {
    let mut writer = GgufWriter::default();
    let projector_type = if kind == ProjectorKind::Gemma3 { "gemma3" } else { "qwen2vl_merger" };
    writer.set_json_metadata("general.", &json!({ "architecture": "clip" }))?;
    writer.set_json_metadata("clip.", &json!({ "projector_type": projector_type, "has_vision_encoder": true }))?;
    let metadata = json!({
        "block_count": 1, "embedding_length": HIDDEN_SIZE, "feed_forward_length": 96, "projection_dim": embedding_size,
        "attention.head_count": 2, "attention.layer_norm_epsilon": 1e-6, "image_size": 64, "patch_size": PATCH_SIZE,
        "projector.scale_factor": 2, "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5],
    });
    writer.set_json_metadata("clip.vision.", &metadata)?;

    // Each has its name, its row count and its column count.
    let mut modules = vec![("v.blk.0.ffn_up", 96, HIDDEN_SIZE), ("v.blk.0.ffn_down", HIDDEN_SIZE, 96)];
    modules.extend(
        ["v.blk.0.attn_q", "v.blk.0.attn_k", "v.blk.0.attn_v", "v.blk.0.attn_out"]
            .map(|name| (name, HIDDEN_SIZE, HIDDEN_SIZE)),
    );
    let mut tensors =
        vec![("v.patch_embd.weight".to_owned(), HIDDEN_SIZE * 3 * PATCH_SIZE, PATCH_SIZE, TensorType::F16)];
    match kind {
        ProjectorKind::Qwen2Vl => {
            modules.extend([("mm.0", 128, 4 * HIDDEN_SIZE), ("mm.2", embedding_size, 128)]);
            tensors.push(("v.patch_embd.weight.1".into(), HIDDEN_SIZE * 3 * PATCH_SIZE, PATCH_SIZE, TensorType::F16));
        }
        // The graph transposes the projection, so it must not be packed.
        ProjectorKind::Gemma3 => tensors.extend([
            ("mm.input_projection.weight".into(), HIDDEN_SIZE, embedding_size, TensorType::F16),
            ("mm.soft_emb_norm.weight".into(), 1, HIDDEN_SIZE, TensorType::F32),
        ]),
    }
    for (name, row_count, column_count) in modules {
        tensors.push((format!("{name}.weight"), row_count, column_count, TensorType::F16));
        tensors.push((format!("{name}.bias"), 1, row_count, TensorType::F32));
    }
    for (name, row_count, column_count, tensor_type) in tensors.iter().cloned() {
        let outer_shape = if column_count == PATCH_SIZE { [3, HIDDEN_SIZE] } else { [1, 1] };
        writer.add_stacked_tensor(Tensor { name, row_count, column_count, tensor_type }, outer_shape)?;
    }
    let (path, mut random) = (directory.join("mmproj.gguf"), Random::new(7));
    writer.write::<io::Error>(File::create(&path)?, |index, _, row| {
        let (mean, amplitude) =
            if tensors[index].0.contains("norm") { (1.0, 0.2) } else { (0.0, 1.5 / (row.len() as f32).sqrt()) };
        row.fill_with(|| mean + amplitude * random.next_signed());
        Ok(())
    })?;
    Ok(path)
}
