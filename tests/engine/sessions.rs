//! Saving and loading sessions.

use std::path::Path;

use serde_json::json;
use tramline::engine::{SamplingContext, Settings};
use tramline::file_format::{FileError, FileFormat};

use crate::support::mock_backend::{MockBackend, StateKind};
use crate::support::{Client, complete, iter_corruptions, peek_next_id, run_command, try_complete, try_complete_all};

const PROMPT: &str = "0123456789\n";

fn count_cached_tokens(context: &mut SamplingContext) -> usize {
    let result = complete(context, json!({ "prompt": PROMPT }));
    assert_eq!(result.text, "ok");
    result.usage.cached_tokens
}

fn load_session(context: &mut SamplingContext, path: impl AsRef<Path>) -> Result<(), String> {
    let result = run_command(context, json!({ "load_session": path.as_ref() }));
    result.map(drop).map_err(|error| format!("{}: {}", error.code, error.message))
}

#[test]
fn a_wrong_or_damaged_file_is_refused_and_the_context_is_unharmed() {
    let (mut model, directory) = (MockBackend::with_output("ok"), tempfile::tempdir().unwrap());
    let (mut context, path) = (model.create_context(), directory.path().join("session"));
    count_cached_tokens(&mut context);
    run_command(&mut context, json!({ "save_session": path })).unwrap();

    model.capabilities.context_size = 8;
    assert!(load_session(&mut model.create_context(), &path).unwrap_err().contains("raise n_ctx"));
    model.fingerprint.model += 1;
    assert!(load_session(&mut model.create_context(), &path).unwrap_err().contains("another model"));

    let saved = std::fs::read(&path).unwrap();
    for corrupted in iter_corruptions(&saved) {
        std::fs::write(&path, corrupted).unwrap();
        assert!(load_session(&mut context, &path).unwrap_err().starts_with("ERR_SESSION_INVALID"));
    }
    assert!(load_session(&mut context, directory.path().join("missing")).unwrap_err().starts_with("ERR_SESSION_IO"));
    assert_eq!(count_cached_tokens(&mut context), 10);
}

#[test]
fn a_version_1_session_opens_whole_under_any_configuration() {
    for (configuration, passes) in [(1, 0), (2, 1)] {
        let mut model = MockBackend::with_output("ok");
        model.fingerprint.configuration = configuration;
        let mut context = model.create_context();
        load_session(&mut context, "tests/fixtures/session-v1.bin").unwrap();
        assert_eq!(model.passes.lock().unwrap().len(), passes);
        assert_eq!(
            complete(&mut context, json!({ "prompt": format!("{PROMPT}ok.") , "n_predict": 1 })).usage.cached_tokens,
            13
        );
    }
}

#[test]
fn a_request_can_load_and_save_its_own_state() {
    let (model, directory) = (MockBackend::with_output("ok"), tempfile::tempdir().unwrap());
    let [full, prompt] = ["full", "prompt"].map(|name| directory.path().join(name));
    let files = json!({ "save_state_path": full, "save_prompt_state_path": prompt });
    complete(&mut model.create_context(), json!({ "prompt": PROMPT, "files": files }));

    let resume = |files| {
        try_complete(
            &mut model.create_context(),
            json!({ "prompt": format!("{PROMPT}ok."), "n_predict": 1, "files": files }),
        )
    };
    assert_eq!(resume(json!({ "load_state_path": full })).unwrap().usage.cached_tokens, 13);
    assert_eq!(resume(json!({ "load_state_path": prompt })).unwrap().usage.cached_tokens, 11);
    assert_eq!(resume(json!({ "load_state_path": full, "load_state_size": 4 })).unwrap().usage.cached_tokens, 4);
    assert_eq!(resume(json!({ "load_state_path": directory.path() })).unwrap_err().code, "ERR_SESSION_IO");
}

