//! Converts a term to disjunctive normal form. Nested values remain terms, so recursive schemas terminate.
//!
//! The result contains every valid value. Past a size limit, a conjunct is dropped and the disjuncts are approximate.

use std::collections::BTreeSet;
use std::rc::Rc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::decimal::Decimal;
use super::disjunct::{Disjunct, Disjunction, Domain, StringDomain};
use super::lexeme::LexemeCache;
use super::term::{Assertion, Count, Id, Kind, Literal, TRUE, Term, Terms};
use super::validator::{Validity, validate_literal};
use crate::grammar::{GrammarError, check_cancellation};

/// The number of disjuncts to which a conjunction may grow.
const MAX_PRODUCT_SIZE: usize = 128;
/// The guard enforces the exclusivity of a larger `oneOf`.
const MAX_BRANCH_COUNT: usize = 256;
const MAX_DEPTH: usize = 200;
/// Past this much work, optional refinements are left to the guard.
const SOFT_WORK_LIMIT: usize = 1_000_000;
const MAX_WORK: usize = 20 * SOFT_WORK_LIMIT;

pub struct Expander<'a> {
    pub terms: &'a mut Terms,
    pub lexemes: LexemeCache,
    /// Set during an emptiness check. Expansions then run no nested checks, which bounds the recursion.
    pub is_checking_emptiness: bool,
    expanded: FxHashMap<(Id, bool, bool), Rc<Disjunction>>,
    depth: usize,
    work: usize,
}

impl<'a> Expander<'a> {
    pub fn new(terms: &'a mut Terms) -> Self {
        Self {
            terms,
            lexemes: LexemeCache::default(),
            is_checking_emptiness: false,
            expanded: FxHashMap::default(),
            depth: 0,
            work: 0,
        }
    }

    pub fn add_work(&mut self, work: usize) -> Result<(), GrammarError> {
        check_cancellation()?;
        self.work += work;
        if self.work > MAX_WORK {
            return Err(GrammarError::TooComplex {
                problem: format!("expanding the schema's branches exceeded {MAX_WORK} steps"),
            });
        }
        Ok(())
    }

    pub fn is_over_soft_limit(&self) -> bool {
        self.work > SOFT_WORK_LIMIT
    }

    /// The values for which the term evaluates to `polarity`.
    pub fn expand(&mut self, id: Id, polarity: bool) -> Result<Rc<Disjunction>, GrammarError> {
        let key = (id, polarity, self.is_checking_emptiness);
        if let Some(disjunction) = self.expanded.get(&key) {
            return Ok(disjunction.clone());
        }
        self.depth += 1;
        let disjunction = match *self.terms.get(id).clone() {
            Term::Link(location) if self.depth > MAX_DEPTH => {
                return Err(GrammarError::Unsupported {
                    pointer: self.terms.locations[location].pointer.clone(),
                    problem: "it is recursive, or nested too deeply, without descending into an item or a property"
                        .into(),
                });
            }
            Term::Link(location) => self.expand(self.terms.locations[location].body, polarity)?,
            Term::Not(inner) => self.expand(inner, !polarity)?,
            ref term => {
                let mut disjunction = self.expand_term(term, polarity)?;
                if matches!(term, Term::All(_) | Term::Any(_) | Term::One(_)) {
                    self.retain_valid_literals(&mut disjunction.literals, id, polarity)?;
                }
                self.add_work(
                    1 + disjunction.disjuncts.iter().map(|disjunct| disjunct.domain.get_weight()).sum::<usize>(),
                )?;
                Rc::new(disjunction)
            }
        };
        self.depth -= 1;
        self.expanded.insert(key, disjunction.clone());
        Ok(disjunction)
    }

