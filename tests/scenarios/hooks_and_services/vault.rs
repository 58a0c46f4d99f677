//! Tokens, secrets and leases.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use serde_json::json;
use taskward_tests::{Job, Node, Signal, Task, Vault, assert_mentions, need, read, wait_until};

use super::{await_file, listener};

fn node() -> Result<Node, taskward_tests::Missing> {
    Node::start(&format!("{}taskward {{ secret_poll = \"200ms\" }}", Vault::CONFIG))
}

fn count(vault: &Vault, path: &str) -> usize {
    vault.requests().iter().filter(|asked| *asked == path).count()
}

#[test]
fn both_versions_of_the_store_are_read_with_the_tasks_own_token_and_no_secret_is_kept_or_shown() {
    let node = need!(node());
    let vault = need!(Vault::start(&node, &[]));
    vault.put("sys/mounts/old", json!({"type": "kv", "options": {"version": "1"}}));
    vault.put("old/app", json!({"word": "hunter1"}));
    let data =
        r#"{{ (secret "old/app").Data.word }} {{ with secret "secret/app" }}{{ .Data.data.word }}{{ end }}"#;
    let task = Task::shell("echo $VAULT_TOKEN | grep -cxf secrets/vault_token; exec sleep 1000")
        .with("vault { policies = [\"reader\"] }");
    node.submit(Job::service("web", task.template("secrets/words", data, "change_mode = \"noop\"")));
    node.await_why("web", &["the Vault secret \"secret/app\" to exist"]);
    for word in ["hunter2", "hunter3"] {
        vault.put("secret/data/app", json!({"data": {"word": word}}));
        await_file(&node, "web", "secrets/words", &format!("hunter1 {word}"));
    }
    node.await_output("web", "1\n");
    let token = read(node.alloc_dir(&node.alloc("web")).join("main/secrets/vault_token"));
    assert!(token.starts_with("hvs."), "it was not given a token of its own");

    let data = r#"{{ (secret "auth/token/create" "ttl=1h").Auth.ClientToken }}"#;
    vault.put(
        "sys/policy/maker",
        json!({"policy": "path \"auth/token/create\" { capabilities = [\"update\"] }"}),
    );
    let writer = Task::shell("cut -c-4 secrets/made").with("vault { policies = [\"maker\"] }").template(
        "secrets/made",
        data,
        "",
    );
    assert_eq!(node.output_of(Job::batch("writes", writer)), "hvs.\n");
    assert_eq!(count(&vault, "auth/token/create"), 3, "one for each task, and the template's");

    node.submit(Job::batch("denied", Task::shell("true").with("vault { role = \"none\" }")));
    assert_mentions!(
        node.await_status("denied", "failed").main().only("Driver Failure").display_message,
        "Vault answers 400",
        "none"
    );
    node.cli(&["stop", "web"]).success();
    let shown = [node.agent_log(), node.http("GET", "/metrics").1, node.cli(&["status", "--json"]).success()]
        .concat();
    assert!(!shown.contains("hunter") && !shown.contains(&token));
    let grep = || {
        std::process::Command::new("grep")
            .args(["-rqs", "-D", "skip", "--exclude-dir=bpf", "-e", "hunter", "-e", &token])
            .arg(node.data_dir())
            .status()
    };
    wait_until("no file to have them", || !grep().unwrap().success());
}

#[test]
fn leases_are_renewed_through_our_restart_and_a_freeze_and_never_after_the_task() {
    let node = need!(node());
    let vault = need!(Vault::start(&node, &["-dev-leased-kv"]));
    vault.put("auth/token/roles/brief", json!({"allowed_policies": "reader", "token_period": "8s"}));
    vault.put("sys/mounts/leased", json!({"type": "kv"}));
    let job = |name: &str, hcl| {
        vault.put(&format!("leased/{name}"), json!({"word": name, "ttl": "6s"}));
        let data = format!("{{{{ (secret \"leased/{name}\").LeaseID }}}}");
        Job::service(name, listener().with(hcl).template("secrets/lease", &data, ""))
    };
    node.submit(job("web", "vault { role = \"brief\" }"));
    node.await_output("web", "up\n");
    node.kill_both();
    node.start_agent();
    wait_until("renewals", || {
        count(&vault, "sys/leases/renew") >= 2 && count(&vault, "auth/token/renew-self") >= 1
    });
    assert_eq!(
        (count(&vault, "leased/web"), count(&vault, "auth/token/create/brief")),
        (2, 1),
        "our write and one read"
    );

    vault.process().signal(Signal::SIGSTOP);
    node.await_log("look up the Vault secret");
    assert_eq!((&*node.alloc("web").client_status, node.alloc("web").main().restarts), ("running", 0));
    node.cli(&["stop", "web"]).success();
    vault.process().signal(Signal::SIGCONT);

    // Another task's token, which is replaced as it runs out, measures the time in which the first would have renewed.
    vault.put(
        "auth/token/roles/final",
        json!({"allowed_policies": "reader", "token_explicit_max_ttl": "6s", "renewable": false}),
    );
    node.submit(Job::service("next", listener().with("vault { role = \"final\" }")));
    node.await_output("next", "up\n");
    wait_until("the first token to be revoked", || count(&vault, "auth/token/revoke-self") > 0);
    let before = vault.requests().len();
    node.await_output("next", "up\nup\n");
    assert_eq!(vault.requests()[before..], ["auth/token/create/final"]);
}

