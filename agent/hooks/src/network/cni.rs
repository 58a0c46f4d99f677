//! Calls the standard CNI plugins, following version 0.4.0 of the specification. Every call blocks.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use taskward_config::Bridge;
use taskward_model::environment::BRIDGE_INTERFACE;
use taskward_model::job::{Network, NetworkMode};
use taskward_model::lifecycle::Alloc;
use taskward_runtime::blocking;
use taskward_runtime::host::Host;
use taskward_runtime::paths::DEFAULT_PATH;
use taskward_runtime::records::{read_record, write_record};
use taskward_sys::On;

use super::rules::{self, ADMIN_CHAIN, Firewall, Rule};

pub const TIMEOUT: Duration = Duration::from_secs(20);
const SPECIFICATION: &str = "0.4.0";

/// The directories that hold the CNI plugins.
pub struct Plugins(Vec<PathBuf>);

impl Plugins {
    const NEEDED: [&str; 5] = ["loopback", "bridge", "host-local", "firewall", "portmap"];

    /// Locates the required plugins. The error names what is missing.
    pub fn find(bridge: &Bridge) -> Result<Self, String> {
        let found = Self(bridge.cni_path.clone());
        if let Some(name) = Self::NEEDED.into_iter().find(|name| locate(&found.0, name).is_none()) {
            let places: Vec<_> = found.0.iter().map(|path| path.to_string_lossy()).collect();
            return Err(format!("the CNI plugin {name:?} is not in {}", places.join(" or ")));
        }
        match locate(&std::env::split_paths(DEFAULT_PATH).collect::<Vec<_>>(), "iptables") {
            Some(_) => Ok(found),
            None => Err("iptables is not installed".into()),
        }
    }

    /// Each plugin's version. Debian's builds do not report one, and get the version of the specification that we need.
    pub fn versions(&self) -> BTreeMap<&'static str, String> {
        let version = |name| {
            let mut banner = tempfile::tempfile().ok()?;
            blocking::run(
                Command::new(locate(&self.0, name)?).env_clear().stderr(banner.try_clone().ok()?),
                b"",
                TIMEOUT,
            )
            .ok()?;
            std::io::Seek::rewind(&mut banner).ok()?;
            let banner = std::io::read_to_string(banner).ok()?;
            let is_version = |word: &&str| {
                word.strip_prefix('v').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
            };
            banner.lines().next()?.split_whitespace().find(is_version).map(str::to_owned)
        };
        Self::NEEDED
            .into_iter()
            .map(|name| (name, version(name).unwrap_or_else(|| SPECIFICATION.into())))
            .collect()
    }
}

fn locate(directories: &[PathBuf], name: &str) -> Option<PathBuf> {
    directories.iter().map(|directory| directory.join(name)).find(|path| path.is_file())
}

/// All that is needed to make a namespace's network, or to undo it under another configuration.
#[derive(Serialize, Deserialize)]
pub struct Attachment {
    id: String,
    namespace: PathBuf,
    path: Vec<PathBuf>,
    /// Each plugin's configuration, in the order of the chain.
    chain: Vec<Value>,
    /// The rule that lets forwarded traffic onto the bridge.
    admission: Vec<String>,
    /// The same for IPv6, if the bridge has such a subnet.
    #[serde(default)]
    admission_ipv6: Vec<String>,
    /// The value of `CNI_ARGS`.
    #[serde(default)]
    args: String,
    mappings: Vec<Value>,
    /// What the last plugin that finished answered.
    result: Option<Value>,
    is_complete: bool,
}

