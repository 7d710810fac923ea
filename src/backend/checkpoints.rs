//! Checkpoints of recurrent or sliding-window state, within a memory budget.
//!
//! A checkpoint belongs to a token prefix, so it serves every sequence that starts with that prefix.

use crate::vocab::Token;

/// Bounds the lookup time where checkpoints are small.
const MAX_CHECKPOINT_COUNT: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CheckpointKind {
    /// A prefix that unrelated requests share, such as a system prompt.
    SharedPrefix,
    /// The end of one prompt, which only the next turn of that conversation reuses.
    PromptEnd,
}

pub struct Checkpoint {
    pub tokens: Vec<Token>,
    pub bytes: Vec<u8>,
    kind: CheckpointKind,
    last_use: u64,
}

pub struct CheckpointStore {
    checkpoints: Vec<Checkpoint>,
    max_bytes: usize,
    clock: u64,
}

impl CheckpointStore {
    pub fn new(max_bytes: usize) -> Self {
        Self { checkpoints: Vec::new(), max_bytes, clock: 0 }
    }

    pub fn has_capacity(&self, byte_count: usize) -> bool {
        byte_count > 0 && byte_count <= self.max_bytes
    }

    /// The checkpoints of prefixes of `tokens`.
    pub fn iter_matches(&self, tokens: &[Token]) -> impl Iterator<Item = &Checkpoint> {
        self.checkpoints.iter().filter(move |checkpoint| tokens.starts_with(&checkpoint.tokens))
    }

    pub fn get(&self, tokens: &[Token]) -> Option<&Checkpoint> {
        self.checkpoints.iter().find(|checkpoint| checkpoint.tokens == tokens)
    }

    /// Marks the checkpoints that can serve `tokens` as used: the longest, and every shared prefix.
    pub fn touch(&mut self, tokens: &[Token]) {
        self.clock += 1;
        let max_length = self.iter_matches(tokens).map(|checkpoint| checkpoint.tokens.len()).max();
        for checkpoint in self.checkpoints.iter_mut().filter(|checkpoint| tokens.starts_with(&checkpoint.tokens)) {
            if checkpoint.kind == CheckpointKind::SharedPrefix || Some(checkpoint.tokens.len()) == max_length {
                checkpoint.last_use = self.clock;
            }
        }
    }

    /// Evicts until `byte_count` more bytes fit. Returns an evicted buffer, whose pages are already mapped.
    pub fn reserve(&mut self, byte_count: usize) -> Vec<u8> {
        let mut buffer = Vec::new();
        while self.checkpoints.len() >= MAX_CHECKPOINT_COUNT || self.get_size_bytes() + byte_count > self.max_bytes {
            // Every request adds a prompt end, and those must not flush the shared prefixes.
            let get_weighted_age = |checkpoint: &Checkpoint| {
                (self.clock + 1 - checkpoint.last_use)
                    * if checkpoint.kind == CheckpointKind::PromptEnd { 8 } else { 1 }
            };
            let indices = 0..self.checkpoints.len();
            let Some(index) = indices.max_by_key(|&index| get_weighted_age(&self.checkpoints[index])) else { break };
            buffer = self.checkpoints.swap_remove(index).bytes;
        }
        buffer
    }

    pub fn insert(&mut self, tokens: &[Token], kind: CheckpointKind, bytes: Vec<u8>) {
        if self.has_capacity(bytes.capacity()) && self.get(tokens).is_none() {
            self.reserve(bytes.capacity());
            self.clock += 1;
            self.checkpoints.push(Checkpoint { tokens: tokens.to_vec(), bytes, kind, last_use: self.clock });
        }
    }

    pub fn remove(&mut self, tokens: &[Token]) {
        self.checkpoints.retain(|checkpoint| checkpoint.tokens != tokens);
    }

    pub fn clear(&mut self) {
        self.checkpoints.clear();
    }

    fn get_size_bytes(&self) -> usize {
        self.checkpoints.iter().map(|checkpoint| checkpoint.bytes.capacity()).sum()
    }
}
