//! Nomad's job, as a table: each field's name in JSON and in HCL, and its type.

mod job;
mod service;

pub(crate) use job::JOB;

/// One kind of block, and the JSON object that it becomes.
pub(crate) struct Shape {
    pub fields: &'static [Field],
    /// The JSON field that takes the block's label, if it has one.
    pub label: Option<&'static str>,
    pub rule: Rule,
    /// Keys that Nomad's servers, or its older versions, put in an export. They mean nothing to a client.
    pub retired: &'static [&'static str],
}

/// What Nomad does to a block after decoding it. See `hcl::rules`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rule {
    None,
    Job,
    Group,
    Task,
    Constraint,
    Affinity,
    Periodic,
    Vault,
    Template,
    ChangeScript,
    GroupScaling,
    TaskScaling,
}

#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub json: &'static str,
    /// Empty for a field that HCL cannot set.
    pub hcl: &'static str,
    pub kind: Kind,
    pub presence: Presence,
    /// Exists in HCL only, until the shape's `Rule` moves it.
    pub shorthand: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Presence {
    /// Unset is `null`, which differs from zero.
    Nullable,
    /// Unset is `""`, `0` or `false`.
    Zero,
    /// As `Zero`, but HCL must set it.
    Required,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Str,
    Bool,
    /// A whole number between these bounds.
    Int(i128, i128),
    Duration,
    /// Base64, in JSON only.
    Bytes,
    /// Anything, in `Map` only.
    Any,
    List(&'static Kind),
    /// An object with free keys.
    Map(&'static Kind, Form),
    Block(&'static Shape),
    Blocks(&'static Shape),
    /// Labelled blocks that become an object, by label.
    Keyed(&'static Shape),
}

/// How a map may be written in HCL.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Block,
    Attribute,
    Either,
}

const INT: Kind = Kind::Int(i64::MIN as i128, i64::MAX as i128);
const I8: Kind = Kind::Int(i8::MIN as i128, i8::MAX as i128);
const U8: Kind = Kind::Int(0, u8::MAX as i128);
const U16: Kind = Kind::Int(0, u16::MAX as i128);
const U32: Kind = Kind::Int(0, u32::MAX as i128);
const U64: Kind = Kind::Int(0, u64::MAX as i128);
const STRINGS: Kind = Kind::List(&Kind::Str);
const PAIRS: Kind = Kind::Map(&Kind::Str, Form::Block);
const PAIRS_EITHER_WAY: Kind = Kind::Map(&Kind::Str, Form::Either);
const FREE_FORM: Kind = Kind::Map(&Kind::Any, Form::Block);

const fn opt(json: &'static str, hcl: &'static str, kind: Kind) -> Field {
    Field { json, hcl, kind, presence: Presence::Nullable, shorthand: false }
}

const fn zero(json: &'static str, hcl: &'static str, kind: Kind) -> Field {
    Field { presence: Presence::Zero, ..opt(json, hcl, kind) }
}

const fn required(json: &'static str, hcl: &'static str, kind: Kind) -> Field {
    Field { presence: Presence::Required, ..opt(json, hcl, kind) }
}

const fn shorthand(hcl: &'static str, kind: Kind) -> Field {
    Field { shorthand: true, ..opt(hcl, hcl, kind) }
}

const fn shape(fields: &'static [Field]) -> Shape {
    Shape { fields, label: None, rule: Rule::None, retired: &[] }
}

impl Shape {
    const fn label(self, field: &'static str) -> Shape {
        Shape { label: Some(field), ..self }
    }

    const fn rule(self, rule: Rule) -> Shape {
        Shape { rule, ..self }
    }

    const fn retired(self, retired: &'static [&'static str]) -> Shape {
        Shape { retired, ..self }
    }

    pub fn hcl_fields(&self) -> impl Iterator<Item = &'static Field> {
        self.fields.iter().filter(|field| !field.hcl.is_empty())
    }

    pub fn hcl_field(&self, name: &str) -> Option<&'static Field> {
        self.hcl_fields().find(|field| field.hcl == name)
    }

    pub fn json_fields(&self) -> impl Iterator<Item = &'static Field> {
        self.fields.iter().filter(|field| !field.shorthand)
    }
}

impl Field {
    /// What Nomad prints when the field is unset, unless that is `null`.
    pub fn unset(&self) -> Option<serde_json::Value> {
        match (self.presence, self.kind) {
            (Presence::Nullable, _) => None,
            (_, Kind::Str) => Some("".into()),
            (_, Kind::Bool) => Some(false.into()),
            (_, Kind::Int(..) | Kind::Duration) => Some(0.into()),
            _ => None,
        }
    }
}

impl Kind {
    pub fn shape(self) -> Option<&'static Shape> {
        match self {
            Kind::Block(shape) | Kind::Blocks(shape) | Kind::Keyed(shape) => Some(shape),
            _ => None,
        }
    }

    pub fn is_block(self) -> bool {
        self.shape().is_some() || matches!(self, Kind::Map(_, Form::Block | Form::Either))
    }

    pub fn is_attribute(self) -> bool {
        self.shape().is_none() && !matches!(self, Kind::Map(_, Form::Block))
    }
}

/// Removes the fields that the table lacks from a job that servers have sent. Returns the names of those that were set.
pub fn take_unknown_fields(job: &mut serde_json::Value) -> Vec<String> {
    let mut names = Vec::new();
    take_unknown(job, &JOB, &mut names);
    names.sort();
    names.dedup();
    names
}

fn take_unknown(block: &mut serde_json::Value, shape: &Shape, names: &mut Vec<String>) {
    let Some(fields) = block.as_object_mut() else { return };
    fields.retain(|name, value| {
        let Some(field) = shape.json_fields().find(|field| field.json == name) else {
            let is_set = !["null", "false", "0", "\"\"", "[]", "{}"].contains(&&*value.to_string());
            let is_unknown = is_set && !shape.retired.contains(&&**name);
            names.extend(is_unknown.then(|| name.clone()));
            return !is_unknown;
        };
        match (field.kind, value) {
            (Kind::Block(shape), block) => take_unknown(block, shape, names),
            (Kind::Blocks(shape), serde_json::Value::Array(all)) => {
                all.iter_mut().for_each(|it| take_unknown(it, shape, names))
            }
            (Kind::Keyed(shape), serde_json::Value::Object(all)) => {
                all.values_mut().for_each(|it| take_unknown(it, shape, names))
            }
            _ => {}
        }
        true
    });
}
