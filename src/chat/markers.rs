//! Markers: the special tokens that structure a chat, and that only a template may write.

use std::collections::BTreeSet;
use std::ops::Range;

use aho_corasick::{AhoCorasick, Input, MatchKind};
use rustc_hash::FxHashSet;

use super::ChatError;

/// Stands for an image in a prompt, as in llama.cpp. It is a marker of every model.
pub const IMAGE_MARKER: &str = "<__media__>";

/// Some vocabularies, such as Gemma's, have user-defined tokens for these tags and use them in ordinary text.
const HTML_ELEMENTS: &str = "a abbr article aside b blockquote body br button caption cite code col dd del div dl dt \
    em figure footer form h1 h2 h3 h4 h5 h6 head header hr html i iframe img input ins label li link main mark meta \
    nav ol option p pre q s script section select small span strong style sub sup svg table tbody td textarea tfoot \
    th thead title tr u ul";

pub struct Markers {
    names: AhoCorasick,
    delimiters: BTreeSet<char>,
    interiors: FxHashSet<String>,
}

fn is_punctuation(character: char) -> bool {
    !(character.is_alphanumeric() || character.is_whitespace() || character == '_')
}

/// A name without punctuation cannot be distinguished from a word, so it is always text.
pub fn has_punctuation(name: &str) -> bool {
    name.contains(is_punctuation)
}

/// Whether a user-defined token is a marker, as opposed to text such as a whitespace run or an HTML tag.
pub fn is_marker_name(name: &str, template_source: &str) -> bool {
    let has_word = name.contains(char::is_alphanumeric);
    // A name such as `/nothink` is a command for users to write.
    if !has_punctuation(name) || name.starts_with('/') {
        return false;
    }
    let tag = name.strip_prefix('<').and_then(|tag| tag.strip_suffix('>'));
    let is_tag = tag.is_some_and(|tag| tag.len() > 1) || (name.starts_with('<') && has_word);
    let is_delimited = has_word && name.starts_with(is_punctuation) && name.ends_with(is_punctuation);
    let is_html = || tag.is_some_and(|tag| HTML_ELEMENTS.split(' ').any(|element| element == tag.trim_matches('/')));
    ((is_tag || is_delimited) && !is_html()) || (has_word && template_source.contains(name))
}

impl Markers {
    pub fn new(names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, ChatError> {
        let names: Vec<_> = names.into_iter().filter(|name| !name.as_ref().is_empty()).collect();
        let names = names.iter().map(AsRef::as_ref).chain([IMAGE_MARKER]);
        let (mut delimiters, mut interiors) = (BTreeSet::new(), FxHashSet::default());
        for name in names.clone() {
            let mut punctuation = name.chars().filter(|&character| is_punctuation(character));
            delimiters.extend(punctuation.next().into_iter().chain(punctuation.next_back()));
            if let Some(interior) = name.strip_prefix(is_punctuation).and_then(|rest| rest.strip_suffix(is_punctuation))
            {
                interiors.extend([interior, interior.trim_start_matches('/')].map(str::to_owned));
            }
        }
        let automaton = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(names);
        Ok(Self {
            names: automaton.map_err(|error| ChatError::InvalidTemplate { problem: error.to_string() })?,
            delimiters,
            interiors,
        })
    }

    /// Whether `character` is the first or last punctuation of some name.
    pub(super) fn is_delimiter(&self, character: char) -> bool {
        self.delimiters.contains(&character)
    }

    /// Whether `text` becomes a name when a template encloses it, as in `<{{ key }}>`.
    pub(super) fn is_interior(&self, text: &str) -> bool {
        self.interiors.contains(text.trim())
    }

    pub(super) fn get_max_name_length(&self) -> usize {
        self.names.max_pattern_len()
    }

    /// The first name that starts within `starts`. It may extend past that range.
    pub(super) fn find_name(&self, text: &str, starts: Range<usize>) -> Option<Range<usize>> {
        let span = starts.start..text.len().min(starts.end + self.get_max_name_length());
        self.names.find(Input::new(text).span(span)).map(|name| name.range()).filter(|name| name.start < starts.end)
    }

    /// The markers in a template's output.
    pub(super) fn iter_markers<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
        self.names.find_iter(text).map(|name| name.range()).filter(|name| has_punctuation(&text[name.clone()]))
    }
}
