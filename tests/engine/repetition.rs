//! Constrained outputs that repeat themselves.

use serde_json::{Value, json};
use tramline::engine::FinishReason;

use crate::support::mock_backend::MockBackend;
use crate::support::{Completion, complete};

fn create_array(item: &str, count: usize) -> String {
    format!("[{}]", vec![item; count].join(", "))
}

/// Runs with and without drafts, which must agree.
fn complete_output(output: &str, prompt: &str, constraint: Value, options: Value) -> Completion {
    let mut backend = MockBackend::with_output(output);
    backend.capabilities.context_size = 8192;
    let [drafted, plain] = [true, false].map(|speculative| {
        let prompt = format!("{prompt}<turn>");
        let mut request = json!({ "prompt": prompt, "constraint": constraint, "speculative": speculative });
        request.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
        complete(&mut backend.create_context(), request)
    });
    assert_eq!((&drafted.text, drafted.finish_reason), (&plain.text, plain.finish_reason));
    plain
}

#[test]
fn a_loop_ends_early_and_incomplete() {
    let url = format!("\"http://example.com/{}\"", "visit/".repeat(500));
    let rows = create_array(r#"{"name": "Ada Lovelace", "age": 36}"#, 100);
    for (output, constraint) in [
        (url.as_str(), json!({ "json_schema": { "type": "string", "format": "uri" } })),
        (&rows, json!({ "json_schema": { "type": "array", "minItems": 2, "maxItems": 100_000 } })),
        (&"a".repeat(3000), json!({ "regex": "[a-z]+" })),
        (&"ab ".repeat(1000), json!({ "grammar": "root ::= ([a-z]+ \" \")+" })),
    ] {
        let result = complete_output(output, "Go", constraint, json!({}));
        assert_eq!((result.finish_reason, result.complete), (Some(FinishReason::Repetition), false), "{output:.40}");
        assert!(output.starts_with(&result.text) && result.usage.generated_tokens < 400, "{output:.40}");
    }
}

#[test]
fn on_limit_close_completes_a_loop() {
    let constraint = json!({ "json_schema": { "type": "array" } });
    let result = complete_output(&create_array("7", 2000), "Go", constraint, json!({ "on_limit": "close" }));
    assert_eq!((result.finish_reason, result.complete, result.json), (Some(FinishReason::Repetition), true, true));
    assert!(result.usage.generated_tokens < 400);
}

#[test]
fn repetition_continues_if_the_constraint_requires_or_bounds_it() {
    for (output, constraint) in [
        (create_array("0", 900), json!({ "json_schema": { "type": "array", "minItems": 900 } })),
        (create_array("0", 300), json!({ "json_schema": { "type": "array", "maxItems": 300 } })),
        ("ab".repeat(1400), json!({ "grammar": "root ::= (\"ab\"){1400}" })),
        ("a".repeat(2800), json!({ "regex": "[ab]{2800,}" })),
    ] {
        let result = complete_output(&output, "Go", constraint, json!({}));
        assert_eq!((&result.text, result.complete), (&output, true));
    }
}

#[test]
fn repetition_continues_if_the_prompt_accounts_for_it() {
    let reviews: String = (2000..2100).map(|id| format!("Review {id} is good. ")).collect();
    for (output, prompt) in [
        (create_array("0", 200), "Write 200 zeros.".to_owned()),
        (create_array(r#"{"status": "ok"}"#, 60), "OK,".repeat(60)),
        (create_array("true", 100), reviews),
    ] {
        let result = complete_output(&output, &prompt, json!({ "json_schema": { "type": "array" } }), json!({}));
        assert_eq!((&result.text, result.complete), (&output, true));
    }
}

#[test]
fn detection_is_off_without_a_constraint_or_on_request() {
    let output = "a".repeat(600);
    for (constraint, options) in
        [(json!({}), json!({})), (json!({ "regex": "a+" }), json!({ "stop_on_repetition": false }))]
    {
        assert_eq!(complete_output(&output, "Go", constraint, options).text, output);
    }
}
