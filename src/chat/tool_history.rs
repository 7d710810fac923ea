//! Adapts past tool calls, their results and the reasoning between them to a template.

use std::mem::take;

use rustc_hash::{FxHashMap, FxHashSet};

use super::json_spacing::serialize_with_spaces;
use super::messages::{Call, Message, Role, append_paragraph, create_call_id};
use super::probe::ProbeMessage::*;
use super::probe::{Probe, TracedMessages};
use super::tool_definitions::{describe_calls, describe_results, write_generic_results};
use crate::reply::{CallFormat, GENERIC_CALL_FORMAT, ThinkingSpec};

/// Each flag is whether the template renders that.
pub struct ToolHistoryCapabilities {
    calls: bool,
    parallel_calls: bool,
    arbitrary_ids: bool,
    results_without_call: bool,
    reasoning: bool,
    reasoning_without_thinking: bool,
    reasoning_after_answer: bool,
    /// Content beside a call, before the assistant's next answer and after it.
    text_before_answer: bool,
    text_after_answer: bool,
    text_with_reasoning: bool,
}

impl ToolHistoryCapabilities {
    pub fn probe(probe: &Probe) -> Self {
        let mut long_ids = TracedMessages::new(&[User, OneCall, ToolResult]);
        long_ids.messages[1].calls[0].id = "call_with_a_long_id".into();
        long_ids.messages[2].call_id = "call_with_a_long_id".into();
        // A model takes an unmarked result for a new request, and repeats its call.
        let [as_result, as_user] =
            [ToolResult, User].map(|last| probe.render(&TracedMessages::new(&[User, Assistant, last]).messages));
        let renders_result_as_user = as_result == as_user;
        let with_reasoning = [User, CallWithReasoning, ToolResult];
        Self {
            calls: probe.encoding.calls.is_some_and(|calls| calls.renders_calls)
                && probe.renders(&[User, OneCall, ToolResult]),
            parallel_calls: probe.renders(&[User, TwoCalls, ToolResult, ToolResult]),
            arbitrary_ids: probe.find_offsets(&long_ids).is_some(),
            results_without_call: probe.renders_in_order(&[User, ToolResult, Assistant, User, Assistant, ToolResult])
                && !renders_result_as_user,
            reasoning: probe.renders(&with_reasoning),
            reasoning_without_thinking: probe.with_variable("enable_thinking", false).renders(&with_reasoning),
            reasoning_after_answer: probe.renders(&[User, Assistant, CallWithReasoning, ToolResult]),
            text_before_answer: probe.renders_in_order(&[User, CallWithText, ToolResult]),
            text_after_answer: probe.renders(&[User, CallWithText, ToolResult, Assistant, User]),
            text_with_reasoning: probe.renders(&[User, CallWithTextAndReasoning, ToolResult]),
        }
    }
}

pub fn has_tool_history(messages: &[Message]) -> bool {
    messages.iter().any(|message| message.role == Role::Tool || !message.calls.is_empty())
}

pub struct ToolHistoryAdapter<'a> {
    /// `None` is the generic format.
    pub format: Option<&'a CallFormat>,
    /// Whether calls and results that are written as text have no markup.
    pub uses_prose: bool,
    pub capabilities: &'a ToolHistoryCapabilities,
    /// The tags for reasoning that is written into the content, if the template keeps such a block.
    pub thinking: Option<&'a ThinkingSpec>,
}

