//! What a chat prompt tells the model about its constraint.

use serde::{Deserialize, Serialize};

use super::ConstraintOptions;
use super::constraint::Source;
use super::schema::describe_schema;

/// About a thousand tokens.
const MAX_INSTRUCTION_BYTES: usize = 4096;
const CHOICE_BULLET: &str = "\n- ";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ConstraintDescription {
    /// For the system message.
    pub instructions: String,
    /// Opens the assistant's turn, and is not part of the output.
    pub answer_prefix: String,
}

impl ConstraintDescription {
    /// Empty for a grammar, a pattern and invalid options.
    pub fn new(options: &ConstraintOptions) -> Self {
        match options.get_source() {
            Ok(Some(Source::Schema(schema))) => {
                Self { instructions: describe_schema(&schema, MAX_INSTRUCTION_BYTES), ..Self::default() }
            }
            Ok(Some(Source::Choices(choices))) => describe_choices(choices),
            _ => Self::default(),
        }
    }

    pub fn has_choice(&self, text: &str) -> bool {
        self.instructions.split(CHOICE_BULLET).skip(1).any(|choice| choice == text)
    }
}

fn describe_choices(choices: &[String]) -> ConstraintDescription {
    let instructions = format!("Answer with one of these options:{CHOICE_BULLET}{}", choices.join(CHOICE_BULLET));
    // A partial list would bias the choice.
    if instructions.len() > MAX_INSTRUCTION_BYTES {
        return ConstraintDescription::default();
    }
    // A reply's first token usually starts a sentence, so its logits say little about the choices. After an opening
    // quote they do. But the model then expects a closing quote and not EOS, so it would always extend a choice.
    let mut sorted_choices = Vec::from_iter(choices);
    sorted_choices.sort_unstable();
    sorted_choices.dedup();
    let is_prefix_free = sorted_choices.windows(2).all(|pair| !pair[1].starts_with(pair[0]));
    let answer_prefix = if is_prefix_free { "The option that fits best is \"" } else { "" };
    ConstraintDescription { instructions, answer_prefix: answer_prefix.into() }
}
