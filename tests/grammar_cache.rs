//! The grammar and reply NFA caches, cancellation, and tool-call deltas.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, LazyLock, mpsc};
use std::thread;
use std::time::Duration;

use serde_json::{Map, Value, json};
use tramline::cancellation::run_cancellable;
use tramline::error::ErrorCode;
use tramline::grammar::{
    ConstraintOptions, Grammar, GrammarCache, GrammarError, Matcher, PreparedVocabulary, prepare_vocabulary,
};
use tramline::reply::{
    CALL_FORMATS, NfaCache, ReplyFields, ReplyMatcher, ReplyNfa, ReplySpec, ThinkingBudget, ToolCall,
};
use tramline::vocab::Vocabulary;

/// Lets a spawned thread enter its call. The assertions also hold if it enters later.
const THREAD_START_DELAY: Duration = Duration::from_millis(200);
/// Turns a deadlock into a failure.
const DEADLOCK_TIMEOUT: Duration = Duration::from_secs(60);

static VOCABULARY: LazyLock<Arc<Vocabulary>> = LazyLock::new(|| Arc::new(Vocabulary::from_bytes()));
static PREPARED: LazyLock<PreparedVocabulary> = LazyLock::new(|| prepare_vocabulary(&VOCABULARY));

fn parse_options(value: Value) -> ConstraintOptions {
    LazyLock::force(&PREPARED);
    serde_json::from_value(value).unwrap()
}

fn get_grammar(cache: &GrammarCache, options: &ConstraintOptions) -> Arc<Grammar> {
    cache.get_or_compile(options).unwrap().unwrap()
}

fn create_literal_options(index: usize) -> ConstraintOptions {
    parse_options(json!({ "grammar": format!("root ::= \"{index}\"") }))
}

/// One constraint per engine, each with a new state and mask after every `a`.
fn create_growing_options() -> [ConstraintOptions; 4] {
    let gbnf = r#"root ::= "\"" [a-z]{0,900}"#;
    [
        json!({ "grammar": gbnf }),
        json!({ "grammar": gbnf, "grammar_lazy": true, "grammar_triggers": [{ "type": 1, "value": "\"" }] }),
        json!({ "regex": "\"[a-z]{0,900}" }),
        json!({ "json_schema": { "anyOf": [{ "type": "string", "maxLength": 900 }, { "type": "object" }] } }),
    ]
    .map(parse_options)
}

fn fill_mask_cache(matcher: &mut dyn Matcher) {
    for byte in [b'"'].into_iter().chain([b'a'; 800]) {
        assert!(matcher.consume_token(byte.into()).unwrap());
        matcher.compute_mask().unwrap();
    }
}

/// The compile time grows steeply with `pattern_count`.
fn create_slow_options(pattern_count: usize) -> ConstraintOptions {
    let suffixes = "id at url name count type code date time key hash path size flag list text rate unit min max";
    let patterns =
        suffixes.split(' ').take(pattern_count).map(|suffix| (format!("_{suffix}$"), json!({ "const": suffix })));
    let patterns: Map<_, _> = patterns.collect();
    parse_options(json!({ "json_schema": { "patternProperties": patterns, "additionalProperties": false } }))
}

fn create_flag(is_set: bool) -> Arc<AtomicBool> {
    Arc::new(AtomicBool::new(is_set))
}

/// With the flag set, a cache miss fails instead of compiling. A hit updates the LRU order.
fn is_cached(cache: &GrammarCache, options: &ConstraintOptions) -> bool {
    run_cancellable(&create_flag(true), || cache.get_or_compile(options)).is_ok()
}

fn create_spec(format: &str, parameters: &Value) -> ReplySpec {
    let tools = json!([{ "name": "search", "parameters": parameters }]);
    let calls = json!({ "format": format, "tools": tools, "required": true, "parallel": true });
    serde_json::from_value(json!({ "calls": calls })).unwrap()
}

fn create_budget(tokens: usize) -> ThinkingBudget {
    ThinkingBudget { tokens, message: String::new() }
}

fn create_tool_schema() -> Value {
    json!({ "type": "object", "properties": { "query": { "type": "string" } }, "required": ["query"] })
}

