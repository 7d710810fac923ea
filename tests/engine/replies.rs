//! Thinking and tool calls.

use serde_json::{Value, json};
use tramline::engine::{FinishReason, parse_options};
use tramline::reply::{CALL_FORMATS, CallFormat};

use crate::support::mock_backend::{CONTROLS, MockBackend};
use crate::support::{Completion, complete, try_complete};

const PLAIN: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}<turn>";
const MAY_THINK: &str =
    "{# <think> #}{{ messages[0].content }}<turn>{% if not enable_thinking %}<think></think>{% endif %}";
const OPENS_THINKING: &str = "{{ messages[0].content }}<turn><think>{{ '\n' }}";

fn get_tools() -> Value {
    let timer = json!({ "minutes": { "type": "integer", "minimum": 1, "maximum": 90 }, "label": { "type": "string" } });
    let lights = json!({
        "speed": { "anyOf": [{ "const": "slow" }, { "$ref": "#/$defs/fast" }] },
        "rooms": { "type": "array", "items": { "type": "string", "maxLength": 4 }, "maxItems": 2 },
        "code": { "type": ["string", "null"], "pattern": "^[A-Z]{2}$" },
        "retired": { "not": {} },
    });
    json!([
        { "name": "set_timer", "parameters": { "type": "object", "properties": timer, "required": ["minutes"] } },
        { "name": "set", "parameters": { "type": "object", "properties": lights, "required": ["speed"], "$defs": { "fast": { "const": "fast" } } } },
    ])
}

fn get_tool_definitions() -> Value {
    get_tools().as_array().unwrap().iter().map(|function| json!({ "type": "function", "function": function })).collect()
}

fn create_spec(format: &CallFormat, required: bool) -> Value {
    json!({ "thinking": null, "calls": { "format": format.name, "tools": get_tools(), "required": required, "parallel": true } })
}

fn create_raw_request(spec: Value) -> Value {
    json!({ "prompt": "<turn>", "chat_parser": json!({ "spec": spec, "constraint": {} }).to_string() })
}

/// A backend with this output, with a control token for each of their names.
fn create_backend(text: &str) -> MockBackend {
    let marked = CONTROLS.iter().fold(text.to_owned(), |text, name| text.replace(name, &format!("\0{name}")));
    MockBackend::with_output(Vec::from_iter(marked.bytes().map(|byte| if byte == 0 { 0xFF } else { byte })))
}

fn run_chat(model: &MockBackend, template: &str, mut options: Value, constraint: Value) -> Completion {
    options["chat_template"] = template.into();
    let messages = json!([{ "role": "user", "content": "go" }]);
    complete(
        &mut model.create_context(),
        json!({ "messages": messages, "chat": options, "constraint": constraint, "n_predict": 400 }),
    )
}

fn parse_calls(result: &Completion) -> Vec<(&str, Value)> {
    result.calls.iter().map(|call| (call.name.as_str(), serde_json::from_str(&call.arguments).unwrap())).collect()
}

fn assert_valid(result: &Completion) {
    for call in &result.calls {
        let tool = get_tools().as_array().unwrap().iter().find(|tool| tool["name"] == call.name).unwrap().clone();
        let validator = jsonschema::validator_for(&tool["parameters"]).unwrap();
        assert!(validator.is_valid(&serde_json::from_str(&call.arguments).unwrap()), "{result:?}");
    }
}

#[test]
fn calls_in_every_format_come_back_as_names_and_json() {
    let calls = [
        ("set_timer", json!({ "minutes": 10, "label": "say \"5\\\" </x> é\nok" })),
        ("set", json!({ "speed": "slow", "rooms": ["hall"], "code": null })),
    ];
    for format in CALL_FORMATS {
        let count = 1 + usize::from(format.between.is_some());
        let borrowed = Vec::from_iter(calls[..count].iter().map(|(name, arguments)| (*name, arguments)));
        let text = format.write_calls(&borrowed, Value::to_string);
        let preamble = if ["llama-3", "gpt-oss", "muse"].contains(&format.name) { "" } else { "A < b." };
        let output = if preamble.is_empty() { text } else { format!("{preamble}\n{text}") };
        let result =
            complete(&mut create_backend(&output).create_context(), create_raw_request(create_spec(format, false)));
        assert_eq!(
            (parse_calls(&result), result.content.as_str()),
            (calls[..count].to_vec(), preamble),
            "{}",
            format.name
        );
        assert_eq!((result.text, result.finish_reason.unwrap()), (output, FinishReason::ToolCalls));
    }
}

