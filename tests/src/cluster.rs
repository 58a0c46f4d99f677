//! Real Nomad servers, in a node's network namespace.

use std::cell::RefCell;
use std::fmt::Display;
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use serde_json::Value;

use crate::node::excerpt;
use crate::queries::{request, request_with};
use crate::{Alloc, Missing, Node, Outcome, Running, read, wait_for, wait_until, write};

/// Keeps an agent of Nomad's from calling any other host.
const QUIET: &str = r#"
disable_update_check = true
bind_addr = "127.0.0.1"
consul {
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}"#;

#[derive(Clone, Copy)]
pub enum Release {
    Current,
    Old,
}

/// It stands for its first node too.
pub struct Cluster {
    /// `None` for one that was killed.
    servers: RefCell<Vec<Option<Running>>>,
    node: Node,
    nomad: PathBuf,
    /// The management token, once ACLs are bootstrapped.
    token: RefCell<String>,
}

impl Deref for Cluster {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

fn http_port(server: usize) -> u16 {
    5646 + 10 * server as u16
}

impl Cluster {
    /// For servers that take a node as down 7 to 9 s after its last heartbeat.
    pub const IMPATIENT: &str = "server { heartbeat_grace = \"5s\" }";

    /// With no server or agent yet.
    pub fn new(release: Release) -> Result<Self, Missing> {
        let nomad = match release {
            Release::Current => std::env::var_os("TASKWARD_NOMAD")
                .ok_or(Missing("TASKWARD_NOMAD; `cargo xtask test` sets it")),
            Release::Old => std::env::var_os("TASKWARD_NOMAD_OLD")
                .ok_or(Missing("TASKWARD_NOMAD_OLD; `cargo xtask test` sets it")),
        };
        Ok(Self {
            nomad: nomad?.into(),
            node: Node::new()?,
            servers: RefCell::default(),
            token: RefCell::default(),
        })
    }

    /// One server, and one node that is ready, with this added to its configuration.
    pub fn start(config: &str) -> Result<Self, Missing> {
        Self::start_with(Release::Current, "", config)
    }

    /// The same, with a release and a configuration for the server.
    pub fn start_with(release: Release, server: &str, config: &str) -> Result<Self, Missing> {
        let cluster = Self::new(release)?;
        cluster.start_servers(1, server);
        cluster.join(&cluster, config);
        Ok(cluster)
    }

    pub fn rpc_port(server: usize) -> u16 {
        http_port(server) + 1
    }

    /// Heartbeats are a second or two apart, and missing them is forgiven. `config` overrides that.
    pub fn start_servers(&self, count: usize, config: &str) {
        write(self.path("servers.hcl"), config);
        for index in 0..count {
            let (http, data_dir) = (http_port(index), self.path(&format!("server-{index}")));
            let file = data_dir.with_extension("hcl");
            let join = if index > 0 {
                format!(
                    "server_join {{\nretry_join = [\"127.0.0.1:{}\"]\nretry_interval = \"200ms\"\n}}",
                    http_port(0) + 2
                )
            } else {
                String::new()
            };
            let text = format!(
                "{QUIET}\nname = \"s{index}\"\ndata_dir = {data_dir:?}\n\
                 ports {{ http = {http} rpc = {} serf = {} }}\n\
                 advertise {{ http = \"127.0.0.1\" rpc = \"127.0.0.1\" serf = \"127.0.0.1\" }}\n\
                 server {{\nenabled = true\nbootstrap_expect = {count}\nmin_heartbeat_ttl = \"2s\"\nheartbeat_grace = \"2m\"\n{join}\n}}",
                http + 1,
                http + 2
            );
            write(&file, &text);
            let mut command = self.program();
            command.arg("agent").arg("-config").arg(file).arg("-config").arg(self.path("servers.hcl"));
            let running = self.spawn(&mut command);
            self.servers.borrow_mut().push(Some(running));
        }
        // Nothing can be placed until there is a key to sign for it.
        wait_until("the servers to have a leader and a key", || {
            self.try_api("GET", "/.well-known/jwks.json").is_some_and(|keys| keys["keys"][0].is_object())
        });
    }

    /// What either kind of client needs, but for its data directory.
    pub fn client_config(server: u16) -> String {
        format!(
            "{QUIET}\nplugin \"raw_exec\" {{ config {{ enabled = true }} }}\n\
             client {{\nenabled = true\nservers = [\"127.0.0.1:{server}\"]\nnetwork_interface = \"lo\"\n\
             cpu_total_compute = 40000\nmemory_total_mb = 100000\n\
             options {{ \"fingerprint.denylist\" = \"env_aws,env_gce,env_azure,env_digitalocean\" }}\n}}\n"
        )
    }

    /// Starts the node's agent as a client of the first server, and waits until it is ready.
    #[track_caller]
    pub fn join(&self, node: &Node, config: &str) {
        node.configure(&format!("{}{config}", Self::client_config(Self::rpc_port(0))));
        node.start_agent();
        self.await_node(node, "ready");
    }

