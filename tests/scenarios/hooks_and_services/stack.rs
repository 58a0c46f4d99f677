//! The example that uses nginx, Consul and Vault.

use serde_json::json;
use taskward_tests::{Cgroup, Consul, Node, Vault, installed, need, request, wait_until};

#[test]
fn a_rolling_update_of_the_example_drops_no_request() {
    let node = need!(Node::start(Vault::CONFIG));
    // A new Consul keeps its checks' results out of its catalog for up to 3 s, which the stack must bear.
    let (vault, consul) = (need!(Vault::start(&node, &[])), need!(Consul::start(&node)));
    vault.put("secret/data/stack", json!({"data": {"greeting": "hello"}}));
    vault.put(
        "sys/policy/stack",
        json!({"policy": "path \"secret/data/stack\" { capabilities = [\"read\"] }"}),
    );
    // Where `nobody` can reach it.
    let nginx = node.path("nginx");
    let prefix = need!(installed("TASKWARD_NGINX")).ancestors().nth(2).unwrap().to_owned();
    std::fs::create_dir(&nginx).unwrap();
    need!(taskward_tests::bind_mount(&prefix, &nginx));
    let file = node.job_file(include_str!("../../../examples/consul-vault.nomad.hcl"));
    let run = |release: u8| {
        let (release, program) =
            (format!("release={release}"), format!("nginx={}/sbin/nginx", nginx.display()));
        node.spawn(&mut node.command(&["run", "--var", &release, "--var", &program, &file]))
    };
    let get = || request(8080, "GET", "/", "");
    run(1).finish().success();
    let expected = [1, 2].map(|release| Some((200, format!("hello from release {release}\n"))));
    // After a reload the old worker answers a little longer, and the first knows no server.
    let proxy = node.allocs("stack").into_iter().find(|alloc| alloc.task_group == "proxy").unwrap();
    let proxy =
        Cgroup::of(proxy.task_states["proxy"].all("Started").pop().unwrap().detail("pid").parse().unwrap());
    wait_until("the proxy to have one worker", || proxy.pids().len() == 2);
    assert_eq!(get(), expected[0], "a deployment that has succeeded serves");
    wait_until("Consul to list both servers", || {
        consul.get("health/service/stack-web?passing")[1].is_object()
    });

    let (mut update, mut answers) = (run(2), std::collections::BTreeMap::<_, u32>::new());
    while !update.has_ended() {
        *answers.entry(get()).or_default() += 1;
        // The pace of the load, which must leave the machine to the servers.
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    update.finish().success();
    assert!(answers.keys().eq(&expected), "{answers:?}");
    eprintln!("{answers:?}");
    assert_eq!(get(), expected[1]);
}
