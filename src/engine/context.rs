//! The decode loop. It owns the model and everything that outlives a request, and starts the queue's commands.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::chat_templates::ChatFormat;
use super::constraints::ConstraintCompiler;
use super::input_processor::{CompletionInput, InputProcessor, process_embedding, process_reranking};
use super::pooling::PoolingRequest;
use super::prompt::PromptBuilder;
use super::request_queue::Admission;
use super::scheduler::Scheduler;
use super::scoring::Scorer;
use super::sequence_group::SequenceGroup;
use super::session::Session;
use super::task::Task;
use super::{Command, ContextLimit, EngineError, RequestId, RequestQueue, RequestStatus, Usage};
use crate::backend::{
    AdapterLoader, Backend, BackendError, KvCacheManager, PoolingModel, ProjectorLoader, ProjectorOptions, Tokenizer,
};
use crate::draft::{Drafter, DrafterOptions};
use crate::error::SerializedError;
use crate::image::AllowedDirectories;

/// A step with no urgent event returns its worker thread after this long.
const MAX_STEP_TIME: Duration = Duration::from_millis(50);
/// A batch waits for a background task for as long as the last forward pass took, within these bounds. The first
/// batch after an idle period waits longest, so that requests that were submitted together start in order.
const MIN_TASK_TIMEOUT: Duration = Duration::from_millis(3);
const MAX_TASK_TIMEOUT: Duration = Duration::from_millis(50);

const NO_GENERATION: BackendError =
    BackendError::Unsupported("this model does not generate text: it is an encoder, or was loaded with vocab_only");
const NO_WEIGHTS: BackendError = BackendError::Unsupported("the model was loaded with vocab_only");

#[derive(Default)]
pub struct Settings {
    pub chat: ChatFormat,
    /// The default for requests that do not set `speculative`. `None` is true.
    pub speculative: Option<bool>,
    pub drafter: DrafterOptions,
    /// How many completions run at once. `None` is one. The backend has two sequences for each.
    pub concurrency: Option<usize>,
    pub context_shift: bool,
    /// In bytes.
    pub checkpoint_budget: Option<usize>,
    /// Replaces the time that a batch waits for a background task. A long one makes scheduling deterministic.
    pub task_timeout: Option<Duration>,
    pub pooling_model: Option<Box<dyn PoolingModel>>,
    pub adapter_loader: Option<Arc<dyn AdapterLoader>>,
    pub projector_loader: Option<Box<dyn ProjectorLoader>>,
    /// The directories whose files a message may name as images.
    pub image_directories: Vec<PathBuf>,
}

enum ProcessedInput {
    Completion(Box<CompletionInput>),
    Scoring(SequenceGroup, Scorer),
    Session(Session),
    Pooling(PoolingRequest),
}

type InputJob = Box<dyn FnOnce(&AtomicBool) -> Result<ProcessedInput, EngineError> + Send>;

struct InputTask {
    id: RequestId,
    is_cancelled: Arc<AtomicBool>,
    task: Task<ProcessedInput>,
}

pub struct SamplingContext {
    queue: Arc<RequestQueue>,
    prompt_builder: Arc<PromptBuilder>,
    input_tasks: Vec<InputTask>,
    /// `None` for a model that does not generate.
    scheduler: Option<Scheduler>,
    pooling_model: Option<Box<dyn PoolingModel>>,
    pooling_request: Option<(RequestId, PoolingRequest)>,
    adapter_loader: Option<Arc<dyn AdapterLoader>>,
    projector_loader: Option<Box<dyn ProjectorLoader>>,
    task_timeout: Option<Duration>,
}

