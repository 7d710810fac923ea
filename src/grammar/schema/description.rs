//! Describes a schema to the model in a few lines. It omits what does not help to choose a value, so it is no
//! substitute for the constraint.

use std::fmt::{self, Write};

use serde_json::Value;

use super::big_integer::read_decimal;

/// Bounds the work on subschemas that add no text, such as chains of references.
const MAX_SUBSCHEMA_COUNT: usize = 4096;
/// A longer pattern is usually a library's expansion of a format.
const MAX_PATTERN_BYTES: usize = 60;
/// Libraries bound every integer by the safe range.
const MAX_BOUND: f64 = 1e15;
/// For the sentences around the description of the root.
const RESERVED_BYTES: usize = 80;
const NULL_INSTRUCTION: &str = "\nUse null for a value that is not given.";

const FORMAT_LAYOUTS: [(&str, &str); 3] =
    [("date", "YYYY-MM-DD"), ("time", "hh:mm:ssZ"), ("date-time", "YYYY-MM-DDThh:mm:ssZ")];
const BOUNDS: [(&str, &str, &str); 6] = [
    ("minimum", "at least", ""),
    ("exclusiveMinimum", "above", ""),
    ("maximum", "at most", ""),
    ("exclusiveMaximum", "below", ""),
    ("minItems", "at least", " items"),
    ("maxItems", "at most", " items"),
];

#[derive(Clone, Copy)]
struct Detail {
    has_descriptions: bool,
    max_enum_length: usize,
    max_depth: usize,
}

/// In the order in which they are tried.
const DETAILS: [Detail; 5] = [
    Detail { has_descriptions: true, max_enum_length: usize::MAX, max_depth: 16 },
    Detail { has_descriptions: true, max_enum_length: 20, max_depth: 16 },
    Detail { has_descriptions: false, max_enum_length: 20, max_depth: 16 },
    Detail { has_descriptions: false, max_enum_length: 20, max_depth: 2 },
    Detail { has_descriptions: false, max_enum_length: 0, max_depth: 1 },
];

/// The most detailed description that has at most `max_bytes`.
pub fn describe_schema(schema: &Value, max_bytes: usize) -> String {
    let describe = |detail| {
        let output = BoundedText { text: String::new(), max_bytes: max_bytes - RESERVED_BYTES };
        let mut writer =
            SchemaWriter { root: schema, detail, output, ancestors: Vec::new(), subschema_count: 0, has_null: false };
        writer.write_value(schema, 0).ok()?;
        let text = writer.output.text;
        // Only a key's value can be a fact that is missing.
        let null_instruction = if writer.has_null && text.contains('\n') { NULL_INSTRUCTION } else { "" };
        Some(match text.strip_prefix(" (object)\n") {
            Some(keys) => format!("Answer in JSON with these keys:\n{keys}{null_instruction}"),
            None => format!("Answer in JSON{text}{null_instruction}"),
        })
    };
    DETAILS.into_iter().find_map(describe).unwrap_or_else(|| "Answer in JSON.".into())
}

struct BoundedText {
    text: String,
    max_bytes: usize,
}

impl Write for BoundedText {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        (self.text.len() + text.len() <= self.max_bytes).then(|| self.text.push_str(text)).ok_or(fmt::Error)
    }
}

/// A subschema and those that it includes through `$ref` and `allOf`.
struct Conjunction<'a>(Vec<&'a Value>);

impl<'a> Conjunction<'a> {
    fn get(&self, keyword: &str) -> Option<&'a Value> {
        self.0.iter().find_map(|schema| schema.get(keyword))
    }

    fn get_list(&self, keyword: &str) -> Option<&'a [Value]> {
        let value = self.get(keyword)?;
        Some(value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice))
    }
}

/// What follows the line that names a value's type.
#[derive(Default)]
struct Annotations<'a> {
    description: Option<&'a str>,
    /// The objects among the value's alternatives and items.
    objects: Vec<Conjunction<'a>>,
}

/// Each method fails once a limit is exceeded.
struct SchemaWriter<'a> {
    root: &'a Value,
    detail: Detail,
    output: BoundedText,
    /// The `properties` that are being written, which a recursive schema reaches again.
    ancestors: Vec<&'a Value>,
    subschema_count: usize,
    has_null: bool,
}

impl<'a> SchemaWriter<'a> {
    /// Writes the rest of a line, and below it one line for each key.
    fn write_value(&mut self, schema: &'a Value, depth: usize) -> fmt::Result {
        let mut annotations = Annotations::default();
        self.output.write_str(" (")?;
        self.write_type(schema, &mut annotations, 0)?;
        self.output.write_str(")")?;
        if let Some(description) = annotations.description.filter(|_| self.detail.has_descriptions) {
            self.output.write_str(":")?;
            description.split_whitespace().try_for_each(|word| write!(self.output, " {word}"))?;
        }
        if depth == self.detail.max_depth {
            return Ok(());
        }
        for (index, object) in annotations.objects.iter().enumerate() {
            if index > 0 {
                write!(self.output, "\n{}or", "  ".repeat(depth))?;
            }
            self.write_properties(object, depth)?;
        }
        Ok(())
    }

