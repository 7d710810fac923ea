//! Feeds mutated input to the parsers. Each must reject it or keep its invariants, and never panic.
//!
//! `FUZZ_CASES` and `FUZZ_SEED` select a longer or a different run: `FUZZ_CASES=10000000 cargo test --release --test fuzz gbnf`.

mod support;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use serde_json::{Value, json};
use support::mock_backend::{GreedyTokenizer, MockBackend};
use support::{Random, try_complete};
use tramline::backend::Tokenizer;
use tramline::grammar::{ConstraintOptions, Grammar};
use tramline::reply::CALL_FORMATS;

/// Runs `check` on the input that `generate` returns for each seed, and reports every input that fails or is slow.
/// `check` returns whether it reached its assertions, which at least `min_checked_fraction` of the cases must.
fn run_fuzzer<T: std::fmt::Debug>(
    default_case_count: u64,
    min_checked_fraction: f64,
    generate: impl Fn(&mut Random) -> T,
    mut check: impl FnMut(&T, &mut Random) -> bool,
) {
    let read_setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (first_seed, case_count) = (read_setting("FUZZ_SEED", 0), read_setting("FUZZ_CASES", default_case_count));
    let (mut failure_count, mut checked_count) = (0, 0);
    for seed in first_seed..first_seed + case_count {
        let (mut random, start_time) = (Random::new(seed), Instant::now());
        let input = generate(&mut random);
        let result = catch_unwind(AssertUnwindSafe(|| check(&input, &mut random)));
        failure_count += usize::from(result.is_err());
        checked_count += u64::from(matches!(result, Ok(true)));
        if result.is_err() || start_time.elapsed().as_secs() >= 10 {
            eprintln!("seed {seed}, {:?}, failed: {}: {input:?}", start_time.elapsed(), result.is_err());
        } else if seed % 10_000 == 0 {
            eprintln!("at seed {seed}");
        }
    }
    assert_eq!(failure_count, 0);
    let min_checked_count = (min_checked_fraction * case_count as f64) as u64;
    assert!(checked_count >= min_checked_count, "only {checked_count} of {case_count} cases reached their assertions");
}

fn choose_item<'a, T>(items: &'a [T], random: &mut Random) -> &'a T {
    &items[random.next_in_range(0, items.len() - 1)]
}

/// Cuts, repeats, replaces and inserts at a few offsets.
fn mutate_bytes(original: &[u8], pieces: &[&str], random: &mut Random) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..random.next_in_range(1, 4) {
        let start = random.next_in_range(0, bytes.len());
        let end = (start + random.next_in_range(0, 6)).min(bytes.len());
        let replacement = match random.next_in_range(0, 4) {
            0 => Vec::new(),
            1 => bytes[start..end].repeat(random.next_in_range(2, 4)),
            2 => (start..end).map(|_| random.next_in_range(0, 255) as u8).collect(),
            _ => [&bytes[start..end], choose_item(pieces, random).as_bytes()].concat(),
        };
        bytes.splice(start..end, replacement);
    }
    bytes
}

fn mutate_text(originals: &[&str], pieces: &[&str], random: &mut Random) -> String {
    String::from_utf8_lossy(&mutate_bytes(choose_item(originals, random).as_bytes(), pieces, random)).into()
}

/// Takes some random allowed tokens and then a completing suffix. Returns the text if that completes it.
fn generate_sentence(grammar: &Grammar, random: &mut Random) -> Option<String> {
    let vocabulary = GreedyTokenizer.vocabulary();
    let (mut matcher, mut text) = (grammar.create_matcher(vocabulary).ok()?, Vec::new());
    for _ in 0..random.next_in_range(0, 24) {
        let allowed = Vec::from_iter(matcher.compute_mask().ok()?.iter().filter(|&token| !vocabulary.is_eos(token)));
        if allowed.is_empty() {
            break;
        }
        let token = *choose_item(&allowed, random);
        assert!(matcher.consume_token(token).ok()?, "an allowed token was rejected");
        text.extend(vocabulary.trie().token(token));
    }
    let suffix = matcher.find_completion_suffix()?;
    for token in vocabulary.trie().greedy_tokenize(&suffix) {
        matcher.consume_token(token).ok()?.then_some(())?;
    }
    text.extend(suffix);
    String::from_utf8(text).ok().filter(|_| matcher.is_complete().unwrap())
}

fn check_grammar(options: ConstraintOptions, references_tokens: bool, random: &mut Random) -> bool {
    let Ok(Some(grammar)) = Grammar::compile(&options) else { return false };
    let Some(text) = generate_sentence(&grammar, random).filter(|_| !references_tokens) else { return false };
    let result = grammar.accepts(&text);
    assert_ne!(result, Ok(false), "{text:?}");
    result.is_ok()
}