#[test]
fn trim_enforces_the_bound_after_growth() {
    for options in create_growing_options() {
        let unbounded = GrammarCache::default();
        get_grammar(&unbounded, &options).create_matcher(&VOCABULARY).unwrap();
        unbounded.trim();
        let max_bytes = unbounded.get_size_bytes() + (64 << 10);

        let cache = GrammarCache::new(max_bytes);
        let small_options = create_literal_options(0);
        get_grammar(&cache, &small_options);
        // Only the matcher is alive during the first trim.
        let mut matcher = get_grammar(&cache, &options).create_matcher(&VOCABULARY).unwrap();
        cache.trim();
        assert!(cache.get_size_bytes() > unbounded.get_size_bytes());
        fill_mask_cache(&mut *matcher);
        drop(matcher);
        cache.trim();
        assert!(cache.get_size_bytes() <= max_bytes);
        assert!(!is_cached(&cache, &options), "{options:?}");
        assert!(is_cached(&cache, &small_options), "an oversized entry must not evict older entries");
    }
}

#[test]
fn trim_re_estimates_an_idle_entry_after_a_hit() {
    let (cache, [options, ..]) = (GrammarCache::default(), create_growing_options());
    get_grammar(&cache, &options);
    cache.trim();
    let initial_bytes = cache.get_size_bytes();
    let grammar = get_grammar(&cache, &options);
    cache.trim();
    fill_mask_cache(&mut *grammar.create_matcher(&VOCABULARY).unwrap());
    drop(grammar);
    cache.trim();
    assert!(cache.get_size_bytes() > initial_bytes + (100 << 10));
}

#[test]
fn trim_evicts_in_lru_order() {
    let unbounded = GrammarCache::default();
    get_grammar(&unbounded, &create_literal_options(0));
    let cache = GrammarCache::new(3 * unbounded.get_size_bytes());
    for index in [0, 1, 2, 0, 3, 4] {
        get_grammar(&cache, &create_literal_options(index));
    }
    cache.trim();
    let cached_indices = Vec::from_iter((0..5).filter(|&index| is_cached(&cache, &create_literal_options(index))));
    assert_eq!(cached_indices, [0, 3, 4]);
}

#[test]
fn trim_does_not_block_on_a_locked_matcher() {
    for options in create_growing_options() {
        let cache = Arc::new(GrammarCache::default());
        let mut matcher = get_grammar(&cache, &options).create_matcher(&VOCABULARY).unwrap();
        fill_mask_cache(&mut *matcher);
        cache.trim();
        let expected_bytes = cache.get_size_bytes();
        // `with_byte_cursor` holds the lock on the shared tables.
        matcher
            .with_byte_cursor(&mut |_| {
                let (cache, (sender, receiver)) = (cache.clone(), mpsc::channel());
                thread::spawn(move || {
                    cache.trim();
                    sender.send(cache.get_size_bytes())
                });
                assert_eq!(receiver.recv_timeout(DEADLOCK_TIMEOUT), Ok(expected_bytes));
            })
            .unwrap();
    }
}

#[test]
fn clear_frees_every_entry() {
    let cache = GrammarCache::default();
    let grammar = Arc::downgrade(&get_grammar(&cache, &create_literal_options(0)));
    assert!(grammar.upgrade().is_some() && cache.get_size_bytes() > 0);
    cache.clear();
    cache.trim();
    assert!(grammar.upgrade().is_none());
    assert_eq!(cache.get_size_bytes(), 0);
}

#[test]
fn a_compile_that_began_before_clear_is_not_inserted() {
    // An attempt is inconclusive unless `clear` runs during the compile, so it is retried with a slower schema.
    let is_discarded = (5..=10).any(|pattern_count| {
        let (cache, options) = (GrammarCache::default(), create_slow_options(pattern_count));
        thread::scope(|scope| {
            let compiler = scope.spawn(|| get_grammar(&cache, &options));
            thread::sleep(Duration::from_millis(10));
            cache.clear();
            let was_running = !compiler.is_finished();
            compiler.join().unwrap();
            was_running && cache.get_size_bytes() == 0
        })
    });
    assert!(is_discarded);
}

