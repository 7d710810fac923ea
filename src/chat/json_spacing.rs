use serde_json::{Value, json};

/// JSON on one line, with the separators of Python's `json.dumps`, which models are trained on.
pub fn serialize_with_spaces(value: &Value) -> String {
    let join_items = |items: Vec<String>| items.join(", ");
    match value {
        Value::Array(items) => format!("[{}]", join_items(items.iter().map(serialize_with_spaces).collect())),
        Value::Object(fields) => {
            let write_field =
                |(key, item): (&String, &Value)| format!("{}: {}", json!(key), serialize_with_spaces(item));
            format!("{{{}}}", join_items(fields.iter().map(write_field).collect()))
        }
        scalar => scalar.to_string(),
    }
}