#[test]
fn gbnf() {
    let originals = [
        "root ::= item (\", \" item){0,3} # list\nitem ::= [a-zé]+ | \"\\u00e9\\x41\" num?\nnum ::= [^a-z\\]]{2,}",
        "root ::= e\ne ::= e \"+\" e | \"(\" e \")\" | . |\n",
        "root ::= <turn> !<[3]>* (a | b*)+\r\na ::= \"x\"{3} b\nb ::= (\"y\" a)? \"\\n\"",
    ];
    let pieces = [
        "(",
        ")",
        "|",
        "*",
        "+",
        "?",
        "{0}",
        "{9999}",
        "{4294967295,}",
        "\"",
        "[",
        "]",
        "-",
        "^",
        "\\",
        "\\U0010FFFF",
        "\\uD800",
        " root ",
        "::=",
        "\n",
        "<",
        ">",
        "!",
        "\u{feff}",
    ];
    run_fuzzer(
        3000,
        0.05,
        |random| mutate_text(&originals, &pieces, random),
        |text, random| {
            check_grammar(
                ConstraintOptions { grammar: Some(text.clone()), ..Default::default() },
                text.contains('<'),
                random,
            )
        },
    );
}

#[test]
fn ebnf() {
    let originals = [
        "List = \"[\" [ n { \",\" n } ] \"]\" . // list\nn = \"0\" … \"9\" { `a\\` | unicode_letter } .",
        "E = E \"+\" T | T . /* sum */ T = ( \"\\u00e9\" | \"\\101\" ... \"z\" ) [ newline ] | .",
    ];
    let pieces = [
        "(",
        ")",
        "[",
        "]",
        "{",
        "}",
        "|",
        ".",
        "…",
        "\"",
        "`",
        "\\",
        "\\xff",
        "\\U00110000",
        " E ",
        " n ",
        "=",
        "/*",
        "//",
        "\r\n",
        "unicode_char",
    ];
    run_fuzzer(
        3000,
        0.03,
        |random| mutate_text(&originals, &pieces, random),
        |text, random| {
            check_grammar(ConstraintOptions { ebnf: Some(text.clone()), ..Default::default() }, false, random)
        },
    );
}

/// Keywords with values that are usually of the right type.
fn generate_schema(depth: usize, random: &mut Random) -> Value {
    let wrong_values =
        json!([null, true, -1, 0.5, 1e308, 18446744073709551615_u64, "", "a", "#", "\\", [], [1, 1], {}, { "a": [] }]);
    let keywords: [(&[&str], Value); 9] = [
        (&["type"], json!(["string", "integer", "number", "array", "object", ["null", "boolean"]])),
        (
            &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"],
            json!([1, 3, 0.25, 100, 1e-7, -2.5]),
        ),
        (
            &[
                "minLength",
                "maxLength",
                "minItems",
                "maxItems",
                "minProperties",
                "maxProperties",
                "minContains",
                "maxContains",
            ],
            json!([0, 1, 2, 5000]),
        ),
        (&["pattern"], json!(["^a+$", "b", "^(?!a).{2}$", "(a)\\1", "^[^\"]\\d{2,}", "\\bx|é$"])),
        (&["format"], json!(["date", "uuid", "ipv4", "other"])),
        (&["enum", "required"], json!([["a"], ["a", "b"]])),
        (&["const", "uniqueItems", "nullable"], json!([true, false])),
        (&["$ref"], json!(["#", "#/$defs/a", "#/properties/a", "#/allOf/0"])),
        (&["dependentRequired", "dependencies"], json!([{ "a": ["b"] }])),
    ];
    let mut schema = json!({});
    for _ in 0..random.next_in_range(0, 4) {
        let kind = random.next_in_range(0, if depth == 0 { 8 } else { 16 });
        let (keyword, value) = match kind {
            9..=11 => (*choose_item(&support::SUBSCHEMA_KEYWORDS, random), generate_schema(depth - 1, random)),
            12..=14 => (
                *choose_item(&["allOf", "anyOf", "oneOf", "prefixItems"], random),
                json!([generate_schema(depth - 1, random), generate_schema(depth - 1, random)]),
            ),
            15.. => (
                *choose_item(&["properties", "properties", "patternProperties", "dependentSchemas", "$defs"], random),
                json!({ "a": generate_schema(depth - 1, random), "b": generate_schema(depth - 1, random) }),
            ),
            _ => (
                *choose_item(keywords[kind].0, random),
                choose_item(keywords[kind].1.as_array().unwrap(), random).clone(),
            ),
        };
        schema[keyword] = if random.next_in_range(0, 40) == 0 {
            choose_item(wrong_values.as_array().unwrap(), random).clone()
        } else {
            value
        };
    }
    schema
}

