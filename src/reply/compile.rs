//! Compiles a `ReplySpec` to an NFA: the thinking, then the answer or the tool calls.

use std::sync::Arc;

use super::call_format::BareCalls;
use super::compile_calls::{CallEntries, add_calls};
use super::nfa::{END, Field, GrammarNode, Node, NodeId, ThinkingLimit};
use super::nfa_builder::NfaBuilder;
use super::{CallFormat, ReplyNfa, ReplySpec, ThinkingBudget, ThinkingFormat, ThinkingSpec, ThinkingState};
use crate::grammar::{Grammar, GrammarCache, GrammarError};
use crate::vocab::Vocabulary;

impl ReplyNfa {
    /// `constraint` applies to the answer alone. Tool schemas are compiled through `cache`.
    pub fn new(
        spec: &ReplySpec,
        budget: &ThinkingBudget,
        constraint: Option<Arc<Grammar>>,
        vocabulary: Arc<Vocabulary>,
        cache: &GrammarCache,
    ) -> Result<Self, GrammarError> {
        let mut builder = NfaBuilder::new(vocabulary);
        let (mut entries, mut forbidden) = (None, Vec::new());
        if let Some(calls) = &spec.calls {
            let format = CallFormat::find_by_name(&calls.format).ok_or_else(|| GrammarError::Invalid {
                kind: "chat_parser",
                problem: format!("no tool call format is named {}", calls.format),
            })?;
            forbidden.extend(format.reserved);
            if calls.tools.is_empty() {
                forbidden.extend(format.open);
            } else {
                entries = Some(add_calls(&mut builder, format, calls, cache)?);
            }
        }
        let is_free_text = constraint.is_none() && !spec.calls.as_ref().is_some_and(|calls| calls.required);
        let answer = add_answer(&mut builder, spec, entries.as_ref(), &forbidden, constraint);
        let (start, limit) = match &spec.thinking {
            Some(thinking) if thinking.state != ThinkingState::Off => {
                let call = entries.and_then(|entries| entries.in_thinking);
                let answer = if is_free_text { add_stray_close(&mut builder, &thinking.close, answer) } else { answer };
                let (start, limit) = add_thinking(&mut builder, thinking, budget, call, answer);
                (start, Some(limit))
            }
            _ => (answer, None),
        };
        Ok(builder.finish(start, limit))
    }
}

/// Models also write the closing marker of the thinking without the opening one, or twice. It is not content.
fn add_stray_close(builder: &mut NfaBuilder, close: &str, answer: NodeId) -> NodeId {
    let after_close = builder.add_line_breaks(answer);
    let close = builder.add_marker(close, after_close);
    let variant = builder.add(Node::Variant(close));
    builder.add(Node::Alternation(vec![variant, answer]))
}

/// `call` is the start of a tool call that interrupts the thinking.
fn add_thinking(
    builder: &mut NfaBuilder,
    thinking: &ThinkingSpec,
    budget: &ThinkingBudget,
    call: Option<NodeId>,
    answer: NodeId,
) -> (NodeId, ThinkingLimit) {
    let after_close = builder.add_line_breaks(answer);
    let close = builder.add_marker(&thinking.close, after_close);
    let exit = builder.add_spellings([close].into_iter().chain(call).collect());
    let after_text = builder.add_line_breaks(exit);
    let node = builder.add(Node::Text(Field::Reasoning, after_text));
    let after_message = builder.add_write(Field::Reasoning, &budget.message, close);
    let budget_exit = builder.add_literal(&budget.message, after_message);
    let limit = ThinkingLimit { node, close: after_close + 1..close + 1, max_tokens: budget.tokens, budget_exit };
    let after_open = builder.add_line_breaks(node);
    if thinking.state == ThinkingState::Open {
        return (after_open, limit);
    }
    let open = builder.add_marker(&thinking.open, after_open);
    let before_open = builder.add_line_breaks(open);
    (builder.add(Node::Alternation(vec![before_open, answer])), limit)
}

/// `forbidden` lists the text that an unconstrained answer must not contain.
fn add_answer(
    builder: &mut NfaBuilder,
    spec: &ReplySpec,
    calls: Option<&CallEntries>,
    forbidden: &[&str],
    constraint: Option<Arc<Grammar>>,
) -> NodeId {
    let tags =
        spec.thinking.as_ref().and_then(|thinking| ThinkingFormat::find_by_open_tag(&thinking.open)?.answer_tags);
    let mut branches = Vec::new();
    if let Some(calls) = calls {
        let whitespace = builder.add_pattern("~", calls.marked);
        branches.push(whitespace);
        if spec.calls.as_ref().is_some_and(|calls| calls.required) {
            if let Some(tags) = tags {
                let close = builder.add_markup(tags.close, calls.marked);
                branches.push(builder.add_markup(tags.open, close));
            }
            return builder.add(Node::Alternation(branches));
        }
        // A constraint may describe the same text as a call without its marker.
        if calls.bare_calls != BareCalls::Never && constraint.is_none() {
            let whitespace = builder.add_pattern("~", calls.bare);
            branches.push(builder.add(Node::Variant(whitespace)));
        }
    }

    let call_after_text = calls.filter(|calls| calls.in_thinking.is_some() && constraint.is_none()).map(|calls| {
        let bare = Some(calls.bare).filter(|_| calls.bare_calls == BareCalls::Anywhere);
        let call = builder.add_spellings([calls.marked].into_iter().chain(bare).collect());
        builder.add_line_breaks(call)
    });
    let mut after_content = Vec::from_iter(call_after_text);
    if let Some(tags) = tags {
        let end = builder.add_markup(tags.end, END);
        let after_close = builder.add(Node::Alternation([end].into_iter().chain(call_after_text).collect()));
        after_content.extend(tags.close.iter().map(|close| builder.add_marker(close, after_close)));
    }
    after_content.push(END);
    if constraint.is_none() {
        after_content.extend(forbidden.iter().map(|text| builder.add_forbidden(text)));
    }
    let next = builder.add(Node::Alternation(after_content));
    let content = builder.add(match constraint {
        Some(grammar) => {
            Node::Grammar(GrammarNode { field: Field::Content, grammar, syntax: None, next, terminator: "" })
        }
        None => Node::Text(Field::Content, next),
    });
    if let Some(tags) = tags {
        // The answer may be empty before a call, even under a constraint.
        let empty = calls.map(|calls| builder.add_markup(tags.close, calls.marked));
        let after_open = builder.add(Node::Alternation([content].into_iter().chain(empty).collect()));
        branches.extend(tags.open.iter().map(|open| builder.add_marker(open, after_open)));
    }
    branches.push(builder.add_exact_markup(spec.thinking.as_ref().map_or("", |thinking| &thinking.answer), content));
    builder.add(Node::Alternation(branches))
}
