//! Backtracking out of a guard's dead ends, and forced suffixes that are searched for at intervals.

use serde_json::{Value, json};

use crate::support::mock_backend::{MockBackend, StateKind};
use crate::support::{complete, try_complete};

fn create_request(pattern: &str, options: Value) -> Value {
    let properties = json!({ "name": { "type": "string" }, "code": { "type": "string", "pattern": pattern } });
    let schema = json!({ "type": "object", "properties": properties, "required": ["name", "code"] });
    let mut request =
        json!({ "prompt": "write\n", "constraint": { "json_schema": schema }, "n_predict": 200, "json_layout": "any" });
    request.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
    request
}

#[test]
fn backtracking_gives_one_valid_output_for_every_kind_of_state_stream_and_draft() {
    let mut results = Vec::new();
    for state_kind in StateKind::ALL {
        let backend = MockBackend::with_output(r#"{"name":"the tide","code":"ab-ab"}"#).with_state_kind(state_kind);
        for (stream, speculative) in [(true, true), (true, false), (false, true), (false, false)] {
            let options = json!({ "stream": stream, "speculative": speculative, "n_probs": 1 });
            let result = complete(&mut backend.create_context(), create_request(r"^([ab])([ab])-\2\1$", options));
            assert!(result.json && result.text.starts_with(r#"{"name":"the tide","code":"ab-ba""#), "{}", result.text);
            assert_eq!(String::from_iter(result.probabilities.iter().map(|entry| &entry.text[..])), result.text);
            assert_eq!(result.usage.generated_tokens, result.probabilities.len());
            results.push(result.text);
        }
    }
    assert!(results.iter().all(|text| *text == results[0]), "{results:?}");
}

#[test]
fn a_dead_end_beyond_the_backtracking_distance_is_an_error() {
    let output = format!(r#"{{"name":"","code":"{}-b{}"}}"#, "a".repeat(30), "a".repeat(29));
    let backend = MockBackend::with_output(output);
    let request = create_request(r"^([ab]{30})-\1$", json!({ "speculative": false }));
    assert_eq!(try_complete(&mut backend.create_context(), request).unwrap_err().code, "ERR_CONSTRAINT_DEAD_END");
    let pass_count = backend.passes.lock().unwrap().len();
    assert!(pass_count < 400, "{pass_count}");
}

#[test]
fn a_stop_string_in_withheld_tokens_ends_the_output() {
    let backend = MockBackend::with_output(r#"{"name":"","code":"ab-ba"}"#);
    let result = complete(&mut backend.create_context(), create_request(r"^(.)(.)-\2\1$", json!({ "stop": ["-"] })));
    assert_eq!((&result.text[..], result.complete), (r#"{"name":"","code":"ab"#, false));
}

#[test]
fn a_long_forced_suffix_starts_at_the_last_possible_token() {
    let properties = json!({ "first": { "type": "string" }, "second": { "type": "string", "minLength": 300 } });
    let schema = json!({ "type": "object", "properties": properties, "required": ["first", "second"] });
    let backend = MockBackend::with_output(format!(r#"{{"first":"{}"#, "x".repeat(200)));
    for n_predict in 400..420 {
        let constraint = json!({ "json_schema": schema });
        let request = json!({ "prompt": "write\n", "constraint": constraint, "n_predict": n_predict, "on_limit": "close", "json_layout": "any" });
        let result = complete(&mut backend.create_context(), request);
        assert!(result.json, "{}", result.text);
        assert_eq!(result.usage.generated_tokens, n_predict);
    }
}

#[test]
fn a_forced_suffix_reaches_the_minimum_length_of_a_pattern() {
    for keywords in [json!({ "format": "regex" }), json!({ "format": "uri" }), json!({ "pattern": r"(?<=\$)\d+" })] {
        let schema = json!({ "type": "string", "minLength": 100, "allOf": [keywords] });
        let backend = MockBackend::with_output(format!("\"a:((b{}", "c".repeat(500)));
        let constraint = json!({ "json_schema": schema });
        let request = json!({ "prompt": "write\n", "constraint": constraint, "n_predict": 130, "on_limit": "close" });
        assert!(complete(&mut backend.create_context(), request).json, "{schema}");
    }
}

#[test]
fn a_forced_suffix_completes_many_unique_items() {
    for item_type in ["string", "integer"] {
        let schema = json!({ "type": "array", "items": { "type": item_type }, "minItems": 200, "uniqueItems": true });
        let output = if item_type == "string" { format!("[\"{}", "x".repeat(2000)) } else { "[1, 2, 3".into() };
        let constraint = json!({ "json_schema": schema });
        let request = json!({ "prompt": "write\n", "constraint": constraint, "n_predict": 1800, "on_limit": "close" });
        assert!(complete(&mut MockBackend::with_output(output).create_context(), request).json);
    }
}
