//! runit, s6, supervisord and the floor, each set up to be as fast as it can be.
//!
//! A task is the probe itself, with no shell before it. Logs rotate as Nomad's do, in 10 files of 10 MiB.

use std::cell::RefCell;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use taskward_tests::{
    Endpoint, Node, Process, Running, Signal, installed, names, program, read, wait_until, write_executable,
};

use crate::contender::{Contender, Work, have};
use crate::probes::{self, Reports};
use crate::wire;

/// A scanner of service directories.
pub struct Scanner {
    running: Running,
    /// Makes it scan.
    go: Signal,
    node: Node,
    reports: Reports,
}

impl Scanner {
    /// It looks for new services only every 5 s, so it is started when they are submitted.
    pub fn runit(work: Work) -> Self {
        let svlogd = have(program("svlogd"));
        // A large buffer is faster under a flood, and would otherwise only cost memory.
        let buffer = if work.flood_mib > 0 { "-b 65536 " } else { "" };
        let (node, reports) = services(work, |service| {
            write_executable(
                service.join("log/run"),
                &format!("#!/bin/sh\nexec {} {buffer}files\n", svlogd.display()),
            );
            write_executable(service.join("log/files/config"), "s10485760\nn9\n");
        });
        // It would wait a second for a directory that has only just changed.
        File::open(node.path("services"))
            .and_then(|it| it.set_modified(std::time::UNIX_EPOCH))
            .expect("set a time");
        // Behind a shell, so that the move into the node's cgroup is not timed.
        let mut command = node.outsider("/bin/sh".as_ref());
        command.args(["-c", "kill -STOP $$; exec \"$0\" \"$1\""]).arg(have(program("runsvdir")));
        let running = node.spawn(command.arg(node.path("services")).envs(reports.variables.clone()));
        let status = format!("/proc/{}/status", running.process().pid);
        wait_until("the shell to stop", || read(&status).contains("(stopped)"));
        Self { running, go: Signal::SIGCONT, node, reports }
    }

    pub fn s6(work: Work) -> Self {
        let (execline, log) = (have(program("execlineb")), have(program("s6-log")));
        let (node, reports) = services(work, |service| {
            let script = format!("#!{} -P\n{} -b n9 s10485760 ./files\n", execline.display(), log.display());
            write_executable(service.join("log/run"), &script);
            write_executable(service.join("notification-fd"), "3\n");
        });
        fs::create_dir(node.path("scan")).expect("create a directory");
        let mut command = node.outsider(&have(program("s6-svscan")));
        let running =
            node.spawn(command.arg(node.path("scan")).envs(reports.variables.clone()).env(wire::NOTIFY, "1"));
        wait_until("s6 to start", || node.path("scan/.s6-svscan/control").exists());
        // Its first scan must find nothing. Once it has taken its signals, it sleeps only after that.
        let scanner = running.process();
        wait_until("s6 to rest", || {
            scanner.takes(Signal::SIGALRM) && scanner.status("State").starts_with('S')
        });
        (0..work.tasks).for_each(|index| {
            symlink(node.path(&format!("services/{index}")), node.path(&format!("scan/{index}")))
                .expect("link");
        });
        Self { running, go: Signal::SIGALRM, node, reports }
    }
}

/// A node with a service directory for each task.
fn services(work: Work, complete: impl Fn(&Path)) -> (Node, Reports) {
    let node = have(Node::new());
    for service in (0..work.tasks).map(|index| node.path(&format!("services/{index}"))) {
        fs::create_dir_all(service.join("log/files")).expect("create a directory");
        symlink(probes::program(), service.join("run")).expect("link to the probe");
        complete(&service);
    }
    let reports = Reports::new(&node, work.flood_mib);
    (node, reports)
}

impl Contender for Scanner {
    fn node(&self) -> &Node {
        &self.node
    }

    fn reports(&self) -> &Reports {
        &self.reports
    }

    fn submit(&self) {
        self.running.process().signal(self.go);
    }

