//! An mtmd context with its thread pool, which runs the vision encoder's graph.

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use llama_cpp_sys_2::*;
use parking_lot::Mutex;

use crate::backend::BackendError;
use crate::llama::threadpool::{Threadpool, is_interrupted};
use crate::llama::{Model, log, shim};

pub struct Encoder {
    pub(super) raw: NonNull<mtmd_context>,
    /// mtmd's own, which runs on `threadpool`.
    pub(super) cpu_backend: ggml_backend_t,
    /// Its lock also guards the graph and the output buffer of `raw`.
    pub(super) threadpool: Mutex<Threadpool>,
    /// mtmd refers to its vocabulary.
    pub(super) model: Arc<Model>,
}

// SAFETY: mtmd's tokenizer is thread-safe, and everything else that uses the context holds the lock.
unsafe impl Send for Encoder {}
// SAFETY: as above.
unsafe impl Sync for Encoder {}

impl Encoder {
    /// Returns a row of the model's input embeddings for each token of `chunk`.
    ///
    /// # Safety
    /// `chunk` is a live image chunk from this context.
    pub unsafe fn encode_chunk(
        &self,
        chunk: *const mtmd_input_chunk,
        interrupt: &AtomicBool,
    ) -> Result<Vec<f32>, BackendError> {
        let mut threadpool = self.threadpool.lock();
        threadpool.begin_forward(&[], None, ptr::null_mut());
        // SAFETY: the flag outlives the graph, and mtmd's output has that many floats until the next graph.
        let encode = || unsafe {
            let flag = ptr::from_ref(interrupt).cast_mut().cast();
            ggml_backend_cpu_set_abort_callback(self.cpu_backend, Some(is_interrupted), flag);
            let status = shim::tramline_encode_image(self.raw.as_ptr(), chunk);
            ggml_backend_cpu_set_abort_callback(self.cpu_backend, None, ptr::null_mut());
            let length = mtmd_input_chunk_get_n_tokens(chunk) * llama_model_n_embd_inp(self.model.as_ptr()) as usize;
            (status == 0).then(|| std::slice::from_raw_parts(mtmd_get_output_embd(self.raw.as_ptr()), length).to_vec())
        };
        let result = threadpool.run_graph(interrupt, || log::capture_error_log(encode));
        threadpool.pause();
        result?.map_err(|cause| match interrupt.load(Relaxed) {
            true => BackendError::Interrupted,
            false => BackendError::Evaluation(cause),
        })
    }
}

impl Drop for Encoder {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the context. Its pool and its model are dropped after it.
        unsafe { mtmd_free(self.raw.as_ptr()) }
    }
}
