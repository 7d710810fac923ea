//! The part of an NFA that matches tool calls.

use std::sync::Arc;

use serde_json::Value;

use super::call_format::{ArgumentTags, BareCalls};
use super::markup::{NAME_PLACEHOLDER, is_whitespace_pattern};
use super::nfa::{Action, END, Field, GrammarNode, KeyBranch, Node, NodeId};
use super::nfa_builder::NfaBuilder;
use super::parameters::{Parameter, StringValues, compile_schema, split_parameters};
use super::value_syntax::{PYTHON, RAW_STRING, ValueSyntax};
use super::{CallFormat, Tool, ToolCallSpec};
use crate::grammar::{Grammar, GrammarCache, GrammarError};

/// The nodes at which a reply's calls may start.
pub struct CallEntries {
    /// With the format's opening marker, if it has one.
    pub marked: NodeId,
    /// Without the marker. It commits once the markup after a tool's name is matched.
    pub bare: NodeId,
    pub bare_calls: BareCalls,
    /// Thinking may mention the marker, so there a call commits after its name, if markup follows that. `None` without a marker.
    pub in_thinking: Option<NodeId>,
}

pub fn add_calls(
    builder: &mut NfaBuilder,
    format: &CallFormat,
    calls: &ToolCallSpec,
    cache: &GrammarCache,
) -> Result<CallEntries, GrammarError> {
    let close = builder.add_markup(format.close, END);
    let after_call = builder.add(Node::Alternation(vec![close]));
    let end_call = builder.add(Node::Action(Action::EndCall, after_call));
    let after_arguments = match format.tags {
        Some(_) => builder.add_committing_markup(format.after_arguments, end_call),
        None => builder.add_markup(format.after_arguments, end_call),
    };

    let mut names = Vec::new();
    for tool in &calls.tools {
        let arguments =
            add_arguments(builder, format, tool, after_arguments, cache).map_err(|error| error.in_tool(&tool.name))?;
        let begin_call = builder.add(Node::Action(Action::BeginCall(tool.name.clone()), arguments));
        let spellings = format.after_name.iter().map(|pattern| pattern.replace(NAME_PLACEHOLDER, &tool.name));
        let after_name = builder.add_committing_markup(&Vec::from_iter(spellings), begin_call);
        names.push(builder.add_literal(&tool.name, after_name));
    }
    let name = builder.add(Node::Alternation(names));
    let bare = builder.add_markup(format.before_name, name);
    if let Some(between) = format.between.filter(|_| calls.parallel) {
        let next_call = builder.add_markup(between, bare);
        builder.replace(after_call, Node::Alternation(vec![close, next_call]));
    }

    let after_open = builder.add_markup(format.after_open, bare);
    let mut entries = CallEntries { marked: after_open, bare, bare_calls: format.bare_calls, in_thinking: None };
    if !format.open.is_empty() {
        let markers = format.open.iter().map(|open| builder.add_marker(open, after_open)).collect();
        entries.marked = builder.add_spellings(markers);
        let commits_after_name = !format.after_name[0].trim_matches(is_whitespace_pattern).is_empty();
        let mut branches = vec![entries.marked];
        if commits_after_name {
            branches = format.open.iter().map(|open| builder.add_exact_markup(open, after_open)).collect();
        }
        branches.extend(Some(bare).filter(|_| format.bare_calls == BareCalls::Anywhere));
        entries.in_thinking = Some(builder.add_spellings(branches));
    }
    Ok(entries)
}

fn add_value(
    builder: &mut NfaBuilder,
    grammar: &Arc<Grammar>,
    syntax: Option<&'static ValueSyntax>,
    next: NodeId,
) -> NodeId {
    builder.add(Node::Grammar(GrammarNode {
        field: Field::Arguments,
        grammar: grammar.clone(),
        syntax,
        next,
        terminator: "",
    }))
}

