//! Builds llguidance's parser for a grammar and a vocabulary.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::api::{GrammarInit, ParserLimits};
use llguidance::earley::lexerspec::LexerSpec;
use llguidance::earley::{CGrammar, Grammar, Parser};
use llguidance::panic_utils::catch_unwind;

use super::factory::Factory;
use super::limits::{check_symbol_count, create_too_complex_error, get_parser_limits};
use super::right_recursion::RuleTable;
use crate::grammar::GrammarError;
use crate::stack::run_on_large_stack;

/// The Earley items that a row of a Lark grammar may have beyond two for each dotted rule. Only ambiguity makes rows
/// grow with the text, and a row then takes quadratic time in its length.
const MAX_AMBIGUOUS_ITEMS: usize = 3000;
/// With two-sided recursion, a row takes cubic time.
const MAX_TWO_SIDED_ITEMS: usize = 600;

pub fn create_lark_error(problem: impl ToString) -> GrammarError {
    GrammarError::Invalid { kind: "Lark grammar", problem: problem.to_string() }
}

/// Runs a step of llguidance's Lark compiler, which recurses along chains of rules and panics on some inputs.
pub fn run_lark_compiler<T: Send>(step: impl FnOnce() -> Result<T, GrammarError> + Send) -> Result<T, GrammarError> {
    let remove_backtrace = |message: String| message.split("\n<backtrace>").next().unwrap_or_default().to_owned();
    run_on_large_stack(|| catch_unwind(AssertUnwindSafe(|| Ok(step()))))
        .map_err(|message| create_lark_error(remove_backtrace(message).trim_start_matches("panic: ")))?
}

pub fn create_parser(source: GrammarInit, factory: &Factory) -> Result<Parser, GrammarError> {
    let mut limits = get_parser_limits();
    let build_parser = |grammar, limits| {
        let parsers = &factory.parsers;
        Parser::new(parsers.tok_env().clone(), Arc::new(grammar), limits, parsers.perf_counters()).map_err(|_| {
            create_too_complex_error("the lexer exceeded its step limit while compiling; simplify the patterns")
        })
    };
    let compile_source = |grammar: Grammar, mut lexer: LexerSpec, limits: &ParserLimits| {
        lexer.add_extra_lexemes(&factory.parsers.extra_lexemes());
        compile_grammar(grammar, lexer, limits)
    };
    if let GrammarInit::Internal(grammar, lexer) = source {
        return build_parser(compile_source(grammar, lexer, &limits)?, limits);
    }
    run_lark_compiler(|| {
        let tokenizer = Some(factory.parsers.tok_env().clone());
        let (grammar, lexer) = source.to_internal(tokenizer, limits.clone()).map_err(create_lark_error)?;
        let mut grammar = compile_source(grammar, lexer, &limits)?;
        let rules = RuleTable::new(&grammar);
        let max_extra_items = if rules.has_two_sided_recursion()? { MAX_TWO_SIDED_ITEMS } else { MAX_AMBIGUOUS_ITEMS };
        if let Some(rewritten) = rules.eliminate_right_recursion()? {
            grammar = compile_grammar(rewritten, grammar.lexer_spec().clone(), &limits)?;
        }
        if !grammar.parametric() {
            limits.max_items_in_row = 2 * RuleTable::new(&grammar).count_positions() + max_extra_items;
        }
        build_parser(grammar, limits)
    })
}

fn compile_grammar(grammar: Grammar, lexer: LexerSpec, limits: &ParserLimits) -> Result<CGrammar, GrammarError> {
    let optimized = grammar.optimize();
    check_symbol_count(&optimized)?;
    optimized.compile(lexer, limits).map_err(create_too_complex_error)
}
