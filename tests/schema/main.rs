//! JSON Schema as a language: accepted texts, masks and errors.

mod errors;
mod key_order;
mod keywords;
mod large_inputs;
mod masks;
mod properties;
#[path = "../support/mod.rs"]
mod support;

use std::sync::{Arc, LazyLock};

use serde_json::Value;
use tramline::grammar::schema::{JsonSchema, SchemaOptions};
use tramline::grammar::{KeyOrder, Language, Matcher, PreparedVocabulary, prepare_vocabulary};
use tramline::vocab::Vocabulary;

const EXTRA_KEYS: SchemaOptions = SchemaOptions { extra_keys: true, key_order: KeyOrder::Required };

static BYTES: LazyLock<(Arc<Vocabulary>, PreparedVocabulary)> = LazyLock::new(|| {
    let vocabulary = Arc::new(Vocabulary::from_bytes());
    (vocabulary.clone(), prepare_vocabulary(&vocabulary))
});

/// The matcher after `text`, or `None` if `text` is not a valid prefix.
fn consume_prefix(schema: &JsonSchema, text: &str) -> Option<Box<dyn Matcher>> {
    let mut matcher = schema.start(&BYTES.0).unwrap();
    text.bytes().all(|byte| matcher.consume_token(byte.into()).unwrap()).then_some(matcher)
}

fn accepts(schema: &JsonSchema, text: &str) -> bool {
    consume_prefix(schema, text).is_some_and(|mut matcher| matcher.is_complete().unwrap())
}

/// Asserts that both the matcher and `validate` accept the valid texts and reject the invalid ones.
#[track_caller]
fn assert_language(source: Value, valid: &[&str], invalid: &[&str]) {
    let schema = JsonSchema::compile(&source, EXTRA_KEYS).unwrap();
    for (texts, expected) in [(valid, true), (invalid, false)] {
        for text in texts {
            assert_eq!(accepts(&schema, text), expected, "matching {text} against {source}");
            assert_eq!(schema.validate(text).is_ok(), expected, "validating {text} against {source}");
        }
    }
}

/// The printable bytes that may come next, without the space.
fn get_next_bytes(schema: &JsonSchema, text: &str) -> String {
    let mask = consume_prefix(schema, text).unwrap().compute_mask().unwrap();
    mask.iter().filter_map(char::from_u32).filter(char::is_ascii_graphic).collect()
}