impl SamplingContext {
    pub fn new(
        backend: Option<Box<dyn Backend>>,
        tokenizer: Arc<dyn Tokenizer>,
        settings: Settings,
    ) -> Result<Self, BackendError> {
        let mut kv_cache = backend.map(|backend| KvCacheManager::new(backend, settings.checkpoint_budget));
        let costs = kv_cache.as_mut().map(KvCacheManager::measure_costs).transpose()?;
        let uses_checkpoints = kv_cache.as_ref().is_some_and(KvCacheManager::uses_checkpoints);
        let context_limit = kv_cache.as_ref().map(|cache| ContextLimit::new(&cache.capabilities));
        let max_concurrency = kv_cache.as_ref().map_or(usize::MAX, |cache| cache.capabilities.sequence_count / 2);
        let queue = Arc::new(RequestQueue::new(settings.concurrency.unwrap_or(1), max_concurrency));
        let scheduler = kv_cache.zip(costs).map(|(kv_cache, costs)| {
            let (vocabulary, capabilities) = (tokenizer.vocabulary().clone(), kv_cache.capabilities);
            let input_processor = InputProcessor {
                constraints: ConstraintCompiler::new(vocabulary.clone()),
                drafter: Arc::new(Drafter::new(vocabulary.clone(), capabilities.weight_bytes, settings.drafter)),
                vocabulary,
                model_fingerprint: kv_cache.get_fingerprint().model,
                context_limit: ContextLimit::new(&capabilities),
                speculative: settings.speculative.unwrap_or(true),
                context_shift: settings.context_shift,
            };
            Scheduler::new(queue.clone(), Arc::new(input_processor), kv_cache, costs)
        });
        Ok(Self {
            queue,
            prompt_builder: Arc::new(PromptBuilder::new(
                tokenizer,
                settings.chat,
                uses_checkpoints,
                context_limit,
                settings.context_shift,
                AllowedDirectories::new(&settings.image_directories),
            )),
            input_tasks: Vec::new(),
            scheduler,
            pooling_model: settings.pooling_model,
            pooling_request: None,
            adapter_loader: settings.adapter_loader,
            projector_loader: settings.projector_loader,
            task_timeout: settings.task_timeout,
        })
    }

    /// A host may use it while a step runs.
    pub fn queue(&self) -> &Arc<RequestQueue> {
        &self.queue
    }

    /// A host may use it while a step runs.
    pub fn prompt_builder(&self) -> &Arc<PromptBuilder> {
        &self.prompt_builder
    }

    pub fn drafter(&self) -> Option<&Drafter> {
        self.scheduler.as_ref().map(|scheduler| &*scheduler.input_processor.drafter)
    }

    /// Works until the queue has an urgent event, or for a short time. Returns whether work remains in progress.
    pub fn step(&mut self) -> bool {
        let deadline = Instant::now() + MAX_STEP_TIME;
        loop {
            let version = self.queue.notifier.get_version();
            self.update_requests();
            let is_busy = self.is_busy();
            if !is_busy && !self.queue.has_waiting_requests() {
                self.pause_threadpools();
            }
            let now = Instant::now();
            if !is_busy || now >= deadline {
                return is_busy;
            }
            if let Some(task_deadline) = self.get_task_deadline().filter(|&task_deadline| task_deadline > now) {
                self.queue.notifier.wait_until(version, task_deadline.min(deadline));
            } else if self.queue.has_urgent_event() {
                return true;
            } else if !(self.run_pooling() | self.scheduler.as_mut().is_some_and(Scheduler::run_batch)) {
                self.pause_threadpools();
                self.queue.notifier.wait_until(version, deadline);
            }
        }
    }

    /// Fails the active requests after a panic in `step`, and leaves the context usable.
    pub fn recover(&mut self, error: &SerializedError) {
        self.queue.fail_active_requests(error);
        self.input_tasks.clear();
        self.pooling_request = None;
        self.scheduler.iter_mut().for_each(Scheduler::clear);
    }

    fn is_busy(&self) -> bool {
        !self.input_tasks.is_empty()
            || self.pooling_request.is_some()
            || self.scheduler.as_ref().is_some_and(|scheduler| !scheduler.is_idle())
    }

    fn pause_threadpools(&mut self) {
        self.scheduler.iter_mut().for_each(|scheduler| scheduler.kv_cache.pause_threadpool());
        self.pooling_model.iter_mut().for_each(|model| model.pause_threadpool());
    }