#[test]
fn text_that_only_resembles_a_call_is_content() {
    for format in CALL_FORMATS {
        for text in ["Hello <tool_cal", "{\"name\": \"Bob\"}", "<|channel|>x\n\n"] {
            let result =
                complete(&mut create_backend(text).create_context(), create_raw_request(create_spec(format, false)));
            assert_eq!(
                (result.content.as_str(), result.calls.len(), result.finish_reason.unwrap()),
                (text, 0, FinishReason::Stop)
            );
        }
    }
}

#[test]
fn random_output_is_a_valid_call_when_one_is_required() {
    for format in CALL_FORMATS {
        let mut context = create_backend("Hello").create_context();
        for seed in 0..6 {
            let mut request = create_raw_request(create_spec(format, true));
            (request["n_predict"], request["on_limit"], request["sampling"]) =
                (json!(260), json!("close"), json!({ "seed": seed }));
            let result = complete(&mut context, request);
            assert!(result.complete && !result.calls.is_empty() && result.content.is_empty(), "{result:?}");
            assert_valid(&result);
        }
    }
}

#[test]
fn tool_choice_decides_whether_and_what_is_called() {
    let model = create_backend("Hello");
    let names = |choice: Value| {
        let mut request =
            json!({ "messages": [{ "role": "user", "content": "hi" }], "n_predict": 200, "on_limit": "close" });
        request["chat"] = json!({ "tools": get_tool_definitions(), "tool_choice": choice });
        try_complete(&mut model.create_context(), request)
            .map(|result| Vec::from_iter(result.calls.into_iter().map(|call| call.name)))
    };
    assert!(names(json!("auto")).unwrap().is_empty() && names(json!("none")).unwrap().is_empty());
    assert_eq!(names(json!("required")).unwrap().len(), 1);
    assert_eq!(names(json!("set_timer")).unwrap(), ["set_timer"]);
    assert_eq!(names(json!({ "type": "function", "function": { "name": "set" } })).unwrap(), ["set"]);
    assert!(names(json!("sett")).unwrap_err().message.contains("sett"));
}

#[test]
fn arguments_are_an_object_even_beside_a_reference_in_draft_7() {
    let parameters = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$ref": "#/definitions/either",
        "definitions": { "either": { "enum": ["x", { "a": true }] } },
    });
    let tools = json!([{ "type": "function", "function": { "name": "f", "parameters": parameters } }]);
    let model = create_backend("<tool_call>\n{\"name\": \"f\", \"arguments\": \"x\"}\n</tool_call>");
    let result = run_chat(&model, PLAIN, json!({ "tools": tools, "tool_choice": "required" }), json!({}));
    assert_eq!(parse_calls(&result)[0], ("f", json!({ "a": true })));
}

#[test]
fn a_call_that_is_cut_short_is_not_returned() {
    let text = CALL_FORMATS[0].write("set_timer", &json!({ "minutes": 5, "label": "STOP" }), Value::to_string);
    let mut request = create_raw_request(create_spec(&CALL_FORMATS[0], false));
    request["n_predict"] = 40.into();
    let result = complete(&mut create_backend(&text).create_context(), request);
    assert!(!result.complete && result.calls.is_empty() && result.content.is_empty(), "{result:?}");
}

fn complete_with_stop(output: &str, stop: &str, chat: Value) -> Completion {
    let mut request =
        json!({ "messages": [{ "role": "user", "content": "go" }], "chat": chat, "stop": [stop], "stream": true });
    request["chat"]["chat_template"] = MAY_THINK.into();
    complete(&mut create_backend(output).create_context(), request)
}

#[test]
fn stop_strings_do_not_apply_to_thinking_calls_or_markup() {
    let arguments = json!({ "minutes": 5, "label": "STOP" });
    let output =
        format!("<think>Why?</think>\n\nSure\n{}", CALL_FORMATS[0].write("set_timer", &arguments, Value::to_string));
    for stop in ["</tool_call>", "<tool_call>", "STOP", "?", "</think>", "\n", "<", "}", "Sure\n"] {
        let result = complete_with_stop(&output, stop, json!({ "tools": get_tool_definitions() }));
        assert_eq!(parse_calls(&result), [("set_timer", arguments.clone())], "{stop}");
        assert_eq!(
            (result.text, result.content, result.stop_string, result.complete),
            (output.clone(), "Sure".into(), None, true)
        );
    }
}