    fn retain_valid_literals(
        &mut self,
        literals: &mut Vec<Literal>,
        id: Id,
        polarity: bool,
    ) -> Result<(), GrammarError> {
        let distinct: IndexSet<_, FxBuildHasher> = literals.drain(..).collect();
        match **self.terms.get(id) {
            Term::All(_) if !polarity => literals.extend(distinct),
            Term::Any(_) if polarity => literals.extend(distinct),
            ref term => {
                let parts =
                    if let Term::All(parts) | Term::Any(parts) | Term::One(parts) = term { parts.len() } else { 1 };
                self.add_work(distinct.len() * (1 + parts / 8))?;
                let expected = Validity::from(polarity);
                for literal in distinct {
                    check_cancellation()?;
                    if validate_literal(self.terms, &literal, id) == expected {
                        literals.push(literal);
                    }
                }
            }
        }
        Ok(())
    }

    /// The literals of a conjunction or a `oneOf` are candidates, which `retain_valid_literals` filters.
    fn expand_term(&mut self, term: &Term, polarity: bool) -> Result<Disjunction, GrammarError> {
        Ok(match (term, polarity) {
            (Term::All(parts), true) | (Term::Any(parts), false) => self.expand_intersection(parts, polarity)?,
            (Term::Any(options), true) | (Term::All(options), false) => self.expand_union(options, polarity)?,
            (Term::One(options), true) => self.expand_one_of(options)?,
            (Term::One(options), false) => self.expand_negated_one_of(options)?,
            (&Term::If { test, then, otherwise }, _) => {
                let [then, otherwise] = [then, otherwise].map(|id| if polarity { id } else { self.terms.not(id) });
                let failed = self.terms.not(test);
                let branches = [self.terms.all([test, then]), self.terms.all([failed, otherwise])];
                self.expand_union(&branches, true)?
            }
            (Term::Kind(expected), _) => Disjunction::from_kinds(|kind| (kind == *expected) == polarity),
            (Term::Literals(literals), true) => {
                Disjunction { literals: literals.iter().cloned().collect(), disjuncts: Vec::new() }
            }
            (Term::Literals(literals), false) => complement_literals(literals),
            (Term::Assertion(assertion), true) => {
                let mut disjunction = Disjunction::from_kinds(|kind| kind != assertion.get_kind());
                disjunction.disjuncts.push(Domain::satisfying(assertion, self.terms).into());
                disjunction
            }
            (Term::Assertion(assertion), false) => {
                let disjunct =
                    |domain: Domain| Disjunct { is_approximate: *assertion == Assertion::Unique, ..domain.into() };
                Disjunction {
                    literals: Vec::new(),
                    disjuncts: Domain::violating(assertion, self.terms).into_iter().map(disjunct).collect(),
                }
            }
            (Term::Link(_) | Term::Not(_), _) => unreachable!("`expand` steps through these"),
        })
    }

    fn expand_union(&mut self, options: &[Id], polarity: bool) -> Result<Disjunction, GrammarError> {
        let mut union = Disjunction::default();
        for &option in options {
            let option = self.expand(option, polarity)?;
            union.literals.extend_from_slice(&option.literals);
            union.disjuncts.extend_from_slice(&option.disjuncts);
        }
        for kind in [Kind::Number, Kind::String, Kind::Array, Kind::Object] {
            let unconstrained = Disjunct::from(Domain::with_size(kind, Count::default()));
            if union.disjuncts.contains(&unconstrained) {
                // An object that declares keys is kept, because it determines the keys of a closed object.
                union.disjuncts.retain(|disjunct| match &disjunct.domain {
                    Domain::Object(objects) if objects.declares_keys => true,
                    domain => domain.get_kind() != kind,
                });
                union.disjuncts.push(unconstrained);
            }
        }
        Ok(union)
    }

    fn expand_intersection(&mut self, parts: &[Id], polarity: bool) -> Result<Disjunction, GrammarError> {
        let Some((&first, rest)) = parts.split_first() else { return Ok(Disjunction::from_kinds(|_| true)) };
        let mut intersection = Disjunction::clone(&*self.expand(first, polarity)?);
        for &part in rest {
            let part = self.expand(part, polarity)?;
            intersection.literals.extend_from_slice(&part.literals);
            let limit = intersection.disjuncts.len().max(part.disjuncts.len()).max(MAX_PRODUCT_SIZE);
            match self.intersect_pairwise(&intersection.disjuncts, &part.disjuncts, limit)? {
                Some(disjuncts) => intersection.disjuncts = disjuncts,
                None => intersection.disjuncts = approximate_product(intersection.disjuncts, &part.disjuncts),
            }
        }
        Ok(intersection)
    }

