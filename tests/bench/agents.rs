//! Taskward and Nomad's client, which take the same job through the same API.

use std::cell::RefCell;
use std::path::PathBuf;

use serde_json::Value;
use taskward_tests::{
    Cluster, Driver, Endpoint, Job, Node, Release, Running, Signal, Task, names, wait_until,
};

use crate::contender::{Contender, Work, have};
use crate::probes::{self, Reports};

const SERVER_PORT: u16 = 5646;
const CLIENT_PORT: u16 = 4646;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Standalone(Driver),
    /// Standalone too.
    WithPorts,
    TaskwardClient,
    NomadClient,
}

enum World {
    Alone(Node),
    Joined(Cluster),
}

pub struct Agent {
    nomad: RefCell<Option<Running>>,
    world: World,
    /// Not the contender's own.
    servers: Vec<u32>,
    reports: Reports,
    job: String,
    /// Where jobs go.
    pub api: Endpoint,
}

impl Agent {
    pub fn new(kind: Kind, work: Work) -> Self {
        let (mut nomad, mut servers) = (None, Vec::new());
        let driver = if let Kind::Standalone(driver) = kind { driver } else { Driver::RawExec };
        let (world, api) = if matches!(kind, Kind::Standalone(_) | Kind::WithPorts) {
            let node = have(Node::start_with_bpf(""));
            let api = Endpoint::Socket(node.api_socket());
            (World::Alone(node), api)
        } else {
            let cluster = have(Cluster::new(Release::Current));
            cluster.start_servers(1, "limits { http_max_conns_per_client = 0 }");
            servers = cluster.all_pids();
            if kind == Kind::NomadClient {
                cluster.configure_either("log_level = \"warn\"");
                nomad = Some(cluster.start_nomads_client());
            } else {
                cluster.join(&cluster, "");
            }
            (World::Joined(cluster), Endpoint::Port(SERVER_PORT))
        };
        let reports = Reports::new(world.node(), work.flood_mib);
        let variables: String =
            reports.variables.iter().map(|(name, value)| format!("{name} = {value:?}\n")).collect();
        let task = Task::command(&probes::program().to_string_lossy(), &[]).on(driver, world.node());
        let job = Job::service("probe", task.with(&format!("env {{\n{variables}}}")))
            .with(format!("count = {}", work.tasks))
            .restart(1000, "0s", "1h", "delay");
        let job = if kind == Kind::WithPorts { job.dynamic_ports(1) } else { job };
        let job = json(world.node(), job);
        Self { nomad: nomad.into(), world, servers, reports, job, api }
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
            let api = match &self.world {
                World::Joined(cluster) if is_nomad => {
                    self.nomad.replace(Some(cluster.spawn_nomads_client()));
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

impl World {
    fn node(&self) -> &Node {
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
        self.api.try_call("POST", "/v1/jobs", &self.job).expect("submit the job");
    }

    fn log_files(&self) -> Vec<PathBuf> {
        let allocs = self.node().data_dir().join("alloc");
        let logs = allocs.join(&names(&allocs)[0]).join("alloc/logs");
        let mut indexes: Vec<u32> =
            names(&logs).iter().filter_map(|name| name.strip_prefix("main.stdout.")?.parse().ok()).collect();
        indexes.sort_unstable();
        indexes.iter().map(|index| logs.join(format!("main.stdout.{index}"))).collect()
    }

    fn supervising(&self) -> Vec<u32> {
        let pids = self.node().all_pids().into_iter();
        pids.filter(|&pid| !probes::is_probe(pid) && !self.servers.contains(&pid)).collect()
    }

    fn agent(&self) -> Option<&Agent> {
        Some(self)
    }
}
