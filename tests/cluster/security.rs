//! Mutual TLS, introduction tokens and ACLs.

use std::fs;
use std::io::Write;
use std::net::TcpStream;

use serde_json::Value;
use taskward_tests::{Cluster, Job, Outcome, Proxy, Release, Signal, assert_mentions, need, wait_until};

use crate::idle;

pub const ACL: &str = "acl { enabled = true }";

/// Makes an authority and its certificates in a new directory.
pub fn issue(cluster: &Cluster, directory: &str) {
    let directory = cluster.path(directory);
    fs::create_dir(&directory).expect("create a directory");
    for args in [&["ca", "create"][..], &["cert", "create", "-server"], &["cert", "create", "-client"]] {
        cluster.spawn(cluster.program().current_dir(&directory).arg("tls").args(args)).finish().success();
    }
}

pub fn tls(cluster: &Cluster, directory: &str, role: &str, verify: bool) -> String {
    let [ca, cert, key] = [
        "nomad-agent-ca.pem".into(),
        format!("global-{role}-nomad.pem"),
        format!("global-{role}-nomad-key.pem"),
    ]
    .map(|name: String| cluster.path(directory).join(name));
    format!(
        "tls {{\nrpc = true\nverify_server_hostname = {verify}\nca_file = {ca:?}\ncert_file = {cert:?}\nkey_file = {key:?}\n}}\n"
    )
}

/// A token with one policy. It has those whose name starts with `r` through a role.
pub fn token(cluster: &Cluster, name: &str, rules: &str) -> String {
    let file = cluster.path("policy.hcl");
    fs::write(&file, rules).expect("write a policy");
    cluster.nomad(&["acl", "policy", "apply", name, &file.to_string_lossy()]).success();
    let link = if name.starts_with('r') { "-role-name" } else { "-policy" };
    if link == "-role-name" {
        cluster.nomad(&["acl", "role", "create", "-name", name, "-policy", name]).success();
    }
    let created = cluster.nomad(&["acl", "token", "create", "-json", link, name]).success();
    serde_json::from_str::<Value>(&created).expect("a token")["SecretID"].as_str().expect("a secret").into()
}

pub fn with_capabilities(cluster: &Cluster, capabilities: &[&str], node: &str) -> String {
    let rules =
        format!("namespace \"def*\" {{ capabilities = {capabilities:?} }}\nnode {{ policy = {node:?} }}");
    let kind = if capabilities == ALL { 'r' } else { 'p' };
    token(cluster, &format!("{kind}{}", fastrand::u32(..)), &rules)
}

fn as_user(cluster: &Cluster, token: &str, args: &[&str]) -> Outcome {
    cluster.spawn(cluster.program().env("NOMAD_TOKEN", token).args(args)).finish()
}

pub const ALL: [&str; 6] =
    ["read-job", "read-logs", "read-fs", "alloc-lifecycle", "alloc-exec", "alloc-node-exec"];

/// Each command, with a token that has just too little for it.
fn commands(cluster: &Cluster, alloc: &str) -> Vec<(Vec<String>, String)> {
    let node = Cluster::node_id(cluster);
    let without = |missing: &[&str]| {
        with_capabilities(
            cluster,
            &ALL.into_iter().filter(|it| !missing.contains(it)).collect::<Vec<_>>(),
            "write",
        )
    };
    let lifecycle = without(&["alloc-lifecycle"]);
    let commands = [
        (format!("operator api /v1/client/allocation/{alloc}/stats"), without(&["read-job"])),
        (format!("alloc logs {alloc}"), without(&["read-logs", "read-fs"])),
        (format!("alloc fs {alloc}"), without(&["read-fs"])),
        (format!("alloc signal -s SIGCONT {alloc}"), lifecycle.clone()),
        (format!("alloc exec -i=false {alloc} true"), without(&["alloc-exec"])),
        (format!("alloc exec -i=false {alloc} true"), without(&["alloc-node-exec"])),
        (format!("operator api /v1/client/stats?node_id={node}"), with_capabilities(cluster, &ALL, "deny")),
        (format!("node meta apply -node-id {node} a=b"), with_capabilities(cluster, &ALL, "read")),
        (format!("alloc restart {alloc}"), lifecycle),
    ];
    commands.map(|(line, token)| (line.split(' ').map(str::to_owned).collect(), token)).into()
}

fn is_denied(outcome: &Outcome) -> bool {
    outcome.text().contains("Permission denied")
}

