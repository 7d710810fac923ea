//! Times token masks against llama.cpp's grammar sampler (for GBNF) and unmodified llguidance (for JSON Schema).
//!
//!     cargo run --release --example mask_cost -- VOCABULARY.gguf [GRAMMAR.gbnf ...] [CASES.jsonl ...]
//!
//! A case is a line `{ "constraint": { "json_schema": … }, "accept": [text, …] }`. GBNF texts are seeded random walks.
//! "Cold" recompiles for each text. "Repeated" reuses the grammar, and times each text after the first, once.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use serde_json::Value;
use toktrie::{ApproximateTokEnv, TokEnv};
use tramline::grammar::{self, ConstraintOptions, Grammar, Matcher};
use tramline::llama::{self, ReferenceVocabulary};
use tramline::vocab::{Token, Vocabulary};
use xxhash_rust::xxh3::xxh3_64;

type AnyResult<T> = Result<T, Box<dyn Error>>;

const TOKENS_PER_GRAMMAR: usize = 400;
const TOKENS_PER_WALK: usize = 80;

/// Microseconds.
#[derive(Default)]
struct Timings {
    compile: Vec<f64>,
    mask: Vec<f64>,
}

#[derive(Default)]
struct Comparison {
    cold: Timings,
    repeated: Timings,
    baseline: Timings,
}

fn time_call<T>(times: &mut Vec<f64>, call: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = call();
    times.push(start.elapsed().as_secs_f64() * 1e6);
    result
}

fn get_quantile(times: &[f64], fraction: f64) -> f64 {
    let mut sorted = times.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() as f64 * fraction) as usize).copied().unwrap_or(f64::NAN)
}

impl Timings {
    /// The total time per mask, including compilation.
    fn get_time_per_mask(&self) -> f64 {
        self.compile.iter().chain(&self.mask).sum::<f64>() / self.mask.len() as f64
    }
}

impl Comparison {
    fn time_tramline(
        &mut self,
        options: &ConstraintOptions,
        vocabulary: &Arc<Vocabulary>,
        texts: &[Vec<Token>],
    ) -> AnyResult<()> {
        let shared_grammar = compile_grammar(options)?;
        for (index, text) in texts.iter().enumerate() {
            let cold = time_call(&mut self.cold.compile, || {
                AnyResult::Ok(compile_grammar(options)?.create_matcher(vocabulary)?)
            })?;
            time_masks(cold, text, &mut self.cold.mask)?;
            let times = if index == 0 { &mut Timings::default() } else { &mut self.repeated };
            time_masks(
                time_call(&mut times.compile, || shared_grammar.create_matcher(vocabulary))?,
                text,
                &mut times.mask,
            )?;
        }
        Ok(())
    }

    fn print_rows(&self, input: &Path, baseline: &str) {
        let input = input.file_name().unwrap_or_default().display();
        for (engine, times @ Timings { compile, mask }) in
            [(baseline, &self.baseline), ("cold", &self.cold), ("repeated", &self.repeated)]
        {
            let (count, compile, p50, p99) =
                (mask.len(), get_quantile(compile, 0.5), get_quantile(mask, 0.5), get_quantile(mask, 0.99));
            let (mean, ratio) = (
                mask.iter().sum::<f64>() / count as f64,
                self.baseline.get_time_per_mask() / times.get_time_per_mask(),
            );
            println!("| {input} | {engine} | {count} | {compile:.0} | {p50:.1} | {p99:.1} | {mean:.1} | {ratio:.2} |");
        }
    }
}

fn compile_grammar(options: &ConstraintOptions) -> AnyResult<Grammar> {
    Ok(Grammar::compile(options)?.ok_or("there is no constraint")?)
}

fn time_masks(mut matcher: Box<dyn Matcher>, text: &[Token], times: &mut Vec<f64>) -> AnyResult<()> {
    for &token in text {
        if !(time_call(times, || matcher.compute_mask())?.is_allowed(token) && matcher.consume_token(token)?) {
            return Err(format!("token {token} was rejected").into());
        }
    }
    Ok(())
}

/// Samples a first byte and then a token, so that punctuation is as likely as a word. One step in eight follows the
/// completion suffix.
fn generate_random_walk(
    matcher: &mut dyn Matcher,
    vocabulary: &Vocabulary,
    sample_index: &mut impl FnMut(usize) -> usize,
) -> AnyResult<Vec<Token>> {
    let mut text = Vec::new();
    while text.len() < TOKENS_PER_WALK {
        let mut allowed: Vec<_> =
            matcher.compute_mask()?.iter().filter(|&token| !vocabulary.get_text(token).is_empty()).collect();
        allowed.sort_by_key(|&token| vocabulary.get_text(token)[0]);
        let groups: Vec<_> =
            allowed.chunk_by(|&a, &b| vocabulary.get_text(a)[0] == vocabulary.get_text(b)[0]).collect();
        if groups.is_empty() {
            break;
        }
        let suffix_token = matcher
            .find_completion_suffix()
            .and_then(|suffix| vocabulary.trie().greedy_tokenize(&suffix).first().copied());
        let group = groups[sample_index(groups.len())];
        let token = suffix_token.filter(|_| sample_index(8) == 0).unwrap_or(group[sample_index(group.len())]);
        matcher.consume_token(token)?;
        text.push(token);
    }
    Ok(text)
}

