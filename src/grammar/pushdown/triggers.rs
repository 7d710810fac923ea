//! The triggers of a lazy grammar, with llama.cpp's semantics.

use regex_automata::hybrid::dfa::DFA;
use regex_automata::nfa::thompson;
use regex_automata::util::syntax;
use regex_automata::{MatchKind, meta};

use crate::grammar::{GrammarError, Trigger, check_cancellation};
use crate::vocab::Token;

/// What `meta::Regex::memory_usage` omits: the regex's own structures and its pool of caches.
const LOCATOR_OVERHEAD_BYTES: usize = 6 << 10;

pub struct Triggers {
    pub tokens: Vec<Token>,
    pub words: Vec<String>,
    /// Whether there are only tokens and words, whose matches begin a fixed distance back.
    pub is_literal_only: bool,
    /// Detects incrementally whether any word or pattern has matched.
    pub detector: DFA,
    /// Find the offset of a detected match.
    locators: Vec<meta::Regex>,
    pub size_bytes: usize,
}

pub fn create_trigger_error(problem: impl ToString) -> GrammarError {
    GrammarError::Invalid { kind: "grammar trigger", problem: problem.to_string() }
}

impl Triggers {
    pub fn compile(triggers: &[Trigger]) -> Result<Self, GrammarError> {
        let (mut tokens, mut words, mut patterns) = (Vec::new(), Vec::new(), Vec::new());
        for Trigger { kind, value, token } in triggers {
            match kind {
                0 => {
                    let token = token.and_then(|token| Token::try_from(token).ok());
                    tokens.push(token.ok_or_else(|| create_trigger_error("type 0 needs a token id in `token`"))?);
                }
                1..=3 if value.is_empty() => return Err(create_trigger_error("its value is empty")),
                1 => {
                    words.push(value.clone());
                    patterns.push(regex_syntax::escape(value));
                }
                2 => patterns.push(value.clone()),
                3 => patterns.push(format!("^(?:{value})$")),
                _ => {
                    return Err(create_trigger_error(
                        "its type must be 0 (token), 1 (word), 2 (pattern) or 3 (whole-text pattern)",
                    ));
                }
            }
        }

        // Patterns see bytes, as in llama.cpp: the text may stop inside a character.
        let syntax = syntax::Config::new().unicode(false).utf8(false);
        let locators = patterns.iter().map(|pattern| {
            check_cancellation()?;
            let built =
                meta::Builder::new().syntax(syntax).configure(meta::Config::new().utf8_empty(false)).build(pattern);
            built.map_err(|error| {
                error.syntax_error().map_or_else(|| create_trigger_error(&error), create_trigger_error)
            })
        });
        let locators: Vec<meta::Regex> = locators.collect::<Result<_, _>>()?;
        // Matchers store state ids, so the detector must fail rather than clear its cache.
        let config = DFA::config().match_kind(MatchKind::All).minimum_cache_clear_count(Some(0));
        let detector = DFA::builder()
            .configure(config)
            .syntax(syntax)
            .thompson(thompson::Config::new().utf8(false))
            .build_many(&patterns)
            .map_err(create_trigger_error)?;
        let locator_bytes: usize = locators.iter().map(|regex| LOCATOR_OVERHEAD_BYTES + regex.memory_usage()).sum();
        let size_bytes = size_of::<Self>() + detector.get_nfa().memory_usage() + locator_bytes;
        Ok(Self { is_literal_only: words.len() == patterns.len(), tokens, words, detector, locators, size_bytes })
    }

    /// The offset of the first non-empty capture group, or else of the match.
    pub fn find_grammar_start(&self, text: &[u8]) -> Option<usize> {
        self.locators.iter().find_map(|regex| {
            let mut captures = regex.create_captures();
            regex.captures(text, &mut captures);
            let whole = captures.get_match()?.span();
            Some(captures.iter().skip(1).flatten().find(|group| !group.is_empty()).unwrap_or(whole).start)
        })
    }
}
