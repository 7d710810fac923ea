//! Scores candidate bytes and tokens with an online multinomial logistic regression.
//!
//! A feature is a kind and a value, which select a weight. A candidate's logit is the sum of its features' weights,
//! and each sampled symbol updates the weights by one gradient step.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A byte or a token.
pub type Symbol = u32;
/// Represents all symbols that are not candidates.
pub const OTHER: Symbol = Symbol::MAX;

const VALUE_COUNT: usize = 128;
const LEARNING_RATE: f32 = 0.04;

/// The code that adds a feature defines the meaning of its value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FeatureKind {
    OtherByte,
    Allowed,
    Spacing,
    Indent,
    PromptLength,
    PromptAgreement,
    PromptByte,
    PromptWord,
    OutputLength,
    OutputAgreement,
    OutputSpan,
    QuoteAfterCopy,
    QuoteAfterText,
    PunctuationAfterCopy,
    DeclaredKey,
    OtherToken,
    BpeToken,
    BpeTokenEnd,
    Predicted,
    PredictedConfidence,
    PredictedTokenization,
    DraftModel,
}

const FEATURE_KIND_COUNT: usize = FeatureKind::DraftModel as usize + 1;

/// The index of the first threshold that exceeds `value`, or the number of thresholds.
pub fn get_bucket_index<T: PartialOrd>(value: T, thresholds: &[T]) -> usize {
    thresholds.partition_point(|threshold| *threshold <= value)
}

/// The features of all candidates at one position.
#[derive(Default, Clone)]
pub struct FeatureSet(Vec<(Symbol, FeatureKind, u8)>);

impl FeatureSet {
    pub fn add_feature(&mut self, symbol: impl Into<Symbol>, kind: FeatureKind, value: usize) {
        assert!(value < VALUE_COUNT);
        self.0.push((symbol.into(), kind, value as u8));
    }
}

pub struct Ranker {
    weights: Box<[[f32; VALUE_COUNT]; FEATURE_KIND_COUNT]>,
    /// The feature kinds in `weights.json`, in its order.
    kinds: Vec<FeatureKind>,
}

impl Default for Ranker {
    /// Starts from the weights that `examples/train_drafter.rs` wrote.
    fn default() -> Self {
        let rows: BTreeMap<FeatureKind, Vec<f32>> =
            serde_json::from_str(include_str!("weights.json")).expect("valid weights");
        let mut weights = Box::new([[0.0; VALUE_COUNT]; FEATURE_KIND_COUNT]);
        for (&kind, row) in &rows {
            weights[kind as usize][..row.len()].copy_from_slice(row);
        }
        Self { weights, kinds: rows.into_keys().collect() }
    }
}

impl Ranker {
    /// The most probable candidate, and its probability.
    pub fn get_top_candidate(&self, features: &FeatureSet) -> Option<(Symbol, f32)> {
        self.compute_probabilities(features)
            .into_iter()
            .filter(|&(symbol, _)| symbol != OTHER)
            .max_by(|a, b| a.1.total_cmp(&b.1))
    }

    pub fn update_weights(&mut self, features: &FeatureSet, actual: Symbol) {
        let probabilities = self.compute_probabilities(features);
        let actual = if probabilities.iter().any(|&(symbol, _)| symbol == actual) { actual } else { OTHER };
        for (symbol, probability) in probabilities {
            for &(_, kind, value) in features.0.iter().filter(|feature| feature.0 == symbol) {
                self.weights[kind as usize][usize::from(value)] +=
                    LEARNING_RATE * (f32::from(symbol == actual) - probability);
            }
        }
    }

    fn compute_probabilities(&self, features: &FeatureSet) -> Vec<(Symbol, f32)> {
        let mut scores = Vec::with_capacity(features.0.len() + 1);
        scores.push((OTHER, 0.0));
        for &(symbol, kind, value) in &features.0 {
            let weight = self.weights[kind as usize][usize::from(value)];
            match scores.iter_mut().find(|score| score.0 == symbol) {
                Some(score) => score.1 += weight,
                None => scores.push((symbol, weight)),
            }
        }
        let max_logit = scores.iter().fold(f32::MIN, |max_logit, score| max_logit.max(score.1));
        scores.iter_mut().for_each(|score| score.1 = (score.1 - max_logit).exp());
        let total: f32 = scores.iter().map(|score| score.1).sum();
        scores.iter_mut().for_each(|score| score.1 /= total);
        scores
    }

    /// The weights as `weights.json` holds them.
    pub fn get_weight_rows(&self) -> BTreeMap<FeatureKind, Vec<f32>> {
        let get_row = |kind: FeatureKind| {
            let weights = &self.weights[kind as usize];
            weights[..weights.iter().rposition(|&weight| weight != 0.0).map_or(0, |last| last + 1)].to_vec()
        };
        self.kinds.iter().map(|&kind| (kind, get_row(kind))).collect()
    }
}
