//! Rules for a bracketed, comma-separated list with a fixed order and counters: an array, or an ordered object.

use super::states::{CounterRanges, CounterValues, StateSymbols, get_saturation_value};
use crate::grammar::llguidance::{Rules, Symbol};

/// The limit on the product of the counter values and slots of one array or object.
const MAX_STATE_COUNT: u64 = 20_000;

pub struct Brackets {
    pub open: Symbol,
    pub comma: Symbol,
    pub close: Symbol,
    /// The closing bracket without leading whitespace, which the opening bracket consumed.
    pub close_empty: Symbol,
}

/// One alternative for an item or a member.
pub struct Entry {
    pub symbol: Symbol,
    /// One bit for each counter that it increments.
    pub match_bits: usize,
}

#[derive(PartialEq)]
pub enum Presence {
    Required,
    /// It may be omitted before a later slot.
    Optional,
    /// It may be omitted only together with all later slots.
    Trailing,
}

pub struct Sequence {
    pub slots: Vec<(Vec<Entry>, Presence)>,
    /// The entries that may repeat after the slots, and between trailing optional slots.
    pub tail: Vec<Entry>,
    pub ranges: CounterRanges,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct State {
    slot: usize,
    /// No more tail entries may precede this slot.
    is_tail_finished: bool,
    values: CounterValues,
}

/// Whether `ranges` over `slot_count` slots stay within `MAX_STATE_COUNT`.
pub fn is_within_state_limit(slot_count: usize, ranges: &CounterRanges) -> bool {
    let position_count = slot_count as u64 + 1;
    let state_count = ranges.count_states(if ranges.matches.is_empty() { position_count } else { u64::MAX });
    state_count <= 2 || state_count.saturating_mul(position_count) <= MAX_STATE_COUNT
}

impl Sequence {
    /// Emits one symbol per state, which derives the rest of the list.
    pub fn emit(&self, list_symbol: Symbol, brackets: &Brackets, rules: &mut Rules) {
        let mut states = StateSymbols::default();
        let first = states.get_symbol(State::default(), rules);
        rules.add(list_symbol, [brackets.open, first]);
        let optional = self.slots.iter().rev().take_while(|(_, presence)| *presence == Presence::Optional).count();
        let is_interleaved = !self.tail.is_empty() && get_saturation_value(self.ranges.size) <= self.slots.len() as u64;
        let tail_from = self.slots.len() - if is_interleaved { optional } else { 0 };
        while let Some((state, symbol)) = states.pending.pop() {
            let slot = self.slots.get(state.slot);
            let is_tail_allowed = state.slot >= tail_from && !state.is_tail_finished;
            let comma = (state.values.size > 0).then_some(brackets.comma);
            if slot.is_none_or(|(_, presence)| *presence == Presence::Trailing)
                && self.ranges.are_minimums_met(state.values)
            {
                rules.add(symbol, [if state.values.size > 0 { brackets.close } else { brackets.close_empty }]);
            }
            if is_tail_allowed && slot.is_none() && self.ranges.matches.is_empty() {
                if let Some(run) = self.emit_repeated_tail(state.values.size, brackets, rules) {
                    rules.add(symbol, comma.into_iter().chain(run).collect::<Vec<_>>());
                }
                continue;
            }
            let (entries, next, skip) = match slot {
                _ if is_tail_allowed => (&self.tail, state, slot.and(Some(State { is_tail_finished: true, ..state }))),
                Some((entries, presence)) => {
                    let skip = State { slot: state.slot + 1, ..state };
                    (
                        entries,
                        State { is_tail_finished: false, ..skip },
                        (*presence == Presence::Optional).then_some(skip),
                    )
                }
                None => continue,
            };
            if let Some(skip) = skip {
                let rest = states.get_symbol(skip, rules);
                rules.add(symbol, [rest]);
            }
            for entry in entries {
                if let Some(mut values) = self.ranges.increment(state.values, true, entry.match_bits) {
                    // The size never saturates at 0, because it determines whether a comma is needed.
                    values.size = values.size.max(1);
                    let rest = states.get_symbol(State { values, ..next }, rules);
                    rules.add(symbol, comma.into_iter().chain([entry.symbol, rest]).collect::<Vec<_>>());
                }
            }
        }
    }

    /// One or more tail entries and the closing bracket, without one state per size.
    fn emit_repeated_tail(&self, size: u64, brackets: &Brackets, rules: &mut Rules) -> Option<[Symbol; 3]> {
        if self.tail.is_empty() || self.ranges.size.is_exceeded_by(size + 1) || self.ranges.size.is_empty() {
            return None;
        }
        let entry = rules.add_symbol();
        self.tail.iter().for_each(|option| rules.add(entry, [option.symbol]));
        let next_entry = rules.add_sequence([brackets.comma, entry]);
        let repeated_entries = rules.add_repetition(
            next_entry,
            self.ranges.size.min.saturating_sub(size + 1),
            self.ranges.size.max.map(|max| max - size - 1),
        );
        Some([entry, repeated_entries, brackets.close])
    }
}
