//! The real Nomad, which our output is compared with and whose servers we join.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::{conda, host};

pub const VERSION: &str = "1.11.3";
/// The oldest servers that are tested.
pub const OLD_VERSION: &str = "1.9.7";

/// Finds this version of Nomad on the PATH or in our cache, and installs it there if need be.
pub fn ensure(version: &str) -> Result<PathBuf> {
    if let Some(found) = host::which("nomad").filter(|found| is_wanted(found, version)) {
        return Ok(std::path::absolute(found)?);
    }
    conda::ensure("nomad", version)
}

/// Nomad, with its check for updates turned off.
pub fn command(nomad: &Path) -> Command {
    let mut command = Command::new(nomad);
    command.env("CHECKPOINT_DISABLE", "1");
    command
}

fn is_wanted(nomad: &Path, wanted: &str) -> bool {
    command(nomad).arg("version").output().is_ok_and(|output| {
        let text = String::from_utf8_lossy(&output.stdout);
        text.split_whitespace().nth(1).and_then(|version| version.strip_prefix('v')) == Some(wanted)
    })
}
