//! The input of a forward pass besides its token ids.

use llama_cpp_sys_2::llama_pos;

use crate::backend::{BatchEntry, ImageSpan};

/// M-RoPE has this many positions per embedding. Other models read only the first section.
const SECTION_COUNT: usize = 4;

pub struct BatchInput<'a> {
    /// Indexed by section, then token. Token ids have one section.
    pub positions: Vec<llama_pos>,
    /// One row per token, to use instead of the token ids.
    pub embeddings: Option<&'a [f32]>,
    /// Whether the tokens attend to each other, although the model is causal.
    pub is_non_causal: bool,
}

impl<'a> BatchInput<'a> {
    /// `get_first_position` gives the position of an entry's first token.
    pub fn from_text(entries: &[BatchEntry], get_first_position: impl Fn(&BatchEntry) -> llama_pos) -> Self {
        let positions = entries.iter().flat_map(|entry| (get_first_position(entry)..).take(entry.tokens.len()));
        Self { positions: positions.collect(), embeddings: None, is_non_causal: false }
    }

    /// Replaces the token ids of a text batch.
    pub fn with_embeddings(self, embeddings: &'a [f32]) -> Self {
        Self { positions: self.positions.repeat(SECTION_COUNT), embeddings: Some(embeddings), ..self }
    }

    /// The part of `span` that `entry` covers. `first_position` is that of the chunk's first token.
    pub fn from_image(entry: &BatchEntry, span: &'a ImageSpan, first_position: llama_pos) -> Self {
        let (shape, offset) = (span.chunk.get_shape(), entry.start - span.start);
        let indices = offset..offset + entry.tokens.len();
        let embeddings = span.chunk.get_embeddings().expect("a chunk is encoded before it is scheduled");
        let row_length = embeddings.len() / shape.token_count;
        let rows: Vec<_> =
            indices.clone().map(|index| span.chunk.get_position(first_position as usize, index)).collect();
        Self {
            positions: (0..SECTION_COUNT)
                .flat_map(|section| rows.iter().map(move |row| row[section] as llama_pos))
                .collect(),
            embeddings: Some(&embeddings[indices.start * row_length..indices.end * row_length]),
            is_non_causal: !shape.is_causal,
        }
    }
}
