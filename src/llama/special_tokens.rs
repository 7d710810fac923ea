//! Splits text at the names of control and user-defined tokens, in linear time.

use std::ops::Range;
use std::sync::OnceLock;

use aho_corasick::{AhoCorasick, Input, MatchKind};
use rustc_hash::FxHashMap;

use crate::vocab::{Token, Vocabulary};

pub struct SpecialToken {
    pub token: Token,
    pub name: String,
    /// Otherwise it is user-defined, and is matched even without `parse_special`.
    pub is_control: bool,
    /// Whether it absorbs the whitespace before it.
    pub strips_left: bool,
    pub strips_right: bool,
}

pub enum Fragment {
    Text(Range<usize>),
    Special(Token),
}

struct NameMatcher {
    automaton: AhoCorasick,
    /// The index into `SpecialTokens::tokens` of each pattern.
    indices: Vec<usize>,
}

pub struct SpecialTokens {
    /// In ascending order of id.
    tokens: Vec<SpecialToken>,
    /// By `parse_special`.
    matchers: [OnceLock<NameMatcher>; 2],
}

/// C's `isspace`, which llama.cpp uses.
fn is_space(character: char) -> bool {
    character.is_ascii_whitespace() || character == '\x0B'
}

impl SpecialTokens {
    pub fn new(tokens: Vec<SpecialToken>) -> Self {
        Self { tokens, matchers: Default::default() }
    }

    pub fn get_token(&self, token: Token) -> Option<&SpecialToken> {
        Some(&self.tokens[self.tokens.binary_search_by_key(&token, |special| special.token).ok()?])
    }

    pub fn iter_user_defined(&self) -> impl Iterator<Item = &SpecialToken> {
        self.tokens.iter().filter(|special| !special.is_control)
    }

    fn get_matcher(&self, parse_special: bool) -> &NameMatcher {
        self.matchers[usize::from(parse_special)].get_or_init(|| {
            let indices: Vec<_> =
                (0..self.tokens.len()).filter(|&index| parse_special || !self.tokens[index].is_control).collect();
            let names = indices.iter().map(|&index| &self.tokens[index].name);
            let automaton = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(names);
            NameMatcher { automaton: automaton.expect("the vocabulary's trie has lower limits"), indices }
        })
    }

    /// Names are matched only between `literal_ranges`.
    pub fn partition_text(&self, text: &str, parse_special: bool, literal_ranges: &[Range<usize>]) -> Vec<Fragment> {
        let NameMatcher { automaton, indices } = self.get_matcher(parse_special);
        let (mut fragments, mut text_start, mut search_start) = (Vec::new(), 0, 0);
        for literal in literal_ranges.iter().chain([&(text.len()..text.len())]) {
            while let Some(name) = automaton.find(Input::new(text).span(search_start..literal.start)) {
                let special = &self.tokens[indices[name.pattern().as_usize()]];
                let before = &text[text_start..name.start()];
                let before = if special.strips_left { before.trim_end_matches(is_space) } else { before };
                fragments.extend((!before.is_empty()).then(|| Fragment::Text(text_start..text_start + before.len())));
                fragments.push(Fragment::Special(special.token));
                let after = &text[name.end()..literal.start];
                let after = if special.strips_right { after.trim_start_matches(is_space) } else { after };
                text_start = literal.start - after.len();
                search_start = text_start;
            }
            search_start = literal.end;
        }
        fragments.extend((text_start < text.len()).then_some(Fragment::Text(text_start..text.len())));
        fragments
    }

    /// A tokenizer's merges can produce a special token from its name in `text`. Replaces each such token of `tokens`
    /// with ordinary ones.
    pub fn replace_merged_tokens(
        &self,
        tokens: Vec<Token>,
        text: &str,
        vocabulary: &Vocabulary,
    ) -> Result<Vec<Token>, String> {
        let mut replacements = FxHashMap::default();
        for special in tokens.iter().filter_map(|&token| self.get_token(token)) {
            if let std::collections::hash_map::Entry::Vacant(entry) = replacements.entry(special.token) {
                // The unknown token also stands for characters that the vocabulary lacks.
                let is_merged = text.contains(&special.name);
                entry.insert(if is_merged {
                    self.tokenize_name(&special.name, vocabulary)?
                } else {
                    vec![special.token]
                });
            }
        }
        if replacements.is_empty() {
            return Ok(tokens);
        }
        Ok(tokens
            .iter()
            .flat_map(|token| replacements.get(token).map_or(std::slice::from_ref(token), Vec::as_slice))
            .copied()
            .collect())
    }

    fn tokenize_name(&self, name: &str, vocabulary: &Vocabulary) -> Result<Vec<Token>, String> {
        let (mut tokens, mut remainder) = (Vec::new(), name.as_bytes());
        while !remainder.is_empty() {
            let prefixes = vocabulary.trie().all_prefixes(remainder);
            let token = prefixes.into_iter().rfind(|&token| self.get_token(token).is_none());
            let token = token.ok_or_else(|| format!("the vocabulary cannot encode {name} as ordinary text"))?;
            remainder = &remainder[vocabulary.get_piece(token).len()..];
            tokens.push(token);
        }
        Ok(tokens)
    }
}
