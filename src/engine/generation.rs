//! The output processor of one completion. `sample_rows` runs on the decode loop, while the logits are valid.
//! `advance` runs in a background task, since the time that a grammar takes is unbounded.
//!
//! A token is pending while backtracking or a forced suffix may still remove it, and is then committed to the output.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::backtracking::{Backtracker, MAX_BACKTRACK_TOKENS};
use super::command::OnLimit;
use super::constraints::{CompiledConstraint, OutputMatcher};
use super::forced_ending::find_forced_ending;
use super::forced_suffix::{Closing, ForcedSuffix, find_suffix};
use super::loop_detector::LoopDetector;
use super::output::DeltaBuilder;
use super::{CompletionRequest, EngineError, Finish, FinishReason, OutputDelta};
use crate::backend::Mask;
use crate::draft::{Draft, DraftBudget, DraftContext, Drafter, RequestDraftState, RowSummary, Verification};
use crate::extraction::{CopyState, RowScorer, TokenScore};
use crate::grammar::Grammar;
use crate::reply::{JsonNesting, SingleLineLayout};
use crate::sampling::{Sampler, SamplingError};
use crate::vocab::{Token, Vocabulary};

type TopProbabilities = Vec<(Token, f32)>;

pub struct Generation {
    vocabulary: Arc<Vocabulary>,
    /// The prompt and the output, unaffected by context shifts.
    history: Vec<Token>,
    /// One entry for each pending token at the end of `history`: its top probabilities if `n_probs` is set.
    pending: VecDeque<Option<TopProbabilities>>,
    /// The length of the prefix of `history` that the request's sequences have.
    synced_length: usize,
    max_history_length: usize,
    /// The reason to finish with at `max_history_length`.
    limit_reason: FinishReason,
    sampler: Sampler,
    n_probs: usize,
    prompt_length: usize,
    /// False if a bias may ban the tokens of a forced ending, or if they need scores.
    appends_forced_ending: bool,
    matcher: OutputMatcher,
    /// The constraint on the content alone.
    grammar: Option<Arc<Grammar>>,
    layout: Option<Arc<SingleLineLayout>>,
    /// For each row of the next forward pass, the nesting at which `layout` applies.
    row_nestings: Vec<Option<JsonNesting>>,
    scorer: Option<RowScorer>,
    /// For `scorer`, the state at each row of the next forward pass.
    row_states: Vec<CopyState>,
    /// With `scorer`, one for each output token.
    token_scores: Vec<TokenScore>,
    forced_suffix: Option<ForcedSuffix>,
    backtracker: Backtracker,
    loop_detector: Option<LoopDetector>,
    /// `None` without speculative decoding.
    pub draft_state: Option<RequestDraftState>,
    output: DeltaBuilder,
}

/// What was sampled from one forward pass: the accepted draft tokens and one more.
#[derive(Default)]
pub struct Samples {
    tokens: Vec<Token>,
    /// One list per token if `n_probs` is set.
    top_probabilities: Vec<TopProbabilities>,
    /// One per token in an extraction.
    token_scores: Vec<TokenScore>,
    /// Replaces the last token. It counts only if the tokens before it do not end the output.
    error: Option<SamplingError>,
    draft_tokens: Vec<Token>,
    rows: Vec<RowSummary>,
    pub accepted_count: usize,
}

pub enum NextStep {
    Verify(Draft),
    Finish(Finish),
}

pub struct GenerationOutput {
    /// How many tokens to remove from the request's sequences first.
    pub rollback_count: usize,
    /// The tokens to append to the request's sequences.
    pub tokens: Vec<Token>,
    pub delta: Option<OutputDelta>,
    pub next: NextStep,
}

