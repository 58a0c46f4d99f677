//! One node, moved from Nomad's client to Taskward and back.

use serde_json::Value;
use taskward_tests::{
    Cluster, Job, Node, Release, Running, Signal, Task, assert_mentions, guide_commands, need, read,
    wait_for, wait_until, write,
};

use crate::QUICK_MIGRATION;

/// Each allocation adds a line to each file, and prints all of them.
fn database() -> Job {
    let script = "for file in local/rows $NOMAD_ALLOC_DIR/data/rows; do echo ${node.unique.name} >> $file; done; \
        echo $(cat local/rows) / $(cat $NOMAD_ALLOC_DIR/data/rows) > local/all; exec sleep 1000";
    Job::service("db", Task::shell(script)).with("ephemeral_disk { migrate = true }").with(QUICK_MIGRATION)
}

fn stop(client: Running) {
    client.process().signal(Signal::SIGINT);
    client.finish().text();
}

#[test]
fn a_node_moves_to_taskward_and_back_and_loses_no_data() {
    let cluster = need!(Cluster::new(Release::Current));
    let spare = need!(cluster.neighbour());
    cluster.start_servers(1, "");
    let allocs = cluster.path("allocs");
    cluster.configure_either(&format!("name = \"own\"\nclient {{ alloc_dir = {allocs:?} }}"));
    cluster.configure_for_either(&spare, "name = \"spare\"\nports { http = 4656 }");
    let config = cluster.path("config/test.hcl").to_string_lossy().into_owned();
    let rows = |expected: &str| {
        wait_until(&format!("the rows {expected}"), || {
            let running = cluster.placed("db").into_iter().filter(|it| it.client_status == "running");
            running
                .map(|it| cluster.nomad(&["alloc", "fs", &it.id, "main/local/all"]).stdout)
                .any(|all| all == format!("{expected} / {expected}\n"))
        })
    };
    let drain = |node: &Node| {
        cluster.drain(node, &["-force"]);
        cluster.await_drained(node);
    };
    let enable = |node: &Node| {
        drop(cluster.nomad(&["node", "eligibility", "-enable", &Cluster::node_id(node)]).success())
    };
    // Nomad's `raw_exec` mounts nothing, so the volume shows in where the job is placed and in its files.
    let keeper = Job::service("keeper", crate::idle())
        .with("volume \"data\" {\ntype = \"host\"\nsource = \"data\"\naccess_mode = \"single-node-multi-writer\"\n}")
        .with(QUICK_MIGRATION);

    let client = cluster.start_nomads_client();
    write(
        cluster.path("volume.hcl"),
        "type = \"host\"\nname = \"data\"\nplugin_id = \"mkdir\"\ncapability {\naccess_mode = \"single-node-multi-writer\"\nattachment_mode = \"file-system\"\n}",
    );
    cluster.nomad(&["volume", "create", &cluster.path("volume.hcl").to_string_lossy()]).success();
    cluster.nomad(&["node", "meta", "apply", "-node-id", &Cluster::node_id(&cluster), "rack=r7"]).success();
    let id = cluster.api("GET", "/v1/volumes?type=host")[0]["ID"].as_str().unwrap().to_owned();
    let volume = || cluster.api("GET", &format!("/v1/volume/host/{id}"));
    let kept = format!("{}/kept", volume()["HostPath"].as_str().unwrap());
    write(&kept, "precious\n");
    cluster.register(database());
    cluster.register(&keeper);
    rows("own");
    cluster.await_one("keeper", "running");
    let _spare_client = cluster.spawn_nomads_client_on(&spare);
    cluster.await_node(&spare, "ready");

    let preflight = || cluster.cli(&["preflight", "--config", &config, "--json"]);
    let findings: Vec<Value> = serde_json::from_str(&preflight().success()).unwrap();
    let working: Vec<_> =
        findings.iter().filter(|it| it["Verdict"] == "works").map(|it| &it["Subject"]).collect();
    assert_eq!(working, ["host volume \"data\"", "job \"db\"", "job \"keeper\""]);
    let unsupported = Job::service(
        "odd",
        crate::idle().template("local/x", "{{ if false }}{{ plugin \"x\" }}{{ end }}", ""),
    )
    .with("count = 0");
    cluster.register(unsupported);
    assert_mentions!(
        cluster.cli(&["preflight", "--config", &config, "--cluster"]).failure(),
        "BREAKS   job \"odd\"",
        "`plugin`"
    );
    assert!(!cluster.data_dir().join("records").exists());

    drain(&cluster);
    rows("own spare");
    stop(client);
    cluster.start_agent();
    cluster.await_log("joined the cluster");
    enable(&cluster);
    drain(&spare);
    rows("own spare own");
    assert_eq!(cluster.await_node(&cluster, "ready")["Meta"]["rack"], "r7");
    let mount = "volume_mount {\nvolume = \"data\"\ndestination = \"/data\"\n}";
    let writer = Task::shell("echo more >> /data/kept").by(taskward_tests::Driver::Exec).with(mount);
    std::os::unix::fs::chown(&kept, Some(65534), None).unwrap();
    std::os::unix::fs::chown(volume()["HostPath"].as_str().unwrap(), Some(65534), None).unwrap();
    cluster.register(
        Job::batch("writer", writer).with("volume \"data\" {\ntype = \"host\"\nsource = \"data\"\naccess_mode = \"single-node-multi-writer\"\n}"),
    );
    assert!(allocs.join(cluster.await_one("writer", "complete").id).is_dir());
    cluster.await_one("keeper", "running");

    enable(&spare);
    drain(&cluster);
    rows("own spare own spare");
    cluster.cli(&["teardown"]).success();
    let _client = cluster.spawn_nomads_client();
    wait_for("Nomad's client", || {
        cluster.await_node(&cluster, "ready")["Attributes"]["taskward.version"].is_null().then_some(())
    });
    enable(&cluster);
    drain(&spare);
    rows("own spare own spare own");
    cluster.await_one("keeper", "running");
    assert_eq!((read(&kept), volume()["State"].take()), ("precious\nmore\n".into(), "ready".into()));
}

