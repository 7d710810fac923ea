//! Escapes one request's conversation, adapts it to the template, and renders it.

use std::ops::Range;

use super::coverage::check_coverage;
use super::image_parts::render_with_images;
use super::messages::{Message, Role, append_paragraph};
use super::role_order::{adapt_roles, insert_first_user};
use super::special_token_escape::EscapeLevel;
use super::template_input::{InlineThinking, TemplateInput};
use super::tool_history::{ToolHistoryAdapter, has_tool_history};
use super::{ChatError, ChatTemplate, Markers, ProbedCapabilities, tool_definitions};
use crate::reply::{CallFormat, GENERIC_CALL_FORMAT};

pub struct ConversationRenderer<'a> {
    pub template: &'a ChatTemplate,
    pub capabilities: &'a ProbedCapabilities,
    pub native_format: Option<&'static CallFormat>,
    /// Otherwise any tools are described in the system message.
    pub lists_tools: bool,
    /// Whether `tool_choice` is `'none'`.
    pub forbids_calls: bool,
    pub thinking: Option<InlineThinking<'a>>,
}

impl ConversationRenderer<'_> {
    pub fn get_call_format(&self) -> &'static CallFormat {
        self.native_format.unwrap_or(&GENERIC_CALL_FORMAT)
    }

    fn get_thinking_end_tag(&self) -> Option<&str> {
        self.thinking.map(|thinking| thinking.spec.close.as_str())
    }

    /// The output for escaped input, in which every marker is the template's own.
    ///
    /// A template may trim, join or rewrite its input, and so assemble a name that the input lacks. A second rendering
    /// with the fragments of names escaped detects that, and is used only then.
    pub fn render_escaped(&self, input: &TemplateInput) -> Result<String, ChatError> {
        let markers = self.template.get_markers();
        let [names, fragments] =
            [EscapeLevel::Names, EscapeLevel::Fragments].map(|level| input.escape(markers, level, self.thinking));
        let output = self.render(&names, names.messages.clone())?;
        if self.capabilities.renders_content {
            check_coverage(&names.messages, &output, self.get_thinking_end_tag(), |traced| {
                self.render(&names, traced)
            })?;
        }
        if fragments == names {
            return Ok(output);
        }
        let strict_output = self.render(&fragments, fragments.messages.clone())?;
        let is_safe = has_same_markers(markers, &output, &strict_output) && !has_overlapping_names(markers, &output);
        Ok(if is_safe { output } else { strict_output })
    }

    /// Adapts `messages` to the template, and renders them with the tools and variables of `input`.
    fn render(&self, input: &TemplateInput, mut messages: Vec<Message>) -> Result<String, ChatError> {
        let (template, capabilities) = (self.template, self.capabilities);
        let roles = capabilities.get_roles(template, self.lists_tools);
        insert_first_user(&mut messages, roles);
        if has_tool_history(&messages) {
            let adapter = ToolHistoryAdapter {
                format: self.native_format,
                uses_prose: self.forbids_calls,
                capabilities: capabilities.get_tool_history(template, self.lists_tools),
                thinking: self.thinking.filter(|thinking| !thinking.is_stripped).map(|thinking| thinking.spec),
            };
            messages = adapter.adapt_messages(messages);
        }
        if !input.instructions.is_empty() {
            add_instructions(&mut messages, &input.instructions);
        }
        let mut variables = input.variables.clone();
        if self.lists_tools {
            variables.insert("tools".into(), input.tools.as_slice().into());
        } else if !input.tools.is_empty() {
            add_instructions(
                &mut messages,
                &tool_definitions::write_instructions(&input.tools, self.get_call_format()),
            );
        }
        let messages = adapt_roles(messages, roles, self.get_thinking_end_tag());
        let messages: Vec<_> = messages.iter().map(|message| capabilities.encoding.encode_message(message)).collect();
        render_with_images(template, messages, &variables, capabilities.image_placeholder.as_deref())
    }
}

fn has_same_markers(markers: &Markers, first: &str, second: &str) -> bool {
    markers.iter_markers(first).map(|name| &first[name]).eq(markers.iter_markers(second).map(|name| &second[name]))
}

/// Input such as `[e~` before the marker `[e~[` displaces that marker without changing the sequence of markers.
fn has_overlapping_names(markers: &Markers, text: &str) -> bool {
    let overlaps = |marker: Range<usize>| {
        markers.find_name(text, marker.start + 1..marker.end).is_some_and(|name| name.end > marker.end)
    };
    markers.iter_markers(text).any(overlaps)
}

fn add_instructions(messages: &mut Vec<Message>, instructions: &str) {
    if messages[0].role != Role::System {
        messages.insert(0, Message::new(Role::System, ""));
    }
    append_paragraph(&mut messages[0].content, instructions);
}
