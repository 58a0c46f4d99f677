//! The values of a template, with as much of Go's types as a template can tell apart.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use bstr::BString;
use serde_json::Value as Json;

/// Go's strings are bytes, which need not be UTF-8.
pub type Text = Rc<BString>;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value {
    #[default]
    Nil,
    Bool(bool),
    Int(i64),
    Uint(u64),
    Float(f64),
    Text(Text),
    /// A number from Vault. Go keeps its digits as text, of a type that no function takes for a string.
    Digits(Text),
    List(Rc<List>),
    Map(Rc<Map>),
    Struct(Rc<Struct>),
    Time(Rc<jiff::ZonedDateTime>),
}

#[derive(Debug, PartialEq)]
pub struct List {
    pub type_name: &'static str,
    pub items: Vec<Value>,
    /// A nil slice is empty, and is `null` in JSON.
    pub is_nil: bool,
}

#[derive(Debug, PartialEq)]
pub struct Map {
    pub type_name: &'static str,
    /// Maps are shared and can be changed, as in Go.
    pub entries: RefCell<BTreeMap<Key, Value>>,
    /// The value of a key that is missing.
    pub zero: Value,
    pub is_nil: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Bool(bool),
    Int(i64),
    Text(Text),
}

#[derive(Debug, PartialEq)]
pub struct Struct {
    /// It starts with `*` for a pointer. A field in lower case is hidden from templates.
    pub type_name: &'static str,
    pub fields: Vec<(&'static str, Value)>,
}

pub const ANY_LIST: &str = "[]interface {}";
pub const ANY_MAP: &str = "map[string]interface {}";
pub const TEXT_LIST: &str = "[]string";
pub const TEXT_MAP: &str = "map[string]string";

pub fn text(bytes: impl AsRef<[u8]>) -> Value {
    Value::Text(Rc::new(bytes.as_ref().into()))
}

pub fn key(bytes: impl AsRef<[u8]>) -> Key {
    Key::Text(Rc::new(bytes.as_ref().into()))
}

pub fn typed_list(type_name: &'static str, items: impl IntoIterator<Item = Value>) -> Value {
    Value::List(Rc::new(List { type_name, items: items.into_iter().collect(), is_nil: false }))
}

pub fn nil_list(type_name: &'static str) -> Value {
    Value::List(Rc::new(List { type_name, items: Vec::new(), is_nil: true }))
}

pub fn list(items: impl IntoIterator<Item = Value>) -> Value {
    typed_list(ANY_LIST, items)
}

pub fn texts<T: AsRef<[u8]>>(items: impl IntoIterator<Item = T>) -> Value {
    typed_list(TEXT_LIST, items.into_iter().map(text))
}

pub fn typed_map(
    type_name: &'static str,
    zero: Value,
    entries: impl IntoIterator<Item = (Key, Value)>,
) -> Value {
    Value::Map(Rc::new(Map {
        type_name,
        entries: RefCell::new(entries.into_iter().collect()),
        zero,
        is_nil: false,
    }))
}

pub fn nil_map(type_name: &'static str, zero: Value) -> Value {
    Value::Map(Rc::new(Map { type_name, entries: RefCell::default(), zero, is_nil: true }))
}

pub fn map(entries: impl IntoIterator<Item = (Key, Value)>) -> Value {
    typed_map(ANY_MAP, Value::Nil, entries)
}

pub fn structure<const N: usize>(type_name: &'static str, fields: [(&'static str, Value); N]) -> Value {
    Value::Struct(Rc::new(Struct { type_name, fields: fields.into() }))
}

impl Value {
    /// `number` says what becomes of a number, which depends on who decoded the JSON.
    pub fn from_json(json: &Json, number: fn(&serde_json::Number) -> Self) -> Self {
        match json {
            Json::Null => Self::Nil,
            Json::Bool(flag) => Self::Bool(*flag),
            Json::Number(digits) => number(digits),
            Json::String(string) => text(string),
            Json::Array(items) => list(items.iter().map(|item| Self::from_json(item, number))),
            Json::Object(entries) => {
                map(entries.iter().map(|(name, item)| (key(name), Self::from_json(item, number))))
            }
        }
    }

    pub fn is_true(&self) -> bool {
        match self {
            Self::Nil => false,
            Self::Bool(flag) => *flag,
            Self::Int(number) => *number != 0,
            Self::Uint(number) => *number != 0,
            Self::Float(number) => *number != 0.0,
            Self::Text(bytes) | Self::Digits(bytes) => !bytes.is_empty(),
            Self::List(list) => !list.items.is_empty(),
            Self::Map(map) => !map.entries.borrow().is_empty(),
            Self::Struct(_) | Self::Time(_) => true,
        }
    }

    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Nil => "<nil>",
            Self::Bool(_) => "bool",
            Self::Int(_) => "int",
            Self::Uint(_) => "uint64",
            Self::Float(_) => "float64",
            Self::Text(_) => "string",
            Self::Digits(_) => "json.Number",
            Self::List(list) => list.type_name,
            Self::Map(map) => map.type_name,
            Self::Struct(structure) => structure.type_name,
            Self::Time(_) => "time.Time",
        }
    }

    /// A struct's field, hidden or not.
    pub fn field(&self, name: &str) -> Option<&Self> {
        let Self::Struct(structure) = self else { return None };
        structure.fields.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    pub fn as_key(&self) -> Option<Key> {
        match self {
            Self::Bool(flag) => Some(Key::Bool(*flag)),
            Self::Int(number) => Some(Key::Int(*number)),
            Self::Text(bytes) => Some(Key::Text(Rc::clone(bytes))),
            _ => None,
        }
    }
}

impl Struct {
    pub fn visible_fields(&self) -> impl Iterator<Item = &(&'static str, Value)> {
        self.fields.iter().filter(|(name, _)| name.starts_with(char::is_uppercase))
    }
}

impl Map {
    pub fn get(&self, key: &Key) -> Option<Value> {
        self.entries.borrow().get(key).cloned()
    }

    pub fn set(&self, key: Key, value: Value) {
        self.entries.borrow_mut().insert(key, value);
    }

    /// A copy, so that the map may be changed while it is gone through.
    pub fn pairs(&self) -> Vec<(Key, Value)> {
        self.entries.borrow().clone().into_iter().collect()
    }
}

impl From<Key> for Value {
    fn from(key: Key) -> Self {
        match key {
            Key::Bool(flag) => Self::Bool(flag),
            Key::Int(number) => Self::Int(number),
            Key::Text(bytes) => Self::Text(bytes),
        }
    }
}
