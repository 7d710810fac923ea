//! Finds the keys that only a condition, such as `if` or `dependentRequired`, makes required.
//!
//! They may come anywhere, like other optional keys. Otherwise writing a later key first would rule out their branch.

use rustc_hash::FxHashSet;

use super::disjunct::{Disjunct, Domain, ObjectDomain};
use super::term::{Id, Literal, Terms};

/// The key declarations that are optional in some disjunct of a value.
pub struct OptionalDeclarations(FxHashSet<(Literal, Option<Id>)>);

impl OptionalDeclarations {
    pub fn new(terms: &Terms, disjuncts: &[Disjunct]) -> Self {
        let mut declarations = FxHashSet::default();
        for disjunct in disjuncts.iter().filter(|_| disjuncts.len() > 1) {
            let Domain::Object(object) = &disjunct.domain else { continue };
            for name in
                object.declared.keys().chain(object.constrained.keys()).filter(|&name| !object.required.contains(name))
            {
                declarations.extend(Self::iter_declarations(terms, object, name));
            }
        }
        Self(declarations)
    }

    pub fn contains(&self, terms: &Terms, object: &ObjectDomain, name: &Literal) -> bool {
        Self::iter_declarations(terms, object, name).any(|declaration| self.0.contains(&declaration))
    }

    /// The key with each subschema that declares it, so that equal names in unrelated branches stay distinct.
    fn iter_declarations<'a>(
        terms: &'a Terms,
        object: &'a ObjectDomain,
        name: &'a Literal,
    ) -> impl Iterator<Item = (Literal, Option<Id>)> {
        let value = object.declared.get(name);
        let subschemas = value.into_iter().flat_map(|value| terms.get_conjuncts(value)).copied().map(Some);
        subschemas.chain(value.is_none().then_some(None)).map(|subschema| (name.clone(), subschema))
    }
}
