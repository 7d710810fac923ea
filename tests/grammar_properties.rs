//! Random grammars, checked against a naive recognizer and against consuming every token.

use std::collections::BTreeSet;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tramline::grammar::{ConstraintOptions, Grammar, Matcher, Trigger};
use tramline::vocab::{Piece, Token, Vocabulary};

const RULE_COUNT: usize = 3;
const ALPHABET: [char; 3] = ['a', 'b', 'é'];

#[derive(Debug, Clone)]
enum Expression {
    Text(&'static str),
    Class(Vec<char>, bool),
    /// GBNF as it is, for the tests that need no recognizer.
    Raw(&'static str),
    Rule(usize),
    Sequence(Vec<Expression>),
    Choice(Vec<Expression>),
    Repeat(Box<Expression>, usize, Option<usize>),
}

use Expression::*;

impl Expression {
    fn to_gbnf(&self) -> String {
        let join = |parts: &[Self], separator| {
            format!("({})", parts.iter().map(Self::to_gbnf).collect::<Vec<_>>().join(separator))
        };
        match self {
            Text(text) => format!("\"{text}\""),
            Class(members, negated) => format!("[{}{}]", if *negated { "^" } else { "" }, String::from_iter(members)),
            Raw(gbnf) => gbnf.to_string(),
            Rule(index) => format!("r{index}"),
            Sequence(parts) => join(parts, " "),
            Choice(parts) => join(parts, " | "),
            Repeat(body, min, max) => {
                format!("{}{{{min},{}}}", body.to_gbnf(), max.map_or("".into(), |n| n.to_string()))
            }
        }
    }

    /// Where a match from `start` can end, given the same for each rule. Past the text, any character matches.
    fn find_end_offsets(&self, text: &[char], start: usize, rules: &[Vec<EndOffsets>]) -> EndOffsets {
        let after = |starts: &EndOffsets, part: &Self| {
            starts.iter().flat_map(|&at| part.find_end_offsets(text, at, rules)).collect()
        };
        let character = |at: usize, predicate: &dyn Fn(char) -> bool| match text.get(at) {
            Some(&next) => predicate(next).then_some(at + 1),
            None => Some(text.len() + 1),
        };
        match self {
            Text(literal) => literal
                .chars()
                .try_fold(start, |at, expected| character(at, &|next| next == expected))
                .into_iter()
                .collect(),
            Class(members, negated) => {
                character(start, &|next| members.contains(&next) != *negated).into_iter().collect()
            }
            Raw(_) => unreachable!("the recognizer is given no raw GBNF"),
            Rule(index) => rules[*index][start].clone(),
            Sequence(parts) => parts.iter().fold(EndOffsets::from([start]), |starts, part| after(&starts, part)),
            Choice(parts) => parts.iter().flat_map(|part| part.find_end_offsets(text, start, rules)).collect(),
            Repeat(body, min, max) => {
                let rounds = std::iter::successors(Some(EndOffsets::from([start])), |starts| Some(after(starts, body)));
                rounds.take(max.unwrap_or(min + text.len() + 1) + 1).skip(*min).flatten().collect()
            }
        }
    }
}

type EndOffsets = BTreeSet<usize>;

/// Whether the text is in the language, and whether it begins any text that is.
fn recognize_text(rules: &[Expression], text: &[char]) -> (bool, bool) {
    let mut offsets_by_rule = vec![vec![EndOffsets::new(); text.len() + 2]; RULE_COUNT];
    loop {
        let by_start = |rule: &Expression| {
            (0..text.len() + 2).map(|start| rule.find_end_offsets(text, start, &offsets_by_rule)).collect()
        };
        let next: Vec<Vec<_>> = rules.iter().map(by_start).collect();
        if next == offsets_by_rule {
            return (offsets_by_rule[0][0].contains(&text.len()), offsets_by_rule[0][0].last() >= Some(&text.len()));
        }
        offsets_by_rule = next;
    }
}

fn generate_grammars(leaf: impl Strategy<Value = Expression> + 'static) -> impl Strategy<Value = Vec<Expression>> {
    let expression = leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            vec(inner.clone(), 2..4).prop_map(Sequence),
            vec(inner.clone(), 2..4).prop_map(Choice),
            (inner, 0..3usize, prop::option::of(0..3usize)).prop_map(|(body, min, extra_count)| Repeat(
                body.into(),
                min,
                extra_count.map(|extra_count| min + extra_count)
            )),
        ]
    });
    vec(vec(expression, 1..4).prop_map(Choice), RULE_COUNT)
}

