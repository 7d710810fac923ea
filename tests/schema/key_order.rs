use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value, json};
use tramline::grammar::schema::{JsonSchema, SchemaOptions};
use tramline::grammar::{GrammarError, KeyOrder, Matcher};

use crate::{accepts, consume_prefix, get_next_bytes};

const KEYS: [&str; 4] = ["a", "b", "c", "d"];

fn compile(source: &Value, key_order: KeyOrder) -> JsonSchema {
    JsonSchema::compile(source, SchemaOptions { key_order, extra_keys: false }).unwrap()
}

fn format_object<Key: AsRef<str>>(keys: &[Key]) -> String {
    let members: Vec<_> = keys.iter().map(|key| format!(r#""{}":null"#, key.as_ref())).collect();
    format!("{{{}}}", members.join(","))
}

fn create_object_schema(keys: &[String], required: &[String]) -> Value {
    let properties: Map<_, _> = keys.iter().map(|key| (key.clone(), json!({ "type": "null" }))).collect();
    json!({ "type": "object", "properties": properties, "required": required })
}

/// Every text without whitespace that the masks allow. Panics at a dead end.
fn enumerate_texts(matcher: &mut dyn Matcher, prefix: &mut String, texts: &mut Vec<String>) {
    if matcher.is_complete().unwrap() {
        return texts.push(prefix.clone());
    }
    let mask = matcher.compute_mask().unwrap();
    let characters: Vec<_> = mask.iter().filter_map(char::from_u32).filter(char::is_ascii_graphic).collect();
    assert!(!characters.is_empty(), "dead end after {prefix}");
    for character in characters {
        assert!(matcher.consume_token(character.into()).unwrap());
        prefix.push(character);
        enumerate_texts(matcher, prefix, texts);
        prefix.pop();
        matcher.rollback(1).unwrap();
    }
}

fn collect_texts(schema: &JsonSchema) -> Vec<String> {
    let mut texts = Vec::new();
    enumerate_texts(&mut *consume_prefix(schema, "").unwrap(), &mut String::new(), &mut texts);
    texts.sort();
    texts
}

/// Every ordering of every subset of `KEYS`.
fn collect_key_sequences() -> Vec<Vec<&'static str>> {
    let (mut sequences, mut index) = (vec![Vec::new()], 0);
    while let Some(sequence) = sequences.get(index).cloned() {
        sequences
            .extend(KEYS.iter().filter(|key| !sequence.contains(*key)).map(|&key| [&sequence[..], &[key]].concat()));
        index += 1;
    }
    sequences
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn masks_allow_exactly_the_orders_of_the_option_without_dead_ends(
        key_order in select(vec![KeyOrder::Required, KeyOrder::Declared, KeyOrder::Any]),
        flags in vec((prop::bool::weighted(0.4), prop::bool::weighted(0.9)), KEYS.len()),
        (min, max) in (0..4_usize, 1..6_usize),
    ) {
        let required: Vec<_> = KEYS.into_iter().zip(&flags).filter(|(_, flags)| flags.0).map(|(key, _)| key).collect();
        let get_value = |is_satisfiable| if is_satisfiable { json!({ "type": "null" }) } else { json!({ "type": "null", "const": 1 }) };
        let properties: Map<_, _> = KEYS.into_iter().zip(&flags).map(|(key, flags)| (key.into(), get_value(flags.1))).collect();
        let source = json!({
            "type": "object", "required": required, "properties": properties, "additionalProperties": false,
            "minProperties": min, "maxProperties": max,
        });
        let reference = jsonschema::validator_for(&source).unwrap();
        let is_ordered = |keys: &Vec<&str>| match key_order {
            KeyOrder::Required => keys.iter().filter(|key| required.contains(key)).is_sorted(),
            KeyOrder::Declared => keys.is_sorted(),
            KeyOrder::Any => true,
        };
        let mut expected: Vec<_> = collect_key_sequences().into_iter().filter(is_ordered).map(|keys| format_object(&keys)).collect();
        expected.retain(|text| reference.is_valid(&serde_json::from_str(text).unwrap()));
        expected.sort();
        let actual = match JsonSchema::compile(&source, SchemaOptions { key_order, extra_keys: false }) {
            Err(GrammarError::Unsatisfiable { .. }) => Vec::new(),
            result => collect_texts(&result.unwrap()),
        };
        prop_assert_eq!(actual, expected, "{}", source);
    }
}

#[test]
fn required_keys_follow_the_order_of_properties() {
    let source = json!({ "required": ["a", "z"], "properties": { "z": {}, "m": {}, "a": {} } });
    let rows = [(KeyOrder::Declared, "z", "am"), (KeyOrder::Required, "mz", "am"), (KeyOrder::Any, "amz", "am")];
    for (key_order, first, second) in rows {
        let schema = compile(&source, key_order);
        assert_eq!([r#"{""#, r#"{"z":1,""#].map(|text| get_next_bytes(&schema, text)), [first, second]);
    }
}

#[test]
fn a_conditionally_required_key_may_come_anywhere() {
    let properties = json!({ "a": {}, "b": {}, "c": {} });
    for source in [
        json!({ "properties": properties, "required": ["c"], "dependentRequired": { "a": ["b"] } }),
        json!({ "if": { "properties": { "c": { "const": null } } }, "then": { "required": ["a", "b"] }, "properties": properties, "required": ["c"] }),
    ] {
        let schema = compile(&source, KeyOrder::Required);
        assert!(
            accepts(&schema, &format_object(&["c", "b", "a"])) && !accepts(&schema, &format_object(&["c", "a"])),
            "{source}"
        );
    }
    let union = json!({ "anyOf": [{ "properties": properties, "required": ["a", "b"] }, { "properties": { "a": {}, "d": {} } }] });
    assert!(!accepts(&compile(&union, KeyOrder::Required), &format_object(&["b", "a"])));
}

#[test]
fn undeclared_keys_may_come_anywhere() {
    let source = json!({ "properties": { "a": {}, "b": {} }, "required": ["a", "b"], "additionalProperties": true });
    let schema = compile(&source, KeyOrder::Required);
    assert!(accepts(&schema, &format_object(&["x", "y", "a", "z", "b", "w"])));
    assert!(
        [&["b", "a"][..], &["x", "a", "x", "b"], &["a", "x"]]
            .iter()
            .all(|keys| !accepts(&schema, &format_object(keys)))
    );
}

#[test]
fn nested_objects_track_their_own_keys() {
    let source =
        json!({ "type": "object", "properties": { "a": { "type": "null" }, "b": { "$ref": "#" } }, "required": ["a"] });
    let schema = compile(&source, KeyOrder::Any);
    assert_eq!(get_next_bytes(&schema, r#"{"a":null,"b":{""#), "ab");
    assert_eq!(get_next_bytes(&schema, r#"{"b":{"a":null}"#), ",");
    assert_eq!(get_next_bytes(&schema, r#"{"b":{"a":null},""#), "a");
}

#[test]
fn the_last_key_that_can_satisfy_a_negation_must_do_so() {
    let source = json!({
        "type": "object",
        "properties": { "a": { "type": "boolean" }, "b": { "type": "boolean" } },
        "not": { "additionalProperties": { "const": false } },
        "additionalProperties": false,
    });
    let texts = collect_texts(&compile(&source, KeyOrder::Any));
    assert!(texts.len() == 8 && texts.iter().all(|text| text.contains("true")), "{texts:?}");
}

/// Rules track up to 64 keys, and the guard the rest.
#[test]
fn objects_with_many_keys_have_no_duplicates_or_dead_ends() {
    for (key_count, required_count) in [(64, 0), (64, 64), (65, 0), (100, 3), (100, 100)] {
        let mut keys: Vec<_> = (0..key_count).map(|index| format!("k{index}")).collect();
        let schema = compile(&create_object_schema(&keys, &keys[..required_count]), KeyOrder::Any);
        keys.reverse();
        let get_next = |keys: &[String], rest| get_next_bytes(&schema, &format_object(keys).replace('}', rest));
        assert!(accepts(&schema, &format_object(&keys)));
        assert_eq!(get_next(&keys, ""), "}");
        assert_eq!(get_next(&keys[..key_count - 1], r#","k"#), "0");
        assert_eq!(accepts(&schema, &format_object(&keys[1..])), required_count < key_count);

        let suffix = consume_prefix(&schema, "{").unwrap().find_completion_suffix().unwrap();
        let closed: Map<_, _> = serde_json::from_slice(&[b"{", &suffix[..]].concat()).unwrap();
        assert_eq!(closed.len(), required_count);
    }
}

#[test]
fn each_of_many_keys_keeps_its_own_schema() {
    let create_property =
        |index: usize| (format!("k{index}"), json!({ "items": { "properties": { "a": { "const": index % 7 } } } }));
    let schema = compile(&json!({ "properties": (0..70).map(create_property).collect::<Value>() }), KeyOrder::Required);
    for index in 0..70 {
        assert_eq!(get_next_bytes(&schema, &format!(r#"{{"k{index}":[{{"a":"#)), (index % 7).to_string());
    }
}

#[test]
fn no_comma_follows_the_last_member_under_a_large_maximum() {
    let source = json!({ "properties": { "a": {} }, "additionalProperties": true, "maxProperties": 200 });
    let keys: Vec<_> = (0..200).map(|index| format!("k{index}")).collect();
    assert_eq!(get_next_bytes(&compile(&source, KeyOrder::Required), &format_object(&keys).replace('}', "")), "}");
}

#[test]
fn hints_follow_the_declared_order_of_the_enclosing_object() {
    let inner = json!({ "properties": { "id": {}, "kind": {}, "name": {} } });
    let source = json!({ "properties": { "name": {}, "id": {}, "list": { "items": inner } }, "required": ["id"] });
    let schema = compile(&source, KeyOrder::Any);
    let rows = [
        (r#"{""#, Some(('n', false))),
        (r#"{"name":1,""#, Some(('i', true))),
        (r#"{"list":[{""#, Some(('i', false))),
        (r#"{"list":[{"kind":1,""#, Some(('n', false))),
        (r#"{"name":1,"list":[],""#, Some(('i', true))),
        (r#"{"name":""#, None),
    ];
    for (text, expected) in rows {
        let (consumed, pushed) = text.split_at(text.len() / 2);
        let mut hint = None;
        consume_prefix(&schema, consumed)
            .unwrap()
            .with_byte_cursor(&mut |cursor| {
                assert!(pushed.bytes().all(|byte| cursor.push(byte)));
                hint = cursor.get_key_hint().map(|hint| (char::from(hint.byte), hint.is_required));
            })
            .unwrap();
        assert_eq!(hint, expected, "{text}");
    }
}
