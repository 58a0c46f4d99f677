use std::error::Error as StdError;
use std::fmt::Write;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{operation}: {cause}")]
    Failed { operation: String, cause: String },
    #[error("{0}")]
    Refused(String),
    #[error("the kernel's BTF is malformed: {0}")]
    MalformedBtf(&'static str),
    #[error("the kernel's BTF does not describe {0}")]
    MissingField(String),
    #[error("{} holds maps of a newer Taskward; run that version, or `taskward teardown`", .0.display())]
    NewerFormat(PathBuf),
}

pub(crate) trait During<T> {
    /// Names the operation, and flattens the cause, since aya keeps the errno in its sources.
    fn during(self, operation: impl FnOnce() -> String) -> Result<T, Error>;
}

impl<T, E: StdError> During<T> for Result<T, E> {
    fn during(self, operation: impl FnOnce() -> String) -> Result<T, Error> {
        self.map_err(|error| {
            let mut cause = error.to_string();
            for source in std::iter::successors(error.source(), |&source| source.source()) {
                let _ = write!(cause, ": {source}");
            }
            Error::Failed { operation: operation(), cause }
        })
    }
}