#[test]
fn concurrent_callers_share_one_grammar() {
    let (cache, options, barrier) = (GrammarCache::default(), create_slow_options(7), Barrier::new(4));
    let grammars = thread::scope(|scope| {
        let compile = || {
            barrier.wait();
            get_grammar(&cache, &options)
        };
        [(); 4].map(|()| scope.spawn(compile)).map(|handle| handle.join().unwrap())
    });
    assert!(grammars.iter().all(|grammar| Arc::ptr_eq(grammar, &grammars[0])));
}

#[test]
fn cancellation_stops_a_running_compile_which_blocks_no_other_thread() {
    let (cache, options) = (GrammarCache::default(), create_slow_options(20));
    let (compiler_flag, waiter_flag) = (create_flag(false), create_flag(false));
    thread::scope(|scope| {
        let compiler = scope.spawn(|| run_cancellable(&compiler_flag, || cache.get_or_compile(&options)).err());
        thread::sleep(THREAD_START_DELAY);
        let waiter = scope.spawn(|| run_cancellable(&waiter_flag, || cache.get_or_compile(&options)).err());
        thread::sleep(THREAD_START_DELAY);
        waiter_flag.store(true, Ordering::Relaxed);
        assert_eq!(waiter.join().unwrap(), Some(GrammarError::Cancelled));
        get_grammar(&cache, &create_literal_options(0));
        compiler_flag.store(true, Ordering::Relaxed);
        assert_eq!(compiler.join().unwrap(), Some(GrammarError::Cancelled));
    });
    assert!(!is_cached(&cache, &options));
}

#[test]
fn a_waiter_compiles_after_the_compiling_thread_is_cancelled() {
    // Retried with a slower schema if the compile finishes before the flag is set.
    let was_cancelled = (5..=20).any(|pattern_count| {
        let (cache, options, flag) = (GrammarCache::default(), create_slow_options(pattern_count), create_flag(false));
        thread::scope(|scope| {
            let compiler = scope.spawn(|| run_cancellable(&flag, || cache.get_or_compile(&options)).err());
            thread::sleep(Duration::from_millis(10));
            let waiter = scope.spawn(|| get_grammar(&cache, &options));
            thread::sleep(Duration::from_millis(10));
            flag.store(true, Ordering::Relaxed);
            assert!(Arc::ptr_eq(&waiter.join().unwrap(), &get_grammar(&cache, &options)));
            compiler.join().unwrap() == Some(GrammarError::Cancelled)
        })
    });
    assert!(was_cancelled);
}

#[test]
fn a_cancelled_compile_is_not_cached() {
    for options in create_growing_options() {
        let cache = GrammarCache::default();
        let error = run_cancellable(&create_flag(true), || {
            // A nested call restores the outer flag.
            run_cancellable(&create_flag(false), || Grammar::compile(&options)).unwrap();
            cache.get_or_compile(&options).err().unwrap()
        });
        assert_eq!((error.code(), error), ("ERR_ABORTED", GrammarError::Cancelled));
        assert_eq!(cache.get_size_bytes(), 0);
        assert!(cache.get_or_compile(&options).is_ok());
    }
}

#[test]
fn a_cancelled_suffix_search_leaves_forks_usable() {
    for options in [json!({ "grammar": "root ::= \"abc\"" }), json!({ "json_schema": create_tool_schema() })] {
        let grammar = Grammar::compile(&parse_options(options)).unwrap().unwrap();
        let mut matcher = grammar.create_matcher(&VOCABULARY).unwrap();
        assert_eq!(run_cancellable(&create_flag(true), || matcher.find_completion_suffix()), None);
        let suffix = matcher.find_completion_suffix().unwrap();
        assert!(grammar.accepts(str::from_utf8(&suffix).unwrap()).unwrap());
        assert_eq!(grammar.create_matcher(&VOCABULARY).unwrap().find_completion_suffix(), Some(suffix));
    }
}

