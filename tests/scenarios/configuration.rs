//! The settings of a node that change where things are.

use taskward_tests::{Job, Missing, Node, Signal, Task, assert_mentions, names, need, read, wait_until};

#[test]
fn the_log_file_is_rotated_and_pruned() {
    let node = need!(Node::new());
    let logs = node.path("logs");
    node.configure(&format!(
        "log_file = \"{}/\"\nlog_rotate_bytes = 100\nlog_rotate_max_files = 2",
        logs.display()
    ));
    node.start_agent();
    node.run_short_job("short");
    node.end_agent(Signal::SIGTERM).success();
    let files = names(&logs);
    assert!(files.len() == 3 && files[0].starts_with("nomad-1") && files[2] == "nomad.log", "{files:?}");
    assert_mentions!(read(logs.join("nomad.log")), "tasks go on running");
}

#[test]
fn several_addresses_are_served_and_one_may_be_a_template() {
    let node = need!(Node::new());
    taskward_tests::add_address([192, 0, 2, 1].into());
    node.configure(r#"addresses { http = "127.0.0.1 {{ GetAllInterfaces | include \"network\" \"192.0.2.0/24\" | attr \"address\" }}" }"#);
    node.start_agent();
    assert_eq!(
        ["127.0.0.1", "192.0.2.1", "127.0.0.2"].map(|ip| std::net::TcpStream::connect((ip, 4646)).is_ok()),
        [true, true, false]
    );
}

#[test]
fn the_operators_headers_go_with_each_answer() {
    let (node, curl) = (
        need!(Node::start("http_api_response_headers { X-Frame-Options = \"DENY\" }")),
        need!(taskward_tests::program("curl")),
    );
    let answer =
        node.spawn(node.outsider(&curl).args(["-si", "http://127.0.0.1:4646/v1/agent/health"])).finish();
    assert_mentions!(answer.success(), "x-frame-options: DENY");
}

#[test]
fn a_new_alloc_dir_applies_once_the_old_one_is_empty() {
    let node = need!(Node::start(""));
    let (elsewhere, old) = (node.path("allocs"), node.run_short_job("old"));
    let restart = || {
        node.end_agent(Signal::SIGTERM).success();
        node.start_agent();
    };
    node.configure(&format!("client {{ alloc_dir = {elsewhere:?} }}"));
    restart();
    assert!(node.alloc_dir(&old).is_dir() && node.agent_log().contains("`alloc_dir` applies"));
    node.cli(&["gc"]).success();
    restart();
    assert_eq!(
        node.output_of(Job::batch("new", Task::shell("pwd"))),
        format!("{}/{}/main\n", elsewhere.display(), node.alloc("new").id)
    );
}

#[test]
fn tasks_stay_off_reserved_cores() {
    need!(
        std::thread::available_parallelism()
            .ok()
            .filter(|count| count.get() > 1)
            .ok_or(Missing("two processors"))
    );
    let node = need!(Node::start("client { reserved { cores = \"0\" } }"));
    let web = node.service("web", &[]).process();
    wait_until("it to leave the first core", || web.status("Cpus_allowed_list").starts_with('1'));
}

#[test]
fn doctor_lists_all_that_would_stop_the_agent() {
    let node = need!(Node::new());
    let doctor = |config: &str| {
        node.configure(config);
        node.cli(&["doctor", "--config", &node.path("config").to_string_lossy()]).failure()
    };
    assert_mentions!(
        doctor("log_level = \"loud\"\nports { http = 70000 }"),
        "`log_level`",
        "`ports.http`",
        "cgroup v2"
    );
    let _taken = std::net::TcpListener::bind("127.0.0.1:4700").unwrap();
    let config = r#"ports { http = 4700 } log_file = "/etc/passwd/log"
        tls { http = true ca_file = "/no/ca" cert_file = "/no/cert" key_file = "/no/key" }
        client { network_interface = "eth9" host_volume "pg" { path = "/no/pg" } } taskward { api_group = "nonesuch" }"#;
    assert_mentions!(
        doctor(config),
        "127.0.0.1:4700",
        "/etc/passwd is a file",
        "/no/cert",
        "eth9",
        "/no/pg",
        "nonesuch"
    );
}

#[test]
fn sighup_applies_a_new_log_level() {
    let node = need!(Node::start("log_level = \"error\""));
    node.configure("log_level = \"info\"");

    node.agent().signal(taskward_tests::Signal::SIGHUP);

    node.await_log("SIGHUP reloads only");
}
