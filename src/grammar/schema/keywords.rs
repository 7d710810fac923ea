//! Converts keywords to terms. Drafts 4 to 2020-12 are read together; an unknown keyword is an annotation.

use referencing::Draft;
use serde_json::Value;

use super::big_integer::read_decimal;
use super::constants::add_constants;
use super::decimal::{Decimal, Divisor};
use super::mistakes::find_case_mistake;
use super::pattern::{self, Pattern};
use super::quote::quote;
use super::read::{Reader, Subschema};
use super::term::{Assertion, Count, FALSE, Id, KeyMap, Kind, TRUE, Term, Terms};
use super::unevaluated::{Unevaluated, hide_annotations};
use crate::grammar::GrammarError;

pub fn read_keywords<'r>(reader: &mut Reader<'r>, subschema: &Subschema<'r>) -> Result<Id, GrammarError> {
    let mut keywords = KeywordReader { reader, subschema };
    if let Some(reference) = subschema.schema.get("$ref").filter(|_| subschema.draft <= Draft::Draft7) {
        return keywords.read_term("$ref", reference);
    }
    let mut entries: Vec<_> = subschema.schema.as_object().into_iter().flatten().collect();
    // `type` goes first because it prunes the most. The sort is stable, which preserves the declared key order.
    entries.sort_by_key(|(keyword, _)| *keyword != "type");
    let mut parts = entries
        .iter()
        .map(|(keyword, value)| keywords.read_term(keyword, value))
        .collect::<Result<Vec<_>, GrammarError>>()?;
    parts.retain(|&part| part != TRUE);
    let siblings = keywords.add(Term::All(parts.clone()));
    for (keyword, kind) in [("unevaluatedItems", Kind::Array), ("unevaluatedProperties", Kind::Object)] {
        if let Some(value) = keywords.read_optional(keyword)? {
            let placeholder = Unevaluated::create_placeholder(keywords.terms(), kind);
            let (location, link) = keywords.reader.add_location(subschema.get_pointer_to(&[keyword]), placeholder);
            keywords.reader.unevaluated.push(Unevaluated { location, kind, siblings, value });
            parts.push(link);
        }
    }
    Ok(keywords.add(Term::All(parts)))
}

struct KeywordReader<'a, 'r> {
    reader: &'a mut Reader<'r>,
    subschema: &'a Subschema<'r>,
}

