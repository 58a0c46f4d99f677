//! The functions that Nomad offers in a job file, less `can`, `try` and `convert`, which are not
//! given values and so belong to the evaluator.

mod collection;
mod crypto;
mod encoding;
mod files;
mod format;
mod network;
mod number;
mod string;
mod time;
mod yaml;

use std::ops::RangeInclusive;
use std::rc::Rc;

use crate::diagnostic::{Fault, Result, fail};
use crate::limits::STEP;
use crate::value::{Number, SeqKind, Type, Value};

/// What a function may ask of the evaluator.
pub(crate) trait Host {
    /// Counts work against the job's budget.
    fn charge(&self, work: usize) -> Result<()>;
    fn home(&self) -> Option<&str>;
}

pub(crate) struct Function {
    name: &'static str,
    arity: RangeInclusive<usize>,
    body: fn(&Arguments) -> Result<Value>,
}

const MANY: usize = usize::MAX;

const fn function(
    name: &'static str,
    arity: RangeInclusive<usize>,
    body: fn(&Arguments) -> Result<Value>,
) -> Function {
    Function { name, arity, body }
}

const TABLES: &[&[Function]] = &[
    collection::FUNCTIONS,
    crypto::FUNCTIONS,
    encoding::FUNCTIONS,
    files::FUNCTIONS,
    format::FUNCTIONS,
    network::FUNCTIONS,
    number::FUNCTIONS,
    string::FUNCTIONS,
    time::FUNCTIONS,
    yaml::FUNCTIONS,
];

pub(crate) fn find(name: &str, files_allowed: bool) -> Result<&'static Function> {
    if !files_allowed && files::FUNCTIONS.iter().any(|function| function.name == name) {
        fail!("`{name}` cannot be used in a validation");
    }
    let all = || TABLES.iter().copied().flatten();
    all().find(|function| function.name == name).ok_or_else(|| {
        let fault = Fault::new(format!("there is no function `{name}`"));
        fault.suggest(name, all().map(|function| function.name).chain(["can", "convert", "try"]))
    })
}

impl Function {
    pub fn call(&self, values: &[Value], host: &dyn Host) -> Result<Value> {
        if !self.arity.contains(&values.len()) {
            let wanted = match (*self.arity.start(), *self.arity.end()) {
                (1, 1) => "1 argument".to_owned(),
                (least, MANY) => format!("{least} or more arguments"),
                (least, most) if least == most => format!("{least} arguments"),
                (least, most) => format!("{least} to {most} arguments"),
            };
            fail!("`{}` takes {wanted}, not {}", self.name, values.len());
        }
        // These functions only pick from their argument, and are often called in a loop, so they are charged one step.
        let picks = matches!(self.name, "element" | "index" | "length" | "lookup");
        let handled = |value: &Value| if picks { STEP } else { value.weight() };
        host.charge(values.iter().map(handled).fold(0, usize::saturating_add))?;
        let result = (self.body)(&Arguments { values, host })
            .map_err(|fault| fault.context(format!("`{}`", self.name)))?;
        host.charge(handled(&result))?;
        Ok(result)
    }
}

/// As many values as the function's arity allows.
struct Arguments<'a> {
    values: &'a [Value],
    host: &'a dyn Host,
}

impl<'a> Arguments<'a> {
    fn get<T>(&self, index: usize, convert: impl FnOnce(&'a Value) -> Result<T>) -> Result<T> {
        let value = self.values.get(index).ok_or_else(|| Fault::new("it is missing"));
        value.and_then(convert).map_err(|fault| fault.context(format!("argument {}", index + 1)))
    }

    fn all<T>(&self, convert: impl Fn(&'a Value) -> Result<T>) -> Result<Vec<T>> {
        (0..self.values.len()).map(|index| self.get(index, &convert)).collect()
    }

    fn text(&self, index: usize) -> Result<Rc<str>> {
        self.get(index, Value::to_text)
    }

    fn number(&self, index: usize) -> Result<Number> {
        self.get(index, Value::to_number)
    }

    fn int(&self, index: usize) -> Result<i64> {
        self.get(index, Value::to_int)
    }

    fn count(&self, index: usize) -> Result<usize> {
        self.get(index, |value| usize::try_from(value.to_int()?).map_err(|_| value.expected("0 or more")))
    }

    /// Any sequence as a list: its items, converted to one type.
    fn list(&self, index: usize, element: &Type) -> Result<(Type, Vec<Value>)> {
        self.get(index, |value| {
            let seq = value.as_seq()?;
            match (&seq.kind, element) {
                (SeqKind::List(own) | SeqKind::Set(own), Type::Any) => Ok((own.clone(), seq.items.clone())),
                _ => Value::convert_all(&seq.items, element),
            }
        })
    }

    fn texts(&self, index: usize) -> Result<Vec<Rc<str>>> {
        self.get(index, |value| value.as_seq()?.items.iter().map(Value::to_text).collect())
    }
}
