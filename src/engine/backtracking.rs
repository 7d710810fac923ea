//! Bounded backtracking out of a dead end, which is a position where the constraint allows neither text nor EOS.
//!
//! Positions are indices into a generation's history. The decisions depend only on the sampled tokens, so neither
//! streaming nor drafts change the output.

use std::sync::Arc;

use crate::vocab::{Token, TokenSet};

/// How many tokens are withheld from the output while the constraint may reach a dead end.
pub const MAX_BACKTRACK_TOKENS: usize = 16;
/// The first attempts go back one token. That search is exhaustive, and costs one forward pass per attempt.
const SINGLE_TOKEN_ATTEMPTS: usize = 16;
/// After those, the distance doubles each this many attempts, up to `MAX_BACKTRACK_TOKENS`.
const ATTEMPTS_PER_DISTANCE: usize = 4;
const MAX_ATTEMPTS: usize = SINGLE_TOKEN_ATTEMPTS + ATTEMPTS_PER_DISTANCE * MAX_BACKTRACK_TOKENS.ilog2() as usize;

#[derive(Default)]
pub struct Backtracker {
    /// The tokens that led to a dead end, each with its position, in ascending order of position.
    banned_tokens: Vec<(usize, Token)>,
    attempt_count: usize,
    /// The furthest dead end so far. `attempt_count` restarts once the committed output has passed it.
    dead_end_position: usize,
}

impl Backtracker {
    /// Chooses the position at which to sample again, and bans the token that is there now. Returns `None` if the
    /// attempts are exhausted or all of `history` is committed.
    pub fn choose_position(&mut self, history: &[Token], committed_length: usize) -> Option<usize> {
        if committed_length >= self.dead_end_position {
            self.attempt_count = 0;
        }
        if self.attempt_count == MAX_ATTEMPTS || committed_length == history.len() {
            return None;
        }
        let distance = self
            .attempt_count
            .checked_sub(SINGLE_TOKEN_ATTEMPTS)
            .map_or(1, |count| 2 << (count / ATTEMPTS_PER_DISTANCE));
        let position = history.len().saturating_sub(distance).max(committed_length);
        self.attempt_count += 1;
        self.dead_end_position = self.dead_end_position.max(history.len());
        self.banned_tokens.retain(|(banned_position, _)| (committed_length..=position).contains(banned_position));
        self.banned_tokens.push((position, history[position]));
        Some(position)
    }

    /// Removes from `mask` the tokens that are banned at `position`.
    pub fn apply_bans(&self, position: usize, mask: &mut Arc<TokenSet>) {
        for &(_, token) in self.banned_tokens.iter().filter(|(banned_position, _)| *banned_position == position) {
            Arc::make_mut(mask).disallow_token(token);
        }
    }
}
