//! Nomad's HTTP API on the node's own port.

use serde_json::{Value, json};
use taskward_tests::{
    Cluster, Job, Task, assert_mentions, names, need, read, request, request_with, wait_for, wait_until,
};

use crate::idle;

fn parsed((status, body): (u16, String)) -> (u16, Value) {
    (status, serde_json::from_str(&body).unwrap_or(body.into()))
}

/// The places where two answers differ. Go's two encodings disagree about which empty values they leave out.
fn differences(ours: &Value, theirs: &Value, place: &str) -> Vec<String> {
    let is_empty =
        |it: &Value| [json!(null), json!([]), json!({}), json!(""), json!(0), json!(false)].contains(it);
    let time = |it: &Value| {
        it.as_str().filter(|text| text.len() > 19 && text.starts_with("20")).map(|text| text[..19].to_owned())
    };
    match (ours, theirs) {
        (Value::Object(a), Value::Object(b)) => {
            let keys: std::collections::BTreeSet<_> = a.keys().chain(b.keys()).collect();
            keys.into_iter()
                .flat_map(|key| differences(&ours[key], &theirs[key], &format!("{place}.{key}")))
                .collect()
        }
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            a.iter().zip(b).flat_map(|(a, b)| differences(a, b, place)).collect()
        }
        _ if ours == theirs
            || (is_empty(ours) && is_empty(theirs))
            || time(ours).is_some_and(|it| Some(it) == time(theirs)) =>
        {
            Vec::new()
        }
        _ => vec![format!("{place}: {ours} here, and {theirs} on the server")],
    }
}

#[test]
fn each_read_gives_what_the_server_gives() {
    let cluster = need!(Cluster::start(""));
    let service = "service {\nname = \"web\"\nprovider = \"nomad\"\nport = \"d0\"\ntags = [\"a\"]\n}";
    let task = idle().with("action \"greet\" { command = \"true\" }");
    cluster.register(
        Job::service("web", task).dynamic_ports(1).with(service).update("min_healthy_time = \"10ms\""),
    );
    cluster.register(Job::batch("work", Task::workload(&["exit 0"])).with_top("parameterized {}"));
    let child =
        cluster.post("/v1/job/work/dispatch", &json!({"Payload": "aGVsbG8="})).unwrap()["DispatchedJobID"]
            .take();
    cluster.post("/v1/var/a/b", &json!({"Items": {"Hash": "x", "SecretID": "y"}})).unwrap();
    cluster.post("/v1/var/held?lock-acquire", &json!({"Lock": {"TTL": "50s", "LockDelay": "5s"}})).unwrap();
    let (alloc, node) = (cluster.await_one("web", "running").id, Cluster::node_id(&cluster));
    let deployment = cluster.await_deployment("web", 0, "successful")["ID"].take();
    let evaluation = cluster.api("GET", &format!("/v1/allocation/{alloc}"))["EvalID"].take();
    cluster.await_one("work", "complete");
    let [child, deployment, evaluation] = [&child, &deployment, &evaluation].map(|id| id.as_str().unwrap());
    let routes = format!(
        "status/leader status/peers regions namespaces namespace/default services service/web service/web?choose=1|x service/none \
         vars vars?prefix=a var/a/b var/held var/none jobs jobs?meta=true jobs?per_page=1 jobs?filter=Type==batch jobs?filter=( job/web job/none \
         job/{child} job/web/allocations job/web/evaluations job/web/deployments job/web/deployment job/web/summary \
         job/web/versions job/web/services job/web/actions job/web/scale job/web/submission?version=0 allocations allocations?resources=true&task_states=false \
         allocation/{alloc} allocation/{alloc}/services evaluations evaluation/{evaluation} evaluation/{evaluation}/allocations \
         deployments deployment/{deployment} deployment/allocations/{deployment} nodes nodes?resources=true&os=true node/pools node/{node} \
         node/{node}/allocations client/metadata?node_id={node} client/fs/ls/{alloc}?path=main client/fs/stat/{alloc}?path=main/local"
    );
    let mut found = Vec::new();
    for route in routes.split(' ').map(|route| format!("/v1/{route}")) {
        let theirs = || parsed(cluster.http_as("", "GET", &route));
        // The answer is compared with one that was the same before and after it.
        let (ours, theirs) = wait_for("a steady answer", || {
            let (before, ours) = (theirs(), parsed(cluster.http("GET", &route)));
            (before == theirs()).then_some((ours, before))
        });
        assert_eq!(ours.0, theirs.0, "{route}: {}", ours.1);
        found.extend(if ours.0 == 200 { differences(&ours.1, &theirs.1, &route) } else { Vec::new() });
    }
    // On this one route the server forgets to decompress a payload.
    found.retain(|it| !it.contains("/allocations.Job.Payload"));
    assert!(found.is_empty(), "{}", found.join("\n"));
    assert_eq!(
        cluster.http("GET", "/v1/acl/tokens"),
        (404, "Taskward does not support GET /v1/acl/tokens; ask one of the servers".into())
    );
    assert_eq!(
        [cluster.http("DELETE", "/v1/nodes").0, cluster.http("GET", "/v1/jobs?index=x").0],
        [405, 400]
    );
}

