//! Tracks calls into llama.cpp from background threads, which process exit does not join.
//!
//! Exit destroys llama.cpp's static data, so it must first wait for those calls.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::RwLock;

static RUNNING_CALLS: RwLock<()> = RwLock::new(());

/// Returns `None`, without running `call`, if `is_cancelled` is set.
pub fn run_unless_cancelled<T>(is_cancelled: &AtomicBool, call: impl FnOnce() -> T) -> Option<T> {
    let _guard = RUNNING_CALLS.read();
    (!is_cancelled.load(SeqCst)).then(call)
}

/// Cancel every request first, so that no new call starts.
pub fn wait_for_running_calls() {
    drop(RUNNING_CALLS.write());
}
