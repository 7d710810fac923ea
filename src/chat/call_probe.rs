//! Detects a template's tool call format by rendering a call.

use serde_json::{Map, Value, json};

use super::ChatTemplate;
use super::json_spacing::serialize_with_spaces;
use crate::reply::{CALL_FORMATS, CallFormat};

const PROBE_USER_TEXT: &str = "a probe of the call format";
const PROBE_ID: &str = "abcdefghi";

/// A template's own format, and how the template takes the calls of past turns.
#[derive(Clone, Copy)]
pub struct NativeCallFormat {
    pub format: &'static CallFormat,
    /// False if the template ignores `tool_calls`, so that past calls have to be written into the content.
    pub renders_calls: bool,
    pub arguments_as_text: bool,
    /// Whether a turn with calls and no text has null as its content.
    pub null_content: bool,
}

/// `variables` define the tool `f`, with the string parameter `k`, and no generation prompt.
pub fn detect_call_format(template: &ChatTemplate, variables: &Map<String, Value>) -> Option<NativeCallFormat> {
    let render_reply = |messages: &[Value], variables: &Map<String, Value>| {
        let text = template.render_text(messages, variables).unwrap_or_default();
        text.rsplit(PROBE_USER_TEXT).next().unwrap_or_default().to_owned()
    };
    let (user, arguments) = (json!({ "role": "user", "content": PROBE_USER_TEXT }), json!({ "k": "v" }));
    let mut generation_variables = variables.clone();
    generation_variables.insert("add_generation_prompt".into(), true.into());
    let generation_prompt = render_reply(std::slice::from_ref(&user), &generation_variables);

    let find_format = |id: &str, (arguments_as_text, null_content): (bool, bool)| {
        let encoded_arguments =
            if arguments_as_text { serialize_with_spaces(&arguments).into() } else { arguments.clone() };
        let call = json!({ "id": id, "type": "function", "function": { "name": "f", "arguments": encoded_arguments } });
        // Some templates refuse an assistant turn without reasoning.
        let mut turn = json!({ "role": "assistant", "reasoning_content": "", "tool_calls": [call] });
        turn["content"] = (!null_content).then_some("").into();
        let text = render_reply(&[user.clone(), turn], variables);
        let common_length = text.bytes().zip(generation_prompt.bytes()).take_while(|(a, b)| a == b).count();
        let matches = CALL_FORMATS.iter().filter_map(|format| {
            let length = format.find_probe_call(&text, text.floor_char_boundary(common_length))?;
            Some((format, (text.contains(&format.write("f", &arguments, serialize_with_spaces)), length)))
        });
        // Formats that differ only in whitespace all match, so a canonical spelling has priority.
        let (format, _) = matches.rev().max_by_key(|&(_, score)| score)?;
        Some(NativeCallFormat { format, renders_calls: true, arguments_as_text, null_content })
    };
    let ids = [PROBE_ID.to_owned()].into_iter().chain(CALL_FORMATS.iter().filter_map(|format| format.write_id("f", 0)));
    let encodings = [(false, false), (false, true), (true, false), (true, true)];
    ids.into_iter().find_map(|id| encodings.into_iter().find_map(|encoding| find_format(&id, encoding))).or_else(|| {
        let text = template.render_text(std::slice::from_ref(&user), variables).ok()?;
        let format =
            CALL_FORMATS.iter().find(|format| format.signature.is_some_and(|signature| text.contains(signature)))?;
        Some(NativeCallFormat { format, renders_calls: false, arguments_as_text: false, null_content: false })
    })
}
