//! The end of an output that the constraint leaves no choice about.

use serde_json::{Value, json};
use tramline::engine::FinishReason;

use crate::support::mock_backend::MockBackend;
use crate::support::{Completion, complete, try_complete};

/// Runs with and without drafts, which must agree. Returns the result without.
fn complete_output(output: &str, constraint: Value, options: Value) -> Completion {
    let [drafted, plain] = [true, false].map(|speculative| {
        let mut request =
            json!({ "prompt": "<turn>", "constraint": constraint, "speculative": speculative, "n_probs": 2 });
        request.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
        complete(&mut MockBackend::with_output(output).create_context(), request)
    });
    assert_eq!((&drafted.text, &drafted.probabilities), (&plain.text, &plain.probabilities));
    assert_eq!(plain.probabilities.len(), plain.usage.generated_tokens);
    plain
}

#[test]
fn a_forced_ending_takes_no_forward_pass() {
    let label = json!({ "enum": ["Xqzjv", "Yqzjv"] });
    for (output, constraint, expected_pass_count) in [
        ("Xqzjv", json!({ "choices": ["Xqzjv", "Yqzjv"] }), 1),
        ("Xqzjv;", json!({ "grammar": "root ::= [XY] \"qzjv;\"" }), 1),
        ("X7qzé", json!({ "regex": "[XY][0-9]qzé" }), 2),
        ("[\"Xqzjv\"]", json!({ "json_schema": { "type": "array", "items": label, "maxItems": 1 } }), 3),
    ] {
        let result = complete_output(output, constraint, json!({}));
        assert_eq!((result.text.as_str(), result.complete), (output, true));
        assert_eq!(result.usage.decode_passes, expected_pass_count, "{output}");
    }
}

#[test]
fn the_model_keeps_every_choice() {
    let spaced_strings = json!({ "type": "array", "items": { "enum": ["X}", "X }"] }, "maxItems": 1 });
    for (output, constraint, options) in [
        ("Xq", json!({ "choices": ["Xq", "Xqzjv"] }), json!({})),
        ("Xq", json!({ "grammar": "root ::= \"Xq\" \"zjv\"?" }), json!({})),
        ("X }", json!({ "regex": "X ?\\}" }), json!({})),
        ("[\"X }\"]", json!({ "json_schema": spaced_strings }), json!({})),
        ("[\"X}\"\n]", json!({ "json_schema": spaced_strings }), json!({ "json_layout": "any" })),
    ] {
        let result = complete_output(output, constraint, options);
        assert_eq!((result.text.as_str(), result.complete), (output, true));
    }
}

#[test]
fn logit_bias_may_ban_the_tokens_of_an_ending() {
    let sampling = json!({ "temperature": 0, "logit_bias": [[b'q', false]] });
    let request = json!({ "prompt": "<turn>", "constraint": { "choices": ["Xq", "Yq"] }, "sampling": sampling });
    let error = try_complete(&mut MockBackend::with_output("Xq").create_context(), request).unwrap_err();
    assert_eq!(error.code, "ERR_NO_CANDIDATE");
}

#[test]
fn limits_and_stop_strings_apply_within_a_forced_ending() {
    let constraint = json!({ "choices": ["Xqzjv", "Yqzjv"] });
    let limited = complete_output("Xqzjv", constraint.clone(), json!({ "n_predict": 3 }));
    assert_eq!((limited.text.as_str(), limited.complete), ("Xqz", false));
    assert_eq!(limited.finish_reason, Some(FinishReason::Length));
    let stopped = complete_output("Xqzjv", constraint, json!({ "stop": ["j"] }));
    assert_eq!((stopped.text.as_str(), stopped.complete), ("Xqz", false));
}
