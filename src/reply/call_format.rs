//! The description of a tool call format, and how a call is written in one.

use serde_json::Value;

use super::markup::{NAME_PLACEHOLDER, Spellings, strip_markup, write_canonical};
use super::value_syntax::ValueSyntax;

/// A reply's calls are `open`, `after_open`, the calls with `between` them, and `close`.
/// A call is `before_name`, the name, `after_name`, the arguments and `after_arguments`.
#[derive(Clone, Copy)]
pub struct CallFormat {
    pub name: &'static str,
    /// Literal markers that end free text. Without one, a call can only replace the whole answer.
    pub(super) open: Spellings,
    /// Where a call is also recognized without `open` and `after_open`.
    pub(super) bare_calls: BareCalls,
    pub(super) after_open: Spellings,
    pub(super) before_name: Spellings,
    pub(super) after_name: Spellings,
    /// `None` if the arguments are one object.
    pub tags: Option<ArgumentTags>,
    /// The syntax of that object, or of tag values other than strings. `None` is JSON.
    pub(super) syntax: Option<&'static ValueSyntax>,
    pub(super) after_arguments: Spellings,
    /// `None` if a turn holds one call.
    pub between: Option<Spellings>,
    pub(super) close: Spellings,
    /// Literal prefixes of markup that free text must not contain.
    pub(super) reserved: &'static [&'static str],
    /// Text in the tool list of a template that uses this format but does not render past calls.
    pub signature: Option<&'static str>,
    /// The id of a past call, for templates that render the id instead of the name.
    pub(super) id_pattern: Option<Spellings>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum BareCalls {
    Never,
    /// Elsewhere, the same text may be an example within an answer.
    AtStart,
    Anywhere,
}

/// Arguments as one tag each, with strings unquoted. Next to a value, the only whitespace is an optional line break.
#[derive(Clone, Copy)]
pub struct ArgumentTags {
    pub(super) before_key: Spellings,
    /// Before a value that is not a string.
    pub(super) before_literal: Spellings,
    pub(super) before_string: Spellings,
    pub(super) after_value: &'static str,
}

impl CallFormat {
    /// The calls of one turn in the canonical spelling, given as `(name, arguments)`. `to_json` serializes JSON.
    /// A format without `between` repeats all of its markup.
    pub fn write_calls(&self, calls: &[(&str, &Value)], to_json: impl Fn(&Value) -> String) -> String {
        let mut text = String::new();
        for (index, &(name, arguments)) in calls.iter().enumerate() {
            let write = |spellings| write_canonical(spellings, index).replace(NAME_PLACEHOLDER, name);
            text += &match self.between.filter(|_| index > 0) {
                Some(between) => write(between),
                None => self.open.first().unwrap_or(&"").to_string() + &write(self.after_open),
            };
            text.extend([&write(self.before_name), name, &write(self.after_name)]);
            match (self.tags, arguments, self.syntax) {
                (Some(tags), Value::Object(properties), _) => {
                    for (key, value) in properties {
                        let value = match value {
                            Value::String(string) => write(tags.before_string) + string,
                            _ => write(tags.before_literal) + &to_json(value),
                        };
                        text.extend(
                            [&write(tags.before_key), key, &value, &tags.after_value.replace('~', "")]
                                .map(String::as_str),
                        );
                    }
                }
                (_, _, Some(syntax)) => text += &syntax.write_value(arguments, 0),
                _ => text += &to_json(arguments),
            }
            text += &write(self.after_arguments);
            if self.between.is_none() || index + 1 == calls.len() {
                text += &write(self.close);
            }
        }
        text
    }

    pub fn write(&self, name: &str, arguments: &Value, to_json: impl Fn(&Value) -> String) -> String {
        self.write_calls(&[(name, arguments)], to_json)
    }

    /// The length of the call `f({"k": "v"})` in a rendered assistant turn, if it is there in this format.
    /// A format without a marker must match at `answer_offset`.
    pub fn find_probe_call(&self, turn: &str, answer_offset: usize) -> Option<usize> {
        let marker_offset = self.open.iter().filter_map(|open| turn.find(open)).min();
        let start = if self.open.is_empty() { turn[answer_offset..].trim_start() } else { &turn[marker_offset?..] };
        let mut rest = if self.open.is_empty() { start } else { strip_markup(self.open, start)? };
        let after_name = Vec::from_iter(self.after_name.iter().map(|pattern| pattern.replace(NAME_PLACEHOLDER, "f")));
        let after_name = Vec::from_iter(after_name.iter().map(String::as_str));
        let arguments: &[&[&str]] = match &self.tags {
            Some(tags) => &[tags.before_key, &["k"], tags.before_string, &["v"], &[tags.after_value]],
            None if self.syntax.is_some() => &[&["{k:<|\"|>v<|\"|>}", "(k='v')", "(k=\"v\")"]],
            None => &[&["{~\"k\": \"v\"~}"]],
        };
        let head = [self.after_open, self.before_name, &["f"], &after_name];
        for spellings in head.iter().chain(arguments).chain([&self.after_arguments]) {
            rest = strip_markup(spellings, rest)?;
        }
        // Some templates close a list of calls only when another turn follows.
        Some(start.len() - strip_markup(self.close, rest).unwrap_or(rest).len())
    }

    /// The id that the model gives its call number `index` of a conversation, if the format prescribes one.
    pub fn write_id(&self, name: &str, index: usize) -> Option<String> {
        Some(write_canonical(self.id_pattern?, index).replace(NAME_PLACEHOLDER, name))
    }
}
