//! Masks by parser position, for all the matchers that share one lexer.
//!
//! A position is the sequence of lexemes scanned so far and the lexer state within the next one. It excludes the
//! contents of strings and numbers, so a second output for the same schema finds most of its masks here.

use std::num::NonZeroUsize;
use std::sync::Arc;

use llguidance::derivre::StateID;
use llguidance::earley::ParserRecognizer;
use llguidance::earley::lexerspec::LexemeIdx;
use lru::LruCache;
use rustc_hash::{FxBuildHasher, FxHashMap};
use toktrie::Recognizer;

use crate::grammar::CacheStats;
use crate::vocab::{Token, TokenSet};

const MAX_MASK_COUNT: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// `LruCache` allocates its hash table up front: two buckets per entry, of two pointers each.
const MASK_TABLE_BYTES: usize = MAX_MASK_COUNT.get() * 4 * size_of::<usize>();
const MAX_HISTORY_COUNT: usize = 1 << 16;

/// An interned sequence of scan events. Ids are never reused.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct HistoryId(u64);

/// An input that added a row to the Earley chart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ScanEvent {
    /// The only lexeme that was still possible.
    Lexeme(LexemeIdx),
    /// The lexemes that match in this lexer state.
    Lexemes(StateID),
    /// A one-byte lexeme that also terminated the previous lexeme.
    Byte(u8),
    /// A whole token, in a grammar that references tokens.
    Token(Token),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ParserPosition {
    pub history: HistoryId,
    pub lexer_state: StateID,
    pub is_inside_lexeme: bool,
}

#[derive(Clone)]
pub struct MaskCache {
    histories: FxHashMap<(HistoryId, ScanEvent), HistoryId>,
    last_history: HistoryId,
    masks: LruCache<ParserPosition, Arc<TokenSet>, FxBuildHasher>,
    pub stats: CacheStats,
}

impl MaskCache {
    pub fn new() -> Self {
        Self {
            histories: FxHashMap::default(),
            last_history: HistoryId::default(),
            masks: LruCache::with_hasher(MAX_MASK_COUNT, FxBuildHasher),
            stats: CacheStats { hits: 0, misses: 0 },
        }
    }

    pub fn get(&mut self, position: ParserPosition) -> Option<Arc<TokenSet>> {
        let mask = self.masks.get(&position).cloned();
        *if mask.is_some() { &mut self.stats.hits } else { &mut self.stats.misses } += 1;
        mask
    }

    pub fn insert(&mut self, position: ParserPosition, mask: Arc<TokenSet>) {
        self.masks.put(position, mask);
    }

    pub fn estimate_size_bytes(&self, mask_bytes: usize) -> usize {
        let table_bytes = self.histories.capacity() * size_of::<((HistoryId, ScanEvent), HistoryId)>();
        MASK_TABLE_BYTES + table_bytes + self.masks.len() * mask_bytes
    }

    pub fn extend_history(&mut self, history: HistoryId, event: ScanEvent) -> HistoryId {
        if self.histories.len() == MAX_HISTORY_COUNT {
            self.histories.clear();
        }
        *self.histories.entry((history, event)).or_insert_with(|| {
            self.last_history.0 += 1;
            self.last_history
        })
    }
}

/// Pushes `byte`, and calls `on_scan` for each lexeme that it terminates.
pub fn push_byte(recognizer: &mut ParserRecognizer, byte: u8, mut on_scan: impl FnMut(ScanEvent)) -> bool {
    let count_rows =
        |recognizer: &mut ParserRecognizer| recognizer.stats_mut().rows + recognizer.stats_mut().cached_rows;
    let (state, previous_row_count) = (recognizer.lexer_state(), count_rows(recognizer));
    if !recognizer.try_push_byte(byte) {
        return false;
    }
    let scan_count = count_rows(recognizer) - previous_row_count;
    if scan_count > 0 {
        let next_state = recognizer.lexer_mut().transition_start_state(state, Some(byte), &None);
        let final_state = if next_state.is_dead() { state } else { next_state };
        let mut lexemes = recognizer.lexer().possible_lexemes(final_state).iter();
        on_scan(match (lexemes.next(), lexemes.next()) {
            (Some(lexeme), None) => ScanEvent::Lexeme(lexeme),
            _ => ScanEvent::Lexemes(final_state),
        });
    }
    if scan_count > 1 {
        on_scan(ScanEvent::Byte(byte));
    }
    true
}
