//! The real Nomad, which our output is compared with and whose servers we join.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};

use crate::host;

pub const VERSION: &str = "1.11.3";
/// The oldest servers that are tested.
pub const OLD_VERSION: &str = "1.9.7";

/// Finds this version of Nomad on the PATH or in our cache, and installs it there if need be.
pub fn ensure(version: &str) -> Result<PathBuf> {
    if let Some(found) = host::which("nomad").filter(|found| is_wanted(found, version)) {
        return Ok(std::path::absolute(found)?);
    }
    let prefix = host::cache()?.join(format!("nomad-{version}"));
    let cached = prefix.join("bin/nomad");
    if is_wanted(&cached, version) {
        return Ok(cached);
    }
    let Some(micromamba) = host::which("micromamba") else {
        bail!(
            "Nomad {version} is needed. Put HashiCorp's `nomad` binary of that version on the PATH, or put \
             `micromamba` there (see the Mamba project's installation guide) and this will install it"
        );
    };
    eprintln!("Installing Nomad {version} in {}", prefix.display());
    host::run(
        Command::new(micromamba)
            .args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"])
            .arg(&prefix)
            .arg(format!("nomad={version}")),
    )?;
    ensure!(is_wanted(&cached, version), "{} is not Nomad {version}", cached.display());
    Ok(cached)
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
