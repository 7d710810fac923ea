//! Validates OpenAI-style messages, and normalizes their alternative spellings.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Map, Value, json};

use super::{ChatError, IMAGE_MARKER};

/// The fields in which clients send an assistant's reasoning.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

/// An absent string is empty.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// The offsets in `content` of the markers that stand for image parts. Empty once the content is escaped.
    pub image_offsets: Vec<usize>,
    pub reasoning: String,
    pub calls: Vec<Call>,
    /// The call that a tool result answers.
    pub call_id: String,
    /// The other fields, which go to the template unchanged.
    pub fields: Map<String, Value>,
    /// The other fields of the content's parts.
    pub part_fields: Map<String, Value>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// Always an object.
    pub arguments: Value,
    pub fields: Map<String, Value>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    /// Whether it is an assistant message without calls.
    pub fn is_answer(&self) -> bool {
        self.role == Role::Assistant && self.calls.is_empty()
    }

    pub fn merge(&mut self, next: Self) {
        append_paragraph(&mut self.content, &next.content);
        append_paragraph(&mut self.reasoning, &next.reasoning);
        self.calls.extend(next.calls);
        for (fields, next_fields) in [(&mut self.fields, next.fields), (&mut self.part_fields, next.part_fields)] {
            for (key, value) in next_fields {
                fields.entry(key).or_insert(value);
            }
        }
    }
}

pub fn append_paragraph(text: &mut String, paragraph: &str) {
    if !text.is_empty() && !paragraph.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(paragraph);
}

/// Nine alphanumeric characters, which is what Mistral's templates require.
pub fn create_call_id(index: usize) -> String {
    format!("c{index:08}")
}

pub fn parse_messages(messages: &[Value]) -> Result<Vec<Message>, ChatError> {
    if messages.is_empty() {
        return Err(ChatError::NoMessages);
    }
    messages.iter().enumerate().map(|(index, message)| parse_message(index, message)).collect()
}

fn parse_message(index: usize, value: &Value) -> Result<Message, ChatError> {
    let invalid = |problem| ChatError::InvalidMessage { index, problem };
    let role = match value["role"].as_str().ok_or(invalid("must be an object with a role, such as 'user'"))? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        role => return Err(ChatError::UnknownRole { index, role: role.into() }),
    };
    let known_keys = ["role", "content", "tool_calls", "function_call", "tool_call_id"];
    let mut message = Message { role, fields: get_other_fields(value, &known_keys), ..Message::default() };
    match &value["content"] {
        Value::String(text) => message.content.clone_from(text),
        Value::Array(parts) => {
            join_parts(&mut message, index, parts)?;
            message.part_fields = parts
                .iter()
                .flat_map(|part| get_other_fields(part, &["type", "text", "refusal", "image_url"]))
                .collect();
        }
        Value::Null if matches!(role, Role::Assistant | Role::Tool) => {}
        _ => return Err(invalid("must have content: a string or a list of parts")),
    }
    message.call_id = parse_id(&value["tool_call_id"]);

    let calls = match &value["tool_calls"] {
        Value::Array(calls) => calls.as_slice(),
        Value::Null => &[],
        _ => return Err(invalid("must have a list as its tool_calls")),
    };
    let legacy_call = value.get("function_call").filter(|call| !call.is_null()).map(|call| json!({ "function": call }));
    message.calls = (calls.iter().chain(&legacy_call).map(parse_call).collect::<Option<_>>())
        .ok_or(invalid("has a tool call that is not { function: { name, arguments } }"))?;
    if role != Role::Assistant {
        return if message.calls.is_empty() {
            Ok(message)
        } else {
            Err(invalid("has tool calls, so its role must be 'assistant'"))
        };
    }

    if message.fields.contains_key("audio") {
        return Err(ChatError::UnsupportedPart { index, kind: "audio".into() });
    }
    let mut take_text = |key| match message.fields.get(key) {
        Some(Value::String(_)) => message.fields.shift_remove(key).and_then(|text| Some(text.as_str()?.to_owned())),
        _ => None,
    };
    let (refusal, reasonings) = (take_text("refusal"), REASONING_FIELDS.map(take_text));
    append_paragraph(&mut message.content, &refusal.unwrap_or_default());
    message.reasoning = reasonings.into_iter().flatten().find(|text| !text.is_empty()).unwrap_or_default();
    Ok(message)
}

