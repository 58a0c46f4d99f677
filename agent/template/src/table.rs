//! Functions by name.

use std::collections::HashMap;
use std::rc::Rc;

use crate::arguments::Function;
use crate::fault::{Fault, Result};
use crate::value::Value;

type Shared = Rc<dyn Fn(Vec<Value>) -> Result>;

#[derive(Default)]
pub struct Table {
    functions: HashMap<String, Shared>,
    denied: Vec<String>,
}

impl Table {
    /// Adds a function under each of the names, which spaces separate.
    pub fn add<A>(&mut self, names: &str, function: impl Function<A> + 'static) {
        let shared: Shared = Rc::new(move |values| function.apply(values));
        self.functions.extend(names.split(' ').map(|name| (name.into(), Rc::clone(&shared))));
    }

    pub fn without(self, denied: Vec<String>) -> Self {
        Self { denied, ..self }
    }

    pub fn check_allowed(&self, name: &str) -> Result<()> {
        let names_it = |denied: &String| {
            denied.strip_suffix('*').map_or(denied == name, |start| name.starts_with(start))
        };
        if self.denied.iter().any(names_it) {
            Err(Fault::from("is on this node's `function_denylist`").of(name))
        } else {
            Ok(())
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.functions.keys().map(String::as_str)
    }

    pub fn call(&self, name: &str, arguments: Vec<Value>) -> Result {
        self.functions
            .get(name)
            .ok_or("is not a function".into())
            .and_then(|function| function(arguments))
            .map_err(|fault| fault.of(name))
    }
}
