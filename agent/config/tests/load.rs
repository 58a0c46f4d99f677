//! Loads real files through the public interface.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use taskward_config::{BpfMode, Config, Docker, Loaded, Mode, Taskward, load};
use taskward_model::job::Capabilities;

/// Loads the texts as `a.hcl`, `b.hcl` and so on, and removes their directory from the messages.
fn try_files(texts: &[&[u8]]) -> Result<Loaded, String> {
    let dir = tempfile::tempdir().expect("create a directory");
    let mut paths = Vec::new();
    for (name, text) in ('a'..).zip(texts) {
        let path = dir.path().join(format!("{name}.hcl"));
        fs::write(&path, text).expect("write a file");
        paths.push(path);
    }
    let short = |text: &str| text.replace(&format!("{}/", dir.path().display()), "");
    let mut loaded = load(&paths).map_err(|error| short(&error.to_string()))?;
    loaded.warnings.iter_mut().for_each(|warning| *warning = short(warning));
    Ok(loaded)
}

fn files(texts: &[&str]) -> Loaded {
    try_files(&texts.iter().map(|text| text.as_bytes()).collect::<Vec<_>>()).expect("load")
}

fn config(text: &str) -> Config {
    files(&[text]).config
}

fn served(config: &Config) -> String {
    config.http.addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

fn error(text: impl AsRef<[u8]>) -> String {
    try_files(&[text.as_ref()]).expect_err("the file is refused")
}

fn assert_errors(cases: &[(&str, &str)]) {
    for (text, start) in cases {
        let error = error(text);
        assert!(error.starts_with(start), "{text}\n  gave: {error}\n  expected: {start}");
    }
}

const HCL: &str = r#"
# Every form that HCL 1 allows.
data_dir = "/var/lib/taskward" name = "n1", "region" = "eu" // three on a line
Datacenter = "ams" /* names match
in any case */
log_level = "DEBUG"
bind_addr = "0.0.0.0"
addresses = { http = "::1" }
ports { http = "0x1000" }
client {
  node_class = "big", node_pool = "gpu"
  network_interface = "eth1"
  min_dynamic_port = 21000 max_dynamic_port = "22000"
  max_kill_timeout = "1m30s"
  meta { rack.row = 4, ssd = true, }
  reserved { reserved_ports = 22 }
  options { "env.blacklist" = "A, B" "user.denylist" = "" "user.checked_drivers" = "raw_exec" }
}
client host_network "lan" { cidr = "10.1.2.3/8" interface = "eth2" reserved_ports = "80,8000-8010" }
plugin "raw_exec" {
  config { enabled = "true" denied_host_uids = "0-99" denied_host_gids = "0" denied_envvars = ["AWS_*",] }
}
taskward {
  cgroup_parent = "/a/b" host_cgroup = "c" enforce_host_ports = 1
  bpf = "required" port_wait = "2s" api_group = "ops"
}
"#;

const JSON: &str = r#"{
  "data_dir": "\/var/lib/taskward", "name": "n\u0031", "region": "eu", "datacenter": "ams",
  "log_level": "debug", "bind_addr": null, "addresses": {"http": "[::1]"}, "ports": [{"http": 4096}],
  "client": [{
    "node_class": "big", "node_pool": "gpu", "network_interface": "eth1",
    "min_dynamic_port": 21000, "max_dynamic_port": 22000, "max_kill_timeout": "90s",
    "meta": {"rack.row": "4", "ssd": "true"}, "reserved": {"reserved_ports": "22"},
    "options": {"env.denylist": "A,B", "user.blacklist": "", "user.checked_drivers": "raw_exec"},
    "host_network": [{"lan": [{"cidr": "10.0.0.0/8", "interface": "eth2", "reserved_ports": "8000-8010,80"}]}]
  }],
  "plugin": {"raw_exec": {"config": {
    "enabled": true, "denied_host_uids": "0-99", "denied_host_gids": "0", "denied_envvars": ["AWS_*"]
  }}},
  "taskward": {"cgroup_parent": "/a/b", "host_cgroup": "c", "enforce_host_ports": true,
    "bpf": "required", "port_wait": "2s", "api_group": "ops"}
}"#;

