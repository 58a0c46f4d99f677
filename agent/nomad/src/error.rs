#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the connection failed: {0}")]
    Connection(#[from] yamux::ConnectionError),
    #[error("the server closed the stream or the connection")]
    Closed,
    #[error("a message is over the limit of {0} {1}")]
    TooLarge(usize, &'static str),
    #[error("a message is malformed: {0}")]
    Malformed(String),
    /// The server understood the request and refused it.
    #[error("{0}")]
    Refused(String),
}

impl Error {
    pub(crate) fn malformed(cause: impl ToString) -> Self {
        let mut text = cause.to_string();
        // A decoder's message may quote the value.
        text.truncate(text.floor_char_boundary(200));
        Self::Malformed(text)
    }

    /// Whether the message itself is at fault, so that asking again would not help.
    pub fn is_unreadable(&self) -> bool {
        matches!(self, Self::TooLarge(..) | Self::Malformed(_))
    }

    /// Whether a service that was to be deregistered is gone already.
    pub fn is_unknown_service(&self) -> bool {
        matches!(self, Self::Refused(text) if text.contains("service registration not found"))
    }

    /// Servers give no codes, only text, so this module alone knows their words.
    pub fn is_denial(&self) -> bool {
        let denials = ["Permission denied", "ACL token not found", "ACL token expired"];
        matches!(self, Self::Refused(text) if denials.iter().any(|denial| text.contains(denial)))
    }
}
