//! Giving a node jobs, and asking it what happened.

use std::fmt::Display;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use serde::de::DeserializeOwned;

use crate::wait::{DEADLINE, poll};
use crate::{
    Alloc, Event, Job, Lease, Missing, Node, Outcome, Ports, Puppet, Task, scaled_timeout, wait_for,
    wait_until, write,
};

impl Node {
    /// Writes a job file, and returns its path.
    pub fn job_file(&self, job: impl Display) -> String {
        let path = self.fresh_path("nomad.hcl");
        write(&path, &job.to_string());
        path.to_string_lossy().into_owned()
    }

    #[track_caller]
    pub fn submit(&self, job: impl Display) {
        self.cli(&["run", "--detach", &self.job_file(job)]).success();
    }

    /// A task that becomes the puppet of this name.
    pub fn puppet_task(&self, name: &str) -> Task {
        Task::workload(&[&self.puppet(name).obey()])
    }

    /// A puppet that leaves its stop signal, SIGTERM, pending, so that the test decides when it ends.
    pub fn lingering_task(&self, name: &str) -> Task {
        Task::workload(&["block SIGTERM", &self.puppet(name).obey()])
            .with("kill_signal = \"SIGTERM\"\nkill_timeout = \"30s\"")
    }

    /// Submits a service with these static ports, which binds nothing until it is told to.
    #[track_caller]
    pub fn submit_service(&self, name: &str, ports: &[u16]) -> Puppet {
        self.submit(Job::service(name, self.puppet_task(name)).ports(ports));
        self.puppet(name)
    }

    /// The same, and waits until it runs.
    #[track_caller]
    pub fn service(&self, name: &str, ports: &[u16]) -> Puppet {
        let puppet = self.submit_service(name, ports);
        self.await_status(name, "running");
        puppet.process();
        puppet
    }

    /// A workload step that adds a line to a file of the test's.
    pub fn append_step(&self, file: &str, line: &str) -> String {
        format!("append {} {line}", self.path(file).display())
    }

    /// What a command would print, in a guest, where emulation makes each start of the CLI take a second.
    pub(crate) fn shortcut<T: DeserializeOwned>(&self, route: &str) -> Option<T> {
        crate::is_guest().then_some(())?;
        let body = crate::Endpoint::Socket(self.api_socket()).try_call("GET", route, "").ok()?;
        Some(serde_json::from_str(&body).expect("JSON"))
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        wait_until(&format!("the agent to log {text:?}"), || self.agent_log().contains(text));
    }

    /// What a command that must succeed prints.
    #[track_caller]
    pub fn json<T: DeserializeOwned>(&self, args: &[&str]) -> T {
        let text = self.cli(args).success();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{args:?}: {error} in:\n{text}"))
    }

    #[track_caller]
    pub fn all_allocs(&self) -> Vec<Alloc> {
        self.shortcut("/v1/allocations").unwrap_or_else(|| self.json(&["status", "--json"]))
    }

    #[track_caller]
    pub fn allocs(&self, job: &str) -> Vec<Alloc> {
        self.shortcut(&format!("/v1/job/{job}/allocations"))
            .unwrap_or_else(|| self.json(&["status", job, "--json"]))
    }

    /// The allocation of a job that has one in each version, of the latest.
    #[track_caller]
    pub fn alloc(&self, job: &str) -> Alloc {
        self.await_alloc(job, "exist", |_| true)
    }

    #[track_caller]
    pub fn await_alloc(&self, job: &str, what: &str, check: impl Fn(&Alloc) -> bool) -> Alloc {
        wait_for(&format!("{job} to {what}"), || {
            self.allocs(job).into_iter().max_by_key(|alloc| alloc.job_version).filter(&check)
        })
    }

    #[track_caller]
    pub fn await_status(&self, job: &str, status: &str) -> Alloc {
        let what = format!("be {status}");
        let alloc = self.await_alloc(job, &what, |alloc| alloc.client_status == status || alloc.has_ended());
        assert_eq!(alloc.client_status, status, "{alloc:#?}");
        alloc
    }

