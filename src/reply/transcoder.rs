//! Translates a value from a `ValueSyntax` to JSON, byte by byte, so that one JSON grammar constrains every syntax.

use super::value_syntax::{Quote, ValueSyntax};
use crate::grammar::ByteCursor;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// Outside strings.
    Structure {
        expects_key: bool,
    },
    /// After the `N` of `None`, with the bytes that must follow.
    NoneLiteral(&'static [u8]),
    BareKey,
    Raw,
    /// Within the opening delimiter of `quotes[quote]`, after `length` bytes of it.
    Opening {
        quote: usize,
        length: usize,
    },
    String {
        quote: usize,
    },
    /// After a backslash.
    Escape {
        quote: usize,
    },
    /// After `length` bytes that may be the closing delimiter.
    Closing {
        quote: usize,
        length: usize,
    },
}

#[derive(Clone, Copy)]
struct State {
    mode: Mode,
    depth: u8,
    /// One bit per open container, the innermost lowest. It is set for an object.
    containers: u128,
    json_length: usize,
}

/// Each method that takes a `grammar` keeps that cursor at the end of the JSON text.
#[derive(Clone)]
pub struct Transcoder {
    pub syntax: &'static ValueSyntax,
    /// Text that the value must not contain, or empty. It has no byte that JSON escapes.
    terminator: &'static str,
    /// One for the start, and one for each input byte.
    states: Vec<State>,
    json: Vec<u8>,
}

/// The JSON text, and the cursor that has accepted it.
struct Output<'a> {
    json: &'a mut Vec<u8>,
    grammar: &'a mut dyn ByteCursor,
}

impl Output<'_> {
    fn truncate(&mut self, length: usize) {
        self.grammar.pop(self.json.len() - length);
        self.json.truncate(length);
    }

    /// Writes all of `bytes` or nothing.
    fn write(&mut self, bytes: &[u8]) -> Option<()> {
        let length = self.json.len();
        for &byte in bytes {
            if !self.grammar.push(byte) {
                self.truncate(length);
                return None;
            }
            self.json.push(byte);
        }
        Some(())
    }

    /// Writes `text` as the inside of a JSON string. A failure may leave a part of it written.
    fn write_escaped(&mut self, text: &[u8]) -> Option<()> {
        text.iter().try_for_each(|&byte| match byte {
            b'"' | b'\\' | ..0x20 => self.write(escape_ascii(byte).as_bytes()),
            _ => self.write(&[byte]),
        })
    }

    fn allows(&mut self, write: impl FnOnce(&mut Self) -> Option<()>) -> bool {
        let length = self.json.len();
        let is_allowed = write(self).is_some();
        self.truncate(length);
        is_allowed
    }
}

/// An ASCII character as the inside of a JSON string.
pub fn escape_ascii(byte: u8) -> String {
    let quoted = serde_json::Value::from(char::from(byte).to_string()).to_string();
    quoted[1..quoted.len() - 1].into()
}

impl Transcoder {
    /// For a raw string, the JSON text excludes the quotes.
    pub fn new(syntax: &'static ValueSyntax, terminator: &'static str) -> Self {
        let mode = if syntax.is_raw_string() { Mode::Raw } else { Mode::Structure { expects_key: false } };
        Self {
            syntax,
            terminator,
            states: vec![State { mode, depth: 0, containers: 0, json_length: 0 }],
            json: Vec::new(),
        }
    }

    /// Whether a byte within a string or key may do anything but pass through unchanged.
    pub fn is_special_byte(&self, byte: u8) -> bool {
        let syntax = self.syntax;
        matches!(byte, b'"' | b'\\' | ..0x20)
            || self.terminator.as_bytes().last() == Some(&byte)
            || (syntax.bare_key_depth > 0 && byte == syntax.key_end)
            || syntax.quotes.iter().any(|quote| quote.delimiter.as_bytes()[0] == byte)
    }

    fn get_state(&self) -> State {
        self.states[self.states.len() - 1]
    }

