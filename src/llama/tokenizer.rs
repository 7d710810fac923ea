//! A model's tokens, and its conversions between text and tokens.

use std::ffi::CString;
use std::ops::Range;
use std::sync::Arc;

use llama_cpp_sys_2::*;

use super::special_tokens::{Fragment, SpecialToken, SpecialTokens};
use super::{Model, log, shim};
use crate::backend::{BackendError, Tokenizer};
use crate::stack::run_with_stack_size;
use crate::vocab::{Piece, Token, Vocabulary, WordPiece};

/// Some tokenizers use `std::regex`, which recurses once per character of a run. Its frames reach about 400 bytes.
const STACK_PER_RUN_BYTE: usize = 1024;
/// About two million tokens.
const MAX_TEXT_BYTES: usize = 8 << 20;
const MAX_RUN_BYTES: usize = 256 * 1024;
/// A run this short fits the stack of any thread that calls us.
const MAX_INLINE_RUN_BYTES: usize = 256;

/// Calls a function that fills a buffer, or returns the negated required length.
fn fill_buffer<T: Clone + Default>(initial_length: usize, mut call: impl FnMut(*mut T, i32) -> i32) -> Option<Vec<T>> {
    let mut buffer = vec![T::default(); initial_length];
    loop {
        let len = call(buffer.as_mut_ptr(), buffer.len().try_into().ok()?);
        buffer.resize(len.checked_abs()? as usize, T::default());
        if len >= 0 {
            return Some(buffer);
        }
    }
}

/// `None` if the model has no tokens, or no end-of-generation token.
///
/// # Safety
/// The vocabulary's model is alive.
pub unsafe fn read_vocabulary(vocab: *const llama_vocab) -> Option<Vocabulary> {
    // SAFETY: the model is alive, every id is below its count, and `fill_buffer` gives the buffer's length.
    unsafe {
        if llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_NONE {
            return None;
        }
        let ids = 0..llama_vocab_n_tokens(vocab);
        let mut eos_tokens: Vec<_> =
            ids.clone().filter(|&id| llama_vocab_is_eog(vocab, id)).map(|id| id as Token).collect();
        // An encoder's texts end with its separator.
        eos_tokens.extend(Token::try_from(llama_vocab_sep(vocab)).ok().filter(|_| eos_tokens.is_empty()));
        let pieces = ids.map(|id| {
            let bytes = fill_buffer(32, |buffer: *mut u8, capacity| {
                shim::tramline_get_piece(vocab, id, buffer.cast(), capacity)
            })?;
            let is_control =
                llama_vocab_get_attr(vocab, id) & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN) != 0;
            Some(if is_control { Piece::Control(String::from_utf8_lossy(&bytes).into()) } else { Piece::Text(bytes) })
        });
        let pieces = pieces.collect::<Option<_>>()?;
        (!eos_tokens.is_empty()).then(|| Vocabulary::new(pieces, &eos_tokens))
    }
}

/// Disables llama.cpp's matching of special tokens, which is quadratic and cannot exempt text, and returns ours.
///
/// # Safety
/// The model of `vocab` is alive and unshared, and `vocabulary` was read from it.
pub unsafe fn extract_special_tokens(vocab: *const llama_vocab, vocabulary: &Vocabulary) -> SpecialTokens {
    let special_tokens = (0..vocabulary.size() as Token).filter_map(|token| {
        // SAFETY: the model is alive, and the id is below its token count.
        let attributes = unsafe { llama_vocab_get_attr(vocab, token as llama_token) };
        let is_user_defined = attributes & LLAMA_TOKEN_ATTR_USER_DEFINED != 0;
        // An EOS token may have a normal type. Some are line breaks, which must remain text.
        let is_control = vocabulary.get_control_name(token).is_some_and(|name| !name.trim_ascii().is_empty());
        if !is_user_defined && !is_control {
            return None;
        }
        // SAFETY: as above, and the model is unshared.
        unsafe { shim::tramline_disable_token_matching(vocab, token as llama_token) };
        Some(SpecialToken {
            token,
            name: str::from_utf8(vocabulary.get_piece(token)).ok().filter(|name| !name.is_empty())?.into(),
            is_control,
            strips_left: attributes & LLAMA_TOKEN_ATTR_LSTRIP != 0,
            strips_right: attributes & LLAMA_TOKEN_ATTR_RSTRIP != 0,
        })
    });
    SpecialTokens::new(special_tokens.collect())
}

