//! Regular expressions for the JSON numbers in a range. No match overflows a double.

use llguidance::derivre::RegexAst::{self, And, Byte, Concat, EmptyString, NoMatch, Or, Regex, Repeat};

use super::decimal::Decimal;
use super::pattern::build_byte_set;

/// The maximum number of digits on either side of the decimal point, where no bound limits them.
const MAX_DIGITS: u32 = 64;
/// Replaces the smallest double, which has 324 digits, as a lower bound. It is reduced under a very small maximum.
const MIN_POSITIVE_BOUND: f64 = 1e-32;

pub fn build_range(min: Option<&Decimal>, max: Option<&Decimal>, whole: bool) -> RegexAst {
    let mut signs = vec![build_unsigned_range(min, max, whole)];
    if min.is_none_or(|min| min.value() < 0.0) {
        let (min, max) = (max.map(Decimal::negated), min.map(Decimal::negated));
        signs.push(Concat(vec![Byte(b'-'), build_unsigned_range(min.as_ref(), max.as_ref(), whole)]));
    }
    Or(signs)
}

fn build_unsigned_range(min: Option<&Decimal>, max: Option<&Decimal>, whole: bool) -> RegexAst {
    let (low, high) = (min.map_or(0.0, Decimal::value), max.map_or(f64::MAX, Decimal::value));
    if high < 0.0 {
        return NoMatch;
    }
    let fraction =
        if whole { EmptyString } else { make_optional(Concat(vec![Byte(b'.'), build_digits(1, MAX_DIGITS)])) };
    let encoder = BoundEncoder { fraction, whole };
    let mut regexes = vec![match max {
        Some(max) => encoder.at_most(max),
        None if low > 1e60 => encoder.at_most(&f64::MAX.into()),
        None => Concat(vec![build_integers(MAX_DIGITS), encoder.fraction.clone()]),
    }];
    match min {
        Some(_) if low == 0f64.next_up() => {
            regexes.push(encoder.at_least(&MIN_POSITIVE_BOUND.min(high * MIN_POSITIVE_BOUND.sqrt()).max(low).into()))
        }
        Some(min) if low > 0.0 => regexes.push(encoder.at_least(min)),
        _ => {}
    }
    // An exponent is allowed only if every value that it can produce is in the range.
    let small = (low <= 1e-99 && high >= 1.0).then_some(r"-0?[1-9][0-9]?");
    let large = (low <= 1.0 && high >= 1e308).then_some(r"\+?([0-2]?[0-9]{1,2}|30[0-7])");
    let exponents = small.into_iter().chain(large).filter(|_| !whole);
    let scientific = exponents.map(|exponent| {
        let first = if low <= 0.0 { build_integers(1) } else { build_byte_set(b'1'..=b'9') };
        Concat(vec![first, encoder.fraction.clone(), build_byte_set(*b"eE"), Regex(exponent.into())])
    });
    Or([And(regexes)].into_iter().chain(scientific).collect())
}

struct BoundEncoder {
    fraction: RegexAst,
    whole: bool,
}

impl BoundEncoder {
    fn at_least(&self, bound: &Decimal) -> RegexAst {
        let (whole, decimals) = bound.digits();
        let above = |digit: u8| digit + 1..b'9' + 1;
        let same_integer_part = if decimals.is_empty() {
            self.fraction.clone()
        } else if self.whole {
            NoMatch
        } else {
            let any = || build_digits(0, MAX_DIGITS);
            Concat(vec![
                Byte(b'.'),
                build_comparison(decimals, any(), |digit, _| Concat(vec![build_byte_set(above(digit)), any()])),
            ])
        };
        let longer = Concat(vec![
            build_byte_set(b'1'..=b'9'),
            build_digits(whole.len() as u32, u32::MAX),
            self.fraction.clone(),
        ]);
        Or(vec![
            longer,
            build_comparison(whole, same_integer_part, |digit, remaining_count| {
                self.build_divergence(above(digit), remaining_count)
            }),
        ])
    }

    fn at_most(&self, bound: &Decimal) -> RegexAst {
        let (whole, decimals) = bound.digits();
        let zeros = Repeat(Box::new(Byte(b'0')), 0, MAX_DIGITS);
        let decimals = if decimals.is_empty() { "0" } else { decimals };
        let below = build_comparison(decimals, zeros, |digit, remaining_count| {
            let lower = Concat(vec![build_byte_set(b'0'..digit), build_digits(0, MAX_DIGITS)]);
            if remaining_count + 1 < decimals.len() { make_optional(lower) } else { lower }
        });
        let same_integer_part = if self.whole { EmptyString } else { make_optional(Concat(vec![Byte(b'.'), below])) };
        let same_length = build_comparison(whole, same_integer_part, |digit, remaining_count| {
            let leads = remaining_count > 0 && remaining_count + 1 == whole.len();
            self.build_divergence(if leads { b'1' } else { b'0' }..digit, remaining_count)
        });
        Or(vec![Concat(vec![build_integers(whole.len() as u32 - 1), self.fraction.clone()]), same_length])
    }

    fn build_divergence(&self, first: impl Iterator<Item = u8>, remaining_count: usize) -> RegexAst {
        Concat(vec![
            build_byte_set(first),
            build_digits(remaining_count as u32, remaining_count as u32),
            self.fraction.clone(),
        ])
    }
}

/// Matches the digits of `bound` and then `equal`, or diverges with `differs(digit, remaining_count)`.
fn build_comparison(bound: &str, equal: RegexAst, differs: impl Fn(u8, usize) -> RegexAst) -> RegexAst {
    let step =
        |rest, (remaining_count, digit)| Or(vec![differs(digit, remaining_count), Concat(vec![Byte(digit), rest])]);
    bound.bytes().rev().enumerate().fold(equal, step)
}

fn build_integers(max_digits: u32) -> RegexAst {
    let positive = |more| Or(vec![Byte(b'0'), Concat(vec![build_byte_set(b'1'..=b'9'), build_digits(0, more)])]);
    max_digits.checked_sub(1).map_or(NoMatch, positive)
}

fn build_digits(min: u32, max: u32) -> RegexAst {
    Repeat(Box::new(build_byte_set(b'0'..=b'9')), min, max)
}

fn make_optional(text: RegexAst) -> RegexAst {
    Repeat(Box::new(text), 0, 1)
}
