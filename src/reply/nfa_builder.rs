//! Builds an NFA from its end backwards: each method takes the node that follows, and returns the node that it added.

use std::sync::Arc;

use super::markup::{PatternPart, is_whitespace_pattern, parse_pattern};
use super::nfa::{Action, ByteClass, Field, Node, NodeId, ReplyNfa, Symbol, ThinkingLimit};
use crate::vocab::Vocabulary;

/// Bounds each run of whitespace in markup, so that a model cannot loop there.
const MAX_WHITESPACE_BYTES: usize = 12;
const MAX_ID_BYTES: usize = 40;

pub struct NfaBuilder {
    vocabulary: Arc<Vocabulary>,
    nodes: Vec<Node>,
    /// The literal texts that end free text.
    markers: Vec<String>,
}

impl NfaBuilder {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        Self { vocabulary, nodes: vec![Node::End], markers: Vec::new() }
    }

    pub fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// Completes a node that was added early as the target of a loop.
    pub fn replace(&mut self, id: NodeId, node: Node) {
        self.nodes[id] = node;
    }

    /// The first of `branches` is canonical.
    pub fn add_spellings(&mut self, mut branches: Vec<NodeId>) -> NodeId {
        if let [only] = branches[..] {
            return only;
        }
        branches.iter_mut().skip(1).for_each(|branch| *branch = self.add(Node::Variant(*branch)));
        self.add(Node::Alternation(branches))
    }

    /// Bytes, in which nothing is a control token.
    pub fn add_literal(&mut self, text: &str, next: NodeId) -> NodeId {
        text.bytes().rev().fold(next, |next, byte| self.add(Node::Symbol(Symbol::Byte(byte), next)))
    }

    /// Exact text, in which the name of a control token stands for that token.
    pub fn add_exact_markup(&mut self, text: &str, next: NodeId) -> NodeId {
        let (mut symbols, mut rest) = (Vec::new(), text.as_bytes());
        while let Some(&byte) = rest.first() {
            let control = self.vocabulary.find_control_prefix(rest).filter(|_| byte.is_ascii_punctuation());
            symbols.push(control.map_or(Symbol::Byte(byte), Symbol::Control));
            rest = &rest[control.map_or(1, |token| self.vocabulary.get_piece(token).len())..];
        }
        symbols.into_iter().rev().fold(next, |next, symbol| self.add(Node::Symbol(symbol, next)))
    }

    /// Exact markup that ends free text: once it is matched, no other parse remains.
    pub fn add_marker(&mut self, text: &str, next: NodeId) -> NodeId {
        let commit = self.add_commit(text, next);
        self.add_exact_markup(text, commit)
    }

    /// A branch that makes `text` impossible in the free text before it.
    pub fn add_forbidden(&mut self, text: &str) -> NodeId {
        let failure = self.add(Node::Alternation(Vec::new()));
        let commit = self.add_commit(text, failure);
        // Free text has no control tokens, so only the bytes need a branch.
        let start = self.add_literal(text, commit);
        self.add(Node::Variant(start))
    }

    fn add_commit(&mut self, marker: &str, next: NodeId) -> NodeId {
        if !self.markers.iter().any(|known| known == marker) {
            self.markers.push(marker.into());
        }
        self.add(Node::Commit(next))
    }

    pub fn add_pattern(&mut self, pattern: &str, next: NodeId) -> NodeId {
        parse_pattern(pattern).into_iter().rev().fold(next, |next, part| match part {
            PatternPart::Text(text) => self.add_exact_markup(text, next),
            PatternPart::Whitespace(canonical) => {
                let any = self.add_repetition(ByteClass::Whitespace, MAX_WHITESPACE_BYTES, next);
                let canonical = self.add_literal(canonical, next);
                self.add_spellings(vec![canonical, any])
            }
            PatternPart::Id => {
                let rest = self.add_repetition(ByteClass::Id, MAX_ID_BYTES - 1, next);
                self.add(Node::Class(ByteClass::Id, rest))
            }
        })
    }

    pub fn add_markup(&mut self, spellings: &[impl AsRef<str>], next: NodeId) -> NodeId {
        let branches = spellings.iter().map(|pattern| self.add_pattern(pattern.as_ref(), next)).collect();
        self.add_spellings(branches)
    }

    /// Markup that commits before its trailing whitespace. A pattern of whitespace alone does not commit.
    pub fn add_committing_markup(&mut self, spellings: &[impl AsRef<str>], next: NodeId) -> NodeId {
        let add_spelling = |pattern: &str| {
            let (body, whitespace) = pattern.split_at(pattern.trim_end_matches(is_whitespace_pattern).len());
            let after_body = self.add_pattern(whitespace, next);
            let commit = if body.is_empty() { after_body } else { self.add(Node::Commit(after_body)) };
            self.add_pattern(body, commit)
        };
        let branches = spellings.iter().map(AsRef::as_ref).map(add_spelling).collect();
        self.add_spellings(branches)
    }

    fn add_repetition(&mut self, class: ByteClass, max_count: usize, next: NodeId) -> NodeId {
        (0..max_count).fold(next, |shorter, _| {
            let byte = self.add(Node::Class(class, shorter));
            self.add_spellings(vec![next, byte])
        })
    }

    /// Up to two line breaks, which belong to no field.
    pub fn add_line_breaks(&mut self, next: NodeId) -> NodeId {
        (0..2).fold(next, |shorter, _| {
            let line_break = self.add_literal("\n", shorter);
            self.add(Node::Alternation(vec![line_break, next]))
        })
    }

    pub fn add_write(&mut self, field: Field, text: &str, next: NodeId) -> NodeId {
        self.add(Node::Action(Action::Write(field, text.into()), next))
    }

    pub fn finish(self, start: NodeId, limit: Option<ThinkingLimit>) -> ReplyNfa {
        ReplyNfa::from_nodes(self.vocabulary, self.nodes, &self.markers, start, limit)
    }
}
