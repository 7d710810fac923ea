//! The only owner of a backend's sequences: prefix reuse, LRU eviction, rollback, checkpoints and fork.

use std::io::{self, Write};
use std::sync::atomic::AtomicBool;

use super::checkpoints::{CheckpointKind, CheckpointStore};
use super::{
    Backend, BackendCapabilities, BackendError, BatchEntry, CostTable, ImageSpan, Mask, SequenceId, StateFingerprint,
    floor_to_chunk_boundary,
};
use crate::vocab::Token;

/// An idle sequence is reused in place if that discards at most this many tokens. Otherwise it is forked.
const MAX_DISCARDED_TOKENS: usize = 32;
const MIN_CHECKPOINT_BUDGET: usize = 64 << 20;
/// The default budget holds this many checkpoints, and one more for each two sequences.
const BASE_CHECKPOINT_COUNT: usize = 3;

/// The tokens that a forward pass appends to one sequence.
pub struct ScheduledTokens {
    pub sequence: SequenceId,
    pub tokens: Vec<Token>,
    /// One mask for each of the last tokens that require logits.
    pub output_masks: Vec<Mask>,
    /// How many of the last tokens are draft tokens or padding.
    pub speculative_count: usize,
    /// The sequence lengths to checkpoint, ascending. Each is within `max_rollback` of the length after this pass.
    pub checkpoints: Vec<(usize, CheckpointKind)>,
    /// The chunk that `tokens` are part of, if they are placeholders.
    pub image: Option<ImageSpan>,
}

impl ScheduledTokens {
    pub fn new(sequence: SequenceId, tokens: Vec<Token>, output_masks: Vec<Mask>) -> Self {
        Self { sequence, tokens, output_masks, speculative_count: 0, checkpoints: Vec::new(), image: None }
    }
}

/// In bytes.
pub fn get_default_checkpoint_budget(sequence_count: usize, checkpoint_bytes: usize) -> usize {
    ((BASE_CHECKPOINT_COUNT + sequence_count / 2) * checkpoint_bytes).max(MIN_CHECKPOINT_BUDGET)
}

pub fn count_common_prefix(first: &[Token], second: &[Token]) -> usize {
    first.iter().zip(second).take_while(|(left, right)| left == right).count()
}

#[derive(Default)]
struct Sequence {
    tokens: Vec<Token>,
    /// Whether a request owns it. An idle sequence is part of the prefix cache.
    is_acquired: bool,
    last_use: u64,
    /// For a backend without rollback: the length and the checkpoint from before the last draft.
    draft_checkpoint: Option<(usize, Vec<u8>)>,
}

/// A cached prefix, and the sequence that has its KV cells.
#[derive(Clone, Copy)]
struct PrefixMatch {
    source: SequenceId,
    length: usize,
}

pub struct KvCacheManager {
    backend: Box<dyn Backend>,
    pub capabilities: BackendCapabilities,
    sequences: Vec<Sequence>,
    checkpoints: CheckpointStore,
    clock: u64,
}

impl KvCacheManager {
    /// `checkpoint_budget` is in bytes.
    pub fn new(backend: Box<dyn Backend>, checkpoint_budget: Option<usize>) -> Self {
        let capabilities = backend.get_capabilities();
        let default_budget = get_default_checkpoint_budget(capabilities.sequence_count, capabilities.checkpoint_bytes);
        Self {
            sequences: (0..capabilities.sequence_count).map(|_| Sequence::default()).collect(),
            checkpoints: CheckpointStore::new(checkpoint_budget.unwrap_or(default_budget)),
            backend,
            capabilities,
            clock: 0,
        }
    }

    pub fn get_fingerprint(&self) -> StateFingerprint {
        self.backend.get_fingerprint()
    }

    pub fn get_cached_tokens(&self, sequence: SequenceId) -> &[Token] {
        &self.sequences[sequence].tokens
    }

    /// Whether checkpoints are required for prefix reuse, and one fits the budget.
    pub fn uses_checkpoints(&self) -> bool {
        self.checkpoints.has_capacity(self.capabilities.checkpoint_bytes)
    }

    /// The longest prefix of `tokens` that any sequence has, whether or not its state is reusable.
    pub fn get_max_common_prefix(&self, tokens: &[Token]) -> usize {
        self.sequences.iter().map(|sequence| count_common_prefix(&sequence.tokens, tokens)).max().unwrap_or(0)
    }

    /// Takes an idle sequence, of which there must be one, and gives it the longest cached prefix of `tokens`.
    pub fn acquire_sequence(&mut self, tokens: &[Token]) -> SequenceId {
        let max_common_length = self.get_max_common_prefix(tokens);
        let get_eviction_rank = |&id: &SequenceId| {
            let sequence = &self.sequences[id];
            let common_length = count_common_prefix(&sequence.tokens, tokens);
            let discarded_count = sequence.tokens.len() - common_length;
            let is_superseded =
                common_length == max_common_length && discarded_count <= common_length.min(MAX_DISCARDED_TOKENS);
            (!is_superseded, !sequence.tokens.is_empty(), sequence.last_use)
        };
        let id = self.iter_idle_sequences().min_by_key(get_eviction_rank).expect("each request slot has two sequences");
        self.sequences[id].is_acquired = true;
        self.reuse_cached_prefix(id, tokens);
        id
    }

