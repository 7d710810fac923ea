//! Schedules one forward pass over the running requests. The result is plain data.

use super::RequestStatus;
use super::draft_lengths::{DraftCandidate, DraftPlanner};
use super::request::{Continuation, Request};
use super::sequence_group::GroupChunk;
use crate::backend::{CostTable, KvCacheManager, ScheduledTokens, count_common_prefix};

/// A request waits for another to prefill a common prefix if that saves at least this many tokens.
const MIN_TOKENS_TO_WAIT_FOR: usize = 16;
/// Beside decoding requests, a pass prefills only what costs this many one-token passes, or `MIN_PREFILL_CHUNK` tokens.
const MAX_PREFILL_COST: f32 = 8.0;
const MIN_PREFILL_CHUNK: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum ScheduledWork {
    Prefill,
    /// Each sequence yields `row_count` rows of logits. The first `draft_length + 1` are sampled, and the rest pad.
    Verify {
        draft_length: usize,
        row_count: usize,
    },
}

pub struct ScheduledRequest {
    /// Into the running requests.
    pub index: usize,
    pub work: ScheduledWork,
    /// The main sequence's tokens in this pass, without the draft.
    pub token_count: usize,
}

#[derive(Default)]
pub struct Batch {
    /// In the order of their entries.
    pub requests: Vec<ScheduledRequest>,
    pub entries: Vec<ScheduledTokens>,
}

impl Batch {
    pub fn count_tokens(&self) -> usize {
        self.entries.iter().map(|entry| entry.tokens.len()).sum()
    }
}

/// `requests` is in the order of ids.
pub fn schedule_batch(
    requests: &mut [Request],
    kv_cache: &mut KvCacheManager,
    planner: &mut DraftPlanner,
    costs: &CostTable,
) -> Batch {
    let order = order_runnable_requests(requests, kv_cache);
    let mut prefill_budget = kv_cache.capabilities.batch_size;
    if requests.iter().any(|request| request.status == RequestStatus::Decode) {
        let is_too_slow = |&token_count: &usize| costs.get_cost(token_count) > MAX_PREFILL_COST;
        prefill_budget = (MIN_PREFILL_CHUNK..prefill_budget).find(is_too_slow).unwrap_or(prefill_budget);
    }
    let mut chunks = take_chunks(requests, &order, kv_cache, prefill_budget);

    let max_rollback = kv_cache.capabilities.max_rollback;
    let describe_candidate = |(index, chunk): &(usize, GroupChunk)| {
        let (Request { group, continuation, .. }, entry) = (&requests[*index], &chunk.entries[0]);
        let draft = continuation.get_draft()?;
        let rollback_limit = match entry.checkpoints.first() {
            Some(&(length, _)) => max_rollback.saturating_sub(group.get_main_tokens().len() - length),
            None if max_rollback == 0 => draft.tokens.len(),
            None => max_rollback,
        };
        chunk.is_final.then(|| DraftCandidate {
            probabilities: &draft.probabilities,
            sequence_count: chunk.entries.len(),
            uncached_count: entry.tokens.len(),
            max_length: if continuation.is_speculative() {
                rollback_limit.min(group.count_free_positions() - 1)
            } else {
                0
            },
        })
    };
    let candidates: Vec<_> = chunks.iter().filter_map(describe_candidate).collect();
    let token_count = chunks.iter().flat_map(|(_, chunk)| &chunk.entries).map(|entry| entry.tokens.len()).sum();
    let mut lengths = planner.choose_lengths(&candidates, token_count, costs).into_iter();

    let mut batch = Batch::default();
    for (index, GroupChunk { entries, is_final }) in &mut chunks {
        let request = &requests[*index];
        let main_entry = entries.iter().find(|entry| entry.sequence == request.group.get_main_id());
        let (token_count, mut work) = (main_entry.map_or(0, |entry| entry.tokens.len()), ScheduledWork::Prefill);
        if let Some(draft) = request.continuation.get_draft().filter(|_| *is_final) {
            let length = lengths.next().expect("each candidate has a length");
            let draft_length = length.min(draft.tokens.len());
            for entry in entries.iter_mut() {
                entry.tokens.extend(&draft.tokens[..draft_length]);
                entry.tokens.extend(vec![entry.tokens[0]; length - draft_length]);
                entry.output_masks = (0..=draft_length).map(|row| request.continuation.get_output_mask(row)).collect();
                entry.output_masks.resize(length + 1, draft.masks[0].clone());
                entry.speculative_count = length;
            }
            work = ScheduledWork::Verify { draft_length, row_count: length + 1 };
        }
        batch.requests.push(ScheduledRequest { index: *index, work, token_count });
        batch.entries.append(entries);
    }
    batch
}

