//! Who may use which route of the node's HTTP port.

use std::os::unix::process::CommandExt;

use serde_json::json;
use taskward_tests::{Cluster, Job, Release, assert_mentions, need, program, request_with};

use crate::idle;
use crate::security::{ACL, token};

const JOB: &str = r#"{"Job": {"ID": "new", "TaskGroups": [{"Name": "g", "Count": 0, "Tasks": [{"Name": "t", "Driver": "exec"}]}]}}"#;

/// A line has the capabilities of which any one allows the route, its method, its path, and perhaps a body. The
/// destructive ones come last.
fn routes(cluster: &Cluster) -> Vec<[String; 4]> {
    cluster.register(Job::service("web", idle()).update("min_healthy_time = \"10ms\""));
    cluster.register(Job::batch("work", idle()).with_top("parameterized {}").with("count = 0"));
    cluster.post("/v1/var/a", &json!({"Items": {"k": "classified"}})).expect("a variable");
    let (alloc, node) = (cluster.await_one("web", "running").id, Cluster::node_id(cluster));
    let whole = cluster.api("GET", &format!("/v1/allocation/{alloc}"));
    let [evaluation, deployment] =
        ["EvalID", "DeploymentID"].map(|name| whole[name].as_str().expect("an id"));
    let log = "path=alloc/logs/main.stdout.0";
    let table = format!(
        r#"agent:read GET agent/self
        agent:read GET agent/servers
        agent:read GET agent/host
        node:read GET agent/members
        node:read GET client/metadata
        node:write PUT client/metadata {{"Meta": {{"a": "b"}}}}
        node:write PUT client/gc
        read-job GET client/allocation/{alloc}/stats
        read-job GET client/allocation/{alloc}/checks
        read-fs GET client/fs/ls/{alloc}
        read-fs GET client/fs/stat/{alloc}?{log}
        read-fs GET client/fs/cat/{alloc}?{log}
        read-fs GET client/fs/readat/{alloc}?{log}
        read-fs GET client/fs/stream/{alloc}?{log}&follow=false
        read-logs,read-fs GET client/fs/logs/{alloc}?task=main&type=stdout
        variables GET var/a
        variables PUT var/a {{"Items": {{"k": "v"}}}}
        variables PUT var/b?lock-acquire {{"Lock": {{"TTL": "10s"}}}}
        variables DELETE var/a
        list-jobs GET jobs
        read-job GET job/web
        read-job GET job/web/allocations
        read-job GET job/web/evaluations
        read-job GET job/web/deployments
        read-job GET job/web/deployment
        read-job GET job/web/summary
        read-job GET job/web/versions
        read-job GET job/web/submission?version=0
        read-job GET job/web/services
        read-job GET job/web/actions
        read-job GET job/web/scale
        read-job GET allocations
        read-job GET allocation/{alloc}/services
        read-job GET evaluations
        read-job GET evaluation/{evaluation}
        read-job GET evaluation/{evaluation}/allocations
        read-job GET deployments
        read-job GET deployment/{deployment}
        read-job GET deployment/allocations/{deployment}
        node:read GET nodes
        node:read GET node/{node}
        node:read GET node/{node}/allocations
        submit-job PUT jobs {JOB}
        submit-job PUT job/new/plan {JOB}
        submit-job PUT job/new/stable {{"Stable": true}}
        submit-job PUT job/new/scale {{"Count": 0, "Target": {{"Group": "g"}}}}
        submit-job DELETE job/new
        dispatch-job PUT job/work/dispatch
        dispatch-job PUT job/work/dispatch/payload
        alloc-lifecycle PUT client/allocation/{alloc}/signal {{"Signal": "SIGCONT"}}
        alloc-lifecycle PUT client/allocation/{alloc}/restart
        alloc-lifecycle PUT allocation/{alloc}/stop
        node:write PUT node/{node}/evaluate
        node:write PUT node/{node}/eligibility {{"Eligibility": "ineligible"}}
        node:write PUT node/{node}/drain {{"DrainSpec": {{"Deadline": -1}}}}"#
    );
    let route = |line: &str| {
        let mut words = line.trim().splitn(4, ' ');
        [""; 4].map(|_| words.next().unwrap_or_default().to_owned())
    };
    table.lines().map(route).collect()
}

/// A token with every capability but these.
fn lacking(cluster: &Cluster, missing: &str) -> String {
    let has = |name: &str| !missing.split(',').any(|it| it == name);
    let all = [
        "list-jobs",
        "read-job",
        "submit-job",
        "dispatch-job",
        "read-logs",
        "read-fs",
        "alloc-lifecycle",
        "alloc-exec",
        "alloc-node-exec",
    ];
    let capabilities: Vec<_> = all.into_iter().filter(|name| has(name)).collect();
    let variables = if has("variables") {
        r#"variables { path "*" { capabilities = ["read", "write", "destroy"] } }"#
    } else {
        ""
    };
    let policy = |kind: &str| {
        if !has(&format!("{kind}:read")) {
            "deny"
        } else if has(&format!("{kind}:write")) {
            "write"
        } else {
            "read"
        }
    };
    let rules = format!(
        "namespace \"default\" {{\ncapabilities = {capabilities:?}\n{variables}\n}}\nnode {{ policy = {:?} }}\nagent {{ policy = {:?} }}",
        policy("node"),
        policy("agent")
    );
    token(cluster, &format!("p{}", fastrand::u32(..)), &rules)
}

