//! Traverses a schema's subschemas and resolves its references.

use std::collections::VecDeque;
use std::error::Error;

use referencing::{Draft, Registry, Resolver, Retrieve, Uri};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::dynamic_scope::{AnchorBindings, DynamicAnchors};
use super::literal_sets::merge_literal_options;
use super::term::{FALSE, Id, SourceLocation, TRUE, Term, Terms};
use super::unevaluated::Unevaluated;
use crate::grammar::{GrammarError, check_cancellation};

const BASE_URI: &str = "json-schema:///";
/// The key of the placeholder for an external document.
const EXTERNAL_MARKER: &str = "\0external";
const MAX_SUBSCHEMA_COUNT: usize = 200_000;

/// A subschema with its location, draft and base URI.
#[derive(Clone)]
pub struct Subschema<'r> {
    pub schema: &'r Value,
    pub pointer: String,
    pub draft: Draft,
    resolver: Resolver<'r>,
}

impl Subschema<'_> {
    pub fn create_error(&self, keyword: &str, problem: impl ToString) -> GrammarError {
        GrammarError::InvalidSchema { pointer: self.get_pointer_to(&[keyword]), problem: problem.to_string() }
    }

    pub fn get_pointer_to(&self, path: &[&str]) -> String {
        path.iter()
            .fold(self.pointer.clone(), |pointer, key| pointer + "/" + &key.replace('~', "~0").replace('/', "~1"))
    }
}

pub struct Reader<'r> {
    pub terms: Terms,
    pub unevaluated: Vec<Unevaluated>,
    /// OpenAPI 3.0 has no `$schema`, and widens a type with `nullable`.
    pub reads_nullable: bool,
    /// `None` if no reference depends on the dynamic scope.
    dynamic_anchors: Option<DynamicAnchors<'r>>,
    links: FxHashMap<(*const Value, Option<AnchorBindings>), Id>,
    unread: VecDeque<(usize, Subschema<'r>)>,
}

/// `read_keywords` converts one subschema to a term.
pub fn read_schema(
    schema: &Value,
    read_keywords: impl for<'r> Fn(&mut Reader<'r>, &Subschema<'r>) -> Result<Id, GrammarError>,
) -> Result<(Terms, Id), GrammarError> {
    let invalid =
        |error: referencing::Error| GrammarError::InvalidSchema { pointer: String::new(), problem: error.to_string() };
    let draft = detect_draft(Draft::default(), schema);
    let resource = draft.create_resource_ref(schema);
    let registry = Registry::new().draft(draft).retriever(PlaceholderRetriever).add(BASE_URI, resource);
    let registry = registry.and_then(|registry| registry.prepare()).map_err(invalid)?;
    let base = referencing::uri::from_str(BASE_URI).map_err(invalid)?;
    let resolver = registry.resolver(base).in_subresource(resource).map_err(invalid)?;
    let mut reader = Reader {
        terms: Terms::new(),
        unevaluated: Vec::new(),
        reads_nullable: schema.get("$schema").is_none(),
        dynamic_anchors: registry.has_dynamic_anchors().then(|| DynamicAnchors::new(schema)),
        links: FxHashMap::default(),
        unread: VecDeque::new(),
    };
    let root = reader.get_link(Subschema { schema, pointer: String::new(), draft, resolver })?;
    while let Some((location, subschema)) = reader.unread.pop_front() {
        check_cancellation()?;
        reader.terms.locations[location].body = read_keywords(&mut reader, &subschema)?;
    }
    super::unevaluated::resolve_keywords(&mut reader.terms, &reader.unevaluated)?;
    merge_literal_options(&mut reader.terms)?;
    Ok((reader.terms, root))
}

fn detect_draft(outer: Draft, schema: &Value) -> Draft {
    Some(outer.detect(schema)).filter(|&draft| draft != Draft::Unknown).unwrap_or(outer)
}

