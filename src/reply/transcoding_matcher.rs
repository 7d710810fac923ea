//! Constrains a value in a `ValueSyntax` with the matcher of its JSON Schema.

use std::sync::Arc;

use toktrie::{TokTrie, TrieNode};

use super::transcoder::Transcoder;
use crate::grammar::{ByteCursor, GrammarError, Matcher};
use crate::vocab::{Token, TokenSet, Vocabulary};

/// A cursor ignores a schema's guard. Tokens that stay within a string are checked against it only up to this count,
/// above which the string is nearly free and the guard decides at its end.
const MAX_VERIFIED_TOKENS: usize = 256;
/// Bounds the bytes that finish a pending delimiter before the search for a suffix.
const MAX_PENDING_BYTES: usize = 8;

/// The tokens that contain a special byte of a syntax. Within a string, all others translate to themselves.
pub struct SpecialByteTokens {
    trie: TokTrie,
    /// Includes the control tokens.
    set: TokenSet,
}

impl SpecialByteTokens {
    /// The bytes in `follow_bytes` are special too, since they may end the value.
    pub fn new(vocabulary: &Vocabulary, transcoder: &Transcoder, follow_bytes: &[u8]) -> Self {
        let is_special = |byte: &u8| {
            transcoder.is_special_byte(*byte) || (transcoder.syntax.is_raw_string() && follow_bytes.contains(byte))
        };
        let mut set = vocabulary.trie().alloc_token_set();
        for token in 0..vocabulary.size() as Token {
            let text = vocabulary.get_text(token);
            set.set(token as usize, text.is_empty() || text.iter().any(is_special));
        }
        Self { trie: vocabulary.trie().filter(&set), set }
    }
}

pub struct TranscodingMatcher {
    vocabulary: Arc<Vocabulary>,
    /// Takes one token per byte of JSON.
    json: Box<dyn Matcher>,
    transcoder: Transcoder,
}

impl Clone for TranscodingMatcher {
    fn clone(&self) -> Self {
        Self { vocabulary: self.vocabulary.clone(), json: self.json.fork(), transcoder: self.transcoder.clone() }
    }
}

/// A matcher as a cursor. Unlike the matcher's own, it is exact, and its steps persist.
struct ExactCursor<'a> {
    matcher: &'a mut dyn Matcher,
    vocabulary: &'a Vocabulary,
    error: Option<GrammarError>,
}

impl ByteCursor for ExactCursor<'_> {
    fn push(&mut self, byte: u8) -> bool {
        let result = self.vocabulary.trie().token_id_at_bytes(&[byte]).map(|token| self.matcher.consume_token(token));
        result.is_some_and(|result| result.map_err(|error| self.error = Some(error)) == Ok(true))
    }

    fn pop(&mut self, count: usize) {
        if count > 0 {
            self.error = self.matcher.rollback(count).err().or(self.error.take());
        }
    }
}

struct TranscodingCursor<'a> {
    transcoder: &'a mut Transcoder,
    json: &'a mut dyn ByteCursor,
}

impl ByteCursor for TranscodingCursor<'_> {
    fn push(&mut self, byte: u8) -> bool {
        self.transcoder.push(byte, self.json)
    }

    fn pop(&mut self, count: usize) {
        self.transcoder.pop(count, self.json);
    }
}

/// Accepts the prefixes of one text.
struct TextCursor<'a> {
    text: &'a [u8],
    offset: usize,
}

impl ByteCursor for TextCursor<'_> {
    fn push(&mut self, byte: u8) -> bool {
        let is_next = self.text.get(self.offset) == Some(&byte);
        self.offset += usize::from(is_next);
        is_next
    }

    fn pop(&mut self, count: usize) {
        self.offset -= count;
    }
}

/// The tokens that a trie walk reached.
#[derive(Default)]
struct Candidates {
    within_string: Vec<Token>,
    structural: Vec<Token>,
    exits: Vec<Token>,
}

