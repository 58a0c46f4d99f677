//! One test's world, and the processes in it.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{PoisonError, RwLock};
use std::time::Duration;

use nix::mount::{MntFlags, umount2};
use nix::sys::signal::Signal;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::namespace::{PidNamespace, isolate_network};
use crate::wait::DEADLINE;
use crate::{Cgroup, Missing, Outcome, Process, Puppet, Running, read, wait_for, wait_until, write};

/// Held alone by a test that loads the machine, which would make the others miss their time limits.
static MACHINE: RwLock<()> = RwLock::new(());

/// The cgroups beneath its own are `runs`, `host/taskward`, `host/strangers`, `host/engine` and `unwatched`. So the
/// agent is inside the cgroup that it watches, as on a real host.
///
/// It belongs to the thread that made it, which is in its network namespace. A test has one, and
/// perhaps neighbours of it.
pub struct Node {
    root: PathBuf,
    pub(crate) cgroup: Cgroup,
    agent: RefCell<Option<Running>>,
    agent_logs: RefCell<Vec<PathBuf>>,
    strangers: RefCell<Vec<Running>>,
    pid_namespace: Option<PidNamespace>,
    serial: Cell<u32>,
    _turn: Box<dyn Any>,
}

impl Node {
    /// A node with no agent yet.
    pub fn new() -> Result<Self, Missing> {
        Self::create(Box::new(MACHINE.read().unwrap_or_else(PoisonError::into_inner)))
    }

    /// The same, while no other test runs.
    pub fn alone() -> Result<Self, Missing> {
        Self::create(Box::new(MACHINE.write().unwrap_or_else(PoisonError::into_inner)))
    }

    /// A node whose agent is ready, with this added to its configuration.
    pub fn start(config: &str) -> Result<Self, Missing> {
        let node = Self::new()?;
        node.configure(config);
        node.start_agent();
        Ok(node)
    }

    /// The same, for a test of what only BPF can do.
    pub fn start_with_bpf(config: &str) -> Result<Self, Missing> {
        let node = Self::start(config)?;
        node.bpf()?;
        Ok(node)
    }

    fn create(turn: Box<dyn Any>) -> Result<Self, Missing> {
        if !rustix::process::geteuid().is_root() {
            return Err(Missing("root"));
        }
        isolate_network()?;
        Self::populate(turn)
    }

    /// Another node in the same network namespace, with no agent yet.
    pub fn neighbour(&self) -> Result<Self, Missing> {
        Self::populate(Box::new(()))
    }

    fn populate(turn: Box<dyn Any>) -> Result<Self, Missing> {
        let cgroups = Cgroup::root()?;
        // Not TMPDIR: sockets need a short path, and tasks that run as nobody a reachable one.
        let root = tempfile::Builder::new().prefix("taskward-test-").tempdir_in("/tmp");
        let root = root.expect("create a directory in /tmp").keep();
        let name = root.file_name().expect("a name").to_string_lossy().into_owned();
        let node = Self {
            root,
            cgroup: cgroups.child(&name),
            agent: RefCell::default(),
            agent_logs: RefCell::default(),
            strangers: RefCell::default(),
            pid_namespace: None,
            serial: Cell::default(),
            _turn: turn,
        };

        for child in ["runs", "host/taskward", "host/strangers", "host/engine", "unwatched"] {
            node.cgroup.child(child).create();
        }
        for directory in [node.root.clone(), node.data_dir(), node.path("config"), node.path("tmp")] {
            fs::create_dir_all(&directory).expect("create a directory");
            fs::set_permissions(&directory, Permissions::from_mode(0o755)).expect("set a mode");
        }
        fs::create_dir(node.path("shared")).expect("create a directory");
        fs::set_permissions(node.path("shared"), Permissions::from_mode(0o777)).expect("set a mode");
        // The link gives strangers a process name that tells them from tasks.
        symlink(crate::workload(), node.path("stranger")).expect("link to the workload");
        let cgroups =
            format!("taskward {{\ncgroup_parent = \"{name}/runs\"\nhost_cgroup = \"{name}/host\"\n}}");
        // Otherwise a test would lose its directories on a machine whose disk is nearly full.
        let no_collection = "client {\ngc_max_allocs = 1000000\ngc_disk_usage_threshold = 100\n\
                             gc_inode_usage_threshold = 100\n}";
        let (shared, programs) = (node.path("shared"), crate::workload().with_file_name(""));
        let volumes = format!(
            "client {{\nhost_volume \"shared\" {{ path = {shared:?} }}\nhost_volume \"programs\" {{ path = {programs:?} }}\n}}"
        );
        write(node.path("config/base.hcl"), &format!("{cgroups}\n{no_collection}\n{volumes}\n"));
        Ok(node)
    }

