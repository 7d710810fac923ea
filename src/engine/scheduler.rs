//! Runs requests with continuous batching: schedule a batch, run it, and update the requests from its output.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::batch::{Batch, ScheduledWork, schedule_batch};
use super::command::resolve_state_size;
use super::draft_lengths::DraftPlanner;
use super::generation::{Generation, GenerationOutput, NextStep, Samples};
use super::image_processor::MultimodalTokens;
use super::input_processor::{CompletionInput, InputProcessor};
use super::request::{Continuation, PendingSave, Request};
use super::scoring::Scorer;
use super::sequence_group::SequenceGroup;
use super::session::{Session, save_session};
use super::task::Task;
use super::{EngineError, Finish, RequestId, RequestQueue, RequestStatus};
use crate::backend::{BackendError, CostTable, KvCacheManager};
use crate::draft::{CostEstimator, DraftBudget};
use crate::error::SerializedError;

/// The bound on a draft where a rejection is undone by replay.
const MAX_REPLAYED_DRAFT: usize = 32;

pub struct Scheduler {
    queue: Arc<RequestQueue>,
    pub input_processor: Arc<InputProcessor>,
    pub kv_cache: KvCacheManager,
    costs: CostEstimator,
    planner: DraftPlanner,
    /// In the order of ids.
    requests: Vec<Request>,
    batch_count: u64,
    /// `None` until the first batch after an idle period.
    pub last_forward_time: Option<Duration>,
    /// The newest completion or loaded session that has ended, and its tokens, for `saveSession`.
    last_session: Option<(RequestId, MultimodalTokens)>,
    /// Until then, other requests go before the vision encoder, which so takes at most half of the time.
    next_encode_time: Instant,
}

