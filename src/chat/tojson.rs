//! The `tojson` filter of transformers, which is Python's `json.dumps`. Jinja's own escapes HTML.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 64;

pub fn tojson(state: &State, value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width.min(MAX_INDENT)));
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;

    let mut writer = JsonWriter { state, indent, comma, colon, sort_keys, text: String::new() };
    writer.write_value(value, 0)?;
    Ok(if ensure_ascii { escape_non_ascii(&writer.text) } else { writer.text })
}

pub fn escape_non_ascii(text: &str) -> String {
    let escape_unit = |unit| if unit < 0x7F { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
    text.encode_utf16().map(escape_unit).collect()
}

struct JsonWriter<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    indent: Option<String>,
    comma: String,
    colon: String,
    sort_keys: bool,
    text: String,
}

impl JsonWriter<'_, '_, '_> {
    fn write_value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let fail = |problem: String| Err(Error::new(ErrorKind::InvalidOperation, problem));
        match value.kind() {
            _ if depth > MAX_DEPTH => fail(format!("tojson supports at most {MAX_DEPTH} levels of nesting")),
            ValueKind::None => self.write("null"),
            ValueKind::Bool => self.write(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => self.write(&value.to_string()),
            ValueKind::String => self.write_string(value),
            ValueKind::Seq | ValueKind::Iterable => {
                self.write_list(["[", "]"], value.try_iter()?, depth, |writer, item| {
                    writer.write_value(item, depth + 1)
                })
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.write_list(["{", "}"], keys.into_iter(), depth, |writer, key| {
                    writer.write_string(key)?;
                    writer.write(&writer.colon.clone())?;
                    writer.write_value(&value.get_item(key)?, depth + 1)
                })
            }
            kind => fail(format!("tojson cannot serialize a value of kind {kind}")),
        }
    }

    fn write_list(
        &mut self,
        [open, close]: [&str; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write_item: impl Fn(&mut Self, &Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let create_line_break =
            |depth| self.indent.as_ref().map(|step| format!("\n{}", step.repeat(depth))).unwrap_or_default();
        let (before_first, after_last) = (create_line_break(depth + 1), create_line_break(depth));
        let before_next = format!("{}{before_first}", self.comma);

        self.write(open)?;
        let mut is_empty = true;
        for item in items {
            self.write(if is_empty { &before_first } else { &before_next })?;
            write_item(self, &item)?;
            is_empty = false;
        }
        if !is_empty {
            self.write(&after_last)?;
        }
        self.write(close)
    }

    fn write_string(&mut self, value: &Value) -> Result<(), Error> {
        self.write(&serde_json::Value::from(value.to_string()).to_string())
    }

    fn write(&mut self, piece: &str) -> Result<(), Error> {
        self.state.consume_fuel(1 + piece.len() as u64 / 64)?;
        self.text.push_str(piece);
        Ok(())
    }
}
