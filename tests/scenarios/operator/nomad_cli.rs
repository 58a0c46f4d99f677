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
    assert_mentions!(run("-check-index=3 ", Job::batch("checked", sleeper())).failure(), "has changed");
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

#[test]
fn it_plans_promotes_reverts_scales_starts_and_purges() {
    let node = need!(Node::start(""));
    let nomad = need!(Nomad::at(&node));
    let file = |word: &str| {
        let job = Job::service("web", Task::workload(&[&format!("say {word}"), "hold"]));
        node.job_file(job.with("count = 2").update("canary = 1\nmin_healthy_time = \"50ms\""))
    };
    let await_canary = || {
        node.await_why("web", &["to be promoted"]);
        nomad.says("job deployments -latest -t {{.ID}} web")[..8].to_owned()
    };
    let (first, second) = (file("first"), file("second"));
    assert_mentions!(nomad.says(&format!("job validate {first}")), "successful");
    node.cli(&["run", &first]).success();
    assert_mentions!(nomad.says(&format!("job plan {first}")), "2 ignore");

    let plan = nomad.run(&format!("job plan {second}"));
    assert_eq!(plan.status.code(), Some(1), "{}", plan.text());
    assert_mentions!(
        plan.stdout,
        "1 canary, 2 create/destroy update",
        "forces create/destroy update",
        "\"say first\" => \"say second\"",
        "-check-index 1 "
    );
    nomad.says(&format!("job run -detach -check-index 1 {second}"));
    let id = await_canary();
    assert_mentions!(
        nomad.says(&format!("deployment status {id}")),
        "Status = running",
        "group false 2 1 1 1 0"
    );
    assert_mentions!(nomad.says(&format!("deployment promote {id}")), "Status = successful");
    assert_mentions!(nomad.says("job history -p web"), "Version = 1\nStable = true", "=> \"say second\"");
    assert_mentions!(nomad.says(&format!("status {id}")), "Job Version = 1");

    nomad.says("job revert -detach web 0");
    assert_mentions!(nomad.says(&format!("deployment fail {}", await_canary())), "failed");
    nomad.says("job revert -detach web 1");
    assert_mentions!(nomad.says("job scale web 3"), "group 3 3 3 0");
    assert_mentions!(nomad.says("job scaling-events web"), "group 3 2");
    nomad.says("job restart -yes web");
    nomad.says("job stop web");
    assert_mentions!(nomad.says("job start web"), "Status = successful");
    node.await_output("web", "second\n");
    nomad.says("job stop -purge web");
    assert_mentions!(nomad.run("status web").failure(), "Unable to resolve");
}

#[test]
fn it_reaches_the_node_its_allocations_variables_and_services() {
    let node = need!(Node::start("name = \"solo\"\nclient { meta { rack = \"r4\" } }"));
    let nomad = need!(Nomad::at(&node));
    let task = Task::shell("echo kept > local/file; exec sleep 1000")
        .with("action \"greet\" {\ncommand = \"echo\"\nargs = [\"hi\"]\n}");
    node.submit(
        Job::service("web", task)
            .port_with("http", "static = 8001")
            .with("service {\nprovider = \"nomad\"\nname = \"site\"\nport = \"http\"\n}"),
    );
    let id = node.await_status("web", "running").id;
    wait_until("its file", || nomad.run(&format!("alloc fs {id} main/local/file")).stdout == "kept\n");

    assert_mentions!(nomad.says("status"), "web service");
    assert_mentions!(nomad.says(&format!("status {}", &id[..8])), "Client Status = running");
    assert_mentions!(nomad.says("node status -allocs"), "solo", "eligible ready 1");
    assert_mentions!(
        nomad.says("node status -self -stats"),
        "Name = solo",
        "raw_exec",
        "300 MiB/",
        "Host Resource Utilization",
        &id[..8]
    );
    assert_mentions!(nomad.says("node status -self -verbose"), "rack = r4");
    assert_mentions!(nomad.says(&format!("alloc fs {id} main/local")), "5 B", "file");
    assert_eq!(nomad.says(&format!("alloc fs -tail -c 3 {id} main/local/file")), "pt\n");
    assert_mentions!(nomad.run(&format!("alloc fs {id} main/secrets")).failure(), "prohibited");
    assert_eq!(nomad.says(&format!("alloc exec {id} cat local/file")), "kept\n");
    assert_eq!(nomad.run(&format!("alloc exec {id} false")).status.code(), Some(1));
    assert_eq!(nomad.says("action -job web -group group -task main greet"), "hi\n");
    assert_mentions!(nomad.says("service list"), "site");
    assert_mentions!(nomad.says("service info site"), "127.0.0.1:8001");

    nomad.run("var put app/db user=ada").success();
    assert_mentions!(nomad.run("var put app/db user=bob").failure(), "onflict");
    assert_eq!(nomad.says("var get -item user app/db"), "ada");
    nomad.run("var put -force app/db user=bob").success();
    assert_mentions!(nomad.says("var list"), "app/db");
    nomad.says("var purge app/db");

    nomad.says(&format!("alloc stop -detach {id}"));
    node.await_alloc("web", "be replaced", |alloc| alloc.id != id && alloc.client_status == "running");
    node.submit(
        Job::batch("nightly", Task::shell("true")).with_top("periodic { crons = [\"0 0 0 1 1 * 2099\"] }"),
    );
    node.submit(Job::batch("errand", Task::shell("true")).with_top("parameterized {}"));
    for (line, job) in [("job periodic force nightly", "nightly"), ("job dispatch errand", "errand")] {
        assert_mentions!(nomad.says(line), "created");
        node.await_status(job, "complete");
    }
    for line in [
        "node drain -enable -self -yes",
        "var list -filter x",
        "job history -p -diff-tag a web",
        "volume status",
        "node pool list",
        "eval list",
        "server members",
    ] {
        assert_mentions!(nomad.run(line).text(), "Taskward does not support");
    }
}
