//! Programs from conda-forge, kept in our cache.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::host;

/// The conda project's own installer. Its Python package is built already, and its crates take minutes to build.
const RATTLER: &str = "py-rattler==0.30.0";
const INSTALL_WITH_RATTLER: &str = "
import asyncio, sys, rattler
prefix, package = sys.argv[1:]
records = asyncio.run(rattler.solve(['conda-forge'], [package], virtual_packages=rattler.VirtualPackage.detect()))
asyncio.run(rattler.install(records, prefix, show_progress=False))
";

/// Returns the package's program of the same name.
pub fn ensure(name: &str, version: &str) -> Result<PathBuf> {
    let prefix = host::cache()?.join(format!("{name}-{version}"));
    let (program, mark) = (prefix.join("bin").join(name), prefix.join(".whole"));
    if !mark.exists() {
        eprintln!("Installing {name} {version} in {}", prefix.display());
        host::run(installer()?.arg(&prefix).arg(format!("{name}={version}")))?;
        std::fs::write(mark, "")?;
    }
    Ok(program)
}

/// A command that takes a prefix and a package.
fn installer() -> Result<Command> {
    let Some(micromamba) = host::which("micromamba") else {
        let mut python = Command::new(rattler(&host::cache()?.join("rattler"))?);
        python.args(["-c", INSTALL_WITH_RATTLER]);
        return Ok(python);
    };
    let mut create = Command::new(micromamba);
    create.args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"]);
    Ok(create)
}

/// Returns a Python that has it.
fn rattler(environment: &Path) -> Result<PathBuf> {
    let python = environment.join("bin/python");
    if !environment.join("bin/pip").exists() {
        host::apt_install(&["python3-venv"])?;
        host::run(Command::new("/usr/bin/python3").args(["-m", "venv"]).arg(environment))?;
    }
    host::run(Command::new(&python).args(["-m", "pip", "install", "--quiet", RATTLER]))?;
    Ok(python)
}