impl TranscodingCursor<'_> {
    fn walk(
        &mut self,
        trie: &TokTrie,
        node: &TrieNode,
        left_string: bool,
        follow_bytes: &[u8],
        candidates: &mut Candidates,
    ) {
        let may_exit = self.transcoder.may_end() && !std::ptr::eq(node, trie.root());
        for child in trie.node_children(node).filter(|child| child.byte() != TokTrie::SPECIAL_TOKEN_MARKER) {
            if may_exit && follow_bytes.contains(&child.byte()) {
                visit_subtree(trie, child, &mut |token| candidates.exits.push(token));
            }
            let was_in_string = !self.transcoder.is_in_structure();
            if self.push(child.byte()) {
                let is_in_structure = self.transcoder.is_in_structure();
                let left_string = left_string || (was_in_string && is_in_structure);
                let list = if left_string || is_in_structure {
                    &mut candidates.structural
                } else {
                    &mut candidates.within_string
                };
                list.extend(child.token_id());
                self.walk(trie, child, left_string, follow_bytes, candidates);
                self.pop(1);
            }
        }
    }
}

pub fn visit_subtree(trie: &TokTrie, node: &TrieNode, visit: &mut impl FnMut(Token)) {
    node.token_id().into_iter().for_each(&mut *visit);
    trie.node_children(node).for_each(|child| visit_subtree(trie, child, visit));
}

impl TranscodingMatcher {
    pub fn new(
        json: Box<dyn Matcher>,
        transcoder: Transcoder,
        vocabulary: Arc<Vocabulary>,
    ) -> Result<Self, GrammarError> {
        let mut matcher = Self { vocabulary, json, transcoder };
        matcher.with_exact_cursor(|transcoder, json| transcoder.syntax.is_raw_string() && json.push(b'"'))?;
        Ok(matcher)
    }

    fn with_exact_cursor<T>(
        &mut self,
        run: impl FnOnce(&mut Transcoder, &mut ExactCursor) -> T,
    ) -> Result<T, GrammarError> {
        let mut cursor = ExactCursor { matcher: &mut *self.json, vocabulary: &self.vocabulary, error: None };
        let result = run(&mut self.transcoder, &mut cursor);
        cursor.error.map_or(Ok(result), Err)
    }

    pub fn get_transcoder(&self) -> &Transcoder {
        &self.transcoder
    }

    pub fn get_input_length(&self) -> usize {
        self.transcoder.get_input_length()
    }

    pub fn get_json_after(&self, input_offset: usize) -> &[u8] {
        self.transcoder.get_json_after(input_offset)
    }

    /// Takes all of `bytes` or nothing.
    pub fn consume_bytes(&mut self, bytes: &[u8]) -> Result<bool, GrammarError> {
        self.with_exact_cursor(|transcoder, json| {
            let count = bytes.iter().take_while(|&&byte| transcoder.push(byte, json)).count();
            transcoder.pop(if count < bytes.len() { count } else { 0 }, json);
            count == bytes.len()
        })
    }

    /// A control token is accepted only as a string delimiter.
    pub fn consume_control(&mut self, token: Token) -> Result<bool, GrammarError> {
        let vocabulary = self.vocabulary.clone();
        let name = vocabulary.get_piece(token);
        let is_delimiter = self.transcoder.syntax.quotes.iter().any(|quote| quote.delimiter.as_bytes() == name);
        Ok(is_delimiter && self.consume_bytes(name)?)
    }

    pub fn truncate(&mut self, input_length: usize) -> Result<(), GrammarError> {
        self.with_exact_cursor(|transcoder, json| transcoder.pop(transcoder.get_input_length() - input_length, json))
    }

