//! Languages that run on llguidance: regular expressions, Lark, choices, and the rules that a schema compiles to.

mod completion_suffix;
mod cursor;
mod factory;
mod flags;
mod limits;
mod mask_cache;
mod matcher;
mod parser;
mod repetitions;
mod right_recursion;
mod rules;
mod size;

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::derivre::RegexAst;
use regex::{Captures, Regex};

pub(super) use completion_suffix::SuffixValidator;
pub use factory::{Factory, prepare_vocabulary};
pub(super) use flags::{FlagAction, MAX_FLAG_COUNT};
pub(super) use limits::check_optional_runs;
pub(super) use matcher::LlguidanceMatcher;
pub(super) use repetitions::{create_repetition, simplify_repetitions};
pub(super) use rules::{Rules, Symbol};

use self::limits::{create_too_complex_error, get_parser_limits};
use self::parser::{create_lark_error, create_parser, run_lark_compiler};
use self::size::GrammarSize;
use super::{GrammarError, Language, Matcher};
use crate::vocab::Vocabulary;

/// llguidance recurses along a chain of rules, so the source is bounded.
const MAX_LARK_BYTES: usize = 256 << 10;

pub(super) struct LlguidanceGrammar {
    grammar: GrammarInit,
    /// By lexeme: a completion suffix prefers the cheapest. A Lark grammar has none.
    costs: Arc<[u8]>,
    size: GrammarSize,
}

/// The texts that the pattern matches as a whole. As in JavaScript, `\d` and `\w` are ASCII.
pub fn compile_regex(pattern: &str) -> Result<impl Language + use<>, GrammarError> {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?s)\\.").expect("the pattern is valid"));
    let ascii_pattern = ESCAPE.replace_all(pattern, |escape: &Captures| match &escape[0] {
        r"\d" => "[0-9]".to_owned(),
        r"\D" => "[^0-9]".into(),
        r"\w" => "[0-9A-Za-z_]".into(),
        r"\W" => "[^0-9A-Za-z_]".into(),
        other => other.into(),
    });
    let parsed = regex_syntax::parse(&ascii_pattern).map_err(|error| create_invalid_error("regex", error))?;
    let simplified = simplify_repetitions(parsed.clone());
    compile_single_lexeme(
        "regex",
        RegexAst::Regex(if simplified == parsed { ascii_pattern.into() } else { simplified.to_string() }),
    )
}

pub fn compile_choices(texts: &[String]) -> Result<impl Language + use<>, GrammarError> {
    if texts.is_empty() {
        return Err(create_invalid_error("list of choices", "it is empty; pass at least one choice"));
    }
    compile_single_lexeme("list of choices", RegexAst::Or(texts.iter().cloned().map(RegexAst::Literal).collect()))
}

pub fn compile_lark(source: &str) -> Result<impl Language + use<>, GrammarError> {
    if source.len() > MAX_LARK_BYTES {
        return Err(create_too_complex_error(format!(
            "it has {} bytes, and the limit is {MAX_LARK_BYTES}",
            source.len()
        )));
    }
    let source = source.trim_start_matches('\u{feff}').to_owned();
    let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(source));
    // Token names resolve only against a vocabulary, so this build only validates the source.
    let size = run_lark_compiler(|| {
        let (rules, lexer) = grammar.clone().to_internal(None, get_parser_limits()).map_err(create_lark_error)?;
        lexer.check_rollback().map_err(create_lark_error)?;
        check_optional_runs(lexer.regex_builder.exprset()).map_err(create_too_complex_error)?;
        Ok(GrammarSize::new(&rules, &lexer, 0))
    })?;
    Ok(LlguidanceGrammar { grammar, costs: Arc::default(), size })
}

fn compile_single_lexeme(kind: &'static str, pattern: RegexAst) -> Result<LlguidanceGrammar, GrammarError> {
    let mut rules = Rules::new();
    let text = rules.add_lexeme(pattern, 0).map_err(|problem| create_invalid_error(kind, problem))?;
    rules.finish(text)
}

fn create_invalid_error(kind: &'static str, problem: impl ToString) -> GrammarError {
    GrammarError::Invalid { kind, problem: problem.to_string() }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl LlguidanceGrammar {
    pub(super) fn create_matcher(&self, vocabulary: &Arc<Vocabulary>) -> Result<LlguidanceMatcher, GrammarError> {
        let factory = prepare_vocabulary(vocabulary);
        let parser = create_parser(self.grammar.clone(), &factory)?;
        Ok(LlguidanceMatcher::new(parser, factory, self.costs.clone(), self.size))
    }
}

impl Language for LlguidanceGrammar {
    fn start(&self, vocabulary: &Arc<Vocabulary>) -> Result<Box<dyn Matcher>, GrammarError> {
        Ok(Box::new(self.create_matcher(vocabulary)?))
    }

    fn estimate_size_bytes(&self) -> usize {
        match &self.grammar {
            GrammarInit::Serialized(source) => {
                source.grammars.iter().filter_map(|grammar| grammar.lark_grammar.as_ref()).map(String::len).sum()
            }
            GrammarInit::Internal(..) => self.size.estimate_source_bytes(),
        }
    }
}
