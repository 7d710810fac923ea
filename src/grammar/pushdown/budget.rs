//! The resource limits of the parser.

use crate::grammar::GrammarError;

/// The parser steps for one mask or token, which take about a second.
const MAX_PARSER_STEPS: usize = 30_000_000;
pub const MAX_TABLE_BYTES: usize = 512 << 20;

/// The remaining steps of one operation, so that a highly ambiguous grammar fails instead of hanging.
pub struct StepBudget(usize);

pub enum LimitExceeded {
    Steps,
    Memory,
}

impl Default for StepBudget {
    fn default() -> Self {
        Self(MAX_PARSER_STEPS)
    }
}

impl StepBudget {
    pub fn consume_steps(&mut self, step_count: usize) -> Result<(), LimitExceeded> {
        self.0 = self.0.checked_sub(step_count).ok_or(LimitExceeded::Steps)?;
        Ok(())
    }
}

impl From<LimitExceeded> for GrammarError {
    fn from(limit: LimitExceeded) -> Self {
        let problem = match limit {
            LimitExceeded::Steps => format!("the grammar is too ambiguous: exceeded {MAX_PARSER_STEPS} parser steps"),
            LimitExceeded::Memory => format!("the parser states for this text exceed {} MiB", MAX_TABLE_BYTES >> 20),
        };
        Self::TooComplex { problem }
    }
}
