//! A reply as an NFA over bytes and control tokens, with nodes for free text and for grammars.

use std::ops::Range;
use std::sync::Arc;

use super::mask_cache::MaskCache;
use super::value_syntax::ValueSyntax;
use crate::grammar::lru_cache::CacheValue;
use crate::grammar::{Grammar, MemoryUsage};
use crate::vocab::{Token, Vocabulary};

pub type NodeId = usize;
pub const END: NodeId = 0;
/// Make the search for a suffix write canonical spellings, and the required arguments first.
pub const VARIANT_DISTANCE: usize = 1 << 8;
const OPTIONAL_KEY_DISTANCE: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Symbol {
    Byte(u8),
    Control(Token),
}

/// The destination of matched text.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Field {
    Reasoning,
    Content,
    Arguments,
    /// The inside of a JSON string in the arguments, so it is escaped.
    ArgumentText,
}

/// An effect on the reply's fields.
pub enum Action {
    Write(Field, String),
    BeginCall(String),
    /// Begins an argument that has a tag of its own.
    BeginArgument {
        key: String,
        is_required: bool,
    },
    EndCall,
}

#[derive(Clone, Copy)]
pub enum ByteClass {
    Whitespace,
    Id,
}

impl ByteClass {
    pub fn get_bytes(self) -> &'static [u8] {
        match self {
            Self::Whitespace => b" \n\t",
            Self::Id => b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_-",
        }
    }
}

pub struct GrammarNode {
    pub field: Field,
    pub grammar: Arc<Grammar>,
    /// Set if the text is translated to JSON for `grammar`.
    pub syntax: Option<&'static ValueSyntax>,
    pub next: NodeId,
    /// The closing tag that a raw string must not contain, or empty.
    pub terminator: &'static str,
}

pub struct KeyBranch {
    /// Where the key's text starts.
    pub start: NodeId,
    /// Its `BeginArgument` node.
    pub action: NodeId,
}

pub enum Node {
    End,
    Symbol(Symbol, NodeId),
    Class(ByteClass, NodeId),
    /// Where two branches match the same text, the earlier one has priority. Without branches, it matches nothing.
    Alternation(Vec<NodeId>),
    /// Enters a spelling that is accepted but not drafted.
    Variant(NodeId),
    /// Discards every other thread.
    Commit(NodeId),
    Action(Action, NodeId),
    Text(Field, NodeId),
    Grammar(GrammarNode),
    /// Goes to `before_key` while the call lacks one of its `key_count` keys, and to `end` if it has the required ones.
    ArgumentLoop {
        key_count: usize,
        required_count: usize,
        before_key: NodeId,
        end: NodeId,
    },
    /// Goes to each key that the call lacks.
    Keys(Vec<KeyBranch>),
}

/// How the thinking, which is the free text of `node`, is closed by force.
pub struct ThinkingLimit {
    pub node: NodeId,
    /// The nodes of the closing marker. The last is its start, where the NFA continues after an end token.
    pub close: Range<NodeId>,
    /// After this many tokens, the NFA continues at `budget_exit`.
    pub max_tokens: usize,
    pub budget_exit: NodeId,
}

pub struct ReplyNfa {
    pub(super) vocabulary: Arc<Vocabulary>,
    pub(super) nodes: Vec<Node>,
    pub(super) start: NodeId,
    pub(super) limit: Option<ThinkingLimit>,
    /// An estimate of each node's distance from the end, in bytes.
    pub(super) distances: Vec<usize>,
    pub(super) mask_cache: MaskCache,
    /// The distinct grammars of `nodes`.
    grammars: Vec<Arc<Grammar>>,
    node_bytes: usize,
}

