//! Parses the EBNF of the Go specification.

use regex_syntax::hir::{Class, ClassUnicode, HirKind};

use super::rules::{Rules, Sequence, Symbol, UNBOUNDED, create_character_class, encode_literal};
use super::scanner::Scanner;
use crate::grammar::{GrammarError, check_cancellation};

/// Returns the rules and the name of the default start rule, which is the first.
pub fn parse(text: &str) -> Result<(Rules, &str), GrammarError> {
    let mut parser = Parser { scanner: Scanner::new(text), rules: Rules::default() };
    parser.skip_whitespace()?;
    let first = parser.parse_production()?;
    while parser.scanner.peek().is_some() {
        parser.parse_production()?;
    }
    let undefined: Vec<_> =
        parser.rules.iter_undefined().map(|(name, location)| (name.to_owned(), location.clone())).collect();
    for (name, location) in undefined {
        if let Some(class) = get_predefined_class(&name) {
            let symbol = parser.rules.add_class(&class);
            parser.rules.define_rule(&name, location, vec![vec![symbol]]);
        }
    }
    Ok((parser.rules, first))
}

/// The productions that the specification defines only in comments.
fn get_predefined_class(name: &str) -> Option<ClassUnicode> {
    let pattern = match name {
        "newline" => return Some(create_character_class(&[('\n'.into(), '\n'.into())])),
        "unicode_char" => r"[^\n]",
        "unicode_letter" => r"\p{L}",
        "unicode_digit" => r"\p{Nd}",
        _ => return None,
    };
    match regex_syntax::parse(pattern).ok()?.into_kind() {
        HirKind::Class(Class::Unicode(class)) => Some(class),
        _ => None,
    }
}

struct Parser<'a> {
    scanner: Scanner<'a>,
    rules: Rules,
}

fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

impl<'a> Parser<'a> {
    fn parse_production(&mut self) -> Result<&'a str, GrammarError> {
        let name = self.scanner.peek_while(is_name_character);
        if name.is_empty() {
            return Err(self.scanner.create_expected_error("a production's name"));
        }
        let location = self.scanner.begin_rule(name);
        if self.rules.is_defined(name) {
            return Err(location.create_error("it is defined twice; join the definitions with '|'"));
        }
        self.skip_whitespace()?;
        self.scanner.expect("=")?;
        self.skip_whitespace()?;
        let alternatives = if self.scanner.starts_with(".") {
            vec![get_predefined_class(name).iter().map(|class| self.rules.add_class(class)).collect()]
        } else {
            self.parse_expression()?
        };
        self.rules.define_rule(name, location, alternatives);
        self.scanner.expect(".")?;
        self.scanner.end_rule();
        self.skip_whitespace()?;
        Ok(name)
    }

    fn parse_expression(&mut self) -> Result<Vec<Sequence>, GrammarError> {
        let mut alternatives = vec![self.parse_term()?];
        while self.scanner.consume_prefix("|") {
            alternatives.push(self.parse_term()?);
        }
        Ok(alternatives)
    }

    fn parse_term(&mut self) -> Result<Sequence, GrammarError> {
        let mut term =
            self.parse_factor()?.ok_or_else(|| self.scanner.create_expected_error("a name, a string or a bracket"))?;
        while let Some(mut factor) = self.parse_factor()? {
            term.append(&mut factor);
        }
        Ok(term)
    }

    fn parse_factor(&mut self) -> Result<Option<Sequence>, GrammarError> {
        check_cancellation()?;
        self.skip_whitespace()?;
        let symbol = match self.scanner.peek() {
            Some('"' | '`') => return self.parse_string_or_range().map(Some),
            Some('(') => self.parse_group(")", 1, 1)?,
            Some('[') => self.parse_group("]", 0, 1)?,
            Some('{') => self.parse_group("}", 0, UNBOUNDED)?,
            Some(next) if is_name_character(next) => {
                let location = self.scanner.get_location();
                self.rules.add_reference(self.scanner.consume_while(is_name_character), location)
            }
            _ => return Ok(None),
        };
        Ok(Some(vec![symbol]))
    }

    fn parse_group(&mut self, closing: &str, min: u32, max: u32) -> Result<Symbol, GrammarError> {
        self.scanner.open_bracket()?;
        let alternatives = self.parse_expression()?;
        self.scanner.close_bracket(closing)?;
        Ok(Symbol::Call { rule: self.rules.add_rule(alternatives), min, max })
    }

    fn parse_string_or_range(&mut self) -> Result<Sequence, GrammarError> {
        let location = self.scanner.get_location();
        let first = self.parse_string()?;
        self.skip_whitespace()?;
        if !(self.scanner.consume_prefix("…") || self.scanner.consume_prefix("...")) {
            return Ok(encode_literal(&first));
        }
        self.skip_whitespace()?;
        match (first.parse::<char>(), self.parse_string()?.parse::<char>()) {
            (Ok(first), Ok(last)) if first <= last => {
                Ok(vec![self.rules.add_class(&create_character_class(&[(first.into(), last.into())]))])
            }
            _ => Err(location.create_error("a range requires two single characters in ascending order")),
        }
    }

    fn parse_string(&mut self) -> Result<String, GrammarError> {
        if self.scanner.consume_prefix("`") {
            return self.scanner.consume_until("`").map(String::from);
        }
        let location = self.scanner.get_location();
        self.scanner.expect("\"")?;
        let mut bytes = Vec::new();
        loop {
            match self.scanner.consume_character() {
                None | Some('\n') => return Err(location.create_error("the string has no closing '\"' on its line")),
                Some('"') => {
                    return String::from_utf8(bytes)
                        .map_err(|_| location.create_error("the string is not valid UTF-8"));
                }
                Some('\\') => bytes.extend(self.parse_escape()?),
                Some(plain) => bytes.extend(plain.encode_utf8(&mut [0; 4]).bytes()),
            }
        }
    }

    /// As in Go, hexadecimal and octal escapes are bytes and not characters.
    fn parse_escape(&mut self) -> Result<Vec<u8>, GrammarError> {
        let location = self.scanner.get_location();
        let byte = |value: u32| u8::try_from(value).ok().map(|byte| vec![byte]);
        let character = |value: u32| char::from_u32(value).map(|character| character.to_string().into_bytes());
        let bytes = if self.scanner.peek().is_some_and(|next| next.is_digit(8)) {
            byte(self.scanner.consume_digits(3, 8)?)
        } else {
            match self.scanner.consume_character() {
                Some('x') => byte(self.scanner.consume_digits(2, 16)?),
                Some('u') => character(self.scanner.consume_digits(4, 16)?),
                Some('U') => character(self.scanner.consume_digits(8, 16)?),
                Some(letter) => "abfnrtv\\\"".find(letter).map(|index| vec![b"\x07\x08\x0c\n\r\t\x0b\\\""[index]]),
                None => None,
            }
        };
        bytes.ok_or_else(|| location.create_error("this is not an escape of Go's string literals"))
    }

    fn skip_whitespace(&mut self) -> Result<(), GrammarError> {
        loop {
            self.scanner.consume_while(char::is_whitespace);
            if self.scanner.consume_prefix("//") {
                self.scanner.consume_while(|next| next != '\n');
            } else if self.scanner.consume_prefix("/*") {
                self.scanner.consume_until("*/")?;
            } else {
                return Ok(());
            }
        }
    }
}
