//! The part of a dynamic scope that can change where `$dynamicRef` and `$recursiveRef` resolve.
//!
//! A subschema is read once for each distinct value of it, so it must not depend on the whole path of references.

use std::collections::BTreeMap;

use referencing::Resolver;
use rustc_hash::FxHashMap;
use serde_json::Value;

/// For each anchor name, the URI of the outermost resource that defines it. `$recursiveAnchor` has the empty name.
pub type AnchorBindings = BTreeMap<String, String>;

/// The anchor that the built-in meta-schemas define.
const META_SCHEMA_ANCHOR: &str = "meta";

pub struct DynamicAnchors<'r> {
    definition_counts: FxHashMap<&'r str, usize>,
}

impl<'r> DynamicAnchors<'r> {
    pub fn new(schema: &'r Value) -> Self {
        let (mut definition_counts, mut pending) = (FxHashMap::from_iter([(META_SCHEMA_ANCHOR, 2)]), vec![schema]);
        while let Some(value) = pending.pop() {
            if let Some(name) = value.get("$dynamicAnchor").and_then(Value::as_str) {
                *definition_counts.entry(name).or_default() += 1;
            }
            pending.extend(value.as_array().into_iter().flatten());
            pending.extend(value.as_object().into_iter().flat_map(|members| members.values()));
        }
        Self { definition_counts }
    }

    pub fn get_bindings(&self, resolver: &Resolver) -> AnchorBindings {
        let (mut bindings, base_uri, scope) = (AnchorBindings::new(), resolver.base_uri(), resolver.dynamic_scope());
        // Innermost first, so the outermost definition is inserted last.
        for uri in std::iter::once(&*base_uri).chain(scope.iter()) {
            let mut bind = |name: &str| _ = bindings.insert(name.into(), uri.to_string());
            resolver.for_each_dynamic_anchor(uri, |name| {
                // An anchor with one definition resolves to it in every scope.
                if self.definition_counts.get(name) != Some(&1) {
                    bind(name);
                }
            });
            if resolver.lookup(uri.as_str()).is_ok_and(|resource| resource.contents()["$recursiveAnchor"] == true) {
                bind("");
            }
        }
        bindings
    }
}
