//! Turns a conversation and its options into a prompt and the spec of the reply.

use std::sync::OnceLock;

use parking_lot::Mutex;
use serde_json::{Map, Value};

use super::jinja::with_large_stack;
use super::messages::{Message, Role, parse_messages};
use super::renderer::ConversationRenderer;
use super::template_input::{InlineThinking, TemplateInput};
use super::thinking::{detect_thinking, is_inline, is_thinking_open, resolve_thinking};
use super::tool_history::has_tool_history;
use super::{ChatError, ChatOptions, ChatTemplate, ProbedCapabilities, PromptText, tool_definitions};
use crate::reply::{ReplySpec, ThinkingSpec, Tool, ToolCallSpec};

pub struct Chat {
    template: ChatTemplate,
    thinking: Option<ThinkingSpec>,
    capabilities: OnceLock<ProbedCapabilities>,
    /// The last tools, and whether the template supports their schemas.
    last_tools: Mutex<Option<(Vec<Value>, bool)>>,
}

#[derive(Clone)]
pub struct FormattedChat {
    pub prompt: PromptText,
    pub spec: ReplySpec,
}

impl Chat {
    pub fn new(template: ChatTemplate, source: &str) -> Self {
        Self {
            template,
            thinking: detect_thinking(source),
            capabilities: OnceLock::new(),
            last_tools: Mutex::default(),
        }
    }

    pub fn get_template(&self) -> &ChatTemplate {
        &self.template
    }

    pub fn get_capabilities(&self) -> &ProbedCapabilities {
        self.capabilities.get_or_init(|| self.probe_capabilities(&Map::new()))
    }

    fn probe_capabilities(&self, kwargs: &Map<String, Value>) -> ProbedCapabilities {
        ProbedCapabilities::probe(&self.template, self.thinking.as_ref(), kwargs)
    }

    pub fn format(&self, messages: &[Value], options: &ChatOptions) -> Result<FormattedChat, ChatError> {
        with_large_stack(|| self.format_conversation(messages, options))?
    }

    fn format_conversation(&self, messages: &[Value], options: &ChatOptions) -> Result<FormattedChat, ChatError> {
        let (messages, variables) = (parse_messages(messages)?, options.get_template_variables()?);
        let (definitions, all_tools) = tool_definitions::parse_tools(options.tools.as_deref().unwrap_or_default())?;
        let has_tools = !all_tools.is_empty();
        let (tools, required) = tool_definitions::apply_tool_choice(all_tools, options.tool_choice.as_ref())?;
        let input = TemplateInput {
            messages,
            tools: if tools.is_empty() { Vec::new() } else { definitions },
            instructions: options.constraint_description.instructions.clone(),
            variables,
        };

        // A template that requires some kwargs can only be probed with them.
        let kwargs = &options.chat_template_kwargs;
        let requires_kwargs = !self.get_capabilities().renders_content && !kwargs.is_empty();
        let request_capabilities = requires_kwargs.then(|| self.probe_capabilities(kwargs));
        let capabilities = request_capabilities.as_ref().unwrap_or_else(|| self.get_capabilities());

        let native =
            capabilities.calls.filter(|native| native.format.tags.is_none() || tools.iter().all(Tool::is_flat));
        let thinking = self.thinking.as_ref().filter(|thinking| is_inline(thinking));
        let renderer = ConversationRenderer {
            template: &self.template,
            capabilities,
            native_format: native.map(|native| native.format),
            forbids_calls: options.tool_choice.as_ref().is_some_and(|choice| choice == "none"),
            lists_tools: !tools.is_empty() && native.is_some() && self.can_list_tools(capabilities, &input.tools),
            thinking: thinking.map(|spec| InlineThinking { spec, is_stripped: capabilities.strips_thinking }),
        };
        let mut output = renderer.render_escaped(&input)?;

        let mut spec = ReplySpec::default();
        // Without a tool to call, the spec keeps the markup of calls out of the answer.
        if (has_tools || has_tool_history(&input.messages)) && (required || !options.force_pure_content) {
            let (format, parallel) = (renderer.get_call_format(), options.parallel_tool_calls == Some(true));
            spec.calls = Some(ToolCallSpec { format: format.name.into(), tools, required, parallel });
        }
        if let Some(thinking) = options.get_custom_thinking()?.or_else(|| self.thinking.clone()) {
            let is_enabled = input.variables["enable_thinking"] != false;
            if !is_enabled && is_thinking_open(&output, &thinking) {
                output.extend([&thinking.close, "\n\n"]);
            }
            spec.thinking = resolve_thinking(&output, thinking, is_enabled);
        }
        // Thinking or a call would have to come before the prefix, and few-shot examples show answers without one.
        let description = &options.constraint_description;
        let starts_answer =
            spec.thinking.is_none() && spec.calls.is_none() && input.variables["add_generation_prompt"] == true;
        let is_example = |message: &Message| message.is_answer() && description.has_choice(message.content.trim());
        if starts_answer && !description.answer_prefix.is_empty() && !input.messages.iter().any(is_example) {
            output.push_str(&description.answer_prefix);
        }
        Ok(FormattedChat { prompt: PromptText::from_escaped(&output, self.template.get_markers()), spec })
    }

    /// Some templates translate schemas to another notation, and have no case for keywords such as `anyOf`. One that
    /// rejects the tools through `raise_exception` still gets them, so that its error reaches the caller.
    fn can_list_tools(&self, capabilities: &ProbedCapabilities, tools: &[Value]) -> bool {
        if !capabilities.lists_tools {
            return false;
        }
        if let Some((_, can_list)) = self.last_tools.lock().as_ref().filter(|(last_tools, _)| last_tools == tools) {
            return *can_list;
        }
        let probe = capabilities.create_probe(&self.template, false).with_variable("tools", tools);
        let can_list = !matches!(probe.render(&[Message::new(Role::User, "u")]), Err(ChatError::Render { .. }));
        *self.last_tools.lock() = Some((tools.to_vec(), can_list));
        can_list
    }
}
