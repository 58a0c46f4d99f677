//! Services and their checks, as a job writes them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::cursor::Cursor;
use super::support::{check_rest, only_default};
use super::{Group, Hook, PortRequest, Severity};
use crate::ids::TaskName;

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    /// The task that declares the service, or `None` for a group service.
    pub owner: Option<TaskName>,
    pub name: String,
    pub provider: Provider,
    pub port: Option<String>,
    pub address: Option<String>,
    pub address_mode: AddressMode,
    pub tags: Vec<String>,
    pub canary_tags: Vec<String>,
    pub meta: BTreeMap<String, String>,
    pub canary_meta: BTreeMap<String, String>,
    pub tagged_addresses: BTreeMap<String, String>,
    pub enable_tag_override: bool,
    /// The service's weights while passing and while warning.
    pub weights: Option<(u16, u16)>,
    pub checks: Vec<Check>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Provider {
    Consul,
    Nomad,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AddressMode {
    Host,
    /// The group's address on the bridge, or else the container's own.
    Inside,
    /// The group's own IPv6 address.
    InsideIpv6,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    pub name: Option<String>,
    pub probe: Probe,
    pub port: Option<String>,
    pub address_mode: AddressMode,
    pub interval: Duration,
    pub timeout: Duration,
    /// Where a script runs, and what is restarted. `None` restarts every task.
    pub task: Option<TaskName>,
    pub restart: Option<CheckRestart>,
    /// The worst status that a deployment accepts as healthy.
    pub tolerates: Status,
    pub skips_tls_check: bool,
    pub for_consul: ConsulOptions,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Probe {
    Tcp,
    Http {
        protocol: String,
        method: String,
        path: String,
        headers: BTreeMap<String, Vec<String>>,
        body: String,
    },
    Grpc {
        is_tls: bool,
        service: String,
    },
    /// The command line, starting with `argv[0]`.
    Script(Vec<String>),
}

/// Check options under Consul's own names. Older Consul releases refuse fields that they do not know.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ConsulOptions {
    pub status: Option<String>,
    pub notes: Option<String>,
    #[serde(rename = "TLSServerName")]
    pub tls_server_name: Option<String>,
    pub success_before_passing: Option<u16>,
    pub failures_before_warning: Option<u16>,
    pub failures_before_critical: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Passing,
    Warning,
    Critical,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CheckRestart {
    /// At least 1.
    pub limit: u16,
    pub grace: Duration,
    pub tolerates: Status,
}

impl Group {
    /// The services that remain once the group is up. Those of lifecycle tasks that are not sidecars do not.
    pub fn lasting_services(&self) -> impl Iterator<Item = &Service> {
        let lasts = |name| self.tasks.get(name).is_some_and(|task| task.hook == Hook::Main || task.sidecar);
        self.services.iter().filter(move |service| service.owner.as_ref().is_none_or(lasts))
    }
}

/// Reads the group's own services, followed by those of its tasks.
pub(super) fn read(group: &Cursor<'_>, job: &str, ports: &[PortRequest]) -> Vec<Service> {
    let tasks = group.at("Tasks").items();
    let names: Vec<_> =
        tasks.iter().map(|task| TaskName(task.at("Name").text().unwrap_or_default())).collect();
    let group_name = group.at("Name").text().unwrap_or_default();
    let mut services: Vec<Service> = Vec::new();
    for (parent, owner) in [(group, None)].into_iter().chain(tasks.iter().zip(names.iter().map(Some))) {
        for block in parent.at("Services").items() {
            let service = service(&block, &Setting { job, group: &group_name, owner, tasks: &names, ports });
            if services.iter().any(|other| {
                (&other.owner, &other.name, &other.port) == (&service.owner, &service.name, &service.port)
            }) {
                block.invalid::<()>(format!("there is already a service {:?} on this port", service.name));
            }
            services.push(service);
        }
    }
    services
}

/// Where in its job a service is.
struct Setting<'a> {
    job: &'a str,
    group: &'a str,
    owner: Option<&'a TaskName>,
    tasks: &'a [TaskName],
    ports: &'a [PortRequest],
}

impl Setting<'_> {
    fn port(&self, block: &Cursor<'_>) -> Option<String> {
        let (field, label) = (block.at("PortLabel"), block.at("PortLabel").text()?);
        let is_known = field.is_deferred()
            || label.parse::<u16>().is_ok()
            || self.ports.iter().any(|port| port.label == label);
        if is_known {
            Some(label)
        } else {
            field.invalid(format!("the group's `network` has no port {label:?}"))
        }
    }

    fn task(&self, block: &Cursor<'_>) -> Option<TaskName> {
        let name = TaskName(block.at("TaskName").text()?);
        if self.tasks.contains(&name) {
            Some(name)
        } else {
            block.at("TaskName").invalid(format!("the group has no task {:?}", name.0))
        }
    }

    /// Fills in the variables that exist only in a service's name, such as `${JOB}`.
    fn name(&self, written: Option<String>) -> String {
        let (job, group, task) = (self.job, self.group, self.owner.map_or("group", |task| &task.0));
        let base = format!("{job}-{group}-{task}");
        let words = [("${JOB}", job), ("${TASKGROUP}", group), ("${TASK}", task), ("${BASE}", &base)];
        let usual = || if self.owner.is_some() { base.clone() } else { format!("{job}-{group}") };
        words.into_iter().fold(written.unwrap_or_else(usual), |name, (word, value)| name.replace(word, value))
    }
}

