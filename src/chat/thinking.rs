//! Finds thinking tags in a template's source, in a prompt, and in an assistant's text.

use std::ops::Range;

use crate::reply::{ThinkingFormat, ThinkingSpec, ThinkingState};

/// The thinking whose tags occur in `text`, which is a template's source or a prefill.
pub fn detect_thinking(text: &str) -> Option<ThinkingSpec> {
    ThinkingFormat::find_in_template(text).map(|format| {
        let [open, close, answer] = [format.open, format.close, format.answer].map(str::to_owned);
        ThinkingSpec { open, close, answer, state: ThinkingState::Optional }
    })
}

/// Whether the thinking is a block within the assistant's turn. Otherwise its tags contain turn markers.
pub fn is_inline(thinking: &ThinkingSpec) -> bool {
    thinking.answer.is_empty()
}

pub fn is_thinking_open(prompt: &str, thinking: &ThinkingSpec) -> bool {
    thinking.state == ThinkingState::Open || prompt.trim_end().ends_with(&thinking.open)
}

/// The thinking of the reply to `prompt`, whose end may have opened or closed it.
pub fn resolve_thinking(prompt: &str, thinking: ThinkingSpec, is_enabled: bool) -> Option<ThinkingSpec> {
    let is_closed = is_inline(&thinking) && prompt.trim_end().ends_with(&thinking.close);
    let state = match (is_enabled && !is_closed, is_thinking_open(prompt, &thinking)) {
        (true, true) => ThinkingState::Open,
        (true, false) => ThinkingState::Optional,
        (false, _) => ThinkingState::Off,
    };
    (state != ThinkingState::Off || !is_inline(&thinking)).then_some(ThinkingSpec { state, ..thinking })
}

/// The tags of the thinking block that starts `text`. With `is_open`, the block extends to the first end tag even if
/// `text` does not begin with a start tag.
pub fn find_thinking_tags(text: &str, thinking: &ThinkingSpec, is_open: bool) -> Vec<Range<usize>> {
    let ThinkingSpec { open, close, .. } = thinking;
    let leading_offset = Some(text.len() - text.trim_start().len()).filter(|&offset| text[offset..].starts_with(open));
    if !is_inline(thinking) || !(is_open || leading_offset.is_some()) {
        return Vec::new();
    }
    let body_offset = leading_offset.map_or(0, |offset| offset + open.len());
    let close_offset = text[body_offset..].find(close).map(|offset| body_offset + offset);
    let open_offset = leading_offset.or_else(|| text[..close_offset?].rfind(open));
    let tags = [(open_offset, open), (close_offset, close)].into_iter();
    tags.filter_map(|(offset, tag)| Some(offset?..offset? + tag.len())).collect()
}
