//! Converts a parsed pattern to a regular expression over the JSON text of the strings that contain a match.
//!
//! An anchor or a lookahead constrains the rest of the string, and a lookbehind the text before it, so each is
//! converted together with that context. What cannot be converted is approximated by a superset.

use fancy_regex::{Assertion, Expr, LookAround};
use llguidance::derivre::RegexAst::{self, And, Concat, EmptyString, NoMatch, Not, Or, Repeat};
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Class, Dot, Hir, HirKind};

use super::characters::{build_any_character, build_closing_quote, encode_class, encode_literal};
use super::word_boundary::simplify_word_boundary;
use crate::grammar::llguidance::{create_repetition, simplify_repetitions};

/// Bounds the nesting that assertions cause.
const MAX_ASSERTIONS: usize = 256;
/// Each branch that has an assertion copies the continuation, and each backreference its group.
const MAX_COPIES: usize = 64;

pub struct JsonRegex {
    /// Matches the JSON text after the opening quote.
    pub regex: RegexAst,
    pub is_exact: bool,
    pub has_lookaround: bool,
}

/// What may follow a match.
#[derive(Clone)]
pub enum Continuation {
    /// Any characters, and the closing quote.
    AnyString,
    /// Any bytes, for an expression that is intersected with a well-formed string. Its complement becomes empty as
    /// soon as a match ends, where with `AnyString` the lexer would search up to `maxLength` to prove that.
    AnyBytes,
    Regex(RegexAst),
}

