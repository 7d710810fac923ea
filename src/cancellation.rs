//! Cooperative cancellation, through a thread-local flag that long loops poll.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

thread_local! {
    static CURRENT_FLAG: RefCell<Option<Arc<AtomicBool>>> = const { RefCell::new(None) };
}

/// Restores the enclosing call's flag, also during unwinding.
struct FlagGuard(Option<Arc<AtomicBool>>);

impl Drop for FlagGuard {
    fn drop(&mut self) {
        CURRENT_FLAG.set(self.0.take());
    }
}

/// Installs `flag` for the current thread while `work` runs. Threads that `work` spawns do not inherit it.
pub fn run_cancellable<T>(flag: &Arc<AtomicBool>, work: impl FnOnce() -> T) -> T {
    let _guard = FlagGuard(CURRENT_FLAG.replace(Some(flag.clone())));
    work()
}

/// Whether the flag of the innermost `run_cancellable` call is set.
pub fn is_cancelled() -> bool {
    CURRENT_FLAG.with_borrow(|flag| flag.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed)))
}
