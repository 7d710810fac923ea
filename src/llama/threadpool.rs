//! A context's ggml thread pool, and the hook that dispatches operations to our kernels.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock};

use llama_cpp_sys_2::*;

use super::attention_metadata::AttentionMetadata;
use super::cpu_lock::CpuLock;
use super::matmul_statistics::MatmulStatistics;
use super::shim::{ggml_barrier, tramline_is_packed};
use super::state_log::LoggedBatch;
use super::tensor::Tensor;
use super::{ContextOptions, Model, operations};
use crate::backend::{BackendError, BatchEntry, Mask};
use crate::kernels::{InstructionSet, WorkerGroup};

pub struct Threadpool {
    pool: NonNull<ggml_threadpool>,
    kernel_context: Option<Arc<KernelContext>>,
    /// Whether two pools with this thread count would oversubscribe the CPU.
    needs_cpu_lock: bool,
}

/// ggml's abort callback.
///
/// # Safety
/// `flag` points to an `AtomicBool`.
pub unsafe extern "C" fn is_interrupted(flag: *mut c_void) -> bool {
    // SAFETY: guaranteed by the caller.
    unsafe { &*flag.cast::<AtomicBool>() }.load(Relaxed)
}

/// The per-context state of the compute hook, which looks it up by thread pool.
struct KernelContext {
    pool: AtomicPtr<ggml_threadpool>,
    workers: WorkerGroup,
    thread_count: usize,
    /// `None` for a vision encoder.
    vocabulary_size: Option<usize>,
    masks: RwLock<Vec<Mask>>,
    attention_metadata: RwLock<AttentionMetadata>,
    logged_batch: RwLock<Option<LoggedBatch>>,
    matmul_statistics: Mutex<MatmulStatistics>,
    /// Unique among all forward passes of all contexts.
    forward_id: AtomicU64,
    /// Whether a matmul or attention fell back to ggml, whose kernels are not batch-invariant.
    has_fallback: AtomicBool,
    /// Whether an operation was skipped because it cannot read packed weights.
    has_unsupported_operation: AtomicBool,
}

impl KernelContext {
    fn record_matmul(&self, op: Tensor, thread_index: usize, read_count: Option<usize>) {
        if thread_index == 0 {
            self.matmul_statistics.lock().unwrap().record(op, read_count);
        }
    }
}

static REGISTRY: Mutex<Vec<Arc<KernelContext>>> = Mutex::new(Vec::new());
/// Invalidates `CACHED_LOOKUP` when the registry changes, so that a forward pass takes no shared lock.
static REGISTRY_VERSION: AtomicU64 = AtomicU64::new(0);
static FORWARD_COUNT: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static CACHED_LOOKUP: Cell<(u64, *mut ggml_threadpool, *const KernelContext)> =
        const { Cell::new((0, ptr::null_mut(), ptr::null())) };
}

fn update_registry(update: impl FnOnce(&mut Vec<Arc<KernelContext>>)) {
    update(&mut REGISTRY.lock().unwrap());
    REGISTRY_VERSION.fetch_add(1, Relaxed);
}

impl Threadpool {
    pub fn for_model(options: &ContextOptions, model: &Model) -> Option<Self> {
        Self::new(options, model.kernels, !model.devices.is_empty(), Some(model.vocabulary.size()))
    }

    pub fn for_vision(options: &ContextOptions, model: &Model, is_on_gpu: bool) -> Option<Self> {
        Self::new(options, model.kernels, is_on_gpu, None)
    }

