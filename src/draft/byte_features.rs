//! Extracts features for the next byte, from the grammar, the prompt and past output.

use super::layout::{self, ByteClass};
use super::ngram_index::{Match, NgramIndex};
use super::ranker::{FeatureKind, FeatureSet, OTHER, get_bucket_index};
use crate::grammar::ByteCursor;

/// Precedes every output in the index, so that the starts of outputs match each other.
pub const OUTPUT_START: u8 = 0;
const MAX_ALLOWED_BYTE_COUNT: usize = 20;
const MATCH_LENGTHS: [usize; 9] = [2, 3, 4, 5, 7, 10, 14, 22, 36];
const SPAN_LENGTHS: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];

/// The branching of the grammar at one byte.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BranchingClass {
    Forced,
    /// One byte, or whitespace before it.
    ForcedAfterWhitespace,
    Choice,
    Number,
    Text,
    Unconstrained,
}

/// The texts that proposals are copied from.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub prompt: &'a NgramIndex,
    pub own_output: &'a NgramIndex,
    pub earlier_outputs: &'a NgramIndex,
}

/// Normalizes case and delimiters: a value may be quoted in the output but delimited by spaces in the prompt.
pub fn normalize_byte(byte: u8) -> u8 {
    match ByteClass::from_byte(byte) {
        ByteClass::Space | ByteClass::Newline | ByteClass::Quote => b' ',
        _ => byte.to_ascii_lowercase(),
    }
}

/// The features of the candidates for the byte after `text`.
pub struct ByteFeatureExtractor<'a, 'c> {
    sources: Sources<'a>,
    /// The output so far, from its `OUTPUT_START`.
    text: &'a [u8],
    cursor: Option<&'a mut (dyn ByteCursor + 'c)>,
    /// The allowed bytes, up to `MAX_ALLOWED_BYTE_COUNT` plus one.
    allowed_bytes: Vec<u8>,
    pub branching: BranchingClass,
    pub features: FeatureSet,
}

