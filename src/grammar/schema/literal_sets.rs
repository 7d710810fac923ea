//! Merges the options of an `anyOf` or a `oneOf` that are finite sets of scalars into one set.
//!
//! Otherwise each of n constants would be validated against n options.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::term::{Id, Literal, Term, Terms};
use super::validator::{Validity, validate_literal};
use crate::grammar::{GrammarError, check_cancellation};

/// A union with fewer options is cheap as it is.
const MIN_OPTION_COUNT: usize = 8;
const MAX_DEPTH: usize = 32;
/// Past this many copied literals, the remaining options are not merged.
const MAX_WORK: usize = 4_000_000;

pub fn merge_literal_options(terms: &mut Terms) -> Result<(), GrammarError> {
    let mut merger = Merger { terms, literals: FxHashMap::default(), work: 0 };
    // Subschemas are numbered breadth first, so a nested union is merged before the union around it.
    for location in (0..merger.terms.locations.len()).rev() {
        let body = merger.terms.locations[location].body;
        merger.terms.locations[location].body = match &*merger.terms.get(body).clone() {
            Term::All(parts) => {
                let parts = parts.iter().map(|&part| merger.merge_options(part)).collect::<Result<_, _>>()?;
                merger.terms.add(Term::All(parts))
            }
            _ => merger.merge_options(body)?,
        };
    }
    Ok(())
}

struct Merger<'a> {
    terms: &'a mut Terms,
    literals: FxHashMap<Id, Option<Rc<[Literal]>>>,
    work: usize,
}

impl Merger<'_> {
    /// Returns an equivalent term.
    fn merge_options(&mut self, id: Id) -> Result<Id, GrammarError> {
        let term = self.terms.get(id).clone();
        let options = match &*term {
            Term::Any(options) | Term::One(options) if options.len() >= MIN_OPTION_COUNT => options,
            _ => return Ok(id),
        };
        let (mut occurrence_counts, mut remaining) = (BTreeMap::<Literal, usize>::new(), Vec::new());
        for &option in options {
            check_cancellation()?;
            match self.get_literals(option, 0) {
                Some(literals) => {
                    literals.iter().for_each(|literal| *occurrence_counts.entry(literal.clone()).or_default() += 1)
                }
                None => remaining.push(option),
            }
        }
        if remaining.len() == options.len() {
            return Ok(id);
        }
        remaining.push(self.terms.add(Term::Literals(occurrence_counts.keys().cloned().collect())));
        if matches!(*term, Term::Any(_)) {
            return Ok(self.terms.add(Term::Any(remaining)));
        }
        let mut parts = vec![self.terms.add(Term::One(remaining))];
        let repeated: BTreeSet<_> =
            occurrence_counts.into_iter().filter(|(_, count)| *count > 1).map(|(literal, _)| literal).collect();
        if !repeated.is_empty() {
            let repeated = self.terms.add(Term::Literals(repeated));
            parts.push(self.terms.not(repeated));
        }
        Ok(self.terms.add(Term::All(parts)))
    }

    /// The values of the term, if they are known to be a finite set of scalars.
    fn get_literals(&mut self, id: Id, depth: usize) -> Option<Rc<[Literal]>> {
        let id = self.terms.resolve(id);
        if depth > MAX_DEPTH || self.work > MAX_WORK {
            return None;
        }
        if !self.literals.contains_key(&id) {
            // The placeholder ends a cycle.
            self.literals.insert(id, None);
            let literals = self.compute_literals(id, depth);
            self.literals.insert(id, literals);
        }
        self.literals[&id].clone().inspect(|literals| self.work += literals.len())
    }

    fn compute_literals(&mut self, id: Id, depth: usize) -> Option<Rc<[Literal]>> {
        match &*self.terms.get(id).clone() {
            Term::Literals(literals) => Some(literals.iter().cloned().collect()),
            Term::All(parts) => {
                let candidates = parts.iter().find_map(|&part| self.get_literals(part, depth + 1))?;
                let filter_literal = |literal: &Literal| match validate_literal(self.terms, literal, id) {
                    Validity::Valid => Some(Some(literal.clone())),
                    Validity::Invalid => Some(None),
                    Validity::Unknown => None,
                };
                candidates
                    .iter()
                    .map(filter_literal)
                    .collect::<Option<Vec<_>>>()
                    .map(|valid| valid.into_iter().flatten().collect())
            }
            _ => None,
        }
    }
}
