use std::io;
use std::path::Path;

use rustix::io::Errno;

pub type Result<T> = std::result::Result<T, Error>;

/// A failed system call, with what it was doing and to what.
#[derive(Debug, thiserror::Error)]
#[error("{operation} {object}: {cause}")]
pub struct Error {
    operation: &'static str,
    object: String,
    cause: io::Error,
}

impl Error {
    pub fn new(operation: &'static str, object: impl AsRef<Path>, cause: impl Into<io::Error>) -> Self {
        Self { operation, object: object.as_ref().display().to_string(), cause: cause.into() }
    }

    pub fn is(&self, errno: Errno) -> bool {
        self.cause.raw_os_error() == Some(errno.raw_os_error())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.cause.kind(), error)
    }
}

pub trait On<T> {
    /// Names the operation and its object: `.on("open", path)`.
    fn on(self, operation: &'static str, object: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<io::Error>> On<T> for std::result::Result<T, E> {
    fn on(self, operation: &'static str, object: impl AsRef<Path>) -> Result<T> {
        self.map_err(|cause| Error::new(operation, object, cause))
    }
}
