//! Evaluates terms on a document, which may be incomplete, in three-valued logic.

use std::ops::Not;

use rustc_hash::FxHashMap;

use super::document::{Document, Node};
use super::term::{Assertion, Count, FALSE, Id, Kind, Term, Terms};

/// Keeps the recursion within a worker thread's stack.
const MAX_DEPTH: usize = 1000;
/// The results for a container's children are cached at every this many children, so that validating a growing
/// container takes linear time in total. It is even, so that in an object the cache is at a value.
const CACHE_INTERVAL: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Validity {
    Invalid,
    /// The result depends on later text, or a limit was reached.
    Unknown,
    Valid,
}

use Validity::{Invalid, Unknown, Valid};

impl From<bool> for Validity {
    fn from(is_valid: bool) -> Self {
        if is_valid { Valid } else { Invalid }
    }
}

impl Not for Validity {
    type Output = Self;

    fn not(self) -> Self {
        if self == Unknown { Unknown } else { (self == Invalid).into() }
    }
}

/// Validates a scalar against a term.
pub fn validate_literal(terms: &Terms, literal: &str, id: Id) -> Validity {
    Document::parse(literal, false)
        .map_or(Invalid, |document| PartialValidator::new(terms, &document).validate_root(id))
}

pub struct PartialValidator<'a> {
    terms: &'a Terms,
    document: &'a Document,
    /// Results that may change with more text. Final results are cached in the document.
    provisional_results: FxHashMap<(Node, Id), Validity>,
    depth: usize,
    error_location: Option<usize>,
}

impl<'a> PartialValidator<'a> {
    pub fn new(terms: &'a Terms, document: &'a Document) -> Self {
        Self { terms, document, provisional_results: FxHashMap::default(), depth: 0, error_location: None }
    }

    /// Only arrays and objects may be incomplete.
    pub fn validate_root(&mut self, id: Id) -> Validity {
        self.validate(0, id)
    }

    /// The pointer of the innermost subschema that caused an `Invalid` result.
    pub fn get_error_pointer(&self) -> &str {
        self.error_location.map_or("", |location| &self.terms.locations[location].pointer)
    }

    fn validate(&mut self, node: Node, id: Id) -> Validity {
        if self.depth == MAX_DEPTH {
            return Unknown;
        }
        self.depth += 1;
        let kind = self.document.get_kind(node);
        let validity = match &**self.terms.get(id) {
            Term::All(parts) => conjoin(parts.iter().map(|&part| self.validate(node, part))),
            Term::Any(options) => self.validate_any(options.iter().map(|&option| (node, option))),
            Term::One(options) => {
                let results = options.iter().map(|&option| self.validate(node, option));
                let validity = results
                    .fold(ResultCounts::default(), ResultCounts::add)
                    .check(Count { min: 1, max: Some(1) }, true);
                self.error_location = None;
                validity
            }
            Term::Not(inner) => !self.validate(node, *inner),
            &Term::If { test, then, otherwise } => match !self.validate_any([(node, test)]) {
                Invalid => self.validate(node, then),
                Valid => self.validate(node, otherwise),
                Unknown => self.validate_any([(node, then), (node, otherwise)]).min(Unknown),
            },
            Term::Link(location) => self.validate_link(node, id, *location),
            Term::Kind(expected) => (kind == *expected).into(),
            Term::Literals(_) if matches!(kind, Kind::Array | Kind::Object) => Invalid,
            Term::Literals(literals) => literals.contains(&*self.document.get_literal(node)).into(),
            Term::Assertion(assertion) if assertion.get_kind() == kind => self.validate_assertion(node, id, assertion),
            Term::Assertion(_) => Valid,
        };
        self.depth -= 1;
        self.error_location = self.error_location.filter(|_| validity == Invalid);
        validity
    }

    /// When all options fail, the error is reported at their parent.
    fn validate_any(&mut self, options: impl IntoIterator<Item = (Node, Id)>) -> Validity {
        let validity = !conjoin(options.into_iter().map(|(node, option)| !self.validate(node, option)));
        self.error_location = None;
        validity
    }

    fn validate_link(&mut self, node: Node, id: Id, location: usize) -> Validity {
        let cache = self.document.get_cache(node);
        let cached = cache.and_then(|cache| cache.borrow().results.get(&id).map(|&is_valid| is_valid.into()));
        let validity = cached.or_else(|| self.provisional_results.get(&(node, id)).copied()).unwrap_or_else(|| {
            let validity = self.validate(node, self.terms.locations[location].body);
            match cache.filter(|_| validity != Unknown) {
                Some(cache) => drop(cache.borrow_mut().results.insert(id, validity == Valid)),
                None => drop(self.provisional_results.insert((node, id), validity)),
            }
            validity
        });
        self.error_location.get_or_insert(location);
        validity
    }