#[test]
fn the_guide_works_as_it_is_written() {
    let cluster = need!(Cluster::new(Release::Current));
    cluster.start_servers(1, "");
    cluster.configure_either("");
    let (mut client, mut output) = (Some(cluster.start_nomads_client()), String::new());
    let (ours, nomads) = (cluster.path("config"), cluster.path("nomad.d"));
    std::fs::create_dir(&nomads).unwrap();
    std::fs::rename(ours.join("test.hcl"), nomads.join("test.hcl")).unwrap();

    for line in guide_commands("moving-a-node").lines() {
        let line = line
            .replace("/etc/nomad.d", &nomads.to_string_lossy())
            .replace("/etc/taskward.d", &ours.to_string_lossy());
        // The test plays systemd's part.
        match &line.split(' ').collect::<Vec<_>>()[..] {
            ["systemctl", "disable", "--now", "nomad"] => stop(client.take().unwrap()),
            ["systemctl", "restart", "taskward"] => {
                cluster.start_agent();
                cluster.await_log("joined the cluster");
            }
            ["systemctl", "disable", "taskward"] => {}
            ["systemctl", "enable", "--now", "nomad"] => {
                client = Some(cluster.spawn_nomads_client());
                wait_until("Nomad's client", || {
                    cluster.await_node(&cluster, "ready")["Attributes"]["taskward.version"].is_null()
                });
            }
            ["nomad", words @ ..] => output += &cluster.nomad_at_node(words).success(),
            ["taskward", words @ ..] => output += &cluster.cli(words).success(),
            ["cp", ..] => {
                _ = cluster.spawn(cluster.outsider("sh".as_ref()).args(["-c", &line])).finish().success()
            }
            _ => panic!("the test does not know how to run {line:?}"),
        }
    }

    assert_mentions!(output, "taskward.version");
    assert_eq!(cluster.await_node(&cluster, "ready")["SchedulingEligibility"], "eligible");
}

#[test]
fn a_sticky_disk_that_nomads_client_left_on_the_node_is_taken_over() {
    let cluster = need!(Cluster::new(Release::Current));
    cluster.start_servers(1, "");
    cluster.configure_either("name = \"own\"");
    let client = cluster.start_nomads_client();
    cluster.register(database().reschedule(crate::QUICK_RESCHEDULE));
    let all = || read(cluster.alloc_dir(&cluster.await_one("db", "running")).join("main/local/all"));
    wait_until("its first row", || all() == "own / own\n");
    // Nomad's client must not see the replacement.
    cluster.nomad(&["node", "eligibility", "-disable", &Cluster::node_id(&cluster)]).success();
    cluster.nomad(&["alloc", "signal", "-s", "SIGKILL", &cluster.await_one("db", "running").id]).success();
    cluster.await_one("db", "failed");
    stop(client);
    cluster.start_agent();
    cluster.await_log("joined the cluster");
    cluster.nomad(&["node", "eligibility", "-enable", &Cluster::node_id(&cluster)]).success();
    wait_until("both rows", || all() == "own own / own own\n");
}
