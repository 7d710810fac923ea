//! A packed matrix times input rows, partitioned among the workers by panel.

use std::cell::Cell;

use super::matrix::Matrix;
use super::output::Output;
use super::panel::{PANEL_ROWS, PanelMatmul, Sums};
use super::routing::{ContentId, Routing};
use super::worker::{PreparedInputs, Worker};

pub struct Matmul<'a> {
    pub matrix: Matrix,
    pub packed: &'a [u8],
    pub inputs: &'a [&'a [f32]],
    pub input_id: ContentId,
    pub routing: Routing<'a>,
    pub output: Output<'a>,
}

#[derive(Default)]
struct Scratch {
    input_indices: Vec<u32>,
    masked_results: Vec<u32>,
    sums: Vec<Sums>,
}

thread_local! {
    static SCRATCH: Cell<Scratch> = Cell::default();
}

impl Matmul<'_> {
    /// Returns the number of distinct matrices that it read.
    pub fn run(&self, mut worker: Worker) -> usize {
        let Self { matrix, inputs, routing, .. } = *self;
        if inputs.is_empty() {
            return 0;
        }
        let (instructions, panel_count, panel_size) =
            (worker.instructions(), matrix.count_panels(), matrix.get_panel_size());
        let encoding = matrix.format.get_encoding();
        let PreparedInputs { groups, row_scales, routes } =
            worker.prepare_inputs(inputs, self.input_id, encoding, routing);
        let results_per_input = (routes.results.len() / inputs.len()) as u32;

        // Tasks are ordered by stripe of panels first, so that each worker's partition has a part of every sweep.
        let stripe_size = panel_count.div_ceil(worker.thread_count());
        let tasks_per_stripe = routes.sweeps.len() * stripe_size;
        let mut scratch = SCRATCH.take();
        worker.run_tasks(panel_count.div_ceil(stripe_size) * tasks_per_stripe, |task| {
            let sweep = &routes.sweeps[task % tasks_per_stripe / stripe_size];
            let panel_index = task / tasks_per_stripe * stripe_size + task % stripe_size;
            if panel_index >= panel_count {
                return;
            }
            let Scratch { input_indices, masked_results, sums } = &mut scratch;
            let mut results = &routes.results[sweep.range.clone()];
            if let Routing::Masked(masks) = routing {
                masked_results.clear();
                masked_results.extend(
                    results.iter().filter(|&&result| masks[result as usize].is_none_or(|mask| mask[panel_index] != 0)),
                );
                results = masked_results;
            }
            if results.is_empty() {
                return;
            }
            let input_indices = if results_per_input == 1 {
                results
            } else {
                input_indices.clear();
                input_indices.extend(results.iter().map(|result| result / results_per_input));
                input_indices
            };
            sums.clear();
            sums.resize(results.len(), Sums::default());
            let panel = &self.packed[(sweep.matrix_index * panel_count + panel_index) * panel_size..][..panel_size];
            matrix
                .format
                .multiply_panel(instructions, PanelMatmul { panel, inputs, groups, row_scales, input_indices, sums });
            let row_count = PANEL_ROWS.min(matrix.row_count - panel_index * PANEL_ROWS);
            for (&result, Sums(sums)) in results.iter().zip(sums) {
                let start = result as usize * matrix.row_count + panel_index * PANEL_ROWS;
                // SAFETY: a result is in one sweep only, and each panel of a sweep is one task.
                unsafe {
                    // The constant length avoids a call of `memcpy`.
                    if row_count == PANEL_ROWS {
                        self.output.write(start, sums)
                    } else {
                        self.output.write(start, &sums[..row_count])
                    }
                }
            }
        });
        SCRATCH.set(scratch);
        routes.sweeps.chunk_by(|a, b| a.matrix_index == b.matrix_index).count()
    }
}
