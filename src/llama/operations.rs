//! Translates the ggml operations that we override into kernel calls.
//!
//! The unsafe functions here are for the running operation only, whose sources are computed and stay unchanged.

use llama_cpp_sys_2::*;

use super::attention_metadata::AttentionMetadata;
use super::shim::tramline_is_packed;
use super::state_log::LoggedBatch;
use super::tensor::Tensor;
use super::weights::{get_packed_size, is_supported_on_panels, read_weight_row};
use crate::kernels::{
    Attention, AttentionSpan, ContentId, ConvolutionShape, Gelu, Matmul, Routing, StridedRows, Worker,
};

/// An F32 matrix with at most this many rows is treated as a mixture-of-experts router.
const MAX_ROUTER_ROWS: usize = 1024;

/// Whether an operation could run with its first source packed. llama.cpp calls it to select each weight's buffer type.
pub extern "C" fn supports_operation(op: &ggml_tensor) -> bool {
    Tensor(op).get_source(0).is_some_and(|weights| tramline_is_packed(weights.0)) && is_supported_on_panels(Tensor(op))
}

/// Whether the graph uses a packed weight in an operation other than the one passed to `supports_operation` at load.
pub fn has_unsupported_packed_source(op: Tensor) -> bool {
    let is_view =
        matches!(op.0.op, GGML_OP_NONE | GGML_OP_VIEW | GGML_OP_RESHAPE | GGML_OP_PERMUTE | GGML_OP_TRANSPOSE);
    let mut packed =
        (0..op.0.src.len()).filter(|&index| op.get_source(index).is_some_and(|source| tramline_is_packed(source.0)));
    !is_view && packed.any(|index| index > 0 || !supports_operation(op.0))
}

/// Runs `MUL_MAT` or `MUL_MAT_ID` on packed weights. `masks` has one token mask per output if the weights have a row
/// per token id. Returns the number of distinct matrices read.
pub unsafe fn run_matmul(op: Tensor, masks: &[Option<&[u32]>], forward_pass: u64, worker: Worker) -> Option<usize> {
    let (weights, input) = (op.get_source(0)?, op.get_source(1)?);
    let matrix = weights.get_matrix()?;
    let get_id = |tensor: Tensor| ContentId { forward_pass, address: std::ptr::from_ref(tensor.0).addr() };
    // SAFETY: `supports_operation` checked the types, and ggml gives expert ids as 32-bit integers.
    let (packed, inputs, experts, output) = unsafe {
        let experts = op.get_source(2).map(|ids| (Vec::from_iter(ids.iter_rows::<i32>()), get_id(ids)));
        (weights.as_slice(get_packed_size(weights.0)), Vec::from_iter(input.iter_rows()), experts, op.as_output())
    };
    let is_output_layer =
        matches!(weights.get_name(), b"output.weight" | b"token_embd.weight") && masks.len() == inputs.len();
    let routing = match &experts {
        Some((expert_ids, id)) => Routing::Experts { expert_ids, id: *id },
        None if is_output_layer => Routing::Masked(masks),
        None => Routing::All,
    };
    Some(Matmul { matrix, packed, inputs: &inputs, input_id: get_id(input), routing, output }.run(worker))
}

/// Runs `GET_ROWS` on a packed embedding table.
pub unsafe fn get_embedding_rows(op: Tensor, thread_index: usize, thread_count: usize) -> Option<()> {
    let (table, ids) = (op.get_source(0)?, op.get_source(1)?);
    let column_count = table.get_shape()[0];
    // SAFETY: the ids are 32-bit integers and the result has a row of floats for each, which only one thread writes.
    unsafe {
        for (index, &id) in ids.iter_rows::<i32>().flatten().enumerate().skip(thread_index).step_by(thread_count) {
            let output =
                std::slice::from_raw_parts_mut(op.0.data.cast::<f32>().add(index * column_count), column_count);
            read_weight_row(table, id as usize, output);
        }
    }
    Some(())
}

/// Runs `MUL_MAT` on a small float matrix, with ggml's own dot product. ggml's matmul is not batch-invariant.
pub unsafe fn run_router_matmul(op: Tensor, thread_index: usize, thread_count: usize) -> Option<()> {
    let (weights, input) = (op.get_source(0)?, op.get_source(1)?);
    let [column_count, row_count, matrix_count, batch_count] = weights.get_shape();
    let is_router = op.0.op == GGML_OP_MUL_MAT
        && weights.is_weight()
        && row_count <= MAX_ROUTER_ROWS
        && matrix_count * batch_count == 1;
    if !is_router || !weights.has_type(GGML_TYPE_F32) || !input.has_type(GGML_TYPE_F32) {
        return None;
    }
    // SAFETY: both sources hold rows of `column_count` floats, and only one thread writes each element of the result.
    unsafe {
        let dot = (*ggml_get_type_traits_cpu(GGML_TYPE_F32)).vec_dot?;
        for (row, weights) in weights.iter_rows::<f32>().enumerate().skip(thread_index).step_by(thread_count) {
            for (token, input) in input.iter_rows::<f32>().enumerate() {
                let result = op.0.data.cast::<f32>().add(token * row_count + row);
                dot(column_count as i32, result, 0, weights.as_ptr().cast(), 0, input.as_ptr().cast(), 0, 1);
            }
        }
    }
    Some(())
}

