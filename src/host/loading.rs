//! Builds a sampling context on llama.cpp.

use std::path::Path;
use std::sync::Arc;

use serde::Serialize;

use super::{LoadError, LoadOptions};
use crate::backend::{AdapterLoader, Backend, Tokenizer};
use crate::engine::{ChatFormat, SamplingContext, Settings};
use crate::grammar;
use crate::llama::info::ModelDescription;
use crate::llama::{self, Context, LlamaError, LlamaPoolingModel, LlamaProjectorLoader, Model};
use crate::vocab::Token;

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct ModelMetadata {
    pub model: ModelDescription,
    pub thread_count: usize,
    /// These two are zero for a model that does not generate.
    pub context_size: usize,
    pub batch_size: usize,
}

pub struct LoadedModel {
    pub context: SamplingContext,
    pub model: Arc<Model>,
    pub metadata: ModelMetadata,
}

/// `on_progress` gets the fraction loaded so far, and returns false to abort.
pub fn load(options: &LoadOptions, mut on_progress: impl FnMut(f32) -> bool) -> Result<LoadedModel, LoadError> {
    options.validate()?;
    let result = load_with_fallback(options, &mut on_progress);
    llama::trim_heap();
    result
}

/// Retries without the GPU, or without our kernels, if they caused the failure.
fn load_with_fallback(
    options: &LoadOptions,
    on_progress: &mut dyn FnMut(f32) -> bool,
) -> Result<LoadedModel, LoadError> {
    match load_once(options, on_progress) {
        Err(LoadError::Llama(LlamaError::UnsupportedRepacking)) if !options.no_extra_bufts => {
            load_with_fallback(&LoadOptions { no_extra_bufts: true, ..options.clone() }, on_progress)
        }
        Err(LoadError::Llama(LlamaError::Invalid { cause, .. } | LlamaError::Context { cause, .. }))
            if options.to_model_options()?.uses_gpu() =>
        {
            let mut loaded =
                load_with_fallback(&LoadOptions { n_gpu_layers: Some(0), ..options.clone() }, on_progress)?;
            loaded.metadata.model.device_reason = format!("the model did not load on the GPU: {cause}");
            Ok(loaded)
        }
        result => result,
    }
}

fn load_once(options: &LoadOptions, on_progress: &mut dyn FnMut(f32) -> bool) -> Result<LoadedModel, LoadError> {
    let (model_options, context_options) = (options.to_model_options()?, options.to_context_options()?);
    let file_count = 1.0 + f32::from(options.model_draft.is_some());
    let mut load_model = |path: &Path, file_index: f32| {
        Model::load(path, &model_options, &mut |fraction| on_progress((file_index + fraction) / file_count))
            .map(Arc::new)
    };
    let model = load_model(&options.model, 0.0)?;
    let mut settings = create_settings(options, &model);
    let thread_count = context_options.get_thread_count();
    let mut metadata = ModelMetadata { model: model.get_description(), thread_count, context_size: 0, batch_size: 0 };
    if options.vocab_only {
        return Ok(LoadedModel { context: SamplingContext::new(None, model.clone(), settings)?, model, metadata });
    }

    // The sampling context would prepare the vocabulary itself. Here that overlaps with creating the backend.
    let (backend, _prepared) = std::thread::scope(|scope| {
        let prepared = scope.spawn(|| grammar::prepare_vocabulary(model.vocabulary()));
        let backend = Context::new(model.clone(), &context_options);
        // `prepare_vocabulary` builds these last, so the thread that is free first does.
        model.vocabulary().get_slices();
        (backend, prepared.join())
    });
    let backend = match backend {
        Err(LlamaError::Encoder) => None,
        backend => Some(Box::new(backend?) as Box<dyn Backend>),
    };
    model.set_adapters(&options.lora_list)?;
    if let Some(capabilities) = backend.as_ref().map(|backend| backend.get_capabilities()) {
        (metadata.context_size, metadata.batch_size) = (capabilities.context_size, capabilities.batch_size);
        if let Some(path) = &options.model_draft {
            let draft_model = load_model(path, 1.0)?;
            if !are_vocabularies_compatible(&draft_model, &model) {
                return Err(LoadError::DraftVocabularyMismatch);
            }
            let options = context_options.for_draft_model(&model);
            settings.drafter.draft_model = Some(Box::new(Context::new(draft_model, &options)?));
        }
    }
    settings.projector_loader =
        Some(Box::new(LlamaProjectorLoader { model: model.clone(), options: context_options.clone() }));
    let pooling_model = LlamaPoolingModel::new(model.clone(), context_options, options.pooling_type, backend.is_some());
    settings.pooling_model = Some(Box::new(pooling_model));
    settings.adapter_loader = Some(model.clone());
    // Measuring the cost table runs the first large batches, which can exhaust a GPU's memory.
    let to_context_error = |cause| LlamaError::Context { cell_count: metadata.context_size, cause };
    let context =
        SamplingContext::new(backend, model.clone(), settings).map_err(|error| to_context_error(error.to_string()))?;
    Ok(LoadedModel { context, model, metadata })
}

fn create_settings(options: &LoadOptions, model: &Model) -> Settings {
    let [bos_text, eos_text] = model.get_boundary_token_names();
    let custom_template = options.chat_template.clone().filter(|source| !source.is_empty());
    let mut settings = Settings {
        chat: ChatFormat {
            template: custom_template.or_else(|| model.get_chat_template(None)),
            tool_template: model.get_chat_template(Some(c"tool_use")).filter(|_| options.chat_template.is_none()),
            builtin: Some(llama::apply_builtin_template),
            bos_text,
            eos_text,
        },
        speculative: options.speculative,
        concurrency: options.n_parallel,
        context_shift: options.ctx_shift,
        checkpoint_budget: options.get_checkpoint_budget(),
        image_directories: options.image_directories.clone(),
        ..Settings::default()
    };
    let drafter = &mut settings.drafter;
    drafter.learning = options.ngram_learning.unwrap_or(drafter.learning);
    drafter.max_bytes = options.ngram_cache_mb.map_or(drafter.max_bytes, |megabytes| megabytes << 20);
    settings
}

/// Models of one family may pad their vocabularies to different sizes.
fn are_vocabularies_compatible(draft_model: &Model, target_model: &Model) -> bool {
    let (draft, target) = (draft_model.vocabulary(), target_model.vocabulary());
    let common_size = draft.size().min(target.size());
    draft.size().abs_diff(target.size()) <= common_size / 100
        && (0..common_size as Token).all(|token| draft.get_text(token) == target.get_text(token))
}
