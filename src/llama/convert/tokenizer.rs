//! A checkpoint's tokenizer and chat template, as GGUF metadata.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use llama_cpp_sys_2 as sys;
use serde::Deserialize;
use serde_json::{Value, json};

use super::text_files::{read_json, read_text, require_json};
use super::{ConvertError, pre_tokenizer, wordpiece};
use crate::llama::gguf::{GgufWriter, Metadata};

/// The keys under which llama.cpp looks for tokens that end a text.
const EOS_KEYS: [&str; 3] = ["eos", "eot", "eom"];

#[derive(Deserialize)]
struct TokenizerFile {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    model: TokenizerModel,
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
}

#[derive(Deserialize)]
struct TokenizerModel {
    vocab: HashMap<String, usize>,
    #[serde(default)]
    merges: Vec<Merge>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

type SpecialIds = Vec<(&'static str, u32)>;

pub struct Tokenizer {
    /// The scalar metadata under `tokenizer.ggml.`.
    settings: Value,
    tokens: Vec<String>,
    types: Vec<i32>,
    merges: Vec<String>,
    /// By llama.cpp's key.
    special_ids: SpecialIds,
    chat_template: Option<String>,
}

impl Tokenizer {
    /// `eos_token_ids` is the config's: one id or a list.
    pub fn read(directory: &Path, vocabulary_size: usize, eos_token_ids: &Value) -> Result<Self, ConvertError> {
        let path = directory.join("tokenizer.json");
        let json: Value = require_json(directory, "tokenizer.json")?;
        let read_optional = |name: &str| read_json::<Value>(&directory.join(name)).map(Option::unwrap_or_default);
        let (config, generation) = (read_optional("tokenizer_config.json")?, read_optional("generation_config.json")?);
        let is_wordpiece = json["model"]["type"] == "WordPiece";
        let settings = match is_wordpiece {
            true => wordpiece::map_settings(&json)?,
            false => json!({
                "model": "gpt2",
                "pre": pre_tokenizer::detect_pre_tokenizer(&json)?,
                "add_bos_token": config["add_bos_token"] == true || starts_with_special(&json["post_processor"]),
            }),
        };
        let file: TokenizerFile =
            serde_path_to_error::deserialize(json).map_err(|error| ConvertError::create_invalid(&path, error))?;
        let (tokens, types) =
            list_tokens(&file, vocabulary_size, if is_wordpiece { wordpiece::convert_piece } else { str::to_owned })
                .ok_or_else(|| ConvertError::create_invalid(&path, "it has token ids beyond the model's vocab_size"))?;
        let special_ids = match is_wordpiece {
            true => list_wordpiece_ids(&tokens, &config)?,
            false => list_special_ids(&tokens, &config, [&generation["eos_token_id"], eos_token_ids])?,
        };
        let join_merge = |merge| match merge {
            Merge::Joined(both) => both,
            Merge::Pair(left, right) => format!("{left} {right}"),
        };
        // A processor's template is the one that its model was trained with.
        let templates = [read_optional("chat_template.json")?, config];
        let chat_template = read_text(&directory.join("chat_template.jinja"))?
            .or_else(|| templates.iter().find_map(get_default_template));
        let merges = file.model.merges.into_iter().map(join_merge).collect();
        Ok(Self { settings, tokens, types, merges, special_ids, chat_template })
    }

    pub fn write_metadata(&self, gguf: &mut GgufWriter) -> io::Result<()> {
        gguf.set_json_metadata("tokenizer.ggml.", &self.settings)?;
        gguf.set_metadata("tokenizer.ggml.tokens", Metadata::Texts(&self.tokens))?;
        gguf.set_metadata("tokenizer.ggml.token_type", Metadata::I32s(&self.types))?;
        if self.settings["model"] == "gpt2" {
            gguf.set_metadata("tokenizer.ggml.merges", Metadata::Texts(&self.merges))?;
        }
        for (key, token) in &self.special_ids {
            gguf.set_metadata(&format!("tokenizer.ggml.{key}_token_id"), Metadata::U32(*token))?;
        }
        self.chat_template
            .iter()
            .try_for_each(|source| gguf.set_metadata("tokenizer.chat_template", Metadata::Text(source)))
    }
}

/// Every token's text and type. The model may have unused rows, which get placeholders.
fn list_tokens(
    file: &TokenizerFile,
    size: usize,
    convert_piece: fn(&str) -> String,
) -> Option<(Vec<String>, Vec<i32>)> {
    let mut tokens: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), sys::LLAMA_TOKEN_TYPE_UNUSED)).collect();
    for (text, id) in &file.model.vocab {
        *tokens.get_mut(*id)? = (convert_piece(text), sys::LLAMA_TOKEN_TYPE_NORMAL);
    }
    for AddedToken { id, content, special } in &file.added_tokens {
        // Fine-tunes often omit the `special` flag of their turn markers.
        let is_control = *special || (content.starts_with("<|") && content.ends_with("|>"));
        let kind = if is_control { sys::LLAMA_TOKEN_TYPE_CONTROL } else { sys::LLAMA_TOKEN_TYPE_USER_DEFINED };
        *tokens.get_mut(*id)? = (content.clone(), kind);
    }
    Some(tokens.into_iter().map(|(text, kind)| (text, kind as i32)).unzip())
}

