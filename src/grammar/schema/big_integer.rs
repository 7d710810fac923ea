//! Long integers within a schema. `serde_json` may round them, so each is held as an object with the one
//! key `tramline:integer` and its digits as a string. `lib/json.ts` writes a `bigint` in the same form.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

use super::decimal::Decimal;

const KEY: &str = "tramline:integer";

/// Encodes the integer literals in JSON text that a double may not hold.
pub fn encode_big_integers(json: &str) -> Cow<'_, str> {
    static TOKEN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(?s)"(?:[^"\\]|\\.)*"|[-0-9][-+.0-9eE]*"#).expect("the pattern is valid"));
    if !json.as_bytes().split(|byte| !byte.is_ascii_digit()).any(|digits| digits.len() > f64::DIGITS as usize) {
        return json.into();
    }
    TOKEN.replace_all(json, |token: &Captures| match &token[0] {
        literal if is_big_integer(literal) => format!(r#"{{"{KEY}":"{literal}"}}"#),
        other => other.into(),
    })
}

/// A JSON number, or an encoded integer.
pub fn read_decimal(value: &Value) -> Option<Decimal> {
    match value {
        Value::Number(number) => Some(Decimal::parse(&number.to_string())),
        Value::Object(members) if members.len() == 1 => {
            members.get(KEY)?.as_str().filter(|literal| is_big_integer(literal)).map(Decimal::parse)
        }
        _ => None,
    }
}

/// Whether `literal` is an integer of over 15 digits within the range of a double.
fn is_big_integer(literal: &str) -> bool {
    static INTEGER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^-?[1-9][0-9]{15,}(\.0+)?$").expect("the pattern is valid"));
    INTEGER.is_match(literal) && literal.parse().is_ok_and(f64::is_finite)
}
