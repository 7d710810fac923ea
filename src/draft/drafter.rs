//! Chains token proposals into a draft, and learns from the model's output. Requests call it from several threads.

use std::collections::VecDeque;
use std::convert::identity;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use super::approximate_bpe::ApproximateBpe;
use super::byte_features::{OUTPUT_START, Sources, normalize_byte};
use super::draft_model::DraftModel;
use super::ngram_index::{MEMORY_PER_BYTE, NgramIndex};
use super::predictions::{self, Predictions};
use super::proposal::{SharedDraftState, TokenProposal};
use super::ranker::Ranker;
use crate::backend::{Backend, CostTable, Mask};
use crate::file_format::{FileError, FileFormat};
use crate::grammar::{ByteCursor, GrammarError, Matcher};
use crate::native_calls::run_unless_cancelled;
use crate::sampling::{Candidate, Candidates};
use crate::vocab::{Token, Vocabulary};

/// The body is the outputs themselves, each after a zero byte. The index is rebuilt, so any model can use it.
static CACHE_FORMAT: FileFormat = FileFormat {
    name: "n-gram cache",
    magic: b"tramline-ngrams\n",
    version: 1,
    io_code: "ERR_NGRAM_CACHE_IO",
    invalid_code: "ERR_NGRAM_CACHE_INVALID",
};

/// A request with a slow grammar can hold the read lock for long. Others then skip learning instead of waiting.
const WRITE_LOCK_TIMEOUT: Duration = Duration::from_millis(2);
/// Where extra tokens cost nothing in the forward pass, this bounds the host's work per draft.
const MIN_PREFIX_PROBABILITY: f32 = 0.03;

pub struct DrafterOptions {
    /// Whether one request's output may be used to draft another's.
    pub learning: bool,
    /// The memory limit of the n-gram index and the prediction cache.
    pub max_bytes: usize,
    pub draft_model: Option<Box<dyn Backend>>,
}

impl Default for DrafterOptions {
    fn default() -> Self {
        Self { learning: true, max_bytes: 16 << 20, draft_model: None }
    }
}

/// The limits of one request's next draft.
#[derive(Clone)]
pub struct DraftBudget {
    pub costs: Arc<CostTable>,
    /// The requests that are expected in the same forward pass, including this one.
    pub decode_request_count: usize,
    pub max_tokens: usize,
}

/// The position at which a draft starts. `tokens` and `matcher` are restored afterwards.
pub struct DraftContext<'a> {
    /// The prompt and the output so far.
    pub tokens: &'a mut Vec<Token>,
    pub matcher: Option<&'a mut (dyn Matcher + 'static)>,
    pub mask: Mask,
    pub is_cancelled: &'a AtomicBool,
}

pub struct Draft {
    pub tokens: Vec<Token>,
    /// The mask before each token, and the one after the last.
    pub masks: Vec<Mask>,
    /// The acceptance probability of each token, and of a proposal after the last.
    pub probabilities: Vec<f32>,
}

impl Draft {
    pub fn empty(mask: Mask) -> Self {
        Self { tokens: Vec::new(), masks: vec![mask], probabilities: vec![0.0] }
    }

    /// A draft that is accepted whatever the logits are, with no masks.
    pub fn from_certain_tokens(tokens: &[Token]) -> Self {
        let probabilities = tokens.iter().map(|_| 1.0).chain([0.0]).collect();
        Self { tokens: tokens.to_vec(), masks: vec![None; tokens.len() + 1], probabilities }
    }

    /// Keeps `length` tokens, after which nothing is proposed.
    pub fn truncate(&mut self, length: usize) {
        self.tokens.truncate(length);
        self.masks.truncate(length + 1);
        self.probabilities.splice(length.., [0.0]);
    }
}

/// The most probable tokens in one row of logits.
pub struct RowSummary {
    top: Vec<Candidate>,
    is_free_text: bool,
}

impl RowSummary {
    pub fn new(logits: &[f32], mask: &Mask) -> Self {
        let top = Candidates::default().select_top(logits, mask.as_deref(), predictions::TOP_TOKEN_COUNT).to_vec();
        Self { top, is_free_text: predictions::is_free_text(mask.as_deref()) }
    }
}

/// The result of verifying a draft.
pub struct Verification<'a> {
    /// The tokens before the draft.
    pub context: &'a [Token],
    pub draft: &'a [Token],
    /// One per verified draft token, and one more.
    pub rows: &'a [RowSummary],
    pub sampled: &'a [Token],
}

pub struct Drafter {
    vocabulary: Arc<Vocabulary>,
    shared: RwLock<SharedDraftState>,
    is_learning_enabled: bool,
    max_text_bytes: usize,
    draft_model: Mutex<Option<DraftModel>>,
}

