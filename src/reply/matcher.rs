//! An NFA as a `Matcher`, which also splits the text into the reply's fields.

use std::ops::Range;
use std::sync::Arc;

use super::nfa::{END, Field, GrammarNode, Node, ReplyNfa, Symbol, VARIANT_DISTANCE};
use super::pike_vm::{Event, PikeVm, Thread};
use super::single_line::SingleLineCursor;
use super::value_matcher::ValueMatcher;
use super::{Delta, JsonNesting, ReplyFields};
use crate::cancellation::is_cancelled;
use crate::grammar::{ByteCursor, GrammarError, Matcher};
use crate::vocab::{Token, TokenSet, Utf8State};

/// Bounds the search for a suffix, each step of which is one symbol or the rest of a value.
const MAX_SUFFIX_STEPS: usize = 1 << 16;

/// The state after a token.
#[derive(Clone, Copy)]
struct Boundary {
    frame_count: usize,
    thinking_token_count: usize,
    utf8: Utf8State,
}

/// Where the answer is in the text of a reply, as byte offsets.
pub struct ContentSpan {
    /// The text that is content in every remaining parse.
    pub certain: Range<usize>,
    /// The text that is content in some parse.
    pub possible: Range<usize>,
}

#[derive(Clone)]
pub struct ReplyMatcher {
    vm: PikeVm,
    /// One for the start, and one for each token.
    boundaries: Vec<Boundary>,
    /// The last trace that was applied to the fields.
    applied_trace: usize,
    /// Whether the answer is JSON under a `SingleLineLayout`, so that drafts omit its line breaks.
    pub is_single_line: bool,
}

impl ReplyMatcher {
    pub fn new(nfa: Arc<ReplyNfa>) -> Result<Self, GrammarError> {
        let mut matcher =
            Self { vm: PikeVm::new(nfa)?, boundaries: Vec::new(), applied_trace: 0, is_single_line: false };
        matcher.push_boundary(0, Utf8State::Boundary)?;
        Ok(matcher)
    }

    /// The threads that still count. At the end of the text that is one, and an unfinished marker is read as text.
    fn get_live_threads(&self, is_final: bool) -> &[Thread] {
        let threads = &self.vm.get_frame().threads;
        let find_last =
            |is_match: fn(&Node) -> bool| threads.iter().rposition(|thread| is_match(&self.vm.nfa.nodes[thread.node]));
        let index =
            find_last(|node| matches!(node, Node::End)).or_else(|| find_last(|node| matches!(node, Node::Text(..))));
        if is_final { &threads[index.unwrap_or(threads.len() - 1)..][..1] } else { threads }
    }

    /// Moves the text that all parses agree on into `fields`, except its last `withheld_bytes` bytes.
    /// The matcher must not be rolled back over that text afterwards.
    pub fn update_fields(&mut self, fields: &mut ReplyFields, withheld_bytes: usize, is_final: bool) -> Delta {
        let (text_length, traces) = (self.vm.get_frame().offset, &self.vm.traces);
        let find_common_ancestor = |mut a: usize, mut b: usize| {
            while a != b {
                (a, b) = (a.min(b), traces[a.max(b)].parent);
            }
            a
        };
        let last_traces = self.get_live_threads(is_final).iter().map(|thread| thread.captures.trace);
        let path = std::iter::successors(last_traces.reduce(find_common_ancestor), |&trace| Some(traces[trace].parent));
        let new_traces: Vec<_> = path.take_while(|&trace| trace > self.applied_trace).collect();
        for trace in
            new_traces.into_iter().rev().take_while(|&trace| traces[trace].offset + withheld_bytes <= text_length)
        {
            match traces[trace].event {
                Event::Byte(field, byte) => fields.push_byte(field, byte),
                Event::Action { node, .. } => {
                    let Node::Action(action, _) = &self.vm.nfa.nodes[node] else { continue };
                    fields.apply_action(action);
                }
            }
            self.applied_trace = trace;
        }
        fields.take_delta(is_final)
    }

