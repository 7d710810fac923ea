//! The engine for GBNF and EBNF. `docs/grammars.md` describes it.
//!
//! Text becomes `rules` (through `gbnf` or `ebnf`), then a `program`. The `automaton` runs it, building states with
//! `closure` over `stacks`. A `matcher` walks those states and caches their `masks`; `lazy` defers one until `triggers`.

mod analysis;
mod automaton;
mod budget;
mod closure;
mod completion_suffix;
mod ebnf;

mod gbnf;
mod lazy;
mod masks;
mod matcher;
mod program;
mod rules;
mod scanner;
mod stacks;
mod tokens;
mod triggers;

use std::sync::Arc;

use self::lazy::LazyMatcher;
use self::matcher::PushdownMatcher;
use self::program::Program;
use self::triggers::Triggers;
use super::{ConstraintOptions, GrammarError, Language, Matcher};
use crate::vocab::Vocabulary;

const MAX_SOURCE_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub enum Notation {
    Gbnf,
    Ebnf,
}

pub struct Pushdown {
    program: Arc<Program>,
    triggers: Option<Arc<Triggers>>,
    mask_cache_size: usize,
}

impl Pushdown {
    pub fn compile(notation: Notation, text: &str, options: &ConstraintOptions) -> Result<Self, GrammarError> {
        if text.len() > MAX_SOURCE_BYTES {
            let problem = format!("the grammar has {} bytes, and the limit is {MAX_SOURCE_BYTES}", text.len());
            return Err(GrammarError::TooComplex { problem });
        }
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let (rules, default_start) = match notation {
            Notation::Gbnf => gbnf::parse(&text)?,
            Notation::Ebnf => ebnf::parse(&text)?,
        };
        Ok(Self {
            program: Arc::new(Program::new(rules, options.start_rule.as_deref().unwrap_or(default_start))?),
            triggers: options.get_triggers()?.map(Triggers::compile).transpose()?.map(Arc::new),
            mask_cache_size: options.mask_cache_size(),
        })
    }
}

impl Language for Pushdown {
    fn start(&self, vocabulary: &Arc<Vocabulary>) -> Result<Box<dyn Matcher>, GrammarError> {
        let matcher = PushdownMatcher::new(&self.program, vocabulary, self.mask_cache_size)?;
        let references_tokens = !self.program.tokens.is_empty();
        Ok(match &self.triggers {
            Some(triggers) => Box::new(LazyMatcher::new(matcher, references_tokens, triggers, vocabulary)?),
            None => Box::new(matcher),
        })
    }

    fn estimate_size_bytes(&self) -> usize {
        self.program.estimate_size_bytes() + self.triggers.as_ref().map_or(0, |triggers| triggers.size_bytes)
    }
}
