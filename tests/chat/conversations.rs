//! How conversations are validated and adapted to a template.

use serde_json::{Value, json};
use tramline::chat::ChatError;
use tramline::error::ErrorCode;

use crate::rendering::{CHATML, create_messages, create_user_messages, render, try_render};

const ALTERNATING: &str = include_str!("templates/alternating.jinja");
const BRACKETS: &str = include_str!("templates/brackets.jinja");
const CALLS_WITHOUT_TEXT: &str = include_str!("templates/calls_without_text.jinja");
const CHANNELS: &str = include_str!("templates/channels.jinja");
const THINKING: &str = include_str!("templates/thinking.jinja");
const ROLES: &str = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}";

fn render_plain(source: &str, messages: Value) -> String {
    render(source, messages, json!({})).replace(['«', '»'], "")
}

fn create_call(id: &str, city: &str) -> Value {
    json!({ "id": id, "type": "function", "function": { "name": "f", "arguments": json!({ "k": city }).to_string() } })
}

/// Two calls with text and reasoning, whose results are in the other order.
fn create_tool_loop() -> Value {
    let calls = [create_call("call_1", "Hull"), create_call("call_2", "Oban")];
    json!([
        { "role": "user", "content": "Tides?" },
        { "role": "assistant", "content": "Wait.", "reasoning_content": "Plan.", "tool_calls": calls },
        { "role": "tool", "tool_call_id": "call_2", "content": "low" },
        { "role": "tool", "tool_call_id": "call_1", "content": "high" },
    ])
}

#[test]
fn a_conversation_that_the_template_supports_is_unchanged() {
    let turns = [("assistant", "a"), ("developer", "b"), ("user", "c"), ("user", ""), ("system", "d")];
    assert_eq!(render_plain(ROLES, create_messages(&turns)), "assistant:a;system:b;user:c;user:;system:d;");
}

#[test]
fn unsupported_system_messages_keep_their_position() {
    let turns =
        [("system", "a"), ("developer", "b"), ("user", "c"), ("assistant", "d"), ("system", "e"), ("user", "f")];
    assert_eq!(
        render_plain(THINKING, create_messages(&turns)),
        "<|open|>system a\n\nb<|close|><|open|>user c<|close|><|open|>assistant d<|close|><|open|>user e\n\nf<|close|><|open|>assistant "
    );
}

#[test]
fn roles_are_made_to_alternate() {
    let turns = [("assistant", "a"), ("assistant", "b"), ("user", "c"), ("user", "d")];
    assert_eq!(
        render_plain(ALTERNATING, create_messages(&turns)),
        "<|user|><|close|><|assistant|>a\n\nb<|close|><|user|>c\n\nd<|close|><|assistant|>"
    );
}

#[test]
fn reasoning_is_rendered_in_the_field_of_the_template() {
    assert_eq!(
        render_plain(BRACKETS, create_tool_loop()),
        "[USER]Tides?[BOT][THINK]Plan.[/THINK]Wait.[TOOL_CALLS]f[ARGS]{\"k\": \"Hull\"}[TOOL_CALLS]f[ARGS]{\"k\": \"Oban\"}\
        [RESULT]high[/RESULT][RESULT]low[/RESULT][BOT]"
    );
    let prompt = render_plain(CHANNELS, create_tool_loop());
    let parts = ["analysis<|message|>Plan.\n\nWait.<|end|>", "Hull", "high", "Oban", "low"]
        .map(|part| prompt.find(part).unwrap());
    assert!(parts.is_sorted(), "{prompt}");
}

#[test]
fn text_beside_calls_gets_its_own_message_where_the_template_omits_it() {
    let prompt = render_plain(CALLS_WITHOUT_TEXT, create_tool_loop());
    assert!(prompt.contains("<|assistant|>Plan.\n\nWait.<|assistant|><function=f>"), "{prompt}");
}

#[test]
fn past_arguments_keep_their_digits_and_their_invalid_text() {
    let cases = [
        (
            "{\"a\": 18446744073709551615, \"b\": -123456789012345678901234567890}",
            "18446744073709551615, \"b\": \"-123456789012345678901234567890\"}",
        ),
        ("{\"a\": [0.5", "{\"arguments\": \"{\\\"a\\\": [0.5\"}"),
    ];
    for (arguments, expected) in cases {
        let messages = json!([{ "role": "assistant", "function_call": { "name": "f", "arguments": arguments } }]);
        let prompt = render_plain(BRACKETS, messages);
        assert!(prompt.contains(expected), "{prompt}");
    }
}

