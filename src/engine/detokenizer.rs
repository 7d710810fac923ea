//! Converts token bytes to text incrementally: only whole characters, and nothing from a stop string on.

use std::ops::Range;

/// The length of the output's tail in an error message.
const TAIL_BYTES: usize = 60;

#[derive(Default)]
pub struct Detokenizer {
    stop_strings: Vec<String>,
    text: String,
    /// The leading bytes of an incomplete character.
    partial_character: Vec<u8>,
    /// How many of the pushed bytes are in `text`.
    decoded_length: usize,
    /// An offset in the pushed bytes and the same one in `text`, after each replacement of invalid UTF-8.
    offset_pairs: Vec<(usize, usize)>,
    /// How many bytes of `text` have been emitted.
    emitted_length: usize,
    /// How many bytes of `text` have been searched for stop strings.
    searched_length: usize,
    /// How many bytes were discarded, from a stop string on.
    discarded_length: usize,
}

impl Detokenizer {
    pub fn new(mut stop_strings: Vec<String>) -> Self {
        stop_strings.retain(|stop| !stop.is_empty());
        Self { stop_strings, ..Self::default() }
    }

    /// Returns the first stop string within `span`, after truncating the text before it. `span` may only grow.
    pub fn find_stop_string(&mut self, span: Range<usize>) -> Option<String> {
        let span = self.convert_span(span, self.emitted_length);
        let searched_length = std::mem::replace(&mut self.searched_length, span.end);
        let matches = self.stop_strings.iter().filter_map(|stop| {
            let start = self.text.floor_char_boundary(searched_length.saturating_sub(stop.len() - 1)).max(span.start);
            Some((start + self.text.get(start..span.end)?.find(stop)?, stop))
        });
        let (offset, stop) = matches.min_by_key(|&(offset, _)| offset)?;
        self.discarded_length = self.text.len() - offset;
        self.text.truncate(offset);
        Some(stop.clone())
    }

    /// Whether the text within `span` is only whitespace.
    pub fn is_blank(&self, span: Range<usize>) -> bool {
        self.text[self.convert_span(span, 0)].trim().is_empty()
    }

    /// Converts a span of the pushed bytes to offsets in `text`, of at least `min_offset`.
    fn convert_span(&self, span: Range<usize>, min_offset: usize) -> Range<usize> {
        let [start, end] = [span.start, span.end].map(|offset| {
            let earlier_pairs = &self.offset_pairs[..self.offset_pairs.partition_point(|pair| pair.0 <= offset)];
            let shift = earlier_pairs.last().map_or(0, |(byte_offset, text_offset)| text_offset - byte_offset);
            self.text.floor_char_boundary(offset.saturating_add(shift)).max(min_offset)
        });
        start..end
    }

    pub fn push_bytes(&mut self, bytes: &[u8]) {
        let mut joined = std::mem::take(&mut self.partial_character);
        joined.extend(bytes);
        let tail = joined.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_incomplete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        self.partial_character = joined.split_off(joined.len() - if is_incomplete { tail.len() } else { 0 });
        let decoded = String::from_utf8_lossy(&joined);
        self.text.push_str(&decoded);
        self.decoded_length += joined.len();
        if decoded.len() != joined.len() {
            self.offset_pairs.push((self.decoded_length, self.text.len()));
        }
    }

    /// The new text, up to the first offset in `span` at which a stop string starts or may start.
    pub fn take_stable_text(&mut self, span: Range<usize>) -> &str {
        let span = self.convert_span(span, self.emitted_length);
        let candidates = &self.text[span.clone()];
        let may_start_stop_string = |offset: &usize| {
            let rest = &candidates[*offset..];
            let may_grow = span.end == self.text.len();
            self.stop_strings.iter().any(|stop| rest.starts_with(stop) || (may_grow && stop.starts_with(rest)))
        };
        let offset = candidates.char_indices().map(|(offset, _)| offset).find(may_start_stop_string);
        let end = offset.map_or(self.text.len(), |offset| span.start + offset);
        &self.text[std::mem::replace(&mut self.emitted_length, end)..end]
    }

    pub fn take_remaining_text(&mut self) -> &str {
        &self.text[std::mem::replace(&mut self.emitted_length, self.text.len())..]
    }

    /// How many of the pushed bytes have not been emitted.
    pub fn count_withheld_bytes(&self) -> usize {
        self.text.len() - self.emitted_length + self.partial_character.len() + self.discarded_length
    }

    pub fn get_emitted_text(&self) -> &str {
        &self.text[..self.emitted_length]
    }

    pub fn get_tail(&self) -> &str {
        &self.text[self.text.floor_char_boundary(self.text.len().saturating_sub(TAIL_BYTES))..]
    }
}
