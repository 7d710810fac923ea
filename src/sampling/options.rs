use serde::Deserialize;

use crate::error::ErrorCode;
use crate::vocab::Token;

const MAX_SEQUENCE_BREAKERS: usize = 256;

/// The defaults are llama.cpp's.
#[derive(Debug, Clone, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(default, deny_unknown_fields)]
pub struct SamplingOptions {
    /// Zero or less is greedy.
    pub temperature: f32,
    pub dynatemp_range: f32,
    pub dynatemp_exponent: f32,
    /// Zero or less keeps every token.
    pub top_k: i32,
    pub top_p: f32,
    pub min_p: f32,
    pub typ_p: f32,
    /// Zero or less disables it.
    pub top_n_sigma: f32,
    pub xtc_probability: f32,
    pub xtc_threshold: f32,
    /// 1 or 2 replaces the filters from `top_k` to XTC.
    pub mirostat: u8,
    pub mirostat_tau: f32,
    pub mirostat_eta: f32,
    /// The penalty window in tokens, including prompt tokens. -1 is the entire history.
    pub penalty_last_n: i32,
    pub penalty_repeat: f32,
    pub penalty_freq: f32,
    pub penalty_present: f32,
    pub dry_multiplier: f32,
    pub dry_base: f32,
    pub dry_allowed_length: usize,
    pub dry_penalty_last_n: i32,
    pub dry_sequence_breakers: Vec<String>,
    pub logit_bias: Vec<(Token, Bias)>,
    pub ignore_eos: bool,
    /// The classifier-free guidance scale. 1 disables guidance.
    pub cfg_scale: f32,
    /// `None` or -1 selects a random seed.
    pub seed: Option<i64>,
}

impl Default for SamplingOptions {
    fn default() -> Self {
        Self {
            temperature: 0.8,
            dynatemp_range: 0.0,
            dynatemp_exponent: 1.0,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            typ_p: 1.0,
            top_n_sigma: -1.0,
            xtc_probability: 0.0,
            xtc_threshold: 0.1,
            mirostat: 0,
            mirostat_tau: 5.0,
            mirostat_eta: 0.1,
            penalty_last_n: 64,
            penalty_repeat: 1.0,
            penalty_freq: 0.0,
            penalty_present: 0.0,
            dry_multiplier: 0.0,
            dry_base: 1.75,
            dry_allowed_length: 2,
            dry_penalty_last_n: 64,
            dry_sequence_breakers: ["\n", ":", "\"", "*"].map(Into::into).into(),
            logit_bias: Vec::new(),
            ignore_eos: false,
            cfg_scale: 1.0,
            seed: None,
        }
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(untagged, expecting = "a bias must be a number, or false to ban the token")]
pub enum Bias {
    Add(f32),
    Allow(bool),
}

impl Bias {
    pub(super) fn to_f32(self) -> f32 {
        match self {
            Self::Add(value) => value,
            Self::Allow(true) => 0.0,
            Self::Allow(false) => f32::NEG_INFINITY,
        }
    }
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum SamplingError {
    #[error("the option {option} must be {expected}")]
    Option { option: &'static str, expected: &'static str },
    #[error("the option logit_bias has token id {token}, out of range for vocabulary size {vocabulary_size}")]
    BiasTokenOutOfRange { token: Token, vocabulary_size: usize },
    #[error("every allowed token is banned by logit_bias or ignore_eos, or has no finite logit")]
    NoCandidate,
}

impl ErrorCode for SamplingError {
    fn code(&self) -> &'static str {
        match self {
            Self::Option { .. } | Self::BiasTokenOutOfRange { .. } => "ERR_INVALID_OPTION",
            Self::NoCandidate => "ERR_NO_CANDIDATE",
        }
    }
}

impl SamplingOptions {
    pub(super) fn validate(&self, has_vocabulary: bool) -> Result<(), SamplingError> {
        let check_magnitude = |option, value: f32| (option, value.abs() <= 1e9, "between -1e9 and 1e9");
        let check_non_negative = |option, value: f32| (option, (0.0..=1e9).contains(&value), "between 0 and 1e9");
        let check_fraction = |option, value: f32| (option, (0.0..=1.0).contains(&value), "between 0 and 1");
        let check_window = |option, value: i32| (option, value >= -1, "at least -1");
        let are_biases_valid =
            self.logit_bias.iter().all(|(_, bias)| !matches!(bias, Bias::Add(value) if value.abs() > 1e9));
        let has_dry_breakers = self.dry_multiplier != 0.0 && !self.dry_sequence_breakers.is_empty();
        let checks = [
            check_magnitude("temperature", self.temperature),
            check_non_negative("dynatemp_range", self.dynatemp_range),
            check_non_negative("dynatemp_exponent", self.dynatemp_exponent),
            check_fraction("top_p", self.top_p),
            check_fraction("min_p", self.min_p),
            check_fraction("typ_p", self.typ_p),
            check_magnitude("top_n_sigma", self.top_n_sigma),
            check_fraction("xtc_probability", self.xtc_probability),
            check_fraction("xtc_threshold", self.xtc_threshold),
            ("mirostat", self.mirostat <= 2, "0, 1 or 2"),
            check_non_negative("mirostat_tau", self.mirostat_tau),
            check_non_negative("mirostat_eta", self.mirostat_eta),
            check_window("penalty_last_n", self.penalty_last_n),
            ("penalty_repeat", (1e-9..=1e9).contains(&self.penalty_repeat), "above 0, and at most 1e9"),
            check_magnitude("penalty_freq", self.penalty_freq),
            check_magnitude("penalty_present", self.penalty_present),
            check_non_negative("dry_multiplier", self.dry_multiplier),
            check_non_negative("dry_base", self.dry_base),
            check_window("dry_penalty_last_n", self.dry_penalty_last_n),
            ("dry_sequence_breakers", self.dry_sequence_breakers.len() <= MAX_SEQUENCE_BREAKERS, "at most 256 strings"),
            (
                "dry_sequence_breakers",
                has_vocabulary || !has_dry_breakers,
                "empty, unless the option vocabulary is set",
            ),
            ("ignore_eos", has_vocabulary || !self.ignore_eos, "false, unless the option vocabulary is set"),
            ("logit_bias", are_biases_valid, "pairs of a token id and a number between -1e9 and 1e9"),
            check_magnitude("cfg_scale", self.cfg_scale),
        ];
        match checks.into_iter().find(|(_, is_valid, _)| !is_valid) {
            Some((option, _, expected)) => Err(SamplingError::Option { option, expected }),
            None => Ok(()),
        }
    }

    pub(super) fn validate_token_ids(&self, vocabulary_size: usize) -> Result<(), SamplingError> {
        match self.logit_bias.iter().find(|(token, _)| *token as usize >= vocabulary_size) {
            Some(&(token, _)) => Err(SamplingError::BiasTokenOutOfRange { token, vocabulary_size }),
            None => Ok(()),
        }
    }
}
