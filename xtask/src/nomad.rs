//! The real Nomad, which our output is compared with.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};

use crate::host;

pub const VERSION: &str = "1.11.3";

/// Finds this version of Nomad on the PATH or in our cache, and installs it there if need be.
pub fn ensure() -> Result<PathBuf> {
    if let Some(found) = host::which("nomad").filter(|found| is_wanted(found)) {
        return Ok(std::path::absolute(found)?);
    }
    let prefix = host::cache()?.join(format!("nomad-{VERSION}"));
    let cached = prefix.join("bin/nomad");
    if is_wanted(&cached) {
        return Ok(cached);
    }
    let Some(micromamba) = host::which("micromamba") else {
        bail!(
            "Nomad {VERSION} is needed. Put HashiCorp's `nomad` binary of that version on the PATH, or put \
             `micromamba` there (see the Mamba project's installation guide) and this will install it"
        );
    };
    eprintln!("Installing Nomad {VERSION} in {}", prefix.display());
    host::run(
        Command::new(micromamba)
            .args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"])
            .arg(&prefix)
            .arg(format!("nomad={VERSION}")),
    )?;
    ensure!(is_wanted(&cached), "{} is not Nomad {VERSION}", cached.display());
    Ok(cached)
}

/// Nomad, with its check for updates turned off.
pub fn command(nomad: &Path) -> Command {
    let mut command = Command::new(nomad);
    command.env("CHECKPOINT_DISABLE", "1");
    command
}

fn is_wanted(nomad: &Path) -> bool {
    command(nomad).arg("version").output().is_ok_and(|output| {
        let text = String::from_utf8_lossy(&output.stdout);
        text.split_whitespace().nth(1).and_then(|version| version.strip_prefix('v')) == Some(VERSION)
    })
}
