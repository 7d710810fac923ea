//! Validates `tools` and `tool_choice`, and writes the text of the generic call format.

use serde_json::{Value, json};

use super::ChatError;
use super::json_spacing::serialize_with_spaces;
use crate::reply::{CallFormat, Tool};

const MAX_TOOLS: usize = 1024;
/// Without it, a model that was not trained on tools repeats its call or echoes the result.
const ANSWER_INSTRUCTION: &str = "\n\nNow reply to my request in plain words, using the result above.";

/// Returns the tools with every field that a template may read, and the same tools for the reply's constraint.
pub fn parse_tools(definitions: &[Value]) -> Result<(Vec<Value>, Vec<Tool>), ChatError> {
    if definitions.len() > MAX_TOOLS {
        let problem = format!("has {} entries, and the limit is {MAX_TOOLS}", definitions.len());
        return Err(ChatError::InvalidOption { option: "tools", problem });
    }
    let (mut normalized_definitions, mut tools) = (Vec::new(), Vec::<Tool>::new());
    for (index, definition) in definitions.iter().enumerate() {
        let create_error = |problem| ChatError::InvalidTool { index, problem };
        let (definition, tool) = parse_tool(definition).map_err(create_error)?;
        if tools.iter().any(|earlier| earlier.name == tool.name) {
            return Err(create_error(format!("has the name {}, as an earlier tool does", tool.name)));
        }
        normalized_definitions.push(definition);
        tools.push(tool);
    }
    Ok((normalized_definitions, tools))
}

fn lacks_parameters(function: &Value) -> bool {
    function["parameters"].is_null() || function["parameters"] == json!({})
}

/// A key other than `function.parameters` that holds a schema, which would otherwise be ignored.
fn find_misplaced_schema(definition: &Value) -> Option<String> {
    let function = &definition["function"];
    let mut fields = [("function.", function), ("", definition)]
        .into_iter()
        .flat_map(|(path, object)| object.as_object().into_iter().flatten().map(move |field| (path, field)));
    let (path, (key, _)) = fields.find(|(path, (key, value))| {
        let words = key.to_lowercase().replace('_', "");
        let is_schema_name = ["inputschema", "schema", "parameters", "params", "arguments", "args"].contains(&&*words);
        let is_schema = value["type"] == "object" || value["properties"].is_object() || *key == "properties";
        let describes_result = ["output", "return", "response", "result"].iter().any(|word| words.contains(word));
        !value.is_null()
            && format!("{path}{key}") != "function.parameters"
            && (is_schema_name || (is_schema && !describes_result))
    })?;
    lacks_parameters(function).then(|| format!("{path}{key}"))
}

fn parse_tool(definition: &Value) -> Result<(Value, Tool), String> {
    const EXPECTED_FORM: &str = "{ type: 'function', function: { name, description, parameters } }";
    if let Some(key) = find_misplaced_schema(definition) {
        return Err(format!("has its schema in {key}; pass it as function.parameters, in {EXPECTED_FORM}"));
    }
    let name = definition["function"]["name"].as_str().unwrap_or_default().to_owned();
    if definition["type"] != "function" || name.is_empty() {
        return Err(format!("must be {EXPECTED_FORM}"));
    }
    if !name.chars().all(|character| character.is_alphanumeric() || "_-.:/".contains(character)) {
        return Err(format!("has the name {name:?}, which may have only letters, digits and _-.:/"));
    }

    let mut definition = definition.clone();
    let function = &mut definition["function"];
    if function["description"].is_null() {
        function["description"] = "".into();
    }
    if lacks_parameters(function) {
        function["parameters"] = json!({ "type": "object", "properties": {} });
    }
    let mut parameters = function["parameters"].clone();
    if !parameters.is_object() || parameters.get("type").is_some_and(|name| name != "object") {
        return Err("must have the JSON Schema of an object as function.parameters".into());
    }
    parameters["type"] = "object".into();
    // Drafts 4 to 7 would ignore the type beside a reference.
    if let Some(target) = parameters.as_object_mut().and_then(|schema| schema.shift_remove("$ref")) {
        let others = parameters.get("allOf").map(|parts| json!({ "allOf": parts }));
        parameters["allOf"] = [json!({ "$ref": target })].into_iter().chain(others).collect();
    }
    // At the top level, no properties means no arguments. Anywhere else it means a free-form map.
    let is_neutral = |(key, value): (&String, &Value)| {
        ["type", "title", "description", "$schema"].contains(&key.as_str())
            || (key == "required" && *value == json!([]))
    };
    let mut keywords = parameters.as_object().into_iter().flatten().filter(|(key, _)| *key != "properties");
    if parameters["properties"] == json!({}) && keywords.all(is_neutral) {
        parameters["additionalProperties"] = false.into();
    }
    Ok((definition, Tool { name, parameters }))
}

/// Returns the tools that `tool_choice` allows, and whether one must be called.
pub fn apply_tool_choice(mut tools: Vec<Tool>, choice: Option<&Value>) -> Result<(Vec<Tool>, bool), ChatError> {
    let create_error = |problem| Err(ChatError::InvalidOption { option: "tool_choice", problem });
    let keyword = choice.map_or(Some("auto"), Value::as_str);
    match (keyword, choice.and_then(|choice| choice["function"]["name"].as_str())) {
        (Some("auto"), _) => Ok((tools, false)),
        (Some("none"), _) => Ok((Vec::new(), false)),
        (Some("required"), _) if tools.is_empty() => create_error("is 'required', and there are no tools".into()),
        (Some("required"), _) => Ok((tools, true)),
        (Some(name), _) | (_, Some(name)) => {
            tools.retain(|tool| tool.name == name);
            if tools.is_empty() {
                create_error(format!("names {name}, which is not among the tools"))
            } else {
                Ok((tools, true))
            }
        }
        (None, None) => create_error("must be 'auto', 'required', 'none' or a tool's name".into()),
    }
}

/// For a template that does not describe tools itself.
pub fn write_instructions(normalized_definitions: &[Value], format: &CallFormat) -> String {
    let tools: Vec<_> = normalized_definitions.iter().map(|tool| serialize_with_spaces(&tool["function"])).collect();
    let example = format.write("tool_name", &json!({ "parameter": "value" }), serialize_with_spaces);
    format!("You can call these tools:\n{}\n\nTo call one, write:\n{example}", tools.join("\n"))
}

/// The user message for consecutive tool results, for a template that cannot render the `tool` role.
pub fn write_generic_results(results: &[String]) -> String {
    let blocks: Vec<_> = results.iter().map(|result| format!("<tool_response>\n{result}\n</tool_response>")).collect();
    blocks.join("\n") + ANSWER_INSTRUCTION + " If it needs another tool, call that instead."
}

/// Past calls for a reply that may not call a tool. A model would imitate markup, even where its exact text is forbidden.
pub fn describe_calls(calls: &[(&str, &Value)]) -> String {
    let sentences =
        calls.iter().map(|(name, arguments)| format!("I called {name} with {}.", serialize_with_spaces(arguments)));
    Vec::from_iter(sentences).join("\n")
}

/// The results of the calls of `describe_calls`.
pub fn describe_results(results: &[String]) -> String {
    Vec::from_iter(results.iter().map(|result| format!("Result: {result}"))).join("\n") + ANSWER_INSTRUCTION
}
