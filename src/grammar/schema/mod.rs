//! JSON Schema as a language.
//!
//! `read` turns a schema into a formula of `term`s. `expand` converts it to disjunctive normal form, one level of the
//! value at a time, and `emit` writes grammar rules for each `disjunct`. Where the rules over-approximate the schema,
//! the `guard` runs the `validator` on the `document` generated so far.

mod big_integer;
mod constants;
mod decimal;
mod description;
mod disjunct;
mod document;
mod dynamic_scope;
mod emit;
mod emit_object;
mod expand;
mod guard;
mod guarded_matcher;
mod key_hints;
mod keywords;
mod lexeme;
mod literal_sets;
mod mistakes;
mod numerals;
mod optional_keys;
mod options;
mod pattern;
mod quote;
mod read;
mod refine;
mod sequence;
mod sibling_index;
mod states;
mod structure;
mod term;
mod unevaluated;
mod unordered;
mod validator;
mod value_graph;

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::Value;

pub(super) use self::big_integer::encode_big_integers;
pub(super) use self::description::describe_schema;
use self::document::Document;
use self::emit::EmittedGrammar;
use self::guard::{Formula, Guard, create_validation_limit_error};
use self::guarded_matcher::GuardedMatcher;
use self::key_hints::KeyHints;
pub use self::lexeme::is_at_free_string;
pub use self::options::{KeyOrder, SchemaOptions};
use self::pattern::Pattern;
use self::validator::{PartialValidator, Validity};
use super::llguidance::LlguidanceGrammar;
use super::{GrammarError, Language, Matcher};
use crate::vocab::Vocabulary;

pub struct JsonSchema {
    grammar: LlguidanceGrammar,
    formula: Arc<Formula>,
    key_hints: Option<Arc<KeyHints>>,
    /// The size of the terms and the key hints.
    fixed_bytes: usize,
    /// Stored separately from the terms because their automata grow.
    patterns: Vec<Pattern>,
}

impl JsonSchema {
    pub fn compile(schema: &Value, options: SchemaOptions) -> Result<Self, GrammarError> {
        mistakes::check_root(schema)?;
        let (mut terms, root) = read::read_schema(schema, keywords::read_keywords)?;
        let EmittedGrammar { grammar, checks, key_hints } = match emit::emit(&mut terms, root, options) {
            // Some schemas are satisfied only by objects with an undeclared key.
            Err(GrammarError::Unsatisfiable { .. }) if !options.extra_keys => {
                emit::emit(&mut terms, root, SchemaOptions { extra_keys: true, ..options })
            }
            result => result,
        }?;
        let fixed_bytes = terms.estimate_size_bytes() + key_hints.as_ref().map_or(0, KeyHints::estimate_size_bytes);
        let patterns = terms.iter_patterns().cloned().collect();
        Ok(Self {
            grammar,
            formula: Arc::new(Formula { terms, root, checks }),
            key_hints: key_hints.map(Arc::new),
            fixed_bytes,
            patterns,
        })
    }

    /// Validates JSON text against the schema, regardless of key order and whitespace.
    pub fn validate(&self, text: &str) -> Result<(), GrammarError> {
        let violated = |pointer: &str, problem: String| GrammarError::Violated { pointer: pointer.into(), problem };
        serde_json::from_str::<IgnoredAny>(text).map_err(|error| violated("", format!("it is not JSON: {error}")))?;
        let Formula { terms, root, .. } = &*self.formula;
        let document = Document::parse(text, terms.has_unique_items)
            .ok_or_else(|| violated("", "an object has a duplicate key".into()))?;
        let mut validator = PartialValidator::new(terms, &document);
        match validator.validate_root(*root) {
            Validity::Valid => Ok(()),
            Validity::Invalid => {
                Err(violated(validator.get_error_pointer(), "a value does not satisfy this subschema".into()))
            }
            Validity::Unknown => Err(create_validation_limit_error()),
        }
    }
}

impl Language for JsonSchema {
    fn start(&self, vocabulary: &Arc<Vocabulary>) -> Result<Box<dyn Matcher>, GrammarError> {
        let matcher = self.grammar.create_matcher(vocabulary)?;
        if self.formula.checks.is_empty() && self.key_hints.is_none() {
            return Ok(Box::new(matcher));
        }
        Ok(Box::new(GuardedMatcher::new(matcher, Guard::new(self.formula.clone()), self.key_hints.clone(), vocabulary)))
    }

    fn estimate_size_bytes(&self) -> usize {
        let pattern_bytes: usize = self.patterns.iter().map(Pattern::estimate_size_bytes).sum();
        self.grammar.estimate_size_bytes() + self.fixed_bytes + pattern_bytes
    }
}