fn compare_gbnf(
    gbnf: &str,
    vocabulary: &Arc<Vocabulary>,
    reference_vocabulary: &ReferenceVocabulary,
) -> AnyResult<Comparison> {
    let options = ConstraintOptions { grammar: Some(gbnf.into()), ..Default::default() };
    let (grammar, mut comparison) = (compile_grammar(&options)?, Comparison::default());
    let (mut texts, mut sample_count) = (Vec::new(), 0u64);
    let mut sample_index = |bound: usize| {
        sample_count += 1;
        xxh3_64(&sample_count.to_le_bytes()) as usize % bound
    };
    while comparison.baseline.mask.len().max(texts.len()) < TOKENS_PER_GRAMMAR {
        let mut text = generate_random_walk(&mut *grammar.create_matcher(vocabulary)?, vocabulary, &mut sample_index)?;
        let mut baseline = time_call(&mut comparison.baseline.compile, || reference_vocabulary.compile_grammar(gbnf))
            .ok_or("llama.cpp rejects the grammar")?;
        // llama.cpp rejects a few valid tokens, such as some that stop inside a character of a negated class.
        let rejected_index = text.iter().position(|&token| {
            time_call(&mut comparison.baseline.mask, || baseline.compute_mask());
            !baseline.accept_token(token)
        });
        text.truncate(rejected_index.map_or(text.len(), |index| index + 1));
        texts.push(text);
    }
    comparison.time_tramline(&options, vocabulary, &texts)?;
    Ok(comparison)
}

/// Times only the texts that both engines accept.
fn compare_schemas(cases: &str, vocabulary: &Arc<Vocabulary>) -> AnyResult<Comparison> {
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(vocabulary.trie().clone()));
    let mut factory = ParserFactory::new_simple(&tokens)?;
    factory.quiet();
    let mut comparison = Comparison::default();
    for line in cases.lines() {
        let case: Value = serde_json::from_str(line)?;
        let schema_value = &case["constraint"]["json_schema"];
        let schema: Value = schema_value.as_str().map_or_else(|| Ok(schema_value.clone()), serde_json::from_str)?;
        let options =
            ConstraintOptions { json_schema: Some(schema.clone()), extra_keys: Some(true), ..Default::default() };
        let Ok(grammar) = compile_grammar(&options) else { continue };
        let create_baseline =
            || llguidance::Matcher::new(factory.create_parser(TopLevelGrammar::from_json_schema(schema.clone())));
        let texts = case["accept"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let texts =
            texts.filter(|text| grammar.accepts(text) == Ok(true)).filter_map(|text| vocabulary.tokenize_exact(text));
        let texts: Vec<_> = texts.filter(|text| create_baseline().consume_tokens(text).is_ok()).collect();
        for text in &texts {
            let mut baseline = time_call(&mut comparison.baseline.compile, create_baseline);
            for &token in text {
                time_call(&mut comparison.baseline.mask, || baseline.compute_mask_or_eos())?;
                baseline.consume_token(token)?;
            }
        }
        comparison.time_tramline(&options, vocabulary, &texts)?;
    }
    Ok(comparison)
}

fn main() -> AnyResult<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let (gguf, inputs) =
        arguments.split_first().ok_or("usage: mask_cost VOCABULARY.gguf [GRAMMAR.gbnf ...] [CASES.jsonl ...]")?;
    let vocabulary = llama::load_vocabulary(gguf.as_ref())?;
    let reference_vocabulary =
        ReferenceVocabulary::load(gguf.as_ref()).ok_or("llama.cpp cannot load the vocabulary")?;
    let start = Instant::now();
    let _prepared = grammar::prepare_vocabulary(&vocabulary);
    println!(
        "{} tokens, prepared in {:.0?}. Times in µs; the speedup includes compilation and masks.\n",
        vocabulary.size(),
        start.elapsed()
    );
    println!("| input | engine | masks | compile p50 | mask p50 | p99 | mean | speed-up |\n{}|", "|---".repeat(8));
    for input in inputs.iter().map(Path::new) {
        let text = std::fs::read_to_string(input)?;
        if input.extension().is_some_and(|extension| extension == "gbnf") {
            compare_gbnf(&text, &vocabulary, &reference_vocabulary)?.print_rows(input, "llama.cpp");
        } else {
            compare_schemas(&text, &vocabulary)?.print_rows(input, "llguidance");
        }
    }
    Ok(())
}