impl Generation {
    /// `context_capacity` is how many tokens fit in the context after `prompt`.
    pub fn new(
        request: &CompletionRequest,
        prompt: &[Token],
        context_capacity: usize,
        CompiledConstraint { mut matcher, grammar, is_inline, layout, scorer }: CompiledConstraint,
        draft_state: Option<RequestDraftState>,
        vocabulary: Arc<Vocabulary>,
    ) -> Result<Self, EngineError> {
        let (max_tokens, limit_reason) = match request.get_max_tokens()? {
            max_tokens if max_tokens <= context_capacity => (max_tokens, FinishReason::Length),
            _ => (context_capacity, FinishReason::ContextFull),
        };
        if let Some(matcher) = matcher.as_matcher() {
            let create_error = || {
                let message = "the option prefill_text is not a prefix of any text that the constraint allows";
                EngineError::InvalidOption(message.into())
            };
            for token in vocabulary.tokenize_exact(&request.prefill_text).ok_or_else(create_error)? {
                matcher.consume_token(token)?.then_some(()).ok_or_else(create_error)?;
            }
        }
        let sampling = request.get_sampling_options(grammar.is_some());
        let appends_forced_ending = sampling.logit_bias.is_empty() && scorer.is_none();
        let sampler = Sampler::new(sampling, Some(vocabulary.clone()))?;
        let detects_loops = grammar.is_some() && request.stop_on_repetition != Some(false);
        let closing_matcher = matcher.as_matcher().filter(|_| request.on_limit == OnLimit::Close);
        Ok(Self {
            forced_suffix: closing_matcher.map(|matcher| ForcedSuffix::new(matcher, &vocabulary, max_tokens)),
            output: DeltaBuilder::new(request, &matcher, is_inline, vocabulary.clone()),
            vocabulary,
            history: prompt.to_vec(),
            pending: VecDeque::new(),
            synced_length: prompt.len(),
            backtracker: Backtracker::default(),
            loop_detector: detects_loops.then(|| LoopDetector::new(prompt.len())),
            max_history_length: prompt.len().saturating_add(max_tokens),
            limit_reason,
            sampler,
            n_probs: request.n_probs,
            prompt_length: prompt.len(),
            appends_forced_ending,
            matcher,
            grammar,
            layout,
            row_nestings: Vec::new(),
            scorer,
            row_states: Vec::new(),
            token_scores: Vec::new(),
            draft_state,
        })
    }

    /// Whether the logits of forbidden tokens are read too, in the row after `row_index` tokens of `draft`.
    pub fn needs_all_logits(&self, draft: &Draft, row_index: usize) -> bool {
        let last_token = draft.tokens[..row_index].last().or(self.history.last());
        let row = self.row_nestings.get(row_index).copied().flatten().zip(last_token);
        let is_read_by_layout = self
            .layout
            .as_ref()
            .zip(row)
            .is_some_and(|(layout, (nesting, &token))| layout.reads_forbidden_logits(nesting, token));
        is_read_by_layout || self.scorer.is_some()
    }

    /// Samples each row under its mask until a token differs from the draft. `logits` has a row for each verified
    /// draft token and one more, and so has `negative_logits` under classifier-free guidance.
    pub fn sample_rows(&mut self, draft: &Draft, logits: &mut [&mut [f32]], negative_logits: &[&mut [f32]]) -> Samples {
        let draft_tokens = draft.tokens[..logits.len() - 1].to_vec();
        let (mut samples, start) = (Samples { draft_tokens, ..Samples::default() }, self.history.len());
        for (index, row) in logits.iter_mut().enumerate() {
            negative_logits.get(index).inspect(|negative| self.sampler.apply_guidance(row, negative));
            let mask = draft.masks[index].as_deref();
            let scoring = self.scorer.as_ref().zip(mask).zip(self.row_states.get(index));
            let scoring =
                scoring.map(|((scorer, mask), &state)| (scorer, mask, scorer.transfer_logits(row, mask, state)));
            if let (Some(layout), Some(mask), Some(&Some(nesting))) = (&self.layout, mask, self.row_nestings.get(index))
            {
                layout.adjust_logits(row, mask, nesting, &self.history);
            }
            let Ok(token) = self.sampler.sample(row, mask, &self.history).map_err(|error| samples.error = Some(error))
            else {
                break;
            };
            self.history.push(token);
            samples
                .token_scores
                .extend(scoring.map(|(scorer, mask, statistics)| scorer.score_token(token, row, mask, statistics)));
            if self.n_probs > 0 {
                samples.top_probabilities.push(self.sampler.get_top_probabilities(row, mask, self.n_probs));
            }
            if samples.draft_tokens.get(index) != Some(&token) {
                break;
            }
            samples.accepted_count += 1;
        }
        samples.tokens = self.history.split_off(start);
        if self.draft_state.is_some() {
            samples.rows = logits.iter().zip(&draft.masks).map(|(row, mask)| RowSummary::new(row, mask)).collect();
        }
        samples
    }

