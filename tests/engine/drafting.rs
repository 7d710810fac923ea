//! Speculative decoding saves forward passes, and must never change the answer.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::support::mock_backend::{GreedyTokenizer, MockBackend, StateKind, TURN};
use crate::support::{Completion, complete, iter_corruptions, run_command};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value, json};
use tramline::backend::{CostTable, ExpertTraffic, Roofline, Tokenizer};
use tramline::draft::{CostEstimator, DraftBudget, DraftContext, Drafter, DrafterOptions};
use tramline::engine::{SamplingContext, Settings};
use tramline::grammar::{ByteCursor, ConstraintOptions, Grammar, GrammarError, Matcher};
use tramline::vocab::{Token, TokenSet};

const RECORD: &str = r#"{"name": "Marguerite Vandersloot", "age": 41}"#;
/// Nothing in a prompt or a grammar predicts it.
const SECRET: &str = "qwxz jvkb 7390 plmf ydgh";

fn get_constraints() -> [Value; 4] {
    let properties = json!({ "name": { "type": "string", "maxLength": 30 }, "age": { "type": "integer" } });
    [
        json!({ "json_schema": { "type": "object", "properties": properties, "required": ["name", "age"] } }),
        json!({ "grammar": r#"root ::= "{\"name\": \"" [a-zA-Z ]{1,30} "\", " ("\"age\": " [0-9]+)? "}""# }),
        json!({ "regex": r#"\{"name": [ -~]{0,40}"# }),
        json!({}),
    ]
}

fn get_samplers() -> Vec<Value> {
    vec![
        json!({}),
        json!({ "dry_multiplier": 0.8, "dry_allowed_length": 1 }),
        json!({ "top_n_sigma": 1.5, "typ_p": 0.8, "dynatemp_range": 0.5 }),
        json!({ "xtc_probability": 0.5, "xtc_threshold": 0.05 }),
        json!({ "mirostat": 1 }),
        json!({ "mirostat": 2 }),
        json!({ "ignore_eos": true }),
        json!({ "cfg_scale": 1.5 }),
    ]
}

fn create_context_with_drafter(model: &MockBackend, drafter: DrafterOptions) -> SamplingContext {
    model.create_context_with(Settings { drafter, ..Settings::default() })
}

fn count_passes(context: &mut SamplingContext) -> usize {
    let result = complete(context, json!({ "prompt": "go\n" }));
    assert_eq!(result.text, SECRET);
    result.usage.decode_passes
}

#[test]
fn the_answer_is_the_same_with_any_drafts() {
    let backend_settings = (prop::sample::select(StateKind::ALL.to_vec()), 1.0..12.0_f32, 2..40_usize, 50..120_usize);
    let sampler_settings =
        (prop::sample::select(get_samplers()), prop::sample::select(vec![0.0, 0.7, 1.6]), 0..50, 1.0..1.4, 0..1000);
    let request_settings =
        (prop::sample::select(get_constraints().to_vec()), 1..80, prop::sample::select(vec!["cut", "close"]));
    let strategy = (backend_settings, sampler_settings, request_settings, any::<[bool; 3]>());
    let config = ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    // For each kind of state, the requests with an accepted draft token and those with a rejected one.
    let draft_counts = RefCell::new([[0; 2]; StateKind::ALL.len()]);

    let result = TestRunner::new(config).run(&strategy, |(backend, sampler, request, flags)| {
        let (state_kind, target_logit, batch_size, context_size) = backend;
        let (mut sampling, temperature, top_k, penalty, seed) = sampler;
        let ((constraint, n_predict, on_limit), [has_draft_model, context_shift, pads_batches]) = (request, flags);
        let mut model = MockBackend::with_output(RECORD);
        model.target_logit = target_logit;
        (model.capabilities.batch_size, model.capabilities.context_size) = (batch_size, context_size);
        let basics = json!({ "temperature": temperature, "top_k": top_k, "penalty_repeat": penalty, "seed": seed });
        sampling.as_object_mut().unwrap().extend(basics.as_object().unwrap().clone());
        let run_request = |context: &mut SamplingContext, speculative: bool| {
            let request = json!({
                "prompt": "Marguerite Vandersloot is 41.\n", "constraint": constraint, "sampling": sampling, "stop": ["41}"],
                "n_predict": n_predict, "on_limit": on_limit, "speculative": speculative, "n_probs": 2,
                "negative_prompt": sampling.get("cfg_scale").map(|_| "no\n"),
            });
            let Completion { text, finish_reason, complete, usage, probabilities, .. } = complete(context, request);
            ((text, finish_reason, complete, usage.generated_tokens, probabilities), usage)
        };
        let (expected, _) = run_request(&mut model.create_context_with(Settings { context_shift, ..Settings::default() }), false);

        let mut small = MockBackend::with_output(RECORD).with_state_kind(state_kind);
        small.capabilities.weight_bytes = 10;
        let drafter = DrafterOptions { draft_model: has_draft_model.then(|| Box::new(small) as _), ..DrafterOptions::default() };
        model.costs.shape_change_cost = pads_batches.into();
        let settings = Settings { drafter, context_shift, ..Settings::default() };
        let mut context = model.with_state_kind(state_kind).create_context_with(settings);
        for _cold_then_warm in 0..3 {
            let (actual, usage) = run_request(&mut context, true);
            prop_assert_eq!(&actual, &expected);
            let counts = &mut draft_counts.borrow_mut()[StateKind::ALL.iter().position(|&kind| kind == state_kind).unwrap()];
            counts[0] += usize::from(usage.accepted_draft_tokens > 0);
            counts[1] += usize::from(usage.accepted_draft_tokens < usage.draft_tokens);
        }
        Ok(())
    });
    result.unwrap();
    assert!(draft_counts.borrow().as_flattened().iter().all(|&count| count >= 50), "{draft_counts:?}");
}

#[test]
fn drafts_propose_the_declared_order_when_any_order_is_allowed() {
    let keys = ["wind", "tide", "moon", "haze", "swell", "rain"];
    let output = format!("{{{}}}", keys.map(|key| format!(r#""{key}": null"#)).join(", "));
    let properties = Value::from_iter(keys.map(|key| (key, json!({ "type": "null" }))));
    let [declared, any] = ["declared", "any"].map(|key_order| {
        let schema = json!({ "type": "object", "properties": properties, "required": keys });
        let request = json!({ "prompt": "go\n", "constraint": { "json_schema": schema, "key_order": key_order } });
        let result =
            complete(&mut MockBackend::with_output(output.as_str()).create_context_with(Settings::default()), request);
        assert_eq!(result.text, output);
        result.usage.decode_passes
    });
    assert!(any <= declared + 1, "any={any}, declared={declared}");
}

/// Allows one text, and exhausts its step budget after `max_length` tokens of it.
struct ExhaustingMatcher {
    inner: Box<dyn Matcher>,
    length: usize,
    max_length: usize,
    fails_in_mask: bool,
}

impl ExhaustingMatcher {
    fn check_length(&self, length: usize) -> Result<(), GrammarError> {
        if length > self.max_length { Err(GrammarError::TooComplex { problem: "budget".into() }) } else { Ok(()) }
    }
}

impl Matcher for ExhaustingMatcher {
    fn compute_mask(&mut self) -> Result<Arc<TokenSet>, GrammarError> {
        self.check_length(self.length).and_then(|()| self.inner.compute_mask())
    }

    fn consume_token(&mut self, token: Token) -> Result<bool, GrammarError> {
        self.check_length(self.length + usize::from(!self.fails_in_mask))?;
        self.length += 1;
        self.inner.consume_token(token)
    }

    fn rollback(&mut self, count: usize) -> Result<(), GrammarError> {
        self.length -= count;
        self.inner.rollback(count)
    }

    fn is_complete(&mut self) -> Result<bool, GrammarError> {
        self.inner.is_complete()
    }

    fn find_completion_suffix(&mut self) -> Option<Vec<u8>> {
        self.inner.find_completion_suffix()
    }

    fn with_byte_cursor(&mut self, visit: &mut dyn FnMut(&mut dyn ByteCursor)) -> Result<(), GrammarError> {
        self.inner.with_byte_cursor(visit)
    }

    fn fork(&self) -> Box<dyn Matcher> {
        Box::new(Self { inner: self.inner.fork(), ..*self })
    }
}

#[test]
fn a_draft_that_enters_a_branch_past_the_step_budget_ends_there() {
    let vocabulary = GreedyTokenizer.vocabulary();
    let options = ConstraintOptions::from_json(r#"{ "regex": "uvwxyz" }"#).unwrap();
    let grammar = Grammar::compile(&options).unwrap().unwrap();
    let budget =
        DraftBudget { costs: Arc::new(CostTable::from_roofline(1e-4)), decode_request_count: 1, max_tokens: 15 };
    for (max_length, fails_in_mask) in [(0, false), (0, true), (3, false), (3, true)] {
        let inner = grammar.create_matcher(vocabulary).unwrap();
        let mut matcher = ExhaustingMatcher { inner, length: 0, max_length, fails_in_mask };
        let (drafter, mask) =
            (Drafter::new(vocabulary.clone(), 1000, DrafterOptions::default()), matcher.compute_mask().ok());
        let (tokens, is_cancelled) = (&mut vec![TURN], &AtomicBool::new(false));
        let context = DraftContext { tokens, matcher: Some(&mut matcher), mask, is_cancelled };
        let draft = drafter.propose_draft(&mut drafter.begin_request(&[TURN]), context, &budget).unwrap();
        assert_eq!(draft.tokens, GreedyTokenizer.encode(&"uvwxyz"[..max_length], false).unwrap());
        assert_eq!((draft.masks.len(), matcher.length), (max_length + 1, 0));
    }
}

/// The total cost of a few requests' forward passes on a device with these costs.
fn get_total_cost(costs: &CostTable, planning_costs: &CostTable, speculative: bool) -> f32 {
    let mut model = MockBackend::with_output(RECORD);
    (model.target_logit, model.costs) = (6.0, planning_costs.clone());
    let mut context = model.create_context();
    for seed in 0..30 {
        let request = json!({ "prompt": "Marguerite is 41.\n", "constraint": get_constraints()[0], "sampling": { "seed": seed }, "speculative": speculative });
        complete(&mut context, request);
    }
    let sizes: Vec<_> = model.take_passes().iter().map(Vec::len).collect();
    let shape_change_count = sizes.windows(2).filter(|pair| pair[0] != pair[1]).count();
    sizes.into_iter().map(|size| costs.get_cost(size)).sum::<f32>()
        + shape_change_count as f32 * costs.shape_change_cost
}

#[test]
fn draft_sizes_follow_the_cost_table() {
    let mut tables = [
        CostTable::from_samples(&[(1, 1.0), (256, 1.5)]),
        CostTable::from_samples(&[(1, 1.0), (2, 1.7)]),
        CostTable::from_samples(&[(1, 1.0), (4, 1.05), (5, 3.0), (256, 9.0)]),
        CostTable::from_samples(&[(1, 1.0), (8, 1.3), (256, 5.0)]),
    ];
    tables[3].shape_change_cost = 2.0;
    for costs in &tables {
        let cost = get_total_cost(costs, costs, true);
        assert!(cost <= get_total_cost(costs, costs, false), "{costs:?}");
        let other_costs = tables.iter().filter(|&other| other != costs).map(|other| get_total_cost(costs, other, true));
        assert!(cost <= 1.02 * other_costs.fold(f32::INFINITY, f32::min), "{costs:?}");
    }
}

#[test]
fn the_cost_table_converges_to_the_observed_expert_traffic() {
    let create_model = |miss_rate| Roofline { token_cost: 0.1, experts: ExpertTraffic { fraction: 0.7, miss_rate } };
    let (initial, actual) = (create_model(0.94), create_model(0.5));
    assert!(initial.predict_cost(8) > 2.0 * actual.predict_cost(8));
    let mut estimator = CostEstimator::new(initial.to_table(true));
    for token_count in (2..10).cycle().take(200) {
        let latency = Duration::from_secs_f32(0.02 * actual.predict_cost(token_count));
        estimator.record_forward(token_count, actual.experts.predict_ratio(token_count), latency);
    }
    for token_count in [2, 4, 8, 16] {
        assert!((estimator.get_table().get_cost(token_count) / actual.predict_cost(token_count) - 1.0).abs() < 0.05);
    }
}

#[test]
fn the_cost_table_converges_to_any_shape_while_the_speed_varies() {
    let shapes = [
        CostTable::from_samples(&[(1, 1.0), (2, 1.3), (3, 1.85), (8, 3.8), (16, 7.0)]),
        CostTable::from_samples(&[(1, 1.0), (4, 1.1), (16, 2.0)]),
        CostTable::from_samples(&[(1, 1.0), (3, 1.1), (4, 1.9), (16, 4.0)]),
    ];
    for actual in shapes {
        let initial = Roofline { token_cost: 0.12, experts: ExpertTraffic::default() };
        let mut estimator = CostEstimator::new(initial.to_table(true));
        let draft_counts = [90, 1, 2, 9, 1, 4, 16, 3, 7].repeat(8);
        // Prose follows, in one-token passes.
        for (index, token_count) in draft_counts.into_iter().chain([1; 200]).enumerate() {
            let slowdown = [1.0, 1.5, 0.8][index / 25 % 3] * if index % 31 == 0 { 4.0 } else { 1.0 };
            let latency = Duration::from_secs_f32(0.03 * slowdown * actual.get_cost(token_count));
            estimator.record_forward(token_count, 1.0, latency);
        }
        let table = estimator.get_table();
        for token_count in [2, 3, 4, 8, 16] {
            let ratio = table.get_cost(token_count) / table.get_cost(1) / actual.get_cost(token_count);
            assert!((ratio - 1.0).abs() < 0.1, "{ratio} at {token_count} tokens");
        }
    }
}

#[test]
fn keys_and_copied_values_take_few_passes() {
    for constraint in &get_constraints()[..2] {
        let request = json!({ "prompt": "Our guest, Marguerite Vandersloot, is 41.\n", "constraint": constraint });
        let result = complete(&mut MockBackend::with_output(RECORD).create_context(), request);
        assert_eq!(result.text, RECORD);
        assert!(
            3 * result.usage.decode_passes <= result.usage.generated_tokens
                && result.usage.accepted_draft_tokens <= result.usage.draft_tokens,
            "{result:?}"
        );
    }
}

#[test]
fn there_are_no_drafts_when_turned_off() {
    let model = MockBackend::with_output(RECORD);
    let mut context = model.create_context_with(Settings { speculative: Some(false), ..Settings::default() });
    let result = complete(&mut context, json!({ "prompt": "go\n", "constraint": get_constraints()[0] }));
    assert_eq!((result.text.as_str(), result.usage.draft_tokens), (RECORD, 0));
}

#[test]
fn earlier_outputs_help_until_the_cache_is_cleared() {
    let mut context = MockBackend::with_output(SECRET).create_context();
    let (cold, warm) = (count_passes(&mut context), count_passes(&mut context));
    assert!(3 * warm < cold, "{warm} against {cold}");
    run_command(&mut context, json!("clear_cache")).unwrap();
    assert_eq!(count_passes(&mut context), cold);
}

#[test]
fn without_learning_no_request_helps_another() {
    let mut context = create_context_with_drafter(
        &MockBackend::with_output(SECRET),
        DrafterOptions { learning: false, ..DrafterOptions::default() },
    );
    assert_eq!(count_passes(&mut context), count_passes(&mut context));
}

#[test]
fn a_draft_model_proposes_what_no_ngram_predicts() {
    let (model, mut small) = (MockBackend::with_output(SECRET), MockBackend::with_output(SECRET));
    small.capabilities.weight_bytes = 20;
    let helped = count_passes(&mut create_context_with_drafter(
        &model,
        DrafterOptions { draft_model: Some(Box::new(small)), ..DrafterOptions::default() },
    ));
    assert!(3 * helped < count_passes(&mut model.create_context()), "{helped}");
}

#[test]
fn the_cache_keeps_within_its_memory() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("cache");
    let mut context = create_context_with_drafter(
        &MockBackend::with_output(SECRET),
        DrafterOptions { max_bytes: 8000, ..DrafterOptions::default() },
    );
    let last = (0..40).map(|_| count_passes(&mut context)).last().unwrap();
    run_command(&mut context, json!({ "save_ngram_cache": path })).unwrap();
    assert!(std::fs::metadata(path).unwrap().len() < 300 && last < 5, "{last}");
}

#[test]
fn a_saved_cache_helps_a_new_context_and_a_damaged_one_is_refused() {
    let (model, directory) = (MockBackend::with_output(SECRET), tempfile::tempdir().unwrap());
    let path = directory.path().join("cache");
    let mut first = model.create_context();
    let cold = count_passes(&mut first);
    assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 0);
    run_command(&mut first, json!({ "save_ngram_cache": path })).unwrap();

    let mut second = model.create_context();
    run_command(&mut second, json!({ "load_ngram_cache": path })).unwrap();
    let saved = std::fs::read(&path).unwrap();
    for corrupted in iter_corruptions(&saved) {
        std::fs::write(&path, corrupted).unwrap();
        assert_eq!(
            run_command(&mut second, json!({ "load_ngram_cache": path })).unwrap_err().code,
            "ERR_NGRAM_CACHE_INVALID"
        );
    }
    assert!(2 * count_passes(&mut second) < cold);
    let missing_path = directory.path().join("missing/cache");
    assert_eq!(
        run_command(&mut second, json!({ "save_ngram_cache": missing_path })).unwrap_err().code,
        "ERR_NGRAM_CACHE_IO"
    );
}

#[test]
fn a_version_1_cache_opens_whole() {
    let (directory, stored) = (tempfile::tempdir().unwrap(), "tests/fixtures/ngram-cache-v1.bin");
    let (mut context, copy) = (MockBackend::with_output(SECRET).create_context(), directory.path().join("copy"));
    run_command(&mut context, json!({ "load_ngram_cache": stored })).unwrap();
    run_command(&mut context, json!({ "save_ngram_cache": copy })).unwrap();
    assert!(std::fs::read(copy).unwrap().ends_with(format!("\0{RECORD}\0{SECRET}").as_bytes()));
}
