//! The functions beyond Go's own. Their errors name the function, and never show a value.

mod collections;
mod lookups;
mod numbers;
mod text;

use std::collections::BTreeMap;
use std::sync::Arc;

use gotmpl::{FuncMap, Result, TemplateError, Value};
pub use lookups::Lookups;

use crate::value;

/// The function that reads a field or calls a method of a variable. No template can write its name.
pub const MEMBER: &str = "\0member";

/// What a function returns. The error completes a sentence that starts with its name.
type Answer = std::result::Result<Value, &'static str>;

pub fn fail<T>(message: impl Into<String>) -> Result<T> {
    Err(TemplateError::Exec(message.into()))
}

#[derive(Default)]
struct Table(FuncMap);

impl Table {
    fn variadic(
        &mut self,
        name: &'static str,
        function: impl Fn(&[Value]) -> Answer + Send + Sync + 'static,
    ) {
        let named =
            move |args: &[Value]| function(args).or_else(|problem| fail(format!("`{name}` {problem}")));
        self.0.insert(name.into(), Arc::new(named));
    }

    fn values<const N: usize>(
        &mut self,
        name: &'static str,
        function: impl Fn(&[Value; N]) -> Answer + Send + Sync + 'static,
    ) {
        self.variadic(name, move |args| {
            function(args.try_into().or(Err("has the wrong number of arguments"))?)
        });
    }

    fn texts<const N: usize>(
        &mut self,
        name: &'static str,
        function: impl Fn([&str; N]) -> Answer + Send + Sync + 'static,
    ) {
        self.values(name, move |args: &[Value; N]| {
            args.iter().try_for_each(|arg| as_text(arg).map(drop))?;
            function(args.each_ref().map(|arg| arg.as_str().unwrap_or_default()))
        });
    }
}

/// A missing value counts as empty, so that one pass finds all that a template looks up.
fn as_text(value: &Value) -> std::result::Result<&str, &'static str> {
    if matches!(value, Value::Nil) { Ok("") } else { value.as_str().ok_or("takes text") }
}

fn as_list(value: &Value) -> std::result::Result<&[Value], &'static str> {
    match value {
        Value::List(items) => Ok(items),
        Value::Nil => Ok(&[]),
        _ => Err("takes a list"),
    }
}

pub fn all(lookups: &Arc<Lookups>, environment: &BTreeMap<String, String>) -> FuncMap {
    let mut table = Table::default();
    let environment = Arc::new(environment.clone());
    let variables = Arc::clone(&environment);
    table.texts("env", move |[name]| Ok(value::text(variables.get(name).map_or("", String::as_str))));
    let variables = Arc::clone(&environment);
    table.texts("envOrDefault", move |[name, default]| {
        Ok(value::text(variables.get(name).map_or(default, String::as_str)))
    });
    table.texts("mustEnv", move |[name]| {
        environment
            .get(name)
            .filter(|text| !text.is_empty())
            .map(value::text)
            .ok_or("names a variable that is not set")
    });
    lookups::add(&mut table, lookups);
    collections::add(&mut table);
    numbers::add(&mut table);
    text::add(&mut table);
    table.0
}
