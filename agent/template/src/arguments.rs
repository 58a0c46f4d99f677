//! Lets a function be written with Rust's types, and checks a template's arguments against them as Go would.

use std::rc::Rc;

use crate::fault::{Fault, Result};
use crate::value::{Map, Text, Value, text};

type Values = std::vec::IntoIter<Value>;

pub trait Argument: Sized {
    fn read(value: Value) -> Result<Self>;

    fn take(values: &mut Values) -> Result<Self> {
        Self::read(values.next().ok_or("is given too few arguments")?)
    }
}

/// All the remaining arguments.
pub struct Rest<T>(pub Vec<T>);

impl<T: Argument> Argument for Rest<T> {
    fn read(value: Value) -> Result<Self> {
        Ok(Self(vec![T::read(value)?]))
    }

    fn take(values: &mut Values) -> Result<Self> {
        values.map(T::read).collect::<Result<_>>().map(Self)
    }
}

impl Argument for Value {
    fn read(value: Value) -> Result<Self> {
        Ok(value)
    }
}

macro_rules! arguments {
    ($($type:ty: $wanted:literal, $pattern:pat => $result:expr;)*) => {$(
        impl Argument for $type {
            fn read(value: Value) -> Result<Self> {
                match value {
                    $pattern => Ok($result),
                    other => Err(Fault::wrong_type($wanted, &other)),
                }
            }
        }
    )*};
}

arguments! {
    Text: "a string", Value::Text(bytes) => bytes;
    String: "a string", Value::Text(bytes) => bytes.to_string();

    bool: "true or false", Value::Bool(flag) => flag;
}

impl Argument for i64 {
    fn read(value: Value) -> Result<Self> {
        match value {
            Value::Int(number) => Ok(number),
            // Go takes a constant such as `2.0` for a whole number.
            Value::Float(number) if number.fract() == 0.0 => Ok(number as Self),
            other => Err(Fault::wrong_type("a whole number", &other)),
        }
    }
}

impl<T: Argument> Argument for Vec<T> {
    fn read(value: Value) -> Result<Self> {
        match value {
            Value::List(list) => list.items.iter().cloned().map(T::read).collect(),
            Value::Nil => Ok(Self::new()),
            other => Err(Fault::wrong_type("a list", &other)),
        }
    }
}

impl Argument for Rc<Map> {
    fn read(value: Value) -> Result<Self> {
        match value {
            Value::Map(map) => Ok(map),
            Value::Nil => Self::read(crate::value::map([])),
            other => Err(Fault::wrong_type("a map", &other)),
        }
    }
}

pub trait Returned {
    fn into_result(self) -> Result;
}

impl<T: Returned> Returned for Result<T> {
    fn into_result(self) -> Result {
        self?.into_result()
    }
}

macro_rules! returned {
    ($($type:ty => $wrap:expr),*) => {$(
        impl Returned for $type {
            fn into_result(self) -> Result {
                Ok($wrap(self))
            }
        }
    )*};
}

returned! {
    Value => std::convert::identity, bool => Value::Bool, i64 => Value::Int, u64 => Value::Uint, f64 => Value::Float,
    String => text, &'static str => text, Vec<u8> => text, Rc<Map> => Value::Map
}

/// `Arguments` is a tuple of the closure's parameters.
pub trait Function<Arguments> {
    fn apply(&self, values: Vec<Value>) -> Result;
}

macro_rules! functions {
    ($(($($name:ident: $type:ident),*))*) => {$(
        impl<F: Fn($($type),*) -> R, R: Returned, $($type: Argument),*> Function<($($type,)*)> for F {
            fn apply(&self, values: Vec<Value>) -> Result {
                let values = &mut values.into_iter();
                $(let $name = $type::take(values)?;)*
                if values.next().is_some() { Err("is given too many arguments".into()) } else { self($($name),*).into_result() }
            }
        }
    )*};
}

functions! { () (a: A) (a: A, b: B) (a: A, b: B, c: C) (a: A, b: B, c: C, d: D) (a: A, b: B, c: C, d: D, e: E) }
