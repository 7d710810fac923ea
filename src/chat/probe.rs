//! Renders short conversations, to find which of them a template supports.

use serde_json::{Map, Value, json};

use super::message_encoding::MessageEncoding;
use super::messages::{Call, Message, Role, create_call_id};
use super::tracer::{create_tracer, find_tracers};
use super::{ChatError, ChatTemplate};

/// The description of the tool in a probe.
pub const PROBE_TEXT: &str = "a probe of the template";

/// A message of a probe.
#[derive(Clone, Copy, PartialEq)]
pub enum ProbeMessage {
    System,
    User,
    Assistant,
    AssistantWithReasoning,
    OneCall,
    TwoCalls,
    CallWithText,
    CallWithReasoning,
    CallWithTextAndReasoning,
    ToolResult,
}

use ProbeMessage::*;

#[derive(Clone)]
pub struct Probe<'a> {
    pub template: &'a ChatTemplate,
    pub variables: Map<String, Value>,
    pub encoding: MessageEncoding,
}

/// Messages in which each text is a tracer.
pub struct TracedMessages {
    pub messages: Vec<Message>,
    /// By tracer. Templates may move system messages, so their order is not checked.
    is_system: Vec<bool>,
}

impl TracedMessages {
    pub fn new(kinds: &[ProbeMessage]) -> Self {
        let (mut messages, mut is_system) = (Vec::new(), Vec::new());
        let (mut call_count, mut result_count) = (0, 0);
        for &kind in kinds {
            let mut next_tracer = || {
                is_system.push(kind == System);
                create_tracer(is_system.len() - 1)
            };
            let role = match kind {
                System => Role::System,
                User => Role::User,
                ToolResult => Role::Tool,
                _ => Role::Assistant,
            };
            let mut message = Message::new(role, "");
            if matches!(kind, AssistantWithReasoning | CallWithReasoning | CallWithTextAndReasoning) {
                message.reasoning = next_tracer();
            }
            if !matches!(kind, OneCall | TwoCalls | CallWithReasoning) {
                message.content = next_tracer();
            }
            let new_call_count = match kind {
                TwoCalls => 2,
                OneCall | CallWithText | CallWithReasoning | CallWithTextAndReasoning => 1,
                _ => 0,
            };
            for index in call_count..call_count + new_call_count {
                let arguments = json!({ "k": next_tracer() });
                message.calls.push(Call { id: create_call_id(index), name: "f".into(), arguments, fields: Map::new() });
            }
            call_count += new_call_count;
            if kind == ToolResult {
                message.call_id = create_call_id(result_count);
                if result_count < call_count {
                    message.fields.insert("name".into(), "f".into());
                }
                result_count += 1;
            }
            messages.push(message);
        }
        Self { messages, is_system }
    }
}

impl Probe<'_> {
    pub fn with_variable(&self, name: &str, value: impl Into<Value>) -> Self {
        let mut probe = self.clone();
        probe.variables.insert(name.into(), value.into());
        probe
    }

    pub fn with_encoding(&self, encoding: MessageEncoding) -> Self {
        Self { encoding, ..self.clone() }
    }

    pub fn render(&self, messages: &[Message]) -> Result<String, ChatError> {
        let messages: Vec<_> = messages.iter().map(|message| self.encoding.encode_message(message)).collect();
        self.template.render_text(&messages, &self.variables)
    }

    /// The offsets of the texts that are not system messages, if the template renders every text.
    pub fn find_offsets(&self, traced: &TracedMessages) -> Option<Vec<usize>> {
        let offsets = find_tracers(&self.render(&traced.messages).ok()?);
        let tracers = traced.is_system.iter().enumerate();
        let found =
            tracers.map(|(index, is_system)| Some((*offsets.get(&index)?, is_system))).collect::<Option<Vec<_>>>()?;
        Some(found.into_iter().filter(|(_, is_system)| !**is_system).map(|(offset, _)| offset).collect())
    }

    /// Whether the template renders every text of these messages.
    pub fn renders(&self, kinds: &[ProbeMessage]) -> bool {
        self.find_offsets(&TracedMessages::new(kinds)).is_some()
    }

    pub fn renders_in_order(&self, kinds: &[ProbeMessage]) -> bool {
        self.find_offsets(&TracedMessages::new(kinds)).is_some_and(|offsets| offsets.is_sorted())
    }

    pub fn lists_tools(&self, kinds: &[ProbeMessage]) -> bool {
        self.render(&TracedMessages::new(kinds).messages).is_ok_and(|output| output.contains(PROBE_TEXT))
    }

    /// Whether `add_generation_prompt` has an effect after these messages.
    pub fn has_generation_prompt(&self, kinds: &[ProbeMessage]) -> bool {
        let messages = TracedMessages::new(kinds).messages;
        self.render(&messages) != self.with_variable("add_generation_prompt", false).render(&messages)
    }
}