impl<'r> Reader<'r> {
    /// The term of the subschema at `path` below `subschema`.
    pub fn link_child(
        &mut self,
        subschema: &Subschema<'r>,
        path: &[&str],
        schema: &'r Value,
    ) -> Result<Id, GrammarError> {
        let (pointer, draft) = (subschema.get_pointer_to(path), detect_draft(subschema.draft, schema));
        match subschema.resolver.descend_into(draft.create_resource_ref(schema)) {
            Ok(resolver) => self.get_link(Subschema { schema, pointer, draft, resolver }),
            Err(error) => Err(GrammarError::InvalidSchema { pointer, problem: error.to_string() }),
        }
    }

    pub fn link_reference(
        &mut self,
        subschema: &Subschema<'r>,
        keyword: &str,
        reference: &str,
    ) -> Result<Id, GrammarError> {
        let remote = || GrammarError::Unsupported {
            pointer: subschema.get_pointer_to(&[keyword]),
            problem: format!("{reference} is in another document, which is never fetched; copy it into $defs"),
        };
        let document = reference.split('#').next().filter(|document| !document.is_empty());
        let document = document.and_then(|document| subschema.resolver.lookup(document).ok());
        if document.is_some_and(|document| document.contents().get(EXTERNAL_MARKER).is_some()) {
            return Err(remote());
        }
        let resolved = match keyword {
            "$dynamicRef" => subschema.resolver.lookup_dynamic_ref(reference),
            "$recursiveRef" => subschema.resolver.lookup_recursive_ref(),
            _ => subschema.resolver.lookup(reference),
        };
        let (schema, resolver, draft) = match resolved {
            Ok(resolved) => resolved.into_inner(),
            Err(referencing::Error::Unretrievable { .. }) => return Err(remote()),
            Err(error) => return Err(subschema.create_error(keyword, error)),
        };
        let local = reference.strip_prefix('#').filter(|pointer| pointer.is_empty() || pointer.starts_with('/'));
        let pointer = local.map_or_else(|| subschema.get_pointer_to(&[keyword]), str::to_owned);
        self.get_link(Subschema {
            schema,
            pointer,
            draft: if draft == Draft::Unknown { subschema.draft } else { draft },
            resolver,
        })
    }

    /// A link whose body is set later.
    pub fn add_location(&mut self, pointer: String, body: Id) -> (usize, Id) {
        let index = self.terms.locations.len();
        self.terms.locations.push(SourceLocation { pointer, body });
        (index, self.terms.add(Term::Link(index)))
    }

    fn get_link(&mut self, subschema: Subschema<'r>) -> Result<Id, GrammarError> {
        check_cancellation()?;
        match subschema.schema {
            Value::Bool(is_true) => return Ok(if *is_true { TRUE } else { FALSE }),
            Value::Object(_) => {}
            _ => {
                let problem = "a schema must be an object or a boolean".into();
                return Err(GrammarError::InvalidSchema { pointer: subschema.pointer, problem });
            }
        }
        let key = (
            std::ptr::from_ref(subschema.schema),
            self.dynamic_anchors.as_ref().map(|anchors| anchors.get_bindings(&subschema.resolver)),
        );
        if let Some(&link) = self.links.get(&key) {
            return Ok(link);
        }
        if self.links.len() == MAX_SUBSCHEMA_COUNT {
            return Err(GrammarError::TooComplex { problem: format!("it has over {MAX_SUBSCHEMA_COUNT} subschemas") });
        }
        let (location, link) = self.add_location(subschema.pointer.clone(), TRUE);
        self.links.insert(key, link);
        self.unread.push_back((location, subschema));
        Ok(link)
    }
}

/// Returns a placeholder, so that only a remote reference that is used is rejected, with its pointer.
struct PlaceholderRetriever;

impl Retrieve for PlaceholderRetriever {
    fn retrieve(&self, _: &Uri<String>) -> Result<Value, Box<dyn Error + Send + Sync>> {
        Ok(json!({ EXTERNAL_MARKER: true }))
    }
}
