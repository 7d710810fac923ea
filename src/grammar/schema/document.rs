//! The JSON generated so far, as an incremental parse tree that supports rollback.
//!
//! It checks no syntax, because the grammar has accepted its bytes.

use std::borrow::Cow;
use std::cell::RefCell;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128, xxh3_128_with_seed};

use super::decimal::Decimal;
use super::quote::quote;
use super::term::{Id, Kind};

/// A value or a key, by its preorder index. An object's children alternate between keys and values.
pub type Node = usize;

#[derive(Clone)]
struct Entry {
    start: usize,
    parent: Option<Node>,
    /// Its index among its parent's children.
    ordinal: usize,
    previous_sibling: Option<Node>,
    last_child: Option<Node>,
    closed: Option<Closed>,
}

#[derive(Clone, Default)]
struct Closed {
    end: usize,
    /// The first node after its descendants.
    after: Node,
    cache: RefCell<ValidationCache>,
    /// The sum of the hashes of this node and its earlier siblings, each with its key or index.
    sibling_hash: u128,
    is_duplicate_item: bool,
}

/// Results for a complete node. They are discarded when a rollback reopens it.
#[derive(Clone, Default)]
pub struct ValidationCache {
    /// By link, whether the node is valid.
    pub results: FxHashMap<Id, bool>,
    /// By assertion on the parent, how many of this node and its earlier siblings are valid.
    pub valid_sibling_counts: FxHashMap<Id, u64>,
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    open: Option<Node>,
    escaped: bool,
}

#[derive(Clone, Copy)]
pub struct Checkpoint {
    text: usize,
    entries: usize,
    child_hashes: usize,
    cursor: Cursor,
}

#[derive(Clone, Default)]
pub struct Document {
    /// Without the whitespace between tokens.
    text: Vec<u8>,
    entries: Vec<Entry>,
    /// A hash of each key with its object, and of each item with its array if `hashes_items` is set.
    child_hashes: IndexSet<u128, FxBuildHasher>,
    hashes_items: bool,
    cursor: Cursor,
}

impl Document {
    /// `is_duplicate_item` needs `hashes_items`.
    pub fn new(hashes_items: bool) -> Self {
        Self { hashes_items, ..Self::default() }
    }

    /// Returns `None` if an object has a duplicate key.
    pub fn parse(json: &str, hashes_items: bool) -> Option<Self> {
        let mut document = Self::new(hashes_items);
        json.bytes().chain([b' ']).all(|byte| document.push(byte, |_, _| true)).then_some(document)
    }

    /// Calls `is_allowed` on each node that `byte` closes. After `false`, the caller must restore a checkpoint.
    pub fn push(&mut self, byte: u8, is_allowed: impl Fn(&Self, Node) -> bool) -> bool {
        match self.get_open_node().map(|node| self.get_kind(node)) {
            Some(Kind::String) => {
                self.text.push(byte);
                let escaped = self.cursor.escaped;
                self.cursor.escaped = !escaped && byte == b'\\';
                return escaped || byte != b'"' || self.close_node(&is_allowed);
            }
            None | Some(Kind::Array | Kind::Object) => {}
            Some(_) if byte.is_ascii_alphanumeric() || b".+-".contains(&byte) => {
                self.text.push(byte);
                return true;
            }
            Some(_) if !self.close_node(&is_allowed) => return false,
            Some(_) => {}
        }
        if byte.is_ascii_whitespace() {
            return true;
        }
        if !b",:]}".contains(&byte) {
            let (node, parent) = (self.entries.len(), self.cursor.open);
            let previous_sibling = parent.and_then(|parent| self.entries[parent].last_child.replace(node));
            let ordinal = previous_sibling.map_or(0, |sibling| self.entries[sibling].ordinal + 1);
            self.cursor = Cursor { open: Some(node), escaped: false };
            let start = self.text.len();
            self.entries.push(Entry { start, parent, ordinal, previous_sibling, last_child: None, closed: None });
        }
        self.text.push(byte);
        !b"]}".contains(&byte) || self.close_node(&is_allowed)
    }