    pub fn get_input_length(&self) -> usize {
        self.states.len() - 1
    }

    /// The JSON text of the input from `input_offset` on.
    pub fn get_json_after(&self, input_offset: usize) -> &[u8] {
        &self.json[self.states[input_offset].json_length..]
    }

    /// Whether the input ends within a string or key, with all of it written.
    pub fn is_in_string(&self) -> bool {
        matches!(self.get_state().mode, Mode::BareKey | Mode::Raw | Mode::String { .. })
    }

    /// Whether the input ends in neither a string nor a token that needs more bytes.
    pub fn is_in_structure(&self) -> bool {
        matches!(self.get_state().mode, Mode::Structure { .. })
    }

    pub fn may_end(&self) -> bool {
        self.syntax.is_raw_string() || (self.is_in_structure() && self.get_state().depth == 0)
    }

    /// The input byte that continues an unfinished delimiter, literal or escape.
    pub fn get_pending_byte(&self) -> Option<u8> {
        match self.get_state().mode {
            Mode::NoneLiteral(rest) => Some(rest[0]),
            Mode::Opening { quote, length } | Mode::Closing { quote, length } => {
                // A closing single quote is pending until the byte after it.
                let closer =
                    self.syntax.outer_brackets.filter(|_| self.get_state().depth == 1).map_or(b'}', |[_, close]| close);
                Some(*self.syntax.quotes[quote].delimiter.as_bytes().get(length).unwrap_or(&closer))
            }
            Mode::Escape { .. } => Some(b'n'),
            _ => None,
        }
    }

    /// Takes the byte, or returns false and changes nothing.
    pub fn push(&mut self, byte: u8, grammar: &mut dyn ByteCursor) -> bool {
        let state = self.get_state();
        let mut output = Output { json: &mut self.json, grammar };
        let next = step(self.syntax, state, byte, &mut output)
            .filter(|_| self.terminator.is_empty() || !output.json.ends_with(self.terminator.as_bytes()));
        match next {
            Some(next) => self.states.push(State { json_length: output.json.len(), ..next }),
            None => output.truncate(state.json_length),
        }
        next.is_some()
    }

    pub fn pop(&mut self, count: usize, grammar: &mut dyn ByteCursor) {
        self.states.truncate(self.states.len() - count);
        let length = self.get_state().json_length;
        Output { json: &mut self.json, grammar }.truncate(length);
    }
}

