//! Keeps a JSON answer on one line, although its grammar allows line breaks.
//!
//! A line break carries a decision: after `[` it means that an item follows, and after a value that the container
//! ends. Masking it would leave that decision to the second most probable token, which is often `]` or `,`. So the
//! logit of each token with a line break is transferred to the single-line tokens that make the same decision.
//!
//! A model that cannot indent may omit all whitespace, and then copies numbers less accurately. So a colon is always
//! followed by a space.

use std::sync::Arc;

use super::JsonNesting;
use crate::grammar::{ByteCursor, KeyHint};
use crate::vocab::{Token, TokenSet, Vocabulary, is_count_above};

/// A token that ends in `{`, and the tokens that extend it by one byte.
struct OpeningBrace {
    bare: Token,
    with_quote: Token,
    with_closing_brace: Token,
}

pub struct SingleLineLayout {
    vocabulary: Arc<Vocabulary>,
    /// Those with a line break, or with a colon that is followed by another byte than a space.
    checked_tokens: Vec<Token>,
    opening_braces: Vec<OpeningBrace>,
}

fn is_line_break(byte: u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

impl SingleLineLayout {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        let tokens = 0..vocabulary.size() as Token;
        let needs_check = |&token: &Token| {
            let text = vocabulary.get_text(token);
            text.iter().copied().any(is_line_break) || text.windows(2).any(|pair| pair[0] == b':' && pair[1] != b' ')
        };
        let find_extensions = |bare| {
            let text = Some(vocabulary.get_text(bare)).filter(|text| text.ends_with(b"{"))?;
            let find_extension = |byte| vocabulary.trie().token_id_at_bytes(&[text, &[byte]].concat());
            Some(OpeningBrace { bare, with_quote: find_extension(b'"')?, with_closing_brace: find_extension(b'}')? })
        };
        Self {
            checked_tokens: tokens.clone().filter(needs_check).collect(),
            opening_braces: tokens.filter_map(find_extensions).collect(),
            vocabulary,
        }
    }

    /// Adjusts the logits of the token after `history`, where the JSON text is at `nesting`.
    pub fn adjust_logits(&self, logits: &mut [f32], mask: &TokenSet, nesting: JsonNesting, history: &[Token]) {
        if history.last().is_some_and(|&token| self.reads_forbidden_logits(nesting, token)) {
            self.transfer_forbidden_items(logits, mask);
        }
        let mut leading_breaks = Vec::new();
        for &token in self.checked_tokens.iter().filter(|&&token| mask.is_allowed(token)) {
            let text = self.vocabulary.get_text(token);
            let Some(offset) = find_layout_violation(text, nesting) else { continue };
            let prefixes = self.vocabulary.trie().all_prefixes(&text[..offset]);
            match prefixes.into_iter().rfind(|&prefix| mask.is_allowed(prefix)) {
                Some(prefix) => {
                    let logit = std::mem::replace(&mut logits[token as usize], f32::NEG_INFINITY);
                    logits[prefix as usize] = logits[prefix as usize].max(logit);
                }
                None => leading_breaks.push(token),
            }
        }
        if !leading_breaks.is_empty() {
            self.transfer_leading_breaks(logits, mask, &leading_breaks, history);
        }
        if nesting.is_in_structure()
            && history.last().is_some_and(|&token| self.vocabulary.get_text(token).ends_with(b":"))
        {
            self.require_leading_space(logits, mask);
        }
        self.prefer_unpadded_braces(logits, mask, nesting);
        let mut reversed_bytes = history.iter().rev().flat_map(|&token| self.vocabulary.get_text(token).iter().rev());
        let is_at_string_start =
            nesting.is_in_string() && reversed_bytes.next() == Some(&b'"') && reversed_bytes.next() != Some(&b'\\');
        if is_at_string_start && is_count_above(mask, self.vocabulary.size() / 2) {
            self.transfer_leading_space(logits, mask, history);
        }
    }

    /// Whether `adjust_logits` reads the logits of forbidden tokens after `last_token`, which it does at an array's start.
    pub fn reads_forbidden_logits(&self, nesting: JsonNesting, last_token: Token) -> bool {
        nesting.is_in_structure() && self.vocabulary.get_text(last_token).ends_with(b"[")
    }

    /// A model may mean to write an item in a form that the grammar forbids, such as without quotes. The allowed items
    /// are raised to that logit, or else `]` would win by default.
    fn transfer_forbidden_items(&self, logits: &mut [f32], mask: &TokenSet) {
        let starts_item = |&token: &Token| {
            let text = self.vocabulary.get_text(token).trim_ascii_start();
            !matches!(text, [] | [b']', ..] | b"None" | b"null")
        };
        let (allowed, forbidden): (Vec<_>, Vec<_>) =
            (0..self.vocabulary.size() as Token).filter(starts_item).partition(|&token| mask.is_allowed(token));
        raise_logits(logits, &allowed, &forbidden);
    }

    /// A model that copies a word into a free string may copy its token, which includes the space before it.
    fn transfer_leading_space(&self, logits: &mut [f32], mask: &TokenSet, history: &[Token]) {
        let get_text = |token| self.vocabulary.get_text(token);
        let Some(top) = mask.iter().max_by(|&left, &right| logits[left as usize].total_cmp(&logits[right as usize]))
        else {
            return;
        };
        let Some(word) =
            get_text(top).strip_prefix(b" ").filter(|word| word.first().is_some_and(u8::is_ascii_alphanumeric))
        else {
            return;
        };
        // At the start of a line or a quotation, the space is part of the text.
        let is_literal = |pair: &[Token]| pair[1] == top && matches!(get_text(pair[0]).last(), Some(b'\n' | b'"'));
        let prefix = self.vocabulary.trie().all_prefixes(word).into_iter().rfind(|&prefix| mask.is_allowed(prefix));
        if let Some(prefix) = prefix.filter(|_| !history.windows(2).any(is_literal)) {
            logits[prefix as usize] = std::mem::replace(&mut logits[top as usize], f32::NEG_INFINITY);
        }
    }

    fn require_leading_space(&self, logits: &mut [f32], mask: &TokenSet) {
        let has_space = |token| self.vocabulary.get_text(token).starts_with(b" ");
        if mask.iter().any(|token| has_space(token) && logits[token as usize].is_finite()) {
            mask.iter().filter(|&token| !has_space(token)).for_each(|token| logits[token as usize] = f32::NEG_INFINITY);
        }
    }

    /// Bans `breaks`, and raises the tokens that make the same decision.
    fn transfer_leading_breaks(&self, logits: &mut [f32], mask: &TokenSet, breaks: &[Token], history: &[Token]) {
        let get_text = |token| self.vocabulary.get_text(token);
        let last_byte = history.iter().rev().find_map(|&token| get_text(token).trim_ascii_end().last());
        let is_after_value = !matches!(last_byte, Some(b'{' | b'[' | b',' | b':'));
        let makes_same_decision = |&token: &Token| match get_text(token).trim_ascii_start().first() {
            // The grammar has no whitespace before a comma.
            None => is_after_value,
            Some(byte) => matches!(byte, b'}' | b']') == is_after_value,
        };
        let single_line_tokens: Vec<_> =
            mask.iter().filter(|&token| !get_text(token).iter().copied().any(is_line_break)).collect();
        // Backtracking may have banned all of them.
        if single_line_tokens.is_empty() {
            return;
        }
        let equivalents: Vec<_> = single_line_tokens.into_iter().filter(makes_same_decision).collect();
        raise_logits(logits, &equivalents, breaks);
        breaks.iter().for_each(|&token| logits[token as usize] = f32::NEG_INFINITY);
    }

    /// A model that meant to indent writes a bare `{`, and then pads every brace: `{ "a": 1 }`. That takes two more
    /// tokens per object than `{"a": 1}`.
    fn prefer_unpadded_braces(&self, logits: &mut [f32], mask: &TokenSet, nesting: JsonNesting) {
        for &OpeningBrace { bare, with_quote, with_closing_brace } in &self.opening_braces {
            if mask.is_allowed(bare)
                && mask.is_allowed(with_quote)
                // A nested empty object can start with a bare brace, as in `{` `}}`.
                && (nesting.is_closed() || !mask.is_allowed(with_closing_brace))
                && nesting.step_text(self.vocabulary.get_text(bare)).is_in_structure()
                && logits[bare as usize] > logits[with_quote as usize]
            {
                logits.swap(bare as usize, with_quote as usize);
            }
        }
    }
}

