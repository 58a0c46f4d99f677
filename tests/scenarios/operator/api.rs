//! The API's conventions and bounds.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::{Value, json};
use taskward_tests::{Job, Node, Signal, Task, assert_mentions, need, wait_until};

use super::{Answer, ask, get, json_lines, over_tcp, send};

#[test]
fn a_blocking_query_returns_when_something_changes_or_its_time_is_up() {
    let node = need!(Node::start(""));
    node.run_short_job("first");
    let index = |answer: &Answer| answer.header("x-nomad-index").unwrap().parse::<u64>().unwrap();
    let seen = index(&get(&node, "/v1/jobs"));

    let never = get(&node, &format!("/v1/job/first/summary?index={}&wait=50ms&stale=", seen + 1000));
    assert_eq!(never.json()["Summary"]["group"]["Complete"], 1);
    let waiting = ask(&node, "GET", &format!("/v1/jobs?prefix=sec&index={}", seen + 4), "");
    node.run_short_job("second");
    let answer = Answer::read(waiting);
    assert!(index(&answer) > seen + 4);
    assert_eq!(answer.json()[0]["ID"], "second");
}

#[test]
fn lists_come_in_pages_and_what_is_lacking_is_named() {
    let node = need!(Node::start(""));
    for name in ["web-b", "web", "other", "web-a"] {
        node.submit(Job::service(name, Task::shell("true")).with("count = 0"));
    }
    let ids = |answer: &Answer| -> Vec<Value> {
        answer.json().as_array().unwrap().iter().map(|job| job["ID"].clone()).collect()
    };
    let first = get(&node, "/v1/jobs?prefix=web&per_page=2");
    assert_eq!(ids(&first), ["web", "web-a"]);
    let token = first.header("x-nomad-nexttoken").unwrap().replace('%', "%25");
    let second = get(&node, &format!("/v1/jobs?prefix=web&per_page=2&next_token={token}"));
    assert_eq!((ids(&second), second.header("x-nomad-nexttoken")), (vec![json!("web-b")], None));

    for (method, path, status, word) in [
        ("GET", "/v1/jobs?filter=Type", 400, "filter"),
        ("GET", "/v1/jobs?region=mars", 400, "mars"),
        ("GET", "/v1/jobs?index=1&wait=soon", 400, "wait"),
        ("DELETE", "/v1/job/web?forever=true", 400, "does not support the parameter `forever`"),
        ("GET", "/v1/volumes", 404, "does not support GET /v1/volumes"),
        ("DELETE", "/v1/jobs", 405, "Not Allowed"),
        ("GET", "/v1/job/none", 404, "no job"),
        ("GET", "/v1/taskward/events?index=99999999999", 400, "beyond"),
    ] {
        let answer = Answer::read(ask(&node, method, path, ""));
        assert_eq!(answer.status, status, "{path}: {}", answer.body);
        assert_mentions!(json_lines(&answer.body)[0]["Error"], word);
    }
    assert_eq!(get(&node, "/v1/job/web").json()["Stop"], false);
    let unknown = "/v1/client/allocation/00000000-0000-0000-0000-000000000000/restart";
    assert_eq!(Answer::read(ask(&node, "POST", unknown, "{}")).status, 404);
}

