//! The whole llama.cpp path, on small random models of other families than the one that the Node tests load.
#![cfg(feature = "llama")]

#[path = "../support/mod.rs"]
mod support;
mod vision;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use llama_cpp_sys_2::*;
use serde_json::{Value, json};
use support::models::{Family, requantize, requantize_with_output_type, write_adapter};
use support::{Random, RequestResult, complete, run_command, try_complete, try_complete_all};
use tramline::backend::{Adapter, AdapterLoader, Backend, BatchEntry, Tokenizer};
use tramline::engine::{SamplingContext, Usage};
use tramline::host::{LoadOptions, load};
use tramline::kernels::InstructionSet;
use tramline::llama::{CacheType, Context, ContextOptions, Model, ModelOptions};
use tramline::vocab::Token;

const FILE_TYPES: [llama_ftype; 5] = [
    LLAMA_FTYPE_MOSTLY_Q4_K_M,
    LLAMA_FTYPE_MOSTLY_Q5_K_M,
    LLAMA_FTYPE_MOSTLY_Q8_0,
    LLAMA_FTYPE_MOSTLY_Q4_0,
    LLAMA_FTYPE_MOSTLY_F16,
];
/// Together with `FILE_TYPES`, these contain every weight format. The quantizer's MXFP4 applies only to experts.
const MORE_FILE_TYPES: [llama_ftype; 6] = [
    LLAMA_FTYPE_MOSTLY_IQ4_XS,
    LLAMA_FTYPE_MOSTLY_IQ4_NL,
    LLAMA_FTYPE_MOSTLY_MXFP4_MOE,
    LLAMA_FTYPE_MOSTLY_Q3_K_M,
    LLAMA_FTYPE_MOSTLY_Q2_K,
    LLAMA_FTYPE_MOSTLY_BF16,
];
const SEQUENCE_LENGTH: usize = 480;
static NO_INTERRUPT: AtomicBool = AtomicBool::new(false);

/// One test at a time, since ggml's threads spin and would starve each other.
fn for_each_model(families: &[Family], file_types: &[llama_ftype], test: impl Fn(Family, &Path)) {
    static LOCK: Mutex<()> = Mutex::new(());
    let (_guard, directory) = (LOCK.lock(), tempfile::tempdir().unwrap());
    for &family in families {
        let (floats, path) = (family.write(directory.path()).unwrap(), directory.path().join("quantized.gguf"));
        for &file_type in file_types {
            eprintln!("{family:?}, file type {file_type}");
            requantize(&floats, &path, file_type);
            test(family, &path);
        }
    }
}

fn load_model(path: &Path, kernels: Option<InstructionSet>) -> Arc<Model> {
    Arc::new(
        Model::load(path, &ModelOptions { kernels, gpu_layers: Some(0), ..ModelOptions::default() }, &mut |_| true)
            .unwrap(),
    )
}

fn create_backend(path: &Path, kernels: Option<InstructionSet>) -> Context {
    Context::new(load_model(path, kernels), &ContextOptions { context_size: Some(512), ..ContextOptions::default() })
        .unwrap()
}

/// Returns the logits of the last `output_count` tokens, of which the last `rollback_count` can be truncated.
fn run_forward(
    context: &mut Context,
    start: usize,
    tokens: &[Token],
    output_count: usize,
    rollback_count: usize,
) -> Vec<Vec<f32>> {
    let entry =
        BatchEntry { sequence: 0, start, tokens, output_masks: &vec![None; output_count], rollback_count, image: None };
    context.forward(&[entry], &NO_INTERRUPT).unwrap();
    context.get_logits().into_iter().map(|row| row.to_vec()).collect()
}

fn load_context(path: &Path, options: LoadOptions) -> SamplingContext {
    load(&LoadOptions { model: path.into(), ..options }, |_| true).unwrap().context
}

/// A request that shares the start of its prompt with the others, and reports every token's probability.
fn create_numbered_request(number: usize) -> Value {
    let prompt = format!("{} {}", "a b c d ".repeat(10), "x y ".repeat(number));
    let sampling = json!({ "temperature": 0.9, "seed": number });
    json!({ "prompt": prompt, "constraint": { "regex": "( a b [a-f]{1,3}){15}" }, "sampling": sampling, "n_probs": 2 })
}

