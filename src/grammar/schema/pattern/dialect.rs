//! Rewrites a JavaScript regular expression in the syntax of Rust's, where the two differ.

pub const WORD: &str = "[0-9A-Za-z_]";
const SPACE: &str = r"\t-\r \xA0\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000}\x{FEFF}";

pub fn translate_pattern(source: &str) -> String {
    let mut scanner = Scanner { rest: source };
    let mut output = String::new();
    // Python's patterns may turn on a flag that changes the dot.
    let dot = if source.starts_with("(?s") { "." } else { r"[^\n\r\x{2028}\x{2029}]" };
    while let Some(next) = scanner.next() {
        match next {
            '\\' if scanner.consume_prefix("b") => {
                output += &format!("(?:(?<={WORD})(?!{WORD})|(?<!{WORD})(?={WORD}))")
            }
            '\\' if scanner.consume_prefix("B") => {
                output += &format!("(?:(?<={WORD})(?={WORD})|(?<!{WORD})(?!{WORD}))")
            }
            '\\' if scanner.consume_prefix("Z") => output += r"\z",
            '\\' if scanner.rest.is_empty() || scanner.rest.starts_with(['A', 'z']) => output.push('\\'),
            '\\' if scanner.rest.starts_with(|c| matches!(c, '1'..='9' | 'k')) => {
                output += &scanner.scan_backreference()
            }
            '\\' => output += &scanner.scan_escape().to_regex(),
            '[' => output += &scanner.scan_class(),
            '.' => output += dot,
            '{' => output += &scanner.scan_counts().map_or(r"\{".into(), |counts| format!("{{{counts}}}")),
            '}' | ']' => output += &Atom::Character(next.into()).to_regex(),
            _ => output.push(next),
        }
    }
    output
}

enum Atom {
    /// A code point, or half of a surrogate pair.
    Character(u32),
    Set(String),
}

impl Atom {
    fn to_regex(&self) -> String {
        match self {
            Self::Character(code) if char::from_u32(*code).is_none() => r"[^\x00-\x{10FFFF}]".into(),
            Self::Character(code) => format!(r"\x{{{code:X}}}"),
            Self::Set(text) => text.clone(),
        }
    }
}

struct Scanner<'a> {
    rest: &'a str,
}

impl<'a> Scanner<'a> {
    fn next(&mut self) -> Option<char> {
        let next = self.rest.chars().next()?;
        self.rest = &self.rest[next.len_utf8()..];
        Some(next)
    }

    fn consume_prefix(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    /// Consumes the characters that satisfy `predicate`, and a closing brace.
    fn scan_until_brace(&mut self, predicate: impl Fn(char) -> bool) -> Option<&'a str> {
        let (inside, rest) = self.rest.split_at(self.rest.find(|c| !predicate(c))?);
        self.rest = rest.strip_prefix('}')?;
        Some(inside)
    }

    fn scan_counts(&mut self) -> Option<&'a str> {
        self.rest
            .starts_with(|c: char| c.is_ascii_digit())
            .then(|| self.scan_until_brace(|c| c.is_ascii_digit() || c == ','))?
    }

    fn scan_hex(&mut self, length: usize) -> Option<u32> {
        if self.consume_prefix("{") {
            return u32::from_str_radix(self.scan_until_brace(|c| c.is_ascii_hexdigit())?, 16).ok();
        }
        let digits = self.rest.get(..length).filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()))?;
        self.rest = &self.rest[length..];
        u32::from_str_radix(digits, 16).ok()
    }

    fn scan_unicode_escape(&mut self) -> Option<u32> {
        let high = self.scan_hex(4)?;
        let mut lookahead = Scanner { rest: self.rest };
        let low = ((0xD800..0xDC00).contains(&high) && lookahead.consume_prefix(r"\u"))
            .then(|| lookahead.scan_hex(4))
            .flatten();
        let Some(low @ 0xDC00..0xE000) = low else { return Some(high) };
        self.rest = lookahead.rest;
        Some(0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00))
    }

    /// In JavaScript a reference to a group that did not participate matches the empty text. In Rust it would fail.
    fn scan_backreference(&mut self) -> String {
        let (marker, length) = match self.consume_prefix("k") {
            true => ("k", self.rest.find('>').map_or(0, |at| at + 1)),
            false => ("", self.rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(self.rest.len())),
        };
        let group;
        (group, self.rest) = self.rest.split_at(length);
        format!(r"(?:(?({group})\{marker}{group}))")
    }

    /// What follows a backslash.
    fn scan_escape(&mut self) -> Atom {
        let letter = self.next().unwrap_or('\\');
        let set = |members: &str| Atom::Set(format!("[{}{members}]", if letter.is_uppercase() { "^" } else { "" }));
        let code = match letter {
            'd' | 'D' => return set("0-9"),
            'w' | 'W' => return set(WORD),
            's' | 'S' => return set(SPACE),
            'p' | 'P' => {
                let name = if self.consume_prefix("{") {
                    self.scan_until_brace(|c| c != '}').map(Into::into)
                } else {
                    self.next().map(String::from)
                };
                return Atom::Set(format!(r"\{letter}{{{}}}", name.unwrap_or_default()));
            }
            'u' => self.scan_unicode_escape(),
            'x' => self.scan_hex(2),
            'c' => self.next().map(|control| u32::from(control) % 32),
            '0' => Some(0),
            _ => "btnvfr".find(letter).map(|index| 8 + index as u32),
        };
        Atom::Character(code.unwrap_or(letter.into()))
    }

    fn scan_class_atom(&mut self) -> Option<Atom> {
        self.next().map(|next| if next == '\\' { self.scan_escape() } else { Atom::Character(next.into()) })
    }

    /// What follows an opening bracket. Every character is written as an escape, so none is parsed as an operator.
    fn scan_class(&mut self) -> String {
        let is_negated = self.consume_prefix("^");
        let mut members = String::new();
        while !self.consume_prefix("]") {
            let Some(first) = self.scan_class_atom() else { return "[".into() };
            let is_range = !self.rest.starts_with("-]") && self.consume_prefix("-");
            match (&first, is_range.then(|| self.scan_class_atom()).flatten()) {
                (&Atom::Character(low), Some(Atom::Character(high))) => members += &format_range(low, high),
                (_, Some(last)) => members += &format!(r"{}\-{}", first.to_regex(), last.to_regex()),
                (_, None) => members += &first.to_regex(),
            }
        }
        match (members.is_empty(), is_negated) {
            (true, true) => r"[\x00-\x{10FFFF}]".into(),
            (true, false) => r"[^\x00-\x{10FFFF}]".into(),
            (false, _) => format!("[{}{members}]", if is_negated { "^" } else { "" }),
        }
    }
}

/// Excludes the surrogates, which no string contains.
fn format_range(low: u32, high: u32) -> String {
    let surrogates = 0xD800..0xE000;
    match (surrogates.contains(&low), surrogates.contains(&high)) {
        (true, true) => String::new(),
        (is_low_surrogate, is_high_surrogate) => {
            format!(
                r"\x{{{:X}}}-\x{{{:X}}}",
                if is_low_surrogate { 0xE000 } else { low },
                if is_high_surrogate { 0xD7FF } else { high }
            )
        }
    }
}
