//! A small model with the same vocabulary, queried where the cheaper sources are uncertain.

use std::sync::atomic::AtomicBool;

use super::predictions::{TOP_TOKEN_COUNT, get_top_probabilities};
use crate::backend::{Backend, BackendError, CheckpointKind, KvCacheManager, Mask, ScheduledTokens, SequenceId};
use crate::sampling::Candidates;
use crate::vocab::Token;

/// The approximate rate at which a small model agrees with a large one on tokens that n-grams do not predict.
const TYPICAL_ACCEPTANCE: f32 = 0.7;

pub struct DraftModel {
    kv_cache: KvCacheManager,
    /// Its forward pass, as a fraction of the target model's.
    relative_cost: f32,
    vocabulary_size: usize,
    candidates: Candidates,
}

impl DraftModel {
    pub fn new(backend: Box<dyn Backend>, target_weight_bytes: u64, vocabulary_size: usize) -> Self {
        let relative_cost = backend.get_capabilities().weight_bytes as f32 / target_weight_bytes as f32;
        let kv_cache = KvCacheManager::new(backend, None);
        Self { kv_cache, relative_cost, vocabulary_size, candidates: Candidates::default() }
    }

    /// Whether a query is expected to save time at a position that the draft reaches with `prefix_probability`, where
    /// the other sources propose a token with `probability`.
    pub fn should_query(&self, prefix_probability: f32, probability: f32) -> bool {
        prefix_probability * (TYPICAL_ACCEPTANCE - probability) > 1.5 * self.relative_cost
    }

    /// The two most probable tokens after `context`, whose first `verified_length` tokens are not a draft.
    /// A failure only loses the proposal.
    pub fn predict_next(
        &mut self,
        context: &[Token],
        verified_length: usize,
        mask: &Mask,
        interrupt: &AtomicBool,
    ) -> Option<Vec<(Token, f32)>> {
        if context.len() > self.kv_cache.capabilities.context_size {
            return None;
        }
        let sequence = self.kv_cache.acquire_sequence(&context[..context.len() - 1]);
        let result = self.prefill_tokens(sequence, &context[..verified_length], interrupt).and_then(|()| {
            // Each query is a forward pass of its own, and rollback is limited to the last forward pass.
            if self.kv_cache.capabilities.is_recurrent && context.len() > verified_length {
                self.kv_cache.save_checkpoint(sequence, verified_length, CheckpointKind::PromptEnd);
            }
            self.prefill_tokens(sequence, context, interrupt)
        });
        self.kv_cache.release_sequence(sequence);
        // Its threads would otherwise spin against the target model's.
        self.kv_cache.pause_threadpool();
        result.ok()?;
        // The two vocabularies may be padded to different sizes.
        let logits = self.kv_cache.get_logits().pop()?;
        let top = self.candidates.select_top(
            &logits[..logits.len().min(self.vocabulary_size)],
            mask.as_deref(),
            TOP_TOKEN_COUNT,
        );
        Some(top.iter().map(|candidate| candidate.token).zip(get_top_probabilities(top)).collect())
    }

    pub fn clear(&mut self) {
        self.kv_cache.clear();
    }

    fn prefill_tokens(
        &mut self,
        sequence: SequenceId,
        tokens: &[Token],
        interrupt: &AtomicBool,
    ) -> Result<(), BackendError> {
        loop {
            let uncached = tokens.get(self.kv_cache.get_cached_tokens(sequence).len()..).unwrap_or_default();
            let Some(chunk) = uncached.chunks(self.kv_cache.capabilities.batch_size).next() else { return Ok(()) };
            match self.kv_cache.forward(&[ScheduledTokens::new(sequence, chunk.to_vec(), vec![None])], interrupt) {
                Err(BackendError::KvCacheFull { .. }) if self.kv_cache.evict_idle_sequence() => {}
                result => result?,
            }
        }
    }
}
