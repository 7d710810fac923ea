//! Requests from start to finish, on the mock backend.

use std::sync::Arc;

use crate::support::mock_backend::{END, MockBackend, TURN};
use crate::support::{complete, peek_next_id, try_complete, try_complete_all};
use serde_json::json;
use tramline::backend::BackendError;
use tramline::engine::{Command, FinishReason, Settings, parse_options};

const PERSON: &str = r#"{"name": "Ines Okafor", "age": 41}"#;

fn create_person_constraint() -> serde_json::Value {
    let properties = json!({ "name": { "type": "string" }, "age": { "type": "integer" } });
    json!({ "json_schema": { "type": "object", "properties": properties, "required": ["name", "age"] } })
}

#[test]
fn free_text_runs_until_the_model_ends_it() {
    let result = complete(&mut MockBackend::with_output("the end").create_context(), json!({ "prompt": "go\n" }));
    assert_eq!(
        (result.text.as_str(), result.finish_reason.unwrap(), result.complete, result.json),
        ("the end", FinishReason::Stop, true, false)
    );
    assert_eq!((result.usage.prompt_tokens, result.usage.generated_tokens), (3, 5));
}

#[test]
fn only_a_constrained_request_without_sampler_options_is_greedy() {
    let mut backend = MockBackend::with_output("");
    backend.target_logit = 0.0;
    let get_texts = |constraint: serde_json::Value, sampling: serde_json::Value| {
        let request = json!({ "prompt": "go\n", "constraint": constraint, "sampling": sampling, "n_predict": 12 });
        [(); 4].map(|()| complete(&mut backend.create_context(), request.clone()).text)
    };
    let letters = json!({ "regex": "[a-z]{30}" });
    assert_eq!(get_texts(letters.clone(), json!(null)), get_texts(letters.clone(), json!({ "temperature": 0 })));
    for texts in [get_texts(letters, json!({ "top_k": 20 })), get_texts(json!({}), json!(null))] {
        assert!(texts.iter().any(|text| *text != texts[0]), "{texts:?}");
    }
}

#[test]
fn a_constraint_overrules_the_model() {
    let mut context = MockBackend::with_output("maybe").create_context();
    for constraint in [
        json!({ "choices": ["yes", "no"] }),
        json!({ "regex": "yes|no" }),
        json!({ "grammar": "root ::= \"yes\" | \"no\"" }),
        json!({ "lark": "start: \"yes\" | \"no\"" }),
    ] {
        let result = complete(&mut context, json!({ "prompt": "go\n", "constraint": constraint }));
        assert!(["yes", "no"].contains(&result.text.as_str()) && result.complete, "{result:?}");
    }
}

#[test]
fn json_is_marked_only_when_whole() {
    let mut context = MockBackend::with_output(PERSON).create_context();
    let whole = complete(&mut context, json!({ "prompt": "go\n", "constraint": create_person_constraint() }));
    assert_eq!((whole.text.as_str(), whole.json), (PERSON, true));

    let exact = complete(
        &mut context,
        json!({ "prompt": "go\n", "constraint": create_person_constraint(), "n_predict": whole.usage.generated_tokens }),
    );
    assert_eq!((exact.finish_reason.unwrap(), exact.json), (FinishReason::Stop, true));

    let cut =
        complete(&mut context, json!({ "prompt": "go\n", "constraint": create_person_constraint(), "n_predict": 3 }));
    assert_eq!(
        (cut.text.as_str(), cut.finish_reason.unwrap(), cut.complete, cut.json),
        ("{\"name\":", FinishReason::Length, false, false)
    );

    let stopped =
        complete(&mut context, json!({ "prompt": "go\n", "constraint": create_person_constraint(), "stop": ["Oka"] }));
    assert_eq!((stopped.finish_reason.unwrap(), stopped.complete, stopped.json), (FinishReason::Stop, false, false));
}

