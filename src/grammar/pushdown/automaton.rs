//! The parser as a DFA that is built on demand. A state is an interned set of items; a cached transition is one lookup.

use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::budget::{LimitExceeded, MAX_TABLE_BYTES, StepBudget};
use super::closure::compute_closure;
use super::program::Program;
use super::rules::Symbol;
use super::stacks::{EMPTY, Item, Stacks};

pub type StateId = u32;

/// The state with no items. From every other state the text can be completed.
pub const DEAD: StateId = 0;

const UNKNOWN: StateId = StateId::MAX;

pub struct Automaton {
    pub program: Arc<Program>,
    pub stacks: Stacks,
    pub budget: StepBudget,
    states: IndexSet<Box<[Item]>, FxBuildHasher>,
    /// Many bytes advance the same items, and share one closure.
    states_by_kernel: FxHashMap<Box<[Item]>, StateId>,
    /// One row per state, one column per byte class.
    transitions: Vec<StateId>,
    column_count: usize,
    byte_classes: [u8; 256],
    item_count: usize,
}

impl Automaton {
    pub fn new(program: Arc<Program>) -> Self {
        Self {
            stacks: Stacks::default(),
            budget: StepBudget::default(),
            states: IndexSet::from_iter([Box::default()]),
            states_by_kernel: FxHashMap::default(),
            transitions: vec![DEAD; program.count_byte_classes()],
            column_count: program.count_byte_classes(),
            byte_classes: program.byte_classes,
            item_count: 0,
            program,
        }
    }

    pub fn estimate_size_bytes(&self) -> usize {
        let tables =
            self.transitions.len() * size_of::<StateId>() + (self.states.len() + self.states_by_kernel.len()) * 64;
        tables + self.item_count * size_of::<Item>() + self.stacks.estimate_size_bytes()
    }

    pub fn get_start_state(&mut self) -> Result<StateId, LimitExceeded> {
        self.intern_state(vec![Item::at(self.program.start, EMPTY)])
    }

    /// The state in which the text can only end.
    pub fn get_final_state(&mut self) -> Result<StateId, LimitExceeded> {
        self.intern_state(vec![Item::at(self.program.get_end_position(), EMPTY)])
    }

    pub fn get_items(&self, state: StateId) -> &[Item] {
        &self.states[state as usize]
    }

    pub fn is_complete(&self, state: StateId) -> bool {
        self.get_items(state).binary_search(&Item::at(self.program.get_end_position(), EMPTY)).is_ok()
    }

    #[inline]
    pub fn get_next_state(&mut self, state: StateId, byte: u8) -> Result<StateId, LimitExceeded> {
        let cell = state as usize * self.column_count + usize::from(self.byte_classes[usize::from(byte)]);
        if self.transitions[cell] == UNKNOWN {
            self.transitions[cell] = self.compute_transition(state, byte)?;
        }
        Ok(self.transitions[cell])
    }

    #[cold]
    fn compute_transition(&mut self, state: StateId, byte: u8) -> Result<StateId, LimitExceeded> {
        self.budget.consume_steps(self.get_items(state).len())?;
        let matches_byte = |item: &&Item| matches!(self.program.get_slot(item.position).symbol, Some(Symbol::Bytes { low, high }) if (low..=high).contains(&byte));
        self.intern_state(self.get_items(state).iter().filter(matches_byte).map(|item| item.next()).collect())
    }

    pub fn intern_state(&mut self, kernel: Vec<Item>) -> Result<StateId, LimitExceeded> {
        if kernel.is_empty() {
            return Ok(DEAD);
        }
        if let Some(&state) = self.states_by_kernel.get(&kernel[..]) {
            return Ok(state);
        }
        if self.estimate_size_bytes() > MAX_TABLE_BYTES {
            return Err(LimitExceeded::Memory);
        }
        let items = compute_closure(&self.program, &mut self.stacks, &kernel, &mut self.budget)?;
        let (index, is_new) = self.states.insert_full(items.into());
        if is_new {
            self.item_count += self.states[index].len();
            self.transitions.resize(self.states.len() * self.column_count, UNKNOWN);
        }
        self.item_count += kernel.len();
        self.states_by_kernel.insert(kernel.into(), index as StateId);
        Ok(index as StateId)
    }
}
