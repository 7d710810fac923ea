//! Enumerates llama.cpp's devices, and selects those that a model is offloaded to.

use std::sync::OnceLock;

use llama_cpp_sys_2::*;

use super::strings::copy_c_string;
use super::{LlamaError, ModelOptions};

/// The GPU backend that llama.cpp was built with, or an empty string.
const GPU_BACKEND: &str = env!("TRAMLINE_GPU_BACKEND");

/// The error that a backend logged if its initialization failed.
pub(super) static INIT_ERROR: OnceLock<String> = OnceLock::new();

pub(super) struct Device {
    pub raw: ggml_backend_dev_t,
    pub name: String,
    pub kind: &'static str,
    pub total_memory: usize,
    pub free_memory: usize,
}

impl Device {
    pub fn list_all() -> Vec<Self> {
        super::init();
        // SAFETY: llama.cpp is initialized, the index is below its count, and devices are static.
        let describe_device = |index| unsafe {
            let (raw, mut free_memory, mut total_memory) = (ggml_backend_dev_get(index), 0, 0);
            ggml_backend_dev_memory(raw, &mut free_memory, &mut total_memory);
            let kind = match ggml_backend_dev_type(raw) {
                GGML_BACKEND_DEVICE_TYPE_CPU => "cpu",
                GGML_BACKEND_DEVICE_TYPE_GPU => "gpu",
                GGML_BACKEND_DEVICE_TYPE_IGPU => "igpu",
                _ => "accel",
            };
            Self {
                raw,
                name: copy_c_string(ggml_backend_dev_name(raw)).unwrap_or_default(),
                kind,
                total_memory,
                free_memory,
            }
        };
        // SAFETY: llama.cpp is initialized.
        (0..unsafe { ggml_backend_dev_count() }).map(describe_device).collect()
    }

    fn is_gpu(&self) -> bool {
        self.kind.ends_with("gpu")
    }
}

/// The reason why no GPU is available, or `None` if one is.
pub fn get_no_gpu_reason() -> Option<String> {
    if Device::list_all().iter().any(Device::is_gpu) {
        return None;
    }
    Some(match (GPU_BACKEND, INIT_ERROR.get()) {
        ("", _) => "this build has no GPU backend".into(),
        (_, Some(cause)) => cause.clone(),
        (_, None) => format!("{GPU_BACKEND} found no GPU"),
    })
}

pub(super) struct Placement {
    /// Empty for the CPU.
    pub gpus: Vec<Device>,
    pub reason: String,
}

impl Placement {
    pub fn select_devices(options: &ModelOptions) -> Result<Self, LlamaError> {
        let (mut gpus, requested) = (Device::list_all(), &options.devices);
        if let Some(name) = requested.iter().find(|&name| gpus.iter().all(|device| device.name != *name)) {
            let available: Vec<_> = gpus.into_iter().map(|device| device.name).collect();
            return Err(LlamaError::NoSuchDevice { name: name.clone(), available: available.join(", ") });
        }
        let is_offload_enabled = options.gpu_layers != Some(0);
        gpus.retain(|device| {
            is_offload_enabled && device.is_gpu() && (requested.is_empty() || requested.contains(&device.name))
        });
        let reason = match (is_offload_enabled, requested.is_empty()) {
            (false, _) => "n_gpu_layers is 0".into(),
            (true, false) => "the option devices names it".into(),
            (true, true) => get_no_gpu_reason().unwrap_or_else(|| format!("{GPU_BACKEND} found a GPU")),
        };
        Ok(Self { gpus, reason })
    }
}

/// The builds of ggml for x86-64, beyond the baseline, that this processor can run. The fastest comes first.
/// `scripts/builds.mjs` has the same names, with their compiler settings.
pub fn get_cpu_builds() -> Vec<&'static str> {
    #[cfg(target_arch = "x86_64")]
    {
        macro_rules! has_features {
            ($($feature:tt),*) => { $(is_x86_feature_detected!($feature))&&* };
        }
        let avx2 = has_features!("sse4.2", "avx", "avx2", "bmi2", "f16c", "fma");
        let avx512 = avx2 && has_features!("avx512f", "avx512cd", "avx512vl", "avx512dq", "avx512bw", "avx512vnni");
        [(avx512, "avx512"), (avx2, "avx2")]
            .into_iter()
            .filter_map(|(is_supported, name)| is_supported.then_some(name))
            .collect()
    }
    #[cfg(not(target_arch = "x86_64"))]
    Vec::new()
}
