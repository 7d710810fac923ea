//! Converts a directory of safetensors to GGUF, as `lib/node/packages.ts` declares it.

use std::path::PathBuf;
use std::sync::Arc;

use napi::bindgen_prelude::*;
use napi_derive::napi;
use serde_json::json;

use super::error::catch_error;
use super::task::{BlockingTask, spawn_blocking};
use crate::host::JobProgress;
use crate::llama::convert::{Checkpoint, Quant};

#[napi]
pub fn inspect_checkpoint(directory: String) -> AsyncTask<BlockingTask<String>> {
    spawn_blocking(move || {
        let checkpoint = Checkpoint::open(directory.as_ref())?;
        let description = json!({
            "weight_files": checkpoint.get_weight_files(),
            "default_quant": checkpoint.get_default_quant().get_name(),
            "has_projector": checkpoint.has_projector(),
        });
        Ok(description.to_string())
    })
}

struct ConversionJob {
    directory: PathBuf,
    name: String,
    quant: Quant,
    output_paths: [PathBuf; 2],
    progress: JobProgress,
}

#[napi]
pub struct Conversion(Arc<ConversionJob>);

#[napi]
impl Conversion {
    #[napi(constructor)]
    pub fn new(
        directory: String,
        name: String,
        quant: String,
        model_path: String,
        projector_path: String,
    ) -> Result<Self> {
        let quant = catch_error(|| quant.parse())?;
        Ok(Self(Arc::new(ConversionJob {
            directory: directory.into(),
            name,
            quant,
            output_paths: [model_path.into(), projector_path.into()],
            progress: JobProgress::default(),
        })))
    }

    #[napi]
    pub fn run(&self) -> AsyncTask<BlockingTask<()>> {
        let job = self.0.clone();
        spawn_blocking(move || {
            let (checkpoint, paths) =
                (Checkpoint::open(&job.directory)?, job.output_paths.each_ref().map(PathBuf::as_path));
            Ok(checkpoint.convert(&job.name, job.quant, paths, |fraction| job.progress.report(fraction))?)
        })
    }

    #[napi]
    pub fn progress(&self) -> f64 {
        self.0.progress.get_fraction()
    }

    #[napi]
    pub fn cancel(&self) {
        self.0.progress.cancel();
    }
}
