//! `doctor`: tries each thing that Taskward needs of a host, and says how to get what is missing.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use taskward_cluster::takeover;
use taskward_config::{BpfMode, Config, Loaded};
use taskward_docker::{self, Engine, Health};
use taskward_hooks::network::Plugins;
use taskward_operations::types::{AgentInfo, Allocation};
use taskward_runtime::full_disk::FullDisk;
use taskward_runtime::host::Bpf;
use taskward_runtime::socket_diag;
use taskward_supervisor::layout::Layout;
use taskward_sys::cgroup::{self, Cgroup};
use taskward_sys::confined::Dir;
use taskward_sys::controllers::{Controller, Controllers};
use taskward_sys::process::Pidfd;
use taskward_sys::{limits, mount};

use super::client::Client;
use super::{as_root, block_on, format, usual_data_dir};
use crate::daemon::{checks, ephemeral_overlap, install_bpf};

const NEWER_KERNEL: &str = "run Linux 6.1 or later; in a container, run it privileged";

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Check {
    name: &'static str,
    status: Status,
    detail: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warn,
    Fail,
}

#[derive(Default)]
struct Report(Vec<Check>);

impl Report {
    /// Adds a check that Taskward cannot run without.
    fn need(&mut self, name: &'static str, result: Result<String>, fix: &str) {
        self.add(Status::Fail, name, result, fix);
    }

    fn want(&mut self, name: &'static str, result: Result<String>, fix: &str) {
        self.add(Status::Warn, name, result, fix);
    }

    fn add(&mut self, severity: Status, name: &'static str, result: Result<String>, fix: &str) {
        self.0.push(match result {
            Ok(detail) => Check { name, status: Status::Ok, detail, fix: None },
            Err(error) => {
                Check { name, status: severity, detail: format!("{error:#}"), fix: Some(fix.into()) }
            }
        });
    }

    fn print(&self) {
        for Check { name, status, detail, fix } in &self.0 {
            let (word, gap) = match status {
                Status::Ok => ("ok", "    "),
                Status::Warn => ("warn", "  "),
                Status::Fail => ("FAIL", "  "),
            };
            say!("{}{gap}{name:20}{detail}", format::state(word));
            fix.iter().for_each(|fix| say!("{:26}fix: {fix}", ""));
        }
    }
}

