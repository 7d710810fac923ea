//! Generates `lib/wire.ts` from the wire types. After changing one, run `UPDATE_WIRE_TYPES=1 cargo test --release --lib`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_aux::serde_introspection::serde_introspect;
use ts_rs::{Config, TS, TypeVisitor};

use super::LoadOptions;
use super::loading::ModelMetadata;
use crate::chat::ChatOptions;
use crate::engine::{
    ChatPrompt, Event, QueueStatus, StateFiles, Submission, TemplateSupport, TokenizeRequest, TokenizedText,
};
use crate::grammar::ConstraintOptions;
use crate::llama::MemoryEstimate;
use crate::reply::ToolCall;
use crate::sampling::SamplingOptions;

/// Collects the declarations of a type and of everything that it refers to, by name.
struct DeclarationCollector {
    config: Config,
    declarations: BTreeMap<String, String>,
}

impl TypeVisitor for DeclarationCollector {
    fn visit<T: TS + 'static + ?Sized>(&mut self) {
        if T::output_path().is_none() {
            return;
        }
        let declaration = format!("{}export {}\n", T::docs().unwrap_or_default(), T::decl(&self.config));
        if self.declarations.insert(T::ident(&self.config), declaration).is_none() {
            T::visit_dependencies(self);
        }
    }
}

fn list_option_names<T: for<'a> Deserialize<'a>>(group: &str) -> String {
    format!("  {group}: {:?},\n", serde_introspect::<T>())
}

fn generate_source() -> String {
    let config = Config::new().with_large_int("number");
    let mut collector = DeclarationCollector { config, declarations: BTreeMap::new() };
    <(Submission, Event, QueueStatus, LoadOptions, ModelMetadata, ChatPrompt, TemplateSupport, ToolCall)>::visit_generics(
        &mut collector,
    );
    <(TokenizeRequest, TokenizedText, MemoryEstimate)>::visit_generics(&mut collector);
    let declarations: Vec<_> = collector.declarations.into_values().collect();
    let groups = [
        list_option_names::<ChatOptions>("chat"),
        list_option_names::<ConstraintOptions>("constraint"),
        list_option_names::<StateFiles>("files"),
        list_option_names::<SamplingOptions>("sampling"),
    ];
    let source = format!(
        "// Generated from the Rust types by src/host/typescript.rs. Do not edit.\n\n{}\n\
         /** The options in each group of a `CompletionRequest`. */\nexport const OPTION_GROUPS = {{\n{}}}\n",
        declarations.join("\n"),
        groups.concat()
    );
    source.lines().flat_map(|line| [line.trim_end(), "\n"]).collect()
}

#[test]
fn generated_typescript_is_current() {
    let (path, expected) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("lib/wire.ts"), generate_source());
    if std::env::var_os("UPDATE_WIRE_TYPES").is_some() {
        std::fs::write(&path, &expected).unwrap();
    }
    let actual = std::fs::read_to_string(path).unwrap();
    assert!(
        actual.lines().eq(expected.lines()),
        "lib/wire.ts is stale; run UPDATE_WIRE_TYPES=1 cargo test --release --lib"
    );
}
