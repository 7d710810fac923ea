//! Runs an NFA one symbol at a time, with a thread for each parse of the text, in order of priority.

use std::sync::Arc;

use super::json_nesting::JsonNesting;
use super::nfa::{Action, END, Field, GrammarNode, Node, NodeId, ReplyNfa, Symbol};
use super::value_matcher::ValueMatcher;
use crate::grammar::GrammarError;
use crate::vocab::Token;

/// A thread's position within a grammar node.
#[derive(Clone, Copy, Default)]
pub struct GrammarPosition {
    matcher_index: usize,
    /// The matcher's length. The matcher may be ahead, and is truncated on use.
    length: usize,
    /// The bytes still to come of a token that the matcher took whole.
    pending_byte_count: usize,
    pub nesting: JsonNesting,
}

/// What a thread has matched.
#[derive(Clone, Copy, Default)]
pub struct Captures {
    /// Its last trace.
    pub trace: usize,
    /// The trace of the current call's last tagged argument, or 0.
    pub last_argument: usize,
    /// How many `Variant` nodes it passed.
    pub variant_count: usize,
    /// The offsets of its content in the text. They are equal if it has none.
    pub content_start: usize,
    pub content_end: usize,
    /// Whether it has reasoning, and no content but whitespace after that.
    pub lacks_answer: bool,
}

#[derive(Clone, Copy)]
pub struct Thread {
    pub node: NodeId,
    pub captures: Captures,
    pub position: Option<GrammarPosition>,
}

#[derive(Clone, Copy)]
pub enum Event {
    Byte(Field, u8),
    /// The action at `node`, with the thread's `last_argument` before it.
    Action {
        node: NodeId,
        last_argument: usize,
    },
}

/// An event of some thread. Threads share the traces of their common history.
#[derive(Clone, Copy)]
pub struct Trace {
    pub parent: usize,
    pub event: Event,
    /// The length of the text up to this event.
    pub offset: usize,
}

/// The state after one symbol.
#[derive(Clone, Default)]
pub struct Frame {
    pub threads: Vec<Thread>,
    pub offset: usize,
    pub is_committed: bool,
    trace_count: usize,
    matcher_count: usize,
}

#[derive(Clone)]
pub struct PikeVm {
    pub nfa: Arc<ReplyNfa>,
    pub traces: Vec<Trace>,
    frames: Vec<Frame>,
    matchers: Vec<ValueMatcher>,
}

impl PikeVm {
    pub fn new(nfa: Arc<ReplyNfa>) -> Result<Self, GrammarError> {
        let root = Trace { parent: 0, event: Event::Action { node: END, last_argument: 0 }, offset: 0 };
        let mut vm = Self { nfa, traces: vec![root], frames: vec![Frame::default()], matchers: Vec::new() };
        vm.jump_to(vm.nfa.start, Captures::default())?;
        Ok(vm)
    }

    pub fn get_frame(&self) -> &Frame {
        &self.frames[self.frames.len() - 1]
    }

    /// Whether an end token may end the reply. Thinking must be followed by an answer, if free text can follow it.
    pub fn allows_end(&self) -> bool {
        let threads = &self.get_frame().threads;
        let is_in_text = || threads.iter().any(|thread| matches!(self.nfa.nodes[thread.node], Node::Text(..)));
        threads.iter().any(|thread| thread.node == END && !(thread.captures.lacks_answer && is_in_text()))
    }

    pub fn get_frame_count(&self) -> usize {
        self.frames.len()
    }

    pub fn truncate_frames(&mut self, frame_count: usize) {
        self.frames.truncate(frame_count);
        self.traces.truncate(self.get_frame().trace_count);
        self.matchers.truncate(self.get_frame().matcher_count);
    }

    pub fn get_matcher(&mut self, position: GrammarPosition) -> Result<&mut ValueMatcher, GrammarError> {
        let matcher = &mut self.matchers[position.matcher_index];
        matcher.truncate(position.length)?;
        Ok(matcher)
    }

    /// The `BeginArgument` nodes that a thread has passed in its current call, the latest first.
    pub fn iter_arguments(&self, mut trace: usize) -> impl Iterator<Item = NodeId> {
        std::iter::from_fn(move || match self.traces[trace].event {
            Event::Action { node, last_argument } if trace != 0 => {
                trace = last_argument;
                Some(node)
            }
            _ => None,
        })
    }

    /// Adds a frame with only these threads.
    pub fn push_threads(&mut self, threads: Vec<Thread>) {
        self.push_frame(Frame { threads, offset: self.get_frame().offset, ..Frame::default() });
    }

    /// Adds a frame with only the threads that start at `node`.
    pub fn jump_to(&mut self, node: NodeId, captures: Captures) -> Result<(), GrammarError> {
        let mut frame = Frame { offset: self.get_frame().offset, ..Frame::default() };
        self.add_epsilon_closure(&self.nfa.clone(), &mut frame, node, captures)?;
        self.push_frame(frame);
        Ok(())
    }

