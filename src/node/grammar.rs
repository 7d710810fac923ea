//! Grammars, vocabularies and matchers, as `lib/grammar.ts` calls them.
//!
//! JavaScript owns every buffer, and only the JavaScript thread writes to them.

use std::sync::Arc;

use napi::bindgen_prelude::*;
use napi_derive::napi;
use rayon::prelude::*;

use super::error::catch_error;
use super::task::{BlockingTask, spawn_blocking};
use crate::error::SerializedError;
use crate::grammar::{self, Grammar, Mask, PreparedVocabulary, Stepper};
use crate::host::{self, HostResult};
use crate::panics::catch_panic;
use crate::vocab::Vocabulary;

// `#[napi]` treats a bare `&mut` argument as a class instance.
type MaskWords<'a> = &'a mut [u32];
type Logits<'a> = &'a mut [f32];

#[napi]
pub struct NativeGrammar(Arc<Grammar>);

impl NativeGrammar {
    pub fn inner(&self) -> &Arc<Grammar> {
        &self.0
    }
}

#[napi]
pub fn compile_grammar(options_json: String) -> AsyncTask<BlockingTask<NativeGrammar>> {
    spawn_blocking(move || host::compile_grammar(&options_json).map(NativeGrammar))
}

#[napi]
impl NativeGrammar {
    #[napi]
    pub fn accepts(&self, text: String) -> Result<bool> {
        catch_error(|| self.0.accepts(&text))
    }

    #[napi]
    pub fn accepts_prefix(&self, text: String) -> Result<bool> {
        catch_error(|| self.0.accepts_prefix(&text))
    }

    #[napi]
    pub fn matcher(&self, vocabulary: &NativeVocabulary) -> Result<NativeMatcher> {
        catch_error(|| Stepper::new(&self.0, &vocabulary.inner).map(NativeMatcher))
    }
}

#[napi]
pub struct NativeVocabulary {
    inner: Arc<Vocabulary>,
    _prepared: PreparedVocabulary,
}

impl NativeVocabulary {
    pub fn inner(&self) -> &Arc<Vocabulary> {
        &self.inner
    }
}

impl From<Arc<Vocabulary>> for NativeVocabulary {
    fn from(inner: Arc<Vocabulary>) -> Self {
        Self { _prepared: grammar::prepare_vocabulary(&inner), inner }
    }
}

#[cfg(feature = "llama")]
#[napi]
pub fn vocabulary_from_file(path: String) -> AsyncTask<BlockingTask<NativeVocabulary>> {
    spawn_blocking(move || Ok(crate::llama::load_vocabulary(path.as_ref())?.into()))
}

#[napi]
pub fn vocabulary_from_list(list_json: String) -> AsyncTask<BlockingTask<NativeVocabulary>> {
    spawn_blocking(move || Ok(Arc::new(Vocabulary::from_json(&list_json)?).into()))
}

#[napi]
impl NativeVocabulary {
    #[napi]
    pub fn size(&self) -> u32 {
        self.inner.size() as u32
    }

    #[napi]
    pub fn get_eos_tokens(&self) -> Vec<u32> {
        self.inner.get_eos_tokens().to_vec()
    }

    #[napi]
    pub fn text(&self, token: u32) -> Vec<u8> {
        self.inner.get_text(token).to_vec()
    }
}

#[napi(object)]
pub struct Expected {
    pub forced: String,
    pub bytes: Vec<u8>,
}

#[napi(object)]
pub struct CacheStats {
    pub hits: f64,
    pub misses: f64,
}

#[napi]
pub struct NativeMatcher(Stepper);

#[napi]
impl NativeMatcher {
    #[napi]
    pub fn write_mask(&mut self, words: MaskWords) -> Result<()> {
        catch_error(|| self.0.compute_mask()?.write(words))
    }

    #[napi]
    pub fn apply_mask(&mut self, logits: Logits) -> Result<()> {
        catch_error(|| self.0.compute_mask()?.apply(logits))
    }

    #[napi]
    pub fn valid_tokens(&mut self) -> Result<Vec<u32>> {
        catch_error(|| self.0.compute_mask().map(|mask| mask.list_tokens()))
    }

    #[napi]
    pub fn accept(&mut self, token: u32) -> Result<bool> {
        catch_error(|| self.0.consume_token(token))
    }

    #[napi]
    pub fn accept_string(&mut self, text: String) -> Result<bool> {
        catch_error(|| self.0.consume_text(&text))
    }

    #[napi]
    pub fn rollback(&mut self, count: u32) -> Result<()> {
        catch_error(|| self.0.rollback(count as usize))
    }

    #[napi]
    pub fn reset(&mut self) -> Result<()> {
        catch_error(|| self.0.reset())
    }

    #[napi]
    pub fn is_complete(&mut self) -> Result<bool> {
        catch_error(|| self.0.is_complete())
    }

    #[napi]
    pub fn expected(&mut self) -> Result<Expected> {
        catch_error(|| self.0.get_expected()).map(|grammar::Expected { forced, bytes }| Expected { forced, bytes })
    }

    #[napi]
    pub fn fork(&self) -> Result<NativeMatcher> {
        catch_error(|| HostResult::Ok(Self(self.0.clone())))
    }

    #[napi]
    pub fn cache_stats(&self) -> Option<CacheStats> {
        self.0.get_cache_stats().map(|stats| CacheStats { hits: stats.hits as f64, misses: stats.misses as f64 })
    }
}

/// Operates on clones, so `matchers` may advance while the task runs.
#[napi]
pub fn compute_masks(matchers: Vec<ClassInstance<NativeMatcher>>) -> Result<AsyncTask<BlockingTask<NativeMasks>>> {
    let copies: Vec<_> = catch_error(|| HostResult::Ok(matchers.iter().map(|matcher| matcher.0.clone()).collect()))?;
    Ok(spawn_blocking(|| {
        Ok(NativeMasks(copies.into_par_iter().map(|mut copy| catch_panic(|| copy.compute_mask())).collect()))
    }))
}

#[napi]
pub struct NativeMasks(Vec<HostResult<Mask>>);

#[napi]
impl NativeMasks {
    /// Throws the error of the matcher at `index`, if it failed.
    #[napi]
    pub fn write_row(&self, index: u32, words: MaskWords) -> Result<()> {
        catch_error(|| HostResult::Ok(self.0[index as usize].as_ref().map_err(SerializedError::clone)?.write(words)?))
    }
}
