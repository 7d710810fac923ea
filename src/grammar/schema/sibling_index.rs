//! The texts of the earlier keys or items of each container, searchable by prefix.

use std::collections::BTreeSet;
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::document::Node;

#[derive(Clone, Default)]
pub struct SiblingIndex {
    texts: FxHashMap<Node, BTreeSet<Arc<[u8]>>>,
    /// The insertions in order, for rollback.
    log: Vec<(Node, Arc<[u8]>)>,
}

impl SiblingIndex {
    pub fn insert(&mut self, container: Node, text: &[u8]) {
        let text = Arc::<[u8]>::from(text);
        if self.texts.entry(container).or_default().insert(text.clone()) {
            self.log.push((container, text));
        }
    }

    pub fn get_checkpoint(&self) -> usize {
        self.log.len()
    }

    pub fn restore(&mut self, checkpoint: usize) {
        for (container, text) in self.log.drain(checkpoint..) {
            self.texts.entry(container).and_modify(|texts| _ = texts.remove(&text));
        }
    }

    /// What follows `prefix` in each text of `container` that starts with it, in sorted order.
    pub fn iter_suffixes<'a>(&'a self, container: Node, prefix: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let texts = self.texts.get(&container).map(|texts| texts.range::<[u8], _>((Included(prefix), Unbounded)));
        texts.into_iter().flatten().map_while(move |text| text.strip_prefix(prefix))
    }
}
