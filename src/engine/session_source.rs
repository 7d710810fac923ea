//! Decides which completion a `saveSession` call refers to, and refuses where another caller's could be meant.

use super::{EngineError, RequestId};

#[derive(Default)]
pub struct SessionSource {
    /// The last completion that was submitted, even if it was refused.
    last_completion: Option<RequestId>,
    /// The last completion that a save referred to.
    last_saved: Option<RequestId>,
    /// The last completion or `loadSession`.
    source: Option<RequestId>,
    has_predecessor: bool,
    /// Whether an unsaved completion preceded `source`.
    has_unsaved_predecessor: bool,
    /// Whether an unsaved completion was still in flight when `source` was submitted.
    is_concurrent: bool,
    /// Whether the host has taken events since then. Until it does, a save comes from the same caller.
    pub has_yielded: bool,
}

impl SessionSource {
    /// Records a completion or a `loadSession`. `last_in_flight` is the newest completion that has not settled.
    pub fn record(&mut self, id: RequestId, is_completion: bool, last_in_flight: Option<RequestId>) {
        self.is_concurrent = last_in_flight > self.last_saved;
        self.has_unsaved_predecessor = self.last_completion > self.last_saved;
        self.has_predecessor = self.source.replace(id).is_some();
        self.has_yielded = false;
        if is_completion {
            self.last_completion = Some(id);
        }
    }

    /// Returns the lowest id whose tokens the save may write.
    pub fn resolve(&mut self, is_in_flight: impl Fn(RequestId) -> bool) -> Result<RequestId, EngineError> {
        // While the source is in flight, the caller may be the one that awaited its predecessor.
        let is_in_flight = self.source.is_some_and(is_in_flight);
        let may_mean_predecessor = self.has_unsaved_predecessor || (self.has_predecessor && self.has_yielded);
        if self.is_concurrent || (is_in_flight && may_mean_predecessor) {
            return Err(EngineError::AmbiguousSession);
        }
        if !(is_in_flight && self.has_yielded) {
            self.last_saved = self.last_completion;
        }
        Ok(self.last_completion.unwrap_or(0))
    }
}
