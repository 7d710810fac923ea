//! Renders and tokenizes a request's prompt or messages, and determines the spec of its reply.

use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};

use super::chat_parser::{ChatParserState, ChatPrompt, apply_prompt_edit};
use super::chat_templates::{ChatFormat, ChatTemplates, TemplateSupport};
use super::command::ScoringRequest;
use super::image_processor::{ImageProcessor, MultimodalTokens};
use super::prompt_chunks::{PromptChunk, split_prompt};
use super::{CompletionRequest, ContextLimit, EngineError};
use crate::backend::{ImageSpan, Tokenizer, count_common_prefix};
use crate::chat::{
    Chat, ChatError, ChatOptions, FormattedChat, Markers, PromptText, detect_thinking, find_thinking_tags,
    insert_image_parts,
};
use crate::image::AllowedDirectories;
use crate::reply::{ReplySpec, ThinkingSpec, ThinkingState};
use crate::vocab::Token;

/// A user message that no real one starts with: a private-use character.
const PLACEHOLDER_MESSAGE: &str = "\u{E000}";
/// A longer text is first tokenized in pieces of this size, to refuse it early if it cannot fit.
const PIECE_BYTES: usize = 16 << 10;

pub struct Prompt {
    pub chunks: Vec<PromptChunk>,
    /// For the placeholder tokens in `chunks`.
    pub images: Vec<ImageSpan>,
    pub spec: ReplySpec,
}

pub struct PromptBuilder {
    pub(super) tokenizer: Arc<dyn Tokenizer>,
    templates: ChatTemplates,
    /// For the prefill of a raw prompt.
    raw_markers: OnceLock<Result<Markers, ChatError>>,
    /// Whether to mark cache boundaries, which takes a second rendering.
    uses_checkpoints: bool,
    /// `None` for a model that does not generate.
    pub(super) context_limit: Option<ContextLimit>,
    /// Whether a context shift makes any text fit.
    allows_shift: bool,
    pub(super) images: ImageProcessor,
    pub(super) image_directories: AllowedDirectories,
}

impl PromptBuilder {
    pub fn new(
        tokenizer: Arc<dyn Tokenizer>,
        format: ChatFormat,
        uses_checkpoints: bool,
        context_limit: Option<ContextLimit>,
        allows_shift: bool,
        image_directories: AllowedDirectories,
    ) -> Self {
        let templates = ChatTemplates::new(tokenizer.clone(), format);
        let (raw_markers, images) = Default::default();
        Self {
            tokenizer,
            templates,
            raw_markers,
            uses_checkpoints,
            context_limit,
            allows_shift,
            images,
            image_directories,
        }
    }

    /// Also moves the messages and chat options of a `chat_parser` into the request.
    pub fn build_prompt(&self, request: &mut CompletionRequest) -> Result<Prompt, EngineError> {
        insert_image_parts(request.messages.as_deref_mut().unwrap_or_default(), request.media_paths.len());
        let chat_parser = request.chat_parser.as_deref().filter(|text| !text.is_empty());
        let FormattedChat { prompt, spec } = match (request.prompt.as_deref(), request.messages.as_deref(), chat_parser)
        {
            (None | Some(""), Some(messages), _) => {
                request.chat.constraint_description = request.describe_constraint();
                let chat = self.templates.select_template(&request.chat)?;
                let mut formatted = render_chat(&chat, messages, &request.chat, &request.prefill_text)?;
                if request.extraction.is_some() {
                    skip_thinking(&mut formatted);
                }
                self.append_chat_prefill(formatted, &chat, &request.prefill_text)
            }
            (_, None | Some([]), Some(text)) => self.restore_chat(ChatParserState::parse(text)?, request)?,
            (_, None | Some([]), None) => self.build_raw_prompt(request, resolve_raw_spec(&request.chat)?)?,
            (Some(_), Some(_), _) => {
                return Err(EngineError::InvalidOption("give prompt or messages, not both".into()));
            }
        };
        let messages = request.messages.as_deref().unwrap_or_default();
        let sources = self.resolve_image_sources(messages, &request.media_paths)?;
        let MultimodalTokens { tokens, images } = self.encode_with_images(&prompt, messages, &sources)?;
        Ok(Prompt { chunks: self.split_tokens(tokens, messages, &request.chat), images, spec })
    }

