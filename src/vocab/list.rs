//! A vocabulary from a caller's list of tokens.

use serde::Deserialize;

use super::{Piece, Token, Vocabulary};
use crate::error::ErrorCode;

// toktrie packs depths into 10 bits and node counts into 22.
const MAX_TOKEN_BYTES: usize = 1000;
const MAX_TOTAL_BYTES: usize = 4_000_000;

#[derive(Debug, thiserror::Error)]
#[error("the token list is invalid: {0}")]
pub struct TokenListError(String);

impl ErrorCode for TokenListError {
    fn code(&self) -> &'static str {
        "ERR_VOCABULARY_INVALID"
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TokenList {
    tokens: Vec<TokenEntry>,
    #[serde(default)]
    encoding: Encoding,
    #[serde(default)]
    eos_tokens: Vec<Token>,
    #[serde(default)]
    special_tokens: Vec<Token>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token must be a string or bytes")]
enum TokenEntry {
    Text(String),
    Bytes(Vec<u8>),
}

/// How a tokenizer file encodes bytes as characters.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    #[default]
    Raw,
    ByteLevel,
    Sentencepiece,
}

impl Vocabulary {
    /// Parses `{ tokens, encoding, eos_tokens, special_tokens }`. Appends an EOS token if `eos_tokens` is empty.
    pub fn from_json(json: &str) -> Result<Self, TokenListError> {
        let TokenList { tokens, encoding, mut eos_tokens, mut special_tokens } =
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json))
                .map_err(|error| TokenListError(error.to_string()))?;
        if tokens.is_empty() {
            return Err(TokenListError("tokens is empty".into()));
        }
        if let Some(id) = eos_tokens.iter().chain(&special_tokens).find(|&&id| id as usize >= tokens.len()) {
            return Err(TokenListError(format!("token id {id} is out of range for {} tokens", tokens.len())));
        }
        special_tokens.extend(&eos_tokens);
        special_tokens.sort_unstable();

        let mut pieces = Vec::new();
        let mut total_bytes = 0;
        for (id, entry) in (0..).zip(tokens) {
            let is_special = special_tokens.binary_search(&id).is_ok();
            let bytes = match entry {
                TokenEntry::Text(text) if is_special => text.into_bytes(),
                TokenEntry::Text(text) => encoding.decode(text),
                TokenEntry::Bytes(bytes) => bytes,
            };
            let piece =
                if is_special { Piece::Control(String::from_utf8_lossy(&bytes).into()) } else { Piece::Text(bytes) };
            let length = match &piece {
                Piece::Text(bytes) => bytes.len(),
                Piece::Control(name) => name.len(),
            };
            total_bytes += length + 1;
            if length > MAX_TOKEN_BYTES || total_bytes > MAX_TOTAL_BYTES {
                let limits = format!("{MAX_TOKEN_BYTES} bytes per token and {MAX_TOTAL_BYTES} bytes in total");
                return Err(TokenListError(format!("token {id} exceeds the limits of {limits}")));
            }
            pieces.push(piece);
        }
        if eos_tokens.is_empty() {
            eos_tokens.push(pieces.len() as Token);
            pieces.push(Piece::Control("<end>".into()));
        }
        Ok(Self::new(pieces, &eos_tokens))
    }
}

impl Encoding {
    fn decode(self, text: String) -> Vec<u8> {
        match self {
            Self::Raw => text.into_bytes(),
            // A tokenizer's added tokens are not byte-level encoded.
            Self::ByteLevel => {
                text.chars().map(decode_byte_level_char).collect::<Option<_>>().unwrap_or_else(|| text.into())
            }
            Self::Sentencepiece => {
                parse_byte_fallback(&text).map_or_else(|| text.replace('▁', " ").into(), |byte| vec![byte])
            }
        }
    }
}

/// GPT-2's scheme: a printable Latin-1 byte maps to itself, and the other bytes map in order from U+0100.
fn decode_byte_level_char(character: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF);
    match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_printable(byte)).nth(character as usize - 0x100),
    }
}

/// SentencePiece encodes the byte 10 as `<0x0A>`.
fn parse_byte_fallback(text: &str) -> Option<u8> {
    let digits = text.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
