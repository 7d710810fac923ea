//! Proposes one token: predicts the next bytes, then scores the token that starts them against the model's past
//! predictions.

use super::approximate_bpe::ApproximateBpe;
use super::byte_features::{BranchingClass, ByteFeatureExtractor, Sources};
use super::ngram_index::NgramIndex;
use super::predictions::{self, Predictions};
use super::ranker::{FeatureKind, FeatureSet, OTHER, Ranker, get_bucket_index};
use crate::grammar::ByteCursor;
use crate::vocab::{Token, TokenSet, Vocabulary, is_count_above};

/// Bytes predicted past the longest possible token, since they can change the tokenization.
const EXTRA_BYTE_COUNT: usize = 3;
const MAX_LOOKAHEAD_BYTES: usize = 32;
const MIN_PREFIX_PROBABILITY: f32 = 0.02;
const PROBABILITY_THRESHOLDS: [f32; 13] = [0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.85, 0.92, 0.96, 0.985, 0.997, 1.0];
const TOP_PROBABILITY_THRESHOLDS: [f32; 6] = [0.15, 0.3, 0.5, 0.7, 0.9, 0.98];

/// The learned state that all requests share.
pub struct SharedDraftState {
    /// The outputs of finished requests, each from its `OUTPUT_START`.
    pub outputs: NgramIndex,
    pub predictions: Predictions,
    pub ranker: Ranker,
    pub bpe: ApproximateBpe,
}

struct BytePrediction {
    byte: u8,
    probability: f32,
    /// None where the grammar forced the byte.
    features: Option<FeatureSet>,
    copy_end: usize,
}

pub struct TokenProposal {
    bytes: Vec<BytePrediction>,
    features: FeatureSet,
    branching: BranchingClass,
    forced_token: Option<Token>,
}

impl TokenProposal {
    /// Predicts the bytes after `text`, which is restored afterwards.
    pub fn from_lookahead(
        ranker: &Ranker,
        sources: Sources,
        vocabulary: &Vocabulary,
        text: &mut Vec<u8>,
        mut cursor: Option<&mut dyn ByteCursor>,
        mut copy_end: usize,
    ) -> Self {
        let (start, trie) = (text.len(), vocabulary.trie());
        let mut proposal = Self {
            bytes: Vec::new(),
            features: FeatureSet::default(),
            branching: BranchingClass::Forced,
            forced_token: None,
        };
        let (mut node, mut extra_byte_count, mut prefix_probability) = (Some(trie.root()), 0, 1.0);
        while extra_byte_count < EXTRA_BYTE_COUNT
            && proposal.bytes.len() < MAX_LOOKAHEAD_BYTES
            && prefix_probability > MIN_PREFIX_PROBABILITY
        {
            let extractor = ByteFeatureExtractor::extract_features(sources, text, cursor.as_deref_mut(), &mut copy_end);
            if proposal.bytes.is_empty() {
                proposal.branching = extractor.branching;
            }
            let (byte, probability, features) =
                match (extractor.get_forced_byte(), ranker.get_top_candidate(&extractor.features)) {
                    (Some(byte), _) => (byte, 1.0, None),
                    (None, Some((byte, probability))) => (byte as u8, probability, Some(extractor.features)),
                    (None, None) => break,
                };
            if cursor.as_deref_mut().is_some_and(|cursor| !cursor.push(byte)) {
                break;
            }
            text.push(byte);
            proposal.bytes.push(BytePrediction { byte, probability, features, copy_end });
            prefix_probability *= probability;
            node = node.and_then(|node| trie.child_at_byte(node, byte));
            extra_byte_count += usize::from(node.is_none());
        }
        if let Some(cursor) = cursor {
            cursor.pop(proposal.bytes.len());
        }
        text.truncate(start);
        proposal
    }