impl Attachment {
    /// `custom` has the plugins of a network that is the operator's.
    pub fn new(host: &Host, alloc: &Alloc, network: &Network, custom: &[Value]) -> Self {
        let (bridge, layout) = (&host.config.client.bridge, &host.layout);
        // A container with a network of its own gets its ports from the Engine.
        let forwarded = alloc.ports().filter(|(_, port)| alloc.publisher(port.address).is_none());
        let mappings = forwarded.flat_map(|(request, port)| {
            let (ip, number) = (port.address.ip(), port.address.port());
            ["tcp", "udp"].map(|protocol| json!({"hostIP": ip, "hostPort": number, "containerPort": request.to.unwrap_or(number), "protocol": protocol}))
        });
        let mappings: Vec<_> = mappings.collect();
        let (mut chain, mut admission, mut admission_ipv6) =
            (vec![json!({"type": "loopback"})], Vec::new(), Vec::new());
        chain.extend(custom.iter().cloned().map(|mut plugin| {
            if plugin["capabilities"]["portMappings"] == true {
                plugin["runtimeConfig"] = json!({"portMappings": mappings});
            }
            plugin
        }));
        if network.mode == NetworkMode::Bridge {
            let (subnet, subnet_ipv6) =
                (bridge.subnet.to_string(), bridge.subnet_ipv6.map(|subnet| subnet.to_string()));
            let families =
                [(&subnet, "0.0.0.0/0")].into_iter().chain(subnet_ipv6.iter().map(|subnet| (subnet, "::/0")));
            let (ranges, routes): (Vec<_>, Vec<_>) =
                families.map(|(subnet, all)| (json!([{"subnet": subnet}]), json!({"dst": all}))).unzip();
            let addresses = json!({"type": "host-local", "ranges": ranges, "routes": routes, "dataDir": layout.addresses()});
            chain.extend([
                json!({
                    "type": "bridge", "bridge": bridge.name, "ipMasq": true, "isGateway": true,
                    "forceAddress": true, "hairpinMode": bridge.hairpin, "ipam": addresses,
                }),
                json!({"type": "firewall", "backend": "iptables", "iptablesAdminChainName": ADMIN_CHAIN}),
                json!({"type": "portmap", "snat": true, "runtimeConfig": {"portMappings": mappings}}),
            ]);
            let rule = |subnet: &str| {
                [ADMIN_CHAIN, "-o", &bridge.name, "-d", subnet, "-j", "ACCEPT"].map(String::from).into()
            };
            (admission, admission_ipv6) =
                (rule(&subnet), subnet_ipv6.as_deref().map(rule).unwrap_or_default());
        }
        let state = &alloc.state;
        let id = state.id.to_string();
        let own = [
            ("IgnoreUnknown", "true"),
            ("NOMAD_REGION", &host.config.region),
            ("NOMAD_NAMESPACE", &state.job.namespace.0),
            ("NOMAD_JOB_ID", &state.job.id.0),
            ("NOMAD_GROUP_NAME", &state.group.0),
            ("NOMAD_ALLOC_ID", &id),
        ];
        // A job cannot pass for another, since ours come last.
        let args: BTreeMap<_, _> =
            network.cni_args.iter().map(|(key, value)| (&**key, &**value)).chain(own).collect();
        let args: Vec<_> = args
            .iter()
            .filter(|(_, value)| !value.contains(';'))
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        let (namespace, path, args) =
            (super::namespace(layout, state.id), bridge.cni_path.clone(), args.join(";"));
        Self {
            id,
            namespace,
            path,
            chain,
            admission,
            admission_ipv6,
            args,
            mappings,
            result: None,
            is_complete: false,
        }
    }

    pub fn load(directory: &Path) -> Result<Option<Self>> {
        read_record(&directory.join("record"))
    }

    fn save(&self, directory: &Path) -> Result<()> {
        Ok(write_record(&directory.join("record"), &serde_json::to_string(self)?)?)
    }

    /// A change to the node's bridge applies to new allocations only.
    pub fn serves_as(&self, wanted: &Self) -> bool {
        self.is_complete && self.mappings == wanted.mappings
    }

    pub fn address(&self) -> Option<IpAddr> {
        taskward_runtime::netns::address_in(self.result.as_ref()?)
    }

    pub fn joins_bridge(&self) -> bool {
        !self.admission.is_empty()
    }

    pub fn may_make_rules(&self) -> bool {
        self.chain.len() > 1
    }

    pub fn is_on_bridge(&self) -> bool {
        self.is_complete && self.joins_bridge()
    }

    pub fn host_ports(&self) -> impl Iterator<Item = SocketAddrV4> {
        self.mappings.iter().filter_map(|it| {
            Some(SocketAddrV4::new(
                it["hostIP"].as_str()?.parse().ok()?,
                it["hostPort"].as_u64()?.try_into().ok()?,
            ))
        })
    }

    fn rules_in(&self, firewall: &Firewall) -> Result<Vec<Rule>> {
        let option = |name: &str| {
            self.admission.iter().skip_while(|&word| word != name).nth(1).context("the record lacks a rule")
        };
        let admission = format!("-d {} -o {} -j ACCEPT", option("-d")?, option("-o")?);
        Ok(firewall.rules_of(&self.id, self.address().context("the group has no address")?, &admission))
    }

    /// Returns whether they were.
    pub fn save_rules_if_whole(&self, directory: &Path, firewall: &Firewall) -> Result<bool> {
        let rules =
            Some(self.rules_in(firewall)?).filter(|rules| rules::are_whole(rules, self.host_ports().count()));
        rules.map_or(Ok(false), |rules| save_rules(directory, &rules).map(|()| true))
    }

    /// Runs the plugins that make rules again, for a group that lost its rules before they were saved.
    pub fn make_rules_again(&self, directory: &Path, lock: &File) -> Result<()> {
        for plugin in
            self.chain.iter().filter(|plugin| plugin["type"] == "firewall" || plugin["type"] == "portmap")
        {
            self.call("ADD", plugin, lock)?;
        }
        self.admit(lock)?;
        save_rules(directory, &self.rules_in(&read_firewall()?)?)
    }

