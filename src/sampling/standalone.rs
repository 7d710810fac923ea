//! A sampler chain that owns its token history, for callers that supply their own logits.

use super::{Sampler, SamplingError};
use crate::vocab::Token;

pub struct StandaloneSampler {
    chain: Sampler,
    history: Vec<Token>,
    /// A copy, so that the caller's logits are not modified.
    logits: Vec<f32>,
}

impl StandaloneSampler {
    pub fn new(chain: Sampler) -> Self {
        Self { chain, history: Vec::new(), logits: Vec::new() }
    }

    /// Appends tokens that were not sampled here, such as prompt tokens, to the history.
    pub fn accept(&mut self, tokens: &[Token]) {
        self.history.extend(tokens);
    }

    pub fn sample(&mut self, logits: &[f32], negative_logits: Option<&[f32]>) -> Result<Token, SamplingError> {
        logits.clone_into(&mut self.logits);
        negative_logits.into_iter().for_each(|negative| self.chain.apply_guidance(&mut self.logits, negative));
        self.chain.sample(&mut self.logits, None, &self.history).inspect(|&token| self.history.push(token))
    }
}
