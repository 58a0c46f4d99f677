//! Templates, services, identities and Vault in a cluster.

use std::fs;

use serde_json::{Value, json};
use taskward_tests::{
    Bystander, Cluster, Consul, Job, Release, Signal, Task, Vault, assert_mentions, need, read, wait_for,
    wait_until,
};

use crate::idle;
use crate::parity::drain;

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

#[test]
fn a_template_renders_byte_for_byte_as_on_nomads_client() {
    let cluster = need!(Cluster::new(Release::Current));
    let (consul, vault) = (need!(Consul::start(&cluster)), need!(Vault::start(&cluster, &[])));
    cluster.start_servers(1, SIGNS_FOR_VAULT);
    trust_the_servers(&vault);
    vault.put("secret/data/app", json!({"data": {"word": "s<e>cret", "count": 3}}));
    for (key, value) in
        [("name", "shop"), ("json", r#"{"a": "<b>", "list": [1, 2.5, true], "map": {}}"#), ("deep/er", "x")]
    {
        consul.put(&format!("kv/app/{key}"), value);
    }
    for service in [
        json!({"ID": "two", "Name": "db", "Port": 2, "Tags": ["b", "a"], "Address": "192.0.2.2", "Meta": {"zone": "z"}}),
        json!({"ID": "one", "Name": "db", "Port": 1, "Tags": ["a"], "Meta": {"zone": "y"}}),
        json!({"ID": "down", "Name": "db", "Check": {"TTL": "1h"}}),
    ] {
        consul.put("agent/service/register", &service.to_string());
    }
    cluster.nomad(&["var", "put", "nomad/jobs/render", "user=ada", "word=a&\"b"]).success();

    let render = |round: usize| {
        let service =
            "service {\nname = \"native\"\nprovider = \"nomad\"\nport = \"http\"\ntags = [\"y\", \"x\"]\n}";
        cluster.register(Job::service("native", idle()).with(service).port_with("http", "static = 8001"));
        wait_until("its service", || cluster.api("GET", "/v1/service/native")[0].is_object());
        let file = cluster.path(&format!("rendered-{round}"));
        let task = Task::shell(&format!("(cat local/out; echo \"$A|$B|$C\") > {file:?}")).with("vault {}");
        let task = task.template("local/env", "A=\"a\\tb\" # c\nexport B = 'x y'\nC=1\"2\"", "env = true");
        let task = task.template("local/out", include_str!("comparison.tpl"), "");
        cluster.register(Job::batch("render", task.with(&format!("meta {{ round = {round} }}"))));
        wait_until("it to render", || {
            let placed = cluster.placed("render");
            assert!(placed.iter().all(|alloc| alloc.client_status != "failed"), "{placed:#?}");
            placed.iter().filter(|alloc| alloc.client_status == "complete").count() == round
        });
        read(file)
    };
    cluster
        .configure_either(&format!("{VAULT}client {{\ntemplate {{ function_denylist = [\"plugin\"] }}\n}}"));
    let client = cluster.start_nomads_client();
    let theirs = render(1);
    drain(&cluster);
    // A forced drain is over as soon as the servers have asked for the stop.
    cluster.await_one("native", "complete");
    drop(client);

    cluster.start_agent();
    cluster.nomad(&["node", "eligibility", "-enable", &Cluster::node_id(&cluster)]).success();
    let ours = render(2);
    assert!(theirs.lines().count() > 20, "{theirs}");
    ours.lines().zip(theirs.lines()).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
    assert_eq!(ours, theirs);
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
