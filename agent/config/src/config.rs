//! The merged configuration, and its defaults.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use taskward_model::job::DriverName;

use crate::{
    ArtifactLimits, Consul, Discovery, Docker, Exec, Http, LogFile, Plugins, Qemu, Ranges, RawExec,
    Telemetry, Tls, Vault,
};

const DEFAULT_CHROOT: [&str; 9] =
    ["/bin", "/etc", "/lib", "/lib32", "/lib64", "/run/resolvconf", "/run/systemd/resolve", "/sbin", "/usr"];

/// The variables that Nomad 1.11 withholds from tasks.
const DEFAULT_ENV_DENYLIST: &[&str] = &[
    "AWS_ACCESS_KEY_ID",
    "AWS_METADATA_URL",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "CONSUL_HTTP_TOKEN",
    "CONSUL_HTTP_TOKEN_FILE",
    "CONSUL_LICENSE",
    "CONSUL_LICENSE_PATH",
    "CONSUL_TOKEN",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_OAUTH_ACCESS_TOKEN",
    "NOMAD_LICENSE",
    "NOMAD_LICENSE_PATH",
    "NOMAD_TOKEN",
    "VAULT_LICENSE",
    "VAULT_LICENSE_PATH",
    "VAULT_TOKEN",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub data_dir: Option<PathBuf>,
    pub name: Option<String>,
    pub region: String,
    pub datacenter: String,
    /// `trace`, `debug`, `info`, `warn`, `error` or `off`.
    pub log_level: Option<String>,
    pub log_json: bool,
    pub log_file: Option<LogFile>,
    /// The facility's number, if the log also goes to syslog.
    pub syslog_facility: Option<u8>,
    /// Without ACLs, `nomad operator debug` may read the host's details.
    pub enable_debug: bool,
    pub http: Http,
    /// `None` unless it is on for HTTP or for the servers.
    pub tls: Option<Tls>,
    pub telemetry: Telemetry,
    pub mode: Mode,
    pub client: Client,
    pub raw_exec: RawExec,
    pub exec: Exec,
    pub docker: Docker,
    /// The `java` driver has the settings of `exec`.
    pub java: Exec,
    pub qemu: Qemu,
    pub plugins: Plugins,
    pub consul: Consul,
    /// `None` unless Vault is enabled.
    pub vault: Option<Vault>,
    pub artifacts: ArtifactLimits,
    pub templates: crate::Templates,
    pub taskward: Taskward,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mode {
    Standalone,
    Cluster(Cluster),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cluster {
    /// The servers' addresses, each with its port. With neither these nor `discoveries`, Consul is asked.
    pub servers: Vec<String>,
    pub discoveries: Vec<Discovery>,
    /// Where Nomad's client keeps the node's id and secret, if not in `<data_dir>/client`.
    pub state_dir: Option<PathBuf>,
    pub acl: bool,
    pub disable_remote_exec: bool,
    /// A node that is new to the servers takes no work until an operator makes it eligible.
    pub default_ineligible: bool,
    /// The most allocations that the servers may place here.
    pub max_allocs: Option<u32>,
    /// A new node takes its id from the machine's firmware.
    pub uses_host_uuid: bool,
    /// The servers forget the node's dynamic volumes when they forget the node.
    pub forgets_volumes: bool,
    /// Where the built-in plugin makes dynamic host volumes, if not in `<data_dir>/host_volumes`.
    pub volumes_dir: Option<PathBuf>,
    /// Where the other plugins are, if not in `<data_dir>/host_volume_plugins`.
    pub volume_plugin_dir: Option<PathBuf>,
    pub drain: Option<Drain>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cloud {
    Aws,
    Gce,
    Azure,
}

impl Cloud {
    pub const ALL: [Self; 3] = [Self::Aws, Self::Gce, Self::Azure];

    pub fn name(self) -> &'static str {
        match self {
            Self::Aws => "aws",
            Self::Gce => "gce",
            Self::Azure => "azure",
        }
    }
}

/// `drain_on_shutdown`, with the signals that it applies to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Drain {
    pub on_interrupt: bool,
    pub on_terminate: bool,
    /// Zero means no deadline.
    pub deadline: Duration,
    pub force: bool,
    pub ignore_system_jobs: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Client {
    pub node_class: String,
    pub node_pool: String,
    pub meta: BTreeMap<String, String>,
    pub network_interface: Option<String>,
    /// An interface's IPv6 address is taken before its IPv4 one.
    pub prefers_ipv6: bool,
    /// Where allocations are, if not in `<data_dir>/alloc`.
    pub alloc_dir: Option<PathBuf>,
    /// The clouds whose metadata may become attributes.
    pub clouds: Vec<Cloud>,
    /// Jobs with services of the `nomad` provider may be placed here.
    pub has_nomad_services: bool,
    pub min_dynamic_port: u16,
    pub max_dynamic_port: u16,
    pub reserved_ports: Ranges<u16>,
    pub host_networks: BTreeMap<String, HostNetwork>,
    pub host_volumes: BTreeMap<String, HostVolume>,
    pub bridge: Bridge,
    /// What `exec` tasks see of the host, and where.
    pub chroot_env: BTreeMap<PathBuf, PathBuf>,
    pub max_kill_timeout: Duration,
    /// In MHz. Replaces what the host reports.
    pub cpu_total_compute: Option<u32>,
    /// Replaces what the host reports.
    pub memory_total_mb: Option<u32>,
    /// Replaces what the host reports.
    pub disk_total_mb: Option<u32>,
    /// The processors that tasks may use, if not all.
    pub reservable_cores: Option<Ranges<u16>>,
    /// The processors that are kept for the host.
    pub reserved_cores: Ranges<u16>,
    /// In MHz.
    pub reserved_cpu: u32,
    pub reserved_memory_mb: u32,
    pub reserved_disk_mb: u32,
    /// Ended allocations are collected while the node has more than this many of them. Live ones do not count.
    pub gc_max_allocs: u32,
    /// In percent.
    pub gc_disk_usage_threshold: f64,
    /// In percent.
    pub gc_inode_usage_threshold: f64,
    /// Never zero.
    pub gc_interval: Duration,
    /// At least 1.
    pub gc_parallel_destroys: u32,
    /// Names in the agent's environment that tasks do not inherit. Includes `raw_exec`'s
    /// `denied_envvars`.
    pub env_denylist: Vec<String>,
    /// Users that tasks of the `user_checked_drivers` may not run as.
    pub user_denylist: Vec<String>,
    pub user_checked_drivers: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostNetwork {
    pub cidr: Option<ipnet::IpNet>,
    pub interface: Option<String>,
    pub reserved_ports: Ranges<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostVolume {
    pub path: PathBuf,
    pub read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bridge {
    /// Where the CNI plugins are looked for, in order.
    pub cni_path: Vec<PathBuf>,
    /// Where the configurations of the networks `cni/NAME` are.
    pub cni_config_dir: PathBuf,
    pub name: String,
    pub subnet: ipnet::Ipv4Net,
    pub subnet_ipv6: Option<ipnet::Ipv6Net>,
    pub hairpin: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Taskward {
    /// As written: relative to the cgroup v2 root, perhaps with a leading `/`. Never the root.
    pub cgroup_parent: String,
    /// The cgroup whose binds are observed. It has the same form as `cgroup_parent`, and `/` is the root.
    pub host_cgroup: String,
    /// Refuse leased ports to processes under `host_cgroup` too.
    pub enforce_host_ports: bool,
    pub bpf: BpfMode,
    /// How long a task waits for a taken static port before it fails.
    pub port_wait: Duration,
    /// When a collection is given up, to be retried later. Never zero.
    pub gc_timeout: Duration,
    /// How long after its end a collected allocation is remembered.
    pub history: Duration,
    /// The most collected allocations that are kept, however young.
    pub history_limit: u32,
    /// The group that may use `api.sock`, and is then as good as root.
    pub api_group: Option<String>,
    /// In a cluster, start what the store holds without waiting for the servers.
    pub offline_start: bool,
    /// The most processes and threads that a task of any driver may have.
    pub pids_limit: Option<u32>,
    /// How often a Vault secret that has no lease is read again. Never zero.
    pub secret_poll: Duration,
    /// The Consul version to report to the servers, in place of the real one.
    pub consul_version: Option<String>,
    /// Names by which the status page may be reached, beyond addresses and the machine's own.
    pub http_hosts: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BpfMode {
    /// Fall back to pidfds and socket diagnostics where the kernel refuses BPF.
    #[default]
    Auto,
    Required,
    Off,
}

impl Config {
    pub fn is_enabled(&self, driver: DriverName) -> bool {
        match driver {
            DriverName::RawExec => self.raw_exec.enabled,
            DriverName::Exec => self.exec.enabled,
            DriverName::Docker => self.docker.enabled,
            DriverName::Java => self.java.enabled,
            DriverName::Qemu => self.qemu.enabled,
        }
    }

    /// The TLS settings, if the HTTP port uses them.
    pub fn https(&self) -> Option<&Tls> {
        self.tls.as_ref().filter(|tls| tls.http)
    }

    pub fn has_acls(&self) -> bool {
        self.cluster().is_some_and(|cluster| cluster.acl)
    }

    pub fn cluster(&self) -> Option<&Cluster> {
        match &self.mode {
            Mode::Standalone => None,
            Mode::Cluster(cluster) => Some(cluster),
        }
    }
}

fn strings(items: &[&str]) -> Vec<String> {
    items.iter().map(|item| (*item).to_owned()).collect()
}

impl Default for Config {
    fn default() -> Self {
        Self {
            data_dir: None,
            name: None,
            region: "global".into(),
            datacenter: "dc1".into(),
            log_level: None,
            log_json: false,
            log_file: None,
            syslog_facility: None,
            enable_debug: false,
            http: Http::default(),
            tls: None,
            telemetry: Telemetry::default(),
            mode: Mode::Standalone,
            client: Client::default(),
            raw_exec: RawExec::default(),
            exec: Exec::default(),
            docker: Docker::default(),
            java: Exec::default(),
            qemu: Qemu::default(),
            plugins: Plugins::default(),
            consul: Consul::default(),
            vault: None,
            artifacts: ArtifactLimits::default(),
            templates: Default::default(),
            taskward: Taskward::default(),
        }
    }
}

impl Default for Client {
    fn default() -> Self {
        Self {
            node_class: String::new(),
            node_pool: "default".into(),
            meta: BTreeMap::new(),
            network_interface: None,
            prefers_ipv6: false,
            alloc_dir: None,
            clouds: Cloud::ALL.into(),
            has_nomad_services: true,
            min_dynamic_port: 20000,
            max_dynamic_port: 32000,
            reserved_ports: Ranges::default(),
            host_networks: BTreeMap::new(),
            host_volumes: BTreeMap::new(),
            bridge: Bridge::default(),
            chroot_env: DEFAULT_CHROOT.map(|path| (path.into(), path.into())).into(),
            max_kill_timeout: Duration::from_secs(30),
            cpu_total_compute: None,
            memory_total_mb: None,
            disk_total_mb: None,
            reservable_cores: None,
            reserved_cores: Ranges::default(),
            reserved_cpu: 0,
            reserved_memory_mb: 0,
            reserved_disk_mb: 0,
            gc_max_allocs: 50,
            gc_disk_usage_threshold: 80.0,
            gc_inode_usage_threshold: 70.0,
            gc_interval: Duration::from_secs(60),
            gc_parallel_destroys: 2,
            env_denylist: strings(DEFAULT_ENV_DENYLIST),
            user_denylist: strings(&["root", "Administrator"]),
            user_checked_drivers: strings(&["exec", "java", "qemu"]),
        }
    }
}

impl Default for Bridge {
    fn default() -> Self {
        Self {
            // Nomad's default path, followed by those of distributions' packages.
            cni_path: ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"].map(PathBuf::from).into(),
            cni_config_dir: "/opt/cni/config".into(),
            subnet_ipv6: None,
            name: "nomad".into(),
            subnet: ipnet::Ipv4Net::new_assert(Ipv4Addr::new(172, 26, 64, 0), 20),
            hairpin: false,
        }
    }
}

impl Default for Taskward {
    fn default() -> Self {
        Self {
            cgroup_parent: "taskward".into(),
            host_cgroup: "/".into(),
            enforce_host_ports: false,
            bpf: BpfMode::Auto,
            port_wait: Duration::from_secs(5 * 60),
            gc_timeout: Duration::from_secs(30),
            history: Duration::from_hours(4),
            history_limit: 500,
            api_group: None,
            offline_start: false,
            pids_limit: None,
            secret_poll: Duration::from_mins(5),
            consul_version: None,
            http_hosts: Vec::new(),
        }
    }
}
