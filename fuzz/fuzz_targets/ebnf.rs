#![no_main]

use tramline::grammar::ConstraintOptions;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let options = ConstraintOptions { ebnf: Some(String::from_utf8_lossy(input).into()), ..Default::default() };
    tramline_fuzz::generate_text(&options, input);
});
