//! Renders Go templates with consul-template's functions.
//!
//! Rendering is pure. It is given the answers that are known and says which it used, so the caller
//! looks up what was missing and renders again. Nothing here bounds memory or time: a template from
//! outside belongs in a process that does.

mod env_file;
mod functions;
mod query;
mod syntax;
mod value;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

pub use env_file::read_env;
use gotmpl::{MissingKey, Template, TemplateError, Value};
pub use query::Query;
use serde::{Deserialize, Serialize};

use self::functions::{Lookups, fail};

pub const MAX_OUTPUT: usize = 4 << 20;
const MAX_QUERIES: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub text: String,
    pub delimiters: Option<(String, String)>,
    pub error_on_missing_key: bool,
    pub environment: BTreeMap<String, String>,
    /// Null stands for what does not exist.
    pub answers: Vec<(Query, serde_json::Value)>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Rendering {
    pub outcome: Outcome,
    pub used: Vec<Query>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Text(String),
    Unanswered(Query),
    /// The template needs the answer to this query, and it does not exist.
    Absent(Query),
    Failed(String),
}

pub fn render(request: Request) -> Rendering {
    let is_secret = request.answers.iter().any(|(query, _)| query.is_secret());
    let lookups = Arc::new(Lookups::new(request.answers.clone()));
    let rendered = execute(&request, &lookups);
    let (used, lacking) = lookups.finish();
    let outcome = match (lacking, rendered) {
        _ if used.len() > MAX_QUERIES => {
            let outcome = Outcome::Failed(format!("it looks up more than {MAX_QUERIES} things"));
            return Rendering { outcome, used: Vec::new() };
        }
        // A missing answer takes precedence, since it may be what caused the error.
        (Some(lacking), _) => lacking,
        (None, Ok(text)) => Outcome::Text(text),
        (None, Err(error)) => Outcome::Failed(describe(&error, is_secret)),
    };
    Rendering { outcome, used }
}

fn execute(request: &Request, lookups: &Arc<Lookups>) -> gotmpl::Result<String> {
    let mut functions = functions::all(lookups, &request.environment);
    // `executeTemplate` needs a handle on the template that it is a function of.
    let itself = Arc::new(OnceLock::<Template>::new());
    let handle = Arc::downgrade(&itself);
    let execute_template =
        move |args: &[Value]| match (args, handle.upgrade().as_deref().and_then(OnceLock::get)) {
            ([Value::String(name), data @ ..], Some(template)) if data.len() < 2 => Ok(value::text(
                template.execute_template_to_string(name, data.first().unwrap_or(&Value::Nil))?,
            )),
            _ => fail("`executeTemplate` takes a name, and at most one value"),
        };
    functions.insert("executeTemplate".into(), Arc::new(execute_template));

    let missing = if request.error_on_missing_key { MissingKey::Error } else { MissingKey::ZeroValue };
    let trees = syntax::read(request, &functions)?;
    let bare = Template::new("").missing_key(missing).funcs(functions);
    let template =
        trees.into_iter().fold(bare, |template, (name, tree)| template.add_parse_tree(&name, tree));
    let mut output = Bounded(String::new());
    itself.get_or_init(|| template).execute_template_fmt(&mut output, syntax::MAIN, &Value::Nil)?;
    Ok(output.0)
}

/// The library's messages can quote a value, and ours never do.
fn describe(error: &TemplateError, is_secret: bool) -> String {
    match error {
        TemplateError::Write => format!("it renders more than {} MiB", MAX_OUTPUT >> 20),
        TemplateError::Exec(text) if text.starts_with('`') => text.clone(),
        TemplateError::Exec(_) if is_secret => "it fails with a message that could show a secret".into(),
        TemplateError::Exec(text) => text.chars().take(500).collect(),
        other => other.to_string().chars().take(500).collect(),
    }
}

struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_OUTPUT {
            return Err(fmt::Error);
        }
        self.0.push_str(text);
        Ok(())
    }
}
