//! Volumes of sandboxes, while plugins hang, fail and restart.

use taskward_grpc::Code;
use taskward_tests::{Job, Node, Signal, Task, TestPlugin, assert_mentions, need, read, wait_until};

use super::*;

#[test]
fn data_reaches_a_later_allocation_and_each_index_has_its_own_volume() {
    let (cluster, plugin) = need!(start());
    ["data[0]", "data[1]"].into_iter().for_each(|id| create(&cluster, "disks", id, ""));
    let each = |name, modes: &str, text| {
        user("batch", name, "data", &format!("{modes}\nper_alloc = true"), script(text)).with("count = 2")
    };

    cluster.register(each("writer", WRITER, "echo $NOMAD_ALLOC_INDEX > /data/file"));
    cluster.await_placed("writer", 2, "complete");
    await_released(&cluster, &plugin, &["data[0]", "data[1]"]);
    cluster.register(each(
        "reader",
        &format!("{READERS}\nread_only = true"),
        "test $(cat /data/file) = $NOMAD_ALLOC_INDEX && ! touch /data/file",
    ));
    cluster.await_placed("reader", 2, "complete");

    await_released(&cluster, &plugin, &["data[0]", "data[1]"]);
    cluster.nomad(&["system", "gc"]).success();
    cluster.cli(&["gc"]).success();
    assert_eq!(read(plugin.directory.join("volumes/data[1]/file")), "1\n");
}

#[test]
fn a_hung_plugin_holds_up_only_its_own_volumes_and_a_claim_outlasts_its_mount() {
    let (cluster, plugin) = need!(start());
    let other = TestPlugin { directory: cluster.path("shared/other") };
    std::fs::create_dir(&other.directory).unwrap();
    run_plugin(&cluster, "others", plugin_task(&other));
    create(&cluster, "disks", "data", "");
    create(&cluster, "others", "spare", "");

    plugin.hang("NodeStageVolume");
    cluster.register(user("service", "db", "data", WRITER, script("exec sleep 1000")));
    cluster.await_one("db", "pending");
    plugin.await_calls("NodeStageVolume", 1);
    cluster.await_why("db", &["volume \"data\"", "the plugin \"disks\" has not answered NodeStageVolume"]);
    cluster.register(user("batch", "errand", "spare", WRITER, script("true")));
    cluster.await_one("errand", "complete");
    plugin.mend();
    cluster.await_one("db", "running");

    plugin.fail("NodeUnpublishVolume", Code::Internal);
    stop(&cluster, "db");
    cluster.await_status("db", "complete");
    cluster
        .await_why("db", &["not released yet", "NodeUnpublishVolume failed with Internal: the test says so"]);
    cluster.kill_both();
    cluster.start_agent();
    plugin.await_calls("NodeUnpublishVolume", plugin.calls("NodeUnpublishVolume").len() + 2);
    assert_eq!((claims(&cluster, "data"), plugin.calls("ControllerUnpublish").len()), (1, 0));
    assert_eq!(
        cluster.placed("db")[0].client_status,
        "running",
        "servers that knew of its end would detach it"
    );
    plugin.mend();
    cluster.await_one("db", "complete");
    await_released(&cluster, &plugin, &["data", "spare"]);
}

#[test]
fn a_shared_volume_is_staged_once_and_stays_attached_until_its_last_user_has_ended() {
    let (cluster, plugin) = need!(start());
    create(&cluster, "disks", "data", "");
    let linger = "if [ $NOMAD_ALLOC_INDEX = 1 ]; then trap '' INT; fi; touch /data/up-$NOMAD_ALLOC_INDEX; until [ -e /data/go ]; do sleep 0.05; done";
    cluster.register(
        user("service", "pair", "data", WRITERS, script(linger).with("kill_timeout = \"30s\""))
            .with("count = 2"),
    );
    wait_until("both to run", || taskward_tests::names(plugin.directory.join("volumes/data")).len() == 2);

    stop(&cluster, "pair");

    cluster.await_why("pair", &["which is ending too, still has it mounted"]);
    taskward_tests::write(plugin.directory.join("volumes/data/go"), "");
    await_released(&cluster, &plugin, &["data"]);
    assert_eq!(
        ["NodeStage", "NodePublish", "NodeUnstage"].map(|method| plugin.calls(method).len()),
        [1, 2, 1]
    );
}

#[test]
fn a_failed_mount_names_its_cause_and_leaves_nothing() {
    let (cluster, plugin) = need!(start());
    create(&cluster, "disks", "data", "");
    plugin.fail("NodePublishVolume", Code::InvalidArgument);

    cluster.register(user("batch", "db", "data", WRITER, script("true")));

    let failure = cluster.await_one("db", "failed").main().only("Driver Failure").display_message.clone();
    assert_mentions!(failure, "\"data\"", "NodePublishVolume failed with InvalidArgument");
    await_released(&cluster, &plugin, &["data"]);
}

#[test]
fn after_a_reboot_a_volume_is_mounted_again_before_its_task_starts() {
    let (cluster, plugin) = need!(start());
    create(&cluster, "disks", "data", "");
    let file = plugin.directory.join("volumes/data/boots");
    cluster.register(user(
        "service",
        "db",
        "data",
        WRITER,
        script("echo up >> /data/boots; exec sleep 1000"),
    ));
    wait_until("the first run", || read(&file) == "up\n");

    let _ = cluster.end_agent(Signal::SIGKILL);
    cluster.lose_power();
    cluster.boot();

    wait_until("the second run", || read(&file) == "up\nup\n");
    assert_eq!(cluster.placed("db").len(), 1);
    stop(&cluster, "db");
    await_released(&cluster, &plugin, &["data"]);
}

#[test]
fn a_plugin_that_never_answers_is_restarted_and_a_single_machine_refuses_csi() {
    let cluster = need!(taskward_tests::Cluster::start(""));
    let silent = Job::service(
        "silent",
        crate::idle().with("csi_plugin {\nid = \"p\"\ntype = \"node\"\nhealth_timeout = \"1s\"\n}"),
    );
    cluster.register(&silent);
    let events = format!("{:?}", cluster.await_one("silent", "failed").main().events);
    assert_mentions!(events, "CSI plugin was not healthy within 1s");

    let alone: Node = need!(cluster.neighbour());
    alone.configure("taskward { http = false }");
    alone.start_agent();
    assert_mentions!(alone.refusal(silent), "a CSI plugin needs Nomad's servers");
    assert_mentions!(
        alone.refusal(user("batch", "db", "data", WRITER, Task::shell("true").by(Driver::Exec))),
        "a CSI volume needs Nomad's servers"
    );
}
