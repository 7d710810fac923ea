//! A cache of the model's top tokens, keyed by the preceding token n-gram.
//!
//! Every row of a forward pass is recorded, even after a rejected draft token: its context is nearly correct.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::sampling::Candidate;
use crate::vocab::{Token, TokenSet, is_count_above};

/// The maximum n-gram order of a key.
pub const MAX_ORDER: usize = 6;
pub const ORDERS: [usize; 4] = [1, 2, 3, MAX_ORDER];
/// The number of top tokens that `get_top_probabilities` and `record_prediction` expect.
pub const TOP_TOKEN_COUNT: usize = 6;

#[derive(Debug, Clone, Copy, Default)]
pub struct Prediction {
    key: u32,
    pub tokens: [Token; 2],
    pub probabilities: [f32; 2],
    /// The number of consecutive times that the top token was the same.
    pub repeat_count: u8,
    /// Whether its context was accepted text, and not a rejected draft.
    pub is_verified: bool,
}

/// A direct-mapped cache: a new entry replaces the entry in its slot.
pub struct Predictions {
    slot_count: usize,
    table: Vec<Prediction>,
}

/// The probabilities of the top two tokens, normalized over `ranked`.
pub fn get_top_probabilities(ranked: &[Candidate]) -> [f32; 2] {
    let get_odds = |candidate: &Candidate| (candidate.logit - ranked[0].logit).exp();
    let total: f32 = ranked.iter().map(get_odds).sum();
    [0, 1].map(|rank| ranked.get(rank).map_or(0.0, |candidate| get_odds(candidate) / total))
}

/// Predictions are keyed separately for a grammar's free text and its fixed parts.
pub fn is_free_text(mask: Option<&TokenSet>) -> bool {
    mask.is_none_or(|mask| is_count_above(mask, mask.len() / 8))
}

impl Predictions {
    pub fn new(max_bytes: usize) -> Self {
        Self { slot_count: (max_bytes / size_of::<Prediction>()).max(1), table: Vec::new() }
    }

    pub fn clear(&mut self) {
        self.table.clear();
    }

    fn get_slot(&self, context: &[Token], order: usize, is_free_text: bool) -> (usize, u32) {
        let hash = xxh3_64_with_seed(
            bytemuck::cast_slice(&context[context.len().saturating_sub(order)..]),
            is_free_text.into(),
        );
        (hash as u32 as usize % self.slot_count, (hash >> 32) as u32 | 1)
    }

    pub fn record_prediction(
        &mut self,
        context: &[Token],
        is_free_text: bool,
        ranked: &[Candidate],
        is_verified: bool,
    ) {
        let Some(best) = ranked.first() else { return };
        self.table.resize(self.slot_count, Prediction::default());
        let (tokens, probabilities) =
            ([best.token, ranked.get(1).unwrap_or(best).token], get_top_probabilities(ranked));
        for order in ORDERS {
            let (slot, key) = self.get_slot(context, order, is_free_text);
            let previous = self.table[slot];
            let repeat_count = if previous.key == key && previous.tokens[0] == best.token {
                previous.repeat_count.saturating_add(1)
            } else {
                0
            };
            self.table[slot] = Prediction { key, tokens, probabilities, repeat_count, is_verified };
        }
    }

    pub fn find_prediction(&self, context: &[Token], order: usize, is_free_text: bool) -> Option<Prediction> {
        let (slot, key) = self.get_slot(context, order, is_free_text);
        self.table.get(slot).copied().filter(|prediction| prediction.key == key)
    }
}
