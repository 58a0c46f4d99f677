//! The commands of the fixed interface, and the HTTP port.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use taskward_tests::{Job, Node, Task, assert_mentions, need, read};

#[test]
fn run_waits_for_a_batch_job_and_its_status_is_the_jobs() {
    let node = need!(Node::start(""));
    let file = |name, step| node.job_file(Job::batch(name, Task::workload(&[step])));

    node.cli(&["run", &file("good", "exit 0")]).success();
    assert_eq!(node.alloc("good").client_status, "complete");

    assert_mentions!(node.cli(&["run", &file("bad", "exit 73")]).failure(), 73);
    let bad = node.alloc("bad");
    assert_eq!(bad.client_status, "failed");
    assert_mentions!(node.why("bad"), 73);
    assert_mentions!(node.why(&bad.id), 73);
}

#[test]
fn run_returns_once_a_service_is_up_and_fails_if_it_dies_at_once() {
    let node = need!(Node::start(""));
    let file = |name, step| node.job_file(Job::service(name, Task::workload(&[step])));

    node.cli(&["run", &file("good", "hold")]).success();
    assert_eq!(node.alloc("good").client_status, "running");

    node.cli(&["run", &file("bad", "exit 1")]).failure();
}

#[test]
fn run_takes_variables_from_flags_and_files() {
    let node = need!(Node::start(""));
    let job = Job::batch("greet", Task::workload(&["say ${var.a} ${var.b} ${var.c}"]));
    let declared = ["a", "b", "c"].map(|name| format!("variable {name:?} {{ default = \"default\" }}\n"));
    let variables = node.path("values.hcl");
    fs::write(&variables, "b = \"file\"\n").unwrap();

    let file = node.job_file(format!("{}{job}", declared.concat()));
    node.cli(&["run", &file, "--var", "a=flag", "--var-file", variables.to_str().unwrap()]).success();

    node.await_output("greet", "flag file default\n");
}

#[test]
fn run_takes_json_with_or_without_the_wrapper() {
    let node = need!(Node::start(""));
    let job = |id| {
        let config = json!({"command": "/bin/sh", "args": ["-c", "echo $NOMAD_JOB_ID"]});
        let task = json!({"Name": "main", "Driver": "raw_exec", "Config": config});
        json!({"ID": id, "Type": "batch", "TaskGroups": [{"Name": "group", "Tasks": [task]}]})
    };
    for (id, body) in [("bare", job("bare")), ("wrapped", json!({"Job": job("wrapped")}))] {
        let path = node.path(&format!("{id}.json"));
        fs::write(&path, body.to_string()).unwrap();

        node.cli(&["run", path.to_str().unwrap()]).success();

        node.await_output(id, &format!("{id}\n"));
    }
}

/// `file:line` of the first line that holds the text.
fn place(file: &str, text: &str) -> String {
    let index = read(file).lines().position(|line| line.contains(text)).expect("the text is in the file");
    format!("{}:{}", file.rsplit('/').next().unwrap_or(file), index + 1)
}

#[test]
fn a_feature_we_lack_is_refused_by_run_and_a_warning_in_validate_with_its_name_and_line() {
    let node = need!(Node::start(""));
    let with = |hcl| Job::batch("lacking", Task::shell("true").with(hcl)).to_string();
    for (feature, job) in [
        ("device", with("resources {\ndevice \"gpu\" {}\n}")),
        ("gcs", with("artifact {\nsource = \"gcs::x\"\n}")),
    ] {
        let file = node.job_file(job);

        assert_mentions!(node.cli(&["run", &file]).failure(), feature, place(&file, feature));

        let validated = node.cli(&["validate", &file]);
        assert_mentions!(validated.text(), feature, place(&file, feature));
        validated.success();
    }
    assert!(node.all_allocs().is_empty());
}

#[test]
fn settings_that_are_not_enforced_are_accepted_with_a_warning() {
    let node = need!(Node::start(""));
    let job = Job::service("web", Task::workload(&["hold"]).with("resources { iops = 64 }"));

    let outcome = node.cli(&["run", "--detach", &node.job_file(job)]);

    assert_mentions!(outcome.text(), "`iops`");
    outcome.success();
    node.await_status("web", "running");
}

#[test]
fn reschedule_and_update_get_no_warning() {
    let node = need!(Node::new());
    let job = Job::service("web", Task::workload(&["hold"]))
        .reschedule("delay = \"30s\"")
        .update("max_parallel = 1");

    let outcome = node.cli(&["validate", &node.job_file(job)]);

    let text = outcome.text();
    assert!(!text.contains("reschedule") && !text.contains("update"), "{text}");
    outcome.success();
}