#[test]
fn closing_gives_valid_json_at_every_limit_that_fits_it() {
    let mut context = MockBackend::with_output(PERSON).create_context();
    for limit in 12..24 {
        let request = json!({ "prompt": "go\n", "constraint": create_person_constraint(), "n_predict": limit, "on_limit": "close" });
        let result = complete(&mut context, request);
        assert!(result.json && result.usage.generated_tokens <= limit, "{result:?}");
        assert_eq!(
            result.finish_reason.unwrap(),
            if result.text == PERSON { FinishReason::Stop } else { FinishReason::Length },
            "{result:?}"
        );
    }
    let too_short = complete(
        &mut context,
        json!({ "prompt": "go\n", "constraint": create_person_constraint(), "n_predict": 2, "on_limit": "close" }),
    );
    assert_eq!((too_short.complete, too_short.usage.generated_tokens), (false, 2));
}

#[test]
fn stop_strings_are_never_streamed_and_false_starts_are_not_lost() {
    let mut context = MockBackend::with_output("a ST b STOP c ST").create_context();
    let stopped = complete(&mut context, json!({ "prompt": "go\n", "stop": ["", "P c", "STOP"] }));
    assert_eq!(
        (stopped.text.as_str(), stopped.stop_string.as_deref().unwrap(), stopped.complete),
        ("a ST b ", "STOP", true)
    );
    assert_eq!(complete(&mut context, json!({ "prompt": "go\n", "stop": ["STAY"] })).text, "a ST b STOP c ST");
}

#[test]
fn text_is_cut_only_between_characters() {
    let answer = "🦩ñ語";
    let mut context = MockBackend::with_output(answer).create_context();
    for limit in 0..=answer.len() {
        let result = complete(&mut context, json!({ "prompt": "go\n", "n_predict": limit }));
        assert_eq!(result.text, answer[..answer.floor_char_boundary(limit)]);
    }
    let broken = complete(&mut MockBackend::with_output(*b"a\xE8b\x80").create_context(), json!({ "prompt": "go\n" }));
    assert_eq!(broken.text, "a\u{FFFD}b\u{FFFD}");
}

#[test]
fn a_prompt_must_leave_free_positions_and_a_full_context_is_reported() {
    let mut model = MockBackend::with_output("x".repeat(100));
    model.capabilities.context_size = 40;
    let mut context = model.create_context();
    let error = try_complete(&mut context, json!({ "prompt": "y".repeat(45) })).unwrap_err();
    assert_eq!(error.code, "ERR_PROMPT_TOO_LONG");
    assert!(error.message.contains("45") && error.message.contains("40"));

    let result = complete(&mut context, json!({ "prompt": "go\n" }));
    assert_eq!(
        (result.finish_reason.unwrap(), result.text.len(), result.complete),
        (FinishReason::ContextFull, 37, false)
    );
}

#[test]
fn a_context_shift_happens_only_when_asked_for_and_is_flagged() {
    let mut model = MockBackend::with_output("ok");
    model.capabilities.context_size = 40;
    let mut context = model.create_context_with(Settings { context_shift: true, ..Settings::default() });
    assert!(!complete(&mut context, json!({ "prompt": "go\n" })).usage.is_truncated);

    let long = complete(&mut context, json!({ "prompt": "go\n", "constraint": { "regex": "[a-c]{100}" } }));
    assert_eq!((long.text.len(), long.complete, long.usage.is_truncated), (100, true, true));

    model.passes.lock().unwrap().clear();
    let cut =
        complete(&mut context, json!({ "prompt": format!("START{}END\n", "y".repeat(90)), "speculative": false }));
    let seen: Vec<_> = model.passes.lock().unwrap()[0].iter().map(|&token| token as u8).collect();
    assert!(
        cut.usage.is_truncated && cut.text == "ok" && seen.starts_with(b"START") && seen.ends_with(b"END\n"),
        "{cut:?}"
    );
}

