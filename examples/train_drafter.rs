//! Trains the drafter's initial weights on `training_requests.jsonl`.
//! Those requests are model-written, and share no case with the benchmark.
//!
//!     cargo run --release --example train_drafter -- MODEL.gguf [DRAFT_MODEL.gguf]
//!
//! It resumes from the current `src/draft/weights.json` and rewrites that file. Run it on several models in turn.

use std::error::Error;

use serde::Deserialize;
use serde_json::{Value, json};
use tramline::draft::Drafter;
use tramline::engine::{Event, SamplingContext, Usage, parse_options};
use tramline::host::{LoadOptions, LoadedModel, load};

#[derive(Deserialize)]
struct Task {
    system: String,
    constraint: Value,
    users: Vec<String>,
}

/// Returns the usage of a completion, and the default for another command.
fn run_command(context: &mut SamplingContext, command: Value) -> Result<Usage, Box<dyn Error>> {
    context.queue().submit(0, parse_options(&json!({ "command": command, "is_tracked": false }).to_string())?)?;
    loop {
        context.step();
        let queue = context.queue();
        match std::iter::repeat_with(|| queue.take_events()).take_while(|events| !events.is_empty()).flatten().last() {
            Some(Event::Finish { usage, .. }) => return Ok(usage),
            Some(Event::Done { .. }) => return Ok(Usage::default()),
            Some(Event::Error { error, .. }) => return Err(error.message.into()),
            _ => {}
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut paths = std::env::args_os().skip(1).map(Into::into);
    let model = paths.next().ok_or("usage: train_drafter MODEL.gguf [DRAFT_MODEL.gguf]")?;
    let LoadedModel { mut context, .. } =
        load(&LoadOptions { model, model_draft: paths.next(), n_ctx: Some(1024), ..LoadOptions::default() }, |_| true)?;
    let mut tasks: Vec<Task> =
        include_str!("training_requests.jsonl").lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    // Shuffled on each run, so that the final updates do not always come from the same task.
    let seed = std::process::id().into();
    tasks.sort_by_key(|task| xxhash_rust::xxh3::xxh3_64_with_seed(task.system.as_bytes(), seed));

    let (mut token_count, mut forward_pass_count, mut rejected_count) = (0, 0, 0);
    for (index, task) in tasks.iter().enumerate() {
        // Also train on requests with an empty n-gram cache.
        if index % 6 == 0 {
            run_command(&mut context, json!("clear_cache"))?;
        }
        for user in &task.users {
            let messages = json!([{ "role": "system", "content": task.system }, { "role": "user", "content": user }]);
            let request = json!({ "messages": messages, "constraint": task.constraint, "n_predict": 160, "sampling": { "temperature": 0 } });
            let usage = run_command(&mut context, json!({ "complete": request }))?;
            token_count += usage.generated_tokens;
            forward_pass_count += usage.decode_passes;
            rejected_count += usage.draft_tokens - usage.accepted_draft_tokens;
        }
    }
    println!(
        "{token_count} tokens in {forward_pass_count} forward passes, with {rejected_count} rejected draft tokens"
    );

    let Value::Object(weights) = json!(context.drafter().map(Drafter::get_weights)) else {
        return Err("the weights did not serialize to a JSON object".into());
    };
    let rows = weights.iter().map(|(feature_kind, row)| {
        let rounded = row
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_f64)
            .map(|weight| ((weight * 100.0).round() / 100.0 + 0.0).to_string());
        format!("\"{feature_kind}\": [{}]", rounded.collect::<Vec<_>>().join(","))
    });
    std::fs::write("src/draft/weights.json", format!("{{\n{}\n}}\n", rows.collect::<Vec<_>>().join(",\n")))?;
    Ok(())
}
