//! Nomad's own command line, against a standalone node.

use std::process::Command;

use taskward_tests::{Job, Missing, Node, Outcome, Task, assert_mentions, installed, need, wait_until};

struct Nomad<'a>(&'a Node, std::path::PathBuf);

impl<'a> Nomad<'a> {
    fn at(node: &'a Node) -> Result<Self, Missing> {
        Ok(Self(node, installed("TASKWARD_NOMAD")?))
    }

    fn command(&self, line: &str) -> Command {
        let mut command = self.0.outsider(&self.1);
        command.args(line.split(' ')).env_clear().env("CHECKPOINT_DISABLE", "1");
        command.env("NOMAD_ADDR", format!("unix://{}", self.0.api_socket().display()));
        command
    }

    #[track_caller]
    fn run(&self, line: &str) -> Outcome {
        self.0.spawn(&mut self.command(line)).finish()
    }

    /// What it prints, with single spaces between the columns. It must have no complaint.
    #[track_caller]
    fn says(&self, line: &str) -> String {
        let outcome = self.run(line);
        assert_eq!(outcome.stderr.trim(), "", "{line}");
        outcome.success().split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn it_runs_inspects_and_stops_a_service() {
    let node = need!(Node::start(""));
    let nomad = need!(Nomad::at(&node));
    let task =
        Task::shell("echo one; echo two; echo oops >&2; exec sleep 1000").with("resources { memory = 64 }");
    let job =
        Job::service("web", task).with("count = 2").update("min_healthy_time = \"100ms\"").dynamic_ports(1);
    node.submit(Job::service("web-2", Task::shell("true")).with("count = 0"));

    let ran = nomad.says(&format!("job run {}", node.job_file(job)));
    assert_mentions!(
        ran,
        "created: node",
        "finished with status \"complete\"",
        "Status = successful",
        "group 2 2 2 0"
    );
    let alloc = node.await_count("web", 2, "running").remove(0);
    let id = &alloc.id[..8];
    assert_mentions!(nomad.says("job status"), "web service 50 running", "web-2 service");
    assert_mentions!(
        nomad.says("job status web"),
        "Status = running",
        "group 0 0 2 0 0 0 0",
        "Latest Deployment",
        id
    );
    assert_mentions!(nomad.says("job status -verbose web"), "job-register complete", alloc.id);
    assert_mentions!(nomad.says("job status -json web"), "\"Running\": 2");
    assert_mentions!(nomad.says("job inspect web"), "\"MemoryMB\": 64");
    assert_mentions!(
        nomad.says(&format!("alloc status -verbose -stats {id}")),
        "Client Status = running",
        "Deployment Health = healthy",
        "*d0 yes 127.0.0.1:",
        "Task \"main\" is \"running\"",
        "/64 MiB",
        "Started Task started",
    );

    wait_until("the output", || nomad.says(&format!("alloc logs -stderr {id}")) == "oops\n");
    assert_eq!(nomad.says(&format!("alloc logs {id} main")), "one\ntwo\n");
    assert_eq!(nomad.says(&format!("alloc logs -tail -c 4 {id}")), "two\n");
    let follower = node.spawn(&mut nomad.command(&format!("alloc logs -f -stdout {id}")));
    wait_until("the follower to start", || follower.stdout() == "one\ntwo\n");
    nomad.says(&format!("alloc restart {id}"));
    wait_until("the next run's output", || follower.stdout() == "one\ntwo\none\ntwo\n");
    nomad.says(&format!("alloc signal -s SIGCONT {id}"));

    assert_mentions!(nomad.run("job stop -purge web").failure(), "does not support purge");
    assert_mentions!(nomad.says("job stop web"), "finished with status \"complete\"");
    node.await_count("web", 2, "complete");
    assert_mentions!(nomad.says("job status web"), "dead (stopped)", "group 0 0 0 0 2 0 0");
    assert_mentions!(nomad.says(&format!("alloc status {id}")), "Desired Status = stop", "Terminated");
}

#[test]
fn it_is_told_why_a_job_is_refused_unplaced_or_not_deployed() {
    let node = need!(Node::start(""));
    let nomad = need!(Nomad::at(&node));
    let run = |flags: &str, job: Job| nomad.run(&format!("job run {flags}{}", node.job_file(job)));
    let sleeper = || Task::shell("exec sleep 1000");

    assert_mentions!(
        run("", Job::batch("gpu", sleeper().with("resources {\ndevice \"gpu\" {}\n}"))).failure(),
        "`device`"
    );
    assert_mentions!(run("-check-index=3 ", Job::batch("checked", sleeper())).failure(), "-check-index");
    assert!(node.all_allocs().is_empty());

    let huge = run("", Job::batch("huge", sleeper().with("resources { memory = 100000000 }")));
    assert_eq!(huge.status.code(), Some(2), "{}", huge.text());
    assert_mentions!(huge.text(), "failed to place 1 allocation", "100000000 MiB of memory");
    assert_mentions!(nomad.says("job status huge"), "group 1 0 0 0 0 0 0", "Placement Failure");

    let broken = Job::service("broken", Task::shell("exit 3")).update("progress_deadline = \"0s\"");
    assert_mentions!(run("", broken).failure(), "failed: in group");
    assert_mentions!(nomad.says(&format!("alloc status {}", node.alloc("broken").id)), "Exit Code: 3");
}

#[test]
fn it_shows_periodic_jobs_children_and_other_namespaces() {
    let node = need!(Node::start(""));
    let nomad = need!(Nomad::at(&node));
    let task = Task::shell("echo $NOMAD_NAMESPACE");
    let periodic =
        Job::batch("distant", task.clone()).with_top("periodic { crons = [\"0 0 0 1 1 * 2099\"] }");
    assert_mentions!(nomad.says(&format!("job run {}", node.job_file(periodic))), "next launch");
    assert_mentions!(nomad.says("job status distant"), "Next Periodic Launch", "No instances");

    node.submit(Job::batch("parent", task.clone()).with_top("parameterized {}"));
    node.cli(&["dispatch", "parent"]).success();
    let child = node.alloc("parent").job_id;
    assert_mentions!(nomad.says("job status parent"), "Pending Running Dead\n0 0 1", format!("{child} dead"));
    assert_mentions!(nomad.says(&format!("job status {child}")), "run complete");

    nomad.says(&format!("job run -detach -namespace=ops {}", node.job_file(Job::batch("once", task))));
    node.await_status("ops/once", "complete");
    assert_mentions!(nomad.run("job stop once").failure(), "No job");
    assert_eq!(nomad.says("alloc logs -namespace=ops -job once"), "ops\n");
}
