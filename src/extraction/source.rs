//! A suffix array over the word starts of a text, in the encoding of a JSON string.

/// The spans that begin with the bytes copied so far.
#[derive(Clone, Copy)]
pub struct SpanPrefix {
    /// A range of `Source::starts`.
    first: usize,
    last: usize,
    pub length: usize,
}

pub struct Source {
    text: Vec<u8>,
    /// The offsets at which a span may start, sorted by the text from there.
    starts: Vec<usize>,
    /// By offset, whether a span may end there.
    is_end: Vec<bool>,
}

impl Source {
    /// A span is a run of `segments` whose first and last are not whitespace.
    pub fn new(segments: &[String]) -> Self {
        let (mut text, mut starts, mut is_end) = (Vec::new(), Vec::new(), vec![false]);
        for segment in segments.iter().filter(|segment| !segment.is_empty()) {
            let (literal, is_word) = (serde_json::Value::from(&**segment).to_string(), !segment.trim().is_empty());
            starts.extend(is_word.then_some(text.len()));
            text.extend(&literal.as_bytes()[1..literal.len() - 1]);
            is_end.resize(text.len(), false);
            is_end.push(is_word);
        }
        starts.sort_unstable_by_key(|&start| &text[start..]);
        Self { text, starts, is_end }
    }

    pub(super) fn get_empty_prefix(&self) -> SpanPrefix {
        SpanPrefix { first: 0, last: self.starts.len(), length: 0 }
    }

    /// Returns `None` if no span continues with `byte`.
    pub(super) fn extend_prefix(&self, prefix: SpanPrefix, byte: u8) -> Option<SpanPrefix> {
        let starts = &self.starts[prefix.first..prefix.last];
        let get_next_byte = |start: usize| self.text.get(start + prefix.length).copied();
        let first = prefix.first + starts.partition_point(|&start| get_next_byte(start) < Some(byte));
        let last = prefix.first + starts.partition_point(|&start| get_next_byte(start) <= Some(byte));
        (first < last).then_some(SpanPrefix { first, last, length: prefix.length + 1 })
    }

    /// For each occurrence of `prefix`, the text after it, and by offset into that whether a span may end there.
    pub(super) fn iter_continuations(&self, prefix: SpanPrefix) -> impl Iterator<Item = (&[u8], &[bool])> {
        let offsets = self.starts[prefix.first..prefix.last].iter().map(move |start| start + prefix.length);
        offsets.map(|offset| (&self.text[offset..], &self.is_end[offset..]))
    }

    /// The empty string counts as a span, so that a required string can say that the text lacks it.
    pub(super) fn is_span(&self, prefix: SpanPrefix) -> bool {
        prefix.length == 0 || self.iter_continuations(prefix).any(|(_, is_end)| is_end[0])
    }
}
