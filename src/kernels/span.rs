//! The keys that one sequence's queries attend to, in position order.

use std::ops::Range;

use super::strided_rows::StridedRows;

pub(super) const KEYS_PER_BLOCK: usize = 64;
/// Minus infinity, as a 16-bit float.
const MASKED: u16 = 0xFC00;

/// The queries of one sequence. Sequences share a cache, so a sequence's keys may be in any cells.
pub struct AttentionSpan {
    pub(super) queries: Range<usize>,
    /// The row of keys and values for each position, in whole blocks.
    cells: Vec<u32>,
    /// The additive mask, indexed by query and then position.
    biases: Vec<u16>,
    /// Zero if all queries share one row of `biases`.
    bias_stride: usize,
    /// Per query, from its first unmasked position to its last.
    visible_ranges: Vec<Range<usize>>,
}

impl AttentionSpan {
    /// `mask` has a row per query position and an element per cell. A position without a cell is masked.
    pub fn gather(mask: StridedRows<u16>, queries: Range<usize>, cells: &[Option<u32>]) -> Self {
        let position_count = cells.len().next_multiple_of(KEYS_PER_BLOCK);
        let (mut biases, mut visible_ranges) = (vec![MASKED; queries.len() * position_count], Vec::new());
        for (query, biases) in queries.clone().zip(biases.chunks_exact_mut(position_count)) {
            let row = mask.get_row(query, 0);
            for (bias, cell) in biases.iter_mut().zip(cells) {
                *bias = cell.map_or(MASKED, |cell| row[cell as usize]);
            }
            let start = biases.iter().position(|&bias| bias != MASKED).unwrap_or(position_count);
            visible_ranges.push(start..biases.iter().rposition(|&bias| bias != MASKED).map_or(0, |last| last + 1));
        }
        // A masked value is multiplied by zero, so it must be one that is known to be finite.
        let fallback_cell = cells.iter().find_map(|&cell| cell).unwrap_or(0);
        let get_cell = |position: usize| cells.get(position).copied().flatten().unwrap_or(fallback_cell);
        let cells = (0..position_count).map(get_cell).collect();
        Self { queries, cells, biases, bias_stride: position_count, visible_ranges }
    }

    /// Every query attends to every key, as in a vision encoder.
    pub fn create_unmasked(query_count: usize, key_count: usize) -> Self {
        let positions = 0..key_count.next_multiple_of(KEYS_PER_BLOCK);
        Self {
            queries: 0..query_count,
            cells: positions.clone().map(|position| position.min(key_count - 1) as u32).collect(),
            biases: positions.map(|position| if position < key_count { 0 } else { MASKED }).collect(),
            bias_stride: 0,
            visible_ranges: vec![0..key_count; query_count],
        }
    }

    /// The cells of the block that starts at position `block_start`.
    #[inline(always)]
    pub(super) fn get_cells(&self, block_start: usize) -> &[u32] {
        &self.cells[block_start..][..KEYS_PER_BLOCK]
    }

    #[inline(always)]
    pub(super) fn get_biases(&self, query: usize, block_start: usize) -> &[u16] {
        &self.biases[(query - self.queries.start) * self.bias_stride + block_start..][..KEYS_PER_BLOCK]
    }

    /// The smallest range of positions outside which all of `queries` are masked.
    pub(super) fn get_visible_range(&self, queries: Range<usize>) -> Range<usize> {
        let ranges = &self.visible_ranges[queries.start - self.queries.start..][..queries.len()];
        ranges.iter().fold(self.cells.len()..0, |union, range| union.start.min(range.start)..union.end.max(range.end))
    }
}