pub fn run(data_dir: Option<PathBuf>, paths: &[PathBuf], json: bool) -> Result<()> {
    let mut report = Report::default();
    // The host can still be checked, with the defaults.
    let Loaded { config, warnings } = taskward_config::load(paths).unwrap_or_else(|error| {
        error.into_each().into_iter().for_each(|error| {
            report.need("configuration", Err(error.into()), "change or remove the setting")
        });
        Loaded { config: Config::default(), warnings: Vec::new() }
    });
    let data_dir = data_dir.or(config.data_dir.clone()).unwrap_or_else(usual_data_dir);
    let agent = block_on(Client::new(&data_dir).get::<AgentInfo>("/v1/taskward/agent")).ok();
    let is_root = rustix::process::geteuid().is_root();
    report.want("kernel", Ok(format!("Linux {}", rustix::system::uname().release().to_string_lossy())), "");
    let root = is_root.then(|| "yes".to_owned()).context("no, so cgroups and BPF were not tried");
    report.need("root", root, &as_root());
    report.need("cgroup v2", hierarchy(), "boot with systemd.unified_cgroup_hierarchy=1, or mount cgroup2");
    report.need("pidfd", pidfd(), NEWER_KERNEL);
    report.need(
        "openat2",
        Dir::trusted("/".as_ref()).and_then(|root| root.dir(".")).map(|_| "works".into()).map_err(Into::into),
        NEWER_KERNEL,
    );
    let diagnostics = socket_diag::is_available().map(|()| "TCP and UDP".into()).map_err(Into::into);
    report.want(
        "socket diagnostics",
        diagnostics,
        "load the modules tcp_diag and udp_diag; without them ports are not checked",
    );

    if is_root {
        let trial = TrialCgroup::new();
        report.need(
            "cgroup control",
            trial.as_ref().map_err(|error| anyhow::anyhow!("{error:#}")).and_then(TrialCgroup::control),
            NEWER_KERNEL,
        );
        let bpf = match (&agent, &trial) {
            (Some(AgentInfo { bpf: Bpf::Active, .. }), _) => Ok("active in the running agent".into()),
            (Some(AgentInfo { bpf: Bpf::Off(reason), .. }), _) => {
                Err(anyhow::anyhow!("off in the running agent: {reason}"))
            }
            (Some(AgentInfo { bpf, .. }), _) => {
                Err(anyhow::anyhow!("in the running agent, {}", bpf.shortfall().unwrap_or_default()))
            }
            _ if config.taskward.bpf == BpfMode::Off => Err(anyhow::anyhow!("off in the configuration")),
            (None, Ok(trial)) => trial.bpf().context("on trial"),
            (None, Err(_)) => Err(anyhow::anyhow!("not tried, for want of a cgroup")),
        };
        let fix = "leave taskward.bpf on, on a kernel with CONFIG_DEBUG_INFO_BTF and CONFIG_CGROUP_BPF that is not in \
                   confidentiality lockdown; without it ports are not guarded, and some exits are unknown";
        report.want("BPF", bpf, fix);
    }
    report.want(
        "limits",
        controllers(),
        "boot with those controllers enabled; in a container, delegate them to its cgroup",
    );
    if config.docker.enabled {
        report.want(
            "Docker",
            engine(&config),
            "for docker tasks, start the Engine, or name its socket in the plugin's `endpoint`",
        );
    }
    let plugins =
        Plugins::find(&config.client.bridge).map(|_| "the CNI plugins and iptables are there".into());
    report.want(
        "bridge mode",
        plugins.map_err(anyhow::Error::msg),
        "for groups in bridge mode, install containernetworking-plugins and iptables, or set `cni_path`",
    );
    report.want("dynamic ports", dynamic_ports(&config), "keep the two ranges apart");
    report.want("open files", open_files(), "raise the hard limit, as with `ulimit -Hn` or LimitNOFILE=");
    report.want(
        "data directory",
        reachable(&data_dir),
        "run `chmod o+x` on it, or tasks with a `user` cannot reach their files",
    );
    let full = Layout::open(&data_dir).ok().and_then(|layout| FullDisk::find(&layout.allocs()));
    report.want("disk", disk(&data_dir, full.as_ref()), full.as_ref().map_or("", FullDisk::advice));
    checks::all(&config, &data_dir).into_iter().for_each(|trial| {
        report.add(
            if trial.is_needed { Status::Fail } else { Status::Warn },
            trial.name,
            trial.result,
            trial.fix,
        )
    });
    if agent.is_none() {
        if let Err(error) = takeover::check(&config, &data_dir) {
            report.need("Nomad's client", Err(error), "run `taskward preflight` while it is there");
        }
        for address in config.http.addresses.iter().filter(|_| config.http.is_configured) {
            let bound = std::net::TcpListener::bind(address)
                .map(|_| format!("{address} is free"))
                .with_context(|| format!("listen on {address}"));
            report.need("HTTP port", bound, "see `ports.http`, `addresses.http` and `bind_addr`");
        }
    }
    for warning in warnings {
        report.want("configuration", Err(anyhow::anyhow!("{warning}")), "change or remove the setting");
    }
    let agent =
        agent.map_or("none is running there".into(), |it| format!("version {} is running there", it.version));
    report.want("agent", Ok(agent), "");
    if json {
        format::json(&report.0)?
    } else {
        report.print()
    }
    let can_run = report.0.iter().all(|check| check.status != Status::Fail);
    ensure!(can_run, "Taskward cannot run until what is marked FAIL is fixed");
    Ok(())
}