    /// Waits until just so many of a job's allocations have the status, and returns them by name.
    #[track_caller]
    pub fn await_count(&self, job: &str, count: usize, status: &str) -> Vec<Alloc> {
        wait_for(&format!("{count} of {job} to be {status}"), || {
            let mut allocs = self.allocs(job);
            allocs.retain(|alloc| alloc.client_status == status);
            allocs.sort_by(|a, b| a.name.cmp(&b.name));
            (allocs.len() == count).then_some(allocs)
        })
    }

    /// Waits until the job's latest allocation has an event of this type.
    #[track_caller]
    pub fn await_event(&self, job: &str, kind: &str) -> Event {
        let alloc = self.await_alloc(job, &format!("have a {kind} event"), |it| !it.events(kind).is_empty());
        alloc.events(kind)[0].clone()
    }

    /// Waits until the only run of a job has ended, and returns its `Terminated` event.
    #[track_caller]
    pub fn await_end(&self, job: &str) -> Event {
        self.await_alloc(job, "end", Alloc::has_ended).main().only("Terminated").clone()
    }

    /// Waits for a `Port Collision` event of this kind on this port.
    #[track_caller]
    pub fn collision(&self, job: &str, kind: &str, port: u16) -> Event {
        wait_for(&format!("a `{kind}` collision of {job} on port {port}"), || {
            let wanted =
                |event: &&Event| event.detail("kind") == kind && event.detail("port") == port.to_string();
            self.alloc(job).events("Port Collision").into_iter().find(wanted).cloned()
        })
    }

    #[track_caller]
    pub fn ports(&self) -> Ports {
        self.shortcut("/v1/taskward/ports").unwrap_or_else(|| self.json(&["ports", "--json"]))
    }

    #[track_caller]
    pub fn await_lease(&self, port: u16, state: &str) -> Lease {
        wait_for(&format!("the lease of {port} to be {state}"), || {
            self.ports().leases.into_iter().find(|lease| lease.port == port && lease.state == state)
        })
    }

    #[track_caller]
    pub fn why(&self, target: &str) -> String {
        self.cli(&["why", target]).success()
    }

    /// Waits until `why` says all of these, in any case.
    #[track_caller]
    pub fn await_why(&self, target: &str, parts: &[&str]) {
        let mut text = String::new();
        let said = poll(DEADLINE, || {
            text = self.why(target).to_lowercase();
            parts.iter().all(|part| text.contains(&part.to_lowercase())).then_some(())
        });
        assert!(said.is_some(), "`why {target}` never said {parts:?}:\n{text}");
    }

    /// Runs a batch job to its end. What the agent was going to do at once, it has done by then.
    #[track_caller]
    pub fn run_short_job(&self, name: &str) -> Alloc {
        self.submit(Job::batch(name, Task::workload(&["exit 0"])));
        self.await_status(name, "complete")
    }

    /// Runs a batch job that must succeed, and returns what its task `main` printed.
    #[track_caller]
    pub fn output_of(&self, job: Job) -> String {
        let (name, has_containers) = (job.name().to_owned(), job.to_string().contains("driver = \"docker\""));
        self.submit(job);
        let alloc = self.await_alloc(&name, "end", Alloc::has_ended);
        // A slow Engine's output comes after the end, and before the container's removal.
        wait_until("its containers to go", || {
            !has_containers || !self.docker(&["ps", "--all"]).success().contains(&alloc.id)
        });
        assert_eq!(
            alloc.client_status,
            "complete",
            "{}\n{alloc:#?}",
            self.cli(&["logs", &name, "main", "--stderr"]).text()
        );
        self.cli(&["logs", &name, "main"]).success()
    }

