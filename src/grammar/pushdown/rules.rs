//! Rules over bytes, as both notations build them.

use indexmap::IndexMap;
use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};
use regex_syntax::utf8::Utf8Sequences;
use rustc_hash::FxHashMap;

use super::scanner::SourceLocation;
use crate::grammar::{GrammarError, check_cancellation};
use crate::vocab::Token;

pub type RuleId = u32;
pub type Sequence = Vec<Symbol>;

pub const UNBOUNDED: u32 = u32::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Symbol {
    /// One byte of this range.
    Bytes { low: u8, high: u8 },
    /// An index into `Rules::tokens`.
    Token(u32),
    /// A rule, from `min` to `max` times. Repetitions are counted and never unrolled.
    Call { rule: RuleId, min: u32, max: u32 },
}

impl Symbol {
    pub fn call(rule: RuleId) -> Self {
        Self::Call { rule, min: 1, max: 1 }
    }
}

pub struct TokenElement {
    pub name: TokenName,
    /// It matches every token but the named one.
    pub is_negated: bool,
    pub location: SourceLocation,
}

pub enum TokenName {
    Id(Token),
    Text(String),
}

#[derive(Default)]
pub struct Rules {
    /// The alternatives of each rule.
    pub bodies: Vec<Vec<Sequence>>,
    pub tokens: Vec<TokenElement>,
    names: IndexMap<String, NamedRule>,
    classes: FxHashMap<Vec<(char, char)>, RuleId>,
}

struct NamedRule {
    rule: RuleId,
    /// Its definition, or else its first use.
    location: SourceLocation,
    is_defined: bool,
}

impl Rules {
    pub fn add_reference(&mut self, name: &str, location: SourceLocation) -> Symbol {
        Symbol::call(self.get_or_declare_rule(name, location).rule)
    }

    pub fn define_rule(&mut self, name: &str, location: SourceLocation, alternatives: Vec<Sequence>) {
        let named = self.get_or_declare_rule(name, location.clone());
        (named.location, named.is_defined) = (location, true);
        let rule = named.rule;
        self.bodies[rule as usize] = alternatives;
    }

    pub fn is_defined(&self, name: &str) -> bool {
        self.names.get(name).is_some_and(|named| named.is_defined)
    }

    /// The rules that are used and not defined, each with its first use.
    pub fn iter_undefined(&self) -> impl Iterator<Item = (&str, &SourceLocation)> {
        self.names.iter().filter(|(_, named)| !named.is_defined).map(|(name, named)| (name.as_str(), &named.location))
    }

    /// Also checks that every referenced rule is defined.
    pub fn find_start_rule(&self, name: &str) -> Result<(RuleId, SourceLocation), GrammarError> {
        if let Some((missing, location)) = self.iter_undefined().next() {
            return Err(location.create_error(format!("there is no rule named {missing}")));
        }
        let named = self.names.get(name).ok_or_else(|| GrammarError::Invalid {
            kind: "grammar",
            problem: format!("there is no rule named {name} to start from; define it, or set start_rule"),
        })?;
        Ok((named.rule, named.location.clone()))
    }

    pub fn add_rule(&mut self, alternatives: Vec<Sequence>) -> RuleId {
        self.bodies.push(alternatives);
        self.bodies.len() as RuleId - 1
    }

    pub fn add_repetition(&mut self, body: Sequence, min: u32, max: u32) -> Symbol {
        let rule = match body[..] {
            [Symbol::Call { rule, min: 1, max: 1 }] => rule,
            _ => self.add_rule(vec![body]),
        };
        Symbol::Call { rule, min, max }
    }

    /// One character of the class, in UTF-8.
    pub fn add_class(&mut self, class: &ClassUnicode) -> Symbol {
        let ranges: Vec<_> = class.iter().map(|range| (range.start(), range.end())).collect();
        if let Some(&rule) = self.classes.get(&ranges) {
            return Symbol::call(rule);
        }
        let encodings = ranges.iter().flat_map(|&(first, last)| Utf8Sequences::new(first, last)).map(|encoding| {
            encoding.as_slice().iter().map(|range| Symbol::Bytes { low: range.start, high: range.end }).collect()
        });
        let rule = self.add_rule(encodings.collect());
        self.classes.insert(ranges, rule);
        Symbol::call(rule)
    }

    pub fn add_token(&mut self, element: TokenElement) -> Symbol {
        self.tokens.push(element);
        Symbol::Token(self.tokens.len() as u32 - 1)
    }

    /// Merges alternatives with a common prefix, so that a list of many words is walked as a trie.
    pub fn factor_prefixes(&mut self) -> Result<(), GrammarError> {
        let mut rule = 0;
        while rule < self.bodies.len() {
            check_cancellation()?;
            let mut alternatives = std::mem::take(&mut self.bodies[rule]);
            alternatives.sort_unstable();
            alternatives.dedup();
            let duplicates = alternatives.chunk_by(|one, other| one.first() == other.first());
            self.bodies[rule] = duplicates.map(|sorted| self.merge_alternatives(sorted)).collect();
            rule += 1;
        }
        Ok(())
    }

    fn merge_alternatives(&mut self, sorted: &[Sequence]) -> Sequence {
        let [first, .., last] = sorted else { return sorted[0].clone() };
        let prefix_length = first.iter().zip(last).take_while(|(one, other)| one == other).count();
        let tails = self.add_rule(sorted.iter().map(|sequence| sequence[prefix_length..].to_vec()).collect());
        [&first[..prefix_length], &[Symbol::call(tails)]].concat()
    }

    fn get_or_declare_rule(&mut self, name: &str, location: SourceLocation) -> &mut NamedRule {
        if !self.names.contains_key(name) {
            let rule = self.add_rule(Vec::new());
            self.names.insert(name.into(), NamedRule { rule, location, is_defined: false });
        }
        &mut self.names[name]
    }
}

pub fn encode_literal(text: &str) -> Sequence {
    text.bytes().map(|byte| Symbol::Bytes { low: byte, high: byte }).collect()
}

/// The characters among these ranges of code points. Surrogates and numbers past U+10FFFF are not characters.
pub fn create_character_class(ranges: &[(u32, u32)]) -> ClassUnicode {
    let clipped = ranges.iter().flat_map(|&(first, last)| {
        [(0, 0xD7FF), (0xE000, 0x10FFFF)].into_iter().filter_map(move |(low, high)| {
            let (first, last) = (char::from_u32(first.max(low))?, char::from_u32(last.min(high))?);
            (first <= last).then(|| ClassUnicodeRange::new(first, last))
        })
    });
    ClassUnicode::new(clipped)
}

pub fn create_any_character_class() -> ClassUnicode {
    ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)])
}
