//! Compiles a tool's schema, whole or split by parameter for the formats that write one tag each.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::Tool;
use crate::grammar::{ConstraintOptions, Grammar, GrammarCache, GrammarError, KeyOrder, check_cancellation};

const ANNOTATIONS: [&str; 7] = ["title", "description", "default", "examples", "deprecated", "$comment", "strict"];
/// The keywords of the root that a parameter's schema depends on.
const ROOT_KEYWORDS: [&str; 3] = ["$schema", "$defs", "definitions"];
/// The keywords of an object schema that one tag per declared parameter cannot enforce.
const CROSS_PARAMETER_KEYWORDS: &str = "$ref allOf anyOf oneOf not if const enum patternProperties propertyNames \
    unevaluatedProperties minProperties maxProperties dependencies dependentRequired dependentSchemas";
const NON_STRING_TYPES: [&str; 5] = ["object", "array", "number", "boolean", "null"];

pub struct Parameter {
    pub key: String,
    pub is_required: bool,
    pub strings: Option<StringValues>,
    pub non_strings: Option<Arc<Grammar>>,
}

pub enum StringValues {
    Any,
    Constrained(Arc<Grammar>),
}

pub fn compile_schema(schema: &Value, cache: &GrammarCache) -> Result<Arc<Grammar>, GrammarError> {
    // A cache hit does not poll, and a request can have thousands of tools.
    check_cancellation()?;
    let options =
        ConstraintOptions { json_schema: Some(schema.clone()), key_order: Some(KeyOrder::Any), ..Default::default() };
    cache.get_or_compile(&options)?.ok_or(GrammarError::Missing)
}

fn has_only_keywords(schema: &Value, keywords: &[&str]) -> bool {
    let is_allowed = |key: &String| keywords.contains(&key.as_str()) || ANNOTATIONS.contains(&key.as_str());
    schema.as_object().is_some_and(|schema| schema.keys().all(is_allowed))
}

fn get_items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Includes `value` itself.
fn collect_descendants(value: &Value) -> Vec<&Value> {
    let (mut descendants, mut index) = (vec![value], 0);
    while let Some(&next) = descendants.get(index) {
        descendants.extend(get_items(next).iter().chain(next.as_object().into_iter().flat_map(Map::values)));
        index += 1;
    }
    descendants
}

impl Tool {
    /// Whether the parameters are independent and all declared, so that one tag each can enforce the whole schema.
    pub fn is_flat(&self) -> bool {
        let schema = &self.parameters;
        let is_definition = |target: &str| ROOT_KEYWORDS.iter().any(|name| target.starts_with(&format!("#/{name}/")));
        !CROSS_PARAMETER_KEYWORDS.split(' ').any(|keyword| schema.get(keyword).is_some())
            && schema["properties"].is_object()
            && schema.get("additionalProperties").is_none_or(|extra| extra == false)
            && get_items(&schema["required"])
                .iter()
                .all(|key| key.as_str().is_some_and(|key| schema["properties"].get(key).is_some()))
            && collect_descendants(schema).into_iter().all(|part| {
                part["$ref"].as_str().is_none_or(is_definition)
                    && ["$dynamicRef", "$recursiveRef"].iter().all(|keyword| !part[keyword].is_string())
            })
    }
}

fn accepts_any_string(schema: &Value) -> bool {
    let types = &schema["type"];
    let allows_strings = types.is_null() || types == "string" || get_items(types).contains(&json!("string"));
    schema == true
        || (has_only_keywords(schema, &["type"]) && allows_strings)
        || (has_only_keywords(schema, &["anyOf"]) && get_items(&schema["anyOf"]).iter().any(accepts_any_string))
}

/// `schema` must be flat.
pub fn split_parameters(schema: &Value, cache: &GrammarCache) -> Result<Vec<Parameter>, GrammarError> {
    // An error then has its pointer in the schema as it was given.
    compile_schema(schema, cache)?;
    let mut parameters = Vec::new();
    for (key, property) in schema["properties"].as_object().into_iter().flatten() {
        let compile_types = |types: &[&str]| {
            let declared_type = property["type"].as_str().filter(|_| property.get("$ref").is_none());
            if declared_type.is_some_and(|name| (name == "string") != (types == ["string"])) {
                return Ok(None);
            }
            let mut restricted = json!({ "type": types, "allOf": [property] });
            for keyword in ROOT_KEYWORDS {
                schema.get(keyword).into_iter().for_each(|value| restricted[keyword] = value.clone());
            }
            match compile_schema(&restricted, cache) {
                Err(GrammarError::Unsatisfiable { .. }) => Ok(None),
                result => result.map(Some),
            }
        };
        let strings = match accepts_any_string(property) {
            true => Some(StringValues::Any),
            false => compile_types(&["string"])?.map(StringValues::Constrained),
        };
        let non_strings = compile_types(&NON_STRING_TYPES)?;
        // The whole schema compiled, so a parameter without any valid value is optional.
        if strings.is_some() || non_strings.is_some() {
            let is_required = get_items(&schema["required"]).iter().any(|required| required == key);
            parameters.push(Parameter { key: key.clone(), is_required, strings, non_strings });
        }
    }
    Ok(parameters)
}
