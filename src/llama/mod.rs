//! Safe wrappers around llama.cpp.
#![allow(unsafe_code)]

mod adapters;
mod attention_metadata;
mod batch_input;
mod cache_layout;
mod context;
pub mod convert;
mod cpu_lock;
pub mod cpu_topology;
mod error;
mod file;
pub mod gguf;
pub mod info;
pub mod log;
mod matmul_statistics;
mod memory;
mod memory_estimate;
mod model;
mod operations;
mod options;
mod placement;
mod pooling;
mod positions;
mod recurrent;
mod reference_grammar;
mod runner;
mod shim;
mod special_tokens;
mod state_export;
mod state_log;
mod strings;
mod tensor;
pub mod thread_count;
mod threadpool;
mod tokenizer;
mod vision;
mod weights;

use std::sync::Once;

pub use context::Context;
pub use error::LlamaError;
pub use memory_estimate::MemoryEstimate;
pub use model::{Model, ModelOptions, load_vocabulary};
pub use options::{CacheSetup, CacheType, ContextOptions, FlashAttention, Pooling};
pub use placement::{get_cpu_builds, get_no_gpu_reason};
pub use pooling::LlamaPoolingModel;
pub use reference_grammar::{ReferenceGrammar, ReferenceVocabulary};
pub use tokenizer::apply_builtin_template;
pub use vision::LlamaProjectorLoader;

/// Initializes llama.cpp, with its log captured and our kernels installed. Later calls do nothing.
pub fn init() {
    static INITIALIZED: Once = Once::new();
    INITIALIZED.call_once(|| {
        let hooks = shim::Hooks {
            allocate_buffer: weights::allocate_buffer,
            release_buffer: weights::release_buffer,
            get_packed_size: weights::get_packed_size,
            supports_operation: operations::supports_operation,
            compute_operation: threadpool::compute_operation,
            pack_graph_weights: weights::pack_graph_weights,
        };
        // With residency sets, Metal's backend aborts a process that exits while a model is loaded.
        #[cfg(target_os = "macos")]
        // SAFETY: macOS locks the environment for each read and write.
        unsafe {
            std::env::set_var("GGML_METAL_NO_RESIDENCY", "1");
        }
        // SAFETY: this runs once, before any other use of llama.cpp.
        unsafe {
            llama_cpp_sys_2::llama_log_set(Some(log::record_line), std::ptr::null_mut());
            llama_cpp_sys_2::mtmd_log_set(Some(log::record_line), std::ptr::null_mut());
            llama_cpp_sys_2::llama_backend_init();
            shim::tramline_install_kernels(&hooks);
        }
        if let Some(cause) = log::take_first_error() {
            placement::INIT_ERROR.get_or_init(|| cause);
        }
    });
}

/// Returns freed heap memory to the operating system. glibc keeps it per thread, and loading frees tens of megabytes on
/// each.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        unsafe extern "C" {
            safe fn malloc_trim(padding: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}