fn generate_recursive_grammars() -> impl Strategy<Value = Vec<Expression>> {
    generate_grammars(prop_oneof![2 => generate_small_leaf(), 1 => (0..RULE_COUNT).prop_map(Rule)])
}

fn generate_small_leaf() -> impl Strategy<Value = Expression> {
    prop_oneof![
        3 => select(&["", "a", "b", "é", "ab", "aa"]).prop_map(Text),
        1 => (vec(select(&ALPHABET), 1..3), any::<bool>()).prop_map(|(members, negated)| Class(members, negated)),
    ]
}

fn generate_wide_leaf() -> impl Strategy<Value = Expression> {
    let raw = &[
        "[a-z]+",
        "[a-zA-Z ]*",
        r#"[^"\\]*"#,
        r"[^\n]{0,7}",
        ".{0,13}",
        "[0-9a-z_]{3,}",
        r#"" ""#,
        r"[^\u2028]+",
        "[^語]*",
        "<ctl>",
        "!<ctl>",
        "<[97]>",
        "!<[97]>",
    ];
    prop_oneof![generate_small_leaf(), select(raw).prop_map(Raw)]
}

fn create_options(rules: &[Expression]) -> ConstraintOptions {
    let lines = rules.iter().enumerate().map(|(index, rule)| format!("r{index} ::= {}\n", rule.to_gbnf()));
    ConstraintOptions { grammar: Some(lines.collect()), start_rule: Some("r0".into()), ..Default::default() }
}

fn consume_bytes(matcher: &mut dyn Matcher, text: &[u8]) -> bool {
    text.iter().all(|&byte| matcher.consume_token(byte.into()).unwrap())
}

/// Checks the text and each of its extensions up to four characters.
fn compare_with_recognizer(rules: &[Expression], matcher: &dyn Matcher, text: &mut Vec<char>) {
    let (mut at_text, string) = (matcher.fork(), String::from_iter(&*text));
    let is_viable_prefix = consume_bytes(&mut *at_text, string.as_bytes());
    let is_complete = is_viable_prefix && at_text.is_complete().unwrap();
    assert_eq!((is_complete, is_viable_prefix), recognize_text(rules, text), "{string:?}");
    if !is_viable_prefix {
        return;
    }
    let suffix = at_text.find_completion_suffix().unwrap();
    assert_eq!(suffix.is_empty(), is_complete);
    assert!(consume_bytes(&mut *at_text, &suffix) && at_text.is_complete().unwrap(), "{string:?} then {suffix:?}");
    for character in ALPHABET.into_iter().take(if text.len() < 4 { ALPHABET.len() } else { 0 }) {
        let mut extended = matcher.fork();
        if consume_bytes(&mut *extended, format!("{string}{character}").as_bytes()) {
            assert!(
                suffix.len() <= character.len_utf8() + extended.find_completion_suffix().unwrap().len(),
                "{string:?}"
            );
        }
        text.push(character);
        compare_with_recognizer(rules, matcher, text);
        text.pop();
    }
}

/// Every byte, then tokens of every slice class and length range, some ending inside a character.
fn create_vocabulary(max_length: usize) -> Arc<Vocabulary> {
    let parts = ["a", "b", "é", " ", "Z", "7", "_", ".", "\"", "\n", "語", "\u{2028}", "{"];
    let pairs = parts.iter().flat_map(|one| parts.map(|other| format!("{one}{other}")));
    let lengths = [3, 6, 7, 8, 12, 13, 14, 32, 33];
    let runs = parts.iter().flat_map(|part| lengths.map(|n| [part.repeat(n), format!(" {}", part.repeat(n - 1))]));
    let words = pairs.chain(runs.flatten()).chain(["a", "aba", "abab", "bab", ""].map(String::from)).map(Vec::from);
    let partial_characters =
        [&b"a\xC3"[..], b"\xA9a", b"\xE8\xAA", b"a\xE2\x80", b"\xED\xA0", b"\xC0\x80"].map(Vec::from);
    let controls = ["<end>", "<ctl>"].map(|name| Piece::Control(name.into()));
    let bytes = (0..=u8::MAX).map(|byte| Piece::Text(vec![byte]));
    Arc::new(Vocabulary::new(
        bytes
            .chain(controls)
            .chain(words.chain(partial_characters).filter(|text| text.len() <= max_length).map(Piece::Text))
            .collect(),
        &[256],
    ))
}