/// A state that withholds input is entered only if the grammar allows one of its parses, so it is no dead end.
fn step(syntax: &ValueSyntax, state: State, byte: u8, output: &mut Output) -> Option<State> {
    const AFTER_VALUE: Mode = Mode::Structure { expects_key: false };
    let with_mode = |mode| State { mode, ..state };
    let get_delimiter = |quote: usize| syntax.quotes[quote].delimiter.as_bytes();
    let mode = match state.mode {
        Mode::Structure { expects_key } => return step_structure(syntax, state, expects_key, byte, output),
        Mode::NoneLiteral(rest) => match rest.strip_prefix(&[byte])? {
            [] => AFTER_VALUE,
            rest => Mode::NoneLiteral(rest),
        },
        // A declared key may contain `key_end`.
        Mode::BareKey if byte == syntax.key_end && output.write(b"\":").is_some() => AFTER_VALUE,
        Mode::Opening { quote, length } => match &get_delimiter(quote)[length..] {
            [expected, ..] if *expected != byte => return None,
            [_] => Mode::String { quote },
            _ => Mode::Opening { quote, length: length + 1 },
        },
        Mode::String { quote } if byte == get_delimiter(quote)[0] => {
            return step(syntax, with_mode(Mode::Closing { quote, length: 0 }), byte, output);
        }
        Mode::String { quote } if byte == b'\\' && syntax.quotes[quote].has_escapes => {
            let is_allowed = [b"\\", b"'"].into_iter().any(|start| output.allows(|output| output.write(start)));
            is_allowed.then_some(Mode::Escape { quote })?
        }
        Mode::BareKey | Mode::Raw | Mode::String { .. } => output.write_escaped(&[byte]).map(|()| state.mode)?,
        Mode::Escape { quote } => {
            match byte {
                b'\'' => output.write(b"'"),
                b'x' => output.write(b"\\u00"),
                b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't' | b'u' => output.write(&[b'\\', byte]),
                // Python keeps the backslash of an unknown escape.
                _ => output.write_escaped(&[b'\\', byte]),
            }?;
            Mode::String { quote }
        }
        Mode::Closing { quote, length } => {
            let Quote { delimiter, .. } = syntax.quotes[quote];
            let (matched, rest) = delimiter.as_bytes().split_at(length);
            // Templates leave apostrophes unescaped, so a single quote closes only before a separator or bracket.
            let is_apostrophe = delimiter == "'";
            match rest {
                [] if b",:)]}\n".contains(&byte) => {
                    output.write(b"\"")?;
                    return step(syntax, with_mode(AFTER_VALUE), byte, output);
                }
                [last] if *last == byte && !is_apostrophe => output.write(b"\"").map(|()| AFTER_VALUE)?,
                [next, ..] if *next == byte => {
                    let text = &delimiter.as_bytes()[..=length];
                    let is_allowed = output.allows(|output| output.write(b"\""))
                        || if is_apostrophe {
                            let mut letters = (0..0x80).filter(u8::is_ascii_alphanumeric);
                            letters.any(|letter| output.allows(|output| output.write(&[b'\'', letter])))
                        } else {
                            output.allows(|output| output.write_escaped(text))
                        };
                    is_allowed.then_some(Mode::Closing { quote, length: length + 1 })?
                }
                _ => {
                    output.write_escaped(matched)?;
                    return step(syntax, with_mode(Mode::String { quote }), byte, output);
                }
            }
        }
    };
    Some(with_mode(mode))
}

fn step_structure(
    syntax: &ValueSyntax,
    state: State,
    expects_key: bool,
    byte: u8,
    output: &mut Output,
) -> Option<State> {
    let mut next = State { mode: Mode::Structure { expects_key: false }, ..state };
    if let Some(quote) = syntax.quotes.iter().position(|quote| quote.delimiter.as_bytes()[0] == byte) {
        output.write(b"\"")?;
        return step(syntax, State { mode: Mode::Opening { quote, length: 0 }, ..state }, byte, output);
    }
    let has_bare_keys = state.depth <= syntax.bare_key_depth;
    let json_byte = match (syntax.outer_brackets, state.depth) {
        (Some([open, _]), 0) => (byte == open).then_some(b'{')?,
        (Some([_, close]), 1) if byte == close => b'}',
        (Some(_), 1) if byte == b'}' => return None,
        _ if has_bare_keys && byte == syntax.key_end => b':',
        _ => byte,
    };
    match json_byte {
        _ if byte.is_ascii_whitespace() => next = state,
        b'}' | b']' => (next.depth, next.containers) = (state.depth.checked_sub(1)?, state.containers >> 1),
        _ if expects_key && has_bare_keys => {
            output.write(b"\"")?;
            return step(syntax, State { mode: Mode::BareKey, ..state }, byte, output);
        }
        b'{' | b'[' => {
            let is_object = json_byte == b'{';
            next.depth = Some(state.depth + 1).filter(|&depth| u32::from(depth) <= u128::BITS)?;
            next.containers = state.containers << 1 | u128::from(is_object);
            next.mode = Mode::Structure { expects_key: is_object };
        }
        b',' => next.mode = Mode::Structure { expects_key: state.containers & 1 == 1 },
        b'T' | b'F' => return output.write(&[byte.to_ascii_lowercase()]).map(|()| next),
        b'N' => return output.write(b"null").map(|()| State { mode: Mode::NoneLiteral(b"one"), ..state }),
        _ => {}
    }
    output.write(&[json_byte]).map(|()| next)
}