    fn new(
        options: &ContextOptions,
        kernels: Option<InstructionSet>,
        is_on_gpu: bool,
        vocabulary_size: Option<usize>,
    ) -> Option<Self> {
        let thread_count = options.get_thread_count();
        // SAFETY: `thread_count` is within ggml's limit, and it copies the parameters.
        let pool = NonNull::new(unsafe {
            let mut params = ggml_threadpool_params_default(thread_count as c_int);
            options.cpu_affinity.iter().for_each(|&cpu| params.cpumask[cpu] = true);
            (params.strict_cpu, params.paused) = (options.pins_threads, true);
            ggml_threadpool_new(&mut params)
        })?;
        let kernel_context = kernels.map(|instructions| {
            Arc::new(KernelContext {
                pool: AtomicPtr::new(pool.as_ptr()),
                workers: WorkerGroup::new(instructions, thread_count),
                thread_count,
                vocabulary_size,
                masks: RwLock::default(),
                attention_metadata: RwLock::default(),
                logged_batch: RwLock::default(),
                matmul_statistics: Mutex::default(),
                forward_id: AtomicU64::new(0),
                has_fallback: AtomicBool::new(false),
                has_unsupported_operation: AtomicBool::new(false),
            })
        });
        update_registry(|registry| registry.extend(kernel_context.clone()));
        Some(Self { pool, kernel_context, needs_cpu_lock: !is_on_gpu && 2 * thread_count > num_cpus::get() })
    }

    pub fn has_kernels(&self) -> bool {
        self.kernel_context.is_some()
    }

    /// Calls `compute`, which runs a graph on this pool, once no other pool occupies the CPU.
    pub fn run_graph<T>(&self, interrupt: &AtomicBool, compute: impl FnOnce() -> T) -> Result<T, BackendError> {
        // SAFETY: the pool runs only here, and dropping `self` unregisters it.
        let acquire = || unsafe { CpuLock::acquire(self.as_ptr(), interrupt) }.ok_or(BackendError::Interrupted);
        let cpu_lock = self.needs_cpu_lock.then(acquire).transpose()?;
        let result = compute();
        cpu_lock.into_iter().for_each(CpuLock::release);
        match self.has_unsupported_operation() {
            true => Err(BackendError::Unsupported(
                "an operation of this model does not support repacked weights; load it with no_extra_bufts: true",
            )),
            false => Ok(result),
        }
    }

    pub fn as_ptr(&self) -> *mut ggml_threadpool {
        self.pool.as_ptr()
    }

    /// Call before each graph that runs on the pool.
    pub fn begin_forward(&mut self, entries: &[BatchEntry], logged_batch: Option<LoggedBatch>, memory: llama_memory_t) {
        if let Some(kernel_context) = &self.kernel_context {
            *kernel_context.masks.write().unwrap() =
                entries.iter().flat_map(|entry| entry.output_masks).cloned().collect();
            *kernel_context.attention_metadata.write().unwrap() = AttentionMetadata::new(entries, memory);
            *kernel_context.logged_batch.write().unwrap() = logged_batch;
            *kernel_context.matmul_statistics.lock().unwrap() = MatmulStatistics::default();
            kernel_context.has_fallback.store(false, Relaxed);
            kernel_context.forward_id.store(FORWARD_COUNT.fetch_add(1, Relaxed) + 1, Relaxed);
        }
    }

    /// Whether our kernels ran every matmul and all attention of the last forward pass.
    pub fn is_batch_invariant(&self) -> bool {
        self.kernel_context.as_ref().is_some_and(|context| !context.has_fallback.load(Relaxed))
    }

    /// Of the last forward pass. `None` without our kernels.
    pub fn get_matmul_statistics(&self) -> Option<MatmulStatistics> {
        self.kernel_context.as_ref().map(|context| *context.matmul_statistics.lock().unwrap())
    }

    pub fn has_unsupported_operation(&self) -> bool {
        self.kernel_context.as_ref().is_some_and(|context| context.has_unsupported_operation.load(Relaxed))
    }

    /// Stops the threads from spinning. The next forward pass resumes them.
    pub fn pause(&mut self) {
        // SAFETY: the pool is alive and idle.
        unsafe { ggml_threadpool_pause(self.as_ptr()) }
    }
}

impl Drop for Threadpool {
    fn drop(&mut self) {
        update_registry(|registry| registry.retain(|context| context.pool.load(Relaxed) != self.as_ptr()));
        CpuLock::unregister_pool(self.as_ptr());
        // SAFETY: the context that used the pool has been freed.
        unsafe { ggml_threadpool_free(self.as_ptr()) }
    }
}

