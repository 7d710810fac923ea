//! All queue state: the waiting commands, the status of the admitted ones, and the events that the host has yet to
//! take. The host's thread calls it while a step runs, so an abort takes effect even during a forward pass.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use super::events::{ActiveRequest, RequestKind, WaitingRange};
use super::session_source::SessionSource;
use super::task::Notifier;
use super::{
    Command, EngineError, Event, Finish, OutputDelta, QueueStatus, RequestId, RequestStatus, Submission, Usage,
};
use crate::error::SerializedError;

const MAX_WAITING_REQUESTS: usize = 10_000;

/// Commands of one lane start in order. A lane does not block another, except that nothing overtakes `Exclusive`.
#[derive(Clone, Copy, PartialEq)]
enum Lane {
    Generation,
    Pooling,
    NgramCache,
    Exclusive,
}

impl Lane {
    const ALL: [Self; 4] = [Self::Generation, Self::Pooling, Self::NgramCache, Self::Exclusive];
}

impl RequestKind {
    fn get_lane(self) -> Lane {
        match self {
            Self::Completion | Self::Scoring | Self::LoadSession | Self::SaveSession | Self::SetConcurrency => {
                Lane::Generation
            }
            Self::Embedding | Self::Rerank => Lane::Pooling,
            Self::NgramCache => Lane::NgramCache,
            Self::Bench | Self::Reset => Lane::Exclusive,
        }
    }
}

/// A command that may start.
pub(super) struct Admission {
    pub id: RequestId,
    pub command: Command,
    pub is_cancelled: Arc<AtomicBool>,
    /// For `SaveSession`: the lowest id whose tokens it may write.
    pub min_source_id: RequestId,
}

struct WaitingEntry {
    submission: Submission,
    min_source_id: RequestId,
}

struct ActiveEntry {
    kind: RequestKind,
    status: RequestStatus,
    usage: Usage,
    is_tracked: bool,
    has_saves: bool,
    is_cancelled: Arc<AtomicBool>,
}

#[derive(Default)]
struct State {
    waiting: [BTreeMap<RequestId, WaitingEntry>; Lane::ALL.len()],
    /// A request keeps its entry, and so its slot, until the host has acknowledged its last event.
    active: BTreeMap<RequestId, ActiveEntry>,
    /// The completions that the host has neither stopped nor seen end.
    unsettled_completions: BTreeSet<RequestId>,
    admissions: Vec<Admission>,
    concurrency: usize,
    session_source: SessionSource,
    events: Vec<Event>,
    has_urgent_event: bool,
    has_status_change: bool,
    /// The requests whose last events the host has taken.
    unacknowledged: Vec<RequestId>,
    /// The requests that would lose work if the current forward pass were interrupted.
    forward_dependents: Vec<RequestId>,
}

pub struct RequestQueue {
    state: Mutex<State>,
    max_concurrency: usize,
    pub(super) notifier: Arc<Notifier>,
    /// The backend polls it during a forward pass.
    pub(super) interrupt: AtomicBool,
}

/// The calls of the host.
impl RequestQueue {
    pub fn submit(&self, id: RequestId, submission: Submission) -> Result<(), EngineError> {
        let kind = submission.command.get_kind();
        self.modify(|state| {
            if matches!(kind, RequestKind::Completion | RequestKind::LoadSession) {
                state.record_session_source(id, kind);
            }
            if state.waiting.iter().map(BTreeMap::len).sum::<usize>() + state.admissions.len() >= MAX_WAITING_REQUESTS {
                return Err(EngineError::QueueFull { limit: MAX_WAITING_REQUESTS });
            }
            let mut min_source_id = 0;
            match submission.command {
                Command::SetConcurrency(count) if !(1..=self.max_concurrency).contains(&count) => {
                    let max = self.max_concurrency;
                    let message = format!("n_parallel must be from 1 to {max}; for {count}, give it to loadModel");
                    return Err(EngineError::InvalidOption(message));
                }
                Command::SaveSession(_) => {
                    let State { active, waiting, session_source, unsettled_completions, .. } = state;
                    let is_in_flight = |id| match active.get(&id) {
                        Some(entry) => entry.kind == RequestKind::LoadSession || unsettled_completions.contains(&id),
                        None => waiting.iter().any(|lane| lane.contains_key(&id)),
                    };
                    min_source_id = session_source.resolve(is_in_flight)?;
                }
                Command::Complete(_) => drop(state.unsettled_completions.insert(id)),
                _ => {}
            }
            state.has_status_change |= submission.is_tracked;
            state.waiting[kind.get_lane() as usize].insert(id, WaitingEntry { submission, min_source_id });
            Ok(())
        })
    }

