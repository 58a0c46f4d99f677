//! What the tests of containers and bridges run: each starts its own Engine from these.

use std::path::PathBuf;

use anyhow::Result;

use crate::{conda, host};

pub fn ensure_engine() -> Result<()> {
    if host::which("dockerd").is_none() {
        host::apt_install(&["docker.io"])?;
    }
    host::apt_install(&["busybox-static", "containernetworking-plugins", "iptables"])
}

/// Installs podman, and returns Nomad's driver for it.
pub fn ensure_podman() -> Result<PathBuf> {
    host::apt_install(&["podman", "runc"])?;
    conda::ensure("nomad-driver-podman", "0.5.2")
}
