//! Every kernel, on every instruction set that this processor has, against its definition.
#![cfg(feature = "llama")]
#![allow(unsafe_code)]

mod attention;
mod gelu;
mod matmul;
#[path = "../support/mod.rs"]
mod support;

use std::sync::Barrier;

use llama_cpp_sys_2::*;
use tramline::kernels::{InstructionSet, Output, Worker, WorkerGroup};

/// Runs one operation on a new worker group. Elements that it does not write are NaN.
fn run_operation(
    instructions: InstructionSet,
    thread_count: usize,
    output_length: usize,
    operation: impl Fn(Worker, Output) + Sync,
) -> Vec<f32> {
    let mut result = vec![f32::NAN; output_length];
    let (workers, barrier) = (WorkerGroup::new(instructions, thread_count), Barrier::new(thread_count));
    let address = result.as_mut_ptr().expose_provenance();
    std::thread::scope(|scope| {
        for index in 0..thread_count {
            let (workers, barrier, operation) = (&workers, &barrier, &operation);
            // SAFETY: each thread joins once with its own index, and only the operation accesses the result.
            scope.spawn(move || unsafe {
                let wait = || _ = barrier.wait();
                let output = Output::new(std::ptr::with_exposed_provenance_mut(address), output_length);
                operation(workers.join(index, &wait), output);
            });
        }
    });
    result
}

/// Converts `values` to `ggml_type` with ggml's code.
fn quantize_row(ggml_type: ggml_type, values: &[f32]) -> Vec<u8> {
    tramline::llama::init();
    // SAFETY: the buffer has the size of the converted row, and no type needs more alignment than the allocator gives.
    unsafe {
        let mut bytes = vec![0; ggml_row_size(ggml_type, values.len() as i64)];
        let from_float = (*ggml_get_type_traits_cpu(ggml_type)).from_float.unwrap();
        from_float(values.as_ptr(), bytes.as_mut_ptr().cast(), values.len() as i64);
        bytes
    }
}

fn dequantize_row(ggml_type: ggml_type, bytes: &[u8]) -> Vec<f32> {
    // SAFETY: `bytes` holds `values.len()` elements.
    unsafe {
        let mut values = vec![0.0; bytes.len() / ggml_type_size(ggml_type) * ggml_blck_size(ggml_type) as usize];
        let to_float = (*ggml_get_type_traits(ggml_type)).to_float.unwrap();
        to_float(bytes.as_ptr().cast(), values.as_mut_ptr(), values.len() as i64);
        values
    }
}

#[test]
fn this_processor_has_kernels() {
    assert!(!InstructionSet::available().is_empty(), "the other tests of this target would check nothing");
}
