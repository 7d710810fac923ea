//! Tracers: numbered strings whose presence in a template's output shows which input it rendered.

use rustc_hash::FxHashMap;

/// Digits, which no filter changes.
const PREFIX: &str = "90417538206";
const INDEX_WIDTH: usize = 9;

pub fn create_tracer(index: usize) -> String {
    format!("{PREFIX}{index:0INDEX_WIDTH$}")
}

/// The offset of each tracer's first occurrence, by its index.
pub fn find_tracers(output: &str) -> FxHashMap<usize, usize> {
    let parse_index = |offset: usize| output[offset + PREFIX.len()..].get(..INDEX_WIDTH)?.parse().ok();
    output.rmatch_indices(PREFIX).filter_map(|(offset, _)| Some((parse_index(offset)?, offset))).collect()
}
