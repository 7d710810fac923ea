//! GBNF, EBNF, lazy grammars and the options that name a constraint.

use std::sync::Arc;

use serde_json::{Value, json};
use tramline::error::ErrorCode;
use tramline::grammar::{ConstraintOptions, Grammar, GrammarCache, GrammarError, Matcher};
use tramline::vocab::{Piece, Token, Vocabulary};

fn parse_options(options: Value) -> Result<ConstraintOptions, GrammarError> {
    ConstraintOptions::from_json(&options.to_string())
}

fn compile_grammar(constraint: Value) -> Result<Grammar, GrammarError> {
    Ok(Grammar::compile(&parse_options(constraint)?)?.expect("a constraint is given"))
}

#[track_caller]
fn assert_language(constraint: Value, accepted: &[&str], rejected: &[&str]) {
    let grammar = compile_grammar(constraint).unwrap();
    accepted.iter().for_each(|text| assert_eq!(grammar.accepts(text), Ok(true), "{text:.80?}"));
    rejected.iter().for_each(|text| assert_eq!(grammar.accepts(text), Ok(false), "{text:.80?}"));
}

#[track_caller]
fn assert_gbnf_language(grammar: &str, accepted: &[&str], rejected: &[&str]) {
    assert_language(json!({ "grammar": grammar }), accepted, rejected);
}

fn get_error_message(constraint: Value) -> String {
    let error = compile_grammar(constraint)
        .and_then(|grammar| grammar.create_matcher(&create_vocabulary()))
        .err()
        .expect("the constraint is rejected");
    assert!(error.code().starts_with("ERR_CONSTRAINT"));
    error.to_string()
}

const EOS: Token = 256;
const OPEN: Token = 257;
const CLOSE: Token = 258;

fn create_vocabulary() -> Arc<Vocabulary> {
    let bytes = (0..=u8::MAX).map(|byte| Piece::Text(vec![byte]));
    let controls = ["<end>", "<open>", "<close>"].map(|name| Piece::Control(name.into()));
    let words = ["so CA", "LL(", "LL!", "LL"].map(|word| Piece::Text(word.into()));
    Arc::new(Vocabulary::new(bytes.chain(controls).chain(words).collect(), &[EOS]))
}

fn create_matcher(constraint: Value) -> Box<dyn Matcher> {
    compile_grammar(constraint).unwrap().create_matcher(&create_vocabulary()).unwrap()
}

fn consume_text(matcher: &mut dyn Matcher, text: &str) -> bool {
    create_vocabulary().tokenize_exact(text).unwrap().into_iter().all(|token| matcher.consume_token(token).unwrap())
}

fn list_allowed_tokens(matcher: &mut dyn Matcher) -> Vec<Token> {
    matcher.compute_mask().unwrap().to_list()
}

