//! The wire types from a host to the engine.

use std::path::PathBuf;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

use super::EngineError;
use super::bench::Bench;
use super::events::RequestKind;
use crate::backend::{Adapter, ProjectorOptions};
use crate::chat::{ChatOptions, list_image_urls};
use crate::extraction::ExtractionOptions;
use crate::grammar::{ConstraintDescription, ConstraintOptions, Grammar, GrammarError};
use crate::sampling::SamplingOptions;

const MAX_PROBABILITIES: usize = 1000;
/// For the strings that every output token is matched against.
const MAX_MARKER_BYTES: usize = 16 << 10;
/// Keys of the wire format that users do not write.
const WRAPPER_KEYS: [&str; 9] =
    ["command", "complete", "chat", "constraint", "files", "sampling", "embed", "rank", "set_projector"];

#[derive(Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Submission {
    pub command: Command,
    /// Whether the request appears in the queue's status.
    pub is_tracked: bool,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Complete(Box<CompletionRequest>),
    Score(ScoringRequest),
    Embed { texts: Vec<String>, embd_normalize: i32 },
    Rank { query: String, documents: Vec<String> },
    Bench(Bench),
    LoadSession(PathBuf),
    SaveSession(PathBuf),
    LoadNgramCache(PathBuf),
    SaveNgramCache(PathBuf),
    SetConcurrency(usize),
    SetAdapters(Vec<Adapter>),
    SetProjector(Option<ProjectorOptions>),
    ClearCache,
}

impl Command {
    pub(super) fn get_kind(&self) -> RequestKind {
        match self {
            Self::Complete(_) => RequestKind::Completion,
            Self::Score(_) => RequestKind::Scoring,
            Self::Embed { .. } => RequestKind::Embedding,
            Self::Rank { .. } => RequestKind::Rerank,
            Self::Bench(_) => RequestKind::Bench,
            Self::LoadSession(_) => RequestKind::LoadSession,
            Self::SaveSession(_) => RequestKind::SaveSession,
            Self::LoadNgramCache(_) | Self::SaveNgramCache(_) => RequestKind::NgramCache,
            Self::SetConcurrency(_) => RequestKind::SetConcurrency,
            Self::SetAdapters(_) | Self::SetProjector(_) | Self::ClearCache => RequestKind::Reset,
        }
    }
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(default, deny_unknown_fields)]
pub struct CompletionRequest {
    /// Raw text, in which the names of control tokens count as those tokens. Give this or `messages`.
    pub prompt: Option<String>,
    pub messages: Option<Vec<Value>>,
    /// Images, as paths or data URLs, for the prompt's `<__media__>` markers or for the last user message.
    pub media_paths: Vec<String>,
    pub chat: ChatOptions,
    /// From `getFormattedChat`, to go with its prompt.
    pub chat_parser: Option<String>,
    /// The start of the reply.
    pub prefill_text: String,
    /// Raw text for classifier-free guidance, with `cfg_scale`.
    pub negative_prompt: Option<String>,
    pub constraint: ConstraintOptions,
    /// Replaces `constraint`.
    #[serde(skip)]
    pub compiled: Option<Arc<Grammar>>,
    /// Whether a JSON answer may have line breaks. The default is `single_line`, unless the prompt has images or shows another layout.
    pub json_layout: Option<JsonLayout>,
    /// `None` is greedy under a constraint, and otherwise has the default of each option.
    pub sampling: Option<SamplingOptions>,
    /// The maximum number of tokens to generate. -1 is no limit.
    pub n_predict: Option<i64>,
    /// The same as `n_predict`.
    pub max_tokens: Option<i64>,
    /// `'close'` forces a valid ending on constrained text before the tokens run out.
    pub on_limit: OnLimit,
    /// False lets constrained text repeat itself up to the token limit.
    pub stop_on_repetition: Option<bool>,
    pub stop: Vec<String>,
    /// The names of control tokens that appear in the text.
    pub preserved_tokens: Vec<String>,
    /// How many of the most probable tokens to report at each position.
    pub n_probs: usize,
    pub extraction: Option<ExtractionOptions>,
    pub speculative: Option<bool>,
    pub files: StateFiles,
    /// Whether each delta ends the current step, so that the host gets it at once.
    pub stream: bool,
}

