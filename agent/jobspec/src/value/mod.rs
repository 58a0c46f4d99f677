//! The values that HCL expressions produce. Cheap to clone, and each knows its own size.

mod number;
mod types;

use std::collections::BTreeMap;
use std::rc::Rc;

pub(crate) use number::{Decimal, Number};
pub(crate) use types::{Type, unify};
use unicode_normalization::UnicodeNormalization;

use crate::diagnostic::{Fault, Result, fail, shorten};
use crate::limits::STEP;

#[derive(Clone, Debug)]
pub(crate) enum Value {
    Null(Type),
    Bool(bool),
    Number(Number),
    String(Rc<str>),
    Seq(Rc<Seq>),
    Dict(Rc<Dict>),
}

/// A tuple, list or set.
#[derive(Debug)]
pub(crate) struct Seq {
    pub items: Vec<Value>,
    pub kind: SeqKind,
    size: Size,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum SeqKind {
    Tuple,
    List(Type),
    Set(Type),
}

/// An object, or a map if it has an element type.
#[derive(Debug)]
pub(crate) struct Dict {
    pub entries: Entries,
    pub element: Option<Type>,
    size: Size,
}

pub(crate) type Entries = BTreeMap<Rc<str>, Value>;

/// Counts a shared part each time it appears, as writing the value out would.
#[derive(Clone, Copy, Debug)]
struct Size {
    weight: usize,
    depth: usize,
}

impl Size {
    fn of<'a>(values: impl Iterator<Item = &'a Value>, extra: usize) -> Size {
        values.fold(Size { weight: STEP.saturating_add(extra), depth: 1 }, |size, value| Size {
            weight: size.weight.saturating_add(value.weight()),
            depth: size.depth.max(value.depth() + 1),
        })
    }
}

impl Value {
    pub const NULL: Value = Value::Null(Type::Any);

    pub fn seq(kind: SeqKind, mut items: Vec<Value>) -> Value {
        if let SeqKind::Set(_) = kind {
            let mut keyed: Vec<_> = items.into_iter().map(|item| (item.set_key(), item)).collect();
            keyed.sort_by(|(left_key, left), (right_key, right)| match (left, right) {
                (Value::Null(_), _) | (_, Value::Null(_)) => left.is_null().cmp(&right.is_null()),
                (Value::Number(left), Value::Number(right)) => left.compare(right),
                (Value::String(left), Value::String(right)) => left.cmp(right),
                _ => left_key.cmp(right_key),
            });
            keyed.dedup_by(|(left, _), (right, _)| left == right);
            items = keyed.into_iter().map(|(_, item)| item).collect();
        }
        let of_type = match &kind {
            SeqKind::List(element) | SeqKind::Set(element) if items.is_empty() => element.weight(),
            _ => 0,
        };
        Value::Seq(Rc::new(Seq { size: Size::of(items.iter(), of_type), items, kind }))
    }

    pub fn tuple(items: Vec<Value>) -> Value {
        Value::seq(SeqKind::Tuple, items)
    }

    pub fn list(element: Type, items: Vec<Value>) -> Value {
        Value::seq(SeqKind::List(element), items)
    }

    pub fn strings<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> Value {
        Value::list(Type::String, items.into_iter().map(|item| item.as_ref().into()).collect())
    }

    pub fn dict(element: Option<Type>, entries: Entries) -> Value {
        let of_type = element.as_ref().filter(|_| entries.is_empty()).map_or(0, Type::weight);
        let size = Size::of(entries.values(), of_type + entries.keys().map(|key| key.len()).sum::<usize>());
        Value::Dict(Rc::new(Dict { entries, element, size }))
    }

    pub fn object(entries: Entries) -> Value {
        Value::dict(None, entries)
    }

    /// Roughly the bytes that the value takes, and so the work of handling all of it.
    pub fn weight(&self) -> usize {
        match self {
            Value::Null(of) => STEP + of.weight(),
            Value::Number(number) if !number.is_plain() => 64 * STEP,
            Value::Bool(_) | Value::Number(_) => STEP,
            Value::String(text) => STEP + text.len(),
            Value::Seq(seq) => seq.size.weight,
            Value::Dict(dict) => dict.size.weight,
        }
    }

