//! Regular expressions, Lark and choices, and the matcher that they share with schemas.

use std::sync::Arc;

use tramline::grammar::llguidance::{compile_choices, compile_lark, compile_regex};
use tramline::grammar::{GrammarError, Language, Matcher};
use tramline::vocab::{Piece, Token, Vocabulary};

const EOS: Token = 0;
const CONTROL: Token = 1;

fn create_vocabulary(words: &[&str]) -> Arc<Vocabulary> {
    let controls = ["<end>", "<call>"].map(|name| Piece::Control(name.into()));
    let words = words.iter().map(|word| Piece::Text(word.as_bytes().to_vec()));
    Arc::new(Vocabulary::new(controls.into_iter().chain(words).collect(), &[EOS]))
}

fn create_matcher_after(language: &impl Language, text: &str) -> Option<Box<dyn Matcher>> {
    let mut matcher = language.start(&Arc::new(Vocabulary::from_bytes())).unwrap();
    text.bytes().all(|byte| matcher.consume_token(byte.into()).unwrap()).then_some(matcher)
}

fn accepts(language: &impl Language, text: &str) -> bool {
    create_matcher_after(language, text).is_some_and(|mut matcher| matcher.is_complete().unwrap())
}

fn list_allowed_tokens(matcher: &mut dyn Matcher) -> Vec<Token> {
    matcher.compute_mask().unwrap().iter().collect()
}

#[test]
fn a_regex_matches_the_whole_text_with_ascii_digits() {
    let language = compile_regex(r"(\d+/\w)?").unwrap();
    assert!(accepts(&language, "12/a") && accepts(&language, ""));
    assert!(!accepts(&language, "12/a ") && !accepts(&language, "٣/a"));
}

#[test]
fn a_regex_may_have_comments() {
    let language = compile_regex("(?x) a # the first\n\t\\d \\\\d").unwrap();
    assert!(accepts(&language, r"a1\d") && !accepts(&language, "a"));
    assert!(compile_regex("a\\").is_err());
}

#[test]
fn a_long_chain_of_lark_rules_runs_or_is_refused() {
    let chain = |name: &str, count: usize| {
        let links = String::from_iter((0..count).map(|index| format!("{name}{index}:{name}{}\n", index + 1)));
        compile_lark(&format!("start:{name}0\n{links}{name}{count}:\"a\""))
    };
    for name in ["r", "T"] {
        assert!(accepts(&chain(name, 19_000).unwrap(), "a"));
        assert!(matches!(chain(name, 100_000).err(), Some(GrammarError::TooComplex { .. })));
    }
}

#[test]
fn choices_are_literal() {
    let language = compile_choices(&["a.c".into(), "a.c|\"d\"\n".into()]).unwrap();
    assert!(accepts(&language, "a.c") && accepts(&language, "a.c|\"d\"\n"));
    assert!(!accepts(&language, "abc"));
}

#[test]
fn errors_are_reported_without_a_vocabulary() {
    let errors = [
        compile_regex("(a").err(),
        compile_choices(&[]).err(),
        compile_lark("start: missing").err(),
        compile_lark("start: text\ntext[stop=\"x\"]: /.*/").err(),
    ];
    assert!(errors.iter().all(|error| matches!(error, Some(GrammarError::Invalid { .. }))), "{errors:?}");
}

#[test]
fn a_mask_has_every_tokenization_and_no_control_token() {
    let vocabulary = create_vocabulary(&["<", "<c", "<call>", "x"]);
    let mut matcher = compile_choices(&["<call>".into()]).unwrap().start(&vocabulary).unwrap();
    assert_eq!(list_allowed_tokens(&mut *matcher), [2, 3, 4]);
    assert!(!matcher.consume_token(CONTROL).unwrap());

    let mut matcher = compile_lark("start: TEXT\nTEXT: ~\"x\"").unwrap().start(&vocabulary).unwrap();
    assert!(!list_allowed_tokens(&mut *matcher).contains(&CONTROL));
}

