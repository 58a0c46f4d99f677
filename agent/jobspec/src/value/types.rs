//! HCL's types, and the conversions that it makes without being asked.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::{Entries, SeqKind, Value};
use crate::diagnostic::{Fault, Result, fail};
use crate::limits::{STEP, check_weight};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Type {
    Any,
    Bool,
    Number,
    String,
    List(Rc<Type>),
    Set(Rc<Type>),
    Map(Rc<Type>),
    Tuple(Rc<[Type]>),
    Object(Rc<BTreeMap<Rc<str>, Type>>),
}

impl Type {
    fn children(&self) -> Vec<&Type> {
        match self {
            Type::Any | Type::Bool | Type::Number | Type::String => Vec::new(),
            Type::List(element) | Type::Set(element) | Type::Map(element) => {
                vec![element]
            }
            Type::Tuple(items) => items.iter().collect(),
            Type::Object(fields) => fields.values().collect(),
        }
    }

    pub fn weight(&self) -> usize {
        self.children().into_iter().map(|child| STEP + child.weight()).sum()
    }

    pub fn depth(&self) -> usize {
        self.children().into_iter().map(|child| child.depth() + 1).max().unwrap_or(0)
    }

    /// Whether every value converted to this type has exactly this type.
    fn is_exact(&self) -> bool {
        *self != Type::Any && self.children().into_iter().all(Type::is_exact)
    }
}

/// The one type that all of these convert to, if there is one.
pub(crate) fn unify<'a>(types: impl IntoIterator<Item = &'a Type>) -> Option<Type> {
    // Only a null, or the missing element of an empty collection, has the type `Any`.
    let types: Vec<&Type> = types.into_iter().filter(|of| **of != Type::Any).collect();
    let Some(first) = types.first().copied() else { return Some(Type::Any) };
    let all = |test: &dyn Fn(&Type) -> bool| types.iter().all(|of| test(of));
    let elements = || unify(types.iter().flat_map(|of| of.children()).collect::<Vec<_>>()).map(Rc::new);
    let columns = || {
        let rows: Vec<Vec<&Type>> = types.iter().map(|of| of.children()).collect();
        let column = |index: usize| unify(rows.iter().map(|row| row[index]).collect::<Vec<_>>());
        (0..rows[0].len()).map(column).collect::<Option<Vec<Type>>>()
    };
    match first {
        _ if all(&|of| of == first) => Some(first.clone()),
        _ if all(&|of| matches!(of, Type::Bool | Type::Number | Type::String)) => {
            types.contains(&&Type::String).then_some(Type::String)
        }
        Type::Tuple(items) if all(&|of| matches!(of, Type::Tuple(other) if other.len() == items.len())) => {
            Some(Type::Tuple(columns()?.into()))
        }
        Type::Object(fields)
            if all(&|of| matches!(of, Type::Object(other) if other.keys().eq(fields.keys()))) =>
        {
            Some(Type::Object(Rc::new(fields.keys().cloned().zip(columns()?).collect())))
        }
        _ if all(&|of| matches!(of, Type::Object(_) | Type::Map(_))) => elements().map(Type::Map),
        _ if all(&|of| matches!(of, Type::Tuple(_) | Type::List(_))) => elements().map(Type::List),
        _ if all(&|of| matches!(of, Type::Tuple(_) | Type::Set(_))) => elements().map(Type::Set),
        _ if all(&|of| matches!(of, Type::Tuple(_) | Type::Set(_) | Type::List(_))) => {
            elements().map(Type::List)
        }
        _ => None,
    }
}

impl Value {
    pub fn type_of(&self) -> Type {
        match self {
            Value::Null(of) => of.clone(),
            Value::Bool(_) => Type::Bool,
            Value::Number(_) => Type::Number,
            Value::String(_) => Type::String,
            Value::Seq(seq) => match &seq.kind {
                SeqKind::Tuple => Type::Tuple(seq.items.iter().map(Value::type_of).collect()),
                SeqKind::List(element) => Type::List(Rc::new(element.clone())),
                SeqKind::Set(element) => Type::Set(Rc::new(element.clone())),
            },
            Value::Dict(dict) => match &dict.element {
                Some(element) => Type::Map(Rc::new(element.clone())),
                None => Type::Object(Rc::new(
                    dict.entries.iter().map(|(key, v)| (key.clone(), v.type_of())).collect(),
                )),
            },
        }
    }

    pub fn convert(&self, to: &Type) -> Result<Value> {
        Ok(match to {
            Type::Any => self.clone(),
            _ if self.is_null() => Value::Null(to.clone()),
            Type::Bool => self.to_bool()?.into(),
            Type::Number => self.to_number()?.into(),
            Type::String => Value::String(self.to_text()?),
            Type::List(element) | Type::Set(element) => {
                let (element, items) = Value::convert_all(&self.as_seq()?.items, element)?;
                let kind = if let Type::Set(_) = to { SeqKind::Set(element) } else { SeqKind::List(element) };
                Value::seq(kind, items)
            }
            Type::Map(element) => {
                let entries = &self.as_dict()?.entries;
                let (element, values) = Value::convert_all(entries.values(), element)?;
                Value::dict(Some(element), entries.keys().cloned().zip(values).collect())
            }
            Type::Tuple(types) => {
                let items = &self.as_seq()?.items;
                if items.len() != types.len() {
                    fail!("expected {} items, found {}", types.len(), items.len());
                }
                Value::tuple(
                    items
                        .iter()
                        .zip(types.iter())
                        .map(|(item, to)| item.convert(to))
                        .collect::<Result<_>>()?,
                )
            }
            Type::Object(fields) => {
                let (entries, mut converted) = (&self.as_dict()?.entries, Entries::new());
                for (name, to) in fields.iter() {
                    let Some(value) = entries.get(name) else { fail!("the object lacks `{name}`") };
                    let value = value.convert(to).map_err(|fault| fault.context(format!("in `{name}`")))?;
                    converted.insert(name.clone(), value);
                }
                Value::object(converted)
            }
        })
    }

    /// Converts values to one type, which is `to` with any `any` in it settled.
    pub fn convert_all<'a>(
        values: impl IntoIterator<Item = &'a Value>,
        to: &Type,
    ) -> Result<(Type, Vec<Value>)> {
        let converted = convert_each(values, to)?;
        if to.is_exact() || converted.is_empty() {
            return Ok((to.clone(), converted));
        }
        let types: Vec<Type> = converted.iter().map(Value::type_of).collect();
        let common = unify(&types).ok_or_else(|| Fault::new("the items have no type in common"))?;
        if types.iter().all(|of| *of == common) {
            return Ok((common, converted));
        }
        let converted = convert_each(&converted, &common)?;
        Ok((common, converted))
    }
}

/// A null takes on the whole of its new type, so converting can make values grow.
fn convert_each<'a>(values: impl IntoIterator<Item = &'a Value>, to: &Type) -> Result<Vec<Value>> {
    let (mut converted, mut weight) = (Vec::new(), 0);
    for value in values {
        let value = value.convert(to)?;
        weight += value.weight();
        check_weight(weight)?;
        converted.push(value);
    }
    Ok(converted)
}
