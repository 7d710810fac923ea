//! The description of one GGUF file in terms of a checkpoint, which each architecture builds from tables.

use serde_json::{Map, Value};

/// The parameters of one module, with its row and column counts.
#[derive(Clone, Copy)]
pub enum Module {
    RmsNorm(usize),
    LayerNorm(usize),
    Matrix(usize, usize),
    /// A matrix with a bias.
    Linear(usize, usize),
    /// A matrix whose output gets RoPE, with its head size.
    RopeMatrix(usize, usize, usize),
    /// A matrix that is added to the hidden state, and so stays in F32.
    Table(usize, usize),
    /// A convolution over RGB with a bias: the output channel count and the kernel size.
    PatchEmbedding(usize, usize),
}

/// A module's name in the checkpoint and in GGUF.
pub type ModuleRow = (&'static str, &'static str, Module);

pub struct TensorMapping {
    pub source_name: String,
    pub gguf_name: String,
    /// As in the checkpoint, with the columns last.
    pub shape: Vec<usize>,
    pub is_quantizable: bool,
    rope_head_size: Option<usize>,
}

impl TensorMapping {
    /// ggml's RoPE pairs adjacent rows, and a checkpoint's pairs the two halves of each head.
    pub fn get_source_row(&self, row: usize) -> usize {
        let Some(head_size) = self.rope_head_size else { return row };
        let offset = row % head_size;
        row - offset + offset / 2 + offset % 2 * (head_size / 2)
    }
}

#[derive(Default)]
pub struct FileMapping {
    /// An integer is written as U32, another number as F32, and an array as F32s.
    pub metadata: Map<String, Value>,
    pub tensors: Vec<TensorMapping>,
    /// Vectors that are derived from the config, by GGUF name.
    pub computed_tensors: Vec<(&'static str, Vec<f32>)>,
}

impl FileMapping {
    pub fn add_metadata(&mut self, key_prefix: &str, fields: Value) {
        let fields = fields.as_object().into_iter().flatten();
        self.metadata.extend(fields.map(|(key, value)| (format!("{key_prefix}{key}"), value.clone())));
    }

    pub fn add_modules(&mut self, source_prefix: &str, gguf_prefix: &str, rows: &[ModuleRow]) {
        for &(source_name, gguf_name, module) in rows {
            let (shape, has_bias) = match module {
                Module::RmsNorm(size) => (vec![size], false),
                Module::LayerNorm(size) => (vec![size], true),
                Module::Linear(rows, columns) => (vec![rows, columns], true),
                Module::Matrix(rows, columns) | Module::RopeMatrix(rows, columns, _) | Module::Table(rows, columns) => {
                    (vec![rows, columns], false)
                }
                Module::PatchEmbedding(channel_count, size) => (vec![channel_count, 3, size, size], true),
            };
            let create_mapping = |suffix, shape: Vec<usize>| TensorMapping {
                source_name: format!("{source_prefix}{source_name}.{suffix}"),
                gguf_name: format!("{gguf_prefix}{gguf_name}.{suffix}"),
                is_quantizable: shape.len() > 1 && !matches!(module, Module::Table(..)),
                rope_head_size: if let Module::RopeMatrix(.., head_size) = module { Some(head_size) } else { None },
                shape,
            };
            let bias = has_bias.then(|| create_mapping("bias", shape[..1].into()));
            self.tensors.extend([create_mapping("weight", shape)].into_iter().chain(bias));
        }
    }

    /// Each prefix is followed by the layer's index.
    pub fn add_layers(&mut self, source_prefix: &str, gguf_prefix: &str, layer_count: usize, rows: &[ModuleRow]) {
        for index in 0..layer_count {
            self.add_modules(&format!("{source_prefix}.{index}."), &format!("{gguf_prefix}.{index}."), rows);
        }
    }
}