    /// The prompt of a reply without thinking, and the tokens of each continuation.
    pub(super) fn build_scoring_prompt(
        &self,
        request: &ScoringRequest,
    ) -> Result<(Vec<PromptChunk>, Vec<Vec<Token>>), EngineError> {
        let options = ChatOptions { enable_thinking: Some(false), ..ChatOptions::default() };
        let chat = self.templates.select_template(&options)?;
        let mut formatted = chat.format(&request.messages, &options)?;
        skip_thinking(&mut formatted);
        let mut prompt = formatted.prompt;
        prompt.push_text(&request.prefill_text, &[], chat.get_template().get_markers());
        let mut tokens = self.encode_prompt(&prompt)?;

        let encode_reply = |continuation: &str| {
            let text = [&request.prefill_text, continuation].concat();
            self.tokenizer.encode_prompt(&text, std::slice::from_ref(&(0..text.len())))
        };
        let prefill = encode_reply("")?;
        let replies = request.continuations.iter().map(|continuation| encode_reply(&continuation.text));
        let replies = replies.collect::<Result<Vec<_>, _>>()?;
        // The end of the prefill may form one token with the start of a continuation.
        let shared_length =
            replies.iter().map(|reply| count_common_prefix(&prefill, reply)).fold(prefill.len(), usize::min);
        tokens.truncate(tokens.len().saturating_sub(prefill.len() - shared_length).max(1));
        let continuations = replies.into_iter().map(|reply| reply[shared_length..].to_vec()).collect();
        Ok((self.split_tokens(tokens, &request.messages, &options), continuations))
    }

    fn split_tokens(&self, tokens: Vec<Token>, messages: &[Value], options: &ChatOptions) -> Vec<PromptChunk> {
        if !self.uses_checkpoints {
            return vec![PromptChunk::Tokens(tokens)];
        }
        split_prompt(&tokens, self.find_system_length(messages, options, &tokens), self.tokenizer.vocabulary())
    }

    pub(super) fn encode_raw(&self, text: &str) -> Result<Vec<Token>, EngineError> {
        self.encode_prompt(&PromptText::from_raw(text))
    }

    pub fn format_chat(&self, request: CompletionRequest) -> Result<ChatPrompt, EngineError> {
        let mut options = ChatOptions { constraint_description: request.describe_constraint(), ..request.chat };
        let messages = request.messages.unwrap_or_default();
        // The result lists the images' URLs as `media_paths`, which `completion` trusts.
        self.resolve_image_sources(&messages, &[])?;
        let chat = self.templates.select_template(&options)?;
        // `completion` renders the messages again, and must get the same text.
        if chat.get_template().reads_clock() {
            options.now.get_or_insert_with(|| jiff::Timestamp::now().as_second().into());
        }
        Ok(ChatPrompt::new(chat.format(&messages, &options)?, messages, options))
    }

    pub fn get_template_support(&self) -> TemplateSupport {
        self.templates.get_template_support()
    }

    /// Renders the messages of a `chat_parser` as if the request had them, and applies the caller's edits.
    fn restore_chat(
        &self,
        state: ChatParserState,
        request: &mut CompletionRequest,
    ) -> Result<FormattedChat, EngineError> {
        request.chat = state.merge_options(&request.chat);
        if state.messages.is_empty() {
            return self.build_raw_prompt(request, state.spec);
        }
        let prefill = request.prefill_text.as_str();
        let original = self.templates.select_template(&state.chat)?.format(&state.messages, &state.chat)?;
        let prompt = request.prompt.as_deref().unwrap_or_default();
        // An edit applies to the original text, so an edited prompt keeps the description that it has.
        request.chat.constraint_description = match prompt.starts_with(&original.prompt.text) {
            true => request.describe_constraint(),
            false => state.chat.constraint_description.clone(),
        };
        let chat = self.templates.select_template(&request.chat)?;
        let current = match request.chat == state.chat && prefill.is_empty() {
            true => original.clone(),
            false => render_chat(&chat, &state.messages, &request.chat, prefill)?,
        };
        let formatted = apply_prompt_edit(&original.prompt.text, current, prompt, prefill)?;
        request.messages = Some(state.messages);
        Ok(self.append_chat_prefill(formatted, &chat, prefill))
    }

    fn build_raw_prompt(&self, request: &CompletionRequest, spec: ReplySpec) -> Result<FormattedChat, EngineError> {
        let (text, prefill) = (request.prompt.as_deref().unwrap_or_default(), request.prefill_text.as_str());
        // llama.node's callers append the prefill to the prompt themselves.
        let mut prompt = PromptText::from_raw(text.strip_suffix(prefill).unwrap_or(text));
        if !prefill.is_empty() {
            let markers = self.raw_markers.get_or_init(|| Markers::new(self.templates.get_marker_names("")));
            let thinking = spec.thinking.clone().or_else(|| detect_thinking(prefill));
            self.append_prefill(&mut prompt, prefill, thinking.as_ref(), markers.as_ref().map_err(Clone::clone)?);
        }
        Ok(FormattedChat { prompt, spec })
    }

