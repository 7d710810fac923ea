//! A compiled constraint, whichever engine enforces it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::constraint::Source;
use super::lru_cache::CacheValue;
use super::pushdown::{Notation, Pushdown};
use super::schema::JsonSchema;
use super::{
    ConstraintDescription, ConstraintOptions, GrammarError, Language, Matcher, MemoryUsage, check_cancellation,
    llguidance,
};
use crate::vocab::Vocabulary;

/// A cached matcher keeps its vocabulary alive, so a grammar caches only the most recent few.
const MAX_CACHED_VOCABULARY_COUNT: usize = 4;

static BYTES: LazyLock<(Arc<Vocabulary>, PreparedVocabulary)> = LazyLock::new(|| {
    let vocabulary = Arc::new(Vocabulary::from_bytes());
    (vocabulary.clone(), prepare_vocabulary(&vocabulary))
});

pub struct Grammar {
    language: Arc<dyn Language>,
    schema: Option<Arc<JsonSchema>>,
    pub description: ConstraintDescription,
    /// The most recently used comes last.
    initial_matchers: Mutex<Vec<InitialMatcher>>,
    /// The last estimate.
    size_bytes: AtomicUsize,
    /// Whether the grammar may have grown since the last estimate.
    is_dirty: AtomicBool,
}

struct InitialMatcher {
    vocabulary: Arc<Vocabulary>,
    matcher: Box<dyn Matcher>,
}

impl Grammar {
    /// Returns `None` if `options` holds no constraint.
    pub fn compile(options: &ConstraintOptions) -> Result<Option<Self>, GrammarError> {
        let Some(source) = options.get_source()? else { return Ok(None) };
        check_cancellation()?;
        let mut schema = None;
        let language: Arc<dyn Language> = match source {
            Source::Gbnf(text) => Arc::new(Pushdown::compile(Notation::Gbnf, text, options)?),
            Source::Ebnf(text) => Arc::new(Pushdown::compile(Notation::Ebnf, text, options)?),
            Source::Regex(pattern) => Arc::new(llguidance::compile_regex(pattern)?),
            Source::Lark(text) => Arc::new(llguidance::compile_lark(text)?),
            Source::Choices(choices) => Arc::new(llguidance::compile_choices(choices)?),
            Source::Schema(value) => {
                let compiled = JsonSchema::compile(&value, options.get_schema_options())?;
                schema.insert(Arc::new(compiled)).clone()
            }
        };
        let description = ConstraintDescription::new(options);
        let size_bytes = AtomicUsize::new(language.estimate_size_bytes() + description.instructions.len());
        Ok(Some(Self {
            language,
            schema,
            description,
            initial_matchers: Mutex::default(),
            size_bytes,
            is_dirty: AtomicBool::new(false),
        }))
    }

    /// A matcher at the start of the text. Matchers over one vocabulary share their caches.
    pub fn create_matcher(&self, vocabulary: &Arc<Vocabulary>) -> Result<Box<dyn Matcher>, GrammarError> {
        let mut initial_matchers = self.initial_matchers.lock();
        let entry = match initial_matchers.iter().position(|entry| Arc::ptr_eq(&entry.vocabulary, vocabulary)) {
            Some(index) => initial_matchers.remove(index),
            None => InitialMatcher { vocabulary: vocabulary.clone(), matcher: self.language.start(vocabulary)? },
        };
        if initial_matchers.len() == MAX_CACHED_VOCABULARY_COUNT {
            initial_matchers.remove(0);
        }
        let matcher = entry.matcher.fork();
        initial_matchers.push(entry);
        self.is_dirty.store(true, Ordering::Release);
        Ok(matcher)
    }

    /// Whether generation could write exactly this text, in any JSON layout.
    pub fn accepts(&self, text: &str) -> Result<bool, GrammarError> {
        self.match_prefix(text)?.map_or(Ok(false), |mut matcher| matcher.is_complete())
    }

    /// Whether generation could begin with this text.
    pub fn accepts_prefix(&self, text: &str) -> Result<bool, GrammarError> {
        Ok(self.match_prefix(text)?.is_some())
    }

    fn match_prefix(&self, text: &str) -> Result<Option<Box<dyn Matcher>>, GrammarError> {
        let mut matcher = self.create_matcher(&BYTES.0)?;
        for byte in text.bytes() {
            if !matcher.consume_token(byte.into())? {
                return Ok(None);
            }
        }
        Ok(Some(matcher))
    }

    pub fn is_json(&self) -> bool {
        self.schema.is_some()
    }

    /// Validates complete JSON text against the schema. Other kinds of constraint need no validation.
    pub fn validate(&self, text: &str) -> Result<(), GrammarError> {
        let result = self.schema.as_ref().map_or(Ok(()), |schema| schema.validate(text));
        // Validation extends the automata of the schema's patterns.
        self.is_dirty.store(true, Ordering::Release);
        result
    }

    fn try_estimate_memory_usage(&self) -> Option<MemoryUsage> {
        let mut total = MemoryUsage::default();
        for entry in self.initial_matchers.try_lock()?.iter() {
            total += entry.matcher.try_estimate_memory_usage()?;
        }
        total.size_bytes += self.language.estimate_size_bytes() + self.description.instructions.len();
        Some(total)
    }
}

impl CacheValue for Grammar {
    fn estimate_memory_usage(&self) -> MemoryUsage {
        let mut may_grow = false;
        if self.is_dirty.load(Ordering::Relaxed) && self.is_dirty.swap(false, Ordering::Acquire) {
            let usage = self.try_estimate_memory_usage();
            if let Some(usage) = usage {
                self.size_bytes.store(usage.size_bytes, Ordering::Relaxed);
            }
            may_grow = usage.is_none_or(|usage| usage.may_grow);
            self.is_dirty.fetch_or(may_grow, Ordering::Release);
        }
        MemoryUsage { size_bytes: self.size_bytes.load(Ordering::Relaxed), may_grow }
    }
}

/// Precomputes what all grammars share for a vocabulary, so that no request waits for it.
pub fn prepare_vocabulary(vocabulary: &Arc<Vocabulary>) -> PreparedVocabulary {
    let _factory = llguidance::prepare_vocabulary(vocabulary);
    vocabulary.get_slices();
    PreparedVocabulary { _factory }
}

/// Keeps the results of `prepare_vocabulary` alive.
#[must_use = "keep it beside the vocabulary, or the work is done again"]
pub struct PreparedVocabulary {
    _factory: Arc<llguidance::Factory>,
}
