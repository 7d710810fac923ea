//! Serializes the forward passes of different contexts. ggml's barriers spin-wait, so two concurrent forward passes
//! that oversubscribe the cores are many times slower than two consecutive ones.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use llama_cpp_sys_2::{ggml_threadpool, ggml_threadpool_pause};
use parking_lot::{Mutex, MutexGuard};

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The address of the pool that ran last, whose threads may still be spinning. Zero if there is none.
static LAST_POOL: Mutex<usize> = Mutex::new(0);

pub struct CpuLock(MutexGuard<'static, usize>);

impl CpuLock {
    /// `None` if `interrupt` is set before the lock is acquired.
    ///
    /// # Safety
    /// The pool is alive, runs only under this lock, and is passed to `unregister_pool` before it is freed.
    pub unsafe fn acquire(pool: *mut ggml_threadpool, interrupt: &AtomicBool) -> Option<Self> {
        let attempts = std::iter::repeat_with(|| LAST_POOL.try_lock_for(LOCK_POLL_INTERVAL));
        let mut last_pool = attempts.take_while(|_| !interrupt.load(Relaxed)).flatten().next()?;
        let previous_pool = std::mem::replace(&mut *last_pool, pool.expose_provenance());
        if previous_pool != 0 && previous_pool != *last_pool {
            // SAFETY: that pool is alive, since it is still registered, and idle, since we hold the lock.
            unsafe { ggml_threadpool_pause(std::ptr::with_exposed_provenance_mut(previous_pool)) }
        }
        Some(Self(last_pool))
    }

    /// A fair unlock: the longest-waiting thread acquires the lock next.
    pub fn release(self) {
        MutexGuard::unlock_fair(self.0);
    }

    pub fn unregister_pool(pool: *mut ggml_threadpool) {
        let mut last_pool = LAST_POOL.lock();
        if *last_pool == pool.addr() {
            *last_pool = 0;
        }
    }
}