/// The result has, for each continuation of the reply, its token count and then each token's log-probability.
#[derive(Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct ScoringRequest {
    pub messages: Vec<Value>,
    /// The start of the reply, which the continuations follow.
    pub prefill_text: String,
    pub continuations: Vec<ScoredText>,
    /// How many continuations to evaluate to their ends, by descending estimate. `None` is all.
    pub max_count: Option<usize>,
    /// A continuation is not evaluated if its estimate is this far below the score of one that was.
    pub max_deficit: Option<f32>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct ScoredText {
    pub text: String,
    /// The log-probability of each token until it is evaluated. The default is 0.
    pub estimates: Vec<f32>,
    /// Affects only the order of evaluation.
    pub bias: f32,
}

/// Sessions to load before a completion and to save after it. The sizes count tokens from the start.
#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(deny_unknown_fields)]
pub struct StateFiles {
    pub load_state_path: Option<PathBuf>,
    pub load_state_size: Option<i64>,
    pub save_state_path: Option<PathBuf>,
    pub save_state_size: Option<i64>,
    pub save_prompt_state_path: Option<PathBuf>,
}

impl StateFiles {
    pub(super) fn has_saves(&self) -> bool {
        self.save_state_path.is_some() || self.save_prompt_state_path.is_some()
    }
}

/// The token limit for `load_state_size` or `save_state_size`, where zero or less is no limit.
pub(super) fn resolve_state_size(size: Option<i64>) -> usize {
    size.and_then(|size| size.try_into().ok()).filter(|&size| size > 0).unwrap_or(usize::MAX)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "snake_case")]
pub enum OnLimit {
    #[default]
    Cut,
    Close,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "snake_case")]
pub enum JsonLayout {
    SingleLine,
    /// The model chooses, and most models indent.
    Any,
}

/// Whether the first key in `text` has no whitespace after its colon, as with `JSON.stringify`.
fn is_compact_json(text: &str) -> bool {
    let first_value = text.split_once("{\"").and_then(|(_, member)| member.split_once("\":"));
    first_value.is_some_and(|(_, value)| value.starts_with(|character: char| !character.is_whitespace()))
}

impl CompletionRequest {
    pub(super) fn get_json_layout(&self) -> JsonLayout {
        self.json_layout.unwrap_or_else(|| self.infer_json_layout())
    }

    fn infer_json_layout(&self) -> JsonLayout {
        let assistant_messages = self.messages.iter().flatten().filter(|message| message["role"] == "assistant");
        let contents = assistant_messages.map(|message| &message["content"]);
        let mut answers = contents.filter_map(|content| content.as_str().or(content[0]["text"].as_str()));
        // One line of JSON in a raw prompt is usually the schema.
        let example_count =
            self.prompt.iter().flat_map(|prompt| prompt.lines()).filter(|line| is_compact_json(line)).count();
        // A model that may not imitate its examples gives much worse answers.
        let shows_other_layout = self.prefill_text.split_once(['{', '[']).is_some_and(|(_, json)| json.contains('\n'))
            || answers.any(is_compact_json)
            || example_count > 1;
        // Small vision models know only indented JSON, and its tokens cost little beside an image.
        let has_images =
            !self.media_paths.is_empty() || !list_image_urls(self.messages.as_deref().unwrap_or_default()).is_empty();
        if shows_other_layout || has_images { JsonLayout::Any } else { JsonLayout::SingleLine }
    }