fn hierarchy() -> Result<String> {
    let is_hybrid = mount::table()?.iter().any(|mount| mount.filesystem == "cgroup");
    Ok(format!("{}, at {}", if is_hybrid { "hybrid" } else { "unified" }, cgroup::root()?.path().display()))
}

fn controllers() -> Result<String> {
    let controllers = Controllers::of(&cgroup::root()?)?;
    let missing: Vec<_> =
        Controller::ALL.iter().filter(|&&it| !controllers.is_offered(it)).map(ToString::to_string).collect();
    ensure!(missing.is_empty(), "no cgroup hierarchy has {}", missing.join(" or "));
    Ok("memory, cpu, cpuset and pids".into())
}

fn engine(config: &Config) -> Result<String> {
    let engine = Engine::new(taskward_docker::socket(config), String::new(), String::new());
    match block_on(async { Ok(engine.probe().await) })? {
        Health::Down(cause) => bail!(cause),
        Health::Up(version) => Ok(format!("Engine {version}, at {}", engine.socket.display())),
        Health::Unknown => bail!("it was not asked"),
    }
}

fn pidfd() -> Result<String> {
    Pidfd::open(std::process::id())?.context("this process cannot be opened")?.signal(0)?;
    Ok("works".into())
}

fn dynamic_ports(config: &Config) -> Result<String> {
    let (min, max) = (config.client.min_dynamic_port, config.client.max_dynamic_port);
    ephemeral_overlap(&config.client)
        .map_or(Ok(format!("{min}-{max}, clear of the ephemeral range")), |overlap| bail!(overlap))
}

fn open_files() -> Result<String> {
    let Some((limit, room)) = limits::inherited_open_files().maximum.zip(limits::room_for_tasks()) else {
        return Ok("unlimited".into());
    };
    let text = format!("{limit}, enough for {} tasks", room / limits::FOR_EACH_TASK);
    if limit < 4096 { bail!(text) } else { Ok(text) }
}

fn disk(data_dir: &Path, full: Option<&FullDisk>) -> Result<String> {
    let Some(full) = full else {
        return Ok("not known to be short of room".into());
    };
    let allocs: Vec<Allocation> =
        block_on(Client::new(data_dir).get("/v1/allocations?namespace=*")).unwrap_or_default();
    bail!(format::printable(
        &full.describe(|id| Some(allocs.iter().find(|alloc| alloc.id == id)?.name.clone()))
    ))
}

fn reachable(data_dir: &Path) -> Result<String> {
    let is_closed = |dir: &&Path| dir.metadata().is_ok_and(|meta| meta.permissions().mode() & 0o001 == 0);
    match std::path::absolute(data_dir)?.ancestors().find(is_closed) {
        Some(closed) => bail!("{} is closed to other users", closed.display()),
        None => Ok(data_dir.display().to_string()),
    }
}

/// An empty cgroup to try things on.
struct TrialCgroup(Cgroup);

impl TrialCgroup {
    fn new() -> Result<Self> {
        let cgroup = cgroup::root()?.child(&format!("taskward-doctor-{}", uuid::Uuid::new_v4()));
        cgroup.create_new()?;
        Ok(Self(cgroup))
    }

    fn control(&self) -> Result<String> {
        self.0.kill()?;
        self.0.set_note("user.taskward.trial", b"1")?;
        Ok("create, kill and attributes work".into())
    }

    fn bpf(&self) -> Result<String> {
        let pins = tempfile::tempdir()?;
        let installed = install_bpf(pins.path(), &self.0, &self.0, false, &[]);
        if mount::is_mount_point(pins.path())? {
            taskward_ebpf::uninstall(pins.path())?;
            mount::detach(pins.path())?;
        }
        installed?
            .shortfall()
            .map_or(Ok("every program loads, attaches and pins".into()), |shortfall| bail!(shortfall))
    }
}

impl Drop for TrialCgroup {
    fn drop(&mut self) {
        let _ = self.0.remove();
    }
}