    /// Runs the plugins. The record is saved first, so that every rule can be found again for cleanup.
    pub fn make(mut self, directory: &Path, lock: &File) -> Result<Option<IpAddr>> {
        // Plugins look for a chain or rule that all groups share, then make it. Two at once fail, or make it twice.
        static MAKING_RULES: Mutex<()> = Mutex::new(());
        let mut turn = None;
        for index in 0..self.chain.len() {
            // The first plugin is `loopback`, which makes no rule.
            if index == 1 {
                turn = Some(MAKING_RULES.lock());
            }
            self.save(directory)?;
            let result = self.call("ADD", &self.chain[index], lock)?;
            // The loopback plugin's result is of no use to the later plugins.
            self.result = Some(result).filter(|_| index > 0);
        }
        self.admit(lock)?;
        drop(turn);
        if self.joins_bridge() {
            // If this fails, the next check of the rules saves them.
            let _ = read_firewall().and_then(|firewall| self.save_rules_if_whole(directory, &firewall));
        }
        self.is_complete = true;
        self.save(directory)?;
        Ok(self.address())
    }

    /// Undoes the plugins in reverse, port mappings first. Each plugin tolerates deleting what was never created.
    pub fn undo(mut self, directory: &Path, lock: &File) -> Result<()> {
        // From here on, missing rules must not be restored.
        self.is_complete = false;
        self.save(directory)?;
        let _ = fs::remove_file(directory.join("rules"));
        for plugin in self.chain.iter().skip(1).rev() {
            // Drop conntrack entries now: no new flow can arrive, and the address has not been reused yet.
            if let (true, Some(IpAddr::V4(address))) = (plugin["ipam"].is_object(), self.address()) {
                super::flows::forget(address)
                    .unwrap_or_else(|error| tracing::warn!("forget the flows to {address}: {error}"));
            }
            self.call("DEL", plugin, lock)?;
        }
        Ok(fs::remove_file(directory.join("record")).on("remove the record in", directory)?)
    }

    fn call(&self, verb: &str, plugin: &Value, lock: &File) -> Result<Value> {
        let name = plugin["type"].as_str().unwrap_or_default();
        let mut input = plugin.clone();
        if input["name"].is_null() {
            (input["cniVersion"], input["name"]) = (SPECIFICATION.into(), "nomad".into());
        }
        if let Some(result) = &self.result {
            input["prevResult"] = result.clone();
        }
        let program = locate(&self.path, name).with_context(|| format!("the CNI plugin {name:?} is gone"))?;
        let mut command = command(&program, lock)?;
        command.envs([
            ("CNI_COMMAND", verb),
            ("CNI_CONTAINERID", &self.id),
            ("CNI_IFNAME", BRIDGE_INTERFACE),
            ("CNI_ARGS", &self.args),
        ]);
        command.env("CNI_NETNS", &self.namespace).env("CNI_PATH", std::env::join_paths(&self.path)?);
        let (status, output) = blocking::run(&mut command, input.to_string().as_bytes(), TIMEOUT)?;
        let output: Value = serde_json::from_slice(&output).unwrap_or_default();
        match (status.success(), output["msg"].as_str()) {
            (true, _) => Ok(output),
            (false, Some(message)) => bail!("the CNI plugin {name} says: {}", message.trim()),
            (false, None) => bail!("the CNI plugin {name} ended with {status}"),
        }
    }

    /// Accepts forwarded traffic to the bridge. The plugins allow only replies, and Docker sets the policy to drop.
    fn admit(&self, lock: &File) -> Result<()> {
        let rules = [("iptables", &self.admission), ("ip6tables", &self.admission_ipv6)];
        for (program, rule) in rules.into_iter().filter(|(_, rule)| !rule.is_empty()) {
            let succeeds = |verb| {
                let mut command = command(program.as_ref(), lock)?;
                anyhow::Ok(blocking::run(command.args(["-w", verb]).args(rule), b"", TIMEOUT)?.0.success())
            };
            ensure!(succeeds("-C")? || succeeds("-A")?, "{program} refused a rule in {ADMIN_CHAIN}");
        }
        Ok(())
    }
}

/// The lock file is the program's standard error, so the lock stays held for as long as the program runs.
fn command(program: &Path, lock: &File) -> Result<Command> {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", DEFAULT_PATH).stderr(Stdio::from(lock.try_clone()?));
    Ok(command)
}

fn save_rules(directory: &Path, rules: &[Rule]) -> Result<()> {
    Ok(write_record(&directory.join("rules"), &serde_json::to_string(rules)?)?)
}

pub fn saved_rules(directory: &Path) -> Option<Vec<Rule>> {
    read_record(&directory.join("rules")).ok()?
}

pub fn read_firewall() -> Result<Firewall> {
    Ok(Firewall::parse(&iptables("iptables-save", &[], "")?))
}

pub fn restore_rules(script: &str) -> Result<()> {
    iptables("iptables-restore", &["--noflush", "--wait"], script).map(drop)
}

fn iptables(program: &str, arguments: &[&str], input: &str) -> Result<String> {
    let mut command = Command::new(program);
    command.args(arguments).env_clear().env("PATH", DEFAULT_PATH).stderr(Stdio::null());
    let (status, output) = blocking::run(&mut command, input.as_bytes(), TIMEOUT)?;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(String::from_utf8_lossy(&output).into_owned())
}
