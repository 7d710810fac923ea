//! Queries that require no loaded model.

use napi::bindgen_prelude::*;
use napi_derive::napi;
use serde_json::json;

use super::task::{BlockingTask, spawn_blocking};
use crate::llama::{self, info, log};

#[napi]
pub fn get_devices() -> AsyncTask<BlockingTask<String>> {
    spawn_blocking(|| Ok(info::get_devices().to_string()))
}

#[napi]
pub fn read_file_metadata(path: String) -> AsyncTask<BlockingTask<String>> {
    spawn_blocking(move || Ok(info::read_file_metadata(path.as_ref())?.to_string()))
}

#[napi]
pub fn estimate_memory(request_json: String) -> AsyncTask<BlockingTask<String>> {
    spawn_blocking(move || crate::host::estimate_memory(&request_json))
}

#[napi]
pub fn get_llama_version() -> String {
    info::get_version()
}

#[napi]
pub fn get_cpu_builds() -> Vec<&'static str> {
    llama::get_cpu_builds()
}

#[napi]
pub fn get_no_gpu_reason() -> Option<String> {
    llama::get_no_gpu_reason()
}

#[napi]
pub fn take_log(is_enabled: bool) -> String {
    json!(log::take_lines(is_enabled)).to_string()
}
