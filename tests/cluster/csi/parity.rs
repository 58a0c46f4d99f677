//! The same plugin, as a container, under Nomad's client and under ours.

use serde_json::Value;
use taskward_tests::{
    Cluster, Driver, Engine, Missing, Release, Task, TestPlugin, assert_mentions, need, read, wait_until,
};

use super::{WRITER, claims, create, plugin_task, run_plugin, stop, user};

/// Returns what the servers show of the plugin, and each call that it got, in order.
fn life_of_a_volume(is_ours: bool) -> Result<(Value, Vec<String>), Missing> {
    let cluster = Cluster::new(Release::Current)?;
    let (_engine, plugin) = (Engine::start(&cluster)?, TestPlugin::new(&cluster));
    cluster.start_servers(1, "");
    // AppArmor forbids mounts, and Nomad's client lets any task turn it off.
    let allowed = if is_ours { "allow_security_opts = [\"apparmor=unconfined\"]" } else { "" };
    cluster.configure_either(&format!("plugin \"docker\" {{ config {{\nallow_caps = [\"all\"]\n{allowed}\nvolumes {{ enabled = true }}\n}} }}"));
    let _nomads = (!is_ours).then(|| {
        cluster.share_data_dir();
        cluster.start_nomads_client()
    });
    if is_ours {
        cluster.start_agent();
    }
    let binds =
        [cluster.path("shared"), TestPlugin::program()].map(|path| format!("{0}:{0}", path.display()));
    let task = plugin_task(&plugin).by(Driver::Docker).with_config(&format!(
        "cap_add = [\"sys_admin\"]\nsecurity_opt = [\"apparmor=unconfined\"]\nvolumes = {binds:?}"
    ));
    run_plugin(&cluster, "disks", task.with("kill_timeout = \"1s\""));

    let details = "secrets { key = \"open\" }\nparameters { speed = \"high\" }\nmount_options {\nfs_type = \"ext4\"\nmount_flags = [\"noatime\"]\n}\n\
                   topology_request {\nrequired {\ntopology {\nsegments { rack = \"one\" }\n}\n}\n}";
    create(&cluster, "disks", "data", &format!("capacity_min = \"1MiB\"\n{details}"));
    let writer = Task::shell("echo kept > /data/file; exec sleep 1000")
        .by(Driver::Docker)
        .with("kill_timeout = \"1s\"");
    cluster.register(user(
        "service",
        "writer",
        "data",
        &format!("{WRITER}\nmount_options {{ mount_flags = [\"sync\"] }}"),
        writer,
    ));
    let alloc = cluster.await_one("writer", "running");
    wait_until("its file", || read(plugin.directory.join("volumes/data/file")) == "kept\n");
    create(&cluster, "disks", "data", &format!("capacity_min = \"2MiB\"\n{details}"));
    stop(&cluster, "writer");
    wait_until("the claim to go", || claims(&cluster, "data") == 0);

    let nomad = |line: &str| cluster.nomad(&line.split(' ').collect::<Vec<_>>()).success();
    assert_mentions!(
        nomad("volume snapshot create -secret key=open -parameter full=yes data first"),
        "snap",
        "true"
    );
    assert_mentions!(nomad("volume snapshot list -plugin disks -secret key=open"), "snap");
    nomad("volume snapshot delete -secret key=open disks snap");
    assert_eq!(
        cluster.api("GET", "/v1/volumes/external?plugin_id=disks")["Volumes"][0]["ExternalID"],
        "data"
    );
    nomad("volume delete -secret key=open data");
    assert_eq!(plugin.faults(), "");

    let mut node = cluster.await_node(&cluster, "ready");
    let shown = ["CSIControllerPlugins", "CSINodePlugins"].map(|role| {
        let mut plugin = node[role]["disks"].take();
        ["AllocID", "UpdateTime"].into_iter().for_each(|key| plugin[key] = Value::Null);
        plugin
    });
    // Nomad's client drops the secrets of a detach, though CSI asks for them.
    let plain = |call: String| match call.starts_with("ControllerUnpublish") {
        true => call.replace(r#"{"key": "open"}"#, "{}"),
        false => call.replace(&alloc.id, "ALLOC"),
    };
    // The servers and the client both release a claim, so those calls may come twice.
    let mut calls: Vec<String> = Vec::new();
    for call in plugin.calls("").into_iter().map(plain) {
        calls.extend((!calls.contains(&call)).then_some(call));
    }
    stop(&cluster, "disks");
    cluster.await_one("disks", "complete");
    Ok((shown.to_vec().into(), calls))
}

#[test]
fn a_plugin_gets_the_calls_that_nomads_client_makes_and_is_reported_alike() {
    let (theirs, ours) = (need!(life_of_a_volume(false)), need!(life_of_a_volume(true)));

    assert_eq!(ours.0, theirs.0);
    assert!(theirs.1.len() >= 14, "{:#?}", theirs.1);
    assert!(
        ours.1 == theirs.1,
        "{}",
        similar::TextDiff::from_lines(&theirs.1.join("\n"), &ours.1.join("\n")).unified_diff()
    );
}
