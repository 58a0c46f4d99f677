//! Settings that an operator relies on for safety.

use super::lacking;
use crate::block::{Block, LACKING, Setting};
use crate::error::Warnings;
use crate::{Error, Mode, Tls};

/// Turns `serve_http` off where serving would bypass a security setting, and completes a cluster's settings.
pub fn read(
    root: &mut Block,
    serve_http: &mut bool,
    mode: &mut Mode,
    warnings: &mut Warnings,
) -> Result<(), Error> {
    let mut server = root.block("server")?;
    if let Some(on) = server.switched_on("enabled")? {
        return Err(on.refused("Taskward is not a Nomad server; remove the `server` block"));
    }
    server.finish_lacking(warnings);

    let mut tls = root.block("tls")?;
    if let Some(on) = tls.switched_on("http")?
        && std::mem::take(serve_http)
    {
        on.warn(warnings, "turns the HTTP port off, since it has no TLS; metrics are on api.sock");
    }
    match (tls.switched_on("rpc")?, &mut *mode) {
        (Some(on), Mode::Cluster(cluster)) => cluster.tls = Some(files(&mut tls, &on)?),
        (Some(on), Mode::Standalone) => on.warn(warnings, LACKING),
        (None, _) => {}
    }
    tls.finish_strictly(lacking::TLS, warnings)?;

    let mut acl = root.block("acl")?;
    match (acl.switched_on("enabled")?, mode) {
        (on, Mode::Cluster(cluster)) => cluster.acl = on.is_some(),
        (Some(on), Mode::Standalone) => {
            return Err(on.refused(
                "a standalone agent checks no tokens or policies; remove the setting, \
                 and grant access to api.sock with `taskward.api_group`",
            ));
        }
        (None, Mode::Standalone) => {}
    }
    acl.finish_strictly(lacking::ACL, warnings)?;

    let mut audit = root.block("audit")?;
    if let Some(on) = audit.switched_on("enabled")? {
        return Err(on.refused("Taskward writes no audit log; remove the setting to run without one"));
    }
    audit.finish_strictly(&["filter", "sink"], warnings)
}

fn files(tls: &mut Block, rpc: &Setting<bool>) -> Result<Tls, Error> {
    let mut file =
        |key| tls.string(key)?.map(Into::into).ok_or_else(|| rpc.invalid(format!("needs `tls.{key}`")));
    let (ca_file, cert_file, key_file) = (file("ca_file")?, file("cert_file")?, file("key_file")?);
    let only_tls13 = match tls.text("tls_min_version")? {
        Some(version) if !["tls10", "tls11", "tls12", "tls13"].contains(&&*version.value) => {
            return Err(version.invalid("must be \"tls12\" or \"tls13\""));
        }
        version => version.is_some_and(|version| version.value == "tls13"),
    };
    let verify_server_hostname = tls.switched_on("verify_server_hostname")?.is_some();
    Ok(Tls { ca_file, cert_file, key_file, verify_server_hostname, only_tls13 })
}
