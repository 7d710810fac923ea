//! Renders images as the template's own parts, since the text around an image may depend on them.

use serde_json::{Map, Value, json};

use super::probe::Probe;
use super::tracer::create_tracer;
use super::{ChatError, ChatTemplate, IMAGE_MARKER, list_image_urls};

/// Adds `image_count` image parts to the start of the last user message, unless the messages have their own.
pub fn insert_image_parts(messages: &mut [Value], image_count: usize) {
    if image_count > 0
        && list_image_urls(messages).is_empty()
        && let Some(message) = messages.iter_mut().rfind(|message| message["role"] == "user")
    {
        let parts = match message["content"].take() {
            Value::Array(parts) => parts,
            text => vec![json!({ "type": "text", "text": text })],
        };
        let image_parts = std::iter::repeat_n(json!({ "type": "image_url", "image_url": "" }), image_count);
        message["content"] = image_parts.chain(parts).collect();
    }
}

/// What the template writes for an image part, if that starts and ends with a marker, so that input cannot imitate it.
pub fn detect_image_placeholder(probe: &Probe) -> Option<String> {
    let (before, after) = (create_tracer(0), create_tracer(1));
    let message = json!({ "role": "user", "content": split_parts(&[&before, IMAGE_MARKER, &after].concat()) });
    let output = probe.template.render_text(&[message], &probe.variables).ok()?;
    let placeholder = output.split_once(&before)?.1.split_once(&after)?.0.trim();
    let markers: Vec<_> = probe.template.get_markers().iter_markers(placeholder).collect();
    (markers.first()?.start == 0 && markers.last()?.end == placeholder.len()).then(|| placeholder.into())
}

/// `messages` are escaped and encoded. Without a `placeholder`, an image marker is rendered as part of the text.
pub fn render_with_images(
    template: &ChatTemplate,
    mut messages: Vec<Value>,
    variables: &Map<String, Value>,
    placeholder: Option<&str>,
) -> Result<String, ChatError> {
    let Some(placeholder) = placeholder else { return template.render_text(&messages, variables) };
    let mut has_images = false;
    for content in messages.iter_mut().map(|message| &mut message["content"]) {
        if let Some(text) = content.as_str().or(content[0]["text"].as_str()).filter(|text| text.contains(IMAGE_MARKER))
        {
            (*content, has_images) = (split_parts(text), true);
        }
    }
    let output = template.render_text(&messages, variables)?;
    Ok(if has_images { output.replace(placeholder, IMAGE_MARKER) } else { output })
}

fn split_parts(text: &str) -> Value {
    let parts =
        text.split(IMAGE_MARKER).flat_map(|text| [json!({ "type": "image" }), json!({ "type": "text", "text": text })]);
    parts.skip(1).filter(|part| part["text"] != "").collect()
}
