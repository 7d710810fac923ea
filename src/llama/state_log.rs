//! Intercepts the operations that update recurrent state, and logs what rollback needs: the inputs of each short
//! convolution, and the updates of each gated delta net.

use std::ops::Range;
use std::ptr;
use std::sync::{Arc, OnceLock};

use llama_cpp_sys_2::*;

use super::shim;
use super::tensor::Tensor;
use crate::backend::SequenceId;
use crate::kernels::{
    ConvolutionLog, ConvolutionShape, DeltaNetInputs, DeltaNetState, InstructionSet, Output, UpdateLog, Worker,
    run_delta_net,
};

/// The longest chain of views and copies between a state tensor and the operation that reads it.
const MAX_SOURCE_DEPTH: usize = 8;

/// The operation that updates a state tensor.
#[derive(Clone, Copy)]
enum Recurrence {
    Convolution(ConvolutionShape),
    DeltaNet { head_size: usize },
}

/// One of llama.cpp's state tensors, which has a row per sequence.
struct StateTensor {
    address: usize,
    /// Set by the first forward pass, if the kernels support the operation. The logs are indexed by sequence and task.
    recurrence: OnceLock<(Recurrence, Vec<Vec<UpdateLog>>)>,
}

impl StateTensor {
    fn get_tensor(&self) -> Tensor<'_> {
        // SAFETY: the context owns the tensor, and outlives its `StateLog`.
        Tensor(unsafe { &*ptr::with_exposed_provenance(self.address) })
    }

    /// # Safety
    /// Nothing else accesses the row while the result is used.
    unsafe fn get_row(&self, row: usize) -> Output<'_> {
        let row_length = self.get_tensor().get_shape()[0];
        // SAFETY: `StateLog::new` checked that the tensor holds floats in host memory.
        unsafe { self.get_tensor().as_output() }.slice(row * row_length, row_length)
    }
}

pub struct StateLog {
    tensors: Vec<StateTensor>,
    sequence_count: usize,
    instructions: InstructionSet,
}

impl StateLog {
    /// `None` unless all state is floats in host memory.
    ///
    /// # Safety
    /// `memory` outlives the result.
    pub unsafe fn new(memory: llama_memory_t, sequence_count: usize, instructions: InstructionSet) -> Option<Self> {
        // SAFETY: the memory is alive, and owns the tensors that it returns.
        let tensors = (0..).map_while(|index| unsafe { shim::tramline_get_state_tensor(memory, index).as_ref() });
        let describe_tensor = |tensor: &ggml_tensor| {
            // SAFETY: a state tensor has a buffer.
            let is_supported = tensor.type_ == GGML_TYPE_F32 && unsafe { ggml_backend_buffer_is_host(tensor.buffer) };
            let address = ptr::from_ref(tensor).expose_provenance();
            is_supported.then(|| StateTensor { address, recurrence: OnceLock::new() })
        };
        Some(Self { tensors: tensors.map(describe_tensor).collect::<Option<_>>()?, sequence_count, instructions })
    }

    /// After a forward pass: whether every state tensor can be rolled back.
    pub fn covers_all_state(&self) -> bool {
        !self.tensors.is_empty() && self.tensors.iter().all(|tensor| tensor.recurrence.get().is_some())
    }

    /// Frees the sequence's logs.
    pub fn clear(&self, sequence: SequenceId) {
        for (_, logs) in self.tensors.iter().filter_map(|tensor| tensor.recurrence.get()) {
            logs[sequence].iter().for_each(|log| *log.lock() = Vec::new());
        }
    }

    /// Writes the convolution state after the first `token_count` logged tokens.
    ///
    /// # Safety
    /// No forward pass is running.
    pub unsafe fn restore_convolution_state(&self, sequence: SequenceId, row: usize, token_count: usize) {
        for tensor in &self.tensors {
            let Some((Recurrence::Convolution(shape), logs)) = tensor.recurrence.get() else { continue };
            let state = shape.restore_state(&logs[sequence], token_count);
            // SAFETY: nothing else accesses the state between forward passes.
            unsafe { tensor.get_row(row).write(0, &state) };
        }
    }

    /// Applies the logged delta-net updates in `replay`.
    ///
    /// # Safety
    /// No forward pass is running.
    pub unsafe fn flush_delta_net_state(&self, sequence: SequenceId, row: usize, replay: Range<usize>) {
        for tensor in &self.tensors {
            let Some(&(Recurrence::DeltaNet { head_size }, ref logs)) = tensor.recurrence.get() else { continue };
            // SAFETY: nothing else accesses the state between forward passes.
            let (row, logs) = (unsafe { tensor.get_row(row) }, &logs[sequence]);
            DeltaNetState { head_size, source: row, destination: row, logs, replay: replay.clone() }
                .flush(self.instructions);
        }
    }

    /// Creates the tensor's logs at the first call.
    fn get_logs<'a>(&self, tensor: &'a StateTensor, recurrence: Recurrence, task_count: usize) -> &'a [Vec<UpdateLog>] {
        let create_logs = |_| (0..task_count).map(|_| UpdateLog::default()).collect();
        &tensor.recurrence.get_or_init(|| (recurrence, (0..self.sequence_count).map(create_logs).collect())).1
    }

    /// The state tensor that `operand` is derived from.
    fn find_source(&self, operand: Tensor) -> Option<&StateTensor> {
        let mut sources = std::iter::successors(Some(operand), |tensor| tensor.get_source(0)).take(MAX_SOURCE_DEPTH);
        sources.find_map(|source| self.find_tensor(source.0))
    }

    fn find_tensor(&self, tensor: *const ggml_tensor) -> Option<&StateTensor> {
        self.tensors.iter().find(|state| state.address == tensor.addr())
    }
}

