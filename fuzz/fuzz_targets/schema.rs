#![no_main]

use tramline::grammar::{ConstraintOptions, GrammarError, KeyOrder};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let options = ConstraintOptions {
        json_schema: Some(String::from_utf8_lossy(input).into()),
        key_order: Some([KeyOrder::Required, KeyOrder::Declared, KeyOrder::Any][input.len() % 3]),
        extra_keys: Some(input.len() % 2 == 0),
        ..Default::default()
    };
    if let Some((grammar, text)) = tramline_fuzz::generate_text(&options, input) {
        let result = grammar.validate(&text);
        assert!(!matches!(result, Err(GrammarError::Violated { .. })), "{text}: {result:?}");
    }
});
