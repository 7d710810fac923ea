//! Computes the text tokens that a state allows, by whole slices of the vocabulary where possible.

use rustc_hash::FxHashSet;

use super::automaton::{Automaton, DEAD, StateId};
use super::budget::LimitExceeded;
use super::program::Program;
use crate::vocab::{MAX_SLICED_LENGTH, TokenClass, TokenSet, Utf8State, Vocabulary};

/// Past this many states, proving that a class is allowed costs more than walking its tokens.
const MAX_CONTAINMENT_STATES: usize = 1024;

pub struct TextMaskComputer {
    /// One for each class of the vocabulary.
    class_automata: Vec<ClassAutomaton>,
}

impl TextMaskComputer {
    pub fn new(program: &Program) -> Self {
        Self { class_automata: TokenClass::ALL.iter().map(|class| ClassAutomaton::new(program, class)).collect() }
    }

    pub fn compute(
        &self,
        automaton: &mut Automaton,
        vocabulary: &Vocabulary,
        state: StateId,
    ) -> Result<TokenSet, LimitExceeded> {
        let mut mask = vocabulary.trie().alloc_token_set();
        let lengths =
            self.class_automata.iter().map(|class_automaton| class_automaton.find_max_allowed_length(automaton, state));
        let lengths = lengths.collect::<Result<Vec<_>, _>>()?;
        for slice in vocabulary.get_slices() {
            if slice.class.is_some_and(|class| slice.max_length <= lengths[class]) {
                mask.or(&slice.tokens);
            } else {
                slice.add_matching_tokens(state, &mut mask, |state, byte| {
                    automaton.get_next_state(state, byte).map(|next| Some(next).filter(|&next| next != DEAD))
                })?;
            }
        }
        Ok(mask)
    }
}

/// A class, reduced to one byte for each byte class of a program.
struct ClassAutomaton {
    leading_space: bool,
    /// By the state of UTF-8 decoding: the bytes that may follow, and the state after each.
    transitions: [Vec<(u8, Utf8State)>; Utf8State::ALL.len()],
}

impl ClassAutomaton {
    fn new(program: &Program, class: &TokenClass) -> Self {
        let transitions = Utf8State::ALL.map(|utf8| {
            let mut transitions: Vec<_> =
                (0..=u8::MAX).filter_map(|byte| Some((byte, class.step(utf8, byte)?))).collect();
            transitions.dedup_by_key(|&mut (byte, next)| (program.byte_classes[usize::from(byte)], next));
            transitions
        });
        Self { leading_space: class.leading_space, transitions }
    }

    /// A length up to which the state allows every text of the class.
    fn find_max_allowed_length(&self, automaton: &mut Automaton, mut state: StateId) -> Result<usize, LimitExceeded> {
        if self.leading_space {
            state = automaton.get_next_state(state, b' ')?;
        }
        let mut seen = FxHashSet::default();
        let mut level = vec![(state, Utf8State::Boundary)];
        for length in usize::from(self.leading_space)..MAX_SLICED_LENGTH {
            let mut next_level = Vec::new();
            for (state, utf8) in level {
                let mut previous = (state, utf8);
                for &(byte, next_utf8) in &self.transitions[utf8 as usize] {
                    let next = (automaton.get_next_state(state, byte)?, next_utf8);
                    if next.0 == DEAD || seen.len() > MAX_CONTAINMENT_STATES {
                        return Ok(if state == DEAD { 0 } else { length });
                    }
                    if next != std::mem::replace(&mut previous, next) && seen.insert(next) {
                        next_level.push(next);
                    }
                }
            }
            level = next_level;
        }
        Ok(MAX_SLICED_LENGTH)
    }
}
