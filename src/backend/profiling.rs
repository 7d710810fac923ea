//! Measures a backend's cost table by timing forward passes.

use std::sync::atomic::AtomicBool;
use std::time::Instant;

use super::{Backend, BackendError, BatchEntry, CostTable};

const BATCH_SIZES: [usize; 8] = [1, 2, 4, 8, 16, 32, 64, 128];
/// llama.cpp builds a graph in the first pass of a shape, and CUDA captures it in the second.
const WARM_UP_COUNT: usize = 2;
const SAMPLE_COUNT: usize = 3;
/// After this long, larger batches are extrapolated.
const MAX_SECONDS: f32 = 1.5;

/// Every sequence must be empty, and is empty afterwards.
pub fn measure_cost_table(backend: &mut dyn Backend) -> Result<CostTable, BackendError> {
    let (capabilities, start_time) = (backend.get_capabilities(), Instant::now());
    let mut time_forward = |token_count: usize| {
        let (tokens, output_masks) = (&vec![0; token_count], &vec![None; token_count.min(capabilities.max_outputs)]);
        let (entry, pass_start) =
            (BatchEntry { sequence: 0, start: 0, tokens, output_masks, ..BatchEntry::default() }, Instant::now());
        let result = backend.forward(&[entry], &AtomicBool::new(false));
        let seconds = pass_start.elapsed().as_secs_f32();
        backend.truncate(0, 0);
        result.map(|()| seconds)
    };

    let mut samples: Vec<(usize, f32)> = Vec::new();
    for token_count in BATCH_SIZES.into_iter().filter(|&count| count <= capabilities.batch_size) {
        if samples.len() >= 2 && start_time.elapsed().as_secs_f32() > MAX_SECONDS {
            break;
        }
        // Noise only adds time, and the first passes also load kernels.
        let mut seconds = f32::INFINITY;
        for _ in 0..WARM_UP_COUNT + SAMPLE_COUNT {
            seconds = seconds.min(time_forward(token_count)?);
        }
        samples.push((token_count, seconds.max(samples.last().map_or(f32::MIN_POSITIVE, |sample| sample.1))));
    }

    let mut change_seconds = f32::INFINITY;
    for &(token_count, seconds) in &samples[..2] {
        let warm_up_seconds: f32 = (0..WARM_UP_COUNT).map(|_| time_forward(token_count)).sum::<Result<_, _>>()?;
        change_seconds = change_seconds.min(warm_up_seconds - WARM_UP_COUNT as f32 * seconds);
    }

    let unit = samples[0].1;
    samples.iter_mut().for_each(|sample| sample.1 /= unit);
    let mut table = CostTable::from_samples(&samples);
    table.shape_change_cost = change_seconds.max(0.0) / unit;
    Ok(table)
}
