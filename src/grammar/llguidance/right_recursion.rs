//! Rewrites right recursion as left recursion. llguidance's Earley parser lacks Leo's optimization, so it takes cubic
//! time on a right-recursive list and linear time on a left-recursive one.
//!
//! The rules of a cycle of tail calls form a finite automaton over their prefixes. For an entry symbol `A`, the new
//! symbol `prefix[X]` derives the text from the start of `A` to a tail call of `X`:
//!
//! ```text
//! X → α Y   becomes   prefix[Y] → prefix[X] α
//! X → β     becomes   A → prefix[X] β
//! and                 prefix[A] → ε
//! ```

use llguidance::earley::{CGrammar, CSymIdx, Grammar, SymIdx, SymbolProps};
use rustc_hash::FxHashMap;

use crate::grammar::GrammarError;
use crate::grammar::graph::find_strong_components;

/// Each entry symbol gets a copy of its cycle's rules. A cycle that would require more rules is left unchanged.
const MAX_RULES_PER_CYCLE: usize = 256;

/// The symbols that are reachable from the start symbol, which has index 0.
pub struct RuleTable<'a> {
    grammar: &'a CGrammar,
    symbols: Vec<CSymIdx>,
    /// The right-hand sides of each symbol.
    rules: Vec<Vec<Vec<usize>>>,
}

impl<'a> RuleTable<'a> {
    pub fn new(grammar: &'a CGrammar) -> Self {
        let (mut symbols, mut rules) = (vec![grammar.start()], Vec::new());
        let mut indices = FxHashMap::from_iter([(grammar.start(), 0)]);
        while let Some(&symbol) = symbols.get(rules.len()) {
            let mut intern_symbol = |&symbol: &CSymIdx| {
                *indices.entry(symbol).or_insert_with(|| {
                    symbols.push(symbol);
                    symbols.len() - 1
                })
            };
            let bodies = grammar.rules_of(symbol).iter().map(|&rule| grammar.rule_rhs(rule).0);
            let empty_body = grammar.sym_data(symbol).is_nullable.then_some(&[][..]);
            rules.push(bodies.chain(empty_body).map(|body| body.iter().map(&mut intern_symbol).collect()).collect());
        }
        Self { grammar, symbols, rules }
    }

    /// The number of dotted rules, which bounds the Earley items that share one origin.
    pub fn count_positions(&self) -> usize {
        self.rules.iter().flatten().map(|body| body.len() + 1).sum()
    }

    /// Whether a symbol is both left-recursive and right-recursive, as in `sum: sum "+" sum`. That makes it ambiguous.
    pub fn has_two_sided_recursion(&self) -> Result<bool, GrammarError> {
        let find_recursive_symbols = |get_edge_symbol: fn(&[usize]) -> Option<&usize>| {
            let list_callees = |bodies: &Vec<Vec<usize>>| {
                bodies.iter().filter_map(|body| get_edge_symbol(body).copied()).collect::<Vec<_>>()
            };
            let callees: Vec<_> = self.rules.iter().map(list_callees).collect();
            let components = find_strong_components(callees.clone())?;
            let is_recursive = |symbol: usize| callees[symbol].iter().any(|&it| components[it] == components[symbol]);
            Ok::<_, GrammarError>((0..callees.len()).map(is_recursive).collect::<Vec<_>>())
        };
        let (left, right) = (find_recursive_symbols(<[_]>::first)?, find_recursive_symbols(<[_]>::last)?);
        Ok(left.into_iter().zip(right).any(|(is_left, is_right)| is_left && is_right))
    }