/// Decode requests come before prefill requests, and within each the least recently scheduled comes first.
fn order_runnable_requests(requests: &mut [Request], kv_cache: &mut KvCacheManager) -> Vec<usize> {
    let mut order = Vec::new();
    for index in 0..requests.len() {
        let (earlier, [request, ..]) = requests.split_at_mut(index) else { break };
        if request.status == RequestStatus::Preempted || matches!(request.continuation, Continuation::AwaitOutput(_)) {
            continue;
        }
        if request.status != RequestStatus::Decode {
            request.group.reuse_cached_prefixes(kv_cache, request.count_reserved_tokens());
            if request.group.find_unencoded_image(kv_cache).is_some()
                || earlier.iter_mut().any(|other| share_prefix(other, request, kv_cache))
            {
                continue;
            }
        }
        order.push(index);
    }
    let is_decoding = |index: usize| requests[index].status == RequestStatus::Decode;
    // A recurrent batch cannot mix the two kinds, and an image has its own batch, so then they alternate.
    let has_image = order.iter().any(|&index| requests[index].group.get_next_image(kv_cache).is_some());
    let get_last_batch = |decoding| {
        order.iter().filter(|&&index| is_decoding(index) == decoding).map(|&index| requests[index].last_batch).max()
    };
    let prefers_decode =
        !(kv_cache.capabilities.is_recurrent || has_image) || get_last_batch(true) <= get_last_batch(false);
    order.sort_by_key(|&index| (is_decoding(index) != prefers_decode, requests[index].last_batch));
    order
}

/// Returns whether `later` should wait for `earlier` to prefill their common prefix, and if so has it checkpointed.
fn share_prefix(earlier: &mut Request, later: &Request, kv_cache: &KvCacheManager) -> bool {
    if earlier.status != RequestStatus::Prefill
        || earlier.group.find_unencoded_image(kv_cache).is_some()
        || (kv_cache.capabilities.is_recurrent && !kv_cache.uses_checkpoints())
    {
        return false;
    }
    let tokens = later.group.get_main_tokens();
    let reusable_tokens = &tokens[..tokens.len() - later.count_reserved_tokens()];
    let length = count_common_prefix(earlier.group.get_main_tokens(), reusable_tokens);
    let count_cached = |request: &Request| kv_cache.get_cached_tokens(request.group.get_main_id()).len();
    let should_wait = count_cached(earlier) < length && count_cached(later) + MIN_TOKENS_TO_WAIT_FOR <= length;
    if should_wait {
        earlier.group.add_shared_prefix(length);
    }
    should_wait
}

/// Fills the batch with the requests' uncached tokens, in `order`.
fn take_chunks(
    requests: &[Request],
    order: &[usize],
    kv_cache: &KvCacheManager,
    mut prefill_budget: usize,
) -> Vec<(usize, GroupChunk)> {
    let capabilities = kv_cache.capabilities;
    let (mut chunks, mut free_tokens, mut free_rows) = (Vec::new(), capabilities.batch_size, capabilities.max_outputs);
    for &index in order {
        let (group, reserved_count) = (&requests[index].group, requests[index].count_reserved_tokens());
        let is_prefill = requests[index].status != RequestStatus::Decode;
        let max_tokens = if is_prefill { free_tokens.min(prefill_budget) } else { free_tokens };
        let chunk = group.get_next_chunk(kv_cache, max_tokens, reserved_count);
        let row_count = if chunk.is_final { reserved_count * group.count_sequences() } else { 0 };
        let Some(length) = chunk.entries.first().map(|entry| entry.tokens.len()) else { continue };
        if chunk.entries[0].image.is_some() {
            if chunks.is_empty() {
                return vec![(index, chunk)];
            }
            continue;
        }
        // Drafts are appended to every entry or to none, so that the lengths stay equal.
        let is_compatible = |(other_index, other): &(usize, GroupChunk)| {
            let samples = other.is_final && requests[*other_index].count_reserved_tokens() > 0;
            other.entries[0].tokens.len() == length && samples == (row_count > 0)
        };
        if length > 0
            && row_count <= free_rows
            && (!capabilities.is_recurrent || chunks.first().is_none_or(is_compatible))
        {
            let token_count: usize = chunk.entries.iter().map(|entry| entry.tokens.len()).sum();
            free_tokens -= token_count;
            prefill_budget -= if is_prefill { token_count } else { 0 };
            free_rows -= row_count;
            chunks.push((index, chunk));
        }
    }
    chunks
}
