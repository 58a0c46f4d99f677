//! Taskward and Nomad's client, which take the same job through the same API.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::process::Resource;
use serde_json::Value;
use taskward_tests::{
    Cluster, Driver, Endpoint, Job, Node, Process, Release, Running, Signal, Task, names, program, read,
    wait_until,
};

use crate::contender::{Contender, Name, Work, await_long, have};
use crate::probes::{self, Reports};
use crate::report::millis;

const SERVER_PORT: u16 = 5646;
const CLIENT_PORT: u16 = 4646;
/// The limit on descriptors of a standalone agent.
pub const OPEN_FILES: u64 = 20_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Standalone(Driver),
    /// Standalone too.
    WithPorts,
    TaskwardClient,
    NomadClient,
}

impl Kind {
    /// The two clients of a Nomad server, if they are among the contenders.
    pub fn clients(contenders: &[Name]) -> Vec<(Name, Self)> {
        let both = [(Name::Taskward, Self::TaskwardClient), (Name::Nomad, Self::NomadClient)];
        both.into_iter().filter(|(name, _)| contenders.contains(name)).collect()
    }
}

/// An agent's node, and in a cluster its server.
pub enum World {
    Alone(Node),
    Joined(Cluster),
}

pub struct Agent {
    nomad: RefCell<Option<Running>>,
    world: Rc<World>,
    /// Not the contender's own.
    servers: Vec<u32>,
    reports: Reports,
    job: String,
    /// Where jobs go.
    pub api: Endpoint,
}

impl Agent {
    pub fn new(kind: Kind, work: Work) -> Self {
        let agent = Self::start(&World::new(kind), kind, work.flood_mib);
        let driver = if let Kind::Standalone(driver) = kind { driver } else { Driver::RawExec };
        let job = service("probe", agent.task(driver), work.tasks);
        agent.with_job(if kind == Kind::WithPorts { job.dynamic_ports(1) } else { job })
    }

    /// One that has no job to submit yet.
    pub fn start(world: &Rc<World>, kind: Kind, flood_mib: usize) -> Self {
        let (mut nomad, mut servers) = (None, Vec::new());
        let api = match &**world {
            World::Alone(node) => {
                node.start_agent_with_limit(Resource::Nofile, OPEN_FILES);
                have(node.bpf());
                Endpoint::Socket(node.api_socket())
            }
            World::Joined(cluster) => {
                cluster.start_servers(1, "limits { http_max_conns_per_client = 0 }");
                servers = cluster.all_pids();
                let plugins = have(program("portmap")).with_file_name("");
                let config = format!("client {{ cni_path = {plugins:?} }}");
                if kind == Kind::NomadClient {
                    let (shared, programs) = (cluster.path("shared"), probes::program().with_file_name(""));
                    cluster.configure_either(&format!(
                        "log_level = \"warn\"\n{config}\nclient {{\n\
                         host_volume \"shared\" {{ path = {shared:?} }}\n\
                         host_volume \"programs\" {{ path = {programs:?} }}\n}}"
                    ));
                    nomad = Some(spawn_nomads_client(cluster));
                    cluster.await_node(cluster, "ready");
                } else {
                    cluster.join(cluster, &config);
                }
                Endpoint::Port(SERVER_PORT)
            }
        };
        let reports = Reports::new(world.node(), flood_mib);
        Self { nomad: nomad.into(), world: Rc::clone(world), servers, reports, job: String::new(), api }
    }

    /// Sets the job that [`Contender::submit`] submits.
    pub fn with_job(self, job: Job) -> Self {
        Self { job: json(self.node(), job), ..self }
    }

    /// The probe.
    pub fn task(&self, driver: Driver) -> Task {
        let variables: String =
            self.reports.variables.iter().map(|(name, value)| format!("{name} = {value:?}\n")).collect();
        let task = Task::command(&probes::program().to_string_lossy(), &[]).on(driver, self.node());
        task.with(&format!("env {{\n{variables}}}"))
    }

    pub fn register(&self, json: &str) {
        self.api.try_call("POST", "/v1/jobs", json).expect("submit a job");
    }

    /// Stops the job, and waits until its tasks have ended.
    pub fn stop(&self, job: &str) {
        self.api.call("DELETE", &format!("/v1/job/{job}"), "");
        let counts = || self.api.get(&format!("/v1/job/{job}/summary"))["Summary"]["group"].take();
        await_long("the job to end", || {
            let counts = counts();
            counts["Running"] == 0 && counts["Starting"] == 0
        });
    }

