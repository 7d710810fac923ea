use crate::error::ErrorCode;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum ChatError {
    #[error("the chat template is invalid: {problem}. Pass a valid one as chat_template, or use prompt")]
    InvalidTemplate { problem: String },
    #[error("the chat template failed on these messages: {problem}")]
    Render { problem: String },
    /// The template called `raise_exception`.
    #[error("the chat template rejected these messages: {problem}")]
    Raised { problem: String },
    #[error(
        "the chat template omits the {part} of messages[{index}]; pass another chat_template, or remove that message"
    )]
    OmittedText { index: usize, part: &'static str },
    #[error("the messages have {part_count} image parts, and the chat template rendered {marker_count}")]
    OmittedImage { part_count: usize, marker_count: usize },
    #[error("messages is empty; give at least one, such as {{ role: 'user', content: '...' }}")]
    NoMessages,
    #[error("messages[{index}] {problem}")]
    InvalidMessage { index: usize, problem: &'static str },
    #[error(
        "messages[{index}] has the unknown role {role:?}; use system, developer, user, assistant, tool or function"
    )]
    UnknownRole { index: usize, role: String },
    #[error("messages[{index}] has a part of type {kind}, and only text and, from the user, images are supported")]
    UnsupportedPart { index: usize, kind: String },
    #[error("chat_template_kwargs cannot set messages; pass them as the messages option")]
    MessagesInKwargs,
    #[error(
        "prompt was edited around message text that contains {name}, which would become a special token; edit the messages and call getFormattedChat again"
    )]
    AmbiguousEdit { name: String },
    #[error("tools[{index}] {problem}")]
    InvalidTool { index: usize, problem: String },
    #[error("the option {option} {problem}")]
    InvalidOption { option: &'static str, problem: String },
}

impl ErrorCode for ChatError {
    fn code(&self) -> &'static str {
        match self {
            Self::InvalidTemplate { .. }
            | Self::Render { .. }
            | Self::Raised { .. }
            | Self::OmittedText { .. }
            | Self::OmittedImage { .. } => "ERR_CHAT_TEMPLATE",
            _ => "ERR_INVALID_OPTION",
        }
    }
}
