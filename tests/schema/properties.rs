//! Random schemas, with the `jsonschema` crate as the reference validator.

use std::sync::{Arc, LazyLock};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tramline::grammar::schema::{JsonSchema, SchemaOptions};
use tramline::grammar::{GrammarError, KeyOrder, Language};
use tramline::vocab::{Piece, Token, Vocabulary};

use crate::accepts;

const EOS_TOKEN: Token = 0;
const KEYS: [&str; 3] = ["a", "b", "ab"];

/// Single characters, and tokens that span several JSON lexemes.
static VOCABULARY: LazyLock<Arc<Vocabulary>> = LazyLock::new(|| {
    let spanning =
        r#""a" "a": {" ": ", ":" "," "] "} ab a a" ], }, }] 1, 1] ,1 ,"a":1} [] {} "" true null \u0061 \" .5"#;
    let singles = "{}[]\",: \nabx012-.eE".chars().map(String::from);
    let words = singles.chain(spanning.split(' ').map(String::from)).map(|word| Piece::Text(word.into_bytes()));
    Arc::new(Vocabulary::new([Piece::Control("<end>".into())].into_iter().chain(words).collect(), &[EOS_TOKEN]))
});

fn generate_scalars() -> impl Strategy<Value = Value> + Clone {
    select(json!([null, true, 0, 1, 2, -1, 1.5, 12, "", "a", "b", "ab"]).as_array().unwrap().clone())
}

fn generate_values() -> impl Strategy<Value = Value> {
    generate_scalars().prop_recursive(2, 8, 3, |inner| {
        let members = (subsequence(KEYS.to_vec(), 0..=3).prop_shuffle(), vec(inner.clone(), 3));
        prop_oneof![
            vec(inner, 0..4).prop_map(Value::from),
            members.prop_map(|(keys, values)| keys.into_iter().zip(values).collect())
        ]
    })
}