fn create_drafting_request(speculative: bool) -> Value {
    let grammar = r#"root ::= (" a b c " [a-f]{1,3} " ab" ("a" | " x y z")){12}"#;
    let sampling = json!({ "temperature": 0.9, "seed": 4 });
    json!({ "prompt": "a b c ".repeat(4), "constraint": { "grammar": grammar }, "sampling": sampling, "speculative": speculative, "n_probs": 2 })
}

fn generate_tokens(count: usize) -> Vec<Token> {
    let mut random = Random::new(3);
    (0..count).map(|_| random.next_in_range(3, 300) as Token).collect()
}

fn get_distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

/// The mean KL divergence from a 32-bit evaluation of the same weights: ggml's, then each set of kernels'.
fn measure_divergences(path: &Path, tokens: &[Token]) -> (f64, Vec<f64>) {
    let directory = tempfile::tempdir().unwrap();
    let floats = directory.path().join("floats.gguf");
    requantize(path, &floats, LLAMA_FTYPE_ALL_F32);
    let get_log_probabilities = |path: &Path, kernels| -> Vec<f64> {
        let mut context = create_backend(path, kernels);
        // Long batches get ggml's most accurate attention.
        let rows = tokens.chunks_exact(80).enumerate().flat_map(|(index, batch)| {
            let start = 80 * index % SEQUENCE_LENGTH;
            context.truncate(0, start);
            run_forward(&mut context, start, batch, 48, 0)
        });
        rows.flat_map(|row| {
            let total = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            row.into_iter().map(move |logit| f64::from(logit) - total)
        })
        .collect()
    };
    let exact = get_log_probabilities(&floats, None);
    let divergence = |kernels| {
        let terms = exact
            .iter()
            .zip(get_log_probabilities(path, kernels))
            .map(|(exact, actual)| exact.exp() * (exact - actual));
        terms.sum::<f64>() / (tokens.len() / 80 * 48) as f64
    };
    (divergence(None), InstructionSet::available().into_iter().map(Some).map(divergence).collect())
}

fn assert_as_accurate_as_ggml(path: &Path, tokens: &[Token]) {
    let (ggml, ours) = measure_divergences(path, tokens);
    println!(
        "mean KL divergence: ggml {ggml:.3e}, ours {:?}",
        ours.iter().map(|ours| format!("{ours:.3e}")).collect::<Vec<_>>()
    );
    assert!(ggml < 0.05 && ours.iter().all(|&ours| ours <= 1.2 * ggml));
}

#[test]
fn logits_are_as_accurate_as_ggmls() {
    // A mixture's divergence is dominated by the rare tokens whose routing changes, so its mean needs more samples.
    let generate_sequences =
        |family| generate_tokens(SEQUENCE_LENGTH * if family == Family::Qwen3Moe { 30 } else { 1 });
    for_each_model(&Family::ALL, &FILE_TYPES, |family, path| {
        assert_as_accurate_as_ggml(path, &generate_sequences(family))
    });
    for_each_model(&[Family::Gemma2, Family::Qwen3Moe], &MORE_FILE_TYPES, |family, path| {
        assert_as_accurate_as_ggml(path, &generate_sequences(family));
        assert!(
            create_backend(path, InstructionSet::available().first().copied())
                .measure_costs()
                .unwrap()
                .adaptive_model
                .is_some()
        );
    });
}

#[test]
fn a_q8_0_cache_is_batch_invariant_and_agrees_with_ggml() {
    for_each_model(&[Family::Gemma2, Family::Qwen3Moe], &FILE_TYPES[4..], |_, path| {
        let (tokens, mut options) = (generate_tokens(40), ContextOptions::default());
        (options.cache.keys, options.cache.values) = (CacheType::Q8_0, CacheType::Q8_0);
        let expected =
            run_forward(&mut Context::new(load_model(path, None), &options).unwrap(), 0, &tokens, 40, 0).concat();
        for set in InstructionSet::available() {
            let mut context = Context::new(load_model(path, Some(set)), &options).unwrap();
            assert!(context.measure_costs().unwrap().adaptive_model.is_some());
            let batched = run_forward(&mut context, 0, &tokens, 40, 0);
            context.truncate(0, 0);
            assert!(
                (0..40)
                    .flat_map(|index| run_forward(&mut context, index, &tokens[index..=index], 1, 0))
                    .eq(batched.clone())
            );
            assert!(
                get_distance(&batched.concat(), &expected) < 0.05 * get_distance(&expected, &vec![0.0; expected.len()])
            );
        }
    });
}

