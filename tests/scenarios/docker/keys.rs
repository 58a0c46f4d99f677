//! Each key of a task's `config` takes effect, within what the operator allows.

use std::fs;

use serde_json::json;
use taskward_tests::{Engine, IMAGE, Job, Node, Task, assert_mentions, need, read};

use super::script;

const PERMISSIVE: &str = r#"plugin "docker" {
  config {
    allow_privileged = true
    allow_caps = ["all"]
    extra_labels = ["job_*"]
    volumes { enabled = true }
  }
}"#;

#[test]
fn each_key_shows_inside_the_container() {
    let node = need!(Node::start(PERMISSIVE));
    let engine = need!(Engine::start(&node));
    engine.docker(&["network", "create", "--subnet", "198.51.100.0/24", "private"]);
    let host = node.path("shared");
    fs::write(host.join("file"), "from the host\n").unwrap();
    let namespace =
        |kind| format!("{}\n", fs::read_link(format!("/proc/thread-self/ns/{kind}")).unwrap().display());
    let capabilities = "grep CapEff /proc/self/status | cut -f2";

    let cases = [
        (
            "",
            "echo $NOMAD_ALLOC_DIR $NOMAD_TASK_DIR $NOMAD_SECRETS_DIR $DOCKER_HOST; ls /alloc; touch /alloc/logs/x || echo no",
            "/alloc /local /secrets\ndata\nlogs\ntmp\nno\n".into(),
        ),
        (
            &format!("volumes = [\"{}:/host:ro\", \"local/made:/made\"]", host.display()),
            "cat /host/file; touch /host/x || touch /made/x; ls /local/made",
            "from the host\nx\n".into(),
        ),
        (
            &format!(
                "mount {{\ntype = \"bind\"\nsource = \"{}/file\"\ntarget = \"/file\"\nreadonly = true\n}}",
                host.display()
            ),
            "cat /file; echo >/file || echo no",
            "from the host\nno\n".into(),
        ),
        (
            "mounts = [{type = \"tmpfs\", target = \"/t\", tmpfs_options = {size = 1048576}}, {source = \"kept\", target = \"/v\"}]",
            "df -k /t | awk 'NR==2{print $2}'; touch /v/x",
            "1024\n".into(),
        ),
        ("mount {\nsource = \"kept\"\ntarget = \"/v\"\n}", "ls /v", "x\n".into()),
        ("network_mode = \"host\"", "readlink /proc/self/ns/net", namespace("net")),
        (
            "network_mode = \"private\"\nipv4_address = \"198.51.100.7\"\nnetwork_aliases = [\"alias\"]",
            "hostname -i",
            "198.51.100.7\n".into(),
        ),
        (
            "mac_address = \"02:00:00:00:00:07\"\nhostname = \"h-${NOMAD_TASK_NAME}\"",
            "cat /sys/class/net/eth0/address; hostname",
            "02:00:00:00:00:07\nh-main\n".into(),
        ),
        (
            "dns_servers = [\"192.0.2.53\"]\ndns_search_domains = [\"test\"]\ndns_options = [\"ndots:2\"]",
            "grep -E '^(name|sea|opt)' /etc/resolv.conf | sort",
            "nameserver 192.0.2.53\noptions ndots:2\nsearch test\n".into(),
        ),
        ("extra_hosts = [\"db:192.0.2.9\"]", "grep db$ /etc/hosts", "192.0.2.9\tdb\n".into()),
        ("cap_add = [\"sys_time\"]\ncap_drop = [\"all\"]", capabilities, "0000000002000000\n".into()),
        (
            "group_add = [\"123\"]\nwork_dir = \"/etc\"\nruntime = \"runc\"",
            "id -G; pwd",
            "0 123\n/etc\n".into(),
        ),
        (
            "devices = [{host_path = \"/dev/zero\", container_path = \"/dev/mine\", cgroup_permissions = \"r\"}]",
            "head -c3 /dev/mine | wc -c",
            "3\n".into(),
        ),
        ("init = true", "cat /proc/1/comm", "docker-init\n".into()),
        (
            "ipc_mode = \"host\"\npid_mode = \"host\"\nuserns_mode = \"host\"",
            "readlink /proc/self/ns/ipc; readlink /proc/self/ns/pid",
            namespace("ipc") + &namespace("pid"),
        ),
        (
            "shm_size = 2097152\nreadonly_rootfs = true",
            "df -k /dev/shm | awk 'NR==2{print $2}'; touch /x || echo no",
            "2048\nno\n".into(),
        ),
        (
            "ulimit { nofile = \"100:200\" }\nsysctl = { \"net.core.somaxconn\" = \"77\" }\noom_score_adj = 5",
            "ulimit -Sn; ulimit -Hn; cat /proc/sys/net/core/somaxconn /proc/self/oom_score_adj",
            "100\n200\n77\n5\n".into(),
        ),
        (
            "security_opt = [\"no-new-privileges\"]\ntty = true",
            "grep NoNewPrivs /proc/self/status; test -t 1",
            "NoNewPrivs:\t1\r\n".to_owned(),
        ),
    ];
    for (index, (config, commands, expected)) in cases.iter().enumerate() {
        assert_eq!(
            &node.output_of(Job::batch(&format!("case-{index}"), script(commands).with_config(config))),
            expected,
            "{config}"
        );
    }
    let user = script("touch /local/x /secrets/x /alloc/data/x; id -u").with("user = \"nobody\"");
    assert_eq!(node.output_of(Job::batch("user", user)), "65534\n");
}

