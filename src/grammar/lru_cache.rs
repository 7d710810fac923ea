//! A thread-safe LRU cache, bounded in bytes, of values that are slow to build and grow after insertion.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use lru::LruCache;
use parking_lot::{Condvar, Mutex};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use xxhash_rust::xxh3::xxh3_64;

use super::{GrammarError, MemoryUsage, check_cancellation};

pub const DEFAULT_MAX_BYTES: usize = 64 << 20;
/// How often a thread that waits for another's build polls its own cancellation flag.
const CANCELLATION_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The list node, table slots and reference counts of an entry.
const ENTRY_OVERHEAD_BYTES: usize = 256;

pub trait CacheValue {
    /// Must not block: `trim` calls it under the cache's lock.
    fn estimate_memory_usage(&self) -> MemoryUsage;
}

/// A key can be megabytes long, so it is hashed once, outside the lock.
#[derive(Clone, PartialEq, Eq)]
struct Key {
    hash: u64,
    text: Arc<String>,
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl Key {
    fn new(mut text: String) -> Self {
        text.shrink_to_fit();
        Self { hash: xxh3_64(text.as_bytes()), text: Arc::new(text) }
    }

    fn get_overhead_bytes(&self) -> usize {
        self.text.len() + ENTRY_OVERHEAD_BYTES
    }
}

struct Entry<V> {
    value: Arc<V>,
    size_bytes: usize,
}

type BuildResult<V> = Result<Arc<V>, GrammarError>;
type ResultSlot<V> = Arc<OnceLock<BuildResult<V>>>;

struct State<V> {
    entries: LruCache<Key, Entry<V>, FxBuildHasher>,
    /// The entries whose `size_bytes` may be stale.
    dirty_keys: FxHashSet<Key>,
    pending_builds: FxHashMap<Key, ResultSlot<V>>,
    size_bytes: usize,
}

impl<V> Default for State<V> {
    fn default() -> Self {
        Self {
            entries: LruCache::unbounded_with_hasher(FxBuildHasher),
            dirty_keys: FxHashSet::default(),
            pending_builds: FxHashMap::default(),
            size_bytes: 0,
        }
    }
}

pub struct ByteLruCache<V> {
    max_bytes: usize,
    state: Mutex<State<V>>,
    build_finished: Condvar,
}

impl<V: CacheValue> ByteLruCache<V> {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, state: Mutex::default(), build_finished: Condvar::new() }
    }

    /// Runs `build` outside the lock. Concurrent callers with the same `key` share its result, unless it is cancelled.
    /// Errors are not cached.
    pub fn get_or_build(&self, key: String, build: impl FnOnce() -> Result<V, GrammarError>) -> BuildResult<V> {
        let key = Key::new(key);
        let mut state = self.state.lock();
        loop {
            let State { entries, dirty_keys, pending_builds, .. } = &mut *state;
            if let Some((key, entry)) = entries.get_key_value(&key) {
                dirty_keys.insert(key.clone());
                return Ok(entry.value.clone());
            }
            let Some(slot) = pending_builds.get(&key).cloned() else { break };
            while slot.get().is_none() {
                check_cancellation()?;
                self.build_finished.wait_for(&mut state, CANCELLATION_POLL_INTERVAL);
            }
            if let Some(result) = slot.get().filter(|result| !matches!(result, Err(GrammarError::Cancelled))) {
                return result.clone();
            }
        }
        let slot = ResultSlot::default();
        state.pending_builds.insert(key.clone(), slot.clone());
        drop(state);

        let mut guard = BuildGuard { cache: self, key, slot, result: Err(GrammarError::Cancelled), size_bytes: 0 };
        let result = build().map(Arc::new);
        guard.size_bytes = result.as_ref().map_or(0, |value| value.estimate_memory_usage().size_bytes);
        guard.result = result.clone();
        result
    }

    /// Re-estimates the dirty entries, then evicts until the total is at most `max_bytes`.
    pub fn trim(&self) {
        // Declared before the lock guard, so that evicted values are freed after it is released.
        let mut evicted = Vec::new();
        let mut state = self.state.lock();
        let State { entries, dirty_keys, size_bytes, .. } = &mut *state;
        dirty_keys.retain(|key| {
            let entry = entries.peek_mut(key).expect("every dirty key has an entry");
            // Read before the estimate, which is final only if no other reference existed when it began.
            let is_shared = Arc::strong_count(&entry.value) > 1;
            let usage = entry.value.estimate_memory_usage();
            *size_bytes -= entry.size_bytes;
            entry.size_bytes = key.get_overhead_bytes() + usage.size_bytes;
            // An oversized entry is evicted first, so that it does not flush the older ones.
            if entry.size_bytes > self.max_bytes {
                evicted.extend(entries.pop(key));
                return false;
            }
            *size_bytes += entry.size_bytes;
            is_shared || usage.may_grow
        });
        while *size_bytes > self.max_bytes
            && let Some((key, entry)) = entries.pop_lru()
        {
            dirty_keys.remove(&key);
            *size_bytes -= entry.size_bytes;
            evicted.push(entry);
        }
    }

    /// Pending builds still return their values, but do not insert them.
    pub fn clear(&self) {
        // Bound to a name, so that the values are freed after the lock is released.
        let _previous_state = std::mem::take(&mut *self.state.lock());
    }

    /// The sum of the estimates made at insertion or by the last `trim`.
    pub fn get_size_bytes(&self) -> usize {
        self.state.lock().size_bytes
    }
}

/// Publishes a build's result on drop, so that a panic releases the waiting threads as a cancellation does.
struct BuildGuard<'a, V> {
    cache: &'a ByteLruCache<V>,
    key: Key,
    slot: ResultSlot<V>,
    result: BuildResult<V>,
    size_bytes: usize,
}

impl<V> Drop for BuildGuard<'_, V> {
    fn drop(&mut self) {
        let mut state = self.cache.state.lock();
        // After `clear`, the key is absent or belongs to a later build.
        if state.pending_builds.get(&self.key).is_some_and(|slot| Arc::ptr_eq(slot, &self.slot)) {
            state.pending_builds.remove(&self.key);
            if let Ok(value) = &self.result {
                let size_bytes = self.key.get_overhead_bytes() + self.size_bytes;
                state.entries.put(self.key.clone(), Entry { value: value.clone(), size_bytes });
                state.dirty_keys.insert(self.key.clone());
                state.size_bytes += size_bytes;
            }
        }
        self.slot.get_or_init(|| self.result.clone());
        self.cache.build_finished.notify_all();
    }
}
