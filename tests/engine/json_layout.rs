//! `json_layout`, with a model that wants to indent.

use std::sync::Arc;

use serde_json::{Value, json};
use tramline::engine::{Submission, parse_options};
use tramline::reply::{JsonNesting, SingleLineLayout};
use tramline::vocab::{Piece, Vocabulary};

use crate::support::mock_backend::MockBackend;
use crate::support::{complete, try_complete};

fn create_request(schema: Value) -> Value {
    json!({ "prompt": "<turn>", "constraint": { "json_schema": schema }, "n_predict": 60 })
}

/// The mock's noise depends on the prompt, and decides once the text deviates from `output`.
fn complete_under_noise(output: &str, request: &Value) -> Vec<String> {
    let mut context = MockBackend::with_output(output).create_context();
    let complete_with_seed = |seed| {
        let mut request = request.clone();
        request["prompt"] = format!("{seed}<turn>").into();
        complete(&mut context, request).text
    };
    (0..30).map(complete_with_seed).collect()
}

#[test]
fn only_the_any_layout_lets_the_model_indent() {
    let output = "{\n  \"name\": [\n    10\n  ]\n}";
    let mut request = create_request(json!({ "type": "object" }));
    for text in complete_under_noise(output, &request) {
        assert!(text.replace(' ', "").starts_with("{\"") && !text.contains(['\n', '\r', '\t']), "{text}");
    }
    request["json_layout"] = "any".into();
    assert_eq!(complete(&mut MockBackend::with_output(output).create_context(), request.clone()).text, output);
    request["json_layout"] = "pretty".into();
    let submission = json!({ "command": { "complete": request }, "is_tracked": false }).to_string();
    let error = parse_options::<Submission>(&submission).err().unwrap();
    assert!(error.to_string().contains("json_layout"), "{error}");
}

