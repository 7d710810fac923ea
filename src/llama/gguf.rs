//! Writes GGUF files with ggml's writer and quantizer, a few rows at a time.

use std::ffi::{CStr, CString};
use std::io::{self, Write};
use std::ptr::{self, NonNull};

use llama_cpp_sys_2 as sys;
use serde_json::Value;

/// The number of weights that are buffered at once.
const CHUNK_WEIGHT_COUNT: usize = 1 << 20;
/// ggml truncates a longer tensor name.
const MAX_NAME_BYTES: usize = 63;

pub enum Metadata<'a> {
    Bool(bool),
    U32(u32),
    F32(f32),
    Text(&'a str),
    I32s(&'a [i32]),
    F32s(&'a [f32]),
    Texts(&'a [String]),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TensorType {
    F32,
    F16,
    Q8_0,
    Q4_0,
}

impl TensorType {
    fn to_ggml(self) -> sys::ggml_type {
        match self {
            Self::F32 => sys::GGML_TYPE_F32,
            Self::F16 => sys::GGML_TYPE_F16,
            Self::Q8_0 => sys::GGML_TYPE_Q8_0,
            Self::Q4_0 => sys::GGML_TYPE_Q4_0,
        }
    }

    /// Whether a row of this length is a whole number of blocks.
    pub fn supports_column_count(self, column_count: usize) -> bool {
        // SAFETY: a lookup by a valid type.
        column_count.is_multiple_of(unsafe { sys::ggml_blck_size(self.to_ggml()) } as usize)
    }
}

/// A matrix, or with one row a vector.
#[derive(Debug, Clone)]
pub struct Tensor {
    pub name: String,
    pub row_count: usize,
    pub column_count: usize,
    pub tensor_type: TensorType,
}

/// Set the metadata, add the tensors, then write.
pub struct GgufWriter {
    gguf: NonNull<sys::gguf_context>,
    tensors: Vec<Tensor>,
}

impl Default for GgufWriter {
    fn default() -> Self {
        // SAFETY: it has no preconditions.
        let gguf = NonNull::new(unsafe { sys::gguf_init_empty() }).expect("ggml allocates a context");
        Self { gguf, tensors: Vec::new() }
    }
}

fn create_input_error(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

impl GgufWriter {
    pub fn set_metadata(&mut self, key: &str, value: Metadata) -> io::Result<()> {
        if key.is_empty() || key == "general.alignment" {
            return Err(create_input_error(format!("the key {key:?} is reserved")));
        }
        let name = CString::new(key)?;
        let (gguf, key) = (self.gguf.as_ptr(), name.as_ptr());
        // SAFETY: the context is alive and the key is not reserved. Strings end in NUL, lengths are the slices'
        // own, and ggml copies everything before it returns.
        unsafe {
            match value {
                Metadata::Bool(flag) => sys::gguf_set_val_bool(gguf, key, flag),
                Metadata::U32(number) => sys::gguf_set_val_u32(gguf, key, number),
                Metadata::F32(number) => sys::gguf_set_val_f32(gguf, key, number),
                Metadata::Text(text) => sys::gguf_set_val_str(gguf, key, CString::new(text)?.as_ptr()),
                Metadata::I32s(list) => {
                    sys::gguf_set_arr_data(gguf, key, sys::GGUF_TYPE_INT32, list.as_ptr().cast(), list.len())
                }
                Metadata::F32s(list) => {
                    sys::gguf_set_arr_data(gguf, key, sys::GGUF_TYPE_FLOAT32, list.as_ptr().cast(), list.len())
                }
                Metadata::Texts(list) => {
                    let texts = list.iter().map(|text| CString::new(text.as_str())).collect::<Result<Vec<_>, _>>()?;
                    let mut pointers: Vec<_> = texts.iter().map(|text| text.as_ptr()).collect();
                    sys::gguf_set_arr_str(gguf, key, pointers.as_mut_ptr(), pointers.len())
                }
            }
        }
        Ok(())
    }

    /// Sets each field of an object. An integer is a U32, another number an F32, and an array holds F32s.
    pub fn set_json_metadata(&mut self, key_prefix: &str, fields: &Value) -> io::Result<()> {
        for (key, value) in fields.as_object().into_iter().flatten() {
            let floats: Vec<f32>;
            let value = match value {
                Value::Bool(flag) => Metadata::Bool(*flag),
                Value::String(text) => Metadata::Text(text),
                Value::Number(number) if number.is_u64() => Metadata::U32(serde_json::from_value(value.clone())?),
                Value::Number(_) => Metadata::F32(serde_json::from_value(value.clone())?),
                _ => {
                    floats = serde_json::from_value(value.clone())?;
                    Metadata::F32s(&floats)
                }
            };
            self.set_metadata(&format!("{key_prefix}{key}"), value)?;
        }
        Ok(())
    }

    pub fn add_tensor(&mut self, tensor: Tensor) -> io::Result<()> {
        self.add_stacked_tensor(tensor, [1, 1])
    }

    /// Adds a tensor whose rows form equal matrices, as a mixture's experts do. `outer_shape` is its third and fourth
    /// dimensions.
    pub fn add_stacked_tensor(&mut self, tensor: Tensor, outer_shape: [usize; 2]) -> io::Result<()> {
        let Tensor { name, row_count, column_count, tensor_type } = &tensor;
        let is_within_limits = [row_count, column_count].iter().all(|length| (1..=1 << 24).contains(*length));
        if !is_within_limits
            || !row_count.is_multiple_of(outer_shape[0] * outer_shape[1])
            || !tensor_type.supports_column_count(*column_count)
        {
            return Err(create_input_error(format!(
                "tensor {name} has an invalid shape for {tensor_type:?}: {row_count} rows, {column_count} columns"
            )));
        }
        if name.len() > MAX_NAME_BYTES || self.tensors.iter().any(|other| other.name == *name) {
            return Err(create_input_error(format!(
                "the tensor name {name} exceeds {MAX_NAME_BYTES} bytes or is a duplicate"
            )));
        }
        self.add_tensor_info(&CString::new(name.as_str())?, &tensor, outer_shape);
        self.tensors.push(tensor);
        Ok(())
    }

    fn add_tensor_info(&mut self, name: &CStr, tensor: &Tensor, [matrix_count, batch_count]: [usize; 2]) {
        // SAFETY: the scratch context has capacity for one tensor without data, whose name and shape
        // `add_stacked_tensor` has checked.
        // gguf_add_tensor copies the description, so the scratch context can be freed.
        unsafe {
            let mem_size = sys::ggml_tensor_overhead();
            let scratch =
                sys::ggml_init(sys::ggml_init_params { mem_size, mem_buffer: ptr::null_mut(), no_alloc: true });
            let shape = [tensor.column_count, tensor.row_count / matrix_count / batch_count, matrix_count, batch_count];
            let info = sys::ggml_new_tensor(
                scratch,
                tensor.tensor_type.to_ggml(),
                4,
                shape.map(|length| length as i64).as_ptr(),
            );
            sys::gguf_add_tensor(self.gguf.as_ptr(), sys::ggml_set_name(info, name.as_ptr()));
            sys::ggml_free(scratch);
        }
    }

    /// Calls `fill_row(tensor_index, row_index, weights)` for each row. Tensors are indexed in insertion order.
    pub fn write<E: From<io::Error>>(
        &self,
        mut output: impl Write,
        mut fill_row: impl FnMut(usize, usize, &mut [f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        output.write_all(&self.serialize_header())?;
        // SAFETY: the context is alive.
        let alignment = unsafe { sys::gguf_get_alignment(self.gguf.as_ptr()) };
        for (index, tensor) in self.tensors.iter().enumerate() {
            let chunk_row_count = CHUNK_WEIGHT_COUNT.div_ceil(tensor.column_count);
            let mut written_bytes = 0;
            for first_row in (0..tensor.row_count).step_by(chunk_row_count) {
                let mut weights = vec![0.0; chunk_row_count.min(tensor.row_count - first_row) * tensor.column_count];
                for (row, weights) in (first_row..).zip(weights.chunks_mut(tensor.column_count)) {
                    fill_row(index, row, weights)?;
                }
                written_bytes += write_rows(&mut output, tensor, &weights)?;
            }
            output.write_all(&vec![0; written_bytes.next_multiple_of(alignment) - written_bytes])?;
        }
        Ok(output.flush()?)
    }

    fn serialize_header(&self) -> Vec<u8> {
        // SAFETY: the context is alive, and the buffer has the size that ggml requires.
        unsafe {
            let mut header = vec![0u8; sys::gguf_get_meta_size(self.gguf.as_ptr())];
            sys::gguf_get_meta_data(self.gguf.as_ptr(), header.as_mut_ptr().cast());
            header
        }
    }
}

fn write_rows(output: &mut impl Write, tensor: &Tensor, weights: &[f32]) -> io::Result<usize> {
    let (row_count, column_count) = ((weights.len() / tensor.column_count) as i64, tensor.column_count as i64);
    // No type has a larger size or a stricter alignment than f32.
    let mut quantized = vec![0f32; weights.len()];
    // SAFETY: `weights` is whole rows of whole blocks, `quantized` is large enough, and none of our types needs an
    // importance matrix. ggml returns how many bytes it wrote.
    let bytes = unsafe {
        let (source, destination) = (weights.as_ptr(), quantized.as_mut_ptr().cast());
        let size = sys::ggml_quantize_chunk(
            tensor.tensor_type.to_ggml(),
            source,
            destination,
            0,
            row_count,
            column_count,
            ptr::null(),
        );
        std::slice::from_raw_parts(destination.cast::<u8>(), size)
    };
    output.write_all(bytes)?;
    Ok(bytes.len())
}

impl Drop for GgufWriter {
    fn drop(&mut self) {
        // SAFETY: the context is owned by `self` and is not used again.
        unsafe { sys::gguf_free(self.gguf.as_ptr()) }
    }
}
