//! What the agent and the supervisor do differently in the packaged units.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use taskward_reconciler::{Command, Handle};
use taskward_supervisor::layout::Layout;
use taskward_sys::notify::Notifier;
use taskward_sys::{On, cgroup, lock, mount};

/// The delegated unit, in whose cgroup tasks live.
pub const TASKS_CGROUP: &str = "system.slice/taskward-tasks.service";
/// A symlink to the data directory that the agent's unit has prepared during this boot. With it, the supervisor and the
/// command line need no configuration.
pub const DATA_LINK: &str = "/run/taskward/data";

/// Moves the unit's own process, which only keeps the cgroup alive, into a child cgroup. The kernel enables no
/// controller for children while a process is directly in the parent.
pub fn clear_tasks_cgroup() -> Result<()> {
    let unit = cgroup::root()?.child(TASKS_CGROUP);
    ensure!(
        unit.exists(),
        "taskward-tasks.service is not running; start the agent with `systemctl start taskward`"
    );
    let holder = unit.child("holder");
    holder.ensure()?;
    Ok(unit.read("cgroup.procs").lines().flat_map(str::parse).try_for_each(|pid| holder.add(pid))?)
}

pub fn publish(layout: &Layout) -> Result<()> {
    let link = Path::new(DATA_LINK);
    let earlier = Layout::open(link).ok().filter(|earlier| earlier.root() != layout.root());
    let new = link.with_extension("new");
    let _ = std::fs::remove_file(&new);
    std::fs::create_dir_all(link.with_file_name(""))
        .and_then(|()| std::os::unix::fs::symlink(layout.root(), &new))
        .and_then(|()| std::fs::rename(&new, link))
        .on("create", link)?;
    if let Some(earlier) = earlier {
        let path = earlier.root().display();
        tracing::warn!(
            "the data directory was {path}; to end what runs there: taskward teardown --data-dir {path}"
        );
        for lock in [earlier.supervisor_lock(), earlier.holder_lock()] {
            lock::kill_holder(&lock, Duration::from_secs(10))?;
        }
    }
    Ok(())
}

/// Waits for the agent's unit to prepare the data directory. The supervisor's and the holder's units start before it,
/// so they must report ready meanwhile.
pub fn await_prepared() -> Layout {
    let prepared = || -> Result<Layout> {
        let layout = Layout::open(DATA_LINK.as_ref())?;
        let tree = layout.cgroup_tree()?.context("no tree")?;
        ensure!(tree.exists() && mount::is_mount_point(&layout.runtime())?);
        Ok(layout)
    };
    let (notifier, mut pause) = (Notifier::from_environment(), Duration::from_millis(5));
    loop {
        if let Ok(layout) = prepared() {
            return layout;
        }
        notifier.iter().for_each(Notifier::alive);
        std::thread::sleep(pause);
        pause = (pause * 9 / 8).min(Duration::from_millis(500));
    }
}

/// Stops the units before a teardown, since systemd would otherwise restart what we kill.
pub fn stop_units(layout: &Layout) -> Result<()> {
    if std::fs::read_link(DATA_LINK).is_ok_and(|path| path == layout.root()) {
        let mut stop = std::process::Command::new("systemctl");
        let status = stop
            .args(["stop", "taskward.service", "taskward-supervisor.service", "taskward-holder.service"])
            .status();
        ensure!(status.context("run systemctl")?.success(), "the units could not be stopped");
    }
    Ok(())
}

/// Notifies systemd's watchdog for as long as the reconciler answers.
pub async fn keep_watchdog(reconciler: Handle) {
    let Some(notifier) = Notifier::from_environment() else { return };
    while reconciler.send(Command::Ping).await.is_ok() {
        notifier.alive();
        let Some(interval) = notifier.interval() else { return };
        tokio::time::sleep(interval).await;
    }
}
