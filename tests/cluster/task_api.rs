//! `secrets/api.sock`, in a cluster.

use std::io::{Read, Write};

use serde_json::json;
use taskward_tests::{
    Cluster, Job, Missing, Release, Signal, Task, installed, need, program, request, wait_until,
};

use crate::security::ACL;

fn start(has_acls: bool) -> Result<Cluster, Missing> {
    let (cluster, config) = (Cluster::new(Release::Current)?, if has_acls { ACL } else { "" });
    cluster.start_servers(1, config);
    if has_acls {
        cluster.bootstrap_acls();
    }
    cluster.join(&cluster, config);
    Ok(cluster)
}

#[test]
fn traefik_finds_services_through_the_socket_and_again_after_an_agent_restart() {
    let (cluster, traefik) = (need!(start(true)), need!(installed("TASKWARD_TRAEFIK")));
    // The path of a socket is limited, and a task of `raw_exec` has a long one.
    let flags = "--global.checkNewVersion=false --global.sendAnonymousUsage=false --entrypoints.web.address=127.0.0.1:8080 --providers.nomad.exposedByDefault=false \
        --providers.nomad.refreshInterval=200ms --providers.nomad.endpoint.address=${NOMAD_UNIX_ADDR} --providers.providersThrottleDuration=100ms";
    let proxy = Task::command(&traefik.to_string_lossy(), &flags.split_whitespace().collect::<Vec<_>>());
    let flags = format!("{} --providers.nomad.watch=true", flags.replace("8080", "8081"));
    let watcher = Task::command(&traefik.to_string_lossy(), &flags.split_whitespace().collect::<Vec<_>>())
        .named("watcher");
    let [proxy, watcher] = [proxy, watcher].map(|task| task.with("identity { env = true }"));
    cluster.register(Job::service("proxy", proxy).with(watcher).restart(5, "1s", "10m", "fail"));
    for name in ["first", "second"] {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let _ =
                    stream.read(&mut [0; 4096]).and_then(|_| write!(stream, "HTTP/1.0 200 OK\r\n\r\n{name}"));
            }
        });
        let tags =
            ["traefik.enable=true".to_owned(), format!("traefik.http.routers.{name}.rule=Path(`/{name}`)")];
        let service = format!(
            "service {{\nname = {name:?}\nprovider = \"nomad\"\naddress = \"127.0.0.1\"\nport = \"{port}\"\ntags = {tags:?}\n}}"
        );
        cluster.register(Job::service(name, crate::idle()).with(service));
        for port in [8080, 8081] {
            wait_until("the route", || {
                request(port, "GET", &format!("/{name}"), "") == Some((200, name.into()))
            });
        }
        cluster.end_agent(Signal::SIGKILL).text();
        cluster.start_agent();
    }
}

#[test]
fn the_socket_always_needs_a_token_and_with_acls_gives_only_what_that_allows() {
    need!(program("curl"));
    for (has_acls, expected) in [(true, "401 401 403 403 200 403 "), (false, "401 401 403 403 200 200 ")] {
        let cluster = need!(start(has_acls));
        for path in ["nomad/jobs/ask", "other"] {
            cluster.post(&format!("/v1/var/{path}"), &json!({"Items": {"k": "v"}})).unwrap();
        }
        let script = r#"ask() { curl -so/dev/null -w '%%{http_code} ' --unix-socket secrets/api.sock -H "X-Nomad-Token: $1" localhost/v1/$2; }
            ask '' services; ask '' agent/health; ask 11111111-1111-1111-1111-111111111111 agent/health; ask junk services; ask $NOMAD_TOKEN var/nomad/jobs/ask; ask $NOMAD_TOKEN var/other"#;
        cluster.register(Job::batch("ask", Task::shell(script).with("identity { env = true }")));
        let id = cluster.await_one("ask", "complete").id;
        assert_eq!(cluster.nomad(&["alloc", "logs", &id]).success(), expected);
    }
}