fn service(block: &Cursor<'_>, setting: &Setting<'_>) -> Service {
    #[rustfmt::skip]
    check_rest(block, &[
        "Name", "Tags", "CanaryTags", "EnableTagOverride", "PortLabel", "AddressMode", "Address", "Checks",
        "CheckRestart", "Meta", "CanaryMeta", "TaggedAddresses", "TaskName", "OnUpdate", "Identity", "Weights",
        "Provider", "Cluster", "Namespace",
    ]);
    only_default(&block.at("Cluster"), "a second Consul cluster");
    if block.at("Identity").is_set() {
        block.at("Identity").report(
            Severity::Warning,
            "a service's `identity` has no effect: the agent's Consul token is used",
            None,
        );
    }
    let provider = match block.at("Provider").text().as_deref() {
        None | Some("consul") => Provider::Consul,
        Some("nomad") => Provider::Nomad,
        Some(_) => block
            .at("Provider")
            .invalid("`provider` must be \"consul\" or \"nomad\"")
            .unwrap_or(Provider::Consul),
    };
    let weight = |key| {
        block.at("Weights").at(key).number("a weight", 0..=u16::MAX).filter(|&weight| weight > 0).unwrap_or(1)
    };
    let name = setting.name(block.at("Name").text());
    if !name.contains("${") && !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        block.invalid::<()>(format!("a service's name has only letters, digits and dashes, unlike {name:?}"));
    }
    Service {
        owner: setting.owner.cloned(),
        name,
        provider,
        port: setting.port(block),
        address: block.at("Address").text(),
        address_mode: address_mode(block),
        tags: block.at("Tags").texts(),
        canary_tags: block.at("CanaryTags").texts(),
        meta: block.at("Meta").text_map(),
        canary_meta: block.at("CanaryMeta").text_map(),
        tagged_addresses: block.at("TaggedAddresses").text_map(),
        enable_tag_override: block.at("EnableTagOverride").is_set(),
        weights: block.at("Weights").is_set().then(|| (weight("Passing"), weight("Warning"))),
        checks: block
            .at("Checks")
            .items()
            .iter()
            .map(|inner| check(inner, block, provider, setting))
            .collect(),
    }
}

fn address_mode(block: &Cursor<'_>) -> AddressMode {
    let field = block.at("AddressMode");
    match field.text().as_deref() {
        None | Some("auto" | "host") => {}
        Some("alloc" | "driver") => return AddressMode::Inside,
        Some("alloc_ipv6") => return AddressMode::InsideIpv6,
        Some(other) => _ = field.invalid::<()>(format!("{other:?} is not an `address_mode`")),
    }
    AddressMode::Host
}

