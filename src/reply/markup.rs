//! The pattern language of the format tables.
//!
//! A pattern is literal text, in which the name of a control token matches that token, with these exceptions:
//!
//! | Pattern | Matches | Canonical text |
//! |---|---|---|
//! | A run of whitespace, or `~` | Any whitespace, or none | The run; nothing for `~` |
//! | `{id}` | A call id or an index | The call's index |

/// Alternative patterns for one piece of markup. The first is canonical: it is drafted, and written into prompts.
pub type Spellings = &'static [&'static str];

const ID_PLACEHOLDER: &str = "{id}";
/// Replaced by the tool's name before a pattern is parsed.
pub const NAME_PLACEHOLDER: &str = "{name}";

pub enum PatternPart<'a> {
    Text(&'a str),
    /// With its canonical text.
    Whitespace(&'a str),
    Id,
}

pub fn is_whitespace_pattern(character: char) -> bool {
    character == '~' || character.is_ascii_whitespace()
}

pub fn parse_pattern(mut pattern: &str) -> Vec<PatternPart<'_>> {
    let mut parts = Vec::new();
    while !pattern.is_empty() {
        let text_length = pattern.find(is_whitespace_pattern).unwrap_or(pattern.len());
        let (length, part) = match pattern[..text_length].find(ID_PLACEHOLDER).unwrap_or(text_length) {
            0 if text_length > 0 => (ID_PLACEHOLDER.len(), PatternPart::Id),
            0 => {
                let length = pattern.len() - pattern.trim_start_matches(is_whitespace_pattern).len();
                (length, PatternPart::Whitespace(pattern[..length].trim_matches('~')))
            }
            length => (length, PatternPart::Text(&pattern[..length])),
        };
        parts.push(part);
        pattern = &pattern[length..];
    }
    parts
}

pub fn write_canonical(spellings: Spellings, call_index: usize) -> String {
    spellings[0].replace('~', "").replace(ID_PLACEHOLDER, &call_index.to_string())
}

/// The text after the longest prefix of `text` that one of `spellings` matches.
pub fn strip_markup<'a>(spellings: &[impl AsRef<str>], text: &'a str) -> Option<&'a str> {
    let strip_part = |text: &'a str, part| match part {
        PatternPart::Text(expected) => text.strip_prefix(expected),
        PatternPart::Whitespace(_) => Some(text.trim_start()),
        PatternPart::Id => Some(text.trim_start_matches(|character: char| character.is_ascii_alphanumeric())),
    };
    let remainders =
        spellings.iter().filter_map(|pattern| parse_pattern(pattern.as_ref()).into_iter().try_fold(text, strip_part));
    remainders.min_by_key(|remainder| remainder.len())
}
