//! A cursor into a job's JSON, which collects findings about the values that it reads.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;

use super::{Finding, Severity};

const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Clone)]
pub struct Cursor<'a> {
    /// Null where the job has nothing.
    pub value: &'a Value,
    /// The parent, and the step from there. A pointer is made only for a finding, since keys can be long.
    path: Option<Rc<(Self, Step)>>,
    findings: &'a RefCell<Vec<Finding>>,
}

enum Step {
    Key(String),
    Index(usize),
}

impl<'a> Cursor<'a> {
    pub fn root(value: &'a Value, findings: &'a RefCell<Vec<Finding>>) -> Self {
        Self { value, path: None, findings }
    }

    pub fn at(&self, key: &str) -> Self {
        self.child(Step::Key(key.to_owned()), &self.value[key])
    }

    pub fn items(&self) -> Vec<Self> {
        let items = self.value.as_array().into_iter().flatten().enumerate();
        items.map(|(index, item)| self.child(Step::Index(index), item)).collect()
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.value.as_object().into_iter().flat_map(|object| object.keys()).map(String::as_str)
    }

    fn child(&self, step: Step, value: &'a Value) -> Self {
        Self { value, path: Some(Rc::new((self.clone(), step))), findings: self.findings }
    }

    fn pointer(&self) -> String {
        match self.path.as_deref() {
            None => String::new(),
            Some((parent, Step::Index(index))) => format!("{}/{index}", parent.pointer()),
            Some((parent, Step::Key(key))) => {
                format!("{}/{}", parent.pointer(), key.replace('~', "~0").replace('/', "~1"))
            }
        }
    }

    /// Whether the value asks for anything. Zeroes and empty lists do not, since exported jobs spell them out.
    pub fn is_set(&self) -> bool {
        match self.value {
            Value::Null => false,
            Value::Bool(flag) => *flag,
            Value::Number(number) => number.as_i64() != Some(0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            // An empty block, such as `vault {}`, asks for its defaults.
            Value::Object(_) => true,
        }
    }

    /// `None` if absent or empty.
    pub fn text(&self) -> Option<String> {
        self.scalar().filter(|text| !text.is_empty())
    }

    /// Numbers and booleans convert to text, as they do in HCL.
    pub fn scalar(&self) -> Option<String> {
        match self.value {
            Value::Null => None,
            Value::String(text) if !text.contains('\0') => Some(text.clone()),
            Value::Bool(_) | Value::Number(_) => Some(self.value.to_string()),
            Value::String(_) => self.invalid("this text holds a NUL character"),
            Value::Array(_) | Value::Object(_) => self.invalid("this must be text"),
        }
    }

    pub fn texts(&self) -> Vec<String> {
        if !self.value.is_array() && !self.value.is_null() {
            self.invalid::<()>("this must be a list of strings");
        }
        self.items().iter().filter_map(Self::scalar).collect()
    }

    pub fn text_map(&self) -> BTreeMap<String, String> {
        self.keys().map(|key| (key.to_owned(), self.at(key).scalar().unwrap_or_default())).collect()
    }

    /// A driver's nested blocks: a list of objects as HCL gives them, or one object.
    pub fn blocks(&self) -> Vec<Self> {
        let blocks = if self.value.is_array() { self.items() } else { vec![self.clone()] };
        let is_block = |block: &Self| {
            if !block.value.is_object() && block.is_set() {
                block.invalid::<()>("this must be a block");
            }
            block.value.is_object()
        };
        blocks.into_iter().filter(is_block).collect()
    }

    /// The entries of all of this value's blocks, merged.
    pub fn entries(&self) -> BTreeMap<String, Self> {
        self.blocks()
            .iter()
            .flat_map(|block| block.keys().map(|key| (key.to_owned(), block.at(key))))
            .collect()
    }

    /// Whether the value is text with a reference, which has no value before the task starts.
    pub fn is_deferred(&self) -> bool {
        self.value.as_str().is_some_and(|text| text.contains("${"))
    }

    pub fn flag(&self) -> bool {
        match self.text().as_deref() {
            Some("true") => true,
            Some("false") | None => false,
            Some(_) if self.is_deferred() => false,
            Some(other) => {
                self.invalid(format!("this must be true or false, not {other:?}")).unwrap_or(false)
            }
        }
    }

    /// Reports every key of a driver's block that is not among these.
    pub fn check_keys(&self, owner: &str, known: &[&str]) {
        for key in self.keys().filter(|key| !known.contains(key)) {
            let help = match known
                .iter()
                .find(|known| key.len() <= known.len() + 2 && strsim::damerau_levenshtein(known, key) <= 2)
            {
                Some(near) => Some(format!("did you mean `{near}`?")),
                None => (known.len() < 12).then(|| format!("it has {}", known.join(", "))),
            };
            self.at(key).report(
                Severity::Invalid,
                format!("{owner} has no setting `{key}`"),
                help.as_deref(),
            );
        }
    }

    pub fn number<T: TryFrom<i64> + PartialOrd + Display>(
        &self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> Option<T> {
        let text = self.scalar()?;
        let number = text.parse::<i64>().ok().and_then(|number| T::try_from(number).ok());
        number.filter(|number| range.contains(number)).or_else(|| {
            self.invalid(format!("{name} must be from {} to {}, not {text}", range.start(), range.end()))
        })
    }

    pub fn duration(&self, name: &str) -> Option<Duration> {
        let nanos = self.value.as_i64()?;
        u64::try_from(nanos)
            .ok()
            .map(Duration::from_nanos)
            .or_else(|| self.invalid(format!("{name} cannot be negative")))
    }

    pub fn invalid<T>(&self, message: impl Into<String>) -> Option<T> {
        self.report(Severity::Invalid, message, None);
        None
    }

    pub fn report(&self, severity: Severity, message: impl Into<String>, help: Option<&str>) {
        let mut findings = self.findings.borrow_mut();
        // Cap the findings so that a huge job cannot make this slow. The first of each severity is always kept.
        if findings.len() < 200 || !findings.iter().any(|earlier| earlier.severity == severity) {
            let mut message = message.into();
            // A message may quote a value of any size.
            if message.len() > MAX_MESSAGE_BYTES {
                let cut = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2)
                    ..message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
                message.replace_range(cut, "...");
            }
            let finding =
                Finding { severity, pointer: self.pointer(), message, help: help.map(str::to_owned) };
            if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
    }
}
