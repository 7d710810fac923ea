//! The text files of a checkpoint.

use std::io::ErrorKind;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::ConvertError;

pub fn read_text(path: &Path) -> Result<Option<String>, ConvertError> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{FEFF}').into())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(ConvertError::create_invalid(path, error)),
    }
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, ConvertError> {
    let parse = |text: String| serde_json::from_str(&text).map_err(|error| ConvertError::create_invalid(path, error));
    read_text(path)?.map(parse).transpose()
}

pub fn require_json<T: DeserializeOwned>(directory: &Path, name: &str) -> Result<T, ConvertError> {
    read_json(&directory.join(name))?.ok_or_else(|| ConvertError::Unsupported(format!("it has no {name}")))
}
