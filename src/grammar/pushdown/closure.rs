//! Follows calls and returns until every item expects input: Earley's predict and complete steps.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::budget::{LimitExceeded, StepBudget};
use super::program::Program;
use super::rules::{Symbol, UNBOUNDED};
use super::stacks::{Item, Return, SELF_STACK, StackId, Stacks};

/// From here up, a stack id is provisional: it names the nth stack of this closure, whose calls are not all known.
const PROVISIONAL: StackId = 1 << 31;

/// The sorted items that `kernel` lead to, each at a byte range, a token or the end of the text.
pub fn compute_closure(
    program: &Program,
    stacks: &mut Stacks,
    kernel: &[Item],
    budget: &mut StepBudget,
) -> Result<Vec<Item>, LimitExceeded> {
    let mut closure = Closure {
        program,
        stacks,
        budget,
        pending: kernel.to_vec(),
        seen: FxHashSet::default(),
        calls: BTreeMap::new(),
        resolved_stacks: Vec::new(),
        scannable_items: Vec::new(),
    };
    closure.process_pending_items()?;
    while let Some(&component) = closure.calls.keys().next() {
        closure.predict_component(component)?;
    }
    let mut items: Vec<_> =
        closure.scannable_items.iter().map(|&item| closure.resolve_provisional_stack(item)).collect();
    items.sort_unstable();
    items.dedup();
    Ok(items)
}

struct Closure<'a> {
    program: &'a Program,
    stacks: &'a mut Stacks,
    budget: &'a mut StepBudget,
    pending: Vec<Item>,
    seen: FxHashSet<Item>,
    /// By the component of the callee. Once earlier components are predicted, no outside call can be added to one.
    calls: BTreeMap<u32, Vec<Return>>,
    /// The final id for each provisional one.
    resolved_stacks: Vec<StackId>,
    scannable_items: Vec<Item>,
}

impl Closure<'_> {
    fn process_pending_items(&mut self) -> Result<(), LimitExceeded> {
        while let Some(item) = self.pending.pop() {
            self.budget.consume_steps(1)?;
            if !self.seen.insert(item) {
                continue;
            }
            let slot = self.program.get_slot(item.position);
            match slot.symbol {
                Some(Symbol::Call { rule, min, max }) => {
                    if item.count >= min {
                        self.pending.push(item.next());
                    }
                    if item.count < max {
                        let call = Return { rule, item: increment_count(item, min, max) };
                        self.calls.entry(self.program.get_component(rule)).or_default().push(call);
                    }
                }
                // The rule matched no text, and its caller has already skipped it.
                None if item.stack >= PROVISIONAL => {}
                None if item.position != self.program.get_end_position() => {
                    self.pending.extend(self.stacks.iter_returns(item.stack, slot.owner));
                }
                _ => self.scannable_items.push(item),
            }
        }
        Ok(())
    }

    /// Predicts the called rules of one component, all on one new stack.
    fn predict_component(&mut self, component: u32) -> Result<(), LimitExceeded> {
        let stack = PROVISIONAL + self.resolved_stacks.len() as StackId;
        let mut calls = Vec::new();
        while let Some(mut new_calls) = self.calls.remove(&component) {
            new_calls.sort_unstable();
            for same_rule in new_calls.chunk_by(|one, other| one.rule == other.rule) {
                let starts = self.program.get_alternatives(same_rule[0].rule);
                self.pending.extend(starts.iter().map(|&position| Item::at(position, stack)));
            }
            calls.append(&mut new_calls);
            self.process_pending_items()?;
        }
        for call in &mut calls {
            call.item = self.resolve_provisional_stack(call.item);
        }
        self.resolved_stacks.push(self.stacks.push(self.program, &calls, self.budget)?);
        Ok(())
    }

    fn resolve_provisional_stack(&self, mut item: Item) -> Item {
        if let Some(index) = item.stack.checked_sub(PROVISIONAL) {
            item.stack = self.resolved_stacks.get(index as usize).copied().unwrap_or(SELF_STACK);
        }
        item
    }
}

/// The item after one more repetition. Equivalent counts are normalized, so that states repeat.
fn increment_count(item: Item, min: u32, max: u32) -> Item {
    match item.count.saturating_add(1) {
        count if max == UNBOUNDED => Item { count: count.min(min), ..item },
        count if count == max => item.next(),
        count => Item { count, ..item },
    }
}
