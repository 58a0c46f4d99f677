//! The driver of the program `plugin`.

use taskward_grpc::Code;
use taskward_tests::{
    Job, Missing, Node, Signal, Task, TestPlugin, assert_mentions, need, wait_until, write,
};

const FILE: &str = "some-file";

fn start() -> Result<(Node, TestPlugin), Missing> {
    let node = Node::new()?;
    let plugin = TestPlugin::new(&node);
    configure(&node, &plugin, "zones = 3");
    node.start_agent();
    Ok((node, plugin))
}

fn configure(node: &Node, plugin: &TestPlugin, config: &str) {
    let body = format!("args = [\"driver\", {:?}]\nconfig {{ {config} }}", plugin.directory);
    node.configure(&node.install_plugin(FILE, &TestPlugin::program(), &body));
}

fn task() -> Task {
    Task::of("remote", "text = \"job ${NOMAD_JOB_ID}\"")
}

#[test]
fn a_task_with_no_process_has_the_plugins_word_through_the_death_of_everything() {
    let (node, plugin) = need!(start());
    node.submit(
        Job::batch("far", task())
            .with("constraint {\nattribute = \"${attr.driver.remote.disk}\"\nvalue = \"3GB\"\n}"),
    );
    let alloc = node.await_status("far", "running");
    node.await_output("far", "job far");
    node.await_alloc("far", "have the plugin's event", |it| {
        it.events("Driver").iter().any(|it| it.display_message == "Found a place for it")
    });
    assert_eq!(node.usage("far")["MemoryStats"]["RSS"], 4096);

    let first = node.plugin(FILE);
    node.kill_both();
    first.kill();
    node.start_agent();
    node.cli(&["signal", "-s", "SIGUSR1", "far"]).success();
    plugin.await_calls("SignalTask", 1);
    assert_eq!(node.alloc("far").client_status, "running");
    write(plugin.directory.join(format!("exit-{}", alloc.id)), "7");

    assert_eq!(node.await_status("far", "failed").main().exit(), (7, 0));
    plugin.await_calls("DestroyTask", 1);
    assert_eq!(["StartTask", "RecoverTask", "SetConfig"].map(|method| plugin.calls(method).len()), [1, 1, 2]);
}

#[test]
fn a_stop_goes_through_the_plugin_and_ends_in_time_even_if_that_hangs() {
    let (node, plugin) = need!(start());
    for (name, expected) in [("heard", "stopped"), ("unheard", "unknown")] {
        node.submit(Job::service(name, task().with("kill_timeout = \"1s\"\nkill_signal = \"SIGQUIT\"")));
        node.await_status(name, "running");

        node.cli(&["stop", name]).success();

        assert_eq!(node.await_end(name).detail("cause"), expected);
        plugin.hang("StopTask");
    }
    assert_mentions!(plugin.calls("StopTask")[0], "SIGQUIT");
}

#[test]
fn a_start_outlives_the_agent_and_is_never_repeated_if_the_plugin_dies_in_it() {
    let (node, plugin) = need!(start());
    plugin.hang("StartTask");
    node.submit(Job::service("slow", task()));
    node.await_why("slow", &["the remote plugin to start it"]);
    let process = node.plugin(FILE);
    node.kill_both();
    plugin.mend();
    node.start_agent();
    node.await_status("slow", "running");
    assert_eq!((node.plugin(FILE).pid, plugin.calls("StartTask").len()), (process.pid, 1));

    plugin.hang("StartTask");
    node.submit(Job::batch("doubtful", task()));
    plugin.await_calls("StartTask", 2);
    process.kill();

    assert_mentions!(node.await_end("doubtful").display_message, "it may have run");
    assert_eq!((plugin.calls("StartTask").len(), &*node.alloc("slow").client_status), (2, "running"));
}

#[test]
fn a_frozen_plugin_delays_no_other_driver_and_is_replaced() {
    let (node, plugin) = need!(start());
    node.submit(Job::service("first", task()));
    node.await_status("first", "running");
    let frozen = node.plugin(FILE);

    frozen.signal(Signal::SIGSTOP);
    node.submit(Job::service("second", task()));

    node.run_short_job("other");
    assert!(frozen.is_alive());
    node.await_status("second", "running");
    assert!(!frozen.is_alive());
    assert_eq!((plugin.calls("StartTask").len(), node.alloc("second").main().restarts), (2, 0));
}

#[test]
fn a_process_that_the_plugin_forks_is_watched_in_its_runs_own_cgroup() {
    let (node, _plugin) = need!(start());
    let (puppet, program) = (node.puppet("child"), taskward_tests::workload());
    let script = format!("exec {} '{}'", program.display(), puppet.obey());
    node.submit(Job::batch("near", task().with(&format!("env {{ SCRIPT = {script:?} }}"))));
    let alloc = node.await_status("near", "running");
    let process = puppet.process();
    assert_mentions!(format!("{:?}", taskward_tests::Cgroup::of(process.pid)), alloc.id);

    node.plugin(FILE).kill();
    process.signal(Signal::SIGUSR2);

    assert_eq!(node.await_end("near").signal, Signal::SIGUSR2 as i32);
}

#[test]
fn faults_in_a_job_a_start_or_the_configuration_name_their_cause() {
    let (node, plugin) = need!(start());
    let typo = node.job_file(Job::batch("typo", Task::of("remote", "txt = 1")));
    assert_mentions!(node.cli(&["run", &typo]).failure(), "no setting `txt`; did you mean `text`?");
    let validated = node.cli(&["validate", &typo]);
    assert_mentions!(validated.text(), "\"remote\" is not built in", "could not be checked");
    validated.success();
    assert_mentions!(
        node.refusal(Job::batch("typo", Task::of("dokcer", ""))),
        "no driver named \"dokcer\"",
        "it has raw_exec, exec",
        "remote;"
    );

    plugin.fail("StartTask", Code::Unknown);
    node.submit(Job::batch("refused", task()));
    assert_mentions!(node.await_event("refused", "Driver Failure").display_message, "the test says so");

    let earlier = node.plugin(FILE);
    node.end_agent(Signal::SIGTERM).success();
    configure(&node, &plugin, "zones = \"many\"");
    node.start_agent();
    node.await_log("`zones` must be of the type number");
    wait_until("the earlier process to end", || !earlier.is_alive());
}
