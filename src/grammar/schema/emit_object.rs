//! Emits the rules of an object, in the key order that the options select.

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::disjunct::{Domain, MatchCounter, ObjectDomain};
use super::emit::{Cost, Emitter, add_terminal, build_literal_regex};
use super::optional_keys::OptionalDeclarations;
use super::options::KeyOrder;
use super::refine::KeyClass;
use super::sequence::{self, Entry, Presence, Sequence};
use super::structure::StructuralHasher;
use super::term::{Count, FALSE, Id, Literal};
use super::unordered::{Member, UnorderedObject};
use super::validator::{Validity, validate_literal};
use crate::grammar::GrammarError;
use crate::grammar::llguidance::{MAX_FLAG_COUNT, Symbol};

/// The limit on states times tracked keys in one unordered object. Past it, the guard takes over.
const MAX_TRANSITION_COUNT: u64 = 20_000;
/// The limit on the combinations of counter values in one unordered object.
const MAX_COUNTER_STATE_COUNT: u64 = 128;
/// Each such key is a lexeme and up to three grammar symbols, and adding lexemes takes quadratic time.
const MAX_ORDERED_KEY_COUNT: usize = 20_000;

struct NamedKey {
    name: Literal,
    value: Id,
    is_required: bool,
    /// Whether it keeps its declared position relative to the other ordered keys.
    is_ordered: bool,
}

