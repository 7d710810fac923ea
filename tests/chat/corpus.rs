//! The templates and random conversations that the properties run on.
//!
//! `CHAT_TEMPLATES` names another directory of `.jinja` files, `CHAT_VOCABULARIES` one of `.gguf` files, and
//! `CHAT_CASES` the number of conversations per template.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Value, json};

use crate::support::Random;

pub fn list_files(directory: impl AsRef<Path>, extension: &str) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.extension().is_some_and(|found| found == extension))
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect()
}

/// Pairs of a name and a source.
pub fn read_templates() -> Vec<(String, String)> {
    let own_directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/chat/templates").to_owned();
    let directory = std::env::var("CHAT_TEMPLATES").unwrap_or(own_directory);
    let read =
        |path: PathBuf| (path.file_stem().unwrap().to_string_lossy().into(), std::fs::read_to_string(path).unwrap());
    list_files(directory, "jinja").into_iter().map(read).collect()
}

pub fn get_case_count(default_count: u64) -> u64 {
    std::env::var("CHAT_CASES").map_or(default_count, |count| count.parse().unwrap())
}

/// Everything in a template's source that looks like a marker.
pub fn find_marker_names(source: &str) -> BTreeSet<String> {
    static NAME: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"<\|"\|>|<[\w|｜▁/:]{3,}>|\[/?[A-Z_]{3,}\]|\]~!?b[\[\]]|\[e~\["#).unwrap());
    NAME.find_iter(source).map(|name| name.as_str().into()).collect()
}

/// Prints the counts, and fails if any check returned an error.
pub fn assert_all_pass(property: &str, results: Vec<(String, Result<(), String>)>) {
    let failures: Vec<_> =
        results.iter().filter_map(|(name, result)| Some(format!("{name}: {}", result.as_ref().err()?))).collect();
    println!("{property}: {} of {} pass", results.len() - failures.len(), results.len());
    assert!(!results.is_empty() && failures.is_empty(), "{}", failures.join("\n\n"));
}

/// A conversation that OpenAI's API accepts. Each text contains a unique word.
pub struct Conversation {
    pub messages: Value,
    pub options: Value,
    /// The words that must reach the model.
    pub required_words: Vec<String>,
    /// The words of user and assistant messages, whose order must be kept.
    pub ordered_words: Vec<String>,
}

struct ConversationGenerator<'a> {
    random: Random,
    /// Inserted into every text.
    payload: &'a str,
    word_count: usize,
    messages: Vec<Value>,
    required_words: Vec<String>,
    ordered_words: Vec<String>,
    /// The reasoning of the tool loop in progress. Templates may discard that of earlier ones.
    reasoning_words: Vec<String>,
}

impl Conversation {
    /// The same `seed` gives the same conversation apart from `payload`.
    pub fn generate(seed: u64, payload: &str) -> Self {
        let (random, messages, [required_words, ordered_words, reasoning_words]) =
            (Random::new(seed), Vec::new(), Default::default());
        let mut generator = ConversationGenerator {
            random,
            payload,
            word_count: 0,
            messages,
            required_words,
            ordered_words,
            reasoning_words,
        };
        for _ in 0..generator.random.next_in_range(1, 6) {
            generator.push_messages();
        }
        let options = generator.create_options();
        let ConversationGenerator { messages, mut required_words, ordered_words, reasoning_words, .. } = generator;
        required_words.extend(reasoning_words.into_iter().filter(|_| options["enable_thinking"] == true));
        Self { messages: messages.into(), options, required_words, ordered_words }
    }
}