#[test]
fn a_free_string_starts_with_a_space_only_if_the_source_does() {
    let free_string = json!({ "type": "string" });
    for (output, prompt, schema, expected_start) in [
        (r#"" the end""#, "at the end", &free_string, r#""the"#),
        (r#"" the end""#, "at\n the end", &free_string, r#"" the end""#),
        (r#"" the end""#, "", &json!({ "enum": [" the end", "the"] }), r#"" the end""#),
        (r#""a\" the end""#, "", &free_string, r#""a\" the end""#),
    ] {
        let mut request = create_request(schema.clone());
        request["prompt"] = format!("{prompt}<turn>").into();
        let text = complete(&mut MockBackend::with_output(output).create_context(), request).text;
        assert!(text.starts_with(expected_start), "{text}");
    }
}

#[test]
fn a_line_break_after_an_opening_bracket_does_not_become_an_empty_container() {
    let request = create_request(json!({ "type": "array", "items": { "const": 1 } }));
    for text in complete_under_noise("[\n1]", &request) {
        // The token after the bracket is neither `]` nor a space, which `]` could follow.
        assert!(text.starts_with("[1"), "{text}");
    }
    let member = json!({ "type": "object", "properties": { "a": { "const": 1 } } });
    let request = create_request(json!({ "type": "array", "items": member }));
    for text in complete_under_noise("[{\n\"a\":1}]", &request) {
        assert!(text.replace(' ', "").starts_with("[{\"a\""), "{text}");
    }
}

#[test]
fn an_item_without_its_quotes_does_not_become_an_empty_array() {
    let request = create_request(json!({ "type": "array", "items": { "enum": ["name"] } }));
    for text in complete_under_noise("[name]", &request) {
        assert!(text.starts_with("[\"") || text.starts_with("[ \""), "{text}");
    }
    assert!(complete_under_noise("[]", &request).iter().all(|text| text == "[]"));
}

#[test]
fn a_line_break_after_a_value_does_not_become_another_item_or_digit() {
    let request = create_request(json!({ "type": "array", "items": { "type": "integer" } }));
    for text in complete_under_noise("[1, 2\n]", &request) {
        assert_eq!(text.replace(' ', ""), "[1,2]");
    }
}

#[test]
fn a_token_that_ends_in_a_line_break_is_replaced_by_its_prefix() {
    // `0\n` is one token.
    let request = create_request(json!({ "type": "array", "items": { "type": "integer" } }));
    for text in complete_under_noise("[10\n]", &request) {
        assert!(text.starts_with("[10") && !text.contains('\n'), "{text}");
    }
}

#[test]
fn a_bare_brace_takes_the_quote_only_where_it_cannot_start_an_empty_object_or_be_text() {
    let pieces = ["{", "{\"", "{}", "{\n", "<end>"].map(|text| Piece::Text(text.into()));
    let vocabulary = Arc::new(Vocabulary::new(pieces.into(), &[4]));
    let layout = SingleLineLayout::new(vocabulary.clone());
    let adjust_after = |text: &str, allowed: &[u32]| {
        let (mut logits, mut mask) = ([3.0, 1.0, 2.0, 4.0, 0.0], vocabulary.trie().alloc_token_set());
        allowed.iter().for_each(|&token| mask.allow_token(token));
        layout.adjust_logits(&mut logits, &mask, JsonNesting::default().step_text(text.as_bytes()), &[]);
        [logits[0], logits[1]]
    };
    assert_eq!(adjust_after("", &[0, 1, 2, 3]), [1.0, 4.0]);
    assert_eq!(adjust_after("[", &[0, 1, 3]), [1.0, 4.0]);
    assert_eq!(adjust_after("[", &[0, 1, 2, 3]), [4.0, 1.0]);
    assert_eq!(adjust_after("[\"", &[0, 1]), [3.0, 1.0]);
}

#[test]
fn a_colon_is_followed_by_a_space_except_in_a_string() {
    let pieces = ["\":", "\":[", "1", " ", "<end>"].map(|text| Piece::Text(text.into()));
    let vocabulary = Arc::new(Vocabulary::new(pieces.into(), &[4]));
    let layout = SingleLineLayout::new(vocabulary.clone());
    let adjust_after = |text: &str, history: &[u32], allowed: &[u32]| {
        let (mut logits, mut mask) = ([1.0, 2.0, 4.0, 3.0, 0.0], vocabulary.trie().alloc_token_set());
        allowed.iter().for_each(|&token| mask.allow_token(token));
        layout.adjust_logits(&mut logits, &mask, JsonNesting::default().step_text(text.as_bytes()), history);
        logits
    };
    assert_eq!(adjust_after("{\"a", &[], &[0, 1])[..2], [2.0, f32::NEG_INFINITY]);
    assert_eq!(adjust_after("{", &[], &[0, 1])[..2], [1.0, 2.0]);
    assert_eq!(adjust_after("{\"a\":", &[0], &[2, 3])[2..4], [f32::NEG_INFINITY, 3.0]);
    assert_eq!(adjust_after("{\":", &[0], &[2, 3])[2..4], [4.0, 3.0]);
    // A grammar without whitespace keeps its only token.
    assert_eq!(adjust_after("{\"a\":", &[0], &[2])[2], 4.0);
}

#[test]
fn single_line_text_is_unchanged() {
    let output = r#"{"name": "a {\n", "age": [1,2, {}], "the": { "x": [] }}"#;
    let mut context = MockBackend::with_output(output).create_context();
    assert_eq!(complete(&mut context, create_request(json!({}))).text, output);
}

#[test]
fn compact_examples_keep_their_layout() {
    let output = r#"{"age":1}"#;
    let complete_after = |key: &str, value: Value| {
        let mut request = json!({ key: value, "constraint": { "json_schema": { "type": "object" } }, "n_predict": 30 });
        request["chat"] = json!({ "schema_in_prompt": false });
        complete(&mut MockBackend::with_output(output).create_context(), request).text
    };
    let create_chat = |role| json!([{ "role": "user", "content": "a" }, { "role": role, "content": output }, { "role": "user", "content": "b" }]);
    assert_eq!(complete_after("messages", create_chat("assistant")), output);
    assert_eq!(complete_after("prompt", format!("{output}\n{output}<turn>").into()), output);
    assert!(complete_after("messages", create_chat("user")).starts_with(r#"{"age": "#));
    assert!(complete_after("prompt", format!("{output}<turn>").into()).starts_with(r#"{"age": "#));
}

#[test]
fn an_indented_prefill_keeps_its_layout_unless_the_option_is_set() {
    let (prefill, rest) = ("[\n  1,", "\n  2\n]");
    let mut context = MockBackend::with_output([prefill, rest].concat()).create_context();
    let mut request = create_request(json!({ "type": "array", "items": { "type": "integer" } }));
    (request["prompt"], request["prefill_text"]) = (format!("<turn>{prefill}").into(), prefill.into());
    assert_eq!(complete(&mut context, request.clone()).text, rest);
    request["json_layout"] = "single_line".into();
    assert!(!try_complete(&mut context, request).unwrap().text.contains('\n'));
}

#[test]
fn thinking_keeps_its_line_breaks_and_drafts_do_not_change_the_answer() {
    let template = "{{ messages[0].content }}<turn><think>{{ '\n' }}";
    let backend = MockBackend::with_output("<think>\n[\na {\n</think>\n\n[1, 2\n]");
    let mut context = backend.create_context();
    // The second request with drafts predicts the whole reply from the first.
    for speculative in [false, true, true] {
        let request = json!({
            "messages": [{ "role": "user", "content": "go" }],
            "chat": { "chat_template": template },
            "constraint": { "json_schema": { "type": "array" } },
            "speculative": speculative,
            "n_predict": 60,
        });
        let result = complete(&mut context, request);
        assert_eq!((result.reasoning.as_str(), result.content.replace(' ', "").as_str()), ("[\na {", "[1,2]"));
    }
}
