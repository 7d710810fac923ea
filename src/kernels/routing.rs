//! Assigns the results of a matrix multiplication to weight matrices, and splits them into sweeps.

use std::ops::Range;

/// Inputs per sweep, few enough that their sums stay in the L1 cache.
const MAX_SWEEP_SIZE: usize = 96;

/// Identifies the contents of a tensor: operations that get equal ids may reuse work.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ContentId {
    pub forward_pass: u64,
    pub address: usize,
}

/// Which results a matrix multiplication has. Each result is a row of the output.
#[derive(Clone, Copy)]
pub enum Routing<'a> {
    /// One per input.
    All,
    /// One per input, but only the elements in the input's bit mask are needed. Others may be left unwritten.
    Masked(&'a [Option<&'a [u32]>]),
    /// The weights are a stack of matrices. There is one result per token and selected expert.
    Experts {
        /// Per token, the indices of its experts. A token has one input for all of them, or one for each.
        expert_ids: &'a [&'a [i32]],
        id: ContentId,
    },
}

/// One read of a weight matrix, for a range of `RouteTable::results`.
pub struct Sweep {
    pub matrix_index: usize,
    pub range: Range<usize>,
}

#[derive(Default)]
pub struct RouteTable {
    /// Result indices, sorted by matrix.
    pub results: Vec<u32>,
    pub sweeps: Vec<Sweep>,
}

/// Equal keys give equal route tables.
pub type RouteKey = (Option<ContentId>, usize);

impl Routing<'_> {
    pub(super) fn get_key(self, input_count: usize) -> RouteKey {
        match self {
            Self::Experts { expert_ids, id } => (Some(id), expert_ids.len() * expert_ids[0].len()),
            Self::All | Self::Masked(_) => (None, input_count),
        }
    }

    pub(super) fn build_table(self, result_count: usize, table: &mut RouteTable) {
        let get_matrix_index = |result: u32| match self {
            Self::Experts { expert_ids, .. } => {
                expert_ids[result as usize / expert_ids[0].len()][result as usize % expert_ids[0].len()]
            }
            Self::All | Self::Masked(_) => 0,
        };
        let RouteTable { results, sweeps } = table;
        results.clear();
        results.extend(0..result_count as u32);
        results.sort_by_cached_key(|&result| get_matrix_index(result));
        sweeps.clear();
        let mut start = 0;
        for group in results.chunk_by(|&a, &b| get_matrix_index(a) == get_matrix_index(b)) {
            // A multiple of 4 keeps the tiles full.
            let sweep_size = group.len().div_ceil(group.len().div_ceil(MAX_SWEEP_SIZE)).next_multiple_of(4);
            for sweep in group.chunks(sweep_size) {
                sweeps.push(Sweep {
                    matrix_index: get_matrix_index(sweep[0]) as usize,
                    range: start..start + sweep.len(),
                });
                start += sweep.len();
            }
        }
    }
}