    /// Records a completion whose options were refused, so that `saveSession` does not fall back to an earlier one.
    pub fn record_refused_completion(&self, id: RequestId) {
        self.state.lock().record_session_source(id, RequestKind::Completion);
    }

    /// Does nothing if the request has ended.
    pub fn cancel(&self, id: RequestId) {
        self.modify(|state| state.cancel(id));
    }

    /// Cancels the completions that have a slot, and returns their ids. They include those that have just ended.
    pub fn cancel_running_completions(&self) -> Vec<RequestId> {
        self.modify(|state| {
            let running = state.active.iter().filter(|(_, entry)| entry.kind == RequestKind::Completion);
            let ids: Vec<_> = running.map(|(&id, _)| id).collect();
            ids.iter().for_each(|&id| state.cancel(id));
            ids
        })
    }

    /// Cancels every request that changes no state. Saves and loads run to their ends.
    pub fn cancel_computations(&self) {
        use RequestKind::{Bench, Completion, Embedding, Rerank, Scoring};
        self.modify(|state| {
            let is_computation = |&(_, kind): &_| matches!(kind, Completion | Scoring | Embedding | Rerank | Bench);
            let ids: Vec<_> = state.iter_requests().filter(is_computation).map(|(id, _)| id).collect();
            ids.into_iter().for_each(|id| state.cancel(id));
        });
    }

    /// Ends every request at once, for process exit.
    pub fn shut_down(&self) {
        self.modify(|state| {
            for (id, _) in state.iter_requests().collect::<Vec<_>>() {
                state.cancel(id);
                state.finish(id, Event::Error { id, error: EngineError::Aborted.into() });
            }
        });
    }

    /// Call until it returns nothing: each call acknowledges the events of the previous one.
    pub fn take_events(&self) -> Vec<Event> {
        self.modify(|state| {
            for id in take(&mut state.unacknowledged) {
                state.active.remove(&id);
                state.unsettled_completions.remove(&id);
            }
            state.admit_requests();
            let mut events = take(&mut state.events);
            state.unacknowledged.extend(events.iter().filter_map(|event| match *event {
                Event::Finish { id, .. } | Event::Done { id, .. } | Event::Error { id, .. } => Some(id),
                Event::Delta { .. } | Event::StatusChanged => None,
            }));
            events.extend(take(&mut state.has_status_change).then_some(Event::StatusChanged));
            state.has_urgent_event = false;
            state.session_source.has_yielded = true;
            events
        })
    }

    pub fn get_status(&self) -> QueueStatus {
        let state = self.state.lock();
        let tracked =
            state.active.iter().filter(|(_, entry)| entry.is_tracked && entry.status != RequestStatus::Finished);
        let active =
            tracked.map(|(&id, &ActiveEntry { kind, status, usage, .. })| ActiveRequest { id, kind, status, usage });
        let mut waiting: Vec<WaitingRange> = Vec::new();
        for (&id, entry) in state.waiting.iter().flatten().filter(|(_, entry)| entry.submission.is_tracked) {
            let kind = entry.submission.command.get_kind();
            match waiting.last_mut() {
                Some(range) if range.kind == kind && range.first_id + range.count == id => range.count += 1,
                _ => waiting.push(WaitingRange { first_id: id, count: 1, kind }),
            }
        }
        QueueStatus { concurrency: state.concurrency, active: active.collect(), waiting }
    }

