#![allow(dead_code, unused_imports, reason = "each test file uses its own part")]

mod client;
pub mod images;
pub mod mock_backend;
pub mod mock_projector;
#[cfg(feature = "llama")]
pub mod models;
#[cfg(feature = "llama")]
pub mod projectors;

pub use client::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A seeded pseudorandom number generator.
pub struct Random {
    seed: u64,
    counter: u64,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self { seed, counter: 0 }
    }

    fn next_u64(&mut self) -> u64 {
        self.counter += 1;
        xxh3_64_with_seed(&self.counter.to_le_bytes(), self.seed)
    }

    /// Both bounds are inclusive.
    pub fn next_in_range(&mut self, min: usize, max: usize) -> usize {
        min + self.next_u64() as usize % (max - min + 1)
    }

    /// From -1 to 1.
    pub fn next_signed(&mut self) -> f32 {
        (self.next_u64() >> 40) as f32 / (1 << 23) as f32 - 1.0
    }
}

/// The file with a bit flipped at each offset, and truncated at each offset.
pub fn iter_corruptions(file: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let flip_bit = |offset: usize| [&file[..offset], &[file[offset] ^ 1], &file[offset + 1..]].concat();
    (0..file.len()).flat_map(move |offset| [flip_bit(offset), file[..offset].to_vec()])
}

/// The keywords that take one subschema.
pub const SUBSCHEMA_KEYWORDS: [&str; 10] = [
    "not",
    "if",
    "then",
    "else",
    "items",
    "contains",
    "additionalProperties",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
];
