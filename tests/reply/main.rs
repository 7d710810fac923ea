//! The reply parser on its own: call formats, their spellings, and their masks.

mod random_tools;
mod round_trip;
mod spellings;
#[path = "../support/mod.rs"]
mod support;

use std::sync::Arc;

use serde_json::{Value, json};
use support::Random;
use tramline::grammar::{GrammarCache, Matcher};
use tramline::reply::{ReplyFields, ReplyMatcher, ReplyNfa, ReplySpec, ThinkingBudget};
use tramline::vocab::{Piece, Token, Vocabulary};

#[derive(Debug, Default, PartialEq)]
struct Reply {
    reasoning: String,
    content: String,
    calls: Vec<(String, Value)>,
}

fn create_spec(format: &str, tools: &Value, thinking: Value) -> ReplySpec {
    let calls = json!({ "format": format, "tools": tools, "required": false, "parallel": true });
    serde_json::from_value(json!({ "thinking": thinking, "calls": calls })).unwrap()
}

fn create_matcher(spec: &ReplySpec, vocabulary: &Arc<Vocabulary>) -> ReplyMatcher {
    let budget = ThinkingBudget { tokens: usize::MAX, message: String::new() };
    let nfa = ReplyNfa::new(spec, &budget, None, vocabulary.clone(), &GrammarCache::default()).unwrap();
    ReplyMatcher::new(Arc::new(nfa)).unwrap()
}

/// Every byte, and random substrings of `text`, so that tokens span the boundaries of its markup.
/// Each of `control_names` is a control token.
fn create_vocabulary(text: &str, control_names: &[&str], random: &mut Random) -> Arc<Vocabulary> {
    let mut words = Vec::from_iter((0..text.len()).map(|_| {
        let start = random.next_in_range(0, text.len() - 1);
        text.as_bytes()[start..text.len().min(start + random.next_in_range(2, 6))].to_vec()
    }));
    words.extend((0..=u8::MAX).map(|byte| vec![byte]));
    words.sort();
    words.dedup();
    let controls = ["<end>"].iter().chain(control_names).map(|&name| Piece::Control(name.into()));
    Arc::new(Vocabulary::new(controls.chain(words.into_iter().map(Piece::Text)).collect(), &[0]))
}

fn tokenize(text: &str, vocabulary: &Vocabulary) -> Vec<Token> {
    let (mut tokens, mut start, mut offset) = (Vec::new(), 0, 0);
    while offset < text.len() {
        let Some(control) = vocabulary.find_control_prefix(&text.as_bytes()[offset..]) else {
            offset += 1;
            continue;
        };
        tokens.extend(vocabulary.trie().greedy_tokenize(&text.as_bytes()[start..offset]).into_iter().chain([control]));
        offset += vocabulary.get_piece(control).len();
        start = offset;
    }
    tokens.extend(vocabulary.trie().greedy_tokenize(&text.as_bytes()[start..]));
    tokens
}

fn read_reply(matcher: &mut ReplyMatcher) -> Reply {
    let delta = matcher.update_fields(&mut ReplyFields::default(), 0, true);
    let calls = delta.calls.into_iter().take(delta.finished_call_count).map(|delta| delta.call);
    let calls = calls.map(|call| (call.name, serde_json::from_str(&call.arguments).expect(&call.arguments)));
    Reply { reasoning: delta.reasoning, content: delta.content, calls: calls.collect() }
}

/// Parses a whole reply. Each token must be in the mask before it. An error is the text up to the rejected token.
fn parse_reply(spec: &ReplySpec, text: &str, vocabulary: &Arc<Vocabulary>) -> Result<Reply, String> {
    let (mut matcher, mut prefix) = (create_matcher(spec, vocabulary), Vec::new());
    for token in tokenize(text, vocabulary).into_iter().chain([vocabulary.get_eos_tokens()[0]]) {
        prefix.extend(vocabulary.get_piece(token));
        let is_allowed = matcher.compute_mask().unwrap().is_allowed(token);
        if !(is_allowed && matcher.consume_token(token).unwrap()) {
            return Err(String::from_utf8_lossy(&prefix).into());
        }
    }
    Ok(read_reply(&mut matcher))
}
