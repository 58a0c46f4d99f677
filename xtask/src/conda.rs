//! Programs from conda-forge, kept in our cache.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::host;

/// Returns the package's program of the same name.
pub fn ensure(name: &str, version: &str) -> Result<PathBuf> {
    let prefix = host::cache()?.join(format!("{name}-{version}"));
    let (program, mark) = (prefix.join("bin").join(name), prefix.join(".whole"));
    if !mark.exists() {
        let micromamba = host::which("micromamba").with_context(|| {
            format!("{name} {version} is needed. Put `micromamba` on the PATH (see the Mamba project's installation guide) and this will install it")
        })?;
        eprintln!("Installing {name} {version} in {}", prefix.display());
        let mut create = Command::new(micromamba);
        create.args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"]);
        host::run(create.arg(&prefix).arg(format!("{name}={version}")))?;
        std::fs::write(mark, "")?;
    }
    Ok(program)
}
