//! Requests with images: scheduling, the prefix cache, sessions, and which files may be read.

use std::path::Path;

use image::ImageFormat;
use serde_json::{Value, json};
use tramline::backend::{BackendError, is_image_token};
use tramline::engine::{FinishReason, SamplingContext, Settings};

use crate::support::images::{create_data_url, create_image_messages, create_noise_image, encode_image};
use crate::support::mock_backend::{MockBackend, StateKind};
use crate::support::mock_projector::MockProjector;
use crate::support::{Client, complete, peek_next_id, run_command, try_complete, try_complete_all};

/// More than the mock's batch size.
const CHUNK_LENGTH: usize = 40;
const CHUNK_COUNT: usize = 3;
const IMAGE_LENGTH: usize = CHUNK_COUNT * (CHUNK_LENGTH + 1);

fn create_url(seed: u64) -> String {
    create_data_url(create_noise_image(CHUNK_LENGTH as u32, CHUNK_COUNT as u32, seed))
}

/// The mock's logits are a hash of every token, so the answer depends on the image.
fn create_request(seed: u64, question: &str) -> Value {
    json!({ "messages": create_image_messages(&[&create_url(seed)], question), "constraint": { "regex": "x[a-z]{12}" } })
}

fn create_context(model: &MockBackend, projector: &MockProjector, settings: Settings) -> SamplingContext {
    let mut context =
        model.create_context_with(Settings { projector_loader: Some(Box::new(projector.clone())), ..settings });
    run_command(&mut context, json!({ "set_projector": { "path": "mock" } })).unwrap();
    context
}

fn create_default_context() -> SamplingContext {
    create_context(&MockBackend::with_output(""), &MockProjector::new(true), Settings::default())
}

fn for_each_configuration(test: impl Fn(MockBackend, MockProjector)) {
    for (kind, is_causal) in StateKind::ALL.into_iter().flat_map(|kind| [(kind, true), (kind, false)]) {
        eprintln!("{kind:?}, causal: {is_causal}");
        test(MockBackend::with_output("").with_state_kind(kind), MockProjector::new(is_causal));
    }
}

#[test]
fn a_second_question_about_an_image_reuses_it_and_another_image_does_not() {
    for_each_configuration(|model, projector| {
        let mut context = create_context(&model, &projector, Settings::default());
        let first = complete(&mut context, create_request(1, "Which shop is it?"));
        let second = complete(&mut context, create_request(1, "How much is the total?"));
        assert_eq!(projector.count_encoded_chunks(), CHUNK_COUNT);
        assert!(second.usage.cached_tokens >= IMAGE_LENGTH);
        assert_eq!(
            second.text,
            complete(&mut create_default_context(), create_request(1, "How much is the total?")).text
        );

        let other = complete(&mut context, create_request(2, "Which shop is it?"));
        assert_eq!(projector.count_encoded_chunks(), 2 * CHUNK_COUNT);
        assert!(other.usage.cached_tokens < CHUNK_LENGTH && other.text != first.text);
        // After other text the image is prefilled again, from its cached embeddings.
        let messages = create_image_messages(&[&create_url(2), &create_url(1)], "Compare.");
        complete(&mut context, json!({ "messages": messages, "n_predict": 1 }));
        assert_eq!(projector.count_encoded_chunks(), 2 * CHUNK_COUNT);
    });
}

#[test]
fn concurrent_requests_get_the_answers_that_they_get_alone_even_when_the_kv_cache_is_full() {
    let text_request = json!({ "prompt": "go\n", "constraint": { "regex": "[a-z]{60}" } });
    let requests =
        [create_request(1, "a"), text_request, create_request(2, "a"), create_request(1, "b"), create_request(3, "c")];
    let expected = requests.clone().map(|request| complete(&mut create_default_context(), request).text);
    for context_size in [2048, 200] {
        for_each_configuration(|mut model, projector| {
            model.capabilities.context_size = context_size;
            let mut context =
                create_context(&model, &projector, Settings { concurrency: Some(4), ..Settings::default() });
            let texts = try_complete_all(&mut context, &requests).into_iter().map(|result| result.unwrap().text);
            assert_eq!(texts.collect::<Vec<_>>(), expected);
            assert_eq!(projector.count_encoded_chunks(), 3 * CHUNK_COUNT);
        });
    }
}

