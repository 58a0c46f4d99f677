//! A real podman service, in a node's network namespace, with its own storage and cgroups.

use std::fs;
use std::path::PathBuf;

use crate::{Driver, Missing, Node, Running, Task, installed, program, wait_until, write};

const IMAGE: &str = "localhost/test/base:1";

/// Podman has no setting for the root of its cgroups, or for all of its files. So it gets a mount namespace in which
/// the test's cgroup stands for the root of each hierarchy. The real root is unmounted there, since runc would find it.
const CONFINE: &str = r#"
set -e
for directory in /run /var/lib /var/cache /dev/shm; do mount -t tmpfs none $directory; done
mkdir /run/moving
for root in $(awk '$3 ~ /^cgroup/ && $2 ~ /^\/sys/ { print $2 }' /proc/mounts); do
  at=$root
  for name in "$0" host podman; do
    mkdir -p "$at/$name"
    if [ -f "$root/cgroup.subtree_control" ]; then
      [ "$at" = "$root" ] || for it in $(cat "$at/cgroup.controllers"); do echo "+$it" > "$at/cgroup.subtree_control"; done
    elif [ -f "$root/cpuset.cpus" ]; then
      for file in cpuset.cpus cpuset.mems; do cat "$at/$file" > "$at/$name/$file"; done
    fi
    at=$at/$name
  done
  mount --bind "$at" /run/moving
  umount --lazy "$root"
  mount --move /run/moving "$root"
done
exec podman system service --time=0 "$1"
"#;

/// It must be dropped before its node, which the borrow sees to.
pub struct Podman<'a> {
    node: &'a Node,
    service: Running,
}

impl<'a> Podman<'a> {
    pub const PLUGIN: &'static str = "nomad-driver-podman";

    /// Also returns the `plugin` block for the node. No agent may have run yet.
    pub fn start(node: &'a Node) -> Result<(Self, String), Missing> {
        ["podman", "runc", "busybox", "portmap"].into_iter().try_for_each(|name| program(name).map(drop))?;
        let (driver, root) = (installed("TASKWARD_PODMAN_DRIVER")?, node.path("podman"));
        fs::create_dir_all(root.join("networks")).expect("create a directory");
        let settings = format!(
            "[containers]\ndefault_ulimits = []\n[network]\nnetwork_backend = \"cni\"\nnetwork_config_dir = {:?}\n\
             [engine]\ncgroup_manager = \"cgroupfs\"\nruntime = \"runc\"\nevents_logger = \"file\"\n",
            root.join("networks")
        );
        write(root.join("containers.conf"), &settings);
        write(
            root.join("storage.conf"),
            &format!(
                "[storage]\ndriver = \"vfs\"\ngraphroot = {:?}\nrunroot = \"/run/containers\"\n",
                root.join("data")
            ),
        );
        node.share_data_dir();

        let mut command = node.watched(&program("unshare")?);
        command.args(["--mount", "--propagation=slave", "sh", "-c", CONFINE, &node.name(), &url(node)]);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").envs(variables(node));
        let mut podman = Self { node, service: node.spawn(&mut command) };
        wait_until("podman to listen", || {
            assert!(!podman.service.has_ended(), "podman ended: {}", podman.service.stderr());
            node.path("podman.sock").exists()
        });
        crate::engine::pack(&root.join("image"), &root.join("image.tar"));
        podman.run(&["import", &root.join("image.tar").to_string_lossy(), IMAGE]);
        Ok((
            podman,
            node.install_plugin(
                Self::PLUGIN,
                &driver,
                &format!("config {{ socket_path = {:?} }}", url(node)),
            ),
        ))
    }

    #[track_caller]
    pub fn run(&self, args: &[&str]) -> String {
        let mut command = self.node.outsider(&program("podman").expect("podman"));
        self.node
            .spawn(command.envs(variables(self.node)).args(["--url", &url(self.node)]).args(args))
            .finish()
            .success()
    }

    /// The names of all containers, running or not.
    #[track_caller]
    pub fn containers(&self) -> String {
        self.run(&["ps", "--all", "--format", "{{.Names}}"])
    }

    /// The task as a container of the test image, with the test's directories.
    pub fn task(&self, task: Task) -> Task {
        task.on(Driver::Named("podman"), self.node).with_config(&format!("image = {IMAGE:?}"))
    }
}

fn url(node: &Node) -> String {
    format!("unix://{}", node.path("podman.sock").display())
}

fn variables(node: &Node) -> [(&'static str, PathBuf); 2] {
    [
        ("CONTAINERS_CONF", node.path("podman/containers.conf")),
        ("CONTAINERS_STORAGE_CONF", node.path("podman/storage.conf")),
    ]
}

impl Drop for Podman<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- podman log ---\n{}", crate::node::excerpt(&self.service.stderr()));
        }
        // This comes while the service lives, so that the plugin can remove its containers.
        self.node.tear_down();
    }
}
