//! Renders chat messages with the model's Jinja template, and determines the spec of the reply.

mod call_probe;
mod capabilities;
mod conversation;
mod coverage;
mod error;
mod image_parts;
mod jinja;
mod json_spacing;
mod limits;
mod markers;
mod message_encoding;
mod messages;
mod options;
mod probe;
mod prompt_text;
mod renderer;
mod role_order;
mod special_token_escape;
mod template;
mod template_input;
mod thinking;
mod tojson;
mod tool_definitions;
mod tool_history;
mod tracer;

pub use capabilities::ProbedCapabilities;
pub use conversation::{Chat, FormattedChat};
pub use error::ChatError;
pub use image_parts::insert_image_parts;
pub use markers::{IMAGE_MARKER, Markers, is_marker_name};
pub use messages::list_image_urls;
pub use options::ChatOptions;
pub use prompt_text::PromptText;
pub use template::{BuiltinFormats, ChatTemplate, is_jinja};
pub use thinking::{detect_thinking, find_thinking_tags, resolve_thinking};
