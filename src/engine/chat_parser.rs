//! The state that `getFormattedChat` returns as `chat_parser`, from which `completion` restores the chat.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::EngineError;
use crate::chat::{ChatOptions, FormattedChat, list_image_urls, resolve_thinking};
use crate::grammar::ConstraintDescription;
use crate::reply::{ReplySpec, ThinkingSpec, ThinkingState};

/// Messages rendered as text.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct ChatPrompt {
    pub prompt: String,
    /// Carries the messages and the chat options. Pass it to `completion` with the prompt.
    pub chat_parser: String,
    /// The URLs of the image parts.
    pub media_paths: Vec<String>,
    pub is_thinking_open: bool,
    /// The start and end tags, if thinking is enabled.
    pub thinking_tags: Option<(String, String)>,
}

/// The facade adds fields of its own, for the options that do not concern the prompt.
#[derive(Serialize, Deserialize)]
pub struct ChatParserState {
    pub spec: ReplySpec,
    /// Without messages, `spec` applies to a raw prompt.
    #[serde(default)]
    pub messages: Vec<Value>,
    #[serde(default)]
    pub chat: ChatOptions,
    /// That of `chat`, which does not serialize it.
    #[serde(default)]
    constraint_description: ConstraintDescription,
}

fn get_enabled_thinking(spec: &ReplySpec) -> Option<&ThinkingSpec> {
    spec.thinking.as_ref().filter(|thinking| thinking.state != ThinkingState::Off)
}

impl ChatPrompt {
    pub(super) fn new(FormattedChat { prompt, spec }: FormattedChat, messages: Vec<Value>, chat: ChatOptions) -> Self {
        let thinking = get_enabled_thinking(&spec);
        let constraint_description = chat.constraint_description.clone();
        Self {
            prompt: prompt.text,
            media_paths: list_image_urls(&messages).into_iter().map(Into::into).collect(),
            is_thinking_open: thinking.is_some_and(|thinking| thinking.state == ThinkingState::Open),
            thinking_tags: thinking.map(|thinking| (thinking.open.clone(), thinking.close.clone())),
            chat_parser: json!(ChatParserState { spec, messages, chat, constraint_description }).to_string(),
        }
    }
}

impl ChatParserState {
    pub fn parse(text: &str) -> Result<Self, EngineError> {
        let mut state: Self = serde_json::from_str(text).map_err(|_| {
            EngineError::InvalidOption("the option chat_parser must be a value that getFormattedChat returned".into())
        })?;
        state.chat.constraint_description.clone_from(&state.constraint_description);
        Ok(state)
    }

    /// The stored options, overridden by those that `overrides` sets.
    pub fn merge_options(&self, overrides: &ChatOptions) -> ChatOptions {
        let mut overrides = overrides.clone();
        // Callers pass back the thinking fields of the formatted chat, which describe the template's own thinking.
        if let Some(ThinkingSpec { open, close, state, .. }) = get_enabled_thinking(&self.spec) {
            let has_same_tags = overrides.thinking_start_tag.get_or_insert_with(|| open.clone()) == open
                && overrides.thinking_end_tag.get_or_insert_with(|| close.clone()) == close;
            if has_same_tags && (*state == ThinkingState::Open || !overrides.thinking_forced_open) {
                (overrides.thinking_start_tag, overrides.thinking_end_tag) = (None, None);
                overrides.thinking_forced_open = false;
            }
        }
        let (mut merged, defaults) = (json!(self.chat), json!(ChatOptions::default()));
        for (name, value) in json!(overrides).as_object().into_iter().flatten() {
            if *value != defaults[name] {
                merged[name] = value.clone();
            }
        }
        serde_json::from_value(merged).expect("each field was serialized from the same type")
    }
}

/// `prompt` is the caller's version of the `original` text, and `current` is the same chat under the request's
/// options. The result does not include `prefill`, which llama.node's callers append to the prompt themselves.
pub fn apply_prompt_edit(
    original: &str,
    mut current: FormattedChat,
    prompt: &str,
    prefill: &str,
) -> Result<FormattedChat, EngineError> {
    match prompt.strip_prefix(original).map(|suffix| suffix.strip_suffix(prefill).unwrap_or(suffix)) {
        Some("") => return Ok(current),
        Some(suffix) => current.prompt.text.push_str(suffix),
        None if current.prompt.text == original => {
            current.prompt = current.prompt.apply_edit(prompt.strip_suffix(prefill).unwrap_or(prompt))?;
        }
        None => {
            return Err(EngineError::InvalidOption(
                "prompt was edited, and the options beside chat_parser change it too; pass those options to getFormattedChat".into(),
            ));
        }
    }
    // The edit may have opened or closed the thinking.
    if let Some(thinking) = current.spec.thinking.take_if(|thinking| thinking.state != ThinkingState::Off) {
        current.spec.thinking = resolve_thinking(&current.prompt.text, thinking, true);
    }
    Ok(current)
}
