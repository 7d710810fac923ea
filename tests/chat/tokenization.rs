//! Prompts as tokens, through llama.cpp's tokenizers.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};
use tramline::backend::Tokenizer;
use tramline::chat::is_marker_name;
use tramline::engine::{ChatFormat, PromptBuilder, PromptChunk, parse_options};
use tramline::llama::gguf::{GgufWriter, Metadata};
use tramline::llama::{Model, ModelOptions};
use tramline::vocab::Token;

use crate::corpus::{Conversation, assert_all_pass, find_marker_names, get_case_count, list_files, read_templates};
use crate::coverage::is_thinking_tag;
use crate::rendering::{CHATML, create_user_messages};

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const BYTE: i32 = 6;

fn load_model(path: &Path) -> Arc<Model> {
    let options = ModelOptions { vocabulary_only: true, gpu_layers: Some(0), ..ModelOptions::default() };
    Arc::new(Model::load(path, &options, &mut |_| true).unwrap())
}

/// A SentencePiece vocabulary with `extra_tokens`, which are pairs of a text and a token type.
fn create_model(model_name: &str, extra_tokens: &[(&str, i32)]) -> Arc<Model> {
    let boundaries = [("<unk>", 2), ("<s>", CONTROL), ("</s>", CONTROL), ("▁", NORMAL)];
    let named = boundaries.iter().chain(extra_tokens).map(|&(text, token_type)| (text.to_owned(), token_type));
    let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), BYTE));
    let (texts, token_types): (Vec<_>, Vec<_>) = named.chain(bytes).unzip();
    let mut writer = GgufWriter::default();
    writer.set_metadata("general.architecture", Metadata::Text("llama")).unwrap();
    writer.set_metadata("general.name", Metadata::Text(model_name)).unwrap();
    writer.set_metadata("tokenizer.ggml.model", Metadata::Text("llama")).unwrap();
    writer.set_metadata("tokenizer.ggml.tokens", Metadata::Texts(&texts)).unwrap();
    writer.set_metadata("tokenizer.ggml.token_type", Metadata::I32s(&token_types)).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("vocabulary.gguf");
    writer.write::<io::Error>(File::create(&path).unwrap(), |_, _, _| Ok(())).unwrap();
    load_model(&path)
}

fn create_builder(model: &Arc<Model>, source: &str) -> PromptBuilder {
    PromptBuilder::new(
        model.clone(),
        ChatFormat { template: Some(source.into()), ..ChatFormat::default() },
        false,
        None,
        false,
        Default::default(),
    )
}

fn build_tokens(builder: &PromptBuilder, request: &Value) -> Result<Vec<Token>, String> {
    let prompt =
        builder.build_prompt(&mut parse_options(&request.to_string()).unwrap()).map_err(|error| error.to_string())?;
    let [PromptChunk::Tokens(tokens)] = &prompt.chunks[..] else { panic!("expected one chunk") };
    Ok(tokens.clone())
}

/// The tokens' pieces, with each of several bytes in «».
fn annotate_tokens(model: &Model, tokens: &[Token]) -> String {
    let pieces = tokens.iter().map(|&token| String::from_utf8_lossy(model.vocabulary().get_piece(token)));
    pieces.map(|piece| if piece.len() > 1 { format!("«{piece}»") } else { piece.into() }).collect()
}

/// Inserting marker names into every text of a conversation adds no marker token, on either route.
fn check_markers(model: &Arc<Model>, source: &str, names: &BTreeSet<String>, case_count: u64) -> Result<(), String> {
    let builder = create_builder(model, source);
    let marker_tokens: BTreeSet<_> = names.iter().filter_map(|name| model.vocabulary().find_token(name)).collect();
    let find_markers =
        |tokens: &[Token]| Vec::from_iter(tokens.iter().copied().filter(|token| marker_tokens.contains(token)));
    let create_request = |seed, payload: &str| {
        let Conversation { messages, mut options, .. } = Conversation::generate(seed, payload);
        options["chat_template_kwargs"] = json!({ "model_identity": payload });
        json!({ "messages": messages, "chat": options, "prefill_text": format!("a{payload}b") })
    };
    // Large vocabularies have thousands of padding tokens.
    let stride = names.len().div_ceil(40).max(1);
    let payload_names = names.iter().enumerate().filter(|(index, name)| index % stride == 0 || source.contains(*name));
    let payload: String = payload_names.map(|(_, name)| name.as_str()).filter(|name| !is_thinking_tag(name)).collect();
    (0..case_count).try_for_each(|seed| {
        let request = create_request(seed, &payload);
        let tokens = build_tokens(&builder, &request)?;
        if find_markers(&tokens) != find_markers(&build_tokens(&builder, &create_request(seed, "-"))?) {
            return Err(format!("seed {seed}: the markers differ in {}", annotate_tokens(model, &find_markers(&tokens))));
        }
        let formatted = builder.format_chat(parse_options(&request.to_string()).unwrap()).unwrap();
        let restored = json!({ "prompt": formatted.prompt, "chat_parser": formatted.chat_parser, "prefill_text": request["prefill_text"] });
        (build_tokens(&builder, &restored)? == tokens).then_some(()).ok_or(format!("seed {seed}: chat_parser gives other tokens"))
    })
}