    /// How deep the value nests. An empty list or a null nests as deep as its type.
    pub fn depth(&self) -> usize {
        match self {
            Value::Null(of) => of.depth(),
            Value::Seq(seq) if seq.items.is_empty() => self.type_of().depth(),
            Value::Dict(dict) if dict.entries.is_empty() => self.type_of().depth(),
            Value::Seq(seq) => seq.size.depth,
            Value::Dict(dict) => dict.size.depth,
            Value::Bool(_) | Value::Number(_) | Value::String(_) => 0,
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Value::Null(_))
    }

    /// A text that is the same for equal values of one type, and that orders a set as Nomad does.
    pub fn set_key(&self) -> String {
        let join = |parts: &mut dyn Iterator<Item = String>| parts.map(|part| part + ";").collect::<String>();
        match self {
            Value::Null(_) => "~".to_owned(),
            Value::Bool(set) => if *set { "T" } else { "F" }.to_owned(),
            Value::Number(number) => number.to_string(),
            Value::String(text) => format!("{text:?}"),
            Value::Seq(seq) => format!("[{}]", join(&mut seq.items.iter().map(Value::set_key))),
            Value::Dict(dict) => {
                let mut entries =
                    dict.entries.iter().map(|(key, value)| format!("{key:?}:{}", value.set_key()));
                format!("{{{}}}", join(&mut entries))
            }
        }
    }

    /// The value in a few words, for messages.
    pub fn describe(&self) -> String {
        match self {
            Value::Null(_) => "null".to_owned(),
            Value::Bool(set) => set.to_string(),
            Value::Number(number) => format!("the number {}", shorten(&number.to_string(), 40)),
            Value::String(text) => format!("the string {:?}", shorten(text, 40)),
            Value::Seq(seq) => match seq.kind {
                SeqKind::Tuple => "a tuple",
                SeqKind::List(_) => "a list",
                SeqKind::Set(_) => "a set",
            }
            .to_owned(),
            Value::Dict(dict) => if dict.element.is_some() { "a map" } else { "an object" }.to_owned(),
        }
    }

    pub fn expected(&self, what: &str) -> Fault {
        let fault = Fault::new(format!("expected {what}, found {}", self.describe()));
        match self {
            Value::String(text) if text.starts_with("${") => fault.help(
                "a name other than `var.*` or `local.*` is kept as text until the task runs; check its spelling",
            ),
            _ => fault,
        }
    }

    pub fn to_text(&self) -> Result<Rc<str>> {
        match self {
            Value::String(text) => Ok(text.clone()),
            Value::Number(number) => Ok(number.to_string().into()),
            Value::Bool(set) => Ok(set.to_string().into()),
            _ => Err(self.expected("a string")),
        }
    }

    pub fn to_number(&self) -> Result<Number> {
        match self {
            Value::Number(number) => Ok(number.clone()),
            Value::String(text) => Number::parse(text)
                .map_err(|fault| if fault.is_limit() { fault } else { self.expected("a number") }),
            _ => Err(self.expected("a number")),
        }
    }

    pub fn to_int(&self) -> Result<i64> {
        let whole = self.to_number()?.to_i128().and_then(|whole| i64::try_from(whole).ok());
        whole.ok_or_else(|| self.expected("a whole number of at most 64 bits"))
    }

    pub fn to_bool(&self) -> Result<bool> {
        match self {
            Value::Bool(set) => Ok(*set),
            Value::String(text) if matches!(&**text, "true" | "1") => Ok(true),
            Value::String(text) if matches!(&**text, "false" | "0") => Ok(false),
            _ => Err(self.expected("true or false")),
        }
    }

    pub fn as_seq(&self) -> Result<&Seq> {
        match self {
            Value::Seq(seq) => Ok(seq),
            Value::Null(_) | Value::Dict(_) => Err(self.expected("a list")),
            _ => Err(self.expected("a list").help("put it in `[` and `]`")),
        }
    }

    /// A tuple or a list, whose items have positions.
    pub fn as_ordered(&self) -> Result<&Seq> {
        match self.as_seq()? {
            Seq { kind: SeqKind::Set(_), .. } => {
                Err(self.expected("a list").help("make a list of it with `[for item in ... : item]`"))
            }
            seq => Ok(seq),
        }
    }

