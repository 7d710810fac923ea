//! A reply's reasoning, content and tool calls, as they are generated.

use std::hash::{BuildHasher, RandomState};

use serde::Serialize;
use serde_json::Value;

use super::nfa::{Action, Field};
use super::transcoder::escape_ascii;

/// Mistral's templates take only ids of nine letters and digits.
const ID_LENGTH: usize = 9;

#[derive(Debug, Clone, PartialEq, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text.
    pub arguments: String,
}

/// An update of one call. Its `arguments` are only the new text.
#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct CallDelta {
    pub index: usize,
    #[serde(flatten)]
    pub call: ToolCall,
}

#[derive(Debug, Default, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Delta {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<CallDelta>,
    /// The total number of complete calls so far. It can increase in a delta that is otherwise empty.
    pub finished_call_count: usize,
}

#[derive(Default)]
struct DeltaBuffer {
    bytes: Vec<u8>,
    emitted_length: usize,
}

impl DeltaBuffer {
    fn get_text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into()
    }

    /// Unless `is_final`, an incomplete UTF-8 sequence stays buffered, so that the deltas concatenate to `get_text`.
    fn take_delta(&mut self, is_final: bool) -> String {
        let last_chunk = self.bytes[self.emitted_length..].utf8_chunks().last().filter(|_| !is_final);
        let end = self.bytes.len() - last_chunk.map_or(0, |chunk| chunk.invalid().len());
        String::from_utf8_lossy(&self.bytes[std::mem::replace(&mut self.emitted_length, end)..end]).into()
    }
}

struct Call {
    id: String,
    name: String,
    arguments: DeltaBuffer,
}

#[derive(Default)]
pub struct ReplyFields {
    reasoning: DeltaBuffer,
    content: DeltaBuffer,
    calls: Vec<Call>,
    finished_call_count: usize,
}

fn generate_call_id() -> String {
    let digit = |_| char::from_digit((RandomState::new().hash_one(()) % 36) as u32, 36);
    (0..ID_LENGTH).filter_map(digit).collect()
}

impl ReplyFields {
    pub fn get_content(&self) -> String {
        self.content.get_text()
    }

    /// A call that was cut short is left out, since its arguments are not valid.
    pub fn get_finished_calls(&self) -> Vec<ToolCall> {
        let to_tool_call = |call: &Call| ToolCall {
            id: call.id.clone(),
            name: call.name.clone(),
            arguments: call.arguments.get_text(),
        };
        self.calls[..self.finished_call_count].iter().map(to_tool_call).collect()
    }

    fn get_buffer(&mut self, field: Field) -> &mut Vec<u8> {
        match field {
            Field::Reasoning => &mut self.reasoning.bytes,
            Field::Content => &mut self.content.bytes,
            Field::Arguments | Field::ArgumentText => {
                &mut self.calls.last_mut().expect("a call has begun").arguments.bytes
            }
        }
    }

    pub(super) fn push_byte(&mut self, field: Field, byte: u8) {
        if field == Field::ArgumentText && byte.is_ascii() {
            self.get_buffer(field).extend(escape_ascii(byte).bytes());
        } else {
            self.get_buffer(field).push(byte);
        }
    }

    pub(super) fn apply_action(&mut self, action: &Action) {
        match action {
            Action::Write(field, text) => self.get_buffer(*field).extend(text.bytes()),
            Action::BeginCall(name) => {
                self.calls.push(Call { id: generate_call_id(), name: name.clone(), arguments: DeltaBuffer::default() })
            }
            Action::BeginArgument { key, .. } => {
                let arguments = self.get_buffer(Field::Arguments);
                let separator = if arguments == b"{" { "" } else { ", " };
                arguments.extend(format!("{separator}{}: ", Value::from(key.as_str())).bytes());
            }
            Action::EndCall => self.finished_call_count += 1,
        }
    }

    pub(super) fn take_delta(&mut self, is_final: bool) -> Delta {
        let changed = self
            .calls
            .iter_mut()
            .enumerate()
            .filter(|(_, call)| call.arguments.emitted_length < call.arguments.bytes.len());
        let calls = changed.map(|(index, Call { id, name, arguments })| CallDelta {
            index,
            call: ToolCall { id: id.clone(), name: name.clone(), arguments: arguments.take_delta(is_final) },
        });
        Delta {
            calls: calls.collect(),
            reasoning: self.reasoning.take_delta(is_final),
            content: self.content.take_delta(is_final),
            finished_call_count: self.finished_call_count,
        }
    }
}
