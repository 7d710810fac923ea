//! Context-free rules over lexemes, built incrementally and converted to an llguidance grammar.

use llguidance::api::{GrammarInit, SkipSpec};
use llguidance::derivre::RegexAst;
use llguidance::earley::lexerspec::{LexemeIdx, LexerSpec};
use llguidance::earley::{Grammar, ParamCond, ParamExpr, ParamValue, SymbolProps};
use rustc_hash::{FxHashMap, FxHashSet};

use super::LlguidanceGrammar;
use super::flags::FlagAction;
use super::limits::{check_optional_runs, check_symbol_count, create_too_complex_error};
use super::size::GrammarSize;
use crate::grammar::memory::estimate_regex_bytes;
use crate::grammar::{GrammarError, check_cancellation};

/// A parametric symbol has many more rules than the size estimate of a symbol assumes.
const PARAMETRIC_RULE_BYTES: usize = 150;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Symbol(usize);

struct Rule {
    symbol: Symbol,
    parts: Vec<Symbol>,
    kind: RuleKind,
}

#[derive(Clone, Copy)]
enum RuleKind {
    Plain,
    Parametric(FlagAction),
    /// How many of the parts must be productive.
    Precondition(usize),
}

pub struct Rules {
    lexer: LexerSpec,
    symbols: usize,
    rules: Vec<Rule>,
    terminals: FxHashMap<LexemeIdx, Symbol>,
    costs: Vec<u8>,
    regex_bytes: usize,
}

impl Rules {
    pub fn new() -> Self {
        let mut lexer = LexerSpec::new().expect("an empty lexer is valid");
        lexer.setup_lexeme_class_with_skip(SkipSpec::once(RegexAst::NoMatch)).expect("skipping nothing is valid");
        Self {
            lexer,
            symbols: 0,
            rules: Vec::new(),
            terminals: FxHashMap::default(),
            costs: Vec::new(),
            regex_bytes: 0,
        }
    }

    /// A symbol with no rules yet.
    pub fn add_symbol(&mut self) -> Symbol {
        self.symbols += 1;
        Symbol(self.symbols - 1)
    }

    pub fn add(&mut self, symbol: Symbol, parts: impl Into<Vec<Symbol>>) {
        self.rules.push(Rule { symbol, parts: parts.into(), kind: RuleKind::Plain });
    }

    /// All rules of `symbol` must be added with this method. A plain rule starts it with all flags clear.
    /// Productivity ignores the flags, so state what they imply with `add_precondition`.
    pub fn add_parametric(&mut self, symbol: Symbol, parts: impl Into<Vec<Symbol>>, action: FlagAction) {
        self.rules.push(Rule { symbol, parts: parts.into(), kind: RuleKind::Parametric(action) });
    }

    /// A symbol that derives the empty text if at least `min_count` of `symbols` are productive, and no text otherwise.
    pub fn add_precondition(&mut self, min_count: usize, symbols: impl Into<Vec<Symbol>>) -> Symbol {
        let symbol = self.add_symbol();
        self.rules.push(Rule { symbol, parts: symbols.into(), kind: RuleKind::Precondition(min_count) });
        symbol
    }

    pub fn count_rules(&self) -> usize {
        self.rules.len()
    }

    /// Compiles a pattern once, for use in many lexemes.
    pub fn intern_regex(&mut self, pattern: &RegexAst) -> Result<RegexAst, String> {
        self.lexer.regex_builder.mk(pattern).map(RegexAst::ExprRef).map_err(|error| error.to_string())
    }

    /// The lexer takes the longest match. A completion suffix prefers lexemes of low `cost`.
    pub fn add_lexeme(&mut self, pattern: RegexAst, cost: u8) -> Result<Symbol, String> {
        let regex_bytes = estimate_regex_bytes(&pattern);
        let added = self.lexer.add_greedy_lexeme(String::new(), pattern, false, None, usize::MAX);
        let lexeme = added.map_err(|error| error.to_string())?;
        self.costs.resize(self.lexer.lexemes.len(), u8::MAX);
        self.costs[lexeme.as_usize()] = cost.min(self.costs[lexeme.as_usize()]);
        let symbol = self.terminals.get(&lexeme).copied().unwrap_or_else(|| self.add_symbol());
        if self.terminals.insert(lexeme, symbol).is_none() {
            self.regex_bytes += regex_bytes;
        }
        Ok(symbol)
    }

    pub fn add_sequence(&mut self, parts: impl Into<Vec<Symbol>>) -> Symbol {
        let symbol = self.add_symbol();
        self.add(symbol, parts);
        symbol
    }