fn add_arguments(
    builder: &mut NfaBuilder,
    format: &CallFormat,
    tool: &Tool,
    next: NodeId,
    cache: &GrammarCache,
) -> Result<NodeId, GrammarError> {
    let Some(tags) = format.tags else {
        return Ok(add_value(builder, &compile_schema(&tool.parameters, cache)?, format.syntax, next));
    };
    let parameters = split_parameters(&tool.parameters, cache)?;
    let end = builder.add_write(Field::Arguments, "}", next);
    let argument_loop = builder.add(Node::End);
    let after_value = add_closing_tag(builder, tags.after_value, argument_loop);
    let mut keys = Vec::new();
    for parameter in &parameters {
        let value = add_tag_value(builder, tags, format.syntax, parameter, after_value);
        let action = Action::BeginArgument { key: parameter.key.clone(), is_required: parameter.is_required };
        let action = builder.add(Node::Action(action, value));
        keys.push(KeyBranch { start: builder.add_literal(&parameter.key, action), action });
    }
    let key = builder.add(Node::Keys(keys));
    let before_key = builder.add_committing_markup(tags.before_key, key);
    let required_count = parameters.iter().filter(|parameter| parameter.is_required).count();
    builder.replace(argument_loop, Node::ArgumentLoop { key_count: parameters.len(), required_count, before_key, end });
    Ok(builder.add_write(Field::Arguments, "{", argument_loop))
}

/// Only the canonical tag ends a string at once. Another spelling may be part of the string, until the next tag begins.
fn add_closing_tag(builder: &mut NfaBuilder, pattern: &str, next: NodeId) -> NodeId {
    let tag = pattern.trim_matches(is_whitespace_pattern);
    let canonical = pattern.replace('~', "");
    let any_whitespace = builder.add_pattern("~", next);
    let mut branches = vec![builder.add_marker(&canonical, any_whitespace)];
    if canonical != tag {
        let variant = builder.add_exact_markup(tag, any_whitespace);
        branches.extend(pattern.starts_with('\n').then(|| builder.add_literal("\n", variant)));
        branches.push(variant);
    }
    builder.add_spellings(branches)
}

fn add_opening_tag(builder: &mut NfaBuilder, spellings: &[&str], value: NodeId) -> NodeId {
    let add_spelling = |pattern: &&str| match pattern.strip_suffix('\n') {
        Some(tag) => {
            // A line break there is never part of the value.
            let commit = builder.add(Node::Commit(value));
            let line_break = builder.add_literal("\n", commit);
            let after_tag = builder.add_spellings(vec![line_break, value]);
            builder.add_pattern(tag, after_tag)
        }
        None => builder.add_pattern(pattern, value),
    };
    let branches = spellings.iter().map(add_spelling).collect();
    builder.add(Node::Alternation(branches))
}

/// Text that is both a string and another allowed value, such as `null`, is read as the other value.
fn add_tag_value(
    builder: &mut NfaBuilder,
    tags: ArgumentTags,
    syntax: Option<&'static ValueSyntax>,
    parameter: &Parameter,
    next: NodeId,
) -> NodeId {
    let mut branches = Vec::new();
    if let Some(grammar) = &parameter.non_strings {
        let mut spellings = vec![add_value(builder, grammar, syntax, next)];
        // Templates print these three as Python does, even where they write containers as JSON.
        for (text, value) in PYTHON.literals.into_iter().zip([true.into(), false.into(), Value::Null]) {
            if syntax.is_none() && grammar.validate(&value.to_string()).is_ok() {
                let write = builder.add_write(Field::Arguments, &value.to_string(), next);
                spellings.push(builder.add_literal(text, write));
            }
        }
        let value = builder.add(Node::Alternation(spellings));
        branches.push((tags.before_literal, value));
    }
    if let Some(strings) = &parameter.strings {
        let closing_quote = builder.add_write(Field::Arguments, "\"", next);
        let text = match strings {
            StringValues::Any => builder.add(Node::Text(Field::ArgumentText, closing_quote)),
            StringValues::Constrained(grammar) => {
                // Otherwise a string that is still invalid would continue through its closing tag.
                let terminator = tags.after_value.trim_matches(is_whitespace_pattern);
                let (grammar, syntax) = (grammar.clone(), Some(&RAW_STRING));
                builder.add(Node::Grammar(GrammarNode {
                    field: Field::Arguments,
                    grammar,
                    syntax,
                    next: closing_quote,
                    terminator,
                }))
            }
        };
        let opening_quote = builder.add_write(Field::Arguments, "\"", text);
        branches.push((tags.before_string, opening_quote));
    }
    let same_tag_groups = branches.chunk_by(|a, b| a.0 == b.0).map(|group| {
        let value = builder.add(Node::Alternation(group.iter().map(|&(_, value)| value).collect()));
        add_opening_tag(builder, group[0].0, value)
    });
    let branches = same_tag_groups.collect();
    builder.add(Node::Alternation(branches))
}