#[test]
fn stop_strings_apply_to_the_answer() {
    let thinking = "<think>a.\n<b</think>";
    for (answer, stop, content) in
        [("One. Two.", ".", "One"), ("a\nb", "\n", "a"), ("a <tool_c", "<", "a "), ("a <b", "<b", "a ")]
    {
        let output = format!("{thinking}{answer}");
        let result = complete_with_stop(&output, stop, json!({ "tools": get_tool_definitions() }));
        assert_eq!((result.content.as_str(), result.stop_string.as_deref()), (content, Some(stop)));
        assert_eq!((result.text, result.reasoning.as_str()), (format!("{thinking}{content}"), "a.\n<b"));
        let inline = complete_with_stop(&output, stop, json!({ "reasoning_format": "none" }));
        assert_eq!(inline.content, format!("{thinking}{content}"));
    }
}

fn format_chat(template: &str, messages: Value, tools: Value) -> (String, Value) {
    let request = json!({ "messages": messages, "chat": { "chat_template": template, "tools": tools } });
    let fields = create_backend("")
        .create_context()
        .prompt_builder()
        .format_chat(parse_options(&request.to_string()).unwrap())
        .unwrap();
    let parser: Value = serde_json::from_str(&fields.chat_parser).unwrap();
    (fields.prompt, parser["spec"].clone())
}

fn create_history() -> Value {
    let call = json!({ "id": "abcdefghi", "type": "function", "function": { "name": "set_timer", "arguments": "{\"minutes\":5}" } });
    json!([
        { "role": "system", "content": "Be brief." },
        { "role": "user", "content": "Tea." },
        { "role": "assistant", "content": null, "tool_calls": [call] },
        { "role": "tool", "tool_call_id": "abcdefghi", "name": "set_timer", "content": "rang" },
    ])
}

#[test]
fn a_templates_own_format_is_found_by_how_it_writes_past_calls() {
    let turns = |call: &str| {
        format!(
            "{{% for m in messages %}}{{{{ m.content }}}}{{% for c in m.tool_calls %}}{call}{{% endfor %}}{{% endfor %}}"
        )
    };
    let mistral = "{{ tools | tojson }}".to_owned()
        + &turns("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}");
    let (prompt, spec) = format_chat(&mistral, create_history(), get_tool_definitions());
    assert!(spec["calls"]["format"] == "mistral" && prompt.starts_with("[{\"type\""));
    assert!(prompt.ends_with("Be brief.Tea.[TOOL_CALLS]set_timer[ARGS]{\"minutes\": 5}rang"), "{prompt}");

    // It takes the arguments as text, and does not list the tools.
    let (prompt, spec) = format_chat(
        &turns("{{ '<function=' + c.function.name + '>' + c.function.arguments }}</function>"),
        create_history(),
        get_tool_definitions(),
    );
    assert!(
        spec["calls"]["format"] == "functionary"
            && prompt.contains("\"maximum\": 90")
            && prompt.contains("<function=tool_name>")
    );

    let tagged = turns(
        "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments | items %}<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
    );
    assert_eq!(format_chat(&tagged, create_history(), get_tool_definitions()).1["calls"]["format"], "glm-4.7");
    // Tags cannot enforce a rule between two parameters.
    let mut dependent = get_tool_definitions();
    dependent[0]["function"]["parameters"]["dependentRequired"] = json!({ "label": ["minutes"] });
    assert_eq!(format_chat(&tagged, create_history(), dependent).1["calls"]["format"], "hermes");
}

#[test]
fn a_template_without_tools_or_a_system_role_loses_nothing() {
    let strict = format!("{{% if messages[0].role == 'system' %}}{{{{ raise_exception('no') }}}}{{% endif %}}{PLAIN}");
    let (prompt, _) = format_chat(&strict, create_history(), get_tool_definitions());
    assert!(prompt.starts_with("user: Be brief.\n\nYou can call these tools:\n{\"name\": \"set_timer\""), "{prompt}");
    let rest = "Tea.<end>assistant: <tool_call>\n{\"name\": \"set_timer\", \"arguments\": {\"minutes\": 5}}\n</tool_call><end>\
        user: <tool_response>\nrang\n</tool_response>\n\nNow reply";
    assert!(prompt.contains(rest), "{prompt}");
}

