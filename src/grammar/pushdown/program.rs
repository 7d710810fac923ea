//! The rules in their final form: one flat array, in which every path leads to an end.

use super::analysis::{
    ShortestDerivation, find_left_call_components, find_shortest_derivations, get_min_sequence_length,
};
use super::rules::{RuleId, Rules, Sequence, Symbol, TokenElement};
use crate::grammar::memory::ALLOCATION_OVERHEAD_BYTES;
use crate::grammar::{GrammarError, check_cancellation};

/// An index into the flat array: a dotted rule.
pub type Position = u32;

#[derive(Clone, Copy)]
pub struct Slot {
    /// `None` ends an alternative.
    pub symbol: Option<Symbol>,
    pub owner: RuleId,
}

pub struct Program {
    slots: Vec<Slot>,
    /// Where each rule's alternatives begin.
    alternatives: Vec<Vec<Position>>,
    components: Vec<u32>,
    pub shortest: Vec<Option<ShortestDerivation>>,
    pub tokens: Vec<TokenElement>,
    /// Before the call of the start rule.
    pub start: Position,
    /// Bytes that no rule distinguishes share a class. Classes are numbered in the order of their bytes.
    pub byte_classes: [u8; 256],
}

impl Program {
    pub fn new(mut rules: Rules, start_rule: &str) -> Result<Self, GrammarError> {
        let (start_rule, location) = rules.find_start_rule(start_rule)?;
        let top = rules.add_rule(vec![vec![Symbol::call(start_rule)]]) as usize;
        rules.factor_prefixes()?;
        simplify_rules(&mut rules.bodies)?;
        if rules.bodies[top].is_empty() {
            return Err(
                location.create_error("it matches no text; give each recursive rule a non-recursive alternative")
            );
        }

        let mut slots = Vec::new();
        let mut alternatives = vec![Vec::new(); rules.bodies.len()];
        for (owner, body) in (0..).zip(&rules.bodies) {
            check_cancellation()?;
            for sequence in body {
                alternatives[owner as usize].push(slots.len() as Position);
                slots.extend(sequence.iter().copied().map(Some).chain([None]).map(|symbol| Slot { symbol, owner }));
            }
        }
        Ok(Self {
            start: alternatives[top][0],
            byte_classes: compute_byte_classes(&slots),
            components: find_left_call_components(&rules.bodies)?,
            shortest: find_shortest_derivations(&rules.bodies)?,
            tokens: rules.tokens,
            slots,
            alternatives,
        })
    }

    pub fn estimate_size_bytes(&self) -> usize {
        // Most rules have few alternatives, so their positions fit in an allocation of the minimum size.
        let rule_bytes = size_of::<(Vec<Position>, u32, Option<ShortestDerivation>)>() + 2 * ALLOCATION_OVERHEAD_BYTES;
        size_of::<Self>()
            + self.slots.capacity() * size_of::<Slot>()
            + self.alternatives.len() * rule_bytes
            + self.tokens.capacity() * size_of::<TokenElement>()
    }

    /// After the call of the start rule: the text is complete here.
    pub fn get_end_position(&self) -> Position {
        self.start + 1
    }

    pub fn get_slot(&self, position: Position) -> Slot {
        self.slots[position as usize]
    }

    pub fn get_alternatives(&self, rule: RuleId) -> &[Position] {
        &self.alternatives[rule as usize]
    }

    pub fn get_component(&self, rule: RuleId) -> u32 {
        self.components[rule as usize]
    }

    pub fn count_byte_classes(&self) -> usize {
        usize::from(self.byte_classes[255]) + 1
    }
}

/// Removes unproductive alternatives, so that no mask leads to a dead end.
/// Makes each call of a nullable rule optional, so that empty matches need no tracking.
fn simplify_rules(bodies: &mut [Vec<Sequence>]) -> Result<(), GrammarError> {
    let shortest = find_shortest_derivations(bodies)?;
    for body in bodies {
        check_cancellation()?;
        body.retain(|sequence| get_min_sequence_length(sequence, &shortest).is_some());
        for symbol in body.iter_mut().flatten() {
            if let Symbol::Call { rule, min, .. } = symbol
                && shortest[*rule as usize].is_some_and(|text| text.length == 0)
            {
                *min = 0;
            }
        }
    }
    Ok(())
}

fn compute_byte_classes(slots: &[Slot]) -> [u8; 256] {
    let mut is_class_start = [false; 257];
    for slot in slots {
        if let Some(Symbol::Bytes { low, high }) = slot.symbol {
            is_class_start[usize::from(low)] = true;
            is_class_start[usize::from(high) + 1] = true;
        }
    }
    let mut classes = [0; 256];
    for byte in 1..256 {
        classes[byte] = classes[byte - 1] + u8::from(is_class_start[byte]);
    }
    classes
}