#[test]
fn no_files_give_the_defaults() {
    let Loaded { config, warnings } = load(&[]).unwrap();
    assert_eq!(warnings, [""; 0]);
    assert_eq!(config, Config::default());
    assert_eq!((config.region.as_str(), config.datacenter.as_str()), ("global", "dc1"));
    assert_eq!((served(&config), config.http.is_configured), ("127.0.0.1:4646".into(), false));
    assert_eq!((config.client.min_dynamic_port, config.client.max_dynamic_port), (20000, 32000));
    assert!(config.client.env_denylist.contains(&"VAULT_TOKEN".into()));
    assert!(config.raw_exec.enabled);
}

#[test]
fn every_honoured_setting_is_read() {
    let Loaded { config, warnings } = files(&[HCL]);
    assert_eq!(warnings, [""; 0]);
    assert_eq!(config.data_dir.as_deref(), Some(Path::new("/var/lib/taskward")));
    assert_eq!((config.name.as_deref(), config.log_level.as_deref()), (Some("n1"), Some("debug")));
    assert_eq!((config.region.as_str(), config.datacenter.as_str()), ("eu", "ams"));
    assert_eq!((served(&config), config.http.is_configured), ("[::1]:4096".into(), true));

    let client = config.client;
    assert_eq!((client.node_class.as_str(), client.node_pool.as_str()), ("big", "gpu"));
    assert_eq!(client.network_interface.as_deref(), Some("eth1"));
    assert_eq!((client.min_dynamic_port, client.max_dynamic_port), (21000, 22000));
    assert_eq!(client.max_kill_timeout, Duration::from_secs(90));
    assert_eq!(client.meta, BTreeMap::from([("rack.row".into(), "4".into()), ("ssd".into(), "true".into())]));
    assert_eq!(client.reserved_ports.to_string(), "22");
    assert_eq!(client.env_denylist, ["A", "B", "AWS_*"]);
    assert_eq!(client.user_denylist, [""; 0]);
    assert_eq!(client.user_checked_drivers, ["raw_exec"]);
    let lan = &client.host_networks["lan"];
    assert_eq!((lan.cidr, lan.interface.as_deref()), ("10.0.0.0/8".parse().ok(), Some("eth2")));
    assert_eq!(lan.reserved_ports.to_string(), "80,8000-8010");

    assert_eq!(config.raw_exec.accounts.denied_host_uids.to_string(), "0-99");
    assert_eq!(config.raw_exec.accounts.denied_host_gids.to_string(), "0");
    let taskward = Taskward {
        secret_poll: Duration::from_mins(5),
        history_limit: 500,
        consul_version: None,
        http_hosts: Vec::new(),
        gc_timeout: Duration::from_secs(30),
        history: Duration::from_hours(4),
        cgroup_parent: "/a/b".into(),
        host_cgroup: "c".into(),
        enforce_host_ports: true,
        bpf: BpfMode::Required,
        port_wait: Duration::from_secs(2),
        api_group: Some("ops".into()),
        offline_start: false,
        pids_limit: None,
    };
    assert_eq!(config.taskward, taskward);
}

#[test]
fn json_a_bom_and_crlf_read_the_same() {
    assert_eq!(config("# a comment\rdatacenter = \"ams\"\r").datacenter, "ams");
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for text in [JSON.to_owned(), windows(JSON), windows(HCL)] {
        assert_eq!(config(&text), config(HCL));
    }
}

