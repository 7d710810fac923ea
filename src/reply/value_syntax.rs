//! The notations other than JSON in which models write values.

use serde_json::Value;

/// Every syntax but `RAW_STRING` also accepts JSON's strings and literals, and `True`, `False` and `None`.
pub struct ValueSyntax {
    /// Their first bytes differ. The first is canonical.
    pub quotes: &'static [Quote],
    /// The outermost brackets, where they stand for JSON's braces.
    pub outer_brackets: Option<[u8; 2]>,
    /// Objects nested less deeply than this have unquoted keys, which `key_end` follows.
    pub bare_key_depth: u8,
    pub key_end: u8,
    pub separator: &'static str,
    /// The canonical spellings of `true`, `false` and `null`.
    pub literals: [&'static str; 3],
}

pub struct Quote {
    pub delimiter: &'static str,
    pub has_escapes: bool,
}

const DOUBLE_QUOTE: Quote = Quote { delimiter: "\"", has_escapes: true };

/// Python's literals.
pub const PYTHON: ValueSyntax = ValueSyntax {
    quotes: &[DOUBLE_QUOTE, Quote { delimiter: "'", has_escapes: true }],
    outer_brackets: None,
    bare_key_depth: 0,
    key_end: b':',
    separator: ", ",
    literals: ["True", "False", "None"],
};

/// Python's keyword arguments: `(key='value')`.
pub const PYTHON_KEYWORDS: ValueSyntax =
    ValueSyntax { outer_brackets: Some(*b"()"), bare_key_depth: 1, key_end: b'=', ..PYTHON };

/// `{key:<|"|>value<|"|>}`.
pub const GEMMA: ValueSyntax = ValueSyntax {
    quotes: &[Quote { delimiter: "<|\"|>", has_escapes: false }, DOUBLE_QUOTE],
    bare_key_depth: u8::MAX,
    separator: ",",
    literals: ["true", "false", "null"],
    ..PYTHON
};

/// One string without delimiters or escapes.
pub const RAW_STRING: ValueSyntax = ValueSyntax { quotes: &[], ..PYTHON };

impl ValueSyntax {
    pub fn is_raw_string(&self) -> bool {
        self.quotes.is_empty()
    }

    /// The canonical text of a value within `depth` containers.
    pub fn write_value(&self, value: &Value, depth: u8) -> String {
        let write_item = |item| self.write_value(item, depth.saturating_add(1));
        match (value, self.quotes.first()) {
            (Value::Object(properties), _) => {
                let members = properties.iter().map(|(key, item)| match depth < self.bare_key_depth {
                    true => format!("{key}{}{}", char::from(self.key_end), write_item(item)),
                    false => format!("{}: {}", Value::from(key.as_str()), write_item(item)),
                });
                let [open, close] = self.outer_brackets.filter(|_| depth == 0).unwrap_or(*b"{}").map(char::from);
                format!("{open}{}{close}", Vec::from_iter(members).join(self.separator))
            }
            (Value::Array(items), _) => {
                format!("[{}]", Vec::from_iter(items.iter().map(write_item)).join(self.separator))
            }
            (Value::String(text), Some(&Quote { delimiter, has_escapes: false })) if !text.contains(delimiter) => {
                [delimiter, text, delimiter].concat()
            }
            (Value::Bool(is_true), _) => self.literals[usize::from(!is_true)].into(),
            (Value::Null, _) => self.literals[2].into(),
            _ => value.to_string(),
        }
    }
}