impl Continuation {
    fn into_regex(self) -> RegexAst {
        match self {
            Self::AnyString => Concat(vec![repeat_any_character(0), build_closing_quote()]),
            Self::AnyBytes => Not(Box::new(NoMatch)),
            Self::Regex(regex) => regex,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Position {
    Start,
    AfterStart,
    Unknown,
}

/// The assertion-free part of the pattern that directly precedes a node.
#[derive(Clone)]
struct Prefix {
    items: Vec<RegexAst>,
    min_char_count: usize,
    /// Whether it spans all of the string before the node.
    is_from_start: bool,
}

impl Prefix {
    fn new(position: Position) -> Self {
        Self { items: Vec::new(), min_char_count: 0, is_from_start: position == Position::Start }
    }

    fn extend(&mut self, items: Vec<Hir>) {
        if !items.is_empty() {
            let hir = simplify_repetitions(Hir::concat(items));
            self.min_char_count = self.min_char_count.saturating_add(count_characters(&hir).0);
            self.items.push(encode_hir(&hir));
        }
    }

    fn concat(self, rest: RegexAst) -> RegexAst {
        match rest {
            NoMatch => NoMatch,
            rest if self.items.is_empty() => rest,
            Concat(items) => Concat(self.items.into_iter().chain(items).collect()),
            rest => Concat(self.items.into_iter().chain([rest]).collect()),
        }
    }
}

pub fn convert_pattern(pattern: &Expr, continuation: Continuation) -> Result<JsonRegex, String> {
    let mut converter = Converter { groups: Vec::new(), is_exact: true, assertion_count: 0, copy_count: 1 };
    collect_groups(pattern, &mut converter.groups);
    let has_lookaround = contains(pattern, |node| matches!(node, Expr::LookAround(..)));
    let mut prefix = Prefix::new(Position::Start);
    if !contains(pattern, |node| matches!(node, Expr::Assertion(Assertion::StartText))) {
        prefix.items.push(repeat_any_character(0));
        let regex = converter.convert(prefix, pattern, continuation, Position::Unknown)?;
        return Ok(JsonRegex { regex, is_exact: converter.is_exact, has_lookaround });
    }
    let at_start = converter.convert(prefix.clone(), pattern, continuation.clone(), Position::Start)?;
    let is_exact = converter.is_exact;
    prefix.items.push(repeat_any_character(1));
    Ok(match converter.convert(prefix, pattern, continuation, Position::AfterStart)? {
        NoMatch => JsonRegex { regex: at_start, is_exact, has_lookaround },
        later => JsonRegex { regex: Or(vec![at_start, later]), is_exact: converter.is_exact, has_lookaround },
    })
}

struct Converter<'a> {
    /// In the order of their numbers.
    groups: Vec<&'a Expr>,
    is_exact: bool,
    assertion_count: usize,
    copy_count: usize,
}

impl Converter<'_> {
    /// The concatenation of `prefix`, `node` and `rest`, where `node` is at `position`.
    fn convert(
        &mut self,
        mut prefix: Prefix,
        node: &Expr,
        rest: Continuation,
        position: Position,
    ) -> Result<RegexAst, String> {
        if !contains(node, is_assertion) || self.assertion_count > MAX_ASSERTIONS {
            prefix.extend(vec![self.convert_without_context(node)?]);
            return Ok(prefix.concat(rest.into_regex()));
        }
        if !prefix.items.is_empty() && !contains(node, is_lookbehind) {
            return Ok(prefix.concat(self.convert(Prefix::new(position), node, rest, position)?));
        }
        self.assertion_count += 1;
        Ok(match node {
            Expr::Assertion(Assertion::StartText) => {
                self.is_exact &= position != Position::Unknown;
                if position == Position::AfterStart { NoMatch } else { rest.into_regex() }
            }
            Expr::Assertion(Assertion::EndText) => match rest {
                Continuation::Regex(rest) => And(vec![rest, build_closing_quote()]),
                _ => build_closing_quote(),
            },
            Expr::Group(inner) => self.convert(prefix, inner, rest, position)?,
            Expr::Concat(nodes) => self.convert_sequence(prefix, nodes, rest, position)?,
            Expr::Alt(branches) if self.reserve_copies(&rest, branches.len()) => {
                let convert_branch = |branch| self.convert(prefix.clone(), branch, rest.clone(), position);
                Or(branches.iter().map(convert_branch).collect::<Result<_, _>>()?)
            }
            Expr::Repeat { child, lo: 0, hi: 1, .. } if self.reserve_copies(&rest, 2) => {
                Or(vec![self.convert(prefix.clone(), child, rest.clone(), position)?, prefix.concat(rest.into_regex())])
            }
            Expr::LookAround(inner, kind @ (LookAround::LookAhead | LookAround::LookAheadNeg)) => {
                let was_exact = std::mem::replace(&mut self.is_exact, true);
                let lookahead = self.convert(Prefix::new(position), inner, Continuation::AnyBytes, position)?;
                let condition = match kind {
                    LookAround::LookAhead => Some(lookahead),
                    // The complement of a superset would exclude valid strings.
                    _ => self.is_exact.then(|| Not(Box::new(lookahead))),
                };
                self.is_exact &= was_exact;
                prefix.concat(And([rest.into_regex()].into_iter().chain(condition).collect()))
            }
            Expr::LookAround(..) => self.convert_sequence(prefix, std::slice::from_ref(node), rest, position)?,
            _ => {
                prefix.extend(vec![self.convert_without_context(node)?]);
                prefix.concat(rest.into_regex())
            }
        })
    }

    /// Splits `nodes` at their assertions from left to right, and then joins the segments from right to left.
    fn convert_sequence(
        &mut self,
        mut prefix: Prefix,
        nodes: &[Expr],
        mut rest: Continuation,
        mut position: Position,
    ) -> Result<RegexAst, String> {
        let (mut segments, mut items) = (Vec::new(), Vec::new());
        for index in 0..nodes.len() {
            let node = simplify_word_boundary(nodes, index);
            let next_position = advance_position(node, position);
            if contains(node, is_assertion) {
                prefix.extend(std::mem::take(&mut items));
            }
            match node {
                Expr::LookAround(inner, kind) if is_lookbehind(node) => {
                    self.apply_lookbehind(&mut prefix, inner, *kind == LookAround::LookBehindNeg)?
                }
                _ if contains(node, is_assertion) => {
                    segments.push((std::mem::replace(&mut prefix, Prefix::new(next_position)), node, position))
                }
                _ => items.push(self.convert_without_context(node)?),
            }
            position = next_position;
        }
        prefix.extend(items);
        if !prefix.items.is_empty() {
            rest = Continuation::Regex(prefix.concat(rest.into_regex()));
        }
        for (prefix, node, position) in segments.into_iter().rev() {
            rest = Continuation::Regex(self.convert(prefix, node, rest, position)?);
        }
        Ok(rest.into_regex())
    }

    /// Exact if all the text that the lookbehind can read is within `prefix`. Otherwise it is ignored.
    fn apply_lookbehind(&mut self, prefix: &mut Prefix, inner: &Expr, is_negated: bool) -> Result<(), String> {
        let was_exact = std::mem::replace(&mut self.is_exact, true);
        let suffix = self.convert_without_context(inner)?;
        self.assertion_count += 1;
        self.is_exact &= self.assertion_count <= MAX_ASSERTIONS
            && (prefix.is_from_start || count_characters(&suffix).1 <= prefix.min_char_count);
        if self.is_exact {
            let condition = Concat(vec![repeat_any_character(0), encode_hir(&suffix)]);
            let text = Concat(std::mem::take(&mut prefix.items));
            prefix.items.push(And(vec![text, if is_negated { Not(Box::new(condition)) } else { condition }]));
        }
        self.is_exact &= was_exact;
        Ok(())
    }

    fn reserve_copies(&mut self, rest: &Continuation, factor: usize) -> bool {
        if matches!(rest, Continuation::Regex(regex) if !matches!(regex, RegexAst::Byte(_))) {
            self.copy_count = self.copy_count.saturating_mul(factor);
        }
        self.copy_count <= MAX_COPIES
    }

    /// Ignores the assertions within `node`.
    fn convert_without_context(&mut self, node: &Expr) -> Result<Hir, String> {
        let mut convert_all =
            |nodes: &[Expr]| nodes.iter().map(|node| self.convert_without_context(node)).collect::<Result<_, _>>();
        Ok(match node {
            Expr::Empty => Hir::empty(),
            Expr::Any { newline: true, .. } => Hir::dot(Dot::AnyChar),
            Expr::Literal { val, casei: false } => Hir::literal(val.as_bytes()),
            Expr::Literal { val, casei } => parse_regex(&regex_syntax::escape(val), *casei)?,
            Expr::Delegate { inner, casei } => parse_regex(inner, *casei)?,
            Expr::Concat(nodes) => Hir::concat(convert_all(nodes)?),
            Expr::Alt(branches) => Hir::alternation(convert_all(branches)?),
            Expr::Group(inner) => self.convert_without_context(inner)?,
            Expr::Repeat { lo, hi, .. } if lo > hi => return Err(format!("in {{{lo},{hi}}}, min exceeds max")),
            Expr::Repeat { child, lo, hi, .. } => {
                let (min, max) = (u32::try_from(*lo).unwrap_or(u32::MAX), u32::try_from(*hi).ok());
                create_repetition(self.convert_without_context(child)?, min, max)
            }
            // It repeats a match of its group, which at least bounds the text that the guard checks.
            &Expr::Backref { group, casei: false }
                if (1..=self.groups.len()).contains(&group) && self.copy_count < MAX_COPIES =>
            {
                (self.is_exact, self.copy_count) = (false, self.copy_count + 1);
                self.convert_without_context(self.groups[group - 1])?
            }
            _ => {
                self.is_exact = false;
                match node {
                    Expr::Assertion(_) | Expr::LookAround(..) => Hir::empty(),
                    Expr::AtomicGroup(inner) => self.convert_without_context(inner)?,
                    Expr::Conditional { condition, true_branch, false_branch }
                        if matches!(**condition, Expr::BackrefExistsCondition { .. }) =>
                    {
                        let branches = [true_branch, false_branch].map(|branch| self.convert_without_context(branch));
                        Hir::alternation(branches.into_iter().collect::<Result<_, _>>()?)
                    }
                    _ => create_repetition(Hir::dot(Dot::AnyChar), 0, None),
                }
            }
        })
    }
}

fn repeat_any_character(min: u32) -> RegexAst {
    Repeat(Box::new(build_any_character()), min, u32::MAX)
}

fn parse_regex(source: &str, ignores_case: bool) -> Result<Hir, String> {
    let hir = ParserBuilder::new().case_insensitive(ignores_case).build().parse(source);
    match hir.map_err(|error| error.to_string())? {
        hir if hir.properties().look_set().is_empty() => Ok(hir),
        _ => Err(format!("{source} is not a character class")),
    }
}

/// The JSON text of what `hir` matches. It has no assertions.
fn encode_hir(hir: &Hir) -> RegexAst {
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => EmptyString,
        HirKind::Literal(literal) => encode_literal(&String::from_utf8_lossy(&literal.0)),
        HirKind::Class(Class::Unicode(class)) => encode_class(class.clone()),
        HirKind::Class(Class::Bytes(class)) => class.to_unicode_class().map_or(NoMatch, encode_class),
        HirKind::Capture(capture) => encode_hir(&capture.sub),
        HirKind::Concat(items) => Concat(items.iter().map(encode_hir).collect()),
        HirKind::Alternation(branches) => Or(branches.iter().map(encode_hir).collect()),
        HirKind::Repetition(repetition) => {
            Repeat(Box::new(encode_hir(&repetition.sub)), repetition.min, repetition.max.unwrap_or(u32::MAX))
        }
    }
}