    /// One file, for Nomad's client and for us.
    pub fn configure_either(&self, more: &str) {
        self.configure_for_either(self, more);
    }

    pub fn configure_for_either(&self, node: &Node, more: &str) {
        let advertise = "advertise { http = \"127.0.0.1\" rpc = \"127.0.0.1\" serf = \"127.0.0.1\" }";
        let (client, data_dir) = (Self::client_config(Self::rpc_port(0)), node.data_dir());
        // Otherwise Nomad's client removes ended allocations at once on a machine whose disk is nearly full.
        let keep = "client {\ngc_disk_usage_threshold = 100\ngc_inode_usage_threshold = 100\n}";
        node.configure(&format!("{client}data_dir = {data_dir:?}\n{advertise}\n{keep}\n{more}"));
    }

    /// It sees no cgroups, so it makes none on the machine, and its mounts go with it.
    pub fn spawn_nomads_client(&self) -> Running {
        self.spawn_nomads_client_on(self)
    }

    pub fn spawn_nomads_client_on(&self, node: &Node) -> Running {
        self.spawn_nomads_client_hiding(node, &[])
    }

    /// The same, with an empty tmpfs on each of these directories.
    pub fn spawn_nomads_client_hiding(
        &self,
        node: &Node,
        hidden: &'static [&'static std::ffi::CStr],
    ) -> Running {
        let mut command = self.program();
        command.args(["agent", "-config"]).arg(node.path("config/test.hcl"));
        let confine = move || {
            const NONE: Option<&std::ffi::CStr> = None;
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(NONE, c"/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
            for &directory in hidden {
                mount(Some(c"tmpfs"), directory, Some(c"tmpfs"), MsFlags::empty(), NONE)?;
            }
            Ok(umount2(c"/sys/fs/cgroup", MntFlags::MNT_DETACH)?)
        };
        // SAFETY: between fork and exec this only makes system calls, on constant strings.
        unsafe { command.pre_exec(confine) };
        self.spawn(&mut command)
    }

    /// Starts our agent in the environment that Nomad's client is given.
    pub fn spawn_agent_as_nomads_client(&self) {
        let (nomad, mut agent) = (self.program(), self.command(&["agent"]));
        self.spawn_agent(
            agent.env_clear().envs(nomad.get_envs().filter_map(|(name, value)| Some((name, value?)))),
        );
    }

    /// The same, and waits until it is ready.
    pub fn start_nomads_client(&self) -> Running {
        let client = self.spawn_nomads_client();
        self.await_node(self, "ready");
        client
    }

    /// A second node that is ready. The two share addresses, so it has dynamic ports of its own.
    pub fn second_node(&self, config: &str) -> Result<Node, Missing> {
        let node = self.neighbour()?;
        let ports = "ports { http = 4656 }\nclient { min_dynamic_port = 10000 max_dynamic_port = 19999 }";
        self.join(&node, &format!("{ports}\n{config}"));
        Ok(node)
    }

    pub fn bootstrap_acls(&self) {
        let token = self.api("POST", "/v1/acl/bootstrap")["SecretID"].as_str().expect("a token").to_owned();
        self.token.replace(token);
    }

    /// Returns the leader's number.
    pub fn kill_leader(&self) -> usize {
        let leader = self.api("GET", "/v1/status/leader");
        let is_leader = |&index: &usize| leader == format!("127.0.0.1:{}", Self::rpc_port(index));
        let index = (0..self.servers.borrow().len()).find(is_leader).expect("one of our servers");
        self.servers.borrow_mut()[index] = None;
        index
    }

    pub fn stop_servers(&self) {
        self.servers.take();
    }

    fn port(&self) -> u16 {
        http_port(self.servers.borrow().iter().position(Option::is_some).unwrap_or(0))
    }

    /// Nomad's binary, aimed at a live server.
    pub fn program(&self) -> Command {
        let mut command = self.outsider(&self.nomad);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").current_dir(self.path("tmp"));
        command.envs([
            ("CHECKPOINT_DISABLE", "1"),
            ("NOMAD_CLI_SHOW_HINTS", "0"),
            ("NOMAD_TOKEN", &self.token.borrow()),
        ]);
        command.env("NOMAD_ADDR", format!("http://127.0.0.1:{}", self.port()));
        // Never the machine's own Engine.
        command.env("DOCKER_HOST", self.docker_host());
        command
    }

    /// Runs a `nomad` command to its end.
    #[track_caller]
    pub fn nomad(&self, args: &[&str]) -> Outcome {
        self.spawn(self.program().args(args)).finish()
    }

    /// Nomad's binary, aimed at the first node's HTTP port.
    pub fn program_at_node(&self) -> Command {
        let mut command = self.program();
        command.env("NOMAD_ADDR", "http://127.0.0.1:4646");
        command
    }

    #[track_caller]
    pub fn nomad_at_node(&self, args: &[&str]) -> Outcome {
        self.spawn(self.program_at_node().args(args)).finish()
    }

    /// Empty until ACLs are bootstrapped.
    pub fn management_token(&self) -> String {
        self.token.borrow().clone()
    }

    fn try_api(&self, method: &str, path: &str) -> Option<Value> {
        let (status, body) = request(self.port(), method, path, &self.token.borrow())?;
        (status == 200).then(|| serde_json::from_str(&body).unwrap_or_default())
    }

    /// Waits for an answer that is no error, as a new leader's first.
    #[track_caller]
    pub fn api(&self, method: &str, path: &str) -> Value {
        wait_for(path, || self.try_api(method, path))
    }

    /// The answer, or the text of the refusal.
    pub fn post(&self, path: &str, body: &Value) -> Result<Value, String> {
        let header = format!("X-Nomad-Token: {}", self.token.borrow());
        let (_, text) = request_with(self.port(), "POST", path, &header, &body.to_string())
            .expect("an answer from the server");
        serde_json::from_str(&text).map_err(|_| text)
    }

    /// The status and body of one request, made with this token.
    pub fn http_as(&self, token: &str, method: &str, path: &str) -> (u16, String) {
        request(self.port(), method, path, token).expect("an answer from the server")
    }

    #[track_caller]
    pub fn node_id(node: &Node) -> String {
        wait_for("the node's id", || {
            Some(read(node.data_dir().join("client/client-id"))).filter(|id| !id.is_empty())
        })
    }

    /// The node as the servers have it, once it has this status.
    #[track_caller]
    pub fn await_node(&self, node: &Node, status: &str) -> Value {
        let path = format!("/v1/node/{}", Self::node_id(node));
        wait_for(&format!("the node to be {status}"), || {
            self.try_api("GET", &path).filter(|node| node["Status"] == status)
        })
    }

    /// How many times the first node has joined.
    pub fn sessions(&self) -> usize {
        self.agent_log().matches("joined the cluster").count()
    }

    /// Begins a drain, with these further flags.
    #[track_caller]
    pub fn drain(&self, node: &Node, flags: &[&str]) {
        let id = Self::node_id(node);
        self.nomad(&[&["node", "drain", "-enable", "-yes", "-detach"], flags, &[&id]].concat()).success();
    }

    #[track_caller]
    pub fn await_drained(&self, node: &Node) {
        wait_until("the drain to end", || self.await_node(node, "ready")["Drain"] == false);
    }

    #[track_caller]
    pub fn register(&self, job: impl Display) {
        self.nomad(&["job", "run", "-detach", &self.job_file(job)]).success();
    }

    /// The servers' view of the job's allocations and its children's, oldest first.
    #[track_caller]
    pub fn placed(&self, job: &str) -> Vec<Alloc> {
        let mut all =
            self.api("GET", "/v1/allocations?resources=true").as_array().cloned().unwrap_or_default();
        all.sort_by_key(|alloc| alloc["CreateIndex"].as_u64());
        let all: Vec<Alloc> = serde_json::from_value(all.into()).expect("allocations");
        all.into_iter().filter(|alloc| alloc.job_id.split('/').next() == Some(job)).collect()
    }

    /// Waits until the servers have just so many of them with the status.
    #[track_caller]
    pub fn await_placed(&self, job: &str, count: usize, status: &str) -> Vec<Alloc> {
        wait_for(&format!("the servers to have {count} of {job} as {status}"), || {
            let mut allocs = self.placed(job);
            allocs.retain(|alloc| alloc.client_status == status);
            (allocs.len() == count).then_some(allocs)
        })
    }

    #[track_caller]
    pub fn await_one(&self, job: &str, status: &str) -> Alloc {
        self.await_placed(job, 1, status).remove(0)
    }

    /// The counts in the servers' summary that are not zero, such as `Complete=1 Running=2`.
    pub fn summary(&self, job: &str) -> String {
        let summary = self.api("GET", &format!("/v1/job/{job}/summary"));
        let counts =
            summary["Summary"]["group"].as_object().into_iter().flatten().filter(|(_, count)| **count != 0);
        counts.map(|(name, count)| format!("{name}={count}")).collect::<Vec<_>>().join(" ")
    }

    /// Waits until the deployment of this version of the job has the status.
    #[track_caller]
    pub fn await_deployment(&self, job: &str, version: u64, status: &str) -> Value {
        wait_for(&format!("the deployment of version {version} to be {status}"), || {
            let all = self.api("GET", &format!("/v1/job/{job}/deployments"));
            all.as_array()?.iter().find(|it| it["JobVersion"] == version && it["Status"] == status).cloned()
        })
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for server in self.servers.borrow().iter().flatten() {
                eprintln!("--- server log ---\n{}", excerpt(&(server.stdout() + &server.stderr())));
            }
        }
    }
}
