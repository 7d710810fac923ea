//! Serializes messages in the shape that a template reads.

use serde_json::{Map, Value, json};

use super::call_probe::NativeCallFormat;
use super::json_spacing::serialize_with_spaces;
use super::messages::{Call, Message, Role};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum ContentEncoding {
    #[default]
    Text,
    Parts,
    /// Parts for the messages whose parts have other fields, such as the languages of a translation.
    AnnotatedParts,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ReasoningEncoding {
    Field(&'static str),
    /// A part of type `thinking` at the start of the content.
    Part,
}

impl ReasoningEncoding {
    pub const ALL: [Self; 6] = [
        Self::Field("reasoning_content"),
        Self::Field("thinking"),
        Self::Field("reasoning"),
        Self::Field("thought"),
        Self::Field("tool_plan"),
        Self::Part,
    ];
}

#[derive(Clone, Copy, Default)]
pub struct MessageEncoding {
    pub content: ContentEncoding,
    /// `None` if the template rendered none of them in a probe. It then gets `reasoning_content`.
    pub reasoning: Option<ReasoningEncoding>,
    /// Whether every assistant message must have the reasoning field, even an empty one.
    pub requires_reasoning: bool,
    pub calls: Option<NativeCallFormat>,
}

impl MessageEncoding {
    pub fn encode_message(&self, message: &Message) -> Value {
        let mut fields = Map::from_iter([("role".into(), message.role.as_str().into())]);
        fields.insert("content".into(), self.encode_content(message));
        let has_reasoning =
            !message.reasoning.is_empty() || (self.requires_reasoning && message.role == Role::Assistant);
        if let ReasoningEncoding::Field(key) = self.reasoning.unwrap_or(ReasoningEncoding::ALL[0])
            && has_reasoning
        {
            fields.insert(key.into(), message.reasoning.as_str().into());
        }
        if !message.calls.is_empty() {
            fields.insert("tool_calls".into(), message.calls.iter().map(|call| self.encode_call(call)).collect());
        }
        if !message.call_id.is_empty() {
            fields.insert("tool_call_id".into(), message.call_id.as_str().into());
        }
        fields.extend(message.fields.clone());
        fields.into()
    }

    fn encode_content(&self, message: &Message) -> Value {
        let encode_text_part = || {
            let mut part = message.part_fields.clone();
            part.extend([("type".into(), "text".into()), ("text".into(), message.content.as_str().into())]);
            Value::from(part)
        };
        if self.reasoning == Some(ReasoningEncoding::Part) && !message.reasoning.is_empty() {
            return json!([{ "type": "thinking", "thinking": message.reasoning }, encode_text_part()]);
        }
        if message.content.is_empty() && !message.calls.is_empty() && self.calls.is_some_and(|calls| calls.null_content)
        {
            return Value::Null;
        }
        match self.content {
            ContentEncoding::Parts => json!([encode_text_part()]),
            ContentEncoding::AnnotatedParts if !message.part_fields.is_empty() => json!([encode_text_part()]),
            _ => message.content.as_str().into(),
        }
    }

    fn encode_call(&self, call: &Call) -> Value {
        let is_text = self.calls.is_some_and(|calls| calls.arguments_as_text);
        let arguments = if is_text { serialize_with_spaces(&call.arguments).into() } else { call.arguments.clone() };
        let mut fields = call.fields.clone();
        let function = json!({ "name": call.name, "arguments": arguments });
        fields.extend([
            ("id".into(), json!(call.id)),
            ("type".into(), json!("function")),
            ("function".into(), function),
        ]);
        fields.into()
    }
}