    pub(super) fn describe_constraint(&self) -> ConstraintDescription {
        match &self.compiled {
            _ if self.chat.schema_in_prompt == Some(false) => ConstraintDescription::default(),
            Some(grammar) => grammar.description.clone(),
            None => ConstraintDescription::new(&self.constraint),
        }
    }

    pub(super) fn get_sampling_options(&self, is_constrained: bool) -> SamplingOptions {
        let defaults = SamplingOptions::default();
        let temperature = if is_constrained { 0.0 } else { defaults.temperature };
        self.sampling.clone().unwrap_or(SamplingOptions { temperature, ..defaults })
    }

    pub(super) fn get_max_tokens(&self) -> Result<usize, EngineError> {
        let mut max_tokens = usize::MAX;
        for (name, value) in [("n_predict", self.n_predict), ("max_tokens", self.max_tokens)] {
            if let Some(count) = value.filter(|&count| count != -1) {
                let message = format!("the option {name} must be 0 or more, or -1 for no limit, and is {count}");
                max_tokens = max_tokens.min(count.try_into().map_err(|_| EngineError::InvalidOption(message))?);
            }
        }
        Ok(max_tokens)
    }

    pub(super) fn validate_sizes(&self) -> Result<(), EngineError> {
        let count_bytes = |texts: &[String]| texts.iter().map(|text| text.len().max(1)).sum();
        let sizes = [
            ("n_probs", self.n_probs, MAX_PROBABILITIES, ""),
            ("stop", count_bytes(&self.stop), MAX_MARKER_BYTES, " bytes in total"),
            ("preserved_tokens", count_bytes(&self.preserved_tokens), MAX_MARKER_BYTES, " bytes in total"),
            ("thinking_budget_message", self.chat.thinking_budget_message.len(), MAX_MARKER_BYTES, " bytes"),
        ];
        match sizes.into_iter().find(|(_, size, max_size, _)| size > max_size) {
            Some((option, size, max_size, unit)) => Err(EngineError::InvalidOption(format!(
                "the option {option} must be at most {max_size}{unit}, and is {size}"
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn get_negative_prompt(&self) -> Result<Option<&str>, EngineError> {
        let text = self.negative_prompt.as_deref().filter(|text| !text.is_empty());
        if text.is_some() != self.sampling.as_ref().is_some_and(|sampling| sampling.cfg_scale != 1.0) {
            return Err(EngineError::InvalidOption(
                "classifier-free guidance requires both negative_prompt and a cfg_scale other than 1".into(),
            ));
        }
        Ok(text)
    }
}

/// Parses options from JSON. An error names the option as the user wrote it.
pub fn parse_options<T: DeserializeOwned>(json: &str) -> Result<T, EngineError> {
    // Parsing a `Value` first keeps positions in a text that the user never saw out of the messages.
    let value: Value = serde_json::from_str(json)
        .map_err(|error| EngineError::InvalidOption(format!("the options cannot be parsed: {error}")))?;
    serde_path_to_error::deserialize(value).map_err(|error| {
        let keys = error.path().iter().filter_map(|segment| match segment {
            Segment::Map { key } | Segment::Enum { variant: key } => Some(key.as_str()),
            Segment::Seq { .. } | Segment::Unknown => None,
        });
        let (keys, problem) = (keys.collect::<Vec<_>>(), error.inner().to_string());
        let is_unknown = |key: &str| problem.starts_with(&format!("unknown field `{key}`"));
        let option = *keys.iter().find(|key| !WRAPPER_KEYS.contains(key)).or(keys.last()).unwrap_or(&"options");
        if is_unknown(option) {
            EngineError::InvalidOption(format!(
                "the option {option} is unknown or not supported; check its spelling, or remove it"
            ))
        } else if keys.contains(&"constraint") {
            GrammarError::Invalid { kind: "constraint", problem: format!("{option}: {problem}") }.into()
        } else {
            EngineError::InvalidOption(format!("the option {option} is invalid: {problem}"))
        }
    })
}
