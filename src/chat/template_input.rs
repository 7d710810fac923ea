//! Everything that a caller passes to a template, and its escaping.

use serde_json::{Map, Value};

use super::messages::{Call, Message, Role};
use super::special_token_escape::{EscapeLevel, Escaper};
use super::thinking::find_thinking_tags;
use super::{IMAGE_MARKER, Markers};
use crate::reply::ThinkingSpec;

#[derive(Clone, PartialEq)]
pub struct TemplateInput {
    pub messages: Vec<Message>,
    pub tools: Vec<Value>,
    /// For the end of the system message.
    pub instructions: String,
    pub variables: Map<String, Value>,
}

/// The thinking block that an assistant's content may start with.
#[derive(Clone, Copy)]
pub struct InlineThinking<'a> {
    pub spec: &'a ThinkingSpec,
    pub is_stripped: bool,
}

impl TemplateInput {
    pub fn escape(&self, markers: &Markers, level: EscapeLevel, thinking: Option<InlineThinking>) -> Self {
        let tags =
            Vec::from_iter(thinking.into_iter().flat_map(|thinking| [&*thinking.spec.open, &thinking.spec.close]));
        let escaper = Escaper { markers, tags: &tags, level };
        let escape_tool = |tool: &Value| {
            let mut escaped = Value::from(tool.as_object().map(|fields| escaper.escape_fields(fields)));
            escaped["function"] = escaper.escape_tool_data(&tool["function"]);
            escaped
        };
        Self {
            messages: self.messages.iter().map(|message| escape_message(message, &escaper, thinking)).collect(),
            tools: self.tools.iter().map(escape_tool).collect(),
            instructions: escaper.escape_text(&self.instructions),
            variables: escaper.escape_fields(&self.variables),
        }
    }
}

fn escape_message(message: &Message, escaper: &Escaper, thinking: Option<InlineThinking>) -> Message {
    let escape_call = |call: &Call| Call {
        id: escaper.escape_text(&call.id),
        name: escaper.escape_identifier(&call.name),
        arguments: escaper.escape_tool_data(&call.arguments),
        fields: escaper.escape_fields(&call.fields),
    };
    Message {
        role: message.role,
        content: escape_content(message, escaper, thinking),
        image_offsets: Vec::new(),
        reasoning: escaper.escape_text(&message.reasoning),
        calls: message.calls.iter().map(escape_call).collect(),
        call_id: escaper.escape_text(&message.call_id),
        fields: escaper.escape_fields(&message.fields),
        part_fields: escaper.escape_fields(&message.part_fields),
    }
}

/// A user's image markers stay unescaped. So do the tags of an assistant's finished thinking block, so that the
/// template can strip the block.
fn escape_content(message: &Message, escaper: &Escaper, thinking: Option<InlineThinking>) -> String {
    let content = &message.content;
    let may_have_block = message.role == Role::Assistant && message.reasoning.is_empty();
    let thinking = thinking.filter(|thinking| may_have_block && content.contains(&thinking.spec.close));
    let tags = thinking.map(|thinking| find_thinking_tags(content, thinking.spec, thinking.is_stripped));
    let (mut escaped, mut start) = (String::new(), 0);
    let image_markers = message.image_offsets.iter().map(|&offset| offset..offset + IMAGE_MARKER.len());
    for tag in tags.into_iter().flatten().chain(image_markers) {
        escaped += &escaper.escape_text(&content[start..tag.start]);
        start = tag.end;
        escaped += &content[tag];
    }
    escaped + &escaper.escape_text(&content[start..])
}
