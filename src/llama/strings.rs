//! Reads C strings from llama.cpp.

use std::ffi::{CStr, c_char};
use std::ptr;

/// # Safety
/// The pointer is null or points to a NUL-terminated string.
pub(super) unsafe fn copy_c_string(text: *const c_char) -> Option<String> {
    // SAFETY: guaranteed by the caller.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// Calls a function with the semantics of `snprintf`.
pub(super) fn read_formatted_string(print: impl Fn(*mut c_char, usize) -> i32) -> Option<String> {
    let mut buffer = vec![0_u8; usize::try_from(print(ptr::null_mut(), 0)).ok()? + 1];
    print(buffer.as_mut_ptr().cast(), buffer.len());
    Some(CStr::from_bytes_until_nul(&buffer).ok()?.to_string_lossy().into())
}