    /// From `min` to `max` copies of the item, in a logarithmic number of rules and with one parse.
    pub fn add_repetition(&mut self, item: Symbol, min: u64, max: Option<u64>) -> Symbol {
        let symbol = self.add_symbol();
        match (min, max) {
            (0, Some(0)) => self.add(symbol, []),
            (0, None) => {
                self.add(symbol, []);
                self.add(symbol, [symbol, item]);
            }
            (0, Some(max)) if max % 2 == 0 => {
                let rest = self.add_repetition(item, 0, Some(max - 1));
                self.add(symbol, []);
                self.add(symbol, [item, rest]);
            }
            (0, Some(max)) => {
                let pair = self.add_sequence([item, item]);
                let pairs = self.add_repetition(pair, 0, Some(max / 2));
                self.add(symbol, [pairs]);
                self.add(symbol, [pairs, item]);
            }
            (min, max) => {
                let pair = self.add_sequence([item, item]);
                let pairs = self.add_repetition(pair, min / 2, Some(min / 2));
                let rest = self.add_repetition(item, 0, max.map(|max| max - min));
                self.add(symbol, if min % 2 == 1 { vec![pairs, item, rest] } else { vec![pairs, rest] });
            }
        }
        symbol
    }

    /// Returns a predicate for the symbols that derive some text.
    pub fn find_productive_symbols(&self) -> impl Fn(Symbol) -> bool + use<> {
        let mut uses = vec![Vec::new(); self.symbols];
        let mut unresolved_counts = Vec::with_capacity(self.rules.len());
        let mut worklist: Vec<_> = self.terminals.values().copied().collect();
        for (index, Rule { symbol, parts, kind }) in self.rules.iter().enumerate() {
            parts.iter().for_each(|part| uses[part.0].push(index));
            unresolved_counts.push(if let RuleKind::Precondition(min_count) = *kind { min_count } else { parts.len() });
            worklist.extend((unresolved_counts[index] == 0).then_some(*symbol));
        }
        let mut productive = vec![false; self.symbols];
        while let Some(symbol) = worklist.pop() {
            productive[symbol.0] = true;
            for index in std::mem::take(&mut uses[symbol.0]) {
                worklist.extend((unresolved_counts[index] == 1).then_some(self.rules[index].symbol));
                unresolved_counts[index] = unresolved_counts[index].saturating_sub(1);
            }
        }
        move |symbol| productive[symbol.0]
    }

    /// Unproductive rules are removed, so every prefix that the parser accepts can be completed.
    pub fn finish(self, start: Symbol) -> Result<LlguidanceGrammar, GrammarError> {
        const SYMBOL_INVARIANT: &str = "a symbol has either rules or one lexeme";
        check_optional_runs(self.lexer.regex_builder.exprset()).map_err(create_too_complex_error)?;
        let productive = self.find_productive_symbols();
        let mut grammar = Grammar::new(None);
        let root = grammar.fresh_symbol_ext("start", SymbolProps { is_start: true, ..SymbolProps::default() });
        let (mut parametric, mut preconditions) = (FxHashSet::default(), FxHashSet::default());
        let mut parametric_rule_count = 0;
        for rule in &self.rules {
            match rule.kind {
                RuleKind::Plain => {}
                RuleKind::Parametric(_) => {
                    parametric.insert(rule.symbol);
                    parametric_rule_count += 1;
                }
                RuleKind::Precondition(_) => _ = preconditions.insert(rule.symbol),
            }
        }
        let mut create_id = |symbol: Symbol| {
            let properties = SymbolProps { parametric: parametric.contains(&symbol), ..SymbolProps::default() };
            let is_used = productive(symbol) && !preconditions.contains(&symbol);
            is_used.then(|| grammar.fresh_symbol_ext(&symbol.0.to_string(), properties))
        };
        let ids = (0..self.symbols).map(|index| check_cancellation().map(|()| create_id(Symbol(index))));
        let ids = ids.collect::<Result<Vec<_>, _>>()?;
        let start_rule = Rule { symbol: start, parts: vec![start], kind: RuleKind::Plain };
        for (id, rule) in self.rules.iter().map(|rule| (ids[rule.symbol.0], rule)).chain([(Some(root), &start_rule)]) {
            check_cancellation()?;
            let Some(id) = id.filter(|_| rule.parts.iter().all(|&part| productive(part))) else { continue };
            let (condition, argument) = match rule.kind {
                RuleKind::Parametric(action) => (action.to_condition(), action.to_argument()),
                _ => (ParamCond::True, ParamExpr::Const(ParamValue(0))),
            };
            let parts = rule.parts.iter().filter_map(|part| {
                Some((ids[part.0]?, if parametric.contains(part) { argument.clone() } else { ParamExpr::Null }))
            });
            grammar.add_rule_ext(id, condition, parts.collect()).expect(SYMBOL_INVARIANT);
        }
        for (&lexeme, symbol) in &self.terminals {
            grammar
                .make_terminal(ids[symbol.0].expect("lexemes are productive"), lexeme, &self.lexer)
                .expect(SYMBOL_INVARIANT);
        }
        // llguidance applies its limit after inlining.
        if check_symbol_count(&grammar).is_err() {
            grammar = grammar.optimize();
            check_symbol_count(&grammar)?;
        }
        let extra_bytes = self.regex_bytes + parametric_rule_count * PARAMETRIC_RULE_BYTES;
        let size = GrammarSize::new(&grammar, &self.lexer, extra_bytes);
        Ok(LlguidanceGrammar { grammar: GrammarInit::Internal(grammar, self.lexer), costs: self.costs.into(), size })
    }
}
