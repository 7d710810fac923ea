//! Heap size estimates for llguidance's structures, most of whose fields are private.
//! The constants are calibrated against a counting allocator.

use llguidance::earley::lexerspec::{LexemeSpec, LexerSpec};
use llguidance::earley::{Grammar, Parser};

/// A symbol of the source grammar, with its names and rules.
const SOURCE_SYMBOL_BYTES: usize = 750;
/// A symbol of the parser's grammar, counted before llguidance inlines some.
const PARSER_SYMBOL_BYTES: usize = 300;
const PARSER_BASE_BYTES: usize = 8 << 10;
/// The parser's grammar, the pristine lexer and the shared lexer each hold a copy.
const LEXER_SPEC_COPY_COUNT: usize = 3;

#[derive(Clone, Copy)]
pub struct GrammarSize {
    symbol_count: usize,
    lexer_spec_bytes: usize,
}

impl GrammarSize {
    /// `regex_bytes` is the size of the syntax trees of the lexemes.
    pub fn new(grammar: &Grammar, lexer: &LexerSpec, regex_bytes: usize) -> Self {
        let table_bytes = lexer.regex_builder.exprset().num_bytes() + lexer.lexemes.len() * size_of::<LexemeSpec>();
        Self { symbol_count: grammar.num_symbols(), lexer_spec_bytes: table_bytes + regex_bytes }
    }

    pub fn estimate_source_bytes(self) -> usize {
        self.symbol_count * SOURCE_SYMBOL_BYTES + self.lexer_spec_bytes
    }

    /// Excludes the automata of the lexers.
    pub fn estimate_parser_bytes(self) -> usize {
        PARSER_BASE_BYTES + self.symbol_count * PARSER_SYMBOL_BYTES + LEXER_SPEC_COPY_COUNT * self.lexer_spec_bytes
    }
}

/// Locks the lexer.
pub fn estimate_lexer_bytes(parser: &Parser) -> usize {
    parser.lexer_stats().num_bytes
}
