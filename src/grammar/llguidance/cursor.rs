//! Speculative parsing: bytes are pushed on the parser and then rolled back.

use llguidance::earley::{Parser, ParserRecognizer};
use toktrie::{Recognizer, TokTrie};

use crate::grammar::ByteCursor;

/// The bytes that `operation` pushes are popped afterwards.
pub fn run_speculatively<T>(parser: &mut Parser, operation: impl FnOnce(&mut ParserRecognizer) -> T) -> T {
    parser.with_recognizer(|recognizer| {
        recognizer.trie_started("run_speculatively");
        let result = operation(recognizer);
        recognizer.trie_finished();
        result
    })
}

pub struct ParserCursor<'a, 'b> {
    pub recognizer: &'a mut ParserRecognizer<'b>,
    /// No byte is allowed after an EOS token.
    pub is_after_eos: bool,
}

impl ByteCursor for ParserCursor<'_, '_> {
    fn push(&mut self, byte: u8) -> bool {
        !self.is_after_eos && byte != TokTrie::SPECIAL_TOKEN_MARKER && self.recognizer.try_push_byte(byte)
    }

    fn pop(&mut self, count: usize) {
        self.recognizer.pop_bytes(count);
    }
}
