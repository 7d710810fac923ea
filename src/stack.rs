//! Large stacks for libraries whose recursion depth grows with the input and has no limit.

use std::panic::resume_unwind;
use std::thread;

/// Only the pages in use are committed.
const STACK_BYTES: usize = 256 << 20;

/// The caller must bound the input so that `task` fits in `STACK_BYTES`. An error is returned as its message.
pub fn run_on_large_stack<T: Send, E: ToString>(task: impl FnOnce() -> Result<T, E> + Send) -> Result<T, String> {
    run_with_stack_size(STACK_BYTES, task)
}

pub fn run_with_stack_size<T: Send, E: ToString>(
    stack_bytes: usize,
    task: impl FnOnce() -> Result<T, E> + Send,
) -> Result<T, String> {
    thread::scope(|scope| {
        let task = || task().map_err(|error| error.to_string());
        let worker = thread::Builder::new().stack_size(stack_bytes).spawn_scoped(scope, task);
        worker.map_err(|error| error.to_string())?.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}
