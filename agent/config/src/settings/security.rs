//! Settings that we lack and that an operator relies on for safety.

use super::lacking;
use crate::block::{Block, LACKING};
use crate::error::Warnings;
use crate::{Error, Mode};

pub fn check(root: &mut Block, serve_http: bool, mode: &Mode, warnings: &mut Warnings) -> Result<(), Error> {
    let mut server = root.block("server")?;
    if let Some(on) = server.switched_on("enabled")? {
        return Err(on.refused("Taskward is not a Nomad server; remove the `server` block"));
    }
    server.finish_lacking(warnings);

    let mut tls = root.block("tls")?;
    if let Some(on) = tls.switched_on("http")? {
        if serve_http {
            return Err(on.refused(
                "Taskward has no TLS and would serve metrics in the clear; \
                 remove the setting, or set `taskward.http = false`",
            ));
        }
        on.warn(warnings, LACKING);
    }
    if let Some(on) = tls.switched_on("rpc")? {
        if let Mode::Cluster { .. } = mode {
            return Err(on.refused("Taskward has no TLS and cannot reach this cluster's servers securely"));
        }
        on.warn(warnings, LACKING);
    }
    tls.finish_strictly(lacking::TLS, warnings)?;

    let mut acl = root.block("acl")?;
    if let Some(on) = acl.switched_on("enabled")? {
        return Err(on.refused(
            "Taskward checks no tokens or policies; remove the setting, \
             and grant access to api.sock with `taskward.api_group`",
        ));
    }
    acl.finish_strictly(lacking::ACL, warnings)?;

    let mut audit = root.block("audit")?;
    if let Some(on) = audit.switched_on("enabled")? {
        return Err(on.refused("Taskward writes no audit log; remove the setting to run without one"));
    }
    audit.finish_strictly(&["filter", "sink"], warnings)
}