#[test]
fn a_request_that_is_aborted_while_preempted_or_in_prefill_does_not_overwrite_its_file() {
    let (mut model, directory) = (MockBackend::with_output("a".repeat(30)), tempfile::tempdir().unwrap());
    // The two do not fit together to their ends.
    (model.capabilities.context_size, model.capabilities.batch_size) = (70, 8);
    let path = directory.path().join("session");
    let mut outcomes = Vec::new();
    for abort_pass in 1..50 {
        std::fs::write(&path, "earlier").unwrap();
        model.take_passes();
        let mut cancelling_model = model.clone();
        cancelling_model.cancel_during_pass(abort_pass, vec![peek_next_id() + 1]);
        let mut context = cancelling_model.create_concurrent_context(2);
        let requests = [("x", json!({})), ("y", json!({ "save_state_path": path }))]
            .map(|(letter, files)| json!({ "prompt": letter.repeat(20) + "\n", "speculative": false, "files": files }));
        try_complete_all(&mut context, &requests).into_iter().for_each(|result| drop(result.unwrap()));

        let is_untouched = std::fs::read(&path).unwrap() == b"earlier";
        if !is_untouched {
            let resume = json!({ "prompt": "y".repeat(20) + "\n", "files": { "load_state_path": path } });
            assert_eq!(
                complete(&mut model.create_context(), resume).usage.cached_tokens,
                20,
                "after pass {abort_pass}"
            );
        }
        outcomes.push(is_untouched);
    }
    outcomes.dedup();
    assert_eq!(outcomes, [true, false, true, false], "it prefills, decodes, is preempted, and decodes again");
}

/// The text of the tokens in a session file, which must be single bytes.
fn read_session_text(path: &Path) -> String {
    let body = &std::fs::read(path).unwrap()[28..];
    let token_count = u32::from_le_bytes(body[16..20].try_into().unwrap()) as usize;
    body[20..].chunks(4).take(token_count).map(|token| char::from(token[0])).collect()
}

#[test]
fn a_version_2_session_opens_with_its_checkpoints() {
    let mut context = MockBackend::with_output("ok").with_state_kind(StateKind::Recurrent(0)).create_context();
    load_session(&mut context, "tests/fixtures/session-v2.bin").unwrap();
    assert_eq!(count_cached_tokens(&mut context), PROMPT.len() - 4);
}

#[test]
fn a_restored_session_serves_its_own_prompt_on_every_kind_of_state() {
    let directory = tempfile::tempdir().unwrap();
    let [full, prompt] = ["full", "prompt"].map(|name| directory.path().join(name));
    for kind in StateKind::ALL {
        let (model, text) = (MockBackend::with_output("abcdefghijklm").with_state_kind(kind), "x".repeat(302) + "\n");
        let files = json!({ "save_state_path": full, "save_prompt_state_path": prompt });
        complete(&mut model.create_context(), json!({ "prompt": text, "files": files }));
        assert_eq!(read_session_text(&prompt), text);
        for path in [&full, &prompt] {
            let result =
                complete(&mut model.create_context(), json!({ "prompt": text, "files": { "load_state_path": path } }));
            assert!(result.usage.prefill_tokens <= 4 && result.text == "abcdefghijklm", "{kind:?}: {result:?}");
        }
    }
}

#[test]
fn the_prompt_state_holds_the_prompt_after_a_context_shift() {
    let (mut model, directory) = (MockBackend::with_output("ok"), tempfile::tempdir().unwrap());
    model.capabilities.context_size = 40;
    let (path, prompt) = (directory.path().join("session"), "p".repeat(24) + "\n");
    let mut context = model.create_context_with(Settings { context_shift: true, ..Settings::default() });
    let request =
        json!({ "prompt": prompt, "constraint": { "regex": "a{60}" }, "files": { "save_prompt_state_path": path } });
    assert!(complete(&mut context, request).usage.is_truncated);
    assert_eq!(read_session_text(&path), prompt);
}

#[test]
fn save_session_refuses_where_it_could_write_another_callers_text() {
    let (directory, mut context) = (tempfile::tempdir().unwrap(), MockBackend::with_output("ok").create_context());
    let (path, mut client) = (directory.path().join("session"), Client::new(&mut context));
    let save_session = |client: &mut Client| {
        let id = client.submit(json!({ "save_session": path }));
        client.wait_for(id).map(|_| read_session_text(&path)).map_err(|error| error.code)
    };
    let submit = |client: &mut Client, text: &str| client.submit_completion(json!({ "prompt": format!("{text}\n") }));
    assert_eq!(save_session(&mut client), Err("ERR_SESSION_EMPTY"));

    // Two callers overlap, and each saves once its own completion has ended.
    for id in ["first", "second"].map(|text| submit(&mut client, text)) {
        client.wait_for(id).unwrap();
        assert_eq!(save_session(&mut client), Err("ERR_SESSION_AMBIGUOUS"));
    }
    // The second caller arrives between the first one's completion and its save.
    let first = submit(&mut client, "first");
    client.wait_for(first).unwrap();
    let second = submit(&mut client, "second");
    assert_eq!(save_session(&mut client), Err("ERR_SESSION_AMBIGUOUS"));
    client.wait_for(second).unwrap();
    assert!(!path.exists());
    assert_eq!(save_session(&mut client).unwrap(), "second\nok");

    // One caller queues its calls without awaiting them.
    submit(&mut client, "third");
    assert_eq!(save_session(&mut client).unwrap(), "third\nok");

    // That caller saves again while another's completion runs.
    let fourth = submit(&mut client, "fourth");
    client.dispatch_events();
    assert_eq!(save_session(&mut client), Err("ERR_SESSION_AMBIGUOUS"));
    // One caller stops a completion and sends the next without awaiting it.
    client.context.queue().cancel(fourth);
    let fifth = submit(&mut client, "fifth");
    client.wait_for(fifth).unwrap();
    assert_eq!(save_session(&mut client).unwrap(), "fifth\nok");
}

