//! What the tests of containers and bridges run: each starts its own Engine from these.

use anyhow::Result;

use crate::host;

pub fn ensure_engine() -> Result<()> {
    if host::which("dockerd").is_none() {
        host::apt_install(&["docker.io"])?;
    }
    host::apt_install(&["busybox-static", "containernetworking-plugins", "iptables"])
}
