use serde_json::json;
use tramline::grammar::schema::{JsonSchema, SchemaOptions};

use crate::{accepts, assert_language};

#[test]
fn duplicate_and_escaped_keys_cannot_bypass_a_constraint() {
    let schema = json!({ "properties": { "a": { "type": "integer" }, "\n": { "type": "integer" } } });
    let invalid = [r#"{"a":1,"\u0061":"x"}"#, r#"{"\u0061":"x"}"#, r#"{"\u000a":"x"}"#, r#"{"a":1,"a":2}"#];
    assert_language(schema, &[r#"{"a":1,"b":"x"}"#, r#"{"b":{"b":1},"\n":2}"#], &invalid);
    assert_language(
        json!({ "minProperties": 2 }),
        &[r#"{"b":1,"c":1}"#],
        &[r#"{"b":1,"b":1}"#, r#"{"b":1,"\u0062":1}"#],
    );
}

#[test]
fn bounds_hold_after_parsing() {
    let open = json!({ "exclusiveMinimum": 0, "exclusiveMaximum": 1 });
    assert_language(
        open,
        &["0.5", "0.000001", "0.9999999999999999"],
        &["0", "0.0", "-0", "1.0", "0.99999999999999999999"],
    );
    assert_language(json!({ "minimum": 2, "exclusiveMinimum": true }), &["2.5"], &["2"]);
    assert_language(json!({ "maximum": 9223372036854775807i64 }), &["9223372036854775807"], &["9223372036854775808"]);
    assert_language(json!({ "multipleOf": 0.01 }), &["19.99", "-3", "0.1"], &["19.999"]);
    assert_language(json!({ "multipleOf": 0.25 }), &["0.5", "0.50", "-1.5", "1.0", "2", "0.75"], &["0.1", "0.55"]);
    assert_language(json!({ "multipleOf": 0.125 }), &["0.25", "0.5", "0.375"], &["0.12", "0.2"]);
    assert_language(json!({ "multipleOf": 0.15 }), &["0.3", "3", "0.45"], &["0.5", "1"]);
    let both = json!({ "type": "number", "allOf": [{ "multipleOf": 0.25 }, { "multipleOf": 0.1 }], "minimum": 0.3, "maximum": 0.6 });
    assert_language(both, &["0.5"], &["0.4"]);
    let microseconds = json!({ "type": "integer", "minimum": 1.6e15, "multipleOf": 1000 });
    assert_language(microseconds, &["1700000000000000"], &["1700000000000001"]);
    let tiny = json!({ "type": "number", "exclusiveMinimum": 0, "maximum": 1e-40 });
    assert_language(tiny, &[&format!("0.{}5", "0".repeat(40))], &["0", "0.1"]);
    assert_language(json!({ "multipleOf": 86400 }), &["172800"], &["172801"]);
}

#[test]
fn numbers_never_overflow() {
    let schema = JsonSchema::compile(&json!({}), SchemaOptions::default()).unwrap();
    assert!(["9.9e307", "1E-7", "-0.5e+21"].iter().all(|text| accepts(&schema, text)));
    assert!(["2e308", "1e999", "99e307", &"9".repeat(400)].iter().all(|text| !accepts(&schema, text)));
}

#[test]
fn lengths_count_characters_in_any_encoding() {
    let valid = [r#""🦩é""#, r#""\ud83e\udda9\u00e9""#, r#""\/\n""#];
    assert_language(json!({ "minLength": 2, "maxLength": 2 }), &valid, &[r#""🦩""#, r#""\ud83e\udda9""#, r#""abc""#]);
}

#[test]
fn patterns_are_javascript() {
    let rows: [(&str, &[&str], &[&str]); 12] = [
        (r"b\d", &["ab1c"], &["b٣"]),
        (r"^a|b$", &["ax", "xb"], &["xa", "bx"]),
        (r#"^[^"\\]*$"#, &["a\n"], &["\"", "\\"]),
        (r"^.$", &["🦩"], &["\r", "\u{2028}"]),
        (r"^[\w-.[&&]+\-{x}$", &["a-.[&-{x}"], &["]-{x}"]),
        (r"^\uD83E\uDDA9\p{Lu}[^]$", &["🦩É\n"], &["🦩é\n"]),
        (r"^(?!\.)(?!.*\.\.)(?=.*\d)[\w.]+$", &["a.1"], &[".a1", "a..1", "a.b"]),
        (r"^(a|b)\1$", &["aa"], &["ab"]),
        (r"^(')?\w+\1$", &["ab", "'ab'"], &["'ab"]),
        (r"^(?<q>a)?\k<q>{2}b$", &["b", "aaab"], &["ab"]),
        (r"(?<!x)\by\b", &["é y"], &["xy", "yy"]),
        (r"(?i)^ok$", &["Ok"], &["no"]),
    ];
    for (pattern, valid, invalid) in rows {
        assert_string_language(json!({ "pattern": pattern }), valid, invalid);
        assert_string_language(json!({ "not": { "pattern": pattern } }), invalid, valid);
    }
}

#[track_caller]
fn assert_string_language(schema: serde_json::Value, valid: &[&str], invalid: &[&str]) {
    let [valid, invalid] =
        [valid, invalid].map(|texts| texts.iter().map(|text| json!(text).to_string()).collect::<Vec<_>>());
    let [valid, invalid] = [&valid, &invalid].map(|texts| texts.iter().map(String::as_str).collect::<Vec<_>>());
    assert_language(schema, &valid, &invalid);
}

#[test]
fn known_formats_are_enforced_and_others_are_annotations() {
    let rows: [(&str, &[&str], &[&str]); 13] = [
        ("date", &["2000-02-29", "2028-02-29"], &["1900-02-29", "2027-02-29", "2027-06-31"]),
        ("time", &["23:59:60Z", "08:00:00.5-03:30"], &["12:00:60Z", "08:00:00"]),
        ("duration", &["P1Y2M3DT4H", "P2W"], &["P", "P1H"]),
        ("email", &["a.b+c@example.org"], &["a..b@example.org", "a@-example.org"]),
        ("hostname", &["a-1.example"], &["a-.example", &"a".repeat(64), &["a"; 128].join(".")]),
        ("ipv4", &["192.0.2.1"], &["192.0.2.256", "192.0.02.1"]),
        ("ipv6", &["::", "2001:db8::1", "::ffff:192.0.2.1", "1:2:3:4:5:6:7::"], &["1::2::3", "1:2:3:4:5:6:7"]),
        ("uuid", &["123e4567-e89b-12d3-a456-426614174000"], &["123e4567"]),
        ("uri", &["https://u@example.org:80/a%20b?q#f", "urn:a:b"], &["/a", "https://a b"]),
        ("uri-reference", &["../a", "#f", ""], &["a b", "%zz"]),
        ("json-pointer", &["/a~1b"], &["a", "/~2"]),
        ("regex", &["^a+$"], &["(a"]),
        ("colour", &["anything"], &[]),
    ];
    for (format, valid, invalid) in rows {
        assert_string_language(json!({ "format": format }), valid, invalid);
    }
}

#[test]
fn one_of_rejects_a_value_that_satisfies_two_branches() {
    assert_language(json!({ "oneOf": [{ "type": "integer" }, { "minimum": 2 }] }), &["1", "2.5"], &["3", "3.0", "1.5"]);
    assert_language(json!({ "oneOf": [{ "not": { "const": 4 } }, true] }), &["4"], &["5", "null"]);
    let closed = |key: &str| json!({ "properties": { "id": {}, key: {} }, "additionalProperties": false });
    assert_language(
        json!({ "oneOf": [closed("a"), closed("b")] }),
        &[r#"{"id":1,"b":1}"#],
        &[r#"{"id":1}"#, r#"{"a":1,"b":1}"#],
    );
}

#[test]
fn dependencies_apply_only_to_objects_with_the_key() {
    let schema = json!({ "properties": { "a": {}, "b": {} }, "dependencies": { "a": ["b"], "c": { "type": "null" } } });
    assert_language(schema, &["7", r#"{"b":1}"#, r#"{"a":1,"b":1}"#], &[r#"{"a":1}"#, r#"{"c":1}"#]);
}

#[test]
fn unique_items_compare_values_and_not_text() {
    let valid = [r#"[1,"1",[1],{"a":1},true,[[]],[],{}]"#, "[[1,2],[2,1]]"];
    let invalid = ["[1,1.0]", r#"["a","\u0061"]"#, r#"[{"a":1,"b":2}, {"b":2,"a":1}]"#];
    assert_language(json!({ "uniqueItems": true }), &valid, &invalid);
}

#[test]
fn unevaluated_keywords_use_the_annotations_of_branches() {
    let branch = |key: &str| json!({ "properties": { key: { "const": 1 } }, "required": [key] });
    let schema = json!({ "anyOf": [branch("a"), branch("b")], "unevaluatedProperties": false });
    assert_language(schema, &[r#"{"a":1}"#, r#"{"a":1,"b":1}"#], &[r#"{"a":1,"b":2}"#, r#"{"a":1,"c":1}"#]);
    let schema = json!({ "prefixItems": [true], "contains": { "type": "null" }, "unevaluatedItems": false });
    assert_language(schema, &["[1,null,null]"], &["[1,null,2]", "[1]"]);
}

#[test]
fn large_counts_are_exact() {
    let zeros = |count| json!(vec![0; count]).to_string();
    assert_language(
        json!({ "minItems": 999, "maxItems": 1001 }),
        &[&zeros(999), &zeros(1001)],
        &[&zeros(998), &zeros(1002)],
    );
    assert_language(
        json!({ "maxItems": u64::MAX, "maxLength": u64::MAX, "maxProperties": u64::MAX }),
        &["[1]", r#"{"a":1}"#],
        &[],
    );
}

#[test]
fn references_follow_the_draft() {
    let schema =
        |draft| json!({ "$schema": draft, "$ref": "#/definitions/n", "maximum": 1, "definitions": { "n": {} } });
    assert_language(schema("http://json-schema.org/draft-07/schema#"), &["2"], &[]);
    assert_language(schema("https://json-schema.org/draft/2020-12/schema"), &["1"], &["2"]);
    let tree = json!({ "$dynamicAnchor": "node", "$id": "tree", "items": { "$dynamicRef": "#node" } });
    let short =
        json!({ "$dynamicAnchor": "node", "$id": "short", "$ref": "tree", "maxItems": 1, "$defs": { "tree": tree } });
    assert_language(short, &["[[1]]"], &["[[1,2]]"]);
}

#[test]
fn nullable_widens_a_type_only_in_openapi() {
    assert_language(json!({ "type": "string", "nullable": true }), &["null", r#""a""#], &["1"]);
    assert_language(
        json!({ "$schema": "http://json-schema.org/draft-07/schema#", "type": "string", "nullable": true }),
        &[],
        &["null"],
    );
}

#[test]
fn a_whole_constant_may_have_a_zero_fraction_unless_it_is_typed_as_an_integer() {
    assert_language(json!({ "enum": [1, 1.5, [-2]] }), &["1", "1.0", "1.5", "[-2.0]"], &["1.1", "2.0"]);
    assert_language(json!({ "const": 9007199254740993_u64 }), &["9007199254740993.0"], &["9007199254740992.0"]);
    let integers =
        JsonSchema::compile(&json!({ "type": "integer", "enum": [1, 2] }), SchemaOptions::default()).unwrap();
    assert!(accepts(&integers, "1") && !accepts(&integers, "1.0"));
}