impl ReplyNfa {
    /// Each node must come after its successors, except on the back edge of a loop.
    pub(super) fn from_nodes(
        vocabulary: Arc<Vocabulary>,
        nodes: Vec<Node>,
        markers: &[String],
        start: NodeId,
        limit: Option<ThinkingLimit>,
    ) -> Self {
        let mut distances = vec![usize::MAX; nodes.len()];
        let mut node_bytes = nodes.capacity() * size_of::<Node>() + size_of_val(&distances[..]);
        let mut grammars = Vec::new();
        for (id, node) in nodes.iter().enumerate() {
            let length = match node {
                Node::Symbol(..) | Node::Class(..) => 1,
                Node::Grammar(_) => 2,
                Node::Variant(_) => VARIANT_DISTANCE,
                Node::Action(Action::BeginArgument { is_required: false, .. }, _) => OPTIONAL_KEY_DISTANCE,
                _ => 0,
            };
            let nearest = node.iter_successors().map(|next| distances[next]).min();
            distances[id] = if id == END { 0 } else { nearest.unwrap_or(usize::MAX).saturating_add(length) };
            match node {
                Node::Alternation(branches) => node_bytes += size_of_val(&branches[..]),
                Node::Keys(branches) => node_bytes += size_of_val(&branches[..]),
                Node::Action(Action::Write(_, text) | Action::BeginCall(text), _)
                | Node::Action(Action::BeginArgument { key: text, .. }, _) => node_bytes += text.len(),
                Node::Grammar(node) => grammars.push(node.grammar.clone()),
                _ => {}
            }
        }
        grammars.sort_unstable_by_key(Arc::as_ptr);
        grammars.dedup_by_key(|grammar| Arc::as_ptr(grammar));
        let mask_cache = MaskCache::new(&vocabulary, markers);
        Self { vocabulary, nodes, start, limit, distances, mask_cache, grammars, node_bytes }
    }

    /// The bytes with which the markup from `node` may begin, sorted.
    pub(super) fn get_first_bytes(&self, node: NodeId) -> Vec<u8> {
        let mut bytes = match self.nodes[node] {
            Node::Symbol(Symbol::Byte(byte), _) => vec![byte],
            Node::Class(class, _) => class.get_bytes().into(),
            Node::Symbol(Symbol::Control(_), _) | Node::Text(..) | Node::Grammar(..) => Vec::new(),
            ref node => node.iter_successors().flat_map(|next| self.get_first_bytes(next)).collect(),
        };
        bytes.sort_unstable();
        bytes.dedup();
        bytes
    }

    pub(super) fn is_required_key(&self, action: NodeId) -> bool {
        matches!(self.nodes[action], Node::Action(Action::BeginArgument { is_required: true, .. }, _))
    }
}

impl Node {
    fn iter_successors(&self) -> impl Iterator<Item = NodeId> {
        let (pair, branches, keys): (_, &[NodeId], &[KeyBranch]) = match *self {
            Self::End => ([None; 2], &[], &[]),
            Self::Alternation(ref branches) => ([None; 2], branches, &[]),
            Self::Keys(ref keys) => ([None; 2], &[], keys),
            Self::ArgumentLoop { before_key, end, .. } => ([Some(before_key), Some(end)], &[], &[]),
            Self::Symbol(_, next)
            | Self::Class(_, next)
            | Self::Variant(next)
            | Self::Commit(next)
            | Self::Action(_, next)
            | Self::Text(_, next)
            | Self::Grammar(GrammarNode { next, .. }) => ([Some(next), None], &[], &[]),
        };
        pair.into_iter().flatten().chain(branches.iter().copied()).chain(keys.iter().map(|key| key.start))
    }
}

impl CacheValue for ReplyNfa {
    fn estimate_memory_usage(&self) -> MemoryUsage {
        // A grammar also grows through other NFAs and requests while this one is idle.
        let may_grow = !self.grammars.is_empty();
        let mut usage = MemoryUsage { size_bytes: self.node_bytes + self.mask_cache.estimate_size_bytes(), may_grow };
        self.grammars.iter().for_each(|grammar| usage += grammar.estimate_memory_usage());
        usage
    }
}
