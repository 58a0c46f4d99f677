//! The status page. `TASKWARD_SCREENSHOT` names a PNG file to write of it.

use taskward_tests::{Job, Missing, Node, Signal, Task, assert_mentions, need, program};

use super::{Answer, over_tcp};

/// The document as the browser has built it.
fn browse(node: &Node, more: &[String]) -> Result<String, Missing> {
    let mut command = node.outsider(&program("chromium")?);
    command.args([
        "--headless",
        "--dump-dom",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
    ]);
    // The tests run as root, where it has no sandbox.
    command
        .args(["--disable-component-update", "--disable-sync", "--no-sandbox", "--hide-scrollbars"])
        .args(more);
    command.arg(format!("--user-data-dir={}", node.path("browser").display()));
    command.env("HOME", node.path("tmp")).env("TMPDIR", node.path("tmp")).arg("http://127.0.0.1:4646/");
    Ok(node.spawn(&mut command).finish().success())
}

fn get_as(host: &str) -> Answer {
    over_tcp(&format!("GET / HTTP/1.0\r\n{host}\r\n\r\n"))
}

#[test]
fn it_shows_runs_exits_and_conflicts() {
    let node = need!(Node::start("name = \"node-1\""));
    let web = node.puppet_task("web-${NOMAD_ALLOC_INDEX}").named("server");
    node.submit(Job::service("web", web).with("count = 2").port_with("http", ""));
    for alloc in node.await_count("web", 2, "running") {
        node.puppet(&format!("web-{}", alloc.index()))
            .does(&format!("bind tcp 127.0.0.1:{}", alloc.ports()["http"].1));
    }
    let flaky = Task::shell(
        "[ -e third ] && exec sleep 1000; sleep 1; [ -e second ] && touch third; touch second; exit 42",
    );
    node.submit(Job::service("worker", flaky).restart(5, "500ms", "1h", "fail"));
    node.submit(Job::batch("backup", Task::shell("sleep 1.5")));
    node.submit(Job::batch("report", Task::shell("sleep 2; kill -SEGV $$")));
    let check = "check {\nname = \"ready\"\ntype = \"tcp\"\ninterval = \"1s\"\ntimeout = \"1s\"\n}";
    let service = format!("service {{\nprovider = \"nomad\"\nport = \"http\"\n{check}\n}}");
    node.submit(
        Job::service("api", node.puppet_task("api")).port_with("http", "static = 8080").with(service),
    );
    node.puppet("api").does("serve tcp 127.0.0.1:8000");
    node.stranger().does(&format!("kill SIGKILL {}", node.service("cache", &[]).pid()));
    let stranger = node.stranger();
    stranger.does("bind tcp 127.0.0.1:5432");
    node.submit(Job::service("db", node.puppet_task("db")).port_with("sql", "static = 5432"));
    node.await_lease(5432, "conflict");
    node.await_alloc("worker", "run a third time", |alloc| alloc.events("Started").len() == 3);
    assert_eq!(node.await_status("report", "failed").main().exit().1, Signal::SIGSEGV as i32);
    node.await_status("backup", "complete");
    node.await_why("api", &["127.0.0.1:8000"]);

    let screenshot = std::env::var("TASKWARD_SCREENSHOT").map(|path| format!("--screenshot={path}"));
    let page = need!(browse(
        &node,
        &[screenshot.into_iter().collect(), vec!["--window-size=1240,960".into()]].concat()
    ));
    let (problems, page) = page.split_once("<h2>Allocations").unwrap();
    assert_mentions!(
        problems,
        "Killed by SIGKILL from stranger",
        "but the task listens on 127.0.0.1:8000",
        "Waiting: port"
    );
    assert!(
        !problems.contains("web.group") && page.find("cache.group") < page.find("web.group"),
        "problems come first"
    );
    let row = |name: &str| {
        page.split("<tr").find(|row| row.contains(name)).unwrap_or_else(|| panic!("no {name} in {page}"))
    };
    assert_mentions!(row("worker.group[0]"), "running", "exit 42", "3 runs");
    assert_eq!(row("worker.group[0]").matches("<line class=\"failure\"").count(), 2);
    assert_eq!(row("worker.group[0]").matches("<rect class=\"live\"").count(), 1);
    assert_mentions!(row("report.group[0]"), "failed", "SIGSEGV");
    assert_mentions!(row("db.group[0]"), "pending", "waiting: port");
    assert_mentions!(
        row("127.0.0.1:5432"),
        "conflict",
        "stranger",
        format!("pid {}", stranger.process().pid)
    );
}

#[test]
fn names_are_text_and_nothing_private_is_shown() {
    let node = need!(Node::start(""));
    let hostile = "<img/src=x/onerror=document.title='pwned'>";
    let task = Task::shell("echo private-output; exec sleep 1000 # private-argument").named("<b>\"'&");
    node.submit(Job::service(hostile, task.with("env { KEY = \"private-variable\" }")).port_with("http", ""));
    node.submit(Job::batch("absent", Task::command("/private-command", &[])));
    node.await_status(hostile, "running");
    node.await_status("absent", "failed");
    node.await_output(hostile, "private-output\n");

    let page = need!(browse(&node, &[]));
    assert_mentions!(page, "&lt;img/src=x/onerror", "&lt;b&gt;\"'&amp;", "did not start");
    assert!(!page.contains("<img") && !page.contains("private-"), "{page}");
    assert!(!node.http("GET", "/metrics").1.contains("private-"));
}

#[test]
fn a_foreign_host_is_refused() {
    let _node = need!(Node::start("taskward { http_hosts = [\"status.example.com\"] }"));
    for host in ["localhost:4646", "127.0.0.1", "[::1]:4646", "Status.Example.com.:80"] {
        let answer = get_as(&format!("Host: {host}"));
        assert_eq!(answer.status, 200, "{host}");
        assert_mentions!(answer.header("content-security-policy").unwrap(), "default-src 'none'");
    }
    for header in [
        "Host: example.com",
        "Host: localhost.example.com:4646",
        "Host: 127.0.0.1.example.com",
        "Accept: */*",
    ] {
        let answer = get_as(header);
        assert_eq!(answer.status, 421, "{header}");
        assert_mentions!(answer.body, "http_hosts");
    }
}
