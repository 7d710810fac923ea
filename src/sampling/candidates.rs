//! The candidate array: the top tokens, selected from the logits without a full sort.

use std::cmp::Ordering;

use crate::vocab::{Token, TokenSet};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Candidate {
    pub token: Token,
    pub logit: f32,
}

/// Descending logit. Ties are broken by ascending token id, so the order is independent of the collection order.
pub(super) fn compare_candidates(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

/// Reused across decode steps to avoid allocation.
#[derive(Default)]
pub struct Candidates(pub(super) Vec<Candidate>);

impl Candidates {
    /// The top `count` allowed tokens, by descending logit. Excludes -inf and NaN logits.
    pub fn select_top(&mut self, logits: &[f32], mask: Option<&TokenSet>, count: usize) -> &[Candidate] {
        self.0.clear();
        scan_logits(logits, mask, f32::NEG_INFINITY, |candidate, threshold| {
            self.0.push(candidate);
            if self.0.len() == 2 * count {
                *threshold = self.0.select_nth_unstable_by(count - 1, compare_candidates).1.logit;
                self.0.truncate(count);
            }
        });
        self.0.sort_unstable_by(compare_candidates);
        self.0.truncate(count);
        &self.0
    }

    /// Collects the allowed tokens whose logits exceed `threshold`, by descending logit.
    pub(super) fn select_above(&mut self, logits: &[f32], mask: Option<&TokenSet>, threshold: f32) {
        self.0.clear();
        scan_logits(logits, mask, threshold, |candidate, _| self.0.push(candidate));
        self.0.sort_unstable_by(compare_candidates);
    }
}

/// Visits the allowed tokens whose logits exceed `threshold`, which `visit` may raise.
pub(super) fn scan_logits(
    logits: &[f32],
    mask: Option<&TokenSet>,
    mut threshold: f32,
    mut visit: impl FnMut(Candidate, &mut f32),
) {
    for (word_index, logits) in logits.chunks(32).enumerate() {
        let allowed_bits = mask.map_or(u32::MAX, |mask| mask.as_slice()[word_index]);
        // A fold, unlike `any`, compiles to vector compares.
        if allowed_bits == 0 || !logits.iter().fold(false, |any, &logit| any | (logit > threshold)) {
            continue;
        }
        for (bit, &logit) in logits.iter().enumerate() {
            if logit > threshold && allowed_bits >> bit & 1 == 1 {
                visit(Candidate { token: (32 * word_index + bit) as Token, logit }, &mut threshold);
            }
        }
    }
}
