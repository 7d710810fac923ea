//! The matcher of one visit to a grammar node.

use std::sync::Arc;

use super::nfa::GrammarNode;
use super::transcoder::Transcoder;
use super::transcoding_matcher::TranscodingMatcher;
use crate::grammar::{ByteCursor, GrammarError, Matcher};
use crate::vocab::Vocabulary;

/// Its length counts tokens if it is direct, and input bytes if it transcodes.
pub enum ValueMatcher {
    Direct { matcher: Box<dyn Matcher>, length: usize },
    Transcoding(TranscodingMatcher),
}

impl Clone for ValueMatcher {
    fn clone(&self) -> Self {
        match self {
            Self::Direct { matcher, length } => Self::Direct { matcher: matcher.fork(), length: *length },
            Self::Transcoding(matcher) => Self::Transcoding(matcher.clone()),
        }
    }
}

impl ValueMatcher {
    pub fn new(node: &GrammarNode, vocabulary: &Arc<Vocabulary>) -> Result<Self, GrammarError> {
        let matcher = node.grammar.create_matcher(vocabulary)?;
        Ok(match node.syntax {
            Some(syntax) => Self::Transcoding(TranscodingMatcher::new(
                matcher,
                Transcoder::new(syntax, node.terminator),
                vocabulary.clone(),
            )?),
            None => Self::Direct { matcher, length: 0 },
        })
    }

    pub fn truncate(&mut self, new_length: usize) -> Result<(), GrammarError> {
        match self {
            Self::Direct { matcher, length } if *length > new_length => {
                matcher.rollback(std::mem::replace(length, new_length) - new_length)
            }
            Self::Direct { .. } => Ok(()),
            Self::Transcoding(matcher) => matcher.truncate(new_length),
        }
    }

    pub fn is_complete(&mut self) -> Result<bool, GrammarError> {
        match self {
            Self::Direct { matcher, .. } => matcher.is_complete(),
            Self::Transcoding(matcher) => matcher.is_complete(),
        }
    }

    pub fn find_completion_suffix(&mut self) -> Option<Vec<u8>> {
        match self {
            Self::Direct { matcher, .. } => matcher.find_completion_suffix(),
            Self::Transcoding(matcher) => matcher.find_completion_suffix(),
        }
    }

    pub fn may_reach_dead_end(&mut self) -> bool {
        match self {
            Self::Direct { matcher, .. } => matcher.may_reach_dead_end(),
            Self::Transcoding(matcher) => matcher.may_reach_dead_end(),
        }
    }

    pub fn with_byte_cursor(&mut self, visit: &mut dyn FnMut(&mut dyn ByteCursor)) -> Result<(), GrammarError> {
        match self {
            Self::Direct { matcher, .. } => matcher.with_byte_cursor(visit),
            Self::Transcoding(matcher) => matcher.with_byte_cursor(visit),
        }
    }
}