#[test]
fn bad_tools_are_refused_by_name() {
    let tool = |function: Value| json!({ "type": "function", "function": function });
    for (tools, code, mention) in [
        (json!([{ "name": "a" }]), "ERR_INVALID_OPTION", "tools[0]"),
        (json!([tool(json!({ "name": "a" })), tool(json!({ "name": "a" }))]), "ERR_INVALID_OPTION", "tools[1]"),
        (json!([tool(json!({ "name": "a", "inputSchema": {} }))]), "ERR_INVALID_OPTION", "function.inputSchema"),
        (json!([{ "name": "a", "input_schema": { "type": "object" } }]), "ERR_INVALID_OPTION", "input_schema"),
        (
            json!([{ "type": "function", "function": { "name": "a" }, "parameters": {} }]),
            "ERR_INVALID_OPTION",
            "in parameters",
        ),
        (json!([tool(json!({ "name": "a\"" }))]), "ERR_INVALID_OPTION", "name"),
        (json!([tool(json!({ "name": "a", "parameters": { "type": "array" } }))]), "ERR_INVALID_OPTION", "object"),
        (
            json!([tool(json!({ "name": "pay", "parameters": { "$ref": "#/no" } }))]),
            "ERR_CONSTRAINT_INVALID",
            "tool pay",
        ),
    ] {
        let request = json!({ "messages": [{ "role": "user", "content": "hi" }], "chat": { "tools": tools } });
        let error = try_complete(&mut create_backend("").create_context(), request).unwrap_err();
        assert!(error.code == code && error.message.contains(mention), "{error:?}");
    }
}

#[test]
fn thinking_is_free_text_and_the_constraint_starts_after_it() {
    let parity = json!({ "grammar": "root ::= \"odd\" | \"even\"" });
    let harmony = "{# <|channel|>analysis<|message|> #}{{ messages[0].content }}<turn>";
    let answer = "<|channel|>analysis<|message|>14 = 2 * 7.<|end|><|start|>assistant<|channel|>final<|message|>even";
    for (template, output) in [
        (MAY_THINK, "<think>\n14 = 2 * 7.\n</think>\n\neven"),
        (OPENS_THINKING, "<think>\n14 = 2 * 7.\n</think>even"),
        ("{# [THINK] #}{{ messages[0].content }}<turn>", "[THINK]14 = 2 * 7.[/THINK]even"),
        (harmony, answer),
    ] {
        for constraint in [parity.clone(), json!({})] {
            let result = run_chat(&create_backend(output), template, json!({}), constraint);
            assert_eq!(
                (result.reasoning.as_str(), result.content.as_str(), result.complete),
                ("14 = 2 * 7.", "even", true)
            );
        }
    }
    let direct = run_chat(&create_backend("even"), MAY_THINK, json!({}), parity);
    assert_eq!((direct.reasoning.as_str(), direct.content.as_str()), ("", "even"));

    let lit = json!({ "json_schema": { "properties": { "lit": { "type": "boolean" } }, "required": ["lit"], "type": "object" } });
    let json = run_chat(&create_backend("<think>{x}</think>\n\n{\"lit\": true}"), MAY_THINK, json!({}), lit);
    assert_eq!((json.reasoning.as_str(), json.content.as_str(), json.json), ("{x}", "{\"lit\": true}", true));
}

#[test]
fn thinking_can_be_turned_off_or_left_in_the_content() {
    let off = json!({ "enable_thinking": false });
    for (template, output) in [(MAY_THINK, "<think></think>even"), (OPENS_THINKING, "<think>\n</think>\n\neven")] {
        assert_eq!(run_chat(&create_backend(output), template, off.clone(), json!({})).text, "even");
    }
    let inline =
        run_chat(&create_backend("<think>a</think>b"), MAY_THINK, json!({ "reasoning_format": "none" }), json!({}));
    assert_eq!((inline.reasoning.as_str(), inline.content.as_str()), ("", "<think>a</think>b"));
}

#[test]
fn a_budget_or_an_end_token_closes_the_thinking() {
    let even = json!({ "choices": ["even"] });
    for (tokens, thought) in [(0, ""), (2, "ab"), (3, "ab語"), (6, "ab語c")] {
        let options = json!({ "thinking_budget_tokens": tokens, "thinking_budget_message": " Enough." });
        let result = run_chat(&create_backend("<think>\nab語cdefgh"), OPENS_THINKING, options, even.clone());
        assert_eq!(
            (result.reasoning, result.content.as_str(), result.complete),
            (format!("{thought} Enough."), "even", true)
        );
    }
    let closing = run_chat(
        &create_backend("<think>\nab</think>even"),
        OPENS_THINKING,
        json!({ "thinking_budget_tokens": 4 }),
        even.clone(),
    );
    assert_eq!((closing.reasoning.as_str(), closing.text.as_str()), ("ab", "ab</think>even"));
    let result = run_chat(&create_backend("<think>\nno more"), OPENS_THINKING, json!({}), even);
    assert_eq!((result.reasoning.as_str(), result.content.as_str()), ("no more", "even"));
}