#[test]
fn schemas() {
    run_fuzzer(
        1000,
        0.3,
        |random| generate_schema(3, random).to_string(),
        |text, random| {
            let options = ConstraintOptions {
                json_schema: Some(json!(text)),
                extra_keys: Some(random.next_signed() > 0.0),
                ..Default::default()
            };
            let Ok(Some(grammar)) = Grammar::compile(&options) else { return false };
            let Some(sentence) = generate_sentence(&grammar, random) else { return false };
            assert_eq!(grammar.validate(&sentence), Ok(()), "{sentence}");
            // An independent validator lacks OpenAPI's keyword, decimals beyond a float's and JavaScript's `\b`.
            let validator =
                jsonschema::options().should_validate_formats(true).build(&serde_json::from_str(text).unwrap()).ok();
            let validator =
                validator.filter(|_| !["nullable", "multipleOf", "\\b"].iter().any(|part| text.contains(part)));
            validator
                .inspect(|validator| {
                    assert!(validator.is_valid(&serde_json::from_str(&sentence).unwrap()), "{sentence}")
                })
                .is_some()
        },
    );
}

#[test]
fn tool_calls() {
    let properties = json!({ "text": { "type": "string" }, "n": { "type": ["integer", "null"] }, "mode": { "enum": ["a", "a\n", 1] } });
    let parameters = json!({ "type": "object", "properties": properties, "required": ["text"] });
    let (validator, arguments) =
        (jsonschema::validator_for(&parameters).unwrap(), json!({ "text": "é\"", "n": 3, "mode": "a" }));
    let generate = |random: &mut Random| {
        let format = choose_item(CALL_FORMATS, random);
        let call = format!("<think>so</think>\nOk.\n{}", format.write("f", &arguments, Value::to_string).repeat(2));
        let pieces = Vec::from_iter(call.split_inclusive('>').chain(["\n", "\"", "\\", "'", "}"]));
        (format.name, mutate_bytes(&call.as_bytes()[*choose_item(&[0, 17, 22], random)..], &pieces, random))
    };
    run_fuzzer(300, 0.15, generate, |(format, output), random| {
        let calls = json!({ "format": format, "tools": [{ "name": "f", "parameters": parameters }], "required": random.next_signed() > 0.5, "parallel": true });
        let thinking = json!({ "open": "<think>", "close": "</think>", "answer": "", "state": "Optional" });
        let parser = json!({ "spec": { "thinking": thinking, "calls": calls }, "constraint": {} }).to_string();
        let request = json!({
            "prompt": "<turn>", "chat_parser": parser, "n_predict": random.next_in_range(0, 250), "stop": [choose_item(&["", "3", "k>\nO", "é"], random)],
            "on_limit": choose_item(&["cut", "close"], random), "chat": { "thinking_budget_tokens": random.next_in_range(0, 9) },
        });
        let output = Vec::from_iter(output.iter().copied().filter(|&byte| byte != 0xFF));
        let calls = try_complete(&mut MockBackend::with_output(output).create_context(), request).unwrap().calls;
        for call in &calls {
            assert!(validator.is_valid(&serde_json::from_str(&call.arguments).unwrap()), "{call:?}");
        }
        !calls.is_empty()
    });
}

/// The checksum is recomputed, so that the mutation reaches the body's parser.
#[cfg(feature = "llama")]
#[test]
fn state_files() {
    use tramline::host::{LoadOptions, load};

    const HEADER_BYTES: usize = 28;
    let directory = tempfile::tempdir().unwrap();
    let (model, path) =
        (support::models::Family::Gemma2.write(directory.path()).unwrap(), directory.path().join("state"));
    let mut context = load(&LoadOptions { model, n_threads: Some(1), n_ctx: Some(64), ..Default::default() }, |_| true)
        .unwrap()
        .context;
    let request = json!({ "prompt": "a b", "n_predict": 2, "constraint": { "regex": "ab?c" } });
    let files = ["session", "ngram_cache"].map(|kind| {
        support::complete(&mut context, request.clone());
        support::run_command(&mut context, json!({ format!("save_{kind}"): path })).unwrap();
        (kind, std::fs::read(&path).unwrap())
    });
    let generate = |random: &mut Random| random.next_in_range(0, 3).saturating_sub(2);
    run_fuzzer(300, 0.5, generate, |&index, random| {
        let (kind, file) = &files[index];
        // Sizes and counts come first.
        let (start, rest) = file[HEADER_BYTES..].split_at((file.len() - HEADER_BYTES).min(160));
        let mut body = [start, rest].concat();
        if random.next_signed() > 0.0 {
            body = [&mutate_bytes(start, &["\0\0\0\0", "\x7f\x7f\x7f\x7f"], random), rest].concat();
        } else {
            body[random.next_in_range(0, start.len() - 1)] =
                *choose_item(&[0, 1, 2, 3, 16, 64, 0x7F, 0x80, 0xFF], random);
        }
        std::fs::write(
            &path,
            [&file[..HEADER_BYTES - 8], &xxhash_rust::xxh3::xxh3_64(&body).to_le_bytes(), &body].concat(),
        )
        .unwrap();
        let load_result = support::run_command(&mut context, json!({ format!("load_{kind}"): path }));
        let _any_outcome = try_complete(&mut context, request.clone());
        support::run_command(&mut context, json!("clear_cache")).unwrap();
        assert!(support::complete(&mut context, request.clone()).text.starts_with('a'));
        load_result.is_ok()
    });
}
