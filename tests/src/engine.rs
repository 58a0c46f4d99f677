//! A real Docker Engine, in a node's network namespace, with its own data and socket.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::node::excerpt;
use crate::{Missing, Node, Outcome, Process, Running, program, read, wait_until, write};

/// BusyBox, and the libraries that the test programs need. No registry has it.
pub const IMAGE: &str = "test/base:1";

/// It must be dropped before its node, which the borrow sees to.
pub struct Engine<'a> {
    node: &'a Node,
    daemon: RefCell<Option<Running>>,
}

impl Node {
    #[track_caller]
    pub(crate) fn docker(&self, args: &[&str]) -> Outcome {
        let mut command = self.outsider(&program("docker").expect("docker"));
        command
            .args(args)
            .env_clear()
            .env("DOCKER_HOST", self.docker_host())
            .env("DOCKER_CONFIG", self.path("docker"));
        self.spawn(&mut command).finish()
    }
}

impl<'a> Engine<'a> {
    /// One that has [`IMAGE`], and leaves containers running when it ends.
    pub fn start(node: &'a Node) -> Result<Self, Missing> {
        Self::start_with(node, json!({"live-restore": true}))
    }

    /// The same, with these settings of `daemon.json` instead.
    pub fn start_with(node: &'a Node, mut settings: Value) -> Result<Self, Missing> {
        ["dockerd", "docker", "busybox"].into_iter().try_for_each(|name| program(name).map(drop))?;
        let root = node.path("docker");
        let (name, hosts) = (node.name(), [node.docker_host()]);
        let own = json!({
            "hosts": hosts, "data-root": root.join("data"), "exec-root": root.join("run"), "pidfile": root.join("pid"),
            "containerd-namespace": name, "cgroup-parent": format!("/{name}/host/containers"),
            "exec-opts": ["native.cgroupdriver=cgroupfs"], "shutdown-timeout": 2,
        });
        for (key, value) in own.as_object().into_iter().flatten() {
            settings.as_object_mut().expect("an object").entry(key).or_insert(value.clone());
        }
        fs::create_dir_all(&root).expect("create a directory");
        write(root.join("daemon.json"), &settings.to_string());
        let engine = Self { node, daemon: RefCell::default() };
        engine.resume();
        engine.import(IMAGE, &[]);
        Ok(engine)
    }

    /// Starts the daemon, and waits until it answers.
    #[track_caller]
    pub fn resume(&self) {
        let mut command = Command::new(program("dockerd").expect("dockerd"));
        command.arg("--config-file").arg(self.node.path("docker/daemon.json"));
        command.env_clear().env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
        self.node.cgroup.child("host/engine").adopt(&mut command);
        self.daemon.replace(Some(self.node.spawn(&mut command)));
        wait_until("the Engine to answer", || {
            assert!(!self.daemon.borrow_mut().as_mut().expect("a daemon").has_ended(), "the Engine ended");
            self.node.path("docker.sock").exists() && self.try_docker(&["version"]).status.success()
        });
    }

    pub fn process(&self) -> Process {
        self.daemon.borrow().as_ref().expect("a daemon").process()
    }

    #[track_caller]
    pub fn end(&self, signal: Signal) {
        let pid_file = self.node.path("docker/run/containerd/containerd.pid");
        let containerd = read(&pid_file).trim().parse().ok().and_then(Process::open).expect("containerd");
        self.process().signal(signal);
        let _ = self.daemon.take().expect("a daemon").finish();
        // The next daemon would take a containerd that is not yet reaped for a live one.
        containerd.await_death();
        let _ = fs::remove_file(pid_file);
    }

    #[track_caller]
    pub fn try_docker(&self, args: &[&str]) -> Outcome {
        self.node.docker(args)
    }

    #[track_caller]
    pub fn docker(&self, args: &[&str]) -> String {
        self.try_docker(args).success()
    }

