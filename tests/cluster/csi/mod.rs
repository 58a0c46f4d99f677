//! CSI volumes, from the plugin of the program `plugin`.

mod chaos;
mod faults;
mod parity;

use taskward_tests::{Cluster, Driver, Job, Missing, Task, TestPlugin, mounts_under, names, wait_until};

const WRITER: &str = "access_mode = \"single-node-writer\"\nattachment_mode = \"file-system\"";
const WRITERS: &str = "access_mode = \"multi-node-multi-writer\"\nattachment_mode = \"file-system\"";
const READERS: &str = "access_mode = \"multi-node-reader-only\"\nattachment_mode = \"file-system\"";

/// A cluster with the plugin `disks`, which runs under `raw_exec`.
fn start() -> Result<(Cluster, TestPlugin), Missing> {
    let cluster = Cluster::start("")?;
    let plugin = TestPlugin::new(&cluster);
    run_plugin(&cluster, "disks", plugin_task(&plugin));
    Ok((cluster, plugin))
}

fn plugin_task(plugin: &TestPlugin) -> Task {
    Task::command(&TestPlugin::program().to_string_lossy(), &["csi", &plugin.directory.to_string_lossy()])
}

fn run_plugin(cluster: &Cluster, id: &str, task: Task) {
    let task = task.with(&format!("csi_plugin {{\nid = {id:?}\ntype = \"monolith\"\n}}"));
    cluster.register(Job::service(id, task).restart(1000, "10ms", "1h", "delay"));
    wait_until("the plugin to be healthy", || {
        let all = cluster.api("GET", "/v1/plugins?type=csi");
        all.as_array()
            .into_iter()
            .flatten()
            .any(|it| it["ID"] == id && it["NodesHealthy"] == 1 && it["ControllersHealthy"] == 1)
    });
}

fn create(cluster: &Cluster, plugin: &str, id: &str, more: &str) {
    let capabilities =
        [WRITER, WRITERS, READERS].map(|modes| format!("capability {{\n{modes}\n}}\n")).concat();
    let file = cluster.job_file(format!(
        "type = \"csi\"\nid = {id:?}\nname = {id:?}\nplugin_id = {plugin:?}\n{capabilities}{more}"
    ));
    cluster.nomad(&["volume", "create", &file]).success();
}

/// A job whose task has the volume at `/data`.
fn user(kind: &str, name: &str, volume: &str, modes: &str, task: Task) -> Job {
    let task = task.with("volume_mount {\nvolume = \"v\"\ndestination = \"/data\"\n}");
    Job::new(kind, name, task)
        .with(format!("volume \"v\" {{\ntype = \"csi\"\nsource = {volume:?}\n{modes}\n}}"))
}

fn script(text: &str) -> Task {
    Task::shell(text).by(Driver::Exec)
}

fn claims(cluster: &Cluster, volume: &str) -> usize {
    let volume = cluster.api("GET", &format!("/v1/volume/csi/{volume}"));
    ["ReadAllocs", "WriteAllocs"].map(|kind| volume[kind].as_object().map_or(0, |all| all.len())).iter().sum()
}

fn mounts(cluster: &Cluster) -> usize {
    mounts_under(&cluster.data_dir().join("csi/volumes")).len()
}

#[track_caller]
fn await_released(cluster: &Cluster, plugin: &TestPlugin, volumes: &[&str]) {
    wait_until("no claim to be left", || {
        names(cluster.data_dir().join("records/csi-claims-v1")).iter().all(|name| name.ends_with(".new"))
            && volumes.iter().all(|volume| claims(cluster, volume) == 0)
    });
    assert_eq!((mounts(cluster), plugin.faults()), (0, String::new()));
    assert!(names(&plugin.directory).iter().all(|name| !name.starts_with("attached-")));
}

fn stop(cluster: &Cluster, job: &str) {
    cluster.nomad(&["job", "stop", "-detach", job]).success();
}
