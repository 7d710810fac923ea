//! The JSON text of a set of strings or numbers, as one regular expression.

use std::collections::hash_map::Entry;
use std::rc::Rc;

use llguidance::derivre::RegexAst::{self, And, Byte, Concat, Literal, MultipleOf, Not, Or, Regex, Repeat};
use llguidance::derivre::RegexBuilder;
use rustc_hash::FxHashMap;

use super::decimal::{Decimal, Divisor};
use super::disjunct::{NumberDomain, StringDomain};
use super::numerals;
use super::pattern::{build_any_character, build_closing_quote};
use super::term::Count;
use crate::grammar::{ByteCursor, GrammarError, check_cancellation};

/// The fuel for one emptiness check. The lexer repeats such checks, so a more expensive lexeme is over-approximated.
const MAX_FUEL: u64 = 200_000;
/// The lexer has a state for each remainder, and computes them in 32 bits.
const MAX_DIVISOR: Divisor = Divisor { units: 10_000, scale: 8 };
/// A double holds this many decimal digits exactly.
const EXACT_DIGITS: i32 = 15;
const MAX_SAFE_INTEGER: f64 = ((1_u64 << 53) - 1) as f64;

const NON_INTEGER: &str = r"-?[0-9]{1,15}\.[0-9]*[1-9][0-9]*([eE]-[0-9]+)?|-?[1-9][eE]-[0-9]+";

/// One character in any JSON encoding. A surrogate pair counts as one, and a lone surrogate is rejected.
const ANY_ENCODING: &str = concat!(
    r#"[^"\\\x00-\x1F]|\\(["\\/bfnrt]|u("#,
    r"[0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))",
);

/// Whether `cursor`, which is just after an opening quote, is in a value that only its length constrains. Such a
/// string alone has `ANY_ENCODING`. The cursor is unchanged afterwards.
pub fn is_at_free_string(cursor: &mut dyn ByteCursor) -> bool {
    const ESCAPED_LETTER: &[u8] = br"\u0041";
    let pushed_count = ESCAPED_LETTER.iter().take_while(|&&byte| cursor.push(byte)).count();
    cursor.pop(pushed_count);
    pushed_count == ESCAPED_LETTER.len()
}

pub struct Lexeme {
    pub text: RegexAst,
    /// The regex over-approximates the set.
    pub is_approximate: bool,
}

/// Each method returns `None` for an empty set.
#[derive(Default)]
pub struct LexemeCache {
    strings: FxHashMap<(StringDomain, bool), Option<Rc<Lexeme>>>,
    numbers: FxHashMap<NumberDomain, Option<Rc<Lexeme>>>,
}

impl LexemeCache {
    /// A key has only its canonical encoding, so that equal keys have equal text.
    pub fn get_string(&mut self, strings: &StringDomain, is_key: bool) -> Result<Option<Rc<Lexeme>>, GrammarError> {
        let is_free = strings.patterns.is_empty() && strings.except.is_empty();
        let entry = self.strings.entry((strings.clone(), is_free && !is_key));
        get_or_build(entry, |(strings, allows_any_encoding)| build_string(strings, *allows_any_encoding))
    }

    pub fn get_number(&mut self, numbers: &NumberDomain) -> Result<Option<Rc<Lexeme>>, GrammarError> {
        get_or_build(self.numbers.entry(numbers.clone()), build_number)
    }
}

fn get_or_build<K>(
    entry: Entry<K, Option<Rc<Lexeme>>>,
    build: impl FnOnce(&K) -> Result<Option<Lexeme>, GrammarError>,
) -> Result<Option<Rc<Lexeme>>, GrammarError> {
    Ok(match entry {
        Entry::Occupied(entry) => entry.get().clone(),
        Entry::Vacant(entry) => {
            let lexeme = build(entry.key())?.map(Rc::new);
            entry.insert(lexeme).clone()
        }
    })
}

