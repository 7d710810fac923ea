//! The parts that one request's reply may have.

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReplySpec {
    pub thinking: Option<ThinkingSpec>,
    pub calls: Option<ToolCallSpec>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ThinkingSpec {
    pub open: String,
    pub close: String,
    /// The mandatory prefix of the answer.
    pub answer: String,
    pub state: ThinkingState,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum ThinkingState {
    /// The prompt has opened it.
    Open,
    Optional,
    Off,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ToolCallSpec {
    pub format: String,
    /// The tools that may be called. If there are none, the answer cannot contain the format's markers.
    pub tools: Vec<Tool>,
    pub required: bool,
    pub parallel: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tool {
    pub name: String,
    pub parameters: Value,
}

/// After this many tokens of thinking, the message is written and the thinking is closed.
#[derive(Debug, Clone, Serialize)]
pub struct ThinkingBudget {
    pub tokens: usize,
    pub message: String,
}
