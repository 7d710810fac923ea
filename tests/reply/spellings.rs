//! Calls as models write them, including spellings that no template has.

use std::sync::Arc;

use serde_json::{Value, json};
use tramline::grammar::Matcher;
use tramline::reply::CallFormat;
use tramline::vocab::Vocabulary;

use crate::support::Random;
use crate::{Reply, create_matcher, create_spec, create_vocabulary, parse_reply};

fn get_tools() -> Value {
    let properties =
        json!({ "port": { "type": "string" }, "days": { "type": "integer" }, "metric": { "type": "boolean" } });
    json!([{ "name": "tide", "parameters": { "type": "object", "properties": properties, "required": ["port"] } }])
}

fn parse(format: &str, thinking: Value, text: &str) -> Result<Reply, String> {
    let vocabulary = create_vocabulary(text, &[], &mut Random::new(1));
    parse_reply(&create_spec(format, &get_tools(), thinking), text, &vocabulary)
}

fn create_thinking(open: &str, close: &str, state: &str) -> Value {
    json!({ "open": open, "close": close, "answer": "", "state": state })
}

fn create_reply(reasoning: &str, content: &str, arguments: &[Value]) -> Result<Reply, String> {
    let calls = arguments.iter().map(|arguments| ("tide".into(), arguments.clone())).collect();
    Ok(Reply { reasoning: reasoning.into(), content: content.into(), calls })
}

