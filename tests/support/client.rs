//! Drives a sampling context as a host does, and sums each request's deltas.

use std::cell::Cell;
use std::collections::BTreeMap;

use serde_json::{Value, json};
use tramline::engine::{
    Event, FinishReason, OutputDelta, RequestId, SamplingContext, TokenProbabilities, parse_options,
};
use tramline::error::SerializedError;
use tramline::extraction::TokenScore;
use tramline::reply::ToolCall;

/// The outcome of a request. A command other than a completion sets only `values`.
#[derive(Debug, Clone, Default)]
pub struct Completion {
    pub text: String,
    pub content: String,
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
    pub probabilities: Vec<TokenProbabilities>,
    pub token_scores: Vec<TokenScore>,
    pub finish_reason: Option<FinishReason>,
    pub complete: bool,
    pub json: bool,
    pub stop_string: Option<String>,
    pub usage: tramline::engine::Usage,
    pub values: Vec<f32>,
    finished_call_count: usize,
}

impl Completion {
    fn append(&mut self, OutputDelta { text, parts, probabilities, token_scores }: OutputDelta) {
        self.text += &text;
        self.content += &parts.content;
        self.reasoning += &parts.reasoning;
        for delta in parts.calls {
            match self.calls.get_mut(delta.index) {
                Some(call) => call.arguments += &delta.call.arguments,
                None => self.calls.push(delta.call),
            }
        }
        self.finished_call_count = parts.finished_call_count;
        self.probabilities.extend(probabilities);
        self.token_scores.extend(token_scores);
    }
}

pub type RequestResult = Result<Completion, SerializedError>;

thread_local! {
    static LAST_ID: Cell<RequestId> = const { Cell::new(0) };
}

/// The id that the next submission on this thread gets.
pub fn peek_next_id() -> RequestId {
    LAST_ID.get() + 1
}

/// A completion command, which is greedy unless `request` has `sampling`.
pub fn create_completion_command(request: &Value) -> Value {
    let mut fields = json!({ "stream": true, "sampling": { "temperature": 0 } });
    fields.as_object_mut().unwrap().extend(request.as_object().unwrap().clone());
    json!({ "complete": fields })
}

pub struct Client<'a> {
    pub context: &'a mut SamplingContext,
    outputs: BTreeMap<RequestId, Completion>,
    results: BTreeMap<RequestId, RequestResult>,
}

impl<'a> Client<'a> {
    pub fn new(context: &'a mut SamplingContext) -> Self {
        Self { context, outputs: BTreeMap::new(), results: BTreeMap::new() }
    }

    pub fn submit(&mut self, command: Value) -> RequestId {
        let id = peek_next_id();
        LAST_ID.set(id);
        let submission = parse_options(&json!({ "command": command, "is_tracked": true }).to_string()).unwrap();
        match self.context.queue().submit(id, submission) {
            Ok(()) => drop(self.outputs.insert(id, Completion::default())),
            Err(error) => drop(self.results.insert(id, Err(error.into()))),
        }
        id
    }

    pub fn submit_completion(&mut self, request: Value) -> RequestId {
        self.submit(create_completion_command(&request))
    }

    /// The text so far of a request that has not ended.
    pub fn get_text(&self, id: RequestId) -> Option<&str> {
        self.outputs.get(&id).map(|output| output.text.as_str())
    }

    /// Returns whether work remains in progress.
    pub fn step(&mut self) -> bool {
        let is_busy = self.context.step();
        self.dispatch_events();
        is_busy
    }

    pub fn dispatch_events(&mut self) {
        let queue = self.context.queue().clone();
        for event in std::iter::repeat_with(|| queue.take_events()).take_while(|events| !events.is_empty()).flatten() {
            let (id, result) = match event {
                Event::StatusChanged => continue,
                Event::Delta { id, delta } => {
                    self.outputs.get_mut(&id).expect("no delta follows the last event").append(delta);
                    continue;
                }
                Event::Finish { id, finish, usage } => (id, Ok(Some((finish, usage)))),
                Event::Done { id, values } => {
                    self.outputs.get_mut(&id).expect("a request ends once").values = values;
                    (id, Ok(None))
                }
                Event::Error { id, error } => (id, Err(error)),
            };
            let mut output = self.outputs.remove(&id).expect("a request ends once");
            output.calls.truncate(output.finished_call_count);
            if let Ok(Some((finish, usage))) = &result {
                (output.finish_reason, output.complete, output.json) =
                    (Some(finish.reason), finish.is_complete, finish.is_json);
                (output.stop_string, output.usage) = (finish.stop_string.clone(), *usage);
            }
            self.results.insert(id, result.map(|_| output));
        }
    }

    pub fn take_result(&mut self, id: RequestId) -> Option<RequestResult> {
        self.results.remove(&id)
    }

    pub fn wait_for(&mut self, id: RequestId) -> RequestResult {
        while !self.results.contains_key(&id) {
            self.step();
        }
        self.results.remove(&id).unwrap()
    }

    pub fn wait_until_generating(&mut self, id: RequestId) {
        while self.get_text(id).expect("the request is running").is_empty() {
            self.step();
        }
    }
}

/// Submits the commands together, and runs until the context is idle.
pub fn run_all(context: &mut SamplingContext, commands: Vec<Value>) -> Vec<RequestResult> {
    let mut client = Client::new(context);
    let ids: Vec<_> = commands.into_iter().map(|command| client.submit(command)).collect();
    let results = ids.into_iter().map(|id| client.wait_for(id)).collect();
    while client.step() {}
    results
}

pub fn run_command(context: &mut SamplingContext, command: Value) -> RequestResult {
    run_all(context, vec![command]).remove(0)
}

pub fn try_complete_all(context: &mut SamplingContext, requests: &[Value]) -> Vec<RequestResult> {
    run_all(context, requests.iter().map(create_completion_command).collect())
}

pub fn try_complete(context: &mut SamplingContext, request: Value) -> RequestResult {
    try_complete_all(context, &[request]).remove(0)
}

pub fn complete(context: &mut SamplingContext, request: Value) -> Completion {
    try_complete(context, request).unwrap()
}