    fn close_node(&mut self, is_allowed: &impl Fn(&Self, Node) -> bool) -> bool {
        let Some(node) = self.get_open_node() else { return false };
        let closed = Closed { end: self.text.len(), after: self.entries.len(), ..Closed::default() };
        let entry = &mut self.entries[node];
        entry.closed = Some(closed);
        self.cursor = Cursor { open: entry.parent, escaped: false };
        if let Some(parent) = self.get_parent(node) {
            if self.is_key(node) && !self.child_hashes.insert(hash_key(parent, &self.get_literal(node))) {
                return false;
            }
            if self.hashes_items {
                self.hash_child(parent, node);
            }
        }
        is_allowed(self, node)
    }

    /// Values that are equal after `JSON.parse` get equal hashes, regardless of key order.
    fn hash_child(&mut self, parent: Node, node: Node) {
        let get_sibling_hash = |node: Option<Node>| {
            node.and_then(|node| self.entries[node].closed.as_ref()).map_or(0, |closed| closed.sibling_hash)
        };
        let entry = &self.entries[node];
        let hash = match self.get_kind(node) {
            Kind::Array | Kind::Object => {
                xxh3_128_with_seed(&get_sibling_hash(entry.last_child).to_le_bytes(), self.text[entry.start].into())
            }
            _ => xxh3_128(self.get_literal(node).as_bytes()),
        };
        let hash_with = |seed| xxh3_128_with_seed(&hash.to_le_bytes(), seed);
        let positioned_hash = match self.get_key(node) {
            Some(key) => hash_with(xxh3_64(self.get_literal(key).as_bytes())),
            None if self.is_key(node) => 0,
            None => hash_with(entry.ordinal as u64),
        };
        let sibling_hash = get_sibling_hash(entry.previous_sibling).wrapping_add(positioned_hash);
        let is_duplicate_item = !self.is_in_object(node) && !self.child_hashes.insert(hash_with(parent as u64));
        if let Some(closed) = &mut self.entries[node].closed {
            (closed.sibling_hash, closed.is_duplicate_item) = (sibling_hash, is_duplicate_item);
        }
    }

    pub fn get_checkpoint(&self) -> Checkpoint {
        Checkpoint {
            text: self.text.len(),
            entries: self.entries.len(),
            child_hashes: self.child_hashes.len(),
            cursor: self.cursor,
        }
    }

    pub fn restore(&mut self, checkpoint: Checkpoint) {
        self.text.truncate(checkpoint.text);
        for node in (checkpoint.entries..self.entries.len()).rev() {
            if let Entry { parent: Some(parent), previous_sibling, .. } = self.entries[node] {
                self.entries[parent].last_child = previous_sibling;
            }
        }
        self.entries.truncate(checkpoint.entries);
        self.child_hashes.truncate(checkpoint.child_hashes);
        self.cursor = checkpoint.cursor;
        let mut reopened = self.get_open_node();
        while let Some(node) = reopened {
            reopened = self.entries[node].closed.take().and(self.get_parent(node));
        }
    }

    /// The innermost incomplete node.
    pub fn get_open_node(&self) -> Option<Node> {
        self.cursor.open
    }

    pub fn is_in_string(&self) -> bool {
        self.get_open_node().is_some_and(|node| self.get_kind(node) == Kind::String)
    }

    /// Whether the last token is a comma, so that another child must follow.
    pub fn is_after_comma(&self) -> bool {
        self.text.last() == Some(&b',') && !self.is_in_string()
    }

    /// The bracket that would close the open array or object, if one of its children has just ended.
    pub fn get_closing_bracket(&self) -> Option<u8> {
        let open = self.get_open_node().filter(|_| !self.text.last().is_some_and(|last| b",:[{".contains(last)))?;
        [(Kind::Array, b']'), (Kind::Object, b'}')]
            .into_iter()
            .find(|pair| pair.0 == self.get_kind(open))
            .map(|pair| pair.1)
    }

