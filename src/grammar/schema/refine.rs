//! The last steps before emission: closing objects, subtracting excluded branches, and partitioning keys into classes.

use std::collections::BTreeSet;

use super::disjunct::{Disjunct, Disjunction, Domain, ObjectDomain};
use super::expand::Expander;
use super::term::{FALSE, Id, Kind, Literal, TRUE, Term};
use super::validator::{Validity, validate_literal};
use crate::grammar::{GrammarError, check_cancellation};

/// The nesting depth to which an emptiness check descends.
const MAX_EMPTINESS_DEPTH: usize = 3;
/// The number of disjuncts into which one may split when the other branches of a `oneOf` are subtracted.
const MAX_SPLIT_COUNT: usize = 24;
const MAX_KEY_CLASS_COUNT: usize = 32;
/// The number of preceding disjuncts that are searched for a duplicate.
const DEDUPLICATION_WINDOW: usize = 64;

/// A set of unnamed keys, and the term for their values.
pub struct KeyClass {
    pub keys: Id,
    pub value: Id,
}

fn has_kind_of(literal: &str, domain: &Domain) -> bool {
    Kind::of(literal.as_bytes()[0]) == domain.get_kind()
}

impl Expander<'_> {
    /// Forbids the unconstrained keys of an object that declares its keys.
    fn close_object(&mut self, objects: &mut ObjectDomain) {
        let named = objects.declared.keys().chain(&objects.required).cloned().collect::<BTreeSet<_>>();
        if objects.declares_keys && objects.size.min <= named.len() as u64 {
            let mut constrained: Vec<_> =
                objects.rules.iter().filter(|rule| rule.1 != FALSE).map(|rule| rule.0).collect();
            constrained.push(self.terms.add(Term::Literals(named)));
            let constrained = self.terms.add(Term::Any(constrained));
            objects.rules.push((self.terms.not(constrained), FALSE));
        }
    }

    /// The values of a term, with all exclusions applied. Unless `extra_keys` is set, its objects are closed.
    pub fn refine(&mut self, id: Id, extra_keys: bool) -> Result<Disjunction, GrammarError> {
        let expanded = self.expand(id, true)?;
        let mut refined = Disjunction { literals: expanded.literals.clone(), disjuncts: Vec::new() };
        let mut candidates = Vec::new();
        for mut disjunct in expanded.disjuncts.iter().cloned() {
            if let (Domain::Object(objects), false) = (&mut disjunct.domain, extra_keys) {
                self.close_object(objects);
            }
            for split in self.subtract_branches(disjunct, &mut candidates)? {
                if !refined.disjuncts.iter().rev().take(DEDUPLICATION_WINDOW).any(|earlier| *earlier == split) {
                    refined.disjuncts.push(split);
                }
            }
        }
        self.add_work(candidates.len())?;
        for literal in candidates {
            check_cancellation()?;
            if validate_literal(self.terms, &literal, id) == Validity::Valid {
                refined.literals.push(literal);
            }
        }
        Ok(refined)
    }

    /// The disjunct minus its excluded branches. It is marked approximate where a subtraction is too expensive.
    /// Literals that may remain after the subtraction are appended to `candidates`.
    fn subtract_branches(
        &mut self,
        disjunct: Disjunct,
        candidates: &mut Vec<Literal>,
    ) -> Result<Vec<Disjunct>, GrammarError> {
        let (mut done, mut pending) = (Vec::new(), vec![disjunct]);
        let mut applied = 0;
        while let Some(mut disjunct) = pending.pop() {
            check_cancellation()?;
            let Some(branch) = disjunct.excluded.pop() else {
                done.push(disjunct);
                continue;
            };
            if self.is_over_soft_limit() {
                done.push(Disjunct { is_approximate: true, ..disjunct.domain.into() });
                continue;
            }
            if !self.overlaps(&disjunct.domain, branch)? {
                pending.push(disjunct);
                continue;
            }
            applied += 1;
            let limit = if applied > 8 * MAX_SPLIT_COUNT {
                0
            } else {
                MAX_SPLIT_COUNT.saturating_sub(done.len() + pending.len())
            };
            let complement = self.expand(branch, false)?;
            candidates
                .extend(complement.literals.iter().filter(|literal| has_kind_of(literal, &disjunct.domain)).cloned());
            match self.intersect_pairwise(std::slice::from_ref(&disjunct), &complement.disjuncts, limit)? {
                Some(splits) => pending.extend(splits),
                None => pending.push(Disjunct { is_approximate: true, ..disjunct }),
            }
        }
        Ok(done)
    }

    /// Conservative: false only if the intersection is empty.
    fn overlaps(&mut self, domain: &Domain, branch: Id) -> Result<bool, GrammarError> {
        let branch = self.expand(branch, true)?;
        if branch.literals.iter().any(|literal| has_kind_of(literal, domain)) {
            return Ok(true);
        }
        for other in branch.disjuncts.iter().filter(|other| other.domain.get_kind() == domain.get_kind()) {
            self.add_work(domain.get_weight() + other.domain.get_weight())?;
            if let Some(intersection) = domain.intersect(&other.domain, self.terms)
                && !self.is_empty(&intersection)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Conservative: true only if the domain is empty.
    pub fn is_empty(&mut self, domain: &Domain) -> Result<bool, GrammarError> {
        let outer = std::mem::replace(&mut self.is_checking_emptiness, true);
        let is_empty = self.is_empty_within(domain, MAX_EMPTINESS_DEPTH);
        self.is_checking_emptiness = outer;
        is_empty
    }

    fn is_empty_within(&mut self, domain: &Domain, depth: usize) -> Result<bool, GrammarError> {
        let required_values: Vec<_> = match domain {
            Domain::Number(numbers) => return Ok(self.lexemes.get_number(numbers)?.is_none()),
            Domain::String(strings) => return Ok(self.lexemes.get_string(strings, false)?.is_none()),
            Domain::Array(arrays) if arrays.size.is_empty() => return Ok(true),
            Domain::Object(objects) if objects.size.is_empty() => return Ok(true),
            Domain::Object(objects) if objects.size.is_exceeded_by(objects.required.len() as u64) => return Ok(true),
            _ if depth == 0 => return Ok(false),
            Domain::Array(arrays) => {
                let items = (0..=arrays.prefix.len()).take_while(|&index| (index as u64) < arrays.size.min);
                items.map(|index| arrays.get_item(index)).collect()
            }
            Domain::Object(objects) => objects
                .required
                .iter()
                .map(|key| self.get_member_value(objects, key))
                .collect::<Result<_, GrammarError>>()?,
        };
        for value in required_values {
            if self.is_term_empty(value, depth - 1)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_term_empty(&mut self, id: Id, depth: usize) -> Result<bool, GrammarError> {
        self.add_work(1)?;
        let disjunction = self.expand(id, true)?;
        if !disjunction.literals.is_empty() {
            return Ok(false);
        }
        for disjunct in &disjunction.disjuncts {
            if !self.is_empty_within(&disjunct.domain, depth)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The conjunction of the object's constraints on the value of `key`.
    pub fn get_member_value(&mut self, objects: &ObjectDomain, key: &Literal) -> Result<Id, GrammarError> {
        self.add_work(objects.rules.len())?;
        let own = objects.declared.get(key).into_iter().chain(objects.constrained.get(key)).copied();
        let matching_rules =
            objects.rules.iter().filter(|(keys, _)| validate_literal(self.terms, key, *keys) != Validity::Invalid);
        let parts: Vec<_> = own.chain(matching_rules.map(|&(_, value)| value)).collect();
        Ok(self.terms.all(parts))
    }

    /// Partitions the unnamed keys by the rules that apply to them. Also returns whether the classes are approximate.
    pub fn partition_keys(&mut self, objects: &ObjectDomain) -> Result<(Vec<KeyClass>, bool), GrammarError> {
        let named = self.terms.add(Term::Literals(objects.collect_keys().into_iter().collect()));
        let unnamed = [self.terms.add(Term::Kind(Kind::String)), self.terms.not(named)];
        let mut classes = vec![KeyClass { keys: self.terms.all(unnamed), value: TRUE }];
        let mut rules = objects.rules.clone();
        rules.sort_by_key(|&(_, value)| value != FALSE);
        let mut is_approximate = false;
        for (keys, value) in rules {
            if self.terms.resolve(value) == TRUE {
                continue;
            }
            let others = self.terms.not(keys);
            let mut split = Vec::new();
            for class in &classes {
                let inside = [self.terms.all([class.keys, keys]), self.terms.all([class.value, value])];
                for [keys, value] in [inside, [self.terms.all([class.keys, others]), class.value]] {
                    if self.terms.resolve(value) != FALSE && !self.is_term_empty(keys, 0)? {
                        split.push(KeyClass { keys, value });
                    }
                }
            }
            if split.len() > MAX_KEY_CLASS_COUNT {
                is_approximate = true;
            } else {
                classes = split;
            }
        }
        Ok((classes, is_approximate))
    }
}
