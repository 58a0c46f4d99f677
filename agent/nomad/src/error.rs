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

    /// Whether the CSI volume that a call names does not exist.
    pub fn is_unknown_volume(&self) -> bool {
        matches!(self, Self::Refused(text) if text.contains("volume not found") || text.contains("no such volume"))
    }

    /// Whether a claim of a CSI volume has failed for a reason that waiting does not mend.
    pub fn is_final_for_claim(&self) -> bool {
        let codes =
            ["InvalidArgument", "NotFound", "AlreadyExists", "Internal", "Unimplemented", "PermissionDenied"];
        self.is_unknown_volume()
            || matches!(self, Self::Refused(text) if codes.iter().any(|code| text.contains(code)))
    }

    /// Servers give no codes, only text, so this module alone knows their words.
    pub fn is_denial(&self) -> bool {
        let denials =
            ["Permission denied", "ACL token not found", "ACL token expired", "failed to parse signed token"];
        matches!(self, Self::Refused(text) if denials.iter().any(|denial| text.contains(denial)))
    }

    /// The status and the text that Nomad's HTTP API has for it.
    pub fn as_http(&self) -> (u16, String) {
        let text = self.to_string();
        let coded = text.split_once("RPC Error:: ").and_then(|(_, rest)| rest.split_once(','));
        if let Some((Ok(status), rest)) = coded.map(|(status, rest)| (status.parse(), rest)) {
            return (status, rest.into());
        }
        let has = |marks: &[&str]| marks.iter().any(|mark| text.contains(mark));
        let status = match self {
            _ if self.is_denial() || has(&["Job registration, dispatch, and scale are disabled"]) => 403,
            Self::Refused(_) if has(&["Unknown allocation", "No path to node"]) => 404,
            Self::Refused(_)
                if has(&["failed to read filter expression", "incompatible with other filter"]) =>
            {
                400
            }
            Self::Refused(_) if has(&["cas error:"]) => 409,
            _ => 500,
        };
        (status, if status == 403 { text.rsplit(": ").next().unwrap_or_default().into() } else { text })
    }
}
