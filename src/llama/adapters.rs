//! LoRA adapters. ggml multiplies their low-rank matrices, and adds the result to the output of our kernels.

use std::ptr::NonNull;

use llama_cpp_sys_2::*;

use super::{Model, file, log, shim};
use crate::backend::{Adapter, BackendError};

struct LoadedAdapter {
    raw: NonNull<llama_adapter_lora>,
    scale: f32,
    fingerprint: u64,
}

/// The owner must also own the model, and drop the adapters first.
#[derive(Default)]
pub struct Adapters(Vec<LoadedAdapter>);

// SAFETY: llama.cpp only reads a loaded adapter.
unsafe impl Send for Adapters {}
// SAFETY: as above.
unsafe impl Sync for Adapters {}

impl Adapters {
    pub fn load(model: &Model, adapters: &[Adapter]) -> Result<Self, BackendError> {
        let load_adapter = |Adapter { path, scaled }: &Adapter| {
            let to_error = |cause| BackendError::Adapter { path: path.clone(), cause };
            let (c_path, fingerprint) = file::inspect_file(path).map_err(|error| to_error(error.to_string()))?;
            let raw = log::capture_error_log(|| {
                // SAFETY: the model is alive, and the path outlives the call.
                NonNull::new(unsafe { shim::tramline_load_adapter(model.as_ptr(), c_path.as_ptr()) })
            });
            Ok(LoadedAdapter { raw: raw.map_err(to_error)?, scale: *scaled, fingerprint })
        };
        adapters.iter().map(load_adapter).collect::<Result<_, _>>().map(Self)
    }

    pub fn get_fingerprints(&self) -> Vec<(u64, f32)> {
        self.0.iter().map(|adapter| (adapter.fingerprint, adapter.scale)).collect()
    }

    /// # Safety
    /// The context is alive and idle, and is freed or has other adapters applied before `self` is dropped.
    pub unsafe fn apply_to_context(&self, context: *mut llama_context) {
        let (mut pointers, mut scales): (Vec<_>, Vec<_>) =
            self.0.iter().map(|adapter| (adapter.raw.as_ptr(), adapter.scale)).unzip();
        // SAFETY: guaranteed by the caller. llama.cpp copies the two lists.
        unsafe { llama_set_adapters_lora(context, pointers.as_mut_ptr(), pointers.len(), scales.as_mut_ptr()) };
    }
}

impl Drop for LoadedAdapter {
    fn drop(&mut self) {
        // SAFETY: no context points to it any more, and its model is alive.
        unsafe { llama_adapter_lora_free(self.raw.as_ptr()) }
    }
}