#[test]
fn with_mtls_and_acls_each_command_needs_its_capability() {
    let cluster = need!(Cluster::new(Release::Current));
    issue(&cluster, "good");
    cluster.start_servers(1, &(tls(&cluster, "good", "server", true) + ACL));
    cluster.bootstrap_acls();
    cluster.join(&cluster, &(tls(&cluster, "good", "client", true) + ACL));
    cluster.register(Job::service("web", idle()));
    let (id, enough) = (cluster.await_one("web", "running").id, with_capabilities(&cluster, &ALL, "write"));

    for (args, too_little) in commands(&cluster, &id) {
        let args: Vec<&str> = args.iter().map(String::as_str).collect();
        let refused = as_user(&cluster, &too_little, &args);
        assert!(is_denied(&refused), "{args:?}: {}", refused.text());
        let allowed = as_user(&cluster, &enough, &args);
        let is_whole = args[0] != "operator" || allowed.stdout.contains("Timestamp");
        assert!(allowed.status.success() && is_whole, "{args:?}: {}", allowed.text());
    }
    let stats = || cluster.http_as("", "GET", &format!("/v1/client/allocation/{id}/stats")).0;
    assert_eq!(stats(), 403);
    token(&cluster, "anonymous", "namespace \"default\" { policy = \"read\" }");
    assert_eq!(stats(), 200);
}

/// Servers refuse most calls themselves. Here they see a token that is enough, and the node another.
#[test]
fn the_node_makes_each_check_itself() {
    let cluster = need!(Cluster::new(Release::Current));
    let proxy = Proxy::between(&cluster, ACL);
    cluster.bootstrap_acls();
    cluster.register(Job::service("web", idle()));
    let (id, enough) = (
        cluster.await_one("web", "running").id,
        with_capabilities(&cluster, &[&ALL[..], &["submit-job"]].concat(), "write"),
    );

    let mut commands = commands(&cluster, &id);
    let elsewhere =
        token(&cluster, "elsewhere", &format!("namespace \"other\" {{ capabilities = {ALL:?} }}"));
    commands.extend(
        [elsewhere, "11111111-1111-1111-1111-111111111111".into()]
            .map(|token| (commands[1].0.clone(), token)),
    );
    let (node, words) =
        (Cluster::node_id(&cluster), |line: String| line.split(' ').map(str::to_owned).collect());
    commands.extend([
        (
            words(format!("operator api /v1/client/allocation/{id}/gc")),
            with_capabilities(&cluster, &ALL, "write"),
        ),
        (
            words(format!("operator api /v1/client/gc?node_id={node}")),
            with_capabilities(&cluster, &ALL, "read"),
        ),
        (words(format!("node meta read -node-id {node}")), with_capabilities(&cluster, &ALL, "deny")),
    ]);
    for (args, too_little) in commands {
        let secret = enough.clone();
        proxy.edit_once(move |frame| {
            let at = frame.windows(secret.len()).position(|bytes| bytes == secret.as_bytes());
            at.map(|at| frame[at..at + secret.len()].copy_from_slice(too_little.as_bytes())).is_some()
        });
        let refused = as_user(&cluster, &enough, &args.iter().map(String::as_str).collect::<Vec<_>>());
        proxy.await_edit();
        assert!(is_denied(&refused), "{args:?}: {}", refused.text());
    }
    assert_eq!(cluster.await_one("web", "running").main().events.len(), 3);
}

#[test]
fn certificates_are_checked_and_reloaded_on_sighup() {
    let cluster = need!(Cluster::new(Release::Current));
    issue(&cluster, "good");
    issue(&cluster, "ours");
    // The server has a client's certificate, which only a node that checks no name accepts.
    cluster.start_servers(1, &tls(&cluster, "good", "client", false));
    let configure = |verify| {
        cluster.configure(
            &(Cluster::client_config(Cluster::rpc_port(0)) + &tls(&cluster, "ours", "client", verify)),
        )
    };
    configure(false);
    cluster.start_agent();
    cluster.await_log("invalid peer certificate");

    fs::remove_dir_all(cluster.path("ours")).unwrap();
    cluster.agent().signal(Signal::SIGHUP);
    cluster.await_log("keeping the earlier settings");

    std::os::unix::fs::symlink("good", cluster.path("ours")).unwrap();
    configure(true);
    cluster.agent().signal(Signal::SIGHUP);
    cluster.await_log("not valid for name");
    assert_eq!(cluster.api("GET", "/v1/nodes"), serde_json::json!([]));

    configure(false);
    cluster.agent().signal(Signal::SIGHUP);
    cluster.register(Job::service("web", cluster.puppet_task("web")));
    let (web, id) = (cluster.puppet("web").process(), cluster.await_one("web", "running").id);

    // While it is joined, to another certificate of the same authority.
    cluster
        .configure(&(Cluster::client_config(Cluster::rpc_port(0)) + &tls(&cluster, "ours", "server", false)));
    let before = cluster.sessions();
    cluster.agent().signal(Signal::SIGHUP);
    wait_until("a new session", || cluster.sessions() > before);
    cluster.nomad(&["alloc", "fs", &id]).success();
    assert!(web.is_alive());
}

