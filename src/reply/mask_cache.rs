//! The token sets that all requests with one NFA share.

use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use aho_corasick::AhoCorasick;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::json_nesting::JsonNesting;
use super::transcoder::Transcoder;
use super::transcoding_matcher::SpecialByteTokens;
use crate::grammar::memory::estimate_mask_bytes;
use crate::vocab::{Token, TokenSet, Vocabulary};

const MAX_ENTRIES: usize = 512;
/// A filtered trie keeps an offset and a sort index for every token of the vocabulary.
const FILTERED_TRIE_BYTES_PER_TOKEN: usize = 24;

/// The masks of the threads outside grammar nodes.
pub struct StateMasks {
    pub allowed: Arc<TokenSet>,
    /// Tokens that complete a marker and then mismatch what must follow it.
    pub banned: TokenSet,
}

/// A map that is cleared when it is full.
struct BoundedMap<Key, Value: ?Sized> {
    entries: Mutex<FxHashMap<Key, Arc<Value>>>,
    /// Kept outside the lock, so that an estimate does not block.
    size_bytes: AtomicUsize,
}

impl<Key: Hash + Eq, Value: ?Sized> BoundedMap<Key, Value> {
    fn new() -> Self {
        Self { entries: Mutex::default(), size_bytes: AtomicUsize::new(0) }
    }

    fn get(&self, key: &Key) -> Option<Arc<Value>> {
        self.entries.lock().get(key).cloned()
    }

    fn insert(&self, key: Key, value: Arc<Value>, size_bytes: usize) -> Arc<Value> {
        let mut entries = self.entries.lock();
        if entries.len() == MAX_ENTRIES {
            entries.clear();
            self.size_bytes.store(0, Ordering::Relaxed);
        }
        if entries.insert(key, value.clone()).is_none() {
            self.size_bytes.fetch_add(size_bytes, Ordering::Relaxed);
        }
        value
    }
}

pub struct MaskCache {
    /// The tokens of free text. One with a marker after its first byte is excluded, so that no walk has to find it.
    pub text: TokenSet,
    state_masks: BoundedMap<Vec<usize>, StateMasks>,
    exit_tokens: BoundedMap<(JsonNesting, Vec<u8>), [Token]>,
    /// Keyed by whether the syntax is a raw string, since a format has one other syntax at most.
    special_tokens: BoundedMap<bool, SpecialByteTokens>,
    mask_bytes: usize,
}

impl MaskCache {
    pub fn new(vocabulary: &Vocabulary, markers: &[String]) -> Self {
        let markers =
            AhoCorasick::new(markers.iter().filter(|marker| marker.len() > 1)).expect("there are few markers");
        let mut text = vocabulary.trie().alloc_token_set();
        for token in 0..vocabulary.size() as Token {
            text.set(token as usize, vocabulary.get_text(token).get(1..).is_some_and(|rest| !markers.is_match(rest)));
        }
        Self {
            text,
            state_masks: BoundedMap::new(),
            exit_tokens: BoundedMap::new(),
            special_tokens: BoundedMap::new(),
            mask_bytes: estimate_mask_bytes(vocabulary),
        }
    }

    pub fn estimate_size_bytes(&self) -> usize {
        let sizes = [&self.state_masks.size_bytes, &self.exit_tokens.size_bytes, &self.special_tokens.size_bytes];
        self.mask_bytes + sizes.iter().map(|size| size.load(Ordering::Relaxed)).sum::<usize>()
    }

    pub fn get_state_masks(&self, state: &Vec<usize>) -> Option<Arc<StateMasks>> {
        self.state_masks.get(state)
    }

    pub fn insert_state_masks(&self, state: Vec<usize>, masks: StateMasks) -> Arc<StateMasks> {
        self.state_masks.insert(state, Arc::new(masks), 2 * self.mask_bytes)
    }

    /// The tokens in which JSON at `nesting` could end, with a byte of `follow_bytes` next.
    pub fn get_exit_tokens(
        &self,
        vocabulary: &Vocabulary,
        nesting: JsonNesting,
        follow_bytes: Vec<u8>,
    ) -> Arc<[Token]> {
        let key = (nesting, follow_bytes);
        self.exit_tokens.get(&key).unwrap_or_else(|| {
            let exits = |&token: &Token| {
                let mut nesting = nesting;
                vocabulary.get_text(token).windows(2).any(|pair| {
                    nesting = nesting.step(pair[0]);
                    nesting.is_closed() && key.1.contains(&pair[1])
                })
            };
            let tokens: Arc<[Token]> = (0..vocabulary.size() as Token).filter(exits).collect();
            let size_bytes = size_of_val(&*tokens);
            self.exit_tokens.insert(key, tokens, size_bytes)
        })
    }

    pub fn get_special_tokens(
        &self,
        vocabulary: &Vocabulary,
        transcoder: &Transcoder,
        follow_bytes: &[u8],
    ) -> Arc<SpecialByteTokens> {
        self.special_tokens.get(&transcoder.syntax.is_raw_string()).unwrap_or_else(|| {
            let tokens = Arc::new(SpecialByteTokens::new(vocabulary, transcoder, follow_bytes));
            self.special_tokens.insert(
                transcoder.syntax.is_raw_string(),
                tokens,
                FILTERED_TRIE_BYTES_PER_TOKEN * vocabulary.size(),
            )
        })
    }
}
