//! Metadata of the build, the devices, a model and a GGUF file, in llama.node's formats.

use std::path::Path;
use std::ptr::NonNull;

use llama_cpp_sys_2::*;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::placement::Device;
use super::strings::{copy_c_string, read_formatted_string};
use super::{LlamaError, Model, file, log, shim};
use crate::kernels::InstructionSet;

/// Omitted from the metadata, because each has one element per token.
const VOCABULARY_KEYS: [&str; 4] =
    ["tokenizer.ggml.tokens", "tokenizer.ggml.token_type", "tokenizer.ggml.merges", "tokenizer.ggml.scores"];

pub fn get_version() -> String {
    // SAFETY: it is a constant string.
    unsafe { copy_c_string(llama_version()) }.unwrap_or_default()
}

pub fn get_devices() -> Value {
    let describe_device = |device: Device| {
        // SAFETY: a device's registry entry is static.
        let backend = unsafe { copy_c_string(ggml_backend_reg_name(ggml_backend_dev_backend_reg(device.raw))) };
        json!({ "backend": backend, "type": device.kind, "deviceName": device.name, "maxMemorySize": device.total_memory })
    };
    Device::list_all().into_iter().map(describe_device).collect()
}

/// A GGUF file's metadata, with every value as text. No tensor is read.
pub fn read_file_metadata(path: &Path) -> Result<Value, LlamaError> {
    super::init();
    let (c_path, _) =
        file::inspect_file(path).map_err(|source| LlamaError::Unreadable { path: path.into(), source })?;
    // SAFETY: the path outlives the call.
    let gguf = log::capture_error_log(|| NonNull::new(unsafe { shim::tramline_read_gguf(c_path.as_ptr()) }));
    let gguf = gguf.map_err(|cause| LlamaError::Invalid { path: path.into(), cause })?.as_ptr();
    // SAFETY: the context is alive until it is freed here, and each index is below its count.
    unsafe {
        let mut fields = json!({
            "version": gguf_get_version(gguf),
            "alignment": gguf_get_alignment(gguf),
            "data_offset": gguf_get_data_offset(gguf),
        });
        for index in 0..gguf_get_n_kv(gguf) {
            if let Some(key) =
                copy_c_string(gguf_get_key(gguf, index)).filter(|key| !VOCABULARY_KEYS.contains(&key.as_str()))
            {
                fields[key] = json!(read_formatted_string(|buffer, capacity| shim::tramline_print_value(
                    gguf, index, buffer, capacity
                )));
            }
        }
        gguf_free(gguf);
        Ok(fields)
    }
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct ModelDescription {
    pub description: String,
    pub embedding_size: i32,
    pub parameter_count: u64,
    pub weight_bytes: u64,
    pub is_recurrent: bool,
    pub is_hybrid: bool,
    #[cfg_attr(test, ts(type = "Record<string, string>"))]
    pub metadata: Map<String, Value>,
    pub system_info: String,
    pub kernels: Option<&'static str>,
    pub devices: Vec<String>,
    pub device_reason: String,
}

impl Model {
    pub fn get_description(&self) -> ModelDescription {
        // llama.cpp builds the system info in a static string.
        static SYSTEM_INFO: std::sync::LazyLock<Option<String>> =
            // SAFETY: llama.cpp is initialized, and the initializer runs on one thread.
            std::sync::LazyLock::new(|| unsafe { copy_c_string(llama_print_system_info()) });
        let raw = self.as_ptr();
        // SAFETY: the model is alive, each index is below its count, and `read_formatted_string` passes the buffer's
        // capacity.
        unsafe {
            let read_entry = |index| {
                let key = read_formatted_string(|buffer, capacity| {
                    llama_model_meta_key_by_index(raw, index, buffer, capacity)
                })?;
                Some((
                    key,
                    read_formatted_string(|buffer, capacity| {
                        llama_model_meta_val_str_by_index(raw, index, buffer, capacity)
                    })?
                    .into(),
                ))
            };
            ModelDescription {
                description: read_formatted_string(|buffer, capacity| llama_model_desc(raw, buffer, capacity))
                    .unwrap_or_default(),
                embedding_size: llama_model_n_embd(raw),
                parameter_count: llama_model_n_params(raw),
                weight_bytes: self.get_weight_bytes(),
                is_recurrent: llama_model_is_recurrent(raw),
                is_hybrid: llama_model_is_hybrid(raw),
                metadata: (0..llama_model_meta_count(raw)).filter_map(read_entry).collect(),
                system_info: SYSTEM_INFO.clone().unwrap_or_default(),
                kernels: self.kernels.map(InstructionSet::name),
                devices: self.devices.clone(),
                device_reason: self.device_reason.clone(),
            }
        }
    }
}
