//! A group's `network` block, and the older ones in its tasks' `resources`.

use std::collections::{BTreeMap, BTreeSet};

use super::Severity;
use super::cursor::Cursor;
use super::support::{check_rest, refuse};
use crate::ids::TaskName;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    pub mode: NetworkMode,
    pub hostname: Option<String>,
    pub dns: Option<Dns>,
    /// What follows `cni/` in the mode.
    pub cni_name: String,
    pub cni_args: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NetworkMode {
    #[default]
    Host,
    Bridge,
    /// One of the operator's CNI networks.
    Cni,
    /// A namespace with only loopback.
    None,
}

impl NetworkMode {
    /// Whether firewall rules lead the host's ports into the group's namespace.
    pub fn forwards_ports(self) -> bool {
        matches!(self, Self::Bridge | Self::Cni)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dns {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PortRequest {
    pub label: String,
    /// The task whose own `network` block asks for the port. A label is unique only together with this.
    pub task: Option<TaskName>,
    /// `None` is dynamic.
    pub number: Option<u16>,
    /// The port number inside the task's network namespace, if it differs.
    pub to: Option<u16>,
    pub host_network: String,
    /// `ignore_collision`: the port is neither leased nor checked.
    pub shared: bool,
}

pub(super) fn read(group: &Cursor<'_>) -> (Network, Vec<PortRequest>) {
    let mut network = Network::default();
    let mut ports = Ports::default();
    for block in group.at("Networks").items() {
        check_rest(&block, &["Mode", "Hostname", "DNS", "CNI", "ReservedPorts", "DynamicPorts"]);
        match block.at("Mode").text().as_deref() {
            None | Some("host") => {}
            Some("bridge") => network.mode = NetworkMode::Bridge,
            Some("none") => network.mode = NetworkMode::None,
            Some(mode) if let Some(name) = mode.strip_prefix("cni/") => {
                (network.mode, network.cni_name) = (NetworkMode::Cni, name.into())
            }
            Some(mode) => refuse(&block.at("Mode"), &format!("the network mode {mode:?}")),
        }
        let args = block.at("CNI").at("Args");
        network.cni_args.extend(args.text_map());
        if network.cni_args.iter().any(|(key, value)| key.contains([';', '=']) || value.contains(';')) {
            args.invalid::<()>("a CNI argument cannot hold a semicolon, nor its name an equals sign");
        }
        network.hostname = block.at("Hostname").text().or(network.hostname);
        if network.hostname.is_some() && network.mode == NetworkMode::Host {
            block
                .at("Hostname")
                .invalid::<()>("`hostname` needs a network namespace; set `mode = \"bridge\"`");
        }
        network.dns = dns(&block.at("DNS")).or(network.dns);
        ports.read(&block, None);
    }
    for task in group.at("Tasks").items() {
        let is_raw = task.at("Driver").text().is_some_and(|driver| driver == "raw_exec");
        if is_raw && network.dns.is_some() {
            task.report(
                Severity::Warning,
                "the network's `dns` has no effect on a raw_exec task, as in Nomad",
                None,
            );
        }
        for block in task.at("Resources").at("Networks").items() {
            check_rest(&block, &["Mode", "ReservedPorts", "DynamicPorts"]);
            if block.at("Mode").text().is_some_and(|mode| mode != "host") {
                refuse(&block.at("Mode"), "a `mode` in a task's own network; move the block to the group");
            }
            ports.read(&block, Some(TaskName(task.at("Name").text().unwrap_or_default())));
        }
    }
    (network, ports.requests)
}

fn dns(block: &Cursor<'_>) -> Option<Dns> {
    check_rest(block, &["Servers", "Searches", "Options"]);
    let [servers, searches, options] = ["Servers", "Searches", "Options"].map(|key| block.at(key).texts());
    Some(Dns { servers, searches, options }).filter(|dns| *dns != Dns::default())
}

#[derive(Default)]
struct Ports {
    requests: Vec<PortRequest>,
    labels: BTreeSet<(Option<TaskName>, String)>,
    numbers: BTreeSet<(String, u16)>,
}

impl Ports {
    fn read(&mut self, network: &Cursor<'_>, task: Option<TaskName>) {
        for port in [network.at("ReservedPorts").items(), network.at("DynamicPorts").items()].concat() {
            check_rest(&port, &["Label", "Value", "To", "HostNetwork", "IgnoreCollision"]);
            // -1 means the same number as on the host.
            let to = port.at("To").number("`to`", -1..=i32::from(u16::MAX));
            let request = PortRequest {
                label: port
                    .at("Label")
                    .text()
                    .or_else(|| port.invalid("this port has no label"))
                    .unwrap_or_default(),
                task: task.clone(),
                number: port.at("Value").number("a static port", 0..=u16::MAX).filter(|&number| number != 0),
                to: to.and_then(|to| to.try_into().ok()).filter(|&to| to != 0),
                host_network: port.at("HostNetwork").text().unwrap_or_else(|| "default".into()),
                shared: port.at("IgnoreCollision").is_set(),
            };
            if !self.labels.insert((task.clone(), request.label.clone())) {
                port.invalid::<()>(format!("the port label {:?} is used twice", request.label));
            } else if let Some(number) = request.number
                && !request.shared
                && !self.numbers.insert((request.host_network.clone(), number))
            {
                port.invalid::<()>(format!("the static port {number} is used twice"));
            } else if request.shared && request.number.is_none() {
                port.invalid::<()>("`ignore_collision` needs a static port");
            }
            self.requests.push(request);
        }
    }
}
