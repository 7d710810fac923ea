//! `format: 'regex'`: sources that JavaScript's `RegExp` accepts without flags.
//!
//! A pattern states the syntax, so that generation can always close the string. `check_ranges_and_names` has the
//! remaining rules, which are not regular.

use std::sync::LazyLock;

use regex::Regex;
use rustc_hash::FxHashSet;

const MAX_GROUP_DEPTH: usize = 6;
/// An escape that is valid with or without named groups, except that `\Z` is often refused as another dialect's anchor.
const ESCAPE: &str = r"\\(x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|c[A-Za-z]|[^xuckZbB])";

pub fn build_syntax_pattern() -> String {
    build_disjunction_pattern(MAX_GROUP_DEPTH)
}

fn build_disjunction_pattern(depth: usize) -> String {
    let single_digit_counts = String::from_iter((0..10).map(|min| format!("|{min},[{min}-9]")));
    let quantifier = format!(r"([*+?]|\{{(\d+(,(\d\d+)?)?{single_digit_counts})\}})\??");
    let (mut group, mut lookbehind) = (String::new(), String::new());
    if depth > 0 {
        group = format!(r"|\((\?([:=!]|<[A-Za-z_]\w*>))?{}\)", build_disjunction_pattern(depth - 1));
        // A lookbehind takes no quantifier, so its body is a second copy, which must stay small.
        lookbehind = format!(r"|\(\?<[=!]{}\)", build_disjunction_pattern((depth - 1).min(1)));
    }
    // A brace is a literal unless a digit follows it.
    let atom = format!(r"\{{*([^\d\\^$*+?()[{{|]|{ESCAPE}|{}{group})|\d", build_class_pattern());
    format!(r"(({atom})({quantifier})?|[$^|]|\\[bB]{lookbehind})*")
}

/// A range of two ASCII literals is in ascending order.
fn build_class_pattern() -> String {
    let ascii_ranges = (b' '..=b'~').filter(|byte| !br"\]-".contains(byte)).map(|low| {
        let high = if low < b'\\' { format!(r"\x{low:02X}-\x5B\x5E-~") } else { format!(r"\x{low:02X}-~") };
        format!(r"|\x{low:02X}-[{high}]")
    });
    let (ascii, other) = (r"[ -,.-\x5B\x5E-~]", format!(r"({ESCAPE}|\\b|[\x80-\uFFFF])"));
    let range = format!("{other}-({other}|{ascii})|{ascii}-{other}{}", String::from_iter(ascii_ranges));
    format!(r"\[\^?-?([^\\\]-]|{other}|({range})-?)*-?\]")
}

/// Whether each range and each pair of counts is in ascending order, and no group name repeats.
pub fn check_ranges_and_names(source: &str) -> bool {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        let class = r"\[\^?(?<class>(?:[^\]\\]|\\.)*)\]";
        let pattern = format!(r"(?s)\\.|{class}|\{{0*(?<min>[0-9]+),0*(?<max>[0-9]+)\}}|\(\?<(?<name>[0-9A-Z_a-z]+)>");
        Regex::new(&pattern).expect("the pattern is valid")
    });
    let mut names = FxHashSet::default();
    TOKEN.captures_iter(source).all(|token| {
        let get_group = |name| token.name(name).map(|group| group.as_str());
        let counts = get_group("min").zip(get_group("max"));
        counts.is_none_or(|(min, max)| (min.len(), min) <= (max.len(), max))
            && get_group("name").is_none_or(|name| names.insert(name))
            && get_group("class").is_none_or(has_ascending_ranges)
    })
}

fn has_ascending_ranges(class: &str) -> bool {
    static RANGE: LazyLock<Regex> = LazyLock::new(|| {
        let atom = r"(\\(?:x[[:xdigit:]]{2}|u[[:xdigit:]]{4}|c[A-Za-z]|[0-3][0-7]{0,2}|[4-7][0-7]?|.)|.)";
        Regex::new(&format!("(?s){atom}(?:-{atom})?")).expect("the pattern is valid")
    });
    RANGE.captures_iter(class).all(|range| {
        let bounds = range.get(2).and_then(|high| parse_class_atom(&range[1]).zip(parse_class_atom(high.as_str())));
        // Without the flag `u`, a character above U+FFFF is two atoms.
        bounds.is_none_or(|(low, high)| low <= high && high <= 0xFFFF)
    })
}

/// Returns `None` for a class escape such as `\d`, beside which a hyphen is a literal.
fn parse_class_atom(atom: &str) -> Option<u32> {
    let Some(escape) = atom.strip_prefix('\\') else { return atom.chars().next().map(u32::from) };
    match escape.as_bytes() {
        [b'd' | b'D' | b's' | b'S' | b'w' | b'W'] => None,
        [b'x' | b'u', _, ..] => u32::from_str_radix(&escape[1..], 16).ok(),
        [b'c', letter] => Some(u32::from(letter % 32)),
        [b'0'..=b'7', ..] => u32::from_str_radix(escape, 8).ok(),
        _ => "btnvfr".find(escape).map(|index| 8 + index as u32).or(escape.chars().next().map(u32::from)),
    }
}
