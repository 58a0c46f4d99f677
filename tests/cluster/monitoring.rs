//! Nomad's metrics, and the service by which Prometheus finds a node.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use taskward_tests::{
    Cluster, Consul, Job, Release, Signal, Task, installed, need, request, wait_for, wait_until, write,
};

use crate::idle;
use crate::security::{issue, tls};

const TELEMETRY: &str = "telemetry {\nprometheus_metrics = true\npublish_allocation_metrics = true\npublish_node_metrics = true\n}\n";

/// Each family's type with its labels' names, and its largest value.
type Families = BTreeMap<String, (String, BTreeSet<String>, f64)>;

fn scrape() -> Families {
    let text = request(4646, "GET", "/v1/metrics?format=prometheus", "").unwrap_or_default().1;
    let mut families = Families::new();
    // Nomad keeps a series for a minute: those of its first moments, and of tasks that have ended.
    let is_of_ended = |line: &str| {
        (line.contains("allocs_cpu") || line.contains("allocs_memory")) && !line.contains("job=\"web\"")
    };
    let current = text.lines().filter(|line| !line.contains("\"initializing\"") && !is_of_ended(line));
    for (name, rest) in current.filter_map(|line| line.strip_prefix("nomad_client_")?.split_once('{')) {
        let Some(kind) =
            text.lines().find_map(|line| line.strip_prefix(&format!("# TYPE nomad_client_{name} ")))
        else {
            continue;
        };
        let labels = rest.split(',').filter_map(|pair| Some(pair.split_once('=')?.0.to_owned())).collect();
        let value = rest.rsplit(' ').next().and_then(|text| text.parse().ok()).expect("a value");
        let (.., largest) = families.entry(name.into()).or_insert((kind.into(), labels, value));
        *largest = largest.max(value);
    }
    families
}

#[test]
fn the_families_are_those_of_nomads_client_with_its_labels_and_units() {
    let cluster = need!(Cluster::new(Release::Current));
    cluster.start_servers(1, "");
    cluster.configure_either(&format!("{TELEMETRY}client {{ reserved {{ memory = 512 }} }}"));
    let measure = || {
        cluster.register(Job::service("web", idle().with("resources {\ncpu = 200\nmemory = 64\n}")));
        cluster.register(Job::batch("fails", Task::workload(&["exit 1"])).restart(1, "10ms", "10m", "fail"));
        cluster.register(Job::batch("ends", Task::workload(&["exit 0"])));
        [("web", "running"), ("fails", "failed"), ("ends", "complete")]
            .into_iter()
            .for_each(|(job, status)| drop(cluster.await_one(job, status)));
        let is_whole = |it: &Families| {
            ["allocs_memory_rss", "allocs_failed", "allocs_complete"]
                .iter()
                .all(|name| it.contains_key(*name))
                && it.get("allocated_cpu").is_some_and(|it| it.2 == 200.0)
                && it["allocations_running"].2 == 1.0
        };
        let families = wait_for("a whole scrape", || Some(scrape()).filter(is_whole));
        for job in ["web", "fails", "ends"] {
            cluster.nomad(&["job", "stop", "-purge", job]).success();
        }
        wait_until("the task to end", || scrape().get("allocations_running").is_some_and(|it| it.2 == 0.0));
        wait_until("the servers to forget them", || {
            cluster.nomad(&["system", "gc"]).success();
            cluster.api("GET", "/v1/allocations") == json!([])
        });
        families
    };
    let client = cluster.start_nomads_client();
    let mut theirs = measure();
    client.process().signal(Signal::SIGINT);
    client.finish().text();
    cluster.start_agent();
    let ours = measure();

    // These time Nomad's own functions, or count bandwidth, which no job can ask for.
    theirs.retain(|name, (kind, ..)| {
        kind != "summary" && !name.contains("_hook_") && !name.ends_with("_network")
    });
    let shape = |families: &Families, name: &str| {
        families.get(name).map(|(kind, labels, _)| (kind.clone(), labels.clone()))
    };
    let different: Vec<_> = theirs
        .keys()
        .filter(|name| shape(&ours, name) != shape(&theirs, name))
        .map(|name| (name, ours.get(name), &theirs[name]))
        .collect();
    assert!(different.is_empty() && theirs.len() > 40, "{different:?}");
    // Nomad's client has these only with cgroups, which it is not given here.
    let more: Vec<_> = ours.keys().filter(|name| !theirs.contains_key(*name)).collect();
    assert_eq!(more, ["allocs_memory_cache", "allocs_memory_usage"]);
    let steady = "allocated_memory allocated_max_memory allocated_disk unallocated_cpu unallocated_memory allocs_cpu_allocated allocs_memory_allocated \
        allocs_restart host_memory_total tasks_running";
    for name in steady.split_whitespace() {
        assert!(
            (ours[name].2 - theirs[name].2).abs() <= 1e-6 * theirs[name].2,
            "{name}: {} for {}",
            ours[name].2,
            theirs[name].2
        );
    }
}

#[test]
fn the_node_is_in_consul_and_prometheus_scrapes_it_over_tls() {
    let (cluster, prometheus) =
        (need!(Cluster::new(Release::Current)), need!(installed("TASKWARD_PROMETHEUS")));
    let consul = need!(Consul::start(&cluster));
    issue(&cluster, "tls");
    cluster.start_servers(1, &tls(&cluster, "tls", "server", true));
    let https = tls(&cluster, "tls", "client", true).replace("rpc = true", "rpc = true\nhttp = true");
    cluster.join(
        &cluster,
        &format!("{https}{TELEMETRY}consul {{\nauto_advertise = true\ntags = [\"prod\"]\n}}"),
    );
    cluster.register(Job::service("web", idle()));
    // Debian builds Prometheus without its discovery through Consul.
    let service = wait_for("the node's service", || consul.services("nomad-client").pop());
    assert_eq!(service["Tags"], json!(["http", "prod"]));
    let target = format!("{}:{}", service["Address"].as_str().unwrap(), service["Port"]);
    let scrape = json!({
        "job_name": "nomad", "scrape_interval": "2s", "scheme": "https", "metrics_path": "/v1/metrics", "params": {"format": ["prometheus"]},
        "tls_config": {"ca_file": "tls/nomad-agent-ca.pem", "server_name": "client.global.nomad"},
        "static_configs": [{"targets": [target]}],
    });
    write(cluster.path("prometheus.yml"), &json!({"scrape_configs": [scrape]}).to_string());
    let mut command = cluster.outsider(&prometheus);
    command.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        "--web.listen-address=127.0.0.1:9090",
    ]);
    let _prometheus = cluster.spawn(command.current_dir(cluster.path("")));
    let query = |name: &str| {
        serde_json::from_str::<Value>(&request(9090, "GET", &format!("/api/v1/query?query={name}"), "")?.1)
            .ok()?["data"]["result"]
            .as_array()
            .cloned()
            .filter(|found| !found.is_empty())
    };
    assert_eq!(
        wait_for("a task's memory", || query("nomad_client_allocs_memory_usage"))[0]["metric"]["exported_job"],
        "web"
    );
    let disks = query("nomad_client_host_disk_size").unwrap_or_default();
    assert!(disks.iter().all(|it| it["metric"]["disk"].as_str().unwrap().starts_with("/dev/")), "{disks:?}");
    wait_until("its check to pass", || consul.get("health/checks/nomad-client")[0]["Status"] == "passing");
    cluster.cli(&["teardown"]).success();
    assert_eq!(consul.services("nomad-client"), [Value::Null; 0]);
}