/// Raises `targets` by one offset, which keeps their ratios, so that their best is no lower than the best of `sources`.
fn raise_logits(logits: &mut [f32], targets: &[Token], sources: &[Token]) {
    let get_max_logit =
        |tokens: &[Token]| tokens.iter().map(|&token| logits[token as usize]).fold(f32::NEG_INFINITY, f32::max);
    let offset = get_max_logit(sources) - get_max_logit(targets);
    if offset > 0.0 && offset.is_finite() {
        targets.iter().for_each(|&token| logits[token as usize] += offset);
    }
}

/// The offset of the first line break or missing space inside a container. Text after the value is the reply's markup.
fn find_layout_violation(text: &[u8], mut nesting: JsonNesting) -> Option<usize> {
    let mut is_after_colon = false;
    text.iter().position(|&byte| {
        let is_space_missing = is_after_colon && byte != b' ';
        nesting = nesting.step(byte);
        is_after_colon = byte == b':' && nesting.is_in_structure();
        is_space_missing || (is_line_break(byte) && nesting.is_in_structure())
    })
}

/// Hides a JSON grammar's line breaks from drafts.
pub struct SingleLineCursor<'a>(pub &'a mut dyn ByteCursor);

impl ByteCursor for SingleLineCursor<'_> {
    fn push(&mut self, byte: u8) -> bool {
        !is_line_break(byte) && self.0.push(byte)
    }

    fn pop(&mut self, count: usize) {
        self.0.pop(count);
    }

    fn get_key_hint(&mut self) -> Option<KeyHint> {
        self.0.get_key_hint()
    }
}
