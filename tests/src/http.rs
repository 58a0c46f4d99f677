//! Requests with no client program in between.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::Value;

pub enum Endpoint {
    Socket(PathBuf),
    Port(u16),
}

impl Endpoint {
    /// The body of a success, or else what went wrong.
    pub fn try_call(&self, method: &str, path: &str, body: &str) -> Result<String, String> {
        let request = format!(
            "{method} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let answer = match self {
            Self::Socket(path) => UnixStream::connect(path).and_then(|stream| exchange(stream, &request)),
            Self::Port(port) => {
                TcpStream::connect(("127.0.0.1", *port)).and_then(|stream| exchange(stream, &request))
            }
        };
        let answer = answer.map_err(|error| error.to_string())?;
        match answer.split_once("\r\n\r\n") {
            Some((head, body)) if head.split(' ').nth(1).is_some_and(|status| status.starts_with('2')) => {
                Ok(body.into())
            }
            _ => Err(answer),
        }
    }

    /// Repeats it until it succeeds.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: &str) -> String {
        let began = Instant::now();
        loop {
            match self.try_call(method, path, body) {
                Ok(body) => return body,
                Err(cause) => assert!(began.elapsed() < Duration::from_secs(60), "{method} {path}: {cause}"),
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        serde_json::from_str(&self.call("GET", path, "")).expect("JSON")
    }
}

fn exchange(mut stream: impl Read + Write, request: &str) -> std::io::Result<String> {
    stream.write_all(request.as_bytes())?;
    std::io::read_to_string(stream)
}
