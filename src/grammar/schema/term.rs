//! A schema as a formula: Boolean operators over atomic assertions about a value.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;

use super::decimal::{Decimal, Divisor};
use super::pattern::Pattern;
use crate::grammar::memory::ALLOCATION_OVERHEAD_BYTES;

/// A scalar or a key as canonical JSON text: that of `JSON.stringify` for a string, and of `Decimal` for a number.
pub type Literal = Arc<str>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(usize);

pub const TRUE: Id = Id(0);
pub const FALSE: Id = Id(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

impl Kind {
    /// The kind of the JSON text that starts with this byte.
    pub fn of(first: u8) -> Self {
        match first {
            b'n' => Self::Null,
            b't' | b'f' => Self::Boolean,
            b'"' => Self::String,
            b'[' => Self::Array,
            b'{' => Self::Object,
            _ => Self::Number,
        }
    }
}

/// An inclusive range for a number of characters, items, members or matches.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Count {
    pub min: u64,
    pub max: Option<u64>,
}

impl Count {
    pub fn at_least(min: u64) -> Self {
        Self { min, max: None }
    }

    pub fn at_most(max: u64) -> Self {
        Self { min: 0, max: Some(max) }
    }

    pub fn intersect(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.into_iter().chain(other.max).min() }
    }

    pub fn is_exceeded_by(self, count: u64) -> bool {
        self.max.is_some_and(|max| count > max)
    }

    pub fn is_empty(self) -> bool {
        self.is_exceeded_by(self.min)
    }

    pub fn complement(self) -> impl Iterator<Item = Self> {
        let below = self.min.checked_sub(1).map(Self::at_most);
        below.into_iter().chain(self.max.and_then(|max| max.checked_add(1)).map(Self::at_least))
    }
}

/// A map in declared order. Unlike an `IndexMap`, it is equal only to a map with the same order.
#[derive(Debug, Eq)]
pub struct KeyMap<Value: PartialEq>(Box<IndexMap<Literal, Value, FxBuildHasher>>);

