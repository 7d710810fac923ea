//! Rewrites `unevaluatedItems` and `unevaluatedProperties` as assertions, one for each case in which their siblings hold.

use super::term::{Assertion, Id, Kind, TRUE, Term, Terms};
use crate::grammar::{GrammarError, check_cancellation};

const MAX_CASE_COUNT: usize = 1024;
const MAX_VISIT_COUNT: usize = 100_000;
const MAX_DEPTH: usize = 128;

pub struct Unevaluated {
    pub location: usize,
    pub kind: Kind,
    pub siblings: Id,
    pub value: Id,
}

impl Unevaluated {
    /// The body until `resolve_keywords` sets it. For an enclosing keyword of its kind, it evaluates everything.
    pub fn create_placeholder(terms: &mut Terms, kind: Kind) -> Id {
        terms.add_assertion(match kind {
            Kind::Array => Assertion::Items { from: 0, value: TRUE },
            _ => Assertion::Members { keys: TRUE, value: TRUE },
        })
    }
}

/// An equivalent term that evaluates nothing, because `not` discards annotations.
pub fn hide_annotations(terms: &mut Terms, rule: Id) -> Id {
    let negation = terms.not(rule);
    terms.not(negation)
}

/// The items or keys that are evaluated if the conditions hold.
#[derive(Clone, Default)]
struct EvaluationCase {
    conditions: Vec<Id>,
    prefix: usize,
    /// The keys of an object, or the items of an array, that satisfy any of these terms.
    evaluated: Vec<Id>,
}

pub fn resolve_keywords(terms: &mut Terms, keywords: &[Unevaluated]) -> Result<(), GrammarError> {
    let bodies: Vec<_> = keywords.iter().map(|keyword| build_body(terms, keyword)).collect::<Result<_, _>>()?;
    keywords.iter().zip(bodies).for_each(|(keyword, body)| terms.locations[keyword.location].body = body);
    Ok(())
}

fn build_body(terms: &mut Terms, keyword: &Unevaluated) -> Result<Id, GrammarError> {
    check_cancellation()?;
    let Some(cases) = (CaseCollector { terms, kind: keyword.kind, visit_count: 0 }).collect_cases(keyword.siblings, 0)
    else {
        return Err(GrammarError::Unsupported {
            pointer: terms.locations[keyword.location].pointer.clone(),
            problem: "too many sibling subschemas are conditional; declare the allowed keys or items instead".into(),
        });
    };
    let rule = |EvaluationCase { mut conditions, prefix, evaluated }| {
        let evaluated = terms.add(Term::Any(evaluated));
        let rule = match keyword.kind {
            Kind::Array => {
                Assertion::Items { from: prefix, value: terms.add(Term::Any(vec![evaluated, keyword.value])) }
            }
            _ => Assertion::Members { keys: terms.not(evaluated), value: keyword.value },
        };
        conditions.push(terms.add_assertion(rule));
        terms.add(Term::All(conditions))
    };
    let rules = cases.into_iter().map(rule).collect();
    Ok(terms.add(Term::Any(rules)))
}

struct CaseCollector<'a> {
    terms: &'a mut Terms,
    kind: Kind,
    visit_count: usize,
}

impl CaseCollector<'_> {
    /// Returns `None` past a limit. A case may understate what is evaluated, provided that another states all of it.
    fn collect_cases(&mut self, id: Id, depth: usize) -> Option<Vec<EvaluationCase>> {
        self.visit_count += 1;
        if self.visit_count > MAX_VISIT_COUNT || depth > MAX_DEPTH {
            return None;
        }
        let empty_case = || vec![EvaluationCase::default()];
        let cases = match &*self.terms.get(id).clone() {
            Term::Link(location) => self.collect_cases(self.terms.locations[*location].body, depth + 1)?,
            Term::All(parts) => parts
                .iter()
                .try_fold(empty_case(), |cases, &part| combine_cases(&cases, &self.collect_cases(part, depth + 1)?))?,
            Term::Any(options) => options.iter().try_fold(empty_case(), |cases, &option| {
                combine_cases(&cases, &[empty_case(), self.collect_conditional_cases(option, option, depth)?].concat())
            })?,
            Term::One(options) => {
                let each = options.iter().map(|&option| self.collect_conditional_cases(option, option, depth));
                [empty_case(), each.collect::<Option<Vec<_>>>()?.concat()].concat()
            }
            &Term::If { test, then, otherwise } => {
                let (then_branch, failed) = (self.terms.add(Term::All(vec![test, then])), self.terms.not(test));
                [
                    empty_case(),
                    self.collect_conditional_cases(test, then_branch, depth)?,
                    self.collect_conditional_cases(failed, otherwise, depth)?,
                ]
                .concat()
            }
            Term::Assertion(assertion) if assertion.get_kind() == self.kind => vec![self.get_evaluated(assertion)],
            _ => empty_case(),
        };
        (cases.len() <= MAX_CASE_COUNT).then_some(cases)
    }

    /// The cases in which a subschema that applies under `condition` evaluates something.
    fn collect_conditional_cases(&mut self, condition: Id, id: Id, depth: usize) -> Option<Vec<EvaluationCase>> {
        let mut cases = self.collect_cases(id, depth + 1)?;
        cases.retain(|case| case.prefix > 0 || !case.evaluated.is_empty());
        cases.iter_mut().for_each(|case| case.conditions.insert(0, condition));
        Some(cases)
    }

    fn get_evaluated(&mut self, assertion: &Assertion) -> EvaluationCase {
        let evaluated = match assertion {
            Assertion::Prefix(items) => return EvaluationCase { prefix: items.len(), ..EvaluationCase::default() },
            Assertion::Items { .. } => TRUE,
            Assertion::Contains(evaluated, _) | Assertion::Members { keys: evaluated, .. } => *evaluated,
            Assertion::Properties(properties) => self.terms.add(Term::Literals(properties.keys().cloned().collect())),
            _ => return EvaluationCase::default(),
        };
        EvaluationCase { evaluated: vec![evaluated], ..EvaluationCase::default() }
    }
}

fn combine_cases(left: &[EvaluationCase], right: &[EvaluationCase]) -> Option<Vec<EvaluationCase>> {
    let join = |a: &EvaluationCase, b: &EvaluationCase| EvaluationCase {
        conditions: [&a.conditions[..], &b.conditions].concat(),
        prefix: a.prefix.max(b.prefix),
        evaluated: [&a.evaluated[..], &b.evaluated].concat(),
    };
    (left.len() * right.len() <= MAX_CASE_COUNT)
        .then(|| left.iter().flat_map(|a| right.iter().map(move |b| join(a, b))).collect())
}
