//! Limits on what fuel does not bound: compile time and cyclic values.

use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

pub const CHECK_STORABLE_FILTER: &str = "tramline_check_storable";

/// Constant folding is quadratic in an expression's length. A table of languages has 2,300 tokens.
const MAX_TAG_TOKENS: usize = 4000;
const MAX_DEPTH: usize = 128;
const MAX_VALUES: usize = 1_000_000;

fn create_error(problem: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem)
}

/// The source, with every value that is stored in a namespace passing through `check_storable`.
pub fn instrument_source(source: &str, syntax: SyntaxConfig) -> Result<String, Error> {
    let tokens = tokenize(source, false, syntax).collect::<Result<Vec<_>, _>>()?;
    let (mut instrumented, mut copied_length) = (String::new(), 0);
    let mut insert_after = |span: &Span, text: &str| {
        instrumented.extend([&source[copied_length..span.end_offset as usize], text]);
        copied_length = span.end_offset as usize;
    };
    for tag in tokens.split(|(token, _)| matches!(token, Token::BlockStart | Token::BlockEnd | Token::VariableEnd)) {
        if tag.len() > MAX_TAG_TOKENS {
            return Err(create_error(format!("a tag has {} tokens, and the limit is {MAX_TAG_TOKENS}", tag.len())));
        }
        let [(Token::Ident("set"), _), .., (_, last)] = tag else { continue };
        let (target, value) = tag.split_at(
            tag.iter().position(|(token, _)| matches!(token, Token::Assign | Token::Pipe)).unwrap_or(tag.len()),
        );
        match value.first().filter(|_| target.iter().any(|(token, _)| matches!(token, Token::Dot))) {
            Some((Token::Assign, assign)) => {
                insert_after(assign, "(");
                insert_after(last, &format!(")|{CHECK_STORABLE_FILTER}"));
            }
            Some(_) => insert_after(last, &format!("|{CHECK_STORABLE_FILTER}")),
            None => {}
        }
    }
    Ok(instrumented + &source[copied_length..])
}

/// Namespaces are the only mutable values, so a cycle requires one inside another. Printing it would not terminate.
pub fn check_storable(value: Value) -> Result<Value, Error> {
    let (mut stack, mut value_count) = (vec![(value.clone(), 0)], 0);
    while let Some((part, depth)) = stack.pop() {
        let Some(object) = part.as_object() else { continue };
        let children = match part.kind() {
            ValueKind::Map => object.try_iter_pairs().into_iter().flatten().flat_map(<[Value; 2]>::from).collect(),
            _ => Vec::from_iter(object.try_iter().into_iter().flatten().take(MAX_VALUES)),
        };
        value_count += children.len();
        if object.type_name().ends_with("Namespace") || depth > MAX_DEPTH || value_count >= MAX_VALUES {
            return Err(create_error(format!(
                "a namespace cannot contain a namespace, {MAX_VALUES} values, or one more than {MAX_DEPTH} levels deep"
            )));
        }
        stack.extend(children.into_iter().map(|child| (child, depth + 1)));
    }
    Ok(value)
}
