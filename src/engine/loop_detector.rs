//! Detects a constrained output that repeats one cycle of tokens without end.
//!
//! Ending a valid output is worse than detecting a loop late, so any repetition that the prompt or the constraint
//! can account for continues.

use rustc_hash::FxHashMap;

use crate::grammar::Matcher;
use crate::vocab::{Token, Vocabulary};

const MAX_CYCLE_TOKENS: usize = 256;
const MIN_REPETITION_COUNT: usize = 8;
const MIN_LOOP_TOKENS: usize = 256;
const CHECK_INTERVAL: usize = 32;
/// A number in the prompt may be a requested repetition count, if that many cycles have at most this many tokens.
const MAX_REQUESTED_TOKENS: usize = 1024;
/// A repetition that the constraint ends within this many tokens yields a complete output.
const MAX_LOOKAHEAD_TOKENS: usize = 2048;

pub struct LoopDetector {
    prompt_length: usize,
    /// Depends only on the tokens, so that drafts do not change where an output ends.
    next_check_length: usize,
}

impl LoopDetector {
    pub fn new(prompt_length: usize) -> Self {
        Self { prompt_length, next_check_length: 0 }
    }

    /// Call after each token. `history` is the prompt and the output, and `matcher` is at its end.
    pub fn detect_loop(
        &mut self,
        history: &[Token],
        matcher: &dyn Matcher,
        vocabulary: &Vocabulary,
        remaining_tokens: usize,
    ) -> bool {
        if history.len() < self.next_check_length || remaining_tokens == 0 {
            return false;
        }
        self.next_check_length = history.len() + CHECK_INTERVAL;
        let (prompt, output) = history.split_at(self.prompt_length);
        // A repetition that is shorter than the prompt may have one item for each part of it.
        let Some((cycle, repetition_count)) = find_repetition(output, MIN_LOOP_TOKENS.max(prompt.len())) else {
            return false;
        };
        // A check takes time in proportion to the repetition, so the interval grows with it.
        self.next_check_length += cycle.len() * repetition_count / 8;
        repetition_count > count_prompted_repetitions(prompt, cycle, vocabulary)
            && is_unbounded(matcher, cycle, remaining_tokens.min(MAX_LOOKAHEAD_TOKENS))
    }
}

/// The shortest cycle that repeats over the last `min_token_count` tokens or more, and its repetition count.
fn find_repetition(tokens: &[Token], min_token_count: usize) -> Option<(&[Token], usize)> {
    (1..=MAX_CYCLE_TOKENS.min(tokens.len() / MIN_REPETITION_COUNT)).find_map(|cycle_length| {
        let cycle = &tokens[tokens.len() - cycle_length..];
        let count = tokens.rchunks_exact(cycle_length).take_while(|&chunk| chunk == cycle).count();
        (count >= MIN_REPETITION_COUNT && count * cycle_length >= min_token_count).then_some((cycle, count))
    })
}

/// The most repetitions that the prompt accounts for: the occurrences in it of a word of `cycle`, or a number in it.
fn count_prompted_repetitions(prompt: &[Token], cycle: &[Token], vocabulary: &Vocabulary) -> usize {
    let decode = |tokens: &[Token]| {
        let bytes = Vec::from_iter(tokens.iter().flat_map(|&token| vocabulary.get_text(token)).copied());
        String::from_utf8_lossy(&bytes).to_lowercase()
    };
    // Two cycles contain the word that spans their boundary.
    let (prompt_text, cycle_text) = (decode(prompt), decode(&cycle.repeat(2)));
    let mut occurrences: FxHashMap<_, usize> = split_words(&cycle_text).map(|word| (word, 0)).collect();
    let mut requested_count = 0;
    for word in split_words(&prompt_text) {
        occurrences.entry(word).and_modify(|count| *count += 1);
        let number = word.parse().ok().filter(|&number| number <= MAX_REQUESTED_TOKENS / cycle.len());
        requested_count = requested_count.max(number.unwrap_or(0));
    }
    occurrences.into_values().fold(requested_count, usize::max)
}

fn split_words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty())
}

/// Whether the constraint does not require another cycle, and allows `lookahead_count` more tokens of them.
fn is_unbounded(matcher: &dyn Matcher, cycle: &[Token], lookahead_count: usize) -> bool {
    let mut matcher = matcher.fork();
    let consume_cycle = |matcher: &mut dyn Matcher| cycle.iter().all(|&token| matcher.consume_token(token) == Ok(true));
    // The search fails where the required text is very long.
    let Some(suffix) = matcher.find_completion_suffix() else { return false };
    consume_cycle(&mut *matcher)
        && matcher.find_completion_suffix().is_some_and(|next_suffix| next_suffix.len() >= suffix.len())
        && (1..lookahead_count / cycle.len()).all(|_| consume_cycle(&mut *matcher))
}
