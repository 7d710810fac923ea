//! The context size, as error messages report it.

use std::fmt;

use crate::backend::BackendCapabilities;

#[derive(Debug, Clone, Copy)]
pub struct ContextLimit {
    pub size: usize,
    /// Whether a higher `n_ctx` would raise `size`.
    can_grow: bool,
}

impl ContextLimit {
    pub fn new(capabilities: &BackendCapabilities) -> Self {
        let size = capabilities.context_size;
        Self { size, can_grow: size != capabilities.training_context_size }
    }
}

/// The limit and the remedy, to end a message.
impl fmt::Display for ContextLimit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let remedy = match self.can_grow {
            true => "shorten the prompt or raise n_ctx",
            false => "that is the model's trained length, so shorten or split the prompt, or use another model",
        };
        write!(formatter, "the context size is {}, output included; {remedy}", self.size)
    }
}
