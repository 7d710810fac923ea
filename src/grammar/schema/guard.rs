//! Enforces what the grammar does not: unique keys, and the schema wherever the rules over-approximate it.

use std::cell::Cell;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::document::{self, Document, Node};
use super::sibling_index::SiblingIndex;
use super::term::{Id, Kind, Literal, Terms};
use super::validator::{PartialValidator, Validity};
use crate::grammar::llguidance::SuffixValidator;
use crate::grammar::{ByteCursor, GrammarError};

/// The depth in bytes at which the search for a unique continuation assumes that one exists.
const MAX_LOOKAHEAD_BYTES: usize = 128;
/// An item's text is indexed once for each array around it, so deeper items are not indexed.
const MAX_INDEXED_DEPTH: usize = 64;

pub struct Formula {
    pub terms: Terms,
    pub root: Id,
    pub checks: RequiredChecks,
}

/// The values whose end triggers validation. The root is always validated, unless the scope is `Nothing`.
#[derive(Default)]
pub enum ValidationScope {
    #[default]
    Nothing,
    /// The values of these keys, and their descendants.
    Under(FxHashSet<Literal>),
    Everything,
}

#[derive(Default)]
pub struct RequiredChecks {
    pub scope: ValidationScope,
    /// The grammar does not prevent every duplicate key.
    pub has_untracked_keys: bool,
    /// Some of those keys come from a finite set, so a prefix can make a duplicate unavoidable.
    pub has_finite_keys: bool,
    pub has_unique_items: bool,
    /// The grammar does not enforce some maximum size, so a comma can be invalid.
    pub has_untracked_maximum: bool,
}

impl RequiredChecks {
    pub fn is_empty(&self) -> bool {
        !self.has_untracked_keys && self.is_key_check_only()
    }

    /// Whether the guard rejects only the quote that closes a duplicate key.
    pub fn is_key_check_only(&self) -> bool {
        matches!(self.scope, ValidationScope::Nothing) && !self.has_finite_keys
    }

    /// The last key or item of `container`, if the guard must keep later ones distinct from it.
    fn get_unique_child(&self, document: &Document, container: Node) -> Option<Node> {
        let child = document.get_last_child(container)?;
        if document.get_kind(container) == Kind::Object {
            return document.get_key(child).filter(|_| self.has_untracked_keys);
        }
        let is_shallow = || document.iter_ancestors(container).nth(MAX_INDEXED_DEPTH).is_none();
        (self.has_unique_items && is_shallow() && self.is_in_scope(document, container)).then_some(child)
    }

    fn is_in_scope(&self, document: &Document, node: Node) -> bool {
        match &self.scope {
            ValidationScope::Nothing => false,
            ValidationScope::Under(keys) => {
                let mut ancestor_keys = document.iter_ancestors(node).filter_map(|node| document.get_key(node));
                ancestor_keys.any(|key| keys.contains(&*document.get_literal(key)))
            }
            ValidationScope::Everything => true,
        }
    }
}

pub fn create_validation_limit_error() -> GrammarError {
    GrammarError::TooComplex {
        problem: "validation exceeded the nesting limit or the backtracking limit of a pattern".into(),
    }
}

#[derive(Clone, Copy)]
pub struct Checkpoint {
    document: document::Checkpoint,
    siblings: usize,
}

#[derive(Clone)]
pub struct Guard {
    formula: Arc<Formula>,
    pub document: Document,
    siblings: SiblingIndex,
    /// Hashes of the prefixes that once had no unique continuation. They only order the search, so they need no rollback.
    exhausted_prefixes: FxHashSet<u64>,
    /// Whether a complete text was rejected only because its validation exceeded a limit.
    has_exceeded_limit: Cell<bool>,
}

impl Guard {
    pub(super) fn new(formula: Arc<Formula>) -> Self {
        let document = Document::new(formula.terms.has_unique_items);
        Self {
            formula,
            document,
            siblings: SiblingIndex::default(),
            exhausted_prefixes: FxHashSet::default(),
            has_exceeded_limit: Cell::new(false),
        }
    }

    pub fn get_checks(&self) -> &RequiredChecks {
        &self.formula.checks
    }

    pub fn get_checkpoint(&self) -> Checkpoint {
        Checkpoint { document: self.document.get_checkpoint(), siblings: self.siblings.get_checkpoint() }
    }

    pub fn restore(&mut self, checkpoint: Checkpoint) {
        self.document.restore(checkpoint.document);
        self.siblings.restore(checkpoint.siblings);
    }

    /// Appends bytes that the grammar allows. After a rejection, the caller must restore a checkpoint.
    pub fn write(&mut self, bytes: &[u8]) -> bool {
        let Formula { terms, root, checks } = &*self.formula;
        let is_allowed = |document: &Document, node| {
            let is_root = document.get_parent(node).is_none();
            if matches!(checks.scope, ValidationScope::Nothing) || !(is_root || checks.is_in_scope(document, node)) {
                return true;
            }
            let validity = PartialValidator::new(terms, document).validate_root(*root);
            if is_root && document.is_closed(node) && validity == Validity::Unknown {
                self.has_exceeded_limit.set(true);
                return false;
            }
            validity != Validity::Invalid
        };
        for &byte in bytes {
            let document = &mut self.document;
            if !document.push(byte, is_allowed) {
                return false;
            }
            if let Some(container) = document.get_open_node().filter(|_| byte == b',' && document.is_after_comma()) {
                if checks.has_untracked_maximum && !is_allowed(document, container) {
                    return false;
                }
                if let Some(child) = checks.get_unique_child(document, container) {
                    self.siblings.insert(container, document.get_text(child));
                }
            }
        }
        // The grammar has no whitespace before a comma, so whitespace after a value implies a closing bracket.
        let implied_bracket =
            bytes.last().filter(|last| last.is_ascii_whitespace()).and_then(|_| self.document.get_closing_bracket());
        implied_bracket.is_none_or(|bracket| self.speculate(|guard| guard.write(&[bracket])))
    }