    /// Appends the samples to the output, then finishes or computes the next mask and draft.
    pub fn advance(
        &mut self,
        samples: Samples,
        drafter: &Drafter,
        mut budget: DraftBudget,
        is_cancelled: &AtomicBool,
    ) -> Result<GenerationOutput, EngineError> {
        let previous_length = self.history.len();
        self.synced_length = previous_length;
        if let Some(state) = &mut self.draft_state {
            let Samples { tokens: sampled, draft_tokens: draft, rows, .. } = &samples;
            drafter.record_verification(
                state,
                Verification { context: &self.history, draft, rows, sampled },
                is_cancelled,
            );
        }
        let (mask, finish) = match self.append_samples(samples)? {
            Some(finish) => (None, Some(finish)),
            None => self.compute_next_mask()?,
        };
        let finish = match finish {
            Some(finish) if finish.stop_string.is_none() => match self.commit_tokens(0)? {
                // The start of a marker at the end of the text is part of the answer.
                None => self.check_stop_strings(true)?.or(Some(finish)),
                stopped => stopped,
            },
            finish => finish,
        };
        let delta = self.take_delta(finish.is_some())?;
        budget.max_tokens = budget.max_tokens.min(self.count_remaining_tokens().saturating_sub(1));
        let next = match (finish, &mut self.draft_state) {
            (Some(finish), _) => NextStep::Finish(self.validate_output(finish)?),
            (None, None) => NextStep::Verify(Draft::empty(mask)),
            (None, Some(state)) => {
                let (tokens, matcher) = (&mut self.history, self.matcher.as_matcher());
                let mut draft =
                    drafter.propose_draft(state, DraftContext { tokens, matcher, mask, is_cancelled }, &budget)?;
                self.remove_forced_ending(&mut draft)?;
                NextStep::Verify(draft)
            }
        };
        if let NextStep::Verify(draft) = &next {
            self.row_nestings = if let OutputMatcher::Copy(matcher) = &mut self.matcher {
                self.row_states = matcher.list_states(&draft.tokens)?;
                self.row_states.iter().map(|state| Some(state.nesting)).collect()
            } else {
                self.matcher.list_nestings(&draft.tokens)?
            };
        }
        let (rollback_count, tokens) = (previous_length - self.synced_length, &self.history[self.synced_length..]);
        Ok(GenerationOutput { rollback_count, tokens: tokens.to_vec(), delta, next })
    }

    /// The logits after the token that leads to a forced ending are not needed, so that token is not evaluated.
    fn remove_forced_ending(&mut self, draft: &mut Draft) -> Result<(), EngineError> {
        // Only a draft that has reached the end of the text can contain one.
        if !self.appends_forced_ending || draft.probabilities.last() != Some(&0.0) {
            return Ok(());
        }
        let mut consumed_count = 0;
        while let Some(&token) = draft.tokens.get(consumed_count) {
            self.consume_token(token)?;
            consumed_count += 1;
            if self.find_forced_ending()?.is_some() {
                draft.truncate(consumed_count - 1);
            }
        }
        Ok(self.matcher.as_matcher().map_or(Ok(()), |matcher| matcher.rollback(consumed_count))?)
    }

    fn find_forced_ending(&mut self) -> Result<Option<Vec<Token>>, EngineError> {
        if !self.appends_forced_ending {
            return Ok(None);
        }
        let nesting = self.matcher.list_nestings(&[])?.pop().flatten();
        let Some(matcher) = self.matcher.as_matcher() else { return Ok(None) };
        Ok(find_forced_ending(matcher, &self.vocabulary, nesting)?)
    }

    fn count_remaining_tokens(&self) -> usize {
        self.max_history_length - self.history.len()
    }

    fn get_committed_length(&self) -> usize {
        self.history.len() - self.pending.len()
    }

    fn is_accepting(&mut self) -> Result<bool, EngineError> {
        Ok(self.matcher.as_matcher().map_or(Ok(true), |matcher| matcher.is_complete())?)
    }

