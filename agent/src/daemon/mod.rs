//! `taskward agent`: prepares the machine, restores the state, and serves until told to end.

mod certificates;
pub mod checks;
mod facts;
mod kernel;
mod node;
mod reload;
mod runtime;
mod serve;
mod shutdown;
pub mod systemd;
pub mod teardown;

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use taskward_cluster::{Membership, takeover};
use taskward_config::Config;
use taskward_hooks::Hooks;
use taskward_hooks::network::Plugins;
use taskward_operations::Operations;
use taskward_reconciler::Executor;
use taskward_reconciler::store::{Contents, Origin, Store};
use taskward_runtime::crashes;
use taskward_runtime::driver::Drivers;
use taskward_runtime::host::{Host, NodeResources, Starter};
use taskward_runtime::report::Reporter;
use taskward_supervisor::layout::Layout;
use taskward_sys::lock::{self, Holder, Lock};
use taskward_sys::{On, limits, mount};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use self::certificates::Certificates;
pub use self::kernel::{install_bpf, shield_program};
pub use self::node::ephemeral_overlap;
pub use self::shutdown::Invocation;
use crate::MakeDrivers;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Serve,
    ShutDown,
}

/// `paths` are where the configuration came from.
pub fn run(
    config: Config,
    paths: &[PathBuf],
    data_dir: &Path,
    starter: Starter,
    purpose: Purpose,
    make_drivers: MakeDrivers,
) -> Result<()> {
    let own_pid =
        fs::read_link("/proc/self").is_ok_and(|pid| pid == Path::new(&std::process::id().to_string()));
    ensure!(own_pid, "/proc is not this pid namespace's; mount its own, as `unshare --mount-proc` does");
    limits::raise_open_files();

    takeover::check(&config, data_dir)?;
    let (layout, _lock) = claim(data_dir)?;
    let layout = place_allocs(layout, config.client.alloc_dir.as_deref())?;
    let (store, contents) = Store::open(&layout)?;
    check_mode(&config, &contents)?;
    let membership = Membership::load(&config, &layout)?;
    let certificates = Certificates::load(&config, paths)?;
    checks::host_volumes(&config)
        .into_iter()
        .filter_map(Result::err)
        .for_each(|error| tracing::warn!("{error:#}"));
    mount::ensure("tmpfs", &layout.runtime(), "mode=700,size=256m,nr_inodes=200k")?;
    mount::ensure("tmpfs", &layout.sockets(), "mode=711,size=64k,nr_inodes=64")?;
    let crashes = crashes::watch(&layout)?;
    Invocation::write(&layout, paths, starter)?;
    if starter == Starter::Systemd {
        systemd::clear_tasks_cgroup()?;
    }
    let tree = kernel::prepare_cgroups(&layout, &config.taskward)?;
    let controllers = kernel::prepare_controllers(&tree)?;
    let cpus = controllers.cpus(&tree);
    let bpf = kernel::prepare_bpf(&layout, &tree, &config.taskward)?;
    if starter == Starter::Systemd {
        systemd::publish(&layout)?;
    }
    let pool = node::pool(&config.client)?;
    let id =
        membership.as_ref().map_or_else(|| node::identity(&layout), |membership| Ok(membership.node_id()))?;
    let total = node::total(&config.client, &cpus);
    let plugins = Plugins::find(&config.client.bridge);
    let cpus = node::usable(&config.client, cpus, total)?;
    let capacity = total - node::reserved(&config.client, &cpus, total);
    let disk = rustix::fs::statvfs(layout.allocs()).on("measure", layout.allocs())?;
    let disk_mb =
        config.client.disk_total_mb.map_or(disk.f_blocks.saturating_mul(disk.f_frsize) >> 20, u64::from);
    let boot_id = procfs::sys::kernel::random::boot_id().context("read the boot id")?;
    let private_paths = private_paths(&config, paths, &layout);
    let resources = NodeResources { cpus, pool, total, capacity, disk_mb };
    let node = watch::Sender::new(Arc::new(facts::describe(
        id,
        &config,
        &layout,
        &resources,
        plugins.as_ref().ok(),
    )));
    let host = Arc::new(Host {
        reloadable: watch::Sender::new((&config).into()),
        config,
        starter,
        layout,
        tree,
        controllers,
        bpf,
        boot_id,
        node,
        volumes: watch::Sender::default(),
        resources,
        private_paths,
    });
    let (reporter, reports) = Reporter::channel();
    let drivers = Drivers::new(Arc::clone(&host), reporter.clone(), make_drivers(&host, &reporter));
    let hooks = Arc::new(Hooks::new(Arc::clone(&host), drivers.clone(), reporter, plugins)?);

    let runtime = runtime::build()?;
    let result = runtime.block_on(async {
        reap_children()?;
        let (parts, stored) = ((drivers.clone(), Arc::clone(&hooks), reports), (store, contents, crashes));
        let (executor, reconciler) =
            Executor::new(Arc::clone(&host), parts, stored, purpose == Purpose::ShutDown)?;
        let operations = Operations { host: Arc::clone(&host), reconciler, drivers, hooks };
        match purpose {
            Purpose::Serve => serve::run(executor, operations, membership, certificates).await,
            Purpose::ShutDown => shutdown::run(executor, operations).await,
        }
    });
    // Waiting for a stalled disk would gain nothing: ending at any instant is safe.
    runtime.shutdown_background();
    if purpose == Purpose::ShutDown {
        teardown::withdraw(&host.layout, Some(&host.config), |warning| tracing::warn!("{warning}"));
    }
    for path in [host.layout.sockets().join("api.sock"), host.layout.agent_pid()] {
        let _ = fs::remove_file(path);
    }
    result
}

