//! A prompt as a list of chunks, with the positions at which later prompts are likely to diverge from it.

use crate::backend::{CheckpointKind, count_common_prefix, floor_to_chunk_boundary, is_image_token};
use crate::vocab::{Token, Vocabulary};

/// A checkpoint that saves fewer tokens than this costs more than it saves.
pub const MIN_SHARED_PREFIX: usize = 8;
/// The longest generation prompt that is recognized by the end-of-turn token before it.
const MAX_GENERATION_PROMPT: usize = 16;
/// Otherwise this many tokens are assumed to differ in the next turn.
const DEFAULT_GENERATION_PROMPT: usize = 4;
/// A long last turn is often a document and a short question, of which only the question changes.
const LONG_TURN: usize = 256;
const TYPICAL_QUESTION: usize = 64;

#[derive(Debug, PartialEq)]
pub enum PromptChunk {
    /// Text, and the placeholder tokens of images.
    Tokens(Vec<Token>),
    /// Recurrent and sliding-window state is checkpointed here.
    CacheBoundary(CheckpointKind),
}

/// Splits a prompt after the system prompt, and before the last assistant turn, whose thinking a template may strip.
/// `system_length` is known for a chat, and is otherwise estimated from the end-of-turn tokens.
pub fn split_prompt(tokens: &[Token], system_length: Option<usize>, vocabulary: &Vocabulary) -> Vec<PromptChunk> {
    // The first token is skipped, since some models use an end token as BOS.
    let turn_ends: Vec<_> = (2..tokens.len()).filter(|&length| vocabulary.is_eos(tokens[length - 1])).collect();
    let last_turn_end = turn_ends.last().copied().filter(|end| tokens.len() - end <= MAX_GENERATION_PROMPT);
    let prompt_end = last_turn_end.unwrap_or(tokens.len().saturating_sub(DEFAULT_GENERATION_PROMPT));
    let system_end = system_length.or_else(|| {
        // What follows both the first and the last turn is markup, which follows every system prompt.
        let (&first, &last) = turn_ends.first().zip(turn_ends.last())?;
        Some(first + count_common_prefix(&tokens[first..], &tokens[last..]))
    });
    let system_end = system_end.filter(|&end| (MIN_SHARED_PREFIX..prompt_end).contains(&end));
    let turn_start = turn_ends.into_iter().filter(|&end| end < prompt_end).chain(system_end).max().unwrap_or(0);
    let document_end = (prompt_end - turn_start > LONG_TURN).then(|| prompt_end - TYPICAL_QUESTION);
    let image_end = (turn_start..prompt_end).rfind(|&index| is_image_token(tokens[index])).map(|index| index + 1);

    let (mut chunks, mut start) = (Vec::new(), 0);
    for (end, kind) in [
        (system_end, CheckpointKind::SharedPrefix),
        (image_end.or(document_end), CheckpointKind::PromptEnd),
        (Some(prompt_end), CheckpointKind::PromptEnd),
    ] {
        if let Some(end) = end.map(|end| floor_to_chunk_boundary(tokens, end)).filter(|&end| end > start) {
            chunks.extend([PromptChunk::Tokens(tokens[start..end].to_vec()), PromptChunk::CacheBoundary(kind)]);
            start = end;
        }
    }
    chunks.push(PromptChunk::Tokens(tokens[start..].to_vec()));
    chunks
}