    pub fn get_content_span(&self, is_final: bool) -> ContentSpan {
        let spans = || {
            self.get_live_threads(is_final)
                .iter()
                .map(|thread| thread.captures.content_start..thread.captures.content_end)
        };
        let certain = spans().reduce(|a, b| a.start.max(b.start)..a.end.min(b.end));
        let possible = spans().filter(|span| !span.is_empty()).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        ContentSpan {
            certain: certain.filter(|span| !span.is_empty()).unwrap_or_default(),
            possible: possible.unwrap_or_default(),
        }
    }

    /// The nesting of the answer now and after each of `draft_tokens`, or `None` outside the answer.
    pub fn list_nestings(&mut self, draft_tokens: &[Token]) -> Result<Vec<Option<JsonNesting>>, GrammarError> {
        let mut nestings = vec![self.get_answer_nesting()];
        for &token in draft_tokens {
            if !self.consume_token(token)? {
                break;
            }
            nestings.push(self.get_answer_nesting());
        }
        self.rollback(nestings.len() - 1)?;
        Ok(nestings)
    }

    fn get_answer_nesting(&self) -> Option<JsonNesting> {
        let thread = self.vm.get_frame().threads.iter().find(|thread| self.is_in_constrained_answer(thread))?;
        Some(thread.position?.nesting)
    }

    fn is_in_constrained_answer(&self, thread: &Thread) -> bool {
        matches!(self.vm.nfa.nodes[thread.node], Node::Grammar(GrammarNode { field: Field::Content, .. }))
    }

    fn find_thinking_thread(&self) -> Option<Thread> {
        let node = self.vm.nfa.limit.as_ref()?.node;
        self.vm.get_frame().threads.iter().find(|thread| thread.node == node).copied()
    }

    /// Also closes the thinking if its budget is used up, though not within a character.
    fn push_boundary(&mut self, thinking_token_count: usize, utf8: Utf8State) -> Result<(), GrammarError> {
        let nfa = self.vm.nfa.clone();
        let limit =
            nfa.limit.as_ref().filter(|limit| thinking_token_count >= limit.max_tokens && utf8 == Utf8State::Boundary);
        if let Some((limit, thread)) = limit.zip(self.find_thinking_thread()) {
            let is_within_close = |thread: &Thread| (limit.close.start..limit.close.end - 1).contains(&thread.node);
            match Vec::from_iter(self.vm.get_frame().threads.iter().copied().filter(is_within_close)) {
                closing if closing.is_empty() => self.vm.jump_to(limit.budget_exit, thread.captures)?,
                closing => self.vm.push_threads(closing),
            }
        }
        self.boundaries.push(Boundary { frame_count: self.vm.get_frame_count(), thinking_token_count, utf8 });
        Ok(())
    }

    fn search_suffix(&mut self) -> Option<Vec<u8>> {
        let (nfa, mut suffix) = (self.vm.nfa.clone(), Vec::new());
        for _ in 0..MAX_SUFFIX_STEPS {
            let threads =
                self.vm.get_frame().threads.iter().filter(|thread| !matches!(nfa.nodes[thread.node], Node::Text(..)));
            let mut threads = Vec::from_iter(threads.copied());
            // The thinking budget could interrupt a call that has begun there, but not the closing marker.
            if let Some(limit) = nfa.limit.as_ref().filter(|_| self.find_thinking_thread().is_some()) {
                threads.retain(|thread| limit.close.contains(&thread.node));
            }
            threads.sort_by_key(|thread| {
                nfa.distances[thread.node].saturating_add(thread.captures.variant_count * VARIANT_DISTANCE)
            });
            let mut get_symbols = |thread: Thread| match (&nfa.nodes[thread.node], thread.position) {
                (&Node::Symbol(symbol, _), _) => Some(vec![symbol]),
                (&Node::Class(class, _), _) => Some(vec![Symbol::Byte(class.get_bytes()[0])]),
                // A complete value has threads after its node.
                (_, Some(position)) => {
                    let bytes = self.vm.get_matcher(position).ok()?.find_completion_suffix()?;
                    (!bytes.is_empty()).then(|| bytes.into_iter().map(Symbol::Byte).collect())
                }
                _ => Some(Vec::new()),
            };
            let (thread, symbols) = threads.into_iter().find_map(|thread| Some((thread, get_symbols(thread)?)))?;
            // Free text would start its closing marker again after each symbol.
            self.vm.push_threads(vec![thread]);
            if symbols.is_empty() {
                return Some(suffix);
            }
            for symbol in symbols {
                if is_cancelled() {
                    return None;
                }
                self.vm.push_symbol(symbol).ok()?.then_some(())?;
                match symbol {
                    Symbol::Byte(byte) => suffix.push(byte),
                    Symbol::Control(token) => suffix.extend(nfa.vocabulary.trie().token(token)),
                }
            }
        }
        None
    }
}