#[test]
fn our_own_routes_answer_as_the_openapi_document_says() {
    let node = need!(Node::start(""));
    node.service("web", &[8001]).does("bind tcp 127.0.0.1:8001");
    let stranger = node.stranger();
    stranger.does("bind tcp 127.0.0.1:8002");
    node.submit_service("blocked", &[8002]);
    node.await_lease(8002, "conflict");
    node.submit(Job::service("deployed", node.puppet_task("deployed")).default_policies());

    let document = get(&node, "/v1/taskward/openapi.json").json();
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    // Closed, so that a field which the document lacks is an error too.
    let mut closed = document.clone();
    for schema in closed["components"]["schemas"].as_object_mut().unwrap().values_mut() {
        schema["additionalProperties"] = false.into();
    }
    compiler.add_resource("urn:api", closed).unwrap();
    for (route, id) in [
        ("agent", ""),
        ("events", ""),
        ("ports", ""),
        ("problems", ""),
        ("why", ""),
        ("job/{id}", "deployed"),
        ("why/{id}", &node.alloc("blocked").id),
    ] {
        let path = format!("/v1/taskward/{route}");
        let kind = document["paths"][&path]["get"]["responses"]["200"]["content"].as_object().unwrap();
        let kind = kind.keys().next().unwrap();
        let [place, kind_place] =
            [&path, kind].map(|text| text.replace('/', "~1").replace('{', "%7B").replace('}', "%7D"));
        let place = format!("urn:api#/paths/{place}/get/responses/200/content/{kind_place}/schema");
        let schema = compiler.compile(&place, &mut schemas).unwrap();
        let answer = get(&node, &path.replace("{id}", id));
        assert_eq!(answer.header("content-type"), Some(&**kind));
        let values = json_lines(&answer.body);
        assert!(!values.is_empty(), "{path}");
        values.iter().for_each(|value| {
            schemas.validate(value, schema).unwrap_or_else(|error| panic!("{path}: {error:#}"))
        });
    }
}

#[test]
fn a_large_or_endless_body_is_refused() {
    let node = need!(Node::start(""));
    let endless = send(&node, "POST /v1/jobs HTTP/1.1\r\nContent-Length: 10\r\n\r\n{");
    let large = Answer::read(ask(&node, "POST", "/v1/jobs", &" ".repeat((4 << 20) + 1)));
    assert_eq!(large.status, 413);
    assert_mentions!(large.body, "4194304");
    assert_eq!(Answer::read(endless).status, 408);
}

#[test]
fn the_tcp_port_takes_only_a_small_body() {
    let _node = need!(Node::start(""));
    for (length, status) in [(1024, 200), (1025, 413)] {
        let body = " ".repeat(length);
        let request = format!("GET /metrics HTTP/1.0\r\nContent-Length: {length}\r\n\r\n{body}");
        assert_eq!(over_tcp(&request).status, status);
    }
}

#[test]
fn the_socket_is_for_root_and_the_group_that_is_named() {
    const NOBODY: u32 = 65534;
    let node = need!(Node::start(""));
    let admits = |group| {
        let mut test = Command::new("test");
        test.arg("-w").arg(node.api_socket()).uid(NOBODY).gid(group);
        node.spawn(&mut test).finish().status.success()
    };
    assert_eq!([0, NOBODY].map(admits), [false, false]);

    let _ = node.end_agent(Signal::SIGTERM);
    node.configure(r#"taskward { api_group = "nogroup" }"#);
    node.start_agent();
    assert_eq!([0, NOBODY].map(admits), [false, true]);
}

#[test]
fn clients_that_never_read_keep_nobody_out() {
    let node = need!(Node::start(""));
    // Both answers are larger than a socket's buffer.
    let padding = format!("meta {{ padding = {:?} }}", "x".repeat(100_000));
    let task = Task::shell("head -c 2000000 /dev/zero; exec sleep 1000");
    let idle = (0..5).fold(Job::service("large", task.clone()), |job, n| {
        job.with(task.clone().named(&format!("t{n}")).with(&padding))
    });
    node.submit(idle.with("count = 0"));
    node.submit(Job::service("noisy", task));
    let id = node.await_status("noisy", "running").id;

    let log = format!("/v1/client/fs/logs/{id}?task=main&type=stdout&follow=true");
    let streams: Vec<_> = (0..160).map(|_| ask(&node, "GET", &log, "")).collect();
    streams.iter().for_each(|mut stream| stream.read_exact(&mut [0; 12]).unwrap());
    assert_mentions!(get(&node, &log).body, "too many streams");
    assert_eq!(
        get(&node, "/v1/jobs?index=99999999999").status,
        200,
        "a query that finds no place returns early"
    );
    node.run_short_job("beside-streams");

    // These take every place that is left, until they are dropped for it.
    let _stalled: Vec<_> = (0..96).map(|_| ask(&node, "GET", "/v1/job/large", "")).collect();
    node.cli(&["stop", "noisy"]).success();
    drop(streams);
    wait_until("the places to be free", || get(&node, "/v1/taskward/events").status == 200);
}