#[test]
fn one_tensor_in_another_format_barely_changes_the_cost_of_drafts() {
    for_each_model(&[Family::Qwen35], &FILE_TYPES[2..3], |_, path| {
        let mixed_path = path.with_extension("mixed");
        requantize_with_output_type(path, &mixed_path, LLAMA_FTYPE_MOSTLY_Q8_0, GGML_TYPE_TQ2_0);
        let kernels = InstructionSet::available().first().copied();
        let [pure, mixed, ggml] = [(path, kernels), (&mixed_path, kernels), (&mixed_path, None)]
            .map(|(path, kernels)| create_backend(path, kernels).measure_costs().unwrap());
        assert!(pure.adaptive_model.is_some() && mixed.adaptive_model.is_none());
        assert!(mixed.get_cost(8) < 1.1 * pure.get_cost(8) && 2.0 * mixed.get_cost(8) < ggml.get_cost(8));
        assert_as_accurate_as_ggml(&mixed_path, &generate_tokens(SEQUENCE_LENGTH));
    });
}

#[test]
fn a_mixture_of_experts_reports_the_experts_that_it_reads() {
    for_each_model(&[Family::Qwen3Moe], &FILE_TYPES[2..3], |_, path| {
        let mut context = create_backend(path, InstructionSet::available().first().copied());
        // Each token uses four of five experts.
        let experts = context.measure_costs().unwrap().adaptive_model.unwrap().experts;
        assert!(
            (experts.predict_ratio(40) - 1.25).abs() < 1e-3 && (0.3..0.8).contains(&experts.fraction),
            "{experts:?}"
        );
        for (token_count, expected_ratio) in [(1, 1.0), (40, 1.25)] {
            context.truncate(0, 0);
            run_forward(&mut context, 0, &generate_tokens(token_count), token_count, 0);
            assert_eq!(context.get_expert_ratio(), expected_ratio);
        }
    });
}

#[test]
#[ignore = "set MODEL to a quantized GGUF file"]
fn a_real_models_logits_are_as_accurate_as_ggmls() {
    let path = PathBuf::from(std::env::var("MODEL").unwrap());
    let text = std::fs::read_to_string("docs/architecture.md").unwrap();
    assert_as_accurate_as_ggml(&path, &load_model(&path, None).encode(&text, false).unwrap()[..SEQUENCE_LENGTH]);
}

#[test]
fn logits_are_the_same_in_any_batch_and_after_any_rollback() {
    for_each_model(&Family::ALL, &FILE_TYPES, |family, path| {
        let (tokens, mut random) = (generate_tokens(300), Random::new(9));
        for set in InstructionSet::available() {
            let mut context = create_backend(path, Some(set));
            let max_rollback = context.get_capabilities().max_rollback.min(30);
            assert!(context.measure_costs().unwrap().adaptive_model.is_some());
            assert_eq!(max_rollback == 0, matches!(family, Family::Mamba | Family::Mamba2));
            let expected: Vec<_> = (0..tokens.len())
                .flat_map(|index| run_forward(&mut context, index, &tokens[index..=index], 1, 0))
                .collect();
            context.truncate(0, 0);
            let mut length = 0;
            while length < 200 {
                let (accepted_count, rejected_count) =
                    (random.next_in_range(1, 70), random.next_in_range(0, max_rollback));
                let rollback_count =
                    random.next_in_range(rejected_count, max_rollback.min(rejected_count + accepted_count - 1));
                let batch = [&tokens[length..length + accepted_count], &vec![7; rejected_count]].concat();
                let checked_count = accepted_count.min(8);
                let rows = run_forward(&mut context, length, &batch, checked_count + rejected_count, rollback_count);
                length += accepted_count;
                context.truncate(0, length);
                assert!(
                    rows[..checked_count] == expected[length - checked_count..length],
                    "{} at {length}",
                    set.name()
                );
            }
        }
    });
}