    /// Until then, the next batch waits for the running tasks, so that their requests can join it.
    fn get_task_deadline(&self) -> Option<Instant> {
        let output_start = self.scheduler.as_ref().and_then(Scheduler::get_newest_task_start);
        let start_time = self.input_tasks.iter().map(|input| input.task.start_time).chain(output_start).max()?;
        let forward_time =
            self.scheduler.as_ref().and_then(|scheduler| scheduler.last_forward_time).unwrap_or(MAX_TASK_TIMEOUT);
        Some(start_time + self.task_timeout.unwrap_or(forward_time.clamp(MIN_TASK_TIMEOUT, MAX_TASK_TIMEOUT)))
    }

    fn update_requests(&mut self) {
        // Cancelled requests free their sequences before the requests that took their slots start.
        let admissions = self.queue.take_admissions();
        self.scheduler.iter_mut().for_each(Scheduler::update_requests);
        self.pooling_request.take_if(|(id, _)| !self.queue.is_running(*id));
        let mut has_new_request = !admissions.is_empty();
        for input in std::mem::take(&mut self.input_tasks) {
            match input.task.take_result() {
                _ if input.is_cancelled.load(SeqCst) => {}
                None => self.input_tasks.push(input),
                Some(Err(error)) => self.queue.finish_command(input.id, Err(error)),
                Some(Ok(processed)) => {
                    self.add_processed_input(input, processed);
                    has_new_request = true;
                }
            }
        }
        for admission in admissions.into_iter().filter(|admission| !admission.is_cancelled.load(SeqCst)) {
            let id = admission.id;
            if let Command::SetProjector(options) = &admission.command {
                let result = self.set_projector(options.as_ref());
                self.queue.finish_command(id, result.map(|()| Vec::new()));
            } else if let Some(result) = self.start_command(admission).transpose() {
                self.queue.finish_command(id, result.map_err(Into::into));
            }
        }
        // A new request may have all its tokens cached already.
        self.scheduler.iter_mut().filter(|_| has_new_request).for_each(Scheduler::update_requests);
    }

    fn add_processed_input(&mut self, InputTask { id, is_cancelled, task }: InputTask, processed: ProcessedInput) {
        match (processed, &mut self.scheduler) {
            (ProcessedInput::Pooling(request), _) => {
                self.queue.update_status(id, RequestStatus::Prefill, Usage::default());
                self.pooling_request = Some((id, request));
            }
            (ProcessedInput::Completion(input), Some(scheduler)) => {
                scheduler.add_completion(id, is_cancelled, *input, task.start_time);
            }
            (ProcessedInput::Scoring(group, scorer), Some(scheduler)) => {
                scheduler.add_scoring(id, is_cancelled, group, scorer);
            }
            (ProcessedInput::Session(session), Some(scheduler)) => {
                scheduler.add_session_load(id, is_cancelled, session)
            }
            (_, None) => unreachable!("start_command requires a scheduler for these"),
        }
    }

