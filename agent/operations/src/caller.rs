//! Who has sent an HTTP request, as both front ends need to know it.

use axum::http::{HeaderMap, header};

/// Where an HTTP request has come from. The listener adds it to the request.
#[derive(Clone, Copy, Debug)]
pub enum Peer {
    /// `api.sock`, which only root and those as good as root can open.
    Operator,
    /// A task's own socket.
    Task,
    Network {
        from: std::net::SocketAddr,
        to: std::net::SocketAddr,
    },
}

/// Marks a response that is not to be sent. The connection is closed in its place.
#[derive(Clone, Copy)]
pub struct HangUp;

/// The request's Nomad token, or the empty text.
pub fn token(headers: &HeaderMap) -> String {
    let text = |name: &str| headers.get(name)?.to_str().ok().filter(|text| !text.is_empty());
    let bearer = || {
        text(header::AUTHORIZATION.as_str())?
            .split_once(' ')
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
    };
    text("X-Nomad-Token").or_else(|| Some(bearer()?.1)).unwrap_or_default().trim().into()
}