    /// Makes an image like [`IMAGE`], with these lines of a Dockerfile.
    #[track_caller]
    pub fn import(&self, name: &str, changes: &[&str]) {
        let archive = self.node.path("docker/root.tar");
        if !archive.exists() {
            pack(&self.node.path("docker/root"), &archive);
        }
        let archive = archive.to_string_lossy();
        let changes = changes.iter().flat_map(|change| ["--change", change]);
        self.docker(&["import"].into_iter().chain(changes).chain([&*archive, name]).collect::<Vec<_>>());
    }

    /// Makes an image that shares no layer with another.
    pub(crate) fn import_distinct(&self, name: &str) {
        let (root, archive) = (self.node.fresh_path("root"), self.node.fresh_path("tar"));
        fs::create_dir(&root).expect("create a directory");
        write(root.join("name"), &root.to_string_lossy());
        pack(&root, &archive);
        self.docker(&["import", &archive.to_string_lossy(), name]);
    }

    /// The names of all containers, running or not.
    #[track_caller]
    pub fn containers(&self) -> Vec<String> {
        self.lines(&["ps", "--all", "--format", "{{.Names}}"])
    }

    #[track_caller]
    pub fn images(&self) -> Vec<String> {
        self.lines(&["images", "--format", "{{.Repository}}:{{.Tag}}"])
    }

    #[track_caller]
    fn lines(&self, args: &[&str]) -> Vec<String> {
        let mut lines: Vec<String> = self.docker(args).lines().map(str::to_owned).collect();
        lines.sort();
        lines
    }

    /// The container of the job's task `main`.
    #[track_caller]
    pub fn inspect(&self, job: &str) -> Value {
        let text = self.docker(&["inspect", &format!("main-{}", self.node.alloc(job).id)]);
        serde_json::from_str::<Value>(&text).expect("JSON")[0].take()
    }
}

pub(crate) fn pack(root: &Path, archive: &Path) {
    let output = |command: &mut Command| {
        let output = command.output().expect("run a program");
        assert!(output.status.success(), "{command:?}: {output:?}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    };
    let place = |path: &str| {
        let path = root.join(path.trim_start_matches('/'));
        fs::create_dir_all(path.parent().expect("a parent")).expect("create a directory");
        path
    };
    let busybox = program("busybox").expect("busybox");
    fs::copy(&busybox, place("bin/busybox")).expect("copy BusyBox");
    for applet in output(Command::new(&busybox).arg("--list")).lines().filter(|&name| name != "busybox") {
        std::os::unix::fs::symlink("busybox", place(&format!("bin/{applet}"))).expect("link an applet");
    }
    // What this process has mapped, the workload needs too.
    let maps = read("/proc/self/maps");
    let libraries: BTreeSet<PathBuf> = maps
        .lines()
        .filter_map(|line| line.split_whitespace().nth(5))
        .filter(|path| path.contains(".so"))
        .map(PathBuf::from)
        .collect();
    for library in libraries {
        let name = library.file_name().expect("a name").to_string_lossy().into_owned();
        for directory in ["lib", "lib64"] {
            fs::copy(&library, place(&format!("{directory}/{name}"))).expect("copy a library");
        }
    }
    write(place("etc/passwd"), "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n");
    write(place("etc/group"), "root:x:0:\nnogroup:x:65534:\n");
    output(Command::new("tar").arg("-cf").arg(archive).arg("-C").arg(root).arg("."));
}

impl Drop for Engine<'_> {
    fn drop(&mut self) {
        let Some(mut daemon) = self.daemon.take() else { return };
        let signal =
            |daemon: &mut Running, signal| (!daemon.has_ended()).then(|| daemon.process().signal(signal));
        signal(&mut daemon, Signal::SIGCONT);
        if std::thread::panicking() {
            let log = read(&daemon.stderr);
            let complaints: Vec<_> = log.lines().filter(|line| !line.contains("level=info")).collect();
            eprintln!("--- Engine log ---\n{}", excerpt(&complaints.join("\n")));
        }
        // While the Engine lives, so that its shims end and take their sockets in /run with them.
        self.node.tear_down();
        signal(&mut daemon, Signal::SIGTERM);
        daemon.finish_within(crate::wait::DEADLINE);
    }
}