impl ConversationGenerator<'_> {
    fn is_chosen(&mut self, one_in: usize) -> bool {
        self.random.next_in_range(1, one_in) == 1
    }

    /// Returns the word and the text.
    fn create_text(&mut self) -> (String, String) {
        self.word_count += 1;
        let word = format!("word{}x", self.word_count);
        (word.clone(), format!("a{}b {word}", self.payload))
    }

    fn create_required_text(&mut self) -> String {
        let (word, text) = self.create_text();
        self.required_words.push(word);
        text
    }

    fn create_content(&mut self, is_ordered: bool) -> Value {
        let start = self.required_words.len();
        let content = match self.random.next_in_range(0, 11) {
            0 => json!(""),
            1 => json!([]),
            2 | 3 => (0..2).map(|_| json!({ "type": "text", "text": self.create_required_text() })).collect(),
            _ => self.create_required_text().into(),
        };
        self.ordered_words.extend(self.required_words[start..].iter().filter(|_| is_ordered).cloned());
        content
    }

    fn push_messages(&mut self) {
        let message = match self.random.next_in_range(0, 11) {
            0 | 1 => json!({ "role": "system", "content": self.create_content(false) }),
            2 => json!({ "role": "developer", "content": self.create_content(false) }),
            3..=6 => json!({ "role": "user", "content": self.create_content(true) }),
            7 | 8 => self.create_answer(),
            _ => return self.push_tool_exchange(),
        };
        self.messages.push(message);
        self.reasoning_words.clear();
    }

    fn create_answer(&mut self) -> Value {
        match self.random.next_in_range(0, 5) {
            0 => json!({ "role": "assistant", "content": null, "refusal": self.create_required_text() }),
            1 => {
                json!({ "role": "assistant", "content": [{ "type": "refusal", "refusal": self.create_required_text() }] })
            }
            2 => {
                json!({ "role": "assistant", "content": self.create_content(true), "tool_calls": [], "function_call": null })
            }
            3 => {
                json!({ "role": "assistant", "content": self.create_content(true), "reasoning_content": self.create_text().1 })
            }
            _ => json!({ "role": "assistant", "content": self.create_content(true) }),
        }
    }

    fn create_function_call(&mut self) -> Value {
        let arguments = match self.random.next_in_range(0, 7) {
            0 => "{}".into(),
            1 => format!("{{\"city\": \"{}", self.create_required_text()),
            2 => json!({ "filter": { self.create_required_text(): [1.5, null, true] }, "days": 3 }).to_string(),
            _ => json!({ "city": self.create_required_text() }).to_string(),
        };
        json!({ "name": "get_tide", "arguments": arguments })
    }

    fn push_tool_exchange(&mut self) {
        let content = if self.is_chosen(2) { self.create_content(true) } else { Value::Null };
        let mut message = json!({ "role": "assistant", "content": content });
        if self.is_chosen(2) {
            let (word, text) = self.create_text();
            message["reasoning_content"] = text.into();
            self.reasoning_words.push(word);
        }
        if self.is_chosen(5) {
            message["function_call"] = self.create_function_call();
            let content = if self.is_chosen(4) { Value::Null } else { self.create_required_text().into() };
            return self
                .messages
                .extend([message, json!({ "role": "function", "name": "get_tide", "content": content })]);
        }
        // Some clients number the calls of each message from zero.
        let prefix = if self.is_chosen(2) { "call_".into() } else { format!("call_{}_of_many_", self.messages.len()) };
        let ids: Vec<_> = (0..self.random.next_in_range(1, 3)).map(|index| format!("{prefix}{index}")).collect();
        message["tool_calls"] = ids
            .iter()
            .map(|id| json!({ "id": id, "type": "function", "function": self.create_function_call() }))
            .collect();
        let mut results: Vec<_> = ids
            .iter()
            .map(|id| json!({ "role": "tool", "tool_call_id": id, "content": self.create_content(false) }))
            .collect();
        if self.is_chosen(3) {
            results.reverse();
        }
        self.messages.push(message);
        self.messages.extend(results);
    }

    fn create_options(&mut self) -> Value {
        let tools = match self.random.next_in_range(0, 3) {
            0 => Value::Null,
            1 => json!([]),
            _ => {
                let city = json!({ "type": "string", "description": self.create_text().1 });
                let days = [
                    json!({ "type": "integer" }),
                    json!({ "anyOf": [{ "type": "integer" }, { "type": "null" }] }),
                    json!({ "type": ["integer", "null"], "enum": [1, 2, null], "default": 1 }),
                    json!({ "type": "array", "items": { "type": "object", "additionalProperties": true } }),
                    json!(true),
                ];
                let properties = json!({ "city": city, "days": days[self.random.next_in_range(0, days.len() - 1)] });
                let parameters = json!({ "type": "object", "properties": properties, "required": ["city"] });
                let function =
                    json!({ "name": "get_tide", "description": self.create_required_text(), "parameters": parameters });
                json!([{ "type": "function", "function": function }, { "type": "function", "function": { "name": "get_time" } }])
            }
        };
        json!({ "tools": tools, "enable_thinking": !self.is_chosen(4), "now": 1_000_000_000 })
    }
}