impl Emitter<'_> {
    pub(super) fn emit_object(
        &mut self,
        object: &ObjectDomain,
        optional: &OptionalDeclarations,
        symbol: Symbol,
    ) -> Result<(), GrammarError> {
        let mut keys = Vec::new();
        for name in object.collect_keys() {
            let (value, is_required) =
                (self.expander.get_member_value(object, &name)?, object.required.contains(&name));
            self.graph.add_required(self.current, is_required.then_some(value));
            if is_required || self.expander.terms.resolve(value) != FALSE {
                let is_ordered = match self.options.key_order {
                    KeyOrder::Required => is_required && !optional.contains(self.expander.terms, object, &name),
                    key_order => key_order == KeyOrder::Declared,
                };
                keys.push(NamedKey { name, value, is_required, is_ordered });
            }
        }
        let ordered_count = keys.iter().filter(|key| key.is_ordered).count();
        if ordered_count > MAX_ORDERED_KEY_COUNT {
            let problem = format!(
                "an object has {ordered_count} keys in a fixed order, limit={MAX_ORDERED_KEY_COUNT}; set key_order='any'"
            );
            return Err(GrammarError::TooComplex { problem });
        }
        let mut classes = Vec::new();
        if !object.size.is_exceeded_by(object.required.len() as u64 + 1) {
            let is_approximate;
            (classes, is_approximate) = self.expander.partition_keys(object)?;
            self.mark_approximate(is_approximate);
        }
        let has_one_order = self.options.key_order == KeyOrder::Declared
            || keys.is_empty()
            || (classes.is_empty() && (keys.len() == 1 || keys.iter().all(|key| key.is_ordered)));
        if has_one_order {
            return self.emit_ordered_object(object, &keys, &classes, symbol);
        }
        self.graph.add_key_order(self.current, keys.iter().map(|key| (key.name.clone(), key.is_required)).collect());
        self.emit_unordered_object(object, &keys, &classes, symbol)
    }

    fn emit_ordered_object(
        &mut self,
        object: &ObjectDomain,
        keys: &[NamedKey],
        classes: &[KeyClass],
        symbol: Symbol,
    ) -> Result<(), GrammarError> {
        let (ranges, counters) = self.select_counters(object.size, &object.counters, |ranges| {
            sequence::is_within_state_limit(keys.len(), ranges)
        });
        let mut slots = Vec::new();
        for key in keys {
            let members = self.emit_named_members(key, counters)?;
            slots.push((
                self.emit_entries(&members),
                if key.is_required { Presence::Required } else { Presence::Optional },
            ));
        }
        let tail = self.emit_unnamed_members(classes, counters)?;
        let tail = self.emit_entries(&tail);
        Sequence { slots, tail, ranges }.emit(symbol, &self.object_brackets, &mut self.rules);
        Ok(())
    }

    fn emit_unordered_object(
        &mut self,
        object: &ObjectDomain,
        keys: &[NamedKey],
        classes: &[KeyClass],
        symbol: Symbol,
    ) -> Result<(), GrammarError> {
        let (required, optional): (Vec<_>, Vec<_>) = keys.iter().partition(|key| key.is_required);
        let max_optional_count = classes.is_empty().then_some(optional.len() as u64);
        let Some(size) = get_optional_size(object.size, required.len() as u64, max_optional_count) else {
            return Ok(());
        };
        let (ordered, required): (Vec<&NamedKey>, Vec<_>) = required.into_iter().partition(|key| key.is_ordered);
        let count_transitions = |key_count: usize| (ordered.len() as u64 + 1) * (key_count as u64 + 1);
        let tracks_optional = required.len() + optional.len() <= MAX_FLAG_COUNT
            && count_transitions(required.len() + optional.len()) <= MAX_TRANSITION_COUNT;
        let (tracked_required, untracked_required) = required.split_at(required.len().min(MAX_FLAG_COUNT));
        let (tracked_optional, untracked_optional) =
            optional.split_at(if tracks_optional { optional.len() } else { 0 });
        self.mark_approximate(!untracked_required.is_empty());

        let transition_count = count_transitions(tracked_required.len() + tracked_optional.len());
        let (ranges, counters) = self.select_counters(size, &object.counters, |ranges| {
            let state_count = ranges.count_states(u64::MAX);
            state_count == 1
                || (state_count <= MAX_COUNTER_STATE_COUNT && state_count * transition_count <= MAX_TRANSITION_COUNT)
        });
        let mut unordered =
            UnorderedObject { tracked_required_count: tracked_required.len(), ranges, ..Default::default() };
        for key in &ordered {
            unordered.ordered.push(self.emit_named_members(key, counters)?);
        }
        for key in tracked_required.iter().chain(tracked_optional) {
            unordered.tracked.push(self.emit_named_members(key, counters)?);
        }
        unordered.untracked =
            self.emit_grouped_members(untracked_required.iter().chain(untracked_optional).copied(), counters)?;
        let unnamed = self.emit_unnamed_members(classes, counters)?;
        let has_required = self.emit_value_precondition(required.len(), &required);
        let has_optional = self.emit_size_precondition(size.min, &optional, &unnamed);
        unordered.untracked.extend(unnamed);
        let start = unordered.emit(&self.object_brackets, self.colon, &mut self.rules);
        self.rules.add(symbol, [has_required, has_optional, self.object_brackets.open, start]);
        Ok(())
    }

    /// Holds if at least `min_count` of `keys` have a valid value.
    fn emit_value_precondition(&mut self, min_count: usize, keys: &[&NamedKey]) -> Symbol {
        let keys = if min_count == 0 { &[] } else { keys };
        let values: Vec<_> = keys.iter().map(|key| self.get_child_symbol(key.value, Some(&key.name))).collect();
        self.rules.add_precondition(min_count, values)
    }

    /// Holds if there can be `min_count` optional members.
    fn emit_size_precondition(&mut self, min_count: u64, keys: &[&NamedKey], unnamed: &[Member]) -> Symbol {
        let mut options = vec![self.emit_value_precondition(min_count.try_into().unwrap_or(usize::MAX), keys)];
        options.extend(unnamed.iter().map(|member| self.rules.add_precondition(2, [member.key, member.value])));
        self.rules.add_precondition(1, options)
    }

    fn emit_entries(&mut self, members: &[Member]) -> Vec<Entry> {
        let emit_entry = |member: &Member| Entry {
            symbol: self.rules.add_sequence([member.key, self.colon, member.value]),
            match_bits: member.match_bits,
        };
        members.iter().map(emit_entry).collect()
    }

    /// The value symbols of `key`, by the counters that they increment.
    fn split_value(&mut self, key: &NamedKey, counters: &[MatchCounter]) -> Vec<(usize, Symbol)> {
        let options = self.split_by_matches(key.value, counters, |terms, counter| {
            validate_literal(terms, &key.name, counter.keys) == Validity::Valid
        });
        // An object's counters have no maximum, so of two options with the same value, the one with more matches suffices.
        let is_dominated = |&(bits, value): &(usize, Id)| {
            options.iter().any(|&(other_bits, other)| other == value && other_bits != bits && other_bits & bits == bits)
        };
        let options = options.iter().filter(|option| !is_dominated(option));
        options.map(|&(match_bits, value)| (match_bits, self.get_child_symbol(value, Some(&key.name)))).collect()
    }

    fn emit_key(&mut self, names: &[Literal], is_required: bool) -> Result<Symbol, GrammarError> {
        add_terminal(
            &mut self.rules,
            build_literal_regex(names),
            if is_required { Cost::Required } else { Cost::Optional },
        )
    }

    fn emit_named_members(&mut self, key: &NamedKey, counters: &[MatchCounter]) -> Result<Vec<Member>, GrammarError> {
        let (is_required, options) = (key.is_required, self.split_value(key, counters));
        let key = self.emit_key(std::slice::from_ref(&key.name), is_required)?;
        Ok(options.into_iter().map(|(match_bits, value)| Member { key, value, match_bits, is_required }).collect())
    }

    /// Keys with equal schemas share a lexeme, because a parser step is quadratic in the number of alternatives.
    fn emit_grouped_members<'k>(
        &mut self,
        keys: impl Iterator<Item = &'k NamedKey>,
        counters: &[MatchCounter],
    ) -> Result<Vec<Member>, GrammarError> {
        let mut groups = IndexMap::<_, Vec<Literal>, FxBuildHasher>::default();
        let (mut hasher, mut values) = (StructuralHasher::default(), FxHashMap::default());
        for key in keys {
            self.checks.has_untracked_keys = true;
            self.checks.has_finite_keys = true;
            let value = *values.entry(hasher.hash_term(self.expander.terms, key.value)).or_insert(key.value);
            for (match_bits, value) in self.split_value(&NamedKey { name: key.name.clone(), value, ..*key }, counters) {
                groups.entry((value, match_bits, key.is_required)).or_default().push(key.name.clone());
            }
        }
        let emit_member = |((value, match_bits, is_required), names): (_, Vec<_>)| {
            Ok(Member { key: self.emit_key(&names, is_required)?, value, match_bits, is_required })
        };
        groups.into_iter().map(emit_member).collect()
    }

    fn emit_unnamed_members(
        &mut self,
        classes: &[KeyClass],
        counters: &[MatchCounter],
    ) -> Result<Vec<Member>, GrammarError> {
        let mut members = Vec::new();
        for class in classes {
            for (match_bits, value) in self.split_by_matches(class.value, counters, |_, _| true) {
                let matched = counters.iter().enumerate().filter(|(index, _)| match_bits >> index & 1 == 1);
                let keys =
                    self.expander.terms.all([class.keys].into_iter().chain(matched.map(|(_, counter)| counter.keys)));
                let (key, value) = (self.emit_unnamed_key(keys)?, self.get_child_symbol(value, None));
                members.push(Member { key, value, match_bits, is_required: false });
            }
        }
        Ok(members)
    }

    fn emit_unnamed_key(&mut self, keys: Id) -> Result<Symbol, GrammarError> {
        let (symbol, keys) = (self.rules.add_symbol(), self.expander.refine(keys, true)?);
        self.checks.has_untracked_keys = true;
        self.checks.has_finite_keys |= !keys.literals.is_empty();
        self.emit_literals(&keys.literals, symbol, Cost::Object)?;
        for disjunct in &keys.disjuncts {
            self.mark_approximate(disjunct.is_approximate);
            self.checks.has_finite_keys |=
                !matches!(&disjunct.domain, Domain::String(strings) if strings.is_unbounded());
            self.emit_scalars(&disjunct.domain, symbol, true)?;
        }
        Ok(symbol)
    }
}

/// The range for the number of optional members, or `None` if it is empty. A maximum that cannot be exceeded is dropped.
fn get_optional_size(size: Count, required_count: u64, available_count: Option<u64>) -> Option<Count> {
    if size.is_empty() || size.is_exceeded_by(required_count) {
        return None;
    }
    let max = size.max.map(|max| max - required_count).filter(|&max| available_count.is_none_or(|count| max < count));
    Some(Count { min: size.min.saturating_sub(required_count), max })
}
