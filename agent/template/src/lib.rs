//! Renders Go templates with consul-template's functions.
//!
//! Rendering is pure but for the clock, random numbers and the machine's addresses. It is given the answers that are
//! known and says which it used, so the caller looks up what was missing and renders again. Nothing here bounds the
//! memory or the time of a rendering: a template from outside belongs in a process that does. [`check`] takes only as
//! long as the template is.
//!
//! | Module | Concern |
//! |---|---|
//! | `syntax`, `eval` | the language |
//! | `value`, `methods`, `time`, `version` | values, with Go's types |
//! | `functions`, `table`, `arguments` | what a template can call |
//! | `go` | printing and encodings |
//! | `query` | what a template can look up |

mod arguments;
mod env_file;
mod eval;
mod fault;
mod functions;
mod go;
mod methods;
mod query;
mod syntax;
mod table;
mod time;
mod value;
mod version;

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
pub use env_file::read_env;
pub use functions::expand_sockaddr;
pub use query::{Place, Query};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use self::eval::{Evaluator, SPECIAL_FUNCTIONS};
use self::functions::Lookups;

pub const MAX_OUTPUT: usize = 4 << 20;
const MAX_QUERIES: usize = 1000;
const LACKING: [&str; 4] = ["plugin", "writeToFile", "exportedServices", "importedServices"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub text: String,
    /// An empty one is Go's own.
    pub delimiters: (String, String),
    pub error_on_missing_key: bool,
    pub environment: BTreeMap<String, String>,
    /// The functions that the operator forbids. A name may end in `*`.
    pub denied: Vec<String>,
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
    Rendered(#[serde(serialize_with = "to_base64", deserialize_with = "from_base64")] Vec<u8>),
    Unanswered(Query),
    /// The template needs the answer to this query, and it does not exist.
    Absent(Query),
    Failed(String),
}

fn to_base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

fn is_function(name: &str) -> bool {
    static FUNCTIONS: LazyLock<HashSet<String>> = LazyLock::new(|| {
        let table = functions::all(&Rc::default(), BTreeMap::new());
        table.names().chain(SPECIAL_FUNCTIONS).map(str::to_owned).collect()
    });
    FUNCTIONS.contains(name)
}

fn parse<'a>(text: &'a str, (left, right): &(String, String)) -> fault::Result<syntax::Parsed<'a>> {
    syntax::parse(text, (left, right), &is_function)
}

/// Finds what is wrong with a template whatever its inputs are. The error names the line. Otherwise it returns a
/// function that the template names and that can only fail, if there is one.
pub fn check(text: &str, (left, right): &(String, String)) -> Result<Option<&'static str>, String> {
    let lacking = Cell::new(None);
    let note = |name: &str| {
        lacking.set(lacking.get().or(LACKING.into_iter().find(|&known| known == name)));
        is_function(name)
    };
    syntax::parse(text, (left, right), &note)
        .map(|_| lacking.get())
        .map_err(|fault| fault.describe(text).to_string())
}

pub fn render(request: Request) -> Rendering {
    let Request { text, delimiters, error_on_missing_key, environment, denied, answers } = request;
    let lookups = Rc::new(Lookups::new(answers));
    let rendered = parse(&text, &delimiters).and_then(|parsed| {
        let functions = &functions::all(&lookups, environment).without(denied);
        Evaluator { parsed: &parsed, functions, fails_on_missing_key: error_on_missing_key }.run()
    });
    let (used, lacking) = lookups.finish();
    let outcome = match (lacking, rendered) {
        _ if used.len() > MAX_QUERIES => {
            let outcome = Outcome::Failed(format!("it looks up more than {MAX_QUERIES} things"));
            return Rendering { outcome, used: Vec::new() };
        }
        // A missing answer takes precedence, since it may be what caused the error.
        (Some(lacking), _) => lacking,
        (None, Ok(bytes)) => Outcome::Rendered(bytes),
        (None, Err(fault)) => Outcome::Failed(fault.describe(&text).to_string()),
    };
    Rendering { outcome, used }
}
