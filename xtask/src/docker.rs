//! What the tests of containers and bridges run: each starts its own Engine and registry from these.

use std::path::PathBuf;

use anyhow::Result;

use crate::host;

pub fn ensure_engine() -> Result<()> {
    if host::which("dockerd").is_none() {
        host::apt_install(&["docker.io"])?;
    }
    host::apt_install(&["busybox-static", "containernetworking-plugins", "iptables"])
}

/// Only unpacked, since installing the package would leave a registry running on this machine.
pub fn ensure_registry() -> Result<PathBuf> {
    let directory = host::cache()?.join("docker-registry");
    if !directory.is_dir() {
        host::apt_update()?;
        host::unpack("docker-registry", &directory)?;
    }
    Ok(directory.join("usr/bin/docker-registry"))
}
