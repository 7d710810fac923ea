//! Emits the grammar of a formula, and records the checks that remain for the guard.

use std::collections::VecDeque;
use std::rc::Rc;

use llguidance::derivre::RegexAst::{self, Concat, Or, Regex};
use rustc_hash::FxHashMap;

use super::constants::add_fractional_encodings;
use super::disjunct::{ArrayDomain, Domain, MatchCounter};
use super::expand::Expander;
use super::guard::RequiredChecks;
use super::key_hints::KeyHints;
use super::lexeme::Lexeme;
use super::optional_keys::OptionalDeclarations;
use super::options::SchemaOptions;
use super::sequence::{self, Brackets, Entry, Presence, Sequence};
use super::states::{CounterRanges, MAX_COUNTER_COUNT};
use super::term::{Count, FALSE, Id, Literal, Terms};
use super::value_graph::ValueGraph;
use crate::grammar::llguidance::{LlguidanceGrammar, Rules, Symbol};
use crate::grammar::{GrammarError, check_cancellation};

/// The whitespace between JSON tokens: one space, or a line break and indentation.
const WHITESPACE: &str = r"( |\r?\n[ \t]{0,80})?";
const MAX_RULE_COUNT: usize = 400_000;

/// The order in which the search for a completion suffix tries lexemes.
#[derive(Clone, Copy)]
pub(super) enum Cost {
    Closing,
    Required,
    Text,
    Optional,
    Array,
    Object,
}

pub struct EmittedGrammar {
    pub grammar: LlguidanceGrammar,
    pub checks: RequiredChecks,
    pub key_hints: Option<KeyHints>,
}

pub fn emit(terms: &mut Terms, root: Id, options: SchemaOptions) -> Result<EmittedGrammar, GrammarError> {
    let mut emitter = Emitter::new(terms, options)?;
    let start = emitter.get_symbol(root);
    while let Some((id, symbol)) = emitter.pending.pop_front() {
        check_cancellation()?;
        emitter.current = id;
        emitter.emit_value(id, symbol)?;
        if emitter.rules.count_rules() > MAX_RULE_COUNT {
            return Err(GrammarError::TooComplex { problem: format!("the schema needs over {MAX_RULE_COUNT} rules") });
        }
    }
    let Emitter { expander: Expander { terms, .. }, rules, symbols, mut graph, mut checks, .. } = emitter;
    let productive = rules.find_productive_symbols();
    if !productive(start) {
        let pointer = graph
            .find_unsatisfiable_pointer(terms, root, |id| !symbols.get(&id).is_some_and(|&symbol| productive(symbol)))
            .into();
        return Err(GrammarError::Unsatisfiable { pointer, problem: "its constraints contradict each other".into() });
    }
    let key_hints = graph.build_key_hints(terms.resolve(root));
    checks.scope = graph.into_scope(terms.resolve(root));
    Ok(EmittedGrammar { grammar: rules.finish(start)?, checks, key_hints })
}

pub(super) struct Emitter<'a> {
    pub expander: Expander<'a>,
    pub options: SchemaOptions,
    pub rules: Rules,
    array_brackets: Brackets,
    pub object_brackets: Brackets,
    pub colon: Symbol,
    symbols: FxHashMap<Id, Symbol>,
    /// Keyed by address: the expander keeps every lexeme alive.
    terminals: FxHashMap<*const Lexeme, Symbol>,
    pending: VecDeque<(Id, Symbol)>,
    /// The term whose rules are being emitted.
    pub current: Id,
    pub graph: ValueGraph,
    pub checks: RequiredChecks,
}

pub(super) fn add_terminal(rules: &mut Rules, text: RegexAst, cost: Cost) -> Result<Symbol, GrammarError> {
    check_cancellation()?;
    rules.add_lexeme(text, cost as u8).map_err(|problem| GrammarError::TooComplex { problem })
}

pub(super) fn build_literal_regex(literals: &[Literal]) -> RegexAst {
    Or(literals.iter().map(|literal| RegexAst::Literal(literal.to_string())).collect())
}

