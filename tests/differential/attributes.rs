//! A node's attributes depend on the machine, so Nomad's are not recorded but asked for each time.

use std::collections::BTreeMap;

use taskward_tests::{Missing, need, read};

use crate::in_package;
use crate::world::{Client, World};

/// These differ between two starts on one machine, so only their presence is compared.
const UNSTEADY: [&str; 3] = ["cpu.frequency", "vault.cluster_id", "vault.cluster_name"];

fn attributes(client: Client) -> Result<BTreeMap<String, String>, Missing> {
    let mut node =
        crate::on_own_thread(|| World::with(client, &in_package("differential"), |world| world.node()))?;
    let mut all: BTreeMap<String, String> =
        serde_json::from_value(node["Attributes"].take()).expect("attributes");
    all.iter_mut().filter(|(name, _)| UNSTEADY.contains(&name.as_str())).for_each(|(_, value)| value.clear());
    // The page of intended differences names each of those attributes, or their family with a star.
    let page = read(in_package("../docs/differences.md"));
    let families = |name: &str| {
        name.match_indices('.').map(|(at, _)| format!("`{}.*`", &name[..at])).collect::<Vec<_>>()
    };
    all.retain(|name, _| {
        !page.contains(&format!("`{name}`")) && !families(name).iter().any(|family| page.contains(family))
    });
    Ok(all)
}

#[test]
fn the_node_has_nomads_attributes() {
    let [theirs, ours] = [need!(attributes(Client::Nomad)), need!(attributes(Client::Taskward))]
        .map(|all| all.iter().map(|(name, value)| format!("{name} = {value}\n")).collect::<String>());
    assert!(theirs == ours, "{}", crate::contrast(["Nomad", "Taskward"], &theirs, &ours));
}
