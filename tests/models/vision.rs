//! Images on small random models, against llama.cpp's own evaluation of a multimodal prompt.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::path::Path;

use image::RgbImage;
use llama_cpp_sys_2::*;
use serde_json::{Value, json};
use tramline::engine::SamplingContext;
use tramline::host::LoadOptions;

use super::{for_each_model, load_context};
use crate::support::images::{create_data_url, create_noise_image};
use crate::support::models::Family;
use crate::support::projectors::{ProjectorKind, write_projector};
use crate::support::{Completion, complete, run_command, try_complete_all};

/// Smaller than an image, so that a causal one takes several forward passes.
const BATCH_SIZE: usize = 40;
const CONTEXT_SIZE: usize = 512;

/// M-RoPE with recurrent state, M-RoPE alone, plain positions, and a non-causal image beyond the sliding window.
fn for_each_vision_model(test: impl Fn(&Path, &Path, &[RgbImage])) {
    let families = [Family::Qwen35, Family::Qwen2Vl, Family::Qwen3Moe, Family::Gemma2];
    for_each_model(&families, &[LLAMA_FTYPE_MOSTLY_F16], |family, path| {
        let (kind, image_count) =
            if family == Family::Gemma2 { (ProjectorKind::Gemma3, 1) } else { (ProjectorKind::Qwen2Vl, 2) };
        let projector = write_projector(kind, family.get_embedding_size(), path.parent().unwrap()).unwrap();
        test(path, &projector, &[create_noise_image(48, 28, 1), create_noise_image(12, 20, 2)][..image_count]);
    });
}

fn load_vision_context(model: &Path, projector: &Path, options: LoadOptions) -> SamplingContext {
    let options =
        LoadOptions { n_ctx: Some(4 * CONTEXT_SIZE), n_batch: Some(BATCH_SIZE), n_parallel: Some(3), ..options };
    let mut context = load_context(model, options);
    run_command(&mut context, json!({ "set_projector": { "path": projector } })).unwrap();
    context
}

fn create_prompt(image_count: usize, question: &str) -> String {
    format!("a b c{} {question}", "<__media__>d e".repeat(image_count))
}

fn create_request(images: &[RgbImage], question: &str) -> Value {
    let urls: Vec<_> = images.iter().cloned().map(create_data_url).collect();
    let constraint = json!({ "regex": "( a b [a-f]{1,3}){4}" });
    json!({ "prompt": create_prompt(images.len(), question), "media_paths": urls, "constraint": constraint, "n_probs": 3 })
}

/// The next token's probabilities from mtmd's helper, which assigns the positions and the attention mode itself.
fn compute_reference_probabilities(model: &Path, projector: &Path, images: &[RgbImage], prompt: &str) -> Vec<f32> {
    let [model, projector] = [model, projector].map(|path| CString::new(path.to_str().unwrap()).unwrap());
    // SAFETY: each object is used before it is freed, and the lengths are those of the arrays.
    unsafe {
        let model = llama_model_load_from_file(
            model.as_ptr(),
            llama_model_params { use_extra_bufts: false, n_gpu_layers: 0, ..llama_model_default_params() },
        );
        let context = llama_init_from_model(
            model,
            llama_context_params { n_threads: 1, n_threads_batch: 1, ..llama_context_default_params() },
        );
        let vision = mtmd_init_from_file(
            projector.as_ptr(),
            model,
            mtmd_context_params { n_threads: 1, use_gpu: false, ..mtmd_context_params_default() },
        );
        let bitmaps: Vec<_> =
            images.iter().map(|image| mtmd_bitmap_init(image.width(), image.height(), image.as_ptr())).collect();
        let text = mtmd_input_text {
            text: prompt.as_ptr().cast(),
            text_len: prompt.len(),
            add_special: true,
            parse_special: true,
        };
        let chunks = mtmd_input_chunks_init();
        assert_eq!(mtmd_tokenize(vision, chunks, &text, bitmaps.as_ptr().cast(), bitmaps.len()), 0);
        assert_eq!(mtmd_helper_eval_chunks(vision, context, chunks, 0, 0, CONTEXT_SIZE as i32, true, &mut 0), 0);
        let token_count = llama_vocab_n_tokens(llama_model_get_vocab(model)) as usize;
        let logits = std::slice::from_raw_parts(llama_get_logits_ith(context, -1), token_count);
        let total: f32 = logits.iter().map(|logit| logit.exp()).sum();
        let probabilities = logits.iter().map(|logit| logit.exp() / total).collect();
        bitmaps.into_iter().for_each(|bitmap| mtmd_bitmap_free(bitmap));
        mtmd_input_chunks_free(chunks);
        mtmd_free(vision);
        llama_free(context);
        llama_model_free(model);
        probabilities
    }
}

#[test]
fn probabilities_after_images_match_llama_cpp() {
    for_each_vision_model(|model, projector, images| {
        let mut request = create_request(images, "x");
        (request["constraint"], request["n_predict"], request["n_probs"]) = (json!({}), json!(1), json!(50));
        for no_extra_bufts in [false, true] {
            let mut context =
                load_vision_context(model, projector, LoadOptions { no_extra_bufts, ..LoadOptions::default() });
            let actual = complete(&mut context, request.clone()).probabilities.remove(0).top;
            let expected = compute_reference_probabilities(model, projector, images, &create_prompt(images.len(), "x"));
            let errors = actual.iter().map(|top| (top.probability / expected[top.token as usize]).ln().abs());
            let max_error = errors.fold(0.0, f32::max);
            eprintln!("max error {max_error}");
            assert!(actual.len() == 50 && max_error < 0.03, "log-probabilities differ by {max_error}");
        }
    });
}

#[test]
fn the_prefix_cache_drafts_batching_and_sessions_do_not_change_an_answer_about_images() {
    for_each_vision_model(|model, projector, images| {
        let create_context = || load_vision_context(model, projector, LoadOptions::default());
        let get_answer = |result: &Completion| (result.text.clone(), result.probabilities.clone());
        let other_images = [create_noise_image(48, 28, 3)];
        let requests =
            [create_request(images, "x y"), create_request(images, "z"), create_request(&other_images, "x y")];
        let expected = requests.clone().map(|mut request| {
            request["speculative"] = false.into();
            get_answer(&complete(&mut create_context(), request))
        });
        assert_ne!(expected[0], expected[2]);

        let mut context = create_context();
        let results: Vec<_> = try_complete_all(&mut context, &requests).into_iter().map(Result::unwrap).collect();
        assert_eq!(results.iter().map(get_answer).collect::<Vec<_>>(), expected);
        assert!(results[0].usage.accepted_draft_tokens > 0);
        // The image of 48x28 pixels has at least 84 tokens.
        assert!(results[1].usage.cached_tokens > 84);

        let path = model.with_extension("session");
        complete(&mut context, requests[0].clone());
        run_command(&mut context, json!({ "save_session": path })).unwrap();
        let mut restored = create_context();
        run_command(&mut restored, json!({ "load_session": path })).unwrap();
        let result = complete(&mut restored, requests[0].clone());
        assert_eq!(get_answer(&result), expected[0]);
        assert!(result.usage.cached_tokens > 84);
    });
}
