//! Finds a request's images, and tokenizes a prompt around them.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::EngineError;
use super::image_processor::MultimodalTokens;
use super::prompt::PromptBuilder;
use crate::backend::{floor_to_chunk_boundary, is_image_token};
use crate::chat::{ChatError, IMAGE_MARKER, PromptText, list_image_urls};
use crate::image::ImageSource;

#[derive(Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct TokenizeRequest {
    pub text: String,
    pub media_paths: Vec<String>,
}

/// llama.node's result of `tokenize`.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct TokenizedText {
    /// -1 stands for an image's embedding.
    pub tokens: Vec<i32>,
    pub has_media: bool,
    pub bitmap_hashes: Vec<String>,
    /// With images, the index of the first token of each run of text and of each image chunk.
    pub chunk_pos: Vec<usize>,
    pub chunk_pos_media: Vec<usize>,
}

impl PromptBuilder {
    /// The caller names `media_paths` explicitly, so they may be any files. They replace the URLs of image parts.
    pub(super) fn resolve_image_sources<'a>(
        &self,
        messages: &'a [Value],
        media_paths: &'a [String],
    ) -> Result<Vec<ImageSource<'a>>, EngineError> {
        let sources: Vec<_> = match media_paths {
            [] => list_image_urls(messages).into_iter().map(|url| self.image_directories.resolve_source(url)).collect(),
            paths => paths.iter().map(|path| ImageSource::parse(path)).collect(),
        };
        let indexed = sources.into_iter().enumerate();
        indexed.map(|(index, source)| source.map_err(|source| EngineError::Image { index, source })).collect()
    }

    /// Tokenizes a prompt that has a marker for each of `sources`, and adds BOS. A raw prompt without markers gets its
    /// images first.
    pub(super) fn encode_with_images(
        &self,
        prompt: &PromptText,
        messages: &[Value],
        sources: &[ImageSource],
    ) -> Result<MultimodalTokens, EngineError> {
        if sources.is_empty() {
            return Ok(MultimodalTokens { tokens: self.encode_prompt(prompt)?, images: Vec::new() });
        }
        let (segments, part_count) = (prompt.split_at_images(), list_image_urls(messages).len());
        if part_count > 0 && segments.len() - 1 != part_count {
            return Err(ChatError::OmittedImage { part_count, marker_count: segments.len() - 1 }.into());
        }
        self.check_length(&prompt.text)?;
        let (mut sequence, _) = self.interleave_images(segments, sources)?;
        let bos = self.tokenizer.get_bos_token().filter(|bos| sequence.tokens.first() != Some(bos));
        if let Some(bos) = bos {
            sequence.tokens.insert(0, bos);
            sequence.images.iter_mut().for_each(|span| span.start += 1);
        }
        // Logits are only read from text, since a draft cannot share a forward pass with embeddings.
        match sequence.tokens.last().copied().is_some_and(is_image_token) {
            true => Err(EngineError::InvalidOption("the prompt ends with an image; add text after it".into())),
            false => Ok(sequence),
        }
    }

    /// Adds no BOS.
    pub fn tokenize_text(&self, request: &TokenizeRequest) -> Result<TokenizedText, EngineError> {
        let sources = self.resolve_image_sources(&[], &request.media_paths)?;
        let (MultimodalTokens { tokens, images }, bitmap_hashes) =
            self.interleave_images(PromptText::from_raw(&request.text).split_at_images(), &sources)?;
        let starts_chunk = |&index: &usize| {
            floor_to_chunk_boundary(&tokens, index) == index
                && (index == 0 || is_image_token(tokens[index - 1]) || is_image_token(tokens[index]))
        };
        Ok(TokenizedText {
            tokens: tokens.iter().map(|&token| i32::try_from(token).unwrap_or(-1)).collect(),
            has_media: !images.is_empty(),
            bitmap_hashes,
            chunk_pos: (0..tokens.len()).filter(starts_chunk).collect(),
            chunk_pos_media: images.iter().map(|span| span.start).collect(),
        })
    }

    /// `segments` are the texts around the markers. Also returns the images' hashes.
    fn interleave_images(
        &self,
        mut segments: Vec<PromptText>,
        sources: &[ImageSource],
    ) -> Result<(MultimodalTokens, Vec<String>), EngineError> {
        let (marker_count, image_count) = (segments.len() - 1, sources.len());
        if marker_count == 0 {
            segments.splice(0..0, vec![PromptText::default(); image_count]);
        } else if marker_count != image_count {
            return Err(EngineError::InvalidOption(format!(
                "media_paths has {image_count} images, and the prompt has {marker_count} image parts or {IMAGE_MARKER} markers"
            )));
        }
        let (mut sequence, mut hashes) = (MultimodalTokens::default(), Vec::new());
        for (index, PromptText { text, literal_ranges }) in segments.iter().enumerate() {
            sequence.tokens.extend(self.tokenizer.encode_prompt(text, literal_ranges)?);
            let Some(source) = sources.get(index) else { break };
            let (hash, image) = self.images.tokenize_image(source, index)?;
            sequence.append(&image);
            hashes.push(hash.to_string());
            // Checked after each image, so that a prompt with too many does not decode them all.
            if let Some(limit) = self.context_limit.filter(|limit| sequence.tokens.len() > limit.size) {
                return Err(EngineError::TooManyImageTokens { image_count: index + 1, limit });
            }
        }
        Ok((sequence, hashes))
    }
}