#[test]
fn the_images_own_command_is_kept_unless_replaced_and_the_engine_is_told_the_rest() {
    let node = need!(Node::start(PERMISSIVE));
    let engine = need!(Engine::start(&node));
    engine.import("test/echo:1", &["ENTRYPOINT [\"echo\", \"entry\"]", "CMD [\"default\"]"]);
    for (name, config, expected) in [
        ("as-it-is", "", "entry default\n"),
        ("args", "args = [\"${NOMAD_JOB_NAME}\", \"\", \"b\"]", "entry args  b\n"),
        ("both", "command = \"a\"\nargs = [\"b\"]", "entry a b\n"),
        ("entrypoint", "entrypoint = [\"echo\", \"other\"]", "other\n"),
    ] {
        assert_eq!(
            node.output_of(Job::batch(name, Task::image("test/echo:1").with_config(config))),
            expected
        );
    }

    let config = "labels { team = \"${NOMAD_JOB_NAME}\" }\nlogging {\ntype = \"local\"\nconfig { max-size = \"5m\" }\n}\ncpu_hard_limit = true\nmemory_hard_limit = 64";
    let task = script("echo logged; while :; do :; done")
        .with_config(config)
        .with("resources {\ncpu = 50\nmemory = 32\n}\nkill_timeout = \"10ms\"");
    node.submit(Job::service("told", task));
    node.await_output("told", "logged\n");
    let container = engine.inspect("told");
    let labels = [
        "team",
        "com.hashicorp.nomad.alloc_id",
        "com.hashicorp.nomad.job_name",
        "com.hashicorp.nomad.task_name",
    ]
    .map(|name| container["Config"]["Labels"][name].clone());
    assert_eq!(labels, [json!("told"), json!(node.alloc("told").id), json!("told"), json!(null)]);
    assert_eq!(container["HostConfig"]["LogConfig"], json!({"Type": "local", "Config": {"max-size": "5m"}}));
    assert_eq!(
        ["CpuShares", "Memory", "MemoryReservation"]
            .map(|key| container["HostConfig"][key].as_u64().unwrap()),
        [50, 64 << 20, 32 << 20]
    );
    taskward_tests::wait_until("it to be throttled", || {
        node.usage("told")["CpuStats"]["ThrottledPeriods"].as_u64() > Some(0)
    });
}

