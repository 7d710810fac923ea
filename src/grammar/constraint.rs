//! A constraint's options, and the one source that they select.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::GrammarError;
use super::schema::{KeyOrder, SchemaOptions};

const DEFAULT_MASK_CACHE_SIZE: usize = 1024;

#[derive(Debug, Clone, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(deny_unknown_fields)]
pub struct ConstraintOptions {
    /// GBNF text.
    pub grammar: Option<String>,
    /// Leaves the text unconstrained until one of `grammar_triggers` appears.
    pub grammar_lazy: Option<bool>,
    pub grammar_triggers: Option<Vec<Trigger>>,
    /// A schema, or a string that holds its JSON text.
    pub json_schema: Option<Value>,
    pub response_format: Option<ResponseFormat>,
    pub regex: Option<String>,
    pub lark: Option<String>,
    /// EBNF in the notation of the Go specification.
    pub ebnf: Option<String>,
    pub start_rule: Option<String>,
    pub choices: Option<Vec<String>>,
    /// Allows every key that the schema allows, and not only those that it names.
    pub extra_keys: Option<bool>,
    /// Which keys of an object must keep their declared order. The default is `required`.
    pub key_order: Option<KeyOrder>,
    pub mask_cache_size: Option<usize>,
}

/// The condition that activates a lazy grammar.
#[derive(Debug, Clone, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(deny_unknown_fields)]
pub struct Trigger {
    /// llama.cpp's numbers: 0 a token, 1 a word, 2 a pattern, 3 a pattern for the whole text.
    #[serde(rename = "type")]
    pub kind: u8,
    #[serde(default)]
    pub value: String,
    /// llama.node writes -1 here for the kinds that have no token.
    pub token: Option<i64>,
}

#[derive(Debug, Clone, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum ResponseFormat {
    Text {},
    JsonObject { schema: Option<Value> },
    JsonSchema { json_schema: NamedSchema },
}

/// `name`, `description` and `strict` are ignored: a schema is always enforced.
#[derive(Debug, Clone, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct NamedSchema {
    pub schema: Value,
}

pub(super) enum Source<'a> {
    Gbnf(&'a str),
    Ebnf(&'a str),
    Schema(Cow<'a, Value>),
    Regex(&'a str),
    Lark(&'a str),
    Choices(&'a [String]),
}

impl ConstraintOptions {
    pub fn from_json(text: &str) -> Result<Self, GrammarError> {
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text)).map_err(create_invalid_error)
    }

    pub fn has_constraint(&self) -> Result<bool, GrammarError> {
        Ok(self.get_source()?.is_some())
    }

    pub(super) fn get_source(&self) -> Result<Option<Source<'_>>, GrammarError> {
        let candidates = [
            ("grammar", self.grammar.as_deref().map(Source::Gbnf)),
            ("json_schema", self.json_schema.as_ref().map(parse_schema_source).transpose()?),
            ("response_format", self.response_format.as_ref().map(ResponseFormat::get_source).transpose()?.flatten()),
            ("regex", self.regex.as_deref().map(Source::Regex)),
            ("lark", self.lark.as_deref().map(Source::Lark)),
            ("ebnf", self.ebnf.as_deref().map(Source::Ebnf)),
            ("choices", self.choices.as_deref().map(Source::Choices)),
        ];
        let (names, mut sources): (Vec<_>, Vec<_>) =
            candidates.into_iter().filter_map(|(name, source)| Some((name, source?))).unzip();
        if names.len() > 1 {
            return Err(create_invalid_error(format!("it has {}; give only one of them", names.join(" and "))));
        }
        let source = sources.pop();
        if !matches!(source, Some(Source::Gbnf(_) | Source::Ebnf(_))) {
            self.reject_rule_options()?;
        }
        Ok(source)
    }

    /// The triggers of a lazy grammar, or `None` for a grammar that applies from the first token.
    pub(super) fn get_triggers(&self) -> Result<Option<&[Trigger]>, GrammarError> {
        match (self.grammar_lazy == Some(true), self.grammar_triggers.as_deref().unwrap_or_default()) {
            (true, []) => Err(create_invalid_error("grammar_lazy needs at least one entry in grammar_triggers")),
            (true, triggers) => Ok(Some(triggers)),
            // llama.cpp's chat formats list their triggers even for a grammar that is not lazy.
            (false, _) => Ok(None),
        }
    }

    pub(super) fn get_schema_options(&self) -> SchemaOptions {
        SchemaOptions { extra_keys: self.extra_keys.unwrap_or_default(), key_order: self.key_order.unwrap_or_default() }
    }

    pub(super) fn mask_cache_size(&self) -> usize {
        self.mask_cache_size.unwrap_or(DEFAULT_MASK_CACHE_SIZE)
    }

    fn reject_rule_options(&self) -> Result<(), GrammarError> {
        let options = [("start_rule", self.start_rule.is_some()), ("grammar_lazy", self.grammar_lazy == Some(true))];
        match options.iter().find(|(_, is_set)| *is_set) {
            Some((name, _)) => Err(create_invalid_error(format!("{name} applies only to grammar and ebnf; remove it"))),
            None => Ok(()),
        }
    }
}

impl ResponseFormat {
    fn get_source(&self) -> Result<Option<Source<'_>>, GrammarError> {
        match self {
            Self::Text {} => Ok(None),
            Self::JsonObject { schema: None } => Ok(Some(Source::Schema(Cow::Owned(json!({ "type": "object" }))))),
            Self::JsonObject { schema: Some(schema) } | Self::JsonSchema { json_schema: NamedSchema { schema } } => {
                parse_schema_source(schema).map(Some)
            }
        }
    }
}

fn parse_schema_source(schema: &Value) -> Result<Source<'_>, GrammarError> {
    let Value::String(text) = schema else { return Ok(Source::Schema(Cow::Borrowed(schema))) };
    let create_parse_error = |problem| GrammarError::Invalid { kind: "schema's JSON text", problem };
    let mut text = text.trim_start_matches('\u{feff}').to_owned();
    json_strip_comments::strip(&mut text).map_err(|error| create_parse_error(error.to_string()))?;
    let parsed = serde_json::from_str(&super::schema::encode_big_integers(&text))
        .map_err(|error| create_parse_error(error.to_string()))?;
    Ok(Source::Schema(Cow::Owned(parsed)))
}

fn create_invalid_error(problem: impl ToString) -> GrammarError {
    GrammarError::Invalid { kind: "constraint", problem: problem.to_string() }
}
