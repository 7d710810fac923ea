//! Renders messages, and shows which of the prompt's names are tokens.

use regex::Regex;
use serde_json::{Value, json};
use tramline::chat::{Chat, ChatError, ChatTemplate, PromptText};

use crate::corpus::find_marker_names;

pub const CHATML: &str = "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
const NAMES: [&str; 9] =
    ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|user|>", "[INST]", "<tool_response>", "[e~[", "plain"];

pub fn create_chat(source: &str, names: &[impl AsRef<str>]) -> Result<Chat, ChatError> {
    Ok(Chat::new(ChatTemplate::new(source, None, "<s>", "</s>", names)?, source))
}

pub fn format_prompt(chat: &Chat, messages: &Value, options: &Value) -> Result<PromptText, ChatError> {
    Ok(chat.format(messages.as_array().unwrap(), &serde_json::from_value(options.clone()).unwrap())?.prompt)
}

/// The prompt's text, with each marker in «».
pub fn try_render(source: &str, messages: Value, options: Value) -> Result<String, ChatError> {
    let names: Vec<_> = NAMES.map(String::from).into_iter().chain(find_marker_names(source)).collect();
    let PromptText { text, literal_ranges } = format_prompt(&create_chat(source, &names)?, &messages, &options)?;
    let pattern = Regex::new(&Vec::from_iter(names.iter().map(|name| regex::escape(name))).join("|")).unwrap();
    let (mut annotated, mut start) = (String::new(), 0);
    for literal in literal_ranges.into_iter().chain(std::iter::once(text.len()..text.len())) {
        annotated += &pattern.replace_all(&text[start..literal.start], "«$0»");
        start = literal.end;
        annotated += &text[literal];
    }
    Ok(annotated)
}

pub fn render(source: &str, messages: Value, options: Value) -> String {
    try_render(source, messages, options).unwrap()
}

pub fn render_with_kwargs(source: &str, kwargs: Value) -> String {
    render(source, create_user_messages("hi"), json!({ "chat_template_kwargs": kwargs }))
}

pub fn create_user_messages(content: impl Into<Value>) -> Value {
    json!([{ "role": "user", "content": content.into() }])
}

/// `turns` are `(role, content)` pairs.
pub fn create_messages(turns: &[(&str, &str)]) -> Value {
    turns.iter().map(|(role, content)| json!({ "role": role, "content": content })).collect()
}
