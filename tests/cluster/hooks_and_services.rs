//! Templates, services, identities and Vault in a cluster.

use std::fs;

use serde_json::{Value, json};
use taskward_tests::{
    Bystander, Cluster, Consul, Job, Proxy, Release, Signal, Task, Vault, assert_mentions, need, read,
    wait_for, wait_until,
};

use crate::idle;

pub const VAULT: &str = "vault {\nenabled = true\naddress = \"http://127.0.0.1:8200\"\n}\n";
pub const SIGNS_FOR_VAULT: &str =
    "vault {\nenabled = true\ndefault_identity {\naud = [\"vault.io\"]\nttl = \"1h\"\n}\n}\n";
/// The servers want a newer Consul than the one that is tested.
pub const NEWER_CONSUL: &str = "taskward { consul_version = \"1.8.0\" }\n";

pub fn trust_the_servers(vault: &Vault) {
    vault.put("sys/auth/jwt-nomad", json!({"type": "jwt"}));
    vault.put(
        "auth/jwt-nomad/config",
        json!({"jwks_url": "http://127.0.0.1:5646/.well-known/jwks.json", "default_role": "tasks"}),
    );
    let role = json!({"role_type": "jwt", "bound_audiences": "vault.io", "user_claim": "nomad_job_id", "token_policies": "reader", "token_period": "1h"});
    vault.put("auth/jwt-nomad/role/tasks", role);
}

/// Replaces text in the next frame from the servers that has it, with text of the same length.
fn rewrite_once(proxy: &Proxy, from: &'static str, to: &'static str) {
    proxy.edit_once(move |frame| {
        let found = frame.windows(from.len()).position(|bytes| bytes == from.as_bytes());
        found
            .map(|at| frame[at..at + from.len()].copy_from_slice(format!("{to:0$}", from.len()).as_bytes()))
            .is_some()
    });
}

#[test]
fn a_denial_for_a_service_that_is_gone_holds_up_no_other() {
    let cluster = need!(Cluster::new(Release::Current));
    cluster.start_servers(1, "");
    let proxy = Proxy::between(&cluster, "");
    let register = |name: &str| {
        cluster.register(
            Job::service(name, idle()).with(format!("service {{\nname = {name:?}\nprovider = \"nomad\"\n}}")),
        );
        wait_for("its service", || {
            Some(cluster.api("GET", &format!("/v1/service/{name}"))[0]["ID"].as_str()?.to_owned())
        })
    };
    cluster.api("DELETE", &format!("/v1/service/first/{}", register("first")));

    // This is what servers answer from Nomad 2.0.1.
    rewrite_once(&proxy, "service registration not found", "Permission denied");
    cluster.nomad(&["job", "stop", "-detach", "first"]).success();
    proxy.await_edit();
    register("second");
    assert!(!cluster.agent_log().contains("services may be out of date"));
}

#[test]
fn a_field_of_a_later_nomad_gives_an_event_and_the_job_runs() {
    let cluster = need!(Cluster::new(Release::Current));
    cluster.start_servers(1, "");
    let proxy = Proxy::between(&cluster, "");
    rewrite_once(&proxy, "KillTimeout", "Forthcoming");
    cluster.register(Job::batch("new", Task::shell("true")));
    assert_mentions!(
        cluster.await_one("new", "complete").main().only("Task hook message").display_message,
        "Forthcoming"
    );
}

#[test]
fn a_node_that_is_ineligible_by_default_stays_eligible_once_it_is_made_so() {
    let cluster = need!(Cluster::start("client { default_ineligible = true }"));
    let eligibility = || cluster.await_node(&cluster, "ready")["SchedulingEligibility"].take();
    assert_eq!(eligibility(), "ineligible");
    wait_until("the reason to be logged", || {
        cluster.agent_log().contains("Consul could not be fingerprinted")
    });

    cluster.nomad(&["node", "eligibility", "-enable", &Cluster::node_id(&cluster)]).success();
    cluster.end_agent(Signal::SIGTERM).success();
    cluster.start_agent();
    wait_until("a second session", || cluster.sessions() == 2);
    assert_eq!(eligibility(), "eligible");
}

