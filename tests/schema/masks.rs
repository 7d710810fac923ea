use serde_json::{Value, json};
use tramline::grammar::schema::{JsonSchema, SchemaOptions};

use crate::{EXTRA_KEYS, accepts, consume_prefix, get_next_bytes};

fn compile(schema: Value) -> JsonSchema {
    JsonSchema::compile(&schema, SchemaOptions::default()).unwrap()
}

#[test]
fn an_object_that_declares_keys_is_closed_by_default() {
    let extra = r#"{"a":1,"b":2}"#;
    let closed_schema = json!({ "properties": { "a": {} } });
    assert!(!accepts(&compile(closed_schema.clone()), extra));
    assert!(accepts(&JsonSchema::compile(&closed_schema, EXTRA_KEYS).unwrap(), extra));
    for open_schema in [
        json!({ "type": "object" }),
        json!({ "properties": { "a": {} }, "additionalProperties": true }),
        json!({ "properties": { "a": {} }, "patternProperties": { "^b": {} } }),
        json!({ "properties": { "a": {} }, "minProperties": 2 }),
        json!({ "properties": { "a": {} }, "required": ["b"] }),
        json!({ "allOf": [closed_schema, { "properties": { "b": {} } }] }),
        json!({ "properties": { "a": {} }, "dependentSchemas": { "a": { "properties": { "b": {} } } } }),
    ] {
        assert!(accepts(&compile(open_schema.clone()), extra), "{open_schema}");
    }
}

#[test]
fn whitespace_is_limited_to_formatter_output() {
    let schema = compile(json!({}));
    let deep = (0..30).fold(json!([1, {}]), |inner, _| json!({ "a": inner }));
    for text in [&serde_json::to_string_pretty(&deep).unwrap(), "{ \"a\": [ 1, 2 ] }", "[\r\n\t1\r\n]"] {
        assert!(accepts(&schema, text), "{text}");
    }
    for text in [" 1", "[1 ,", "{\"a\" ", "[\n\n", "[1] ", &format!("[\n{}", " ".repeat(81))] {
        assert!(consume_prefix(&schema, text).is_none(), "{text:?}");
    }
    assert_eq!(consume_prefix(&schema, "[1]").unwrap().compute_mask().unwrap().iter().collect::<Vec<_>>(), [256]);
}

#[test]
fn a_condition_restricts_the_next_keys() {
    let rule =
        |kind, key| json!({ "if": { "properties": { "kind": { "const": kind } } }, "then": { "required": [key] } });
    let schema = compile(json!({
        "properties": { "kind": { "enum": ["box", "disc"] }, "radius": {}, "width": {} },
        "required": ["kind"],
        "allOf": [rule("disc", "radius"), rule("box", "width")],
    }));
    assert_eq!(get_next_bytes(&schema, r#"{"kind":"disc","width":null,""#), "r");
    assert_eq!(get_next_bytes(&schema, r#"{"kind":"box","radius":null"#), ",");
}

#[test]
fn contains_restricts_the_last_allowed_item() {
    let schema = compile(json!({ "maxItems": 2, "contains": { "type": "null" } }));
    assert_eq!(get_next_bytes(&schema, "[1,"), "n");
}

#[test]
fn a_duplicate_is_rejected_before_it_becomes_unavoidable() {
    let colours = compile(json!({ "items": { "enum": ["red", "rose", "blue"] }, "uniqueItems": true }));
    assert_eq!(get_next_bytes(&colours, r#"["red","r"#), "o");
    assert_eq!(get_next_bytes(&colours, r#"["red","rose",""#), "b");
    assert_eq!(get_next_bytes(&colours, r#"["red","rose","blue""#), "]");

    let days = compile(json!({ "items": { "type": "integer", "minimum": 1, "maximum": 3 }, "uniqueItems": true }));
    assert_eq!(get_next_bytes(&days, "[3,1,"), "2");
    assert_eq!(get_next_bytes(&days, "[3,1,2"), "]");

    let record = compile(json!({ "propertyNames": { "enum": ["de", "en"] } }));
    assert_eq!(get_next_bytes(&record, r#"{"en":1,""#), "d");
    assert_eq!(get_next_bytes(&record, r#"{"en":1,"de":null"#), "}");
}

#[test]
fn a_second_output_hits_the_mask_cache() {
    let schema = compile(json!({ "properties": { "name": { "type": "string" }, "age": { "type": "integer" } } }));
    let start = consume_prefix(&schema, "").unwrap();
    let count_misses = |text: &str| {
        let mut matcher = start.fork();
        for byte in text.bytes() {
            assert!(
                matcher.compute_mask().unwrap().is_allowed(byte.into()) && matcher.consume_token(byte.into()).unwrap()
            );
        }
        matcher.get_cache_stats().unwrap().misses
    };
    assert_eq!(count_misses(r#"{"name":"Ada","age":36}"#), count_misses(r#"{"name":"Grace","age":85}"#));
}

#[test]
fn a_completion_suffix_has_only_required_values() {
    let schema = compile(json!({
        "type": "object",
        "properties": {
            "note": { "type": "string" },
            "child": { "$ref": "#" },
            "tags": { "type": "array", "items": { "type": "string" }, "minItems": 2, "uniqueItems": true },
            "code": { "type": "string", "pattern": "^[A-C]{2}-x$" },
        },
        "required": ["tags", "code"],
    }));
    let suffix = consume_prefix(&schema, r#"{"note":"cut sho"#).unwrap().find_completion_suffix().unwrap();
    assert_eq!(String::from_utf8(suffix).unwrap(), r#"","tags":["","0"],"code":"AA-x"}"#);
}

#[test]
fn a_backreference_is_restricted_to_the_language_of_its_group() {
    let schema =
        JsonSchema::compile(&json!({ "type": "string", "pattern": r"^(x)?([0-9]{2})-\2$" }), EXTRA_KEYS).unwrap();
    assert!(accepts(&schema, r#""12-12""#) && !accepts(&schema, r#""12-13""#));
    assert!(consume_prefix(&schema, r#""12-a"#).is_none() && consume_prefix(&schema, r#""12-123"#).is_none());
}
