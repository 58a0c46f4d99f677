//! Builds the executables of the scenarios.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::host;

pub struct Executables {
    pub scenarios: PathBuf,
    pub taskward: PathBuf,
    pub workload: PathBuf,
    witness: PathBuf,
    machine: PathBuf,
}

/// The binary as the tests build it. With their features nothing is compiled twice.
pub fn build_taskward() -> Result<PathBuf> {
    Ok(Executables::build()?.taskward)
}

impl Executables {
    /// As in the scenarios, `TASKWARD_BIN` names a binary to test in place of this checkout's.
    pub fn build() -> Result<Self> {
        let given = std::env::var_os("TASKWARD_BIN").map(std::path::absolute).transpose()?;
        let packages = if given.is_some() { "--package=taskward-tests" } else { "--workspace" };
        let arguments = ["test", packages, "--no-run", "--message-format=json-render-diagnostics"];
        Self::select(&host::output(host::cargo().args(arguments))?, given)
    }

    fn select(messages: &str, taskward: Option<PathBuf>) -> Result<Self> {
        let messages: Vec<Value> =
            messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        let find = |name: &str, kind: &str| {
            messages
                .iter()
                .filter(|message| message["target"]["name"] == name && message["target"]["kind"][0] == kind)
                // A bin's unit tests are an executable of the same name and kind.
                .filter(|message| kind == "test" || message["profile"]["test"] == false)
                .find_map(|message| message["executable"].as_str().map(PathBuf::from))
                .with_context(|| format!("`cargo test --no-run` built no {kind} target named {name}"))
        };
        Ok(Self {
            scenarios: find("scenarios", "test")?,
            taskward: taskward.map_or_else(|| find("taskward", "bin"), Ok)?,
            workload: find("workload", "bin")?,
            witness: find("witness", "bin")?,
            machine: find("machine", "bin")?,
        })
    }

    pub fn by_name(&self) -> [(&str, &Path); 5] {
        [
            ("scenarios", &self.scenarios),
            ("taskward", &self.taskward),
            ("workload", &self.workload),
            ("witness", &self.witness),
            ("machine", &self.machine),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGES: &str = r#"
{"target":{"name":"taskward","kind":["bin"]},"profile":{"test":true},"executable":"/t/deps/taskward-1"}
{"target":{"name":"taskward","kind":["bin"]},"profile":{"test":false},"executable":"/t/taskward"}
{"target":{"name":"workload","kind":["bin"]},"profile":{"test":false},"executable":"/t/workload"}
{"target":{"name":"witness","kind":["bin"]},"profile":{"test":false},"executable":"/t/witness"}
{"target":{"name":"machine","kind":["bin"]},"profile":{"test":false},"executable":"/t/machine"}
{"target":{"name":"scenarios","kind":["test"]},"profile":{"test":true},"executable":"/t/deps/scenarios-2"}
{"reason":"build-finished","success":true}"#;

    #[test]
    fn a_bin_is_told_from_its_unit_tests() {
        let found = Executables::select(MESSAGES, None).unwrap();
        assert_eq!(
            [found.scenarios, found.taskward],
            ["/t/deps/scenarios-2", "/t/taskward"].map(PathBuf::from)
        );
    }

    #[test]
    fn a_missing_target_is_named() {
        let error = Executables::select(&MESSAGES.replace("workload", "other"), None).err().unwrap();
        assert!(error.to_string().ends_with("built no bin target named workload"), "{error}");
    }
}