impl Matcher for ReplyMatcher {
    fn compute_mask(&mut self) -> Result<Arc<TokenSet>, GrammarError> {
        self.vm.compute_mask()
    }

    /// An end token is also allowed within the thinking, where it forces the closing marker.
    fn consume_token(&mut self, token: Token) -> Result<bool, GrammarError> {
        let (nfa, previous) = (self.vm.nfa.clone(), self.boundaries[self.boundaries.len() - 1]);
        let thinking = nfa.limit.as_ref().zip(self.find_thinking_thread());
        let is_accepted = match (nfa.vocabulary.is_eos(token), thinking) {
            (true, Some((limit, thread))) => self.vm.jump_to(limit.close.end - 1, thread.captures).map(|()| true)?,
            (true, None) => self.vm.allows_end(),
            (false, _) => self.vm.push_token(token)?,
        };
        if is_accepted {
            let utf8 = nfa.vocabulary.get_utf8_state_after(previous.utf8, token).unwrap_or(Utf8State::Boundary);
            self.push_boundary(previous.thinking_token_count + usize::from(thinking.is_some()), utf8)?;
        }
        Ok(is_accepted)
    }

    fn rollback(&mut self, count: usize) -> Result<(), GrammarError> {
        self.boundaries.truncate(self.boundaries.len().saturating_sub(count).max(1));
        self.vm.truncate_frames(self.boundaries[self.boundaries.len() - 1].frame_count);
        Ok(())
    }

    fn is_complete(&mut self) -> Result<bool, GrammarError> {
        Ok(self.vm.get_frame().threads.iter().any(|thread| thread.node == END))
    }

    fn find_completion_suffix(&mut self) -> Option<Vec<u8>> {
        let frame_count = self.vm.get_frame_count();
        let suffix = self.search_suffix();
        self.vm.truncate_frames(frame_count);
        suffix
    }

    /// The cursor follows only canonical spellings, so that drafts see markup as forced.
    fn with_byte_cursor(&mut self, visit: &mut dyn FnMut(&mut dyn ByteCursor)) -> Result<(), GrammarError> {
        let (threads, min_count) = (&self.vm.get_frame().threads, get_min_variant_count(&self.vm));
        let mut canonical = threads.iter().filter(|thread| thread.captures.variant_count == min_count);
        // A grammar's own cursor is much faster.
        if let (Some(thread @ &Thread { position: Some(position), .. }), None) = (canonical.next(), canonical.next()) {
            let hides_line_breaks = self.is_single_line && self.is_in_constrained_answer(thread);
            return self.vm.get_matcher(position)?.with_byte_cursor(&mut |cursor| {
                if hides_line_breaks { visit(&mut SingleLineCursor(cursor)) } else { visit(cursor) }
            });
        }
        let frame_count = self.vm.get_frame_count();
        visit(&mut self.vm);
        self.vm.truncate_frames(frame_count);
        Ok(())
    }

    fn may_reach_dead_end(&mut self) -> bool {
        let positions = Vec::from_iter(self.vm.get_frame().threads.iter().filter_map(|thread| thread.position));
        positions.into_iter().any(|position| self.vm.get_matcher(position).is_ok_and(ValueMatcher::may_reach_dead_end))
    }

    fn fork(&self) -> Box<dyn Matcher> {
        Box::new(self.clone())
    }
}

fn get_min_variant_count(vm: &PikeVm) -> usize {
    vm.get_frame().threads.iter().map(|thread| thread.captures.variant_count).min().unwrap_or(0)
}

impl ByteCursor for PikeVm {
    fn push(&mut self, byte: u8) -> bool {
        let frame = self.compute_next_frame(Symbol::Byte(byte), get_min_variant_count(self));
        self.try_push_frame(frame.unwrap_or_default())
    }

    fn pop(&mut self, count: usize) {
        self.truncate_frames(self.get_frame_count() - count);
    }
}