#[test]
fn save_session_keeps_a_good_file_when_there_is_nothing_to_save() {
    let directory = tempfile::tempdir().unwrap();
    let (path, long_request) = (directory.path().join("session"), json!({ "prompt": "x".repeat(200) }));
    let discard_steps: [&dyn Fn(&mut Client) -> u32; 5] = [
        &|client| client.submit(json!("clear_cache")),
        &|client| client.submit(json!({ "bench": { "pp": 4, "tg": 1, "pl": 1, "nr": 1 } })),
        &|client| client.submit_completion(json!({ "prompt": "" })),
        // The backend aborts this one in its prefill.
        &|client| client.submit_completion(long_request.clone()),
        &|client| {
            let id = client.submit_completion(json!({ "prompt": "other\n" }));
            client.context.queue().cancel(id);
            id
        },
    ];
    for discard_state in discard_steps {
        let mut model = MockBackend::with_output("ok");
        model.cancel_during_pass(5, vec![peek_next_id() + 2]);
        let mut context = model.create_context();
        count_cached_tokens(&mut context);
        run_command(&mut context, json!({ "save_session": path })).unwrap();
        let (saved, mut client) = (std::fs::read(&path).unwrap(), Client::new(&mut context));
        let id = discard_state(&mut client);
        let _any_result = client.wait_for(id);
        assert_eq!(run_command(&mut context, json!({ "save_session": path })).unwrap_err().code, "ERR_SESSION_EMPTY");
        assert_eq!(std::fs::read(&path).unwrap(), saved);
    }
}

#[cfg(unix)]
#[test]
fn a_fifo_is_refused_without_blocking() {
    let (directory, mut context) = (tempfile::tempdir().unwrap(), MockBackend::with_output("ok").create_context());
    let path = directory.path().join("fifo");
    assert!(std::process::Command::new("mkfifo").arg(&path).status().unwrap().success());
    for (command, expected_code) in [
        (json!({ "load_session": path }), "ERR_SESSION_IO"),
        (json!({ "complete": { "prompt": "a", "files": { "load_state_path": path } } }), "ERR_SESSION_IO"),
        (json!({ "load_ngram_cache": path }), "ERR_NGRAM_CACHE_IO"),
    ] {
        assert_eq!(run_command(&mut context, command).unwrap_err().code, expected_code);
    }
}

#[test]
fn a_large_body_round_trips_and_a_failed_save_keeps_the_old_file() {
    static FORMAT: FileFormat = FileFormat {
        name: "test file",
        magic: b"tramline-example",
        version: 1,
        io_code: "IO",
        invalid_code: "INVALID",
    };
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("large");
    let body: Vec<_> = (0..1_500_001_u32).flat_map(u32::to_le_bytes).collect();
    for piece_size in [1000, body.len()] {
        FORMAT.save(&path, |writer| body.chunks(piece_size).try_for_each(|piece| writer.write_all(piece))).unwrap();
        assert!(FORMAT.load(&path).unwrap().1[..] == body);
    }
    let result = FORMAT.save(&path, |writer| writer.write_all(&body[1..]).and(Err(std::io::Error::other("failed"))));
    assert!(matches!(result, Err(FileError::Io { .. })));
    assert!(FORMAT.load(&path).unwrap().1[..] == body);
    assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 1);

    let mut file = std::fs::read(&path).unwrap();
    *file.last_mut().unwrap() ^= 1;
    std::fs::write(&path, file).unwrap();
    assert!(matches!(FORMAT.load(&path), Err(FileError::Invalid { .. })));
}
