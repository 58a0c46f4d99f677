//! `secrets/api.sock` on a standalone node, and a task's actions.

use taskward_tests::{
    Driver, Engine, Job, Node, Signal, Task, assert_mentions, need, program, read, wait_until,
};

#[test]
fn a_task_reads_services_and_its_own_variables_and_nothing_else_also_after_a_restart() {
    let node = need!(Node::start(""));
    need!(program("curl"));
    for path in ["nomad/jobs/web", "nomad/jobs/other"] {
        node.cli(&["var", "put", path, "k=classified"]).success();
    }
    let service = "service {\nname = \"web\"\nprovider = \"nomad\"\nport = \"d0\"\n}";
    node.submit(
        Job::service("web", Task::shell("sleep 1000").by(Driver::Exec).with("identity { env = true }"))
            .dynamic_ports(1)
            .with(service),
    );
    node.await_status("web", "running");
    let ask = |token: &str, more: &str| {
        let script = format!(
            "curl -sw ' %{{http_code}}' --unix-socket ${{NOMAD_UNIX_ADDR#unix://}} -H \"X-Nomad-Token: {token}\" localhost/v1/{more}"
        );
        node.exec(&["web", "sh", "-c", &script]).stdout
    };
    for _ in 0..2 {
        wait_until("the service", || ask("$NOMAD_TOKEN", "service/web").contains("\"ServiceName\":\"web\""));
        assert_mentions!(ask("$NOMAD_TOKEN", "var/nomad/jobs/web"), "classified", " 200");
        assert!(!ask("$NOMAD_TOKEN", "vars").contains("other"));
        for more in [
            "var/nomad/jobs/other",
            "var/nomad/jobs/web?namespace=x",
            "var/nomad/jobs/web -XDELETE",
            "jobs",
            "job/web",
            "taskward/why",
        ] {
            assert!(ask("$NOMAD_TOKEN", more).ends_with(" 403"), "{more}");
        }
        assert!(ask("", "services").ends_with(" 401") && ask("a$NOMAD_TOKEN", "services").ends_with(" 403"));
        node.end_agent(Signal::SIGKILL).text();
        node.start_agent();
    }
}

#[test]
fn a_container_has_the_socket_too() {
    let node = need!(Node::start(""));
    let _engine = need!(Engine::start(&node));
    let task = Task::shell("test -S /secrets/api.sock && echo $NOMAD_UNIX_ADDR")
        .by(Driver::Docker)
        .with("identity { env = true }");
    assert_eq!(node.output_of(Job::batch("box", task)), "unix:///secrets/api.sock\n");
}

#[test]
fn an_action_runs_by_name_and_all_tasks_run_again_in_their_order() {
    let node = need!(Node::start(""));
    let step = |name| node.append_step("ran", name);
    let main = Task::workload(&[&step("main"), "hold"])
        .with("action \"greet\" {\ncommand = \"echo\"\nargs = [\"hello\"]\n}");
    node.submit(
        Job::service("web", main).with(Task::workload(&[&step("first")]).named("first").hook("prestart")),
    );
    wait_until("both", || read(node.path("ran")) == "first\nmain\n");
    assert_eq!(node.exec(&["--task", "main", "--action", "greet", "web"]).success(), "hello\n");
    assert_mentions!(
        node.exec(&["--task", "main", "--action", "wave", "web"]).failure(),
        "no action \"wave\""
    );
    node.cli(&["restart", "--all-tasks", "web"]).success();
    wait_until("both again", || read(node.path("ran")) == "first\nmain\nfirst\nmain\n");
}
