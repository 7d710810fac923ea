//! Computes the log-probabilities of several continuations of one prompt.
//!
//! Each forward pass verifies the rest of one continuation as a draft, which also scores the tokens that others share
//! with it. The most promising continuation goes first, so that a limit on their count rarely excludes the best one.

use super::command::ScoringRequest;
use super::sequence_group::SequenceGroup;
use crate::draft::Draft;
use crate::sampling::{MIN_LOG_PROBABILITY, compute_log_sum_exp};
use crate::vocab::Token;

struct Candidate {
    tokens: Vec<Token>,
    bias: f32,
    /// One per token. Those from `scored_count` on are the request's estimates.
    log_probabilities: Vec<f32>,
    scored_count: usize,
}

impl Candidate {
    fn is_finished(&self) -> bool {
        self.scored_count == self.tokens.len()
    }

    fn estimate_score(&self) -> f32 {
        self.bias + self.log_probabilities.iter().sum::<f32>()
    }
}

pub struct Scorer {
    candidates: Vec<Candidate>,
    /// How many more candidates may be started.
    remaining_count: usize,
    max_deficit: f32,
    /// The index of the candidate that is being scored.
    current_index: Option<usize>,
    /// The tokens that follow the prompt in the request's sequence.
    prefix: Vec<Token>,
    pub draft: Draft,
}

impl Scorer {
    /// `continuations` are the tokens of those in `request`.
    pub fn new(request: ScoringRequest, continuations: Vec<Vec<Token>>) -> Self {
        let candidates = continuations.into_iter().zip(request.continuations).map(|(tokens, mut continuation)| {
            continuation.estimates.resize(tokens.len(), 0.0);
            Candidate { tokens, bias: continuation.bias, log_probabilities: continuation.estimates, scored_count: 0 }
        });
        Self {
            candidates: candidates.collect(),
            remaining_count: request.max_count.unwrap_or(usize::MAX),
            max_deficit: request.max_deficit.unwrap_or(f32::INFINITY),
            current_index: None,
            prefix: Vec::new(),
            draft: Draft::empty(None),
        }
    }

    /// `logits` has a row for each verified draft token and one more.
    pub fn score_rows(&mut self, logits: &[&mut [f32]]) {
        let mut context = self.prefix.clone();
        for (index, row) in logits.iter().enumerate() {
            let normalizer = compute_log_sum_exp(row);
            for candidate in &mut self.candidates {
                if !candidate.is_finished() && candidate.tokens[..candidate.scored_count] == context {
                    let logit = row[candidate.tokens[candidate.scored_count] as usize];
                    candidate.log_probabilities[candidate.scored_count] = (logit - normalizer).max(MIN_LOG_PROBABILITY);
                    candidate.scored_count += 1;
                }
            }
            context.extend(self.draft.tokens.get(index));
        }
    }

    /// Puts the next tokens in `group` and `draft`, or returns the result that `ScoringRequest` describes.
    pub fn advance(&mut self, group: &mut SequenceGroup) -> Option<Vec<f32>> {
        // A candidate takes several passes if its draft is cut. Finishing it keeps the result independent of that.
        self.current_index = self
            .current_index
            .filter(|&index| !self.candidates[index].is_finished())
            .or_else(|| self.select_candidate());
        let Some(next) = self.current_index.map(|index| &self.candidates[index]) else {
            let rows = self.candidates.iter().map(|candidate| &candidate.log_probabilities);
            return Some(rows.flat_map(|row| [row.len() as f32].into_iter().chain(row.iter().copied())).collect());
        };
        // The logits after the last token are not needed.
        let (prefix, draft_tokens) = next.tokens[..next.tokens.len() - 1].split_at(next.scored_count);
        group.pop_tokens(self.prefix.len());
        group.push_tokens(prefix);
        (self.prefix, self.draft) = (prefix.to_vec(), Draft::from_certain_tokens(draft_tokens));
        None
    }

    fn select_candidate(&mut self) -> Option<usize> {
        self.remaining_count = self.remaining_count.checked_sub(1)?;
        let finished = self.candidates.iter().filter(|candidate| candidate.is_finished());
        let min_score = finished.map(Candidate::estimate_score).fold(f32::NEG_INFINITY, f32::max) - self.max_deficit;
        let unfinished = self.candidates.iter().enumerate().filter(|(_, candidate)| !candidate.is_finished());
        let scores = unfinished.map(|(index, candidate)| (index, candidate.estimate_score()));
        scores
            .filter(|&(_, score)| score >= min_score)
            .max_by(|left, right| left.1.total_cmp(&right.1))
            .map(|(index, _)| index)
    }
}