#[test]
fn nothing_is_lexed_greedily() {
    assert_gbnf_language("root ::= num \"0\"\nnum ::= [0-9]+", &["10", "000"], &["0", "01"]);
    assert_gbnf_language(r#"root ::= "a" "bc" | "ab" "d""#, &["abc", "abd"], &["ab"]);
    assert_gbnf_language(r#"root ::= .* "END""#, &["END", "ENDEND", "é\nEND"], &["ENDE"]);
}

#[test]
fn gbnf_parses_as_in_llama_cpp() {
    assert_gbnf_language(
        r#"root ::= "\x41\u00e9\U0001F680\t\"\\\[" [\]\-] [a-] [^\x00-\xff]"#,
        &["Aé🚀\t\"\\[]-語"],
        &["Aé🚀\t\"\\[]-é"],
    );
    assert_gbnf_language(
        "# top\nroot ::= # why\n  a-1 |\n (\n\"y\" # here\n)\n\na-1 ::= | \"#\"",
        &["", "#", "y"],
        &["#y"],
    );
    assert_gbnf_language(
        r#"root ::= "ab"{ 2 } "c"{1,} "d"{0} "e"+? [] "f"{0,1}"#,
        &["ababc", "ababcceef"],
        &["abbc", "ababcd"],
    );
    assert_gbnf_language("root ::= \"old\"\nroot ::= \"new\"", &["new"], &["old"]);
    assert_gbnf_language("\u{feff}root\t::= \"a\r\nb\" c\r\nc ::= \"c\"\r\n", &["a\nbc"], &["a\r\nbc"]);
    assert_gbnf_language(r"root ::= [^\uD7FF-\uE000] | [\uD800-\uE001]", &["a", "\u{E000}"], &["\u{D7FF}"]);
}

#[test]
fn large_counts_are_exact() {
    let text = |count| "ab".repeat(count);
    assert_gbnf_language(r#"root ::= "ab"{3000,5000}"#, &[&text(3000), &text(5000)], &[&text(2999), &text(5001)]);
    assert_gbnf_language(r#"root ::= (("ab"{0,4000000}){2,4000000}){1000000}"#, &["", &text(2000)], &["a"]);
}

#[test]
fn ambiguity_and_recursion_stay_within_the_step_budget() {
    let letters = "a".repeat(20_000);
    for grammar in [
        r#"root ::= (("a"*)* | "a"?)*"#,
        r#"root ::= root root | "a" | "#,
        r#"root ::= root "a" | "a""#,
        r#"root ::= "a" root | "a""#,
        r#"root ::= ([a-z]+ " "?){1,5000}"#,
        r#"root ::= ([a-z]{0,200}){0,200}"#,
    ] {
        assert_gbnf_language(grammar, &[&letters], &["A"]);
    }
    assert_gbnf_language("root ::= ([a-z]+){1000}", &[&letters[..3000]], &[&letters[..999]]);
    let sum = "1+1*-".repeat(10_000) + "(1)";
    assert_gbnf_language(r#"root ::= root "+" root | root "*" root | "-" root | "(" root ")" | "1""#, &[&sum], &["1+"]);
}

#[test]
fn depth_needs_no_native_stack() {
    let nested = "(".repeat(50_000) + &")".repeat(50_000);
    assert_gbnf_language(r#"root ::= "(" root ")" | "#, &[&nested], &[&nested[1..]]);
    let chain: String = (0..50_000).map(|n| format!("r{n} ::= r{}\n", n + 1)).collect();
    let mut chained = create_matcher(json!({ "grammar": chain + "r50000 ::= \"x\"", "start_rule": "r0" }));
    assert_eq!(chained.find_completion_suffix().unwrap(), b"x");
    assert!(
        get_error_message(json!({ "grammar": format!("root ::= {}", "(".repeat(100_000)) })).contains("nest over 200")
    );
}

#[test]
fn a_matcher_keeps_its_position_across_table_rotation() {
    // Each count has states of its own, so this text fills the tables more than once.
    let mut long = create_matcher(json!({ "grammar": "root ::= [a-z]{0,200000} \".\"" }));
    let mut early = long.fork();
    assert!(consume_text(&mut *early, "abc") && consume_text(&mut *long, &"a".repeat(200_000)));
    assert_eq!(list_allowed_tokens(&mut *long), [Token::from(b'.')]);
    long.rollback(1).unwrap();
    assert_eq!(list_allowed_tokens(&mut *long), list_allowed_tokens(&mut *early));
}

#[test]
fn no_mask_leads_to_a_dead_end() {
    let mut matcher =
        create_matcher(json!({ "grammar": "root ::= \"a\" endless | \"b\" [z-a] | \"c\"\nendless ::= \"x\" endless" }));
    assert_eq!(list_allowed_tokens(&mut *matcher), [Token::from(b'c')]);
    assert!(consume_text(&mut *matcher, "c") && matcher.consume_token(EOS).unwrap());
    assert_eq!(list_allowed_tokens(&mut *matcher), [EOS]);
}

#[test]
fn errors_report_line_column_and_rule() {
    for (kind, grammar, expected) in [
        ("grammar", "root ::= a\na ::= \"é\" colour", "line 2, column 11, in rule a: there is no rule named colour"),
        ("grammar", "root ::= (\"a\"", "line 1, column 14, in rule root: expected ')'"),
        ("grammar", "root ::= \"\\q\"", "line 1, column 11, in rule root: unknown escape"),
        ("grammar", "root ::= \"a\"{3,2}", "line 1, column 13, in rule root: the repetition"),
        ("grammar", "root ::= \"a\"\n | \"b\"", "line 2, column 2: expected a rule's name"),
        ("grammar", "root ::= *", "line 1, column 10, in rule root: expected an item"),
        ("grammar", "\nroot ::= \"a\" root", "line 2, column 1, in rule root: it matches no text"),
        ("grammar", "root ::= <nope>", "column 10, in rule root: <nope> is not a token"),
        ("grammar", "root ::= <[9999]>", "<[9999]> is not a token"),
        ("grammar", "root ::= <end>", "<end> ends the text"),
        ("grammar", "", "no rule named root"),
        ("ebnf", "A = \"a\"", "line 1, column 8, in rule A: expected '.'"),
        ("ebnf", "A = \"z\" … \"a\" .", "line 1, column 5, in rule A: a range"),
        ("ebnf", "A = \"a\" .\nA = \"b\" .", "line 2, column 1, in rule A: it is defined twice"),
        ("ebnf", "A = \"\\xff\" .", "not valid UTF-8"),
    ] {
        let message = get_error_message(json!({ kind: grammar }));
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn ebnf_is_the_notation_of_the_go_specification() {
    let ebnf = r#"
        List   = "[" [ Item { "," Item } ] "]" .  // the first production is the start
        Item   = number | name | ( `\` | "\n" | "\303\xa9\u8a9e" ) Empty | List .
        number = "0" … "9" { "0" ... "9" } .
        name   = unicode_letter { unicode_letter | unicode_digit } .
        unicode_letter = /* a Unicode letter */ .
        Empty  = ."#;
    assert_language(json!({ "ebnf": ebnf }), &["[]", "[12,[Ж٣],\\,\n]"], &["[1,]", "[ 1]", "12"]);
    assert_language(json!({ "ebnf": ebnf, "start_rule": "number" }), &["12"], &["[]"]);
    assert_language(json!({ "ebnf": r#"A = "\303\xa9\u8a9e" newline ."# }), &["é語\n"], &["é語"]);
}

#[test]
fn token_elements_match_tokens_and_text_does_not() {
    let mut block = create_matcher(json!({ "grammar": "root ::= <open> !<close>* <[258]> \"<open>\"" }));
    assert_eq!(list_allowed_tokens(&mut *block), [OPEN]);
    assert!(block.consume_token(OPEN).unwrap() && block.consume_token(0xC3).unwrap());
    assert_eq!(list_allowed_tokens(&mut *block), Vec::from_iter(0x80..=0xBF));
    assert!(
        block.consume_token(0xA9).unwrap()
            && consume_text(&mut *block, "<close>")
            && block.consume_token(CLOSE).unwrap()
    );
    assert_eq!(list_allowed_tokens(&mut *block), [Token::from(b'<')]);
}

fn create_lazy_options(grammar: &str, trigger: Value) -> Value {
    json!({ "grammar": grammar, "grammar_lazy": true, "grammar_triggers": [trigger] })
}

#[test]
fn a_word_starts_a_lazy_grammar_even_across_tokens() {
    let constraint =
        create_lazy_options(r#"root ::= "CALL(" [0-9] ")""#, json!({ "type": 1, "value": "CALL", "token": -1 }));
    assert_language(constraint.clone(), &["", "free CAL", "so CALL(1)"], &["so CALL", "CALL(1) more"]);

    let mut matcher = create_matcher(constraint);
    assert!(consume_text(&mut *matcher, "so CA"));
    let invalid_token = create_vocabulary().find_token("LL!").unwrap();
    assert_eq!(
        list_allowed_tokens(&mut *matcher),
        Vec::from_iter((0..create_vocabulary().size() as Token).filter(|&id| id != invalid_token))
    );
    assert!(consume_text(&mut *matcher, "LL(7"));
    assert_eq!(matcher.find_completion_suffix().unwrap(), b")");
    matcher.rollback(2).unwrap();
    assert!(consume_text(&mut *matcher, "N!") && matcher.is_complete().unwrap());
}

#[test]
fn patterns_and_tokens_start_a_lazy_grammar() {
    let grammar = r#"root ::= "{" [0-9]+ "}""#;
    assert_language(
        create_lazy_options(grammar, json!({ "type": 2, "value": r"json:\s*(\{)" })),
        &["{x}", "a json: {1}"],
        &["json:{x}"],
    );
    assert_language(
        create_lazy_options(grammar, json!({ "type": 3, "value": r"\s*(\{)[\s\S]*" })),
        &["a {x}", " {1}"],
        &[" {x}"],
    );
    for trigger in [json!({ "type": 0, "token": OPEN }), json!({ "type": 1, "value": "<open>" })] {
        for grammar in ["root ::= <open> \"1\"", "root ::= \"<open>1\""] {
            let mut matcher = create_matcher(create_lazy_options(grammar, trigger.clone()));
            assert!(consume_text(&mut *matcher, "any") && matcher.consume_token(OPEN).unwrap());
            assert_eq!(list_allowed_tokens(&mut *matcher), [Token::from(b'1')]);
        }
    }
}

#[test]
fn invalid_options_are_rejected() {
    let grammar = "root ::= \"a\"";
    for (constraint, expected) in [
        (json!({ "grammar": grammar, "regex": "a" }), "grammar and regex"),
        (json!({ "json_schema": false, "response_format": { "type": "json_object" } }), "only one"),
        (json!({ "grammer": grammar }), "unknown field `grammer`"),
        (json!({ "response_format": { "type": "json_schema" } }), "missing field `json_schema`"),
        (json!({ "json_schema": "{" }), "JSON text"),
        (json!({ "regex": "a", "start_rule": "a" }), "start_rule applies only"),
        (json!({ "grammar": grammar, "grammar_lazy": true }), "at least one"),
        (create_lazy_options(grammar, json!({ "type": 1, "value": "b" })), "cannot begin with \"b\""),
        (create_lazy_options(grammar, json!({ "type": 0, "token": OPEN })), "cannot begin with token"),
        (create_lazy_options(grammar, json!({ "type": 2, "value": "a(?!b)" })), "look-around"),
        (create_lazy_options(grammar, json!({ "type": 4, "value": "a" })), "its type must be"),
    ] {
        let message = get_error_message(constraint);
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn every_option_for_a_schema_is_enforced() {
    let schema = json!({ "type": "integer" });
    for constraint in [
        json!({ "json_schema": schema }),
        json!({ "json_schema": format!("\u{feff}{schema}"), "response_format": { "type": "text" } }),
        json!({ "response_format": { "type": "json_object", "schema": schema } }),
        json!({ "response_format": { "type": "json_schema", "json_schema": { "name": "n", "schema": schema } } }),
    ] {
        assert!(compile_grammar(constraint.clone()).unwrap().is_json());
        assert_language(constraint, &["1"], &["{}"]);
    }
    assert_language(json!({ "response_format": { "type": "json_object" } }), &[r#"{"a":1}"#], &["1"]);
}

#[test]
fn the_cache_distinguishes_key_orders() {
    let cache = GrammarCache::default();
    let get_grammar = |constraint| cache.get_or_compile(&parse_options(constraint).unwrap()).unwrap();
    let first = get_grammar(json!({ "json_schema": { "properties": { "a": {}, "b": {} } } })).unwrap();
    assert!(!Arc::ptr_eq(
        &first,
        &get_grammar(json!({ "json_schema": { "properties": { "b": {}, "a": {} } } })).unwrap()
    ));
    assert!(Arc::ptr_eq(
        &first,
        &get_grammar(json!({ "json_schema": { "properties": { "a": {}, "b": {} } } })).unwrap()
    ));
    assert!(get_grammar(json!({ "response_format": { "type": "text" } })).is_none());
}