impl Scheduler {
    pub fn new(
        queue: Arc<RequestQueue>,
        input_processor: Arc<InputProcessor>,
        kv_cache: KvCacheManager,
        costs: CostTable,
    ) -> Self {
        Self {
            queue,
            input_processor,
            costs: CostEstimator::new(costs),
            planner: DraftPlanner::new(kv_cache.capabilities),
            kv_cache,
            requests: Vec::new(),
            batch_count: 0,
            last_forward_time: None,
            last_session: None,
            next_encode_time: Instant::now(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    /// Drops every request, and all cached text.
    pub fn clear(&mut self) {
        self.requests.clear();
        self.kv_cache.clear();
        self.last_session = None;
    }

    /// Also clears the KV cache.
    pub fn measure_costs(&mut self) -> Result<(), BackendError> {
        self.clear();
        self.costs = CostEstimator::new(self.kv_cache.measure_costs()?);
        Ok(())
    }

    /// Clears the KV cache if the batch must grow for a non-causal chunk of `token_count` tokens.
    pub fn reserve_image_batch(&mut self, token_count: usize) -> Result<(), BackendError> {
        if token_count <= self.kv_cache.capabilities.batch_size {
            return Ok(());
        }
        self.kv_cache.reserve_image_batch(token_count)
    }

    pub fn get_draft_budget(&self) -> DraftBudget {
        let capabilities = self.kv_cache.capabilities;
        let decode_request_count = self.requests.len().max(1);
        let row_count = capabilities.max_outputs.min(capabilities.batch_size).div_ceil(decode_request_count);
        let rollback_limit =
            if capabilities.max_rollback == 0 { MAX_REPLAYED_DRAFT } else { capabilities.max_rollback };
        DraftBudget {
            costs: self.costs.get_table().clone(),
            decode_request_count,
            max_tokens: rollback_limit.min(row_count - 1),
        }
    }

    /// The start of the newest output task that is running.
    pub fn get_newest_task_start(&self) -> Option<Instant> {
        let get_start = |request: &Request| match &request.continuation {
            Continuation::AwaitOutput(task) => Some(task.start_time),
            _ => None,
        };
        self.requests.iter().filter_map(get_start).max()
    }

    pub fn add_completion(
        &mut self,
        id: RequestId,
        is_cancelled: Arc<AtomicBool>,
        input: CompletionInput,
        start_time: Instant,
    ) {
        let CompletionInput { group, generation, first_output, session, files, streams } = input;
        if let Some(session) = session {
            self.cache_session(&session, resolve_state_size(files.load_state_size));
        }
        let mut request = Request::new(id, is_cancelled, group, start_time);
        request.streams = streams;
        request.set_save_paths(files);
        self.apply_output(&mut request, Box::new(generation), first_output);
        self.add_request(request);
    }

    /// Its status stays prefill, since each forward pass starts from another prefix.
    pub fn add_scoring(&mut self, id: RequestId, is_cancelled: Arc<AtomicBool>, group: SequenceGroup, scorer: Scorer) {
        let mut request = Request::new(id, is_cancelled, group, Instant::now());
        request.continuation = Continuation::Score(scorer);
        self.add_request(request);
    }

    /// Tokens whose state cannot be imported are prefilled.
    pub fn add_session_load(&mut self, id: RequestId, is_cancelled: Arc<AtomicBool>, session: Session) {
        self.cache_session(&session, usize::MAX);
        let group = SequenceGroup::from_tokens(MultimodalTokens { tokens: session.tokens, images: Vec::new() });
        self.add_request(Request::new(id, is_cancelled, group, Instant::now()));
    }

    pub fn add_session_save(
        &mut self,
        id: RequestId,
        is_cancelled: Arc<AtomicBool>,
        path: PathBuf,
        min_source_id: RequestId,
    ) -> Result<(), EngineError> {
        let source = self
            .last_session
            .as_ref()
            .filter(|(source_id, source)| *source_id >= min_source_id && !source.tokens.is_empty());
        let group = SequenceGroup::from_tokens(source.ok_or(EngineError::EmptySession)?.1.clone());
        let mut request = Request::new(id, is_cancelled, group, Instant::now());
        (request.status, request.continuation) = (RequestStatus::Saving, Continuation::Save(path));
        self.add_request(request);
        Ok(())
    }

    /// Applies cancellations and the results of output tasks, writes sessions, and removes the requests that ended.
    pub fn update_requests(&mut self) {
        let (mut requests, mut has_freed_cells) = (std::mem::take(&mut self.requests), false);
        requests.retain_mut(|request| {
            let result = self.update_request(request);
            let is_running = matches!(result, Ok(true));
            if is_running {
                self.queue.update_status(request.id, request.status, request.update_usage());
            } else {
                self.end_request(request, result.map(drop));
                has_freed_cells = true;
            }
            is_running
        });
        for request in
            requests.iter_mut().filter(|request| has_freed_cells && request.status == RequestStatus::Preempted)
        {
            let is_saving = matches!(request.continuation, Continuation::Save(_));
            request.status = if is_saving { RequestStatus::Saving } else { RequestStatus::Prefill };
        }
        self.last_forward_time.take_if(|_| requests.is_empty());
        self.requests = requests;
    }

    /// Returns false if no request could be scheduled.
    pub fn run_batch(&mut self) -> bool {
        if Instant::now() >= self.next_encode_time && self.encode_next_image() {
            return true;
        }
        let batch = schedule_batch(&mut self.requests, &mut self.kv_cache, &mut self.planner, self.costs.get_table());
        if batch.entries.is_empty() {
            return self.get_newest_task_start().is_none() && self.encode_next_image();
        }
        let dependents = match self.kv_cache.capabilities.is_recurrent && batch.entries.len() > 1 {
            true => self.requests.iter().map(|request| request.id).collect(),
            false => batch.requests.iter().map(|scheduled| self.requests[scheduled.index].id).collect(),
        };
        let start_time = Instant::now();
        match self.kv_cache.forward(&batch.entries, self.queue.begin_forward(dependents)) {
            Ok(()) => self.update_from_output(&batch, start_time.elapsed()),
            Err(BackendError::KvCacheFull { .. }) if self.evict_or_preempt() => {}
            Err(BackendError::Interrupted) => {}
            Err(error) => {
                for scheduled in &batch.requests {
                    let request = &mut self.requests[scheduled.index];
                    // Without a status of decode, its tokens do not become the last session.
                    request.status = RequestStatus::Finished;
                    self.queue.finish_command(request.id, Err(error.clone().into()));
                }
            }
        }
        true
    }

    /// Encodes one chunk for the oldest request that waits for one. Returns false if none does.
    fn encode_next_image(&mut self) -> bool {
        let mut requests = self.requests.iter_mut().filter(|request| request.status != RequestStatus::Preempted);
        let Some((chunk, request)) = requests
            .find_map(|request| Some((request.group.find_unencoded_image(&self.kv_cache)?.chunk.clone(), request)))
        else {
            return false;
        };
        self.kv_cache.pause_threadpool();
        let start_time = Instant::now();
        match chunk.encode(self.queue.begin_forward(vec![request.id])) {
            Ok(()) | Err(BackendError::Interrupted) => {}
            Err(error) => {
                request.status = RequestStatus::Finished;
                self.queue.finish_command(request.id, Err(error.into()));
            }
        }
        self.next_encode_time = Instant::now() + start_time.elapsed();
        true
    }

    fn add_request(&mut self, mut request: Request) {
        request.group.acquire(&mut self.kv_cache, request.count_reserved_tokens());
        self.requests.insert(self.requests.partition_point(|other| other.id < request.id), request);
    }

    /// Puts the first `max_tokens` tokens of a session in the prefix cache.
    fn cache_session(&mut self, session: &Session, max_tokens: usize) {
        let sequence = self.kv_cache.acquire_sequence(&session.tokens);
        session.restore(&mut self.kv_cache, sequence);
        self.kv_cache.truncate(sequence, max_tokens);
        self.kv_cache.release_sequence(sequence);
    }

    /// Returns whether the request is still running.
    fn update_request(&mut self, request: &mut Request) -> Result<bool, SerializedError> {
        if request.is_cancelled.load(SeqCst) && request.status != RequestStatus::Saving {
            // The queue leaves an aborted request running only if it has a session to save.
            let should_save = self.queue.is_running(request.id);
            if request.finish.is_none() && (should_save || request.usage.decode_passes > 0) {
                self.end_generation(request, None, Finish::ABORTED);
            }
            if !should_save {
                return Ok(false);
            }
        } else if let Continuation::AwaitOutput(task) = &request.continuation
            && let Some(result) = task.take_result()
        {
            let (generation, output) = result?;
            self.apply_output(request, generation, output);
        }
        if request.status == RequestStatus::Saving && !self.queue.is_running(request.id) {
            return Ok(false);
        }

        while request.count_reserved_tokens() == 0 {
            request.group.truncate_at_missing_image(&self.kv_cache);
            // A request that ended while decoding does not evaluate its last token.
            if request.status != RequestStatus::Decode && request.group.count_uncached_tokens(&self.kv_cache) > 0 {
                break;
            }
            request.record_prefill_end();
            match &request.continuation {
                Continuation::Save(path) => save_session(path, &mut self.kv_cache, request.group.get_main_id())?,
                _ => self.record_session(request),
            }
            let Some(PendingSave { path, tokens }) = request.pending_saves.pop() else { return Ok(false) };
            request.group.release(&mut self.kv_cache);
            request.group = SequenceGroup::from_tokens(tokens);
            request.group.acquire(&mut self.kv_cache, 0);
            (request.status, request.continuation) = (RequestStatus::Saving, Continuation::Save(path));
        }
        Ok(true)
    }

    fn apply_output(&mut self, request: &mut Request, generation: Box<Generation>, output: GenerationOutput) {
        if output.rollback_count > 0 {
            request.group.pop_tokens(output.rollback_count);
            request.group.truncate_cache(&mut self.kv_cache, 0);
        }
        request.group.push_tokens(&output.tokens);
        request.usage.generated_tokens = request.usage.generated_tokens - output.rollback_count + output.tokens.len();
        if let Some(delta) = output.delta {
            self.queue.push_delta(request.id, delta, request.streams);
        }
        match output.next {
            NextStep::Finish(finish) => self.end_generation(request, Some(generation), finish),
            NextStep::Verify(draft) => {
                request.continuation = Continuation::Sample { generation, draft };
                // After a rollback, recurrent state may have to be recomputed from a checkpoint.
                if !request.group.shift_if_full() && output.rollback_count == 0 {
                    // This removes a token only if none was added, as after an EOS token within thinking.
                    request.group.truncate_cache(&mut self.kv_cache, -1);
                } else if request.status == RequestStatus::Decode {
                    request.status = RequestStatus::Prefill;
                    request.group.reuse_cached_prefixes(&mut self.kv_cache, 1);
                }
            }
        }
    }

    fn end_generation(&mut self, request: &mut Request, generation: Option<Box<Generation>>, finish: Finish) {
        self.finish_drafting(request, generation);
        request.update_usage();
        request.finish = Some(finish);
        // A preempted request has nothing left to compute, unless it is to be saved.
        if request.usage.decode_passes > 0 || request.is_cancelled.load(SeqCst) {
            request.status = RequestStatus::Decode;
            self.record_session(request);
        }
    }

    /// Hands the request's output to the drafter, and leaves it without a generation.
    fn finish_drafting(&self, request: &mut Request, generation: Option<Box<Generation>>) {
        let drafter = &self.input_processor.drafter;
        match (std::mem::replace(&mut request.continuation, Continuation::Finish), generation) {
            (_, Some(generation)) | (Continuation::Sample { generation, .. }, _) => {
                drafter.finish_request(generation.draft_state)
            }
            (Continuation::AwaitOutput(_), None) => drafter.finish_request(None),
            (Continuation::Score(_) | Continuation::Save(_) | Continuation::Finish, None) => {}
        }
    }

    fn record_session(&mut self, request: &mut Request) {
        let mut token_count = request.group.get_main_tokens().len();
        // Saving the last output token would take a forward pass, unless it has been evaluated.
        if request.usage.generated_tokens > 0 && request.group.count_cached_tokens(&self.kv_cache) < token_count {
            token_count -= 1;
        }
        request.queue_state_save(token_count);
        if self.last_session.as_ref().is_none_or(|(id, _)| *id <= request.id) {
            self.last_session = Some((request.id, request.group.copy_prefix(token_count)));
        }
    }

    fn end_request(&mut self, request: &mut Request, result: Result<(), SerializedError>) {
        self.finish_drafting(request, None);
        request.group.release(&mut self.kv_cache);
        self.input_processor.constraints.trim_caches();
        match (result, request.finish.take()) {
            (Ok(()), Some(finish)) => self.queue.finish_completion(request.id, finish, request.usage),
            (result, _) => self.queue.finish_command(request.id, result.map(|()| Vec::new())),
        }
    }

    /// Evicts a cached sequence, or else preempts the newest request. The oldest always fits by itself.
    fn evict_or_preempt(&mut self) -> bool {
        if self.kv_cache.evict_idle_sequence() {
            return true;
        }
        let newest = self.requests[1..].iter_mut().rfind(|request| request.status != RequestStatus::Preempted);
        let Some(request) = newest else { return false };
        request.status = RequestStatus::Preempted;
        request.group.truncate_cache(&mut self.kv_cache, isize::MIN);
        true
    }

    /// Samples from the logits, rolls back rejected drafts, and starts each request's output task.
    fn update_from_output(&mut self, batch: &Batch, latency: Duration) {
        (self.batch_count, self.last_forward_time) = (self.batch_count + 1, Some(latency));
        let all_samples = self.sample_batch(batch);
        // Checkpoints take time that the table does not model.
        if all_samples.iter().any(Option::is_some) && batch.entries.iter().all(|entry| entry.checkpoints.is_empty()) {
            self.costs.record_forward(batch.count_tokens(), self.kv_cache.get_expert_ratio(), latency);
        }
        let budget = self.get_draft_budget();
        for (scheduled, samples) in batch.requests.iter().zip(all_samples) {
            let request = &mut self.requests[scheduled.index];
            request.last_batch = self.batch_count;
            request.record_evaluated_tokens(scheduled.token_count);
            if let (Continuation::Score(scorer), ScheduledWork::Verify { .. }) =
                (&mut request.continuation, scheduled.work)
            {
                if let Some(log_probabilities) = scorer.advance(&mut request.group) {
                    self.queue.finish_command(request.id, Ok(log_probabilities));
                }
                request.group.reuse_cached_prefixes(&mut self.kv_cache, 1);
            }
            let (ScheduledWork::Verify { draft_length, .. }, Some(samples)) = (scheduled.work, samples) else {
                continue;
            };
            request.record_prefill_end();
            request.status = RequestStatus::Decode;
            request.usage.decode_passes += 1;
            request.usage.draft_tokens += draft_length;
            request.usage.accepted_draft_tokens += samples.accepted_count;
            let accepted_count = samples.accepted_count;

            if let Continuation::Sample { mut generation, .. } =
                std::mem::replace(&mut request.continuation, Continuation::Finish)
            {
                let (drafter, budget) = (self.input_processor.drafter.clone(), budget.clone());
                let task = Task::spawn(&self.queue.notifier, &request.is_cancelled, move |is_cancelled| {
                    let output = generation.advance(samples, &drafter, budget, is_cancelled)?;
                    Ok((generation, output))
                });
                request.continuation = Continuation::AwaitOutput(task);
            }
            request.group.truncate_cache(&mut self.kv_cache, accepted_count as isize);
        }
    }

    /// One element per scheduled request.
    fn sample_batch(&mut self, batch: &Batch) -> Vec<Option<Samples>> {
        let mut requests: Vec<_> = self.requests.iter_mut().map(Some).collect();
        let mut rows = self.kv_cache.get_logits().into_iter();
        let mut jobs = Vec::new();
        for scheduled in &batch.requests {
            let request = requests[scheduled.index].take().expect("a request is scheduled once");
            let row_count = match scheduled.work {
                ScheduledWork::Verify { row_count, .. } => row_count,
                ScheduledWork::Prefill => 0,
            };
            let logits: Vec<_> = rows.by_ref().take(row_count * request.group.count_sequences()).collect();
            jobs.push((&mut request.continuation, scheduled.work, logits));
        }
        let sample_request = |(continuation, work, mut logits): (&mut Continuation, _, Vec<_>)| {
            let ScheduledWork::Verify { draft_length, row_count } = work else { return None };
            let (logits, negative_logits) = logits.split_at_mut(row_count);
            let logits = &mut logits[..=draft_length];
            if let Continuation::Score(scorer) = continuation {
                scorer.score_rows(logits);
            }
            let Continuation::Sample { generation, draft } = continuation else { return None };
            Some(generation.sample_rows(draft, logits, negative_logits))
        };
        // With one request there is nothing to gain from waking other threads.
        match jobs.len() {
            1 => jobs.into_iter().map(sample_request).collect(),
            _ => jobs.into_par_iter().map(sample_request).collect(),
        }
    }
}
