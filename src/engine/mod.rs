//! The sampling context: a request queue, an input processor, a scheduler and an output processor, run in short steps.

mod backtracking;
mod batch;
mod bench;
mod chat_parser;
mod chat_templates;
mod command;
mod constraints;
mod context;
mod context_limit;
mod detokenizer;
mod draft_lengths;
mod error;
mod events;
mod forced_ending;
mod forced_suffix;
mod generation;
mod image_processor;
mod input_processor;
mod loop_detector;
mod output;
mod pooling;
mod prompt;
mod prompt_chunks;
mod prompt_images;
mod request;
mod request_queue;
mod scheduler;
mod scoring;
mod sequence_group;
mod session;
mod session_source;
mod task;

pub use chat_parser::ChatPrompt;
pub use chat_templates::{ChatFormat, TemplateSupport};
pub use command::{Command, CompletionRequest, StateFiles, Submission, parse_options};
pub use context::{SamplingContext, Settings};
pub use context_limit::ContextLimit;
pub use error::EngineError;
pub use events::{
    Event, Finish, FinishReason, OutputDelta, QueueStatus, RequestId, RequestStatus, TokenProbabilities, Usage,
};
pub use prompt::{Prompt, PromptBuilder};
pub use prompt_chunks::PromptChunk;
pub use prompt_images::{TokenizeRequest, TokenizedText};
pub use request_queue::RequestQueue;