    /// An equivalent grammar, or `None` if there is no right recursion to rewrite.
    pub fn eliminate_right_recursion(&self) -> Result<Option<Grammar>, GrammarError> {
        if self.grammar.parametric() {
            return Ok(None);
        }
        let symbol_count = self.symbols.len();
        let list_tail_calls = |symbol: usize| {
            // The call of a nested grammar switches the lexer, so it must stay a call.
            let is_nested = self.grammar.sym_data(self.symbols[symbol]).gen_grammar.is_some();
            self.rules[symbol].iter().filter_map(|body| body.last().copied()).filter(|_| !is_nested).collect()
        };
        let components = find_strong_components((0..symbol_count).map(list_tail_calls).collect())?;

        let (mut is_entry, mut is_cycle) = (vec![false; symbol_count], vec![false; symbol_count]);
        let mut members = vec![Vec::new(); symbol_count];
        is_entry[0] = true;
        for (symbol, bodies) in self.rules.iter().enumerate() {
            members[components[symbol]].push(symbol);
            for body in bodies {
                let (prefix, tail_call) = split_tail_call(body, symbol, &components);
                prefix.iter().for_each(|&callee| is_entry[callee] = true);
                is_cycle[components[symbol]] |= tail_call.is_some();
            }
        }
        let is_small = |members: &Vec<usize>| {
            let rule_count: usize = members.iter().map(|&member| self.rules[member].len()).sum();
            let entry_count = members.iter().filter(|&&member| is_entry[member]).count();
            entry_count == 1 || entry_count * rule_count <= MAX_RULES_PER_CYCLE
        };
        let should_rewrite: Vec<_> =
            members.iter().zip(is_cycle).map(|(members, is_cycle)| is_cycle && is_small(members)).collect();
        if !should_rewrite.contains(&true) {
            return Ok(None);
        }

        let mut output = Grammar::new(None);
        let ids: Vec<_> = self.symbols.iter().map(|&symbol| self.copy_symbol(symbol, &mut output)).collect();
        for symbol in 0..symbol_count {
            let map_body = |body: &[usize]| body.iter().map(|&callee| ids[callee]).collect::<Vec<_>>();
            if !should_rewrite[components[symbol]] {
                self.rules[symbol].iter().for_each(|body| add_rule(&mut output, ids[symbol], map_body(body)));
            } else if is_entry[symbol] {
                let members = &members[components[symbol]];
                let props = self.get_props(self.symbols[symbol]).for_wrapper();
                let create_prefix = |&member| (member, output.fresh_symbol_ext("prefix", props.clone()));
                let prefixes: FxHashMap<usize, _> = members.iter().map(create_prefix).collect();
                add_rule(&mut output, prefixes[&symbol], Vec::new());
                for &member in members {
                    for body in &self.rules[member] {
                        let (prefix, tail_call) = split_tail_call(body, member, &components);
                        let target = tail_call.map_or(ids[symbol], |callee| prefixes[&callee]);
                        add_rule(&mut output, target, [vec![prefixes[&member]], map_body(prefix)].concat());
                    }
                }
            }
        }
        Ok(Some(output))
    }

    fn get_props(&self, symbol: CSymIdx) -> &SymbolProps {
        &self.grammar.sym_data(symbol).props
    }

    /// Copies everything except its rules.
    fn copy_symbol(&self, symbol: CSymIdx, output: &mut Grammar) -> SymIdx {
        let data = self.grammar.sym_data(symbol);
        let id = output.fresh_symbol_ext(&data.name, data.props.clone());
        if let Some(lexeme) = data.lexeme {
            output.make_terminal(id, lexeme, self.grammar.lexer_spec()).expect("the symbol is new");
        } else if let Some(options) = &data.gen_grammar {
            output.make_gen_grammar(id, options.clone()).expect("the symbol is new");
        }
        id
    }
}

/// Splits off the last symbol of `body` if it is in the same cycle as `owner`.
fn split_tail_call<'a>(body: &'a [usize], owner: usize, components: &[usize]) -> (&'a [usize], Option<usize>) {
    match body.split_last() {
        Some((&last, prefix)) if components[last] == components[owner] => (prefix, Some(last)),
        _ => (body, None),
    }
}

fn add_rule(grammar: &mut Grammar, symbol: SymIdx, body: Vec<SymIdx>) {
    grammar.add_rule(symbol, body).expect("a terminal has no rules");
}
