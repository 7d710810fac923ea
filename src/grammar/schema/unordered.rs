//! Rules for an object in which some keys may come in any order.
//!
//! A tracked key has a flag in the parameter of the object's rules, so that n keys need n rules and not 2^n.
//! The rules allow an untracked key any number of times, and the guard rejects a duplicate.

use rustc_hash::FxHashMap;

use super::sequence::Brackets;
use super::states::{CounterRanges, CounterValues, StateSymbols};
use crate::grammar::llguidance::{FlagAction, Rules, Symbol};

/// How many tracked keys with several alternatives are also part of the state. Each doubles the number of states.
pub const MAX_STATE_KEY_COUNT: usize = 4;

/// One alternative for a member.
#[derive(Clone, Copy)]
pub struct Member {
    pub key: Symbol,
    pub value: Symbol,
    /// One bit for each counter that it increments.
    pub match_bits: usize,
    pub is_required: bool,
}

#[derive(Default)]
pub struct UnorderedObject {
    /// The alternatives for each required key that keeps its declared order.
    pub ordered: Vec<Vec<Member>>,
    /// The alternatives for each tracked key. The required keys come first.
    pub tracked: Vec<Vec<Member>>,
    pub tracked_required_count: usize,
    pub untracked: Vec<Member>,
    /// The size counts only optional members, so that they cannot displace a required one.
    pub ranges: CounterRanges,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct State {
    ordered_count: usize,
    has_members: bool,
    values: CounterValues,
    /// Copies the flags of the keys whose value decides a match, while a counter is below its minimum. Productivity
    /// ignores flags, so the last key that can match could otherwise take a value that does not, and reach a dead end.
    used_key_bits: u8,
}

/// The union of the untracked members that have the same effect on the state.
struct MemberClass {
    symbol: Symbol,
    representative: Member,
}

impl UnorderedObject {
    /// Returns the symbol of the text after the opening brace.
    pub fn emit(&self, brackets: &Brackets, colon: Symbol, rules: &mut Rules) -> Symbol {
        let classes = self.emit_classes(colon, rules);
        let mut state_keys = (0..MAX_STATE_KEY_COUNT).map(|index| 1 << index);
        let key_bits: Vec<u8> = self
            .tracked
            .iter()
            .map(|members| if members.len() > 1 { state_keys.next().unwrap_or(0) } else { 0 })
            .collect();
        let mut loops = FxHashMap::default();
        let mut states = StateSymbols::default();
        let start = states.get_symbol(State::default(), rules);
        while let Some((state, symbol)) = states.pending.pop() {
            // A member that leaves the state unchanged repeats in a left-recursive loop: right recursion is quadratic.
            let is_loop = |state: State, class: &MemberClass| self.advance(state, &class.representative) == Some(state);
            let mut add_transition = |rules: &mut Rules, member: &[Symbol], next: State, action| {
                let repeated: Vec<_> =
                    classes.iter().filter(|class| is_loop(next, class)).map(|class| class.symbol).collect();
                let repetition = (!repeated.is_empty()).then(|| {
                    *loops.entry(repeated).or_insert_with_key(|repeated| emit_loop(repeated, brackets.comma, rules))
                });
                let mut parts = Vec::from_iter(state.has_members.then_some(brackets.comma));
                parts.extend(member.iter().copied().chain(repetition).chain([states.get_symbol(next, rules)]));
                rules.add_parametric(symbol, parts, action);
            };
            for member in self.ordered.get(state.ordered_count).into_iter().flatten() {
                if let Some(next) = self.advance(State { ordered_count: state.ordered_count + 1, ..state }, member) {
                    add_transition(rules, &[member.key, colon, member.value], next, FlagAction::Keep);
                }
            }
            for (index, (members, &bit)) in self.tracked.iter().zip(&key_bits).enumerate() {
                for member in members.iter().filter(|_| state.used_key_bits & bit == 0) {
                    if let Some(next) =
                        self.advance(State { used_key_bits: state.used_key_bits | bit, ..state }, member)
                    {
                        let action = FlagAction::TestAndSet(index as u8);
                        add_transition(rules, &[member.key, colon, member.value], next, action);
                    }
                }
            }
            for class in &classes {
                if let Some(next) = self.advance(state, &class.representative).filter(|&next| next != state) {
                    add_transition(rules, &[class.symbol], next, FlagAction::Keep);
                }
            }
            if state.ordered_count == self.ordered.len() && self.ranges.are_minimums_met(state.values) {
                let close = if state.has_members { brackets.close } else { brackets.close_empty };
                rules.add_parametric(symbol, [close], FlagAction::RequireFirst(self.tracked_required_count as u8));
            }
        }
        start
    }

    /// Returns `None` if the member exceeds a maximum.
    fn advance(&self, state: State, member: &Member) -> Option<State> {
        let values = self.ranges.increment(state.values, !member.is_required, member.match_bits)?;
        let used_key_bits = if self.ranges.are_minimums_met(values) { 0 } else { state.used_key_bits };
        Some(State { has_members: true, values, used_key_bits, ..state })
    }

    fn emit_classes(&self, colon: Symbol, rules: &mut Rules) -> Vec<MemberClass> {
        let mut classes: Vec<MemberClass> = Vec::new();
        for &member in &self.untracked {
            let get_effect = |member: Member| (member.match_bits, member.is_required);
            let index = classes.iter().position(|class| get_effect(class.representative) == get_effect(member));
            let index = index.unwrap_or_else(|| {
                classes.push(MemberClass { symbol: rules.add_symbol(), representative: member });
                classes.len() - 1
            });
            rules.add(classes[index].symbol, [member.key, colon, member.value]);
        }
        classes
    }
}

/// Any number of `members`, each after a comma.
fn emit_loop(members: &[Symbol], comma: Symbol, rules: &mut Rules) -> Symbol {
    let symbol = rules.add_symbol();
    rules.add(symbol, []);
    members.iter().for_each(|&member| rules.add(symbol, [symbol, comma, member]));
    symbol
}