    fn validate_assertion(&mut self, node: Node, id: Id, assertion: &Assertion) -> Validity {
        let document = self.document;
        let is_closed = document.is_closed(node);
        let get_key = |child| document.is_key(child).then_some(child).filter(|&key| document.is_closed(key));
        match assertion {
            Assertion::AtLeast(bound) => (document.get_number(node) >= *bound).into(),
            Assertion::AtMost(bound) => (document.get_number(node) <= *bound).into(),
            Assertion::MultipleOf(divisor) => divisor.divides(&document.get_number(node)).into(),
            Assertion::Pattern(pattern) => pattern.is_match(&document.get_string(node)).map_or(Unknown, Validity::from),
            Assertion::Size(kind, count) => {
                let size = if *kind == Kind::String {
                    document.get_string(node).chars().count()
                } else {
                    document.get_size(node)
                };
                ResultCounts { valid: size as u64, ..ResultCounts::default() }.check(*count, is_closed)
            }
            Assertion::Contains(value, count) => self
                .count_children(node, id, |this, item, _| this.validate_any([(item, *value)]))
                .check(*count, is_closed),
            Assertion::Required(names) => {
                let is_listed = |key| names.contains_key(&*document.get_literal(key));
                let counts = self.count_children(node, id, |_, child, _| get_key(child).is_some_and(is_listed).into());
                counts.check(Count::at_least(names.len() as u64), is_closed)
            }
            Assertion::Prefix(values) => self.validate_children(node, id, |this, item| {
                values.get(document.get_ordinal(item)).map_or(Valid, |&value| this.validate(item, value))
            }),
            Assertion::Items { from, value } => self.validate_children(node, id, |this, item| {
                if document.get_ordinal(item) < *from { Valid } else { this.validate(item, *value) }
            }),
            Assertion::Unique => self.validate_children(node, id, |_, item| (!document.is_duplicate_item(item)).into()),
            Assertion::Properties(properties) => self.validate_children(node, id, |this, child| {
                let value = get_key(child).and_then(|key| properties.get(&*document.get_literal(key)));
                value.map_or(Valid, |&value| this.validate_member_value(document.get_next_sibling(child), value))
            }),
            Assertion::Members { keys, value } => self.validate_children(node, id, |this, child| {
                match get_key(child).map_or(Valid, |key| !this.validate_any([(key, *keys)])) {
                    Valid => Valid,
                    is_exempt => is_exempt.max(this.validate_member_value(document.get_next_sibling(child), *value)),
                }
            }),
        }
    }

    /// The conjunction of `validate_child` over the children that `node` has or will have.
    fn validate_children(
        &mut self,
        node: Node,
        id: Id,
        validate_child: impl Fn(&mut Self, Node) -> Validity,
    ) -> Validity {
        let counts =
            self.count_children(
                node,
                id,
                |this, child, counts| {
                    if counts.invalid > 0 { Invalid } else { validate_child(this, child) }
                },
            );
        match counts {
            ResultCounts { invalid: 1.., .. } => Invalid,
            ResultCounts { unknown: 0, .. } if self.document.is_closed(node) => Valid,
            _ => Unknown,
        }
    }

    /// Counts the results of `validate_child`, which also gets the counts so far. Resumes from the cache of assertion `id`.
    fn count_children(
        &mut self,
        node: Node,
        id: Id,
        validate_child: impl Fn(&mut Self, Node, ResultCounts) -> Validity,
    ) -> ResultCounts {
        let document = self.document;
        let get_cache = |child| {
            document.get_cache(child).filter(|_| (document.get_ordinal(child) + 1).is_multiple_of(CACHE_INTERVAL))
        };
        let (mut counts, mut next) = (ResultCounts::default(), None);
        for child in std::iter::successors(document.get_last_child(node), |&child| document.get_previous_sibling(child))
        {
            if let Some(valid) =
                get_cache(child).and_then(|cache| cache.borrow().valid_sibling_counts.get(&id).copied())
            {
                counts = ResultCounts { valid, unknown: 0, invalid: document.get_ordinal(child) as u64 + 1 - valid };
                break;
            }
            next = Some(child);
        }
        while let Some(child) = next {
            counts = counts.add(validate_child(self, child, counts));
            if let Some(cache) = get_cache(child).filter(|_| counts.unknown == 0) {
                cache.borrow_mut().valid_sibling_counts.insert(id, counts.valid);
            }
            next = document.get_next_sibling(child);
        }
        counts
    }

    /// Validates a member's value, which may not have started.
    fn validate_member_value(&mut self, value: Option<Node>, id: Id) -> Validity {
        match value {
            Some(value) => self.validate(value, id),
            None if self.terms.resolve(id) == FALSE => Invalid,
            None => Unknown,
        }
    }
}

fn conjoin(mut results: impl Iterator<Item = Validity>) -> Validity {
    results.try_fold(Valid, |worst, validity| (validity != Invalid).then(|| worst.min(validity))).unwrap_or(Invalid)
}

#[derive(Clone, Copy, Default)]
struct ResultCounts {
    valid: u64,
    unknown: u64,
    invalid: u64,
}

impl ResultCounts {
    fn add(mut self, result: Validity) -> Self {
        *match result {
            Valid => &mut self.valid,
            Unknown => &mut self.unknown,
            Invalid => &mut self.invalid,
        } += 1;
        self
    }

    /// Whether the number of `Valid` results is within `range`. Unless `is_complete`, any number may follow.
    fn check(self, range: Count, is_complete: bool) -> Validity {
        let max_count = if is_complete { self.valid + self.unknown } else { u64::MAX };
        if range.is_exceeded_by(self.valid) || max_count < range.min {
            Invalid
        } else if self.valid >= range.min && !range.is_exceeded_by(max_count) {
            Valid
        } else {
            Unknown
        }
    }
}
