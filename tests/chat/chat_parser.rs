//! A formatted chat that is passed back with its `chat_parser`.

use std::sync::Arc;

use serde_json::{Value, json};
use tramline::backend::Tokenizer;
use tramline::engine::{ChatFormat, CompletionRequest, EngineError, PromptBuilder, PromptChunk, parse_options};
use tramline::error::ErrorCode;

use crate::rendering::create_messages;
use crate::support::mock_backend::{END, GreedyTokenizer};

const TEMPLATE: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}<turn>\
    {% if not enable_thinking %}<think></think>{% endif %}";

fn create_builder() -> PromptBuilder {
    PromptBuilder::new(
        Arc::new(GreedyTokenizer),
        ChatFormat { template: Some(TEMPLATE.into()), ..ChatFormat::default() },
        true,
        None,
        false,
        Default::default(),
    )
}

fn create_conversation() -> Value {
    create_messages(&[("system", "Answer every question briefly."), ("user", "Is <end> a token?")])
}

/// The chunks, the reply's spec and the effective chat options.
fn build_prompt(request: Value) -> Result<(Vec<PromptChunk>, Value, Value), EngineError> {
    let mut request: CompletionRequest = parse_options(&request.to_string()).unwrap();
    let prompt = create_builder().build_prompt(&mut request)?;
    Ok((prompt.chunks, json!(prompt.spec), json!(request.chat)))
}

fn create_formatted_request(options: &Value) -> Value {
    let request = json!({ "messages": create_conversation(), "chat": options });
    let formatted = create_builder().format_chat(parse_options(&request.to_string()).unwrap()).unwrap();
    json!({ "prompt": formatted.prompt, "chat_parser": formatted.chat_parser })
}

/// The prompt's text, with each `END` token as `¶`, and the reply's spec.
fn build_edited_prompt(edit: impl Fn(&str) -> String, mut request: Value) -> Result<(String, Value), EngineError> {
    let formatted = create_formatted_request(&json!({}));
    request["prompt"] = edit(formatted["prompt"].as_str().unwrap()).into();
    request["chat_parser"] = formatted["chat_parser"].clone();
    let (chunks, spec, _) = build_prompt(request)?;
    let tokens =
        chunks.into_iter().flat_map(|chunk| if let PromptChunk::Tokens(tokens) = chunk { tokens } else { Vec::new() });
    let text =
        tokens.map(|token| if token == END { "¶".into() } else { GreedyTokenizer.decode(&[token]).unwrap() }).collect();
    Ok((text, spec))
}

#[test]
fn it_gives_the_same_prompt_as_messages_wherever_the_options_are_passed() {
    let tools = json!([{ "type": "function", "function": { "name": "f" } }]);
    let cases = [
        json!({}),
        json!({ "tools": tools, "tool_choice": "required", "parallel_tool_calls": true }),
        json!({ "thinking_budget_tokens": 3, "thinking_budget_message": "Enough.", "reasoning_format": "none" }),
        json!({ "enable_thinking": false }),
    ];
    for options in cases {
        let expected = build_prompt(json!({ "messages": create_conversation(), "chat": options })).unwrap();
        assert_eq!(expected.0.len(), 5, "two cache boundaries");
        assert_eq!(build_prompt(create_formatted_request(&options)).unwrap(), expected);
        let mut request = create_formatted_request(&json!({}));
        request["chat"] = options;
        assert_eq!(build_prompt(request).unwrap(), expected);
    }
}

#[test]
fn the_returned_thinking_tags_do_not_replace_the_format_of_the_template() {
    let options = json!({ "chat_template": format!("{{# <|channel|>analysis<|message|> #}}{TEMPLATE}") });
    let mut request = create_formatted_request(&options);
    let expected = build_prompt(request.clone()).unwrap();
    let thinking = &expected.1["thinking"];
    request["chat"] = json!({ "thinking_start_tag": thinking["open"], "thinking_end_tag": thinking["close"] });
    assert_eq!(build_prompt(request).unwrap(), expected);
}

#[test]
fn an_edit_is_raw_text_and_the_messages_stay_text() {
    let render = |edit: fn(&str) -> String| build_edited_prompt(edit, json!({})).unwrap().0;
    let text = "system: Answer every question briefly.¶user: Is <end> a token?¶<turn>";
    assert_eq!(render(|prompt| format!("{prompt}No<end>")), format!("{text}No¶"));
    assert_eq!(render(|prompt| format!("<end>{prompt}No")), format!("¶{text}No"));
    assert_eq!(render(|prompt| prompt.replace("briefly", "now<end>")), text.replace("briefly", "now¶"));
    assert_eq!(render(|prompt| prompt.replace("Is <end> a", "A")), text.replace("Is <end> a", "A"));
    let with_prefill = build_edited_prompt(|prompt| format!("{prompt}No<end>"), json!({ "prefill_text": "No<end>" }));
    assert_eq!(with_prefill.unwrap().0, format!("{text}No<end>"));
}

#[test]
fn an_edit_can_open_or_close_the_thinking() {
    let get_state = |suffix: &str| {
        build_edited_prompt(|prompt| [prompt, suffix].concat(), json!({})).unwrap().1["thinking"]["state"].clone()
    };
    assert_eq!(
        ["Well", "<think>\n", "<think></think>"].map(get_state),
        [json!("Optional"), json!("Open"), Value::Null]
    );
}

#[test]
fn an_ambiguous_edit_is_an_error() {
    let around_name = build_edited_prompt(|prompt| prompt.replace("Is", "Was").replace("token", "word"), json!({}));
    let beside_options =
        build_edited_prompt(|prompt| prompt.replace("Is", "Was"), json!({ "chat": { "enable_thinking": false } }));
    for error in [around_name.unwrap_err(), beside_options.unwrap_err()] {
        assert!(error.code() == "ERR_INVALID_OPTION" && error.to_string().contains("was edited"), "{error}");
    }
}
