//! A real Consul and a real Vault, in a node's network namespace and at their usual ports.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::queries::request_with;
use crate::{Missing, Node, Process, Running, read, wait_until};

/// A program that `cargo xtask test` installs.
pub fn installed(variable: &'static str) -> Result<PathBuf, Missing> {
    std::env::var_os(variable).map(PathBuf::from).ok_or(Missing(variable))
}

fn call(port: u16, method: &str, path: &str, body: &str) -> Option<Value> {
    let header = if port == 8500 { "X-Consul-Token: root" } else { "X-Vault-Token: root" };
    let (status, text) = request_with(port, method, &format!("/v1/{path}"), header, body)?;
    (status < 300).then(|| serde_json::from_str(&text).unwrap_or_default())
}

pub struct Consul(Running);

impl Consul {
    /// It keeps nothing on the disk, so each starts empty.
    pub fn start(node: &Node) -> Result<Self, Missing> {
        Self::start_with(node, "")
    }

    /// One that denies all to a caller without a token. The token `root` may do anything.
    pub fn start_with_acls(node: &Node) -> Result<Self, Missing> {
        let consul = Self::start_with(
            node,
            "acl {\nenabled = true\ndefault_policy = \"deny\"\ntokens { master = \"root\" }\n}",
        )?;
        wait_until("Consul to have ACLs", || call(8500, "GET", "acl/policies", "").is_some());
        Ok(consul)
    }

    /// The same, with this added to its configuration.
    pub fn start_with(node: &Node, config: &str) -> Result<Self, Missing> {
        let mut command = node.outsider(&installed("TASKWARD_CONSUL")?);
        command.args(["agent", "-dev", "-node=test", "-bind=127.0.0.1", "-log-level=warn"]);
        command
            .args(["-hcl", "disable_update_check = true\nconnect { enabled = false }", "-hcl", config])
            .env("CHECKPOINT_DISABLE", "1");
        let consul = Self(node.spawn(&mut command));
        wait_until("Consul to have a leader", || call(8500, "PUT", "kv/up", "").is_some());
        Ok(consul)
    }

    pub fn process(&self) -> Process {
        self.0.process()
    }

    #[track_caller]
    pub fn put(&self, path: &str, body: &str) {
        call(8500, "PUT", path, body).unwrap_or_else(|| panic!("Consul refused {path}"));
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        call(8500, "GET", path, "").unwrap_or_else(|| panic!("Consul refused {path}"))
    }

    /// Those of its agent that have this name.
    pub fn services(&self, name: &str) -> Vec<Value> {
        let all = self.get("agent/services");
        all.as_object()
            .into_iter()
            .flat_map(|all| all.values())
            .filter(|service| service["Service"] == name)
            .cloned()
            .collect()
    }
}

pub struct Vault {
    server: Running,
    audit: PathBuf,
}

impl Vault {
    /// For a standalone agent.
    pub const CONFIG: &str =
        "vault {\nenabled = true\naddress = \"http://127.0.0.1:8200\"\ntoken = \"root\"\n}\n";

    /// It has version 2 of the key-value store at `secret/`, and a policy `reader`.
    pub fn start(node: &Node, flags: &[&str]) -> Result<Self, Missing> {
        let mut command = node.outsider(&installed("TASKWARD_VAULT")?);
        command
            .args(["server", "-dev", "-dev-root-token-id=root", "-dev-no-store-token"])
            .args(flags)
            .env_clear();
        let vault =
            Self { server: node.spawn(command.env("HOME", node.path(""))), audit: node.path("audit") };
        wait_until("Vault to be ready", || vault.server.stdout().contains("Root Token"));
        let policy = "path \"*\" { capabilities = [\"read\"] }";
        vault.put("sys/policy/reader", json!({"policy": policy}));
        vault.put("sys/audit/file", json!({"type": "file", "options": {"file_path": vault.audit}}));
        Ok(vault)
    }

    pub fn process(&self) -> Process {
        self.server.process()
    }

    /// A store that was just mounted refuses writes for a moment.
    #[track_caller]
    pub fn put(&self, path: &str, body: Value) {
        wait_until(&format!("Vault to take {path}"), || {
            call(8200, "POST", path, &body.to_string()).is_some()
        });
    }

    /// `None` if the token is not valid.
    #[track_caller]
    pub fn policies(&self, token: &str) -> Option<Value> {
        let header = format!("X-Vault-Token: {token}");
        let (status, text) =
            request_with(8200, "GET", "/v1/auth/token/lookup-self", &header, "").expect("Vault");
        (status == 200)
            .then(|| serde_json::from_str::<Value>(&text).expect("JSON")["data"]["policies"].take())
    }

    /// The paths of all that it has been asked, in order.
    pub fn requests(&self) -> Vec<String> {
        let entries = read(&self.audit);
        let entries = entries.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries
            .filter(|entry| entry["type"] == "request")
            .filter_map(|entry| Some(entry["request"]["path"].as_str()?.into()))
            .collect()
    }
}
