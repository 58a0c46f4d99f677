//! Host volumes, for the drivers that have a root of their own.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use taskward_tests::{Driver, Engine, Job, Node, Task, assert_mentions, bind_mount, need, read};

fn configure(node: &Node) {
    let volumes = [("open", false), ("closed", true), ("each[0]", false)].map(|(name, read_only)| {
        fs::create_dir_all(node.path(name).join("inner")).expect("prepare the volume");
        fs::set_permissions(node.path(name), PermissionsExt::from_mode(0o777)).expect("prepare the volume");
        fs::write(node.path(name).join("name"), name).expect("prepare the volume");
        format!("host_volume {name:?} {{\npath = {:?}\nread_only = {read_only}\n}}\n", node.path(name))
    });
    node.configure(&format!("client {{\n{}}}", volumes.concat()));
    node.start_agent();
}

/// The volume is mounted at `/srv/main`.
fn job(name: &str, driver: Driver, script: &str, volume: &str, mount: &str) -> Job {
    let mount =
        format!("volume_mount {{\nvolume = \"v\"\ndestination = \"/srv/${{NOMAD_TASK_NAME}}\"\n{mount}\n}}");
    Job::batch(name, Task::shell(script).by(driver).with(&mount))
        .with(format!("volume \"v\" {{\ntype = \"host\"\n{volume}\n}}"))
}

fn volumes_are_mounted_as_asked(node: &Node, driver: Driver) {
    const SCRIPT: &str = "cat /srv/main/name; echo $NOMAD_JOB_NAME > /srv/main/written || echo , read-only";
    for (name, volume, mount, expected) in [
        ("writes", "source = \"open\"", "", "open"),
        ("by-mount", "source = \"open\"", "read_only = true", "open, read-only\n"),
        ("by-group", "source = \"open\"\nread_only = true", "", "open, read-only\n"),
        ("by-host", "source = \"closed\"\nread_only = true", "", "closed, read-only\n"),
        ("per-alloc", "source = \"each\"\nper_alloc = true", "", "each[0]"),
    ] {
        assert_eq!(node.output_of(job(name, driver, SCRIPT, volume, mount)), expected, "{name}");
    }
    bind_mount(&node.path("open"), &node.path("closed/inner")).expect("mount beneath the volume");
    let script = "cat /srv/main/inner/name; touch /srv/main/inner/nested || echo , read-only";
    let nested = job("nested", driver, script, "source = \"closed\"\nread_only = true", "");
    assert_eq!(node.output_of(nested), "open, read-only\n");
    node.cli(&["gc"]).success();
    assert_eq!(read(node.path("open/written")), "writes\n");

    for (volume, cause) in
        [("source = \"closed\"", "is read-only"), ("source = \"other\"", "no host volume named \"other\"")]
    {
        assert_mentions!(node.refusal(job("refused", driver, "true", volume, "")), cause);
    }
}

#[test]
fn an_exec_task_has_its_volumes_read_only_or_not() {
    let node = need!(Node::new());
    configure(&node);
    volumes_are_mounted_as_asked(&node, Driver::Exec);
    assert_mentions!(
        node.refusal(job("raw", Driver::RawExec, "true", "source = \"open\"", "")),
        "`volume_mount` for raw_exec"
    );

    need!(bind_mount(&node.path("open"), &node.path("closed/inner")));
    let beneath = job(
        "beneath",
        Driver::Exec,
        "cat /srv/main/inner/name; ! touch /srv/main/inner/file",
        "source = \"closed\"\nread_only = true",
        "",
    );
    assert_eq!(node.output_of(beneath), "open");
}

#[test]
fn a_container_has_its_volumes_read_only_or_not() {
    let node = need!(Node::new());
    let _engine = need!(Engine::start(&node));
    configure(&node);
    volumes_are_mounted_as_asked(&node, Driver::Docker);
}