#[test]
fn lark_may_reference_a_control_token() {
    let mut matcher = compile_lark("start: \"x\" <call> \"x\"").unwrap().start(&create_vocabulary(&["x"])).unwrap();
    for _ in 0..2 {
        for token in [2, CONTROL, 2, EOS] {
            assert_eq!(list_allowed_tokens(&mut *matcher), [token]);
            assert!(matcher.consume_token(token).unwrap());
        }
        matcher.rollback(4).unwrap();
    }
}

#[test]
fn a_matcher_is_unchanged_by_rejected_tokens_and_rolls_back_over_eos() {
    let vocabulary = create_vocabulary(&["a", "b", "ac", "c"]);
    let mut matcher = compile_lark("start: \"a\" \"b\" | \"b\" \"c\"").unwrap().start(&vocabulary).unwrap();
    for rejected in [4, EOS, 99] {
        assert!(!matcher.consume_token(rejected).unwrap());
    }
    assert!([2, 3, EOS].iter().all(|&token| matcher.consume_token(token).unwrap()));
    assert_eq!(list_allowed_tokens(&mut *matcher), [EOS]);
    matcher.rollback(2).unwrap();
    assert_eq!(list_allowed_tokens(&mut *matcher), [3]);
    matcher.rollback(1).unwrap();
    assert!(matcher.consume_token(3).unwrap());
    assert_eq!(list_allowed_tokens(&mut *matcher), [5]);
}

#[test]
fn lookahead_leaves_the_matcher_unchanged() {
    let language = compile_lark("start: list\nlist: \"(\" list* /[a-z]{3}@/ \")\"").unwrap();
    let mut matcher = create_matcher_after(&language, "((x").unwrap();
    let previous_mask = list_allowed_tokens(&mut *matcher);
    matcher
        .with_byte_cursor(&mut |cursor| {
            assert!(cursor.push(b'y') && cursor.push(b'z') && !cursor.push(b'z'));
            cursor.pop(1);
            assert!(cursor.push(b'z'));
        })
        .unwrap();
    let suffix = String::from_utf8(matcher.find_completion_suffix().unwrap()).unwrap();
    assert!(accepts(&language, &format!("((x{suffix}")), "{suffix}");
    assert_eq!(list_allowed_tokens(&mut *matcher), previous_mask);
}

#[test]
fn forks_run_on_many_threads() {
    let start = create_matcher_after(&compile_regex("[ab]{40}c").unwrap(), "").unwrap();
    std::thread::scope(|scope| {
        for mut matcher in (0..4).map(|_| start.fork()) {
            scope.spawn(move || {
                for _ in 0..40 {
                    assert_eq!(list_allowed_tokens(&mut *matcher), [97, 98]);
                    assert!(matcher.consume_token(97).unwrap());
                }
                assert_eq!(list_allowed_tokens(&mut *matcher), [99]);
            });
        }
    });
}

#[test]
fn a_vocabulary_is_freed_with_its_last_matcher() {
    let vocabulary = create_vocabulary(&["a"]);
    let prepared = tramline::grammar::llguidance::prepare_vocabulary(&vocabulary);
    let matcher = compile_regex("a").unwrap().start(&vocabulary).unwrap();
    drop((prepared, matcher));
    assert_eq!(Arc::strong_count(&vocabulary), 1);
}

