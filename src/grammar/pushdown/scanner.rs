//! Scans grammar text, and tracks the line and column for error messages.

use std::sync::Arc;

use crate::grammar::GrammarError;

/// Brackets are parsed by recursion, on threads with small stacks.
const MAX_NESTING: usize = 200;

#[derive(Debug, Clone)]
pub struct SourceLocation {
    line: usize,
    column: usize,
    rule: Option<Arc<str>>,
}

impl SourceLocation {
    pub fn create_error(&self, problem: impl Into<String>) -> GrammarError {
        let rule = self.rule.as_deref().map(String::from);
        GrammarError::Syntax { line: self.line, column: self.column, rule, problem: problem.into() }
    }
}

pub struct Scanner<'a> {
    rest: &'a str,
    location: SourceLocation,
    nesting: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text, location: SourceLocation { line: 1, column: 1, rule: None }, nesting: 0 }
    }

    pub fn get_location(&self) -> SourceLocation {
        self.location.clone()
    }

    /// Consumes the name that begins a rule, and returns its location.
    pub fn begin_rule(&mut self, name: &str) -> SourceLocation {
        self.location.rule = Some(name.into());
        let location = self.get_location();
        self.advance(name.len());
        location
    }

    pub fn end_rule(&mut self) {
        self.location.rule = None;
    }

    pub fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    pub fn peek_while(&self, expected: impl Fn(char) -> bool) -> &'a str {
        &self.rest[..self.rest.find(|next| !expected(next)).unwrap_or(self.rest.len())]
    }

    pub fn starts_with(&self, text: &str) -> bool {
        self.rest.starts_with(text)
    }

    pub fn consume_character(&mut self) -> Option<char> {
        let next = self.peek()?;
        self.advance(next.len_utf8());
        Some(next)
    }

    pub fn consume_while(&mut self, expected: impl Fn(char) -> bool) -> &'a str {
        self.advance(self.peek_while(expected).len())
    }

    /// Consumes the text before `end`, and `end` itself.
    pub fn consume_until(&mut self, end: &str) -> Result<&'a str, GrammarError> {
        let length =
            self.rest.find(end).ok_or_else(|| self.location.create_error(format!("the closing {end} is missing")))?;
        Ok(&self.advance(length + end.len())[..length])
    }

    /// Consumes a number of exactly `count` digits.
    pub fn consume_digits(&mut self, count: usize, radix: u32) -> Result<u32, GrammarError> {
        (0..count).try_fold(0, |value, _| {
            let digit = self.peek().and_then(|next| next.to_digit(radix));
            let digit = digit.ok_or_else(|| self.create_expected_error(&format!("{count} digits in base {radix}")))?;
            self.consume_character();
            Ok(value * radix + digit)
        })
    }

    pub fn consume_prefix(&mut self, text: &str) -> bool {
        let found = self.starts_with(text);
        if found {
            self.advance(text.len());
        }
        found
    }

    pub fn expect(&mut self, text: &str) -> Result<(), GrammarError> {
        if self.consume_prefix(text) { Ok(()) } else { Err(self.create_expected_error(&format!("'{text}'"))) }
    }

    pub fn create_expected_error(&self, expected: &str) -> GrammarError {
        let found = self.peek().map_or("the end of the grammar".into(), |next| format!("{next:?}"));
        self.location.create_error(format!("expected {expected}, found {found}"))
    }

    pub fn open_bracket(&mut self) -> Result<(), GrammarError> {
        self.nesting += 1;
        if self.nesting > MAX_NESTING {
            return Err(self
                .location
                .create_error(format!("brackets nest over {MAX_NESTING} deep; move some into a rule")));
        }
        self.consume_character();
        Ok(())
    }

    pub fn close_bracket(&mut self, bracket: &str) -> Result<(), GrammarError> {
        self.nesting -= 1;
        self.expect(bracket)
    }

    fn advance(&mut self, length: usize) -> &'a str {
        let (consumed, rest) = self.rest.split_at(length);
        for character in consumed.chars() {
            self.location.column += 1;
            if character == '\n' {
                (self.location.line, self.location.column) = (self.location.line + 1, 1);
            }
        }
        self.rest = rest;
        consumed
    }
}
