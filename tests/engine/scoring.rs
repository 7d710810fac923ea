//! The log-probabilities of continuations.

use serde_json::{Value, json};
use tramline::backend::Tokenizer;

use crate::support::mock_backend::{GreedyTokenizer, MockBackend, StateKind};
use crate::support::{Client, create_completion_command, peek_next_id, run_all, run_command};

const PREFILL: &str = "Label:";
const LABELS: [&str; 6] =
    [" the card.", " the card arrived late again.", " the cash.", " other.", "  <end>.", " \u{e9}t\u{e9}."];

fn create_command(labels: &[&str]) -> Value {
    let continuations = Vec::from_iter(labels.iter().map(|text| json!({ "text": text, "estimates": [], "bias": 0 })));
    let messages = json!([{ "role": "user", "content": "Where is it?" }]);
    json!({ "score": { "messages": messages, "prefill_text": PREFILL, "continuations": continuations } })
}

fn create_backend() -> MockBackend {
    let mut backend = MockBackend::with_output([PREFILL, LABELS[1]].concat());
    backend.target_logit = 8.0;
    backend
}

fn split_rows(mut values: &[f32]) -> Vec<&[f32]> {
    std::iter::from_fn(|| {
        let length = *values.split_off_first()? as usize;
        values.split_off(..length)
    })
    .collect()
}

/// Compares with the definition, one token at a time.
fn assert_exact(backend: &MockBackend, label: &str, row: &[f32]) {
    let mut context = GreedyTokenizer.encode(&format!("user: Where is it?<end><turn>{PREFILL}"), true).unwrap();
    let tokens = GreedyTokenizer.encode(label, false).unwrap();
    assert_eq!(row.len(), tokens.len());
    for (token, actual) in tokens.into_iter().zip(row) {
        let logits = backend.compute_logits(&context, &None);
        let expected = logits[token as usize] - logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        assert!((actual - expected).abs() < 1e-4, "{label:?}: {actual} is not {expected}");
        context.push(token);
    }
}

#[test]
fn scores_are_exact_for_every_state_kind_beside_other_requests() {
    for state_kind in StateKind::ALL {
        let (backend, command) = (create_backend().with_state_kind(state_kind), create_command(&LABELS));
        let completion = create_completion_command(&json!({ "prompt": "<turn>" }));
        let results = run_all(&mut backend.create_concurrent_context(3), vec![command.clone(), completion, command]);
        assert_eq!(results[1].as_ref().unwrap().text.as_bytes(), backend.output);
        for result in [&results[0], &results[2]] {
            let rows = split_rows(&result.as_ref().unwrap().values);
            assert_eq!(rows.len(), LABELS.len());
            LABELS.iter().zip(rows).for_each(|(label, row)| assert_exact(&backend, label, row));
        }
    }
}

#[test]
fn max_deficit_skips_the_estimates_far_below_a_finished_score() {
    let (backend, mut command) = (create_backend(), create_command(&[LABELS[1], LABELS[3], LABELS[5]]));
    let request = &mut command["score"];
    request["max_deficit"] = 50.into();
    request["continuations"][1]["bias"] = (-20).into();
    request["continuations"][2]["bias"] = (-90).into();
    let values = run_command(&mut backend.create_context(), command).unwrap().values;
    let rows = split_rows(&values);
    assert_exact(&backend, LABELS[3], rows[1]);
    assert_eq!(rows[2].last(), Some(&0.0));
}

#[test]
fn max_count_finishes_the_best_estimates_and_leaves_the_others() {
    let (backend, mut command) = (create_backend(), create_command(&LABELS));
    let request = &mut command["score"];
    request["max_count"] = 2.into();
    request["continuations"][1]["bias"] = 60.into();
    request["continuations"][3]["bias"] = 50.into();
    request["continuations"][5]["estimates"] = json!([-1, -2, -3, -4, -5, -6, -7]);
    let values = run_command(&mut backend.create_context(), command).unwrap().values;
    let rows = split_rows(&values);
    [1, 3].into_iter().for_each(|index| assert_exact(&backend, LABELS[index], rows[index]));
    // The first token is shared with a finished continuation, whose logits also score the second.
    assert_eq!(rows[5][2..], [-3.0, -4.0, -5.0, -6.0, -7.0]);
}

#[test]
fn the_prompt_is_prefilled_once() {
    let backend = create_backend();
    run_command(&mut backend.create_context(), create_command(&LABELS)).unwrap();
    assert_eq!(backend.take_passes().concat().into_iter().filter(|&token| token == u32::from(b'W')).count(), 1);
}

#[test]
fn a_continuation_that_exceeds_the_context_is_refused() {
    let command = create_command(&["a", &"b".repeat(2048)]);
    assert_eq!(run_command(&mut create_backend().create_context(), command).unwrap_err().code, "ERR_PROMPT_TOO_LONG");
}

#[test]
fn cancellation_leaves_the_context_usable() {
    let (mut backend, command) = (create_backend(), create_command(&LABELS));
    backend.cancel_during_pass(2, vec![peek_next_id()]);
    let mut context = backend.create_context();
    let mut client = Client::new(&mut context);
    let [cancelled_id, next_id] = [client.submit(command.clone()), client.submit(command)];
    assert_eq!(client.wait_for(cancelled_id).unwrap_err().code, "ERR_ABORTED");
    assert_exact(&backend, LABELS[0], split_rows(&client.wait_for(next_id).unwrap().values)[0]);
}
