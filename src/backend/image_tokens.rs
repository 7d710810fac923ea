//! Placeholder tokens, which stand for an image's embeddings in a sequence.
//!
//! Their low bits are a hash of the image, so the prefix cache, checkpoints and sessions key on its content. Session
//! files store them, so the bits are part of that format.

use std::ops::Range;

use crate::vocab::Token;

const IMAGE_FLAG: Token = 1 << 31;
/// Set on the last token of a chunk.
const CHUNK_END_FLAG: Token = 1 << 30;
/// Set on one token per position that the chunk occupies. Under M-RoPE that is fewer than its tokens.
const POSITION_FLAG: Token = 1 << 29;
const HASH_MASK: Token = POSITION_FLAG - 1;

pub fn is_image_token(token: Token) -> bool {
    token & IMAGE_FLAG != 0
}

/// The tokens of one chunk. `hash_words` has one element per token.
pub fn create_image_tokens(hash_words: &[u32], position_count: usize) -> impl Iterator<Item = Token> {
    hash_words.iter().enumerate().map(move |(index, word)| {
        let end_flag = if index + 1 == hash_words.len() { CHUNK_END_FLAG } else { 0 };
        let position_flag = if index < position_count { POSITION_FLAG } else { 0 };
        IMAGE_FLAG | end_flag | position_flag | word & HASH_MASK
    })
}

/// The greatest length, up to `length`, that is not inside a chunk. A sequence is only cut or forked there: the tokens
/// of a chunk may share one position or attend to later ones, and only together do they identify the image.
pub fn floor_to_chunk_boundary(tokens: &[Token], length: usize) -> usize {
    let is_boundary = |&token: &Token| !is_image_token(token) || token & CHUNK_END_FLAG != 0;
    tokens[..length].iter().rposition(is_boundary).map_or(0, |index| index + 1)
}

/// The range and the position count of each whole chunk in `tokens`.
pub fn iter_image_chunks(tokens: &[Token]) -> impl Iterator<Item = (Range<usize>, usize)> {
    let ends =
        (1..=tokens.len()).filter(|&end| is_image_token(tokens[end - 1]) && tokens[end - 1] & CHUNK_END_FLAG != 0);
    ends.map(|end| {
        let range = floor_to_chunk_boundary(tokens, end - 1)..end;
        (range.clone(), tokens[range].iter().filter(|&token| token & POSITION_FLAG != 0).count())
    })
}
