use crate::cancellation::is_cancelled;
use crate::error::ErrorCode;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum GrammarError {
    #[error("the grammar is invalid at line {line}, column {column}{}: {problem}", format_rule_name(.rule))]
    Syntax { line: usize, column: usize, rule: Option<String>, problem: String },
    #[error("no constraint was given; pass grammar, json_schema, response_format, regex, lark, ebnf or choices")]
    Missing,
    #[error("the {kind} is invalid: {problem}")]
    Invalid { kind: &'static str, problem: String },
    #[error("the schema is invalid at #{pointer}: {problem}")]
    InvalidSchema { pointer: String, problem: String },
    #[error("the schema cannot be enforced at #{pointer}: {problem}")]
    Unsupported { pointer: String, problem: String },
    #[error("no value fits the schema at #{pointer}: {problem}")]
    Unsatisfiable { pointer: String, problem: String },
    #[error("the constraint is too complex: {problem}")]
    TooComplex { problem: String },
    #[error("the finished text breaks the schema at #{pointer}: {problem}")]
    Violated { pointer: String, problem: String },
    #[error("in the parameters of the tool {tool}, {cause}")]
    InTool { tool: String, cause: Box<Self> },
    #[error("compilation of the constraint was cancelled")]
    Cancelled,
}

impl GrammarError {
    pub fn in_tool(self, tool: &str) -> Self {
        match self {
            Self::Cancelled => self,
            _ => Self::InTool { tool: tool.into(), cause: Box::new(self) },
        }
    }
}

/// Call it only where an early return discards private state, never while updating state that matchers share.
pub fn check_cancellation() -> Result<(), GrammarError> {
    if is_cancelled() { Err(GrammarError::Cancelled) } else { Ok(()) }
}

fn format_rule_name(rule: &Option<String>) -> String {
    rule.as_ref().map(|name| format!(", in rule {name}")).unwrap_or_default()
}

impl ErrorCode for GrammarError {
    fn code(&self) -> &'static str {
        match self {
            Self::Syntax { .. } | Self::Missing | Self::Invalid { .. } | Self::InvalidSchema { .. } => {
                "ERR_CONSTRAINT_INVALID"
            }
            Self::Unsupported { .. } => "ERR_CONSTRAINT_UNSUPPORTED",
            Self::Unsatisfiable { .. } => "ERR_CONSTRAINT_UNSATISFIABLE",
            Self::TooComplex { .. } => "ERR_CONSTRAINT_TOO_COMPLEX",
            Self::Violated { .. } => "ERR_CONSTRAINT_VIOLATED",
            Self::InTool { cause, .. } => cause.code(),
            Self::Cancelled => "ERR_ABORTED",
        }
    }
}