impl<'a, 'c> ByteFeatureExtractor<'a, 'c> {
    /// `copy_end` is the prompt offset at which the last copied span ends. The next value often follows closely.
    pub fn extract_features(
        sources: Sources<'a>,
        text: &'a [u8],
        mut cursor: Option<&'a mut (dyn ByteCursor + 'c)>,
        copy_end: &mut usize,
    ) -> Self {
        let mut allowed_bytes = Vec::new();
        let branching = cursor.as_deref_mut().map_or(BranchingClass::Unconstrained, |cursor| {
            // Starts at the letters, so that free text is detected early.
            let bytes = (b'A'..0xF5).chain(0..b'A');
            allowed_bytes.extend(bytes.filter(|&byte| cursor.is_allowed(byte)).take(MAX_ALLOWED_BYTE_COUNT + 1));
            classify_branching(&allowed_bytes)
        });
        let mut extractor = Self { sources, text, cursor, allowed_bytes, branching, features: FeatureSet::default() };
        if branching != BranchingClass::Forced {
            extractor.features.add_feature(
                OTHER,
                FeatureKind::OtherByte,
                branching as usize * layout::BYTE_CLASS_COUNT + extractor.get_last_class() as usize,
            );
            let copy = extractor.add_prompt_features(copy_end);
            extractor.add_output_features();
            extractor.add_key_features();
            match branching {
                BranchingClass::Text => extractor.add_quote_features(copy),
                BranchingClass::Unconstrained => {}
                _ => extractor.add_grammar_features(copy),
            }
        }
        extractor
    }

    pub fn get_forced_byte(&self) -> Option<u8> {
        (self.branching == BranchingClass::Forced).then(|| self.allowed_bytes[0])
    }

    fn is_allowed(&mut self, byte: u8) -> bool {
        match self.branching {
            BranchingClass::Text | BranchingClass::Unconstrained => {
                self.cursor.as_deref_mut().is_none_or(|cursor| cursor.is_allowed(byte))
            }
            _ => self.allowed_bytes.contains(&byte),
        }
    }

    fn get_last_class(&self) -> ByteClass {
        ByteClass::from_byte(self.text[self.text.len() - 1])
    }

    /// The length of the current value so far.
    fn get_value_length(&self) -> usize {
        match self.branching {
            BranchingClass::Text => layout::find_last_quote(self.text).map_or(usize::MAX, |(_, after)| after),
            _ => self
                .text
                .iter()
                .rev()
                .take(64)
                .take_while(|&&byte| ByteClass::from_byte(byte).is_word() || b"_.-".contains(&byte))
                .count(),
        }
    }

    /// Returns the match if the whole current value is a copy of it.
    fn add_prompt_features(&mut self, copy_end: &mut usize) -> Option<Match> {
        let (prompt, branching, value_length) = (self.sources.prompt, self.branching as usize, self.get_value_length());
        let is_value = matches!(self.branching, BranchingClass::Number | BranchingClass::Text);
        let longest = prompt.find_longest_match(self.text, *copy_end, |_| true);
        let copy = longest
            .filter(|ngram_match| value_length > 0 && ngram_match.len >= value_length + usize::from(value_length < 4));
        let allowed_match = match longest {
            Some(ngram_match) if !self.is_allowed(prompt.get_text()[ngram_match.end]) => {
                prompt.find_longest_match(self.text, *copy_end, |byte| self.is_allowed(byte))
            }
            longest => longest,
        };
        if let Some(ngram_match) = allowed_match {
            let (byte, is_whole_value) =
                (prompt.get_text()[ngram_match.end], copy.is_some_and(|copy| copy.end == ngram_match.end));
            self.features.add_feature(
                byte,
                FeatureKind::PromptLength,
                (2 * branching + usize::from(is_whole_value)) * 10 + get_bucket_index(ngram_match.len, &MATCH_LENGTHS),
            );
            let is_near = ngram_match.end.wrapping_sub(*copy_end) < 40;
            self.features.add_feature(
                byte,
                FeatureKind::PromptAgreement,
                (2 * branching + usize::from(is_near)) * 9 + get_agreement_bucket(ngram_match),
            );
            let context_class =
                if is_whole_value { 1 + usize::from(self.branching == BranchingClass::Text) } else { 0 };
            let after = prompt
                .get_text()
                .get(ngram_match.end + 1)
                .map_or(ByteClass::Newline, |&byte| ByteClass::from_byte(byte));
            let continuation = if after.is_word() { 1 + usize::from(after == ByteClass::Lower) } else { 0 };
            self.features.add_feature(
                byte,
                FeatureKind::PromptByte,
                (3 * context_class + continuation) * layout::BYTE_CLASS_COUNT + ByteClass::from_byte(byte) as usize,
            );
        }
        if is_value && value_length == 0 {
            let byte_pairs = prompt.get_text().get(*copy_end..).unwrap_or_default().windows(2).take(200);
            let mut word_starts = byte_pairs.enumerate().filter(|(_, pair)| {
                !ByteClass::from_byte(pair[0]).is_word() && ByteClass::from_byte(pair[1]).is_word()
            });
            if let Some((distance, pair)) = word_starts.find(|(_, pair)| self.is_allowed(pair[1])) {
                let context_class =
                    3 * usize::from(self.branching == BranchingClass::Text) + ByteClass::from_byte(pair[1]) as usize;
                self.features.add_feature(
                    pair[1],
                    FeatureKind::PromptWord,
                    context_class * 8 + get_bucket_index(distance, &SPAN_LENGTHS),
                );
            }
        }
        if let Some(copy) = copy.filter(|_| is_value) {
            *copy_end = copy.end;
        }
        copy
    }

    fn add_output_features(&mut self) {
        let (outputs, branching, value_length) =
            ([self.sources.earlier_outputs, self.sources.own_output], self.branching as usize, self.get_value_length());
        let ngram_match = (0..).zip(outputs).filter_map(|(is_own, output)| {
            let ngram_match = output.find_longest_match(self.text, usize::MAX, |byte| self.is_allowed(byte))?;
            Some((ngram_match, output.get_text()[ngram_match.end], is_own))
        });
        let Some((ngram_match, byte, is_own)) = ngram_match.max_by_key(|(ngram_match, ..)| ngram_match.len) else {
            return;
        };
        self.features.add_feature(
            byte,
            FeatureKind::OutputLength,
            (2 * branching + is_own) * 10 + get_bucket_index(ngram_match.len, &MATCH_LENGTHS),
        );
        self.features.add_feature(
            byte,
            FeatureKind::OutputAgreement,
            (2 * branching + usize::from(ngram_match.len > 6)) * 9 + get_agreement_bucket(ngram_match),
        );
        self.features.add_feature(
            byte,
            FeatureKind::OutputSpan,
            (2 * branching + usize::from(ngram_match.len > value_length)) * 8
                + get_bucket_index(value_length, &SPAN_LENGTHS),
        );
    }

    fn add_key_features(&mut self) {
        if let Some(hint) = self.cursor.as_deref_mut().and_then(|cursor| cursor.get_key_hint()) {
            let value = 2 * usize::from(self.branching == BranchingClass::Text) + usize::from(hint.is_required);
            self.features.add_feature(hint.byte, FeatureKind::DeclaredKey, value);
        }
    }

    /// The classes of the two bytes that follow a copy in the prompt.
    fn get_following_classes(&self, copy: Match) -> [ByteClass; 2] {
        [0, 1].map(|offset| {
            self.sources
                .prompt
                .get_text()
                .get(copy.end + offset)
                .map_or(ByteClass::Newline, |&byte| ByteClass::from_byte(byte))
        })
    }

    fn add_quote_features(&mut self, copy: Option<Match>) {
        let Some((quote, value_length)) =
            layout::find_last_quote(self.text).filter(|&(quote, _)| self.is_allowed(quote))
        else {
            return;
        };
        self.features.add_feature(
            quote,
            FeatureKind::QuoteAfterText,
            self.get_last_class() as usize * 8 + get_bucket_index(value_length, &SPAN_LENGTHS),
        );
        if let Some([next, second_next]) = copy.map(|copy| self.get_following_classes(copy)) {
            self.features.add_feature(quote, FeatureKind::QuoteAfterCopy, next.get_pair_index(second_next));
        }
    }

    fn add_grammar_features(&mut self, copy: Option<Match>) {
        let (last, indentation) = (self.get_last_class(), layout::compare_indentation(self.text));
        let is_multiline = usize::from(layout::is_multiline(self.text));
        let after_copy = copy.map(|copy| self.get_following_classes(copy)[0]);
        for &byte in self.allowed_bytes.iter().filter(|&&byte| byte != b'\t' && byte != b'\r') {
            let kind = ByteClass::from_byte(byte);
            self.features.add_feature(
                byte,
                FeatureKind::Allowed,
                self.branching as usize * layout::BYTE_CLASS_COUNT + kind as usize,
            );
            let role = [ByteClass::Space, ByteClass::Newline, ByteClass::ClosingBracket, ByteClass::Comma]
                .iter()
                .position(|&role| role == kind)
                .unwrap_or(4);
            match indentation {
                Some(order) => {
                    self.features.add_feature(byte, FeatureKind::Indent, (order as i8 + 1) as usize * 5 + role)
                }
                None => {
                    self.features.add_feature(byte, FeatureKind::Spacing, (2 * last as usize + is_multiline) * 5 + role)
                }
            }
            if let Some(next) = after_copy.filter(|_| !kind.is_word()) {
                self.features.add_feature(byte, FeatureKind::PunctuationAfterCopy, next.get_pair_index(kind));
            }
        }
    }
}

fn classify_branching(allowed_bytes: &[u8]) -> BranchingClass {
    let count_bytes = |predicate: fn(ByteClass) -> bool| {
        allowed_bytes.iter().filter(|&&byte| predicate(ByteClass::from_byte(byte))).count()
    };
    match allowed_bytes.len() {
        1 => BranchingClass::Forced,
        byte_count if byte_count > MAX_ALLOWED_BYTE_COUNT => BranchingClass::Text,
        _ if count_bytes(|kind| !kind.is_whitespace()) == 1 => BranchingClass::ForcedAfterWhitespace,
        _ if count_bytes(|kind| kind == ByteClass::Digit) >= 2 => BranchingClass::Number,
        _ => BranchingClass::Choice,
    }
}

/// The numbers of agreeing and conflicting matches of equal length, in nine buckets.
fn get_agreement_bucket(ngram_match: Match) -> usize {
    3 * get_bucket_index(ngram_match.agreeing_count, &[1, 3]) + get_bucket_index(ngram_match.conflicting_count, &[1, 3])
}
