//! Estimates of heap usage, by which the caches are bounded.

use std::ops::AddAssign;

use llguidance::derivre::RegexAst;

use crate::vocab::Vocabulary;

/// The allocator's header and rounding, per allocation.
pub(crate) const ALLOCATION_OVERHEAD_BYTES: usize = 16;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MemoryUsage {
    pub size_bytes: usize,
    /// Whether `size_bytes` can change through another reference, such as a live matcher.
    pub may_grow: bool,
}

impl AddAssign for MemoryUsage {
    fn add_assign(&mut self, other: Self) {
        self.size_bytes += other.size_bytes;
        self.may_grow |= other.may_grow;
    }
}

/// One token mask, with its `Arc` and its entry in a cache.
pub(crate) fn estimate_mask_bytes(vocabulary: &Vocabulary) -> usize {
    vocabulary.size().div_ceil(8) + 160
}

pub(super) fn estimate_regex_bytes(regex: &RegexAst) -> usize {
    let (mut size_bytes, mut pending) = (0, vec![regex]);
    while let Some(node) = pending.pop() {
        size_bytes += size_of::<RegexAst>();
        if let RegexAst::Literal(text) | RegexAst::Regex(text) = node {
            size_bytes += text.len() + ALLOCATION_OVERHEAD_BYTES;
        }
        pending.extend(node.get_args());
    }
    size_bytes
}
