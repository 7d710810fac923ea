use serde_json::{Map, Value, json};
use tramline::error::ErrorCode;
use tramline::grammar::GrammarError;
use tramline::grammar::schema::{JsonSchema, SchemaOptions};

use crate::{EXTRA_KEYS, accepts};

fn get_compile_error(schema: &Value) -> GrammarError {
    JsonSchema::compile(schema, SchemaOptions::default()).err().unwrap_or_else(|| panic!("{schema} compiled"))
}

#[test]
fn a_compile_error_has_the_pointer_of_its_cause() {
    let rows = [
        (json!({ "type": "text" }), "INVALID", "/type"),
        (json!({ "pattern": "(a" }), "INVALID", "/pattern"),
        (json!({ "minLength": -1 }), "INVALID", "/minLength"),
        (json!({ "anyOf": [3] }), "INVALID", "/anyOf/0"),
        (json!({ "$ref": "#/$defs/missing" }), "INVALID", "/$ref"),
        (json!({ "$ref": "https://schemas.invalid/a.json#/b" }), "UNSUPPORTED", "/$ref"),
        (json!({ "$ref": "other.json" }), "UNSUPPORTED", "/$ref"),
        (json!({ "type": "integer", "minimum": 0.2, "maximum": 0.8 }), "UNSATISFIABLE", ""),
        (json!({ "type": "string", "pattern": "^abc$", "maxLength": 2 }), "UNSATISFIABLE", ""),
        (json!({ "type": "array", "minItems": 1, "items": { "enum": [] } }), "UNSATISFIABLE", "/items"),
        (
            json!({ "type": "array", "minItems": 3, "items": { "type": "boolean" }, "uniqueItems": true }),
            "UNSATISFIABLE",
            "",
        ),
    ];
    for (inner, code, pointer) in rows {
        let error =
            get_compile_error(&json!({ "type": "object", "properties": { "a/b": inner }, "required": ["a/b"] }));
        assert_eq!(error.code(), format!("ERR_CONSTRAINT_{code}"), "{error}");
        assert!(error.to_string().contains(&format!("#/properties/a~1b{pointer}:")), "{error}");
    }
}

#[test]
fn infinite_recursion_is_rejected() {
    let endless = json!({ "type": "object", "properties": { "next": { "$ref": "#" } }, "required": ["next"] });
    assert!(matches!(get_compile_error(&endless), GrammarError::Unsatisfiable { .. }));
    for in_place in [json!({ "$ref": "#" }), json!({ "anyOf": [{ "$ref": "#" }, { "not": { "$ref": "#" } }] })] {
        assert!(matches!(get_compile_error(&in_place), GrammarError::Unsupported { .. }));
    }
}

#[test]
fn a_validation_error_has_the_pointer_of_the_subschema() {
    let schema =
        JsonSchema::compile(&json!({ "items": { "properties": { "a": { "minimum": 1 } } } }), SchemaOptions::default())
            .unwrap();
    let error = schema.validate(r#"[{"a":1},{"a":0}]"#).unwrap_err();
    assert!(error.to_string().contains("#/items/properties/a:"), "{error}");
    assert_eq!(schema.validate("[1,").unwrap_err().code(), "ERR_CONSTRAINT_VIOLATED");
}

/// Test threads have the 2 MiB stack of a worker.
#[test]
fn long_chains_and_deep_texts_fit_a_small_stack() {
    let chain = |link: fn(Value) -> Value| {
        let step = |index: usize| (index.to_string(), link(json!({ "$ref": format!("#/$defs/{}", index + 1) })));
        let defs: Map<_, _> = (0..3000).map(step).chain([("3000".into(), json!({}))]).collect();
        json!({ "$ref": "#/$defs/0", "$defs": defs })
    };
    assert!(accepts(
        &JsonSchema::compile(&chain(|next| json!({ "items": next })), SchemaOptions::default()).unwrap(),
        "[[1]]"
    ));
    assert!(matches!(
        get_compile_error(&chain(|next| json!({ "allOf": [next, next] }))),
        GrammarError::Unsupported { .. }
    ));

    let nested = JsonSchema::compile(&json!({ "items": { "$ref": "#" } }), SchemaOptions::default()).unwrap();
    let text = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert!(nested.validate(&text(200)).is_ok());
    assert!(matches!(nested.validate(&text(50_000)), Err(GrammarError::TooComplex { .. })));
}

#[test]
fn the_guard_enforces_branches_past_the_expansion_limit() {
    let needs: Map<_, _> = (0..40).map(|index| (format!("k{index}"), json!([format!("n{index}")]))).collect();
    let schema = JsonSchema::compile(&json!({ "dependentRequired": needs }), EXTRA_KEYS).unwrap();
    assert!(accepts(&schema, r#"{"k39":1,"n39":1}"#));
    assert!(!accepts(&schema, r#"{"k39":1}"#));
}

#[test]
fn a_plain_mistake_is_rejected_with_the_likely_fix() {
    let (string, object) = (json!({ "type": "string" }), json!({ "type": "object", "properties": { "a": {} } }));
    let rows = [
        (json!({ "name": string }), r#""properties": {"name""#),
        (json!({ "title": string, "description": string }), r#""properties": {"title""#),
        (json!({ "type": string, "size": string }), r#""properties": {"type""#),
        (json!({ "customer": object, "items": { "type": "array" } }), r#""properties": {"customer""#),
        (json!({ "type": "object", "name": string }), r#""properties": {"name""#),
        (json!({ "name": "string", "age": 36 }), r#""properties": {"name""#),
        (json!({ "name": "person", "strict": true, "schema": object }), "`schema`"),
        (
            json!({ "type": "json_schema", "json_schema": { "name": "person", "schema": object } }),
            "`json_schema.schema`",
        ),
        (json!({ "type": "json_object" }), "response_format"),
        (json!({ "type": "function", "function": { "name": "f", "parameters": object } }), "`function.parameters`"),
        (json!({ "name": "f", "description": "", "input_schema": object }), "`input_schema`"),
        (json!({ "$defs": { "Person": object } }), "#/$defs/Person"),
        (
            json!({ "$schema": "http://json-schema.org/draft-07/schema#", "definitions": { "A": object } }),
            "#/definitions/A",
        ),
        (json!({ "tpye": "string" }), r#"mean "type""#),
        (json!({ "type": "object", "propertes": { "a": string } }), r#"mean "properties""#),
        (json!({ "type": "object", "fields": { "a": string } }), r#"mean "properties""#),
        (json!({ "properties": { "a": string }, "requird": ["a"] }), r#"mean "required""#),
        (json!({ "type": "array", "item": string }), r#"mean "items""#),
        (json!({ "items": { "type": "string", "max_length": 3 } }), r#"mean "maxLength""#),
    ];
    for (source, fix) in rows {
        let error = get_compile_error(&source);
        assert!(error.code() == "ERR_CONSTRAINT_INVALID" && error.to_string().contains(fix), "{source}: {error}");
    }
}

#[test]
fn annotations_and_extensions_are_not_mistakes() {
    for source in [
        json!({ "title": "Anything", "description": "", "default": { "type": "a" }, "$defs": {} }),
        json!({ "x-vendor": { "type": "string" } }),
        json!({ "type": "object", "name": "person", "strict": true, "properties": { "schema": {}, "max_length": {} } }),
        json!({ "type": "object", "properties": {}, "meta": { "type": "table" }, "_required": ["a"] }),
        json!({ "$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "requires": ["log"] }),
    ] {
        assert!(accepts(&JsonSchema::compile(&source, SchemaOptions::default()).unwrap(), "{}"), "{source}");
    }
}
