//! Times a model's forward pass by its token count, with each set of kernels, beside this machine's memory bandwidth.
//!
//!     cargo run --release --example forward_latency -- MODEL.gguf [CONTEXT_TOKENS] [KERNELS] [CACHE_TYPE]

use std::hint::black_box;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use tramline::backend::{Backend, BatchEntry};
use tramline::kernels::InstructionSet;
use tramline::llama::{Context, ContextOptions, Model, ModelOptions};

const USAGE: &str = "usage: forward_latency MODEL.gguf [CONTEXT_TOKENS] [KERNELS] [CACHE_TYPE]";
const TOKEN_COUNTS: [usize; 6] = [1, 2, 4, 8, 16, 32];

fn measure_median_seconds(run_count: usize, mut work: impl FnMut()) -> f64 {
    let measure_seconds = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    let mut times: Vec<_> = (0..run_count).map(measure_seconds).collect();
    times.sort_by(f64::total_cmp);
    times[run_count / 2]
}

/// In bytes per second, with every core reading its own partition of a buffer far larger than the caches.
fn measure_bandwidth() -> f64 {
    const BUFFER_SIZE: usize = 1 << 30;
    let mut memory = memmap2::MmapMut::map_anon(BUFFER_SIZE).expect("1 GiB of memory is available");
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory.fill(1);
    let words: &[u64] = bytemuck::cast_slice(&memory);
    // One word per cache line, in four streams, so that only memory is timed.
    let read_partition = |words: &[u64]| {
        let stride = words.len() / 4;
        let read_streams = |offset| (0..4).map(|stream| words[stream * stride + offset]).sum::<u64>();
        (0..stride).step_by(8).map(read_streams).sum::<u64>()
    };
    let seconds = measure_median_seconds(7, || {
        std::thread::scope(|scope| {
            for partition in words.chunks(words.len() / num_cpus::get()) {
                scope.spawn(move || black_box(read_partition(partition)));
            }
        })
    });
    BUFFER_SIZE as f64 / seconds
}

fn run_forward(context: &mut Context, start: usize, tokens: &[u32], output_count: usize) {
    let rollback_count = output_count.saturating_sub(1).min(context.get_capabilities().max_rollback);
    let entry =
        BatchEntry { sequence: 0, start, tokens, output_masks: &vec![None; output_count], rollback_count, image: None };
    context.forward(&[entry], &AtomicBool::new(false)).expect("the forward pass succeeds");
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let path = Path::new(arguments.first().ok_or(USAGE)?);
    let prompt_length = arguments.get(1).map_or(Ok(300), |text| text.parse())?;
    let tokens: Vec<_> = (0..prompt_length as u32 + 1024).map(|index| 1000 + index * 37 % 5000).collect();
    let mut context_options = ContextOptions { context_size: Some(tokens.len()), ..ContextOptions::default() };
    if let Some(name) = arguments.get(3) {
        let cache_type = serde_json::from_value(name.as_str().into())?;
        (context_options.cache.keys, context_options.cache.values) = (cache_type, cache_type);
    }

    println!("{:12} {:>13} {:>9}  ms for {TOKEN_COUNTS:?} tokens", "kernels", "prefill tok/s", "limit ms");
    for kernels in InstructionSet::available().into_iter().map(Some).chain([None]) {
        let name = kernels.map_or("ggml", InstructionSet::name);
        if arguments.get(2).is_some_and(|requested| requested != name) {
            continue;
        }
        let options = ModelOptions { kernels, gpu_layers: Some(0), ..ModelOptions::default() };
        let mut context = Context::new(Arc::new(Model::load(path, &options, &mut |_| true)?), &context_options)?;
        let capabilities = context.get_capabilities();
        let min_seconds = capabilities.weight_bytes as f64 / measure_bandwidth();
        let prefill_seconds = measure_median_seconds(if prompt_length > 2000 { 1 } else { 3 }, || {
            context.truncate(0, 0);
            for (index, batch) in tokens[..prompt_length].chunks(capabilities.batch_size).enumerate() {
                run_forward(&mut context, index * capabilities.batch_size, batch, 0);
            }
        });
        let mut length = prompt_length;
        let latencies = TOKEN_COUNTS.map(|token_count| {
            1e3 * measure_median_seconds(15, || {
                // A recurrent state cannot return to the prompt, so its context grows.
                length = if capabilities.is_recurrent { length } else { prompt_length };
                context.truncate(0, length);
                run_forward(&mut context, length, &tokens[length..][..token_count], token_count);
                length += token_count;
            })
        });
        println!(
            "{name:12} {:13.0} {:9.1}  {latencies:.1?}",
            prompt_length as f64 / prefill_seconds,
            1e3 * min_seconds
        );
    }
    Ok(())
}