#[test]
fn text_parts_are_joined_by_line_breaks() {
    let parts = json!([{ "type": "text", "text": "a" }, { "type": "text", "text": "b" }]);
    assert_eq!(render_plain(ROLES, create_user_messages(parts)), "user:a\nb;");
}

#[test]
fn a_template_that_requires_fields_of_a_part_or_kwargs_gets_them() {
    let source = "{{ 'to ' + messages[0].content[0].language + ': ' + messages[0].content[0].text }}";
    assert_eq!(
        render_plain(source, create_user_messages(json!([{ "type": "text", "text": "a", "language": "cy" }]))),
        "to cy: a"
    );
    let options = json!({ "chat_template_kwargs": { "day": "1" } });
    let messages = create_messages(&[("system", "a"), ("user", "b")]);
    assert_eq!(render(&format!("{{{{ 'day ' + day }}}};{ROLES}"), messages, options), "day 1;system:a;user:b;");
}

#[test]
fn a_message_that_the_template_omits_is_an_error() {
    let messages = create_messages(&[("user", "first"), ("assistant", "second"), ("user", "third")]);
    let error = try_render("{{ messages[-1].content }}", messages, json!({})).unwrap_err();
    assert_eq!((error.code(), error), ("ERR_CHAT_TEMPLATE", ChatError::OmittedText { index: 0, part: "content" }));
}

#[test]
fn a_template_that_rejects_the_tools_is_not_retried_without_them() {
    let source = format!(
        "{{% if tools and tools | length > 1 %}}{{{{ raise_exception('one tool only') }}}}{{% endif %}}{THINKING}"
    );
    let tools = ["f", "g"].map(|name| json!({ "type": "function", "function": { "name": name } }));
    let error = try_render(&source, create_user_messages("a"), json!({ "tools": tools })).unwrap_err();
    assert!(error.code() == "ERR_CHAT_TEMPLATE" && error.to_string().contains("one tool only"), "{error}");
}

#[test]
fn a_schema_that_the_template_cannot_translate_is_described_in_the_system_message() {
    let parameters = json!({ "properties": { "k": { "anyOf": [{ "const": 1 }, { "const": 2 }] } } });
    let tools = json!([{ "type": "function", "function": { "name": "f", "parameters": parameters } }]);
    assert!(render(CHANNELS, create_user_messages("a"), json!({ "tools": tools })).contains("\"anyOf\""));
}

#[test]
fn invalid_messages_are_rejected_with_their_index() {
    let cases = [
        (json!([]), "messages is empty"),
        (json!([{ "role": "user", "content": "" }, "hi"]), "messages[1] must be an object"),
        (json!([{ "role": "user", "text": "hi" }]), "messages[0] must have content"),
        (create_messages(&[("User", "hi")]), "messages[0] has the unknown role \"User\""),
        (json!([{ "role": "user", "content": "", "tool_calls": [create_call("a", "b")] }]), "must be 'assistant'"),
        (json!([{ "role": "assistant", "tool_calls": [{}] }]), "messages[0] has a tool call"),
        (json!([{ "role": "assistant", "tool_calls": {} }]), "a list"),
        (json!([{ "role": "assistant", "audio": { "id": "a" } }]), "type audio"),
        (create_user_messages(json!([{ "type": "text" }])), "messages[0] has a part"),
        (create_user_messages(json!([{ "type": "image_url", "image_url": {} }])), "an image part that is not"),
        (create_user_messages(json!([{ "type": "input_audio" }])), "type input_audio"),
        (json!([{ "role": "system", "content": [{ "type": "image_url", "image_url": "a" }] }]), "type image_url"),
    ];
    for (messages, expected) in cases {
        let error = try_render(CHATML, messages, json!({})).unwrap_err();
        assert_eq!(error.code(), "ERR_INVALID_OPTION");
        assert!(error.to_string().contains(expected), "{error}");
    }
    let options = json!({ "chat_template_kwargs": { "messages": [] } });
    assert_eq!(try_render(CHATML, create_user_messages("hi"), options), Err(ChatError::MessagesInKwargs));
}
