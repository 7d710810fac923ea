//! The progress and the cancellation flag of a long job. JavaScript polls the first and sets the second.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

#[derive(Default)]
pub struct JobProgress {
    fraction_bits: AtomicU32,
    is_cancelled: AtomicBool,
}

impl JobProgress {
    /// Returns false if the job is cancelled.
    pub fn report(&self, fraction: f32) -> bool {
        self.fraction_bits.store(fraction.to_bits(), Relaxed);
        !self.is_cancelled.load(Relaxed)
    }

    pub fn get_fraction(&self) -> f64 {
        f32::from_bits(self.fraction_bits.load(Relaxed)).into()
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }
}
