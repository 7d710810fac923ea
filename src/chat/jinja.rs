//! Jinja as the transformers library configures it for chat templates. It has no loader, so it reads no files.

use std::cell::Cell;
use std::convert::Infallible;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};
use regex::Regex;

use super::tojson::tojson;
use super::{ChatError, limits};
use crate::stack::run_on_large_stack;

const TEMPLATE_NAME: &str = "chat_template";
/// The variable that sets the clock, in seconds since 1970.
pub const NOW_VARIABLE: &str = "tramline_now";

/// A unit of fuel is one instruction or 64 bytes of data, so it bounds time and memory.
const BASE_FUEL: u64 = 2_000_000;
const FUEL_PER_INPUT_BYTE: u64 = 32;

/// minijinja recurses along chains such as `elif` after `elif`, so the source is bounded.
const MAX_SOURCE_BYTES: usize = 128 << 10;

/// Defaults for the variables that some templates concatenate without testing that they are defined.
const REQUIRED_VARIABLES: [(&str, &str); 2] = [("datetime", "strftime_now('%b %d %Y')"), ("functions", "''")];

/// The source of the error from `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("raised by the template")]
struct RaisedException;

pub fn compile(source: &str) -> Result<Environment<'static>, String> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(format!("it has {} bytes, and the limit is {MAX_SOURCE_BYTES}", source.len()));
    }
    run_on_large_stack(|| create_environment(source))
}

fn create_environment(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
    environment.set_syntax(syntax.clone());
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", tojson);
    environment.add_filter(limits::CHECK_STORABLE_FILTER, limits::check_storable);
    // These two tests have other results in Python than in minijinja.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
    environment.add_template_owned(TEMPLATE_NAME, limits::instrument_source(&preprocess_source(source), syntax)?)?;
    Ok(environment)
}

/// Jinja2 reads any line ending as `\n`. `{% generation %}` marks text for training, and here only opens a scope.
fn preprocess_source(source: &str) -> String {
    let source = source.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n");
    let defaults = REQUIRED_VARIABLES.iter().filter(|(name, _)| source.contains(&format!("+ {name}")));
    let defaults = defaults.map(|(name, value)| format!("{{% set {name} = {name} | default({value}) %}}"));
    let source = defaults.collect::<String>() + &source;
    let generation = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid");
    generation.replace_all(&source, "${1}with${2}").into_owned()
}

pub fn reads_clock(environment: &Environment) -> bool {
    environment.get_template(TEMPLATE_NAME).is_ok_and(|template| template.source().contains("strftime_now"))
}

/// Runs `task` on a stack that is large enough for `render`. Calls of `render` within it start no further thread.
pub fn with_large_stack<T: Send>(task: impl FnOnce() -> T + Send) -> Result<T, ChatError> {
    thread_local!(static HAS_LARGE_STACK: Cell<bool> = const { Cell::new(false) });
    if HAS_LARGE_STACK.get() {
        return Ok(task());
    }
    let result = run_on_large_stack(|| {
        HAS_LARGE_STACK.set(true);
        Ok::<_, Infallible>(task())
    });
    result.map_err(|problem| ChatError::Render { problem })
}

/// Of two `variables` with one name, the later one wins.
pub fn render<'a>(
    environment: &Environment,
    variables: impl Iterator<Item = (&'a String, &'a serde_json::Value)> + Clone + Send,
    messages: &[serde_json::Value],
) -> Result<String, ChatError> {
    let input_bytes: usize = variables.clone().map(|(_, value)| value).chain(messages).map(estimate_bytes).sum();
    let mut environment = environment.clone();
    environment.set_fuel(Some(BASE_FUEL + FUEL_PER_INPUT_BYTE * input_bytes as u64));
    let mut is_raised = false;
    let output = with_large_stack(|| {
        let variables = variables.map(|(name, value)| (name.as_str(), to_jinja_value(value)));
        let context = Value::from_pairs(variables.chain([("messages", messages.iter().map(to_jinja_value).collect())]));
        environment.get_template(TEMPLATE_NAME)?.render(context).inspect_err(|error| {
            let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
            is_raised = causes.any(|cause| cause.is::<RaisedException>());
        })
    })?;
    let to_error =
        if is_raised { |problem| ChatError::Raised { problem } } else { |problem| ChatError::Render { problem } };
    output.map_err(|error| to_error(error.to_string()))
}

/// The approximate length of `json` as text.
fn estimate_bytes(json: &serde_json::Value) -> usize {
    4 + match json {
        serde_json::Value::String(text) => text.len(),
        serde_json::Value::Array(items) => items.iter().map(estimate_bytes).sum(),
        serde_json::Value::Object(fields) => {
            fields.iter().map(|(key, item)| key.len() + 4 + estimate_bytes(item)).sum()
        }
        _ => 0,
    }
}

fn to_jinja_value(json: &serde_json::Value) -> Value {
    match json {
        serde_json::Value::Null => ().into(),
        serde_json::Value::Bool(flag) => flag.into(),
        serde_json::Value::Number(number) => number.as_i128().map_or_else(|| number.as_f64().into(), Value::from),
        serde_json::Value::String(text) => text.into(),
        serde_json::Value::Array(items) => items.iter().map(to_jinja_value).collect(),
        serde_json::Value::Object(fields) => {
            Value::from_pairs(fields.iter().map(|(key, item)| (key, to_jinja_value(item))))
        }
    }
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message).with_source(RaisedException))
}

fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    let now_seconds = state.lookup(NOW_VARIABLE).and_then(|seconds| seconds.as_i64());
    let now = now_seconds.map_or_else(|| Ok(jiff::Timestamp::now()), jiff::Timestamp::from_second);
    now.and_then(|now| jiff::fmt::strtime::format(format, &now.to_zoned_datetime(jiff::tz::TimeZone::system())))
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}
