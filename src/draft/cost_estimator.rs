//! Fits a cost table to the observed latencies of forward passes.
//!
//! Processors differ too much for one formula, so the table is a roofline model times a correction that is piecewise
//! linear in the logarithm of the token count. A Kalman filter separates that correction from the machine's speed,
//! which varies within seconds.

use std::array;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{CostTable, Roofline};

/// The token counts between which the correction is linear.
const KNOTS: [f32; 7] = [1.0, 2.0, 3.0, 4.0, 8.0, 16.0, 64.0];
/// The logarithm of the seconds per unit of cost, and then the correction's increase over each interval.
type State = [f32; KNOTS.len()];

/// Variances of natural logarithms. Those of drift are per forward pass.
const INITIAL_CORRECTION_VARIANCE: f32 = 0.04;
const CORRECTION_DRIFT_VARIANCE: f32 = 2e-5;
const SPEED_DRIFT_VARIANCE: f32 = 3e-3;
const LATENCY_VARIANCE: f32 = 0.015;
/// In standard deviations. A larger error is a page fault or a descheduled thread, and counts for less.
const OUTLIER_THRESHOLD: f32 = 1.5;
/// The range of one more token's cost. The upper bound keeps certain tokens drafted, and so batches measured.
const TOKEN_COST_RANGE: [f32; 2] = [0.01, 0.9];
const MISS_RATE_LEARNING_RATE: f32 = 0.1;

/// A non-adaptive table is not modified.
pub struct CostEstimator {
    table: Arc<CostTable>,
    state: State,
    covariance: [State; KNOTS.len()],
}

impl CostEstimator {
    pub fn new(table: CostTable) -> Self {
        let mut covariance = [State::default(); KNOTS.len()];
        for (index, row) in covariance.iter_mut().enumerate() {
            // The speed is unknown until the first pass.
            row[index] = if index == 0 { 100.0 } else { INITIAL_CORRECTION_VARIANCE };
        }
        Self { table: Arc::new(table), state: State::default(), covariance }
    }

    pub fn get_table(&self) -> &Arc<CostTable> {
        &self.table
    }

    pub fn record_forward(&mut self, token_count: usize, expert_ratio: f32, latency: Duration) {
        let Some(mut model) = self.table.adaptive_model.filter(|_| !latency.is_zero()) else { return };
        if token_count > 1 {
            // Real routers repeat their choices more often than the uniform one that the table starts from.
            let error = (expert_ratio / model.experts.predict_ratio(token_count)).ln();
            model.experts.miss_rate =
                (model.experts.miss_rate + MISS_RATE_LEARNING_RATE * error / token_count as f32).clamp(0.0, 1.0);
        }
        let log_ratio = (latency.as_secs_f32() / model.get_cost(token_count, expert_ratio)).ln();
        self.update_state(&get_coefficients(token_count), log_ratio);
        self.update_table(model);
    }

    /// One step of the filter, where `observation` measures the dot product of `coefficients` and the state.
    fn update_state(&mut self, coefficients: &State, observation: f32) {
        for (index, row) in self.covariance.iter_mut().enumerate() {
            row[index] += if index == 0 { SPEED_DRIFT_VARIANCE } else { CORRECTION_DRIFT_VARIANCE };
        }
        let cross_covariance = self.covariance.map(|row| dot(&row, coefficients));
        let error = observation - dot(&self.state, coefficients);
        let variance = dot(&cross_covariance, coefficients) + LATENCY_VARIANCE;
        let variance = variance.max((error / OUTLIER_THRESHOLD).powi(2));
        for (index, row) in self.covariance.iter_mut().enumerate() {
            let gain = cross_covariance[index] / variance;
            self.state[index] += gain * error;
            row.iter_mut().zip(cross_covariance).for_each(|(element, other)| *element -= gain * other);
        }
    }

    fn update_table(&mut self, model: Roofline) {
        let [min_increase, max_increase] = TOKEN_COST_RANGE.map(|bound| bound * model.predict_cost(1));
        let mut previous_cost = 0.0;
        let mut table = CostTable::from_fn(|token_count| {
            let correction = dot(&self.state, &get_coefficients(token_count)) - self.state[0];
            let mut cost = model.predict_cost(token_count) * correction.exp();
            if token_count > 1 {
                cost = cost.clamp(previous_cost + min_increase, previous_cost + max_increase);
            }
            previous_cost = cost;
            cost
        });
        table.adaptive_model = Some(model);
        self.table = Arc::new(table);
    }
}

/// How much each element of the state contributes to the logarithm of the latency of `token_count` tokens.
fn get_coefficients(token_count: usize) -> State {
    array::from_fn(|index| match index {
        0 => 1.0,
        _ => {
            let (start, end) = (KNOTS[index - 1], KNOTS[index]);
            match token_count as f32 {
                count if count >= end => 1.0,
                count => (count / start).max(1.0).log(end / start),
            }
        }
    })
}

fn dot(left: &State, right: &State) -> f32 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}
