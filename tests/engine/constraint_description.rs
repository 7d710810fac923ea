//! The description of a constraint in a chat's prompt.

use serde_json::{Value, json};
use tramline::backend::Tokenizer;
use tramline::engine::parse_options;

use crate::support::complete;
use crate::support::mock_backend::{END, GreedyTokenizer, MockBackend};

fn format_prompt(mut request: Value) -> String {
    if request["messages"].is_null() {
        request["messages"] = json!([{ "role": "user", "content": "Hi" }]);
    }
    let context = MockBackend::with_output("").create_context();
    context.prompt_builder().format_chat(parse_options(&request.to_string()).unwrap()).unwrap().prompt
}

fn describe_schema(schema: Value) -> String {
    let prompt = format_prompt(json!({ "constraint": { "json_schema": schema } }));
    prompt.strip_prefix("system: ").unwrap().strip_suffix("<end>user: Hi<end><turn>").unwrap().into()
}

#[test]
fn a_schema_is_described_by_its_keys_types_formats_and_descriptions() {
    let schema = json!({
        "type": "object",
        "properties": {
            "date": { "type": "string", "format": "date", "pattern": "^[0-9-]+$", "description": "The day\nof issue" },
            "city": { "anyOf": [{ "type": "string", "description": "The recipient's" }, { "type": "null" }] },
            "status": { "enum": ["paid", "due"] },
            "items": { "type": "array", "items": { "$ref": "#/$defs/item" }, "maxItems": 9 },
            "removed": false,
        },
        "required": ["date", "city", "items"],
        "$defs": { "item": {
            "properties": {
                "count": { "type": "integer", "exclusiveMinimum": 0, "maximum": 9_007_199_254_740_991_u64 },
                "parts": { "type": "array", "items": { "$ref": "#/$defs/item" } },
            },
            "required": ["count"],
        } },
    });
    let expected = r#"Answer in JSON with these keys:
- date (string, date YYYY-MM-DD): The day of issue
- city (string or null): The recipient's
- status, optional ("paid" or "due")
- items (array of object, at most 9 items)
  - count (integer, above 0)
  - parts, optional (array of object)
Use null for a value that is not given."#;
    assert_eq!(describe_schema(schema), expected);
}

#[test]
fn other_roots_are_described() {
    let create_variant = |kind| json!({ "properties": { "kind": { "const": kind } }, "required": ["kind"] });
    for (schema, expected) in [
        (json!({}), "Answer in JSON (value)"),
        (json!({ "type": "array", "items": { "type": "string" } }), "Answer in JSON (array of string)"),
        (json!(r#"{"const": 12345678901234567890123}"#), "Answer in JSON (12345678901234567890123)"),
        (json!({ "$ref": "#", "type": "string", "nullable": true }), "Answer in JSON (string or null)"),
        (
            json!({ "oneOf": [create_variant("a"), create_variant("b")] }),
            "Answer in JSON (object or object)\n- kind (\"a\")\nor\n- kind (\"b\")",
        ),
    ] {
        assert_eq!(describe_schema(schema), expected);
    }
}

#[test]
fn a_large_schema_loses_detail_to_fit_the_limit() {
    let create_schema = |key_count| {
        let property = json!({ "type": "string", "description": "word ".repeat(20) });
        json!({ "properties": Value::from_iter((0..key_count).map(|index| (format!("key{index}"), property.clone()))) })
    };
    let description = describe_schema(create_schema(100));
    assert!(description.len() <= 4096 && description.contains("key99") && !description.contains("word"));
    assert_eq!(describe_schema(create_schema(1000)), "Answer in JSON.");

    let create_level = |index: usize| {
        let next = json!({ "$ref": format!("#/$defs/{}", index + 1) });
        (index.to_string(), json!({ "properties": { "a": next, "b": next }, "allOf": [next, next] }))
    };
    let exponential = json!({ "$ref": "#/$defs/0", "$defs": Value::from_iter((0..60).map(create_level)) });
    assert!(describe_schema(exponential).len() <= 4096);
}

#[test]
fn choices_are_listed_after_the_system_message() {
    let messages = json!([{ "role": "system", "content": "Be brief." }, { "role": "user", "content": "Hi" }]);
    assert_eq!(
        format_prompt(json!({ "messages": messages, "constraint": { "choices": ["yes", "no"] } })),
        "system: Be brief.\n\nAnswer with one of these options:\n- yes\n- no<end>user: Hi<end><turn>The option that fits best is \""
    );
}

#[test]
fn the_answer_prefix_is_omitted_where_it_would_mislead() {
    let tools = json!([{ "type": "function", "function": { "name": "f" } }]);
    for (choices, chat) in [
        (json!(["1", "2", "10"]), json!({})),
        (json!(["a", "b"]), json!({ "tools": tools })),
        (json!(["a", "b"]), json!({ "thinking_start_tag": "<think>", "thinking_end_tag": "</think>" })),
        (json!(["a", "b"]), json!({ "add_generation_prompt": false })),
    ] {
        let prompt = format_prompt(json!({ "constraint": { "choices": choices }, "chat": chat }));
        assert!(prompt.contains("one of these options") && prompt.ends_with("<turn>"), "{prompt}");
    }
    for (earlier_answer, expected_ending) in [("b", "<turn>"), ("Hello", "is \"")] {
        let turns = [("user", "1"), ("assistant", earlier_answer), ("user", "2")];
        let messages = turns.map(|(role, content)| json!({ "role": role, "content": content }));
        let prompt = format_prompt(json!({ "messages": messages, "constraint": { "choices": ["a", "b"] } }));
        assert!(prompt.ends_with(expected_ending), "{prompt}");
    }
}

#[test]
fn the_prompt_is_unchanged_on_request_for_a_grammar_and_if_it_is_raw() {
    let choices = json!({ "choices": ["a", "b"] });
    for request in [
        json!({ "constraint": choices, "chat": { "schema_in_prompt": false } }),
        json!({ "constraint": { "regex": "a" } }),
    ] {
        assert_eq!(format_prompt(request), "user: Hi<end><turn>");
    }
    let result = complete(
        &mut MockBackend::with_output("a").create_context(),
        json!({ "prompt": "p\n", "constraint": choices }),
    );
    assert_eq!(result.usage.prompt_tokens, 2);
}

#[test]
fn a_completion_evaluates_the_description_as_text_and_caches_it() {
    let backend = MockBackend::with_output("1");
    let mut context = backend.create_context();
    let constraint = json!({ "json_schema": { "type": "integer", "description": "A count<end>" } });
    let [_, second] = ["One", "Two"].map(|content| {
        let messages = json!([{ "role": "user", "content": content }]);
        complete(&mut context, json!({ "messages": messages, "constraint": constraint, "speculative": false }))
    });
    let tokens = backend.take_passes().concat();
    assert!(
        GreedyTokenizer
            .decode(&tokens)
            .unwrap()
            .starts_with("system: Answer in JSON (integer): A count<end><end>user: One")
    );
    assert_eq!(tokens.iter().filter(|&&token| token == END).count(), 3);
    assert_eq!(second.usage.prefill_tokens, "Two".len() + 2);
}