    pub fn get_kind(&self, node: Node) -> Kind {
        Kind::of(self.text[self.entries[node].start])
    }

    pub fn is_closed(&self, node: Node) -> bool {
        self.entries[node].closed.is_some()
    }

    pub fn get_parent(&self, node: Node) -> Option<Node> {
        self.entries[node].parent
    }

    /// The node, then its ancestors.
    pub fn iter_ancestors(&self, node: Node) -> impl Iterator<Item = Node> {
        std::iter::successors(Some(node), |&node| self.get_parent(node))
    }

    pub fn is_key(&self, node: Node) -> bool {
        self.is_in_object(node) && self.entries[node].ordinal.is_multiple_of(2)
    }

    pub fn get_key(&self, value: Node) -> Option<Node> {
        (self.is_in_object(value) && !self.is_key(value)).then(|| value - 1)
    }

    fn is_in_object(&self, node: Node) -> bool {
        self.get_parent(node).is_some_and(|parent| self.get_kind(parent) == Kind::Object)
    }

    /// The node's index among its parent's children.
    pub fn get_ordinal(&self, node: Node) -> usize {
        self.entries[node].ordinal
    }

    pub fn get_last_child(&self, node: Node) -> Option<Node> {
        self.entries[node].last_child
    }

    pub fn get_previous_sibling(&self, node: Node) -> Option<Node> {
        self.entries[node].previous_sibling
    }

    pub fn get_next_sibling(&self, node: Node) -> Option<Node> {
        let next = self.entries[node].closed.as_ref()?.after;
        (self.entries.get(next)?.previous_sibling == Some(node)).then_some(next)
    }

    /// The number of items or members that have started, including the one that a trailing comma implies.
    pub fn get_size(&self, container: Node) -> usize {
        let child_count = self.get_last_child(container).map_or(0, |child| self.get_ordinal(child) + 1);
        let size = if self.get_kind(container) == Kind::Object { child_count.div_ceil(2) } else { child_count };
        size + usize::from(self.get_open_node() == Some(container) && self.is_after_comma())
    }

    pub fn has_key(&self, object: Node, key: &str) -> bool {
        self.child_hashes.contains(&hash_key(object, key))
    }

    /// The node's text so far.
    pub fn get_text(&self, node: Node) -> &[u8] {
        let entry = &self.entries[node];
        &self.text[entry.start..entry.closed.as_ref().map_or(self.text.len(), |closed| closed.end)]
    }

    /// The value of a complete string.
    pub fn get_string(&self, node: Node) -> String {
        // A lone surrogate does not parse, so the raw text is used.
        serde_json::from_slice(self.get_text(node))
            .unwrap_or_else(|_| String::from_utf8_lossy(self.get_text(node)).into())
    }

    pub fn get_number(&self, node: Node) -> Decimal {
        Decimal::parse(&String::from_utf8_lossy(self.get_text(node)))
    }

    /// A complete scalar, encoded as a `Literal`.
    pub fn get_literal(&self, node: Node) -> Cow<'_, str> {
        match self.get_kind(node) {
            Kind::Number => self.get_number(node).get_text().to_owned().into(),
            Kind::String if self.get_text(node).contains(&b'\\') => quote(&self.get_string(node)).to_string().into(),
            _ => String::from_utf8_lossy(self.get_text(node)),
        }
    }

    /// Whether the node is a complete item that equals an earlier item of its array.
    pub fn is_duplicate_item(&self, node: Node) -> bool {
        self.entries[node].closed.as_ref().is_some_and(|closed| closed.is_duplicate_item)
    }

    /// Returns `None` for an incomplete node.
    pub fn get_cache(&self, node: Node) -> Option<&RefCell<ValidationCache>> {
        self.entries[node].closed.as_ref().map(|closed| &closed.cache)
    }
}

fn hash_key(object: Node, key: &str) -> u128 {
    xxh3_128_with_seed(key.as_bytes(), object as u64)
}