    /// Any other program, which ends with the node.
    pub fn outsider(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        self.cgroup.child("unwatched").adopt(&mut command);
        command
    }

    /// Replaces the test's part of the configuration, for the next agent.
    pub fn configure(&self, config: &str) {
        write(self.path("config/test.hcl"), config);
    }

    /// From now on every Taskward process starts in a new pid namespace.
    pub fn enter_pid_namespace(&mut self) -> Result<(), Missing> {
        let mut init = Command::new(crate::workload());
        self.cgroup.child("unwatched").adopt(init.arg("hold"));
        self.pid_namespace = Some(PidNamespace::new(init)?);
        Ok(())
    }

    /// A path in the test's own directory, outside the data directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub(crate) fn fresh_path(&self, extension: &str) -> PathBuf {
        self.serial.set(self.serial.get() + 1);
        self.path(&format!("{}.{extension}", self.serial.get()))
    }

    /// That of its directory, and of its cgroup.
    pub fn name(&self) -> String {
        self.root.file_name().expect("a name").to_string_lossy().into_owned()
    }

    pub(crate) fn docker_host(&self) -> String {
        format!("unix://{}", self.path("docker.sock").display())
    }

    pub fn data_dir(&self) -> PathBuf {
        self.path("data")
    }

    pub fn api_socket(&self) -> PathBuf {
        let socket = self.data_dir().join("api.sock");
        match &self.pid_namespace {
            // The socket is on a tmpfs, which only the agent's mount namespace has.
            Some(namespace) => format!("/proc/{}/root{}", namespace.init.id(), socket.display()).into(),
            None => socket,
        }
    }

    pub fn tasks_cgroup(&self) -> Cgroup {
        self.cgroup.child("runs")
    }

    /// Every Taskward process, and every task.
    pub fn pids(&self) -> Vec<u32> {
        [self.cgroup.child("host/taskward").pids(), self.tasks_cgroup().pids()].concat()
    }

    /// Those, and all else that the test has started.
    pub fn all_pids(&self) -> Vec<u32> {
        self.cgroup.pids()
    }

    /// A program that the hooks watch as one of the host's.
    pub fn watched(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        self.cgroup.child("host/strangers").adopt(&mut command);
        command
    }

    /// A `taskward` command that has not been told the data directory.
    pub fn bare_command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(crate::taskward());
        command.args(args).env_remove("TASKWARD_DATA_DIR").env("TMPDIR", self.path("tmp"));
        // Never the machine's own Engine.
        command.env("DOCKER_HOST", self.docker_host());
        if matches!(args, ["agent" | "dev", ..]) {
            command.arg("--config").arg(self.path("config"));
            self.cgroup.child("host/taskward").adopt(&mut command);
        } else {
            self.cgroup.child("unwatched").adopt(&mut command);
        }
        command
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.bare_command(args);
        command.arg("--data-dir").arg(self.data_dir());
        command
    }

    pub fn spawn(&self, command: &mut Command) -> Running {
        let description = format!("{:?}", command.get_args().collect::<Vec<_>>());
        let (stdout, stderr) = (self.fresh_path("out"), self.fresh_path("err"));
        let create = |path| File::create(path).expect("create a file for output");
        command.stdin(Stdio::null()).stdout(create(&stdout)).stderr(create(&stderr));
        let child = match &self.pid_namespace {
            Some(namespace) => namespace.spawn(command),
            None => command.spawn(),
        };
        let child = child.unwrap_or_else(|error| panic!("start {command:?}: {error}"));
        Running { child, description, stdout, stderr }
    }

    /// Runs a `taskward` command to its end.
    #[track_caller]
    pub fn cli(&self, args: &[&str]) -> Outcome {
        self.spawn(&mut self.command(args)).finish()
    }

    #[track_caller]
    pub fn start_agent(&self) {
        self.spawn_agent(&mut self.command(&["agent"]));
        self.await_agent();
    }

    /// Starts an agent under a resource limit.
    #[track_caller]
    pub fn start_agent_with_limit(&self, resource: Resource, most: u64) {
        self.spawn_agent(limited(&mut self.command(&["agent"]), resource, most));
        self.await_agent();
    }

    pub fn spawn_agent(&self, command: &mut Command) {
        let agent = self.spawn(command);
        self.agent_logs.borrow_mut().push(agent.stderr.clone());
        assert!(self.agent.replace(Some(agent)).is_none(), "an agent was still running");
    }

    #[track_caller]
    pub fn await_agent(&self) {
        wait_until("the agent to answer", || {
            assert!(!self.agent.borrow_mut().as_mut().expect("an agent").has_ended(), "the agent ended");
            match crate::is_guest() {
                true => self.shortcut::<serde_json::Value>("/v1/jobs").is_some(),
                false => self.cli(&["status", "--json"]).status.success(),
            }
        });
    }

    pub fn agent(&self) -> Process {
        self.agent.borrow().as_ref().expect("an agent").process()
    }

    /// What every agent so far has logged.
    pub fn agent_log(&self) -> String {
        self.agent_logs.borrow().iter().map(read).collect::<Vec<_>>().join("--- next agent ---\n")
    }

    /// The live process that `supervisor.pid` names. Only the test's own are considered.
    #[track_caller]
    pub fn supervisor(&self) -> Process {
        wait_for("a supervisor", || {
            let named: u32 = read(self.data_dir().join("supervisor.pid")).trim().parse().ok()?;
            self.pids().into_iter().filter_map(Process::open).find(|process| {
                let pid = if self.pid_namespace.is_some() { process.inner_pid() } else { Some(process.pid) };
                pid == Some(named) && process.is_alive()
            })
        })
    }

    #[track_caller]
    pub fn holder(&self) -> Process {
        let is_holder = |pid: &u32| read(format!("/proc/{pid}/cmdline")).split('\0').nth(1) == Some("holder");
        wait_for("a holder", || {
            self.pids().into_iter().filter(is_holder).filter_map(Process::open).find(Process::is_alive)
        })
    }

    #[track_caller]
    pub fn end_agent(&self, signal: Signal) -> Outcome {
        self.agent().signal(signal);
        self.await_agents_end()
    }

    /// Waits for an agent that has been told to end.
    #[track_caller]
    pub fn await_agents_end(&self) -> Outcome {
        self.agent.take().expect("an agent").finish()
    }

    /// SIGKILLs the agent and then the supervisor, which the agent would otherwise replace.
    #[track_caller]
    pub fn kill_both(&self) {
        let supervisor = self.supervisor();
        let _ = self.end_agent(Signal::SIGKILL);
        supervisor.kill();
    }

    /// The puppet of this name, which something else must start.
    pub fn puppet(&self, name: &str) -> Puppet {
        Puppet { socket: self.path(&format!("shared/{name}.sock")) }
    }

    /// A host process named `stranger`, under `host_cgroup`.
    pub fn stranger(&self) -> Puppet {
        self.stranger_in("host/strangers")
    }

    /// One that no hook sees.
    pub fn unwatched_stranger(&self) -> Puppet {
        self.stranger_in("unwatched")
    }

    /// One that has this pid in the node's pid namespace, where nothing else may be forking.
    pub fn stranger_with_pid(&self, pid: u32) -> Result<Puppet, Missing> {
        const LAST_PID: &str = "/proc/sys/kernel/ns_last_pid";
        // The file belongs to the writer's namespace, which must not be the machine's.
        assert!(self.pid_namespace.is_some(), "the node has no pid namespace");
        if !Path::new(LAST_PID).exists() {
            return Err(Missing(LAST_PID));
        }
        let puppet = Puppet { socket: self.fresh_path("sock") };
        let mut command = Command::new("/bin/sh");
        command.arg("-c").arg(format!("echo {} > {LAST_PID}; \"$0\" \"$1\" & wait", pid - 1));
        self.cgroup.child("host/strangers").adopt(command.arg(self.path("stranger")).arg(puppet.obey()));
        let running = self.spawn(&mut command);
        self.strangers.borrow_mut().push(running);
        assert_eq!(puppet.process().inner_pid(), Some(pid));
        Ok(puppet)
    }

    fn stranger_in(&self, cgroup: &str) -> Puppet {
        let puppet = Puppet { socket: self.fresh_path("sock") };
        let mut command = Command::new(self.path("stranger"));
        self.cgroup.child(cgroup).adopt(command.arg(puppet.obey()));
        let running = self.spawn(&mut command);
        self.strangers.borrow_mut().push(running);
        puppet
    }

    /// Runs a command without failing if it hangs, since a second panic would skip the clean-up.
    fn last_words(&self, args: &[&str], limit: Duration) -> String {
        let outcome = self.spawn(&mut self.command(args)).finish_within(limit);
        outcome.map_or_else(|| "no answer".into(), |outcome| outcome.text())
    }

    /// Ends all of Taskward's, after saying how it stood if the test has failed.
    pub(crate) fn tear_down(&self) {
        // A node that failed before its first command may have no binary to run.
        if self.serial.get() > 0 {
            if std::thread::panicking() {
                eprintln!("--- agent log ---\n{}", excerpt(&self.agent_log()));
                for report in ["status", "ports"] {
                    let text = self.last_words(&[report, "--json"], Duration::from_secs(5));
                    eprintln!("--- {report} ---\n{}", excerpt(&text));
                }
            }
            self.agent.take();
            self.strangers.take();
            self.last_words(&["teardown"], DEADLINE);
            self.serial.take();
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let failed = std::thread::panicking();
        self.tear_down();
        let destroyed = self.cgroup.destroy();
        if let Some(mut namespace) = self.pid_namespace.take() {
            let _ = namespace.init.wait();
        }
        for mount in mounts_under(&self.root).iter().rev() {
            let _ = umount2(mount, MntFlags::MNT_DETACH);
        }
        let removed = fs::remove_dir_all(&self.root);
        assert!(
            failed || (destroyed && removed.is_ok()),
            "{:?} or its cgroup remains: {removed:?}",
            self.root
        );
    }
}

pub fn limited(command: &mut Command, resource: Resource, most: u64) -> &mut Command {
    let limit = Rlimit { current: Some(most), maximum: Some(most) };
    // SAFETY: between fork and exec this makes one system call.
    unsafe { command.pre_exec(move || Ok(setrlimit(resource, limit)?)) }
}

/// The mount points at or beneath a path, oldest first.
pub fn mounts_under(root: &Path) -> Vec<PathBuf> {
    let mounts = read("/proc/self/mounts");
    let points = mounts.lines().filter_map(|line| line.split(' ').nth(1)).map(PathBuf::from);
    points.filter(|point| point.starts_with(root)).collect()
}

/// The end of a text that a thousand allocations may have filled.
pub(crate) fn excerpt(text: &str) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(40_000))..]
}
