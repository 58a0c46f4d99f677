//! The settings that Nomad has and we do not read. Listing them tells them apart from misspellings.
//!
//! One that would change nothing here is passed over in silence, so that the warnings about the others stand out.

use crate::Error;
use crate::block::Block;
use crate::error::Warnings;

pub fn finish_root(mut root: Block, warnings: &mut Warnings) -> Result<(), Error> {
    // These are for servers or for Windows, or turn off calls that we never make.
    #[rustfmt::skip]
    root.pass_over(&[
        "autopilot", "disable_anonymous_signature", "disable_update_check", "eventlog", "keyring", "leave_on_interrupt",
        "leave_on_terminate", "reporting", "rpc", "sentinel", "ui",
    ]);
    let mut limits = root.block("limits")?;
    limits.pass_over(&["rpc_handshake_timeout", "rpc_max_conns_per_client"]);
    limits.finish_lacking(warnings);
    root.finish(&["log_include_location"], warnings);
    Ok(())
}

pub fn finish_client(mut client: Block, warnings: &mut Warnings) {
    // These are for Windows, for Nomad's own workings, or for the bandwidth that jobs can no longer ask for.
    #[rustfmt::skip]
    client.pass_over(&[
        "alloc_mounts_dir", "client_max_port", "client_min_port", "cpu_disable_dmidecode", "disk_free_mb", "fingerprint",
        "network_speed", "stats",
    ]);
    // A cluster has read most of these already.
    #[rustfmt::skip]
    client.finish(&[
        "bind_wildcard_default_host_network", "common_plugin_dir", "default_ineligible", "disable_remote_exec",
        "drain_on_shutdown", "gc_volumes_on_node_gc", "host_volume_plugin_dir", "host_volumes_dir", "log_file",
        "no_host_uuid", "node_max_allocs", "state_dir", "users",
    ], warnings);
}

pub const OPTIONS: &[&str] = &[
    "docker.cleanup.container",
    "docker.tls.ca",
    "docker.tls.cert",
    "docker.tls.key",
    "driver.raw_exec.no_cgroups",
    "fingerprint.network.disallow_link_local",
];
