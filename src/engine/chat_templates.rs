//! Selects and compiles the chat template of a request.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;

use super::EngineError;
use crate::backend::Tokenizer;
use crate::chat::{BuiltinFormats, Chat, ChatOptions, ChatTemplate, is_jinja, is_marker_name};
use crate::vocab::Token;

#[derive(Default)]
pub struct ChatFormat {
    /// Jinja source, used unless a request has its own.
    pub template: Option<String>,
    /// Some models have a second template for requests with tools.
    pub tool_template: Option<String>,
    pub builtin: Option<BuiltinFormats>,
    pub bos_text: String,
    pub eos_text: String,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct TemplateCapabilities {
    pub lists_tools: bool,
    pub renders_tool_calls: bool,
    pub has_system_role: bool,
    pub renders_parallel_calls: bool,
}

/// What the model's templates support.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct TemplateSupport {
    pub has_builtin_format: bool,
    pub default_template: Option<TemplateCapabilities>,
    pub tool_template: Option<TemplateCapabilities>,
}

/// A template's source, and whether a built-in format replaces it.
type TemplateKey = (String, bool);

pub struct ChatTemplates {
    tokenizer: Arc<dyn Tokenizer>,
    format: ChatFormat,
    last_template: Mutex<Option<(TemplateKey, Arc<Chat>)>>,
}

impl ChatTemplates {
    pub fn new(tokenizer: Arc<dyn Tokenizer>, format: ChatFormat) -> Self {
        Self { tokenizer, format, last_template: Mutex::default() }
    }

    pub fn select_template(&self, options: &ChatOptions) -> Result<Arc<Chat>, EngineError> {
        let has_tools = options.tools.as_ref().is_some_and(|tools| !tools.is_empty());
        let tool_template = self.format.tool_template.as_ref().filter(|_| has_tools);
        let request_template = options.chat_template.as_ref().filter(|source| !source.is_empty());
        let source = request_template.or(tool_template).or(self.format.template.as_ref());
        self.compile_template(source.ok_or(EngineError::NoChatTemplate)?, options.jinja == Some(false))
    }

    pub fn get_template_support(&self) -> TemplateSupport {
        let get_capabilities = |source: &Option<String>| {
            let chat = self.compile_template(source.as_ref()?, false).ok()?;
            let capabilities = chat.get_capabilities();
            Some(TemplateCapabilities {
                lists_tools: capabilities.lists_tools,
                renders_tool_calls: capabilities.calls.is_some_and(|calls| calls.renders_calls),
                has_system_role: capabilities.system_role,
                renders_parallel_calls: capabilities.calls.is_some_and(|calls| calls.format.between.is_some()),
            })
        };
        let builtin = self.format.builtin.zip(self.format.template.as_ref());
        TemplateSupport {
            has_builtin_format: builtin.is_some_and(|(render, source)| render(source, &[("user", "")], true).is_some()),
            default_template: get_capabilities(&self.format.template),
            tool_template: get_capabilities(&self.format.tool_template),
        }
    }

    /// The control tokens, and the user-defined tokens that are markers.
    pub fn get_marker_names(&self, template_source: &str) -> Vec<&str> {
        let vocabulary = self.tokenizer.vocabulary();
        let control_names = (0..vocabulary.size() as Token)
            .filter_map(|token| str::from_utf8(vocabulary.get_control_name(token)?).ok());
        let is_marker = |name: &&str| *name == self.format.bos_text || is_marker_name(name, template_source);
        control_names.chain(self.tokenizer.get_user_defined_names().into_iter().filter(is_marker)).collect()
    }

    fn compile_template(&self, source: &str, prefers_builtin: bool) -> Result<Arc<Chat>, EngineError> {
        let key = (source.to_owned(), prefers_builtin || !is_jinja(source));
        if let Some((_, chat)) = self.last_template.lock().as_ref().filter(|(last_key, _)| *last_key == key) {
            return Ok(chat.clone());
        }
        let ChatFormat { builtin, bos_text, eos_text, .. } = &self.format;
        let names = self.get_marker_names(source);
        let template = ChatTemplate::new(source, builtin.filter(|_| key.1), bos_text, eos_text, names)?;
        let chat = Arc::new(Chat::new(template, source));
        *self.last_template.lock() = Some((key, chat.clone()));
        Ok(chat)
    }
}
