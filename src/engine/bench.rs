//! Times plain forward passes, without drafts or sampling.

use std::sync::atomic::AtomicBool;
use std::time::Instant;

use serde::Deserialize;

use super::EngineError;
use crate::backend::{BackendError, KvCacheManager, ScheduledTokens};

/// `pl` sequences each prefill `pp` tokens and then decode `tg`, in `nr` repetitions.
#[derive(Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Bench {
    pp: u32,
    tg: u32,
    pl: u32,
    nr: u32,
}

impl Bench {
    /// Returns the mean seconds of prefill and of decode. It leaves the KV cache empty.
    pub(super) fn run(&self, kv_cache: &mut KvCacheManager, interrupt: &AtomicBool) -> Result<Vec<f32>, EngineError> {
        let ([pp, tg, pl], capabilities) =
            ([self.pp, self.tg, self.pl].map(|count| count as usize), kv_cache.capabilities);
        let (max_sequences, context_size) =
            (capabilities.sequence_count.min(capabilities.max_outputs), capabilities.context_size);
        if self.nr == 0 || !(1..=max_sequences).contains(&pl) || pl * (pp + tg) > context_size {
            return Err(EngineError::InvalidOption(format!(
                "bench needs nr from 1, pl from 1 to {max_sequences}, and pl * (pp + tg) up to n_ctx={context_size}"
            )));
        }
        let mut mean_seconds = vec![0.0; 2];
        let result = (0..self.nr).try_for_each(|_| {
            let seconds = self.time_repetition(kv_cache, interrupt)?;
            mean_seconds.iter_mut().zip(seconds).for_each(|(mean, seconds)| *mean += seconds / self.nr as f32);
            Ok(())
        });
        kv_cache.clear();
        result.map(|()| mean_seconds).map_err(EngineError::Backend)
    }

    fn time_repetition(&self, kv_cache: &mut KvCacheManager, interrupt: &AtomicBool) -> Result<[f32; 2], BackendError> {
        kv_cache.clear();
        let sequences: Vec<_> = (0..self.pl).map(|_| kv_cache.acquire_sequence(&[])).collect();
        let (prompt, prefill_start) = (vec![0; self.pp as usize], Instant::now());
        for &sequence in &sequences {
            for chunk in prompt.chunks(kv_cache.capabilities.batch_size) {
                kv_cache.forward(&[ScheduledTokens::new(sequence, chunk.to_vec(), vec![None])], interrupt)?;
            }
        }
        let decode_start = Instant::now();
        let batch: Vec<_> =
            sequences.iter().map(|&sequence| ScheduledTokens::new(sequence, vec![0], vec![None])).collect();
        (0..self.tg).try_for_each(|_| kv_cache.forward(&batch, interrupt))?;
        Ok([(decode_start - prefill_start).as_secs_f32(), decode_start.elapsed().as_secs_f32()])
    }
}