/// Our data, configuration and keys, which must be hidden from every sandbox.
fn private_paths(config: &Config, config_paths: &[PathBuf], layout: &Layout) -> Vec<PathBuf> {
    let cluster = config.cluster();
    let endpoints =
        [&config.consul.endpoint].into_iter().chain(config.vault.as_ref().map(|vault| &vault.endpoint));
    let mut paths = config_paths.to_vec();
    paths.extend([layout.root().into(), layout.allocs()]);
    paths.extend(config.tls.as_ref().map(|tls| tls.key_file.clone()));
    paths.extend(cluster.and_then(|cluster| cluster.state_dir.clone()));
    paths.extend(endpoints.filter_map(|endpoint| Some(endpoint.identity.clone()?.1)));
    paths.extend(config.docker.auth_config.clone());
    paths
}

/// Refuses to switch between standalone and cluster mode while jobs run, since nothing would manage them afterwards.
fn check_mode(config: &Config, contents: &Contents) -> Result<()> {
    let latest: BTreeMap<_, _> = contents.jobs.iter().map(|job| (&job.key, job)).collect();
    for job in latest.values().filter(|job| !job.stopped && job.origin != Origin::StandIn) {
        let source = match (matches!(job.origin, Origin::Servers { .. }), config.cluster()) {
            (true, None) => "a cluster, and the configuration names no servers",
            (false, Some(_)) => "a standalone agent, and the configuration names servers",
            _ => continue,
        };
        bail!(
            "the data directory has the job {:?} from {source}; to end its jobs and switch, run `taskward teardown`",
            job.key.id.0
        );
    }
    Ok(())
}

/// Makes the data directory, and becomes its only agent.
fn claim(data_dir: &Path) -> Result<(Layout, Lock)> {
    // Tasks that are not root must be able to pass through to their own directories.
    let create =
        |path: &Path, mode| DirBuilder::new().recursive(true).mode(mode).create(path).on("create", path);
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    create(data_dir, 0o711)?;
    let layout = Layout::open(data_dir)?;
    ensure!(layout.root().to_str().is_some(), "the data directory's path must be UTF-8");
    if fs::metadata(layout.root()).is_ok_and(|meta| meta.uid() != 0 || meta.mode() & 0o022 != 0) {
        tracing::warn!(
            "{} can be changed by users other than root, who could use that to become root",
            layout.root().display()
        );
    }
    for (path, mode) in [
        (layout.records(), 0o700),
        (layout.runtime(), 0o700),
        (layout.pins(), 0o700),
        (layout.allocs(), 0o711),
        (layout.sockets(), 0o711),
    ] {
        create(&path, mode)?;
    }

    let Some(lock) = lock::acquire(&layout.agent_lock())? else {
        let which = match lock::holder(&layout.agent_lock())? {
            Holder::Process(pid) => format!(" (pid {pid})"),
            Holder::Nobody | Holder::Unseen => String::new(),
        };
        bail!(
            "another agent{which} is already running on {}; stop it, or use another --data-dir",
            layout.root().display()
        );
    };
    if let Err(error) =
        fs::write(layout.agent_pid(), format!("{}\n", std::process::id())).on("write", layout.agent_pid())
    {
        tracing::warn!("{error}");
    }
    Ok((layout, lock))
}

/// Makes `alloc` a link to `client.alloc_dir`, so that every process of ours finds it without the configuration.
fn place_allocs(layout: Layout, wanted: Option<&Path>) -> Result<Layout> {
    let Some(wanted) = wanted else { return Ok(layout) };
    DirBuilder::new().recursive(true).mode(0o711).create(wanted).on("create", wanted)?;
    let (wanted, current, link) =
        (wanted.canonicalize().on("find", wanted)?, layout.allocs(), layout.allocs_link());
    ensure!(wanted.to_str().is_some(), "the path of `alloc_dir` must be UTF-8");
    if wanted == current {
        return Ok(layout);
    }
    if fs::read_dir(&current).is_ok_and(|mut entries| entries.next().is_some()) {
        tracing::warn!(
            "keeping allocations in {}, which has some; `alloc_dir` applies at a start with none",
            current.display()
        );
        return Ok(layout);
    }
    // A supervisor learns the directory only when it starts.
    lock::kill_holder(&layout.supervisor_lock(), Duration::from_secs(10))?;
    let _ = if link.is_symlink() { fs::remove_file(&link) } else { fs::remove_dir(&link) };
    std::os::unix::fs::symlink(&wanted, &link).on("create", &link)?;
    Ok(Layout::open(layout.root())?)
}

/// Reaps our children: supervisors, holders, `exec` commands, and every orphan if we are a namespace's pid 1.
fn reap_children() -> Result<()> {
    let mut children = signal(SignalKind::child())?;
    tokio::spawn(async move {
        while children.recv().await.is_some() {
            taskward_sys::children::reap_all();
        }
    });
    Ok(())
}
