//! Disjuncts: sets of values of one kind that a grammar can express directly, with no Boolean operator at their top level.

use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;

use super::decimal::{Decimal, Divisor};
use super::pattern::Pattern;
use super::term::{Assertion, Count, FALSE, Id, Kind, Literal, TRUE, Terms};

/// A union of literals and disjuncts.
#[derive(Clone, Default)]
pub struct Disjunction {
    /// Scalars known to be valid. `null`, `true` and `false` appear only here.
    pub literals: Vec<Literal>,
    pub disjuncts: Vec<Disjunct>,
}

#[derive(Clone, PartialEq)]
pub struct Disjunct {
    pub domain: Domain,
    /// The other branches of a `oneOf`. They are subtracted last, when the domain is smallest and few still overlap it.
    pub excluded: Vec<Id>,
    /// The domain over-approximates the schema, so the guard must validate the value.
    pub is_approximate: bool,
}

#[derive(Clone, PartialEq)]
pub enum Domain {
    Number(NumberDomain),
    String(StringDomain),
    Array(ArrayDomain),
    Object(ObjectDomain),
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct NumberDomain {
    pub min: Option<Decimal>,
    pub max: Option<Decimal>,
    /// Each with whether it must divide the number or must not.
    pub divisors: Vec<(Divisor, bool)>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct StringDomain {
    pub length: Count,
    /// Each with whether it must match or must not.
    pub patterns: Vec<(Pattern, bool)>,
    pub except: Vec<Literal>,
}

#[derive(Clone, PartialEq)]
pub struct ArrayDomain {
    pub size: Count,
    pub prefix: Vec<Id>,
    pub rest: Id,
    pub unique: bool,
    pub counters: Vec<MatchCounter>,
}

#[derive(Clone, Default, PartialEq)]
pub struct ObjectDomain {
    pub size: Count,
    /// In declared order.
    pub declared: IndexMap<Literal, Id, FxBuildHasher>,
    pub required: IndexSet<Literal, FxBuildHasher>,
    /// Constraints on single keys that come from negations. They declare no key.
    pub constrained: IndexMap<Literal, Id, FxBuildHasher>,
    /// Pairs of a term for keys and the term for their values.
    pub rules: Vec<(Id, Id)>,
    pub counters: Vec<MatchCounter>,
    /// The schema declares its keys, so the object is closed unless `extra_keys` is set.
    pub declares_keys: bool,
}

/// Counts the items from index `from`, or the members whose key satisfies `keys`, whose value satisfies `value`.
#[derive(Clone, Copy, PartialEq)]
pub struct MatchCounter {
    pub from: usize,
    pub keys: Id,
    pub value: Id,
    pub count: Count,
}

impl MatchCounter {
    fn of(value: Id, count: Count) -> Self {
        Self { from: 0, keys: TRUE, value, count }
    }
}

impl StringDomain {
    /// Whether every prefix extends to a string in the set.
    pub fn is_unbounded(&self) -> bool {
        self.patterns.is_empty() && self.length.max.is_none()
    }
}

impl Default for ArrayDomain {
    fn default() -> Self {
        Self { size: Count::default(), prefix: Vec::new(), rest: TRUE, unique: false, counters: Vec::new() }
    }
}

impl ArrayDomain {
    pub fn get_item(&self, index: usize) -> Id {
        self.prefix.get(index).copied().unwrap_or(self.rest)
    }

    fn containing(value: Id, count: Count, terms: &mut Terms) -> Self {
        match count {
            Count { min: 0, max: None } => Self::default(),
            Count { min: 0, max: Some(0) } => Self { rest: terms.not(value), ..Self::default() },
            _ => Self {
                size: Count::at_least(count.min),
                counters: vec![MatchCounter::of(value, count)],
                ..Self::default()
            },
        }
    }
}

impl ObjectDomain {
    /// The named keys, in declared order.
    pub fn collect_keys(&self) -> IndexSet<Literal, FxBuildHasher> {
        self.declared.keys().chain(&self.required).chain(self.constrained.keys()).cloned().collect()
    }

    fn with_constrained_key(key: &Literal, value: Id, required: bool) -> Self {
        let required = required.then(|| key.clone()).into_iter().collect();
        Self { constrained: [(key.clone(), value)].into_iter().collect(), required, ..Self::default() }
    }
}

impl Disjunction {
    /// All values of the kinds for which `is_included` is true.
    pub fn from_kinds(is_included: impl Fn(Kind) -> bool) -> Self {
        let keywords =
            ["null", "true", "false"].into_iter().filter(|keyword| is_included(Kind::of(keyword.as_bytes()[0])));
        let kinds =
            [Kind::Number, Kind::String, Kind::Array, Kind::Object].into_iter().filter(|&kind| is_included(kind));
        let disjuncts = kinds.map(|kind| Domain::with_size(kind, Count::default()).into());
        Self { literals: keywords.map(Into::into).collect(), disjuncts: disjuncts.collect() }
    }
}

impl From<Domain> for Disjunct {
    fn from(domain: Domain) -> Self {
        Self { domain, excluded: Vec::new(), is_approximate: false }
    }
}

impl Disjunct {
    /// The intersection, or `None` if the kinds differ.
    pub fn intersect(&self, other: &Self, terms: &mut Terms) -> Option<Self> {
        let domain = self.domain.intersect(&other.domain, terms)?;
        Some(Self {
            domain,
            excluded: concat_distinct(&self.excluded, &other.excluded),
            is_approximate: self.is_approximate || other.is_approximate,
        })
    }
}

impl Domain {
    pub fn get_kind(&self) -> Kind {
        match self {
            Self::Number(_) => Kind::Number,
            Self::String(_) => Kind::String,
            Self::Array(_) => Kind::Array,
            Self::Object(_) => Kind::Object,
        }
    }

    /// The approximate cost of a clone.
    pub fn get_weight(&self) -> usize {
        1 + match self {
            Self::Number(_) => 0,
            Self::String(strings) => strings.except.len(),
            Self::Array(arrays) => arrays.prefix.len(),
            Self::Object(objects) => objects.declared.len() + objects.required.len() + objects.rules.len(),
        }
    }

    pub fn with_size(kind: Kind, size: Count) -> Self {
        match kind {
            Kind::String => Self::String(StringDomain { length: size, ..StringDomain::default() }),
            Kind::Array => Self::Array(ArrayDomain { size, ..ArrayDomain::default() }),
            Kind::Object => Self::Object(ObjectDomain { size, ..ObjectDomain::default() }),
            _ => Self::Number(NumberDomain::default()),
        }
    }

    pub fn between(min: Option<Decimal>, max: Option<Decimal>) -> Self {
        Self::Number(NumberDomain { min, max, divisors: Vec::new() })
    }

    /// The values of the assertion's kind that satisfy it.
    pub fn satisfying(assertion: &Assertion, terms: &mut Terms) -> Self {
        let (array, object) = (ArrayDomain::default(), ObjectDomain::default());
        match assertion {
            Assertion::AtLeast(min) => Self::between(Some(min.clone()), None),
            Assertion::AtMost(max) => Self::between(None, Some(max.clone())),
            Assertion::MultipleOf(divisor) => {
                Self::Number(NumberDomain { divisors: vec![(*divisor, true)], ..NumberDomain::default() })
            }
            Assertion::Size(kind, size) => Self::with_size(*kind, *size),
            Assertion::Pattern(pattern) => {
                Self::String(StringDomain { patterns: vec![(pattern.clone(), true)], ..StringDomain::default() })
            }
            Assertion::Prefix(prefix) => Self::Array(ArrayDomain { prefix: prefix.clone(), ..array }),
            Assertion::Items { from, value } => {
                Self::Array(ArrayDomain { prefix: vec![TRUE; *from], rest: *value, ..array })
            }
            Assertion::Contains(value, count) => Self::Array(ArrayDomain::containing(*value, *count, terms)),
            Assertion::Unique => Self::Array(ArrayDomain { unique: true, ..array }),
            Assertion::Properties(properties) => Self::Object(ObjectDomain {
                declared: IndexMap::clone(properties),
                declares_keys: !properties.is_empty(),
                ..object
            }),
            Assertion::Required(names) => {
                Self::Object(ObjectDomain { required: names.keys().cloned().collect(), ..object })
            }
            &Assertion::Members { keys, value } => {
                Self::Object(ObjectDomain { rules: vec![(keys, value)], declares_keys: value != FALSE, ..object })
            }
        }
    }

    /// The values that violate the assertion. `Unique` is over-approximated by all arrays of two or more items.
    pub fn violating(assertion: &Assertion, terms: &mut Terms) -> Vec<Self> {
        match assertion {
            Assertion::AtLeast(min) => vec![Self::between(None, Some(min.next_down()))],
            Assertion::AtMost(max) => vec![Self::between(Some(max.next_up()), None)],
            Assertion::MultipleOf(divisor) => {
                vec![Self::Number(NumberDomain { divisors: vec![(*divisor, false)], ..NumberDomain::default() })]
            }
            Assertion::Size(kind, size) => size.complement().map(|size| Self::with_size(*kind, size)).collect(),
            Assertion::Pattern(pattern) => {
                vec![Self::String(StringDomain { patterns: vec![(pattern.clone(), false)], ..StringDomain::default() })]
            }
            Assertion::Prefix(prefix) => {
                let violating = |(index, &value)| {
                    let prefix = std::iter::repeat_n(TRUE, index).chain([terms.not(value)]).collect();
                    Self::Array(ArrayDomain {
                        prefix,
                        size: Count::at_least(index as u64 + 1),
                        ..ArrayDomain::default()
                    })
                };
                prefix.iter().enumerate().map(violating).collect()
            }
            &Assertion::Items { value, .. } | &Assertion::Members { value, .. } if terms.resolve(value) == TRUE => {
                Vec::new()
            }
            &Assertion::Items { from, value } => {
                let counters = vec![MatchCounter { from, ..MatchCounter::of(terms.not(value), Count::at_least(1)) }];
                vec![Self::Array(ArrayDomain {
                    size: Count::at_least(from as u64 + 1),
                    counters,
                    ..ArrayDomain::default()
                })]
            }
            Assertion::Contains(value, count) => {
                count.complement().map(|count| Self::Array(ArrayDomain::containing(*value, count, terms))).collect()
            }
            Assertion::Unique => vec![Self::with_size(Kind::Array, Count::at_least(2))],
            Assertion::Properties(properties) => properties
                .iter()
                .map(|(key, value)| Self::Object(ObjectDomain::with_constrained_key(key, terms.not(*value), true)))
                .collect(),
            Assertion::Required(names) => {
                names.keys().map(|key| Self::Object(ObjectDomain::with_constrained_key(key, FALSE, false))).collect()
            }
            &Assertion::Members { keys, value } => {
                let counters = vec![MatchCounter { keys, ..MatchCounter::of(terms.not(value), Count::at_least(1)) }];
                vec![Self::Object(ObjectDomain { counters, ..ObjectDomain::default() })]
            }
        }
    }

    pub fn intersect(&self, other: &Self, terms: &mut Terms) -> Option<Self> {
        Some(match (self, other) {
            (Self::Number(a), Self::Number(b)) => Self::Number(NumberDomain {
                min: a.min.iter().chain(&b.min).max().cloned(),
                max: a.max.iter().chain(&b.max).min().cloned(),
                divisors: concat_distinct(&a.divisors, &b.divisors),
            }),
            (Self::String(a), Self::String(b)) => Self::String(StringDomain {
                length: a.length.intersect(b.length),
                patterns: concat_distinct(&a.patterns, &b.patterns),
                except: a
                    .except
                    .iter()
                    .chain(&b.except)
                    .collect::<IndexSet<_, FxBuildHasher>>()
                    .into_iter()
                    .cloned()
                    .collect(),
            }),
            (Self::Array(a), Self::Array(b)) => Self::Array(ArrayDomain {
                size: a.size.intersect(b.size),
                prefix: (0..a.prefix.len().max(b.prefix.len()))
                    .map(|index| terms.all([a.get_item(index), b.get_item(index)]))
                    .collect(),
                rest: terms.all([a.rest, b.rest]),
                unique: a.unique || b.unique,
                counters: concat_distinct(&a.counters, &b.counters),
            }),
            (Self::Object(a), Self::Object(b)) => Self::Object(ObjectDomain {
                size: a.size.intersect(b.size),
                declared: merge_values(&a.declared, &b.declared, terms),
                required: &a.required | &b.required,
                constrained: merge_values(&a.constrained, &b.constrained, terms),
                rules: concat_distinct(&a.rules, &b.rules),
                counters: concat_distinct(&a.counters, &b.counters),
                declares_keys: a.declares_keys || b.declares_keys,
            }),
            _ => return None,
        })
    }
}

fn concat_distinct<T: Clone + PartialEq>(first: &[T], second: &[T]) -> Vec<T> {
    first.iter().chain(second.iter().filter(|item| !first.contains(item))).cloned().collect()
}

type Values = IndexMap<Literal, Id, FxBuildHasher>;

fn merge_values(first: &Values, second: &Values, terms: &mut Terms) -> Values {
    let mut merged = first.clone();
    for (key, &value) in second {
        merged.entry(key.clone()).and_modify(|both| *both = terms.all([*both, value])).or_insert(value);
    }
    merged
}