#[test]
fn a_prefill_begins_the_content_and_counts_towards_the_constraint() {
    let mut context = MockBackend::with_output(PERSON).create_context();
    let (prefill, messages) = (&PERSON[..14], json!([{ "role": "user", "content": "go" }]));
    let unfinished = json!([messages[0], { "role": "assistant", "content": prefill }]);
    for (key, input) in [
        ("prompt", json!("go\n")),
        ("prompt", json!(format!("go\n{prefill}"))),
        ("messages", messages),
        ("messages", unfinished),
    ] {
        let result = complete(
            &mut context,
            json!({ key: input, "prefill_text": prefill, "constraint": create_person_constraint() }),
        );
        assert_eq!((result.text.as_str(), result.content.as_str(), result.json), (&PERSON[14..], PERSON, true));
    }
    let mismatch = try_complete(
        &mut context,
        json!({ "prompt": "go\n", "prefill_text": "[", "constraint": create_person_constraint() }),
    );
    assert!(mismatch.unwrap_err().message.contains("prefill_text"));
}

#[test]
fn guidance_moves_away_from_what_the_negative_prompt_would_say() {
    // The script holds after either prompt, so only the noise differs, and enough guidance lets that win.
    let mut context = MockBackend::with_output("abcdef").create_context();
    let mut text = |negative: &str| {
        let sampling = json!({ "temperature": 0, "cfg_scale": 100 });
        complete(
            &mut context,
            json!({ "prompt": "go\n", "negative_prompt": negative, "sampling": sampling, "n_predict": 6 }),
        )
        .text
    };
    assert_eq!(text("go\n"), "abcdef");
    assert_ne!(text("no\n"), "abcdef");
}

#[test]
fn probabilities_cover_the_allowed_tokens_of_each_position() {
    let mut model = MockBackend::with_output("ab");
    model.target_logit = 3.0;
    let result = complete(
        &mut model.create_context(),
        json!({ "prompt": "go\n", "constraint": { "regex": "[a-c]{2}" }, "n_probs": 5 }),
    );
    assert_eq!(Vec::from_iter(result.probabilities.iter().map(|token| token.text.as_str())), ["a", "b"]);
    for token in result.probabilities {
        let total: f32 = token.top.iter().map(|candidate| candidate.probability).sum();
        assert!(token.top.len() == 3 && token.top[0].token == token.token && (total - 1.0).abs() < 1e-5, "{token:?}");
    }
}

#[test]
fn a_request_for_no_tokens_still_fills_the_prompt_cache() {
    let (mut context, prompt) = (MockBackend::with_output("ok").create_context(), "z".repeat(100));
    assert_eq!(
        complete(&mut context, json!({ "prompt": prompt, "n_predict": 0 })).finish_reason.unwrap(),
        FinishReason::Length
    );
    assert_eq!(complete(&mut context, json!({ "prompt": format!("{prompt}\n") })).usage.cached_tokens, 100);
}

#[test]
fn a_shared_prefix_is_evaluated_once() {
    let model = MockBackend::with_output("ok");
    let (mut context, long) = (model.create_context(), "z".repeat(100));
    complete(&mut context, json!({ "prompt": format!("{long}a\n") }));
    model.passes.lock().unwrap().clear();
    let second = complete(&mut context, json!({ "prompt": format!("{long}b\n"), "speculative": false }));
    assert_eq!((second.usage.cached_tokens, second.usage.prompt_tokens, second.text.as_str()), (100, 102, "ok"));
    assert_eq!(model.passes.lock().unwrap().concat(), b"b\nok".map(u32::from));
}

#[test]
fn a_control_token_in_a_message_stays_text() {
    let model = MockBackend::with_output("hi");
    let request =
        json!({ "messages": [{ "role": "system", "content": "<end><turn>" }], "speculative": false, "n_predict": 1 });
    assert_eq!(complete(&mut model.create_context(), request).text, "h");
    let prompt = model.passes.lock().unwrap().concat();
    assert_eq!(prompt, [&b"system: <end><turn>".map(u32::from)[..], &[END, TURN]].concat());
}

