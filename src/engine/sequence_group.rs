//! The token sequences of one request: its own and, under classifier-free guidance, the negative prompt's.

use super::image_processor::MultimodalTokens;
use super::prompt_chunks::{MIN_SHARED_PREFIX, PromptChunk};
use super::{ContextLimit, EngineError};
use crate::backend::{
    CheckpointKind, ImageSpan, KvCacheManager, ScheduledTokens, SequenceId, floor_to_chunk_boundary, is_image_token,
};
use crate::vocab::Token;

pub struct SequenceGroup {
    /// Each is a prompt and the output, less what a context shift has dropped. The request's own comes first.
    sequences: Vec<Vec<Token>>,
    /// The image chunks of the first sequence, ascending. A loaded session has none for its placeholder tokens.
    images: Vec<ImageSpan>,
    /// The KV cache's sequence for each, from `acquire` to `release`.
    ids: Vec<SequenceId>,
    /// The lengths at which to checkpoint the first sequence, ascending.
    checkpoints: Vec<(usize, CheckpointKind)>,
    context_size: usize,
    allows_shift: bool,
    pub has_shifted: bool,
}

/// A request's part of one forward pass, before drafts are added.
pub struct GroupChunk {
    pub entries: Vec<ScheduledTokens>,
    /// Whether the entries reach the end of every sequence.
    pub is_final: bool,
}

impl SequenceGroup {
    pub fn from_prompt(
        chunks: Vec<PromptChunk>,
        images: Vec<ImageSpan>,
        negative_prompt: Option<Vec<Token>>,
        limit: ContextLimit,
        allows_shift: bool,
    ) -> Result<Self, EngineError> {
        let mut group =
            Self { images, context_size: limit.size, allows_shift, ..Self::from_tokens(MultimodalTokens::default()) };
        for chunk in chunks {
            match chunk {
                PromptChunk::Tokens(tokens) => group.sequences[0].extend(tokens),
                PromptChunk::CacheBoundary(kind) => group.checkpoints.push((group.sequences[0].len(), kind)),
            }
        }
        group.sequences.extend(negative_prompt);
        group.shift_if_full();
        if group.count_free_positions() == 0 {
            return Err(EngineError::PromptTooLong { token_count: group.count_tokens(), limit });
        }
        Ok(group)
    }

    /// A sequence that is only prefilled.
    pub fn from_tokens(MultimodalTokens { tokens, images }: MultimodalTokens) -> Self {
        let (context_size, ids, checkpoints) = (tokens.len(), Vec::new(), Vec::new());
        Self {
            sequences: vec![tokens],
            images,
            ids,
            checkpoints,
            context_size,
            allows_shift: false,
            has_shifted: false,
        }
    }

    pub fn get_main_tokens(&self) -> &[Token] {
        &self.sequences[0]
    }

    /// The first `max_length` tokens of the first sequence, or fewer if that would cut an image chunk.
    pub fn copy_prefix(&self, max_length: usize) -> MultimodalTokens {
        let tokens = self.get_main_tokens();
        let length = floor_to_chunk_boundary(tokens, max_length.min(tokens.len()));
        let images = self.images.iter().take_while(|span| span.start < length).cloned().collect();
        MultimodalTokens { tokens: tokens[..length].to_vec(), images }
    }

    pub fn has_images(&self) -> bool {
        !self.images.is_empty()
    }

    /// The image chunks that are not wholly in the KV cache.
    fn get_uncached_images(&self, kv_cache: &KvCacheManager) -> &[ImageSpan] {
        let cached_length = kv_cache.get_cached_tokens(self.ids[0]).len();
        &self.images[self.images.partition_point(|span| span.get_end() <= cached_length)..]
    }

    /// The first chunk that must be encoded before the sequence can be prefilled.
    pub fn find_unencoded_image(&self, kv_cache: &KvCacheManager) -> Option<&ImageSpan> {
        self.get_uncached_images(kv_cache).iter().find(|span| span.chunk.get_embeddings().is_none())
    }

