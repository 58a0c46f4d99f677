//! `taskward agent`: prepares the machine, restores the state, and serves until told to end.

mod kernel;
mod node;

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
pub use kernel::{Bpf, CREATED_MARK, install_bpf};
pub use node::ephemeral_overlap;
use taskward_config::{Config, Mode};
use taskward_model::environment::Node;
use taskward_model::job::Share;
use taskward_model::ports::Pool;
use taskward_supervisor::layout::Layout;
use taskward_sys::cgroup::Cgroup;
use taskward_sys::lock::{self, Holder, Lock};
use taskward_sys::{On, limits, mount};
use tokio::signal::unix::{SignalKind, signal};

use crate::reconciler::Reconciler;
use crate::store::{Contents, Store};
use crate::{api, link};

/// What is fixed for as long as the agent runs.
pub struct Host {
    pub config: Config,
    pub layout: Layout,
    pub tree: Cgroup,
    pub bpf: Bpf,
    pub boot_id: String,
    pub node: Node,
    pub pool: Pool,
    pub capacity: Share,
}

pub fn run(config: Config, data_dir: &Path) -> Result<()> {
    if let Mode::Cluster { because } = &config.mode {
        bail!("Taskward cannot join a Nomad cluster yet, and the configuration asks for one: {because}");
    }
    let own_pid =
        fs::read_link("/proc/self").is_ok_and(|pid| pid == Path::new(&std::process::id().to_string()));
    ensure!(own_pid, "/proc is not this pid namespace's; mount its own, as `unshare --mount-proc` does");
    limits::raise_open_files();

    let (layout, _lock) = claim(data_dir)?;
    let (store, contents) = Store::open(&layout)?;
    mount::ensure("tmpfs", &layout.runtime(), "mode=700,size=1m,nr_inodes=200k")?;
    let tree = kernel::prepare_cgroups(&layout, &config.taskward)?;
    let bpf = kernel::prepare_bpf(&layout, &tree, &config.taskward)?;
    let pool = node::pool(&config.client)?;
    let node = node::describe(&layout, &config, &pool)?;
    let capacity = node::capacity(&config.client);
    let boot_id = procfs::sys::kernel::random::boot_id().context("read the boot id")?;
    let host = Arc::new(Host { config, layout, tree, bpf, boot_id, node, pool, capacity });

    // One thread decides everything. The others only wait on disks, so they are never busy for long.
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(64).build()?;
    let result = runtime.block_on(serve(Arc::clone(&host), store, contents));
    // Waiting for a stalled disk would gain nothing: ending at any instant is safe.
    runtime.shutdown_background();
    for path in [host.layout.api_socket(), host.layout.agent_pid()] {
        let _ = fs::remove_file(path);
    }
    result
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

/// Replaces a small file so that a power cut leaves the old contents or the new.
fn write_record(path: &Path, text: &str) -> taskward_sys::Result<()> {
    let write = || {
        let partial = path.with_extension("new");
        let mut file =
            fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
        std::io::Write::write_all(&mut file, format!("{text}\n").as_bytes())?;
        file.sync_all()?;
        fs::rename(partial, path)?;
        path.parent().map_or(Ok(()), |parent| fs::File::open(parent)?.sync_all())
    };
    write().on("write", path)
}

async fn serve(host: Arc<Host>, store: Store, contents: Contents) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // Nomad's signal to reload, which must not end us.
    let mut reload = signal(SignalKind::hangup())?;
    tokio::spawn(async move {
        while reload.recv().await.is_some() {
            tracing::warn!("SIGHUP reloads nothing; restart the agent, which leaves tasks running");
        }
    });
    let mut children = signal(SignalKind::child())?;
    // Our supervisors, the commands of `exec`, and every orphan if we are a namespace's pid 1.
    tokio::spawn(async move {
        while children.recv().await.is_some() {
            taskward_sys::children::reap_all();
        }
    });

    let work = async {
        let listeners = api::Listeners::bind(&host).await?;
        let (mut reconciler, handle) =
            Reconciler::restore(Arc::clone(&host), store, contents, link::start(host.layout.clone()))?;
        // Nobody is answered from the store alone: only the kernel knows what is alive.
        reconciler.catch_up().await?;
        listeners.serve(&host, handle);
        tracing::info!(data_dir = %host.layout.root().display(), "ready");
        reconciler.run().await
    };
    tokio::select! {
        result = work => return result,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("ending; tasks go on running");
    Ok(())
}
