//! Prefix reuse, eviction and checkpoints, on every kind of state.

use serde_json::{Value, json};
use tramline::engine::{FinishReason, SamplingContext, Settings};

use crate::support::mock_backend::{MockBackend, StateKind};
use crate::support::{complete, try_complete_all};

fn create_chat(system: &str, question: &str) -> Value {
    json!({ "messages": [{ "role": "system", "content": system }, { "role": "user", "content": question }] })
}

fn count_prefill_tokens(context: &mut SamplingContext, request: Value) -> usize {
    let result = complete(context, request);
    assert_eq!(result.text, "ok");
    result.usage.prefill_tokens
}

fn iter_backends() -> impl Iterator<Item = MockBackend> {
    StateKind::ALL.into_iter().map(|kind| MockBackend::with_output("ok").with_state_kind(kind))
}

#[test]
fn alternating_system_prompts_all_stay_cached() {
    for model in iter_backends() {
        // The budget holds fewer checkpoints than the requests create.
        let checkpoint_budget = Some(6 * size_of::<u64>());
        let mut context = model.create_context_with(Settings { checkpoint_budget, ..Settings::default() });
        for round in 0..5 {
            for letter in ["a", "b", "c"] {
                let prefill_count =
                    count_prefill_tokens(&mut context, create_chat(&letter.repeat(100), &format!("{round}?")));
                // The question, the end of its turn and the start of the next.
                assert!(if round == 0 { prefill_count > 100 } else { prefill_count == 4 }, "{round}: {prefill_count}");
            }
        }
    }
}

#[test]
fn the_least_recently_used_prompt_is_evicted() {
    let mut model = MockBackend::with_output("ok");
    model.capabilities.context_size = 350;
    let mut context = model.create_context();
    let mut is_cached =
        |letter: &str| count_prefill_tokens(&mut context, json!({ "prompt": letter.repeat(100) + "\n" })) == 1;
    let hits = ["a", "b", "c", "a", "d", "a", "c", "b"].map(&mut is_cached);
    assert_eq!(hits, [false, false, false, true, false, true, true, false]);
}

#[test]
fn each_chat_turn_evaluates_only_its_new_tokens() {
    // The second template rewrites past answers, as those that strip thinking do.
    let keeping =
        "{% for m in messages %}{% if m.role == 'assistant' %}<turn>{% endif %}{{ m.content }}<end>{% endfor %}<turn>";
    let rewriting = "{% for m in messages %}{{ m.content | upper }}<end>{% endfor %}<turn>";
    for model in iter_backends() {
        // Without rollback, an answer that ended in a rejected draft is replayed from the last checkpoint.
        let replayed_count = if model.capabilities.max_rollback == 0 { 3 } else { 0 };
        for (template, max_overhead) in [(keeping, 3 + replayed_count), (rewriting, 5)] {
            let (mut context, mut messages) = (model.create_context(), Vec::new());
            for turn in 0..10 {
                let question = turn.to_string().repeat(30);
                messages.push(json!({ "role": "user", "content": question }));
                let request = json!({ "messages": messages, "chat": { "chat_template": template } });
                let prefill_count = count_prefill_tokens(&mut context, request);
                assert!(prefill_count <= question.len() + max_overhead, "turn {turn}: {prefill_count}");
                messages.push(json!({ "role": "assistant", "content": "ok" }));
            }
        }
    }
}

#[test]
fn a_prefix_without_markup_is_checkpointed_where_two_prompts_diverged() {
    for model in iter_backends() {
        let mut context = model.create_context();
        let requests = ["x", "y", "z"].map(|letter| json!({ "prompt": "s".repeat(60) + &letter.repeat(20) + "\n" }));
        assert_eq!(requests.map(|request| count_prefill_tokens(&mut context, request))[2], 21);
    }
}

#[test]
fn concurrent_requests_evaluate_a_common_prefix_once() {
    for model in iter_backends() {
        let requests =
            ["a", "b", "c", "d"].map(|letter| json!({ "prompt": "s".repeat(100) + &letter.repeat(10) + "\n" }));
        let results = try_complete_all(&mut model.create_concurrent_context(4), &requests);
        assert_eq!(
            Vec::from_iter(results.into_iter().flatten().map(|result| result.usage.cached_tokens)),
            [0, 100, 100, 100]
        );
    }
}

#[test]
fn without_a_checkpoint_budget_answers_are_still_right() {
    for model in iter_backends().filter(|model| model.capabilities.is_recurrent) {
        let mut context = model.create_context_with(Settings { checkpoint_budget: Some(0), ..Settings::default() });
        for question in ["x", "y"] {
            assert!(count_prefill_tokens(&mut context, create_chat(&"s".repeat(50), question)) > 50);
        }
    }
}

#[test]
fn a_guided_request_for_no_tokens_ends() {
    for model in iter_backends() {
        let request = json!({
            "prompt": "p".repeat(100), "negative_prompt": "n".repeat(7), "sampling": { "cfg_scale": 2 }, "n_predict": 0,
        });
        assert_eq!(complete(&mut model.create_context(), request).finish_reason, Some(FinishReason::Length));
        assert_eq!(model.take_passes().concat().len(), 107);

        // Either prompt may be cached entirely.
        let mut context = model.create_context();
        for (prompt, negative_prompt) in [("first", "no"), ("second", "no"), ("second", "other"), ("second", "other")] {
            let request = json!({
                "prompt": prompt, "negative_prompt": negative_prompt, "sampling": { "cfg_scale": 2 }, "n_predict": 0,
            });
            assert_eq!(complete(&mut context, request).finish_reason, Some(FinishReason::Length));
        }
    }
}