    fn append_chat_prefill(&self, mut formatted: FormattedChat, chat: &Chat, prefill: &str) -> FormattedChat {
        self.append_prefill(
            &mut formatted.prompt,
            prefill,
            formatted.spec.thinking.as_ref(),
            chat.get_template().get_markers(),
        );
        formatted
    }

    /// The prefill is text, except for the tags of its thinking block where the reply parser also reads them as tags.
    fn append_prefill(
        &self,
        prompt: &mut PromptText,
        prefill: &str,
        thinking: Option<&ThinkingSpec>,
        markers: &Markers,
    ) {
        let mut tags = thinking.map_or(Vec::new(), |thinking| {
            find_thinking_tags(prefill, thinking, thinking.state == ThinkingState::Open)
        });
        tags.retain(|tag| self.tokenizer.vocabulary().find_control_prefix(prefill[tag.clone()].as_bytes()).is_none());
        prompt.push_text(prefill, &tags, markers);
    }

    /// The token count before the first user message's text, which any other question shares.
    fn find_system_length(&self, messages: &[Value], options: &ChatOptions, tokens: &[Token]) -> Option<usize> {
        messages.first()?;
        let instructions = messages.iter().take_while(|message| message["role"] != "user").cloned();
        let messages: Vec<_> =
            instructions.chain([json!({ "role": "user", "content": PLACEHOLDER_MESSAGE })]).collect();
        let formatted = self.templates.select_template(options).ok()?.format(&messages, options).ok()?;
        Some(count_common_prefix(&self.encode_prompt(&formatted.prompt).ok()?, tokens))
    }

    pub(super) fn encode_prompt(
        &self,
        PromptText { text, literal_ranges }: &PromptText,
    ) -> Result<Vec<Token>, EngineError> {
        self.check_length(text)?;
        self.prepend_bos(self.tokenizer.encode_prompt(text, literal_ranges)?)
    }

    /// A call of the tokenizer cannot be cancelled, and takes seconds on megabytes of text.
    pub(super) fn check_length(&self, text: &str) -> Result<(), EngineError> {
        let Some(limit) = self.context_limit.filter(|_| !self.allows_shift && text.len() > PIECE_BYTES) else {
            return Ok(());
        };
        self.tokenizer.check_limits(text)?;
        let (mut remainder, mut token_count) = (text, 0);
        while remainder.len() > PIECE_BYTES {
            let (piece, rest) = remainder.split_at(remainder.floor_char_boundary(PIECE_BYTES));
            (remainder, token_count) = (rest, token_count + self.tokenizer.encode(piece, true)?.len());
            // The factor covers the tokens that the splits add.
            if token_count > 2 * limit.size {
                return Err(EngineError::PromptTextTooLong { byte_count: text.len(), limit });
            }
        }
        Ok(())
    }

    fn prepend_bos(&self, mut tokens: Vec<Token>) -> Result<Vec<Token>, EngineError> {
        let first = *tokens.first().ok_or(EngineError::EmptyPrompt)?;
        if let Some(bos) = self.tokenizer.get_bos_token().filter(|&bos| bos != first) {
            tokens.insert(0, bos);
        }
        Ok(tokens)
    }
}

/// Continues the prompt up to the start of the answer.
fn skip_thinking(formatted: &mut FormattedChat) {
    formatted.prompt.text.extend(std::mem::take(&mut formatted.spec).thinking.map(|thinking| thinking.answer));
}

fn render_chat(
    chat: &Chat,
    messages: &[Value],
    options: &ChatOptions,
    prefill: &str,
) -> Result<FormattedChat, ChatError> {
    match messages.split_last() {
        // llama.node's callers also pass the prefill as an unfinished last turn.
        Some((last, earlier)) if !prefill.is_empty() && last["role"] == "assistant" && last["content"] == prefill => {
            chat.format(earlier, &ChatOptions { add_generation_prompt: None, ..options.clone() })
        }
        _ => chat.format(messages, options),
    }
}

fn resolve_raw_spec(options: &ChatOptions) -> Result<ReplySpec, EngineError> {
    let allows_calls = options.tool_choice.as_ref().is_none_or(|choice| choice != "none");
    if allows_calls && options.tools.as_ref().is_some_and(|tools| !tools.is_empty()) {
        return Err(EngineError::InvalidOption("tools need messages, or the chat_parser of getFormattedChat".into()));
    }
    Ok(ReplySpec { thinking: options.get_custom_thinking()?, calls: None })
}
