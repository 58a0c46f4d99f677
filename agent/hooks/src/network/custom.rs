//! The operator's CNI networks, which a group names as `cni/NAME`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Each network's plugins by its name, each with the network's name and version filled in.
pub type Chains = BTreeMap<String, Vec<Value>>;

/// Of two files with the same network the first counts, as in Nomad. Also returns what is wrong with any. This blocks.
pub fn load(directory: &Path) -> (Chains, Vec<String>) {
    let mut files: Vec<_> =
        std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    files.retain(|path| path.extension().is_some_and(|it| it == "conflist" || it == "conf" || it == "json"));
    files.sort();
    let (mut chains, mut faults) = (Chains::new(), Vec::new());
    for file in files {
        match read(&file) {
            Ok((name, chain)) => _ = chains.entry(name).or_insert(chain),
            Err(error) => {
                faults.push(format!("the CNI network in {} is left out: {error:#}", file.display()))
            }
        }
    }
    (chains, faults)
}

fn read(file: &Path) -> Result<(String, Vec<Value>)> {
    let network: Value = serde_json::from_str(std::fs::read_to_string(file)?.trim_start_matches('\u{feff}'))?;
    let name = network["name"].as_str().context("it has no `name`")?;
    let mut chain = network["plugins"].as_array().cloned().unwrap_or_else(|| vec![network.clone()]);
    for plugin in &mut chain {
        ensure!(plugin["type"].as_str().is_some_and(|kind| !kind.contains('/')), "a plugin has no `type`");
        plugin["name"] = name.into();
        plugin["cniVersion"] = network["cniVersion"].as_str().unwrap_or("0.1.0").into();
    }
    ensure!(!chain.is_empty(), "it has no plugin");
    Ok((name.into(), chain))
}
