//! A request inside the scheduler.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use super::command::{StateFiles, resolve_state_size};
use super::generation::{Generation, GenerationOutput};
use super::image_processor::MultimodalTokens;
use super::scoring::Scorer;
use super::sequence_group::SequenceGroup;
use super::task::Task;
use super::{Finish, RequestId, RequestStatus, Usage};
use crate::backend::Mask;
use crate::draft::Draft;

/// What happens once the request's tokens are all in the KV cache.
pub enum Continuation {
    Sample {
        generation: Box<Generation>,
        draft: Draft,
    },
    /// A background task has the generation, so the request cannot be scheduled.
    AwaitOutput(Task<(Box<Generation>, GenerationOutput)>),
    Score(Scorer),
    /// The sequence is written to this session file.
    Save(PathBuf),
    Finish,
}

impl Continuation {
    /// The draft of a request that reads the logits of its next forward pass.
    pub fn get_draft(&self) -> Option<&Draft> {
        match self {
            Self::Sample { draft, .. } | Self::Score(Scorer { draft, .. }) => Some(draft),
            Self::AwaitOutput(_) | Self::Save(_) | Self::Finish => None,
        }
    }

    pub fn is_speculative(&self) -> bool {
        match self {
            Self::Sample { generation, .. } => generation.draft_state.is_some(),
            _ => true,
        }
    }

    /// The logits that a row of the draft must have. `None` is all.
    pub fn get_output_mask(&self, row_index: usize) -> Mask {
        match self {
            Self::Sample { generation, draft } if generation.needs_all_logits(draft, row_index) => None,
            _ => self.get_draft()?.masks[row_index].clone(),
        }
    }
}

pub struct PendingSave {
    pub path: PathBuf,
    pub tokens: MultimodalTokens,
}

pub struct Request {
    pub id: RequestId,
    pub status: RequestStatus,
    pub is_cancelled: Arc<AtomicBool>,
    pub group: SequenceGroup,
    pub continuation: Continuation,
    /// How a completion ended, once it has.
    pub finish: Option<Finish>,
    /// The last is written first.
    pub pending_saves: Vec<PendingSave>,
    pub usage: Usage,
    pub streams: bool,
    /// The number of the last batch that included it.
    pub last_batch: u64,
    /// The path and maximum token count of `save_state_path`.
    state_file: Option<(PathBuf, usize)>,
    start_time: Instant,
    has_prefilled: bool,
}

impl Request {
    /// A request that prefills `group` and then finishes.
    pub fn new(id: RequestId, is_cancelled: Arc<AtomicBool>, group: SequenceGroup, start_time: Instant) -> Self {
        Self {
            id,
            status: RequestStatus::Prefill,
            is_cancelled,
            usage: Usage { prompt_tokens: group.get_main_tokens().len(), ..Usage::default() },
            group,
            continuation: Continuation::Finish,
            finish: None,
            pending_saves: Vec::new(),
            streams: false,
            last_batch: 0,
            state_file: None,
            start_time,
            has_prefilled: false,
        }
    }

    pub fn set_save_paths(&mut self, files: StateFiles) {
        self.state_file = files.save_state_path.map(|path| (path, resolve_state_size(files.save_state_size)));
        let create_save = |path| PendingSave { path, tokens: self.group.copy_prefix(usize::MAX) };
        self.pending_saves.extend(files.save_prompt_state_path.map(create_save));
    }

    /// Queues `save_state_path`, now that the request's final token count is known.
    pub fn queue_state_save(&mut self, token_count: usize) {
        if let Some((path, max_tokens)) = self.state_file.take() {
            self.pending_saves.push(PendingSave { path, tokens: self.group.copy_prefix(token_count.min(max_tokens)) });
        }
    }

    /// How many tokens at the end of each sequence must be evaluated for their logits, even if they are cached.
    pub fn count_reserved_tokens(&self) -> usize {
        (!matches!(self.continuation, Continuation::Save(_) | Continuation::Finish)).into()
    }

    /// Counts tokens of the main sequence that a forward pass evaluated, drafts aside.
    pub fn record_evaluated_tokens(&mut self, token_count: usize) {
        if !self.has_prefilled {
            self.usage.prefill_tokens = self.usage.prompt_tokens.min(self.usage.prefill_tokens + token_count);
        }
    }

    /// Only the first call counts.
    pub fn record_prefill_end(&mut self) {
        if !self.has_prefilled {
            self.update_usage();
            self.usage.cached_tokens = self.usage.prompt_tokens - self.usage.prefill_tokens;
            self.has_prefilled = true;
        }
    }

    pub fn update_usage(&mut self) -> Usage {
        let elapsed_ms = self.start_time.elapsed().as_secs_f64() * 1e3;
        match self.has_prefilled {
            false => self.usage.prefill_ms = elapsed_ms,
            true if self.finish.is_none() => self.usage.decode_ms = elapsed_ms - self.usage.prefill_ms,
            true => {}
        }
        self.usage.is_truncated |= self.group.has_shifted;
        self.usage
    }
}
