//! A WordPiece tokenizer, in llama.cpp's representation.

use serde_json::{Value, json};

use super::ConvertError;

/// The GGUF key of each special token, and its key in tokenizer_config.json with the default. The first is llama.cpp's
/// spelling.
pub const SPECIAL_TOKENS: [(&str, &str, &str); 5] = [
    ("seperator", "sep_token", "[SEP]"),
    ("bos", "cls_token", "[CLS]"),
    ("unknown", "unk_token", "[UNK]"),
    ("padding", "pad_token", "[PAD]"),
    ("mask", "mask_token", "[MASK]"),
];

/// The metadata under `tokenizer.ggml.` for a tokenizer.json.
pub fn map_settings(tokenizer: &Value) -> Result<Value, ConvertError> {
    let normalizer = &tokenizer["normalizer"];
    let is_supported = normalizer["type"] == "BertNormalizer"
        && normalizer["clean_text"] == true
        && normalizer["handle_chinese_chars"] == true
        && tokenizer["pre_tokenizer"]["type"] == "BertPreTokenizer"
        && tokenizer["model"]["continuing_subword_prefix"] == "##";
    if !is_supported {
        return Err(ConvertError::Unsupported("its WordPiece tokenizer does not split text as BERT's does".into()));
    }
    let is_lowercase = normalizer["lowercase"] == true;
    Ok(json!({
        "model": "bert",
        "add_bos_token": true,
        "normalizer.lowercase": is_lowercase,
        "normalizer.strip_accents": normalizer["strip_accents"].as_bool().unwrap_or(is_lowercase),
    }))
}

/// llama.cpp marks the start of a word, where WordPiece marks a continuation.
pub fn convert_piece(text: &str) -> String {
    text.strip_prefix("##").filter(|rest| !rest.is_empty()).map_or_else(|| format!("▁{text}"), Into::into)
}