    /// Also detects the finish conditions that need no forward pass: the mask allows no text, or the token limit is reached.
    fn compute_next_mask(&mut self) -> Result<(Mask, Option<Finish>), EngineError> {
        loop {
            let mut mask = self.matcher.as_matcher().map(|matcher| matcher.compute_mask()).transpose()?;
            mask.iter_mut().for_each(|mask| self.backtracker.apply_bans(self.history.len(), mask));
            if mask.as_ref().is_none_or(|mask| self.vocabulary.has_text_token_in(mask)) {
                if self.count_remaining_tokens() > 0 {
                    return Ok((mask, None));
                }
                let is_complete = self.forced_suffix.is_some() && self.is_accepting()?;
                return Ok((mask, Some(Finish::new(self.limit_reason, is_complete))));
            }
            if self.is_accepting()? {
                return Ok((mask, Some(Finish::new(FinishReason::Stop, true))));
            }
            let Some(position) = self.backtracker.choose_position(&self.history, self.get_committed_length()) else {
                // A stop string in the pending tokens ends the output before the dead end.
                let finish = self.commit_tokens(0)?.ok_or_else(|| self.create_dead_end_error())?;
                return Ok((None, Some(finish)));
            };
            self.backtrack_to(position)?;
        }
    }

    fn backtrack_to(&mut self, position: usize) -> Result<(), EngineError> {
        let count = self.history.len() - position;
        self.truncate_history(position);
        let remaining_tokens = self.count_remaining_tokens();
        if let Some(matcher) = self.matcher.as_matcher() {
            matcher.rollback(count)?;
            if let Some(forced_suffix) = &mut self.forced_suffix {
                *forced_suffix = ForcedSuffix::new(matcher, &self.vocabulary, remaining_tokens);
            }
        }
        Ok(())
    }

    /// Removes pending tokens. The caller rolls the matcher back.
    fn truncate_history(&mut self, length: usize) {
        self.pending.truncate(length - self.get_committed_length());
        self.history.truncate(length);
        self.token_scores.truncate(length - self.prompt_length);
        self.synced_length = self.synced_length.min(length);
    }

    fn create_dead_end_error(&self) -> EngineError {
        EngineError::DeadEnd { tail: self.output.detokenizer.get_tail().into() }
    }

    fn append_samples(&mut self, samples: Samples) -> Result<Option<Finish>, EngineError> {
        self.token_scores.extend(samples.token_scores);
        let mut top_probabilities = samples.top_probabilities.into_iter();
        for token in samples.tokens {
            if let Some(finish) = self.append_token(token, top_probabilities.next())? {
                return Ok(Some(finish));
            }
        }
        samples.error.map_or(Ok(None), |error| Err(error.into()))
    }

    fn append_token(&mut self, token: Token, top: Option<TopProbabilities>) -> Result<Option<Finish>, EngineError> {
        if self.vocabulary.is_eos(token) {
            if self.is_accepting()? {
                return Ok(Some(Finish::new(FinishReason::Stop, true)));
            }
            // Within thinking, an EOS token only forces the closing marker. It is not in `history`, so no rollback
            // may cross it.
            let finish = self.commit_tokens(0)?;
            if finish.is_none() {
                self.consume_token(token)?;
                self.backtrack_to(self.history.len())?;
            }
            return Ok(finish);
        }
        self.push_token(token, top)?;
        let remaining_tokens = self.count_remaining_tokens();
        // Checked after every token, so that the output does not depend on where a draft ends.
        if let Some(ending) = self.find_forced_ending()?.filter(|ending| ending.len() <= remaining_tokens) {
            for token in ending {
                self.push_token(token, (self.n_probs > 0).then(|| vec![(token, 1.0)]))?;
            }
            return Ok(Some(Finish::new(FinishReason::Stop, true)));
        }
        let output_length = self.history.len() - self.prompt_length;
        if self.scorer.as_ref().is_some_and(|scorer| scorer.is_improbable(&self.token_scores[..output_length])) {
            return Ok(Some(Finish::new(FinishReason::Stop, false)));
        }
        if let finish @ Some(_) = self.check_repetition()? {
            return Ok(finish);
        }
        let Some(matcher) = self.matcher.as_matcher() else { return self.commit_tokens(0) };
        let mut pending_count = if matcher.may_reach_dead_end() { MAX_BACKTRACK_TOKENS } else { 0 };
        if let Some(forced_suffix) = &mut self.forced_suffix {
            if let Some(closing) = forced_suffix.check_token(matcher, &self.vocabulary, remaining_tokens)? {
                return self.append_suffix(closing).map(Some);
            }
            pending_count = pending_count.max(forced_suffix.count_revocable_tokens());
        }
        self.commit_tokens(pending_count)
    }