impl<'a> Emitter<'a> {
    fn new(terms: &'a mut Terms, options: SchemaOptions) -> Result<Self, GrammarError> {
        let mut rules = Rules::new();
        let whitespace =
            rules.intern_regex(&Regex(WHITESPACE.into())).map_err(|problem| GrammarError::TooComplex { problem })?;
        let with_whitespace = |byte| Concat(vec![RegexAst::Byte(byte), whitespace.clone()]);
        let comma = add_terminal(&mut rules, with_whitespace(b','), Cost::Required)?;
        let colon = add_terminal(&mut rules, with_whitespace(b':'), Cost::Closing)?;
        let mut brackets = |open, close, cost| -> Result<_, GrammarError> {
            Ok(Brackets {
                open: add_terminal(&mut rules, with_whitespace(open), cost)?,
                comma,
                close: add_terminal(
                    &mut rules,
                    Concat(vec![whitespace.clone(), RegexAst::Byte(close)]),
                    Cost::Closing,
                )?,
                close_empty: add_terminal(&mut rules, RegexAst::Byte(close), Cost::Closing)?,
            })
        };
        let (array_brackets, object_brackets) =
            (brackets(b'[', b']', Cost::Array)?, brackets(b'{', b'}', Cost::Object)?);
        let (symbols, terminals, pending, graph, checks) = Default::default();
        let expander = Expander::new(terms);
        Ok(Self {
            expander,
            options,
            rules,
            array_brackets,
            object_brackets,
            colon,
            symbols,
            terminals,
            pending,
            current: FALSE,
            graph,
            checks,
        })
    }

    fn get_symbol(&mut self, id: Id) -> Symbol {
        let id = self.expander.terms.resolve(id);
        *self.symbols.entry(id).or_insert_with(|| {
            let symbol = self.rules.add_symbol();
            self.pending.push_back((id, symbol));
            symbol
        })
    }

    /// The symbol of an item or a member value of the current term.
    pub(super) fn get_child_symbol(&mut self, id: Id, key: Option<&Literal>) -> Symbol {
        self.graph.add_child(self.current, key, self.expander.terms.resolve(id));
        self.get_symbol(id)
    }

    pub(super) fn mark_approximate(&mut self, is_approximate: bool) {
        if is_approximate {
            self.graph.mark_approximate(self.current);
        }
    }

    fn emit_value(&mut self, id: Id, symbol: Symbol) -> Result<(), GrammarError> {
        let mut disjunction = self.expander.refine(id, self.options.extra_keys)?;
        add_fractional_encodings(self.expander.terms, id, &mut disjunction.literals);
        self.emit_literals(&disjunction.literals, symbol, Cost::Required)?;
        let optional = OptionalDeclarations::new(self.expander.terms, &disjunction.disjuncts);
        for disjunct in &disjunction.disjuncts {
            check_cancellation()?;
            self.mark_approximate(disjunct.is_approximate);
            match &disjunct.domain {
                Domain::Array(arrays) => self.build_array(arrays)?.emit(symbol, &self.array_brackets, &mut self.rules),
                Domain::Object(objects) => self.emit_object(objects, &optional, symbol)?,
                scalars => self.emit_scalars(scalars, symbol, false)?,
            }
        }
        Ok(())
    }

    pub(super) fn emit_literals(
        &mut self,
        literals: &[Literal],
        symbol: Symbol,
        cost: Cost,
    ) -> Result<(), GrammarError> {
        if !literals.is_empty() {
            let literals = add_terminal(&mut self.rules, build_literal_regex(literals), cost)?;
            self.rules.add(symbol, [literals]);
        }
        Ok(())
    }