    fn log_files(&self) -> Vec<PathBuf> {
        let directory = self.node.path("services/0/log/files");
        let files = names(&directory).into_iter().filter(|name| name.starts_with('@') || name == "current");
        files.map(|name| directory.join(name)).collect()
    }
}

pub struct Supervisord {
    _running: Running,
    node: Node,
    reports: Reports,
}

impl Supervisord {
    pub fn new(work: Work) -> Self {
        let node = have(Node::new());
        let reports = Reports::new(&node, work.flood_mib);
        let config = format!(
            "[supervisord]\nnodaemon=true\nuser=root\nlogfile=/dev/null\nlogfile_maxbytes=0\npidfile=%(here)s/pid\nminfds=4096\n\
             [unix_http_server]\nfile=%(here)s/rpc.sock\n\
             [rpcinterface:supervisor]\nsupervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface\n\
             [program:probe]\ncommand={}\nnumprocs={}\nprocess_name=%(process_num)d\nautostart=false\nautorestart=true\n\
             startsecs=0\nstdout_logfile=%(here)s/out-%(process_num)d\nstdout_logfile_maxbytes=10MB\n\
             stdout_logfile_backups=9\nstderr_logfile=%(here)s/err-%(process_num)d\n",
            probes::program().display(),
            work.tasks
        );
        write_executable(node.path("supervisord.conf"), &config);
        let mut command = node.outsider("/usr/bin/python3".as_ref());
        command.args(["-m", "supervisor.supervisord", "-c"]).arg(node.path("supervisord.conf"));
        command.env("PYTHONPATH", have(installed("TASKWARD_SUPERVISORD"))).envs(reports.variables.clone());
        let this = Self { _running: node.spawn(&mut command), node, reports };
        this.call("getState", "");
        this
    }

    fn call(&self, method: &str, parameters: &str) {
        let body = format!(
            "<methodCall><methodName>supervisor.{method}</methodName><params>{parameters}</params></methodCall>"
        );
        Endpoint::Socket(self.node.path("rpc.sock")).call("POST", "/RPC2", &body);
    }
}

impl Contender for Supervisord {
    fn node(&self) -> &Node {
        &self.node
    }

    fn reports(&self) -> &Reports {
        &self.reports
    }

    fn submit(&self) {
        self.call("startAllProcesses", "<param><value><boolean>0</boolean></value></param>");
    }

    fn log_files(&self) -> Vec<PathBuf> {
        let rotated = (1..10).rev().map(|age| self.node.path(&format!("out-0.{age}")));
        rotated.chain([self.node.path("out-0")]).filter(|file| file.exists()).collect()
    }
}

/// It restarts nothing.
pub struct Floor {
    children: RefCell<Vec<Child>>,
    node: Node,
    reports: Reports,
    tasks: usize,
}

impl Floor {
    pub fn new(work: Work) -> Self {
        let node = have(Node::new());
        Self {
            children: RefCell::default(),
            reports: Reports::new(&node, work.flood_mib),
            node,
            tasks: work.tasks,
        }
    }
}

impl Contender for Floor {
    fn node(&self) -> &Node {
        &self.node
    }

    fn reports(&self) -> &Reports {
        &self.reports
    }

    /// Not into the node's cgroup, since moving a process there would cost more than the spawn.
    fn submit(&self) {
        self.children.borrow_mut().extend((0..self.tasks).map(|index| {
            let log = File::create(self.node.path(&format!("out-{index}"))).expect("create a file");
            Command::new(probes::program())
                .envs(self.reports.variables.clone())
                .stdout(log)
                .spawn()
                .expect("spawn")
        }));
    }

    fn log_files(&self) -> Vec<PathBuf> {
        vec![self.node.path("out-0")]
    }

    fn tasks(&self) -> Vec<Process> {
        self.children.borrow().iter().filter_map(|child| Process::open(child.id())).collect()
    }
}

impl Drop for Floor {
    fn drop(&mut self) {
        self.children.get_mut().iter_mut().for_each(|child| _ = child.kill().and_then(|()| child.wait()));
    }
}
