//! Hashes terms by structure, so that equal subschemas at different locations can share their rules.

use std::hash::Hash;

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::Xxh3;

use super::term::{Assertion, Id, Term, Terms};

/// Below this depth a term is hashed by its id, which also ends a cycle.
const MAX_DEPTH: usize = 24;

#[derive(Default)]
pub struct StructuralHasher {
    hashes: FxHashMap<Id, u128>,
}

impl StructuralHasher {
    /// Terms with equal hashes are equivalent.
    pub fn hash_term(&mut self, terms: &Terms, id: Id) -> u128 {
        self.hash_at_depth(terms, id, 0)
    }

    fn hash_at_depth(&mut self, terms: &Terms, id: Id, depth: usize) -> u128 {
        let id = terms.resolve(id);
        if let Some(&hash) = self.hashes.get(&id) {
            return hash;
        }
        let (term, mut hasher) = (&**terms.get(id), Xxh3::new());
        let mut write = |label: &str, numbers: &[u64], children: &[Id]| {
            (label, numbers, children.len()).hash(&mut hasher);
            children.iter().for_each(|&child| self.hash_at_depth(terms, child, depth + 1).hash(&mut hasher));
        };
        match term {
            _ if depth == MAX_DEPTH => id.hash(&mut hasher),
            Term::All(parts) => write("all", &[], parts),
            Term::Any(options) => write("any", &[], options),
            Term::One(options) => write("one", &[], options),
            &Term::Not(inner) => write("not", &[], &[inner]),
            Term::Assertion(Assertion::Prefix(values)) => write("prefix", &[], values),
            &Term::Assertion(Assertion::Items { from, value }) => write("items", &[from as u64], &[value]),
            &Term::Assertion(Assertion::Members { keys, value }) => write("members", &[], &[keys, value]),
            Term::Assertion(Assertion::Properties(properties)) => {
                properties.iter().for_each(|(key, &value)| write(key, &[], &[value]));
            }
            _ => id.hash(&mut hasher),
        }
        *self.hashes.entry(id).insert_entry(hasher.digest128()).get()
    }
}
