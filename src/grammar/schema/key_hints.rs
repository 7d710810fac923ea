//! Predicts the next key of an object whose key order is free, so that drafts follow the declared order.

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::document::{Document, Node};
use super::term::{Id, Literal};
use crate::grammar::memory::ALLOCATION_OVERHEAD_BYTES;
use crate::grammar::{ByteCursor, KeyHint};

/// Bounds the cost of one hint.
const MAX_CANDIDATE_COUNT: usize = 256;

/// An object's keys in declared order, each with whether it is required.
pub type DeclaredKeys = IndexMap<Literal, bool, FxBuildHasher>;

pub struct KeyHints {
    pub root: Id,
    /// The values inside a container, by their key if that is constant.
    pub children: FxHashMap<(Id, Option<Literal>), Vec<Id>>,
    /// One entry for each unordered object among the disjuncts of a value.
    pub orders: FxHashMap<Id, Vec<DeclaredKeys>>,
}

impl KeyHints {
    /// Selects the unused key that `grammar` allows and that is declared soonest after the previous key.
    fn find_hint(&self, document: &Document, grammar: &mut dyn ByteCursor) -> Option<KeyHint> {
        let key = document.get_open_node().filter(|&node| document.is_key(node))?;
        let (object, prefix) = (document.get_parent(key)?, document.get_text(key));
        let previous = document.get_previous_sibling(key).and_then(|value| document.get_key(value));
        let previous = previous.map(|key| document.get_literal(key));
        let values = self.find_values(document, object);
        let orders: Vec<_> = (values.iter().filter_map(|value| self.orders.get(value)).flatten())
            .take(MAX_CANDIDATE_COUNT)
            .map(|keys| (keys, previous.as_deref().and_then(|key| keys.get_index_of(key)).map_or(0, |index| index + 1)))
            .collect();
        let candidates = (0..orders.iter().map(|(keys, _)| keys.len()).max()?).flat_map(|distance| {
            orders.iter().filter_map(move |&(keys, start)| keys.get_index((start + distance) % keys.len()))
        });
        candidates.take(MAX_CANDIDATE_COUNT).find_map(|(name, &is_required)| {
            let suffix = name.as_bytes().strip_prefix(prefix).filter(|_| !document.has_key(object, name))?;
            let pushed_count = suffix.iter().take_while(|&&byte| grammar.push(byte)).count();
            grammar.pop(pushed_count);
            (pushed_count == suffix.len()).then_some(KeyHint { byte: *suffix.first()?, is_required })
        })
    }

    /// The terms that `node` may be an instance of, given the keys on its path.
    fn find_values(&self, document: &Document, node: Node) -> Vec<Id> {
        let path: Vec<_> = document.iter_ancestors(node).collect();
        let mut values = vec![self.root];
        for &child in path.iter().rev().skip(1) {
            let key = document.get_key(child).map(|key| Literal::from(document.get_literal(key)));
            let get_children =
                |&value| self.children.get(&(value, key.clone())).or_else(|| self.children.get(&(value, None)));
            values = values.iter().filter_map(get_children).flatten().copied().take(MAX_CANDIDATE_COUNT).collect();
            values.sort_unstable();
            values.dedup();
        }
        values
    }

    /// The keys themselves are shared with the terms.
    pub fn estimate_size_bytes(&self) -> usize {
        const CHILD_BYTES: usize = size_of::<((Id, Option<Literal>), Vec<Id>, [Id; 4])>() + ALLOCATION_OVERHEAD_BYTES;
        let key_count: usize = self.orders.values().flatten().map(|keys| keys.capacity()).sum();
        self.children.capacity() * CHILD_BYTES + key_count * size_of::<(Literal, [usize; 3])>()
    }
}

/// Adds hints to a cursor. It parses the pushed bytes only for a hint, because most are popped again at once.
pub struct HintingCursor<'a> {
    pub grammar: &'a mut dyn ByteCursor,
    pub hints: &'a KeyHints,
    pub document: &'a mut Document,
    pub pushed: Vec<u8>,
}

impl ByteCursor for HintingCursor<'_> {
    fn push(&mut self, byte: u8) -> bool {
        let is_allowed = self.grammar.push(byte);
        self.pushed.extend(is_allowed.then_some(byte));
        is_allowed
    }

    fn pop(&mut self, count: usize) {
        self.grammar.pop(count);
        self.pushed.truncate(self.pushed.len() - count);
    }

    fn get_key_hint(&mut self) -> Option<KeyHint> {
        let checkpoint = self.document.get_checkpoint();
        let is_parsed = self.pushed.iter().all(|&byte| self.document.push(byte, |_, _| true));
        let hint = if is_parsed { self.hints.find_hint(self.document, self.grammar) } else { None };
        self.document.restore(checkpoint);
        hint
    }
}