#[test]
fn strict_servers_admit_a_node_once_it_is_introduced_and_again_after_forgetting_it() {
    let cluster = need!(Cluster::new(Release::Current));
    cluster
        .start_servers(1, &format!("{ACL}\nserver {{ client_introduction {{ enforcement = \"strict\" }} }}"));
    cluster.bootstrap_acls();
    cluster.configure(&format!(
        "{}{ACL}\nclient {{ disable_remote_exec = true }}",
        Cluster::client_config(Cluster::rpc_port(0))
    ));
    cluster.start_agent();
    cluster.await_log("NOMAD_CLIENT_INTRO_TOKEN");
    cluster.end_agent(Signal::SIGTERM).success();

    let created = cluster.nomad(&["node", "intro", "create", "-json"]).success();
    let token = serde_json::from_str::<Value>(&created).unwrap()["JWT"].as_str().unwrap().to_owned();
    cluster.spawn_agent(cluster.command(&["agent"]).env("NOMAD_CLIENT_INTRO_TOKEN", token));

    cluster.register(Job::service("web", idle()));
    let id = cluster.await_one("web", "running").id;
    assert_mentions!(
        cluster.nomad(&["alloc", "exec", "-i=false", &id, "true"]).failure(),
        "Permission denied"
    );
    cluster.end_agent(Signal::SIGTERM).success();
    cluster.api("PUT", &format!("/v1/node/{}/purge", Cluster::node_id(&cluster)));
    cluster.start_agent();
    cluster.await_node(&cluster, "ready");
}

#[test]
fn with_acls_the_status_page_is_served_to_loopback_alone() {
    let cluster = need!(Cluster::new(Release::Current));
    taskward_tests::add_address([192, 0, 2, 1].into());
    cluster.start_servers(1, "");
    cluster.join(&cluster, &format!("{ACL}\nbind_addr = \"0.0.0.0\""));
    let status = |address: &str, path: &str| {
        let mut stream = TcpStream::connect((address, 4646)).unwrap();
        write!(stream, "GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").unwrap();
        std::io::read_to_string(stream).unwrap()[9..12].to_owned()
    };
    assert_eq!(
        [status("127.0.0.1", "/"), status("192.0.2.1", "/"), status("192.0.2.1", "/metrics")],
        ["200", "403", "200"]
    );
}

#[test]
fn the_http_port_takes_new_certificates_when_their_files_change() {
    let cluster = need!(Cluster::new(Release::Current));
    let curl = need!(taskward_tests::program("curl"));
    ["old", "new"].into_iter().for_each(|name| issue(&cluster, name));
    let link = |name| {
        let _ = fs::remove_file(cluster.path("ours"));
        std::os::unix::fs::symlink(name, cluster.path("ours")).unwrap();
    };
    link("old");
    cluster.configure(
        &(tls(&cluster, "ours", "client", true)
            .replace("rpc = true", "http = true\nverify_https_client = true")),
    );
    cluster.start_agent();
    let works = |authority: &str, own: Option<&str>| {
        let mut command = cluster.outsider(&curl);
        command.current_dir(cluster.path("")).args([
            "-sf",
            "https://localhost:4646/metrics",
            "--cacert",
            &format!("{authority}/nomad-agent-ca.pem"),
        ]);
        command.args(own.iter().flat_map(|it| {
            [
                format!("-E{it}/global-client-nomad.pem"),
                "--key".into(),
                format!("{it}/global-client-nomad-key.pem"),
            ]
        }));
        cluster.spawn(&mut command).finish().status.success()
    };
    assert_eq!(
        [works("old", Some("old")), works("old", None), works("old", Some("new"))],
        [true, false, false]
    );
    link("new");
    wait_until("the new certificate", || works("new", Some("new")));
    assert!(!works("new", Some("old")));
}
