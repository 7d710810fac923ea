//! A prompt's text, with the ranges in which a marker's name is only text.

use std::ops::Range;

use super::special_token_escape::unescape_text;
use super::{ChatError, IMAGE_MARKER, Markers};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct PromptText {
    pub text: String,
    /// Ascending and disjoint. No special token may overlap one of them, or span an empty one.
    pub literal_ranges: Vec<Range<usize>>,
}

impl PromptText {
    /// Every name in `text` is its token.
    pub fn from_raw(text: &str) -> Self {
        Self { text: text.into(), literal_ranges: Vec::new() }
    }

    /// `output` is what a template rendered from escaped input.
    pub(super) fn from_escaped(output: &str, markers: &Markers) -> Self {
        let (mut text, mut marker_ranges, mut start) = (String::with_capacity(output.len()), Vec::new(), 0);
        for marker in markers.iter_markers(output) {
            text.push_str(&unescape_text(&output[start..marker.start]));
            marker_ranges.push(text.len()..text.len() + marker.len());
            start = marker.end;
            text.push_str(&output[marker]);
        }
        text.push_str(&unescape_text(&output[start..]));

        let (mut literal_ranges, mut start) = (Vec::new(), 0);
        for marker in marker_ranges.into_iter().chain(std::iter::once(text.len()..text.len())) {
            // A name may start in the text and end within the marker, or start with the marker and end in the text.
            while let Some(name) = markers.find_name(&text, start..marker.start) {
                start = name.end.min(marker.start);
                literal_ranges.push(name.start..start);
            }
            if markers.find_name(&text, marker.start..marker.start + 1).is_some_and(|name| name.end > marker.end) {
                literal_ranges.push(marker.end..marker.end);
            }
            start = marker.end;
        }
        Self { text, literal_ranges }
    }

    /// Appends `text`, in which only the names that start within `token_ranges` are tokens.
    pub fn push_text(&mut self, text: &str, token_ranges: &[Range<usize>], markers: &Markers) {
        let offset = self.text.len();
        self.text.push_str(text);
        let mut start = offset.saturating_sub(markers.get_max_name_length());
        while let Some(name) = markers.find_name(&self.text, start..self.text.len()) {
            let is_token =
                token_ranges.iter().any(|range| (offset + range.start..offset + range.end).contains(&name.start));
            if name.end > offset && !is_token {
                self.literal_ranges.push(name.start.max(offset)..name.end);
            }
            start = name.end;
        }
    }

    /// The texts around the image markers that are not literal.
    pub fn split_at_images(&self) -> Vec<Self> {
        let (mut segments, mut start, mut ranges) = (Vec::new(), 0, self.literal_ranges.iter().peekable());
        let mut literal_ranges = Vec::new();
        let offsets = self.text.match_indices(IMAGE_MARKER).map(|(offset, _)| offset);
        for offset in offsets.chain([self.text.len()]) {
            while let Some(range) = ranges.next_if(|range| range.end <= offset) {
                literal_ranges.push(range.start - start..range.end - start);
            }
            if ranges.peek().is_none_or(|range| range.start >= offset + IMAGE_MARKER.len()) {
                let text = self.text[start..offset].into();
                segments.push(Self { text, literal_ranges: std::mem::take(&mut literal_ranges) });
                start = offset + IMAGE_MARKER.len();
            }
        }
        segments
    }

    /// Carries the literal ranges over to `edited`, an edit of this text. What the edit adds is raw text.
    pub fn apply_edit(&self, edited: &str) -> Result<Self, ChatError> {
        let (old, new) = (self.text.as_bytes(), edited.as_bytes());
        // The first `prefix_length` bytes stay in place. Those from `old_offset` on move to `new_offset`.
        let (prefix_length, old_offset, new_offset) = match edited.find(&self.text) {
            Some(offset) => (0, 0, offset),
            None => {
                let prefix_length = old.iter().zip(new).take_while(|(a, b)| a == b).count();
                let reversed = old[prefix_length..].iter().rev().zip(new[prefix_length..].iter().rev());
                let suffix_length = reversed.take_while(|(a, b)| a == b).count();
                (prefix_length, old.len() - suffix_length, new.len() - suffix_length)
            }
        };
        let mut literal_ranges = Vec::new();
        let mut replaced_names = std::collections::BTreeSet::new();
        for range in &self.literal_ranges {
            if range.end <= prefix_length {
                literal_ranges.push(range.clone());
            } else if range.start >= old_offset {
                literal_ranges.push(range.start - old_offset + new_offset..range.end - old_offset + new_offset);
            } else {
                replaced_names.insert(&self.text[range.clone()]);
            }
        }
        // If such a name is still in the changed part, it is unknown whether it is the message's or the caller's.
        for name in replaced_names {
            let start = edited.floor_char_boundary((prefix_length + 1).saturating_sub(name.len()));
            let end = edited.ceil_char_boundary((new_offset + name.len()).saturating_sub(1)).max(start);
            if edited[start..end].contains(name) {
                return Err(ChatError::AmbiguousEdit { name: name.into() });
            }
        }
        Ok(Self { text: edited.into(), literal_ranges })
    }
}
