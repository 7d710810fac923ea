//! Identifies a pre-tokenizer among those built into llama.cpp. A wrong name would silently give wrong tokens.

use serde_json::{Value, json};

use super::ConvertError;

const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// llama.cpp's name for the rules in a tokenizer.json.
pub fn detect_pre_tokenizer(tokenizer: &Value) -> Result<&'static str, ConvertError> {
    let model = &tokenizer["model"];
    let is_unset = |value: &Value| [Value::Null, json!(false), json!(""), json!(0.0)].contains(value);
    let extras = ["byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"];
    if model["type"] != "BPE" || !extras.iter().all(|key| is_unset(&model[key])) || !tokenizer["normalizer"].is_null() {
        return Err(ConvertError::Unsupported("its tokenizer is neither plain byte-level BPE nor WordPiece".into()));
    }

    let bytes = |use_regex| json!({ "type": "ByteLevel", "add_prefix_space": false, "use_regex": use_regex });
    let digits = json!({ "type": "Digits", "individual_digits": true });
    let words =
        json!({ "type": "Split", "pattern": { "Regex": LLAMA3_WORDS }, "behavior": "Isolated", "invert": false });
    let known = [
        ("gpt-2", vec![bytes(true)], false),
        ("smollm", vec![digits, bytes(true)], false),
        ("llama-bpe", vec![words, bytes(false)], true),
    ];

    let rules = &tokenizer["pre_tokenizer"];
    let (steps, ignores_merges) = (list_steps(rules), model["ignore_merges"] == true);
    let found = known.into_iter().find(|known| known.1 == steps && known.2 == ignores_merges);
    found
        .map(|(name, ..)| name)
        .ok_or_else(|| ConvertError::Unsupported(format!("its pre-tokenizer is unknown: {rules}")))
}

fn list_steps(rules: &Value) -> Vec<Value> {
    if let Some(steps) = rules["pretokenizers"].as_array() {
        return steps.iter().flat_map(list_steps).collect();
    }
    let mut step = rules.clone();
    if let Some(fields) = step.as_object_mut().filter(|_| rules["type"] == "ByteLevel") {
        // Offsets are not tokens.
        fields.remove("trim_offsets");
        fields.entry("use_regex").or_insert(true.into());
    }
    vec![step]
}
