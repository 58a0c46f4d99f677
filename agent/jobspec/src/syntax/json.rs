//! HCL's own JSON syntax, `{"job": {"name": {...}}}`, which is not the JSON of Nomad's API.
//!
//! It does not mark which keys are blocks and which are labels, so the schema has to say.

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::parser::Parser;
use super::{Attribute, Block, Body, Expr, ExprKind, Name, parse_expression};
use crate::diagnostic::{At, Fault, Result};
use crate::json::span_of;
use crate::limits::{MAX_DEPTH, too_deep};
use crate::schema::{JOB, Shape};
use crate::value::{Number, Value};

/// In the API's JSON, `job` holds fields such as `id`. Here it holds only a label with a body.
pub(crate) fn is_job_file(document: &serde_json::Value) -> bool {
    let is_label = |key: &str| !JOB.json_fields().any(|field| field.json.eq_ignore_ascii_case(key));
    match &document["job"] {
        serde_json::Value::Array(_) => true,
        serde_json::Value::Object(labels) => {
            labels.len() == 1
                && labels.iter().all(|(key, body)| is_label(key) && (body.is_object() || body.is_array()))
        }
        _ => false,
    }
}

/// The text must have passed `json::parse`.
pub(crate) fn job_file(text: &str) -> Result<Body> {
    Reader { text }.body(text.trim(), Context::File)
}

/// The text must have passed `json::parse`.
pub(crate) fn variable_file(text: &str) -> Result<Body> {
    Reader { text }.body(text.trim(), Context::Constants)
}

/// What a body holds.
#[derive(Clone, Copy)]
enum Context {
    File,
    Variable,
    /// Attributes whose strings are templates.
    Attributes,
    /// Attributes whose strings are only text.
    Constants,
    Shape(&'static Shape),
    /// The body of a `dynamic` block. The blocks that it makes have this shape, or else are maps.
    Dynamic(Option<&'static Shape>),
}

impl Context {
    /// If the key is a block: whether it has a label, and what it holds.
    fn block(self, key: &str) -> Option<(bool, Context)> {
        let inside = |shape: Option<&'static Shape>| shape.map_or(Context::Attributes, Context::Shape);
        match (self, key) {
            (Context::File, "job") => Some((true, Context::Shape(&JOB))),
            (Context::File, "variable") => Some((true, Context::Variable)),
            (Context::File, "variables") => Some((false, Context::Constants)),
            (Context::File, "locals") | (Context::Variable, "validation") => {
                Some((false, Context::Attributes))
            }
            (Context::Dynamic(shape), "content") => Some((false, inside(shape))),
            (Context::Shape(_), "dynamic") => Some((true, Context::Dynamic(None))),
            (Context::Shape(shape), _) => {
                let shape = shape.hcl_field(key).filter(|field| !field.kind.is_attribute())?.kind.shape();
                Some((shape.is_some_and(|shape| shape.label.is_some()), inside(shape)))
            }
            _ => None,
        }
    }
}

struct Reader<'a> {
    text: &'a str,
}

impl<'a> Reader<'a> {
    fn body(&self, object: &'a str, context: Context) -> Result<Body> {
        let mut body = Body::default();
        for (name, value) in self.members(object)?.into_iter().filter(|(name, _)| name.text != "//") {
            let Some((labelled, inside)) = context.block(&name.text) else {
                let value = match (context, name.text.as_str()) {
                    (Context::Variable, "type") | (Context::Dynamic(_), "iterator") => {
                        self.quoted_expression(value)?
                    }
                    (Context::Variable | Context::Constants, _) => self.expression(value, false, 0)?,
                    _ => self.expression(value, true, 0)?,
                };
                body.attributes.push(Attribute { name, value });
                continue;
            };
            let mut bodies = vec![(None, value)];
            if labelled {
                bodies =
                    self.members(value)?.into_iter().map(|(label, value)| (Some(label), value)).collect();
            }
            for (label, value) in bodies {
                let inside = match (context, inside, &label) {
                    (Context::Shape(shape), Context::Dynamic(_), Some(made)) => {
                        Context::Dynamic(shape.hcl_field(&made.text).and_then(|field| field.kind.shape()))
                    }
                    _ => inside,
                };
                for item in self.items(value)? {
                    let labels = label.iter().cloned().collect();
                    body.blocks.push(Block { name: name.clone(), labels, body: self.body(item, inside)? });
                }
            }
        }
        Ok(body)
    }

    fn read<T: Deserialize<'a>>(&self, raw: &'a str, what: &str) -> Result<T> {
        serde_json::from_str(raw)
            .map_err(|_| Fault::new(format!("expected {what}")).at(span_of(self.text, raw)))
    }

    /// The items of an array. Anything else stands for an array of one, and null for none.
    fn items(&self, raw: &'a str) -> Result<Vec<&'a str>> {
        if !raw.starts_with('[') {
            return Ok(if raw == "null" { Vec::new() } else { vec![raw] });
        }
        Ok(self.read::<Vec<&RawValue>>(raw, "an array")?.into_iter().map(RawValue::get).collect())
    }

    /// The members of an object, or of each object in an array.
    fn members(&self, raw: &'a str) -> Result<Vec<(Name, &'a str)>> {
        let mut members = Vec::new();
        for object in self.items(raw)? {
            for (key, value) in self.read::<Members>(object, "an object")?.0 {
                let name = Name { text: self.read(key.get(), "a key")?, span: span_of(self.text, key.get()) };
                members.push((name, value.get()));
            }
        }
        Ok(members)
    }

    fn quoted_expression(&self, raw: &'a str) -> Result<Expr> {
        let span = span_of(self.text, raw);
        let parsed = parse_expression(&self.read::<String>(raw, "a string")?);
        Ok(Expr {
            span,
            ..parsed.map_err(|_| Fault::new("this string does not hold an expression").at(span))?
        })
    }

    fn expression(&self, raw: &'a str, templates: bool, depth: usize) -> Result<Expr> {
        let span = span_of(self.text, raw);
        let inner = |raw| self.expression(raw, templates, depth + 1);
        let kind = match raw.as_bytes() {
            _ if depth >= MAX_DEPTH => return Err(too_deep(MAX_DEPTH).at(span)),
            [b'[', ..] => ExprKind::Tuple(self.items(raw)?.into_iter().map(inner).collect::<Result<_>>()?),
            [b'{', ..] => {
                let pair =
                    |(key, value): (&'a RawValue, &'a RawValue)| Ok((inner(key.get())?, inner(value.get())?));
                let pairs =
                    self.read::<Members>(raw, "an object")?.0.into_iter().map(pair).collect::<Result<_>>()?;
                // Wrapped, because only HCL's own object literals turn into blocks in a driver's `config`.
                ExprKind::Wrapped(Box::new(Expr { kind: ExprKind::Object(pairs), span }))
            }
            [b'"', ..] if templates => {
                let text: String = self.read(raw, "a string")?;
                let mut parser = Parser::new(&text, span.start + 1);
                parser.depth = depth;
                parser.bare_template()?
            }
            [b'"', ..] => ExprKind::Literal(self.read::<String>(raw, "a string")?.into()),
            b"null" => ExprKind::Literal(Value::NULL),
            b"true" | b"false" => ExprKind::Literal((raw == "true").into()),
            _ => ExprKind::Literal(Number::parse(raw).at(span)?.into()),
        };
        Ok(Expr { kind, span })
    }
}

/// An object's members in the order written, repeats included, since each may be a block.
struct Members<'a>(Vec<(&'a RawValue, &'a RawValue)>);

impl<'a> Deserialize<'a> for Members<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Members<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