    /// Moves the sequence to the prefix cache.
    pub fn release_sequence(&mut self, id: SequenceId) {
        let tokens = self.get_cached_tokens(id);
        self.truncate(id, floor_to_chunk_boundary(tokens, tokens.len()));
        self.clock += 1;
        let sequence = &mut self.sequences[id];
        (sequence.is_acquired, sequence.last_use, sequence.draft_checkpoint) = (false, self.clock, None);
    }

    /// Sets the sequence to the longest reusable prefix of `tokens` in any sequence, by a fork if necessary.
    pub fn reuse_cached_prefix(&mut self, target: SequenceId, tokens: &[Token]) {
        if self.sequences[target].tokens.is_empty() || !tokens.starts_with(&self.sequences[target].tokens) {
            self.checkpoints.touch(tokens);
        }
        // Among equal matches the last wins, and the target requires no copy.
        let sources = (0..self.sequences.len()).filter(|&source| source != target).chain([target]);
        let checkpoint_lengths = self.find_checkpoint_lengths(tokens);
        let find_match = |source| {
            let cached_tokens = self.get_cached_tokens(source);
            let common_length = match count_common_prefix(cached_tokens, tokens) {
                length if source == target && length == cached_tokens.len() => length,
                length => floor_to_chunk_boundary(tokens, length),
            };
            PrefixMatch { source, length: self.get_reusable_length(source, common_length, &checkpoint_lengths) }
        };
        let best_match = sources.map(find_match).max_by_key(|found| found.length).expect("the target is a source");
        self.copy_prefix(best_match, target);
    }

    /// Shortens the sequence to `max_length` tokens, or to the start of the image chunk that this would cut. It falls
    /// back to the last checkpoint if rollback cannot reach that.
    pub fn truncate(&mut self, id: SequenceId, max_length: usize) {
        let tokens = self.get_cached_tokens(id);
        let mut length =
            if max_length < tokens.len() { floor_to_chunk_boundary(tokens, max_length) } else { tokens.len() };
        if length < self.backend.get_min_length(id) {
            length = self.get_reusable_length(id, length, &self.find_checkpoint_lengths(&tokens[..length]));
        }
        self.copy_prefix(PrefixMatch { source: id, length }, id);
    }

    /// Evicts the least recently used idle sequence. Returns false if none has tokens.
    pub fn evict_idle_sequence(&mut self) -> bool {
        let cached = self.iter_idle_sequences().filter(|&id| !self.sequences[id].tokens.is_empty());
        cached.min_by_key(|&id| self.sequences[id].last_use).inspect(|&id| self.truncate(id, 0)).is_some()
    }

    /// Empties and releases every sequence, and drops every checkpoint.
    pub fn clear(&mut self) {
        self.sequences.fill_with(Sequence::default);
        self.checkpoints.clear();
        self.backend.clear();
    }

    pub fn get_expert_ratio(&self) -> f32 {
        self.backend.get_expert_ratio()
    }

    /// Clears the cache first.
    pub fn reserve_image_batch(&mut self, token_count: usize) -> Result<(), BackendError> {
        self.clear();
        self.backend.reserve_image_batch(token_count)
    }

    /// Clears the cache first.
    pub fn measure_costs(&mut self) -> Result<CostTable, BackendError> {
        self.clear();
        self.backend.measure_costs()
    }

    /// After an error no sequence has gained tokens. A recurrent one may have fallen back to a checkpoint.
    pub fn forward(&mut self, batch: &[ScheduledTokens], interrupt: &AtomicBool) -> Result<(), BackendError> {
        assert!(batch.iter().all(|scheduled| !scheduled.tokens.is_empty()), "a batch entry has no tokens");
        let max_rollback = self.capabilities.max_rollback;
        for scheduled in batch.iter().filter(|scheduled| scheduled.speculative_count > max_rollback) {
            self.save_draft_checkpoint(scheduled.sequence);
        }
        let create_entry = |scheduled| {
            let &ScheduledTokens {
                sequence,
                ref tokens,
                ref output_masks,
                speculative_count,
                ref checkpoints,
                ref image,
            } = scheduled;
            let start = self.sequences[sequence].tokens.len();
            let checkpoint_distance = checkpoints.first().map_or(0, |&(length, _)| start + tokens.len() - length);
            let rollback_count = speculative_count.max(checkpoint_distance).min(max_rollback);
            BatchEntry { sequence, start, tokens, output_masks, rollback_count, image: image.as_ref() }
        };
        let entries: Vec<_> = batch.iter().map(create_entry).collect();
        let result = self.backend.forward(&entries, interrupt);
        entries.iter().for_each(|entry| self.sequences[entry.sequence].tokens.extend(entry.tokens));
        if result.is_err() {
            entries.iter().for_each(|entry| self.truncate(entry.sequence, entry.start));
            (0..self.sequences.len()).for_each(|id| self.truncate(id, usize::MAX));
            return result;
        }
        for ScheduledTokens { sequence, checkpoints, .. } in batch {
            checkpoints.iter().for_each(|&(length, kind)| self.save_checkpoint(*sequence, length, kind));
        }
        Ok(())
    }

