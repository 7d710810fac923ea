//! Small GGUF models with random weights, in the shapes of other families.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use llama_cpp_sys_2::*;
use tramline::llama::gguf::{GgufWriter, Metadata, Tensor, TensorType};

use super::Random;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Family {
    /// Biases, grouped-query attention, an untied output layer, and rows too short for the K-quants.
    Qwen2,
    /// A sliding window, soft caps, and tied embeddings.
    Gemma2,
    Qwen3Moe,
    /// Recurrent, without per-token snapshots.
    Mamba,
    /// The recurrent layer of Granite 4.
    Mamba2,
    /// A gated delta net, then attention with M-RoPE.
    Qwen35,
    /// A short convolution, then attention.
    Lfm2,
    /// Qwen2 with M-RoPE, which only the vision tests use.
    Qwen2Vl,
}

const LAYER_COUNT: usize = 2;
const EXPERT_COUNT: usize = 5;

/// A SentencePiece vocabulary whose size is not a multiple of any tile size.
fn set_vocabulary(writer: &mut GgufWriter) -> io::Result<usize> {
    let special = [("<unk>", 2), ("<s>", 3), ("</s>", 3)].map(|(name, token_type)| (name.to_owned(), token_type));
    let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), 6));
    let letters =
        ('a'..='z').flat_map(|letter| [letter.to_string(), format!("▁{letter}")]).chain(["▁".into(), "ab".into()]);
    let (tokens, token_types): (Vec<_>, Vec<_>) =
        special.into_iter().chain(bytes).chain(letters.map(|text| (text, 1))).unzip();
    writer.set_metadata("tokenizer.ggml.model", Metadata::Text("llama"))?;
    writer.set_metadata("tokenizer.ggml.tokens", Metadata::Texts(&tokens))?;
    writer.set_metadata("tokenizer.ggml.token_type", Metadata::I32s(&token_types))?;
    writer.set_metadata("tokenizer.ggml.scores", Metadata::F32s(&vec![0.0; tokens.len()]))?;
    Ok(tokens.len())
}