impl Model {
    /// `partition` splits `text`, once that is known to be within the limits.
    fn encode_fragments(
        &self,
        text: &str,
        partition: impl FnOnce() -> Vec<Fragment> + Send,
    ) -> Result<Vec<Token>, BackendError> {
        let encode = || {
            let mut tokens = Vec::new();
            for fragment in partition() {
                match fragment {
                    Fragment::Special(token) => tokens.push(token),
                    Fragment::Text(range) => tokens.extend(self.encode_plain_text(&text[range])?),
                }
            }
            Ok::<_, String>(tokens)
        };
        let tokens = match check_text_limits(text)? {
            ..=MAX_INLINE_RUN_BYTES => encode(),
            run_length => run_with_stack_size(run_length * STACK_PER_RUN_BYTE + (1 << 20), encode),
        };
        tokens.map_err(BackendError::Tokenizer)
    }

    /// `None` for another tokenizer.
    fn get_wordpiece(&self) -> Option<WordPiece> {
        self.get_wordpiece_separator()?;
        let get_flag =
            |name| self.get_metadata(&format!("tokenizer.ggml.normalizer.{name}")).map(|value| value == "true");
        let is_lowercase = get_flag("lowercase").unwrap_or(true);
        // SAFETY: the model is alive.
        let unknown_token = unsafe { shim::tramline_get_unknown_token(self.get_vocab()) }.try_into().ok()?;
        Some(WordPiece {
            is_lowercase,
            strips_accents: get_flag("strip_accents").unwrap_or(is_lowercase),
            unknown_token,
        })
    }

    fn encode_plain_text(&self, text: &str) -> Result<Vec<Token>, String> {
        if let Some(wordpiece) = self.get_wordpiece() {
            return Ok(wordpiece.encode(text, &self.vocabulary));
        }
        // SAFETY: the model is alive, and both lengths are correct.
        let call = |buffer: *mut Token, capacity| unsafe {
            shim::tramline_tokenize(self.get_vocab(), text.as_ptr().cast(), text.len() as i32, buffer.cast(), capacity)
        };
        let tokens = log::capture_error_log(|| fill_buffer(text.len() + 3, call))?;
        self.special_tokens.replace_merged_tokens(tokens, text, &self.vocabulary)
    }

    /// The token that ends each text of a WordPiece model, whatever its EOS is. `None` for another tokenizer.
    pub(super) fn get_wordpiece_separator(&self) -> Option<Token> {
        let vocab = self.get_vocab();
        // SAFETY: the model is alive.
        unsafe { llama_vocab_sep(vocab).try_into().ok().filter(|_| llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_WPM) }
    }

    /// The tokens that the model expects before a text, after it, and between two texts.
    fn get_boundary_tokens(&self) -> [Option<Token>; 3] {
        let vocab = self.get_vocab();
        // SAFETY: the model is alive.
        let candidates = unsafe {
            let separator = llama_vocab_sep(vocab);
            let is_wordpiece = self.get_wordpiece_separator().is_some();
            let end = Some(llama_vocab_eos(vocab)).filter(|&end| end >= 0 && !is_wordpiece).unwrap_or(separator);
            [
                (llama_vocab_get_add_bos(vocab), llama_vocab_bos(vocab)),
                (llama_vocab_get_add_eos(vocab) || is_wordpiece, end),
                (llama_vocab_get_add_sep(vocab) && !is_wordpiece, separator),
            ]
        };
        candidates.map(|(is_required, token)| token.try_into().ok().filter(|_| is_required))
    }

    /// Encodes a text to embed.
    fn encode_with_boundaries(&self, text: &str) -> Result<Vec<Token>, BackendError> {
        let [start, end, _] = self.get_boundary_tokens();
        Ok(start.into_iter().chain(self.encode(text, false)?).chain(end).collect())
    }

    /// Encodes a query and a document to rank, in the model's template for that if it has one.
    fn encode_query_and_document(&self, query: &str, document: &str) -> Result<Vec<Token>, BackendError> {
        let Some(template) = self.get_chat_template(Some(c"rerank")) else {
            let [_, end, separator] = self.get_boundary_tokens();
            return Ok(self
                .encode_with_boundaries(query)?
                .into_iter()
                .chain(separator)
                .chain(self.encode(document, false)?)
                .chain(end)
                .collect());
        };
        // Only the template's own text may contain control tokens.
        let (mut tokens, mut text) = (Vec::new(), String::new());
        let substitute = |text: &str| {
            Vec::from_iter(text.split("{query}").map(|part| part.replace("{document}", document))).join(query)
        };
        let mut remainder = template.as_str();
        while let Some(next) = remainder.chars().next() {
            let control = self.vocabulary.find_control_prefix(remainder.as_bytes());
            let (consumed, after) =
                remainder.split_at(control.map_or(next.len_utf8(), |token| self.vocabulary.get_piece(token).len()));
            remainder = after;
            text.push_str(if control.is_some() { "" } else { consumed });
            if control.is_some() || remainder.is_empty() {
                tokens.extend(self.encode(&substitute(&std::mem::take(&mut text)), false)?.into_iter().chain(control));
            }
        }
        Ok(tokens)
    }
}