impl<'r> KeywordReader<'_, 'r> {
    fn read_term(&mut self, keyword: &str, value: &'r Value) -> Result<Id, GrammarError> {
        let term = match keyword {
            "$ref" | "$dynamicRef" | "$recursiveRef" => {
                return self.reader.link_reference(
                    self.subschema,
                    keyword,
                    self.expect(keyword, "a string", value.as_str())?,
                );
            }
            "type" => Term::Any(self.read_types(value)?),
            "const" => return Ok(add_constants(self.terms(), std::slice::from_ref(value))),
            "enum" => {
                let values = self.expect(keyword, "an array", value.as_array())?;
                return Ok(add_constants(self.terms(), values));
            }
            "allOf" => Term::All(self.read_list(keyword, value)?),
            "anyOf" => Term::Any(self.read_list(keyword, value)?),
            "oneOf" => Term::One(self.read_list(keyword, value)?),
            "not" => Term::Not(self.read_child(keyword, value)?),
            "if" => Term::If {
                test: self.read_child(keyword, value)?,
                then: self.read_optional("then")?.unwrap_or(TRUE),
                otherwise: self.read_optional("else")?.unwrap_or(TRUE),
            },
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                Term::All(self.read_dependencies(keyword, value)?)
            }
            "format" => Term::All(pattern::add_format_terms(value.as_str().unwrap_or_default(), self.terms())),
            "items" | "prefixItems" => Term::All(self.read_items(keyword, value)?),
            "patternProperties" => Term::All(self.read_pattern_properties(value)?),
            "propertyNames" => {
                let allowed = self.read_child(keyword, value)?;
                let keys = self.terms().not(allowed);
                let rule = self.terms().add_assertion(Assertion::Members { keys, value: FALSE });
                return Ok(hide_annotations(self.terms(), rule));
            }
            _ => {
                return Ok(self
                    .read_assertion(keyword, value)?
                    .map_or(TRUE, |assertion| self.terms().add_assertion(assertion)));
            }
        };
        Ok(self.add(term))
    }

    fn read_assertion(&mut self, keyword: &str, value: &'r Value) -> Result<Option<Assertion>, GrammarError> {
        let flag = |name| self.subschema.schema.get(name) == Some(&Value::Bool(true));
        Ok(Some(match keyword {
            "exclusiveMinimum" | "exclusiveMaximum" if value.is_boolean() => return Ok(None),
            "minimum" if !flag("exclusiveMinimum") => Assertion::AtLeast(self.read_number(keyword, value)?),
            "maximum" if !flag("exclusiveMaximum") => Assertion::AtMost(self.read_number(keyword, value)?),
            "minimum" | "exclusiveMinimum" => Assertion::AtLeast(self.read_number(keyword, value)?.next_up()),
            "maximum" | "exclusiveMaximum" => Assertion::AtMost(self.read_number(keyword, value)?.next_down()),
            "multipleOf" => {
                let divisor = Divisor::new(&self.read_number(keyword, value)?);
                Assertion::MultipleOf(self.expect(keyword, "above 0 and below 2^64", divisor)?)
            }
            "minLength" => Assertion::Size(Kind::String, Count::at_least(self.read_count(keyword, value)?)),
            "maxLength" => Assertion::Size(Kind::String, Count::at_most(self.read_count(keyword, value)?)),
            "minItems" => Assertion::Size(Kind::Array, Count::at_least(self.read_count(keyword, value)?)),
            "maxItems" => Assertion::Size(Kind::Array, Count::at_most(self.read_count(keyword, value)?)),
            "minProperties" => Assertion::Size(Kind::Object, Count::at_least(self.read_count(keyword, value)?)),
            "maxProperties" => Assertion::Size(Kind::Object, Count::at_most(self.read_count(keyword, value)?)),
            "pattern" => self.read_pattern(&[keyword], self.expect(keyword, "a string", value.as_str())?)?,
            "uniqueItems" => {
                return Ok(self.expect(keyword, "a boolean", value.as_bool())?.then_some(Assertion::Unique));
            }
            "contains" => {
                let count =
                    |name| self.subschema.schema.get(name).map(|value| self.read_count(name, value)).transpose();
                let floor = u64::from(self.subschema.draft <= Draft::Draft7);
                let count = Count { min: count("minContains")?.unwrap_or(1).max(floor), max: count("maxContains")? };
                Assertion::Contains(self.read_child(keyword, value)?, count)
            }
            "properties" => {
                let entries = self.expect(keyword, "an object", value.as_object())?.iter();
                let read = |(name, schema): (&String, _)| {
                    Ok((quote(name), self.reader.link_child(self.subschema, &[keyword, name], schema)?))
                };
                Assertion::Properties(entries.map(read).collect::<Result<_, GrammarError>>()?)
            }
            "required" => Assertion::Required(self.read_names(keyword, value)?),
            "additionalProperties" => {
                Assertion::Members { keys: self.add_undeclared_keys()?, value: self.read_child(keyword, value)? }
            }
            _ => {
                let problem = find_case_mistake(self.subschema.schema, keyword);
                return problem.map_or(Ok(None), |problem| Err(self.subschema.create_error(keyword, problem)));
            }
        }))
    }

    fn read_types(&mut self, value: &Value) -> Result<Vec<Id>, GrammarError> {
        let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let nullable = self.reader.reads_nullable && self.subschema.schema.get("nullable") == Some(&Value::Bool(true));
        let read = |name: Option<&str>| {
            let kind = match name {
                Some("null") => Kind::Null,
                Some("boolean") => Kind::Boolean,
                Some("number" | "integer") => Kind::Number,
                Some("string") => Kind::String,
                Some("array") => Kind::Array,
                Some("object") => Kind::Object,
                _ => return Err(self.subschema.create_error("type", format!("{value} does not name JSON types"))),
            };
            let mut parts = vec![self.add(Term::Kind(kind))];
            parts.extend(
                (name == Some("integer")).then(|| self.terms().add_assertion(Assertion::MultipleOf(Divisor::ONE))),
            );
            Ok(self.add(Term::All(parts)))
        };
        names.iter().map(Value::as_str).chain(nullable.then_some(Some("null"))).map(read).collect()
    }

    fn read_items(&mut self, keyword: &str, value: &'r Value) -> Result<Vec<Id>, GrammarError> {
        let mut assertions = Vec::new();
        if keyword == "prefixItems" || value.is_array() {
            let prefix = self.read_list(keyword, value)?;
            let rest = if keyword == "items" { self.read_optional("additionalItems")? } else { None };
            assertions.extend(rest.map(|value| Assertion::Items { from: prefix.len(), value }));
            assertions.push(Assertion::Prefix(prefix));
        } else {
            let prefix =
                self.subschema.schema.get("prefixItems").filter(|_| self.subschema.draft >= Draft::Draft202012);
            let from = prefix.and_then(Value::as_array).map_or(0, Vec::len);
            assertions.push(Assertion::Items { from, value: self.read_child(keyword, value)? });
        }
        Ok(assertions.into_iter().map(|assertion| self.terms().add_assertion(assertion)).collect())
    }

    fn read_pattern_properties(&mut self, value: &'r Value) -> Result<Vec<Id>, GrammarError> {
        let entries = self.expect("patternProperties", "an object", value.as_object())?;
        let read = |(source, schema): (&String, _)| {
            let value = self.reader.link_child(self.subschema, &["patternProperties", source], schema)?;
            let keys = self.add_key_pattern(source)?;
            Ok(self.terms().add_assertion(Assertion::Members { keys, value }))
        };
        entries.iter().map(read).collect()
    }

    fn add_key_pattern(&mut self, source: &str) -> Result<Id, GrammarError> {
        let pattern = self.read_pattern(&["patternProperties", source], source)?;
        Ok(self.terms().add_assertion(pattern))
    }

    fn add_undeclared_keys(&mut self) -> Result<Id, GrammarError> {
        let schema = self.subschema.schema;
        let keys = |keyword| schema.get(keyword).and_then(Value::as_object).into_iter().flat_map(|map| map.keys());
        let mut declared = keys("patternProperties")
            .map(|source| self.add_key_pattern(source))
            .collect::<Result<Vec<_>, GrammarError>>()?;
        declared.push(self.add(Term::Literals(keys("properties").map(|name| quote(name)).collect())));
        let declared = self.add(Term::Any(declared));
        Ok(self.terms().not(declared))
    }

    fn read_dependencies(&mut self, keyword: &str, value: &'r Value) -> Result<Vec<Id>, GrammarError> {
        let entries = self.expect(keyword, "an object", value.as_object())?;
        let read = |(name, dependency): (&String, &'r Value)| {
            let then = if dependency.is_array() {
                let names = self.read_names(keyword, dependency)?;
                self.terms().add_assertion(Assertion::Required(names))
            } else {
                self.reader.link_child(self.subschema, &[keyword, name], dependency)?
            };
            let present = vec![
                self.add(Term::Kind(Kind::Object)),
                self.terms().add_assertion(Assertion::Required(KeyMap::from_iter([(quote(name), ())]))),
            ];
            let test = self.add(Term::All(present));
            Ok(self.add(Term::If { test, then, otherwise: TRUE }))
        };
        entries.iter().map(read).collect()
    }

    fn read_pattern(&self, path: &[&str], source: &str) -> Result<Assertion, GrammarError> {
        let invalid = |problem| GrammarError::InvalidSchema { pointer: self.subschema.get_pointer_to(path), problem };
        Pattern::new(source).map(Assertion::Pattern).map_err(invalid)
    }

    fn read_names(&self, keyword: &str, value: &Value) -> Result<KeyMap<()>, GrammarError> {
        let names =
            value.as_array().and_then(|names| names.iter().map(|name| Some((quote(name.as_str()?), ()))).collect());
        self.expect(keyword, "an array of strings", names)
    }

    fn read_number(&self, keyword: &str, value: &Value) -> Result<Decimal, GrammarError> {
        self.expect(keyword, "a number", read_decimal(value))
    }

    fn read_count(&self, keyword: &str, value: &Value) -> Result<u64, GrammarError> {
        let count =
            read_decimal(value).map(|number| number.value()).filter(|count| *count >= 0.0 && count.fract() == 0.0);
        self.expect(keyword, "a whole number, 0 or more", count.map(|count| count as u64))
    }

    fn read_list(&mut self, keyword: &str, value: &'r Value) -> Result<Vec<Id>, GrammarError> {
        let schemas = self.expect(keyword, "an array of schemas", value.as_array())?.iter().enumerate();
        schemas
            .map(|(index, schema)| self.reader.link_child(self.subschema, &[keyword, &index.to_string()], schema))
            .collect()
    }

    fn read_child(&mut self, keyword: &str, schema: &'r Value) -> Result<Id, GrammarError> {
        self.reader.link_child(self.subschema, &[keyword], schema)
    }

    fn read_optional(&mut self, keyword: &str) -> Result<Option<Id>, GrammarError> {
        self.subschema.schema.get(keyword).map(|schema| self.read_child(keyword, schema)).transpose()
    }

    fn expect<T>(&self, keyword: &str, expected: &str, value: Option<T>) -> Result<T, GrammarError> {
        value.ok_or_else(|| self.subschema.create_error(keyword, format!("{keyword} must be {expected}")))
    }

    fn terms(&mut self) -> &mut Terms {
        &mut self.reader.terms
    }

    fn add(&mut self, term: Term) -> Id {
        self.terms().add(term)
    }
}