    fn modify<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        state.admit_requests();
        self.interrupt.store(state.is_forward_obsolete(), SeqCst);
        drop(state);
        self.notifier.notify();
        result
    }
}

/// The calls of the decode loop.
impl RequestQueue {
    pub(super) fn new(concurrency: usize, max_concurrency: usize) -> Self {
        let state = Mutex::new(State { concurrency, ..State::default() });
        Self { state, max_concurrency, notifier: Arc::default(), interrupt: AtomicBool::new(false) }
    }

    pub(super) fn take_admissions(&self) -> Vec<Admission> {
        take(&mut self.state.lock().admissions)
    }

    /// Whether the request still has to send its last event.
    pub(super) fn is_running(&self, id: RequestId) -> bool {
        self.state.lock().is_running(id)
    }

    pub(super) fn has_urgent_event(&self) -> bool {
        let state = self.state.lock();
        state.has_urgent_event || state.has_status_change
    }

    pub(super) fn has_waiting_requests(&self) -> bool {
        let state = self.state.lock();
        !state.admissions.is_empty() || state.waiting.iter().any(|lane| !lane.is_empty())
    }

    pub(super) fn update_status(&self, id: RequestId, status: RequestStatus, usage: Usage) {
        let state = &mut *self.state.lock();
        // A save stays uncancellable even if it is preempted.
        let is_final = |status| matches!(status, RequestStatus::Saving | RequestStatus::Finished);
        if let Some(entry) = state.active.get_mut(&id).filter(|entry| !is_final(entry.status)) {
            state.has_status_change |= entry.is_tracked && entry.status != status;
            (entry.status, entry.usage) = (status, usage);
        }
    }

    pub(super) fn push_delta(&self, id: RequestId, delta: OutputDelta, is_urgent: bool) {
        let mut state = self.state.lock();
        if state.is_running(id) {
            state.events.push(Event::Delta { id, delta });
            state.has_urgent_event |= is_urgent;
        }
    }

    pub(super) fn finish_completion(&self, id: RequestId, finish: Finish, usage: Usage) {
        self.state.lock().finish(id, Event::Finish { id, finish, usage });
    }

    pub(super) fn finish_command(&self, id: RequestId, result: Result<Vec<f32>, SerializedError>) {
        let event = result.map_or_else(|error| Event::Error { id, error }, |values| Event::Done { id, values });
        self.state.lock().finish(id, event);
    }

    pub(super) fn fail_active_requests(&self, error: &SerializedError) {
        let mut state = self.state.lock();
        state.admissions.clear();
        for id in state.active.keys().copied().collect::<Vec<_>>() {
            state.finish(id, Event::Error { id, error: error.clone() });
        }
    }

    /// The next forward pass is interrupted once all of `dependents` have ended.
    pub(super) fn begin_forward(&self, dependents: Vec<RequestId>) -> &AtomicBool {
        let mut state = self.state.lock();
        state.forward_dependents = dependents;
        self.interrupt.store(state.is_forward_obsolete(), SeqCst);
        &self.interrupt
    }
}

impl State {
    fn is_running(&self, id: RequestId) -> bool {
        self.active.get(&id).is_some_and(|entry| entry.status != RequestStatus::Finished)
    }

    fn is_forward_obsolete(&self) -> bool {
        !self.forward_dependents.iter().any(|&id| self.is_running(id))
    }

    fn iter_requests(&self) -> impl Iterator<Item = (RequestId, RequestKind)> {
        let waiting = self.waiting.iter().flatten().map(|(&id, entry)| (id, entry.submission.command.get_kind()));
        self.active.iter().map(|(&id, entry)| (id, entry.kind)).chain(waiting)
    }

