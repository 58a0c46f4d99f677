//! The `consul`, `vault`, `client.artifact` and `client.template` blocks.

use super::expanded;
use crate::block::{Block, LACKING, Setting};
use crate::error::Warnings;
use crate::{Advertisement, ArtifactLimits, Consul, Endpoint, Error, Templates, Vault};

/// The blocks for the default cluster, as one. We use no other.
fn default_cluster(root: &mut Block, key: &'static str, warnings: &mut Warnings) -> Result<Block, Error> {
    let mut merged = Block::named(key, Vec::new());
    for Setting { value: mut block, .. } in root.blocks(key)? {
        match block.text("name")?.filter(|name| name.value != "default") {
            None => merged.merge(block),
            Some(name) => name.warn(warnings, &format!("{LACKING}; only the cluster \"default\" is used")),
        }
    }
    Ok(merged)
}

/// `scheme` is for an address that has none.
fn endpoint(block: &mut Block, scheme: &str, default_address: &str) -> Result<Endpoint, Error> {
    let address = block.text("address")?.map(expanded).transpose()?;
    let address = address.as_ref().map_or(default_address, |address| address.value.trim_end_matches('/'));
    let socket = address.strip_prefix("unix://");
    let from_file = |file: Setting<String>| {
        let text = std::fs::read_to_string(&file.value)
            .map_err(|error| file.invalid(format!("cannot be read: {error}")))?;
        Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
    };
    Ok(Endpoint {
        url: match socket {
            Some(_) => "http://localhost".into(),
            None if address.contains("://") => address.into(),
            None => format!("{scheme}://{address}"),
        },
        socket: socket.map(Into::into),
        token: match (block.text("token")?, block.text("token_file")?) {
            (token, Some(file)) if token.as_ref().is_none_or(|token| token.place < file.place) => {
                Some(from_file(file)?)
            }
            (token, _) => token.map(|token| token.value),
        },
        ca_file: block.string("ca_file")?.map(Into::into),
        ca_path: block.string("ca_path")?.map(Into::into),
        server_name: block.string("tls_server_name")?,
        identity: match (block.text("cert_file")?, block.text("key_file")?) {
            (Some(certificate), Some(key)) => Some((certificate.value.into(), key.value.into())),
            (Some(lone), None) | (None, Some(lone)) => {
                return Err(lone.invalid("needs both `cert_file` and `key_file`"));
            }
            (None, None) => None,
        },
        ..Endpoint::default()
    })
}

pub fn consul(root: &mut Block, warnings: &mut Warnings) -> Result<Consul, Error> {
    let (mut block, usual) = (default_cluster(root, "consul", warnings)?, Consul::default());
    let scheme = if block.boolean("ssl")? == Some(true) { "https" } else { "http" };
    let advertisement = advertisement(&mut block)?;
    let consul = Consul {
        endpoint: Endpoint {
            basic_auth: block.string("auth")?,
            skips_tls_check: block.boolean("verify_ssl")? == Some(false),
            ..endpoint(&mut block, scheme, "127.0.0.1:8500")?
        },
        auto_join: block.boolean("client_auto_join")?.unwrap_or(usual.auto_join),
        server_service: block.string("server_service_name")?.unwrap_or(usual.server_service),
        task_auth_method: block.string("task_auth_method")?.unwrap_or(usual.task_auth_method),
        advertisement: block.boolean("auto_advertise")?.unwrap_or(true).then_some(advertisement),
    };
    // These are for servers, or for Connect, which is refused where a job uses it.
    #[rustfmt::skip]
    block.pass_over(&[
        "allow_unauthenticated", "grpc_address", "grpc_ca_file", "server_auto_join", "server_failures_before_critical",
        "server_failures_before_warning", "server_http_check_name", "server_rpc_check_name", "server_serf_check_name",
        "service_identity", "share_ssl", "task_identity", "timeout",
    ]);
    block.finish(&["namespace", "service_auth_method"], warnings);
    Ok(consul)
}

fn advertisement(block: &mut Block) -> Result<Advertisement, Error> {
    let usual = Advertisement::default();
    Ok(Advertisement {
        name: block.string("client_service_name")?.unwrap_or(usual.name),
        tags: block.lists("tags")?.into_iter().flat_map(|list| list.value).collect(),
        check_name: block.string("client_http_check_name")?.unwrap_or(usual.check_name),
        checks_advertised: block.boolean("checks_use_advertise")?.unwrap_or(usual.checks_advertised),
        failures_before_warning: block.count("client_failures_before_warning")?,
        failures_before_critical: block.count("client_failures_before_critical")?,
    })
}

pub fn vault(root: &mut Block, warnings: &mut Warnings) -> Result<Option<Vault>, Error> {
    let mut block = default_cluster(root, "vault", warnings)?;
    if block.boolean("enabled")? != Some(true) {
        return Ok(None);
    }
    let vault = Vault {
        endpoint: Endpoint {
            skips_tls_check: block.boolean("tls_skip_verify")?.unwrap_or(false),
            ..endpoint(&mut block, "https", "vault.service.consul:8200")?
        },
        namespace: block.string("namespace")?,
        login_path: block.string("jwt_auth_backend_path")?.unwrap_or("jwt-nomad".into()),
        default_role: block.string("create_from_role")?,
    };
    // These are for servers.
    block.pass_over(&["allow_unauthenticated", "default_identity", "task_token_ttl"]);
    block.finish(&[], warnings);
    Ok(Some(vault))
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
    for key in ["consul_retry", "nomad_retry", "vault_retry"] {
        // Zero attempts stands for no limit, which is what we do.
        let mut retry = block.block(key)?;
        if let Some(attempts) = retry.text("attempts")?.filter(|attempts| attempts.value != "0") {
            attempts.warn(warnings, &format!("{LACKING}; a lookup is tried for as long as its task lives"));
        }
        retry.pass_over(&["backoff", "max_backoff"]);
        retry.finish(&[], warnings);
    }
    block.finish(&["vault_default_lease_duration"], warnings);
    Ok(templates)
}

fn size(setting: Setting<String>) -> Result<u64, Error> {
    parse_size::parse_size(&setting.value).map_err(|_| setting.invalid("must be a size, like \"100MB\""))
}
