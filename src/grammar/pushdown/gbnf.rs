//! Parses llama.cpp's GBNF.

use super::rules::{
    Rules, Sequence, Symbol, TokenElement, TokenName, UNBOUNDED, create_any_character_class, create_character_class,
    encode_literal,
};
use super::scanner::Scanner;
use crate::grammar::{GrammarError, check_cancellation};

/// Returns the rules and the name of the default start rule.
pub fn parse(text: &str) -> Result<(Rules, &str), GrammarError> {
    let mut parser = Parser { scanner: Scanner::new(text), rules: Rules::default() };
    parser.skip_whitespace(Newlines::Skip);
    while parser.scanner.peek().is_some() {
        parser.parse_rule()?;
        parser.skip_whitespace(Newlines::Skip);
    }
    Ok((parser.rules, "root"))
}

/// A newline ends a rule, except inside parentheses and after `::=` or `|`.
#[derive(Clone, Copy, PartialEq)]
enum Newlines {
    Skip,
    Stop,
}

struct Parser<'a> {
    scanner: Scanner<'a>,
    rules: Rules,
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '-' | '_')
}

fn is_newline(character: char) -> bool {
    matches!(character, '\r' | '\n')
}

impl Parser<'_> {
    fn parse_rule(&mut self) -> Result<(), GrammarError> {
        let name = self.scanner.peek_while(is_name_character);
        if name.is_empty() {
            return Err(self.scanner.create_expected_error("a rule's name (parentheses let a rule span lines)"));
        }
        let location = self.scanner.begin_rule(name);
        self.skip_whitespace(Newlines::Stop);
        self.scanner.expect("::=")?;
        let alternatives = self.parse_alternatives(Newlines::Stop)?;
        if !self.scanner.peek().is_none_or(is_newline) {
            return Err(self.scanner.create_expected_error("an item or the end of the line"));
        }
        self.rules.define_rule(name, location, alternatives);
        self.scanner.end_rule();
        Ok(())
    }

    fn parse_alternatives(&mut self, newlines: Newlines) -> Result<Vec<Sequence>, GrammarError> {
        let mut alternatives = Vec::new();
        loop {
            self.skip_whitespace(Newlines::Skip);
            alternatives.push(self.parse_sequence(newlines)?);
            if !self.scanner.consume_prefix("|") {
                return Ok(alternatives);
            }
        }
    }

    fn parse_sequence(&mut self, newlines: Newlines) -> Result<Sequence, GrammarError> {
        let mut sequence = Sequence::new();
        while let Some(mut item) = self.parse_item()? {
            self.skip_whitespace(newlines);
            while let Some((min, max)) = self.parse_repetition(newlines)? {
                item = vec![self.rules.add_repetition(item, min, max)];
                self.skip_whitespace(newlines);
            }
            sequence.append(&mut item);
        }
        Ok(sequence)
    }

    fn parse_item(&mut self) -> Result<Option<Sequence>, GrammarError> {
        check_cancellation()?;
        let symbol = match self.scanner.peek() {
            Some('"') => return self.parse_literal().map(Some),
            Some('[') => return self.parse_class().map(Some),
            Some('<' | '!') => self.parse_token()?,
            Some('(') => {
                self.scanner.open_bracket()?;
                let alternatives = self.parse_alternatives(Newlines::Skip)?;
                self.scanner.close_bracket(")")?;
                Symbol::call(self.rules.add_rule(alternatives))
            }
            Some('.') => {
                self.scanner.consume_character();
                self.rules.add_class(&create_any_character_class())
            }
            Some(next) if is_name_character(next) => {
                let location = self.scanner.get_location();
                self.rules.add_reference(self.scanner.consume_while(is_name_character), location)
            }
            _ => return Ok(None),
        };
        Ok(Some(vec![symbol]))
    }

    fn parse_repetition(&mut self, newlines: Newlines) -> Result<Option<(u32, u32)>, GrammarError> {
        for (sign, bounds) in [("*", (0, UNBOUNDED)), ("+", (1, UNBOUNDED)), ("?", (0, 1))] {
            if self.scanner.consume_prefix(sign) {
                return Ok(Some(bounds));
            }
        }
        let location = self.scanner.get_location();
        if !self.scanner.consume_prefix("{") {
            return Ok(None);
        }
        self.skip_whitespace(newlines);
        let min = self.parse_number()?;
        self.skip_whitespace(newlines);
        let mut max = min;
        if self.scanner.consume_prefix(",") {
            self.skip_whitespace(newlines);
            max = if self.scanner.starts_with("}") { UNBOUNDED } else { self.parse_number()? };
            self.skip_whitespace(newlines);
        }
        self.scanner.expect("}")?;
        if min > max {
            return Err(location.create_error(format!("the repetition has min={min} greater than max={max}")));
        }
        Ok(Some((min, max)))
    }

    fn parse_number(&mut self) -> Result<u32, GrammarError> {
        let location = self.scanner.get_location();
        match self.scanner.consume_while(|next| next.is_ascii_digit()) {
            "" => Err(self.scanner.create_expected_error("a number")),
            digits => {
                digits.parse().map_err(|_| location.create_error(format!("a number may be at most {}", u32::MAX)))
            }
        }
    }

    fn parse_literal(&mut self) -> Result<Sequence, GrammarError> {
        self.scanner.consume_character();
        let mut text = String::new();
        while !self.scanner.consume_prefix("\"") {
            let location = self.scanner.get_location();
            let code = self.parse_code_point("the closing '\"'")?;
            text.push(
                char::from_u32(code).ok_or_else(|| location.create_error(format!("U+{code:X} is not a character")))?,
            );
        }
        Ok(encode_literal(&text))
    }

    fn parse_class(&mut self) -> Result<Sequence, GrammarError> {
        self.scanner.consume_character();
        let is_negated = self.scanner.consume_prefix("^");
        let mut ranges = Vec::new();
        while !self.scanner.consume_prefix("]") {
            let first = self.parse_code_point("the closing ']'")?;
            let is_range = !self.scanner.starts_with("-]") && self.scanner.consume_prefix("-");
            ranges.push((first, if is_range { self.parse_code_point("the end of the range")? } else { first }));
        }
        // In llama.cpp, `[]` and `[^]` match the empty string.
        if ranges.is_empty() {
            return Ok(Sequence::new());
        }
        let mut class = create_character_class(&ranges);
        if is_negated {
            class.symmetric_difference(&create_any_character_class());
        }
        Ok(vec![self.rules.add_class(&class)])
    }

    fn parse_code_point(&mut self, expected: &str) -> Result<u32, GrammarError> {
        let location = self.scanner.get_location();
        let character = self.scanner.consume_character().ok_or_else(|| self.scanner.create_expected_error(expected))?;
        if character != '\\' {
            return Ok(character.into());
        }
        match self.scanner.consume_character() {
            Some('x') => self.scanner.consume_digits(2, 16),
            Some('u') => self.scanner.consume_digits(4, 16),
            Some('U') => self.scanner.consume_digits(8, 16),
            Some('t') => Ok('\t'.into()),
            Some('r') => Ok('\r'.into()),
            Some('n') => Ok('\n'.into()),
            Some(plain @ ('\\' | '"' | '[' | ']' | '-')) => Ok(plain.into()),
            _ => Err(location.create_error(r#"unknown escape; GBNF has \x \u \U \t \r \n \\ \" \[ \] and \-"#)),
        }
    }

    fn parse_token(&mut self) -> Result<Symbol, GrammarError> {
        let location = self.scanner.get_location();
        let is_negated = self.scanner.consume_prefix("!");
        self.scanner.expect("<")?;
        let name = if self.scanner.consume_prefix("[") {
            let id = self.parse_number()?;
            self.scanner.expect("]>")?;
            TokenName::Id(id)
        } else {
            TokenName::Text(format!("<{}>", self.scanner.consume_until(">")?))
        };
        Ok(self.rules.add_token(TokenElement { name, is_negated, location }))
    }

    fn skip_whitespace(&mut self, newlines: Newlines) {
        loop {
            self.scanner
                .consume_while(|next| matches!(next, ' ' | '\t') || newlines == Newlines::Skip && is_newline(next));
            if !self.scanner.consume_prefix("#") {
                return;
            }
            self.scanner.consume_while(|next| !is_newline(next));
        }
    }
}
