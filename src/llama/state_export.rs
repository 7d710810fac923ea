//! Streams a sequence's state from the KV cache to a writer, without a copy of the whole state in memory.

use std::ffi::c_void;
use std::io::{self, Write};

use llama_cpp_sys_2::llama_seq_id;

use super::runner::Runner;
use super::shim;

struct Destination<'a> {
    writer: &'a mut dyn Write,
    /// After an error, the remaining bytes are discarded.
    result: io::Result<()>,
}

/// # Safety
/// `destination` points to a `Destination`, and `bytes` to `byte_count` bytes.
unsafe extern "C" fn write_bytes(destination: *mut c_void, bytes: *const u8, byte_count: usize) {
    // SAFETY: the caller's contract.
    let destination = unsafe { &mut *destination.cast::<Destination>() };
    if destination.result.is_ok() && byte_count > 0 {
        // SAFETY: the caller's contract.
        destination.result = destination.writer.write_all(unsafe { std::slice::from_raw_parts(bytes, byte_count) });
    }
}

/// Writes the bytes that `llama_state_seq_get_data` would return.
pub fn write_state(runner: &Runner, id: llama_seq_id, writer: &mut dyn Write) -> io::Result<()> {
    let mut destination = Destination { writer, result: Ok(()) };
    // SAFETY: the context is alive, and `destination` outlives the call.
    let is_exported =
        unsafe { shim::tramline_export_state(runner.as_ptr(), id, write_bytes, (&raw mut destination).cast()) };
    destination.result?;
    if is_exported { Ok(()) } else { Err(io::Error::other(format!("llama.cpp failed to serialize sequence {id}"))) }
}
