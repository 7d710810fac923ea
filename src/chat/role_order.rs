//! Adapts the order of roles to a template. Messages that it supports are left as they are.

use super::messages::{Message, Role};
use super::probe::ProbeMessage::*;
use super::probe::{Probe, ProbeMessage};

/// Each flag is whether the template supports that sequence.
pub struct RoleCapabilities {
    leading_system: bool,
    /// Some templates write the system message only into a last message that is the user's.
    system_without_last_user: bool,
    only_system: bool,
    consecutive_system: bool,
    later_system: bool,
    trailing_system: bool,
    leading_assistant: bool,
    no_user: bool,
    repeated_role: bool,
    user_after_result: bool,
    /// The shortest content that the template accepts.
    empty_content: &'static str,
}

impl RoleCapabilities {
    pub fn probe(probe: &Probe) -> Self {
        let renders_all =
            |conversations: &[&[ProbeMessage]]| conversations.iter().all(|kinds| probe.renders_in_order(kinds));
        let has_generation_prompt = probe.has_generation_prompt(&[User]);
        let can_end_with =
            |kinds| probe.renders(kinds) && (!has_generation_prompt || probe.has_generation_prompt(kinds));
        let keeps_tools = |kinds| probe.lists_tools(kinds) || !probe.lists_tools(&[User]);
        let renders_calls = probe.encoding.calls.is_some() && probe.renders(&[User, OneCall, ToolResult]);
        let accepts_content = |content: &&str| {
            probe.render(&[Role::User, Role::Assistant, Role::User].map(|role| Message::new(role, *content))).is_ok()
        };
        Self {
            leading_system: probe.renders(&[System, User]),
            system_without_last_user: probe.renders(&[System, User, Assistant]),
            only_system: can_end_with(&[System]) && keeps_tools(&[System]),
            consecutive_system: probe.renders(&[System, System, User]),
            later_system: renders_all(&[
                &[System, User, Assistant, System, User],
                &[User, System, User, System, Assistant, User],
            ]),
            trailing_system: can_end_with(&[User, Assistant, System]),
            leading_assistant: renders_all(&[&[Assistant, User], &[System, Assistant, User]])
                && (!renders_calls || probe.renders(&[OneCall, ToolResult, User])),
            no_user: renders_all(&[&[Assistant], &[System, Assistant]])
                && keeps_tools(&[Assistant])
                && (probe.renders(&[CallWithReasoning, ToolResult])
                    || !probe.renders(&[User, CallWithReasoning, ToolResult])),
            repeated_role: renders_all(&[&[User, User], &[User, Assistant, Assistant, User]]),
            user_after_result: !renders_calls || probe.renders(&[User, OneCall, ToolResult, User]),
            empty_content: ["", " "].into_iter().find(accepts_content).unwrap_or_default(),
        }
    }
}

fn count_leading_system(messages: &[Message]) -> usize {
    messages.iter().take_while(|message| message.role == Role::System).count()
}

/// Inserts an empty user message where the template requires one before any assistant or tool message.
pub fn insert_first_user(messages: &mut Vec<Message>, capabilities: &RoleCapabilities) {
    let index = count_leading_system(messages);
    let has_user = messages.iter().any(|message| message.role == Role::User);
    let is_supported = capabilities.leading_assistant && (has_user || capabilities.no_user);
    if !is_supported && messages.get(index).is_some_and(|message| message.role != Role::User) {
        messages.insert(index, Message::new(Role::User, ""));
    }
}

/// `thinking_end_tag` is the tag before which the template may discard an assistant's content.
pub fn adapt_roles(
    messages: Vec<Message>,
    capabilities: &RoleCapabilities,
    thinking_end_tag: Option<&str>,
) -> Vec<Message> {
    let mut messages = adapt_system_messages(messages, capabilities);
    if !capabilities.repeated_role {
        messages = alternate_roles(messages, capabilities, thinking_end_tag);
    }
    for message in &mut messages {
        if message.content.is_empty() && (message.role == Role::User || message.is_answer()) {
            message.content = capabilities.empty_content.into();
        }
    }
    messages
}

/// An unsupported system message becomes user text at the same position.
fn adapt_system_messages(mut messages: Vec<Message>, capabilities: &RoleCapabilities) -> Vec<Message> {
    let mut leading_count = count_leading_system(&messages);
    if leading_count > 1 && !capabilities.consecutive_system {
        let others: Vec<_> = messages.drain(1..leading_count).collect();
        others.into_iter().for_each(|message| messages[0].merge(message));
        leading_count = 1;
    }
    let trailing_start = messages.iter().rposition(|message| message.role != Role::System).map_or(0, |index| index + 1);
    let keeps_leading = capabilities.leading_system
        && match messages.last().map(|message| message.role) {
            _ if trailing_start == 0 => capabilities.only_system,
            Some(Role::User) => true,
            _ => capabilities.system_without_last_user,
        };
    let is_supported = |index| match index < leading_count {
        true => keeps_leading,
        false => capabilities.later_system && (index < trailing_start || capabilities.trailing_system),
    };

    let (mut adapted, mut follows_converted) = (Vec::<Message>::new(), false);
    for (index, mut message) in messages.into_iter().enumerate() {
        let is_converted = message.role == Role::System && !is_supported(index);
        if is_converted {
            message.role = Role::User;
        }
        match adapted.last_mut().filter(|last| last.role == Role::User && message.role == Role::User) {
            Some(last) if is_converted || follows_converted => last.merge(message),
            _ => adapted.push(message),
        }
        follows_converted = is_converted;
    }
    adapted
}

/// Merges adjacent messages of one role, or else inserts an empty message of the other. Calls and results do not count
/// in the alternation.
fn alternate_roles(
    messages: Vec<Message>,
    capabilities: &RoleCapabilities,
    thinking_end_tag: Option<&str>,
) -> Vec<Message> {
    let (mut adapted, mut expects_user) = (Vec::<Message>::new(), true);
    for message in messages {
        let (role, is_answer) = (message.role, message.is_answer());
        let can_merge = |last: &&mut Message| match role {
            Role::User => last.role == Role::User,
            // Text before a call is in a message of its own if the template cannot render both in one.
            Role::Assistant => {
                is_answer && last.is_answer() && thinking_end_tag.is_none_or(|tag| !message.content.contains(tag))
            }
            Role::System | Role::Tool => false,
        };
        if let Some(last) = adapted.last_mut().filter(can_merge) {
            last.merge(message);
            continue;
        }
        match role {
            Role::User if !expects_user && !capabilities.user_after_result => {
                adapted.push(Message::new(Role::Assistant, ""))
            }
            Role::Assistant if expects_user => adapted.push(Message::new(Role::User, "")),
            _ => {}
        }
        if matches!(role, Role::User | Role::Assistant) {
            expects_user = is_answer;
        }
        adapted.push(message);
    }
    adapted
}
