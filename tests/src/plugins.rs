//! Driver plugins on a node, and the test's side of the program `plugin`.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Node, Process, read, wait_for, wait_until, write};

pub struct TestPlugin {
    pub directory: PathBuf,
}

impl Node {
    /// Puts the program in the directory of plugins, and returns the block that loads it.
    pub fn install_plugin(&self, name: &str, program: &Path, body: &str) -> String {
        let directory = self.data_dir().join("plugins");
        fs::create_dir_all(&directory).expect("create a directory");
        let _ = std::os::unix::fs::symlink(program, directory.join(name));
        format!("plugin {name:?} {{\n{body}\n}}\n")
    }

    /// The plugin's process, once the agent has configured one.
    #[track_caller]
    pub fn plugin(&self, name: &str) -> Process {
        wait_for("the plugin", || {
            let record = read(self.data_dir().join("run/plugins-v1").join(name).join("process"));
            let record: serde_json::Value = serde_json::from_str(&record).ok()?;
            let pid = record["configured"].as_u64().and(record["pid"].as_u64())?.try_into().ok()?;
            Process::open(pid).filter(|process| process.is_alive() && self.pids().contains(&pid))
        })
    }
}

impl TestPlugin {
    pub fn new(node: &Node) -> Self {
        let directory = node.path("shared/plugin");
        fs::create_dir_all(&directory).expect("create a directory");
        Self { directory }
    }

    pub fn program() -> PathBuf {
        crate::workload().with_file_name("plugin")
    }

    pub fn hang(&self, method: &str) {
        write(self.directory.join(format!("hang-{method}")), "");
    }

    pub fn fail(&self, method: &str, code: taskward_grpc::Code) {
        write(self.directory.join(format!("fail-{method}")), &i32::from(code).to_string());
    }

    /// Ends every hang and failure.
    pub fn mend(&self) {
        let faults = crate::names(&self.directory)
            .into_iter()
            .filter(|name| name.starts_with("hang-") || name.starts_with("fail-"));
        faults.for_each(|name| fs::remove_file(self.directory.join(name)).expect("remove a file"));
    }

    /// The calls so far whose method's name starts with this, each with its request.
    pub fn calls(&self, method: &str) -> Vec<String> {
        read(self.directory.join("calls"))
            .lines()
            .filter(|line| line.starts_with(method))
            .map(str::to_owned)
            .collect()
    }

    #[track_caller]
    pub fn await_calls(&self, method: &str, count: usize) {
        wait_until(&format!("{count} of {method}"), || self.calls(method).len() >= count);
    }

    pub fn faults(&self) -> String {
        read(self.directory.join("faults"))
    }
}
