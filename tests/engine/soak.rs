//! Random mixes of completions, aborts, failures, sessions and cache clears, on every kind of state.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tramline::backend::{BackendError, CostTable};
use tramline::engine::{FinishReason, Settings};

use crate::support::mock_backend::{MockBackend, StateKind};
use crate::support::{Client, Random, complete, peek_next_id};

const COMMANDS_PER_RUN: usize = 40;

fn create_request(random: &mut Random) -> Value {
    let system = ["", "s", "t"][random.next_in_range(0, 2)].repeat(random.next_in_range(1, 2) * 20);
    let question = "xy"[..random.next_in_range(0, 2)].repeat(random.next_in_range(0, 9));
    let constraint = [json!({}), json!({ "regex": "(ab[c-f]{2} )+" })][random.next_in_range(0, 1)].clone();
    let (is_guided, stop) = (random.next_in_range(0, 5) == 0, ["", "d abe"][random.next_in_range(0, 1)]);
    json!({
        "messages": [{ "role": "system", "content": system }, { "role": "user", "content": question }],
        "constraint": constraint, "n_predict": random.next_in_range(0, 30), "n_probs": 2, "stop": [stop],
        "sampling": { "seed": random.next_in_range(0, 3), "cfg_scale": if is_guided { 2 } else { 1 } },
        "negative_prompt": is_guided.then_some("no\n"),
    })
}

/// Returns how many answers it compared, and how many requests were aborted.
fn run_soak(seed: u64, state_kind: StateKind) -> (usize, usize) {
    let (mut random, directory) = (Random::new(seed), tempfile::tempdir().unwrap());
    let mut reference = MockBackend::with_output("abcd abcd abef abcd");
    (reference.target_logit, reference.capabilities.context_size) = (5.0, random.next_in_range(130, 400));
    let mut model = reference.clone().with_state_kind(state_kind);
    (model.capabilities.batch_size, model.capabilities.max_outputs) =
        (random.next_in_range(2, 40), random.next_in_range(2, 16));
    model.passes = Arc::default();
    if random.next_in_range(0, 2) == 0 {
        model.costs = CostTable::from_roofline(0.01);
        model.costs.shape_change_cost = 1.0;
    }
    let first_id = peek_next_id() as usize;
    model.on_forward = Arc::new(move |index, queue| {
        let mut random = Random::new(seed << 32 | index as u64);
        let active = queue.get_status().active;
        match random.next_in_range(0, 60) {
            0 => queue.cancel(random.next_in_range(first_id, first_id + COMMANDS_PER_RUN) as u32),
            1 if !active.is_empty() => queue.cancel(active[random.next_in_range(0, active.len() - 1)].id),
            2 if index % 8 == 0 => return Err(BackendError::Evaluation("injected".into())),
            _ => {}
        }
        Ok(())
    });
    let mut context = model.create_context_with(Settings {
        concurrency: Some(4),
        checkpoint_budget: Some(random.next_in_range(0, 8) * size_of::<u64>()),
        // Without a timeout, requests join a batch whenever their tasks happen to end.
        task_timeout: seed.is_multiple_of(2).then_some(Duration::ZERO),
        ..Settings::default()
    });

    let (mut client, mut requests, mut other_ids) = (Client::new(&mut context), BTreeMap::new(), Vec::new());
    for _ in 0..COMMANDS_PER_RUN {
        let path = directory.path().join(random.next_in_range(0, 2).to_string());
        let (request, mut files) = (create_request(&mut random), json!({}));
        match random.next_in_range(0, 16) {
            0 => other_ids.push(client.submit(json!("clear_cache"))),
            1 => other_ids.push(client.submit(json!({ "load_session": path }))),
            2 => other_ids.push(client.submit(json!({ "save_session": path }))),
            3 => files = json!({ "save_state_path": path, "save_state_size": random.next_in_range(0, 60) }),
            4 => files = json!({ "save_state_path": path, "save_prompt_state_path": directory.path().join("0") }),
            5 if path.exists() => files = json!({ "load_state_path": path }),
            _ => {}
        }
        let mut submitted = request.clone();
        submitted["files"] = files;
        requests.insert(client.submit_completion(submitted), request);
        (0..random.next_in_range(0, 12)).for_each(|_| _ = client.step());
    }

    let expected_codes =
        ["ERR_MODEL_EVALUATION", "ERR_ABORTED", "ERR_SESSION_IO", "ERR_SESSION_AMBIGUOUS", "ERR_SESSION_EMPTY"];
    for error in other_ids.into_iter().filter_map(|id| client.wait_for(id).err()) {
        assert!(expected_codes.contains(&error.code) && !error.message.contains("KV cache full"), "{error:?}");
    }
    let (mut compared_count, mut aborted_count) = (0, 0);
    for (id, mut request) in requests {
        let Ok(result) =
            client.wait_for(id).inspect_err(|error| assert!(error.message.contains("injected"), "{error:?}"))
        else {
            continue;
        };
        request["speculative"] = false.into();
        let expected = complete(&mut reference.create_context(), request);
        if result.finish_reason == Some(FinishReason::Abort) {
            assert!(expected.text.starts_with(&result.text), "seed {seed}, {state_kind:?}");
            aborted_count += 1;
        } else {
            let actual = (result.text, result.finish_reason, result.probabilities);
            assert_eq!(
                actual,
                (expected.text, expected.finish_reason, expected.probabilities),
                "seed {seed}, {state_kind:?}"
            );
            compared_count += 1;
        }
    }
    while client.step() {}
    (compared_count, aborted_count)
}

#[test]
fn every_finished_answer_equals_its_solo_answer() {
    let run_count = std::env::var("SOAK_RUNS").map_or(12, |text| text.parse().unwrap());
    for state_kind in StateKind::ALL {
        let (compared, aborted): (Vec<_>, Vec<_>) =
            (0..run_count).map(|seed| run_soak(seed as u64, state_kind)).unzip();
        assert!(compared.iter().sum::<usize>() > run_count * COMMANDS_PER_RUN / 2, "{compared:?}");
        assert!(aborted.iter().sum::<usize>() >= run_count, "{aborted:?}");
    }
}
