//! The markup of each model family's thinking, and of the answer after it.

pub struct ThinkingFormat {
    pub open: &'static str,
    pub close: &'static str,
    /// The mandatory prefix of the answer, with or without thinking.
    pub answer: &'static str,
    /// Optional markup around the answer.
    pub answer_tags: Option<AnswerTags>,
    /// Identifies a template that assembles `open` from parts.
    signature: Option<&'static str>,
}

/// Each field is a list of spellings.
#[derive(Clone, Copy)]
pub struct AnswerTags {
    pub open: &'static [&'static str],
    pub close: &'static [&'static str],
    /// Follows `close` in a reply without tool calls.
    pub end: &'static [&'static str],
}

const fn create_format(open: &'static str, close: &'static str) -> ThinkingFormat {
    ThinkingFormat { open, close, answer: "", answer_tags: None, signature: None }
}

pub const THINKING_FORMATS: &[ThinkingFormat] = &[
    ThinkingFormat {
        answer: "<|channel|>final<|message|>",
        ..create_format("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
    },
    ThinkingFormat {
        answer: " to=user<|message|>",
        ..create_format(" to=self<|message|>", "<|eom|><|start|>assistant")
    },
    ThinkingFormat {
        answer_tags: Some(AnswerTags {
            open: &["<|open|>response<|sep|>"],
            close: &["<|close|>response<|sep|>"],
            end: &["<|close|>message<|sep|>", ""],
        }),
        signature: Some("<|end_of_msg|>"),
        ..create_format("<|open|>think<|sep|>", "<|close|>think<|sep|>")
    },
    create_format("<mm:think>", "</mm:think>"),
    create_format("<seed:think>", "</seed:think>"),
    ThinkingFormat {
        answer_tags: Some(AnswerTags {
            open: &["<|START_RESPONSE|>", "<|START_TEXT|>"],
            close: &["<|END_RESPONSE|>", "<|END_TEXT|>"],
            end: &[""],
        }),
        ..create_format("<|START_THINKING|>", "<|END_THINKING|>")
    },
    create_format("<think>", "</think>"),
    create_format("[THINK]", "[/THINK]"),
    create_format("<|channel>thought", "<channel|>"),
];

impl ThinkingFormat {
    /// The first format whose markup occurs in the Jinja source of a template.
    pub fn find_in_template(source: &str) -> Option<&'static Self> {
        THINKING_FORMATS.iter().find(|format| {
            source.contains(format.signature.unwrap_or(format.open))
                || (format.answer.is_empty() && source.contains(format.close))
        })
    }

    pub(super) fn find_by_open_tag(open: &str) -> Option<&'static Self> {
        THINKING_FORMATS.iter().find(|format| format.open == open)
    }
}
