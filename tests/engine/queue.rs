//! The order in which commands start, and that no request holds up another.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use serde_json::{Value, json};
use tramline::backend::CostTable;
use tramline::backend::{BackendError, PooledChunk, PoolingModel, PoolingTask};
use tramline::engine::{Event, FinishReason, RequestStatus, Settings};
use tramline::vocab::Token;

use crate::support::mock_backend::{MockBackend, StateKind};
use crate::support::{Client, peek_next_id};

fn create_long_request() -> Value {
    json!({ "prompt": "go\n", "constraint": { "regex": "a{1500}" }, "speculative": false })
}

/// Takes one forward pass per token.
struct CountingPoolingModel;

impl PoolingModel for CountingPoolingModel {
    fn validate_inputs(&self, _: PoolingTask, _: &[Vec<Token>]) -> Result<(), BackendError> {
        Ok(())
    }

    fn pool_batch(&mut self, _: &[Vec<Token>], start: usize, _: &AtomicBool) -> Result<Vec<PooledChunk>, BackendError> {
        Ok(vec![PooledChunk { token_count: 1, vector: vec![start as f32] }])
    }
}

#[test]
fn embeddings_and_completions_do_not_wait_for_each_other() {
    let settings =
        Settings { concurrency: Some(2), pooling_model: Some(Box::new(CountingPoolingModel)), ..Settings::default() };
    let mut context = MockBackend::with_output("ok").create_context_with(settings);
    let mut client = Client::new(&mut context);
    let running = client.submit_completion(create_long_request());
    let embeddings = ["x".repeat(300), "y".into()]
        .map(|text| client.submit(json!({ "embed": { "texts": [text], "embd_normalize": -1 } })));
    let ngram_save = client.submit(json!({ "save_ngram_cache": "/missing/cache" }));
    let later = client.submit_completion(json!({ "prompt": "go\n" }));

    assert_eq!(client.wait_for(later).unwrap().text, "ok");
    assert!(client.take_result(embeddings[0]).is_none());
    client.wait_for(embeddings[1]).unwrap();
    assert!(client.take_result(running).is_none() && client.take_result(ngram_save).is_none());
}

#[test]
fn a_schema_that_is_compiling_holds_up_no_other_request_and_aborts_at_once() {
    let suffixes = "id at by url key name type code date time size count list path hash text flag mode kind note";
    let patterns =
        Value::from_iter(suffixes.split(' ').map(|suffix| (format!("_{suffix}$"), json!({ "type": "string" }))));
    let schema = json!({ "type": "object", "patternProperties": patterns, "additionalProperties": false });
    let settings =
        Settings { concurrency: Some(2), task_timeout: Some(Duration::from_millis(1)), ..Settings::default() };
    let mut context = MockBackend::with_output("ok").create_context_with(settings);
    let mut client = Client::new(&mut context);
    let slow = client.submit_completion(json!({ "prompt": "go\n", "constraint": { "json_schema": schema } }));
    let quick = client.submit_completion(json!({ "prompt": "go\n" }));
    assert_eq!(client.wait_for(quick).unwrap().text, "ok");
    assert_eq!(client.context.queue().get_status().active[0].status, RequestStatus::Preprocessing);

    client.context.queue().cancel(slow);
    client.dispatch_events();
    assert_eq!(client.take_result(slow).unwrap().unwrap().finish_reason, Some(FinishReason::Abort));
    assert!(!client.step());
}

#[test]
fn a_long_prompt_delays_a_short_request_by_a_few_passes() {
    for kind in StateKind::ALL {
        let model = MockBackend::with_output("abcdef").with_state_kind(kind);
        let mut context = model.create_concurrent_context(2);
        let mut client = Client::new(&mut context);
        client.submit_completion(json!({ "prompt": "x".repeat(1900) + "\n" }));
        let short = client.submit_completion(json!({ "prompt": "go\n", "speculative": false }));
        assert_eq!(client.wait_for(short).unwrap().text, "abcdef");
        // Alone it takes 7 passes, and the long prompt takes 60.
        assert!(model.take_passes().len() <= 2 * 7 + 1, "{kind:?}");
    }
}

#[test]
fn prefill_chunks_are_short_while_another_request_decodes() {
    for kind in StateKind::ALL {
        let mut model = MockBackend::with_output("abcdefghijkl").with_state_kind(kind);
        (model.capabilities.batch_size, model.costs) = (512, CostTable::from_roofline(0.2));
        let mut context = model.create_concurrent_context(2);
        let mut client = Client::new(&mut context);
        let short = client.submit_completion(json!({ "prompt": "go\n", "speculative": false }));
        client.wait_until_generating(short);
        let long = client.submit_completion(json!({ "prompt": "x".repeat(1900) + "\n" }));
        client.wait_for(short).unwrap();
        let get_max_length = || model.take_passes().iter().map(Vec::len).max().unwrap();
        assert!((32..=41).contains(&get_max_length()), "{kind:?}");
        client.wait_for(long).unwrap();
        assert!(get_max_length() > 256, "{kind:?}");
    }
}

#[test]
fn an_abort_is_reported_during_the_forward_pass() {
    let (mut model, id) = (MockBackend::with_output("ok"), peek_next_id());
    model.on_forward = Arc::new(move |_, queue| {
        queue.cancel(id);
        assert!(matches!(queue.take_events()[0], Event::Finish { id: finished, .. } if finished == id));
        Ok(())
    });
    let mut context = model.create_context();
    let mut client = Client::new(&mut context);
    client.submit_completion(json!({ "prompt": "go\n" }));
    while client.step() {}
    assert_eq!(model.take_passes().len(), 1);
}

#[test]
fn stopping_the_running_completions_spares_one_that_waits_behind_a_cache_clear() {
    let mut context = MockBackend::with_output("ok").create_concurrent_context(4);
    let mut client = Client::new(&mut context);
    let running = client.submit_completion(create_long_request());
    client.submit(json!("clear_cache"));
    let waiting = client.submit_completion(json!({ "prompt": "go\n" }));
    client.wait_until_generating(running);
    assert_eq!(client.context.queue().cancel_running_completions(), [running]);
    let reasons = [running, waiting].map(|id| client.wait_for(id).unwrap().finish_reason.unwrap());
    assert_eq!(reasons, [FinishReason::Abort, FinishReason::Stop]);
}

#[test]
fn the_status_of_a_long_queue_is_small() {
    let mut context = MockBackend::with_output("ok").create_context();
    let mut client = Client::new(&mut context);
    let ids: Vec<_> = (0..1000).map(|_| client.submit_completion(json!({ "prompt": "go\n" }))).collect();
    client.context.queue().cancel(ids[500]);
    let status = client.context.queue().get_status();
    let ranges: Vec<_> = status.waiting.iter().map(|range| (range.first_id, range.count)).collect();
    assert_eq!((status.active.len(), ranges), (1, vec![(ids[1], 499), (ids[501], 499)]));
}
