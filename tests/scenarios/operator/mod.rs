//! What an operator installs, watches and types.

mod api;
mod events;
mod manual;
mod monitoring;
mod nomad_cli;
mod page;
mod service_manager;
mod terminal;
mod versions;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;
use taskward_tests::{Node, scaled_timeout};

fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// A connection to `api.sock` on which this much has been sent.
fn send(node: &Node, text: &str) -> UnixStream {
    let mut stream = UnixStream::connect(node.api_socket()).expect("connect to the API");
    stream.set_read_timeout(Some(scaled_timeout(Duration::from_secs(30)))).expect("set a timeout");
    // A refusal may come before the end.
    let _ = stream.write_all(text.as_bytes());
    stream
}

fn ask(node: &Node, method: &str, path: &str, body: &str) -> UnixStream {
    send(node, &format!("{method} {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
}

struct Answer {
    status: u16,
    head: String,
    body: String,
}

impl Answer {
    #[track_caller]
    fn read(mut stream: impl Read) -> Self {
        let mut bytes = Vec::new();
        let _ = stream.read_to_end(&mut bytes);
        let text = String::from_utf8_lossy(&bytes);
        let (head, body) = text.split_once("\r\n\r\n").expect("an answer");
        Self { status: head[9..12].parse().expect("a status"), head: head.into(), body: body.into() }
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    #[track_caller]
    fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).expect("JSON")
    }
}

#[track_caller]
fn get(node: &Node, path: &str) -> Answer {
    Answer::read(ask(node, "GET", path, ""))
}

#[track_caller]
fn over_tcp(request: &str) -> Answer {
    let mut stream = TcpStream::connect("127.0.0.1:4646").expect("connect");
    stream.write_all(request.as_bytes()).expect("send");
    Answer::read(stream)
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).expect("a line of JSON")).collect()
}
