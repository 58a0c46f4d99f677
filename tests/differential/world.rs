//! A server, Consul, Vault and a Docker Engine with a folder's fixture, and one client of either kind.

use std::path::{Path, PathBuf};
use std::process::Command;

use nix::mount::{MsFlags, mount};
use serde_json::Value;
use taskward_tests::{
    Cluster, Consul, Engine, Missing, Release, Running, Vault, bind_mount, installed, read, wait_until,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Client {
    Nomad,
    Taskward,
}

const SERVER: &str = "vault {\nenabled = true\ndefault_identity {\naud = [\"vault.io\"]\nttl = \"1h\"\n}\n}";
const CLIENT: &str = r#"
name = "node"
client {
    cni_path = "/usr/lib/cni"
  gc_max_allocs = 100000
  gc_disk_usage_threshold = 100
  gc_inode_usage_threshold = 100
}
vault {
  enabled = true
  address = "http://127.0.0.1:8200"
}"#;

pub struct World<'a> {
    pub cluster: &'a Cluster,
    pub client: Client,
    pub consul: &'a Consul,
    folder: PathBuf,
}

impl World<'_> {
    /// Starts everything, calls `work`, and removes everything.
    pub fn with<T>(client: Client, folder: &Path, work: impl FnOnce(&World<'_>) -> T) -> Result<T, Missing> {
        let cluster = Cluster::new(Release::Current)?;
        let (consul, _vault) =
            (Consul::start_with(&cluster, "connect { enabled = true }")?, Vault::start(&cluster, &[])?);
        // Nomad's client has a mount namespace of its own, and must see the network namespaces that the Engine mounts.
        let engines = cluster.path("docker");
        std::fs::create_dir(&engines).expect("create a directory");
        bind_mount(&engines, &engines)?;
        mount(None::<&str>, &engines, None::<&str>, MsFlags::MS_SHARED, None::<&str>).expect("share a mount");
        let _engine = Engine::start(&cluster)?;
        cluster.start_servers(1, SERVER);
        installed("TASKWARD_NGINX")?;
        let world = World { cluster: &cluster, client, consul: &consul, folder: folder.into() };
        cluster
            .spawn(&mut world.shell(r#"[ ! -e "$CASES/fixture.sh" ] || . "$CASES/fixture.sh""#))
            .finish()
            .success();

        cluster.configure_either(&format!("{CLIENT}\n{}", read(folder.join("client.hcl"))));
        let _nomads: Option<Running> = (client == Client::Nomad).then(|| cluster.spawn_nomads_client());
        if client == Client::Taskward {
            cluster.spawn_agent_as_nomads_client();
        }
        wait_until("the node to have every driver", || {
            let attributes = world.node()["Attributes"].take();
            ["driver.docker", "consul.version", "vault.version"]
                .iter()
                .all(|name| attributes[name].is_string())
        });
        Ok(work(&world))
    }

    pub fn node(&self) -> Value {
        self.cluster.await_node(self.cluster, "ready")
    }

    /// A script that can call `nomad` and `docker`, in a folder that it may write to.
    pub fn shell(&self, script: &str) -> Command {
        let (nomad, mut command) = (self.cluster.program(), self.cluster.outsider(Path::new("/bin/sh")));
        let programs = Path::new(nomad.get_program()).with_file_name("");
        command.args(["-ec", script]).env_clear().current_dir(self.cluster.path("shared"));
        command.envs(nomad.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.env("PATH", format!("{}:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", programs.display()));
        command
            .env("CASES", &self.folder)
            .envs(installed("TASKWARD_NGINX").map(|path| ("TASKWARD_NGINX", path)));
        command
    }
}
