//! Why a template cannot be parsed or rendered. No message quotes a value, which may be a secret.

use std::fmt;

use crate::value::Value;

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub message: String,
    /// The offset in the template's text.
    offset: Option<usize>,
}

pub type Result<T = Value> = std::result::Result<T, Fault>;

impl<T: Into<String>> From<T> for Fault {
    fn from(message: T) -> Self {
        Self { message: message.into(), offset: None }
    }
}

impl Fault {
    /// The innermost place is kept.
    pub fn at(self, offset: usize) -> Self {
        Self { offset: self.offset.or(Some(offset)), ..self }
    }

    /// For a message that completes a sentence which starts with a function's name.
    pub fn of(self, function: &str) -> Self {
        Self { message: format!("`{function}` {}", self.message), ..self }
    }

    pub fn wrong_type(wanted: &str, found: &Value) -> Self {
        match found {
            Value::Nil => format!("takes {wanted}, and was given no value").into(),
            _ => format!("takes {wanted}, and was given {}", found.type_name()).into(),
        }
    }

    pub fn describe(&self, template: &str) -> impl fmt::Display + use<> {
        let line = template.bytes().take(self.offset.unwrap_or(0)).filter(|&byte| byte == b'\n').count() + 1;
        format!("line {line}: {:.300}", self.message)
    }
}
