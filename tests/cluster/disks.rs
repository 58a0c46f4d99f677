//! Disks that migrate between Taskward nodes, and dynamic host volumes.

use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;

use taskward_tests::{
    Cluster, Driver, Job, Release, Signal, Task, assert_mentions, names, need, read, wait_until, write,
    write_executable,
};

use crate::security::{issue, tls};
use crate::{QUICK_MIGRATION, idle};

fn migrating(task: Task) -> Job {
    Job::service("db", task).with("ephemeral_disk { migrate = true }").with(QUICK_MIGRATION)
}

#[test]
fn a_disk_arrives_whole_over_mutual_tls_from_a_node_that_is_shutting_down() {
    let cluster = need!(Cluster::new(Release::Current));
    issue(&cluster, "tls");
    cluster.start_servers(1, &tls(&cluster, "tls", "server", true));
    let https = tls(&cluster, "tls", "client", true)
        .replace("rpc = true", "rpc = true\nhttp = true\nverify_https_client = true");
    cluster.join(&cluster, &format!("{https}advertise {{ http = \"127.0.0.1\" }}\nleave_on_terminate = true\nclient {{ drain_on_shutdown {{ force = true }} }}"));
    cluster.register(migrating(cluster.puppet_task("db").named("100%")));
    let old = cluster.alloc_dir(&cluster.await_one("db", "running"));
    let long = "n".repeat(200);
    cluster.puppet("db").does(&format!(
        "sh cd local && head -c 20000000 /dev/urandom > big && ln big twin && mkdir -p {long}/{long} && ln -s /etc/passwd link && mkfifo pipe \
         && echo x > $(printf '\\377') && cp /bin/true tool && chown 7:8 tool && chmod 4750 tool && touch -d @1000 big && echo s > ../secrets/key"
    ));
    let other = need!(cluster.second_node(&https));
    cluster.end_agent(Signal::SIGTERM).success();
    let alloc = other.await_status("db", "running");
    let [old, new] = [old, other.alloc_dir(&alloc)].map(|root| {
        root.join(names(&root).into_iter().find(|name| name.starts_with("100")).unwrap()).join("local")
    });
    assert_eq!(names(&new), ["big", "link", &long, "tool", "twin", "\u{fffd}"]);
    assert!(
        ["big", "twin"]
            .iter()
            .all(|name| std::fs::read(new.join(name)).unwrap() == std::fs::read(old.join("big")).unwrap())
    );
    let (tool, big) = (new.join("tool").metadata().unwrap(), new.join("big").metadata().unwrap());
    assert_eq!((tool.uid(), tool.gid(), tool.mode() & 0o7777, big.mtime()), (7, 8, 0o750, 1000));
    assert!(
        new.join("link").is_symlink()
            && new.join(&long).join(&long).is_dir()
            && !new.join("../secrets/key").exists()
    );
}

#[test]
fn a_hostile_snapshot_reaches_nothing_outside_and_a_cut_one_is_fetched_again() {
    let cluster = need!(Cluster::start("advertise { http = \"127.0.0.1:7777\" }"));
    let (outside, source) = (cluster.path("outside"), cluster.path("source"));
    std::fs::create_dir_all(source.join("main/local")).and_then(|()| std::fs::create_dir(&outside)).unwrap();
    write(source.join("planted"), "x");
    std::os::unix::fs::symlink(&outside, source.join("main/local/way")).unwrap();
    let mut tar = std::process::Command::new("tar");
    tar.current_dir(&source).args([
        "-c",
        "--transform=s,^planted,main/local/way/planted,",
        "main/local/way",
        "planted",
    ]);
    let archive = tar.output().unwrap().stdout;
    let listener = std::net::TcpListener::bind("127.0.0.1:7777").unwrap();
    std::thread::spawn(move || {
        for (mut stream, sent) in listener.incoming().flatten().zip([512, archive.len()]) {
            let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", archive.len());
            let _ = stream
                .read(&mut [0; 4096])
                .and_then(|_| stream.write_all(&[head.as_bytes(), &archive[..sent]].concat()));
        }
    });
    cluster.register(migrating(idle()));
    cluster.await_one("db", "running");
    let other = need!(cluster.second_node(""));
    cluster.drain(&cluster, &[]);
    wait_until("the replacement to arrive", || !other.all_allocs().is_empty());
    let alloc = other.await_status("db", "running");
    assert_mentions!(other.agent_log(), "trying the migration again");
    assert_mentions!(
        alloc.events("Task Setup").iter().map(|it| &*it.display_message).collect::<String>(),
        "starts empty",
        "way/planted"
    );
    assert_eq!((names(&outside), names(other.alloc_dir(&alloc).join("main/local"))), (vec![], vec![]));
}