#[test]
#[ignore = "set TEMPLATES to a directory of .jinja files"]
fn real_templates_give_valid_calls_after_their_thinking() {
    for entry in std::fs::read_dir(std::env::var("TEMPLATES").unwrap()).unwrap().flatten() {
        let (template, name) = (std::fs::read_to_string(entry.path()).unwrap(), entry.file_name());
        let mut model = create_backend("");
        (model.capabilities.context_size, model.capabilities.batch_size) = (20_000, 512);
        let options = json!({ "chat_template": template, "tools": get_tool_definitions(), "tool_choice": "required", "thinking_budget_tokens": 5 });
        let request = json!({ "messages": create_history(), "chat": options, "n_predict": 400, "on_limit": "close" });
        match try_complete(&mut model.create_context(), request) {
            Ok(result) => {
                assert!(result.complete && result.calls.len() == 1, "{name:?} {result:?}");
                assert_valid(&result);
                let (prompt, spec) = format_chat(&template, create_history(), get_tool_definitions());
                let is_rendered = ["Be brief.", "Tea.", "rang", "rooms"].map(|part| prompt.contains(part));
                println!(
                    "{name:?} {} {} {} {is_rendered:?}",
                    spec["calls"]["format"], spec["thinking"]["open"], spec["thinking"]["state"]
                );
            }
            Err(error) => println!("{name:?} {}", error.message),
        }
    }
}

#[test]
fn a_template_that_renders_no_past_calls_is_recognized_by_its_tool_list() {
    for (signature, format, call) in [
        ("List of tools: ", "lfm2", "<|tool_call_start|>[set_timer(minutes=5)]<|tool_call_end|>"),
        (
            "Use <|tool_call|>",
            "granite-3.3",
            "<|tool_call|>[{\"name\": \"set_timer\", \"arguments\": {\"minutes\": 5}}]",
        ),
    ] {
        let template = format!("{{% if tools %}}{signature}{{{{ tools | tojson }}}}{{% endif %}}{PLAIN}");
        let (prompt, spec) = format_chat(&template, create_history(), get_tool_definitions());
        assert_eq!(spec["calls"]["format"], format);
        assert!(prompt.ends_with(&format!("assistant: {call}<end>tool: rang<end><turn>")), "{prompt}");
    }
}

#[test]
fn an_answer_after_past_calls_has_no_call_markup_under_tool_choice_none() {
    let chat = json!({ "tools": get_tool_definitions(), "tool_choice": "none" });
    let request = json!({ "messages": create_history(), "chat": chat, "n_predict": 14 });
    let result = complete(&mut create_backend("So <tool_call>\n{}").create_context(), request);
    assert!(result.content.starts_with("So <tool_call") && !result.content.contains("<tool_call>"), "{result:?}");
}

#[test]
fn an_argument_without_listed_properties_is_a_free_form_map() {
    let empty = json!({ "type": "object", "properties": {} });
    let with_map = json!({ "type": "object", "properties": { "env": empty } });
    for (parameters, expected) in [(with_map, json!({ "env": { "PATH": 1 } })), (empty, json!({}))] {
        let tools = json!([{ "type": "function", "function": { "name": "f", "parameters": parameters } }]);
        let output = CALL_FORMATS[0].write("f", &json!({ "env": { "PATH": 1 } }), Value::to_string);
        let result = run_chat(&create_backend(&output), PLAIN, json!({ "tools": tools }), json!({}));
        assert_eq!(parse_calls(&result), [("f", expected)]);
    }
}

#[test]
fn a_stop_string_that_leaves_no_answer_is_incomplete() {
    let result = complete_with_stop("<think>a</think>\n\n\nb", "\n", json!({}));
    assert_eq!((result.content.as_str(), result.complete), ("", false));
    assert!(complete_with_stop("<think>a</think>b\nc", "\n", json!({})).complete);
}

#[test]
fn a_result_is_marked_where_the_template_renders_it_as_a_user_message() {
    let turns = PLAIN.replace("m.role", "m.role | replace('tool', 'user')");
    let template = format!("{{% if tools %}}List of tools: {{{{ tools | tojson }}}}{{% endif %}}{turns}");
    let (prompt, _) = format_chat(&template, create_history(), get_tool_definitions());
    assert!(prompt.contains("user: <tool_response>\nrang\n</tool_response>"), "{prompt}");
}