    pub(super) fn emit_scalars(&mut self, domain: &Domain, symbol: Symbol, is_key: bool) -> Result<(), GrammarError> {
        let (lexeme, cost) = match domain {
            Domain::Number(numbers) => (self.expander.lexemes.get_number(numbers)?, Cost::Required),
            Domain::String(strings) => {
                (self.expander.lexemes.get_string(strings, is_key)?, if is_key { Cost::Object } else { Cost::Text })
            }
            _ => return Ok(()),
        };
        let Some(lexeme) = lexeme else { return Ok(()) };
        self.mark_approximate(lexeme.is_approximate);
        let cached = self.terminals.get(&Rc::as_ptr(&lexeme)).copied();
        let text = cached.map_or_else(|| add_terminal(&mut self.rules, lexeme.text.clone(), cost), Ok)?;
        self.terminals.insert(Rc::as_ptr(&lexeme), text);
        self.rules.add(symbol, [text]);
        Ok(())
    }

    /// The size range and the longest prefix of `counters` that the rules can track. The guard enforces the rest.
    pub(super) fn select_counters<'c>(
        &mut self,
        size: Count,
        counters: &'c [MatchCounter],
        is_within_limit: impl Fn(&CounterRanges) -> bool,
    ) -> (CounterRanges, &'c [MatchCounter]) {
        for count in (0..=counters.len().min(MAX_COUNTER_COUNT)).rev() {
            let ranges =
                CounterRanges { size, matches: counters[..count].iter().map(|counter| counter.count).collect() };
            if is_within_limit(&ranges) {
                self.mark_approximate(count < counters.len());
                return (ranges, &counters[..count]);
            }
        }
        self.mark_approximate(true);
        self.checks.has_untracked_maximum |= size.max.is_some();
        Default::default()
    }

    /// Splits `value` by which of the applicable counters match it.
    pub(super) fn split_by_matches(
        &mut self,
        value: Id,
        counters: &[MatchCounter],
        applies: impl Fn(&Terms, &MatchCounter) -> bool,
    ) -> Vec<(usize, Id)> {
        let terms = &mut *self.expander.terms;
        let mut options = vec![(0, value)];
        for (index, counter) in counters.iter().enumerate() {
            if applies(terms, counter) {
                // Without a maximum, an uncounted match cannot make the value invalid.
                let mismatch = counter.count.max.map(|_| terms.not(counter.value));
                let split = |(match_bits, value)| {
                    [
                        (match_bits | 1 << index, terms.all([value, counter.value])),
                        (match_bits, terms.all([value].into_iter().chain(mismatch))),
                    ]
                };
                options = options.into_iter().flat_map(split).collect();
            }
        }
        options.retain(|&(_, value)| terms.resolve(value) != FALSE);
        options
    }

    fn build_array(&mut self, arrays: &ArrayDomain) -> Result<Sequence, GrammarError> {
        let length = arrays.counters.iter().map(|counter| counter.from).fold(arrays.prefix.len(), usize::max);
        // Array slots are never skipped, so they add no states.
        let (mut ranges, counters) =
            self.select_counters(arrays.size, &arrays.counters, |ranges| sequence::is_within_state_limit(0, ranges));
        if arrays.unique && !ranges.size.is_exceeded_by(2) {
            self.mark_approximate(true);
            self.checks.has_unique_items = true;
            let items = self.expander.expand(arrays.rest, true)?;
            if items.disjuncts.is_empty() {
                ranges.size =
                    ranges.size.intersect(Count::at_most((arrays.prefix.len() + items.literals.len()) as u64));
            }
        }
        self.graph.add_required(
            self.current,
            (0..=length).take(ranges.size.min as usize).map(|index| arrays.get_item(index)),
        );
        let mut entries = |index| {
            let options = self.split_by_matches(arrays.get_item(index), counters, |_, counter| counter.from <= index);
            options
                .into_iter()
                .map(|(match_bits, value)| Entry { symbol: self.get_child_symbol(value, None), match_bits })
                .collect()
        };
        let slots = (0..length).map(|index| (entries(index), Presence::Trailing)).collect();
        Ok(Sequence { slots, tail: entries(length), ranges })
    }
}
