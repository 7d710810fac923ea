//! A reply's parts: thinking, then an answer or tool calls, in the model family's own markup.
//!
//! The format tables describe that markup as data, and `compile` turns a request's `ReplySpec` into an NFA. One
//! `pike_vm` runs it, both to constrain generation and to split the text into `fields`.

mod call_format;
mod call_formats;
mod compile;
mod compile_calls;
mod fields;
mod json_nesting;
mod markup;
mod mask_cache;
mod masks;
mod matcher;
mod nfa;
mod nfa_builder;
mod nfa_cache;
mod parameters;
mod pike_vm;
mod single_line;
mod single_line_matcher;
mod spec;
mod thinking_formats;
mod transcoder;
mod transcoding_matcher;
mod value_matcher;
mod value_syntax;

pub use call_format::CallFormat;
pub use call_formats::{CALL_FORMATS, GENERIC_CALL_FORMAT};
pub use fields::{CallDelta, Delta, ReplyFields, ToolCall};
pub use json_nesting::JsonNesting;
pub use matcher::{ContentSpan, ReplyMatcher};
pub use nfa::ReplyNfa;
pub use nfa_cache::NfaCache;
pub use single_line::SingleLineLayout;
pub use single_line_matcher::SingleLineMatcher;
pub use spec::{ReplySpec, ThinkingBudget, ThinkingSpec, ThinkingState, Tool, ToolCallSpec};
pub use thinking_formats::{THINKING_FORMATS, ThinkingFormat};
