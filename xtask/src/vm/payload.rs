//! Builds the executables that the guest runs.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::host;

pub struct Executable {
    pub name: &'static str,
    pub path: PathBuf,
}

pub fn build() -> Result<Vec<Executable>> {
    let arguments = ["test", "--workspace", "--no-run", "--message-format=json-render-diagnostics"];
    select(&host::output(host::cargo().args(arguments))?)
}

fn select(messages: &str) -> Result<Vec<Executable>> {
    let messages: Vec<Value> = messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let find = |(name, kind): (&'static str, &str)| {
        let path = messages
            .iter()
            .filter(|message| message["target"]["name"] == name && message["target"]["kind"][0] == kind)
            // A bin's unit tests are an executable of the same name and kind.
            .filter(|message| kind == "test" || message["profile"]["test"] == false)
            .find_map(|message| message["executable"].as_str())
            .with_context(|| {
                format!("`cargo test --workspace --no-run` built no {kind} target named {name}")
            })?;
        Ok(Executable { name, path: path.into() })
    };
    [("scenarios", "test"), ("taskward", "bin"), ("workload", "bin")].into_iter().map(find).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGES: &str = r#"
{"target":{"name":"taskward","kind":["bin"]},"profile":{"test":true},"executable":"/t/deps/taskward-1"}
{"target":{"name":"taskward","kind":["bin"]},"profile":{"test":false},"executable":"/t/taskward"}
{"target":{"name":"workload","kind":["bin"]},"profile":{"test":false},"executable":"/t/workload"}
{"target":{"name":"scenarios","kind":["test"]},"profile":{"test":true},"executable":"/t/deps/scenarios-2"}
{"reason":"build-finished","success":true}"#;

    #[test]
    fn a_bin_is_told_from_its_unit_tests() {
        let paths: Vec<PathBuf> = select(MESSAGES).unwrap().into_iter().map(|found| found.path).collect();
        assert_eq!(paths, ["/t/deps/scenarios-2", "/t/taskward", "/t/workload"].map(PathBuf::from));
    }

    #[test]
    fn a_missing_target_is_named() {
        let error = select(&MESSAGES.replace("workload", "other")).err().unwrap();
        assert!(error.to_string().ends_with("built no bin target named workload"), "{error}");
    }
}
