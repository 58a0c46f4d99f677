//! Constraints and capacity.

use taskward_tests::{Job, Node, Task, assert_mentions, need};

const META: &str = "client {\nmeta {\nrack = \"r4\"\nrelease = \"1.10.2\"\nfeatures = \"a,b,c\"\n}\n}";
const SMALL: &str = "client {\nmemory_total_mb = 256\ncpu_total_compute = 1000\n}";

fn constraint(attribute: &str, operator: &str, value: &str) -> String {
    let value = if value.is_empty() { String::new() } else { format!("value = {value:?}\n") };
    format!("constraint {{\nattribute = \"${{{attribute}}}\"\noperator = {operator:?}\n{value}}}")
}

fn idle(name: &str, hcl: &str) -> Job {
    Job::service(name, Task::workload(&["hold"]).with(hcl))
}

#[test]
fn each_operator_places_a_job_only_if_the_node_satisfies_it() {
    let node = need!(Node::start(META));
    let cases = [
        ("meta.rack", "=", "r4", "r5"),
        ("meta.rack", "!=", "r5", "r4"),
        ("meta.rack", ">", "r3", "r4"),
        ("meta.rack", "regexp", "^r[0-9]$", "^x"),
        ("meta.release", "version", ">= 1.9, < 2", "< 1.9"),
        ("meta.release", "semver", ">= 1.9.0", "> 1.10.2"),
        ("meta.features", "set_contains", "c,a", "a,d"),
        ("meta.features", "set_contains_any", "d,a", "d,e"),
        ("attr.kernel.name", "=", "linux", "windows"),
        ("node.datacenter", "=", "dc1", "dc2"),
    ];
    for (number, (attribute, operator, met, unmet)) in cases.into_iter().enumerate() {
        let (yes, no) = (format!("yes-{number}"), format!("no-{number}"));

        node.submit(idle(&no, &constraint(attribute, operator, unmet)));
        node.submit(idle(&yes, &constraint(attribute, operator, met)));

        node.await_status(&yes, "running");
        assert!(node.allocs(&no).is_empty(), "{attribute} {operator} {unmet}");
        assert_mentions!(node.why(&no), attribute);
    }
}

#[test]
fn an_unmet_constraint_of_a_job_group_or_task_fails_run_with_its_attribute() {
    let node = need!(Node::start(META));
    let unmet = constraint("meta.gpu", "is_set", "");
    for (name, job) in [
        ("job", idle("job", "").with_top(&unmet)),
        ("group", idle("group", "").with(&unmet)),
        ("task", idle("task", &unmet)),
    ] {
        assert_mentions!(node.cli(&["run", &node.job_file(job)]).failure(), "meta.gpu");
        assert_mentions!(node.why(name), "meta.gpu");
    }
    assert!(node.all_allocs().is_empty());
}

#[test]
fn a_waiting_job_is_placed_once_the_node_meets_its_constraint() {
    let node = need!(Node::start(""));
    node.submit(idle("web", &constraint("meta.rack", "=", "r4")));
    node.await_why("web", &["meta.rack"]);

    node.kill_both();
    node.configure(META);
    node.start_agent();

    node.await_status("web", "running");
}

#[test]
fn distinct_hosts_allows_one_allocation_here() {
    let node = need!(Node::start(""));

    node.submit(
        idle("web", "").with("count = 2\nconstraint {\noperator = \"distinct_hosts\"\nvalue = \"true\"\n}"),
    );

    node.await_status("web", "running");
    node.await_why("web", &["distinct_hosts"]);
    assert_eq!(node.allocs("web").len(), 1);
}

#[test]
fn a_job_that_does_not_fit_says_what_is_short_and_is_placed_when_there_is_room() {
    let node = need!(Node::start(SMALL));
    for (resource, amount) in [("memory", 200), ("cpu", 700)] {
        let resources = format!("resources {{ {resource} = {amount} }}");
        let (first, second) = (format!("first-{amount}"), format!("second-{amount}"));
        node.submit(idle(&first, &resources));
        node.await_status(&first, "running");

        assert_mentions!(node.cli(&["run", &node.job_file(idle(&second, &resources))]).failure(), resource);
        assert_mentions!(node.why(&second), resource);
        assert!(node.allocs(&second).is_empty());

        node.cli(&["stop", &first]).success();
        node.await_status(&second, "running");
        node.cli(&["stop", &second]).success();
    }
}

#[test]
fn as_many_allocations_as_fit_are_placed_and_the_rest_follow_as_they_end() {
    let node = need!(Node::start(SMALL));
    let task = node.puppet_task("worker-${NOMAD_ALLOC_INDEX}").with("resources { memory = 100 }");

    node.submit(Job::batch("work", task).with("count = 3"));

    let first = node.await_count("work", 2, "running")[0].index();
    assert_eq!(node.allocs("work").len(), 2);
    assert_mentions!(node.why("work"), "memory");
    node.puppet(&format!("worker-{first}")).ends("exit 0");
    node.await_count("work", 1, "complete");
    node.await_count("work", 2, "running");
}

#[test]
fn a_replacement_fits_in_the_room_that_its_predecessor_leaves() {
    let node = need!(Node::start(SMALL));
    let version = |name| Job::service("web", node.puppet_task(name).with("resources { memory = 200 }"));
    node.submit(version("old"));
    let old = node.puppet("old").process();

    node.submit(version("new"));

    node.puppet("new").process();
    assert!(!old.is_alive());
}

#[test]
fn resources_that_a_job_does_not_declare_take_no_room() {
    let node = need!(Node::start(SMALL));

    node.submit(idle("web", "").with("count = 12"));

    node.await_count("web", 12, "running");
}
