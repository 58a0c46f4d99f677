//! A death names the signal that led to it, and where that came from.

use taskward_tests::{
    Cgroup, Driver, Event, Job, Node, Puppet, Signal, Task, assert_mentions, need, wait_until,
};

const PLAIN_DRIVERS: [Driver; 2] = [Driver::RawExec, Driver::Exec];

/// Starts a puppet of each name, and returns them with their jobs' names.
pub fn start<const N: usize>(
    node: &Node,
    driver: Driver,
    names: [&str; N],
    hcl: &str,
) -> [(String, Puppet); N] {
    let names = names.map(|name| format!("{name}-{driver}"));
    for name in &names {
        node.submit(Job::batch(name, node.puppet_task(name).on(driver, node).with(hcl)));
    }
    names.map(|name| {
        node.await_status(&name, "running");
        let puppet = node.puppet(&name);
        (name, puppet)
    })
}

/// Has a new process do the step and exit. Returns its pid.
fn from_stranger(node: &Node, step: &str) -> u32 {
    let stranger = node.stranger();
    let pid = stranger.does(step).pid();
    stranger.ends("exit 0");
    pid
}

#[track_caller]
fn assert_sent(end: &Event, cause: &str, signal: Signal, pid: u32) {
    end.has("cause", cause)
        .has("sender_signal", signal as i32)
        .has("sender_pid", pid)
        .has("sender_command", "stranger");
    assert_mentions!(end.display_message, format!("{signal} from stranger (pid {pid}, user root, "));
}

#[track_caller]
fn assert_no_sender(end: &Event, cause: &str) {
    end.has("cause", cause);
    assert!(!end.details.keys().any(|key| key.starts_with("sender_")), "{end:#?}");
}

/// The agent and the supervisor are dead throughout, and each sender has exited before they return.
pub fn every_way_of_killing_names_the_sender(node: &Node, driver: Driver) {
    let ways = ["kill", "tgkill", "killpg", "pidfd-kill", "sigqueue", "cgroup"];
    let tasks = start(node, driver, ways, "");
    node.kill_both();
    let kill = |(way, (_, task)): (&str, &(String, Puppet))| {
        let process = task.does("threads 2").process();
        let step = match way {
            "cgroup" => format!("append {} 1", Cgroup::of(process.pid).path().join("cgroup.kill").display()),
            way => format!("{way} SIGKILL {}", process.pid),
        };
        (from_stranger(node, &step), process.await_death()).0
    };
    let senders: Vec<u32> = ways.into_iter().zip(&tasks).map(kill).collect();
    node.start_agent();
    let parent = taskward_tests::read("/proc/self/comm");
    for ((job, _), sender) in tasks.iter().zip(senders) {
        let end = node.await_end(job);
        assert_sent(&end, "signal", Signal::SIGKILL, sender);
        end.has("sender_uid", 0).has("sender_parent_command", parent.trim());
        end.has("sender_cgroup", format!("/{}/host/strangers", node.name()));
    }
}

pub fn a_handled_signal_is_blamed_only_if_it_led_to_the_exit(node: &Node, driver: Driver) {
    let names = ["graceful", "slow", "prompt", "unrelated", "ignored", "blocked", "stormed"];
    let [graceful, slow, prompt, unrelated, ignored, blocked, stormed] = start(node, driver, names, "");
    let send = |signal, task: &Puppet| from_stranger(node, &format!("kill {signal} {}", task.pid()));

    let sender = send(Signal::SIGTERM, graceful.1.does("exit-on SIGTERM 0"));
    assert_sent(node.await_end(&graceful.0).has("exit_code", 0), "exit", Signal::SIGTERM, sender);

    let sender = send(Signal::SIGTERM, slow.1.does("handle SIGTERM").does("handle SIGHUP"));
    send(Signal::SIGHUP, &slow.1);
    slow.1.ends("exit 3");
    assert_sent(&node.await_end(&slow.0), "exit", Signal::SIGTERM, sender);

    let sender = send(Signal::SIGHUP, prompt.1.does("exit-on SIGHUP 129"));
    assert_sent(&node.await_end(&prompt.0), "exit", Signal::SIGHUP, sender);

    let cases = [
        (unrelated, "handle", Signal::SIGHUP),
        (ignored, "ignore", Signal::SIGTERM),
        (blocked, "block", Signal::SIGTERM),
    ];
    for ((job, task), step, signal) in cases {
        send(signal, task.does(&format!("{step} {signal}")));
        // It has gone back to waiting, as a task does that has merely reloaded.
        let process = task.process();
        wait_until("it to sleep", || process.status("State").starts_with('S'));
        task.ends("exit 3");
        assert_no_sender(&node.await_end(&job), "exit");
    }

    let (pid, storm) = (stormed.1.does("handle SIGTERM").pid(), node.stranger());
    storm.does(&format!("storm SIGTERM {pid}")).begins(&format!("storm SIGTERM {pid}"));
    let sender = from_stranger(node, &format!("kill SIGKILL {pid}"));
    assert_sent(&node.await_end(&stormed.0), "signal", Signal::SIGKILL, sender);
}

