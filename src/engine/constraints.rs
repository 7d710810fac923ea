//! Compiles what a request's text must match: its constraint, within the NFA of its reply if that has parts.

use std::sync::{Arc, OnceLock};

use super::command::JsonLayout;
use super::{CompletionRequest, EngineError};
use crate::extraction::{CopyMatcher, RowScorer, Source};
use crate::grammar::{self, Grammar, GrammarCache, GrammarError, Matcher, PreparedVocabulary};
use crate::reply::{JsonNesting, NfaCache, ReplyMatcher, ReplySpec, SingleLineLayout, SingleLineMatcher};
use crate::vocab::{Token, Vocabulary};

pub enum OutputMatcher {
    Unconstrained,
    Grammar(Box<dyn Matcher>),
    SingleLine(SingleLineMatcher),
    Copy(CopyMatcher),
    Reply(ReplyMatcher),
}

impl OutputMatcher {
    pub fn as_matcher(&mut self) -> Option<&mut (dyn Matcher + 'static)> {
        match self {
            Self::Unconstrained => None,
            Self::Grammar(matcher) => Some(&mut **matcher),
            Self::SingleLine(matcher) => Some(matcher),
            Self::Copy(matcher) => Some(matcher),
            Self::Reply(matcher) => Some(matcher),
        }
    }

    /// For each row of a draft, the nesting of a single-line JSON answer. Empty for any other output, and for an
    /// extraction, whose states have it.
    pub fn list_nestings(&mut self, draft_tokens: &[Token]) -> Result<Vec<Option<JsonNesting>>, GrammarError> {
        match self {
            Self::SingleLine(matcher) => Ok(matcher.list_nestings(draft_tokens)),
            Self::Reply(matcher) if matcher.is_single_line => matcher.list_nestings(draft_tokens),
            _ => Ok(Vec::new()),
        }
    }
}

pub struct CompiledConstraint {
    pub matcher: OutputMatcher,
    /// The constraint on the content alone.
    pub grammar: Option<Arc<Grammar>>,
    /// Whether the content is the whole text, including any thinking.
    pub is_inline: bool,
    /// Set if the content is JSON on one line.
    pub layout: Option<Arc<SingleLineLayout>>,
    /// Set for an extraction.
    pub scorer: Option<RowScorer>,
}

pub struct ConstraintCompiler {
    vocabulary: Arc<Vocabulary>,
    grammars: GrammarCache,
    nfas: NfaCache,
    single_line_layout: OnceLock<Arc<SingleLineLayout>>,
    _prepared: PreparedVocabulary,
}

impl ConstraintCompiler {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        let _prepared = grammar::prepare_vocabulary(&vocabulary);
        let (grammars, nfas, single_line_layout) = Default::default();
        Self { vocabulary, grammars, nfas, single_line_layout, _prepared }
    }

    pub fn compile(&self, request: &CompletionRequest, mut spec: ReplySpec) -> Result<CompiledConstraint, EngineError> {
        if request.compiled.is_some() && request.constraint.has_constraint()? {
            return Err(EngineError::InvalidOption("give a compiled grammar or another constraint, not both".into()));
        }
        let grammar = request.compiled.clone().or(self.grammars.get_or_compile(&request.constraint)?);
        // A constraint starts where the thinking ends, so with one the thinking is always a separate part.
        let has_tools = spec.calls.as_ref().is_some_and(|calls| !calls.tools.is_empty());
        let is_inline = request.chat.inlines_thinking() && grammar.is_none() && !has_tools;
        // Stop strings apply only after the thinking, so it is parsed for them even if it stays in the content.
        spec.thinking.take_if(|_| is_inline && request.stop.is_empty());
        let is_single_line = grammar.as_ref().is_some_and(|grammar| grammar.is_json())
            && request.get_json_layout() == JsonLayout::SingleLine;
        let scorer = request.extraction.as_ref().map(|options| RowScorer {
            source: Arc::new(Source::new(options.source_segments.as_deref().unwrap_or_default())),
            vocabulary: self.vocabulary.clone(),
            min_log_probability: options.min_log_probability,
            is_start_renormalized: options.is_start_renormalized,
        });
        let matcher =
            if spec.thinking.is_some() || spec.calls.is_some() {
                let budget = request.chat.get_thinking_budget();
                let nfa = self.nfas.get_or_build(&spec, &budget, grammar.clone(), &self.vocabulary, &self.grammars)?;
                let mut matcher = ReplyMatcher::new(nfa)?;
                matcher.is_single_line = is_single_line;
                OutputMatcher::Reply(matcher)
            } else {
                match grammar.as_ref().map(|grammar| grammar.create_matcher(&self.vocabulary)).transpose()? {
                    Some(matcher) if is_single_line => {
                        let matcher = SingleLineMatcher::new(matcher, self.vocabulary.clone());
                        match scorer.as_ref().zip(request.extraction.as_ref()) {
                            Some((RowScorer { source, vocabulary, .. }, options)) => OutputMatcher::Copy(
                                CopyMatcher::new(Box::new(matcher), source.clone(), options, vocabulary),
                            ),
                            None => OutputMatcher::SingleLine(matcher),
                        }
                    }
                    matcher => matcher.map_or(OutputMatcher::Unconstrained, OutputMatcher::Grammar),
                }
            };
        let create_layout = || Arc::new(SingleLineLayout::new(self.vocabulary.clone()));
        let layout = is_single_line.then(|| self.single_line_layout.get_or_init(create_layout).clone());
        Ok(CompiledConstraint { matcher, grammar, is_inline, layout, scorer })
    }

    /// Call after a request, since cached grammars grow as they are used.
    pub fn trim_caches(&self) {
        self.nfas.trim();
        self.grammars.trim();
    }

    pub fn clear_caches(&self) {
        self.nfas.clear();
        self.grammars.clear();
    }
}
