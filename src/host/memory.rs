//! Estimates the memory that `load` would use.

use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use super::context::to_json;
use super::{HostResult, LoadOptions};
use crate::backend::ProjectorOptions;
use crate::engine::parse_options;
use crate::llama::{MemoryEstimate, Model, ModelOptions};

#[derive(Deserialize)]
struct EstimateRequest {
    options: LoadOptions,
    projector: Option<ProjectorOptions>,
}

/// Blocks while the files' metadata is read. Returns the JSON of a `MemoryEstimate`.
pub fn estimate_memory(request_json: &str) -> HostResult<String> {
    let EstimateRequest { options, projector } = parse_options(request_json)?;
    options.validate()?;
    let model_options = ModelOptions { is_simulated: true, vocabulary_only: false, ..options.to_model_options()? };
    let load_model = |path: &Path| Model::load(path, &model_options, &mut |_| true).map(Arc::new);
    let (model, mut context_options) = (load_model(&options.model)?, options.to_context_options()?);
    let mut estimate = MemoryEstimate::new();
    if let Some(projector) = &projector {
        context_options.image_batch_size = estimate.add_projector(&model, projector)?;
    }
    if let Some(path) = &options.model_draft {
        estimate.add_model(load_model(path)?, &context_options.for_draft_model(&model), None)?;
    }
    estimate.add_model(model, &context_options, options.get_checkpoint_budget())?;
    Ok(to_json(estimate))
}
