//! llama.cpp's log. llama.cpp reports the cause of a failure only there, so the first error is captured. Other lines
//! are discarded unless a host has enabled logging.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_void};

use llama_cpp_sys_2::*;
use parking_lot::Mutex;

/// Loading a model logs a few lines for each layer.
const MAX_LINE_COUNT: usize = 10_000;

/// A level and a text.
type LogLine = (&'static str, String);

/// Hosts poll it, since no native thread calls into them.
static LINES: Mutex<Option<VecDeque<LogLine>>> = Mutex::new(None);

thread_local! {
    static FIRST_ERROR: RefCell<Option<String>> = const { RefCell::new(None) };
}

pub(super) unsafe extern "C" fn record_line(level: ggml_log_level, text: *const c_char, _: *mut c_void) {
    // SAFETY: llama.cpp passes a NUL-terminated string.
    let line = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    if level == GGML_LOG_LEVEL_ERROR {
        let message = line.split_once(": ").filter(|(name, _)| !name.contains(' ')).map_or(&*line, |split| split.1);
        FIRST_ERROR.set(FIRST_ERROR.take().or_else(|| Some(message.trim().to_owned())));
    }
    if let Some(lines) = &mut *LINES.lock() {
        let level = match level {
            GGML_LOG_LEVEL_ERROR => "error",
            GGML_LOG_LEVEL_WARN => "warn",
            GGML_LOG_LEVEL_DEBUG => "debug",
            _ => "info",
        };
        lines.drain(..usize::from(lines.len() == MAX_LINE_COUNT));
        lines.push_back((level, line.into()));
    }
}

/// The lines since the last call. `is_enabled` sets whether later lines are buffered.
pub fn take_lines(is_enabled: bool) -> VecDeque<LogLine> {
    std::mem::replace(&mut *LINES.lock(), is_enabled.then(VecDeque::new)).unwrap_or_default()
}

/// The first error that this thread has logged since the last call.
pub(super) fn take_first_error() -> Option<String> {
    FIRST_ERROR.take()
}

/// Runs a call into llama.cpp. If it returns `None`, returns the first error that it logged.
pub(super) fn capture_error_log<T>(call: impl FnOnce() -> Option<T>) -> Result<T, String> {
    FIRST_ERROR.take();
    call().ok_or_else(|| FIRST_ERROR.take().unwrap_or_else(|| "llama.cpp logged no error message".into()))
}
