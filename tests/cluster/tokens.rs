//! The authority that a task has in Consul and Vault.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use serde_json::json;
use taskward_tests::{Cluster, Consul, Job, Release, Vault, need, read, wait_until};

use crate::hooks_and_services::{NEWER_CONSUL, SIGNS_FOR_VAULT, VAULT, trust_the_servers};
use crate::idle;

/// Consul 1.7 has no JWT method. Its `kubernetes` method takes the same login, and asks this server whose the JWT is.
fn vouch_for_every_token() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").expect("listen");
    let port = listener.local_addr().expect("an address").port();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut request = BufReader::new(&stream);
            let head: Vec<_> =
                (&mut request).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
            request.read_exact(&mut vec![0; length.unwrap_or(0)]).expect("a body");
            let user = json!({"username": "system:serviceaccount:default:task", "uid": "1"});
            let answer =
                json!({"metadata": {"name": "task"}, "status": {"authenticated": true, "user": user}});
            let headers = "HTTP/1.0 200 OK\r\nContent-Type: application/json";
            let _ = write!(&stream, "{headers}\r\n\r\n{answer}");
        }
    });
    port
}

#[test]
fn a_task_reads_consul_with_its_own_token_or_none_and_never_with_the_agents() {
    let cluster = need!(Cluster::new(Release::Current));
    let consul = need!(Consul::start_with_acls(&cluster));
    cluster
        .spawn(cluster.program().current_dir(cluster.path("")).args(["tls", "ca", "create"]))
        .finish()
        .success();
    let verifier = json!({
        "Host": format!("http://127.0.0.1:{}", vouch_for_every_token()),
        "CACert": read(cluster.path("nomad-agent-ca.pem")),
        "ServiceAccountJWT": "eyJhbGciOiJSUzI1NiJ9.e30.c2ln",
    });
    for (path, body) in [
        ("policy", json!({"Name": "own", "Rules": "key_prefix \"own/\" { policy = \"read\" }"})),
        ("role", json!({"Name": "tasks", "Policies": [{"Name": "own"}]})),
        ("auth-method", json!({"Name": "ours", "Type": "kubernetes", "Config": verifier})),
        ("binding-rule", json!({"AuthMethod": "ours", "BindType": "role", "BindName": "tasks"})),
    ] {
        consul.put(&format!("acl/{path}"), &body.to_string());
    }
    consul.put("kv/own/key", "ours");
    consul.put("kv/other/key", "theirs");
    cluster.start_servers(1, "");
    cluster.join(
        &cluster,
        &format!("{NEWER_CONSUL}consul {{\ntoken = \"root\"\ntask_auth_method = \"ours\"\n}}"),
    );

    let identity = "identity {\nname = \"consul_default\"\naud = [\"consul.io\"]\nttl = \"1h\"\n}";
    let key = |path| format!("{{{{ key \"{path}/key\" }}}}");
    cluster.register(Job::service(
        "web",
        cluster.puppet_task("web").with(identity).template("local/k", &key("own"), ""),
    ));
    cluster.register(Job::service("nosy", idle().with(identity).template("local/k", &key("other"), "")));
    cluster.register(Job::service("nameless", idle().template("local/k", &key("own"), "")));

    let directory = cluster.alloc_dir(&cluster.await_one("web", "running")).join("main");
    let token = cluster.puppet("web").ask("env CONSUL_TOKEN");
    assert_eq!(
        [read(directory.join("local/k")), read(directory.join("secrets/consul_token"))],
        ["ours", &token]
    );
    cluster.await_why("nosy", &["the Consul key \"other/key\"", "403"]);
    cluster.await_why("nameless", &["the Consul key \"own/key\"", "403"]);

    let logins = || consul.get("acl/tokens?authmethod=ours").as_array().map_or(0, Vec::len);
    assert_eq!(logins(), 2);
    for job in ["web", "nosy"] {
        cluster.nomad(&["job", "stop", "-detach", job]).success();
    }
    wait_until("both tokens to be revoked", || logins() == 0);
}

#[test]
fn a_task_that_names_no_vault_role_gets_the_nodes() {
    let cluster = need!(Cluster::new(Release::Current));
    let vault = need!(Vault::start(&cluster, &[]));
    cluster.start_servers(1, SIGNS_FOR_VAULT);
    trust_the_servers(&vault);
    let role = json!({"role_type": "jwt", "bound_audiences": "vault.io", "user_claim": "nomad_job_id", "token_policies": "narrow"});
    vault.put("auth/jwt-nomad/role/narrow", role);
    cluster.join(&cluster, &format!("{VAULT}vault {{ create_from_role = \"narrow\" }}"));

    for (name, block, policy) in
        [("bare", "vault {}", "narrow"), ("named", "vault { role = \"tasks\" }", "reader")]
    {
        cluster.register(Job::service(name, cluster.puppet_task(name).with(block)));
        assert_eq!(
            vault.policies(&cluster.puppet(name).ask("env VAULT_TOKEN")),
            Some(json!(["default", policy]))
        );
    }
}
