//! Reads safetensors files a row at a time, so that memory does not grow with the model.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::ConvertError;
use super::text_files::read_json;

/// The safetensors format's limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub fn list_weight_files(directory: &Path) -> Result<Vec<String>, ConvertError> {
    let path = directory.join("model.safetensors.index.json");
    let Some(Index { weight_map }) = read_json(&path)? else { return Ok(vec!["model.safetensors".into()]) };
    let names: BTreeSet<_> = weight_map.into_values().collect();
    match names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
        Some(name) => Err(ConvertError::create_invalid(&path, format!("{name} is not a file in the same directory"))),
        None => Ok(names.into_iter().collect()),
    }
}

struct Shard {
    path: PathBuf,
    file: File,
}

pub struct SourceTensor {
    pub shape: Vec<usize>,
    shard: Rc<Shard>,
    start: u64,
    dtype: Dtype,
}

/// The tensors of all the files, by name.
pub fn open(directory: &Path, names: &[String]) -> Result<BTreeMap<String, SourceTensor>, ConvertError> {
    let mut tensors = BTreeMap::new();
    for path in names.iter().map(|name| directory.join(name)) {
        let (file, data_start, header) =
            read_header(&path).map_err(|error| ConvertError::create_invalid(&path, error))?;
        let shard = Rc::new(Shard { path, file });
        for (name, info) in header.tensors() {
            let start = data_start + info.data_offsets.0 as u64;
            tensors.insert(
                name,
                SourceTensor { shape: info.shape.clone(), shard: shard.clone(), start, dtype: info.dtype },
            );
        }
    }
    Ok(tensors)
}

fn read_header(path: &Path) -> Result<(File, u64, Metadata), Box<dyn Error>> {
    let mut file = File::open(path)?;
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let mut json = Vec::new();
    (&file).take(u64::from_le_bytes(length).min(MAX_HEADER_BYTES)).read_to_end(&mut json)?;
    let header: Metadata = serde_json::from_slice(&json)?;
    let data_start = file.stream_position()?;
    if file.metadata()?.len() - data_start != header.data_len() as u64 {
        return Err("its size differs from the size in its header".into());
    }
    Ok((file, data_start, header))
}

impl SourceTensor {
    pub fn check_type(&self, name: &str) -> Result<(), ConvertError> {
        match self.dtype {
            Dtype::F32 | Dtype::F16 | Dtype::BF16 => Ok(()),
            dtype => Err(ConvertError::Unsupported(format!("its tensor {name} is stored as {dtype:?}"))),
        }
    }

    /// Call `check_type` first.
    pub fn read_row(&self, row: usize, weights: &mut [f32]) -> Result<(), ConvertError> {
        let Shard { path, file } = &*self.shard;
        let mut file = file;
        let mut bytes = vec![0; weights.len() * self.dtype.bitsize() / 8];
        file.seek(SeekFrom::Start(self.start + row as u64 * bytes.len() as u64))
            .and_then(|_| file.read_exact(&mut bytes))
            .map_err(|error| ConvertError::create_invalid(path, error))?;

        match self.dtype {
            Dtype::BF16 => decode(&bytes, weights, |raw| bf16::from_le_bytes(raw).to_f32()),
            Dtype::F16 => decode(&bytes, weights, |raw| f16::from_le_bytes(raw).to_f32()),
            _ => decode(&bytes, weights, f32::from_le_bytes),
        }
        if !weights.iter().all(|weight| weight.is_finite()) {
            return Err(ConvertError::create_invalid(path, "it has a weight that is not a finite number"));
        }
        Ok(())
    }
}

fn decode<const SIZE: usize>(bytes: &[u8], weights: &mut [f32], to_f32: impl Fn([u8; SIZE]) -> f32) {
    for (weight, raw) in weights.iter_mut().zip(bytes.as_chunks().0) {
        *weight = to_f32(*raw);
    }
}
