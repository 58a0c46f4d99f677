//! Runs tasks of every driver under the released binary, and then under this checkout's.
//!
//! Its arguments are the two binaries. `TASKWARD_BIN` must name a link, which it points at each in turn.

use std::path::{Path, PathBuf};

use taskward_tests::{Alloc, Driver, Engine, Job, Node, Process, Signal, wait_until};

const DRIVERS: [(&str, Driver); 3] =
    [("raw", Driver::RawExec), ("exec", Driver::Exec), ("docker", Driver::Docker)];

struct Service {
    alloc: Alloc,
    process: Process,
}

fn main() {
    let binaries: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [release, current] = &binaries[..] else { panic!("name the released binary and the current one") };
    install(release);
    let node = Node::start_with_bpf("").expect("a node");
    let _engine = Engine::start(&node).expect("a Docker Engine");
    node.cli(&["var", "put", "app", "word=kept"]).success();
    let services = DRIVERS.map(|(name, driver)| start(&node, name, driver));
    for (name, driver) in DRIVERS {
        let name = format!("{name}-victim");
        node.submit(Job::batch(&name, node.puppet_task(&name).on(driver, &node)));
        node.await_status(&name, "running");
    }
    let supervisor = node.supervisor();

    let _ = node.end_agent(Signal::SIGUSR2);
    for (name, _) in DRIVERS {
        node.puppet(&format!("{name}-batch")).does("say last words").ends("exit 7");
    }
    install(current);
    node.start_agent();
    supervisor.await_death();
    // The holder must have taken over what the release began.
    for (name, _) in DRIVERS {
        let before = output(&node, name).len();
        wait_until("more output", || output(&node, name).len() > before + 1000);
    }
    node.kill_both();
    DRIVERS.iter().for_each(|(name, _)| node.puppet(&format!("{name}-victim")).process().kill());
    node.start_agent();
    for (name, _) in DRIVERS {
        node.await_end(&format!("{name}-victim")).has("signal", 9).has("sender_pid", std::process::id());
    }

    for ((name, _), service) in DRIVERS.into_iter().zip(services) {
        check(&node, name, &service);
        println!("{name}: adopted, with its output whole and the exit in between exact");
    }
}

fn install(binary: &Path) {
    let link = std::env::var_os("TASKWARD_BIN").expect("TASKWARD_BIN");
    let _ = std::fs::remove_file(&link);
    std::os::unix::fs::symlink(binary, link).expect("link to the binary");
}

fn output(node: &Node, job: &str) -> Vec<u8> {
    node.log_bytes(&node.alloc(job), "stdout")
}

/// Starts a bridged service that counts, and a batch task that waits.
fn start(node: &Node, name: &str, driver: Driver) -> Service {
    let word = "WORD={{ with nomadVar \"app\" }}{{ .word }}{{ end }}";
    let task = node.puppet_task(name).on(driver, node).template("local/env", word, "env = true");
    node.submit(Job::service(name, task.with("kill_timeout = \"1s\"")).bridged().dynamic_ports(1));
    let batch = format!("{name}-batch");
    node.submit(Job::batch(&batch, node.puppet_task(&batch).on(driver, node)));
    node.await_status(&batch, "running");
    let alloc = node.await_status(name, "running");
    let process = node.puppet(name).does("count").process();
    wait_until("some output", || !output(node, name).is_empty());
    Service { alloc, process }
}

fn check(node: &Node, name: &str, before: &Service) {
    let batch = node.await_status(&format!("{name}-batch"), "failed");
    assert_eq!(batch.main().exit(), (7, 0));
    node.await_output(&batch.job_id, "last words\n");

    let count: u64 = node.puppet(name).ask("finish").parse().expect("a count");
    node.await_output(name, &(0..count).map(|number| format!("{number}\n")).collect::<String>());
    let now = node.await_status(name, "running");
    assert_eq!((&now.id, now.ports(), now.main().restarts), (&before.alloc.id, before.alloc.ports(), 0));
    assert!(
        before.process.is_alive() && now.events("Log Gap").is_empty() && batch.events("Log Gap").is_empty()
    );
    assert_eq!(node.exec(&[name, "sh", "-c", "echo $WORD"]).success(), "kept\n");

    // The next run is this checkout's, in a directory that the release made.
    node.cli(&["restart", "--all-at-once", name]).success();
    before.process.await_death();
    assert_eq!(node.puppet(name).ask("env WORD"), "kept");
    node.cli(&["stop", name]).success();
}