/// Null fields are omitted, since templates often test only whether a field is defined.
fn get_other_fields(object: &Value, known_keys: &[&str]) -> Map<String, Value> {
    let fields = object.as_object().into_iter().flatten();
    let others = fields.filter(|(key, value)| !value.is_null() && !known_keys.contains(&key.as_str()));
    others.map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// `None` unless it is an image part with a URL.
fn get_image_url(part: &Value) -> Option<&str> {
    let image = Some(&part["image_url"]).filter(|_| part["type"] == "image_url")?;
    image.as_str().or(image["url"].as_str())
}

/// The URLs of the image parts, in order.
pub fn list_image_urls(messages: &[Value]) -> Vec<&str> {
    messages.iter().filter_map(|message| message["content"].as_array()).flatten().filter_map(get_image_url).collect()
}

/// Only a user message may have images, since other messages may be reordered or quoted to suit the template.
fn join_parts(message: &mut Message, index: usize, parts: &[Value]) -> Result<(), ChatError> {
    let mut separator = "";
    for part in parts {
        if part["type"] == "image_url" && message.role == Role::User {
            let problem = "has an image part that is not { type: 'image_url', image_url: { url } }";
            get_image_url(part).ok_or(ChatError::InvalidMessage { index, problem })?;
            message.image_offsets.push(message.content.len());
            message.content.push_str(IMAGE_MARKER);
            separator = "";
        } else {
            message.content.extend([separator, get_part_text(index, part)?]);
            separator = "\n";
        }
    }
    Ok(())
}

fn get_part_text(index: usize, part: &Value) -> Result<&str, ChatError> {
    let text = match part["type"].as_str() {
        Some(kind @ ("text" | "refusal")) => part[kind].as_str(),
        Some(kind) => return Err(ChatError::UnsupportedPart { index, kind: kind.into() }),
        None => None,
    };
    text.ok_or(ChatError::InvalidMessage { index, problem: "has a part that is not { type: 'text', text: '...' }" })
}

fn parse_id(id: &Value) -> String {
    match id {
        Value::String(id) => id.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

fn parse_call(call: &Value) -> Option<Call> {
    let (name, arguments) = match call.get("custom").filter(|custom| custom.is_object()) {
        Some(custom) => (&custom["name"], json!({ "input": custom["input"] })),
        None => (&call["function"]["name"], parse_arguments(&call["function"]["arguments"])),
    };
    let fields = get_other_fields(call, &["id", "type", "function", "custom"]);
    Some(Call { id: parse_id(&call["id"]), name: name.as_str()?.into(), arguments, fields })
}

/// Templates require an object. A past call may have any text, such as truncated JSON, which is wrapped in one.
fn parse_arguments(arguments: &Value) -> Value {
    let parsed = match arguments {
        Value::String(text) if text.trim().is_empty() => return json!({}),
        Value::Null => return json!({}),
        Value::String(text) => serde_json::from_str(&quote_long_integers(text)).ok(),
        other => Some(other.clone()),
    };
    parsed.filter(Value::is_object).unwrap_or_else(|| json!({ "arguments": arguments }))
}

/// An integer beyond 64 bits would be rounded when parsed. As a string it keeps its digits.
fn quote_long_integers(json: &str) -> Cow<'_, str> {
    static LITERAL: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""(?:[^"\\]|\\.)*"|(-?[0-9]+)([.eE][-+.eE0-9]*)?"#).expect("the pattern is valid")
    });
    LITERAL.replace_all(json, |literal: &Captures| match (literal.get(1), literal.get(2)) {
        (Some(_), None) if literal[0].parse::<i64>().is_err() && literal[0].parse::<u64>().is_err() => {
            format!("\"{}\"", &literal[0])
        }
        _ => literal[0].into(),
    })
}