/// `TASKWARD_JOBS` names another folder of job files to try.
#[test]
fn a_job_that_is_registered_through_the_node_is_the_one_that_the_server_would_have_made() {
    // A server can crash if a job is purged while it is being scheduled.
    let cluster =
        need!(Cluster::start_with(taskward_tests::Release::Current, "server { num_schedulers = 0 }", ""));
    let own = concat!(env!("CARGO_MANIFEST_DIR"), "/cluster/jobs");
    let folder = std::path::PathBuf::from(std::env::var("TASKWARD_JOBS").unwrap_or(own.into()));
    let (mut found, mut compared) = (Vec::new(), 0);
    for name in names(&folder) {
        let output = cluster.nomad(&["job", "run", "-output", &folder.join(&name).to_string_lossy()]);
        let Ok(job) = serde_json::from_str::<Value>(&output.stdout) else { continue };
        let path = format!("/v1/job/{}", job["Job"]["ID"].as_str().unwrap());
        let register = |port| {
            let (status, text) =
                request_with(port, "PUT", "/v1/jobs", "Accept: */*", &job.to_string()).unwrap();
            let mut stored = parsed(cluster.http_as("", "GET", &path)).1;
            cluster.http_as("", "DELETE", &format!("{path}?purge=true"));
            stored.as_object_mut().into_iter().for_each(|it| {
                it.retain(|key, _| !key.ends_with("Index") && !["SubmitTime", "Status"].contains(&&**key))
            });
            (status, text, stored)
        };
        let (ours, theirs) = (register(4646), register(5646));
        match (ours.0, theirs.0) {
            (200, 200) => {
                compared += 1;
                found.extend(
                    differences(&ours.2, &theirs.2, &name)
                        .into_iter()
                        .filter(|it| !it.contains(".Scaling.ID") && !it.contains("Index:")),
                );
            }
            (400.., 400..) => {}
            _ if ours.1.contains("does not pass on") => {}
            _ => found.push(format!("{name}: {} here, and {} on the server", ours.1, theirs.1)),
        }
    }
    assert!(found.is_empty() && compared >= 3, "of {compared}:\n{}", found.join("\n"));
    // An integer in a driver's configuration would make the servers replace each task.
    let file = format!("{own}/service.nomad.hcl");
    cluster.nomad(&["job", "run", "-detach", &file]).success();
    cluster.nomad_at_node(&["job", "run", "-detach", &file]).success();
    let versions = cluster.api("GET", "/v1/job/service/versions")["Versions"].take();
    let [new, old] = [0, 1].map(|at| format!("{:#}", versions[at]));
    assert!(
        versions[1].is_null(),
        "{}",
        similar::TextDiff::from_lines(&old, &new).unified_diff().context_radius(0)
    );
}

#[test]
fn nomads_command_works_against_the_node() {
    let cluster = need!(Cluster::start("enable_debug = true"));
    let nomad = |line: &str| cluster.nomad_at_node(&line.split(' ').collect::<Vec<_>>());
    let monitor = cluster.spawn(cluster.program_at_node().args(["monitor", "-log-level=debug"]));
    let events =
        cluster.spawn(cluster.program_at_node().args(["operator", "api", "/v1/event/stream?topic=Job:web"]));
    let task =
        cluster.puppet_task("web").with("action \"greet\" {\ncommand = \"echo\"\nargs = [\"hello\"]\n}");
    let first = Task::workload(&[&cluster.append_step("ran", "first")]).named("first").hook("prestart");
    let file = cluster.job_file(Job::service("web", task).with(first));
    assert_mentions!(nomad(&format!("job plan {file}")).text(), "+ Job: \"web\"");
    nomad(&format!("job run {file}")).success();
    let (id, node) = (cluster.await_one("web", "running").id, Cluster::node_id(&cluster));
    wait_until("the job's event", || events.stdout().contains("JobRegistered"));

    assert_mentions!(
        nomad("node status -self").success(),
        node,
        "raw_exec",
        &id[..8],
        "Host Resource Utilization"
    );
    assert_mentions!(nomad("agent-info").success(), node, "127.0.0.1:5647");
    assert_mentions!(nomad("job status web").success(), &id[..8]);
    assert_mentions!(nomad(&format!("alloc status {}", &id[..8])).success(), "Task started");
    cluster.puppet("web").does("sh echo printed; echo filed > local/file");
    wait_until("the output", || nomad(&format!("alloc logs -task main {id}")).success() == "printed\n");
    assert_eq!(nomad(&format!("alloc fs {id} main/local/file")).success(), "filed\n");
    let exec = cluster.nomad_at_node(&[
        "alloc",
        "exec",
        "-task",
        "main",
        &id,
        "sh",
        "-c",
        "echo $NOMAD_JOB_ID; exit 3",
    ]);
    assert_eq!((exec.status.code(), &*exec.stdout), (Some(3), "web\n"));
    let action = format!("action -i=false -job web -alloc {id} -task main greet");
    assert_eq!(
        [nomad(&action).success(), cluster.nomad(&action.split(' ').collect::<Vec<_>>()).success()],
        ["hello\n"; 2]
    );
    wait_until("the monitor to show a command", || {
        nomad(&action).success();
        monitor.stdout().contains("runs a command")
    });
    nomad(&format!("alloc restart -all-tasks {id}")).success();
    wait_until("the prestart task to run again", || read(cluster.path("ran")) == "first\nfirst\n");
    nomad("node meta apply a=b").success();
    assert_mentions!(nomad("node meta read").success(), "a = b");

    let bundle = cluster.path("debug");
    nomad(&format!("operator debug -duration=1s -interval=1s -pprof-duration=1ms -server-id=leader -node-id={node} -output={}", bundle.display())).success();
    let own = bundle.join(&names(&bundle)[0]).join("client").join(&node);
    assert_mentions!(read(own.join("agent-host.json")), "ResolvConf", node);
    assert!(own.join("monitor.log").exists());

    assert_mentions!(nomad("node drain -self -enable -yes -force").success(), "Drain complete");
    cluster.await_one("web", "complete");
    nomad("node eligibility -self -enable").success();
    cluster.await_one("web", "running");
    nomad("job stop -purge web").success();
}

