//! Finds the end of an output that the constraint leaves no choice about. No token follows it, so its tokenization
//! has no effect, and it needs no forward pass.

use crate::grammar::{ByteCursor, GrammarError, Matcher};
use crate::reply::JsonNesting;
use crate::vocab::{Token, Vocabulary};

/// Bounds the lookahead, which runs after every token.
const MAX_ENDING_BYTES: usize = 32;

/// The tokens of the only text that completes the output. `nesting` is set within single-line JSON, where whitespace
/// before a closing bracket is not a choice. The matcher is unchanged afterwards.
pub fn find_forced_ending(
    matcher: &mut dyn Matcher,
    vocabulary: &Vocabulary,
    nesting: Option<JsonNesting>,
) -> Result<Option<Vec<Token>>, GrammarError> {
    let mut candidate = None;
    // A limit in the lookahead only leaves the ending to the model.
    let result = matcher.with_byte_cursor(&mut |cursor| candidate = read_unique_bytes(cursor, nesting));
    let Some(ending) = candidate.filter(|ending| result.is_ok() && !ending.is_empty()) else { return Ok(None) };
    if !is_only_ending(matcher, vocabulary, &ending, nesting)? {
        return Ok(None);
    }
    let tokens = vocabulary.trie().greedy_tokenize(&ending);
    // A GBNF rule may require particular tokens.
    let accepted_count = tokens.iter().take_while(|&&token| matches!(matcher.consume_token(token), Ok(true))).count();
    matcher.rollback(accepted_count)?;
    Ok((accepted_count == tokens.len()).then_some(tokens))
}

fn is_padding(byte: u8, nesting: Option<JsonNesting>) -> bool {
    byte.is_ascii_whitespace() && nesting.is_some_and(JsonNesting::is_in_structure)
}

/// Follows the cursor while it allows one byte. Returns the bytes if it then allows none.
fn read_unique_bytes(cursor: &mut dyn ByteCursor, mut nesting: Option<JsonNesting>) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let has_ended = loop {
        let mut allowed_bytes =
            (b'A'..=u8::MAX).chain(0..b'A').filter(|&byte| !is_padding(byte, nesting) && cursor.is_allowed(byte));
        let Some(byte) = allowed_bytes.next() else { break true };
        // The layout has a space before a key or a value.
        let needs_padding = is_padding(b' ', nesting) && !matches!(byte, b'}' | b']');
        if needs_padding || bytes.len() == MAX_ENDING_BYTES || allowed_bytes.next().is_some() || !cursor.push(byte) {
            break false;
        }
        bytes.push(byte);
        nesting = nesting.map(|nesting| nesting.step(byte));
    };
    cursor.pop(bytes.len());
    has_ended.then_some(bytes)
}

/// Checks the mask before each byte and after the last, since a cursor knows neither EOS nor control tokens.
fn is_only_ending(
    matcher: &mut dyn Matcher,
    vocabulary: &Vocabulary,
    ending: &[u8],
    mut nesting: Option<JsonNesting>,
) -> Result<bool, GrammarError> {
    let consume_if_forced = |&&byte: &&u8| {
        let is_same_choice = |token| {
            vocabulary.get_text(token).first().is_some_and(|&first| first == byte || is_padding(first, nesting))
        };
        let is_forced = matcher.compute_mask().is_ok_and(|mask| mask.iter().all(is_same_choice));
        nesting = nesting.map(|nesting| nesting.step(byte));
        let token = vocabulary.trie().token_id_at_bytes(&[byte]).filter(|_| is_forced);
        token.is_some_and(|token| matches!(matcher.consume_token(token), Ok(true)))
    };
    let consumed_count = ending.iter().take_while(consume_if_forced).count();
    let is_only = consumed_count == ending.len()
        && matches!(matcher.is_complete(), Ok(true))
        && matcher.compute_mask().is_ok_and(|mask| !vocabulary.has_text_token_in(&mask));
    matcher.rollback(consumed_count)?;
    Ok(is_only)
}
