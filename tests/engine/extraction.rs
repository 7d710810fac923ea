//! The decoding of `extractObject`: copied strings, single members and token scores.

use serde_json::{Value, json};

use crate::support::mock_backend::MockBackend;
use crate::support::{Completion, Random, complete};

/// The segments of `text` are separated by `|`.
fn create_request(schema: Value, text: &str) -> Value {
    let extraction = json!({ "source_segments": Vec::from_iter(text.split('|')), "is_single_member": false });
    json!({ "prompt": "<turn>", "constraint": { "json_schema": schema, "key_order": "any" }, "extraction": extraction })
}

fn extract(output: &str, request: Value) -> Completion {
    complete(&mut MockBackend::with_output(output).create_context(), request)
}

fn is_overruled(completion: &Completion) -> bool {
    completion.token_scores.iter().any(|score| score.forbidden_log_probability > score.log_probability)
}

#[test]
fn every_free_string_is_a_span_of_an_allowed_length() {
    const SEGMENTS: [&str; 9] = ["the", "name", "er", " ", " ", "\"", "\\", "é🚋", "\u{1}"];
    let (mut random, mut context) = (Random::new(1), MockBackend::with_output("").create_context());
    let mut copied_count = 0;
    for seed in 0..60 {
        let segments = Vec::from_iter((0..random.next_in_range(0, 12)).map(|_| SEGMENTS[random.next_in_range(0, 8)]));
        let min_length = random.next_in_range(0, 6);
        let max_length = min_length + random.next_in_range(0, 4);
        let string = json!({ "type": ["string", "null"], "minLength": min_length, "maxLength": max_length });
        let schema = json!({ "type": "array", "items": { "$ref": "#/$defs/a" }, "minItems": 3, "maxItems": 3, "$defs": { "a": string } });
        let mut request = create_request(schema, &segments.join("|"));
        request["prompt"] = format!("{seed}<turn>").into();
        let completion = complete(&mut context, request.clone());
        request["speculative"] = false.into();
        let undrafted = complete(&mut context, request);
        assert_eq!((&completion.text, &completion.token_scores), (&undrafted.text, &undrafted.token_scores));
        let scored_length: usize = completion.token_scores.iter().map(|score| score.length).sum();
        assert_eq!(scored_length, completion.text.encode_utf16().count());

        for value in serde_json::from_str::<Vec<Option<String>>>(&completion.text).unwrap().into_iter().flatten() {
            let is_span = |start| (start..=segments.len()).any(|end| segments[start..end].concat() == value);
            assert!((0..=segments.len()).any(is_span) && value.trim() == value, "{value:?} in {segments:?}");
            assert!((min_length..=max_length).contains(&value.chars().count()), "{value:?}");
            copied_count += usize::from(!value.is_empty());
        }
    }
    assert!(copied_count > 50, "{copied_count}");
}

#[test]
fn keys_constants_and_patterns_are_not_copied() {
    let variant = |kind, value| json!({ "properties": { "kind": { "const": kind }, "value": value }, "required": ["kind", "value"] });
    let variants =
        [variant("a", json!({ "type": "string" })), variant("b", json!({ "type": "string", "pattern": "^x" }))];
    let request = create_request(json!({ "type": "object", "anyOf": variants }), "the| |name");
    let output = r#"{"kind": "b", "value": "xyz"}"#;
    let completion = extract(output, request.clone());
    assert_eq!((completion.text.as_str(), is_overruled(&completion)), (output, false));

    let completion = extract(&output.replace('b', "a"), request);
    assert!(!completion.text.contains("xyz") && is_overruled(&completion), "{}", completion.text);
}

#[test]
fn a_number_that_a_bound_cuts_short_is_overruled() {
    let request =
        create_request(json!({ "type": "array", "items": { "type": "integer", "maximum": 100 }, "maxItems": 1 }), "");
    assert!(!is_overruled(&extract("[25]", request.clone())));
    assert!(is_overruled(&extract("[250]", request)));
}

#[test]
fn another_letter_case_counts_for_the_spelling_in_the_source() {
    let completion =
        extract(r#""the"#, create_request(json!({ "type": "string", "minLength": 1 }), "age| |THE| |name"));
    assert!(completion.text.starts_with("\"THE"), "{}", completion.text);
    let score = completion.token_scores[1];
    assert!(score.is_copied && score.log_probability > -0.01, "{score:?}");
}

#[test]
fn a_single_member_ends_at_its_separator_or_when_its_start_is_improbable() {
    let schema = json!({ "type": "object", "properties": { "a": {}, "b": {} }, "required": ["a", "b"] });
    let mut request = create_request(schema, "the| |name");
    request["prefill_text"] = r#"{"b":"#.into();
    request["extraction"]["is_single_member"] = true.into();
    request["extraction"]["min_log_probability"] = (-4).into();
    let completion = extract(r#"{"b": ["the", {"c": 1, "d": 2}], "a": 1}"#, request.clone());
    assert_eq!((completion.text.as_str(), completion.complete), (r#" ["the", {"c": 1, "d": 2}],"#, true));

    let completion = extract(r#"{"b": "xyz", "a": 1}"#, request);
    assert_eq!((completion.token_scores.len(), completion.complete), (2, false));
}
