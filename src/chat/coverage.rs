//! Checks that a template rendered the text of every message.

use serde_json::json;

use super::ChatError;
use super::messages::{Message, Role};
use super::tracer::{create_tracer, find_tracers};

/// A template may strip the thinking before `thinking_end_tag`.
fn get_required_text<'a>(message: &'a Message, thinking_end_tag: Option<&str>) -> &'a str {
    let answer = thinking_end_tag.and_then(|tag| message.content.split_once(tag)).map(|(_, answer)| answer);
    answer.unwrap_or(&message.content).trim()
}

/// `output` is what `render` returned for the escaped `messages`.
pub fn check_coverage(
    messages: &[Message],
    output: &str,
    thinking_end_tag: Option<&str>,
    render: impl FnOnce(Vec<Message>) -> Result<String, ChatError>,
) -> Result<(), ChatError> {
    if contains_verbatim(messages, output, thinking_end_tag) {
        return Ok(());
    }
    // The template may have quoted, edited or moved the text, which a tracer at its end survives.
    let (mut traced, mut parts) = (messages.to_vec(), Vec::new());
    for (index, message) in traced.iter_mut().enumerate() {
        let mut next_tracer = |part| {
            parts.push((index, part));
            create_tracer(parts.len() - 1)
        };
        if !get_required_text(message, thinking_end_tag).is_empty() {
            message.content += &next_tracer("content");
        }
        for call in &mut message.calls {
            call.arguments = json!({ "k": next_tracer("tool_calls") });
        }
    }
    let tracers = find_tracers(&render(traced)?);
    match parts.into_iter().enumerate().find(|(tracer, _)| !tracers.contains_key(tracer)) {
        Some((_, (index, part))) => Err(ChatError::OmittedText { index, part }),
        None => Ok(()),
    }
}

/// Whether `output` has each content and each call's name, in order.
fn contains_verbatim(messages: &[Message], output: &str, thinking_end_tag: Option<&str>) -> bool {
    // Templates may move system messages, so these are searched for separately.
    [true, false].into_iter().all(|is_system| {
        let messages = messages.iter().filter(|message| (message.role == Role::System) == is_system);
        let mut texts = messages.flat_map(|message| {
            let names = message.calls.iter().map(|call| call.name.as_str());
            std::iter::once(get_required_text(message, thinking_end_tag)).chain(names)
        });
        texts.try_fold(output, |remainder, text| Some(remainder.split_once(text)?.1)).is_some()
    })
}