pub fn a_crash_is_explained(node: &Node, driver: Driver) {
    let cases = [
        ("segv", "fault", "segmentation fault on memory that is not mapped, at 0x1234"),
        ("abort", "signal", "aborted itself"),
        ("seccomp", "signal", "SIGSYS from the kernel: a seccomp filter forbids the system call"),
        ("pipe", "signal", "SIGPIPE from the kernel: it wrote to a pipe"),
        ("file-size", "signal", "SIGXFSZ from the kernel: it wrote past its limit"),
        ("cpu", "signal", "SIGXCPU from the kernel: it has used up its limit"),
    ];
    // The kernel spares a container's first process the last three.
    let cases = &cases[..if driver == Driver::Docker { 3 } else { 6 }];
    for (crash, ..) in cases {
        node.submit(Job::batch(
            &format!("{crash}-{driver}"),
            Task::workload(&[&format!("crash {crash}")]).on(driver, node),
        ));
    }
    for (crash, cause, text) in cases {
        let end = node.await_end(&format!("{crash}-{driver}"));
        assert_mentions!(end.has("cause", cause).display_message, text);
        end.has("fault_address", if *crash == "segv" { "0x1234" } else { "" });
        end.has("sender_command", if *crash == "abort" { "workload" } else { "" });
    }
}

pub fn our_own_stops_say_so(node: &Node, driver: Driver) {
    let [heeds, stubborn] =
        start(node, driver, ["heeds", "stubborn"], "kill_signal = \"SIGTERM\"\nkill_timeout = \"2s\"");
    let [overtaken] = start(node, driver, ["overtaken"], "kill_signal = \"SIGTERM\"\nkill_timeout = \"30s\"");
    heeds.1.does("exit-on SIGTERM 0");
    stubborn.1.does("ignore SIGTERM");
    let process = overtaken.1.does("block SIGTERM").process();
    for (job, _) in [&heeds, &stubborn, &overtaken] {
        node.cli(&["stop", "--detach", job]).success();
    }
    wait_until("the stop signal", || process.has_pending(Signal::SIGTERM));
    let sender = from_stranger(node, &format!("kill SIGKILL {}", process.pid));
    assert_sent(&node.await_end(&overtaken.0), "signal", Signal::SIGKILL, sender);
    for (job, text) in [(heeds.0, "Stopped by Taskward"), (stubborn.0, "its kill_timeout of 2s ran out")] {
        assert_no_sender(&node.await_end(&job), "stopped");
        assert_mentions!(node.why(&job), text);
    }
}

#[test]
fn a_kill_names_its_sender_though_all_of_ours_and_the_sender_are_gone() {
    let node = need!(Node::start_with_bpf(""));
    PLAIN_DRIVERS.into_iter().for_each(|driver| every_way_of_killing_names_the_sender(&node, driver));
}

#[test]
fn handled_signals_crashes_and_our_own_stops_are_told_apart() {
    let node = need!(Node::start_with_bpf(""));
    // The drivers differ in nothing that depends on the kernel's version.
    for &driver in &PLAIN_DRIVERS[usize::from(taskward_tests::is_guest())..] {
        a_handled_signal_is_blamed_only_if_it_led_to_the_exit(&node, driver);
        a_crash_is_explained(&node, driver);
        our_own_stops_say_so(&node, driver);
    }
}

#[test]
fn a_signal_is_followed_through_a_handler_a_wrapper_and_an_init() {
    let node = need!(Node::start_with_bpf(""));
    let [(reraised, task)] = start(&node, Driver::RawExec, ["reraised"], "");
    let sender = from_stranger(&node, &format!("kill SIGTERM {}", task.does("reraise SIGTERM").pid()));
    assert_sent(&node.await_end(&reraised), "signal", Signal::SIGTERM, sender);

    // Unlike `raise` in a handler, this signal is fatal as soon as it is sent.
    let [(resent, task)] = start(&node, Driver::RawExec, ["resent"], "");
    let pid = task.does("handle SIGTERM").pid();
    let sender = from_stranger(&node, &format!("kill SIGTERM {pid}"));
    task.does("default SIGTERM").ends(&format!("kill SIGTERM {pid}"));
    assert_sent(&node.await_end(&resent), "signal", Signal::SIGTERM, sender);

    for (name, handler, cause) in
        [("refault", "reraise SIGSEGV", "fault"), ("caught", "exit-on SIGSEGV 2", "exit")]
    {
        node.submit(Job::batch(name, Task::workload(&[handler, "crash segv"])));
        assert_mentions!(node.await_end(name).has("cause", cause).display_message, "at 0x1234");
    }

    let wrapped = node.puppet("wrapped");
    let script = format!("{} '{}'; exit $?", taskward_tests::workload().display(), wrapped.obey());
    node.submit(Job::batch("wrapper", Task::shell(&script)));
    let sender = from_stranger(&node, &format!("kill SIGKILL {}", wrapped.pid()));
    assert_sent(node.await_end("wrapper").has("exit_code", 137), "exit", Signal::SIGKILL, sender);

    let [(sandboxed, task)] = start(&node, Driver::Exec, ["sandboxed"], "");
    let sender = from_stranger(&node, &format!("kill SIGKILL {}", task.process().status("PPid")));
    assert_sent(&node.await_end(&sandboxed), "signal", Signal::SIGKILL, sender);
}

#[test]
fn a_sender_is_shown_with_its_user_and_its_allocation() {
    let node = need!(Node::start_with_bpf(""));
    let [(victim, task)] = start(&node, Driver::RawExec, ["victim"], "user = \"nobody\"");
    let killer = node.service("killer", &[]);
    killer.does("become 65534").does(&format!("kill SIGKILL {}", task.does("say last words").pid()));
    node.await_end(&victim).has("sender_uid", 65534);
    let sender =
        format!("workload (pid {}, user nobody, allocation {})", killer.pid(), &node.alloc("killer").id[..8]);
    assert_mentions!(node.why(&victim), format!("Killed by SIGKILL from {sender}"), "| last words");
}
