//! Settings that an operator relies on for safety.

use crate::block::{Block, Setting};
use crate::error::Warnings;
use crate::{Error, Mode, Tls};

/// Also completes a cluster's settings.
pub fn read(root: &mut Block, mode: &mut Mode, warnings: &mut Warnings) -> Result<Option<Tls>, Error> {
    let mut server = root.block("server")?;
    if let Some(on) = server.switched_on("enabled")? {
        return Err(on.refused("Taskward is not a Nomad server; remove the `server` block"));
    }
    let tls = tls(root.block("tls")?, warnings)?;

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
    // Nothing is cached, so no lifetime applies. The rest is for servers.
    #[rustfmt::skip]
    acl.pass_over(&[
        "policy_ttl", "replication_token", "role_ttl", "token_max_expiration_ttl", "token_min_expiration_ttl", "token_ttl",
    ]);
    acl.finish_strictly(&[], warnings)?;

    let mut audit = root.block("audit")?;
    if let Some(on) = audit.switched_on("enabled")? {
        return Err(on.refused("Taskward writes no audit log; remove the setting to run without one"));
    }
    audit.finish_strictly(&["filter", "sink"], warnings)?;
    Ok(tls)
}

fn tls(mut block: Block, warnings: &mut Warnings) -> Result<Option<Tls>, Error> {
    let (http, rpc) = (block.switched_on("http")?, block.switched_on("rpc")?);
    let files = [block.string("ca_file")?, block.string("cert_file")?, block.string("key_file")?];
    let only_tls13 = match block.text("tls_min_version")? {
        Some(version) if !["tls10", "tls11", "tls12", "tls13"].contains(&&*version.value) => {
            return Err(version.invalid("must be \"tls12\" or \"tls13\""));
        }
        version => version.is_some_and(|version| version.value == "tls13"),
    };
    let verify_server_hostname = block.switched_on("verify_server_hostname")?.is_some();
    let verify_https_client = block.switched_on("verify_https_client")?.is_some();
    block.pass_over(&["rpc_upgrade_mode", "tls_prefer_server_cipher_suites"]);
    block.finish_strictly(&["tls_cipher_suites"], warnings)?;

    let Some(switch): Option<&Setting<bool>> = rpc.as_ref().or(http.as_ref()) else { return Ok(None) };
    let [Some(ca_file), Some(cert_file), Some(key_file)] = files.map(|file| file.map(Into::into)) else {
        return Err(switch.invalid("needs `tls.ca_file`, `tls.cert_file` and `tls.key_file`"));
    };
    let (http, rpc) = (http.is_some(), rpc.is_some());
    Ok(Some(Tls {
        http,
        rpc,
        ca_file,
        cert_file,
        key_file,
        verify_server_hostname,
        verify_https_client,
        only_tls13,
    }))
}
