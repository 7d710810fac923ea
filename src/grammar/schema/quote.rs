use std::sync::Arc;

/// The canonical JSON encoding of a key or a string constant.
pub fn quote(text: &str) -> Arc<str> {
    serde_json::Value::from(text).to_string().into()
}