fn find_kernel_context(pool: *mut ggml_threadpool) -> *const KernelContext {
    let version = REGISTRY_VERSION.load(Relaxed);
    let (cached_version, cached_pool, cached_context) = CACHED_LOOKUP.get();
    if (cached_version, cached_pool) == (version, pool) {
        return cached_context;
    }
    let kernel_context = REGISTRY
        .lock()
        .unwrap()
        .iter()
        .find(|context| context.pool.load(Relaxed) == pool)
        .map_or(ptr::null(), Arc::as_ptr);
    CACHED_LOOKUP.set((version, pool, kernel_context));
    kernel_context
}

/// ggml calls this on every thread for every operation, and has a barrier between operations.
pub unsafe extern "C" fn compute_operation(pool: *mut ggml_threadpool, thread_index: c_int, op: &ggml_tensor) -> bool {
    let is_unsupported = operations::has_unsupported_packed_source(Tensor(op));
    let may_access_state = matches!(op.op, GGML_OP_GATED_DELTA_NET | GGML_OP_SSM_CONV | GGML_OP_CONCAT | GGML_OP_CPY);
    let is_gelu = op.op == GGML_OP_UNARY && op.op_params[0] == GGML_UNARY_OP_GELU as i32;
    if !is_unsupported
        && !may_access_state
        && !is_gelu
        && !matches!(op.op, GGML_OP_MUL_MAT | GGML_OP_MUL_MAT_ID | GGML_OP_GET_ROWS | GGML_OP_FLASH_ATTN_EXT)
    {
        return false;
    }
    // SAFETY: a kernel context lives as long as its pool.
    let Some(kernel_context) = (unsafe { find_kernel_context(pool).as_ref() }) else { return false };
    if is_unsupported {
        kernel_context.has_unsupported_operation.store(true, Relaxed);
        return true;
    }
    let (op, thread_index) = (Tensor(op), thread_index as usize);
    let is_packed = op.get_source(0).is_some_and(|weights| tramline_is_packed(weights.0));
    // SAFETY: `op` is the running operation, and all threads of the pool's worker group take the same branch.
    let result = unsafe {
        let barrier = || ggml_barrier(pool);
        let worker = kernel_context.workers.join(thread_index, &barrier);
        match (op.0.op, is_packed) {
            (GGML_OP_CONCAT, _) => return operations::concatenate_tokens(op, worker).is_some(),
            (GGML_OP_UNARY, _) => return operations::run_gelu(op, worker).is_some(),
            (GGML_OP_SSM_CONV, _) => {
                return operations::run_convolution(op, kernel_context.logged_batch.read().unwrap().as_ref(), worker)
                    .is_some();
            }
            (GGML_OP_GET_ROWS | GGML_OP_GATED_DELTA_NET | GGML_OP_CPY, false) => {
                let batch = kernel_context.logged_batch.read().unwrap();
                return batch.as_ref().is_some_and(|batch| batch.run_operation(op, worker));
            }
            (GGML_OP_GET_ROWS, true) => operations::get_embedding_rows(op, thread_index, kernel_context.thread_count),
            (GGML_OP_FLASH_ATTN_EXT, _) => {
                operations::run_attention(op, &kernel_context.attention_metadata.read().unwrap(), worker)
            }
            // ggml runs the rotation around a quantized KV cache row by row, which is batch-invariant.
            (GGML_OP_MUL_MAT, false) if op.0.op_params[1] == GGML_HINT_SRC0_IS_HADAMARD as i32 => return false,
            // A vision encoder has no router, and ggml's tiled matmul is faster.
            (_, false) if kernel_context.vocabulary_size.is_none() => None,
            (_, false) => {
                kernel_context.record_matmul(op, thread_index, None);
                operations::run_router_matmul(op, thread_index, kernel_context.thread_count)
            }
            (_, true) => {
                let masks = (Some(op.get_shape()[0]) == kernel_context.vocabulary_size)
                    .then(|| kernel_context.masks.read().unwrap());
                let masks = masks.iter().flat_map(|masks| masks.iter());
                let masks: Vec<_> = masks.map(|mask| mask.as_ref().map(|mask| mask.as_slice())).collect();
                let read_count = operations::run_matmul(op, &masks, kernel_context.forward_id.load(Relaxed), worker);
                kernel_context.record_matmul(op, thread_index, read_count);
                read_count.map(drop)
            }
        }
    };
    if result.is_none() {
        kernel_context.has_fallback.store(true, Relaxed);
    }
    result.is_some()
}