pub struct RequestDraftState {
    prompt: NgramIndex,
    output: NgramIndex,
    /// The output from its `OUTPUT_START`, followed by the draft while one is being proposed.
    text: Vec<u8>,
    /// The prompt offset at which the last copied span ends.
    copy_end: usize,
    /// The proposals of the last draft, until they are verified.
    proposals: VecDeque<TokenProposal>,
}

impl Drafter {
    pub fn new(vocabulary: Arc<Vocabulary>, target_weight_bytes: u64, options: DrafterOptions) -> Self {
        let shared = SharedDraftState {
            outputs: NgramIndex::new(identity),
            predictions: Predictions::new(options.max_bytes / 4),
            ranker: Ranker::default(),
            bpe: ApproximateBpe::new(&vocabulary),
        };
        let create_model = |backend| DraftModel::new(backend, target_weight_bytes, vocabulary.size());
        Self {
            shared: RwLock::new(shared),
            is_learning_enabled: options.learning,
            // Half the memory, since a growing vector may reserve double.
            max_text_bytes: options.max_bytes / 2 / MEMORY_PER_BYTE,
            draft_model: Mutex::new(options.draft_model.map(create_model)),
            vocabulary,
        }
    }

    pub fn begin_request(&self, prompt_tokens: &[Token]) -> RequestDraftState {
        let (mut prompt, mut output) = (NgramIndex::new(normalize_byte), NgramIndex::new(identity));
        for &token in prompt_tokens {
            // A control token is indexed as a line break.
            prompt.extend(Some(self.vocabulary.get_text(token)).filter(|text| !text.is_empty()).unwrap_or(b"\n"));
        }
        output.extend(&[OUTPUT_START]);
        RequestDraftState { prompt, output, text: vec![OUTPUT_START], copy_end: usize::MAX, proposals: VecDeque::new() }
    }

    /// `state` is `None` for a request that ended while a background task had its state.
    pub fn finish_request(&self, state: Option<RequestDraftState>) {
        if !self.is_learning_enabled {
            let mut shared = self.shared.write();
            shared.predictions.clear();
            shared.ranker = Ranker::default();
        } else if let Some(state) = state
            && let Some(mut shared) = self.shared.try_write_for(WRITE_LOCK_TIMEOUT)
        {
            shared.outputs.extend(state.output.get_text());
            // Dropping the older half at once makes rebuilding the index rare.
            if let text = shared.outputs.get_text()
                && text.len() > self.max_text_bytes
            {
                let newer_half = text[text.len() - self.max_text_bytes / 2..].to_vec();
                shared.outputs.replace_text(&newer_half);
            }
        }
    }

    /// A grammar error on a draft token only ends the draft, since the model may never sample that token.
    pub fn propose_draft(
        &self,
        state: &mut RequestDraftState,
        context: DraftContext,
        budget: &DraftBudget,
    ) -> Result<Draft, GrammarError> {
        let DraftContext { tokens, mut matcher, mask, is_cancelled } = context;
        let (start, text_length) = (tokens.len(), state.text.len());
        let (mut masks, mut probabilities) = (vec![mask], Vec::new());
        let (mut prefix_probability, mut copy_end) = (1.0, state.copy_end);
        state.proposals.clear();
        let next_probability = loop {
            let (length, mask) = (tokens.len() - start, &masks[masks.len() - 1]);
            let mut proposal = self.propose_token(state, tokens, matcher.as_deref_mut(), mask, copy_end);
            let mut top = proposal.get_top_candidate(&self.shared.read_recursive().ranker);
            if length < budget.max_tokens
                && let Some(model) = self.draft_model.lock().as_mut()
                && model.should_query(prefix_probability, top.map_or(0.0, |(_, probability)| probability))
                && let Some(Some(ranked)) =
                    run_unless_cancelled(is_cancelled, || model.predict_next(tokens, start, mask, is_cancelled))
            {
                proposal.add_draft_model_features(&ranked);
                top = proposal.get_top_candidate(&self.shared.read_recursive().ranker);
            }
            let top = top.filter(|&(token, _)| !self.vocabulary.is_eos(token));
            let text = top.map_or(&[][..], |(token, _)| self.vocabulary.get_text(token));
            copy_end = proposal.get_copy_end(text).unwrap_or(copy_end);
            state.proposals.push_back(proposal);

            // The end of the text or of a maximal draft takes a forward pass, like a token that cannot be drafted.
            let Some((token, probability)) = top.filter(|_| length < budget.max_tokens) else { break 0.0 };
            prefix_probability *= probability;
            let token_count = budget.decode_request_count + length;
            let token_cost = budget.costs.get_slope(token_count, token_count + 1);
            if prefix_probability < (0.8 * token_cost).clamp(MIN_PREFIX_PROBABILITY, 0.8)
                || !matches!(matcher.as_deref_mut().map(|matcher| matcher.consume_token(token)), None | Some(Ok(true)))
            {
                break probability;
            }
            tokens.push(token);
            state.text.extend(text);
            match matcher.as_deref_mut().map(|matcher| matcher.compute_mask()).transpose() {
                Ok(mask) if mask.as_ref().is_none_or(|mask| self.vocabulary.has_text_token_in(mask)) => {
                    masks.push(mask)
                }
                _ => break 0.0,
            }
            probabilities.push(probability);
        };
        let mut tokens = tokens.split_off(start);
        state.text.truncate(text_length);
        matcher.map_or(Ok(()), |matcher| matcher.rollback(tokens.len()))?;
        tokens.truncate(probabilities.len());
        probabilities.push(next_probability);
        Ok(Draft { tokens, masks, probabilities })
    }

