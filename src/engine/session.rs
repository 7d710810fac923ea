//! A sequence on disk.
//!
//! The body is the model's fingerprint (64 bits), the configuration's (64 bits), the token count (32 bits) and the
//! tokens (32 bits each). Version 2 continues with the checkpoint count (32 bits) and, for each checkpoint, its token
//! count (32 bits), its size (64 bits) and its bytes. The rest is the backend's state. Under another configuration
//! the tokens are evaluated again, so a session outlives a change of llama.cpp, cache type or adapters. The tokens of
//! an image are those of `backend/image_tokens.rs`.

use std::ops::Range;
use std::path::Path;

use crate::backend::{CheckpointKind, KvCacheManager, SequenceId, is_image_token};
use crate::file_format::{FileBody, FileError, FileFormat};
use crate::vocab::{Token, Vocabulary};

static SESSION_FORMAT: FileFormat = FileFormat {
    name: "session",
    magic: b"tramline-session",
    version: 2,
    io_code: "ERR_SESSION_IO",
    invalid_code: "ERR_SESSION_INVALID",
};

pub fn save_session(path: &Path, kv_cache: &mut KvCacheManager, sequence: SequenceId) -> Result<(), FileError> {
    SESSION_FORMAT.save(path, |writer| {
        let (fingerprint, tokens) = (kv_cache.get_fingerprint(), kv_cache.get_cached_tokens(sequence));
        let mut header = [fingerprint.model, fingerprint.configuration].map(u64::to_le_bytes).concat();
        header.extend([tokens.len() as u32].iter().chain(tokens).flat_map(|number| number.to_le_bytes()));
        writer.write_all(&header)?;

        // The first serves another question under the same system prompt, and the last the same or the next turn.
        let mut checkpoints = kv_cache.get_checkpoints(sequence);
        if checkpoints.len() > 2 {
            checkpoints.drain(1..checkpoints.len() - 1);
        }
        writer.write_all(&(checkpoints.len() as u32).to_le_bytes())?;
        for (token_count, bytes) in checkpoints {
            writer.write_all(&(token_count as u32).to_le_bytes())?;
            writer.write_all(&(bytes.len() as u64).to_le_bytes())?;
            writer.write_all(bytes)?;
        }
        kv_cache.export_state(sequence, writer)
    })
}

/// A cursor over a body. Each method returns `None` past its end.
struct BodyReader<'a> {
    body: &'a [u8],
    offset: usize,
}

impl BodyReader<'_> {
    fn skip_bytes(&mut self, count: usize) -> Option<Range<usize>> {
        let range = self.offset..self.offset.checked_add(count).filter(|&end| end <= self.body.len())?;
        self.offset = range.end;
        Some(range)
    }

    fn read_u32(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(self.body[self.skip_bytes(4)?].try_into().ok()?))
    }

    fn read_u64(&mut self) -> Option<u64> {
        Some(u64::from_le_bytes(self.body[self.skip_bytes(8)?].try_into().ok()?))
    }
}

pub struct Session {
    pub tokens: Vec<Token>,
    model_fingerprint: u64,
    configuration_fingerprint: u64,
    body: FileBody,
    /// Each checkpoint's token count, and its range in `body`.
    checkpoints: Vec<(usize, Range<usize>)>,
    state_offset: usize,
}

impl Session {
    /// Validates everything that can be validated without changing the KV cache.
    pub fn read(
        path: &Path,
        model_fingerprint: u64,
        context_size: usize,
        vocabulary: &Vocabulary,
    ) -> Result<Self, FileError> {
        let (version, body) = SESSION_FORMAT.load(path)?;
        let problem = match Self::parse(version, body) {
            None => "its body is malformed, so it is damaged".into(),
            Some(session) if session.model_fingerprint != model_fingerprint => "it was saved with another model".into(),
            Some(session)
                if !session.tokens.iter().all(|&token| vocabulary.contains(token) || is_image_token(token)) =>
            {
                "it has a token id outside the vocabulary, so it is damaged".into()
            }
            Some(Self { tokens, .. }) if tokens.len() > context_size => {
                format!("it has {} tokens and the context size is {context_size}; raise n_ctx", tokens.len())
            }
            Some(session) => return Ok(session),
        };
        Err(SESSION_FORMAT.create_invalid_error(path, problem))
    }

    fn parse(version: u32, body: FileBody) -> Option<Self> {
        let mut reader = BodyReader { body: &body, offset: 0 };
        let (model_fingerprint, configuration_fingerprint) = (reader.read_u64()?, reader.read_u64()?);
        let tokens: Vec<_> = (0..reader.read_u32()?).map(|_| reader.read_u32()).collect::<Option<_>>()?;
        let checkpoint_count = if version == 1 { 0 } else { reader.read_u32()? };
        let read_checkpoint = |_| {
            let token_count = Some(reader.read_u32()? as usize).filter(|count| (1..=tokens.len()).contains(count))?;
            let byte_count = reader.read_u64()?.try_into().ok()?;
            Some((token_count, reader.skip_bytes(byte_count)?))
        };
        let checkpoints = (0..checkpoint_count).map(read_checkpoint).collect::<Option<_>>()?;
        let state_offset = reader.offset;
        Some(Self { tokens, model_fingerprint, configuration_fingerprint, body, checkpoints, state_offset })
    }

    /// Imports the state into the sequence, if this backend can use it.
    pub fn restore(&self, kv_cache: &mut KvCacheManager, sequence: SequenceId) {
        let state = &self.body[self.state_offset..];
        let is_compatible = self.configuration_fingerprint == kv_cache.get_fingerprint().configuration;
        if is_compatible
            && !self.tokens.is_empty()
            && !state.is_empty()
            && kv_cache.import_state(sequence, &self.tokens, state)
        {
            for (index, (token_count, range)) in self.checkpoints.iter().enumerate() {
                let kind = if index == 0 { CheckpointKind::SharedPrefix } else { CheckpointKind::PromptEnd };
                kv_cache.import_checkpoint(&self.tokens[..*token_count], kind, &self.body[range.clone()]);
            }
        }
    }
}
