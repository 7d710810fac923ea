//! The buffer of packed weights. They are packed in place, so there is only one copy in memory.

use std::ffi::c_void;

use llama_cpp_sys_2::*;
use memmap2::MmapMut;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::shim::{tramline_get_model_tensor, tramline_is_packed, tramline_mark_packed};
use super::tensor::Tensor;
use crate::huge_pages::{HUGE_PAGE_BYTES, map_huge_pages};

pub unsafe extern "C" fn allocate_buffer(size: usize, base: *mut *mut u8) -> *mut c_void {
    let Ok(mut memory) = map_huge_pages(size) else { return std::ptr::null_mut() };
    // Prefault in parallel: the kernel zeroes each page on first access, which takes longer than packing it.
    memory.par_chunks_mut(HUGE_PAGE_BYTES).for_each(|page| *std::hint::black_box(&mut page[0]) = 0);
    // SAFETY: the shim passes a valid `base` pointer.
    unsafe { base.write(memory.as_mut_ptr()) };
    Box::into_raw(Box::new(memory)).cast()
}

pub unsafe extern "C" fn release_buffer(owner: *mut c_void) {
    // SAFETY: the shim returns each pointer from `allocate_buffer` once.
    drop(unsafe { Box::from_raw(owner.cast::<MmapMut>()) });
}

pub extern "C" fn get_packed_size(tensor: &ggml_tensor) -> usize {
    let tensor = Tensor(tensor);
    tensor.get_matrix().map_or(tensor.get_byte_count(), |matrix| matrix.get_packed_size() * tensor.get_shape()[2])
}

/// Converts the weights in our buffer from ggml's layout to panels.
///
/// # Safety
/// `model` has just been loaded, and nothing else accesses its weights.
pub unsafe fn pack_weights(model: *const llama_model) {
    // SAFETY: guaranteed by the caller.
    unsafe { pack_tensors(iter_model_tensors(model).filter(|tensor| tramline_is_packed(tensor.0))) }
}

/// Packs the weights that `graph` only multiplies by, where their packed size is the same.
///
/// # Safety
/// `graph` is about to run on a pool with our kernels, as every later graph with these weights does.
pub unsafe extern "C" fn pack_graph_weights(graph: *mut ggml_cgraph) {
    let mut weights = FxHashMap::default();
    // SAFETY: the graph and its tensors are alive, each index is below its count, and nothing reads the weights.
    unsafe {
        for op in (0..ggml_graph_n_nodes(graph)).map(|index| Tensor(&*ggml_graph_node(graph, index))) {
            for (index, source) in (0..op.0.src.len()).filter_map(|index| Some((index, op.get_source(index)?))) {
                let is_matmul = index == 0 && op.0.op == GGML_OP_MUL_MAT && is_supported_on_panels(op);
                let has_same_size = get_packed_size(source.0) == source.get_byte_count();
                if source.is_weight() && !tramline_is_packed(source.0) {
                    *weights.entry(op.0.src[index]).or_insert(true) &= is_matmul && has_same_size;
                }
            }
        }
        weights.retain(|_, is_packable| *is_packable);
        pack_tensors(weights.keys().map(|&tensor| Tensor(&*tensor)));
        weights.into_keys().for_each(|tensor| tramline_mark_packed(tensor));
    }
}

/// # Safety
/// The model outlives `'a`.
pub unsafe fn iter_model_tensors<'a>(model: *const llama_model) -> impl Iterator<Item = Tensor<'a>> {
    // SAFETY: the model owns the tensors.
    (0..).map_while(move |index| unsafe { tramline_get_model_tensor(model, index).as_ref() }).map(Tensor)
}

/// # Safety
/// Each tensor has a supported format and its own `get_packed_size` bytes, which nothing else accesses.
unsafe fn pack_tensors<'a>(tensors: impl Iterator<Item = Tensor<'a>>) {
    let get_buffer = |tensor: Tensor| {
        let matrix = tensor.get_matrix().expect("the format is supported");
        // SAFETY: guaranteed by the caller.
        (matrix, unsafe { std::slice::from_raw_parts_mut(tensor.0.data.cast(), get_packed_size(tensor.0)) })
    };
    let buffers = Vec::from_iter(tensors.map(get_buffer));
    buffers.into_par_iter().for_each(|(matrix, buffer)| matrix.pack_in_place(buffer));
}

/// Whether the kernels could run `op` if its first source were packed.
pub fn is_supported_on_panels(op: Tensor) -> bool {
    let (Some(weights), Some(input)) = (op.get_source(0), op.get_source(1)) else { return false };
    let [_, _, matrix_count, batch_count] = weights.get_shape();
    let is_supported = match op.0.op {
        GGML_OP_MUL_MAT => matrix_count == 1 && input.has_type(GGML_TYPE_F32),
        // A token has one input for all its experts, or one for each.
        GGML_OP_MUL_MAT_ID => input.has_type(GGML_TYPE_F32) && [1, op.get_shape()[1]].contains(&input.get_shape()[1]),
        // A model whose output layer is its embedding table then needs only one copy.
        GGML_OP_GET_ROWS => matrix_count == 1 && weights.get_name() == b"token_embd.weight",
        _ => false,
    };
    is_supported && batch_count == 1 && weights.0.view_src.is_null() && weights.get_matrix().is_some()
}

/// Dequantizes one row of a weight matrix, packed or not, on any device.
///
/// # Safety
/// The weights are loaded, `row` is below their row count, and `output` has their column count.
pub unsafe fn read_weight_row(table: Tensor, row: usize, output: &mut [f32]) {
    let row_size = table.0.nb[1];
    let mut gguf_row = vec![0_u32; row_size.div_ceil(4)];
    // SAFETY: guaranteed by the caller. Only F32 lacks a conversion.
    unsafe {
        match table.get_matrix().filter(|_| tramline_is_packed(table.0)) {
            Some(matrix) => matrix.unpack_row(
                table.as_slice(get_packed_size(table.0)),
                row,
                bytemuck::cast_slice_mut(&mut gguf_row),
            ),
            None => ggml_backend_tensor_get(table.0, gguf_row.as_mut_ptr().cast(), row * row_size, row_size),
        }
        match (*ggml_get_type_traits(table.0.type_)).to_float {
            Some(to_float) => to_float(gguf_row.as_ptr().cast(), output.as_mut_ptr(), output.len() as i64),
            None => output.copy_from_slice(bytemuck::cast_slice(&gguf_row)),
        }
    }
}
