//! Rejects a value that is a valid JSON Schema only because unknown keywords are annotations, and suggests a fix.
//!
//! Published schemas have many vendor keywords and typos, so only unambiguous mistakes are rejected.

use serde_json::{Map, Value};

use crate::grammar::GrammarError;

type Keywords = Map<String, Value>;

/// The keywords that determine an object's keys.
const STRUCTURE_KEYWORDS: &str = "$ref $dynamicRef $recursiveRef allOf anyOf oneOf not if then else const enum \
    properties patternProperties additionalProperties unevaluatedProperties propertyNames dependencies dependentSchemas";
const OTHER_ASSERTION_KEYWORDS: &str = "type format pattern minLength maxLength multipleOf minimum maximum \
    exclusiveMinimum exclusiveMaximum items prefixItems additionalItems unevaluatedItems contains minContains \
    maxContains minItems maxItems uniqueItems required dependentRequired minProperties maxProperties";
/// Known keywords whose value is a string, so that an object there is a property's schema.
const STRING_KEYWORDS: &str = "type format pattern title description id";
const ANNOTATION_KEYWORDS: &str = "title description id default example examples definitions deprecated readOnly \
    writeOnly nullable discriminator contentEncoding contentMediaType contentSchema";
const SCHEMA_FIELDS: [&str; 6] = ["schema", "json_schema", "parameters", "input_schema", "inputSchema", "function"];
/// Longer than any keyword with two extra characters.
const MAX_TYPO_LENGTH: usize = 24;

/// Checks the root, where a mistake can remove the whole constraint.
pub fn check_root(schema: &Value) -> Result<(), GrammarError> {
    let problem = schema.as_object().and_then(find_root_mistake);
    problem.map_or(Ok(()), |problem| Err(GrammarError::InvalidSchema { pointer: String::new(), problem }))
}

/// Describes `key` if it is a keyword in snake case or kebab case, such as `max_length`, and `schema` lacks that keyword.
pub fn find_case_mistake(schema: &Value, key: &str) -> Option<String> {
    // A leading separator is a convention for disabling a keyword.
    if !key.contains(['_', '-']) || key.starts_with(['_', '-']) {
        return None;
    }
    let joined = key.replace(['_', '-'], "");
    let keyword = iter_assertion_keywords().find(|keyword| keyword.eq_ignore_ascii_case(&joined))?;
    schema.get(keyword).is_none().then(|| describe_typo(key, keyword))
}

fn find_root_mistake(schema: &Keywords) -> Option<String> {
    let has_type = schema.get("type").is_some_and(|name| !name.is_object());
    let has_structure = schema.keys().any(|key| contains_keyword(STRUCTURE_KEYWORDS, key));
    let has_assertion = schema.keys().any(|key| is_assertion(key));
    let is_wrapper_type =
        matches!(schema.get("type").and_then(Value::as_str), Some("json_schema" | "json_object" | "function"));
    if (is_wrapper_type || !has_assertion)
        && let Some(problem) = find_wrapper(schema)
    {
        return Some(problem);
    }
    if is_wrapper_type {
        return Some(format!("type={} belongs to a response_format or a tool; pass it as that option", schema["type"]));
    }
    // A schema that names its dialect and asserts something was written as one. It may extend the dialect.
    if has_assertion && schema.contains_key("$schema") {
        return None;
    }
    let lacks_properties = !has_structure && (!has_type || schema["type"] == "object");
    if lacks_properties {
        let is_property = |(key, value): &(&String, &Value)| {
            is_schema_like(value) && (is_unknown(key) || contains_keyword(STRING_KEYWORDS, key))
        };
        if let Some((key, _)) = schema.iter().find(is_property) {
            return Some(describe_bare_properties(key));
        }
    }
    let mut unknown_keys = schema.keys().filter(|key| is_unknown(key));
    if let Some(problem) = unknown_keys.clone().find_map(|key| find_typo(schema, key)) {
        return Some(problem);
    }
    let is_property_map = |value: &Value| value.as_object().is_some_and(|map| map.values().any(is_schema_like));
    if let Some(key) = unknown_keys.clone().find(|&key| lacks_properties && is_property_map(&schema[key])) {
        return Some(describe_typo(key, "properties"));
    }
    if has_assertion {
        return None;
    }
    find_unused_definitions(schema).or_else(|| unknown_keys.next().map(|key| describe_bare_properties(key)))
}

fn find_wrapper(schema: &Keywords) -> Option<String> {
    // In a bare map of properties, `name` would be a schema too.
    if schema.get("name").is_some_and(is_schema_like) {
        return None;
    }
    let (mut path, mut wrapper) = (Vec::new(), schema);
    while let Some((field, inner)) =
        SCHEMA_FIELDS.iter().find_map(|&field| Some((field, wrapper.get(field)?.as_object()?)))
    {
        path.push(field);
        wrapper = inner;
    }
    (!path.is_empty()).then(|| format!("this object wraps a schema; pass its field `{}` instead", path.join(".")))
}

fn find_unused_definitions(schema: &Keywords) -> Option<String> {
    ["$defs", "definitions"].iter().find_map(|keyword| {
        let name = schema.get(*keyword)?.as_object()?.keys().next()?;
        Some(format!(
            r##"it has only {keyword}, so it allows any JSON; select one, as in "$ref": "#/{keyword}/{name}""##
        ))
    })
}

fn find_typo(schema: &Keywords, key: &str) -> Option<String> {
    let lowercase = Some(key.to_lowercase()).filter(|key| key.len() <= MAX_TYPO_LENGTH && !key.starts_with('_'))?;
    let candidates = iter_assertion_keywords().filter_map(|keyword| {
        let max_distance = match keyword.len() {
            ..4 => 0,
            4..8 => 1,
            _ => 2,
        };
        let distance = strsim::osa_distance(&lowercase, &keyword.to_lowercase());
        (distance <= max_distance).then_some((distance, keyword))
    });
    let (_, keyword) = candidates.min()?;
    (!schema.contains_key(keyword)).then(|| describe_typo(key, keyword))
}

fn describe_typo(key: &str, keyword: &str) -> String {
    format!("the unknown keyword {key:?} would be ignored; did you mean {keyword:?}?")
}

fn describe_bare_properties(key: &str) -> String {
    format!(
        r#"{key:?} would be ignored as a keyword; to declare a property, write {{"type": "object", "properties": {{{key:?}: {{"type": ...}}}}}}"#
    )
}

fn is_schema_like(value: &Value) -> bool {
    value
        .as_object()
        .is_some_and(|keywords| keywords.iter().any(|(key, value)| is_assertion(key) && !value.is_object()))
}

fn contains_keyword(keywords: &str, key: &str) -> bool {
    keywords.split(' ').any(|keyword| keyword == key)
}

fn iter_assertion_keywords() -> impl Iterator<Item = &'static str> {
    STRUCTURE_KEYWORDS.split(' ').chain(OTHER_ASSERTION_KEYWORDS.split(' '))
}

fn is_assertion(key: &str) -> bool {
    iter_assertion_keywords().any(|keyword| keyword == key)
}

/// Keys that start with `$` are reserved for JSON Schema, and `x-` marks a deliberate extension.
fn is_unknown(key: &str) -> bool {
    !(key.starts_with('$') || key.starts_with("x-") || is_assertion(key) || contains_keyword(ANNOTATION_KEYWORDS, key))
}