/// The name, the column count, the row count and the matrix count.
type TensorShape = (&'static str, usize, usize, usize);

fn get_attention_shapes(
    embedding_size: usize,
    head_count: usize,
    kv_head_count: usize,
    head_size: usize,
) -> Vec<TensorShape> {
    vec![
        ("attn_q.weight", embedding_size, head_count * head_size, 1),
        ("attn_k.weight", embedding_size, kv_head_count * head_size, 1),
        ("attn_v.weight", embedding_size, kv_head_count * head_size, 1),
        ("attn_output.weight", head_count * head_size, embedding_size, 1),
        ("ffn_norm.weight", embedding_size, 1, 1),
    ]
}

fn get_feed_forward_shapes(embedding_size: usize, feed_forward_size: usize) -> Vec<TensorShape> {
    vec![
        ("ffn_gate.weight", embedding_size, feed_forward_size, 1),
        ("ffn_up.weight", embedding_size, feed_forward_size, 1),
        ("ffn_down.weight", feed_forward_size, embedding_size, 1),
    ]
}

const QK_NORMS: [TensorShape; 2] = [("attn_q_norm.weight", 64, 1, 1), ("attn_k_norm.weight", 64, 1, 1)];

fn get_state_sizes(inner_size: usize, state_size: usize, head_count: usize) -> Vec<(&'static str, usize)> {
    let sizes = [("ssm.inner_size", inner_size), ("ssm.state_size", state_size), ("ssm.time_step_rank", head_count)];
    [&sizes[..], &[("ssm.conv_kernel", 4), ("ssm.group_count", 2)]].concat()
}

impl Family {
    pub const ALL: [Self; 7] =
        [Self::Qwen2, Self::Gemma2, Self::Qwen3Moe, Self::Mamba, Self::Mamba2, Self::Qwen35, Self::Lfm2];

    pub fn is_recurrent(self) -> bool {
        matches!(self, Self::Mamba | Self::Mamba2 | Self::Qwen35 | Self::Lfm2)
    }

    pub fn get_embedding_size(self) -> usize {
        self.get_shapes(0).0
    }

    /// The embedding size, the integer metadata, and the tensors of one layer.
    fn get_shapes(self, layer_index: usize) -> (usize, Vec<(&'static str, usize)>, Vec<TensorShape>) {
        let get_head_sizes = |head_count, kv_head_count, head_size, feed_forward_size| {
            let lengths = [
                ("attention.key_length", head_size),
                ("attention.value_length", head_size),
                ("feed_forward_length", feed_forward_size),
            ];
            [&lengths[..], &[("attention.head_count", head_count), ("attention.head_count_kv", kv_head_count)]].concat()
        };
        match self {
            Self::Qwen2 | Self::Qwen2Vl => {
                let biases = vec![("attn_q.bias", 480, 1, 1), ("attn_k.bias", 80, 1, 1), ("attn_v.bias", 80, 1, 1)];
                (
                    480,
                    get_head_sizes(6, 1, 80, 352),
                    [get_attention_shapes(480, 6, 1, 80), get_feed_forward_shapes(480, 352), biases].concat(),
                )
            }
            Self::Gemma2 => {
                let norms = vec![("post_attention_norm.weight", 256, 1, 1), ("post_ffw_norm.weight", 256, 1, 1)];
                let hyperparameters = [get_head_sizes(4, 2, 128, 512), vec![("attention.sliding_window", 24)]].concat();
                (
                    256,
                    hyperparameters,
                    [get_attention_shapes(256, 4, 2, 128), get_feed_forward_shapes(256, 512), norms].concat(),
                )
            }
            Self::Qwen3Moe => {
                let expert_tensors = vec![
                    ("ffn_gate_inp.weight", 256, EXPERT_COUNT, 1),
                    ("ffn_gate_exps.weight", 256, 96, EXPERT_COUNT),
                    ("ffn_up_exps.weight", 256, 96, EXPERT_COUNT),
                    ("ffn_down_exps.weight", 96, 256, EXPERT_COUNT),
                ];
                let experts =
                    vec![("expert_count", EXPERT_COUNT), ("expert_used_count", 4), ("expert_feed_forward_length", 96)];
                (
                    256,
                    [get_head_sizes(4, 2, 64, 384), experts].concat(),
                    [get_attention_shapes(256, 4, 2, 64), QK_NORMS.into(), expert_tensors].concat(),
                )
            }
            Self::Mamba => {
                let state = vec![
                    ("ssm.conv_kernel", 4),
                    ("ssm.inner_size", 512),
                    ("ssm.state_size", 16),
                    ("ssm.time_step_rank", 32),
                ];
                let tensors = vec![
                    ("ssm_in.weight", 256, 1024, 1),
                    ("ssm_conv1d.weight", 4, 512, 1),
                    ("ssm_conv1d.bias", 512, 1, 1),
                    ("ssm_x.weight", 512, 64, 1),
                    ("ssm_dt.weight", 32, 512, 1),
                    ("ssm_dt.bias", 512, 1, 1),
                    ("ssm_a", 16, 512, 1),
                    ("ssm_d", 512, 1, 1),
                    ("ssm_out.weight", 512, 256, 1),
                ];
                (256, [get_head_sizes(0, 0, 0, 0), state].concat(), tensors)
            }
            Self::Mamba2 => {
                let tensors = vec![
                    ("ssm_in.weight", 256, 512 + 640 + 8, 1),
                    ("ssm_conv1d.weight", 4, 640, 1),
                    ("ssm_conv1d.bias", 640, 1, 1),
                    ("ssm_dt.bias", 8, 1, 1),
                    ("ssm_a", 1, 8, 1),
                    ("ssm_d", 1, 8, 1),
                    ("ssm_norm.weight", 256, 2, 1),
                    ("ssm_out.weight", 512, 256, 1),
                ];
                (256, [get_head_sizes(0, 0, 0, 0), get_state_sizes(512, 32, 8)].concat(), tensors)
            }
            Self::Qwen35 => {
                let mixer = match layer_index {
                    0 => vec![
                        ("attn_qkv.weight", 256, 2 * 2 * 64 + 256, 1),
                        ("attn_gate.weight", 256, 256, 1),
                        ("ssm_conv1d.weight", 4, 512, 1),
                        ("ssm_dt.bias", 4, 1, 1),
                        ("ssm_a", 4, 1, 1),
                        ("ssm_beta.weight", 256, 4, 1),
                        ("ssm_alpha.weight", 256, 4, 1),
                        ("ssm_norm.weight", 64, 1, 1),
                        ("ssm_out.weight", 256, 256, 1),
                    ],
                    // The query projection also yields a gate.
                    _ => [&[("attn_q.weight", 256, 512, 1)], &get_attention_shapes(256, 4, 2, 64)[1..4], &QK_NORMS]
                        .concat(),
                };
                let hyperparameters =
                    [get_head_sizes(4, 2, 64, 256), get_state_sizes(256, 64, 4), vec![("full_attention_interval", 2)]];
                let norm = vec![("post_attention_norm.weight", 256, 1, 1)];
                (256, hyperparameters.concat(), [mixer, norm, get_feed_forward_shapes(256, 256)].concat())
            }
            Self::Lfm2 => {
                let mixer = match layer_index {
                    0 => vec![
                        ("shortconv.conv.weight", 3, 256, 1),
                        ("shortconv.in_proj.weight", 256, 768, 1),
                        ("shortconv.out_proj.weight", 256, 256, 1),
                        ("ffn_norm.weight", 256, 1, 1),
                    ],
                    _ => [&get_attention_shapes(256, 4, 2, 64)[..], &QK_NORMS].concat(),
                };
                let hyperparameters = [get_head_sizes(4, 2, 64, 256), vec![("shortconv.l_cache", 3)]].concat();
                (256, hyperparameters, [mixer, get_feed_forward_shapes(256, 256)].concat())
            }
        }
    }

    /// Writes the model in 32-bit floats.
    pub fn write(self, directory: &Path) -> io::Result<PathBuf> {
        let (name, (embedding_size, hyperparameters, _)) = (format!("{self:?}").to_lowercase(), self.get_shapes(0));
        let mut writer = GgufWriter::default();
        let token_count = set_vocabulary(&mut writer)?;
        writer.set_metadata("general.architecture", Metadata::Text(&name))?;
        writer.set_metadata(&format!("{name}.attention.layer_norm_rms_epsilon"), Metadata::F32(1e-5))?;
        for (key, value) in
            [("block_count", LAYER_COUNT), ("context_length", 512), ("embedding_length", embedding_size)]
                .into_iter()
                .chain(hyperparameters)
        {
            writer.set_metadata(&format!("{name}.{key}"), Metadata::U32(value as u32))?;
        }

        match self {
            Self::Qwen35 => writer.set_metadata("qwen35.rope.dimension_sections", Metadata::I32s(&[11, 11, 10, 0]))?,
            Self::Qwen2Vl => writer.set_metadata("qwen2vl.rope.dimension_sections", Metadata::I32s(&[8, 16, 16, 0]))?,
            // A layer without key heads is a convolution.
            Self::Lfm2 => writer.set_metadata("lfm2.attention.head_count_kv", Metadata::I32s(&[0, 2]))?,
            _ => {}
        }

        let output_norm = if self == Self::Lfm2 { "token_embd_norm.weight" } else { "output_norm.weight" };
        let mut global_tensors =
            vec![("token_embd.weight", embedding_size, token_count, 1), (output_norm, embedding_size, 1, 1)];
        global_tensors.extend((self == Self::Qwen2).then_some(("output.weight", embedding_size, token_count, 1)));
        let get_layer =
            |index| self.get_shapes(index).2.into_iter().chain([("attn_norm.weight", embedding_size, 1, 1)]);
        let layers =
            (0..LAYER_COUNT).flat_map(|index| get_layer(index).map(move |shape| (format!("blk.{index}."), shape)));
        let tensors: Vec<_> = global_tensors.into_iter().map(|shape| (String::new(), shape)).chain(layers).collect();
        for &(ref prefix, (name, column_count, row_count, matrix_count)) in &tensors {
            writer.add_stacked_tensor(
                Tensor {
                    name: format!("{prefix}{name}"),
                    row_count: row_count * matrix_count,
                    column_count,
                    tensor_type: TensorType::F32,
                },
                [matrix_count, 1],
            )?;
        }

        let (path, mut random) = (directory.join(format!("{name}.gguf")), Random::new(self as u64));
        writer.write::<io::Error>(File::create(&path)?, |index, _, row| {
            let (mean, amplitude) = match tensors[index].1 {
                (name, ..) if name.contains("norm") => (1.0, 0.2),
                // A slow decay, so that a wrong state changes the logits many tokens later.
                ("ssm_a", ..) if self != Self::Mamba => (-0.1, 0.05),
                ("ssm_a", ..) => (-1.0, 0.5),
                (_, column_count, ..) => (0.0, 2.5 / (column_count as f32).sqrt()),
            };
            row.fill_with(|| mean + amplitude * random.next_signed());
            Ok(())
        })?;
        Ok(path)
    }
}

/// A LoRA adapter of rank 4 for every matrix of the first layer.
pub fn write_adapter(family: Family, directory: &Path) -> io::Result<PathBuf> {
    let mut writer = GgufWriter::default();
    writer.set_metadata("general.type", Metadata::Text("adapter"))?;
    writer.set_metadata("general.architecture", Metadata::Text(&format!("{family:?}").to_lowercase()))?;
    writer.set_metadata("adapter.type", Metadata::Text("lora"))?;
    writer.set_metadata("adapter.lora.alpha", Metadata::F32(4.0))?;
    for (name, column_count, row_count, _) in family.get_shapes(0).2.into_iter().filter(|shape| shape.2 > 1) {
        writer.add_tensor(Tensor {
            name: format!("blk.0.{name}.lora_a"),
            row_count: 4,
            column_count,
            tensor_type: TensorType::F16,
        })?;
        writer.add_tensor(Tensor {
            name: format!("blk.0.{name}.lora_b"),
            row_count,
            column_count: 4,
            tensor_type: TensorType::F16,
        })?;
    }
    let (path, mut random) = (directory.join("adapter.gguf"), Random::new(5));
    writer.write::<io::Error>(File::create(&path)?, |_, _, row| {
        row.fill_with(|| 0.3 * random.next_signed());
        Ok(())
    })?;
    Ok(path)
}

/// Rewrites a model with llama.cpp's quantizer. `LLAMA_FTYPE_ALL_F32` keeps every weight's value.
pub fn requantize(source_path: &Path, output_path: &Path, file_type: llama_ftype) {
    requantize_with_output_type(source_path, output_path, file_type, GGML_TYPE_COUNT);
}

/// `GGML_TYPE_COUNT` leaves the type of the output layer to the quantizer.
pub fn requantize_with_output_type(
    source_path: &Path,
    output_path: &Path,
    file_type: llama_ftype,
    output_tensor_type: ggml_type,
) {
    tramline::llama::init();
    let [source_path, output_path] =
        [source_path, output_path].map(|path| CString::new(path.to_str().unwrap()).unwrap());
    // SAFETY: the paths and the parameters outlive the call.
    let status = unsafe {
        let params = llama_model_quantize_params {
            ftype: file_type,
            allow_requantize: true,
            output_tensor_type,
            ..llama_model_quantize_default_params()
        };
        llama_model_quantize(source_path.as_ptr(), output_path.as_ptr(), &params)
    };
    assert_eq!(status, 0);
}