    /// Returns `None` if there are more than `limit` disjuncts.
    pub fn intersect_pairwise(
        &mut self,
        left: &[Disjunct],
        right: &[Disjunct],
        limit: usize,
    ) -> Result<Option<Vec<Disjunct>>, GrammarError> {
        let mut product = Vec::new();
        for disjunct in left {
            let mut parts = Vec::new();
            for other in right.iter().filter(|other| other.domain.get_kind() == disjunct.domain.get_kind()) {
                self.add_work(disjunct.domain.get_weight() + other.domain.get_weight())?;
                parts.extend(disjunct.intersect(other, self.terms));
            }
            if parts.contains(disjunct) {
                parts = vec![disjunct.clone()];
            }
            let branches = parts.len() > 1 && !self.is_checking_emptiness && !self.is_over_soft_limit();
            for part in parts {
                if !(branches && (product.contains(&part) || self.is_empty(&part.domain)?)) {
                    product.push(part);
                }
            }
            if product.len() > limit {
                return Ok(None);
            }
        }
        Ok(Some(product))
    }

    fn expand_one_of(&mut self, options: &[Id]) -> Result<Disjunction, GrammarError> {
        let mut union = Disjunction::default();
        for (index, &option) in options.iter().enumerate() {
            let option = self.expand(option, true)?;
            union.literals.extend_from_slice(&option.literals);
            for mut disjunct in option.disjuncts.iter().cloned() {
                if options.len() > MAX_BRANCH_COUNT {
                    disjunct.is_approximate = true;
                } else {
                    disjunct.excluded.extend(options[..index].iter().chain(&options[index + 1..]));
                }
                union.disjuncts.push(disjunct);
            }
        }
        Ok(union)
    }

    fn expand_negated_one_of(&mut self, options: &[Id]) -> Result<Disjunction, GrammarError> {
        self.add_work(options.len() * options.len())?;
        let any = self.terms.add(Term::Any(options.to_vec()));
        let mut cases = vec![self.terms.not(any)];
        for (index, &option) in options.iter().enumerate() {
            let later = self.terms.add(Term::Any(options[index + 1..].to_vec()));
            cases.push(self.terms.all([option, later]));
        }
        self.expand_union(&cases, true)
    }
}

/// Over-approximates a product that is too large. The keys that `others` declare must remain allowed.
fn approximate_product(mut disjuncts: Vec<Disjunct>, others: &[Disjunct]) -> Vec<Disjunct> {
    let others =
        others.iter().filter_map(|other| if let Domain::Object(other) = &other.domain { Some(other) } else { None });
    let keys: IndexSet<_> = others.flat_map(|other| other.declared.keys().chain(&other.required)).collect();
    for disjunct in &mut disjuncts {
        disjunct.is_approximate = true;
        if let Domain::Object(objects) = &mut disjunct.domain {
            keys.iter().for_each(|&key| _ = objects.declared.entry(key.clone()).or_insert(TRUE));
        }
    }
    disjuncts
}

fn complement_literals(literals: &BTreeSet<Literal>) -> Disjunction {
    let of_kind = |kind| literals.iter().filter(move |literal| Kind::of(literal.as_bytes()[0]) == kind);
    let mut rest = Disjunction::from_kinds(|kind| !matches!(kind, Kind::Number | Kind::String));
    rest.literals.retain(|keyword| !literals.contains(keyword));
    rest.disjuncts.push(
        Domain::String(StringDomain { except: of_kind(Kind::String).cloned().collect(), ..StringDomain::default() })
            .into(),
    );
    let mut min = None;
    for number in of_kind(Kind::Number).map(|text| Decimal::parse(text)).collect::<BTreeSet<_>>() {
        rest.disjuncts.push(Domain::between(min.replace(number.next_up()), Some(number.next_down())).into());
    }
    rest.disjuncts.push(Domain::between(min, None).into());
    rest
}
