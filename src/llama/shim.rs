//! The functions of `shim.cpp`.

use std::ffi::{c_char, c_int, c_void};

use llama_cpp_sys_2::*;

#[repr(C)]
pub struct Hooks {
    pub allocate_buffer: unsafe extern "C" fn(usize, *mut *mut u8) -> *mut c_void,
    pub release_buffer: unsafe extern "C" fn(*mut c_void),
    pub get_packed_size: extern "C" fn(&ggml_tensor) -> usize,
    pub supports_operation: extern "C" fn(&ggml_tensor) -> bool,
    pub compute_operation: unsafe extern "C" fn(*mut ggml_threadpool, c_int, &ggml_tensor) -> bool,
    pub pack_graph_weights: unsafe extern "C" fn(*mut ggml_cgraph),
}

/// Each is indexed by location: system memory, then GPU memory.
#[repr(C)]
pub struct BufferSizes {
    pub weight_bytes: [usize; 2],
    pub state_bytes: [usize; 2],
    pub compute_bytes: [usize; 2],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ProjectorUsage {
    /// Weights and compute buffers, indexed as in `BufferSizes`.
    pub bytes: [usize; 2],
    /// Negative for a fixed resolution.
    pub max_image_tokens: i32,
    pub is_non_causal: bool,
}

/// The state of one sequence that does not grow with its length.
#[repr(C)]
pub struct StateShape {
    pub recurrent_bytes: usize,
    /// Zero without sliding-window attention.
    pub window_size: usize,
    /// The keys and values of one token in all sliding-window layers.
    pub window_token_bytes: usize,
}

unsafe extern "C" {
    pub fn tramline_install_kernels(hooks: &Hooks);
    pub safe fn tramline_is_packed(tensor: &ggml_tensor) -> bool;
    /// For a tensor outside our buffer type.
    pub fn tramline_mark_packed(tensor: *mut ggml_tensor);
    pub fn tramline_load_model(path: *const c_char, params: llama_model_params) -> *mut llama_model;
    /// Null after the last tensor.
    pub fn tramline_get_model_tensor(model: *const llama_model, index: usize) -> *const ggml_tensor;
    pub fn tramline_create_context(model: *mut llama_model, params: llama_context_params) -> *mut llama_context;
    pub fn tramline_get_buffer_sizes(context: *const llama_context) -> BufferSizes;
    /// All zero on failure.
    pub fn tramline_measure_projector(path: *const c_char, params: mtmd_context_params) -> ProjectorUsage;
    /// `cpu_backend` must point to null, and receives the CPU backend of the vision encoder.
    pub fn tramline_load_projector(
        path: *const c_char,
        model: *const llama_model,
        params: mtmd_context_params,
        packs_weights: bool,
        cpu_backend: *mut ggml_backend_t,
    ) -> *mut mtmd_context;
    /// Null on failure.
    pub fn tramline_tokenize_image(
        context: *const mtmd_context,
        width: u32,
        height: u32,
        pixels: *const u8,
    ) -> *mut mtmd_input_chunks;
    pub fn tramline_encode_image(context: *mut mtmd_context, chunk: *const mtmd_input_chunk) -> i32;
    pub fn tramline_load_adapter(model: *mut llama_model, path: *const c_char) -> *mut llama_adapter_lora;
    /// Passes the sequence's whole state to `write` in pieces, each with `destination`. Returns false on failure.
    pub fn tramline_export_state(
        context: *mut llama_context,
        sequence: llama_seq_id,
        write: unsafe extern "C" fn(*mut c_void, *const u8, usize),
        destination: *mut c_void,
    ) -> bool;
    /// Returns how many bytes it read, which is zero on failure.
    pub fn tramline_import_state(
        context: *mut llama_context,
        state: *const u8,
        len: usize,
        sequence: llama_seq_id,
        flags: llama_state_seq_flags,
    ) -> usize;
    pub safe fn tramline_get_state_version() -> u32;
    /// Reads only the metadata.
    pub fn tramline_read_gguf(path: *const c_char) -> *mut gguf_context;
    /// Has the semantics of `snprintf`.
    pub fn tramline_print_value(gguf: *const gguf_context, index: i64, text: *mut c_char, capacity: usize) -> i32;
    /// Writes the cell of each of the sequence's `len` tokens that has one, in the cache of which `keys` is a view.
    /// Returns false for an unknown KV cache type.
    pub fn tramline_find_cells(
        memory: llama_memory_t,
        keys: &ggml_tensor,
        sequence: llama_seq_id,
        cells: *mut u32,
        len: usize,
    ) -> bool;
    pub fn tramline_get_state_shape(model: *const llama_model, keys: ggml_type, values: ggml_type) -> StateShape;
    /// The non-empty tensors of recurrent state, and null after the last.
    pub fn tramline_get_state_tensor(memory: llama_memory_t, index: usize) -> *const ggml_tensor;
    pub fn tramline_get_snapshot_count(memory: llama_memory_t) -> u32;
    /// The sequence's row in the state tensors, or -1 if it is empty.
    pub fn tramline_get_state_row(memory: llama_memory_t, sequence: llama_seq_id) -> i32;
    /// Sets the last position of a non-empty sequence's recurrent state, and the snapshot that holds it.
    pub fn tramline_seek_state(memory: llama_memory_t, sequence: llama_seq_id, position: llama_pos, snapshot: u32);
    pub fn tramline_swap_state_ids(memory: llama_memory_t, first: llama_seq_id, second: llama_seq_id);
    /// Frees the sequence's sliding-window cells, except the last `window_size`.
    pub fn tramline_trim_window(memory: llama_memory_t, sequence: llama_seq_id, window_size: llama_pos);
    pub fn tramline_decode(context: *mut llama_context, batch: llama_batch) -> i32;
    /// Keeps `tramline_tokenize` from matching a user-defined token by name. No other thread may use the vocabulary.
    pub fn tramline_disable_token_matching(vocab: *const llama_vocab, token: llama_token);
    /// Parses no control tokens. Returns the negated token count if `capacity` is too small, and `i32::MIN` on failure.
    pub fn tramline_tokenize(
        vocab: *const llama_vocab,
        text: *const c_char,
        len: i32,
        tokens: *mut llama_token,
        capacity: i32,
    ) -> i32;
    /// Negative if there is none.
    pub fn tramline_get_unknown_token(vocab: *const llama_vocab) -> llama_token;
    /// Has the return values of `tramline_tokenize`.
    pub fn tramline_get_piece(vocab: *const llama_vocab, token: llama_token, text: *mut c_char, capacity: i32) -> i32;
    /// Private to ggml's CPU backend.
    pub fn ggml_barrier(pool: *mut ggml_threadpool);
}
