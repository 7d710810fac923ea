//! The binding for React Native, which `react-native/cpp/` calls. It only converts arguments and results.
//!
//! One function dispatches every method, so the C++ is independent of them. The TypeScript chooses the thread.

use std::sync::Arc;

use serde_json::json;

use crate::engine::parse_options;
use crate::error::SerializedError;
use crate::grammar::Grammar;
use crate::host::{self, Context, HostResult, LoadJob};
use crate::llama::{info, log};
use crate::panics::catch_panic;

#[cxx::bridge(namespace = "tramline")]
#[allow(unsafe_code, reason = "cxx generates the glue, and none is written here")]
mod bridge {
    extern "Rust" {
        type Value;
        fn library() -> Box<Value>;
        fn call(&self, method: &str, text: &str, number: u32, other: &Value) -> Result<Box<Value>>;
        fn is_text(&self) -> bool;
        fn text(&self) -> &str;
    }
}

pub enum Value {
    /// The receiver of the methods that need no object.
    Library,
    LoadJob(Box<LoadJob>),
    Context(Context),
    Grammar(Arc<Grammar>),
    Text(String),
}

/// C++ shares values between threads, which the bridge does not check.
const _: fn(Value) -> Box<dyn Send + Sync> = |value| Box::new(value);

fn library() -> Box<Value> {
    Box::new(Value::Library)
}

impl Value {
    /// An error is the JSON of a `SerializedError`.
    fn call(&self, method: &str, text: &str, number: u32, other: &Self) -> Result<Box<Self>, String> {
        catch_panic(|| self.dispatch(method, text, number, other)).map(Box::new).map_err(|failure| failure.to_json())
    }

    fn dispatch(&self, method: &str, text: &str, number: u32, other: &Self) -> HostResult<Self> {
        match (self, method) {
            (Self::Library, "load") => return Ok(Self::LoadJob(Box::new(LoadJob::new(text)?))),
            (Self::Library, "compileGrammar") => return Ok(Self::Grammar(host::compile_grammar(text)?)),
            (Self::LoadJob(job), "run") => return Ok(Self::Context(job.run()?)),
            (Self::LoadJob(job), "cancel") => job.progress.cancel(),
            (Self::Context(context), "submit") => context.submit(number, text, other.as_grammar())?,
            (Self::Context(context), "cancel") => context.cancel(number),
            (Self::Context(context), "recordRefusedCompletion") => context.record_refused_completion(number),
            (Self::Context(context), "cancelComputations") => context.cancel_computations(),
            (Self::Context(context), "shutDown") => context.shut_down(),
            (Self::Context(context), "release") => context.release(),
            _ => return self.dispatch_text(method, text, number).map(Self::Text),
        }
        Ok(Self::Text(String::new()))
    }

    /// The methods that return a string.
    fn dispatch_text(&self, method: &str, text: &str, number: u32) -> HostResult<String> {
        Ok(match (self, method) {
            (Self::Library, "getDevices") => info::get_devices().to_string(),
            (Self::Library, "readFileMetadata") => info::read_file_metadata(text.as_ref())?.to_string(),
            (Self::Library, "estimateMemory") => host::estimate_memory(text)?,
            (Self::Library, "takeLog") => json!(log::take_lines(number != 0)).to_string(),
            (Self::Library, "getLlamaVersion") => info::get_version(),
            (Self::LoadJob(job), "progress") => job.progress.get_fraction().to_string(),
            (Self::Context(context), "step") => context.step()?.to_string(),
            (Self::Context(context), "takeEvents") => context.take_events(),
            (Self::Context(context), "cancelRunningCompletions") => {
                json!(context.cancel_running_completions()).to_string()
            }
            (Self::Context(context), "getStatus") => context.get_status(),
            (Self::Context(context), "getMetadata") => context.get_metadata()?,
            (Self::Context(context), "getTemplateSupport") => context.get_template_support()?,
            (Self::Context(context), "formatChat") => context.format_chat(text)?,
            (Self::Context(context), "tokenize") => json!(context.tokenize(text)?).to_string(),
            (Self::Context(context), "tokenizeWithImages") => context.tokenize_with_images(text)?,
            (Self::Context(context), "detokenize") => context.detokenize(&parse_options::<Vec<_>>(text)?)?,
            (Self::Grammar(grammar), "accepts") => grammar.accepts(text)?.to_string(),
            (Self::Grammar(grammar), "acceptsPrefix") => grammar.accepts_prefix(text)?.to_string(),
            _ => {
                let message = format!("the app's native code has no {method}; build the app again");
                return Err(SerializedError { code: "ERR_ADDON_LOAD", message });
            }
        })
    }

    fn as_grammar(&self) -> Option<Arc<Grammar>> {
        if let Self::Grammar(grammar) = self { Some(grammar.clone()) } else { None }
    }

    fn is_text(&self) -> bool {
        matches!(self, Self::Text(_))
    }

    fn text(&self) -> &str {
        if let Self::Text(text) = self { text } else { "" }
    }
}
