//! What a template supports, determined by probes.

use std::sync::OnceLock;

use serde_json::{Map, Value, json};

use super::ChatTemplate;
use super::call_probe::{NativeCallFormat, detect_call_format};
use super::image_parts::detect_image_placeholder;
use super::message_encoding::{ContentEncoding, MessageEncoding, ReasoningEncoding};
use super::probe::ProbeMessage::*;
use super::probe::{PROBE_TEXT, Probe, TracedMessages};
use super::role_order::RoleCapabilities;
use super::tool_history::ToolHistoryCapabilities;
use crate::reply::ThinkingSpec;

pub struct ProbedCapabilities {
    pub system_role: bool,
    /// Whether it describes `tools` to the model.
    pub lists_tools: bool,
    pub calls: Option<NativeCallFormat>,
    /// False if it ignores the messages, or fails without input that the probes lack.
    pub(super) renders_content: bool,
    /// Whether it removes a thinking block from the content of a past assistant message.
    pub(super) strips_thinking: bool,
    pub(super) encoding: MessageEncoding,
    pub(super) image_placeholder: Option<String>,
    variables: Map<String, Value>,
    /// Without and with `tools`, for which many templates take another branch.
    roles: [OnceLock<RoleCapabilities>; 2],
    tool_history: [OnceLock<ToolHistoryCapabilities>; 2],
}

fn create_probe_tools() -> Value {
    let parameters =
        json!({ "type": "object", "properties": { "k": { "type": "string", "description": "" } }, "required": ["k"] });
    json!([{ "type": "function", "function": { "name": "f", "description": PROBE_TEXT, "parameters": parameters } }])
}

impl ProbedCapabilities {
    pub(super) fn probe(template: &ChatTemplate, thinking: Option<&ThinkingSpec>, kwargs: &Map<String, Value>) -> Self {
        let mut variables = Map::from_iter([("enable_thinking".into(), true.into())]);
        variables.extend(kwargs.clone());
        let mut probe = Probe { template, variables, encoding: MessageEncoding::default() };
        let content = [ContentEncoding::Text, ContentEncoding::Parts]
            .into_iter()
            .find(|&content| probe.with_encoding(MessageEncoding { content, ..probe.encoding }).renders(&[User]));
        probe.encoding.content = content.unwrap_or(ContentEncoding::AnnotatedParts);

        let with_tools =
            probe.with_variable("tools", create_probe_tools()).with_variable("add_generation_prompt", false);
        let lists_tools = with_tools.lists_tools(&[User]);
        probe.encoding.calls = detect_call_format(template, &with_tools.variables);
        let with_reasoning = probe.with_encoding(MessageEncoding { requires_reasoning: true, ..probe.encoding });
        probe.encoding.requires_reasoning =
            !probe.renders(&[User, Assistant, User]) && with_reasoning.renders(&[User, Assistant, User]);
        probe.encoding.reasoning = detect_reasoning_encoding(&with_tools.with_encoding(probe.encoding));
        Self {
            system_role: probe.renders(&[System, User]),
            lists_tools,
            calls: probe.encoding.calls,
            renders_content: content.is_some(),
            strips_thinking: thinking.is_some_and(|thinking| detect_thinking_removal(&probe, thinking)),
            encoding: probe.encoding,
            image_placeholder: detect_image_placeholder(&probe),
            variables: probe.variables,
            roles: Default::default(),
            tool_history: Default::default(),
        }
    }

    pub(super) fn create_probe<'a>(&self, template: &'a ChatTemplate, has_tools: bool) -> Probe<'a> {
        let probe = Probe { template, variables: self.variables.clone(), encoding: self.encoding };
        if has_tools { probe.with_variable("tools", create_probe_tools()) } else { probe }
    }

    pub(super) fn get_roles(&self, template: &ChatTemplate, has_tools: bool) -> &RoleCapabilities {
        self.roles[usize::from(has_tools)]
            .get_or_init(|| RoleCapabilities::probe(&self.create_probe(template, has_tools)))
    }

    pub(super) fn get_tool_history(&self, template: &ChatTemplate, has_tools: bool) -> &ToolHistoryCapabilities {
        self.tool_history[usize::from(has_tools)]
            .get_or_init(|| ToolHistoryCapabilities::probe(&self.create_probe(template, has_tools)))
    }
}

/// Most templates render only the reasoning that follows the last user message.
fn detect_reasoning_encoding(probe: &Probe) -> Option<ReasoningEncoding> {
    [&[User, CallWithReasoning, ToolResult][..], &[User, AssistantWithReasoning]].into_iter().find_map(|kinds| {
        ReasoningEncoding::ALL.into_iter().find(|&reasoning| {
            let probe = probe.with_encoding(MessageEncoding { reasoning: Some(reasoning), ..probe.encoding });
            // A template that expects text prints a list of parts verbatim.
            let prints_parts =
                || probe.render(&TracedMessages::new(kinds).messages).is_ok_and(|text| has_printed_part(&text));
            probe.renders(kinds) && !(reasoning == ReasoningEncoding::Part && prints_parts())
        })
    })
}

fn has_printed_part(output: &str) -> bool {
    output.contains("\"thinking\"") || output.contains("'thinking'")
}

fn detect_thinking_removal(probe: &Probe, ThinkingSpec { open, close, .. }: &ThinkingSpec) -> bool {
    let mut messages = TracedMessages::new(&[User, Assistant, User, Assistant, User]).messages;
    messages[1].content.insert_str(0, &format!("{open}{PROBE_TEXT}{close}"));
    probe.render(&messages).is_ok_and(|output| !output.contains(PROBE_TEXT))
}
