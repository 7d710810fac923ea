//! The first input byte selects a format. The rest is a model's output, of which rejected bytes are skipped.

#![no_main]

use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};
use tramline::grammar::{ConstraintOptions, Grammar, GrammarCache, GrammarError, Matcher};
use tramline::reply::{CALL_FORMATS, ReplyFields, ReplyMatcher, ReplyNfa, ThinkingBudget};
use tramline_fuzz::{BYTES, append_suffix};

static PARAMETERS: LazyLock<Value> = LazyLock::new(|| {
    let properties = json!({
        "text": { "type": "string" },
        "n": { "type": ["integer", "null"], "maximum": 99 },
        "mode": { "enum": ["a", "it's", "a\n", 1, true] },
        "code": { "type": "string", "pattern": "^[a-z<'\"]{2,5}$" },
        "map": { "type": "object", "additionalProperties": true },
        "list": { "type": "array", "items": { "type": "string", "maxLength": 3 }, "uniqueItems": true },
    });
    json!({ "type": "object", "properties": properties, "required": ["text"] })
});
static VALIDATOR: LazyLock<Grammar> = LazyLock::new(|| {
    let options = ConstraintOptions { json_schema: Some(PARAMETERS.clone()), ..Default::default() };
    Grammar::compile(&options).unwrap().unwrap()
});

static NFAS: LazyLock<Vec<Arc<ReplyNfa>>> = LazyLock::new(|| {
    let (cache, budget) = (GrammarCache::default(), ThinkingBudget { tokens: 40, message: "!".into() });
    let tools = ["f", "fg"].map(|name| json!({ "name": name, "parameters": *PARAMETERS }));
    let thinking = json!({ "open": "<think>", "close": "</think>", "answer": "", "state": "Optional" });
    let calls = [false, true].into_iter().flat_map(|required| CALL_FORMATS.iter().map(move |format| (format, required)));
    Vec::from_iter(calls.map(|(format, required)| {
        let calls = json!({ "format": format.name, "tools": tools, "required": required, "parallel": true });
        let spec = serde_json::from_value(json!({ "thinking": thinking, "calls": calls })).unwrap();
        Arc::new(ReplyNfa::new(&spec, &budget, None, BYTES.0.clone(), &cache).unwrap())
    }))
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&selector, output)) = input.split_first() else { return };
    let mut matcher = ReplyMatcher::new(NFAS[usize::from(selector) % NFAS.len()].clone()).unwrap();
    let mut fields = ReplyFields::default();
    for byte in String::from_utf8_lossy(output).bytes() {
        let is_allowed = matcher.compute_mask().unwrap().is_allowed(byte.into());
        assert_eq!(matcher.consume_token(byte.into()).unwrap(), is_allowed, "byte {byte}");
        matcher.update_fields(&mut fields, 0, false);
    }
    let may_be_dead_end = matcher.may_reach_dead_end();
    assert!(append_suffix(&mut matcher).is_some() || may_be_dead_end, "no suffix completes the reply");
    matcher.update_fields(&mut fields, 0, true);
    for call in fields.get_finished_calls() {
        let result = VALIDATOR.validate(&call.arguments);
        assert!(!matches!(result, Err(GrammarError::Violated { .. })), "{call:?}: {result:?}");
    }
});