    /// Takes a token, or returns false and changes nothing.
    pub fn push_token(&mut self, token: Token) -> Result<bool, GrammarError> {
        let (nfa, frame_count) = (self.nfa.clone(), self.get_frame_count());
        if nfa.vocabulary.get_control_name(token).is_some() {
            return self.push_symbol(Symbol::Control(token));
        }
        // A grammar may name a token, and is faster on whole ones. Only a token that exits it is taken by bytes.
        let (text, mut threads) = (nfa.vocabulary.get_text(token), self.get_frame().threads.clone());
        for position in threads.iter_mut().filter_map(|thread| thread.position.as_mut()) {
            if let Some(next) = self.consume_directly(*position, token)? {
                *position = GrammarPosition { pending_byte_count: text.len(), ..next };
            }
        }
        self.push_threads(threads);
        for &byte in text {
            let result = self.push_symbol(Symbol::Byte(byte));
            if result != Ok(true) {
                self.truncate_frames(frame_count);
                return result;
            }
        }
        Ok(true)
    }

    /// Takes a symbol, or returns false and changes nothing.
    pub fn push_symbol(&mut self, symbol: Symbol) -> Result<bool, GrammarError> {
        let frame = self.compute_next_frame(symbol, usize::MAX)?;
        Ok(self.try_push_frame(frame))
    }

    /// Returns false and discards `frame` if it has no threads.
    pub fn try_push_frame(&mut self, frame: Frame) -> bool {
        let is_alive = !frame.threads.is_empty();
        if is_alive {
            self.push_frame(frame)
        } else {
            self.truncate_frames(self.get_frame_count())
        }
        is_alive
    }

    /// Advances the threads whose `variant_count` is at most `max_variant_count`.
    pub fn compute_next_frame(&mut self, symbol: Symbol, max_variant_count: usize) -> Result<Frame, GrammarError> {
        let nfa = self.nfa.clone();
        let length = if let Symbol::Control(token) = symbol { nfa.vocabulary.get_piece(token).len() } else { 1 };
        let mut frame = Frame { offset: self.get_frame().offset + length, ..Frame::default() };
        for index in 0..self.get_frame().threads.len() {
            let Thread { node, mut captures, position } = self.get_frame().threads[index];
            match (&nfa.nodes[node], symbol, position) {
                _ if frame.is_committed || captures.variant_count > max_variant_count => {}
                (&Node::Symbol(expected, next), ..) if expected == symbol => {
                    self.add_epsilon_closure(&nfa, &mut frame, next, captures)?
                }
                (&Node::Class(class, next), Symbol::Byte(byte), _) if class.get_bytes().contains(&byte) => {
                    self.add_epsilon_closure(&nfa, &mut frame, next, captures)?
                }
                (&Node::Text(field, _), Symbol::Byte(byte), _) => {
                    self.record_byte(&frame, &mut captures, field, byte);
                    self.add_epsilon_closure(&nfa, &mut frame, node, captures)?;
                }
                (Node::Grammar(grammar), _, Some(position)) => {
                    if let Some(position) =
                        self.advance_value(&frame, &mut captures, grammar.field, position, symbol)?
                    {
                        self.add_value_thread(&nfa, &mut frame, (node, grammar), captures, position)?;
                    }
                }
                _ => {}
            }
        }
        Ok(frame)
    }

    fn push_frame(&mut self, frame: Frame) {
        self.frames.push(Frame { trace_count: self.traces.len(), matcher_count: self.matchers.len(), ..frame });
    }

    fn record_event(&mut self, frame: &Frame, captures: &mut Captures, event: Event) {
        self.traces.push(Trace { parent: captures.trace, event, offset: frame.offset });
        captures.trace = self.traces.len() - 1;
    }

    fn record_byte(&mut self, frame: &Frame, captures: &mut Captures, field: Field, byte: u8) {
        self.record_event(frame, captures, Event::Byte(field, byte));
        if !byte.is_ascii_whitespace() {
            captures.lacks_answer = field == Field::Reasoning;
        }
        if field == Field::Content {
            if captures.content_start == captures.content_end {
                captures.content_start = frame.offset - 1;
            }
            captures.content_end = frame.offset;
        }
    }

    /// Gives `None` if the matcher rejects the token or transcodes.
    fn consume_directly(
        &mut self,
        position: GrammarPosition,
        token: Token,
    ) -> Result<Option<GrammarPosition>, GrammarError> {
        let ValueMatcher::Direct { matcher, length } = self.get_matcher(position)? else { return Ok(None) };
        let is_accepted = matcher.consume_token(token)?;
        *length += usize::from(is_accepted);
        Ok(is_accepted.then_some(GrammarPosition { length: *length, ..position }))
    }