#[test]
fn strings_follow_hcl_1() {
    for (source, expected) in [
        (r#""a\t\"\\\101\xc3\xa9\u00e9""#, "a\t\"\\Aéé"),
        (r#""${env("A\n", {b})} $x # y""#, r#"${env("A\n", {b})} $x # y"#),
        ("<<EOF\r\n a \"${\r\nEOFS\r\n  EOF\r\n", " a \"${\nEOFS\n"),
        ("<<-EOF\n    a\n  b\n  EOF", "  a\nb\n"),
        ("<<-EOF\n  a\nb\n  EOF", "  a\nb\n"),
    ] {
        assert_eq!(config(&format!("name = {source}")).name.as_deref(), Some(expected), "{source}");
    }
}

#[test]
fn later_files_merge_as_in_nomad() {
    let config = files(&[
        r#"region = "a" datacenter = "a" ports { http = 1 }
           client { enabled = true servers = ["s"] meta { x = 1 y = 1 } host_network "n" { interface = "lo" } }"#,
        r#"region = "b" datacenter = "" ports { http = 0 }
           client { enabled = false meta { y = 2 } host_network "n" { cidr = "::/0" } }"#,
    ])
    .config;
    assert_eq!((config.region.as_str(), config.datacenter.as_str()), ("b", "a"));
    assert_eq!(served(&config), "127.0.0.1:1");
    assert_eq!(config.client.meta, BTreeMap::from([("x".into(), "1".into()), ("y".into(), "2".into())]));
    assert_eq!(config.client.host_networks["n"].interface, None);
    assert_ne!(config.mode, Mode::Standalone);
}

#[test]
fn a_directory_is_read_in_name_order() {
    let dir = tempfile::tempdir().unwrap();
    let paths = [dir.path().to_owned()];
    let empty = format!("{}: the directory has no *.hcl or *.json file", dir.path().display());
    assert_eq!(load(&paths).unwrap().warnings, [empty]);

    fs::create_dir(dir.path().join("sub.hcl")).unwrap();
    for (name, text) in [
        ("2.json", r#"{"region": "two"}"#),
        ("10.hcl", r#"region = "ten" name = "ten""#),
        ("3.hcl.bak", "{{"),
        (".#3.hcl", "{{"),
        ("sub.hcl/4.hcl", "{{"),
    ] {
        fs::write(dir.path().join(name), text).unwrap();
    }
    let config = load(&paths).unwrap().config;
    assert_eq!((config.region.as_str(), config.name.as_deref()), ("two", Some("ten")));

    let missing = load(&[dir.path().join("gone")]).unwrap_err().to_string();
    assert!(missing.ends_with("/gone: No such file or directory (os error 2)"), "{missing}");
}

#[test]
fn servers_make_a_cluster_and_get_the_default_port() {
    for (text, servers) in [
        ("client { servers = [] }", ""),
        ("client { enabled = true } consul { client_auto_join = false }", ""),
        (r#"client { servers = ["s", "t:1", "::1", "[::2]:2"] }"#, "s:4647 t:1 [::1]:4647 [::2]:2"),
        (r#"client { server_join { retry_join = ["10.0.0.1"] } }"#, "10.0.0.1:4647"),
    ] {
        let config = config(text);
        assert_eq!(config.cluster().map(|cluster| cluster.servers.join(" ")).unwrap_or_default(), servers);
        assert_eq!(config.raw_exec.enabled, servers.is_empty(), "{text}");
    }
    for text in [
        "client { enabled = true }",
        r#"client { enabled = true } consul { name = "other" client_auto_join = false }"#,
    ] {
        assert!(config(text).cluster().is_some_and(|cluster| cluster.servers.is_empty()), "{text}");
    }
    assert_errors(&[
        ("client { server_join { retry_max = 1 } }", "a.hcl:1: `client.server_join` names no server"),
        (
            r#"client server_join { retry_join = ["provider=linode tag_name=a"] }"#,
            "a.hcl:1: `client.server_join.retry_join` is refused: ",
        ),
        (r#"client { servers = ["http://s:4646"] }"#, "a.hcl:1: `client.servers` holds \"http://s:4646\""),
    ]);
}

#[test]
fn a_cluster_takes_tls_acls_and_a_drain() {
    let loaded = files(&[r#"leave_on_terminate = true
        client { servers = ["s"] drain_on_shutdown { deadline = "1m" } } acl { enabled = true }
        tls { http = true rpc = true ca_file = "a" cert_file = "b" key_file = "c" tls_min_version = "tls13" }"#]);
    let cluster = loaded.config.cluster().unwrap();
    let (tls, drain) = (loaded.config.tls.as_ref().unwrap(), cluster.drain.as_ref().unwrap());
    assert!(cluster.acl && tls.only_tls13 && !tls.verify_server_hostname && tls.http);
    assert_eq!((drain.on_interrupt, drain.on_terminate, drain.deadline.as_secs()), (false, true, 60));
    assert_eq!(loaded.warnings, [""; 0]);
}

#[test]
fn raw_exec_obeys_the_plugin_block_the_option_and_the_driver_lists() {
    let cluster = r#"client { servers = ["s"] }"#;
    let on = r#"plugin "raw_exec" { config { enabled = true } }"#;
    let off = r#"plugin "raw_exec" { config { enabled = false } }"#;
    let silent = r#"plugin "raw_exec" { config { denied_host_uids = "0" } }"#;
    let option_on = r#"client { options { "driver.raw_exec.enable" = "1" } }"#;
    let option_off = r#"client { options { "driver.raw_exec.enable" = "0" } }"#;
    for (texts, enabled) in [
        (&[cluster, on][..], true),
        (&[cluster, option_on], true),
        (&[cluster, option_on, silent], false),
        (&[option_off], false),
        (&[off, option_on], false),
        (&[off, on], true),
        (&[silent], true),
        (&[off, silent], false),
        (&[on, r#"client { options { "driver.allowlist" = "exec,docker" } }"#], false),
        (&[r#"client { options { "driver.whitelist" = "exec, raw_exec" } }"#], true),
        (&[on, r#"client { options { "driver.denylist" = "raw_exec" } }"#], false),
    ] {
        assert_eq!(files(texts).config.raw_exec.enabled, enabled, "{texts:?}");
    }
    let replaced = files(&[silent, on]);
    assert!(replaced.config.raw_exec.accounts.denied_host_uids.is_empty());
    assert_eq!(
        replaced.warnings,
        ["a.hcl:1: `plugin.raw_exec.config` is replaced as a whole by the one at b.hcl:1"]
    );
}

#[test]
fn a_docker_block_replaces_the_old_options_whole() {
    let options =
        r#"client { options { "docker.privileged.enabled" = true "docker.caps.whitelist" = "ALL" } }"#;
    let old = config(options).docker;
    assert_eq!((old.allow_privileged, old.allow_caps), (true, Capabilities::ALL));

    let block = r#"plugin "docker" { config { endpoint = "unix:///s" volumes { enabled = true } gc { image = false } } }"#;
    let expected =
        Docker { socket: Some("/s".into()), volumes_enabled: true, image_delay: None, ..Docker::default() };
    assert_eq!(
        Docker { allowed_modes: Default::default(), ..files(&[options, block]).config.docker },
        expected
    );
}

#[test]
fn http_follows_the_addresses_and_can_be_turned_off() {
    for (text, expected) in [
        (r#"bind_addr = "0.0.0.0""#, "0.0.0.0:4646"),
        (r#"addresses { http = "localhost 10.0.0.1" }"#, "127.0.0.1:4646 10.0.0.1:4646"),
        (
            r#"bind_addr = "{{ GetAllInterfaces | include \"network\" \"127.0.0.0/8\" | attr \"address\" }}""#,
            "127.0.0.1:4646",
        ),
        (r#"advertise { http = "10.0.0.1" }"#, "0.0.0.0:4646"),
        (r#"bind_addr = "0.0.0.0" taskward { http = false }"#, ""),
    ] {
        assert_eq!(served(&config(text)), expected, "{text}");
    }
    assert_eq!(
        config(r#"ports { http = 5 } advertise { http = "n1.example" }"#).http.advertised.unwrap(),
        "n1.example:5"
    );
}

#[test]
fn every_error_is_reported_at_once() {
    let text = error(
        "log_level = \"loud\"\nclient {\nnode_pool = \"a b\"\nreserved { cores = \"x\" }\n}\nserver { enabled = true }",
    );
    let starts: Vec<_> = text.lines().filter_map(|line| line.split(' ').nth(1)).collect();
    assert_eq!(
        starts,
        ["configuration", "`log_level`", "`client.node_pool`", "`client.reserved.cores`", "`server.enabled`"]
    );
}

#[test]
fn settings_that_only_servers_use_pass_in_silence() {
    let loaded = files(&[
        r#"ports { rpc = 1 serf = 2 } advertise { serf = "x" } autopilot { max_trailing_logs = 1 } disable_update_check = true
server { enabled = false bootstrap_expect = 3 } consul { server_auto_join = true } acl { replication_token = "" }"#,
    ]);
    assert_eq!(loaded.warnings, [""; 0]);
}

#[test]
fn what_we_lack_is_named_in_order_without_its_value() {
    let loaded = files(&[
        "telemetry { circonus_api_token = \"secret\" }\nclient {\n  users = 5\n  node_clas = \"a\"\n}\nzzz = 1",
        "consul { namespace = \"secret\" }",
    ]);
    let expected = [
        "a.hcl:1: `telemetry.circonus_api_token` is not supported and has no effect",
        "a.hcl:3: `client.users` is not supported and has no effect",
        "a.hcl:4: `client.node_clas` is not a known setting and has no effect; did you mean `node_class`?",
        "a.hcl:6: `zzz` is not a known setting and has no effect",
        "b.hcl:1: `consul.namespace` is not supported and has no effect",
    ];
    assert_eq!(loaded.warnings, expected);
}

#[test]
fn what_would_weaken_security_is_refused() {
    assert_errors(&[
        (r#"tls { rpc = true } client { servers = ["s"] }"#, "a.hcl:1: `tls.rpc` needs `tls.ca_file`"),
        ("{\"acl\":\n{\"enabled\": \"1\"}}", "a.hcl:2: `acl.enabled` is refused: "),
        ("server { enabled = true }", "a.hcl:1: `server.enabled` is refused: "),
        ("audit { enabled = true }", "a.hcl:1: `audit.enabled` is refused: "),
        (r#"client { network_interface = "{{ x }}" }"#, "a.hcl:1: `client.network_interface` "),
        ("acl { enable = true }", "a.hcl:1: `acl.enable` is not a known setting; did you mean `enabled`?"),
        ("taskward { x = 1 }", "a.hcl:1: `taskward.x` is not a known setting; this block takes open_api, "),
        (
            r#"plugin "raw_exec" { config { denied_host_uid = "0" } }"#,
            "a.hcl:1: `plugin.raw_exec.config.denied_host_uid` is not a known setting",
        ),
    ]);
}

#[test]
fn a_bad_value_names_its_setting() {
    assert_errors(&[
        (r#"data_dir = "data""#, "a.hcl:1: `data_dir` must be an absolute path"),
        (r#"log_level = "loud""#, "a.hcl:1: `log_level` must be trace, "),
        (r#"datacenter = "a*""#, "a.hcl:1: `datacenter` must not contain `*`"),
        (r#"bind_addr = "10.0.0.1:80""#, "a.hcl:1: `bind_addr` must be an IP address"),
        ("region = [1]", "a.hcl:1: `region` must be a single value"),
        ("client = true", "a.hcl:1: `client` must be a block"),
        ("ports { http = 65536 }", "a.hcl:1: `ports.http` must be a port number"),
        (r#"client { enabled = "yes" }"#, "a.hcl:1: `client.enabled` must be true or false"),
        (r#"client { servers = "s" }"#, "a.hcl:1: `client.servers` must be a list"),
        (r#"client { node_pool = "a b" }"#, "a.hcl:1: `client.node_pool` must be at most 128"),
        ("client { max_dynamic_port = 100 }", "a.hcl:1: `client.max_dynamic_port` leaves no dynamic ports"),
        (
            "client reserved { reserved_ports = 0 }",
            "a.hcl:1: `client.reserved.reserved_ports` must list ports",
        ),
        (
            r#"client host_network { cidr = "::/0" }"#,
            "a.hcl:1: `client.host_network.cidr` is in a block with no",
        ),
        (
            r#"client host_network n { cidr = "::" }"#,
            "a.hcl:1: `client.host_network.n.cidr` must be a network",
        ),
        ("taskward { port_wait = 5 }", "a.hcl:1: `taskward.port_wait` must be a duration"),
        ("taskward { bpf = false }", "a.hcl:1: `taskward.bpf` must be \"auto\""),
        (r#"taskward { cgroup_parent = "//" }"#, "a.hcl:1: `taskward.cgroup_parent` must not be the root"),
        (r#"taskward { cgroup_parent = "/." }"#, "a.hcl:1: `taskward.cgroup_parent` must be a path"),
        (r#"taskward { host_cgroup = "a/../b" }"#, "a.hcl:1: `taskward.host_cgroup` must be a path"),
        (
            r#"taskward { bpf = "off" enforce_host_ports = true }"#,
            "a.hcl:1: `taskward.enforce_host_ports` needs",
        ),
    ]);
}

#[test]
fn a_syntax_error_has_a_line_and_a_fix() {
    assert_errors(&[
        ("\nclient {\n a = 1\n", "a.hcl:2: this `{` is never closed; add `}`"),
        ("a = 1\n}", "a.hcl:2: this `}` closes nothing; remove it"),
        ("/*\n*/ region = eu", "a.hcl:2: expected a value; text needs double quotes"),
        ("a = <<E\n\nE\nregion: 1", "a.hcl:4: expected `=` and a value, or a block, after \"region\""),
        ("a = \"x\nb = \"y\"", "a.hcl:1: this string never ends"),
        ("a = \"${x\"\n", "a.hcl:1: `${` is never closed"),
        (r#"a = "C:\dir""#, "a.hcl:1: this string has an unknown escape"),
        ("a = [1\n2]", "a.hcl:2: expected `,` or `]`"),
        ("a = <<E\nx", "a.hcl:1: this heredoc never ends; add a line with only `E`"),
        ("{\n\"a\" = 1}", "a.hcl:2: expected `:` after \"a\""),
        ("{}\n{}", "a.hcl:2: there is text after the JSON object"),
    ]);
    assert_eq!(error(b"\n# \xff"), "a.hcl:2: the text is not UTF-8; save the file in that encoding");
}

#[test]
fn size_and_depth_are_limited() {
    assert_eq!(config(&" ".repeat(1_048_576)), Config::default());
    assert!(error(" ".repeat(1_048_577)).contains("over the limit of 1048576 bytes"));
    for (start, repeated) in [("", "a{"), ("", "a={"), ("a=", "["), ("", "a "), ("", "{\"a\":")] {
        let text = format!("{start}{}", repeated.repeat(100_000));
        assert_eq!(error(text), "a.hcl:1: nesting is over the limit of 32 levels");
    }
}

#[test]
fn a_file_cut_short_anywhere_loads_or_names_its_line() {
    for text in [HCL, JSON, "é = \"é\\u00e9\\x41${é}\" b = <<-É\n\u{a0}é\n\u{a0}É\n"] {
        for end in 0..text.len() {
            if let Err(error) = try_files(&[&text.as_bytes()[..end]]) {
                assert!(error.starts_with("a.hcl:"), "{error}");
            }
        }
    }
}

#[test]
fn the_example_in_the_manual_loads_without_warnings() {
    let manual = include_str!("../../../docs/configuration.md");
    let loaded = files(&[manual.split("```hcl").nth(1).unwrap().split("```").next().unwrap()]);
    assert_eq!(loaded.warnings, [""; 0]);
    assert_eq!(loaded.config.mode, Mode::Standalone);
}

#[test]
fn collection_and_capacity_are_read_and_zero_replaces_nothing() {
    let set = r#"client {
      gc_max_allocs = 5, gc_disk_usage_threshold = 92.5, gc_inode_usage_threshold = "100"
      gc_interval = "10s", gc_parallel_destroys = 4, cpu_total_compute = 4000, memory_total_mb = 2048
      reserved { cpu = 500, memory = 256 }
    }
    taskward { gc_timeout = "2s" }"#;
    let zero = r#"client {
      gc_max_allocs = 0, gc_disk_usage_threshold = 0, gc_interval = "0s", gc_parallel_destroys = 0
      cpu_total_compute = 0, reserved { memory = 0 }
    }
    taskward { gc_timeout = "0s" }"#;
    let Loaded { config: Config { client, taskward, .. }, warnings } = files(&[set, zero]);
    assert_eq!(warnings, [""; 0]);
    assert_eq!((client.gc_max_allocs, client.gc_parallel_destroys), (5, 4));
    assert_eq!((client.gc_disk_usage_threshold, client.gc_inode_usage_threshold), (92.5, 100.0));
    assert_eq!((client.gc_interval.as_secs(), taskward.gc_timeout.as_secs()), (10, 2));
    assert_eq!((client.cpu_total_compute, client.memory_total_mb), (Some(4000), Some(2048)));
    assert_eq!((client.reserved_cpu, client.reserved_memory_mb), (500, 256));
    assert_eq!(config(zero), Config::default());
}

#[test]
fn zero_is_kept_where_it_has_a_meaning() {
    let read =
        config("taskward { history_limit = 0 }\nclient { artifact { decompression_file_count_limit = 0 } }");
    assert_eq!((read.taskward.history_limit, read.artifacts.files), (0, u64::MAX));
}

#[test]
fn numbers_out_of_range_are_refused() {
    for (text, problem) in [
        ("client { gc_parallel_destroys = -1 }", "`client.gc_parallel_destroys` must be a whole number"),
        ("client { reserved { cpu = 4294967296 } }", "`client.reserved.cpu` must be a whole number"),
        ("client { gc_disk_usage_threshold = 101 }", "must be a percentage"),
        ("client { gc_inode_usage_threshold = \"NaN\" }", "must be a percentage"),
        ("taskward { gc_timeout = 30 }", "`taskward.gc_timeout` must be a duration"),
    ] {
        assert!(error(text).contains(problem), "{text} gave {}", error(text));
    }
}