    /// Ends an output that is stuck in a loop. With `on_limit: 'close'`, only if a suffix can complete it.
    fn check_repetition(&mut self) -> Result<Option<Finish>, EngineError> {
        let remaining_tokens = self.count_remaining_tokens();
        let Some((detector, matcher)) = self.loop_detector.as_mut().zip(self.matcher.as_matcher()) else {
            return Ok(None);
        };
        if !detector.detect_loop(&self.history, matcher, &self.vocabulary, remaining_tokens) {
            return Ok(None);
        }
        if self.forced_suffix.is_none() {
            return Ok(Some(Finish::new(FinishReason::Repetition, false)));
        }
        let suffix = find_suffix(matcher, &self.vocabulary).filter(|suffix| suffix.len() <= remaining_tokens);
        let finish = suffix.map(|suffix| self.append_suffix(Closing { rollback_count: 0, suffix })).transpose()?;
        Ok(finish.map(|finish| Finish { reason: FinishReason::Repetition, ..finish }))
    }

    fn append_suffix(&mut self, Closing { rollback_count, suffix }: Closing) -> Result<Finish, EngineError> {
        self.truncate_history(self.history.len() - rollback_count);
        suffix.into_iter().try_for_each(|token| self.push_token(token, None))?;
        Ok(Finish::new(self.limit_reason, self.is_accepting()?))
    }

    fn push_token(&mut self, token: Token, top: Option<TopProbabilities>) -> Result<(), EngineError> {
        self.consume_token(token)?;
        self.history.push(token);
        self.pending.push_back(top);
        Ok(())
    }

    fn consume_token(&mut self, token: Token) -> Result<(), EngineError> {
        let is_allowed = self.matcher.as_matcher().map_or(Ok(true), |matcher| matcher.consume_token(token))?;
        if is_allowed { Ok(()) } else { Err(self.create_dead_end_error()) }
    }

    /// Commits all but the last `pending_count` tokens. A stop string ends the generation, discards the tokens after
    /// it, and leaves constrained text incomplete.
    fn commit_tokens(&mut self, pending_count: usize) -> Result<Option<Finish>, EngineError> {
        while self.pending.len() > pending_count {
            let token = self.history[self.get_committed_length()];
            self.output.token_scores.extend(self.token_scores.get(self.get_committed_length() - self.prompt_length));
            if let Some(top) = self.pending.pop_front().flatten() {
                self.output.push_probabilities(token, top);
            }
            self.output.push_token(token);
            if let finish @ Some(_) = self.check_stop_strings(false)? {
                return Ok(finish);
            }
        }
        Ok(None)
    }

    fn check_stop_strings(&mut self, is_final: bool) -> Result<Option<Finish>, EngineError> {
        let stop_string @ Some(_) = self.output.find_stop_string(&self.matcher, is_final) else { return Ok(None) };
        self.backtrack_to(self.get_committed_length())?;
        let is_complete =
            self.grammar.is_none() && !self.output.is_answer_cut_off(&self.matcher) && self.is_accepting()?;
        Ok(Some(Finish { stop_string, ..Finish::new(FinishReason::Stop, is_complete) }))
    }

    /// The output reads a reply's parts from the matcher, which for that must be at the end of the committed tokens.
    fn take_delta(&mut self, is_final: bool) -> Result<Option<OutputDelta>, EngineError> {
        let rollback_count = if matches!(self.matcher, OutputMatcher::Reply(_)) { self.pending.len() } else { 0 };
        if let Some(matcher) = self.matcher.as_matcher().filter(|_| rollback_count > 0) {
            matcher.rollback(rollback_count)?;
        }
        let delta = self.output.take_delta(&mut self.matcher, is_final);
        for index in self.history.len() - rollback_count..self.history.len() {
            self.consume_token(self.history[index])?;
        }
        Ok(delta)
    }

    fn validate_output(&self, mut finish: Finish) -> Result<Finish, EngineError> {
        // An extraction is validated once its members are assembled.
        if self.scorer.is_some() {
            return Ok(finish);
        }
        if finish.is_complete && self.output.finished_call_count > 0 {
            finish.reason = if finish.reason == FinishReason::Stop { FinishReason::ToolCalls } else { finish.reason };
        } else if let Some(schema) = self.grammar.as_ref().filter(|grammar| finish.is_complete && grammar.is_json()) {
            schema.validate(&self.output.get_content())?;
            finish.is_json = true;
        }
        Ok(finish)
    }
}
