//! The finite state that the rules of one array or object track: its size, and its match counters.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::term::Count;
use crate::grammar::llguidance::{Rules, Symbol};

pub const MAX_COUNTER_COUNT: usize = 3;

/// The ranges that the counter values must be in at the closing bracket.
#[derive(Default)]
pub struct CounterRanges {
    pub size: Count,
    pub matches: Vec<Count>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct CounterValues {
    pub size: u64,
    matches: [u64; MAX_COUNTER_COUNT],
}

/// The value at which a counter saturates.
pub fn get_saturation_value(range: Count) -> u64 {
    range.max.unwrap_or(range.min)
}

fn increment_value(range: Count, value: u64) -> Option<u64> {
    (!range.is_exceeded_by(value + 1)).then(|| get_saturation_value(range).min(value + 1))
}

impl CounterRanges {
    /// The number of combinations of values, where the size saturates at `max_size` at the latest.
    pub fn count_states(&self, max_size: u64) -> u64 {
        let size = get_saturation_value(self.size).min(max_size);
        let maximums = self.matches.iter().map(|&range| get_saturation_value(range)).chain([size]);
        maximums.fold(1, |count, maximum| count.saturating_mul(maximum.saturating_add(1)))
    }

    pub fn are_minimums_met(&self, values: CounterValues) -> bool {
        values.size >= self.size.min && self.matches.iter().zip(values.matches).all(|(range, value)| value >= range.min)
    }

    /// Increments the counters that `match_bits` selects. Returns `None` if one exceeds its maximum.
    pub fn increment(
        &self,
        mut values: CounterValues,
        increments_size: bool,
        match_bits: usize,
    ) -> Option<CounterValues> {
        if increments_size {
            values.size = increment_value(self.size, values.size)?;
        }
        for (index, &range) in self.matches.iter().enumerate().filter(|(index, _)| match_bits >> index & 1 == 1) {
            values.matches[index] = increment_value(range, values.matches[index])?;
        }
        Some(values)
    }
}

/// One symbol per reachable state, and a worklist of the states that have no rules yet.
#[derive(Default)]
pub struct StateSymbols<State> {
    symbols: FxHashMap<State, Symbol>,
    pub pending: Vec<(State, Symbol)>,
}

impl<State: Copy + Eq + Hash> StateSymbols<State> {
    pub fn get_symbol(&mut self, state: State, rules: &mut Rules) -> Symbol {
        *self.symbols.entry(state).or_insert_with(|| {
            let symbol = rules.add_symbol();
            self.pending.push((state, symbol));
            symbol
        })
    }
}