#[test]
fn a_template_that_fails_before_its_secret_keeps_the_lease_that_the_task_has() {
    let node = need!(node());
    let vault = need!(Vault::start(&node, &["-dev-leased-kv"]));
    vault.put("sys/mounts/leased", json!({"type": "kv"}));
    vault.put("leased/web", json!({"word": "web", "ttl": "4s"}));
    node.cli(&["var", "put", "app", "n=1"]).success();
    let data = r#"{{ (nomadVar "app").n.Value | parseInt }} {{ (secret "leased/web").Data.word }}"#;
    node.submit(Job::service(
        "web",
        listener().with("vault { policies = [\"reader\"] }").template("secrets/file", data, ""),
    ));
    node.await_output("web", "up\n");
    // Two, since one may be on its way already.
    let await_renewals = || {
        let before = count(&vault, "sys/leases/renew");
        wait_until("renewals", || count(&vault, "sys/leases/renew") >= before + 2);
    };

    node.cli(&["var", "put", "app", "n=x"]).success();
    wait_until("the failure", || node.cli(&["events"]).success().contains("It keeps what it had"));
    await_renewals();
    node.kill_both();
    node.start_agent();
    await_renewals();
    await_file(&node, "web", "secrets/file", "1 web");
}

#[test]
fn a_node_without_vault_or_servers_refuses_what_needs_them() {
    let node = need!(Node::start(""));
    assert_mentions!(node.refusal(Job::batch("a", Task::shell("true").with("vault {}"))), "no Vault token");
    assert_mentions!(
        node.refusal(Job::batch(
            "b",
            Task::shell("true").with("identity {\nname = \"other\"\nenv = true\naud = [\"a\"]\n}")
        )),
        "`identity`"
    );
}

#[test]
fn a_bare_block_gets_the_default_policy_and_a_token_is_revoked_when_its_task_ends() {
    let node = need!(node());
    let vault = need!(Vault::start(&node, &[]));
    let setup = Task::shell("echo $VAULT_TOKEN").named("setup").hook("prestart").with("vault {}");
    node.submit(Job::service("web", node.puppet_task("web").with("vault {}")).with(setup));
    let token = node.puppet("web").ask("env VAULT_TOKEN");
    assert_eq!(vault.policies(&token), Some(json!(["default"])));
    let setups = node.cli(&["logs", "web", "setup"]).success();
    wait_until("the prestart task's token to be revoked", || vault.policies(setups.trim()).is_none());

    // The task ends while the agent is down.
    let _ = node.end_agent(Signal::SIGKILL);
    node.puppet("web").process().kill();
    node.start_agent();
    wait_until("the main task's token to be revoked", || vault.policies(&token).is_none());

    vault.put("auth/token/roles/unbounded", json!({}));
    node.submit(Job::batch("heir", Task::shell("true").with("vault { role = \"unbounded\" }")));
    assert_mentions!(node.await_event("heir", "Driver Failure").display_message, "`root` policy");
}

#[test]
fn a_shutdown_and_a_teardown_revoke_the_tokens_of_the_tasks_that_they_end() {
    let node = need!(node());
    let vault = need!(Vault::start(&node, &[]));
    node.submit(Job::service("web", node.puppet_task("web").with("vault {}")));
    for command in ["shutdown", "teardown"] {
        let token = node.puppet("web").ask("env VAULT_TOKEN");
        assert!(vault.policies(&token).is_some());
        let _ = node.end_agent(Signal::SIGTERM);

        node.cli(&[command]).success();

        assert_eq!(vault.policies(&token), None, "{command}");
        node.start_agent();
    }
}

/// Answers every request as a standby does.
fn stand_by() {
    let listener = TcpListener::bind("127.0.0.1:8210").expect("listen");
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut request = BufReader::new(&stream);
            let head: Vec<_> =
                (&mut request).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let _ = request.read_exact(&mut vec![0; length.unwrap_or(0)]);
            let path = head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default();
            let _ = write!(
                &stream,
                "HTTP/1.0 307 Temporary Redirect\r\nLocation: http://127.0.0.1:8200{path}\r\n\r\n"
            );
        }
    });
}

#[test]
fn through_a_standby_a_token_is_renewed_a_secret_id_is_kept_and_a_write_to_nowhere_fails() {
    let node = need!(Node::new());
    let vault = need!(Vault::start(&node, &[]));
    stand_by();
    node.configure(&format!(
        "{}taskward {{ secret_poll = \"200ms\" }}",
        Vault::CONFIG.replace("8200", "8210")
    ));
    node.start_agent();
    vault.put(
        "sys/policy/writer",
        json!({"policy": "path \"*\" { capabilities = [\"create\", \"update\"] }"}),
    );
    vault.put("sys/auth/approle", json!({"type": "approle"}));
    vault.put("auth/approle/role/app", json!({"secret_id_ttl": "1h"}));
    let task =
        |data: &str| listener().with("vault { policies = [\"writer\"] }").template("secrets/x", data, "");

    let data = r#"{{ (secret "auth/approle/role/app/secret-id" "").Data.secret_id }} {{ (secret "auth/token/create" "ttl=4s").Auth.ClientToken }}"#;
    node.submit(Job::service("web", task(data)));
    wait_until("two renewals", || count(&vault, "auth/token/renew-self") >= 2);
    assert_eq!(
        [count(&vault, "auth/approle/role/app/secret-id"), count(&vault, "auth/token/create")],
        [1, 2]
    );

    node.submit(Job::service("lost", task(r#"{{ secret "nowhere/x" "a=b" }}"#)));
    node.await_why("lost", &["404"]);
}