#[test]
fn tool_schemas_use_the_grammar_cache() {
    let options = parse_options(json!({ "json_schema": create_tool_schema(), "key_order": "any" }));
    for format in CALL_FORMATS {
        let (cache, spec) = (GrammarCache::default(), create_spec(format.name, &create_tool_schema()));
        let build_nfa = || ReplyNfa::new(&spec, &create_budget(0), None, VOCABULARY.clone(), &cache);
        let _nfa = build_nfa().unwrap();
        assert!(is_cached(&cache, &options), "{}", format.name);
        let grammar = get_grammar(&cache, &options);
        let reference_count = Arc::strong_count(&grammar);
        let _second_nfa = build_nfa().unwrap();
        assert!(format.tags.is_some() || Arc::strong_count(&grammar) > reference_count, "{}", format.name);
        assert_eq!(run_cancellable(&create_flag(true), build_nfa).err(), Some(GrammarError::Cancelled));
    }
}

#[test]
fn nfas_are_keyed_by_every_argument() {
    let (nfas, grammars) = (NfaCache::default(), GrammarCache::default());
    let get_nfa = |spec: &ReplySpec, tokens, grammar, vocabulary: &Arc<Vocabulary>| {
        nfas.get_or_build(spec, &create_budget(tokens), grammar, vocabulary, &grammars).unwrap()
    };
    let spec = ReplySpec::default();
    let first = get_nfa(&spec, 0, None, &VOCABULARY);
    assert!(Arc::ptr_eq(&first, &get_nfa(&spec, 0, None, &VOCABULARY)));
    for other in [
        get_nfa(&create_spec("hermes", &create_tool_schema()), 0, None, &VOCABULARY),
        get_nfa(&spec, 1, None, &VOCABULARY),
        get_nfa(&spec, 0, Some(get_grammar(&grammars, &create_literal_options(0))), &VOCABULARY),
        get_nfa(&spec, 0, None, &Arc::new(Vocabulary::from_bytes())),
    ] {
        assert!(!Arc::ptr_eq(&first, &other));
    }
    nfas.clear();
    assert!(!Arc::ptr_eq(&first, &get_nfa(&spec, 0, None, &VOCABULARY)));
}

#[test]
fn an_idle_nfa_is_evicted_when_its_grammar_grows() {
    let (nfas, grammars) = (NfaCache::new(64 << 10), GrammarCache::default());
    let [options, ..] = create_growing_options();
    let grammar = get_grammar(&grammars, &options);
    let nfa =
        nfas.get_or_build(&ReplySpec::default(), &create_budget(0), Some(grammar.clone()), &VOCABULARY, &grammars);
    let weak_nfa = Arc::downgrade(&nfa.unwrap());
    nfas.trim();
    assert!(weak_nfa.upgrade().is_some());
    fill_mask_cache(&mut *grammar.create_matcher(&VOCABULARY).unwrap());
    nfas.trim();
    assert!(weak_nfa.upgrade().is_none());
    assert_eq!(nfas.get_size_bytes(), 0);
}

#[test]
fn deltas_reconstruct_every_finished_call() {
    let (cache, arguments) = (GrammarCache::default(), json!({ "query": "caf\u{e9} \u{1f68b}" }));
    for format in CALL_FORMATS {
        let spec = create_spec(format.name, &create_tool_schema());
        let nfa = ReplyNfa::new(&spec, &create_budget(0), None, VOCABULARY.clone(), &cache).unwrap();
        let bodies = vec![("search", &arguments); 1 + usize::from(format.between.is_some())];
        let text = format.write_calls(&bodies, Value::to_string);

        let (mut matcher, mut fields) = (ReplyMatcher::new(Arc::new(nfa)).unwrap(), ReplyFields::default());
        let mut calls = Vec::<ToolCall>::new();
        for (index, byte) in text.bytes().enumerate() {
            assert!(matcher.consume_token(byte.into()).unwrap(), "{}: byte {index} of {text}", format.name);
            let delta = matcher.update_fields(&mut fields, 0, index + 1 == text.len());
            for call_delta in delta.calls {
                match calls.get_mut(call_delta.index) {
                    Some(call) => call.arguments += &call_delta.call.arguments,
                    None => calls.push(call_delta.call),
                }
            }
            assert_eq!(calls[..delta.finished_call_count], fields.get_finished_calls(), "{}", format.name);
        }
        assert_eq!(fields.get_finished_calls().len(), bodies.len(), "{}", format.name);
        assert!(calls.iter().all(|call| serde_json::from_str::<Value>(&call.arguments).unwrap() == arguments));
    }
}
