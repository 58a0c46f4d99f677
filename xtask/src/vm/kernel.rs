//! Debian's cloud kernels, downloaded and unpacked into the cache. They are never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::host;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Series {
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

impl Series {
    /// Oldest first.
    pub const ALL: &[Self] = &[Self::V6_1, Self::V6_12];

    fn number(self) -> &'static str {
        match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
        }
    }
}

pub struct Kernel {
    /// As `uname -r` prints it.
    pub release: String,
    /// Everything in its package.
    files: Vec<PathBuf>,
}

impl Kernel {
    fn file(&self, name: &str) -> Option<&Path> {
        self.files.iter().find(|file| file.ends_with(name)).map(PathBuf::as_path)
    }

    pub fn image(&self) -> Result<&Path> {
        self.file(&format!("vmlinuz-{}", self.release))
            .with_context(|| format!("the package of Linux {} has no vmlinuz", self.release))
    }

    /// A module's file, which may be compressed, or `None` if it is built in.
    pub fn module(&self, name: &str) -> Result<Option<&Path>> {
        if let Some(file) = self.file(&format!("{name}.ko")).or(self.file(&format!("{name}.ko.xz"))) {
            return Ok(Some(file));
        }
        let list =
            self.file("modules.builtin").and_then(|list| fs::read_to_string(list).ok()).unwrap_or_default();
        ensure!(list.contains(&format!("/{name}.ko")), "Linux {} has no module {name}", self.release);
        Ok(None)
    }
}

pub fn fetch(series: Series) -> Result<Kernel> {
    ensure!(
        host::which("apt-get").is_some(),
        "the kernels come from Debian 12, and this system has no apt-get"
    );
    // The package lists may be absent, or so old that they name a kernel which is gone.
    fetch_listed(series).or_else(|error| {
        if !host::is_root() {
            return Err(error.context("`sudo apt-get update` may help"));
        }
        host::apt_update()?;
        fetch_listed(series)
    })
}

fn fetch_listed(series: Series) -> Result<Kernel> {
    let release = resolve(series)?;
    let dir = host::cache()?.join(format!("linux-{release}"));
    if !dir.is_dir() {
        host::unpack(&format!("linux-image-{release}"), &dir)?;
    }
    let files = host::output(Command::new("find").arg(&dir).args(["-type", "f", "-print0"]))?;
    Ok(Kernel { release, files: files.split_terminator('\0').map(PathBuf::from).collect() })
}

/// The newest release of a series. Debian's default series has the plain meta package.
fn resolve(series: Series) -> Result<String> {
    let number = series.number();
    let metas = [format!("linux-image-{number}-cloud-amd64"), "linux-image-cloud-amd64".to_owned()];
    for meta in &metas {
        // An unknown package fails with no output, which is just a miss.
        let output = Command::new("apt-cache").args(["depends", meta]).env("LC_ALL", "C").output();
        let output = output.context("start apt-cache")?;
        if let Some(release) = release_in(&String::from_utf8_lossy(&output.stdout), number) {
            return Ok(release.to_owned());
        }
    }
    anyhow::bail!(
        "this system's package sources do not offer Linux {number} through {}. \
         Debian 12 with its security updates offers both series; `--kernel` picks one",
        metas.join(" or ")
    )
}

fn release_in<'a>(depends: &'a str, number: &str) -> Option<&'a str> {
    depends
        .lines()
        .filter_map(|line| line.trim().strip_prefix("Depends: linux-image-"))
        .find(|release| release.strip_prefix(number).is_some_and(|rest| rest.starts_with('.')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_of_6_12_is_not_one_of_6_1() {
        let depends = "linux-image-cloud-amd64\n  Depends: linux-image-6.12.9+deb13-cloud-amd64\n";
        assert_eq!(release_in(depends, "6.12"), Some("6.12.9+deb13-cloud-amd64"));
        assert_eq!(release_in(depends, "6.1"), None);
    }
}