/// The id of the token that a setting of tokenizer_config.json names.
fn find_token(tokens: &[String], setting: &Value) -> Option<u32> {
    let text = setting.as_str().or(setting["content"].as_str())?;
    tokens.iter().position(|token| token == text).map(|id| id as u32)
}

fn list_wordpiece_ids(tokens: &[String], settings: &Value) -> Result<SpecialIds, ConvertError> {
    let find_id = |(gguf_key, key, default): (&'static str, &str, &str)| {
        let id = find_token(tokens, settings.get(key).unwrap_or(&default.into()));
        Ok((gguf_key, id.ok_or_else(|| ConvertError::Unsupported(format!("its tokenizer has no {key}")))?))
    };
    wordpiece::SPECIAL_TOKENS.into_iter().map(find_id).collect()
}

fn list_special_ids(tokens: &[String], settings: &Value, end_ids: [&Value; 2]) -> Result<SpecialIds, ConvertError> {
    let find_named = |key: &str| find_token(tokens, &settings[key]);
    let listed = end_ids.into_iter().flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
    let mut eos_ids = Vec::from_iter(find_named("eos_token"));
    for id in listed.filter_map(Value::as_u64).filter(|id| *id < tokens.len() as u64) {
        if !eos_ids.contains(&(id as u32)) {
            eos_ids.push(id as u32);
        }
    }
    if !(1..=EOS_KEYS.len()).contains(&eos_ids.len()) {
        return Err(ConvertError::Unsupported(format!("it names {} end tokens, and GGUF takes 1 to 3", eos_ids.len())));
    }

    // Without a BOS of its own, llama.cpp would take token 11, which is ordinary text in most vocabularies.
    let bos = find_named("bos_token").or(Some(eos_ids[0]));
    let others = [("bos", bos), ("unknown", find_named("unk_token")), ("padding", find_named("pad_token"))];
    Ok(EOS_KEYS.into_iter().zip(eos_ids).chain(others.into_iter().filter_map(|(key, id)| Some((key, id?)))).collect())
}

fn starts_with_special(post_processor: &Value) -> bool {
    post_processor["single"][0]["SpecialToken"].is_object()
        || post_processor["processors"].as_array().is_some_and(|steps| steps.iter().any(starts_with_special))
}

fn get_default_template(settings: &Value) -> Option<String> {
    let source = match &settings["chat_template"] {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == "default")?["template"],
        only => only,
    };
    source.as_str().map(Into::into)
}
