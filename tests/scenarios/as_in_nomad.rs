//! What Nomad does that the differential suite cannot show: on one machine, under `exec`, or only from Nomad 2.0.

use taskward_tests::{Driver, Job, Node, Task, assert_mentions, need};

#[test]
fn max_run_duration_ends_an_allocation_as_complete_without_its_poststop_task() {
    let node = need!(Node::start(""));
    let after = Task::shell("true").named("after").hook("poststop");
    node.submit(Job::batch("slow", Task::workload(&["hold"])).with(after).with("max_run_duration = \"2s\""));
    let alloc = node.await_status("slow", "complete");
    assert_mentions!(alloc.main().only("Killing").display_message, "max_run_duration");
    assert!(alloc.task_states["after"].all("Started").is_empty());

    let service = Job::service("web", Task::shell("true")).with("max_run_duration = \"2s\"");
    assert_mentions!(node.refusal(service), "only a batch or sysbatch job");
}

#[test]
fn a_change_script_can_run_on_the_first_render() {
    let node = need!(Node::start(""));
    let script = "change_mode = \"script\"\nchange_script {\ncommand = \"/bin/sh\"\n\
                  args = [\"-c\", \"cp local/in local/out\"]\nrun_on_first_render = true\n}";
    let task = Task::shell("until [ -s local/out ]; do sleep 0.1; done; cat local/out")
        .template("local/in", "first", script);
    assert_eq!(node.output_of(Job::batch("once", task)), "first");
}

#[test]
fn distinct_hosts_for_a_whole_job_holds_across_its_groups() {
    let node = need!(Node::start(""));
    let second = format!("group \"second\" {{\n{}\n}}", Task::workload(&["hold"]));
    node.submit(
        Job::service("db", Task::workload(&["hold"]))
            .with_top(&format!("constraint {{ distinct_hosts = true }}\n{second}")),
    );
    node.await_why("db", &["distinct_hosts"]);
    assert_eq!(node.allocs("db").len(), 1);
}

#[test]
fn a_script_from_a_template_is_made_executable_and_root_has_a_home_under_each_driver() {
    let node = need!(Node::new());
    node.configure("client { options { \"user.denylist\" = \"\" } }");
    node.spawn_agent(node.command(&["agent"]).env_remove("HOME"));
    node.await_agent();
    for (name, driver) in [("raw", Driver::RawExec), ("exec", Driver::Exec)] {
        let task = Task::command("local/start.sh", &[])
            .template("local/start.sh", "#!/bin/sh\necho $HOME", "")
            .by(driver);
        let task = if name == "exec" { task.with("user = \"root\"") } else { task };
        assert_eq!(node.output_of(Job::batch(name, task)), "/root\n");
    }
}

#[test]
fn a_group_that_is_not_the_users_own_is_denied_wherever_root_is() {
    let node = need!(Node::start(""));
    let task = |user: &str| Task::shell("id -gn").by(Driver::Exec).with(&format!("user = {user:?}"));
    assert_eq!(node.output_of(Job::batch("own", task("daemon:daemon"))), "daemon\n");
    node.submit(Job::batch("borrowed", task("daemon:disk")));
    assert_mentions!(node.await_event("borrowed", "Driver Failure").display_message, "not one of its own");
}

#[test]
fn a_standalone_node_has_secrets_and_attributes() {
    let node = need!(Node::start(""));
    node.cli(&["var", "put", "app", "pass-word=a#b"]).success();
    let task = Task::shell("echo \"$V\"; [ ${attr.cpu.usablecompute} -gt 0 ] && echo ${attr.kernel.name}")
        .with("secret \"db\" {\nprovider = \"nomad\"\npath = \"app\"\n}\nenv { V = \"${secret.db.pass-word}\" }");
    assert_eq!(node.output_of(Job::batch("reads", task)), "a#b\nlinux\n");
}

#[test]
fn faults_and_traps_show_before_placement() {
    let node = need!(Node::start("client { max_kill_timeout = \"1m\" }"));
    let validate = |flags: &[&str], task: Task| {
        node.cli(&[&["validate"], flags, &[&node.job_file(Job::batch("job", task))]].concat())
    };
    let with = |hcl: &str| Task::shell("true").with(hcl);

    let unclosed = || Task::shell("true").template("local/x", "A\n{{ if false }}B", "");
    assert_mentions!(validate(&[], unclosed()).failure(), "line 2", "has no `end`");
    assert_mentions!(node.refusal(Job::batch("job", unclosed())), "line 2");
    assert_mentions!(
        validate(&[], with("artifact { source = \"http://a/b?checksum=md5:1\" }")).failure(),
        "a checksum is"
    );
    let lacking = || with("artifact { source = \"hg::http://a/b\" }");
    validate(&[], lacking()).success();
    assert_mentions!(validate(&["--strict"], lacking()).failure(), "does not support `hg`");

    assert_mentions!(validate(&["--strict"], with("kill_timeout = 60")).text(), "60 nanoseconds", "is valid");
    assert_mentions!(validate(&[], with("kill_timeout = \"2m\"")).text(), "`max_kill_timeout` of 30s");
    let long = node.job_file(Job::batch("long", with("kill_timeout = \"2m\"")));
    assert_mentions!(node.cli(&["run", &long]).text(), "`max_kill_timeout` of 1m");
    let named = Task::image("db:1").with_config("volumes = [\"pgdata:/data\", \"local:/own\"]");
    let said = validate(&[], named).text();
    assert_mentions!(said, "not a Docker volume", "type = \"volume\", source = \"pgdata\"");
    assert_eq!(said.matches("warning").count(), 1);
}

#[test]
fn meta_can_refer_to_meta_whatever_the_order_of_their_names() {
    let node = need!(Node::start(""));
    let meta = "meta {\na = \"1\"\nb = \"${NOMAD_META_a}\"\nc = \"${NOMAD_META_d}\"\nd = \"2\"\n}";
    let task = Task::shell("echo $NOMAD_META_b $NOMAD_META_c").with(meta);
    assert_eq!(node.output_of(Job::batch("meta", task)), "1 2\n");
}

#[test]
fn a_template_that_can_only_fail_is_refused_before_placement() {
    let node = need!(Node::start(""));
    let refusal = |path, text| node.refusal(Job::batch("bad", Task::shell("true").template(path, text, "")));
    assert_mentions!(refusal("local/x", "{{ plugin \"echo\" }}"), "`plugin`");
    assert_mentions!(refusal("../../x", "x"), "outside the allocation");
}