    /// Runs `taskward exec` to its end.
    #[track_caller]
    pub fn exec(&self, args: &[&str]) -> Outcome {
        self.spawn(&mut self.exec_command(args)).finish()
    }

    /// The data directory goes in the environment, since all after the command's name is the command's.
    pub fn exec_command(&self, args: &[&str]) -> Command {
        let mut command = self.bare_command(&["exec"]);
        command.args(args).env("TASKWARD_DATA_DIR", self.data_dir());
        command
    }

    /// What `stats` says of the job's task `main`.
    #[track_caller]
    pub fn usage(&self, job: &str) -> serde_json::Value {
        self.json::<serde_json::Value>(&["stats", job, "--json"])[self.alloc(job).id]["Tasks"]["main"]["ResourceUsage"].take()
    }

    /// What `run` says as it refuses a job.
    #[track_caller]
    pub fn refusal(&self, job: impl Display) -> String {
        self.cli(&["run", "--detach", &self.job_file(job)]).failure()
    }

    /// Waits until a job's standard output is exactly this.
    #[track_caller]
    pub fn await_output(&self, job: &str, expected: &str) {
        let output = wait_for(&format!("{job} to print {} bytes", expected.len()), || {
            let output = self.cli(&["logs", job]).stdout;
            (output.len() >= expected.len() || !expected.starts_with(&output)).then_some(output)
        });
        assert_eq!(output, expected);
    }

    pub fn alloc_dir(&self, alloc: &Alloc) -> PathBuf {
        self.data_dir().join("alloc").join(&alloc.id)
    }

    /// The status and body of a request to the agent's TCP port, in the test's own namespace.
    #[track_caller]
    pub fn http(&self, method: &str, path: &str) -> (u16, String) {
        wait_for("the HTTP port", || request(4646, method, path, ""))
    }

    /// The sum of the metric's series that have all the labels.
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let (status, body) = self.http("GET", "/metrics");
        assert_eq!(status, 200, "{body}");
        let series = body.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        series
            .filter(|line| labels.iter().all(|(label, value)| line.contains(&format!("{label}={value:?}"))))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    }

    #[track_caller]
    pub fn await_metric(&self, name: &str, labels: &[(&str, &str)], at_least: f64) {
        wait_until(&format!("{name} {labels:?} to reach {at_least}"), || {
            self.metric(name, labels) >= at_least
        });
    }

    /// Waits until the agent has looked at every socket again.
    #[track_caller]
    pub fn await_scan(&self) {
        const SCANS: &str = "taskward_port_scans_total";
        self.await_metric(SCANS, &[], self.metric(SCANS, &[]) + 1.0);
    }

    pub fn bpf(&self) -> Result<(), Missing> {
        if self.metric("taskward_bpf_active", &[]) == 1.0 {
            return Ok(());
        }
        eprintln!("{}", self.agent_log());
        Err(Missing("a kernel that accepts the BPF programs"))
    }
}

/// The status and body, or `None` if nothing answers at the port.
pub fn request(port: u16, method: &str, path: &str, token: &str) -> Option<(u16, String)> {
    request_with(port, method, path, &format!("X-Nomad-Token: {token}"), "")
}

pub fn request_with(port: u16, method: &str, path: &str, header: &str, body: &str) -> Option<(u16, String)> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).ok()?;
    stream.set_read_timeout(Some(scaled_timeout(DEADLINE))).expect("set a timeout");
    let headers = format!("Host: localhost\r\nContent-Length: {}\r\n{header}", body.len());
    stream.write_all(format!("{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes()).ok()?;
    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.into()))
}

impl Node {
    /// All that the files of the task `main` hold of `stdout` or `stderr`.
    pub fn log_bytes(&self, alloc: &Alloc, stream: &str) -> Vec<u8> {
        let file = |index| {
            std::fs::read(self.alloc_dir(alloc).join(format!("alloc/logs/main.{stream}.{index}"))).ok()
        };
        (0..).map_while(file).collect::<Vec<_>>().concat()
    }
}
