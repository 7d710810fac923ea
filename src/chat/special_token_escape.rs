//! Escapes the names of markers in a template's input, so that every name in its output is the template's own.
//!
//! An escaped character is its hexadecimal code point between two `ESCAPE` characters.

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Map, Value};

use super::markers::{Markers, has_punctuation};
use super::tojson::escape_non_ascii;

/// A rare caseless letter, so that no filter trims or changes it.
const ESCAPE: &str = "\u{28000}";
/// The start of `ESCAPE` in the output of `tojson(ensure_ascii=true)`, after the backslash.
const ASCII_ESCAPE_PREFIX: &str = "ud860";
/// Templates compare keys and types with these.
const SCHEMA_WORDS: &str = "name description parameters type properties required items enum default title format \
    object array string number integer boolean null";

static ESCAPE_SEQUENCE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\u{28000}([0-9a-fA-F]{1,6})\u{28000}|\\ud860\\udc00([0-9a-f]{1,6})\\ud860\\udc00")
        .expect("the pattern is valid")
});

#[derive(Clone, Copy, PartialEq)]
pub enum EscapeLevel {
    /// Whole names. Other text is unchanged, so the template's logic applies to it.
    Names,
    /// Also every fragment from which a template could assemble a name.
    Fragments,
}

pub struct Escaper<'a> {
    pub markers: &'a Markers,
    /// Escaped like names, although they may not be tokens.
    pub tags: &'a [&'a str],
    pub level: EscapeLevel,
}

impl Escaper<'_> {
    pub fn escape_text(&self, text: &str) -> String {
        let (mut offsets, mut start) = (Vec::new(), 0);
        // Names may overlap, so the search resumes after a name's first byte.
        while let Some(name) = self.markers.find_name(text, start..text.len()) {
            start = name.start + 1;
            if has_punctuation(&text[name.clone()]) {
                offsets.push(name.start);
            }
        }
        for pattern in [ESCAPE, ASCII_ESCAPE_PREFIX].iter().chain(self.tags) {
            if text.contains(pattern) {
                offsets.extend(text.match_indices(pattern).map(|(offset, _)| offset));
            }
        }
        // Some templates remove `/think` from messages, which would also match within `</think>`.
        offsets.extend(
            offsets.clone().into_iter().filter(|&offset| text[offset..].starts_with("</")).map(|offset| offset + 1),
        );
        if self.level == EscapeLevel::Fragments {
            offsets
                .extend(text.match_indices(|character| self.markers.is_delimiter(character)).map(|(offset, _)| offset));
        }
        offsets.sort_unstable();
        offsets.dedup();
        escape_characters(text, &offsets)
    }

    /// Escapes a name, key or value that a template may write between angle brackets.
    pub fn escape_identifier(&self, text: &str) -> String {
        let escaped = self.escape_text(text);
        let is_interior = self.level == EscapeLevel::Fragments
            && self.markers.is_interior(&escaped)
            && !SCHEMA_WORDS.split(' ').any(|word| word == escaped);
        match escaped.find(|character: char| !character.is_whitespace()).filter(|_| is_interior) {
            Some(offset) => escape_characters(&escaped, &[offset]),
            None => escaped,
        }
    }

    /// For tool definitions and call arguments.
    pub fn escape_tool_data(&self, value: &Value) -> Value {
        map_strings(value, &|text| self.escape_identifier(text))
    }

    pub fn escape_fields(&self, fields: &Map<String, Value>) -> Map<String, Value> {
        fields
            .iter()
            .map(|(key, value)| (self.escape_text(key), map_strings(value, &|text| self.escape_text(text))))
            .collect()
    }
}

fn map_strings(value: &Value, map: &dyn Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => map(text).into(),
        Value::Array(items) => items.iter().map(|item| map_strings(item, map)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, item)| (map(key), map_strings(item, map))).collect(),
        scalar => scalar.clone(),
    }
}

/// `offsets` are ascending character boundaries.
fn escape_characters(text: &str, offsets: &[usize]) -> String {
    let (mut escaped, mut start) = (String::with_capacity(text.len()), 0);
    for (offset, character) in offsets.iter().filter_map(|&offset| Some((offset, text[offset..].chars().next()?))) {
        write!(escaped, "{}{ESCAPE}{:x}{ESCAPE}", &text[start..offset], u32::from(character))
            .expect("writing to a string succeeds");
        start = offset + character.len_utf8();
    }
    escaped + &text[start..]
}

pub fn unescape_text(text: &str) -> Cow<'_, str> {
    if !text.contains(ESCAPE) && !text.contains(ASCII_ESCAPE_PREFIX) {
        return text.into();
    }
    ESCAPE_SEQUENCE.replace_all(text, |sequence: &Captures| {
        let decode =
            |group| char::from_u32(u32::from_str_radix(sequence.get(group)?.as_str(), 16).ok()?).map(String::from);
        decode(1).or_else(|| Some(escape_non_ascii(&decode(2)?))).unwrap_or_else(|| sequence[0].into())
    })
}
