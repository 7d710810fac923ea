//! `LoadJob` and `Context`, as `lib/native.ts` declares them. A task holds its own reference, which outlives a collection.

use std::sync::Arc;

use napi::bindgen_prelude::*;
use napi_derive::napi;

use super::error::catch_error;
use super::grammar::{NativeGrammar, NativeVocabulary};
use super::task::{BlockingTask, spawn_blocking};
use crate::host;

#[napi]
pub struct LoadJob(Arc<host::LoadJob>);

#[napi]
pub fn load(options_json: String) -> Result<LoadJob> {
    catch_error(|| host::LoadJob::new(&options_json).map(Arc::new).map(LoadJob))
}

#[napi]
impl LoadJob {
    #[napi]
    pub fn progress(&self) -> f64 {
        self.0.progress.get_fraction()
    }

    #[napi]
    pub fn cancel(&self) {
        self.0.progress.cancel();
    }

    #[napi]
    pub fn run(&self) -> AsyncTask<BlockingTask<Context>> {
        let job = self.0.clone();
        spawn_blocking(move || job.run().map(Arc::new).map(Context))
    }
}

#[napi]
pub fn wait_for_native_calls() {
    crate::native_calls::wait_for_running_calls();
}

#[napi]
pub struct Context(Arc<host::Context>);

#[napi]
impl Context {
    #[napi]
    pub fn submit(&self, id: u32, submission_json: String, grammar: Option<&NativeGrammar>) -> Result<()> {
        catch_error(|| self.0.submit(id, &submission_json, grammar.map(|grammar| grammar.inner().clone())))
    }

    #[napi]
    pub fn record_refused_completion(&self, id: u32) {
        self.0.record_refused_completion(id);
    }

    #[napi]
    pub fn cancel(&self, id: u32) {
        self.0.cancel(id);
    }

    #[napi]
    pub fn cancel_running_completions(&self) -> Vec<u32> {
        self.0.cancel_running_completions()
    }

    #[napi]
    pub fn cancel_computations(&self) {
        self.0.cancel_computations();
    }

    #[napi]
    pub fn shut_down(&self) {
        self.0.shut_down();
    }

    #[napi]
    pub fn step(&self) -> AsyncTask<BlockingTask<bool>> {
        let context = self.0.clone();
        spawn_blocking(move || context.step())
    }

    #[napi]
    pub fn take_events(&self) -> String {
        self.0.take_events()
    }

    #[napi]
    pub fn get_status(&self) -> String {
        self.0.get_status()
    }

    #[napi]
    pub fn release(&self) -> AsyncTask<BlockingTask<()>> {
        let context = self.0.clone();
        spawn_blocking(move || {
            context.release();
            Ok(())
        })
    }

    #[napi]
    pub fn get_metadata(&self) -> Result<String> {
        catch_error(|| self.0.get_metadata())
    }

    #[napi]
    pub fn get_template_support(&self) -> Result<String> {
        catch_error(|| self.0.get_template_support())
    }

    #[napi]
    pub fn format_chat(&self, request_json: String) -> Result<String> {
        catch_error(|| self.0.format_chat(&request_json))
    }

    #[napi]
    pub fn get_vocabulary(&self) -> Result<NativeVocabulary> {
        catch_error(|| self.0.get_vocabulary().map(Into::into))
    }

    #[napi]
    pub fn tokenize(&self, text: String) -> AsyncTask<BlockingTask<Vec<u32>>> {
        let context = self.0.clone();
        spawn_blocking(move || context.tokenize(&text))
    }

    #[napi]
    pub fn tokenize_with_images(&self, request_json: String) -> AsyncTask<BlockingTask<String>> {
        let context = self.0.clone();
        spawn_blocking(move || context.tokenize_with_images(&request_json))
    }

    #[napi]
    pub fn detokenize(&self, tokens: Vec<u32>) -> AsyncTask<BlockingTask<String>> {
        let context = self.0.clone();
        spawn_blocking(move || context.detokenize(&tokens))
    }
}