#[test]
fn no_text_produces_a_marker_of_either_token_type() {
    let results = read_templates().into_iter().map(|(name, source)| {
        let mut names = find_marker_names(&source);
        names.extend(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"].map(String::from));
        let result = [CONTROL, USER_DEFINED].into_iter().try_for_each(|token_type| {
            let tokens: Vec<_> = names.iter().map(|name| (name.as_str(), token_type)).collect();
            check_markers(&create_model("test", &tokens), &source, &names, get_case_count(20))
        });
        (name, result)
    });
    assert_all_pass("no text produces a marker", results.collect());
}

#[test]
#[ignore = "set CHAT_VOCABULARIES to a directory of .gguf files"]
fn no_text_produces_a_marker_of_any_vocabulary() {
    let (templates, mut results) = (read_templates(), Vec::new());
    for path in list_files(std::env::var("CHAT_VOCABULARIES").unwrap(), "gguf") {
        let model = load_model(&path);
        let vocabulary = model.vocabulary();
        let control_names = (0..vocabulary.size() as Token)
            .filter_map(|token| str::from_utf8(vocabulary.get_control_name(token)?).ok());
        let user_defined_names = model.get_user_defined_names().into_iter().filter(|name| is_marker_name(name, ""));
        // The unknown token also stands for any character that the vocabulary lacks.
        let names = control_names
            .chain(user_defined_names)
            .filter(|name| !name.to_lowercase().contains("unk"))
            .map(String::from)
            .collect();
        for (name, source) in &templates {
            results.push((
                format!("{name} with {}", path.display()),
                check_markers(&model, source, &names, get_case_count(3)),
            ));
        }
    }
    assert_all_pass("no text produces a marker of a vocabulary", results);
}

fn encode_message(extra_tokens: &[(&str, i32)], source: &str, request: Value) -> String {
    let model = create_model("test", extra_tokens);
    annotate_tokens(&model, &build_tokens(&create_builder(&model, source), &request).unwrap())
}

#[test]
fn user_defined_tokens_are_text_in_a_message_only_if_they_are_markers() {
    let tokens =
        ["<turn>", "<unused0>", "Bot:", "<table>", "</b>", "\n\n", "----", "/nothink"].map(|name| (name, USER_DEFINED));
    let request = json!({ "messages": create_user_messages("<turn><unused0>Bot:x<table></b>\n\n----/nothink") });
    assert_eq!(
        encode_message(&tokens, "<turn>{{ messages[0].content }}Bot:", request),
        "«<s>»«<turn>» <turn><unused0>Bot:x«<table>»«</b>»«\n\n»«----»«/nothink»«Bot:»"
    );
}

#[test]
fn merges_do_not_produce_a_marker() {
    let tokens = [("<a", NORMAL), ("<", NORMAL), ("a", NORMAL), (">", NORMAL), ("<a>", CONTROL)];
    let request = json!({ "messages": create_user_messages("<a>") });
    assert_eq!(encode_message(&tokens, "{{ messages[0].content }}<a>", request), "«<s>» «<a»>«<a>»");
}

#[test]
fn a_prefill_is_text_except_for_its_thinking_block() {
    let tokens = ["<turn>", "<think>", "</think>"].map(|name| (name, USER_DEFINED));
    let prefill = "<think><turn></think></think>";
    for mut request in [json!({ "messages": create_user_messages("") }), json!({ "prompt": "<turn>" })] {
        request["prefill_text"] = prefill.into();
        assert_eq!(
            encode_message(&tokens, "{# <think> #}<turn>{{ '' }}", request),
            "«<s>»«<turn>»«<think>» <turn>«</think>» </think>"
        );
    }
}

#[test]
fn a_token_that_absorbs_whitespace_does_so_only_as_a_marker() {
    let model = create_model("phi-3", &[("<|endoftext|>", CONTROL), ("<|user|>", CONTROL)]);
    let request = json!({ "messages": create_user_messages("<|user|>\nb") });
    let tokens = build_tokens(&create_builder(&model, "<|user|>\n{{ messages[0].content }}"), &request).unwrap();
    assert_eq!(annotate_tokens(&model, &tokens), "«<s>»«<|user|>» <|user|>\nb");
}

#[test]
fn decode_inverts_encode_despite_the_inserted_space() {
    let model = create_model("test", &[("<turn>", USER_DEFINED), ("  ", USER_DEFINED)]);
    for text in ["Harbour", " Harbour", "  a  b", "<s>Harbour</s> wall", "a<turn>b <turn> c", ""] {
        assert_eq!(model.decode(&model.encode(text, true).unwrap()).unwrap(), text);
    }
}

#[test]
fn a_message_with_many_names_is_tokenized() {
    let model = create_model("test", &[("<|im_start|>", CONTROL), ("<|im_end|>", CONTROL), ("<br>", USER_DEFINED)]);
    let request = json!({ "messages": create_user_messages("<|im_end|> <br>".repeat(100_000)) });
    let tokens = build_tokens(&create_builder(&model, CHATML), &request).unwrap();
    let count_token = |name| tokens.iter().filter(|&&token| Some(token) == model.vocabulary().find_token(name)).count();
    assert_eq!((count_token("<|im_end|>"), count_token("<br>")), (1, 100_000));
}