/// Consumes one chosen token from each mask, then rolls back. Returns the text.
fn check_masks(matcher: &mut dyn Matcher, vocabulary: &Vocabulary, choices: &[Index]) -> Vec<u8> {
    let (mut masks, mut text) = (Vec::new(), Vec::new());
    for choice in choices {
        let mask = matcher.compute_mask().unwrap().to_list();
        let consumable = (0..vocabulary.size() as Token).filter(|&token| matcher.fork().consume_token(token).unwrap());
        assert_eq!(mask, consumable.collect::<Vec<_>>(), "after {text:?}");
        assert_eq!(mask.contains(&256), matcher.is_complete().unwrap());
        let token = *choice.get(&mask);
        assert!(matcher.consume_token(token).unwrap());
        text.extend(vocabulary.get_text(token));
        masks.push(mask);
    }
    while let Some(mask) = masks.pop() {
        matcher.rollback(1).unwrap();
        assert_eq!(matcher.compute_mask().unwrap().to_list(), mask);
    }
    text
}

fn check_grammar_masks(rules: &[Expression], max_token_length: usize, choices: &[Index]) -> Result<(), TestCaseError> {
    let Ok(Some(grammar)) = Grammar::compile(&create_options(rules)) else {
        return Err(TestCaseError::reject("the language is empty"));
    };
    let vocabulary = create_vocabulary(max_token_length);
    let text = check_masks(&mut *grammar.create_matcher(&vocabulary).unwrap(), &vocabulary, choices);
    prop_assert!(str::from_utf8(&text).err().is_none_or(|error| error.error_len().is_none()), "{:?}", text);
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_language_and_its_completion_suffixes_match_a_naive_recognizer(rules in generate_recursive_grammars()) {
        match Grammar::compile(&create_options(&rules)) {
            Ok(grammar) => {
                let matcher = grammar.unwrap().create_matcher(&Arc::new(Vocabulary::from_bytes())).unwrap();
                compare_with_recognizer(&rules, &*matcher, &mut Vec::new());
            }
            Err(error) => prop_assert_eq!(recognize_text(&rules, &[]), (false, false), "{}", error),
        }
    }

    #[test]
    fn masks_of_recursive_grammars_have_exactly_the_consumable_tokens(rules in generate_recursive_grammars(), choices in vec(any::<Index>(), 6)) {
        check_grammar_masks(&rules, 4, &choices)?;
    }

    // Rules that recur ambiguously take cubic time, so long tokens are tested on grammars without recursion.
    #[test]
    fn masks_made_of_slices_have_exactly_the_consumable_tokens(rules in generate_grammars(generate_wide_leaf()), choices in vec(any::<Index>(), 6)) {
        check_grammar_masks(&rules, usize::MAX, &choices)?;
    }

    #[test]
    fn lazy_masks_have_exactly_the_consumable_tokens(
        (kind, value) in select(&[(1, "a"), (1, "ab"), (2, "[ .]+(a)"), (2, "b$"), (3, r"[\s\S]*?(a)[\s\S]*")]),
        choices in vec(any::<Index>(), 12),
    ) {
        let options = ConstraintOptions {
            grammar: Some(r#"root ::= ("ab" | "aé" | "b")+ " "?"#.into()),
            grammar_lazy: Some(true),
            grammar_triggers: Some(vec![Trigger { kind, value: value.into(), token: None }]),
            ..Default::default()
        };
        let vocabulary = create_vocabulary(usize::MAX);
        let mut matcher = Grammar::compile(&options).unwrap().unwrap().create_matcher(&vocabulary).unwrap();
        check_masks(&mut *matcher, &vocabulary, &choices);
    }
}
