//! Predicts the first token of a text's tokenization.

use crate::vocab::{Token, Vocabulary};

pub struct ApproximateBpe {
    /// SentencePiece has two tokens for most bytes, and models use the later one.
    single_bytes: [Option<Token>; 256],
}

impl ApproximateBpe {
    pub fn new(vocabulary: &Vocabulary) -> Self {
        let mut single_bytes = [None; 256];
        for token in 0..vocabulary.size() as Token {
            if let &[byte] = vocabulary.get_text(token) {
                single_bytes[usize::from(byte)] = Some(token);
            }
        }
        Self { single_bytes }
    }

    /// Byte-pair encoding with ids for merge ranks, as vocabularies are numbered in the order of their merges.
    /// The result is only a proposal, so it may differ from the tokenizer's, which is much slower.
    pub fn predict_first_token(&self, vocabulary: &Vocabulary, text: &[u8]) -> Option<Token> {
        let text = get_first_word(text);
        let mut boundaries: Vec<_> = (0..=text.len()).collect();
        let get_merge_rank = |(index, window): (usize, &[usize])| {
            Some((vocabulary.trie().token_id_at_bytes(&text[window[0]..window[2]])?, index))
        };
        while let Some((_, index)) = boundaries.windows(3).enumerate().filter_map(get_merge_rank).min() {
            boundaries.remove(index + 1);
        }
        match &text[..*boundaries.get(1)?] {
            &[byte] => self.single_bytes[usize::from(byte)],
            merged => vocabulary.trie().token_id_at_bytes(merged),
        }
    }
}

/// Splits at spaces as pre-tokenizers do: the space before a word belongs to that word.
fn get_first_word(text: &[u8]) -> &[u8] {
    let whitespace_count = text.iter().take_while(|byte| byte.is_ascii_whitespace()).count();
    if (2..text.len()).contains(&whitespace_count) {
        return &text[..whitespace_count - 1];
    }
    &text[..whitespace_count + text[whitespace_count..].iter().take_while(|&&byte| byte != b' ').count()]
}
