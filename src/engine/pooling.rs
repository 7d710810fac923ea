//! An embedding or a reranking, run one forward pass at a time so that completions continue in between.

use std::sync::atomic::AtomicBool;

use crate::backend::{BackendError, PooledChunk, PoolingModel, PoolingTask};
use crate::vocab::Token;

/// The bound that llama.cpp's tools scale to, just inside the range of a 16-bit integer.
const INT16_SCALE: f64 = 32_760.0;

pub struct PoolingRequest {
    task: PoolingTask,
    /// `embd_normalize`: negative is none, 0 scales to 16-bit integers, and any other is the order of a unit norm.
    norm_order: i32,
    inputs: Vec<Vec<Token>>,
    /// The first input that is not yet pooled, and its first token that is not.
    input_index: usize,
    token_index: usize,
    /// The sum of that input's chunks so far.
    pooled: Vec<f32>,
    /// The concatenated vectors of the finished inputs.
    results: Vec<f32>,
}

impl PoolingRequest {
    pub fn new(task: PoolingTask, inputs: Vec<Vec<Token>>, norm_order: i32) -> Self {
        Self { task, norm_order, inputs, input_index: 0, token_index: 0, pooled: Vec::new(), results: Vec::new() }
    }

    /// Runs at most one forward pass. Returns the results once every input is pooled.
    pub fn advance(
        &mut self,
        model: &mut dyn PoolingModel,
        interrupt: &AtomicBool,
    ) -> Result<Option<Vec<f32>>, BackendError> {
        if (self.input_index, self.token_index) == (0, 0) {
            model.validate_inputs(self.task, &self.inputs)?;
        }
        let chunks = match &self.inputs[self.input_index..] {
            [] => Vec::new(),
            inputs => model.pool_batch(inputs, self.token_index, interrupt)?,
        };
        for PooledChunk { token_count, vector } in chunks {
            self.pooled.resize(vector.len(), 0.0);
            self.pooled.iter_mut().zip(vector).for_each(|(sum, value)| *sum += value);
            self.token_index += token_count;
            if self.token_index == self.inputs[self.input_index].len() {
                self.results.extend(normalize_vector(std::mem::take(&mut self.pooled), self.norm_order));
                (self.input_index, self.token_index) = (self.input_index + 1, 0);
            }
        }
        Ok((self.input_index == self.inputs.len()).then(|| std::mem::take(&mut self.results)))
    }
}

fn normalize_vector(vector: Vec<f32>, order: i32) -> Vec<f32> {
    let magnitudes = vector.iter().map(|value| f64::from(value.abs()));
    let norm = match order {
        ..0 => 1.0,
        0 => magnitudes.fold(0.0, f64::max) / INT16_SCALE,
        _ => magnitudes.map(|magnitude| magnitude.powi(order)).sum::<f64>().powf(f64::from(order).recip()),
    };
    vector.into_iter().map(|value| if norm > 0.0 { (f64::from(value) / norm) as f32 } else { 0.0 }).collect()
}