#[test]
fn privileges_and_host_paths_are_off_unless_the_operator_allows_them() {
    let node = need!(Node::start(""));
    let _engine = need!(Engine::start(&node));
    for (config, remedy) in [
        ("privileged = true", "allow_privileged"),
        ("cap_add = [\"net_raw\"]", "allow_caps"),
        ("runtime = \"other\"", "allow_runtimes"),
        ("pid_mode = \"host\"", "allowed_modes"),
        ("devices = [{host_path = \"/dev/zero\"}]", "allow_devices"),
        ("security_opt = [\"seccomp=unconfined\"]", "allow_security_opts"),
        ("security_opt = [\"no-new-privileges=false\"]", "allow_security_opts"),
        ("volumes = [\"/etc:/host\"]", "volumes { enabled = true }"),
        ("volumes = [\"../../other:/host\"]", "volumes { enabled = true }"),
        ("mount {\ntype = \"bind\"\nsource = \"/etc\"\ntarget = \"/host\"\n}", "volumes { enabled = true }"),
        ("mount {\nsource = \"named\"\ntarget = \"/host\"\n}", "volumes { enabled = true }"),
    ] {
        assert_mentions!(node.refusal(Job::batch("refused", Task::image(IMAGE).with_config(config))), remedy);
    }
    assert_eq!(
        node.output_of(Job::batch("default", script("grep CapEff /proc/self/status | cut -f2"))),
        "00000000a80405fb\n"
    );

    // Neither a reference nor a link that a task has left gets round it.
    let hidden =
        script("ls /host").with_config("volumes = [\"${SOURCE}:/host\"]").with("env { SOURCE = \"/etc\" }");
    node.submit(Job::batch("reference", hidden));
    assert_mentions!(node.await_event("reference", "Driver Failure").display_message, "host's path \"/etc\"");
    fs::write(node.path("secret"), "secret").unwrap();
    let planter = script(&format!("ln -s {} /alloc/data/link", node.path("secret").display()))
        .named("planter")
        .hook("prestart");
    node.submit(
        Job::batch("link", script("cat /file").with_config("volumes = [\"../alloc/data/link:/file\"]"))
            .with(planter),
    );
    assert_mentions!(
        node.await_event("link", "Driver Failure").display_message,
        "a link leads out of the allocation"
    );
    assert_eq!(read(node.alloc_dir(&node.alloc("link")).join("alloc/logs/main.stdout.0")), "");
}

#[test]
fn the_operator_can_allow_single_devices_and_security_options() {
    let allowed = "allow_devices = [\"/dev/z*\"]\nallow_security_opts = [\"seccomp=unconfined\"]";
    let node = need!(Node::start(&format!("plugin \"docker\" {{\nconfig {{\n{allowed}\n}}\n}}")));
    let _engine = need!(Engine::start(&node));
    let config = "devices = [{host_path = \"/dev/zero\", container_path = \"/dev/mine\"}]\n\
                  security_opt = [\"seccomp=unconfined\", \"no-new-privileges\"]";
    let task = script("head -c3 /dev/mine | wc -c; grep Seccomp: /proc/self/status").with_config(config);
    assert_eq!(node.output_of(Job::batch("allowed", task)), "3\nSeccomp:\t0\n");

    let beside = Task::image(IMAGE).with_config("devices = [{host_path = \"/dev/zero/../null\"}]");
    assert_mentions!(node.refusal(Job::batch("beside", beside)), "\"/dev/null\"", "allow_devices");
    let hidden = script("true")
        .with_config("security_opt = [\"${OPTION}\"]")
        .with("env { OPTION = \"label=disable\" }");
    node.submit(Job::batch("reference", hidden));
    assert_mentions!(node.await_event("reference", "Driver Failure").display_message, "label=disable");
}
