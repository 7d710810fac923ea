//! Maps each sequence of a batch to its KV cells, for the attention kernel.

use std::ops::Range;
use std::ptr;
use std::sync::OnceLock;

use llama_cpp_sys_2::*;

use super::shim::tramline_find_cells;
use super::tensor::Tensor;
use crate::backend::BatchEntry;
use crate::kernels::{AttentionSpan, StridedRows};

/// Layers share attention masks: one for full attention, and one for a sliding window.
const MAX_MASK_COUNT: usize = 4;
const NO_CELL: u32 = u32::MAX;

struct SequenceMetadata {
    sequence_id: llama_seq_id,
    queries: Range<usize>,
    position_count: usize,
}

/// Valid for one forward pass.
#[derive(Default)]
pub struct AttentionMetadata {
    /// The address of the context's memory.
    memory: usize,
    sequences: Vec<SequenceMetadata>,
    /// Keyed by mask address. The first thread that needs an entry computes it.
    span_cache: [OnceLock<(usize, Vec<AttentionSpan>)>; MAX_MASK_COUNT],
}

impl AttentionMetadata {
    pub fn new(entries: &[BatchEntry], memory: llama_memory_t) -> Self {
        let mut end = 0;
        let describe_entry = |entry: &BatchEntry| {
            end += entry.tokens.len();
            let (sequence_id, position_count) = (entry.sequence as llama_seq_id, entry.start + entry.tokens.len());
            SequenceMetadata { sequence_id, queries: end - entry.tokens.len()..end, position_count }
        };
        Self {
            memory: memory.expose_provenance(),
            sequences: entries.iter().map(describe_entry).collect(),
            span_cache: Default::default(),
        }
    }

    /// # Safety
    /// `op` is the running attention of this forward pass.
    pub unsafe fn get_spans(&self, op: Tensor) -> Option<&[AttentionSpan]> {
        let (query_count, keys, mask) = (op.get_source(0)?.get_shape()[1], op.get_source(1)?, op.get_source(3)?);
        // A vision encoder has no sequences, and a copy of its mask in every layer.
        self.sequences.first()?;
        let address = ptr::from_ref(mask.0).addr();
        // SAFETY: guaranteed by the caller.
        let mask = unsafe { mask.get_strided_rows(GGML_TYPE_F16) }.filter(|mask| mask.head_count == 1)?;
        let gather_spans = || {
            let covers_whole_batch = self.sequences.last().is_some_and(|sequence| sequence.queries.end == query_count);
            // SAFETY: guaranteed by the caller.
            let sequence_spans = self
                .sequences
                .iter()
                .map(|sequence| unsafe { self.gather_span(sequence, keys, mask) }.filter(|_| covers_whole_batch));
            // For an unknown KV cache type, every query attends to every row.
            let gather_dense_span = || {
                vec![AttentionSpan::gather(
                    mask,
                    0..query_count,
                    &Vec::from_iter((0..keys.get_shape()[1] as u32).map(Some)),
                )]
            };
            (address, sequence_spans.collect::<Option<_>>().unwrap_or_else(gather_dense_span))
        };
        self.span_cache
            .iter()
            .map(|entry| entry.get_or_init(gather_spans))
            .find(|entry| entry.0 == address)
            .map(|entry| &entry.1[..])
    }

    unsafe fn gather_span(
        &self,
        sequence: &SequenceMetadata,
        keys: Tensor,
        mask: StridedRows<u16>,
    ) -> Option<AttentionSpan> {
        // An encoder has no KV cache, so its keys are the rows of the batch.
        if self.memory == 0 {
            let rows = Vec::from_iter(sequence.queries.clone().map(|row| Some(row as u32)));
            return Some(AttentionSpan::gather(mask, sequence.queries.clone(), &rows));
        }
        let (memory, mut cells) =
            (ptr::with_exposed_provenance_mut(self.memory), vec![NO_CELL; sequence.position_count]);
        // SAFETY: the memory has this sequence, and is not modified during a forward pass.
        let is_found =
            unsafe { tramline_find_cells(memory, keys.0, sequence.sequence_id, cells.as_mut_ptr(), cells.len()) };
        let cells: Vec<_> = cells.into_iter().map(|cell| (cell != NO_CELL).then_some(cell)).collect();
        is_found.then(|| AttentionSpan::gather(mask, sequence.queries.clone(), &cells))
    }
}
