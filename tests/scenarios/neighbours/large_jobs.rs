//! Jobs that are large, or that are small and would be costly.

use std::io::Write;
use std::os::unix::net::UnixStream;

use rustix::process::Resource;
use serde_json::{Value, json};
use taskward_tests::edges::{self, EDGES};
use taskward_tests::{
    Bystander, Endpoint, Job, Node, Signal, Task, assert_mentions, limited, names, need, wait_until,
};

use super::{peak_megabytes, sleeper};

const MEMORY_CAP: u64 = 512 << 20;

fn submit(node: &Node, job: &Value) -> Result<String, String> {
    Endpoint::Socket(node.api_socket()).try_call("POST", "/v1/jobs", &json!({"Job": job}).to_string())
}

#[test]
fn jobs_at_every_limit_are_accepted_and_restored_and_those_past_it_refused_under_a_cap_on_memory() {
    let node = need!(Node::new());
    node.start_agent_with_limit(Resource::Data, MEMORY_CAP);
    let bystander = Bystander::start(&node);
    for (index, edge) in EDGES.iter().enumerate() {
        let [at, past] = [edge.limit, edge.limit + 1].map(|size| {
            let mut job = edges::plain(&format!("edge-{index}"));
            (edge.grow)(&mut job, size);
            submit(&node, &job)
        });
        assert!(at.is_ok(), "{}: {at:?}", edge.name);
        assert_mentions!(past.expect_err(edge.name), "400", edge.name);
    }
    bystander.assert_unharmed();

    let _ = node.end_agent(Signal::SIGKILL);
    node.start_agent_with_limit(Resource::Data, MEMORY_CAP);

    assert_mentions!(node.why("edge-10"), "no next launch");
    bystander.assert_unharmed();
}

#[test]
fn small_jobs_that_would_expand_hugely_are_refused_under_caps_on_memory_and_time() {
    let node = need!(Node::new());
    let with_task = |key: &str, value: Value| {
        let mut job = edges::plain("costly");
        job["Meta"] = json!({"big": "m".repeat(120_000)});
        job["TaskGroups"][0]["Tasks"][0][key] = value;
        job
    };
    let mut copies = with_task("Env", json!({}));
    copies["TaskGroups"][0]["Count"] = 2000.into();
    for (job, refusal) in [
        (
            with_task("Env", (0..20_000).map(|n| (format!("V{n}"), "${NOMAD_META_big}")).collect()),
            "limit of 4 MiB",
        ),
        (
            with_task("Env", (0..20).map(|n| (format!("V{n}"), "${NOMAD_META_big}")).collect()),
            "more than 2097152",
        ),
        (with_task("Env", json!({"PATH": "/:".repeat(800_000)})), "PATH is longer than 131072 bytes"),
        (copies, "limit of 128 MiB"),
    ] {
        let mut validate = node.bare_command(&["validate", &node.job_file(json!({"Job": job}))]);
        let capped = limited(limited(&mut validate, Resource::Data, MEMORY_CAP / 4), Resource::Cpu, 5);
        assert_mentions!(node.spawn(capped).finish().text(), refusal, "would refuse");
    }
}

#[test]
fn a_path_from_a_template_that_linux_would_refuse_fails_its_own_task_and_spares_the_supervisor() {
    let node = need!(Node::start(""));
    let (bystander, supervisor) = (Bystander::start(&node), node.supervisor());
    let text = format!("PATH={{{{ range loop 16 }}}}{}{{{{ end }}}}", "/:".repeat(50_000));
    let task = Task::command("true", &[]).by(taskward_tests::Driver::Exec).template(
        "local/env",
        &text,
        "env = true",
    );

    node.submit(Job::batch("long", task));

    assert_mentions!(node.await_event("long", "Driver Failure").display_message, "PATH is longer than");
    assert!(supervisor.is_alive());
    bystander.assert_unharmed();
}

#[test]
fn unread_answers_about_a_large_job_take_bounded_memory_and_hold_up_no_other_request() {
    let node = need!(Node::start(""));
    let bystander = Bystander::start(&node);
    let mut job = edges::plain("large");
    job["TaskGroups"][0]["Tasks"][0]["Templates"] =
        json!([{"EmbeddedTmpl": "x".repeat(3_600_000), "DestPath": "f"}]);
    submit(&node, &job).expect("an accepted job");
    let before = peak_megabytes(&node);

    let ask = |_| {
        let mut stream = UnixStream::connect(node.api_socket()).expect("connect");
        stream.write_all(b"GET /v1/job/large HTTP/1.1\r\nHost: localhost\r\n\r\n").expect("ask");
        stream
    };
    let unread: Vec<_> = (0..100).map(ask).collect();

    wait_until("ten answers to begin", || {
        unread.iter().filter(|it| rustix::io::ioctl_fionread(it) != Ok(0)).count() >= 10
    });
    assert_eq!(Endpoint::Socket(node.api_socket()).get("/v1/job/bystander")["ID"], "bystander");
    node.cli(&["stop", "large"]).success();
    bystander.assert_unharmed();
    assert!(peak_megabytes(&node) < before + 120, "from {before} to {} MiB", peak_megabytes(&node));
}

#[test]
fn updates_in_place_keep_only_a_few_versions() {
    let node = need!(Node::start(""));
    let bystander = Bystander::start(&node);
    let version = |number: u32| Job::service("web", sleeper()).restart(number, "1s", "1h", "fail");
    node.submit(version(0));
    let first = node.await_status("web", "running");

    (1..=30).for_each(|number| node.submit(version(number)));

    let stored =
        || names(node.data_dir().join("records/jobs")).iter().filter(|name| name.starts_with("web")).count();
    wait_until("old versions to go", || stored() == 6);
    let _ = node.end_agent(Signal::SIGKILL);
    node.start_agent();
    assert_eq!((node.alloc("web").id, node.alloc("web").job_version), (first.id, 30));
    bystander.assert_unharmed();
}