    /// Returns the result of a command that ends at once.
    fn start_command(&mut self, admission: Admission) -> Result<Option<Vec<f32>>, EngineError> {
        let Admission { id, command, is_cancelled, min_source_id } = admission;
        let (scheduler, prompt_builder) =
            (self.scheduler.as_mut().ok_or(NO_GENERATION), Arc::downgrade(&self.prompt_builder));
        let process_input: InputJob = match command {
            Command::Complete(request) => {
                let (processor, budget) =
                    scheduler.map(|scheduler| (scheduler.input_processor.clone(), scheduler.get_draft_budget()))?;
                Box::new(move |is_cancelled| {
                    let input = processor.process_completion(*request, &prompt_builder, budget, is_cancelled)?;
                    Ok(ProcessedInput::Completion(Box::new(input)))
                })
            }
            Command::Score(request) => {
                let processor = scheduler?.input_processor.clone();
                Box::new(move |is_cancelled| {
                    let (group, scorer) = processor.process_scoring(request, &prompt_builder, is_cancelled)?;
                    Ok(ProcessedInput::Scoring(group, scorer))
                })
            }
            Command::LoadSession(path) => {
                let processor = scheduler?.input_processor.clone();
                Box::new(move |_| processor.read_session(&path).map(ProcessedInput::Session))
            }
            Command::Embed { .. } | Command::Rank { .. } if self.pooling_model.is_none() => {
                return Err(NO_WEIGHTS.into());
            }
            Command::Embed { texts, embd_normalize } => Box::new(move |is_cancelled| {
                process_embedding(&texts, embd_normalize, &prompt_builder, is_cancelled).map(ProcessedInput::Pooling)
            }),
            Command::Rank { query, documents } => Box::new(move |is_cancelled| {
                process_reranking(&query, &documents, &prompt_builder, is_cancelled).map(ProcessedInput::Pooling)
            }),
            Command::SaveSession(path) => {
                return scheduler?.add_session_save(id, is_cancelled, path, min_source_id).map(|()| None);
            }
            command => return self.run_immediate_command(id, command).map(Some),
        };
        let task = Task::spawn(&self.queue.notifier, &is_cancelled, |is_cancelled| Ok(process_input(is_cancelled)?));
        self.input_tasks.push(InputTask { id, is_cancelled, task });
        Ok(None)
    }

    fn run_immediate_command(&mut self, id: RequestId, command: Command) -> Result<Vec<f32>, EngineError> {
        let scheduler = self.scheduler.as_mut().ok_or(NO_GENERATION);
        match command {
            Command::Bench(bench) => {
                let scheduler = scheduler?;
                scheduler.clear();
                return bench.run(&mut scheduler.kv_cache, self.queue.begin_forward(vec![id]));
            }
            Command::SetAdapters(adapters) => {
                self.adapter_loader.as_ref().ok_or(NO_WEIGHTS)?.set_adapters(&adapters)?;
                scheduler.map_or(Ok(()), Scheduler::measure_costs)?;
            }
            Command::ClearCache => {
                self.prompt_builder.images.clear_cache();
                if let Ok(scheduler) = scheduler {
                    scheduler.clear();
                    scheduler.input_processor.drafter.clear();
                    scheduler.input_processor.constraints.clear_caches();
                }
            }
            Command::SaveNgramCache(path) => scheduler?.input_processor.drafter.save_ngram_cache(&path)?,
            Command::LoadNgramCache(path) => scheduler?.input_processor.drafter.load_ngram_cache(&path)?,
            _ => unreachable!("the queue, update_requests or start_command handles the other commands"),
        }
        Ok(Vec::new())
    }

    /// On an error the previous projector stays.
    fn set_projector(&mut self, options: Option<&ProjectorOptions>) -> Result<(), SerializedError> {
        let load_projector = |options| {
            let (scheduler, loader) =
                self.scheduler.as_mut().zip(self.projector_loader.as_ref()).ok_or(NO_GENERATION)?;
            let projector = loader.load_projector(options)?;
            scheduler.reserve_image_batch(projector.get_max_non_causal_tokens())?;
            Ok::<_, SerializedError>(projector)
        };
        let projector = options.map(load_projector).transpose()?;
        self.prompt_builder.images.set_projector(projector);
        Ok(())
    }

    /// Runs one forward pass of the embedding or reranking. Returns false if there is none.
    fn run_pooling(&mut self) -> bool {
        let (Some((id, request)), Some(model)) = (&mut self.pooling_request, &mut self.pooling_model) else {
            return false;
        };
        if let Some(result) = request.advance(&mut **model, self.queue.begin_forward(vec![*id])).transpose() {
            self.queue.finish_command(*id, result.map_err(Into::into));
            self.pooling_request = None;
            model.pause_threadpool();
        }
        true
    }
}

impl Drop for SamplingContext {
    fn drop(&mut self) {
        self.queue.shut_down();
        self.drafter().iter().for_each(|drafter| drafter.release_draft_model());
    }
}