pub struct LoggedEntry {
    pub sequence: SequenceId,
    /// The accepted updates in the sequence's log.
    pub replay: Range<usize>,
    pub rollback_count: usize,
}

/// One forward pass, whose entries have equal lengths and so form one graph.
pub struct LoggedBatch {
    pub log: Arc<StateLog>,
    pub entries: Vec<LoggedEntry>,
    /// The first entry's row, if the states are in consecutive rows. They are then updated in place.
    pub first_row: Option<usize>,
}

impl LoggedBatch {
    /// Returns whether it replaced ggml's implementation of `op`.
    ///
    /// # Safety
    /// `op` is the running operation, and every thread of the worker group calls this for it.
    pub unsafe fn run_operation(&self, op: Tensor, worker: Worker) -> bool {
        // SAFETY: guaranteed by the caller.
        unsafe {
            match op.0.op {
                GGML_OP_GATED_DELTA_NET => self.run_delta_net(op, worker).is_some(),
                // These copy the state out of its tensor and back.
                GGML_OP_GET_ROWS => self.is_updated_in_place(op.get_source(0)),
                GGML_OP_CPY => self.is_updated_in_place(op.get_source(1)),
                _ => false,
            }
        }
    }

    fn is_updated_in_place(&self, view: Option<Tensor>) -> bool {
        let tensor = self.first_row.and(view).and_then(|view| self.log.find_tensor(view.0.view_src));
        matches!(tensor.and_then(|tensor| tensor.recurrence.get()), Some((Recurrence::DeltaNet { .. }, _)))
    }

    /// One log per entry, or none if the convolution's `inputs` do not start with a whole state.
    pub fn get_convolution_logs(&self, inputs: Tensor, shape: ConvolutionShape) -> Vec<ConvolutionLog<'_>> {
        let state_size = shape.state_width * shape.channel_count;
        let tensor = self.log.find_source(inputs).filter(|tensor| tensor.get_tensor().get_shape()[0] == state_size);
        let Some(tensor) = tensor.filter(|_| inputs.0.op == GGML_OP_CONCAT) else { return Vec::new() };
        assert_eq!(shape.sequence_count, self.entries.len(), "a batch is one graph");
        let logs = self.log.get_logs(tensor, Recurrence::Convolution(shape), shape.count_tasks_per_sequence());
        let get_log =
            |entry: &LoggedEntry| ConvolutionLog { logs: &logs[entry.sequence], rollback_count: entry.rollback_count };
        self.entries.iter().map(get_log).collect()
    }

    unsafe fn run_delta_net(&self, op: Tensor, worker: Worker) -> Option<()> {
        let [queries, keys, values, log_decays, betas, states] = std::array::from_fn(|index| op.get_source(index));
        let (queries, keys, values, log_decays, betas, states) =
            (queries?, keys?, values?, log_decays?, betas?, states?);
        let ([head_size, head_count, token_count, entry_count], tensor) =
            (values.get_shape(), self.log.find_source(states)?);
        let (state_size, gate_count) = (head_count * head_size * head_size, token_count * head_count);
        let is_supported = DeltaNetState::supports_head_size(head_size)
            && log_decays.get_shape()[0] == 1
            && [queries, keys].iter().all(|operand| operand.get_shape()[3] == entry_count)
            && tensor.get_tensor().get_shape()[0] == state_size;
        if !is_supported {
            return None;
        }
        assert_eq!(entry_count, self.entries.len(), "a batch is one graph");
        let logs = self.log.get_logs(tensor, Recurrence::DeltaNet { head_size }, head_count);

        // SAFETY: ggml asserts that the operands are floats, with contiguous gates and states. The result is every
        // entry's output and then every entry's state. Tasks access disjoint parts of it and of the state tensor.
        let describe_entry = |(index, entry): (usize, &LoggedEntry)| unsafe {
            let output_size = gate_count * head_size;
            let (source, destination) = match self.first_row {
                Some(first_row) => (tensor.get_row(first_row + index), tensor.get_row(first_row + index)),
                None => (
                    states.as_output().slice(index * state_size, state_size),
                    op.as_output().slice(entry_count * output_size + index * state_size, state_size),
                ),
            };
            let (logs, replay) = (&logs[entry.sequence][..], entry.replay.clone());
            let inputs = DeltaNetInputs {
                queries: queries.get_sequence_rows(index),
                keys: keys.get_sequence_rows(index),
                values: values.get_sequence_rows(index),
                log_decays: &log_decays.as_slice(log_decays.get_byte_count())[index * gate_count..],
                betas: &betas.as_slice(betas.get_byte_count())[index * gate_count..],
                rollback_count: entry.rollback_count,
                output: op.as_output().slice(index * output_size, output_size),
            };
            (DeltaNetState { head_size, source, destination, logs, replay }, inputs)
        };
        run_delta_net(&Vec::from_iter(self.entries.iter().enumerate().map(describe_entry)), worker);
        Some(())
    }
}
