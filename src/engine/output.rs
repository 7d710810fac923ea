//! Converts a generation's tokens to deltas of text, reply parts and probabilities.

use std::mem::take;
use std::sync::Arc;

use super::constraints::OutputMatcher;
use super::detokenizer::Detokenizer;
use super::events::TokenProbability;
use super::{CompletionRequest, OutputDelta, TokenProbabilities};
use crate::extraction::TokenScore;
use crate::reply::{ContentSpan, Delta, ReplyFields};
use crate::vocab::{Token, Vocabulary};

pub struct DeltaBuilder {
    vocabulary: Arc<Vocabulary>,
    pub detokenizer: Detokenizer,
    has_markup: bool,
    /// Only for a reply with separate thinking or tool calls. Otherwise the content is the prefill and the text.
    fields: Option<ReplyFields>,
    prefill_text: String,
    preserved_tokens: Vec<String>,
    /// The probabilities that are not yet in a delta.
    probabilities: Vec<TokenProbabilities>,
    /// The scores that are not yet in a delta.
    pub token_scores: Vec<TokenScore>,
    has_emitted: bool,
    pub finished_call_count: usize,
}

impl DeltaBuilder {
    pub fn new(
        request: &CompletionRequest,
        matcher: &OutputMatcher,
        is_inline: bool,
        vocabulary: Arc<Vocabulary>,
    ) -> Self {
        let has_markup = matches!(matcher, OutputMatcher::Reply(_));
        Self {
            vocabulary,
            detokenizer: Detokenizer::new(request.stop.clone()),
            has_markup,
            fields: (has_markup && !is_inline).then(ReplyFields::default),
            prefill_text: request.prefill_text.clone(),
            preserved_tokens: request.preserved_tokens.clone(),
            probabilities: Vec::new(),
            token_scores: Vec::new(),
            has_emitted: false,
            finished_call_count: 0,
        }
    }

    /// A control token is visible if it is a reply's markup.
    pub fn push_token(&mut self, token: Token) {
        let piece = self.vocabulary.get_piece(token);
        let is_visible = self.has_markup || self.preserved_tokens.iter().any(|name| name.as_bytes() == piece);
        self.detokenizer.push_bytes(if is_visible { piece } else { self.vocabulary.get_text(token) });
    }

    /// Stop strings apply to the answer, and not to thinking, tool calls or markup.
    fn get_answer_span(&self, matcher: &OutputMatcher, is_final: bool) -> ContentSpan {
        let OutputMatcher::Reply(matcher) = matcher else {
            return ContentSpan { certain: 0..usize::MAX, possible: 0..usize::MAX };
        };
        let ContentSpan { certain, possible } = matcher.get_content_span(is_final);
        let prefill_length = self.prefill_text.len();
        let [certain, possible] = [certain, possible]
            .map(|span| span.start.saturating_sub(prefill_length)..span.end.saturating_sub(prefill_length));
        ContentSpan { certain, possible }
    }

    /// Returns a stop string in the answer so far, after truncating the text before it.
    pub fn find_stop_string(&mut self, matcher: &OutputMatcher, is_final: bool) -> Option<String> {
        self.detokenizer.find_stop_string(self.get_answer_span(matcher, is_final).certain)
    }

    /// Whether a stop string left nothing of the answer of a reply with thinking or tools.
    pub fn is_answer_cut_off(&self, matcher: &OutputMatcher) -> bool {
        self.has_markup
            && self.prefill_text.is_empty()
            && self.detokenizer.is_blank(self.get_answer_span(matcher, false).possible)
    }

    pub fn push_probabilities(&mut self, token: Token, top: Vec<(Token, f32)>) {
        let get_text = |token| String::from_utf8_lossy(self.vocabulary.get_piece(token)).into_owned();
        let top =
            top.into_iter().map(|(token, probability)| TokenProbability { token, text: get_text(token), probability });
        self.probabilities.push(TokenProbabilities { token, text: get_text(token), top: top.collect() });
    }

    /// Text that may start a stop string is withheld, unless `is_final`.
    pub fn take_delta(&mut self, matcher: &mut OutputMatcher, is_final: bool) -> Option<OutputDelta> {
        let span = self.get_answer_span(matcher, is_final).possible;
        let text =
            if is_final { self.detokenizer.take_remaining_text() } else { self.detokenizer.take_stable_text(span) };
        let text = text.to_owned();
        if text.is_empty() && !is_final {
            // An abort ends the request without a final delta, so probabilities are not withheld.
            let parts = Delta { finished_call_count: self.finished_call_count, ..Delta::default() };
            let probabilities = take(&mut self.probabilities);
            return (!probabilities.is_empty()).then_some(OutputDelta {
                text,
                parts,
                probabilities,
                token_scores: Vec::new(),
            });
        }
        let parts = match (matcher, &mut self.fields) {
            (OutputMatcher::Reply(matcher), Some(fields)) => {
                matcher.update_fields(fields, self.detokenizer.count_withheld_bytes(), is_final)
            }
            _ if self.has_emitted => Delta { content: text.clone(), ..Delta::default() },
            _ => Delta { content: [&self.prefill_text[..], &text].concat(), ..Delta::default() },
        };
        (self.has_emitted, self.finished_call_count) = (true, parts.finished_call_count);
        Some(OutputDelta {
            text,
            parts,
            probabilities: take(&mut self.probabilities),
            token_scores: take(&mut self.token_scores),
        })
    }

    /// All content that has been emitted.
    pub fn get_content(&self) -> String {
        let join_text = || [&self.prefill_text, self.detokenizer.get_emitted_text()].concat();
        self.fields.as_ref().map_or_else(join_text, ReplyFields::get_content)
    }
}
