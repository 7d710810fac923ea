//! Background tasks, for work whose duration depends on a request's prompt or constraint.
//!
//! The pool grows instead of queueing, so a slow task delays no other. Process exit does not wait for its threads.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::cancellation::run_cancellable;
use crate::error::SerializedError;
use crate::panics::catch_panic;

/// As in libuv's workers, since schemas and templates recurse.
const STACK_BYTES: usize = 8 << 20;
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

struct ThreadPool {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    idle_count: usize,
}

static POOL: Mutex<ThreadPool> = Mutex::new(ThreadPool { jobs: VecDeque::new(), idle_count: 0 });
static JOB_ADDED: Condvar = Condvar::new();

fn run_worker() {
    let mut pool = POOL.lock();
    loop {
        if let Some(job) = pool.jobs.pop_front() {
            MutexGuard::unlocked(&mut pool, job);
            continue;
        }
        pool.idle_count += 1;
        let is_timed_out = JOB_ADDED.wait_for(&mut pool, IDLE_TIMEOUT).timed_out();
        pool.idle_count -= 1;
        if is_timed_out && pool.jobs.is_empty() {
            return;
        }
    }
}

/// Wakes the decode loop when a task ends or the queue changes.
#[derive(Default)]
pub struct Notifier {
    version: Mutex<u64>,
    changed: Condvar,
}

impl Notifier {
    pub fn get_version(&self) -> u64 {
        *self.version.lock()
    }

    pub fn notify(&self) {
        *self.version.lock() += 1;
        self.changed.notify_all();
    }

    /// Returns at once if there was a notification since `version` was read.
    pub fn wait_until(&self, version: u64, deadline: Instant) {
        self.changed.wait_while_until(&mut self.version.lock(), |current| *current == version, deadline);
    }
}

pub struct Task<T> {
    result: Arc<Mutex<Option<Result<T, SerializedError>>>>,
    pub start_time: Instant,
}

impl<T: Send + 'static> Task<T> {
    /// Long computations in `work` poll `is_cancelled`. A panic becomes an error.
    pub fn spawn(
        notifier: &Arc<Notifier>,
        is_cancelled: &Arc<AtomicBool>,
        work: impl FnOnce(&AtomicBool) -> Result<T, SerializedError> + Send + 'static,
    ) -> Self {
        let task = Self { result: Arc::default(), start_time: Instant::now() };
        let (result, notifier, is_cancelled) = (task.result.clone(), notifier.clone(), is_cancelled.clone());
        let mut pool = POOL.lock();
        pool.jobs.push_back(Box::new(move || {
            let value = run_cancellable(&is_cancelled, || catch_panic(|| work(&is_cancelled)));
            *result.lock() = Some(value);
            notifier.notify();
        }));
        let needs_thread = pool.jobs.len() > pool.idle_count;
        drop(pool);
        if needs_thread {
            let builder = thread::Builder::new().name("tramline-task".into()).stack_size(STACK_BYTES);
            builder.spawn(run_worker).expect("the system can start a thread");
        } else {
            JOB_ADDED.notify_one();
        }
        task
    }

    /// `None` while the task is running, and after its result was taken.
    pub fn take_result(&self) -> Option<Result<T, SerializedError>> {
        self.result.lock().take()
    }
}
