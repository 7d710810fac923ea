//! A model's tokens as bytes, in a trie.

mod list;
mod slices;
mod utf8;
mod wordpiece;

use std::sync::OnceLock;

use toktrie::{TokRxInfo, TokTrie};

pub use self::list::TokenListError;
pub(crate) use self::slices::{MAX_SLICED_LENGTH, Slice, TokenClass};
pub(crate) use self::utf8::Utf8State;
pub use self::wordpiece::WordPiece;

pub type Token = u32;

/// A set of tokens: bit `id % 32` of word `id / 32`.
pub type TokenSet = toktrie::SimpleVob;

/// Returns early once `count` is exceeded.
pub fn is_count_above(tokens: &TokenSet, count: usize) -> bool {
    let mut counts = tokens.as_slice().iter().filter(|&&word| word != 0).map(|word| word.count_ones() as usize);
    counts.try_fold(count, usize::checked_sub).is_none()
}

pub enum Piece {
    /// The token's bytes, which may be incomplete UTF-8.
    Text(Vec<u8>),
    /// A control token with this name. It never matches as text.
    Control(String),
}

pub struct Vocabulary {
    trie: TokTrie,
    slices: OnceLock<Vec<Slice>>,
    decodable: [OnceLock<TokenSet>; Utf8State::ALL.len()],
}

impl Vocabulary {
    /// `eos_tokens` must be non-empty, and each must be an index into `pieces`.
    pub fn new(pieces: Vec<Piece>, eos_tokens: &[Token]) -> Self {
        let add_marker = |name: &[u8]| [&[TokTrie::SPECIAL_TOKEN_MARKER], name].concat();
        let token_bytes: Vec<_> = (0..)
            .zip(pieces)
            .map(|(token, piece)| match piece {
                Piece::Text(bytes) if eos_tokens.contains(&token) => add_marker(&bytes),
                Piece::Text(bytes) => bytes,
                Piece::Control(name) => add_marker(name.as_bytes()),
            })
            .collect();
        let info = TokRxInfo::new(token_bytes.len() as u32, eos_tokens[0]);
        let trie = TokTrie::from(&info, &token_bytes).with_eos_tokens(eos_tokens);
        Self { trie, slices: OnceLock::new(), decodable: Default::default() }
    }

    /// One token per byte value, then an EOS token.
    pub fn from_bytes() -> Self {
        let bytes = (0..=u8::MAX).map(|byte| Piece::Text(vec![byte]));
        Self::new(bytes.chain([Piece::Control("<end>".into())]).collect(), &[256])
    }

    /// In the trie, a control token is the byte 0xFF followed by its name.
    pub fn trie(&self) -> &TokTrie {
        &self.trie
    }

    pub fn size(&self) -> usize {
        self.trie.vocab_size()
    }

    pub fn contains(&self, token: Token) -> bool {
        (token as usize) < self.size()
    }

    pub fn get_eos_tokens(&self) -> &[Token] {
        self.trie.eos_tokens()
    }

    pub fn is_eos(&self, token: Token) -> bool {
        self.get_eos_tokens().contains(&token)
    }

    /// Whether `tokens` contains a token other than an EOS token.
    pub fn has_text_token_in(&self, tokens: &TokenSet) -> bool {
        is_count_above(tokens, self.get_eos_tokens().iter().filter(|&&eos_token| tokens.is_allowed(eos_token)).count())
    }

    /// The name of a control token.
    pub fn get_control_name(&self, token: Token) -> Option<&[u8]> {
        self.trie.token(token).strip_prefix(&[TokTrie::SPECIAL_TOKEN_MARKER]).filter(|name| !name.is_empty())
    }

    /// The control token with the longest name that is a prefix of `text`.
    pub fn find_control_prefix(&self, text: &[u8]) -> Option<Token> {
        let marked = [&[TokTrie::SPECIAL_TOKEN_MARKER], text].concat();
        self.trie.all_prefixes(&marked).pop().filter(|&token| self.get_control_name(token).is_some())
    }

    /// The token's bytes in generated text. Empty for a control token.
    pub fn get_text(&self, token: Token) -> &[u8] {
        if self.get_control_name(token).is_some() { &[] } else { self.trie.token(token) }
    }

    /// A token's text, or the name of a control token.
    pub fn get_piece(&self, token: Token) -> &[u8] {
        self.get_control_name(token).unwrap_or_else(|| self.trie.token(token))
    }

    /// The token whose piece equals `piece`. A control token takes precedence over a text token.
    pub fn find_token(&self, piece: &str) -> Option<Token> {
        self.trie.get_special_token(piece).or_else(|| self.trie.token_id_at_bytes(piece.as_bytes()))
    }

    /// Tokens that decode to exactly `text`: at each offset, the longest one whose remainder can be tokenized.
    pub fn tokenize_exact(&self, text: &str) -> Option<Vec<Token>> {
        let text = text.as_bytes();
        let mut first_token = vec![None; text.len()];
        for offset in (0..text.len()).rev() {
            let is_remainder_tokenizable =
                |&token: &Token| first_token.get(offset + self.get_text(token).len()) != Some(&None);
            first_token[offset] = self.trie.all_prefixes(&text[offset..]).into_iter().rfind(is_remainder_tokenizable);
        }
        let (mut tokens, mut offset) = (Vec::new(), 0);
        while let Some(&token) = first_token.get(offset) {
            tokens.push(token?);
            offset += self.get_text(token?).len();
        }
        Some(tokens)
    }

    pub(crate) fn get_slices(&self) -> &[Slice] {
        self.slices.get_or_init(|| Slice::partition_vocabulary(self))
    }

    /// The UTF-8 decoder state after `token`, or `None` if invalid. A control token requires a character boundary.
    pub(crate) fn get_utf8_state_after(&self, utf8: Utf8State, token: Token) -> Option<Utf8State> {
        match self.get_text(token) {
            [] => (utf8 == Utf8State::Boundary && self.get_control_name(token).is_some()).then_some(utf8),
            text => text.iter().try_fold(utf8, |utf8, &byte| utf8.step(byte)),
        }
    }

    /// The tokens that `get_utf8_state_after` accepts in state `utf8`.
    pub(crate) fn get_valid_utf8_tokens(&self, utf8: Utf8State) -> &TokenSet {
        self.decodable[utf8 as usize].get_or_init(|| {
            let mut tokens = self.trie.alloc_token_set();
            (0..self.size())
                .for_each(|token| tokens.set(token, self.get_utf8_state_after(utf8, token as Token).is_some()));
            tokens
        })
    }
}