    /// Fails if a rejection since the last call was caused by a limit.
    pub fn take_limit_error(&mut self) -> Result<(), GrammarError> {
        if self.has_exceeded_limit.take() { Err(create_validation_limit_error()) } else { Ok(()) }
    }

    /// Whether the innermost open node has a constraint that is checked only when it closes.
    pub fn may_reach_dead_end(&self) -> bool {
        let (document, checks) = (&self.document, self.get_checks());
        let is_checked = |node| (checks.has_finite_keys && document.is_key(node)) || checks.is_in_scope(document, node);
        document.get_open_node().is_some_and(is_checked)
    }

    /// Runs `trial`, then rolls back the document.
    pub fn speculate<T>(&mut self, trial: impl FnOnce(&mut Self) -> T) -> T {
        let checkpoint = self.get_checkpoint();
        let result = trial(self);
        self.restore(checkpoint);
        result
    }

    /// Each open container with the text so far of its current key or item, innermost first.
    fn iter_open_children(&self) -> impl Iterator<Item = (Node, &[u8])> {
        let document = &self.document;
        let started = document.get_open_node().into_iter().flat_map(|open| document.iter_ancestors(open));
        let started = started.filter(|&node| document.get_key(node).is_none());
        let started = started.filter_map(|node| Some((document.get_parent(node)?, document.get_text(node))));
        let implied = document.get_open_node().filter(|_| document.is_after_comma()).map(|open| (open, &[][..]));
        implied.into_iter().chain(started)
    }

    /// The remaining bytes of each earlier key or unique item that has the current one as a prefix.
    pub fn iter_duplicate_suffixes(&self) -> impl Iterator<Item = &[u8]> {
        self.iter_open_children().flat_map(|(container, prefix)| self.siblings.iter_suffixes(container, prefix))
    }

    fn hash_open_child(&self) -> u64 {
        self.iter_open_children().next().map_or(0, |(container, prefix)| xxh3_64_with_seed(prefix, container as u64))
    }

    /// Whether the current key or item is a prefix of an earlier one, so that a duplicate may be unavoidable.
    pub fn is_duplicate_prefix(&self) -> bool {
        let checks = self.get_checks();
        (checks.has_unique_items || checks.has_finite_keys) && self.iter_duplicate_suffixes().next().is_some()
    }

    /// Whether the grammar allows a continuation that is not a prefix of a duplicate.
    pub fn has_unique_continuation(&mut self, grammar: &mut dyn ByteCursor) -> bool {
        self.search_continuation(grammar, MAX_LOOKAHEAD_BYTES)
    }

    fn search_continuation(&mut self, grammar: &mut dyn ByteCursor, remaining_depth: usize) -> bool {
        if remaining_depth == 0 || !self.is_duplicate_prefix() {
            return true;
        }
        let first = if self.document.is_in_string() { b' ' } else { b'!' };
        // Exhausted prefixes go last. Otherwise each search would traverse all earlier siblings again.
        let mut deferred = Vec::new();
        let mut search_after = |guard: &mut Self, byte, mut deferred: Option<&mut Vec<u8>>| {
            grammar.push(byte) && {
                let is_found = guard.speculate(|guard| {
                    if !guard.write(&[byte]) {
                        return false;
                    }
                    if let Some(deferred) = &mut deferred
                        && guard.exhausted_prefixes.contains(&guard.hash_open_child())
                    {
                        deferred.push(byte);
                        return false;
                    }
                    guard.search_continuation(grammar, remaining_depth - 1)
                });
                grammar.pop(1);
                is_found
            }
        };
        let is_found = (first..u8::MAX).any(|byte| search_after(self, byte, Some(&mut deferred)))
            || deferred.into_iter().any(|byte| search_after(self, byte, None));
        if !is_found {
            self.exhausted_prefixes.insert(self.hash_open_child());
        }
        is_found
    }
}

impl SuffixValidator for Guard {
    fn try_append(&mut self, bytes: &[u8], grammar: &mut dyn ByteCursor) -> bool {
        let checkpoint = self.get_checkpoint();
        let is_accepted = self.write(bytes)
            && (!self.is_duplicate_prefix() || {
                let pushed = bytes.iter().take_while(|&&byte| grammar.push(byte)).count();
                let found = self.has_unique_continuation(grammar);
                grammar.pop(pushed);
                found
            });
        if !is_accepted {
            self.restore(checkpoint);
        }
        is_accepted
    }

    /// Only the end of the text closes a top-level number or keyword.
    fn may_end(&mut self) -> bool {
        self.speculate(|guard| guard.write(b" "))
    }
}
