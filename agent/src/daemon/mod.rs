//! `taskward agent`: prepares the machine, restores the state, and serves until told to end.

mod kernel;
mod node;
mod runtime;
mod shutdown;
pub mod systemd;

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
pub use kernel::{Bpf, CREATED_MARK, install_bpf, shield_program};
pub use node::{ephemeral_overlap, ephemeral_ports};
pub use shutdown::Invocation;
use taskward_config::Config;
use taskward_supervisor::layout::Layout;
use taskward_sys::lock::{self, Holder, Lock};
use taskward_sys::{On, limits, mount};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::cluster::{self, Member, Membership};
use crate::drivers::docker::{self, Docker};
use crate::host::Host;
use crate::link::Starter;
use crate::lookups::Watches;
use crate::network::{Plugins, Turns};
use crate::reconciler::Reconciler;
use crate::services::{self};
use crate::store::{Contents, Origin, Store};
use crate::variables::Variables;
use crate::web::Api;
use crate::{api, artifacts, link};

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
) -> Result<()> {
    let own_pid =
        fs::read_link("/proc/self").is_ok_and(|pid| pid == Path::new(&std::process::id().to_string()));
    ensure!(own_pid, "/proc is not this pid namespace's; mount its own, as `unshare --mount-proc` does");
    limits::raise_open_files();

    cluster::takeover::check(&config, data_dir)?;
    let (layout, _lock) = claim(data_dir)?;
    let (store, contents) = Store::open(&layout)?;
    check_mode(&config, &contents)?;
    let membership = Membership::load(&config, paths, &layout)?;
    mount::ensure("tmpfs", &layout.runtime(), "mode=700,size=256m,nr_inodes=200k")?;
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
    let node = watch::Sender::new(Arc::new(node::describe(id, &config, &pool, total, plugins.as_ref().ok())));
    let capacity = total - node::reserved(&config.client);
    let disk = rustix::fs::statvfs(layout.allocs()).on("measure", layout.allocs())?;
    let disk_mb = disk.f_blocks.saturating_mul(disk.f_frsize) >> 20;
    let boot_id = procfs::sys::kernel::random::boot_id().context("read the boot id")?;
    let key = config.cluster().and_then(|cluster| Some(cluster.tls.as_ref()?.key_file.clone()));
    let state_dir = config.cluster().and_then(|cluster| cluster.state_dir.clone());
    let private_paths = paths
        .iter()
        .cloned()
        .chain([layout.root().to_owned()])
        .chain(key)
        .chain(state_dir)
        .chain(
            [&config.consul.endpoint]
                .into_iter()
                .chain(config.vault.as_ref().map(|vault| &vault.endpoint))
                .filter_map(|api| Some(api.identity.clone()?.1)),
        )
        .chain(config.docker.auth_config.clone())
        .collect();
    let (docker, network_turns) = (Docker::new(&config, &layout, &boot_id), Turns::default());
    for name in
        ["CONSUL_HTTP_ADDR", "CONSUL_HTTP_TOKEN"].into_iter().filter(|name| std::env::var_os(name).is_some())
    {
        tracing::warn!("{name} is not read; set `address` and `token` in the `consul` block");
    }
    artifacts::clear(&layout);
    let host = Arc::new(Host {
        consul: Api::consul(config.consul.endpoint.clone()),
        vault: config.vault.as_ref().map(|vault| Api::vault(vault.endpoint.clone())),
        variables: Variables::load(layout.variables())?,
        watches: Watches::default(),
        catalog: Default::default(),
        consul_verdicts: Default::default(),
        session: Default::default(),
        identities: Default::default(),
        config,
        starter,
        is_shutting_down: purpose == Purpose::ShutDown,
        layout,
        tree,
        controllers,
        cpus,
        bpf,
        boot_id,
        node,
        pool,
        total,
        capacity,
        disk_mb,
        private_paths,
        plugins,
        network_turns,
        docker,
    });

    let runtime = runtime::build()?;
    let result = runtime.block_on(async {
        reap_children()?;
        match purpose {
            Purpose::Serve => serve(Arc::clone(&host), store, contents, membership).await,
            Purpose::ShutDown => shutdown::run(Arc::clone(&host), store, contents).await,
        }
    });
    // Waiting for a stalled disk would gain nothing: ending at any instant is safe.
    runtime.shutdown_background();
    if purpose == Purpose::ShutDown {
        crate::teardown::withdraw(&host.layout, Some(&host.config), |warning| tracing::warn!("{warning}"));
    }
    for path in [host.layout.api_socket(), host.layout.agent_pid()] {
        let _ = fs::remove_file(path);
    }
    result
}

/// Work from the other mode would run on with nobody to answer for it.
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

/// Those are our supervisors and holders, the commands of `exec`, and every orphan if we are a namespace's pid 1.
fn reap_children() -> Result<()> {
    let mut children = signal(SignalKind::child())?;
    tokio::spawn(async move {
        while children.recv().await.is_some() {
            taskward_sys::children::reap_all();
        }
    });
    Ok(())
}

async fn serve(
    host: Arc<Host>,
    store: Store,
    contents: Contents,
    membership: Option<Membership>,
) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut restart = signal(SignalKind::user_defined2())?;
    // Nomad's signal to reload, which must not end us.
    let mut reload = signal(SignalKind::hangup())?;

    let listeners = api::Listeners::bind(&host).await?;
    let (mut reconciler, handle) =
        Reconciler::restore(Arc::clone(&host), store, contents, link::start(Arc::clone(&host)))?;
    let member = membership.map(|membership| Member::new(Arc::clone(&host), handle.clone(), membership));
    let work = async {
        tokio::spawn(docker::tend(Arc::clone(&host), handle.clone()));
        // Nobody is answered from the store alone: only the kernel knows what is alive.
        reconciler.catch_up().await?;
        listeners.serve(&host, handle.clone());
        tokio::spawn(systemd::keep_watchdog(handle));
        tracing::info!(data_dir = %host.layout.root().display(), "ready");
        // Only now is the catalog whole, and what is not in it fit to remove.
        tokio::spawn(services::consul::tend(Arc::clone(&host)));
        tokio::spawn(crate::supplies::revocation::tend(Arc::clone(&host)));
        if let Some(member) = &member {
            tokio::spawn(Arc::clone(member).run());
            tokio::spawn(services::nomad::tend(Arc::clone(&host)));
            tokio::spawn(cluster::neighbours::watch(Arc::clone(&host)));
        }
        reconciler.run().await
    };
    let reloads = async {
        while reload.recv().await.is_some() {
            match &member {
                Some(member) => member.reload().await,
                None => {
                    tracing::warn!("SIGHUP reloads nothing; restart the agent, which leaves tasks running")
                }
            }
        }
    };
    let end = async {
        // Whether a signal asks for a drain first.
        let mut next = async || {
            let drain = host.config.cluster().and_then(|cluster| cluster.drain.as_ref());
            tokio::select! {
                _ = terminate.recv() => drain.filter(|drain| drain.on_terminate),
                _ = interrupt.recv() => drain.filter(|drain| drain.on_interrupt),
                _ = restart.recv() => None,
            }
        };
        if let (Some(drain), Some(member)) = (next().await, &member) {
            tokio::select! {
                drained = member.drain(drain) => return drained,
                _ = next() => {}
            }
        }
        tracing::info!("ending; tasks go on running");
        Ok(())
    };
    tokio::select! {
        result = work => result,
        result = end => result,
        () = reloads => Ok(()),
    }
}