    /// Kills each task at a random moment, and times how soon a blocking query to the server shows that.
    pub fn time_deaths(&self, victims: &[Process]) -> Vec<f64> {
        let death = |task: &Process| {
            let path = format!("/v1/allocation/{}", probes::variable(task, "NOMAD_ALLOC_ID"));
            // At no fixed point in either side's batching.
            std::thread::sleep(Duration::from_millis(fastrand::u64(400..600)));
            let mut alloc = self.api.get(&path);
            let killed = Instant::now();
            task.signal(Signal::SIGKILL);
            while !alloc["TaskStates"].to_string().contains("Terminated") {
                assert!(killed.elapsed() < Duration::from_secs(30), "the server has not learned of it");
                alloc = self.api.get(&format!("{path}?wait=1s&index={}", alloc["ModifyIndex"]));
            }
            let time = millis(killed.elapsed());
            // The next death is not to wait behind this restart.
            self.reports.next();
            time
        };
        victims.iter().map(death).collect()
    }

    pub fn allocations(&self) -> Vec<Value> {
        self.api.get("/v1/allocations").as_array().cloned().expect("a list")
    }

    pub fn await_all(&self, status: &str) {
        wait_until(status, || self.allocations().iter().all(|alloc| alloc["ClientStatus"] == status));
    }

    /// Kills the agent, and times a new one until a signal sent through it has reached every task.
    pub fn time_restart(&self) -> f64 {
        self.await_all("running");
        let ids: Vec<_> =
            self.allocations().iter().filter_map(|it| Some(it["ID"].as_str()?.to_owned())).collect();
        let (node, is_nomad) = (self.node(), self.nomad.take().is_some());
        if !is_nomad {
            let _ = node.end_agent(Signal::SIGKILL);
        }
        self.reports.time(ids.len(), || {
            let api = match &*self.world {
                World::Joined(cluster) if is_nomad => {
                    self.nomad.replace(Some(spawn_nomads_client(cluster)));
                    Endpoint::Port(CLIENT_PORT)
                }
                _ => {
                    node.spawn_agent(&mut node.command(&["agent"]));
                    Endpoint::Socket(node.api_socket())
                }
            };
            for id in &ids {
                api.call(
                    "POST",
                    &format!("/v1/client/allocation/{id}/signal"),
                    r#"{"Task":"main","Signal":"SIGUSR1"}"#,
                );
            }
        })
    }
}

pub fn json(node: &Node, job: Job) -> String {
    node.cli(&["validate", "--json", &node.job_file(job)]).success()
}

/// Its network namespaces and CNI records would otherwise stay on the machine.
fn spawn_nomads_client(cluster: &Cluster) -> Running {
    cluster.spawn_nomads_client_hiding(cluster, &[c"/run", c"/var/lib"])
}

/// A service that is restarted with no delay.
pub fn service(name: &str, task: Task, count: usize) -> Job {
    Job::service(name, task).with(format!("count = {count}")).restart(1000, "0s", "1h", "delay")
}

impl World {
    pub fn new(kind: Kind) -> Rc<Self> {
        Rc::new(match kind {
            Kind::Standalone(_) | Kind::WithPorts => Self::Alone(have(Node::new())),
            Kind::TaskwardClient | Kind::NomadClient => Self::Joined(have(Cluster::new(Release::Current))),
        })
    }

    pub fn node(&self) -> &Node {
        match self {
            Self::Alone(node) => node,
            Self::Joined(cluster) => cluster,
        }
    }
}

impl Contender for Agent {
    fn node(&self) -> &Node {
        self.world.node()
    }

    fn reports(&self) -> &Reports {
        &self.reports
    }

    fn submit(&self) {
        self.register(&self.job);
    }

    fn log_files(&self) -> Vec<PathBuf> {
        let allocs = self.node().data_dir().join("alloc");
        let logs = allocs.join(probes::variable(&self.tasks()[0], "NOMAD_ALLOC_ID")).join("alloc/logs");
        let mut indexes: Vec<u32> =
            names(&logs).iter().filter_map(|name| name.strip_prefix("main.stdout.")?.parse().ok()).collect();
        indexes.sort_unstable();
        indexes.iter().map(|index| logs.join(format!("main.stdout.{index}"))).collect()
    }

    fn supervising(&self) -> Vec<u32> {
        let pids = self.node().all_pids().into_iter();
        let is_engines = |pid| read(format!("/proc/{pid}/cgroup")).contains("/host/engine");
        pids.filter(|&pid| !probes::is_probe(pid) && !self.servers.contains(&pid) && !is_engines(pid))
            .collect()
    }

    fn agent(&self) -> Option<&Agent> {
        Some(self)
    }
}