/// The minimum and maximum length of a match, saturating at `usize::MAX`.
fn count_characters(hir: &Hir) -> (usize, usize) {
    let counts = hir.kind().subs().iter().map(count_characters);
    match hir.kind() {
        HirKind::Class(_) => (1, 1),
        HirKind::Literal(literal) => {
            let count = String::from_utf8_lossy(&literal.0).chars().count();
            (count, count)
        }
        HirKind::Repetition(repetition) => {
            let (min, max) = count_characters(&repetition.sub);
            let max_count = repetition.max.map_or(usize::MAX, |count| count as usize);
            (min.saturating_mul(repetition.min as usize), max.saturating_mul(max_count))
        }
        HirKind::Alternation(_) => counts.fold((usize::MAX, 0), |all, one| (all.0.min(one.0), all.1.max(one.1))),
        _ => counts.fold((0, 0), |sum, one| (sum.0.saturating_add(one.0), sum.1.saturating_add(one.1))),
    }
}

fn collect_groups<'a>(node: &'a Expr, groups: &mut Vec<&'a Expr>) {
    groups.extend(matches!(node, Expr::Group(_)).then_some(node));
    node.children_iter().for_each(|child| collect_groups(child, groups));
}

fn contains(node: &Expr, predicate: fn(&Expr) -> bool) -> bool {
    predicate(node) || node.has_descendant(predicate)
}

fn is_assertion(node: &Expr) -> bool {
    matches!(node, Expr::Assertion(_) | Expr::LookAround(..))
}

fn is_lookbehind(node: &Expr) -> bool {
    matches!(node, Expr::LookAround(_, LookAround::LookBehind | LookAround::LookBehindNeg))
}

fn advance_position(node: &Expr, position: Position) -> Position {
    match node {
        _ if position == Position::AfterStart => position,
        Expr::Empty | Expr::Assertion(_) | Expr::LookAround(..) => position,
        Expr::Literal { .. } | Expr::Delegate { .. } | Expr::Any { .. } => Position::AfterStart,
        Expr::Group(inner) => advance_position(inner, position),
        Expr::Repeat { child, lo: 1.., .. } => advance_position(child, position),
        Expr::Concat(nodes) => nodes.iter().fold(position, |position, node| advance_position(node, position)),
        Expr::Alt(branches) => {
            let positions = branches.iter().map(|branch| advance_position(branch, position));
            positions.reduce(|all, one| if all == one { all } else { Position::Unknown }).unwrap_or(position)
        }
        _ => Position::Unknown,
    }
}