    fn write_properties(&mut self, object: &Conjunction<'a>, depth: usize) -> fmt::Result {
        let required = object.0.iter().filter_map(|schema| schema.get("required")?.as_array());
        let required: rustc_hash::FxHashSet<_> = required.flatten().filter_map(Value::as_str).collect();
        for properties in object.0.iter().filter_map(|schema| schema.get("properties")) {
            if self.ancestors.iter().any(|&ancestor| std::ptr::eq(ancestor, properties)) {
                continue;
            }
            self.ancestors.push(properties);
            for (key, schema) in properties.as_object().into_iter().flatten().filter(|(_, schema)| **schema != false) {
                let marker = if required.contains(key.as_str()) { "" } else { ", optional" };
                write!(self.output, "\n{}- {}{marker}", "  ".repeat(depth), key.escape_debug())?;
                self.write_value(schema, depth + 1)?;
            }
            self.ancestors.pop();
        }
        Ok(())
    }

    fn write_type(&mut self, schema: &'a Value, annotations: &mut Annotations<'a>, depth: usize) -> fmt::Result {
        let schema = self.resolve_references(schema)?;
        annotations.description = annotations.description.or_else(|| schema.get("description")?.as_str());
        let constants = schema.get("const").map(std::slice::from_ref).or_else(|| schema.get_list("enum"));
        if let Some(constants) = constants.filter(|constants| constants.len() <= self.detail.max_enum_length) {
            return self.write_list(constants, " or ", Self::write_constant);
        }
        let has_properties = schema.get("properties").is_some();
        let alternatives = schema.get_list("anyOf").or_else(|| schema.get_list("oneOf"));
        if let Some(alternatives) = alternatives.filter(|_| !has_properties && depth < self.detail.max_depth + 2) {
            let write_alternative = |this: &mut Self, schema| this.write_type(schema, annotations, depth + 1);
            return self.write_list(alternatives, " or ", write_alternative);
        }
        let implied_type = if has_properties { "object" } else { schema.get("items").map_or("value", |_| "array") };
        let declared_types = schema.get_list("type").map(|types| types.iter().filter_map(Value::as_str).collect());
        let mut types: Vec<_> = declared_types.unwrap_or_else(|| vec![implied_type]);
        types.extend(schema.get("nullable").filter(|&nullable| *nullable == true).map(|_| "null"));
        self.write_list(types, " or ", |this, name| {
            this.has_null |= name == "null";
            this.output.write_str(name)?;
            let items = schema.get_list("prefixItems").or_else(|| schema.get_list("items"));
            items.filter(|_| name == "array" && depth < 2).map_or(Ok(()), |items| {
                this.output.write_str(" of ")?;
                this.write_list(items, ", then ", |this, schema| this.write_type(schema, annotations, depth + 1))
            })
        })?;
        self.write_facets(&schema)?;
        annotations.objects.extend(has_properties.then_some(schema));
        Ok(())
    }

    fn write_facets(&mut self, schema: &Conjunction) -> fmt::Result {
        let get_text = |keyword| schema.get(keyword)?.as_str();
        if let Some(format) = get_text("format") {
            write!(self.output, ", {format}")?;
            FORMAT_LAYOUTS
                .iter()
                .filter(|layout| layout.0 == format)
                .try_for_each(|layout| write!(self.output, " {}", layout.1))?;
        } else if let Some(pattern) = get_text("pattern").filter(|pattern| pattern.len() <= MAX_PATTERN_BYTES) {
            write!(self.output, ", matching {pattern}")?;
        }
        for (keyword, relation, unit) in BOUNDS {
            if let Some(bound) = schema.get(keyword).and_then(Value::as_f64).filter(|bound| bound.abs() < MAX_BOUND) {
                write!(self.output, ", {relation} {bound}{unit}")?;
            }
        }
        Ok(())
    }

    fn write_constant(&mut self, value: &Value) -> fmt::Result {
        self.has_null |= value.is_null();
        match value.as_object().filter(|_| read_decimal(value).is_some()) {
            Some(big_integer) => {
                big_integer.values().filter_map(Value::as_str).try_for_each(|digits| self.output.write_str(digits))
            }
            None => write!(self.output, "{value}"),
        }
    }

    fn write_list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        separator: &str,
        mut write_item: impl FnMut(&mut Self, T) -> fmt::Result,
    ) -> fmt::Result {
        items.into_iter().enumerate().try_for_each(|(index, item)| {
            self.output.write_str(if index > 0 { separator } else { "" })?;
            write_item(self, item)
        })
    }

    /// Follows only JSON pointers into the root document.
    fn resolve_references(&mut self, schema: &'a Value) -> Result<Conjunction<'a>, fmt::Error> {
        let (mut schemas, mut unvisited) = (Vec::<&Value>::new(), vec![schema]);
        while let Some(schema) = unvisited.pop() {
            self.subschema_count += 1;
            if self.subschema_count > MAX_SUBSCHEMA_COUNT {
                return Err(fmt::Error);
            }
            if !schemas.iter().any(|&visited| std::ptr::eq(visited, schema)) {
                schemas.push(schema);
                unvisited.extend(schema["allOf"].as_array().into_iter().flatten().rev());
                let pointer = schema["$ref"].as_str().and_then(|reference| reference.strip_prefix('#'));
                unvisited.extend(pointer.and_then(|pointer| self.root.pointer(pointer)));
            }
        }
        Ok(Conjunction(schemas))
    }
}
