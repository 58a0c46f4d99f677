//! The host's system directories in an `exec` task's root, and the task's own files among them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use taskward_tests::{
    Driver, Job, Missing, Node, Signal, Task, bind_mount, mounts_under, need, read, wait_until,
};

/// A node whose tasks see a directory of the test's at `/opt/host`. It holds a file of the agent's configuration.
fn start() -> Result<(Node, PathBuf), Missing> {
    let node = Node::new()?;
    let host = node.path("host");
    for directory in ["open", "closed", "mounted"] {
        fs::create_dir_all(host.join(directory)).expect("create a directory");
        fs::write(host.join(directory).join("file"), format!("{directory}\n")).expect("write a file");
    }
    fs::set_permissions(host.join("closed"), Permissions::from_mode(0o700)).expect("set a mode");
    fs::write(node.path("shared/file"), "shared\n").expect("write a file");
    bind_mount(&node.path("shared"), &host.join("mounted"))?;
    fs::write(host.join("auth.json"), "{}").expect("write a file");
    let system =
        ["/bin", "/etc", "/lib", "/lib64", "/usr"].map(|path| format!("{path:?} = {path:?}\n")).concat();
    node.configure(&format!(
        "client {{\nchroot_env {{\n{system}{host:?} = \"/opt/host\"\n}}\n}}\n\
         plugin \"docker\" {{\nconfig {{\nauth {{ config = {:?} }}\n}}\n}}",
        host.join("auth.json")
    ));
    node.start_agent();
    Ok((node, host))
}

fn replace(path: PathBuf, text: &str) {
    fs::write(path.with_extension("new"), text).expect("write a file");
    fs::rename(path.with_extension("new"), path).expect("rename a file");
}

fn mount_at(destination: &str) -> String {
    format!("volume_mount {{\nvolume = \"shared\"\ndestination = {destination:?}\n}}")
}

#[test]
fn templates_and_volumes_appear_anywhere_beside_the_hosts_files() {
    let (node, host) = need!(start());
    let script = "cat /etc/app/x /etc/app.conf /usr/share/app /opt/host/open/own /opt/host/open/file \
                  /etc/myapp/file /usr/lib/my/app/file /opt/host/mounted/file; id -un";
    let task = ["etc/app/x", "/etc/app.conf", "usr/share/app", "opt/host/open/own"]
        .into_iter()
        .fold(Task::shell(script).by(Driver::Exec), |task, path| {
            task.template(path, &format!("{path}\n"), "")
        })
        .with(&mount_at("/etc/myapp"))
        .with(&mount_at("/usr/lib/my/app"));

    assert_eq!(
        node.output_of(Job::batch("job", task)),
        "etc/app/x\n/etc/app.conf\nusr/share/app\nopt/host/open/own\nopen\nshared\nshared\nshared\nnobody\n"
    );
    assert_eq!(read(node.alloc_dir(&node.alloc("job")).join("main/etc/app/x")), "etc/app/x\n");
    assert!(!host.join("open/own").exists(), "the task's file was written on the host");
    wait_until("its overlays to be unmounted", || {
        mounts_under(&node.data_dir().join("run/staging")).is_empty()
    });
    node.cli(&["gc"]).success();
    assert!(!node.alloc_dir(&node.alloc("job")).exists());
}

#[test]
fn a_template_among_the_hosts_files_changes_under_a_running_task_even_after_a_new_agent() {
    let (node, _) = need!(start());
    let put = |value: &str| node.cli(&["var", "put", "nomad/jobs/web", &format!("v={value}")]).success();
    put("one");
    let text = r#"{{ with nomadVar "nomad/jobs/web" }}{{ .v }}{{ end }}"#;
    let task = node.puppet_task("web").on(Driver::Exec, &node).template(
        "etc/web.conf",
        text,
        "change_mode = \"noop\"",
    );
    node.submit(Job::service("web", task));
    node.puppet("web").does("sh grep -qx one /etc/web.conf");

    let _ = node.end_agent(Signal::SIGKILL);
    node.start_agent();
    put("two");

    wait_until("the task to see the change", || {
        node.puppet("web").ask("sh grep -qx two /etc/web.conf") == "ok"
    });
}

#[test]
fn what_is_hidden_or_mounted_stays_so_when_the_host_replaces_its_file() {
    let (node, host) = need!(start());
    fs::write(host.join("name"), "the host's\n").unwrap();
    let volume = format!("client {{\nhost_volume \"name\" {{ path = {:?} }}\n}}", node.path("shared/file"));
    fs::write(node.path("config/volume.hcl"), volume).unwrap();
    let _ = node.end_agent(Signal::SIGTERM);
    node.start_agent();
    let task = (node.puppet_task("web").on(Driver::Exec, &node))
        .with("volume_mount {\nvolume = \"name\"\ndestination = \"/opt/host/name\"\n}")
        .with_config("cap_add = [\"dac_override\"]");
    node.submit(Job::service("web", task).with("volume \"name\" {\ntype = \"host\"\nsource = \"name\"\n}"));
    let web = node.puppet("web");
    web.does("sh grep -qx shared /opt/host/name");

    replace(host.join("auth.json"), "{\"secret\": 1}");
    replace(host.join("name"), "the host's new one\n");

    web.does("sh ! grep -s secret /opt/host/auth.json");
    web.does("sh ! grep -s . /etc/shadow");
    web.does("sh grep -qx shared /opt/host/name");
}

#[test]
fn a_tasks_own_files_open_nothing_that_the_host_keeps_closed() {
    let (node, _) = need!(start());
    let script = "cat /opt/host/closed/own; cat /opt/host/closed/file || echo refused";
    let beside = Task::shell(script).by(Driver::Exec).template("opt/host/closed/own", "own\n", "");
    assert_eq!(node.output_of(Job::batch("beside", beside)), "own\nrefused\n");
    let plain = Task::shell("cat /opt/host/closed/file || echo refused").by(Driver::Exec);
    assert_eq!(node.output_of(Job::batch("plain", plain)), "refused\n");

    // The agent reads a source as root.
    let copier = (Task::shell("cat /local/copy").by(Driver::Exec).template("opt/host/own", "own", ""))
        .with("template {\nsource = \"opt/host/closed/file\"\ndestination = \"local/copy\"\n}");
    node.submit(Job::batch("copier", copier));
    node.await_event("copier", "Driver Failure");
}

#[test]
fn a_running_task_follows_the_hosts_resolver() {
    let node = need!(Node::new());
    let etc = node.path("etc");
    fs::create_dir(&etc).unwrap();
    replace(etc.join("resolv.conf"), "nameserver 192.0.2.100\n");
    let system = ["/bin", "/lib", "/lib64", "/usr"].map(|path| format!("{path:?} = {path:?}\n")).concat();
    node.configure(&format!("client {{\nchroot_env {{\n{system}{etc:?} = \"/etc\"\n}}\n}}"));
    node.start_agent();
    let task = Task::shell("sleep 1000").by(Driver::Exec).template("etc/own", "own", "");
    node.submit(Job::service("job", task));
    node.await_status("job", "running");
    let seen = || node.exec(&["job", "cat", "/etc/resolv.conf"]).success();
    assert_eq!(seen(), "nameserver 192.0.2.100\n");

    replace(etc.join("resolv.conf"), "nameserver 192.0.2.2\n");

    wait_until("the new resolver", || seen() == "nameserver 192.0.2.2\n");
}