    pub fn is_complete(&mut self) -> Result<bool, GrammarError> {
        self.with_exact_cursor(|transcoder, json| {
            let quote_count = usize::from(transcoder.syntax.is_raw_string());
            if !transcoder.may_end() || (quote_count == 1 && !json.push(b'"')) {
                return Ok(false);
            }
            let is_complete = json.matcher.is_complete();
            json.pop(quote_count);
            is_complete
        })?
    }

    pub fn may_reach_dead_end(&mut self) -> bool {
        self.json.may_reach_dead_end()
    }

    pub fn with_byte_cursor(&mut self, visit: &mut dyn FnMut(&mut dyn ByteCursor)) -> Result<(), GrammarError> {
        self.with_transcoding_cursor(&mut |cursor| visit(cursor))
    }

    fn with_transcoding_cursor(&mut self, visit: &mut dyn FnMut(&mut TranscodingCursor)) -> Result<(), GrammarError> {
        let transcoder = &mut self.transcoder;
        self.json.with_byte_cursor(&mut |json| {
            let input_length = transcoder.get_input_length();
            visit(&mut TranscodingCursor { transcoder, json });
            transcoder.pop(transcoder.get_input_length() - input_length, json);
        })
    }

    /// The tokens that continue the value, and those that may end it and continue with a byte of `follow_bytes`.
    pub fn compute_mask(
        &mut self,
        special: &SpecialByteTokens,
        follow_bytes: &[u8],
    ) -> Result<(TokenSet, Vec<Token>), GrammarError> {
        let vocabulary = self.vocabulary.clone();
        let (mut mask, mut trie) = (vocabulary.trie().alloc_token_set(), vocabulary.trie());
        if self.transcoder.is_in_string() {
            mask.or(&*self.json.compute_mask()?);
            mask.sub(&special.set);
            trie = &special.trie;
        }
        let mut candidates = Candidates::default();
        self.with_transcoding_cursor(&mut |cursor| {
            cursor.walk(trie, trie.root(), false, follow_bytes, &mut candidates)
        })?;
        if candidates.within_string.len() > MAX_VERIFIED_TOKENS {
            candidates.within_string.drain(..).for_each(|token| mask.allow_token(token));
        }
        let input_length = self.get_input_length();
        for token in candidates.structural.into_iter().chain(candidates.within_string) {
            mask.set(token as usize, self.consume_bytes(vocabulary.get_text(token))?);
            self.truncate(input_length)?;
        }
        for token in self.transcoder.syntax.quotes.iter().filter_map(|quote| vocabulary.find_token(quote.delimiter)) {
            mask.set(token as usize, self.consume_control(token)?);
            self.truncate(input_length)?;
        }
        Ok((mask, candidates.exits))
    }

    /// Input that completes the value. The matcher is unchanged afterwards.
    pub fn find_completion_suffix(&mut self) -> Option<Vec<u8>> {
        let input_length = self.get_input_length();
        let suffix = self.search_suffix();
        self.truncate(input_length).ok().and(suffix)
    }

    fn search_suffix(&mut self) -> Option<Vec<u8>> {
        let list_candidates = |preferred: u8| [preferred].into_iter().chain(0..=u8::MAX);
        let mut suffix = Vec::new();
        while let Some(pending) = self.transcoder.get_pending_byte().filter(|_| suffix.len() < MAX_PENDING_BYTES) {
            suffix.push(list_candidates(pending).find(|&byte| self.consume_bytes(&[byte]) == Ok(true))?);
        }
        let json = self.json.find_completion_suffix()?;
        let text = if self.transcoder.syntax.is_raw_string() { json.strip_suffix(b"\"")? } else { &json };
        // The inverse translation: each input byte is one whose output continues that JSON text.
        let (mut transcoder, mut target) = (self.transcoder.clone(), TextCursor { text, offset: 0 });
        while let Some(&next) = text.get(target.offset) {
            let preferred = transcoder.get_pending_byte().unwrap_or(next);
            suffix.push(list_candidates(preferred).find(|&byte| transcoder.push(byte, &mut target))?);
        }
        Some(suffix)
    }
}
