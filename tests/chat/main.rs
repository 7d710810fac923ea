//! Chat templates, the adaptation of conversations to them, and the tokenization of prompts.

mod chat_parser;
mod conversations;
mod corpus;
mod coverage;
mod images;
mod jinja;
mod markers;
mod rendering;
#[path = "../support/mod.rs"]
mod support;
#[cfg(feature = "llama")]
mod tokenization;
