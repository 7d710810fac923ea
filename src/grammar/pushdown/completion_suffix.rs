//! The shortest suffix that completes the text from a state.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use super::analysis::get_min_length;
use super::automaton::{Automaton, StateId};
use super::program::Program;
use super::rules::Symbol;
use super::stacks::Item;
use crate::cancellation::is_cancelled;

const MAX_SUFFIX_BYTES: u64 = 1 << 20;

/// Dijkstra's algorithm down the stacks: from an item, the cost is that of finishing its alternative.
pub fn find_shortest_suffix(automaton: &Automaton, state: StateId) -> Option<Vec<u8>> {
    let program = &automaton.program;
    let mut queue: BinaryHeap<_> = automaton.get_items(state).iter().map(|&item| Reverse((0, item, None))).collect();
    let mut predecessors = FxHashMap::<Item, Option<Item>>::default();
    while let Some(Reverse((length, item, previous))) = queue.pop().filter(|_| !is_cancelled()) {
        if predecessors.contains_key(&item) {
            continue;
        }
        predecessors.insert(item, previous);
        if item.position == program.get_end_position() {
            let path = std::iter::successors(previous, |item| predecessors[item]);
            return Some(write_shortest_text(program, path.collect()));
        }
        let slot = program.get_slot(item.position);
        match slot.symbol {
            Some(symbol) => {
                let length = get_min_length(symbol, item.count, &program.shortest)?.saturating_add(length);
                queue.extend((length <= MAX_SUFFIX_BYTES).then_some(Reverse((length, item.next(), Some(item)))));
            }
            None => {
                let returns = automaton.stacks.iter_returns(item.stack, slot.owner);
                queue.extend(returns.map(|next| Reverse((length, next, Some(item)))));
            }
        }
    }
    None
}

/// Writes the shortest text for the symbol of each item, from the last item to the first.
fn write_shortest_text(program: &Program, mut pending: Vec<Item>) -> Vec<u8> {
    let mut text = Vec::new();
    while let Some(item) = pending.pop() {
        match program.get_slot(item.position).symbol {
            Some(Symbol::Bytes { low, high }) => text.push(choose_printable_byte(low, high)),
            Some(Symbol::Call { rule, min, .. }) if item.count < min => {
                pending.push(Item { count: item.count + 1, ..item });
                let shortest = program.shortest[rule as usize].expect("only rules that match a text are required");
                let start = program.get_alternatives(rule)[shortest.alternative];
                let end = (start..).find(|&position| program.get_slot(position).symbol.is_none()).unwrap_or(start);
                pending.extend((start..end).rev().map(|position| Item::at(position, item.stack)));
            }
            _ => {}
        }
    }
    text
}

/// Prefers a printable byte to a control character.
fn choose_printable_byte(low: u8, high: u8) -> u8 {
    b' '.clamp(low, high)
}
