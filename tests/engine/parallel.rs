//! Continuous batching.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tramline::engine::FinishReason;

use crate::support::mock_backend::{MockBackend, StateKind};
use crate::support::{peek_next_id, run_all, run_command, try_complete_all};

fn generate_request() -> impl Strategy<Value = Value> {
    let constraints = vec![
        json!({}),
        json!({ "regex": "(ab[c-f]{2} )+" }),
        json!({ "json_schema": { "items": { "type": "boolean" } } }),
    ];
    (0..40_usize, "[xy]{0,12}", prop::sample::select(constraints), 0..100, 0..60, prop::bool::weighted(0.2)).prop_map(
        |(prefix_length, suffix, constraint, seed, n_predict, is_guided)| {
            json!({
                "prompt": format!("{}{suffix}\n", "s".repeat(prefix_length)), "constraint": constraint, "n_predict": n_predict,
                "sampling": { "seed": seed, "cfg_scale": if is_guided { 2 } else { 1 } }, "negative_prompt": is_guided.then_some("n\n"),
            })
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn each_request_gets_the_answer_that_it_would_alone(
        requests in prop::collection::vec(generate_request(), 2..9),
        (count, batch_size, max_outputs, context_size) in (2..=4_usize, 2..40_usize, 2..16_usize, 60..300_usize),
        state_kind in prop::sample::select(StateKind::ALL.to_vec()),
    ) {
        let mut model = MockBackend::with_output("abcd abcd abef abcd").with_state_kind(state_kind);
        model.target_logit = 5.0;
        (model.capabilities.batch_size, model.capabilities.max_outputs) = (batch_size, max_outputs);
        model.capabilities.context_size = context_size;
        let [solo, concurrent] = [1, count].map(|count| {
            let results = try_complete_all(&mut model.create_concurrent_context(count), &requests);
            Vec::from_iter(results.into_iter().map(|result| result.map(|result| (result.text, result.finish_reason.unwrap())).unwrap()))
        });
        prop_assert_eq!(solo, concurrent);
    }
}

#[test]
fn batches_are_shared_and_a_common_prefix_is_evaluated_once() {
    let model = MockBackend::with_output("qwxz jvkb 7390");
    let requests = ["a", "b", "c", "d"]
        .map(|suffix| json!({ "prompt": format!("{}{suffix}\n", "s".repeat(100)), "speculative": false }));
    let results = try_complete_all(&mut model.create_concurrent_context(4), &requests);
    assert_eq!(
        Vec::from_iter(results.into_iter().map(|result| result.unwrap().usage.cached_tokens)),
        [0, 100, 100, 100]
    );
    let passes = model.passes.lock().unwrap();
    assert_eq!(passes.concat().iter().filter(|&&token| token == u32::from(b's')).count(), 100);
    assert!(passes.len() < 22, "{}", passes.len());
}

#[test]
fn aborting_one_request_costs_the_others_no_forward_pass() {
    for state_kind in StateKind::ALL {
        let mut model = MockBackend::with_output("abcdefgh").with_state_kind(state_kind);
        model.cancel_during_pass(4, vec![peek_next_id() + 1]);
        let requests = ["x", "y", "z"].map(|letter| json!({ "prompt": format!("{letter}\n"), "speculative": false }));
        let results: Vec<_> =
            try_complete_all(&mut model.create_concurrent_context(3), &requests).into_iter().flatten().collect();
        let expected =
            [("abcdefgh", FinishReason::Stop), ("abcd", FinishReason::Abort), ("abcdefgh", FinishReason::Stop)];
        assert_eq!(
            Vec::from_iter(results.iter().map(|result| (result.text.as_str(), result.finish_reason.unwrap()))),
            expected
        );
        let batch_sizes: Vec<_> = model.take_passes().iter().map(Vec::len).collect();
        assert_eq!(batch_sizes, [6, 3, 3, 3, 3, 2, 2, 2, 2], "{state_kind:?}");
    }
}

#[test]
fn another_command_waits_for_the_completions_before_it_and_blocks_those_after() {
    let mut context = MockBackend::with_output("ok").create_concurrent_context(4);
    let completion = json!({ "complete": { "prompt": format!("{}\n", "s".repeat(50)) } });
    let outcomes = run_all(&mut context, vec![completion.clone(), json!("clear_cache"), completion]);
    let cached = outcomes
        .into_iter()
        .flatten()
        .filter(|result| result.finish_reason.is_some())
        .map(|result| result.usage.cached_tokens);
    assert_eq!(Vec::from_iter(cached), [0, 0]);
    assert_eq!(run_command(&mut context, json!({ "set_concurrency": 5 })).unwrap_err().code, "ERR_INVALID_OPTION");
}
