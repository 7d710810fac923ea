//! Random tool schemas, each with arguments that fit it.

use serde_json::{Map, Value, json};

use crate::support::Random;

const KEYS: [&str; 10] = ["a", "ab", "city", "max_results", "dc:title", "x-id", "name", "type", "größe", "Total"];
const STRINGS: [&str; 12] = [
    "Whitby",
    "",
    "print(\"hi\")",
    "the dogs' food, l'été",
    "line 1\nline 2",
    " padded ",
    "a < b, {c: [d]}",
    "</x> <|y",
    "é語🚋",
    "123",
    "true",
    "C:\\dir\\ok",
];

pub fn choose<'a, T>(items: &'a [T], random: &mut Random) -> &'a T {
    &items[random.next_in_range(0, items.len() - 1)]
}

fn shuffle<T>(items: &mut [T], random: &mut Random) {
    (1..items.len()).for_each(|index| items.swap(index, random.next_in_range(0, index)));
}

/// The arguments are in another order than the schema's properties, and lack some optional ones.
pub fn create_object(depth: usize, random: &mut Random) -> (Value, Value) {
    let mut keys = KEYS;
    shuffle(&mut keys, random);
    let (mut properties, mut required, mut entries) = (Map::new(), Vec::new(), Vec::new());
    for &key in &keys[..random.next_in_range(1, 4)] {
        let (mut schema, value) = create_value(depth, random);
        schema["description"] = "A parameter.".into();
        properties.insert(key.into(), schema);
        let kind = random.next_in_range(0, 3);
        required.extend((kind == 0).then_some(key));
        entries.extend((kind < 3).then_some((key.to_owned(), value)));
    }
    shuffle(&mut entries, random);
    (json!({ "type": "object", "properties": properties, "required": required }), Map::from_iter(entries).into())
}

fn create_value(depth: usize, random: &mut Random) -> (Value, Value) {
    let text = *choose(&STRINGS, random);
    match random.next_in_range(0, if depth < 2 { 13 } else { 9 }) {
        0 | 1 => (json!({ "type": "string" }), text.into()),
        2 => (json!({ "type": "string", "maxLength": 21 }), text.into()),
        3 => (json!({ "type": "string", "enum": ["first", text] }), text.into()),
        4 => (json!({ "type": "string", "format": "date" }), "2024-03-14".into()),
        5 => (json!({ "type": "string", "pattern": "^[A-Z]{2}-\\d+$" }), "GB-42".into()),
        6 => (json!({ "type": "integer", "minimum": -5, "maximum": 900 }), (*choose(&[-5, 0, 17], random)).into()),
        7 => (json!({ "type": "number" }), choose(&[json!(2.5), json!(-3)], random).clone()),
        8 => (json!({ "type": "boolean" }), (*choose(&[true, false], random)).into()),
        9 => (json!({ "type": ["string", "null"] }), choose(&[json!(null), json!("nullable")], random).clone()),
        10 | 11 => {
            let (items, value) = create_value(depth + 1, random);
            (json!({ "type": "array", "items": items }), vec![value; random.next_in_range(0, 2)].into())
        }
        12 => (json!({ "type": "object", "additionalProperties": true }), json!({ "free": text, "n": [1, null] })),
        _ => create_object(depth + 1, random),
    }
}
