//! Metrics, alerts and the dashboard, judged by Prometheus's own programs.

use std::collections::BTreeSet;

use serde_json::Value;
use taskward_tests::{
    Job, Node, Task, assert_mentions, installed, need, read, request, wait_for, wait_until,
};

use super::checkout;

fn monitoring(name: &str) -> std::path::PathBuf {
    checkout("packaging").join("monitoring").join(name)
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("taskward_")).collect()
}

#[test]
fn every_alert_fires_when_it_should_and_no_sooner() {
    let promtool = need!(installed("TASKWARD_PROMTOOL"));
    let mut test = std::process::Command::new(promtool);
    let outcome = test.args(["test", "rules"]).arg(monitoring("alerts.test.yml")).output().unwrap();
    assert!(outcome.status.success(), "{outcome:?}");
    let tests = read(monitoring("alerts.test.yml"));
    for name in
        read(monitoring("alerts.yml")).lines().filter_map(|line| line.trim().strip_prefix("- alert: "))
    {
        assert_mentions!(tests, format!("alertname: {name}\n"));
    }
}

#[test]
fn metrics_are_clean_documented_and_go_with_their_allocation() {
    let (node, promtool) = (need!(Node::start("")), need!(installed("TASKWARD_PROMTOOL")));
    let busy = Task::shell("while :; do :; done").named("a\"b").with("resources { memory = 64 }");
    node.submit(Job::service("busy", busy));
    let id = node.await_status("busy", "running").id;
    node.run_short_job("done");
    let labels = [("alloc_id", &*id), ("job_id", "busy"), ("task", "a\"b")];
    node.await_metric("taskward_task_cpu_seconds_total", &labels, 0.05);
    assert!(node.metric("taskward_task_memory_bytes", &labels) > 0.0);
    assert_eq!(node.metric("taskward_task_memory_limit_bytes", &labels), f64::from(64 << 20));
    assert_eq!(node.metric("taskward_task_start_seconds_count", &[]), 2.0);
    assert_eq!(node.metric("taskward_exit_notice_seconds_count", &[]), 1.0);
    assert_eq!(node.metric("taskward_tasks_unreported", &[]), 0.0);
    for name in ["taskward_store_write_seconds_sum", "taskward_api_request_seconds_sum"] {
        assert!(node.metric(name, &[]) > 0.0, "{name}");
    }

    let (_, text) = node.http("GET", "/metrics");
    std::fs::write(node.path("metrics"), &text).unwrap();
    let mut check = node.outsider("/bin/sh".as_ref());
    check.args(["-c", "\"$0\" check metrics < \"$1\""]).arg(promtool).arg(node.path("metrics"));
    let outcome = node.spawn(&mut check).finish();
    assert_eq!(outcome.text(), "");
    outcome.success();

    let used = read(monitoring("alerts.yml")) + &read(monitoring("dashboard.json"));
    let unknown: Vec<_> = metric_names(&used).difference(&metric_names(&text)).copied().collect();
    assert_eq!(unknown, ["taskward_heartbeat_age_seconds"], "only a cluster has that");
    let manual = read(checkout("docs").join("monitoring.md"));
    for name in text.lines().filter_map(|line| line.strip_prefix("# TYPE taskward_")?.split(' ').next()) {
        assert_mentions!(manual, format!("`{name}`"));
    }

    node.cli(&["stop", "busy"]).success();
    assert!(!node.http("GET", "/metrics").1.contains("alloc_id"));
}

#[test]
fn every_start_and_exit_is_timed_however_short_the_run() {
    let node = need!(Node::start(""));
    let task = Task::command("/bin/true", &[]).with("resources {\ncpu = 1\nmemory = 16\n}");
    node.submit(Job::batch("short", task).with("count = 40"));
    node.await_count("short", 40, "complete");
    for name in ["taskward_task_start_seconds_count", "taskward_exit_notice_seconds_count"] {
        assert_eq!(node.metric(name, &[]), 40.0, "{name}");
    }
}

#[test]
fn a_start_is_timed_with_its_wait_for_a_template() {
    let node = need!(Node::start(""));
    node.submit(Job::batch("waits", Task::shell("true").template("local/v", r#"{{ nomadVar "v" }}"#, "")));
    node.await_why("waits", &["local/v"]);
    wait_until("a second's wait", || {
        node.metric("taskward_oldest_wait_seconds", &[("reason", "supply")]) > 1.0
    });
    node.cli(&["var", "put", "v", "k=1"]).success();
    node.await_status("waits", "complete");
    assert!(node.metric("taskward_task_start_seconds_sum", &[]) > 1.0);
}

#[test]
fn a_task_that_runs_while_it_is_shown_as_starting_is_counted() {
    let node = need!(Node::start(""));
    node.submit(Job::service("web", node.puppet_task("web")).restart(1, "1h", "24h", "fail"));
    let alloc = node.await_status("web", "running");
    node.puppet("web").ends("exit 1");
    node.await_metric("taskward_oldest_wait_seconds", &[("reason", "restart_delay")], 0.001);

    // Nothing of ours would do this, so the test makes the kernel disagree with the status.
    let group = node.tasks_cgroup().children().remove(0).child(&alloc.id);
    wait_until("the run to be removed", || group.children().is_empty());
    let run = group.child("main.1");
    run.create();
    let mut intruder = std::process::Command::new("sleep");
    run.adopt(intruder.arg("1000"));
    let _intruder = node.spawn(&mut intruder);
    assert_eq!(node.metric("taskward_tasks_unreported", &[]), 1.0);
}

#[test]
fn prometheus_scrapes_the_agent_fires_an_alert_and_answers_the_dashboard() {
    let (node, prometheus) = (need!(Node::start("")), need!(installed("TASKWARD_PROMETHEUS")));
    let config = format!(
        "global: {{scrape_interval: 200ms, evaluation_interval: 200ms}}\nrule_files: [{:?}]\n\
         scrape_configs: [{{job_name: taskward, scrape_interval: 1s, static_configs: [{{targets: ['127.0.0.1:4646']}}]}}]",
        monitoring("alerts.yml")
    );
    std::fs::write(node.path("prometheus.yml"), config).unwrap();
    let mut command = node.outsider(&prometheus);
    command.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        "--web.listen-address=127.0.0.1:9090",
    ]);
    let _prometheus = node.spawn(command.current_dir(node.path("")));
    let query = |expression: &str| {
        let encoded: String = expression.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let (status, body) = request(9090, "GET", &format!("/api/v1/query?query={encoded}"), "")?;
        assert_ne!(status, 400, "{expression}: {body}");
        serde_json::from_str::<Value>(&body).ok()?["data"]["result"].as_array().cloned()
    };
    let found = |expression| wait_for(expression, || query(expression).filter(|series| !series.is_empty()));
    node.service("web", &[]);
    found("taskward_task_memory_bytes");
    assert_eq!(query("ALERTS{alertstate='firing'}"), Some(Vec::new()));

    let stranger = node.stranger();
    stranger.does("bind tcp 127.0.0.1:8001");
    node.submit_service("blocked", &[8001]);
    let firing = found("ALERTS{alertstate='firing'}");
    assert_eq!((firing.len(), &firing[0]["metric"]["alertname"]), (1, &"TaskwardPortCollision".into()));

    let dashboard: Value = serde_json::from_str(&read(monitoring("dashboard.json"))).unwrap();
    for target in
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let expression = target["expr"].as_str().unwrap().replace("$instance", ".+");
        wait_until(&expression, || {
            query(&expression)
                .is_some_and(|series| !series.is_empty() || expression.contains("heartbeat_age"))
        });
    }
}
