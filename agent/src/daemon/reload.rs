//! What SIGHUP applies from the configuration, beside the certificates.

use taskward_cluster::Member;
use taskward_config::Config;
use taskward_runtime::host::Host;

use super::checks;

/// This blocks.
pub fn apply(config: &Config, host: &Host, member: Option<&Member>) {
    crate::logging::reload(config);
    checks::host_volumes(config)
        .into_iter()
        .filter_map(Result::err)
        .for_each(|error| tracing::warn!("{error:#}"));
    host.reloadable.send_replace(config.into());
    match member {
        Some(member) => member.publish_meta(),
        None => host.publish_meta(&config.client.meta),
    }
    tracing::info!(
        "SIGHUP reloads only host volumes, `meta`, `log_level` and TLS; for the rest, restart the agent"
    );
}
