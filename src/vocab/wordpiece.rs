//! BERT's tokenizer. llama.cpp's truncates Hangul syllables and drops the vowel signs of Indic scripts.

use std::sync::LazyLock;

use regex::Regex;
use unicode_normalization::UnicodeNormalization;

use super::{Token, Vocabulary};

/// A longer word is the unknown token.
const MAX_WORD_LENGTH: usize = 100;
/// Punctuation and CJK ideographs, each of which is a word.
const SINGLE_CHARACTER_WORDS: &str = r"[:punct:]\p{P}\u{3400}-\u{4DBF}\u{4E00}-\u{9FFF}\u{F900}-\u{FAFF}\u{20000}-\u{2A6DF}\u{2A700}-\u{2B81F}\u{2B920}-\u{2CEAF}\u{2F800}-\u{2FA1F}";

fn compile_pattern(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

static CONTROL: LazyLock<Regex> = LazyLock::new(|| compile_pattern(r"[\p{Cc}\p{Cf}\p{Co}\u{FFFD}--\t\n\r]"));
static ACCENT: LazyLock<Regex> = LazyLock::new(|| compile_pattern(r"\p{Mn}"));
static WORD: LazyLock<Regex> =
    LazyLock::new(|| compile_pattern(&format!(r"[{SINGLE_CHARACTER_WORDS}]|[^\s{SINGLE_CHARACTER_WORDS}]+")));

/// In the vocabulary, a piece that starts a word has a leading space.
pub struct WordPiece {
    pub is_lowercase: bool,
    pub strips_accents: bool,
    pub unknown_token: Token,
}

impl WordPiece {
    pub fn encode(&self, text: &str, vocabulary: &Vocabulary) -> Vec<Token> {
        let mut text = CONTROL.replace_all(text, "").into_owned();
        if self.strips_accents {
            text = ACCENT.replace_all(&text.nfd().collect::<String>(), "").into_owned();
        }
        if self.is_lowercase {
            // By character, since the vocabulary has no final sigma from upper case.
            text = text.chars().flat_map(char::to_lowercase).collect();
        }
        let words = WORD.find_iter(&text).map(|word| split_word(word.as_str(), vocabulary));
        words.flat_map(|pieces| pieces.unwrap_or(vec![self.unknown_token])).collect()
    }
}

/// Takes the longest piece each time. `None` if a part of the word has no piece.
fn split_word(word: &str, vocabulary: &Vocabulary) -> Option<Vec<Token>> {
    let text = Some(format!(" {word}")).filter(|_| word.chars().count() <= MAX_WORD_LENGTH)?;
    let (mut remainder, mut tokens) = (text.as_bytes(), Vec::new());
    while !remainder.is_empty() {
        let (token, length) = Some(vocabulary.trie().prefix_token_id(remainder)).filter(|&(_, length)| length > 0)?;
        tokens.push(token);
        remainder = &remainder[length..];
    }
    Some(tokens)
}
