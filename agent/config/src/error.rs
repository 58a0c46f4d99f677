//! Errors and warnings, and the location that each points to.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A line of a configuration file, or with line 0 a variable. Locations sort in the order in which they were read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    pub(crate) order: usize,
    pub file: Arc<Path>,
    pub line: usize,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => write!(f, "{}", self.file.display()),
            line => write!(f, "{}:{line}", self.file.display()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("read configuration {}: {cause}", path.display())]
    Read { path: PathBuf, cause: std::io::Error },
    #[error("read configuration {}: it is over the limit of {limit} bytes; split it into several files", path.display())]
    TooLarge { path: PathBuf, limit: u64 },
    #[error("{place}: {problem}")]
    Syntax { place: Location, problem: String },
    /// The setting is unknown where that is not safe, or its value is wrong.
    #[error("{place}: `{setting}` {problem}")]
    Invalid { place: Location, setting: String, problem: String },
    /// Valid for Nomad, but we lack it and cannot safely go on without it.
    #[error("{place}: `{setting}` is refused: {reason}")]
    Refused { place: Location, setting: String, reason: String },
    #[error("the configuration has {} errors:{}", .0.len(), .0.iter().map(|it| format!("\n{it}")).collect::<String>())]
    Several(Vec<Error>),
}

impl Error {
    pub(crate) fn of_all(mut errors: Vec<Self>) -> Self {
        errors.sort_by_key(|error| error.setting().map(|(_, place)| place.clone()));
        if errors.len() == 1 { errors.remove(0) } else { Self::Several(errors) }
    }

    /// Each error by itself.
    pub fn into_each(self) -> Vec<Self> {
        if let Self::Several(errors) = self { errors } else { vec![self] }
    }

    pub(crate) fn setting(&self) -> Option<(&str, &Location)> {
        match self {
            Self::Invalid { place, setting, .. } | Self::Refused { place, setting, .. } => {
                Some((setting, place))
            }
            _ => None,
        }
    }

    /// Whether this is about a block that only lacks the setting that was left out for the earlier error.
    pub(crate) fn follows_from(&self, earlier: &Self) -> bool {
        let rest =
            self.setting().zip(earlier.setting()).and_then(|((own, _), (other, _))| other.strip_prefix(own));
        rest.is_some_and(|rest| rest.starts_with('.'))
    }
}

#[derive(Default)]
pub(crate) struct Warnings(Vec<(Location, String)>);

impl Warnings {
    pub fn add(&mut self, place: &Location, setting: &str, text: &str) {
        self.0.push((place.clone(), format!("`{}` {text}", setting.escape_debug())));
    }

    pub fn into_lines(mut self) -> impl Iterator<Item = String> {
        self.0.sort();
        self.0.into_iter().map(|(place, text)| format!("{place}: {text}"))
    }
}