#[test]
fn variables_block_and_lock_and_jobs_are_dispatched() {
    let cluster = need!(Cluster::start(""));
    let put = |path: &str, body: Value| {
        parsed(request_with(4646, "PUT", path, "Accept: */*", &body.to_string()).unwrap())
    };
    let index = put("/v1/var/a", json!({"items": {"k": "1"}})).1["ModifyIndex"].take();
    let waiter = cluster.spawn(cluster.program_at_node().args([
        "operator",
        "api",
        &format!("/v1/var/a?index={index}&wait=5m"),
    ]));
    assert_eq!(
        parsed(cluster.http("GET", &format!("/v1/var/a?index={index}&wait=50ms"))).1["Items"]["k"],
        "1"
    );
    assert_eq!(put("/v1/var/a?cas=1", json!({"Items": {"k": "lost"}})).0, 409);
    assert_eq!(put(&format!("/v1/var/a?cas={index}"), json!({"Items": {"k": "2"}})).0, 200);
    assert_mentions!(waiter.finish().success(), r#""k":"2""#);
    assert_eq!([cluster.http("DELETE", "/v1/var/a").0, cluster.http("GET", "/v1/var/a").0], [204, 404]);

    let lock = json!({"Lock": {"TTL": "10s", "LockDelay": "10s"}});
    let (status, held) = put("/v1/var/leader?lock-acquire", lock.clone());
    assert_eq!(
        (status, &held["Lock"]["TTL"], put("/v1/var/leader?lock-acquire", lock).0),
        (200, &json!("10s"), 409)
    );
    let own = json!({"Lock": {"ID": held["Lock"]["ID"]}});
    assert_eq!(
        [put("/v1/var/leader?lock-renew", own.clone()).0, put("/v1/var/leader?lock-release", own).0],
        [200; 2]
    );
    assert_mentions!(cluster.nomad_at_node(&["var", "lock", "other", "echo", "alone"]).success(), "alone");

    let task =
        Task::shell("cat local/input; echo $NOMAD_META_who").with("dispatch_payload { file = \"input\" }");
    cluster.register(Job::batch("work", task).with_top("parameterized { meta_required = [\"who\"] }"));
    assert_eq!(put("/v1/job/work/dispatch", json!({"Payload": "aGkg", "Meta": {"who": "you"}})).0, 200);
    let logs = format!(
        "/v1/client/fs/logs/{}?task=main&type=stdout&plain=true",
        cluster.await_one("work", "complete").id
    );
    assert_eq!(request(4646, "GET", &logs, ""), Some((200, "hi you\n".into())));
}

#[test]
fn a_call_about_another_nodes_allocation_goes_through_the_servers() {
    let cluster = need!(Cluster::start("client { default_ineligible = true }"));
    let other = need!(cluster.second_node(""));
    cluster.register(Job::service("web", Task::shell("echo there; sleep 1000")));
    let id = cluster.await_one("web", "running").id;
    wait_until("the output", || cluster.nomad_at_node(&["alloc", "logs", &id]).success() == "there\n");
    assert_eq!(cluster.nomad_at_node(&["alloc", "exec", &id, "echo", "too"]).success(), "too\n");
    assert_mentions!(
        cluster.http("GET", &format!("/v1/client/stats?node_id={}", Cluster::node_id(&other))).1,
        "Uptime"
    );
}

#[test]
fn the_node_shows_the_servers_addresses_its_host_networks_and_the_jobs_statuses() {
    let cluster = need!(Cluster::start("client {\nhost_network \"own\" { cidr = \"127.0.0.0/8\" }\n}"));
    cluster.register(Job::service("web", crate::idle()));

    assert_mentions!(cluster.nomad_at_node(&["server", "members"]).success(), "127.0.0.1", "true");
    assert_eq!(cluster.await_node(&cluster, "ready")["HostNetworks"]["own"]["CIDR"], "127.0.0.0/8");
    assert_mentions!(cluster.http("GET", "/v1/jobs/statuses").1, r#""ID":"web""#);
}
