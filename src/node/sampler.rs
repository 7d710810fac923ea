//! The sampler chain over caller-supplied logits.

use napi::bindgen_prelude::*;
use napi_derive::napi;

use super::error::catch_error;
use super::grammar::NativeVocabulary;
use crate::engine::parse_options;
use crate::host::HostResult;
use crate::sampling::{Sampler, StandaloneSampler};

// `#[napi]` treats a bare reference as a class instance.
type Logits<'a> = &'a [f32];

#[napi]
pub struct NativeSampler(StandaloneSampler);

#[napi]
pub fn create_sampler(options_json: String, vocabulary: Option<&NativeVocabulary>) -> Result<NativeSampler> {
    let vocabulary = vocabulary.map(|vocabulary| vocabulary.inner().clone());
    catch_error(|| {
        HostResult::Ok(NativeSampler(StandaloneSampler::new(Sampler::new(parse_options(&options_json)?, vocabulary)?)))
    })
}

#[napi]
impl NativeSampler {
    #[napi]
    pub fn accept(&mut self, tokens: Vec<u32>) {
        self.0.accept(&tokens);
    }

    #[napi]
    pub fn sample(&mut self, logits: Logits, negative_logits: Option<Logits>) -> Result<u32> {
        catch_error(|| self.0.sample(logits, negative_logits))
    }
}