impl ToolHistoryAdapter<'_> {
    pub fn adapt_messages(&self, messages: Vec<Message>) -> Vec<Message> {
        let last_user = messages.iter().rposition(|message| message.role == Role::User);
        let last_system = messages.iter().rposition(|message| message.role == Role::System);
        let last_answer = messages.iter().rposition(Message::is_answer);
        let mut ids = IdAllocator {
            format: self.format,
            keeps_any_id: self.capabilities.arbitrary_ids,
            ..IdAllocator::default()
        };
        let (mut adapted, mut messages) = (Vec::new(), messages.into_iter().enumerate().peekable());
        while let Some((index, mut message)) = messages.next() {
            let following = std::iter::from_fn(|| messages.next_if(|(_, next)| next.role == Role::Tool));
            let mut results: Vec<_> = following.map(|(_, result)| result).collect();
            if message.role == Role::Tool {
                results.insert(0, message);
            } else if message.calls.is_empty() {
                adapted.push(message);
            } else {
                let matched = match_results(&mut message.calls, &mut results, &mut ids);
                let is_current = Some(index) > last_user;
                if self.format.is_some() && self.capabilities.calls {
                    if is_current {
                        self.adapt_reasoning(&mut adapted, &mut message);
                    }
                    // A later system message may become a user message, which ends the tool loop.
                    let keeps_reasoning = is_current && Some(index) > last_system;
                    adapted.extend(self.adapt_content(&mut message, keeps_reasoning, Some(index) < last_answer));
                    self.push_native_calls(&mut adapted, message, matched);
                } else {
                    adapted.push(self.write_calls_as_text(message, is_current));
                    results.splice(..0, matched.into_iter().flatten());
                }
            }
            self.push_results_without_call(&mut adapted, results, &mut ids);
        }
        adapted
    }

    /// Moves the reasoning of `message`, which will follow `adapted`, to where the template renders it.
    fn adapt_reasoning(&self, adapted: &mut Vec<Message>, message: &mut Message) {
        let capabilities = self.capabilities;
        if !capabilities.reasoning {
            return self.inline_reasoning(message);
        }
        let must_be_first = !message.reasoning.is_empty() && !capabilities.reasoning_after_answer;
        while let Some(mut answer) = adapted.pop_if(|last| must_be_first && last.is_answer()) {
            answer.merge(take(message));
            *message = answer;
        }
    }

    /// Moves the content of `message` to where the template renders it. Returns the message that must precede it.
    fn adapt_content(&self, message: &mut Message, keeps_reasoning: bool, is_answered: bool) -> Option<Message> {
        let capabilities = self.capabilities;
        let conflicts = !message.reasoning.is_empty() && capabilities.reasoning && !capabilities.text_with_reasoning;
        let renders_text = if is_answered { capabilities.text_after_answer } else { capabilities.text_before_answer };
        if message.content.is_empty() || (renders_text && !conflicts) {
            return None;
        }
        let content = take(&mut message.content);
        // A separate message would count as an answer, which makes some templates discard the reasoning before it.
        if (keeps_reasoning || renders_text) && !is_answered && capabilities.reasoning_without_thinking {
            append_paragraph(&mut message.reasoning, &content);
            return None;
        }
        Some(Message::new(Role::Assistant, content))
    }

    fn inline_reasoning(&self, message: &mut Message) {
        let mut content = match (self.thinking, take(&mut message.reasoning)) {
            (Some(ThinkingSpec { open, close, .. }), text) if !text.is_empty() => format!("{open}\n{text}\n{close}"),
            (_, text) => text,
        };
        append_paragraph(&mut content, &message.content);
        message.content = content;
    }

    fn push_native_calls(&self, adapted: &mut Vec<Message>, mut message: Message, results: Vec<Option<Message>>) {
        if self.capabilities.parallel_calls {
            adapted.push(message);
            adapted.extend(results.into_iter().flatten());
            return;
        }
        for (call, result) in take(&mut message.calls).into_iter().zip(results) {
            adapted.push(Message { role: Role::Assistant, calls: vec![call], ..take(&mut message) });
            adapted.extend(result);
        }
    }

    fn write_calls_as_text(&self, mut message: Message, is_current: bool) -> Message {
        if is_current {
            self.inline_reasoning(&mut message);
        }
        let calls = take(&mut message.calls);
        let calls: Vec<_> = calls.iter().map(|call| (call.name.as_str(), &call.arguments)).collect();
        if !message.content.is_empty() {
            message.content.push('\n');
        }
        message.content += &if self.uses_prose {
            describe_calls(&calls)
        } else {
            self.format.unwrap_or(&GENERIC_CALL_FORMAT).write_calls(&calls, serialize_with_spaces)
        };
        message
    }

    fn push_results_without_call(&self, adapted: &mut Vec<Message>, results: Vec<Message>, ids: &mut IdAllocator) {
        if self.format.is_some() && self.capabilities.results_without_call {
            adapted
                .extend(results.into_iter().map(|result| Message { call_id: ids.allocate(&result.call_id), ..result }));
        } else if !results.is_empty() {
            let texts: Vec<_> = results.into_iter().map(|result| result.content).collect();
            adapted.push(Message::new(
                Role::User,
                if self.uses_prose { describe_results(&texts) } else { write_generic_results(&texts) },
            ));
        }
    }
}

/// Makes call ids present, unique and acceptable to the template.
#[derive(Default)]
struct IdAllocator<'a> {
    format: Option<&'a CallFormat>,
    keeps_any_id: bool,
    used_ids: FxHashSet<String>,
    next_index: usize,
    call_count: usize,
}

impl IdAllocator<'_> {
    /// Some templates render the id in place of the name, so their format prescribes it.
    fn allocate_for_call(&mut self, call: &Call) -> String {
        let prescribed_id = self.format.and_then(|format| format.write_id(&call.name, self.call_count));
        self.call_count += 1;
        prescribed_id.unwrap_or_else(|| self.allocate(&call.id))
    }

    fn allocate(&mut self, requested_id: &str) -> String {
        let is_portable = requested_id.len() == 9 && requested_id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let mut id = if self.keeps_any_id || is_portable { requested_id.to_owned() } else { String::new() };
        while id.is_empty() || !self.used_ids.insert(id.clone()) {
            id = create_call_id(self.next_index);
            self.next_index += 1;
        }
        id
    }
}

/// Removes from `results` the result of each call: by id, or by position where either has no id. Many templates
/// render no ids, so the results must be in the order of the calls.
fn match_results(calls: &mut [Call], results: &mut Vec<Message>, ids: &mut IdAllocator) -> Vec<Option<Message>> {
    let mut indices_by_id = FxHashMap::<_, Vec<_>>::default();
    for (index, call) in calls.iter().enumerate().rev().filter(|(_, call)| !call.id.is_empty()) {
        indices_by_id.entry(call.id.as_str()).or_default().push(index);
    }
    let (mut matched, mut unmatched) = (vec![None; calls.len()], Vec::new());
    for result in take(results) {
        match indices_by_id.get_mut(result.call_id.as_str()).and_then(Vec::pop) {
            Some(index) => matched[index] = Some(result),
            None => unmatched.push(result),
        }
    }
    let mut unmatched = unmatched.into_iter().peekable();
    for (call, result) in calls.iter_mut().zip(&mut matched) {
        if result.is_none() {
            *result = unmatched.next_if(|result| call.id.is_empty() || result.call_id.is_empty());
        }
        call.id = ids.allocate_for_call(call);
        if let Some(result) = result {
            result.call_id.clone_from(&call.id);
            result.fields.entry("name").or_insert_with(|| call.name.as_str().into());
        }
    }
    results.extend(unmatched);
    matched
}