#[test]
fn probabilities_are_identical_with_drafts_on_or_off_and_warm_or_cold() {
    for_each_model(&Family::ALL, &FILE_TYPES[..1], |_, path| {
        let mut context = load_context(path, LoadOptions::default());
        let results =
            [false, true, true].map(|speculative| complete(&mut context, create_drafting_request(speculative)));
        assert!(results.iter().all(|result| result.complete && result.probabilities == results[0].probabilities));
        let Usage { accepted_draft_tokens, draft_tokens, cached_tokens, .. } = results[2].usage;
        assert!(
            0 < accepted_draft_tokens && accepted_draft_tokens < draft_tokens && cached_tokens > 0,
            "{:?}",
            results[2].usage
        );
    });
}

/// Without our kernels, as on a GPU, llama.cpp's per-token snapshots roll the state back.
#[test]
fn snapshots_restore_the_state_of_a_rejected_draft() {
    for_each_model(&[Family::Qwen35, Family::Lfm2], &FILE_TYPES[2..3], |_, path| {
        let (tokens, mut context) = (generate_tokens(40), create_backend(path, None));
        let max_rollback = context.get_capabilities().max_rollback;
        assert!((1..=15).contains(&max_rollback));
        let mut get_next_logits = |rejected_token| {
            context.truncate(0, 0);
            run_forward(
                &mut context,
                0,
                &[&tokens[..30], &vec![rejected_token; max_rollback]].concat(),
                1,
                max_rollback,
            );
            let mut checkpoint = Vec::new();
            assert!(context.export_checkpoint(0, 30, &mut checkpoint));
            context.truncate(0, 30);
            let logits = run_forward(&mut context, 30, &tokens[30..], 1, 0);
            assert!(context.copy_prefix(0, 0, 30, Some(&checkpoint)));
            assert!(logits == run_forward(&mut context, 30, &tokens[30..], 1, 0));
            logits
        };
        assert!(get_next_logits(7) == get_next_logits(99));
    });
}

#[test]
fn concurrent_requests_in_a_small_cache_get_their_solo_probabilities() {
    for_each_model(&Family::ALL, &FILE_TYPES[..1], |_, path| {
        let requests = Vec::from_iter((1..=9).map(create_numbered_request));
        let get_probabilities = |result: RequestResult| result.unwrap().probabilities;
        let options = LoadOptions { n_ctx: Some(256), n_batch: Some(24), ..LoadOptions::default() };
        let solo_options = LoadOptions { speculative: Some(false), ..options.clone() };
        let run_solo = |request: &Value| try_complete(&mut load_context(path, solo_options.clone()), request.clone());
        let expected: Vec<_> = requests.iter().map(run_solo).map(get_probabilities).collect();
        let mut context = load_context(path, LoadOptions { n_parallel: Some(5), ..options });
        for _cold_then_warm in 0..2 {
            assert!(try_complete_all(&mut context, &requests).into_iter().map(get_probabilities).eq(expected.clone()));
        }
    });
}

#[test]
fn a_system_prompt_and_earlier_turns_are_reused() {
    for_each_model(&Family::ALL, &FILE_TYPES[..1], |_, path| {
        let chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:";
        let options = LoadOptions { chat_template: Some(chat_template.into()), ..LoadOptions::default() };
        let mut context = load_context(path, options.clone());
        let mut count_prefill_tokens = |turns: &[&str]| {
            let roles = ["system"].into_iter().chain(["user", "assistant"].into_iter().cycle());
            let messages: Vec<_> =
                roles.zip(turns).map(|(role, content)| json!({ "role": role, "content": content })).collect();
            let request = json!({ "messages": messages, "constraint": { "regex": "[a-f]{40}" }, "n_probs": 2 });
            let result = complete(&mut context, request.clone());
            assert!(result.probabilities == complete(&mut load_context(path, options.clone()), request).probabilities);
            result.usage.prefill_tokens
        };
        let (system, question) = ("a b c d ".repeat(20), "x y ".repeat(20));
        assert!(count_prefill_tokens(&[&system, &question]) > 120);
        assert!(count_prefill_tokens(&[&system, "q"]) < 15);
        assert!(count_prefill_tokens(&[&system, &question, "r", "q"]) < 35);
    });
}

