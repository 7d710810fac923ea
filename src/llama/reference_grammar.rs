//! llama.cpp's own grammar sampler, the baseline of the mask benchmark.

use std::ffi::CString;
use std::path::Path;
use std::ptr::NonNull;

use llama_cpp_sys_2::*;

use super::shim;
use crate::vocab::Token;

pub struct ReferenceVocabulary(NonNull<llama_model>);

impl ReferenceVocabulary {
    pub fn load(path: &Path) -> Option<Self> {
        super::init();
        let path = CString::new(path.as_os_str().as_encoded_bytes()).ok()?;
        // SAFETY: llama.cpp is initialized, and the path outlives the call.
        let model = unsafe {
            let params = llama_model_params { vocab_only: true, ..llama_model_default_params() };
            shim::tramline_load_model(path.as_ptr(), params)
        };
        NonNull::new(model).map(Self)
    }

    /// `None` if llama.cpp rejects the grammar.
    pub fn compile_grammar(&self, gbnf: &str) -> Option<ReferenceGrammar<'_>> {
        let gbnf = CString::new(gbnf).ok()?;
        // SAFETY: the model is alive, and the strings outlive the call.
        let (sampler, token_count) = unsafe {
            let vocab = llama_model_get_vocab(self.0.as_ptr());
            (llama_sampler_init_grammar(vocab, gbnf.as_ptr(), c"root".as_ptr()), llama_vocab_n_tokens(vocab))
        };
        Some(ReferenceGrammar {
            sampler: NonNull::new(sampler)?,
            token_count,
            candidates: Vec::new(),
            _vocabulary: self,
        })
    }
}

impl Drop for ReferenceVocabulary {
    fn drop(&mut self) {
        // SAFETY: grammars borrow the vocabulary, so none exists.
        unsafe { llama_model_free(self.0.as_ptr()) }
    }
}

pub struct ReferenceGrammar<'a> {
    sampler: NonNull<llama_sampler>,
    token_count: llama_token,
    /// The result of `compute_mask` at this position, or empty.
    candidates: Vec<llama_token_data>,
    _vocabulary: &'a ReferenceVocabulary,
}

impl ReferenceGrammar<'_> {
    pub fn compute_mask(&mut self) {
        self.candidates.clear();
        self.candidates.extend((0..self.token_count).map(|id| llama_token_data { id, logit: 0.0, p: 0.0 }));
        let (data, size) = (self.candidates.as_mut_ptr(), self.candidates.len());
        // SAFETY: the sampler is alive, and the array has `size` entries with ids of its vocabulary.
        unsafe {
            llama_sampler_apply(
                self.sampler.as_ptr(),
                &mut llama_token_data_array { data, size, selected: -1, sorted: false },
            )
        }
    }

    /// Accepts a token that `compute_mask` has just allowed. llama.cpp would throw or abort on any other.
    pub fn accept_token(&mut self, token: Token) -> bool {
        let is_allowed = self.candidates.get(token as usize).is_some_and(|candidate| candidate.logit == 0.0);
        if is_allowed {
            self.candidates.clear();
            // SAFETY: the sampler is alive, and its grammar allows the token.
            unsafe { llama_sampler_accept(self.sampler.as_ptr(), token as llama_token) }
        }
        is_allowed
    }
}

impl Drop for ReferenceGrammar<'_> {
    fn drop(&mut self) {
        // SAFETY: the sampler has no other owner.
        unsafe { llama_sampler_free(self.sampler.as_ptr()) }
    }
}