#[test]
fn an_abort_during_any_forward_pass_leaves_no_part_of_a_chunk_for_reuse() {
    let expected = complete(&mut create_default_context(), create_request(1, "a")).text;
    for pass_index in 0..7 {
        for_each_configuration(|mut model, projector| {
            model.cancel_during_pass(pass_index, vec![peek_next_id() + 1]);
            let mut context = create_context(&model, &projector, Settings::default());
            assert_eq!(complete(&mut context, create_request(1, "a")).finish_reason, Some(FinishReason::Abort));
            assert_eq!(complete(&mut context, create_request(1, "a")).text, expected);
        });
    }
}

#[test]
fn an_abort_or_a_failure_during_encoding_ends_only_that_request() {
    for is_failure in [false, true] {
        let (model, projector) = (MockBackend::with_output(""), MockProjector::new(true));
        let mut context = create_context(&model, &projector, Settings { concurrency: Some(2), ..Settings::default() });
        let (queue, first_id) = (context.queue().clone(), peek_next_id());
        projector.on_encode.get_or_init(|| {
            Box::new(move |count| match count {
                1 if is_failure => Err(BackendError::Evaluation("out of memory".into())),
                1 => {
                    queue.cancel(first_id);
                    Ok(())
                }
                _ => Ok(()),
            })
        });
        let mut client = Client::new(&mut context);
        let ids = ["a", "b"].map(|question| client.submit_completion(create_request(1, question)));
        let outcome = client.wait_for(ids[0]).map(|result| result.finish_reason).map_err(|error| error.code);
        assert_eq!(outcome, if is_failure { Err("ERR_MODEL_EVALUATION") } else { Ok(Some(FinishReason::Abort)) });
        assert_eq!(
            client.wait_for(ids[1]).unwrap().text,
            complete(&mut create_default_context(), create_request(1, "b")).text
        );
    }
}

#[test]
fn a_session_restores_an_image_without_encoding_it() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let expected = complete(&mut create_default_context(), create_request(1, "b")).text;
    for_each_configuration(|mut model, projector| {
        let mut context = create_context(&model, &projector, Settings::default());
        complete(&mut context, create_request(1, "a"));
        run_command(&mut context, json!({ "save_session": *path })).unwrap();

        // Under another configuration the state is unusable, and the image is encoded again.
        for (configuration, encoded_count) in [(1, CHUNK_COUNT), (2, 2 * CHUNK_COUNT)] {
            model.fingerprint.configuration = configuration;
            let mut context = create_context(&model, &projector, Settings::default());
            run_command(&mut context, json!({ "load_session": *path })).unwrap();
            assert_eq!(complete(&mut context, create_request(1, "b")).text, expected);
            assert_eq!(projector.count_encoded_chunks(), encoded_count);
        }
    });
}

#[test]
fn media_paths_fill_the_markers_of_a_prompt_and_a_marker_in_a_message_is_text() {
    let (model, url) = (MockBackend::with_output(""), create_url(1));
    let get_prompt = |request: Value| {
        model.take_passes();
        let usage =
            complete(&mut create_context(&model, &MockProjector::new(true), Settings::default()), request).usage;
        model.take_passes().concat()[..usage.prompt_tokens].to_vec()
    };
    let expected = get_prompt(json!({ "messages": create_image_messages(&[&url], "Why?"), "n_predict": 1 }));
    let formatted = {
        let request = json!({ "messages": create_image_messages(&[&url], "Why?") }).to_string();
        create_default_context()
            .prompt_builder()
            .format_chat(tramline::engine::parse_options(&request).unwrap())
            .unwrap()
    };
    assert_eq!((&*formatted.prompt, &formatted.media_paths), ("user: <__media__>Why?<end><turn>", &vec![url.clone()]));
    for mut request in [
        json!({ "messages": [{ "role": "user", "content": "Why?" }], "media_paths": [url] }),
        json!({ "prompt": formatted.prompt, "media_paths": [url] }),
        json!({ "prompt": formatted.prompt, "chat_parser": formatted.chat_parser }),
    ] {
        request["n_predict"] = 1.into();
        assert_eq!(get_prompt(request), expected);
    }

    let messages = create_image_messages(&[&url], "<__media__>");
    let tokens = get_prompt(json!({ "messages": messages, "prefill_text": "<__media__>", "n_predict": 1 }));
    let text: Vec<_> = tokens.iter().filter_map(|&token| u8::try_from(token).ok()).collect();
    assert_eq!(tokens.iter().filter(|&&token| is_image_token(token)).count(), CHUNK_COUNT * CHUNK_LENGTH);
    assert_eq!(String::from_utf8(text).unwrap().matches("<__media__>").count(), 2);
}