#[test]
fn a_restored_session_serves_its_own_prompt() {
    for_each_model(&Family::ALL, &FILE_TYPES[..1], |_, path| {
        let (session, mut first) = (path.with_extension("session"), load_context(path, LoadOptions::default()));
        let request = json!({ "prompt": "a b c ".repeat(100), "constraint": { "regex": "[a-f]{50}" }, "n_probs": 2 });
        let expected = complete(&mut first, request.clone());
        run_command(&mut first, json!({ "save_session": session })).unwrap();
        let mut second = load_context(path, LoadOptions::default());
        run_command(&mut second, json!({ "load_session": session })).unwrap();
        let resumed = complete(&mut second, request);
        assert!(
            resumed.usage.prefill_tokens <= 4 && resumed.probabilities == expected.probabilities,
            "{:?}",
            resumed.usage
        );
    });
}

#[test]
fn a_session_goes_on_in_another_context_and_is_refused_by_another_model() {
    let directory = tempfile::tempdir().unwrap();
    let session = directory.path().join("session");
    for_each_model(&Family::ALL, &FILE_TYPES[..1], |_, path| {
        let mut first = load_context(path, LoadOptions::default());
        if session.exists() {
            assert!(
                run_command(&mut first, json!({ "load_session": session }))
                    .unwrap_err()
                    .message
                    .contains("another model")
            );
        }
        complete(&mut first, json!({ "prompt": "a b c d ".repeat(10), "n_predict": 0 }));
        run_command(&mut first, json!({ "save_session": session })).unwrap();
        let expected = complete(&mut first, create_numbered_request(1));

        for cache_type_k in [CacheType::F16, CacheType::F32] {
            let mut second =
                load_context(path, LoadOptions { cache_type_k, n_ctx: Some(300), ..LoadOptions::default() });
            run_command(&mut second, json!({ "load_session": session })).unwrap();
            let resumed = complete(&mut second, create_numbered_request(1));
            assert!(resumed.usage.cached_tokens >= 40 && resumed.usage.cached_tokens == expected.usage.cached_tokens);
            assert!(cache_type_k != CacheType::F16 || resumed.probabilities == expected.probabilities);
        }
    });
}

#[test]
fn an_adapter_has_the_same_effect_with_our_kernels_as_with_ggml() {
    for_each_model(&[Family::Qwen2], &FILE_TYPES[2..3], |family, path| {
        let adapters = [Adapter { path: write_adapter(family, path.parent().unwrap()).unwrap(), scaled: 0.5 }];
        let [ggml, ours] = [None, InstructionSet::available().first().copied()].map(|kernels| {
            let model = load_model(path, kernels);
            let mut context = Context::new(model.clone(), &ContextOptions::default()).unwrap();
            [&[][..], &adapters, &[]].map(|adapters| {
                model.set_adapters(adapters).unwrap();
                context.truncate(0, 0);
                run_forward(&mut context, 0, &generate_tokens(20), 20, 0).concat()
            })
        });
        assert!(get_distance(&ours[1], &ggml[1]) < 0.1 * get_distance(&ggml[0], &ggml[1]));
        assert!(ours[0] == ours[2]);
    });
}

#[test]
fn a_session_with_an_impossible_position_occupies_no_cells() {
    for_each_model(&[Family::Qwen2], &FILE_TYPES[..1], |_, path| {
        let (mut context, session) = (
            load_context(path, LoadOptions { n_ctx: Some(256), ..LoadOptions::default() }),
            path.with_extension("session"),
        );
        let tokens = complete(&mut context, json!({ "prompt": "a", "n_predict": 0 })).usage.prompt_tokens;
        run_command(&mut context, json!({ "save_session": session })).unwrap();
        // Past the container's header, ours, the tokens, the checkpoint count, and four numbers of llama.cpp's.
        let mut file = std::fs::read(&session).unwrap();
        file[28 + 20 + 4 * tokens + 4 + 16..][..4].copy_from_slice(&i32::MAX.to_le_bytes());
        let hash = xxhash_rust::xxh3::xxh3_64(&file[28..]);
        file[20..28].copy_from_slice(&hash.to_le_bytes());
        std::fs::write(&session, file).unwrap();
        for _ in 0..300 {
            let _refused_or_evaluated_again = run_command(&mut context, json!({ "load_session": session }));
        }
        run_command(&mut context, json!("clear_cache")).unwrap();
        assert_eq!(
            complete(
                &mut context,
                json!({ "prompt": "a ".repeat(250), "n_predict": 1, "constraint": { "regex": "b" } })
            )
            .text,
            "b"
        );
    });
}
