//! The text tokens, partitioned by `TokenClass` and length.
//!
//! Most tokens are plain words. If a parser state accepts every string of a class, that class's slices are added to
//! the mask in bulk, and only the remaining tokens are matched byte by byte.

use super::{Token, TokenSet, Utf8State, Vocabulary};

/// Length buckets keep slices useful near the end of a bounded repetition.
const LENGTH_BUCKETS: [usize; 3] = [6, 12, MAX_SLICED_LENGTH];
pub const MAX_SLICED_LENGTH: usize = 32;

/// A class of valid, possibly truncated, UTF-8 strings whose bytes all satisfy `allows_byte`.
pub struct TokenClass {
    /// Whether one space precedes those bytes.
    pub leading_space: bool,
    allows_byte: fn(&u8) -> bool,
}

impl TokenClass {
    /// A token belongs to the first class that it matches.
    pub const ALL: [Self; 10] = [
        Self { leading_space: false, allows_byte: u8::is_ascii_lowercase },
        Self { leading_space: true, allows_byte: u8::is_ascii_lowercase },
        Self { leading_space: false, allows_byte: u8::is_ascii_alphabetic },
        Self { leading_space: true, allows_byte: u8::is_ascii_alphabetic },
        Self { leading_space: false, allows_byte: u8::is_ascii_digit },
        Self { leading_space: false, allows_byte: |&byte| byte.is_ascii_alphanumeric() || byte == b'_' },
        // U+0085 and U+2028 are line breaks, which grammars often exclude. They begin with 0xC2 and 0xE2.
        Self { leading_space: false, allows_byte: |&byte| is_word_byte(byte) && !matches!(byte, 0xC2 | 0xE2) },
        Self { leading_space: false, allows_byte: |&byte| byte.is_ascii_alphanumeric() || b" _.,-'()".contains(&byte) },
        Self { leading_space: false, allows_byte: |&byte| needs_no_escape(byte) && byte.is_ascii() },
        Self { leading_space: false, allows_byte: |&byte| needs_no_escape(byte) },
    ];

    pub fn step(&self, utf8: Utf8State, byte: u8) -> Option<Utf8State> {
        utf8.step(byte).filter(|_| (self.allows_byte)(&byte))
    }

    fn matches(&self, text: &[u8]) -> bool {
        let body = if self.leading_space { text.strip_prefix(b" ") } else { Some(text) };
        body.is_some_and(|body| {
            body.iter().try_fold(Utf8State::Boundary, |utf8, &byte| self.step(utf8, byte)).is_some()
        })
    }
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b' ' || !byte.is_ascii()
}

/// Whether `byte` is valid in a quoted string without escaping.
fn needs_no_escape(byte: u8) -> bool {
    !byte.is_ascii_control() && !matches!(byte, b'"' | b'\\')
}

pub struct Slice {
    /// An index into `TokenClass::ALL`. `None` for the one slice that contains the remaining tokens.
    pub class: Option<usize>,
    pub max_length: usize,
    pub tokens: TokenSet,
    /// A trie of the tokens, in preorder.
    nodes: Vec<Node>,
}

struct Node {
    byte: u8,
    depth: u16,
    token: Option<Token>,
    /// The index after this node's subtree.
    subtree_end: u32,
}

impl Slice {
    pub(super) fn partition_vocabulary(vocabulary: &Vocabulary) -> Vec<Self> {
        let mut tokens: Vec<_> = (0..vocabulary.size() as Token)
            .map(|token| (vocabulary.get_text(token), token))
            .filter(|(text, _)| !text.is_empty())
            .map(|(text, token)| (get_class_and_bucket(text), text, token))
            .collect();
        tokens.sort_unstable();
        let slices = tokens.chunk_by(|a, b| a.0 == b.0).map(|members| {
            let class = members[0].0.map(|(class, _)| class);
            Self::new(vocabulary, class, members.iter().map(|&(_, text, token)| (text, token)))
        });
        slices.collect()
    }

    fn new<'a>(vocabulary: &Vocabulary, class: Option<usize>, sorted: impl Iterator<Item = (&'a [u8], Token)>) -> Self {
        let mut slice = Self { class, max_length: 0, tokens: vocabulary.trie().alloc_token_set(), nodes: Vec::new() };
        let nodes = &mut slice.nodes;
        let mut path: Vec<usize> = Vec::new();
        for (text, token) in sorted {
            // The last byte always gets a node of its own, because two tokens may have the same text.
            let prefix = &text[..text.len() - 1];
            path.truncate(path.iter().zip(prefix).take_while(|&(&node, &byte)| nodes[node].byte == byte).count());
            for (depth, &byte) in text.iter().enumerate().skip(path.len()) {
                path.push(nodes.len());
                nodes.push(Node {
                    byte,
                    depth: depth as u16,
                    token: (depth == prefix.len()).then_some(token),
                    subtree_end: 0,
                });
            }
            let subtree_end = nodes.len() as u32;
            path.iter().for_each(|&node| nodes[node].subtree_end = subtree_end);
            slice.tokens.allow_token(token);
            slice.max_length = slice.max_length.max(text.len());
        }
        slice
    }

    /// Adds to `compute_mask` each token whose byte sequence `step` accepts from state `start`.
    pub fn add_matching_tokens<State: Copy, Error>(
        &self,
        start: State,
        mask: &mut TokenSet,
        mut step: impl FnMut(State, u8) -> Result<Option<State>, Error>,
    ) -> Result<(), Error> {
        let mut states = vec![start; self.max_length + 1];
        let mut index = 0;
        while let Some(node) = self.nodes.get(index) {
            let depth = usize::from(node.depth);
            let Some(next) = step(states[depth], node.byte)? else {
                index = node.subtree_end as usize;
                continue;
            };
            states[depth + 1] = next;
            if let Some(token) = node.token {
                mask.allow_token(token);
            }
            index += 1;
        }
        Ok(())
    }
}

fn get_class_and_bucket(text: &[u8]) -> Option<(usize, usize)> {
    let bucket = LENGTH_BUCKETS.iter().position(|&length| text.len() <= length)?;
    Some((TokenClass::ALL.iter().position(|class| class.matches(text))?, bucket))
}