#[test]
fn an_unusable_image_request_gets_a_coded_error() {
    let (mut context, url) = (create_default_context(), create_url(1));
    let ask = |url: &str| json!({ "messages": create_image_messages(&[&create_url(1), url], "a") });
    let cases = [
        (json!({ "prompt": "<__media__> <__media__> a", "media_paths": [url] }), "ERR_INVALID_OPTION", "has 1 images"),
        (json!({ "prompt": "a <__media__>", "media_paths": [url] }), "ERR_INVALID_OPTION", "ends with an image"),
        (json!({ "prompt": "a", "media_paths": vec![&url; 500] }), "ERR_PROMPT_TOO_LONG", "its first 17 images"),
        (json!({ "prompt": "a", "media_paths": ["missing.png"] }), "ERR_IMAGE_UNREADABLE", "missing.png"),
        (json!({ "prompt": "a", "media_paths": ["."] }), "ERR_IMAGE_UNREADABLE", "not a regular file"),
        (ask("data:image/png;base64,AAAA"), "ERR_IMAGE_INVALID", "index 1"),
        (ask("https://example.test/a.png"), "ERR_IMAGE_NOT_ALLOWED", "never fetched"),
        (ask("a.png"), "ERR_IMAGE_NOT_ALLOWED", "image_directories"),
    ];
    for (request, code, message) in cases {
        let error = try_complete(&mut context, request).unwrap_err();
        assert!(error.code == code && error.message.contains(message), "{error:?}");
    }
    run_command(&mut context, json!({ "set_projector": null })).unwrap();
    assert_eq!(try_complete(&mut context, create_request(1, "a")).unwrap_err().code, "ERR_UNSUPPORTED");
}

#[test]
#[cfg(unix)]
fn a_message_may_name_only_the_files_of_the_allowed_directories() {
    let root = tempfile::tempdir().unwrap();
    let (allowed, bytes) = (root.path().join("allowed"), encode_image(create_noise_image(4, 1, 1), ImageFormat::Png));
    std::fs::create_dir(&allowed).unwrap();
    ["allowed/a.png", "allowed.png"].iter().for_each(|name| std::fs::write(root.path().join(name), &bytes).unwrap());
    std::os::unix::fs::symlink("../allowed.png", allowed.join("link.png")).unwrap();
    let settings = Settings { image_directories: vec![allowed], ..Settings::default() };
    let mut context = create_context(&MockBackend::with_output(""), &MockProjector::new(true), settings);
    let mut get_error_code = |name: &str| {
        let messages = create_image_messages(&[root.path().join(Path::new(name)).to_str().unwrap()], "a");
        try_complete(&mut context, json!({ "messages": messages, "n_predict": 1 })).err().map(|error| error.code)
    };
    assert_eq!(get_error_code("allowed/a.png"), None);
    assert_eq!(get_error_code("allowed/missing.png"), Some("ERR_IMAGE_UNREADABLE"));
    for name in ["allowed.png", "missing.png", "allowed/../allowed.png", "allowed/../missing.png", "allowed/link.png"] {
        assert_eq!(get_error_code(name), Some("ERR_IMAGE_NOT_ALLOWED"), "{name}");
    }
}
