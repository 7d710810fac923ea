//! Inputs at sizes where a quadratic algorithm exceeds a work limit, or takes minutes.

use serde_json::{Map, Value, json};
use tramline::grammar::schema::{JsonSchema, SchemaOptions};
use tramline::grammar::{GrammarError, Language};

use crate::{BYTES, accepts, assert_language, consume_prefix};

fn compile(source: &Value) -> Result<JsonSchema, GrammarError> {
    JsonSchema::compile(source, SchemaOptions::default())
}

#[test]
fn unions_of_many_constants_compile() {
    let constants =
        (0..20_000).chain([7]).map(|index| json!({ "type": "string", "const": format!("v{index}"), "title": "" }));
    let options: Value = constants.collect();
    assert_language(json!({ "oneOf": options }), &[r#""v19999""#], &[r#""v7""#, r#""v20000""#]);
    assert_language(json!({ "type": "string", "anyOf": options }), &[r#""v19999""#, r#""v7""#], &[r#""v20000""#]);
}

#[test]
fn a_duplicate_is_found_among_many_items() {
    let format_array =
        |last| Value::from_iter((0..10_000).chain([last]).map(|index| json!({ "id": index }))).to_string();
    assert_language(json!({ "uniqueItems": true }), &[&format_array(10_000)], &[&format_array(5)]);
}

#[test]
fn many_optional_keys_can_all_be_used() {
    let keys = || (0..10_000).map(|index| format!("k{index}"));
    let properties: Map<_, _> =
        keys().map(|key| (key, json!({ "anyOf": [{ "type": "array", "items": {} }, { "type": "null" }] }))).collect();
    let schema = compile(&json!({ "properties": properties })).unwrap();
    assert!(accepts(&schema, &Value::from_iter(keys().map(|key| (key, Value::Null))).to_string()));
}

#[test]
fn a_completion_suffix_has_many_unique_strings() {
    let schema =
        compile(&json!({ "type": "array", "items": { "type": "string" }, "minItems": 300, "uniqueItems": true }))
            .unwrap();
    let suffix = consume_prefix(&schema, "").unwrap().find_completion_suffix().unwrap();
    assert_eq!(schema.validate(&String::from_utf8(suffix).unwrap()), Ok(()));
}

#[test]
fn mutually_recursive_resources_are_read_once_per_anchor_binding() {
    let rows = [
        ("2019-09", "title", json!("")),
        ("2019-09", "$recursiveAnchor", json!(true)),
        ("2020-12", "$dynamicAnchor", json!("node")),
    ];
    for (draft, keyword, value) in rows {
        let get_reference =
            |index| (format!("p{index}"), json!({ "$ref": format!("https://example.invalid/t{index}") }));
        let properties: Map<_, _> = (0..12).map(get_reference).collect();
        let create_type = |index| {
            let id = format!("https://example.invalid/t{index}");
            (format!("t{index}"), json!({ "$id": id, keyword: value, "type": "object", "properties": properties }))
        };
        let source = json!({
            "$schema": format!("https://json-schema.org/draft/{draft}/schema"),
            "$ref": "https://example.invalid/t0",
            "$defs": (0..12).map(create_type).collect::<Map<_, _>>(),
        });
        assert_language(source, &[r#"{"p3":{"p11":{"p0":{}}}}"#], &[r#"{"p3":{"p11":1}}"#]);
    }
}

#[test]
fn too_many_ordered_keys_are_a_plain_error() {
    let source = json!({ "required": (0..40_000).map(|index| format!("k{index}")).collect::<Value>() });
    assert!(matches!(compile(&source), Err(GrammarError::TooComplex { problem }) if problem.contains("40000 keys")));
}

#[test]
fn too_many_grammar_symbols_are_a_plain_error() {
    let properties: Map<_, _> =
        (0..12_000).map(|index| (format!("k{index}"), json!({ "enum": [index, [index, 0]] }))).collect();
    let source = json!({ "required": properties.keys().collect::<Vec<_>>(), "properties": properties });
    let error = compile(&source).and_then(|schema| schema.start(&BYTES.0)).err().unwrap();
    assert!(matches!(error, GrammarError::TooComplex { .. }) && !error.to_string().contains("panic"), "{error}");
}