fn generate_keyword(
    names: &[&'static str],
    value: impl Strategy<Value: Into<Value>> + 'static,
) -> BoxedStrategy<(&'static str, Value)> {
    (select(names.to_vec()), value.prop_map(Into::into)).boxed()
}

fn generate_schemas() -> impl Strategy<Value = Value> {
    let sizes = [
        "minLength",
        "maxLength",
        "minItems",
        "maxItems",
        "minProperties",
        "maxProperties",
        "minContains",
        "maxContains",
    ];
    let plain = prop_oneof![
        2 => generate_keyword(&["type"], select(vec!["null", "integer", "number", "string", "array", "object"])),
        1 => generate_keyword(&["enum"], vec(generate_scalars(), 1..4)),
        1 => generate_keyword(&["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], select(vec![-1.0, 0.0, 1.5, 12.0])),
        1 => generate_keyword(&["multipleOf"], 2..4),
        2 => generate_keyword(&sizes, 0..3),
        1 => generate_keyword(&["pattern"], select(vec!["^a", "b$", "^(a|b)$", "^(?!a).", r"(.)\1"])),
        1 => generate_keyword(&["required"], subsequence(KEYS.to_vec(), 1..3)),
        1 => generate_keyword(&["uniqueItems"], Just(true)),
    ]
    .boxed();
    let leaf =
        prop_oneof![1 => any::<bool>().prop_map(Value::from), 6 => vec(plain.clone(), 1..3).prop_map(Value::from_iter)];
    leaf.prop_recursive(3, 24, 3, move |inner| {
        let by_key = vec((select(KEYS.to_vec()), inner.clone()), 1..3).prop_map(Value::from_iter);
        let any_keyword = prop_oneof![
            plain.clone(),
            generate_keyword(&crate::support::SUBSCHEMA_KEYWORDS, inner.clone()),
            generate_keyword(&["allOf", "anyOf", "oneOf", "prefixItems"], vec(inner, 1..4)),
            generate_keyword(&["properties", "patternProperties", "dependentSchemas"], by_key),
        ];
        vec(any_keyword, 1..5).prop_map(Value::from_iter)
    })
}

fn generate_options() -> impl Strategy<Value = SchemaOptions> {
    (any::<bool>(), select(vec![KeyOrder::Required, KeyOrder::Declared, KeyOrder::Any]))
        .prop_map(|(extra_keys, key_order)| SchemaOptions { extra_keys, key_order })
}

/// Whether no key order could be the reason to reject the value.
fn has_unique_key_order(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().all(has_unique_key_order),
        Value::Object(members) => members.len() < 2 && members.values().all(has_unique_key_order),
        _ => true,
    }
}

fn compile(source: &Value, options: SchemaOptions) -> Option<JsonSchema> {
    match JsonSchema::compile(source, options) {
        Err(GrammarError::Unsatisfiable { .. }) => None,
        result => Some(result.unwrap()),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn exactly_the_valid_values_are_accepted(source in generate_schemas(), options in generate_options(), values in vec(generate_values(), 24)) {
        let (schema, reference) = (compile(&source, SchemaOptions { extra_keys: true, ..options }), jsonschema::validator_for(&source).unwrap());
        for value in values {
            let (text, valid) = (value.to_string(), reference.is_valid(&value));
            prop_assert_eq!(schema.as_ref().is_some_and(|schema| schema.validate(&text).is_ok()), valid, "{} {}", source, text);
            if !valid || options.key_order == KeyOrder::Any || has_unique_key_order(&value) {
                prop_assert_eq!(schema.as_ref().is_some_and(|schema| accepts(schema, &text)), valid, "{} {}", source, text);
            }
        }
    }

    #[test]
    fn large_unions_of_constants_keep_their_meaning(
        keyword in select(vec!["anyOf", "oneOf"]),
        constants in vec((vec(generate_scalars(), 1..3), select(vec![json!("number"), json!(["null", "boolean", "number", "string"])])), 8..12),
        others in vec(generate_schemas(), 0..2),
        values in vec(generate_values(), 24),
    ) {
        let options = constants.into_iter().map(|(values, kind)| json!({ "type": kind, "enum": values }));
        let source = json!({ keyword: options.chain(others).collect::<Value>() });
        let schema = compile(&source, SchemaOptions { extra_keys: true, key_order: KeyOrder::Any });
        let reference = jsonschema::validator_for(&source).unwrap();
        for value in values {
            let is_accepted = schema.as_ref().is_some_and(|schema| accepts(schema, &value.to_string()));
            prop_assert_eq!(is_accepted, reference.is_valid(&value), "{} {}", source, value);
        }
    }

    /// These containers are long enough for validation to resume from cached counts.
    #[test]
    fn long_containers_are_validated_incrementally(source in generate_schemas(), items in vec(generate_values(), 8..30)) {
        let source = json!({ "anyOf": [source, { "uniqueItems": true, "contains": { "type": "array" }, "minContains": 5, "maxProperties": 0 }] });
        let Some(schema) = compile(&source, SchemaOptions { extra_keys: true, key_order: KeyOrder::Any }) else { return Ok(()) };
        let reference = jsonschema::validator_for(&source).unwrap();
        let keys = KEYS.map(String::from).into_iter().chain((0..).map(|index| format!("k{index}")));
        for value in [Value::from_iter(keys.zip(items.clone())), Value::from(items)] {
            prop_assert_eq!(accepts(&schema, &value.to_string()), reference.is_valid(&value), "{} {}", source, value);
        }
    }

    #[test]
    fn random_walks_over_masks_produce_valid_json(source in generate_schemas(), options in generate_options(), choices in vec(any::<Index>(), 24)) {
        let Some(schema) = compile(&source, options) else { return Ok(()) };
        let reference = jsonschema::validator_for(&source).unwrap();
        let mut matcher = schema.start(&VOCABULARY).unwrap();
        let mut text = Vec::new();
        for choice in choices {
            let allowed: Vec<_> = matcher.compute_mask().unwrap().iter().collect();
            let consumed = (0..VOCABULARY.size() as Token).filter(|&token| matcher.consume_token(token).unwrap() && matcher.rollback(1).is_ok());
            prop_assert_eq!(&consumed.collect::<Vec<_>>(), &allowed, "{} {}", source, String::from_utf8_lossy(&text));
            prop_assert_eq!(allowed.contains(&EOS_TOKEN), matcher.is_complete().unwrap());
            let Some(&token) = allowed.get(choice.index(allowed.len().max(1))) else { break };
            matcher.consume_token(token).unwrap();
            text.extend(VOCABULARY.get_text(token));
        }
        if let Some(suffix) = matcher.find_completion_suffix() {
            let text = String::from_utf8([text, suffix].concat()).unwrap();
            prop_assert!(accepts(&schema, &text), "{} {}", source, text);
            prop_assert!(reference.is_valid(&serde_json::from_str(&text).unwrap()), "{} {}", source, text);
        }
    }
}