    fn record_session_source(&mut self, id: RequestId, kind: RequestKind) {
        self.session_source.record(id, kind == RequestKind::Completion, self.unsettled_completions.last().copied());
    }

    fn finish(&mut self, id: RequestId, event: Event) {
        if let Some(entry) = self.active.get_mut(&id).filter(|entry| entry.status != RequestStatus::Finished) {
            entry.status = RequestStatus::Finished;
            entry.is_cancelled.store(true, SeqCst);
            self.has_status_change |= entry.is_tracked;
            self.events.push(event);
            self.has_urgent_event = true;
        }
    }

    fn cancel(&mut self, id: RequestId) {
        let create_abort_event = |kind, usage| match kind {
            RequestKind::Completion => Event::Finish { id, finish: Finish::ABORTED, usage },
            _ => Event::Error { id, error: EngineError::Aborted.into() },
        };
        if let Some(WaitingEntry { submission, .. }) = self.waiting.iter_mut().find_map(|lane| lane.remove(&id)) {
            self.unsettled_completions.remove(&id);
            self.has_status_change |= submission.is_tracked;
            self.events.push(create_abort_event(submission.command.get_kind(), Usage::default()));
        } else if let Some(entry) = self.active.get(&id) {
            entry.is_cancelled.store(true, SeqCst);
            // The scheduler ends these once it has saved. Before decoding, the state is too incomplete to save.
            if !(entry.has_saves && matches!(entry.status, RequestStatus::Decode | RequestStatus::Saving)) {
                self.finish(id, create_abort_event(entry.kind, entry.usage));
                self.unsettled_completions.remove(&id);
            }
        }
    }

    fn admit_requests(&mut self) {
        while let Some(lane) = Lane::ALL.into_iter().find(|&lane| self.can_admit(lane)) {
            let (id, WaitingEntry { submission, min_source_id }) =
                self.waiting[lane as usize].pop_first().expect("the lane has a request");
            let (Submission { command, is_tracked }, is_cancelled) = (submission, Arc::<AtomicBool>::default());
            if let Command::SetConcurrency(count) = command {
                self.concurrency = count;
                self.events.push(Event::Done { id, values: Vec::new() });
                self.has_urgent_event = true;
                continue;
            }
            let entry = ActiveEntry {
                kind: command.get_kind(),
                status: RequestStatus::Preprocessing,
                usage: Usage::default(),
                is_tracked,
                has_saves: matches!(&command, Command::Complete(request) if request.files.has_saves()),
                is_cancelled: is_cancelled.clone(),
            };
            self.active.insert(id, entry);
            self.has_status_change |= is_tracked;
            self.admissions.push(Admission { id, command, is_cancelled, min_source_id });
        }
    }

    /// Whether the lane's first waiting request may start.
    fn can_admit(&self, lane: Lane) -> bool {
        let Some((&id, entry)) = self.waiting[lane as usize].first_key_value() else { return false };
        let count_active = |lane| self.active.values().filter(|entry| entry.kind.get_lane() == lane).count();
        let has_earlier = |lane: Lane| {
            self.waiting[lane as usize].range(..id).next().is_some()
                || self.active.range(..id).any(|(_, entry)| entry.kind.get_lane() == lane)
        };
        let is_loading = || self.active.values().any(|entry| entry.kind == RequestKind::LoadSession);
        !has_earlier(Lane::Exclusive)
            && match entry.submission.command.get_kind() {
                RequestKind::SetConcurrency => true,
                RequestKind::Completion | RequestKind::Scoring | RequestKind::LoadSession => {
                    count_active(lane) < self.concurrency && !is_loading()
                }
                RequestKind::SaveSession | RequestKind::Embedding | RequestKind::Rerank => !has_earlier(lane),
                RequestKind::NgramCache => !has_earlier(Lane::Generation),
                RequestKind::Bench | RequestKind::Reset => !Lane::ALL.into_iter().any(has_earlier),
            }
    }
}
