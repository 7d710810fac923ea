//! Sets of parser stacks, interned in one graph.
//!
//! A stack id stands for every continuation of a rule. Equal sets get equal ids, whichever text led to them, so
//! states recur and their masks can be cached.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use super::budget::{LimitExceeded, StepBudget};
use super::program::{Position, Program};
use super::rules::{RuleId, Symbol, UNBOUNDED};

pub type StackId = u32;

/// Nothing follows.
pub const EMPTY: StackId = 0;

/// Within a stack, that stack itself. Left recursion is this loop.
pub const SELF_STACK: StackId = StackId::MAX;

/// One partial parse of the text so far.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Item {
    pub position: Position,
    pub stack: StackId,
    /// At a call, the completed repetitions. At a negated token, the state of UTF-8 decoding.
    pub count: u32,
}

impl Item {
    pub fn at(position: Position, stack: StackId) -> Self {
        Self { position, stack, count: 0 }
    }

    pub fn next(self) -> Self {
        Self::at(self.position + 1, self.stack)
    }
}

/// When `rule` ends, continue with `item`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Return {
    pub rule: RuleId,
    pub item: Item,
}

impl Return {
    fn resolve_self_stack(mut self, stack: StackId) -> Self {
        if self.item.stack == SELF_STACK {
            self.item.stack = stack;
        }
        self
    }
}

pub struct Stacks {
    /// Each is sorted.
    sets: IndexSet<Box<[Return]>, FxBuildHasher>,
    return_count: usize,
}

impl Default for Stacks {
    fn default() -> Self {
        Self { sets: IndexSet::from_iter([Box::default()]), return_count: 0 }
    }
}

impl Stacks {
    pub fn estimate_size_bytes(&self) -> usize {
        self.return_count * size_of::<Return>() + self.sets.len() * 64
    }

    /// The items that continue when `rule` ends on this stack.
    pub fn iter_returns(&self, stack: StackId, rule: RuleId) -> impl Iterator<Item = Item> {
        let set = &self.sets[stack as usize];
        let from_rule = &set[set.partition_point(|entry| entry.rule < rule)..];
        from_rule
            .iter()
            .take_while(move |entry| entry.rule == rule)
            .map(move |entry| entry.resolve_self_stack(stack).item)
    }

    /// The stack for these calls, in the simplest form that is found.
    pub fn push(
        &mut self,
        program: &Program,
        calls: &[Return],
        budget: &mut StepBudget,
    ) -> Result<StackId, LimitExceeded> {
        let mut returns = Vec::with_capacity(calls.len());
        for &Return { rule, item } in calls {
            let (before, slot) = (returns.len(), program.get_slot(item.position));
            // A tail call returns straight to its caller's caller, so right recursion does not deepen the stack.
            if slot.symbol.is_none() && !matches!(item.stack, SELF_STACK | EMPTY) {
                returns.extend(self.iter_returns(item.stack, slot.owner).map(|item| Return { rule, item }));
            } else {
                returns.push(Return { rule, item });
            }
            budget.consume_steps(returns.len() - before)?;
        }
        remove_subsumed_returns(program, &mut returns);
        if let Some(parent) = self.find_equivalent_parent(&returns) {
            return Ok(parent);
        }
        let merged = self.merge_parents(program, returns, budget)?;
        Ok(self.intern(merged))
    }

    /// Finds the parent that these returns only unroll once more, as after each operator of `e ::= e "+" e | n`.
    fn find_equivalent_parent(&self, returns: &[Return]) -> Option<StackId> {
        let (loops, others): (Vec<Return>, Vec<_>) = returns.iter().partition(|entry| entry.item.stack == SELF_STACK);
        let parent = others.iter().map(|entry| entry.item.stack).max()?;
        let set = &self.sets[parent as usize];
        let contains_entry = |entries: &[Return], entry: Return| entries.binary_search(&entry).is_ok();
        let same = set.len() == others.len()
            && set.iter().all(|entry| contains_entry(&others, entry.resolve_self_stack(parent)))
            && loops.iter().all(|&entry| contains_entry(set, entry));
        same.then_some(parent)
    }

    /// Merges returns that differ only in their stacks, so that ambiguity does not multiply items.
    fn merge_parents(
        &mut self,
        program: &Program,
        mut returns: Vec<Return>,
        budget: &mut StepBudget,
    ) -> Result<Vec<Return>, LimitExceeded> {
        let key = |entry: &Return| (entry.rule, entry.item.position, entry.item.count, entry.item.stack == SELF_STACK);
        returns.sort_unstable_by_key(key);
        let mut merged = Vec::new();
        for duplicates in returns.chunk_by(|one, other| key(one) == key(other)) {
            let mut entry = duplicates[0];
            if duplicates.len() > 1 {
                let rule = program.get_slot(entry.item.position).owner;
                let parents = duplicates.iter().flat_map(|entry| self.iter_returns(entry.item.stack, rule));
                let mut union: Vec<_> = parents.map(|item| Return { rule, item }).collect();
                budget.consume_steps(union.len())?;
                remove_subsumed_returns(program, &mut union);
                entry.item.stack = self.intern(union);
            }
            merged.push(entry);
        }
        merged.sort_unstable();
        Ok(merged)
    }

    fn intern(&mut self, returns: Vec<Return>) -> StackId {
        let length = returns.len();
        let (index, is_new) = self.sets.insert_full(returns.into());
        if is_new {
            self.return_count += length;
        }
        index as StackId
    }
}

/// Sorts the returns, and keeps one of any two that differ only in a count when it allows all that the other does.
fn remove_subsumed_returns(program: &Program, returns: &mut Vec<Return>) {
    returns.sort_unstable();
    returns.dedup_by(|higher, lower| {
        if (higher.rule, higher.item.next()) != (lower.rule, lower.item.next()) {
            return false;
        }
        match program.get_slot(lower.item.position).symbol {
            Some(Symbol::Call { max: UNBOUNDED, .. }) => {
                *lower = *higher;
                true
            }
            Some(Symbol::Call { min, .. }) => lower.item.count >= min || lower == higher,
            _ => true,
        }
    });
}