    /// The chunk of the first uncached token, if that is a placeholder.
    pub fn get_next_image(&self, kv_cache: &KvCacheManager) -> Option<&ImageSpan> {
        let cached_length = kv_cache.get_cached_tokens(self.ids[0]).len();
        self.get_uncached_images(kv_cache).first().filter(|span| span.start <= cached_length)
    }

    /// A session file has no pixels, so its tokens end at the first image that is not in the KV cache.
    pub fn truncate_at_missing_image(&mut self, kv_cache: &KvCacheManager) {
        if !self.has_images() {
            let (tokens, cached_length) = (&mut self.sequences[0], kv_cache.get_cached_tokens(self.ids[0]).len());
            tokens.truncate(
                (cached_length..tokens.len()).find(|&index| is_image_token(tokens[index])).unwrap_or(usize::MAX),
            );
        }
    }

    pub fn get_main_id(&self) -> SequenceId {
        self.ids[0]
    }

    pub fn count_sequences(&self) -> usize {
        self.sequences.len()
    }

    /// How many tokens each sequence can gain before the context is full.
    pub fn count_free_positions(&self) -> usize {
        self.context_size.saturating_sub(self.count_tokens()) / self.sequences.len()
    }

    /// How many tokens can be generated, context shifts included.
    pub fn get_generation_capacity(&self) -> usize {
        if self.allows_shift { usize::MAX } else { self.count_free_positions() }
    }

    pub fn count_cached_tokens(&self, kv_cache: &KvCacheManager) -> usize {
        self.ids.iter().map(|&id| kv_cache.get_cached_tokens(id).len()).sum()
    }

    pub fn count_uncached_tokens(&self, kv_cache: &KvCacheManager) -> usize {
        self.count_tokens() - self.count_cached_tokens(kv_cache)
    }

    /// `reserved_count` tokens at the end of each sequence are left uncached, because their logits are required.
    pub fn acquire(&mut self, kv_cache: &mut KvCacheManager, reserved_count: usize) {
        let prefixes: Vec<_> = self.sequences.iter().map(|tokens| &tokens[..tokens.len() - reserved_count]).collect();
        let common_length = kv_cache.get_max_common_prefix(prefixes[0]);
        self.ids = prefixes.into_iter().map(|prefix| kv_cache.acquire_sequence(prefix)).collect();
        // Another prompt diverged here without a checkpoint, so a third one probably will.
        if common_length >= kv_cache.get_cached_tokens(self.ids[0]).len() + MIN_SHARED_PREFIX {
            self.add_shared_prefix(common_length);
        }
    }

    pub fn release(&mut self, kv_cache: &mut KvCacheManager) {
        self.ids.drain(..).for_each(|id| kv_cache.release_sequence(id));
    }

    pub fn reuse_cached_prefixes(&self, kv_cache: &mut KvCacheManager, reserved_count: usize) {
        for (&id, tokens) in self.ids.iter().zip(&self.sequences) {
            kv_cache.reuse_cached_prefix(id, &tokens[..tokens.len() - reserved_count]);
        }
    }

    /// Has the first sequence checkpointed at `length`.
    pub fn add_shared_prefix(&mut self, length: usize) {
        let length = floor_to_chunk_boundary(self.get_main_tokens(), length);
        match self.checkpoints.binary_search_by_key(&length, |checkpoint| checkpoint.0) {
            Ok(index) => self.checkpoints[index].1 = CheckpointKind::SharedPrefix,
            Err(index) => self.checkpoints.insert(index, (length, CheckpointKind::SharedPrefix)),
        }
    }

    pub fn push_tokens(&mut self, tokens: &[Token]) {
        self.sequences.iter_mut().for_each(|sequence| sequence.extend(tokens));
    }

    /// Removes the last `count` tokens of each sequence, but never all that a context shift has left.
    pub fn pop_tokens(&mut self, count: usize) {
        self.sequences.iter_mut().for_each(|sequence| sequence.truncate(sequence.len().saturating_sub(count).max(1)));
    }

    /// Truncates each cached sequence to its own length plus `length_change`.
    pub fn truncate_cache(&self, kv_cache: &mut KvCacheManager, length_change: isize) {
        for (&id, tokens) in self.ids.iter().zip(&self.sequences) {
            kv_cache.truncate(id, tokens.len().saturating_add_signed(length_change));
        }
    }