#[test]
fn with_acls_each_route_refuses_a_caller_who_lacks_its_capability() {
    let cluster = need!(Cluster::new(Release::Current));
    cluster.start_servers(1, ACL);
    cluster.bootstrap_acls();
    cluster.join(&cluster, ACL);
    let (routes, enough, mut tokens) =
        (routes(&cluster), lacking(&cluster, ""), std::collections::HashMap::new());
    let ask = |token: &str, method: &str, path: &str, body: &str| {
        request_with(4646, method, &format!("/v1/{path}"), &format!("Authorization: Bearer {token}"), body)
            .unwrap()
    };
    let alloc = cluster.await_one("web", "running").id;
    for missing in ["alloc-exec", "alloc-node-exec"] {
        let mut exec = cluster.program_at_node();
        exec.env("NOMAD_TOKEN", lacking(&cluster, missing)).args(["alloc", "exec", &alloc, "true"]);
        assert_mentions!(cluster.spawn(&mut exec).finish().failure(), "Permission denied");
    }
    let snapshot = format!("client/allocation/{alloc}/snapshot");
    for path in ["agent/monitor", "event/stream", "client/stats", "services", "service/web", &snapshot] {
        assert_eq!(ask("", "GET", path, "").0, 403, "{path}");
    }
    assert_eq!(ask(&cluster.management_token(), "GET", &snapshot, "").0, 403);
    for [needed, method, path, body] in routes {
        let too_little = tokens.entry(needed.clone()).or_insert_with(|| lacking(&cluster, &needed));
        for token in ["", "11111111-1111-1111-1111-111111111111", too_little] {
            let (status, text) = ask(token, &method, &path, &body);
            assert_eq!(status, 403, "{method} {path} as {token:?}: {text}");
        }
        let (status, text) = ask(&enough, &method, &path, &body);
        assert!(status < 300, "{method} {path}: {status} {text}");
    }
}

#[test]
fn without_acls_only_root_on_the_node_changes_anything_or_reads_a_secret() {
    let (cluster, curl) =
        (need!(Cluster::start("advertise { http = \"127.0.0.1\" }")), need!(program("curl")));
    let routes = routes(&cluster);
    let ask = |uid: u32, method: &str, path: &str, more: &[&str]| {
        let mut command = std::process::Command::new(&curl);
        command
            .uid(uid)
            .args(["-so/dev/null", "-w%{http_code}", "-X", method])
            .args(more)
            .arg(format!("http://127.0.0.1:4646/v1/{path}"));
        cluster.spawn(&mut command).finish().success()
    };
    let alloc = cluster.await_one("web", "running").id;
    let streams = [
        "agent/monitor".into(),
        "event/stream".into(),
        format!("client/allocation/{alloc}/exec"),
        format!("client/allocation/{alloc}/snapshot"),
        "vars".into(),
        format!("allocation/{alloc}"),
    ];
    for [_, method, path, body] in
        routes.into_iter().chain(streams.map(|path| [String::new(), "GET".into(), path, String::new()]))
    {
        assert_eq!(ask(4242, &method, &path, &["-d", &body]), "403", "{method} {path}");
    }
    for path in ["services", "service/web", "client/stats", "status/leader", "agent/health", "metrics"] {
        assert_eq!(ask(4242, "GET", path, &[]), "200", "{path}");
    }
    assert_eq!(
        [ask(0, "GET", "var/a", &[]), ask(0, "GET", "var/a", &["-HOrigin: http://example.com"])],
        ["200", "403"]
    );
    let from_task =
        cluster.nomad(&["alloc", "exec", &alloc, "curl", "-s", "http://127.0.0.1:4646/v1/var/a"]).success();
    assert_mentions!(from_task, "Permission denied", "open_api");

    // Nomad's CLI tries the node first, and must be led to ask the servers.
    let mut list = std::process::Command::new(cluster.path("nomad"));
    std::fs::copy(cluster.program().get_program(), list.get_program()).unwrap();
    list.uid(4242).env("NOMAD_ADDR", "http://127.0.0.1:5646").args(["alloc", "logs", &alloc]);
    cluster.spawn(&mut list).finish().success();

    cluster.end_agent(taskward_tests::Signal::SIGTERM).success();
    cluster.join(&cluster, "taskward { open_api = true }");
    assert_eq!(ask(4242, "GET", "var/a", &[]), "200");
}
