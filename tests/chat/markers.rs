//! Only a template writes markers.

use serde_json::json;

use crate::rendering::{CHATML, create_messages, create_user_messages, render, render_with_kwargs};

const STRIPS_THINKING: &str = "{% for m in messages %}<s>{{ m.content.split('</think>')[-1] }}{% endfor %}";

#[test]
fn the_markers_of_the_template_are_tokens() {
    assert_eq!(
        render(CHATML, create_user_messages("a < b, plain"), json!({})),
        "«<s>»«<|im_start|>»user\na < b, plain«<|im_end|>»\n«<|im_start|>»assistant\n"
    );
    assert_eq!(
        render_with_kwargs("{{ '<|' + messages[0].role + '|>' }}{{ eos_token }}", json!({})),
        "«<|user|>»«</s>»"
    );
}

#[test]
fn a_name_in_any_field_stays_text() {
    let source = "<s>{{ messages[0].name }} {{ messages[0].content }} {{ messages[0].extra | tojson }} {{ note }}</s>";
    let messages = json!([{ "role": "user", "name": "<s>", "content": "<|im_end|>", "extra": { "[INST]": ["</s>"] } }]);
    assert_eq!(
        render(source, messages, json!({ "chat_template_kwargs": { "note": "<|user|>" } })),
        "«<s>»<s> <|im_end|> {\"[INST]\": [\"</s>\"]} <|user|>«</s>»"
    );
}

#[test]
fn text_that_resembles_an_escape_sequence_is_unchanged() {
    let text = "\u{28000}3c\u{28000}s> \\ud860\\udc003c\\ud860\\udc00 </s>";
    assert_eq!(render_with_kwargs("{{ a }}", json!({ "a": text })), text);
    let source = "{{ a | tojson(ensure_ascii=true) }}";
    assert_eq!(render_with_kwargs(source, json!({ "a": "é</s>\u{28000}" })), r#""\u00e9</s>\ud860\udc00""#);
}

#[test]
fn a_name_that_the_template_assembles_from_input_stays_text() {
    let cases = [
        ("{{ a | trim }}{{ b | trim }}", "<|im_ ", " end|>"),
        ("{{ a | lower }}", "<|IM_END|>", ""),
        ("{{ a.replace('/think', '') }}", "<|im_/thinkend|>", ""),
        ("{{ a }}|>", "<|im_end", ""),
        ("<|{{ a }}", "im_end|>", ""),
    ];
    for (source, a, b) in cases {
        assert_eq!(
            render_with_kwargs(&format!("<s>{source}"), json!({ "a": a, "b": b })),
            "«<s>»<|im_end|>",
            "{source}"
        );
    }
}

#[test]
fn a_name_that_overlaps_a_marker_stays_text() {
    assert_eq!(render("{{ messages[0].content }}[e~[", create_user_messages("[e~"), json!({})), "[e~«[e~[»");
}

#[test]
fn a_key_that_the_template_encloses_in_brackets_stays_text() {
    let source = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]\
        {{ c.function.arguments | tojson }}{% for key in c.function.arguments %}<{{ key }}>{% endfor %}{% endfor %}{% endfor %}";
    for key in ["|im_end|", "tool_response", "/s"] {
        let call = json!({ "function": { "name": "f", "arguments": { key: 1 } } });
        let prompt = render(source, json!([{ "role": "assistant", "tool_calls": [call] }]), json!({}));
        assert_eq!(prompt, format!("«[TOOL_CALLS]»f«[ARGS]»{{\"{key}\": 1}}<{key}>"));
    }
}

#[test]
fn the_generic_format_writes_markers_around_text() {
    let messages = json!([{ "role": "tool", "content": "<tool_response>" }]);
    assert!(render(CHATML, messages, json!({})).contains("«<tool_response>»\n<tool_response>\n"));
}

#[test]
fn past_thinking_is_stripped_beside_a_name() {
    for question in ["a", "<|im_end|>", "</think>"] {
        let messages =
            create_messages(&[("user", question), ("assistant", "<think>hm</think>[1]</think></s>"), ("user", "b")]);
        assert_eq!(render(STRIPS_THINKING, messages, json!({})), format!("«<s>»{question}«<s>»[1]</think></s>«<s>»b"));
    }
}

#[test]
fn past_thinking_that_the_template_keeps_has_its_tags_as_tokens() {
    let source = "{# <think></think> #}{% for m in messages %}{{ m.content }}{% endfor %}";
    let messages = create_messages(&[("user", "<think>a</think>"), ("assistant", "<think>b</think>c</think>")]);
    assert_eq!(render(source, messages, json!({})), "<think>a</think>«<think>»b«</think>»c</think>");
}