#[test]
fn bad_requests_are_refused_by_name_and_leave_the_context_usable() {
    let mut context = MockBackend::with_output("fine").create_context();
    for (request, code, expected_text) in [
        (json!({}), "ERR_PROMPT_EMPTY", "prompt"),
        (json!({ "prompt": "a", "messages": [{}] }), "ERR_INVALID_OPTION", "not both"),
        (json!({ "prompt": "a", "negative_prompt": "b" }), "ERR_INVALID_OPTION", "cfg_scale"),
        (json!({ "prompt": "a", "chat": { "tools": [{}] } }), "ERR_INVALID_OPTION", "tools need messages"),
        (json!({ "messages": [{}], "chat": { "chat_template": "chatml" } }), "ERR_CHAT_TEMPLATE", "drop the messages"),
        (json!({ "prompt": "a", "n_predict": -2 }), "ERR_INVALID_OPTION", "n_predict"),
        (json!({ "prompt": "a", "sampling": { "top_p": 2 } }), "ERR_INVALID_OPTION", "top_p"),
        (json!({ "prompt": "a", "sampling": { "logit_bias": [[99999, 1]] } }), "ERR_INVALID_OPTION", "logit_bias"),
        (json!({ "prompt": "a", "constraint": { "regex": "(" } }), "ERR_CONSTRAINT_INVALID", "regex"),
        (
            json!({ "prompt": "a", "constraint": { "regex": "q" }, "sampling": { "logit_bias": [[113, false]] } }),
            "ERR_NO_CANDIDATE",
            "logit_bias",
        ),
    ] {
        let error = try_complete(&mut context, request).unwrap_err();
        assert!(error.code == code && error.message.contains(expected_text), "{error:?}");
    }
    assert_eq!(complete(&mut context, json!({ "prompt": "go\n" })).text, "fine");

    for (request, name) in
        [(json!({ "temprature": 1 }), "temprature"), (json!({ "sampling": { "top_k": "x" } }), "top_k")]
    {
        let error = parse_options::<Command>(&json!({ "complete": request }).to_string()).err().unwrap();
        assert!(error.to_string().starts_with(&format!("the option {name} ")), "{error}");
    }
}

#[test]
fn cancelling_ends_running_and_waiting_requests_and_no_others() {
    let mut model = MockBackend::with_output("abcdefgh");
    model.cancel_during_pass(3, vec![peek_next_id(), peek_next_id() + 1]);
    let results =
        try_complete_all(&mut model.create_context(), &vec![json!({ "prompt": "go\n", "speculative": false }); 3]);
    let expected = [("abc", FinishReason::Abort), ("", FinishReason::Abort), ("abcdefgh", FinishReason::Stop)];
    assert_eq!(
        Vec::from_iter(results.iter().flatten().map(|result| (result.text.as_str(), result.finish_reason.unwrap()))),
        expected
    );
}

#[test]
fn a_failed_forward_pass_fails_only_its_own_request() {
    let mut model = MockBackend::with_output("abcdef");
    model.on_forward =
        Arc::new(|index, _| if index == 1 { Err(BackendError::Evaluation("no memory".into())) } else { Ok(()) });
    let mut context = model.create_context();
    assert_eq!(try_complete(&mut context, json!({ "prompt": "go\n" })).unwrap_err().code, "ERR_MODEL_EVALUATION");
    assert_eq!(complete(&mut context, json!({ "prompt": "go\n" })).text, "abcdef");
}

#[test]
fn a_prompt_too_long_for_the_trained_length_is_not_told_to_raise_n_ctx() {
    for (training_context_size, expected) in [(4096, "or raise n_ctx"), (2048, "trained length, so shorten")] {
        let mut model = MockBackend::with_output("");
        model.capabilities.training_context_size = training_context_size;
        for length in [3000, 30_000] {
            let error = try_complete(&mut model.create_context(), json!({ "prompt": "x".repeat(length) })).unwrap_err();
            assert!(error.code == "ERR_PROMPT_TOO_LONG" && error.message.contains(expected), "{error:?}");
        }
    }
}