/// llama.cpp's own chat formats, which it identifies by name or from a template's source.
pub fn apply_builtin_template(template: &str, chat: &[(&str, &str)], add_generation_prompt: bool) -> Option<String> {
    let to_c_string = |text: &str| CString::new(text).ok();
    let chat =
        chat.iter().map(|&(role, content)| to_c_string(role).zip(to_c_string(content))).collect::<Option<Vec<_>>>()?;
    let messages: Vec<_> = chat
        .iter()
        .map(|(role, content)| llama_chat_message { role: role.as_ptr(), content: content.as_ptr() })
        .collect();
    let template = to_c_string(template)?;
    // SAFETY: the strings outlive the call, and both lengths are correct.
    let apply_template = |buffer: &mut [u8]| unsafe {
        let capacity = buffer.len() as i32;
        llama_chat_apply_template(
            template.as_ptr(),
            messages.as_ptr(),
            messages.len(),
            add_generation_prompt,
            buffer.as_mut_ptr().cast(),
            capacity,
        )
    };
    let mut text = vec![0; apply_template(&mut []).try_into().ok()?];
    apply_template(&mut text);
    String::from_utf8(text).ok()
}

/// A pre-tokenizer's match spans at most a run of whitespace and a run of other characters.
fn get_longest_run(text: &str) -> usize {
    let is_same_class = |a: &u8, b: &u8| a.is_ascii_whitespace() == b.is_ascii_whitespace();
    text.as_bytes().chunk_by(is_same_class).map(<[u8]>::len).max().unwrap_or(0)
}

/// Returns the length of the longest run. Fails if that or the text exceeds its limit.
fn check_text_limits(text: &str) -> Result<usize, BackendError> {
    Err(BackendError::Tokenizer(match get_longest_run(text) {
        _ if text.len() > MAX_TEXT_BYTES => {
            format!("the text has {} bytes, and the limit is {MAX_TEXT_BYTES}", text.len())
        }
        run @ ..=MAX_RUN_BYTES => return Ok(run),
        run => {
            format!("the text has an unbroken run of {run} bytes, and the limit is {MAX_RUN_BYTES}; add line breaks")
        }
    }))
}

impl Tokenizer for Model {
    fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    fn check_limits(&self, text: &str) -> Result<(), BackendError> {
        check_text_limits(text).map(drop)
    }

    fn encode(&self, text: &str, parse_special: bool) -> Result<Vec<Token>, BackendError> {
        self.encode_fragments(text, || self.special_tokens.partition_text(text, parse_special, &[]))
    }

    fn encode_prompt(&self, text: &str, literal_ranges: &[Range<usize>]) -> Result<Vec<Token>, BackendError> {
        self.encode_fragments(text, || self.special_tokens.partition_text(text, true, literal_ranges))
    }

    fn get_user_defined_names(&self) -> Vec<&str> {
        self.special_tokens.iter_user_defined().map(|special| special.name.as_str()).collect()
    }

    fn has_inserted_space(&self, previous: Option<Token>, token: Token) -> bool {
        let is_special = |token| self.special_tokens.get_token(token).is_some();
        let starts_fragment = previous.is_none_or(is_special) && !is_special(token);
        // Whether a space is inserted depends on the tokenizer's type and on its metadata.
        let starts_with_space = |tokens: Vec<Token>| {
            tokens.first().is_some_and(|&first| self.vocabulary.get_piece(first).starts_with(b" "))
        };
        starts_fragment && self.encode_plain_text("a").is_ok_and(starts_with_space)
    }

    fn encode_embedding_input(&self, text: &str) -> Result<Vec<Token>, BackendError> {
        self.encode_with_boundaries(text)
    }

    fn encode_pair(&self, query: &str, document: &str) -> Result<Vec<Token>, BackendError> {
        self.encode_query_and_document(query, document)
    }

    fn get_bos_token(&self) -> Option<Token> {
        self.get_boundary_tokens()[0]
    }
}
