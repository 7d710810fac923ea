//! The containment graph of a schema's values. It gives the guard's scope, key hints and error pointers.

use rustc_hash::{FxHashMap, FxHashSet};

use super::guard::ValidationScope;
use super::key_hints::{DeclaredKeys, KeyHints};
use super::term::{Id, Literal, Terms};

#[derive(Default)]
pub struct ValueGraph {
    /// For each value, its containers, each with the key if that is constant.
    containers: FxHashMap<Id, Vec<(Id, Option<Literal>)>>,
    /// For each value, its required items and member values.
    required_children: FxHashMap<Id, Vec<Id>>,
    approximated: FxHashSet<Id>,
    key_orders: FxHashMap<Id, Vec<DeclaredKeys>>,
}

impl ValueGraph {
    pub fn add_child(&mut self, container: Id, key: Option<&Literal>, value: Id) {
        self.containers.entry(value).or_default().push((container, key.cloned()));
    }

    pub fn add_required(&mut self, container: Id, values: impl IntoIterator<Item = Id>) {
        self.required_children.entry(container).or_default().extend(values);
    }

    /// Records that the value's rules over-approximate the schema.
    pub fn mark_approximate(&mut self, value: Id) {
        self.approximated.insert(value);
    }

    /// Records the declared order of an object whose rules do not enforce it.
    pub fn add_key_order(&mut self, value: Id, keys: DeclaredKeys) {
        self.key_orders.entry(value).or_default().push(keys);
    }

    /// Returns `None` if the rules enforce every declared order.
    pub fn build_key_hints(&mut self, root: Id) -> Option<KeyHints> {
        if self.key_orders.is_empty() {
            return None;
        }
        let mut children = FxHashMap::<_, Vec<Id>>::default();
        for (&value, containers) in &self.containers {
            containers.iter().for_each(|container| children.entry(container.clone()).or_default().push(value));
        }
        children.values_mut().for_each(Vec::dedup);
        Some(KeyHints { root, children, orders: std::mem::take(&mut self.key_orders) })
    }

    /// Finds the nearest constant key above each approximated value.
    pub fn into_scope(mut self, root: Id) -> ValidationScope {
        if self.approximated.is_empty() {
            return ValidationScope::Nothing;
        }
        let mut pending: Vec<_> = self.approximated.into_iter().collect();
        let mut keys = FxHashSet::default();
        while let Some(value) = pending.pop() {
            if value == root {
                return ValidationScope::Everything;
            }
            for (container, key) in self.containers.remove(&value).unwrap_or_default() {
                match key {
                    Some(key) => _ = keys.insert(key),
                    None => pending.push(container),
                }
            }
        }
        ValidationScope::Under(keys)
    }

    /// The pointer of the innermost required value for which `is_empty` is true.
    pub fn find_unsatisfiable_pointer(mut self, terms: &Terms, root: Id, is_empty: impl Fn(Id) -> bool) -> &str {
        let (mut value, mut pointer) = (root, "");
        while let Some(required_children) = self.required_children.remove(&terms.resolve(value)) {
            let Some(child) = required_children.into_iter().find(|&child| is_empty(terms.resolve(child))) else {
                break;
            };
            (value, pointer) = (child, terms.get_pointer(child).unwrap_or(pointer));
        }
        pointer
    }
}
