//! Views of ggml's tensors.

use std::ffi::CStr;

use llama_cpp_sys_2::*;

use crate::kernels::{CacheFormat, CacheRows, Matrix, Output, StridedRows};

/// A tensor that ggml passes to a hook. It and its sources outlive the call.
#[derive(Clone, Copy)]
pub struct Tensor<'a>(pub &'a ggml_tensor);

impl<'a> Tensor<'a> {
    pub fn get_source(self, index: usize) -> Option<Self> {
        // SAFETY: a source is null or lives as long as the tensor.
        unsafe { self.0.src[index].as_ref() }.map(Self)
    }

    pub fn has_type(self, element_type: ggml_type) -> bool {
        self.0.type_ == element_type
    }

    pub fn has_contiguous_floats(self) -> bool {
        // SAFETY: it reads only the tensor's own fields.
        self.has_type(GGML_TYPE_F32) && unsafe { ggml_is_contiguous(self.0) }
    }

    pub fn is_weight(self) -> bool {
        // SAFETY: the buffer outlives its tensors.
        !self.0.buffer.is_null()
            && unsafe { ggml_backend_buffer_get_usage(self.0.buffer) } == GGML_BACKEND_BUFFER_USAGE_WEIGHTS
    }

    pub fn get_name(self) -> &'a [u8] {
        CStr::from_bytes_until_nul(bytemuck::cast_slice(&self.0.name)).map_or(&[], CStr::to_bytes)
    }

    pub fn get_shape(self) -> [usize; 4] {
        self.0.ne.map(|count| count as usize)
    }

    pub fn get_byte_count(self) -> usize {
        // SAFETY: it reads only the tensor's own fields.
        unsafe { ggml_nbytes(self.0) }
    }

    /// The format and shape of one 2D slice, if the kernels support the format.
    pub fn get_matrix(self) -> Option<Matrix> {
        let [column_count, row_count, ..] = self.get_shape();
        Matrix::new(self.0.type_ as _, row_count, column_count)
    }

    pub fn get_float_parameter(self, index: usize) -> f32 {
        f32::from_bits(self.0.op_params[index] as u32)
    }

    /// The first `byte_count` bytes of a tensor whose data is computed or loaded.
    ///
    /// # Safety
    /// The data has `byte_count` bytes of `T`s, and nothing writes them during `'a`.
    pub unsafe fn as_slice<T>(self, byte_count: usize) -> &'a [T] {
        // SAFETY: guaranteed by the caller.
        unsafe { std::slice::from_raw_parts(self.0.data.cast(), byte_count / size_of::<T>()) }
    }

    /// The tensor's rows in order, for any strides.
    ///
    /// # Safety
    /// It is a source of the running operation, and holds `T`s.
    pub unsafe fn iter_rows<T: 'a>(self) -> impl Iterator<Item = &'a [T]> {
        // SAFETY: guaranteed by the caller.
        let data: &[T] = unsafe { self.as_slice(self.get_byte_count()) };
        let ([width, row_count, matrix_count, batch_count], stride) = (self.get_shape(), self.0.nb);
        (0..row_count * matrix_count * batch_count).map(move |i| {
            let start = i % row_count * stride[1]
                + i / row_count % matrix_count * stride[2]
                + i / row_count / matrix_count * stride[3];
            &data[start / size_of::<T>()..][..width]
        })
    }

    /// An attention operand. `None` if the tensor has a fourth dimension or its type is not `element_type`.
    ///
    /// # Safety
    /// It is a source of the running operation, and `T` is a byte or the element of `element_type`.
    pub unsafe fn get_strided_rows<T>(self, element_type: ggml_type) -> Option<StridedRows<'a, T>> {
        // SAFETY: these only read ggml's type table.
        let (block_size, row_size) =
            unsafe { (ggml_type_size(self.0.type_), ggml_row_size(self.0.type_, self.0.ne[0])) };
        let ([_, position_count, head_count, stream_count], stride) =
            (self.get_shape(), self.0.nb.map(|bytes| bytes / size_of::<T>()));
        (self.has_type(element_type) && self.0.nb[0] == block_size && stream_count == 1).then(|| StridedRows {
            // SAFETY: guaranteed by the caller.
            data: unsafe { self.as_slice(self.get_byte_count()) },
            width: row_size / size_of::<T>(),
            position_count,
            position_stride: stride[1],
            head_count,
            head_stride: stride[2],
        })
    }

    /// The keys or the values of attention, if the kernel supports their type.
    ///
    /// # Safety
    /// It is a source of the running operation.
    pub unsafe fn get_cache_rows(self) -> Option<CacheRows<'a>> {
        let format = match self.0.type_ {
            GGML_TYPE_F16 => CacheFormat::F16,
            GGML_TYPE_Q8_0 => CacheFormat::Q8_0,
            _ => return None,
        };
        // SAFETY: guaranteed by the caller.
        Some(CacheRows { bytes: unsafe { self.get_strided_rows(self.0.type_) }?, format })
    }

    /// One sequence of a tensor whose dimensions are the element, the head, the token and the sequence.
    ///
    /// # Safety
    /// It is a source of the running operation, and holds floats in contiguous rows.
    pub unsafe fn get_sequence_rows(self, sequence: usize) -> StridedRows<'a, f32> {
        let ([width, head_count, position_count, _], stride) =
            (self.get_shape(), self.0.nb.map(|bytes| bytes / size_of::<f32>()));
        // SAFETY: guaranteed by the caller.
        let data = &unsafe { self.as_slice(self.get_byte_count()) }[sequence * stride[3]..];
        StridedRows { data, width, position_count, position_stride: stride[2], head_count, head_stride: stride[1] }
    }

    /// # Safety
    /// It holds contiguous floats, which only the running operation or the caller accesses.
    pub unsafe fn as_output(self) -> Output<'a> {
        // SAFETY: guaranteed by the caller.
        unsafe { Output::new(self.0.data.cast(), self.get_byte_count() / size_of::<f32>()) }
    }
}
