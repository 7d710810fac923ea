//! Static analysis of rules. Chains of rules can be long, so nothing here recurses.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::rules::{RuleId, Sequence, Symbol};
use crate::grammar::graph::find_strong_components;
use crate::grammar::{GrammarError, check_cancellation};

/// A token element cannot be written as bytes, so it counts as longer than any text.
const TOKEN_ELEMENT_LENGTH: u64 = 1 << 40;

/// The length of a rule's shortest text, and the alternative that derives it.
#[derive(Clone, Copy)]
pub struct ShortestDerivation {
    pub length: u64,
    pub alternative: usize,
}

/// The length of the shortest text for a symbol, of which `done_count` repetitions have been matched.
pub fn get_min_length(symbol: Symbol, done_count: u32, shortest: &[Option<ShortestDerivation>]) -> Option<u64> {
    match symbol {
        Symbol::Bytes { .. } => Some(1),
        Symbol::Token(_) => Some(TOKEN_ELEMENT_LENGTH),
        Symbol::Call { min, .. } if min <= done_count => Some(0),
        Symbol::Call { rule, min, .. } => {
            Some(shortest[rule as usize]?.length.saturating_mul((min - done_count).into()))
        }
    }
}

pub fn get_min_sequence_length(sequence: &[Symbol], shortest: &[Option<ShortestDerivation>]) -> Option<u64> {
    sequence.iter().try_fold(0u64, |sum, &symbol| Some(sum.saturating_add(get_min_length(symbol, 0, shortest)?)))
}

/// Knuth's generalization of Dijkstra's algorithm. A rule that matches no text gets `None`.
pub fn find_shortest_derivations(bodies: &[Vec<Sequence>]) -> Result<Vec<Option<ShortestDerivation>>, GrammarError> {
    let mut shortest = vec![None; bodies.len()];
    let mut alternatives = Vec::new();
    let mut unresolved_call_counts = Vec::new();
    let mut callers = vec![Vec::new(); bodies.len()];
    let mut queue = BinaryHeap::new();
    for (rule, body) in bodies.iter().enumerate() {
        for (alternative, sequence) in body.iter().enumerate() {
            check_cancellation()?;
            let mut call_count = 0;
            for symbol in sequence {
                if let Symbol::Call { rule: callee, min: 1.., .. } = *symbol {
                    callers[callee as usize].push(alternatives.len());
                    call_count += 1;
                }
            }
            alternatives.push((rule, alternative));
            unresolved_call_counts.push(call_count);
            queue.extend(
                get_min_sequence_length(sequence, &shortest).map(|length| Reverse((length, rule, alternative))),
            );
        }
    }
    while let Some(Reverse((length, rule, alternative))) = queue.pop() {
        check_cancellation()?;
        if shortest[rule].is_some() {
            continue;
        }
        shortest[rule] = Some(ShortestDerivation { length, alternative });
        for &caller in &callers[rule] {
            unresolved_call_counts[caller] -= 1;
            if unresolved_call_counts[caller] == 0 {
                let (rule, alternative) = alternatives[caller];
                let length = get_min_sequence_length(&bodies[rule][alternative], &shortest);
                queue.extend(length.map(|length| Reverse((length, rule, alternative))));
            }
        }
    }
    Ok(shortest)
}

/// Each rule's component in the graph of left calls. Mutually left-recursive rules share one;
/// otherwise a rule's component comes before those of the rules that it can begin with.
pub fn find_left_call_components(bodies: &[Vec<Sequence>]) -> Result<Vec<u32>, GrammarError> {
    let list_callees = |body: &Vec<Sequence>| {
        body.iter().flat_map(|sequence| iter_left_calls(sequence)).map(|callee| callee as usize).collect()
    };
    let components = find_strong_components(bodies.iter().map(list_callees).collect())?;
    Ok(components.into_iter().map(|component| component as u32).collect())
}

fn iter_left_calls(sequence: &[Symbol]) -> impl Iterator<Item = RuleId> {
    let optional = sequence.iter().take_while(|symbol| matches!(symbol, Symbol::Call { min: 0, .. })).count();
    sequence.iter().take(optional + 1).filter_map(|symbol| match *symbol {
        Symbol::Call { rule, .. } => Some(rule),
        _ => None,
    })
}