#[test]
fn servers_are_found_through_consul_and_services_of_both_providers_follow_a_canary() {
    let cluster = need!(Cluster::new(Release::Current));
    let consul = need!(Consul::start(&cluster));
    cluster.start_servers(1, "");
    consul.put(
        "agent/service/register",
        &json!({"Name": "nomad", "Tags": ["rpc"], "Port": Cluster::rpc_port(0)}).to_string(),
    );
    let unnamed = Cluster::client_config(0)
        .replace("servers = [\"127.0.0.1:0\"]", "")
        .replace("client_auto_join = false", "");
    cluster.configure(&(unnamed + NEWER_CONSUL));
    cluster.start_agent();
    cluster.await_node(&cluster, "ready");

    let register = |provider: &str, release: u8| {
        let check = "check {\nname = \"open\"\ntype = \"tcp\"\ninterval = \"1s\"\ntimeout = \"1s\"\n}";
        let service = format!(
            "service {{\nname = \"web\"\nport = \"http\"\nprovider = {provider:?}\ntags = [\"live\"]\ncanary_tags = [\"new\"]\n{check}\n}}"
        );
        let task = Task::workload(&[&format!("answer {release} tcp $${{NOMAD_ADDR_http}}"), "hold"]);
        cluster.register(
            Job::service(provider, task)
                .with(service)
                .port_with("http", "")
                .update("canary = 1\nmin_healthy_time = \"10ms\""),
        );
    };
    let await_tags = |expected: &[&str]| {
        wait_until(&format!("the tags {expected:?}"), || {
            let native = cluster.api("GET", "/v1/service/web").as_array().cloned().unwrap_or_default();
            [native, consul.services("web")].iter().all(|found| {
                let mut tags: Vec<_> =
                    found.iter().filter_map(|service| service["Tags"][0].as_str()).collect();
                tags.sort_unstable();
                tags == expected
            })
        })
    };
    let providers = ["nomad", "consul"];
    providers.iter().for_each(|provider| register(provider, 0));
    providers.iter().for_each(|provider| _ = cluster.await_deployment(provider, 0, "successful"));
    assert_mentions!(
        cluster.nomad(&["alloc", "checks", &cluster.await_one("nomad", "running").id]).success(),
        "open",
        "success"
    );
    providers.iter().for_each(|provider| register(provider, 1));
    await_tags(&["live", "new"]);
    for provider in providers {
        wait_until("the canary to be promoted", || {
            cluster.nomad(&["job", "promote", "-detach", provider]).status.success()
        });
    }
    await_tags(&["live"]);

    // A purge leaves it to the node, which is down meanwhile.
    let _ = cluster.end_agent(Signal::SIGKILL);
    providers
        .iter()
        .for_each(|provider| _ = cluster.nomad(&["job", "stop", "-purge", "-detach", provider]).success());
    cluster.start_agent();
    await_tags(&[]);
}

#[test]
fn identities_are_given_and_renewed_and_read_variables_under_acls() {
    let cluster = need!(Cluster::new(Release::Current));
    cluster.start_servers(1, "acl { enabled = true }");
    cluster.bootstrap_acls();
    cluster.join(&cluster, "acl { enabled = true }");
    let put = |path, item| _ = cluster.nomad(&["var", "put", "-force", path, item]).success();
    put("nomad/jobs/web", "k=1");
    put("private", "k=1");
    let identities = "identity { env = true }\nidentity {\nname = \"brief\"\naud = [\"test\"]\nfile = true\nttl = \"4s\"\n}";
    let task = cluster.puppet_task("web").with(identities).template(
        "local/k",
        r#"{{ (nomadVar "nomad/jobs/web").k }}"#,
        "change_mode = \"noop\"",
    );
    cluster.register(Job::service("web", task));
    cluster.register(Job::service("nosy", idle().template("local/k", r#"{{ nomadVar "private" }}"#, "")));

    let directory = cluster.alloc_dir(&cluster.await_one("web", "running")).join("main");
    let (status, variable) =
        cluster.http_as(&cluster.puppet("web").ask("env NOMAD_TOKEN"), "GET", "/v1/var/nomad/jobs/web");
    assert_eq!(
        (status, &serde_json::from_str::<Value>(&variable).unwrap()["Items"]["k"]),
        (200, &json!("1"))
    );
    let token = || fs::read_to_string(directory.join("secrets/nomad_brief.jwt")).unwrap();
    let first = token();
    wait_for("a new token", || (token() != first).then_some(()));

    let _ = cluster.end_agent(Signal::SIGKILL);
    put("nomad/jobs/web", "k=2");
    cluster.start_agent();
    wait_until("the change", || read(directory.join("local/k")) == "2");
    cluster.await_why("nosy", &["the variable \"private\"", "Permission denied"]);
}

#[test]
fn thousands_of_watches_leave_the_session_whole_and_a_job_past_a_limit_fails_alone() {
    let cluster = need!(Cluster::start(""));
    cluster.register(Bystander::job(&cluster));
    let bystander = Bystander::adopt(&cluster);
    // Each task asks with its own identity, so these are 2,400 watches: more than one job may keep open.
    let text = r#"{{ range $n := loop 600 }}{{ nomadVarExists (printf "nomad/jobs/many/%d" $n)  }}{{ end }}"#;
    let task = idle().template("local/seen", text, "change_mode = \"noop\"");
    cluster.register(Job::service("many", task).with("count = 4"));
    let allocs = cluster.await_placed("many", 4, "running");
    let files: Vec<_> = allocs.iter().map(|alloc| cluster.alloc_dir(alloc).join("main/local/seen")).collect();
    let before = read(&files[0]);

    cluster.nomad(&["var", "put", "nomad/jobs/many/599", "a=b"]).success();
    cluster.register(Job::batch("long", idle().with(&format!("env {{ V = {:?} }}", "v".repeat(140_000)))));

    wait_until("every task to see the variable", || files.iter().all(|file| read(file) != before));
    assert_mentions!(
        cluster.await_one("long", "failed").main().only("Setup Failure").display_message,
        "V is longer than"
    );
    assert_eq!(cluster.sessions(), 1);
    bystander.assert_unharmed();
}
