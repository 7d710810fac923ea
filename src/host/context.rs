//! A model from its loading to its release. Any thread may call it.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;

use super::load_options::LoadOptions;
use super::loading::{LoadedModel, load};
use super::{HostResult, JobProgress};
use crate::backend::Tokenizer;
use crate::engine::{
    Command, EngineError, PromptBuilder, RequestId, RequestQueue, SamplingContext, Submission, parse_options,
};
use crate::grammar::Grammar;
use crate::panics::catch_panic;
use crate::vocab::{Token, Vocabulary};

pub(super) fn to_json(value: impl Serialize) -> String {
    serde_json::to_string(&value).expect("wire types are plain data")
}

pub struct LoadJob {
    options: LoadOptions,
    pub progress: JobProgress,
}

impl LoadJob {
    pub fn new(options_json: &str) -> HostResult<Self> {
        let options: LoadOptions = parse_options(options_json)?;
        options.validate()?;
        Ok(Self { options, progress: JobProgress::default() })
    }

    /// Blocks until the model is loaded.
    pub fn run(&self) -> HostResult<Context> {
        let LoadedModel { context, model, metadata } = load(&self.options, |fraction| self.progress.report(fraction))?;
        Ok(Context(Mutex::new(Some(Arc::new(LoadedContext {
            queue: context.queue().clone(),
            prompt_builder: context.prompt_builder().clone(),
            metadata_json: to_json(metadata),
            context: Mutex::new(context),
            tokenizer: model,
        })))))
    }
}

struct LoadedContext {
    context: Mutex<SamplingContext>,
    queue: Arc<RequestQueue>,
    prompt_builder: Arc<PromptBuilder>,
    metadata_json: String,
    tokenizer: Arc<dyn Tokenizer>,
}

/// Each call holds its own reference, so `release` frees nothing that another thread is using.
/// Results that are strings are the JSON of a wire type. `RequestQueue` documents the calls that it implements.
pub struct Context(Mutex<Option<Arc<LoadedContext>>>);

impl Context {
    fn get_loaded(&self) -> Result<Arc<LoadedContext>, EngineError> {
        self.0.lock().clone().ok_or(EngineError::Released)
    }

    pub fn submit(&self, id: RequestId, submission_json: &str, grammar: Option<Arc<Grammar>>) -> HostResult<()> {
        let mut submission: Submission = parse_options(submission_json)?;
        if let Command::Complete(request) = &mut submission.command {
            request.compiled = grammar;
        }
        Ok(self.get_loaded()?.queue.submit(id, submission)?)
    }

    pub fn record_refused_completion(&self, id: RequestId) {
        self.get_loaded().iter().for_each(|loaded| loaded.queue.record_refused_completion(id));
    }

    pub fn cancel(&self, id: RequestId) {
        self.get_loaded().iter().for_each(|loaded| loaded.queue.cancel(id));
    }

    pub fn cancel_running_completions(&self) -> Vec<RequestId> {
        self.get_loaded().map_or(Vec::new(), |loaded| loaded.queue.cancel_running_completions())
    }

    pub fn cancel_computations(&self) {
        self.get_loaded().iter().for_each(|loaded| loaded.queue.cancel_computations());
    }

    pub fn shut_down(&self) {
        self.get_loaded().iter().for_each(|loaded| loaded.queue.shut_down());
    }

    /// Blocks for one step of the decode loop. Returns whether work remains in progress.
    pub fn step(&self) -> HostResult<bool> {
        let loaded = self.get_loaded()?;
        let mut context = loaded.context.lock();
        Ok(catch_panic(|| HostResult::Ok(context.step())).inspect_err(|error| context.recover(error)).unwrap_or(false))
    }

    pub fn take_events(&self) -> String {
        to_json(self.get_loaded().map_or(Vec::new(), |loaded| loaded.queue.take_events()))
    }

    pub fn get_status(&self) -> String {
        to_json(self.get_loaded().ok().map(|loaded| loaded.queue.get_status()))
    }

    /// Blocks while the model is freed.
    pub fn release(&self) {
        // The lock is released first, since freeing is slow.
        let loaded = self.0.lock().take();
        drop(loaded);
    }

    pub fn get_metadata(&self) -> HostResult<String> {
        Ok(self.get_loaded()?.metadata_json.clone())
    }

    pub fn get_template_support(&self) -> HostResult<String> {
        Ok(to_json(self.get_loaded()?.prompt_builder.get_template_support()))
    }

    pub fn format_chat(&self, request_json: &str) -> HostResult<String> {
        Ok(to_json(self.get_loaded()?.prompt_builder.format_chat(parse_options(request_json)?)?))
    }

    pub fn get_vocabulary(&self) -> HostResult<Arc<Vocabulary>> {
        Ok(self.get_loaded()?.tokenizer.vocabulary().clone())
    }

    /// Blocks in proportion to the text's length.
    pub fn tokenize(&self, text: &str) -> HostResult<Vec<Token>> {
        Ok(self.get_loaded()?.tokenizer.encode(text, true)?)
    }

    /// Blocks while the images are decoded.
    pub fn tokenize_with_images(&self, request_json: &str) -> HostResult<String> {
        Ok(to_json(self.get_loaded()?.prompt_builder.tokenize_text(&parse_options(request_json)?)?))
    }

    /// Blocks in proportion to the token count.
    pub fn detokenize(&self, tokens: &[Token]) -> HostResult<String> {
        Ok(self.get_loaded()?.tokenizer.decode(tokens)?)
    }
}