#[test]
fn right_recursion_keeps_its_language_and_has_no_length_limit() {
    let grammars = [
        "start: list\nlist: item \",\" list | item\nitem: \"a\" | \"(\" list \")\"",
        "start: list\nlist: item (\",\" list)?\nitem: \"a\" | \"(\" list \")\"",
        "start: odd\nodd: item | item \",\" even\neven: item | item \",\" odd\nitem: \"a\" | \"(\" even \")\"",
    ];
    let reference = compile_lark("start: list\nlist: item (\",\" item)*\nitem: \"a\" | \"(\" list \")\"").unwrap();
    let vocabulary = Arc::new(Vocabulary::from_bytes());
    fn compare_masks(actual: &mut dyn Matcher, expected: &mut dyn Matcher, depth: usize) {
        let tokens = list_allowed_tokens(expected);
        assert_eq!(list_allowed_tokens(actual), tokens);
        for token in tokens.into_iter().filter(|_| depth > 0) {
            assert!(actual.consume_token(token).unwrap() && expected.consume_token(token).unwrap());
            compare_masks(actual, expected, depth - 1);
            actual.rollback(1).and(expected.rollback(1)).unwrap();
        }
    }
    for source in grammars {
        let language = compile_lark(source).unwrap();
        compare_masks(&mut *language.start(&vocabulary).unwrap(), &mut *reference.start(&vocabulary).unwrap(), 9);
        assert!(accepts(&language, &format!("{}a", "a,".repeat(20_000))));
    }
    let nested = compile_lark("start: item start | item\nitem: %json {\"type\": \"array\"}").unwrap();
    assert!(accepts(&nested, &"[1, 2]".repeat(3000)) && !accepts(&nested, "[1][,]"));
}

#[test]
fn a_limit_is_an_error_and_leaves_the_matcher_usable() {
    let ambiguous_lark = compile_lark("start: sum\nsum: sum sum sum sum | sum sum | \"a\"").unwrap();
    let ambiguous_regex = compile_regex("(a{1,40}b?|a{1,30}c?){1,5000}").unwrap();
    for mut matcher in
        [create_matcher_after(&ambiguous_lark, "").unwrap(), create_matcher_after(&ambiguous_regex, "").unwrap()]
    {
        let results = (0..5000).map(|index| (index, matcher.consume_token(b'a'.into())));
        let (count, result) = results.into_iter().find(|(_, result)| *result != Ok(true)).unwrap();
        assert!(matches!(result, Err(GrammarError::TooComplex { .. })), "{result:?}");
        matcher.rollback(count - 2).unwrap();
        assert_eq!((matcher.is_complete(), matcher.consume_token(b'z'.into())), (Ok(true), Ok(false)));
    }
}

#[test]
fn a_bound_on_the_word_count_is_exact() {
    for pattern in [r"(\S+\s*){1,5000}", r"( ?[a-z]+,?){0,5000}", r"(\w+( |, )?){3,5000}"] {
        let language = compile_regex(pattern).unwrap();
        assert!(accepts(&language, &["word"; 5000].join(" ")), "{pattern}");
        assert!(!accepts(&language, &["word"; 5001].join(" ")), "{pattern}");
    }
}

#[test]
fn rewritten_repetitions_match_the_same_texts() {
    let patterns = [
        "(a+b?){1,3}",
        "(b?a+c*){0,2}",
        "(a+(b|c?)){2,4}",
        "(a+){2,3}",
        "([ab]+b?c?){1,2}",
        "a?a?b*b{1,2}(?<stop>c)a?",
    ];
    for pattern in patterns {
        let expected = regex::Regex::new(&format!("^({pattern})$")).unwrap();
        let start = create_matcher_after(&compile_regex(pattern).unwrap(), "").unwrap();
        for (length, index) in (0..8).flat_map(|length| (0..3_u32.pow(length)).map(move |index| (length, index))) {
            let text =
                String::from_iter((0..length).map(|digit| ['a', 'b', 'c'][(index / 3_u32.pow(digit) % 3) as usize]));
            let mut matcher = start.fork();
            let is_prefix = text.bytes().all(|byte| matcher.consume_token(byte.into()).unwrap());
            assert_eq!(is_prefix && matcher.is_complete().unwrap(), expected.is_match(&text), "{pattern} on {text}");
        }
    }
}

#[test]
fn a_long_run_of_optional_items_is_merged_or_refused() {
    let language = compile_regex(&"[xy]?".repeat(15_000)).unwrap();
    assert!(accepts(&language, &"xy".repeat(7500)) && !accepts(&language, &"x".repeat(15_001)));
    let pattern = "x?y?".repeat(7500);
    for error in [compile_regex(&pattern).err(), compile_lark(&format!("start: /{pattern}/")).err()] {
        assert!(matches!(error, Some(GrammarError::TooComplex { .. })), "{error:?}");
    }
}