    pub fn as_dict(&self) -> Result<&Dict> {
        match self {
            Value::Dict(dict) => Ok(dict),
            _ => Err(self.expected("a map")),
        }
    }

    /// The keys and values that `for` and `dynamic` go through.
    pub fn pairs(&self) -> Result<Vec<(Value, Value)>> {
        Ok(match self {
            Value::Seq(seq) if matches!(seq.kind, SeqKind::Set(_)) => {
                seq.items.iter().map(|item| (item.clone(), item.clone())).collect()
            }
            Value::Seq(seq) => (0_i64..).map(Value::from).zip(seq.items.iter().cloned()).collect(),
            Value::Dict(dict) => {
                dict.entries.iter().map(|(k, v)| (Value::String(k.clone()), v.clone())).collect()
            }
            _ => return Err(self.expected("a list or a map")),
        })
    }

    pub fn index(&self, key: &Value) -> Result<Value> {
        match self {
            Value::Dict(_) => self.attribute(&key.to_text()?),
            Value::Seq(_) => {
                let (items, index) = (&self.as_ordered()?.items, key.to_int()?);
                match usize::try_from(index).ok().and_then(|index| items.get(index)) {
                    Some(item) => Ok(item.clone()),
                    None => fail!("there is no index {index} in a list of {}", items.len()),
                }
            }
            _ => Err(self.expected("a list or a map")),
        }
    }

    pub fn attribute(&self, name: &str) -> Result<Value> {
        let entries = &self.as_dict().map_err(|fault| fault.context(format!("cannot get `{name}`")))?.entries;
        entries.get(name).cloned().ok_or_else(|| {
            let known = entries.keys().take(501).map(|key| &**key);
            Fault::new(format!("there is no key `{}`", shorten(name, 100))).suggest(name, known)
        })
    }

    /// Converts the value for a driver's `config`. There Nomad keeps only the values of a typed map of maps.
    pub fn to_json(&self) -> Result<serde_json::Value> {
        Ok(match self {
            Value::Null(_) => serde_json::Value::Null,
            Value::Bool(set) => (*set).into(),
            Value::String(text) => (**text).into(),
            Value::Number(number) => match self.to_int() {
                Ok(whole) => whole.into(),
                Err(_) => match serde_json::Number::from_f64(number.to_f64()) {
                    Some(float) => float.into(),
                    None => fail!("this number is too large for JSON"),
                },
            },
            Value::Dict(dict) if matches!(dict.element, Some(Type::Map(_) | Type::Object(_))) => {
                dict.entries.values().map(Value::to_json).collect::<Result<_>>()?
            }
            Value::Seq(seq) => seq.items.iter().map(Value::to_json).collect::<Result<_>>()?,
            Value::Dict(dict) => dict
                .entries
                .iter()
                .map(|(key, value)| Ok((&**key, value.to_json()?)))
                .collect::<Result<_>>()?,
        })
    }
}

/// Nothing is converted: `1` is not `"1"`, and a list is not a tuple.
impl PartialEq for Value {
    fn eq(&self, other: &Value) -> bool {
        match (self, other) {
            (Value::Null(_), Value::Null(_)) => true,
            (Value::Bool(left), Value::Bool(right)) => left == right,
            (Value::Number(left), Value::Number(right)) => left == right,
            (Value::String(left), Value::String(right)) => left == right,
            (Value::Seq(left), Value::Seq(right)) => left.kind == right.kind && left.items == right.items,
            (Value::Dict(left), Value::Dict(right)) => {
                left.element == right.element && left.entries == right.entries
            }
            _ => false,
        }
    }
}

/// HCL keeps every string in Unicode's composed form.
impl From<&str> for Value {
    fn from(text: &str) -> Value {
        Value::String(if text.is_ascii() { text.into() } else { text.nfc().collect::<String>().into() })
    }
}

impl From<String> for Value {
    fn from(text: String) -> Value {
        text.as_str().into()
    }
}

impl From<bool> for Value {
    fn from(set: bool) -> Value {
        Value::Bool(set)
    }
}

impl From<i64> for Value {
    fn from(whole: i64) -> Value {
        Value::Number(whole.into())
    }
}

impl From<Number> for Value {
    fn from(number: Number) -> Value {
        Value::Number(number)
    }
}
