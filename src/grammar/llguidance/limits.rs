//! The resource limits of llguidance's lexer and parser, and their errors.

use llguidance::api::ParserLimits;
use llguidance::derivre::ExprRef;
use llguidance::derivre::raw::ExprSet;
use llguidance::earley::{BiasComputer, Grammar, Parser, ParserError, ParserRecognizer};
use toktrie::TokTrie;

use crate::grammar::GrammarError;
use crate::vocab::{TokenSet, Vocabulary};

/// The lexer's work for one mask, or for `REFUEL_INTERVAL_BYTES` of text. A unit takes about 100 ns.
const MAX_LEXER_FUEL: u64 = 10_000_000;
/// Fuel in proportion to the text allows any length, and keeps the total time linear.
pub const REFUEL_INTERVAL_BYTES: usize = 4096;
const MAX_LEXER_BYTES: usize = 256 << 20;
const MAX_ITEMS_PER_MASK: usize = 2_000_000;
/// llguidance indexes symbols with 16 bits, and panics if they overflow.
const MAX_SYMBOL_COUNT: usize = 65_000;
/// One derivative of `n` consecutive optional items takes `n²` steps, during which the lexer does not check its fuel.
const MAX_OPTIONAL_RUN_LENGTH: usize = 2000;

pub fn get_parser_limits() -> ParserLimits {
    ParserLimits {
        max_items_in_row: 100_000,
        step_max_items: MAX_ITEMS_PER_MASK,
        initial_lexer_fuel: 2 * MAX_LEXER_FUEL,
        step_lexer_fuel: MAX_LEXER_FUEL,
        // `MAX_LEXER_BYTES` applies instead.
        max_lexer_states: usize::MAX,
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

pub fn create_too_complex_error(problem: impl ToString) -> GrammarError {
    GrammarError::TooComplex { problem: problem.to_string() }
}

/// `Parser::apply_token` fails on a valid token only if the new row exceeds `max_items_in_row`.
pub fn create_row_limit_error<E>(_: E) -> GrammarError {
    create_too_complex_error("the text has too many partial parses; make the grammar less ambiguous")
}

/// An error means that the parser's last result is unreliable.
pub fn check_parser_limits(parser: &Parser, lexer_bytes: usize) -> Result<(), GrammarError> {
    const LEXER_HINT: &str = "simplify the pattern's nested or ambiguous repetitions";
    let problem = match parser.get_error() {
        Some(ParserError::LexerError(_)) => format!("the lexer exceeded {MAX_LEXER_FUEL} steps; {LEXER_HINT}"),
        Some(_) => format!("one mask exceeded {MAX_ITEMS_PER_MASK} parser items; use fewer, longer terminals"),
        None if lexer_bytes > MAX_LEXER_BYTES => {
            format!("the lexer exceeded {} MiB of states; {LEXER_HINT}", MAX_LEXER_BYTES >> 20)
        }
        None => return Ok(()),
    };
    Err(create_too_complex_error(problem))
}

pub fn check_symbol_count(grammar: &Grammar) -> Result<(), GrammarError> {
    match grammar.num_symbols() {
        ..=MAX_SYMBOL_COUNT => Ok(()),
        count => Err(create_too_complex_error(format!("it needs {count} grammar symbols, limit={MAX_SYMBOL_COUNT}"))),
    }
}

/// Checks every regular expression in `expressions` against `MAX_OPTIONAL_RUN_LENGTH`.
pub fn check_optional_runs(expressions: &ExprSet) -> Result<(), String> {
    // A concatenation is a linked list, and an expression's id is greater than those of its operands.
    let mut run_lengths = vec![0; expressions.len()];
    for index in 1..expressions.len() {
        let expression = ExprRef::new(index as u32);
        if let &[head, tail] = expressions.get_args(expression)
            && expressions.is_nullable(head)
            && expressions.iter_concat(expression).nth(1).is_some()
        {
            run_lengths[index] = run_lengths[tail.as_usize()] + 1;
        }
        if run_lengths[index] > MAX_OPTIONAL_RUN_LENGTH {
            return Err(format!("a regular expression has over {MAX_OPTIONAL_RUN_LENGTH} consecutive optional items"));
        }
    }
    Ok(())
}

/// Resets the lexer's fuel to `MAX_LEXER_FUEL`. llguidance does that only before a mask, so this computes an empty one.
pub fn refuel_lexer(parser: &mut Parser, vocabulary: &Vocabulary) {
    // With a non-empty prefix, the parser neither caches the mask nor adds tokens to it.
    parser.compute_bias(&EmptyMaskComputer(vocabulary.trie()), b" ");
}

struct EmptyMaskComputer<'a>(&'a TokTrie);

impl BiasComputer for EmptyMaskComputer<'_> {
    fn compute_bias(&self, _: &mut ParserRecognizer, _: &[u8]) -> TokenSet {
        self.0.alloc_token_set()
    }

    fn trie(&self) -> &TokTrie {
        self.0
    }
}