    fn propose_token(
        &self,
        state: &mut RequestDraftState,
        context: &[Token],
        matcher: Option<&mut (dyn Matcher + 'static)>,
        mask: &Mask,
        copy_end: usize,
    ) -> TokenProposal {
        let RequestDraftState { prompt, output, text, .. } = state;
        let mut create_proposal = |cursor: Option<&mut dyn ByteCursor>| {
            // A recursive read does not queue behind a writer that is waiting for a slow reader.
            let shared = self.shared.read_recursive();
            let sources = Sources { prompt, own_output: output, earlier_outputs: &shared.outputs };
            let mut proposal =
                TokenProposal::from_lookahead(&shared.ranker, sources, &self.vocabulary, text, cursor, copy_end);
            proposal.add_token_features(&shared, &self.vocabulary, context, mask.as_deref());
            proposal
        };
        let mut proposal = None;
        if let Some(matcher) = matcher {
            // A limit in the lookahead affects only the proposal, which is checked against the mask.
            _ = matcher.with_byte_cursor(&mut |cursor| proposal = Some(create_proposal(Some(cursor))));
        }
        proposal.unwrap_or_else(|| create_proposal(None))
    }

    pub fn record_verification(
        &self,
        state: &mut RequestDraftState,
        verification: Verification,
        is_cancelled: &AtomicBool,
    ) {
        let Verification { context, draft, rows, sampled } = verification;
        // A cancelled request's task can outlive a later `clear`.
        let mut shared = self.shared.try_write_for(WRITE_LOCK_TIMEOUT).filter(|_| !is_cancelled.load(SeqCst));
        for &token in sampled {
            let text = self.vocabulary.get_text(token);
            if let Some(proposal) = state.proposals.pop_front() {
                shared.iter_mut().for_each(|shared| proposal.update_weights(&mut shared.ranker, token, text));
                state.copy_end = proposal.get_copy_end(text).unwrap_or(state.copy_end);
            }
            state.text.extend(text);
            state.output.extend(text);
        }
        let Some(shared) = &mut shared else { return };
        let recent = &context[context.len().saturating_sub(predictions::MAX_ORDER)..];
        let tokens = [recent, draft].concat();
        // The rows after a rejected token go first, so that the others overwrite them where contexts coincide.
        for index in (sampled.len()..rows.len()).chain(0..sampled.len()) {
            let RowSummary { top, is_free_text } = &rows[index];
            shared.predictions.record_prediction(
                &tokens[..recent.len() + index],
                *is_free_text,
                top,
                index < sampled.len(),
            );
        }
    }

    /// Discards all text that it has learned or loaded.
    pub fn clear(&self) {
        self.draft_model.lock().iter_mut().for_each(DraftModel::clear);
        let mut shared = self.shared.write();
        shared.outputs.replace_text(&[]);
        shared.predictions.clear();
    }

    /// Frees the draft model on the calling thread. A cancelled request's task may hold the drafter for longer.
    pub fn release_draft_model(&self) {
        self.draft_model.lock().take();
    }

    pub fn save_ngram_cache(&self, path: &Path) -> Result<(), FileError> {
        let text = self.shared.read_recursive().outputs.get_text().to_vec();
        CACHE_FORMAT.save(path, |writer| writer.write_all(&text))
    }

    /// Replaces the earlier outputs with a file's.
    pub fn load_ngram_cache(&self, path: &Path) -> Result<(), FileError> {
        let (_version, text) = CACHE_FORMAT.load(path)?;
        self.shared.write().outputs.replace_text(&text[text.len().saturating_sub(self.max_text_bytes)..]);
        Ok(())
    }

    /// The ranker's weights, in the format of `weights.json`.
    pub fn get_weights(&self) -> impl serde::Serialize + use<> {
        self.shared.read().ranker.get_weight_rows()
    }
}
