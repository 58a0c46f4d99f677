//! A CSI plugin that makes real mounts, or a task driver, which can hang or fail any call.
//!
//! It is run as `plugin csi DIRECTORY` or `plugin driver DIRECTORY`, and a test speaks to it through these files there:
//!
//! | File | Meaning |
//! |---|---|
//! | `hang-METHOD` | The call does not return while this exists |
//! | `fail-METHOD` | The call fails with the gRPC code in this |
//! | `calls` | A line for each call that changes something, with its request |
//! | `faults` | A line for each call that no client should have made |

mod csi;
mod driver;
mod server;

use std::io::Write;
use std::path::PathBuf;
use std::sync::LazyLock;

static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| std::env::args().nth(2).expect("a directory").into());

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("csi") => {
            let endpoint = std::env::var("CSI_ENDPOINT").expect("CSI_ENDPOINT");
            server::serve(endpoint.trim_start_matches("unix://").as_ref(), csi::answer, || {});
        }
        _ => {
            let socket = DIRECTORY.join(format!("{}.sock", std::process::id()));
            server::serve(&socket, driver::answer, || println!("1|2|unix|{}|grpc|", socket.display()));
        }
    }
}

fn append(file: &str, line: &str) {
    let mut file =
        std::fs::File::options().create(true).append(true).open(DIRECTORY.join(file)).expect("open a file");
    file.write_all(format!("{line}\n").as_bytes()).expect("write a line");
}

/// Polls, since the test changes only files.
fn wait_until(holds: impl Fn() -> bool) {
    while !holds() {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}
