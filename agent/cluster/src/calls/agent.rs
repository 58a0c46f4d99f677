//! The calls about the agent itself: for `nomad agent-info`, `nomad monitor` and `nomad operator debug`.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use taskward_config::acl::Access;
use taskward_nomad::{Receiver, Sender};
use taskward_operations::{Error as OperationError, host_usage, read_disk, tail};
use taskward_runtime::monitor;
use tokio::time::timeout;
use tracing::Level;

use super::tail::KEEP_ALIVE;
use super::{Call, Error, Result};
use crate::NOMAD_VERSION;

impl Call {
    fn may_read_agent(&self) -> Result<()> {
        self.rights.allow_agent(Access::Read).then_some(()).ok_or(Error::Denied)
    }

    pub(super) fn known_servers(&self) -> Result<Value> {
        self.may_read_agent()?;
        Ok(json!({"Servers": *self.member.known_servers.borrow()}))
    }

    /// Has only the settings that tools read. The others may hold secrets.
    pub(super) fn describe_agent(&self) -> Result<Value> {
        self.may_read_agent()?;
        let (member, host) = (&self.member, &self.member.host);
        let (config, node) = (&host.config, host.node());
        let tls = config.tls.as_ref();
        let settings = json!({
            "Region": config.region, "Datacenter": config.datacenter, "NodeName": node.fact("node.unique.name"),
            "DataDir": host.layout.root(), "LogLevel": config.log_level, "EnableDebug": config.enable_debug,
            "Ports": {"HTTP": config.http.addresses.first().map(|address| address.port())},
            "AdvertiseAddrs": {"HTTP": host.http_address()},
            "ACL": {"Enabled": config.has_acls()},
            "TLSConfig": {"EnableHTTP": tls.is_some_and(|it| it.http), "EnableRPC": tls.is_some_and(|it| it.rpc)},
            "Client": {"Enabled": true, "NodeClass": config.client.node_class, "NodePool": config.client.node_pool},
            "Server": {"Enabled": false},
            "UI": {"Enabled": false, "ShowCLIHints": false},
            "Version": {"Version": NOMAD_VERSION, "VersionPrerelease": "", "VersionMetadata": ""},
        });
        let client = json!({
            "node_id": member.identity.node_id,
            "known_servers": member.known_servers.borrow().join(","),
            "last_heartbeat": format!("{:.3}s", member.contact.borrow().elapsed().as_secs_f64()),
            "num_allocations": member.reconciler().allocs().filter(|alloc| !alloc.has_ended()).count().to_string(),
        });
        let stats = json!({"client": client, "taskward": {"version": node.fact("attr.taskward.version")}});
        Ok(json!({"config": settings, "member": {"Status": "none"}, "stats": stats}))
    }

    /// The agent's environment is left out, since no list of names would cover each secret in it.
    pub(super) async fn describe_host(&self) -> Result<Value> {
        let host = &self.member.host;
        if !host.config.has_acls() && !host.config.enable_debug {
            return Err(Error::Denied);
        }
        self.may_read_agent()?;
        let disks = host_usage::measure(host, Default::default()).await?.disk_stats.into_iter();
        let disks: BTreeMap<_, _> = disks
            .map(|disk| (disk.mountpoint, json!({"DiskMB": disk.size >> 20, "UsedMB": disk.used >> 20})))
            .collect();
        let read = || {
            Ok(["/etc/resolv.conf", "/etc/hosts"]
                .map(|path| std::fs::read_to_string(path).unwrap_or_default()))
        };
        let ([resolvers, hosts], node) = (read_disk(read).await?, host.node());
        let system =
            ["name", "version", "arch"].map(|part| node.fact(&format!("attr.kernel.{part}"))).join(" ");
        let networks = host.resources.pool.networks.iter();
        let networks: Value = networks
            .filter_map(|(name, it)| {
                Some(json!({"name": name, "interface": it.interface, "address": it.address?.to_string()}))
            })
            .collect();
        let data = json!({"OS": system, "Network": networks, "ResolvConf": resolvers, "Hosts": hosts, "Disk": disks});
        Ok(json!({"AgentID": self.member.identity.node_id, "HostData": data}))
    }

    pub(super) async fn monitor(&self, input: &mut Receiver, output: &mut Sender) -> Result<()> {
        self.may_read_agent()?;
        let it = &self.arguments;
        let unknown = |_| OperationError::Invalid(format!("{:?} is not a log level", it.log_level));
        let level =
            if it.log_level.is_empty() { Level::INFO } else { it.log_level.parse().map_err(unknown)? };
        let mut lines = if it.log_json { &monitor::JSON } else { &monitor::TEXT }.watch(level);
        let send = async {
            loop {
                let bytes = match (timeout(KEEP_ALIVE, lines.next()).await, it.plain_text) {
                    (Ok(line), true) => line,
                    (Ok(line), false) => tail::frame("", 0, &line, Some("log")),
                    (Err(_), true) => continue,
                    (Err(_), false) => b"{}".into(),
                };
                output.payload(bytes).await?;
            }
        };
        tokio::select! { failed = send => failed, () = input.closed() => Ok(()), }
    }
}
