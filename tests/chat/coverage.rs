//! Properties: every conversation renders on every template, and all its text reaches the model.

use serde_json::json;
use tramline::chat::Chat;

use crate::corpus::{Conversation, assert_all_pass, find_marker_names, get_case_count, read_templates};
use crate::rendering::{create_chat, create_messages, format_prompt};

fn check_templates(property: &str, check: impl Fn(&Chat, &[String]) -> Result<(), String>) {
    let results = read_templates().into_iter().map(|(name, source)| {
        let names = Vec::from_iter(find_marker_names(&source));
        (name, create_chat(&source, &names).map_err(|error| error.to_string()).and_then(|chat| check(&chat, &names)))
    });
    assert_all_pass(property, results.collect());
}

fn check_conversation(chat: &Chat, conversation: &Conversation) -> Result<(), String> {
    let text =
        format_prompt(chat, &conversation.messages, &conversation.options).map_err(|error| error.to_string())?.text;
    if let Some(word) = conversation.required_words.iter().find(|word| !text.contains(*word)) {
        return Err(format!("{word} is missing"));
    }
    let is_ordered = conversation.ordered_words.iter().map(|word| text.find(word)).is_sorted();
    is_ordered.then_some(()).ok_or("the messages are reordered".into())
}

#[test]
fn all_text_of_any_conversation_is_rendered_in_order() {
    check_templates("all text is rendered", |chat, names| {
        (0..get_case_count(300)).try_for_each(|seed| {
            let payload = names.get(seed as usize % (2 * names.len() + 1)).filter(|name| !is_thinking_tag(name));
            let conversation = Conversation::generate(seed, payload.map_or("", String::as_str));
            check_conversation(chat, &conversation)
                .map_err(|error| format!("seed {seed}: {error} in {}", conversation.messages))
        })
    });
}

/// In an assistant's content, a template may strip what precedes such a tag.
pub fn is_thinking_tag(name: &str) -> bool {
    tramline::reply::THINKING_FORMATS.iter().any(|format| format.close == name)
}

#[test]
fn a_marker_name_in_a_message_does_not_change_the_rest_of_the_prompt() {
    check_templates("past thinking is handled alike", |chat, names| {
        let render = |question: &str| {
            let turns = [("user", question), ("assistant", "<think>\nplan\n</think>\n\nanswer"), ("user", "next")];
            format_prompt(chat, &create_messages(&turns), &json!({ "now": 0 }))
                .map(|prompt| prompt.text)
                .map_err(|error| error.to_string())
        };
        let expected = render("a PAYLOAD b")?;
        names.iter().try_for_each(|name| {
            let text = render(&format!("a {name} b"))?;
            (text == expected.replace("PAYLOAD", name)).then_some(()).ok_or(format!("{name} gives {text}"))
        })
    });
}
