//! Writes the GGUF files of a checkpoint.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde_json::json;

use super::architectures::{ModelMapping, map_model};
use super::mapping::{FileMapping, TensorMapping};
use super::shards::{self, SourceTensor};
use super::tokenizer::Tokenizer;
use super::{ConvertError, Quant};
use crate::llama::gguf::{GgufWriter, Tensor, TensorType};

/// ggml's `GGML_QNT_VERSION`.
const QUANTIZATION_VERSION: u32 = 2;
/// The first pass's part of the progress, where llama.cpp's quantizer runs after it.
const FIRST_PASS_FRACTION: f32 = 0.3;

type SourceTensors = BTreeMap<String, SourceTensor>;

/// A model directory whose config and tokenizer are supported.
pub struct Checkpoint {
    directory: PathBuf,
    mapping: ModelMapping,
    tokenizer: Tokenizer,
    weight_files: Vec<String>,
}

impl Checkpoint {
    /// Reads only the small files, so a model can be refused before its weights are fetched.
    pub fn open(directory: &Path) -> Result<Self, ConvertError> {
        let mapping = map_model(directory)?;
        let tokenizer = Tokenizer::read(directory, mapping.vocabulary_size, &mapping.eos_token_ids)?;
        let weight_files = shards::list_weight_files(directory)?;
        Ok(Self { directory: directory.into(), mapping, tokenizer, weight_files })
    }

    /// The files that `convert` needs in the directory.
    pub fn get_weight_files(&self) -> &[String] {
        &self.weight_files
    }

    pub fn get_default_quant(&self) -> Quant {
        self.mapping.default_quant
    }

    pub fn has_projector(&self) -> bool {
        self.mapping.projector.is_some()
    }

    /// Writes each file atomically, and the model last. The paths are in one directory, and `projector_path` is used
    /// only with a projector. `on_progress` gets the fraction converted, and returns false to abort.
    pub fn convert(
        &self,
        name: &str,
        quant: Quant,
        [model_path, projector_path]: [&Path; 2],
        on_progress: impl Fn(f32) -> bool,
    ) -> Result<(), ConvertError> {
        let report = |fraction| if on_progress(fraction) { Ok(()) } else { Err(ConvertError::Aborted) };
        let (ModelMapping { model, projector, .. }, sources) = (&self.mapping, self.open_tensors()?);
        let scratch = tempfile::Builder::new().suffix(".partial").tempdir_in(model_path.with_file_name(""))?;
        let [first_path, second_path] = ["first.gguf", "second.gguf"].map(|name| scratch.path().join(name));
        let first_quant = quant.get_first_pass();
        let weight_count: usize = self.iter_mappings().map(|mapping| mapping.shape.iter().product::<usize>()).sum();
        let (written_count, max_fraction) =
            (Cell::new(0), if first_quant == quant { 1.0 } else { FIRST_PASS_FRACTION });
        let report_row = |column_count| {
            written_count.set(written_count.get() + column_count);
            report(max_fraction * (written_count.get() as f32 / weight_count as f32).min(1.0))
        };

        if let Some(projector) = projector {
            // A vision encoder loses much accuracy below 8 bits.
            let quant = if quant == Quant::F16 { quant } else { Quant::Q8_0 };
            write_tensors(
                create_writer(projector, None, name, quant)?,
                projector,
                &sources,
                quant,
                &first_path,
                report_row,
            )?;
            persist_file(&first_path, projector_path)?;
        }
        let writer = create_writer(model, Some(&self.tokenizer), name, first_quant)?;
        write_tensors(writer, model, &sources, first_quant, &first_path, report_row)?;
        if first_quant != quant {
            quant.quantize_file(&first_path, &second_path)?;
        }
        report(1.0)?;
        persist_file(if first_quant == quant { &first_path } else { &second_path }, model_path)
    }

    fn iter_mappings(&self) -> impl Iterator<Item = &TensorMapping> {
        self.mapping.projector.iter().chain([&self.mapping.model]).flat_map(|file| &file.tensors)
    }

    /// The source of each mapping. A missing or an extra tensor is an error.
    fn open_tensors(&self) -> Result<SourceTensors, ConvertError> {
        let mut tensors = shards::open(&self.directory, &self.weight_files)?;
        let take_source = |TensorMapping { source_name, shape, .. }: &TensorMapping| {
            let problem = format!("it has no tensor {source_name} of shape {shape:?}");
            let tensor = tensors.remove(source_name).filter(|tensor| tensor.shape == *shape);
            let tensor = tensor.ok_or_else(|| ConvertError::create_invalid(&self.directory, problem))?;
            tensor.check_type(source_name).map(|()| (source_name.clone(), tensor))
        };
        let sources = self.iter_mappings().map(take_source).collect::<Result<_, _>>()?;
        match tensors.keys().find(|name| !self.mapping.unused_tensors.iter().any(|part| name.contains(part))) {
            Some(name) => Err(ConvertError::Unsupported(format!("its tensor {name} is not part of the architecture"))),
            None => Ok(sources),
        }
    }
}

fn create_writer(
    file: &FileMapping,
    tokenizer: Option<&Tokenizer>,
    name: &str,
    quant: Quant,
) -> Result<GgufWriter, ConvertError> {
    let mut writer = GgufWriter::default();
    writer.set_json_metadata("", &file.metadata.clone().into())?;
    tokenizer.map_or(Ok(()), |tokenizer| tokenizer.write_metadata(&mut writer))?;
    let general =
        json!({ "name": name, "file_type": quant.get_file_type(), "quantization_version": QUANTIZATION_VERSION });
    writer.set_json_metadata("general.", &general)?;
    Ok(writer)
}

/// `quant` is Q8_0 or F16. `on_row` gets each row's length.
fn write_tensors(
    mut writer: GgufWriter,
    file: &FileMapping,
    sources: &SourceTensors,
    quant: Quant,
    path: &Path,
    on_row: impl Fn(usize) -> Result<(), ConvertError>,
) -> Result<(), ConvertError> {
    for TensorMapping { gguf_name, shape, is_quantizable, .. } in &file.tensors {
        let (&column_count, outer_shape) = shape.split_last().expect("a tensor has a dimension");
        let tensor_type = match outer_shape {
            _ if !is_quantizable => TensorType::F32,
            [_] if quant == Quant::Q8_0 && TensorType::Q8_0.supports_column_count(column_count) => TensorType::Q8_0,
            _ => TensorType::F16,
        };
        let tensor =
            Tensor { name: gguf_name.clone(), row_count: outer_shape.iter().product(), column_count, tensor_type };
        writer.add_stacked_tensor(
            tensor,
            if let [batch_count, matrix_count, _] = *outer_shape { [matrix_count, batch_count] } else { [1, 1] },
        )?;
    }
    for (name, values) in &file.computed_tensors {
        writer.add_tensor(Tensor {
            name: (*name).into(),
            row_count: 1,
            column_count: values.len(),
            tensor_type: TensorType::F32,
        })?;
    }
    writer.write(File::create(path)?, |index, row, weights| {
        match file.tensors.get(index) {
            Some(mapping) => sources[&mapping.source_name].read_row(mapping.get_source_row(row), weights)?,
            None => weights.copy_from_slice(&file.computed_tensors[index - file.tensors.len()].1),
        }
        on_row(weights.len())
    })
}

fn persist_file(temporary_path: &Path, path: &Path) -> Result<(), ConvertError> {
    File::options().write(true).open(temporary_path)?.sync_all()?;
    Ok(fs::rename(temporary_path, path)?)
}
