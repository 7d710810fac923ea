//! The options for rendering a chat and for parsing its reply.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{ChatError, jinja};
use crate::grammar::ConstraintDescription;
use crate::reply::{ThinkingBudget, ThinkingSpec, ThinkingState};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(default, deny_unknown_fields)]
pub struct ChatOptions {
    pub chat_template: Option<String>,
    pub chat_template_kwargs: Map<String, Value>,
    /// False uses llama.cpp's built-in format for the template.
    pub jinja: Option<bool>,
    pub add_generation_prompt: Option<bool>,
    /// Seconds since 1970, as a number or as text.
    pub now: Option<Value>,
    /// False keeps the description of a schema or of choices out of the prompt.
    pub schema_in_prompt: Option<bool>,
    /// Set by the engine.
    #[serde(skip)]
    pub constraint_description: ConstraintDescription,
    pub tools: Option<Vec<Value>>,
    pub tool_choice: Option<Value>,
    pub parallel_tool_calls: Option<bool>,
    pub enable_thinking: Option<bool>,
    /// `'none'` leaves the thinking in `content`, unless a constraint, tools or a budget require it to be separate.
    pub reasoning_format: Option<ReasoningFormat>,
    /// Leaves thinking and tool calls in the content, unconstrained.
    pub force_pure_content: bool,
    /// A negative number is no limit.
    pub thinking_budget_tokens: Option<i64>,
    /// Appended to the thinking when the budget ends it.
    pub thinking_budget_message: String,
    /// This and the next two describe the thinking where the template does not.
    pub thinking_start_tag: Option<String>,
    pub thinking_end_tag: Option<String>,
    pub thinking_forced_open: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "snake_case")]
pub enum ReasoningFormat {
    None,
    Auto,
    Deepseek,
}

impl ChatOptions {
    pub fn get_thinking_budget(&self) -> ThinkingBudget {
        let tokens = self.thinking_budget_tokens.and_then(|tokens| tokens.try_into().ok());
        ThinkingBudget { tokens: tokens.unwrap_or(usize::MAX), message: self.thinking_budget_message.clone() }
    }

    /// Whether the thinking stays in the content.
    pub fn inlines_thinking(&self) -> bool {
        (self.force_pure_content || self.reasoning_format == Some(ReasoningFormat::None))
            && self.get_thinking_budget().tokens == usize::MAX
    }

    /// The thinking that the options describe, for a raw prompt or a template with unknown tags.
    pub fn get_custom_thinking(&self) -> Result<Option<ThinkingSpec>, ChatError> {
        let get_tag = |tag: &Option<String>| tag.clone().filter(|tag| !tag.is_empty());
        let state = if self.thinking_forced_open { ThinkingState::Open } else { ThinkingState::Optional };
        match (get_tag(&self.thinking_start_tag), get_tag(&self.thinking_end_tag), state) {
            (None, None, ThinkingState::Optional) => Ok(None),
            (Some(open), Some(close), _) => Ok(Some(ThinkingSpec { open, close, answer: String::new(), state })),
            _ => Err(ChatError::InvalidOption {
                option: "thinking_start_tag",
                problem: "and thinking_end_tag are both required to describe the thinking".into(),
            }),
        }
    }

    /// The variables other than `messages` and `tools`.
    pub(super) fn get_template_variables(&self) -> Result<Map<String, Value>, ChatError> {
        if self.chat_template_kwargs.contains_key("messages") {
            return Err(ChatError::MessagesInKwargs);
        }
        let mut variables = Map::new();
        variables.insert("add_generation_prompt".into(), self.add_generation_prompt.unwrap_or(true).into());
        variables.insert("enable_thinking".into(), self.enable_thinking.unwrap_or(true).into());
        if let Some(now) = &self.now {
            let seconds = now.as_f64().or_else(|| now.as_str()?.parse().ok());
            let invalid = ChatError::InvalidOption { option: "now", problem: "must be the seconds since 1970".into() };
            variables.insert(jinja::NOW_VARIABLE.into(), (seconds.ok_or(invalid)? as i64).into());
        }
        variables.extend(self.chat_template_kwargs.clone());
        Ok(variables)
    }
}