fn check(block: &Cursor<'_>, service: &Cursor<'_>, provider: Provider, setting: &Setting<'_>) -> Check {
    #[rustfmt::skip]
    check_rest(block, &[
        "Name", "Type", "Command", "Args", "Path", "Protocol", "PortLabel", "AddressMode", "Interval", "Timeout",
        "InitialStatus", "Notes", "TLSServerName", "TLSSkipVerify", "Header", "Method", "CheckRestart", "GRPCService",
        "GRPCUseTLS", "TaskName", "SuccessBeforePassing", "FailuresBeforeCritical", "FailuresBeforeWarning", "Body",
        "OnUpdate",
    ]);
    let period = |key, name| {
        let period = block.at(key).duration(name).filter(|period| *period >= Duration::from_secs(1));
        period.or_else(|| block.invalid(format!("a check needs `{name}`, of 1s or more"))).unwrap_or_default()
    };
    let count = |key| block.at(key).number("a count of checks", 0..=u16::MAX).filter(|&count| count > 0);
    let tolerates = match block.at("OnUpdate").text().or_else(|| service.at("OnUpdate").text()).as_deref() {
        None | Some("require_healthy") => Status::Passing,
        Some("ignore_warnings") => Status::Warning,
        Some("ignore") => Status::Critical,
        Some(other) => {
            block.invalid(format!("{other:?} is not a value of `on_update`")).unwrap_or(Status::Passing)
        }
    };
    let check = Check {
        name: block.at("Name").text(),
        probe: probe(block, provider).unwrap_or(Probe::Tcp),
        port: setting.port(block).or_else(|| setting.port(service)),
        address_mode: address_mode(block),
        interval: period("Interval", "interval"),
        timeout: period("Timeout", "timeout"),
        task: setting.owner.cloned().or_else(|| setting.task(block)).or_else(|| setting.task(service)),
        restart: check_restart([block, service].map(|owner| owner.at("CheckRestart"))),
        tolerates,
        skips_tls_check: block.at("TLSSkipVerify").is_set(),
        for_consul: ConsulOptions {
            status: block.at("InitialStatus").text(),
            notes: block.at("Notes").text(),
            tls_server_name: block.at("TLSServerName").text(),
            success_before_passing: count("SuccessBeforePassing"),
            failures_before_warning: count("FailuresBeforeWarning"),
            failures_before_critical: count("FailuresBeforeCritical"),
        },
    };
    match check.probe {
        Probe::Script(_) if check.task.is_none() => {
            block.invalid::<()>("a group's script check needs a `task` to run in")
        }
        Probe::Tcp | Probe::Http { .. } | Probe::Grpc { .. } if check.port.is_none() => {
            block.invalid("this check needs a `port`, or its service does")
        }
        _ => None,
    };
    check
}

fn probe(block: &Cursor<'_>, provider: Provider) -> Option<Probe> {
    let text = |key| block.at(key).text().unwrap_or_default();
    match (&*text("Type").to_lowercase(), provider) {
        ("tcp", _) => Some(Probe::Tcp),
        ("http", _) => Some(Probe::Http {
            protocol: text("Protocol"),
            method: block.at("Method").text().unwrap_or_else(|| "GET".into()),
            path: block.at("Path").text().or_else(|| block.invalid("an HTTP check needs a `path`"))?,
            headers: block
                .at("Header")
                .keys()
                .map(|name| (name.into(), block.at("Header").at(name).texts()))
                .collect(),
            body: text("Body"),
        }),
        ("grpc", Provider::Consul) => {
            Some(Probe::Grpc { is_tls: block.at("GRPCUseTLS").is_set(), service: text("GRPCService") })
        }
        ("script", Provider::Consul) => {
            let command =
                block.at("Command").text().or_else(|| block.invalid("a script check needs a `command`"))?;
            Some(Probe::Script([vec![command], block.at("Args").texts()].concat()))
        }
        _ => block.invalid("a check's `type` is \"http\" or \"tcp\", or with Consul \"grpc\" or \"script\""),
    }
}

/// Reads `check_restart`. Each field comes from the check, or else from its service.
fn check_restart(blocks: [Cursor<'_>; 2]) -> Option<CheckRestart> {
    let fields = |key| blocks.each_ref().map(|block| block.at(key)).into_iter();
    Some(CheckRestart {
        limit: fields("Limit")
            .find_map(|field| field.number("limit", 0..=u16::MAX).filter(|&limit| limit > 0))?,
        grace: fields("Grace").find_map(|field| field.duration("grace")).unwrap_or(Duration::from_secs(1)),
        tolerates: if fields("IgnoreWarnings").any(|field| field.is_set()) {
            Status::Warning
        } else {
            Status::Passing
        },
    })
}