impl<Value: PartialEq> Deref for KeyMap<Value> {
    type Target = IndexMap<Literal, Value, FxBuildHasher>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<Value: PartialEq> FromIterator<(Literal, Value)> for KeyMap<Value> {
    fn from_iter<Entries: IntoIterator<Item = (Literal, Value)>>(entries: Entries) -> Self {
        Self(Box::new(entries.into_iter().collect()))
    }
}

impl<Value: PartialEq> PartialEq for KeyMap<Value> {
    fn eq(&self, other: &Self) -> bool {
        self.as_slice() == other.as_slice()
    }
}

impl<Value: PartialEq + Hash> Hash for KeyMap<Value> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_slice().hash(state);
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub enum Term {
    All(Vec<Id>),
    Any(Vec<Id>),
    One(Vec<Id>),
    Not(Id),
    If {
        test: Id,
        then: Id,
        otherwise: Id,
    },
    /// A subschema, by its index in `Terms::locations`. All recursion goes through links.
    Link(usize),
    Kind(Kind),
    Literals(BTreeSet<Literal>),
    /// True for every value of another kind.
    Assertion(Assertion),
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub enum Assertion {
    AtLeast(Decimal),
    AtMost(Decimal),
    MultipleOf(Divisor),
    Size(Kind, Count),
    Pattern(Pattern),
    Prefix(Vec<Id>),
    Items {
        from: usize,
        value: Id,
    },
    Contains(Id, Count),
    Unique,
    Properties(KeyMap<Id>),
    Required(KeyMap<()>),
    /// Every member whose key satisfies `keys` has a value that satisfies `value`.
    Members {
        keys: Id,
        value: Id,
    },
}

impl Assertion {
    pub fn get_kind(&self) -> Kind {
        match self {
            Self::AtLeast(_) | Self::AtMost(_) | Self::MultipleOf(_) => Kind::Number,
            Self::Size(kind, _) => *kind,
            Self::Pattern(_) => Kind::String,
            Self::Prefix(_) | Self::Items { .. } | Self::Contains(..) | Self::Unique => Kind::Array,
            Self::Properties(_) | Self::Required(_) | Self::Members { .. } => Kind::Object,
        }
    }
}

pub struct SourceLocation {
    pub pointer: String,
    pub body: Id,
}

/// Interns terms: equal terms have equal ids.
pub struct Terms {
    terms: IndexSet<Arc<Term>, FxBuildHasher>,
    pub locations: Vec<SourceLocation>,
    /// Whether any term is `Assertion::Unique`.
    pub has_unique_items: bool,
}

/// A longer chain of references is treated as a cycle, which `expand` reports.
const MAX_LINK_DEPTH: usize = 64;

impl Terms {
    pub fn new() -> Self {
        let constants = [Term::All(Vec::new()), Term::Any(Vec::new())];
        Self { terms: constants.into_iter().map(Arc::new).collect(), locations: Vec::new(), has_unique_items: false }
    }

    pub fn get(&self, id: Id) -> &Arc<Term> {
        &self.terms[id.0]
    }

    pub fn add(&mut self, term: Term) -> Id {
        self.has_unique_items |= term == Term::Assertion(Assertion::Unique);
        match term {
            Term::All(parts) | Term::Any(parts) | Term::One(parts) if parts.len() == 1 => parts[0],
            Term::Not(TRUE) => FALSE,
            Term::Not(FALSE) => TRUE,
            term => Id(self.terms.insert_full(Arc::new(term)).0),
        }
    }

    pub fn add_assertion(&mut self, assertion: Assertion) -> Id {
        self.add(Term::Assertion(assertion))
    }

    pub fn not(&mut self, id: Id) -> Id {
        self.add(Term::Not(id))
    }

    /// A flattened, deduplicated conjunction, so that a recursive schema yields finitely many.
    pub fn all(&mut self, ids: impl IntoIterator<Item = Id>) -> Id {
        let mut parts = IndexSet::<Id, FxBuildHasher>::default();
        for id in ids {
            match (self.resolve(id), &**self.get(id)) {
                (TRUE, _) => {}
                (FALSE, _) => return id,
                (_, Term::All(inner)) => parts.extend(inner),
                _ => parts.extend([id]),
            }
        }
        self.add(Term::All(parts.into_iter().collect()))
    }

    fn iter_links(&self, id: Id) -> impl Iterator<Item = &SourceLocation> {
        let location = |id| if let Term::Link(index) = **self.get(id) { Some(&self.locations[index]) } else { None };
        std::iter::successors(location(id), move |link| location(link.body)).take(MAX_LINK_DEPTH)
    }

    /// The term that `id` resolves to through any links.
    pub fn resolve(&self, id: Id) -> Id {
        self.iter_links(id).last().map_or(id, |location| location.body)
    }

    pub fn iter_patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.terms.iter().filter_map(|term| match &**term {
            Term::Assertion(Assertion::Pattern(pattern)) => Some(pattern),
            _ => None,
        })
    }

    /// Excludes the patterns.
    pub fn estimate_size_bytes(&self) -> usize {
        // Two words of reference counts, and three in the `IndexSet`.
        const TERM_BYTES: usize = size_of::<Term>() + 5 * size_of::<usize>() + ALLOCATION_OVERHEAD_BYTES;
        let estimate_literal = |literal: &Literal| literal.len() + 3 * size_of::<Literal>() + ALLOCATION_OVERHEAD_BYTES;
        let operand_bytes = self.terms.iter().map(|term| match &**term {
            Term::All(ids) | Term::Any(ids) | Term::One(ids) | Term::Assertion(Assertion::Prefix(ids)) => {
                size_of_val(&ids[..])
            }
            Term::Literals(literals) => literals.iter().map(estimate_literal).sum(),
            Term::Assertion(Assertion::Required(keys)) => keys.keys().map(estimate_literal).sum(),
            Term::Assertion(Assertion::Properties(members)) => members.keys().map(estimate_literal).sum(),
            _ => 0,
        });
        let pointer_bytes = self.locations.iter().map(|link| size_of::<SourceLocation>() + link.pointer.capacity());
        self.terms.len() * TERM_BYTES + operand_bytes.chain(pointer_bytes).sum::<usize>()
    }

    pub fn get_conjuncts<'a>(&'a self, id: &'a Id) -> &'a [Id] {
        if let Term::All(parts) = &**self.get(*id) { parts } else { std::slice::from_ref(id) }
    }

    /// The JSON pointer of the term, or else of its first conjunct that has one.
    pub fn get_pointer(&self, id: Id) -> Option<&str> {
        self.get_conjuncts(&id).iter().find_map(|&part| self.iter_links(part).last()).map(|location| &*location.pointer)
    }
}
