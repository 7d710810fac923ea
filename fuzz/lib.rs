//! The properties that the fuzz targets check.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};

use tramline::grammar::{ConstraintOptions, Grammar, Matcher, PreparedVocabulary, prepare_vocabulary};
use tramline::vocab::Vocabulary;

const RANDOM_BYTE_COUNT: u8 = 24;

pub static BYTES: LazyLock<(Arc<Vocabulary>, PreparedVocabulary)> = LazyLock::new(|| {
    let vocabulary = Arc::new(Vocabulary::from_bytes());
    (vocabulary.clone(), prepare_vocabulary(&vocabulary))
});

/// Compiles a constraint and generates a text, which it must accept. An error is a valid outcome, and gives `None`.
pub fn generate_text(options: &ConstraintOptions, seed: &[u8]) -> Option<(Grammar, String)> {
    let grammar = Grammar::compile(options).ok()??;
    let mut matcher = grammar.create_matcher(&BYTES.0).ok()?;
    let (mut text, mut hasher) = (Vec::new(), DefaultHasher::new());
    seed.hash(&mut hasher);
    for index in 0..RANDOM_BYTE_COUNT {
        let allowed = Vec::from_iter(matcher.compute_mask().ok()?.iter().filter_map(|token| u8::try_from(token).ok()));
        index.hash(&mut hasher);
        let Some(&byte) = allowed.get(hasher.finish() as usize % allowed.len().max(1)) else { break };
        assert!(matcher.consume_token(byte.into()).ok()?, "the mask allows byte {byte} after {text:?}");
        text.push(byte);
    }
    text.extend(append_suffix(&mut *matcher)?);
    let text = String::from_utf8(text).ok()?;
    assert_ne!(grammar.accepts(&text), Ok(false), "{text}");
    Some((grammar, text))
}

/// Completes the text of a matcher over `BYTES`.
pub fn append_suffix(matcher: &mut dyn Matcher) -> Option<Vec<u8>> {
    let suffix = matcher.find_completion_suffix()?;
    for token in BYTES.0.trie().greedy_tokenize(&suffix) {
        assert!(matcher.consume_token(token).ok()?, "the suffix {:?} is rejected", String::from_utf8_lossy(&suffix));
    }
    assert!(matcher.is_complete().ok()?, "the suffix {:?} is incomplete", String::from_utf8_lossy(&suffix));
    Some(suffix)
}
