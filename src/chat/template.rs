//! A compiled Jinja template or a built-in format, with the markers of its vocabulary.

use minijinja::Environment;
use serde_json::{Map, Value};

use super::{ChatError, Markers, jinja};

/// Renders `(role, content)` pairs in a format that it identifies by name or by Jinja source. The flag is
/// `add_generation_prompt`.
pub type BuiltinFormats = fn(&str, &[(&str, &str)], bool) -> Option<String>;

enum TemplateEngine {
    Jinja(Box<Environment<'static>>),
    Builtin { formats: BuiltinFormats, source: String },
}

pub struct ChatTemplate {
    engine: TemplateEngine,
    default_variables: Map<String, Value>,
    markers: Markers,
}

impl ChatTemplate {
    pub fn new(
        source: &str,
        builtin: Option<BuiltinFormats>,
        bos_text: &str,
        eos_text: &str,
        marker_names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ChatError> {
        let invalid = |problem| ChatError::InvalidTemplate { problem };
        let default_variables = [
            ("add_generation_prompt", true.into()),
            ("bos_token", bos_text.into()),
            ("eos_token", eos_text.into()),
            ("tools", Value::Null),
            ("documents", Value::Null),
        ];
        Ok(Self {
            engine: match builtin {
                Some(formats) => TemplateEngine::Builtin { formats, source: source.into() },
                None if is_jinja(source) => TemplateEngine::Jinja(jinja::compile(source).map_err(invalid)?.into()),
                None => return Err(invalid("it has no Jinja tag, so it would drop the messages".into())),
            },
            default_variables: default_variables.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            markers: Markers::new(marker_names)?,
        })
    }

    pub fn get_markers(&self) -> &Markers {
        &self.markers
    }

    /// Whether the output depends on the `now` option.
    pub fn reads_clock(&self) -> bool {
        matches!(&self.engine, TemplateEngine::Jinja(environment) if jinja::reads_clock(environment))
    }

    /// The template's output, with no adaptation or escaping of the input.
    pub fn render_text(&self, messages: &[Value], variables: &Map<String, Value>) -> Result<String, ChatError> {
        match &self.engine {
            TemplateEngine::Jinja(environment) => {
                jinja::render(environment, self.default_variables.iter().chain(variables), messages)
            }
            TemplateEngine::Builtin { formats, source } => {
                let turns = messages
                    .iter()
                    .map(|message| ["role", "content"].map(|key| message[key].as_str().unwrap_or_default()).into());
                let add_generation_prompt = variables.get("add_generation_prompt").is_none_or(|flag| flag != false);
                let problem =
                    "llama.cpp has no built-in format of that name or kind, or a message contains a NUL character";
                formats(source, &turns.collect::<Vec<_>>(), add_generation_prompt)
                    .ok_or_else(|| ChatError::Render { problem: problem.into() })
            }
        }
    }
}

pub fn is_jinja(source: &str) -> bool {
    source.contains("{{") || source.contains("{%")
}