    /// Extracts the features of the candidates for the token after `context`.
    pub fn add_token_features(
        &mut self,
        shared: &SharedDraftState,
        vocabulary: &Vocabulary,
        context: &[Token],
        mask: Option<&TokenSet>,
    ) {
        let is_allowed = |token: &Token| mask.is_none_or(|mask| mask.is_allowed(*token));
        let predicted_bytes: Vec<_> = self.bytes.iter().map(|prediction| prediction.byte).collect();
        let get_prefix_probability =
            |len: usize| self.bytes[..len].iter().map(|prediction| prediction.probability).product::<f32>();
        let is_free_text = predictions::is_free_text(mask);
        // Byte predictions cannot propose a control token.
        self.forced_token = mask.filter(|mask| !is_count_above(mask, 1)).and_then(|mask| mask.iter().next());
        self.features.add_feature(OTHER, FeatureKind::OtherToken, self.branching as usize);

        let bpe_token = shared.bpe.predict_first_token(vocabulary, &predicted_bytes).filter(is_allowed);
        if let Some(token) = bpe_token {
            let (len, constraint_class) =
                (vocabulary.get_text(token).len(), usize::from(is_free_text) + usize::from(mask.is_none()));
            self.features.add_feature(
                token,
                FeatureKind::BpeToken,
                14 * constraint_class + get_bucket_index(get_prefix_probability(len), &PROBABILITY_THRESHOLDS),
            );
            // If the next byte is mispredicted, the model may sample a longer token.
            let next = self.bytes.get(len).map_or(0.0, |prediction| prediction.probability);
            let extension_class =
                usize::from(vocabulary.trie().has_extensions(&predicted_bytes[..len])) * (1 + usize::from(len == 1));
            self.features.add_feature(
                token,
                FeatureKind::BpeTokenEnd,
                14 * (3 * usize::from(is_free_text) + extension_class)
                    + get_bucket_index(next, &PROBABILITY_THRESHOLDS),
            );
        }

        let mut retokenized = None;
        for (level, &order) in predictions::ORDERS.iter().enumerate().rev() {
            let Some(prediction) = shared.predictions.find_prediction(context, order, is_free_text) else { continue };
            let context_class = 2 * level + usize::from(is_free_text);
            for (rank, token) in prediction.tokens.into_iter().enumerate().filter(|(_, token)| is_allowed(token)) {
                self.features.add_feature(
                    token,
                    FeatureKind::Predicted,
                    (2 * context_class + rank) * 7
                        + get_bucket_index(prediction.probabilities[rank], &TOP_PROBABILITY_THRESHOLDS),
                );
                if rank == 0 {
                    let confidence =
                        4 * usize::from(prediction.is_verified) + get_bucket_index(prediction.repeat_count, &[1, 2, 5]);
                    self.features.add_feature(token, FeatureKind::PredictedConfidence, 8 * context_class + confidence);
                    let text = vocabulary.get_text(token);
                    retokenized = retokenized
                        .or((!text.is_empty() && predicted_bytes.starts_with(text) && bpe_token != Some(token))
                            .then_some(token));
                }
            }
        }
        // The same bytes, tokenized as the model tokenized them before.
        if let Some(token) = retokenized {
            self.features.add_feature(
                token,
                FeatureKind::PredictedTokenization,
                get_bucket_index(get_prefix_probability(vocabulary.get_text(token).len()), &PROBABILITY_THRESHOLDS),
            );
        }
    }

    pub fn add_draft_model_features(&mut self, ranked: &[(Token, f32)]) {
        self.features.add_feature(OTHER, FeatureKind::DraftModel, 0);
        for (rank, &(token, probability)) in ranked.iter().enumerate() {
            self.features.add_feature(
                token,
                FeatureKind::DraftModel,
                1 + 7 * rank + get_bucket_index(probability, &TOP_PROBABILITY_THRESHOLDS),
            );
        }
    }

    pub fn get_top_candidate(&self, ranker: &Ranker) -> Option<(Token, f32)> {
        self.forced_token.map(|token| (token, 1.0)).or_else(|| ranker.get_top_candidate(&self.features))
    }

    /// The byte predictions whose context was correct, given the sampled `text`.
    fn iter_verified_bytes<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = (&'a BytePrediction, u8)> {
        let correct_count =
            self.bytes.iter().zip(text).take_while(|(prediction, byte)| prediction.byte == **byte).count();
        self.bytes.iter().zip(text.iter().copied()).take(correct_count + 1)
    }

    /// The prompt offset at which the last copied span ends after `text`, if this proposal covers it.
    pub fn get_copy_end(&self, text: &[u8]) -> Option<usize> {
        self.iter_verified_bytes(text).last().map(|(prediction, _)| prediction.copy_end)
    }

    pub fn update_weights(&self, ranker: &mut Ranker, token: Token, text: &[u8]) {
        ranker.update_weights(&self.features, token);
        for (prediction, byte) in self.iter_verified_bytes(text) {
            prediction.features.iter().for_each(|features| ranker.update_weights(features, byte.into()));
        }
    }
}