#[test]
fn variant_spellings_are_calls() {
    for (format, text) in [
        ("llama-3", r#"{"name":"tide","parameters":{"port":"Whitby"}}"#),
        ("llama-3", r#"{"type": "function", "name": "tide", "parameters": {"port": "Whitby"}}"#),
        ("llama-3", "<|python_tag|>{\n  \"name\": \"tide\",\n  \"arguments\": {\"port\": \"Whitby\"}\n}"),
        ("hermes", r#"<tool_call>{"name":"tide","arguments":{"port":"Whitby"}}</tool_call>"#),
        ("hermes", r#"<tool_call>[{"name": "tide", "arguments": {"port": "Whitby"}}]</tool_call>"#),
        ("hermes", r#" {"name": "tide", "arguments": {"port": "Whitby"}}"#),
        ("granite-3.3", r#"<|tool_call|>[{"name": "tide", "arguments": {"port": "Whitby"}}]"#),
        ("mistral", r#"[TOOL_CALLS]tide[CALL_ID]a1B2c3D4e[ARGS]{"port":"Whitby"}"#),
        ("gpt-oss", r#" to=functions.tide<|channel|>commentary json<|message|>{"port":"Whitby"}"#),
        ("gpt-oss", r#"<|channel|>analysis to=functions.tide<|constrain|>json<|message|>{"port":"Whitby"}"#),
        (
            "kimi-k2",
            r#"<|tool_call_begin|>functions.tide:12<|tool_call_argument_begin|>{"port": "Whitby"}<|tool_call_end|>"#,
        ),
        ("gemma-4", r#"<|tool_call>call:tide{port:<|"|>Whitby<|"|>}<tool_call|>"#),
        ("gemma-4", r#"<|tool_call>call:tide{ "port": "Whitby" }<tool_call|>"#),
        ("lfm2", r#"<|tool_call_start|>[tide(port="Wh\x69tby")]<|tool_call_end|>"#),
        ("qwen-coder", "<function=tide>\n<parameter=port>\nWhitby\n</parameter>\n</function>"),
        ("qwen-coder", "<tool_call><function=tide><parameter=port>Whitby</parameter></function></tool_call>"),
    ] {
        assert_eq!(parse(format, Value::Null, text), create_reply("", "", &[json!({ "port": "Whitby" })]), "{text}");
    }
}

#[test]
fn strings_keep_text_that_resembles_their_delimiters() {
    for (format, text, port) in [
        ("lfm2", r#"<|tool_call_start|>[tide(port='print("hi")')]<|tool_call_end|>"#, r#"print("hi")"#),
        ("lfm2", r"<|tool_call_start|>[tide(port='Robin's \'bay\'\n\d')]<|tool_call_end|>", "Robin's 'bay'\n\\d"),
        ("lfm2", "<|tool_call_start|>[tide(port='the dogs' food')]<|tool_call_end|>", "the dogs' food"),
        ("gemma-4", "<|tool_call>call:tide{port:<|\"|><<|\"\\\n<|\"|>}<tool_call|>", "<<|\"\\\n"),
        (
            "qwen-coder",
            "<function=tide>\n<parameter=port>\n\n<a>b</parameter>\nc\n\n</parameter>\n</function>",
            "\n<a>b</parameter>\nc\n",
        ),
    ] {
        assert_eq!(parse(format, Value::Null, text), create_reply("", "", &[json!({ "port": port })]), "{text}");
    }
}

#[test]
fn arguments_come_in_any_order_but_once_each_and_with_the_required_ones() {
    let write_tags = |pairs: &[(&str, &str)]| {
        let tags =
            String::from_iter(pairs.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")));
        ("qwen-coder", format!("<tool_call>\n<function=tide>\n{tags}</function>\n</tool_call>"))
    };
    let write_keywords = |pairs: &[(&str, &str)]| {
        let keywords = pairs.iter().map(|&(key, value)| format!("{key}={}", value.replace("Hull", "'Hull'")));
        ("lfm2", format!("<|tool_call_start|>[tide({})]<|tool_call_end|>", Vec::from_iter(keywords).join(", ")))
    };
    let [port, days, metric] = [("port", "Hull"), ("days", "2"), ("metric", "True")];
    let expected = create_reply("", "", &[json!({ "port": "Hull", "days": 2, "metric": true })]);
    for write in [&write_tags as &dyn Fn(&[(&str, &str)]) -> (&'static str, String), &write_keywords] {
        let parse_pairs = |pairs: &[(&str, &str)]| {
            let (format, text) = write(pairs);
            parse(format, Value::Null, &text)
        };
        assert_eq!(parse_pairs(&[metric, days, port]), expected);
        for invalid in [&[days, port, days][..], &[days], &[port, ("days", "two")], &[port, ("depth", "1")]] {
            assert!(parse_pairs(invalid).is_err(), "{invalid:?}");
        }
    }
}

#[test]
fn a_call_may_begin_within_the_thinking_which_may_also_mention_its_marker() {
    let (thinking, arguments) = (create_thinking("<think>", "</think>", "Open"), [json!({ "port": "Hull" })]);
    for format in ["hermes", "qwen-coder", "glm-4.7", "gemma-4", "kimi-k2", "lfm2"] {
        let call = CallFormat::find_by_name(format).unwrap().write("tide", &arguments[0], Value::to_string);
        assert_eq!(
            parse(format, thinking.clone(), &format!("I need it.\n\n{call}")),
            create_reply("I need it.", "", &arguments)
        );
    }
    let mention = "No <tool_call>\n{\"name\": \"other\"} is needed.";
    assert_eq!(parse("hermes", thinking, &format!("{mention}</think>Hello")), create_reply(mention, "Hello", &[]));
}

#[test]
fn markup_around_the_answer_is_not_content() {
    let cohere = create_thinking("<|START_THINKING|>", "<|END_THINKING|>", "Optional");
    let text = "<|START_THINKING|>So.<|END_THINKING|><|START_RESPONSE|>High at 6.<|END_RESPONSE|>";
    assert_eq!(parse("cohere", cohere, text), create_reply("So.", "High at 6.", &[]));
    let kimi = create_thinking("<|open|>think<|sep|>", "<|close|>think<|sep|>", "Open");
    let text = "So.<|close|>think<|sep|><|open|>response<|sep|>Wait.<|close|>response<|sep|><|open|>tools<|sep|>\
        <|open|>call tool=\"tide\" index=\"1\"<|sep|><|open|>argument key=\"port\" type=\"string\"<|sep|>Hull\
        <|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|>";
    assert_eq!(parse("kimi-k3", kimi, text), create_reply("So.", "Wait.", &[json!({ "port": "Hull" })]));
}

#[test]
fn an_answer_cannot_contain_the_markup_of_a_result_or_of_a_call_that_is_not_allowed() {
    assert!(parse("hermes", Value::Null, "It says <tool_response>6").is_err());
    let parse_without_tools = |text| {
        parse_reply(
            &create_spec("hermes", &json!([]), Value::Null),
            text,
            &create_vocabulary(text, &[], &mut Random::new(1)),
        )
    };
    assert!(parse_without_tools("So: <tool_call>{").is_err());
    assert_eq!(parse_without_tools("A <toolbar>"), create_reply("", "A <toolbar>", &[]));
}

#[test]
fn a_suffix_closes_the_thinking_and_uses_canonical_spellings() {
    let mut spec = create_spec("minimax", &get_tools(), create_thinking("<think>", "</think>", "Open"));
    spec.calls.as_mut().unwrap().required = true;
    let mut matcher = create_matcher(&spec, &Arc::new(Vocabulary::from_bytes()));
    assert!("So <minimax:tool".bytes().all(|byte| matcher.consume_token(byte.into()).unwrap()));
    let expected = "</think><minimax:tool_call>\n<invoke name=\"tide\">\n<parameter name=\"port\"></parameter>\n</invoke>\n</minimax:tool_call>";
    assert_eq!(String::from_utf8(matcher.find_completion_suffix().unwrap()).unwrap(), expected);
}

#[test]
fn thinking_is_followed_by_an_answer_without_a_stray_closing_marker() {
    let parse_text = |text| parse("hermes", create_thinking("<think>", "</think>", "Optional"), text);
    assert_eq!(parse_text("<think>So.</think>\n \n"), Err("<think>So.</think>\n \n<end>".into()));
    assert_eq!(parse_text("<think>So.</think>\n</think>\nHigh."), create_reply("So.", "High.", &[]));
    assert_eq!(parse_text("</think>\nHigh."), create_reply("", "High.", &[]));
}

#[test]
fn markup_never_makes_an_invalid_tagged_string_valid() {
    let parse_value = |schema: Value, value: &str| {
        let properties = json!({ "a": { "type": "string", "allOf": [schema] }, "b": { "type": "string" } });
        let spec = create_spec(
            "qwen-coder",
            &json!([{ "name": "tide", "parameters": { "properties": properties } }]),
            Value::Null,
        );
        let text = format!(
            "<function=tide>\n<parameter=a>\n{value}\n</parameter>\n<parameter=b>\nxyz\n</parameter>\n</function>"
        );
        parse_reply(&spec, &text, &Arc::new(Vocabulary::from_bytes()))
            .map_err(|text| text.replace("<function=tide>\n<parameter=a>\n", ""))
    };
    assert_eq!(parse_value(json!({ "minLength": 30 }), "abc"), Err("abc\n</parameter>".into()));
    assert_eq!(parse_value(json!({ "pattern": "z$" }), "a"), Err("a\n</parameter>".into()));
    assert_eq!(parse_value(json!({ "pattern": "^[^a-z]" }), "abc"), Err("a".into()));
    assert_eq!(parse_value(json!({ "enum": ["abc"] }), "ab"), Err("ab\n".into()));
    assert_eq!(
        parse_value(json!({ "pattern": "z$" }), "az"),
        create_reply("", "", &[json!({ "a": "az", "b": "xyz" })])
    );
}

#[test]
fn free_text_needs_no_suffix() {
    let mut matcher =
        create_matcher(&create_spec("hermes", &get_tools(), Value::Null), &Arc::new(Vocabulary::from_bytes()));
    assert!("7 <tool_r".bytes().all(|byte| matcher.consume_token(byte.into()).unwrap()));
    assert_eq!(matcher.find_completion_suffix(), Some(Vec::new()));
}
