//! The `consul`, `vault`, `client.artifact` and `client.template` blocks.

use super::{absolute, literal};
use crate::block::{Block, Setting};
use crate::error::Warnings;
use crate::{ArtifactLimits, Consul, Endpoint, Error, Templates, Vault};

/// The blocks for the default cluster, in order. We use no other.
fn defaults(root: &mut Block, key: &'static str, warnings: &mut Warnings) -> Result<Vec<Block>, Error> {
    let mut blocks = Vec::new();
    for Setting { value: mut block, .. } in root.blocks(key)? {
        match block.string("name")?.is_none_or(|name| name == "default") {
            true => blocks.push(block),
            false => block.finish_lacking(warnings),
        }
    }
    Ok(blocks)
}

fn endpoint(block: &mut Block, endpoint: &mut Endpoint) -> Result<(), Error> {
    if let Some(address) = block.text("address")?.map(literal).transpose()? {
        if address.value.starts_with("unix:") {
            return Err(address.refused("a Unix socket is not supported here; give a host and port"));
        }
        endpoint.url = address.value.trim_end_matches('/').into();
    }
    endpoint.token = block.string("token")?.or(endpoint.token.take());
    endpoint.ca_file = block.text("ca_file")?.map(absolute).transpose()?.or(endpoint.ca_file.take());
    match (block.text("cert_file")?, block.text("key_file")?) {
        (Some(certificate), Some(key)) => endpoint.identity = Some((absolute(certificate)?, absolute(key)?)),
        (Some(lone), None) | (None, Some(lone)) => {
            return Err(lone.invalid("needs both `cert_file` and `key_file` in its block"));
        }
        (None, None) => {}
    }
    Ok(())
}

pub fn consul(root: &mut Block, warnings: &mut Warnings) -> Result<Consul, Error> {
    let (mut consul, mut is_tls) = (Consul::default(), false);
    consul.endpoint.url = "127.0.0.1:8500".into();
    for mut block in defaults(root, "consul", warnings)? {
        endpoint(&mut block, &mut consul.endpoint)?;
        is_tls = block.boolean("ssl")?.unwrap_or(is_tls);
        consul.endpoint.skips_tls_check =
            block.boolean("verify_ssl")?.map_or(consul.endpoint.skips_tls_check, |verifies| !verifies);
        consul.auto_join = block.boolean("client_auto_join")?.unwrap_or(consul.auto_join);
        consul.server_service = block.string("server_service_name")?.unwrap_or(consul.server_service);
        consul.task_auth_method = block.string("task_auth_method")?.unwrap_or(consul.task_auth_method);
        block.finish_lacking(warnings);
    }
    if !consul.endpoint.url.contains("://") {
        consul.endpoint.url.insert_str(0, if is_tls { "https://" } else { "http://" });
    }
    Ok(consul)
}

pub fn vault(root: &mut Block, warnings: &mut Warnings) -> Result<Option<Vault>, Error> {
    let address = Endpoint { url: "https://vault.service.consul:8200".into(), ..Endpoint::default() };
    let (mut vault, mut enabled) = (
        Vault { endpoint: address, namespace: None, login_path: "jwt-nomad".into(), default_role: None },
        false,
    );
    for mut block in defaults(root, "vault", warnings)? {
        enabled = block.boolean("enabled")?.unwrap_or(enabled);
        endpoint(&mut block, &mut vault.endpoint)?;
        vault.endpoint.skips_tls_check =
            block.boolean("tls_skip_verify")?.unwrap_or(vault.endpoint.skips_tls_check);
        vault.namespace = block.string("namespace")?.or(vault.namespace);
        vault.login_path = block.string("jwt_auth_backend_path")?.unwrap_or(vault.login_path);
        vault.default_role = block.string("create_from_role")?.or(vault.default_role);
        block.finish_lacking(warnings);
    }
    Ok(enabled.then_some(vault))
}

pub fn artifacts(client: &mut Block, warnings: &mut Warnings) -> Result<ArtifactLimits, Error> {
    let (mut block, usual) = (client.block("artifact")?, ArtifactLimits::default());
    // Zero is no limit.
    let limit = |amount: u64| if amount == 0 { u64::MAX } else { amount };
    let limits = ArtifactLimits {
        http_timeout: block.period("http_read_timeout")?.unwrap_or(usual.http_timeout),
        git_timeout: block.period("git_timeout")?.unwrap_or(usual.git_timeout),
        download_bytes: block
            .text("http_max_size")?
            .map(size)
            .transpose()?
            .map_or(usual.download_bytes, limit),
        unpacked_bytes: block
            .text("decompression_size_limit")?
            .map(size)
            .transpose()?
            .map_or(usual.unpacked_bytes, limit),
        files: block
            .number("decompression_file_count_limit")?
            .map_or(usual.files, |count| limit(count.into())),
    };
    block.finish_lacking(warnings);
    Ok(limits)
}

pub fn templates(client: &mut Block, warnings: &mut Warnings) -> Result<Templates, Error> {
    let (mut block, usual) = (client.block("template")?, Templates::default());
    let mut range = |key, (min, max)| {
        let mut range = block.block(key)?;
        let found = (range.duration("min")?.unwrap_or(min), range.duration("max")?.unwrap_or(max));
        range.finish(&[], warnings);
        Ok::<_, Error>(found)
    };
    let (wait, wait_bounds) = (range("wait", usual.wait)?, range("wait_bounds", usual.wait_bounds)?);
    let denied = block.list("function_denylist")?.or(block.list("function_blacklist")?);
    let templates = Templates {
        denied_functions: denied.map_or(usual.denied_functions, |list| list.value),
        reads_host: block.boolean("disable_file_sandbox")?.unwrap_or(usual.reads_host),
        wait,
        wait_bounds,
        max_stale: block.duration("max_stale")?.unwrap_or(usual.max_stale),
        hold: block.period("block_query_wait")?.unwrap_or(usual.hold),
        shares_consul_token: block.boolean("use_client_consul_token")?.unwrap_or(usual.shares_consul_token),
    };
    block.finish(&["consul_retry", "nomad_retry", "vault_retry", "vault_default_lease_duration"], warnings);
    Ok(templates)
}

fn size(setting: Setting<String>) -> Result<u64, Error> {
    parse_size::parse_size(&setting.value).map_err(|_| setting.invalid("must be a size, like \"100MB\""))
}
