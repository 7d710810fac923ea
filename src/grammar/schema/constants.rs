//! The values of `const` and `enum`, as terms.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;
use serde_json::Value;

use super::big_integer::read_decimal;
use super::decimal::Divisor;
use super::quote::quote;
use super::term::{Assertion, Count, Id, KeyMap, Kind, Literal, Term, Terms};
use super::unevaluated::hide_annotations;

/// A term that exactly these values satisfy.
pub fn add_constants(terms: &mut Terms, values: &[Value]) -> Id {
    let mut scalars = BTreeSet::new();
    let mut options = Vec::new();
    for value in values {
        if let Some(number) = read_decimal(value) {
            scalars.insert(number.get_text().into());
            continue;
        }
        let mut add_constant = |value| add_constants(terms, std::slice::from_ref(value));
        let (kind, size, assertions) = match value {
            Value::Array(items) => {
                (Kind::Array, items.len(), vec![Assertion::Prefix(items.iter().map(add_constant).collect())])
            }
            Value::Object(members) => {
                let properties: KeyMap<_> =
                    members.iter().map(|(name, value)| (quote(name), add_constant(value))).collect();
                let names = properties.iter().map(|(name, _)| (name.clone(), ())).collect();
                (Kind::Object, members.len(), vec![Assertion::Properties(properties), Assertion::Required(names)])
            }
            _ => {
                scalars.insert(value.to_string().into());
                continue;
            }
        };
        let size = Assertion::Size(kind, Count { min: size as u64, max: Some(size as u64) });
        let parts = [Term::Kind(kind)].into_iter().chain(assertions.into_iter().chain([size]).map(Term::Assertion));
        let parts = parts.map(|part| terms.add(part)).collect();
        let conjunction = terms.add(Term::All(parts));
        options.push(hide_annotations(terms, conjunction));
    }
    options.push(terms.add(Term::Literals(scalars)));
    terms.add(Term::Any(options))
}

/// Adds `1.0` for the constant `1`, unless the term `id` mentions the integer type. Otherwise a model that starts
/// to write `1.0` under `enum: [1, 1.5]` would be forced to `1.5`.
pub fn add_fractional_encodings(terms: &Terms, id: Id, literals: &mut Vec<Literal>) {
    let encodings =
        literals.iter().filter(|literal| Kind::of(literal.as_bytes()[0]) == Kind::Number && !literal.contains('.'));
    let encodings: Vec<_> = encodings.map(|literal| Literal::from(format!("{literal}.0"))).collect();
    // The guard anticipates a duplicate item by its text, so a second encoding would lead it to dead ends.
    if !encodings.is_empty() && !terms.has_unique_items && !mentions_integer(terms, id) {
        literals.extend(encodings);
    }
}

fn mentions_integer(terms: &Terms, id: Id) -> bool {
    let (mut pending, mut visited) = (vec![id], FxHashSet::default());
    while let Some(id) = pending.pop() {
        match &**terms.get(id) {
            _ if !visited.insert(id) => {}
            Term::Assertion(Assertion::MultipleOf(Divisor::ONE)) => return true,
            Term::All(parts) | Term::Any(parts) | Term::One(parts) => pending.extend(parts),
            &Term::If { test, then, otherwise } => pending.extend([test, then, otherwise]),
            &Term::Not(inner) => pending.push(inner),
            &Term::Link(location) => pending.push(terms.locations[location].body),
            _ => {}
        }
    }
    false
}