fn build_string(strings: &StringDomain, allows_any_encoding: bool) -> Result<Option<Lexeme>, GrammarError> {
    let StringDomain { length, patterns, except } = strings;
    let contradicts = patterns.iter().any(|(pattern, polarity)| patterns.contains(&(pattern.clone(), !polarity)));
    if length.is_empty() || contradicts {
        return Ok(None);
    }
    let required = patterns.iter().filter(|(_, polarity)| *polarity).map(|(pattern, _)| pattern.get_json_regex());
    let mut regexes: Vec<_> = required.collect();
    if regexes.is_empty() || *length != Count::default() {
        let character = if allows_any_encoding { Regex(ANY_ENCODING.into()) } else { build_any_character() };
        let [min, max] = [length.min, length.max.unwrap_or(u64::MAX)].map(|count| count.try_into().unwrap_or(u32::MAX));
        regexes.push(Concat(vec![Repeat(Box::new(character), min, max), build_closing_quote()]));
    }
    let forbidden = patterns.iter().filter(|(_, polarity)| !polarity);
    regexes.extend(forbidden.filter_map(|(pattern, _)| pattern.build_complement()));
    if !except.is_empty() {
        regexes.push(Not(Box::new(Or(except.iter().map(|literal| Literal(literal[1..].into())).collect()))));
    }
    let is_approximate = patterns.iter().any(|(pattern, _)| !pattern.is_exact());
    let lexeme = if strings.is_unbounded() {
        Some(Lexeme { text: And(regexes), is_approximate })
    } else {
        intersect_regexes(regexes, is_approximate)?
    };
    Ok(lexeme.map(|Lexeme { text, is_approximate }| Lexeme { text: Concat(vec![Byte(b'"'), text]), is_approximate }))
}

fn build_number(numbers: &NumberDomain) -> Result<Option<Lexeme>, GrammarError> {
    let (mut min, mut max) = (numbers.min.clone(), numbers.max.clone());
    let is_integer = numbers.divisors.iter().any(|&(divisor, polarity)| polarity && divisor.scale == 0);
    let (mut regexes, mut is_approximate) = (Vec::new(), false);
    for &(divisor, polarity) in numbers.divisors.iter().filter(|&&divisor| divisor != (Divisor::ONE, true)) {
        let is_supported = divisor.units <= MAX_DIVISOR.units && divisor.scale <= MAX_DIVISOR.scale;
        // The lexer misses some encodings of a multiple, so its complement is approximate.
        is_approximate |= !(polarity && is_supported);
        if divisor == Divisor::ONE {
            regexes.push(Regex(NON_INTEGER.into()));
        } else if is_supported {
            let sign = Repeat(Box::new(Byte(b'-')), 0, 1);
            let multiples = Concat(vec![sign, build_multiples(divisor)]);
            regexes.push(if polarity { multiples } else { Not(Box::new(multiples)) });
        }
        if is_supported && divisor.units > 1 {
            // Beyond this limit, rounding to a double can change divisibility.
            let limit =
                if divisor.scale == 0 { MAX_SAFE_INTEGER } else { 10f64.powi(EXACT_DIGITS - divisor.scale as i32) };
            let limit = Decimal::from(limit);
            min = min.into_iter().chain([limit.negated()]).max();
            max = max.into_iter().chain([limit]).min();
        }
    }
    regexes.insert(0, numerals::build_range(min.as_ref(), max.as_ref(), is_integer));
    let contains_zero = min.is_none_or(|min| min.value() <= 0.0) && max.is_none_or(|max| max.value() >= 0.0);
    if contains_zero && regexes.len() == 1 {
        Ok(Some(Lexeme { text: And(regexes), is_approximate }))
    } else {
        intersect_regexes(regexes, is_approximate)
    }
}

/// The lexer may require every decimal of the divisor, as in 0.50 for 0.25, so each shorter fraction is added.
fn build_multiples(divisor: Divisor) -> RegexAst {
    let without_a_decimal = |&Divisor { units, scale }: &Divisor| {
        let shared = [10, 5, 2].into_iter().find(|factor| units % factor == 0).unwrap_or(1);
        (scale > 0 && divisor.units > 1).then(|| Divisor { units: units / shared, scale: scale - 1 })
    };
    let divisors = std::iter::successors(Some(divisor), without_a_decimal);
    Or(divisors.map(|Divisor { units, scale }| MultipleOf(units as u32, scale as u32)).collect())
}

/// Drops regexes from the end until the intersection fits `MAX_FUEL`. Returns `None` if it is empty.
fn intersect_regexes(mut regexes: Vec<RegexAst>, mut is_approximate: bool) -> Result<Option<Lexeme>, GrammarError> {
    loop {
        // One iteration can use all of `MAX_FUEL`, and intersections of patterns spend most of their time here.
        check_cancellation()?;
        let text = And(regexes.clone());
        let mut builder = RegexBuilder::new();
        let empty = builder.mk(&text).and_then(|compiled| {
            let is_trivially_nonempty = builder.exprset().is_positive(compiled);
            Ok(!is_trivially_nonempty && builder.into_regex_limited(compiled, MAX_FUEL)?.always_empty())
        });
        match empty {
            Ok(true) => return Ok(None),
            Err(_) if regexes.len() > 1 => (_, is_approximate) = (regexes.pop(), true),
            _ => return Ok(Some(Lexeme { text, is_approximate })),
        }
    }
}