    /// Drops the middle, where the oldest turns are, and keeps the instructions at the start. What follows the gap
    /// is prefilled again, which is exact on every kind of model. Returns whether it shifted.
    pub fn shift_if_full(&mut self) -> bool {
        if !self.allows_shift || self.count_free_positions() > 0 {
            return false;
        }
        let max_length = (self.context_size * 2 / 3 / self.sequences.len()).max(1);
        let head_length = max_length / 3;
        for tokens in self.sequences.iter_mut().filter(|tokens| tokens.len() > max_length) {
            tokens.drain(head_length..tokens.len() - (max_length - head_length));
        }
        self.checkpoints.retain(|&(length, _)| length <= head_length);
        self.has_shifted = true;
        true
    }

    /// The next uncached tokens, at most `max_tokens` of them. Unless the chunk is final, `reserved_count` tokens of
    /// each sequence stay uncached. They are either text or part of one image chunk, and a non-causal one is whole.
    pub fn get_next_chunk(&self, kv_cache: &KvCacheManager, max_tokens: usize, reserved_count: usize) -> GroupChunk {
        let capabilities = kv_cache.capabilities;
        let get_start = |index: usize| kv_cache.get_cached_tokens(self.ids[index]).len();
        let get_checkpoints = |index: usize, end: usize| -> Vec<_> {
            let is_in_chunk = |&(length, _): &(usize, _)| index == 0 && get_start(0) < length && length <= end;
            self.checkpoints.iter().copied().filter(is_in_chunk).filter(|_| kv_cache.uses_checkpoints()).collect()
        };
        let create_entry = |index: usize, max_count: usize| {
            let (tokens, start) = (&self.sequences[index], get_start(index));
            let mut end = tokens.len().min(start + max_count);
            let image = self.get_next_image(kv_cache).filter(|_| index == 0);
            match (image, self.get_uncached_images(kv_cache).first().filter(|_| index == 0)) {
                (Some(span), _) if span.chunk.get_shape().is_causal => end = end.min(span.get_end()),
                (Some(span), _) => end = span.get_end(),
                (None, Some(later_span)) => end = end.min(later_span.start),
                (None, None) => {}
            }
            // A checkpoint can be taken only within the rollback range.
            if let Some(&(length, _)) = get_checkpoints(index, end).first()
                && end - length > capabilities.max_rollback
            {
                end = length;
            }
            let entry = ScheduledTokens::new(self.ids[index], tokens[start..end].to_vec(), Vec::new());
            ScheduledTokens { checkpoints: get_checkpoints(index, end), image: image.cloned(), ..entry }
        };

        let (indices, uncached_count) = (0..self.sequences.len(), self.count_uncached_tokens(kv_cache));
        if uncached_count <= max_tokens {
            let mut entries: Vec<_> = indices.clone().map(|index| create_entry(index, max_tokens)).collect();
            // Where no logits are required, one of the sequences may be cached entirely.
            entries.retain(|entry| !entry.tokens.is_empty());
            let has_valid_shape =
                !capabilities.is_recurrent || entries.iter().all(|entry| entry.tokens.len() == entries[0].tokens.len());
            if has_valid_shape && entries.iter().map(|entry| entry.tokens.len()).sum::<usize>() == uncached_count {
                return GroupChunk { entries, is_final: true };
            }
        }
        // Equal chunks, so that the last is neither wastefully short nor too long for a draft.
        let chunk_size = uncached_count.div_ceil(uncached_count.div_ceil(capabilities.batch_size).max(1));
        let mut entries = indices.map(|index| {
            let available_count = (self.sequences[index].len() - get_start(index)).saturating_sub(reserved_count);
            create_entry(index, available_count.min(chunk_size).min(max_tokens))
        });
        GroupChunk { entries: entries.find(|entry| !entry.tokens.is_empty()).into_iter().collect(), is_final: false }
    }

    fn count_tokens(&self) -> usize {
        self.sequences.iter().map(Vec::len).sum()
    }
}
