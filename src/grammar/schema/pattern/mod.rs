//! The `pattern` and `format` keywords: JavaScript regular expressions that search a string.

mod characters;
mod dialect;
mod formats;
mod json_regex;
mod regex_format;
mod word_boundary;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use fancy_regex::Expr;
use llguidance::derivre::{self, RegexAst};

pub use self::characters::{build_any_character, build_byte_set, build_closing_quote};
pub use self::formats::add_format_terms;
use self::json_regex::{Continuation, JsonRegex, convert_pattern};
use super::quote::quote;
use crate::grammar::llguidance::{check_optional_runs, lock};
use crate::grammar::memory::estimate_regex_bytes;

const MAX_SOURCE_BYTES: usize = 100_000;
/// A shorter source cannot fail `check_optional_runs`, whose cost is then saved.
const MIN_CHECKED_SOURCE_BYTES: usize = 4000;
/// A typical size, since `fancy_regex` reports none.
const BACKTRACKING_ENGINE_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct Pattern(Arc<CompiledPattern>);

struct CompiledPattern {
    source: String,
    json_regex: JsonRegex,
    engine: Engine,
    fixed_bytes: usize,
    /// Recorded after each search, so that an estimate does not wait for the automaton's lock.
    automaton_bytes: AtomicUsize,
}

enum Engine {
    /// Built from `json_regex` on first use. Its size does not depend on repetition counts.
    Automaton(OnceLock<Option<Box<Mutex<derivre::Regex>>>>),
    Backtracking(Box<fancy_regex::Regex>),
    Predicate(Pattern, fn(&str) -> bool),
}

impl Pattern {
    pub fn new(source: &str) -> Result<Self, String> {
        let describe_error = |error: String| format!("the pattern is not a valid regular expression: {error}");
        if source.len() > MAX_SOURCE_BYTES {
            return Err(format!("the pattern is over {MAX_SOURCE_BYTES} bytes long"));
        }
        let translated = dialect::translate_pattern(source);
        let json_regex = parse_pattern(&translated, Continuation::AnyString).map_err(describe_error)?;
        if source.len() >= MIN_CHECKED_SOURCE_BYTES {
            let mut builder = derivre::RegexBuilder::new();
            builder.mk(&json_regex.regex).map_err(|error| describe_error(error.to_string()))?;
            check_optional_runs(builder.exprset())?;
        }
        let engine = if json_regex.is_exact && !json_regex.has_lookaround {
            Engine::Automaton(OnceLock::new())
        } else {
            let regex = fancy_regex::Regex::new(&translated).map_err(|error| describe_error(error.to_string()))?;
            Engine::Backtracking(regex.into())
        };
        Ok(Self::from_parts(source, json_regex, engine))
    }

    fn from_parts(source: &str, json_regex: JsonRegex, engine: Engine) -> Self {
        let engine_bytes = if matches!(engine, Engine::Backtracking(_)) { BACKTRACKING_ENGINE_BYTES } else { 0 };
        let fixed_bytes = source.len() + estimate_regex_bytes(&json_regex.regex) + engine_bytes;
        let (source, automaton_bytes) = (source.into(), AtomicUsize::new(0));
        Self(Arc::new(CompiledPattern { source, json_regex, engine, fixed_bytes, automaton_bytes }))
    }

    pub fn estimate_size_bytes(&self) -> usize {
        self.0.fixed_bytes + self.0.automaton_bytes.load(Ordering::Relaxed)
    }

    /// Adds a condition that is not regular. Patterns are compared by source, so `name` must not be a valid pattern.
    fn with_predicate(self, name: &str, predicate: fn(&str) -> bool) -> Self {
        let json_regex = JsonRegex { regex: self.get_json_regex(), is_exact: false, has_lookaround: false };
        Self::from_parts(name, json_regex, Engine::Predicate(self, predicate))
    }

    /// The JSON text, after the opening quote, of the strings that match. It is a superset unless `is_exact`.
    pub fn get_json_regex(&self) -> RegexAst {
        self.0.json_regex.regex.clone()
    }

    /// Intersected with the JSON text of strings, this leaves those that do not match. `None` unless `is_exact`.
    pub fn build_complement(&self) -> Option<RegexAst> {
        let translated = self.is_exact().then(|| dialect::translate_pattern(&self.0.source))?;
        let json_regex = parse_pattern(&translated, Continuation::AnyBytes).expect("the source has been parsed before");
        Some(RegexAst::Not(Box::new(json_regex.regex)))
    }

    pub fn is_exact(&self) -> bool {
        self.0.json_regex.is_exact
    }

    /// Returns `None` if the search exceeds the backtracking limit.
    pub fn is_match(&self, text: &str) -> Option<bool> {
        match &self.0.engine {
            Engine::Automaton(automaton) => {
                let automaton = automaton.get_or_init(|| {
                    let mut builder = derivre::RegexBuilder::new();
                    let regex = builder.mk(&self.0.json_regex.regex).ok()?;
                    Some(Box::new(Mutex::new(builder.into_regex(regex))))
                });
                let mut automaton = lock(automaton.as_ref()?);
                let is_match = automaton.is_match(&quote(text)[1..]);
                self.0.automaton_bytes.store(automaton.num_bytes(), Ordering::Relaxed);
                Some(is_match)
            }
            Engine::Backtracking(regex) => regex.is_match(text).ok(),
            Engine::Predicate(pattern, predicate) => Some(pattern.is_match(text)? && predicate(text)),
        }
    }
}

fn parse_pattern(translated: &str, continuation: Continuation) -> Result<JsonRegex, String> {
    convert_pattern(&Expr::parse_tree(translated).map_err(|error| error.to_string())?.expr, continuation)
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.source == other.0.source
    }
}

impl Eq for Pattern {}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.source.hash(state);
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.source.fmt(formatter)
    }
}
