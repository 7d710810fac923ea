//! An n-gram index of a text, to find what followed the same context before.
//!
//! It works on bytes, because a value copied from a prompt is seldom split into the same tokens there.

use std::hash::Hasher;

use rustc_hash::FxHasher;

const ORDERS: [usize; 4] = [12, 4, 2, 1];
const MAX_MATCH_LENGTH: usize = 48;
/// Occurrences examined per order, newest first.
const MAX_VISIT_COUNT: usize = 64;
const BUCKET_COUNT: usize = 1 << 15;
/// A byte of text, its normalized copy, and its hash chain links.
pub const MEMORY_PER_BYTE: usize = 2 + 4 * ORDERS.len();

pub struct NgramIndex {
    /// Bytes match if they normalize to the same value.
    normalize: fn(u8) -> u8,
    text: Vec<u8>,
    normalized: Vec<u8>,
    /// Per order and hash, the end of the newest such n-gram. Zero if there is none.
    newest: Vec<[u32; ORDERS.len()]>,
    /// For the n-grams that end after each byte, the end of the previous one with the same hash.
    previous: Vec<[u32; ORDERS.len()]>,
}

#[derive(Debug, Clone, Copy)]
pub struct Match {
    /// Where the matching context ends, which is the index of the byte that followed it.
    pub end: usize,
    pub len: usize,
    /// The other matches of equal length that are followed by the same byte, and by a different one.
    pub agreeing_count: usize,
    pub conflicting_count: usize,
}

fn get_bucket(ngram: &[u8]) -> usize {
    let mut hasher = FxHasher::default();
    hasher.write(ngram);
    hasher.finish() as usize % BUCKET_COUNT
}

impl NgramIndex {
    pub fn new(normalize: fn(u8) -> u8) -> Self {
        Self {
            normalize,
            text: Vec::new(),
            normalized: Vec::new(),
            newest: vec![[0; _]; BUCKET_COUNT],
            previous: Vec::new(),
        }
    }

    pub fn get_text(&self) -> &[u8] {
        &self.text
    }

    pub fn replace_text(&mut self, text: &[u8]) {
        *self = Self::new(self.normalize);
        self.extend(text);
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.text.push(byte);
            self.normalized.push((self.normalize)(byte));
            let end = self.text.len();
            self.previous.push(std::array::from_fn(|order_index| match end.checked_sub(ORDERS[order_index]) {
                Some(start) => {
                    std::mem::replace(&mut self.newest[get_bucket(&self.normalized[start..])][order_index], end as u32)
                }
                None => 0,
            }));
        }
    }

    /// The longest match for the end of `context` whose next byte satisfies `is_allowed`. On a tie it returns the first
    /// at or after `min_end`, or else the newest.
    pub fn find_longest_match(
        &self,
        context: &[u8],
        min_end: usize,
        mut is_allowed: impl FnMut(u8) -> bool,
    ) -> Option<Match> {
        let mut buffer = [0; MAX_MATCH_LENGTH];
        let recent = &mut buffer[..context.len().min(MAX_MATCH_LENGTH)];
        for (destination, &byte) in recent.iter_mut().rev().zip(context.iter().rev()) {
            *destination = (self.normalize)(byte);
        }
        let mut ends = [0; MAX_VISIT_COUNT];
        ORDERS.iter().enumerate().find_map(|(order_index, &order)| {
            let newest = self.newest[get_bucket(&recent[recent.len().checked_sub(order)?..])][order_index] as usize;
            let chain = std::iter::successors(Some(newest), |end| {
                Some(self.previous[end.checked_sub(1)?][order_index] as usize)
            });
            let (mut longest, mut count) = (order, 0);
            for end in chain.take(MAX_VISIT_COUNT).filter(|end| (1..self.text.len()).contains(end)) {
                let len =
                    self.normalized[..end].iter().rev().zip(recent.iter().rev()).take_while(|(a, b)| a == b).count();
                if len >= longest && is_allowed(self.text[end]) {
                    count = if len > longest { 0 } else { count };
                    (longest, ends[count]) = (len, end);
                    count += 1;
                }
            }
            let ends = &ends[..count];
            let end = *ends.iter().rfind(|&&end| end >= min_end).or(ends.first())?;
            let same_byte_count = ends.iter().filter(|&&other| self.text[other] == self.text[end]).count();
            Some(Match {
                end,
                len: longest,
                agreeing_count: same_byte_count - 1,
                conflicting_count: count - same_byte_count,
            })
        })
    }
}
