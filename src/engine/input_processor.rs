//! Turns a command into validated work. It runs in background tasks, off the decode loop.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use super::command::{ScoringRequest, StateFiles};
use super::constraints::ConstraintCompiler;
use super::generation::{Generation, GenerationOutput, Samples};
use super::pooling::PoolingRequest;
use super::prompt::{Prompt, PromptBuilder};
use super::scoring::Scorer;
use super::sequence_group::SequenceGroup;
use super::session::Session;
use super::{CompletionRequest, ContextLimit, EngineError};
use crate::backend::{PoolingTask, is_image_token};
use crate::draft::{DraftBudget, Drafter};
use crate::native_calls::run_unless_cancelled;
use crate::vocab::Vocabulary;

/// A completion that is ready for its first forward pass.
pub struct CompletionInput {
    pub group: SequenceGroup,
    pub generation: Generation,
    pub first_output: GenerationOutput,
    /// From `load_state_path`.
    pub session: Option<Session>,
    pub files: StateFiles,
    pub streams: bool,
}

pub struct InputProcessor {
    pub vocabulary: Arc<Vocabulary>,
    pub constraints: ConstraintCompiler,
    pub drafter: Arc<Drafter>,
    pub model_fingerprint: u64,
    pub context_limit: ContextLimit,
    /// The default for requests that do not set `speculative`.
    pub speculative: bool,
    pub context_shift: bool,
}

/// The builder holds the model, which a cancelled task must neither keep alive nor call during process exit.
fn with_prompt_builder<T>(
    prompt_builder: &Weak<PromptBuilder>,
    is_cancelled: &AtomicBool,
    work: impl FnOnce(&PromptBuilder) -> Result<T, EngineError>,
) -> Result<T, EngineError> {
    let result = run_unless_cancelled(is_cancelled, || prompt_builder.upgrade().map(|builder| work(&builder)));
    result.flatten().unwrap_or(Err(EngineError::Aborted))
}

impl InputProcessor {
    pub fn process_completion(
        &self,
        mut request: CompletionRequest,
        prompt_builder: &Weak<PromptBuilder>,
        budget: DraftBudget,
        is_cancelled: &AtomicBool,
    ) -> Result<CompletionInput, EngineError> {
        request.validate_sizes()?;
        let (Prompt { chunks, images, spec }, negative_prompt) =
            with_prompt_builder(prompt_builder, is_cancelled, |builder| {
                let prompt = builder.build_prompt(&mut request)?;
                Ok((prompt, request.get_negative_prompt()?.map(|text| builder.encode_raw(text)).transpose()?))
            })?;
        // A shift would drop part of an image, or of the text that is extracted from.
        let allows_shift = self.context_shift && request.extraction.is_none() && images.is_empty();
        let group = SequenceGroup::from_prompt(chunks, images, negative_prompt, self.context_limit, allows_shift)?;
        let constraint = self.constraints.compile(&request, spec)?;

        // Drafts and penalties read only the text.
        let prompt = &Vec::from_iter(group.get_main_tokens().iter().copied().filter(|&token| !is_image_token(token)));
        let capacity = group.get_generation_capacity();
        let draft_state = request.speculative.unwrap_or(self.speculative).then(|| self.drafter.begin_request(prompt));
        let mut generation =
            Generation::new(&request, prompt, capacity, constraint, draft_state, self.vocabulary.clone())?;
        let session = request.files.load_state_path.as_deref().map(|path| self.read_session(path)).transpose()?;
        let first_output = generation.advance(Samples::default(), &self.drafter, budget, is_cancelled)?;
        Ok(CompletionInput { group, generation, first_output, session, files: request.files, streams: request.stream })
    }

    /// No context shift applies, since scores cannot report that text was dropped.
    pub fn process_scoring(
        &self,
        request: ScoringRequest,
        prompt_builder: &Weak<PromptBuilder>,
        is_cancelled: &AtomicBool,
    ) -> Result<(SequenceGroup, Scorer), EngineError> {
        let (chunks, continuations) =
            with_prompt_builder(prompt_builder, is_cancelled, |builder| builder.build_scoring_prompt(&request))?;
        let group = SequenceGroup::from_prompt(chunks, Vec::new(), None, self.context_limit, false)?;
        let token_count = group.get_main_tokens().len() + continuations.iter().map(Vec::len).max().unwrap_or(0);
        if token_count > self.context_limit.size {
            return Err(EngineError::PromptTooLong { token_count, limit: self.context_limit });
        }
        Ok((group, Scorer::new(request, continuations)))
    }

    pub fn read_session(&self, path: &Path) -> Result<Session, EngineError> {
        Ok(Session::read(path, self.model_fingerprint, self.context_limit.size, &self.vocabulary)?)
    }
}

pub fn process_embedding(
    texts: &[String],
    norm_order: i32,
    prompt_builder: &Weak<PromptBuilder>,
    is_cancelled: &AtomicBool,
) -> Result<PoolingRequest, EngineError> {
    let encode_text = |text: &String| {
        with_prompt_builder(prompt_builder, is_cancelled, |builder| {
            Ok(builder.tokenizer.encode_embedding_input(text)?)
        })
    };
    Ok(PoolingRequest::new(PoolingTask::Embed, texts.iter().map(encode_text).collect::<Result<_, _>>()?, norm_order))
}

pub fn process_reranking(
    query: &str,
    documents: &[String],
    prompt_builder: &Weak<PromptBuilder>,
    is_cancelled: &AtomicBool,
) -> Result<PoolingRequest, EngineError> {
    let encode_document = |document: &String| {
        with_prompt_builder(prompt_builder, is_cancelled, |builder| {
            Ok(builder.tokenizer.encode_pair(query, document)?)
        })
    };
    Ok(PoolingRequest::new(PoolingTask::Rank, documents.iter().map(encode_document).collect::<Result<_, _>>()?, -1))
}
