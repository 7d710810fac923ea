use std::ops::Range;
use std::sync::Arc;

use super::BackendError;
use crate::vocab::{Token, Vocabulary};

pub trait Tokenizer: Send + Sync {
    fn vocabulary(&self) -> &Arc<Vocabulary>;

    /// Fails where `encode` would refuse the text for its size, without tokenizing it.
    fn check_limits(&self, _text: &str) -> Result<(), BackendError> {
        Ok(())
    }

    /// Adds no BOS. With `parse_special`, a control token's name in the text becomes that token.
    fn encode(&self, text: &str, parse_special: bool) -> Result<Vec<Token>, BackendError>;

    /// As `encode` with `parse_special`, except that no special token overlaps one of `literal_ranges` or spans an
    /// empty one. The ranges are ascending and disjoint.
    fn encode_prompt(&self, text: &str, literal_ranges: &[Range<usize>]) -> Result<Vec<Token>, BackendError>;

    /// The names of the tokens that are text in the vocabulary, but that `encode` matches whole like control tokens.
    fn get_user_defined_names(&self) -> Vec<&str> {
        Vec::new()
    }

    /// Whether `encode` inserts the leading space of `token` when it follows `previous`, as SentencePiece does.
    fn has_inserted_space(&self, _previous: Option<Token>, _token: Token) -> bool {
        false
    }

    /// Encodes a text to embed, with the special tokens that the model expects around it.
    fn encode_embedding_input(&self, text: &str) -> Result<Vec<Token>, BackendError>;

    /// Encodes a query and a document as one input of a reranker.
    fn encode_pair(&self, query: &str, document: &str) -> Result<Vec<Token>, BackendError>;

    /// The token that every prompt must start with, if the model requires one.
    fn get_bos_token(&self) -> Option<Token>;

    /// The inverse of `encode`. Control tokens appear by name.
    fn decode(&self, tokens: &[Token]) -> Result<String, BackendError> {
        // `llama_detokenize` would change the spaces around punctuation for some vocabularies.
        let vocabulary = self.vocabulary();
        if let Some(&token) = tokens.iter().find(|&&token| !vocabulary.contains(token)) {
            return Err(BackendError::UnknownToken { token, size: vocabulary.size() });
        }
        let (mut bytes, mut previous) = (Vec::new(), None);
        for &token in tokens {
            let piece = vocabulary.get_piece(token);
            let has_inserted_space = piece.starts_with(b" ") && self.has_inserted_space(previous, token);
            bytes.extend(&piece[usize::from(has_inserted_space)..]);
            previous = Some(token);
        }
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}