#[test]
fn validate_needs_no_agent_and_shows_where_a_mistake_is() {
    let node = need!(Node::new());
    let good = node.job_file(Job::batch("fine", Task::shell("true").with("resources { cpu = 100 }")));
    let bad = node.job_file(Job::batch("typo", Task::shell("true").with(r#"kill_timout = "1s""#)));

    // The warning must not get into the JSON.
    let printed: Value = node.json(&["validate", &good, "--json"]);
    assert_eq!(printed["Job"]["ID"], "fine");
    assert_eq!(printed["Job"]["TaskGroups"][0]["Tasks"][0]["Driver"], "raw_exec");

    assert_mentions!(node.cli(&["validate", &bad]).failure(), place(&bad, "kill_timout"), "kill_timeout");
}

#[test]
fn status_lists_every_job_or_one() {
    let node = need!(Node::start(""));
    assert!(node.all_allocs().is_empty());
    node.service("apples", &[]);
    node.service("pears", &[]);

    assert_mentions!(node.cli(&["status"]).success(), "apples", "pears", "running");
    let one = node.cli(&["status", "apples"]).success();
    assert!(one.contains("apples") && !one.contains("pears"), "{one}");
    assert_eq!((node.all_allocs().len(), node.allocs("pears").len()), (2, 1));
}

#[test]
fn an_unknown_job_is_an_error_that_names_it() {
    let node = need!(Node::start(""));
    for command in ["stop", "logs", "why", "restart", "dispatch"] {
        assert_mentions!(node.cli(&[command, "nonesuch"]).failure(), "nonesuch");
    }
}

#[test]
fn a_command_that_needs_an_agent_says_so_when_there_is_none() {
    let node = need!(Node::new());
    assert_mentions!(node.cli(&["status"]).failure(), "agent");
}

#[test]
fn the_data_directory_may_come_from_the_environment_and_holds_the_fixed_files() {
    let node = need!(Node::start(""));
    node.service("web", &[]);
    let data = node.data_dir();

    let status = node.spawn(node.bare_command(&["status"]).env("TASKWARD_DATA_DIR", &data)).finish();

    assert_mentions!(status.success(), "web");
    assert_eq!(read(data.join("agent.pid")).trim(), node.agent().pid.to_string());
    assert!(data.join("state.db").is_file());
    assert_eq!(fs::metadata(data.join("api.sock")).unwrap().permissions().mode() & 0o007, 0);
}

#[test]
fn a_second_agent_on_the_same_data_directory_is_refused_and_disturbs_nothing() {
    let node = need!(Node::start(""));
    let (web, supervisor) = (node.service("web", &[]).process(), node.supervisor());

    assert_mentions!(node.cli(&["agent"]).failure(), node.data_dir().display());

    assert_eq!(read(node.data_dir().join("agent.pid")).trim(), node.agent().pid.to_string());
    assert!(web.is_alive() && supervisor.is_alive());
    node.await_status("web", "running");
}

#[test]
fn doctor_reports_on_the_host_without_an_agent() {
    let node = need!(Node::new());
    assert_mentions!(node.cli(&["doctor"]).stdout, "cgroup", "BPF", "pidfd");
}

#[test]
fn the_http_port_serves_metrics_and_health_and_nothing_of_a_job() {
    let node = need!(Node::start(""));
    node.service("web", &[]);
    node.submit(Job::batch("bad", Task::workload(&["exit 1"])));
    let failed = node.await_status("bad", "failed");

    assert_eq!(node.http("GET", "/v1/agent/health").0, 200);
    for status in ["running", "failed"] {
        node.await_metric("taskward_allocations", &[("status", status)], 1.0);
    }
    assert_eq!(node.metric("taskward_allocations", &[]), 2.0);
    assert_eq!(node.metric("taskward_task_exits_total", &[]), 1.0);

    let logs = format!("/v1/client/fs/logs/{}?task=main&type=stdout", failed.id);
    for (method, path) in
        [("GET", "/v1/job/web"), ("GET", &logs), ("DELETE", "/v1/job/web"), ("POST", "/v1/jobs")]
    {
        assert!(matches!(node.http(method, path).0, 403..=405), "{method} {path} is served");
    }
    assert_eq!(node.alloc("web").desired_status, "run");
}