    pub fn get_logits(&mut self) -> Vec<&mut [f32]> {
        self.backend.get_logits()
    }

    /// Checkpoints the first `length` tokens of the sequence, if they are within its rollback range.
    pub fn save_checkpoint(&mut self, id: SequenceId, length: usize, kind: CheckpointKind) {
        let tokens = &self.sequences[id].tokens[..length];
        if self.uses_checkpoints()
            && length >= self.backend.get_min_length(id)
            && self.checkpoints.get(tokens).is_none()
        {
            let mut bytes = self.checkpoints.reserve(self.capabilities.checkpoint_bytes);
            if self.backend.export_checkpoint(id, length, &mut bytes) {
                self.checkpoints.insert(tokens, kind, bytes);
            }
        }
    }

    /// The lengths and bytes of the checkpoints that the sequence can be truncated to, shortest first.
    pub fn get_checkpoints(&self, id: SequenceId) -> Vec<(usize, &[u8])> {
        let matches = self.checkpoints.iter_matches(self.get_cached_tokens(id));
        let mut checkpoints: Vec<_> = matches.map(|found| (found.tokens.len(), &found.bytes[..])).collect();
        checkpoints.sort_by_key(|&(length, _)| length);
        checkpoints
    }

    pub fn import_checkpoint(&mut self, tokens: &[Token], kind: CheckpointKind, bytes: &[u8]) {
        self.checkpoints.insert(tokens, kind, bytes.to_vec());
    }

    pub fn export_state(&mut self, id: SequenceId, writer: &mut dyn Write) -> io::Result<()> {
        self.backend.export_state(id, writer)
    }

    /// Replaces the sequence's tokens, evicting idle sequences if it needs their cells. It is empty on failure.
    pub fn import_state(&mut self, id: SequenceId, tokens: &[Token], state: &[u8]) -> bool {
        self.truncate(id, 0);
        while !self.backend.import_state(id, tokens, state) {
            if !self.evict_idle_sequence() {
                return false;
            }
        }
        self.sequences[id].tokens = tokens.to_vec();
        true
    }

    pub fn pause_threadpool(&mut self) {
        self.backend.pause_threadpool();
    }

    fn iter_idle_sequences(&self) -> impl Iterator<Item = SequenceId> {
        (0..self.sequences.len()).filter(|&id| !self.sequences[id].is_acquired)
    }

    fn find_checkpoint_lengths(&self, tokens: &[Token]) -> Vec<usize> {
        self.checkpoints.iter_matches(tokens).map(|checkpoint| checkpoint.tokens.len()).collect()
    }

    /// The longest prefix of the sequence, up to `max_length`, that rollback or a checkpoint can restore.
    fn get_reusable_length(&self, id: SequenceId, max_length: usize, checkpoint_lengths: &[usize]) -> usize {
        if max_length >= self.backend.get_min_length(id) {
            return max_length;
        }
        let draft_length = self.sequences[id].draft_checkpoint.as_ref().map(|(length, _)| length);
        checkpoint_lengths.iter().chain(draft_length).copied().filter(|&length| length <= max_length).max().unwrap_or(0)
    }

    fn copy_prefix(&mut self, PrefixMatch { source, mut length }: PrefixMatch, target: SequenceId) {
        let is_in_rollback_range = length >= self.backend.get_min_length(source);
        if length == 0 || (source == target && is_in_rollback_range) {
            if length < self.sequences[target].tokens.len() {
                self.backend.truncate(target, length);
            }
        } else {
            let Sequence { tokens, draft_checkpoint, .. } = &self.sequences[source];
            let prefix = &tokens[..length];
            let checkpoint = match draft_checkpoint {
                _ if is_in_rollback_range => None,
                Some((draft_length, bytes)) if *draft_length == length => Some(&bytes[..]),
                _ => self.checkpoints.get(prefix).map(|checkpoint| &checkpoint.bytes[..]),
            };
            if !self.backend.copy_prefix(source, target, length, checkpoint) {
                self.checkpoints.remove(prefix);
                length = 0;
            } else if source != target {
                self.sequences[target].tokens = prefix.to_vec();
            }
        }
        let sequence = &mut self.sequences[target];
        sequence.tokens.truncate(length);
        sequence.draft_checkpoint.take_if(|(draft_length, _)| source != target || *draft_length > length);
    }

    fn save_draft_checkpoint(&mut self, id: SequenceId) {
        let Sequence { tokens, draft_checkpoint, .. } = &mut self.sequences[id];
        let (saved_length, mut bytes) = draft_checkpoint.take().unwrap_or_default();
        if !tokens.is_empty()
            && (saved_length == tokens.len() || self.backend.export_checkpoint(id, tokens.len(), &mut bytes))
        {
            *draft_checkpoint = Some((tokens.len(), bytes));
        }
    }
}