#[test]
fn a_plugins_volume_is_created_restored_before_its_tasks_start_and_deleted() {
    let cluster = need!(Cluster::new(Release::Current));
    let (plugins, calls, broken) =
        (cluster.data_dir().join("host_volume_plugins"), cluster.path("calls"), cluster.path("broken"));
    std::fs::create_dir(&plugins).unwrap();
    let script = format!(
        r#"#!/bin/sh
        path=$DHV_VOLUMES_DIR/$DHV_VOLUME_ID
        case $1 in
        fingerprint) echo '{{"version": "1.2.3"}}'; exit;;
        create) [ -e {broken:?} ] && echo '{{"error": "the array is offline"}}' && exit 1
            mkdir -pm 777 $path; echo '{{"path": "'$path'", "bytes": '$DHV_CAPACITY_MIN_BYTES'}}';;
        delete) rm -r $DHV_CREATED_PATH;;
        esac
        echo $DHV_OPERATION $DHV_VOLUME_NAME $DHV_NAMESPACE $DHV_PARAMETERS >> {calls:?}"#
    );
    write_executable(plugins.join("array"), &script);
    cluster.start_servers(1, "");
    cluster.join(&cluster, "");
    wait_until("the plugin", || {
        cluster.await_node(&cluster, "ready")["Attributes"]["plugins.host_volume.array.version"] == "1.2.3"
    });
    let apply = |verb: &str, name: &str, more: &str| {
        let capability =
            "capability {\naccess_mode = \"single-node-single-writer\"\nattachment_mode = \"file-system\"\n}";
        write(
            cluster.path("volume.hcl"),
            &format!(
                "type = \"host\"\nname = {name:?}\nnode_id = {:?}\n{capability}\n{more}",
                Cluster::node_id(&cluster)
            ),
        );
        cluster.nomad(&["volume", verb, &cluster.path("volume.hcl").to_string_lossy()])
    };
    let find = |name: &str| {
        let all = cluster.api("GET", "/v1/volumes?type=host");
        cluster.api(
            "GET",
            &format!(
                "/v1/volume/host/{}",
                all.as_array().unwrap().iter().find(|it| it["Name"] == name).unwrap()["ID"].as_str().unwrap()
            ),
        )
    };
    apply(
        "create",
        "data",
        "plugin_id = \"array\"\ncapacity_min = \"1MiB\"\ncapacity_max = \"2MiB\"\nparameters { a = \"b\" }",
    )
    .success();
    apply("create", "plain", "plugin_id = \"mkdir\"\nparameters {\nmode = \"0750\"\nuid = \"7\"\n}")
        .success();
    apply("register", "known", &format!("host_path = {:?}", cluster.path("shared"))).success();
    assert_mentions!(
        apply("create", "odd", "plugin_id = \"mkdir\"\nparameters { size = \"1\" }").failure(),
        "no \"size\""
    );
    let [data, plain] =
        ["data", "plain"].map(|name| std::path::PathBuf::from(find(name)["HostPath"].as_str().unwrap()));
    assert_eq!(
        (
            find("data")["CapacityBytes"].as_u64(),
            plain.metadata().map(|it| (it.uid(), it.mode() & 0o777)).unwrap()
        ),
        (Some(1 << 20), (7, 0o750))
    );

    cluster.end_agent(Signal::SIGKILL).text();
    write(&broken, "");
    cluster.start_agent();
    let task = Task::shell("echo row > /data/rows")
        .by(Driver::Exec)
        .with("volume_mount {\nvolume = \"v\"\ndestination = \"/data\"\n}");
    cluster.register(Job::batch("db", task).with("volume \"v\" {\ntype = \"host\"\nsource = \"data\"\nsticky = true\naccess_mode = \"single-node-single-writer\"\n}"));
    wait_until("it to arrive", || !cluster.all_allocs().is_empty());
    cluster.await_why("db", &["host volume \"data\"", "the array is offline"]);
    std::fs::remove_file(&broken).unwrap();
    cluster.await_one("db", "complete");
    assert_eq!(read(data.join("rows")), "row\n");

    cluster.nomad(&["job", "stop", "-purge", "db"]).success();
    for name in ["data", "plain", "known"] {
        cluster.nomad(&["volume", "delete", "-type=host", find(name)["ID"].as_str().unwrap()]).success();
    }
    assert_eq!([data.exists(), plain.exists(), cluster.path("shared").exists()], [false, false, true]);
    assert_eq!(
        read(&calls),
        ["create", "create", "delete"].map(|verb| format!("{verb} data default {{\"a\":\"b\"}}\n")).concat()
    );
}
