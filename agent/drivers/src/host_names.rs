//! Keeps the host's `resolv.conf` and `hosts` current for `exec` tasks on the host's network.
//!
//! Neither an overlay nor a bind notices when the host renames a new file into place. So tasks are given one shared
//! copy of each, which is rewritten in place.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use taskward_runtime::blocking::aside;
use taskward_runtime::host::Host;
use taskward_sys::{On, Result};
use tokio::sync::Notify;

const NAMES: [&str; 2] = ["resolv.conf", "hosts"];
const POLL: Duration = Duration::from_secs(2);

static COPIED: Notify = Notify::const_new();

fn copy_path(host: &Host, name: &str) -> PathBuf {
    host.layout.runtime().join(format!("host-{name}"))
}

/// Updates the copies, and returns each with its path in a task's root. This blocks.
pub fn copies(host: &Host) -> Result<Vec<(PathBuf, PathBuf)>> {
    static ONE_WRITER: Mutex<()> = Mutex::new(());
    let (_lock, etc) = (ONE_WRITER.lock(), Path::new("/etc"));
    let mut copies = Vec::new();
    for (directory, _) in host.config.client.chroot_env.iter().filter(|(_, target)| *target == etc) {
        for name in NAMES {
            let (Ok(text), copy) = (fs::read(directory.join(name)), copy_path(host, name)) else { continue };
            if fs::read(&copy).ok().as_ref() != Some(&text) {
                let file = fs::File::options()
                    .write(true)
                    .create(true)
                    .truncate(false)
                    .open(&copy)
                    .on("open", &copy)?;
                file.write_all_at(&text, 0)
                    .and_then(|()| file.set_len(text.len() as u64))
                    .on("write", &copy)?;
            }
            copies.push((copy, etc.join(name)));
        }
    }
    COPIED.notify_one();
    Ok(copies)
}

/// Keeps the copies current for as long as the agent runs. It sleeps until a task first needs them.
pub async fn follow(host: &Arc<Host>) {
    if !NAMES.iter().any(|name| copy_path(host, name).exists()) {
        COPIED.notified().await;
    }
    loop {
        let host = Arc::clone(host);
        if let Ok(Err(error)) = aside(move || copies(&host)).await {
            tracing::warn!("{error}");
        }
        tokio::time::sleep(POLL).await;
    }
}