/// Runs `FLASH_ATTN_EXT`, unless it has a type, shape or bias that the kernel lacks.
pub unsafe fn run_attention(op: Tensor, metadata: &AttentionMetadata, worker: Worker) -> Option<()> {
    let [scale, alibi, soft_cap] = [0, 1, 2].map(|index| op.get_float_parameter(index));
    let unmasked_span;
    // SAFETY: `get_strided_rows` checks its type, and ggml asserts that sinks are one float per head.
    let attention = unsafe {
        let spans = if op.get_source(3).is_some() {
            metadata.get_spans(op)?
        } else {
            unmasked_span =
                AttentionSpan::create_unmasked(op.get_source(0)?.get_shape()[1], op.get_source(1)?.get_shape()[1]);
            std::slice::from_ref(&unmasked_span)
        };
        Attention {
            queries: op.get_source(0)?.get_strided_rows(GGML_TYPE_F32)?,
            keys: op.get_source(1)?.get_cache_rows()?,
            values: op.get_source(2)?.get_cache_rows()?,
            spans,
            scale,
            soft_cap: (soft_cap != 0.0).then_some(soft_cap),
            sinks: op.get_source(4).map(|sinks| sinks.as_slice(sinks.get_byte_count())),
            output: op.as_output(),
        }
    };
    (alibi == 0.0 && attention.is_supported()).then(|| attention.run(worker))
}

/// Runs the `UNARY` operation `GELU`, which ggml may allocate in place.
pub unsafe fn run_gelu(op: Tensor, worker: Worker) -> Option<()> {
    let source = op.get_source(0).filter(|source| source.has_contiguous_floats() && op.has_contiguous_floats())?;
    let [column_count, outer_sizes @ ..] = op.get_shape();
    // SAFETY: both layouts were just checked, and the kernel reads each element before it writes that index.
    let (input, output) = unsafe { (source.as_output(), op.as_output()) };
    let gelu = Gelu { input, output, row_count: outer_sizes.iter().product(), column_count };
    gelu.is_supported().then(|| gelu.run(worker))
}

/// Runs the `CONCAT` that appends transposed tokens to a convolution's state.
pub unsafe fn concatenate_tokens(op: Tensor, worker: Worker) -> Option<()> {
    let (states, tokens) = (op.get_source(0)?, op.get_source(1)?);
    let ([token_count, channel_count, sequence_count, batch_count], [state_width, ..]) =
        (tokens.get_shape(), states.get_shape());
    let [position_stride, channel_stride, head_stride, _] = tokens.0.nb.map(|bytes| bytes / size_of::<f32>());
    let shape = ConvolutionShape { sequence_count, channel_count, state_width, token_count };
    let is_transposed = op.0.op_params[0] == 0 && channel_stride == 1 && batch_count == 1;
    (is_transposed && states.has_contiguous_floats() && op.has_contiguous_floats() && shape.is_supported()).then(|| {
        // SAFETY: ggml asserts that both sources have the result's type.
        let (states, data, output) = unsafe {
            (states.as_slice(states.get_byte_count()), tokens.as_slice(tokens.get_byte_count()), op.as_output())
        };
        let (width, position_count, head_count) = (channel_count, token_count, sequence_count);
        shape.concatenate(
            states,
            StridedRows { data, width, position_count, position_stride, head_count, head_stride },
            output,
            worker,
        );
    })
}

/// Runs `SSM_CONV`, and logs its inputs for the rollback of `batch`.
pub unsafe fn run_convolution(op: Tensor, batch: Option<&LoggedBatch>, worker: Worker) -> Option<()> {
    let (inputs, weights, [channel_count, token_count, sequence_count, _]) =
        (op.get_source(0)?, op.get_source(1)?, op.get_shape());
    let shape =
        ConvolutionShape { sequence_count, channel_count, state_width: weights.get_shape()[0] - 1, token_count };
    (inputs.has_contiguous_floats() && weights.has_contiguous_floats() && shape.is_supported()).then(|| {
        let logs = batch.map_or(Vec::new(), |batch| batch.get_convolution_logs(inputs, shape));
        // SAFETY: the sources' layouts were just checked, and the result is a new tensor of floats.
        unsafe {
            shape.convolve(
                inputs.as_slice(inputs.get_byte_count()),
                weights.as_slice(weights.get_byte_count()),
                &logs,
                op.as_output(),
                worker,
            )
        };
    })
}