    fn advance_value(
        &mut self,
        frame: &Frame,
        captures: &mut Captures,
        field: Field,
        mut position: GrammarPosition,
        symbol: Symbol,
    ) -> Result<Option<GrammarPosition>, GrammarError> {
        if let ValueMatcher::Transcoding(matcher) = self.get_matcher(position)? {
            let is_accepted = match symbol {
                Symbol::Byte(byte) => matcher.consume_bytes(&[byte])?,
                Symbol::Control(token) => matcher.consume_control(token)?,
            };
            let (length, json) = (matcher.get_input_length(), matcher.get_json_after(position.length).to_vec());
            json.into_iter().for_each(|byte| self.record_byte(frame, captures, field, byte));
            return Ok(is_accepted.then_some(GrammarPosition { length, ..position }));
        }
        let byte = match symbol {
            Symbol::Control(token) => return self.consume_directly(position, token),
            Symbol::Byte(byte) => byte,
        };
        position.nesting = position.nesting.step(byte);
        let next = match (position.pending_byte_count, self.nfa.vocabulary.trie().token_id_at_bytes(&[byte])) {
            (count @ 1.., _) => Some(GrammarPosition { pending_byte_count: count - 1, ..position }),
            (0, Some(token)) => self.consume_directly(position, token)?,
            (0, None) => None,
        };
        Ok(next.inspect(|_| self.record_byte(frame, captures, field, byte)))
    }

    /// Adds a thread within a grammar node, and those after the node if the value may end here.
    fn add_value_thread(
        &mut self,
        nfa: &ReplyNfa,
        frame: &mut Frame,
        (node, grammar): (NodeId, &GrammarNode),
        captures: Captures,
        position: GrammarPosition,
    ) -> Result<(), GrammarError> {
        let thread = Thread { node, captures, position: Some(position) };
        // As after free text, markup has priority over the same bytes within a raw string.
        let prefers_exit = grammar.syntax.is_some();
        frame.threads.extend((!prefers_exit).then_some(thread));
        let may_end = position.pending_byte_count == 0 && (!grammar.grammar.is_json() || position.nesting.is_closed());
        if may_end && self.get_matcher(position)?.is_complete()? {
            self.add_epsilon_closure(nfa, frame, grammar.next, captures)?;
        }
        frame.threads.extend(prefers_exit.then_some(thread));
        Ok(())
    }

    /// Adds the threads that are reachable from `node` without a symbol.
    fn add_epsilon_closure(
        &mut self,
        nfa: &ReplyNfa,
        frame: &mut Frame,
        node: NodeId,
        mut captures: Captures,
    ) -> Result<(), GrammarError> {
        let is_duplicate = |frame: &Frame| {
            let is_at_start = |thread: &Thread| thread.position.is_none_or(|position| position.length == 0);
            frame.threads.iter().any(|thread| thread.node == node && is_at_start(thread))
        };
        match nfa.nodes[node] {
            _ if frame.is_committed => {}
            Node::End | Node::Symbol(..) | Node::Class(..) | Node::Text(..) | Node::Grammar(_)
                if is_duplicate(frame) => {}
            Node::End | Node::Symbol(..) | Node::Class(..) => {
                frame.threads.push(Thread { node, captures, position: None })
            }
            Node::Alternation(ref branches) => {
                branches.iter().try_for_each(|&branch| self.add_epsilon_closure(nfa, frame, branch, captures))?
            }
            Node::Variant(next) => {
                captures.variant_count += 1;
                self.add_epsilon_closure(nfa, frame, next, captures)?;
            }
            Node::Commit(next) => {
                frame.threads.clear();
                self.add_epsilon_closure(nfa, frame, next, captures)?;
                frame.is_committed = true;
            }
            Node::Action(ref action, next) => {
                let event = Event::Action { node, last_argument: captures.last_argument };
                self.record_event(frame, &mut captures, event);
                match action {
                    Action::BeginArgument { .. } => captures.last_argument = captures.trace,
                    Action::EndCall => captures.last_argument = 0,
                    _ => {}
                }
                self.add_epsilon_closure(nfa, frame, next, captures)?;
            }
            Node::Text(_, next) => {
                self.add_epsilon_closure(nfa, frame, next, captures)?;
                frame.threads.push(Thread { node, captures, position: None });
            }
            Node::Grammar(ref grammar) => {
                self.matchers.push(ValueMatcher::new(grammar, &nfa.vocabulary)?);
                let position = GrammarPosition { matcher_index: self.matchers.len() - 1, ..Default::default() };
                self.add_value_thread(nfa, frame, (node, grammar), captures, position)?;
            }
            Node::ArgumentLoop { key_count, required_count, before_key, end } => {
                let arguments = Vec::from_iter(self.iter_arguments(captures.last_argument));
                if arguments.len() < key_count {
                    self.add_epsilon_closure(nfa, frame, before_key, captures)?;
                }
                if arguments.into_iter().filter(|&action| nfa.is_required_key(action)).count() == required_count {
                    self.add_epsilon_closure(nfa, frame, end, captures)?;
                }
            }
            Node::Keys(ref keys) => {
                let arguments = Vec::from_iter(self.iter_arguments(captures.last_argument));
                for key in keys.iter().filter(|key| !arguments.contains(&key.action)) {
                    self.add_epsilon_closure(nfa, frame, key.start, captures)?;
                    // Drafts follow the declared order, in which a required key cannot be skipped.
                    captures.variant_count += usize::from(nfa.is_required_key(key.action));
                }
            }
        }
        Ok(())
    }
}
