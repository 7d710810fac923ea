//! Maps the token indices of a sequence to llama.cpp's positions.
//!
//! They differ after an image under M-RoPE, whose tokens all have its first position in the KV cache, and which
//! occupies only as many positions as its longer side has tokens.

use std::ops::Range;

use llama_cpp_sys_2::llama_pos;

#[derive(Clone, Default)]
pub struct PositionMap {
    /// The token range and the position count of each such image, ascending.
    images: Vec<(Range<usize>, usize)>,
}

impl PositionMap {
    /// Records a chunk of image tokens at the end of the sequence.
    pub fn push_chunk(&mut self, range: Range<usize>, position_count: usize) {
        self.truncate(range.start);
        if position_count < range.len() {
            self.images.push((range, position_count));
        }
    }

    pub fn truncate(&mut self, length: usize) {
        self.images.retain(|(range, _)| range.start < length);
    }

    /// The position of the token at `index`, which may be past the end of the sequence.
    pub fn get_position(&self, index: usize) -> llama_pos {
        let count_skipped = |(range, position_count): &(Range<usize>, usize)| match index >= range.end {
            true => range.len() - position_count,
            false => index.saturating_sub(range.start),
        };
        (index - self.images.iter().map(count_skipped).sum::<usize>()) as llama_pos
    }

    /// The position of the last of `length` tokens, or -1 if there is none.
    pub fn get_last_position(&self, length: usize) -> llama_pos {
        length.checked_sub(1).map_or(-1, |index| self.get_position(index))
    }

    /// The number of tokens whose positions are below `position`.
    pub fn count_tokens_before(&self, position: usize) -> usize {
        self.images.iter().fold(position, |count, (range, position_count)| match count > range.start {
            true => range.end + (count - range.start).saturating_sub(*position_count),
            false => count,
        })
    }
}
