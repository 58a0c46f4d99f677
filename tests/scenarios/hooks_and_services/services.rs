//! Registrations and checks, with both providers.

use serde_json::{Value, json};
use taskward_tests::{
    Consul, Driver, Engine, Job, Node, Signal, Task, assert_mentions, await_answer, need, read, wait_for,
    wait_until,
};

use super::{await_file, listener};

const DEPLOYED: &str = "min_healthy_time = \"10ms\"";

fn service(provider: &str, hcl: &str) -> String {
    format!("service {{\nname = \"web\"\nport = \"http\"\nprovider = {provider:?}\n{hcl}\n}}")
}

fn check(hcl: &str) -> String {
    format!("check {{\ninterval = \"1s\"\ntimeout = \"1s\"\n{hcl}\n}}\n")
}

#[test]
fn a_registration_heals_goes_before_the_shutdown_delay_and_never_outlives_its_task() {
    let node = need!(Node::start(""));
    let consul = need!(Consul::start(&node));
    let block =
        service("consul", "tags = [\"job-$${NOMAD_JOB_NAME}\"]\nmeta { port = \"$${NOMAD_PORT_http}\" }");
    let job =
        |name, hcl| Job::service(name, node.puppet_task(name).with(&block).with(hcl)).port_with("http", "");
    let await_count = |consul: &Consul, count| {
        wait_for("the services", || Some(consul.services("web")).filter(|found| found.len() == count))
    };
    node.submit(job("slow", "shutdown_delay = \"1h\""));
    let (found, (ip, port)) = (await_count(&consul, 1).remove(0), node.alloc("slow").ports()["http"].clone());
    assert_eq!(
        json!([found["Tags"], found["Address"], found["Port"], found["Meta"]["port"]]),
        json!([["job-slow"], ip, port, port.to_string()])
    );

    drop(consul);
    let consul = need!(Consul::start(&node));
    consul.put("agent/service/register", r#"{"ID": "_nomad-task-foreign", "Name": "foreign"}"#);
    await_count(&consul, 1);
    node.cli(&["stop", "--detach", "slow"]).success();
    await_count(&consul, 0);
    assert_eq!(node.alloc("slow").main().state, "running");

    ["crashes", "torn"].into_iter().for_each(|name| node.submit(job(name, "")));
    await_count(&consul, 2);
    node.kill_both();
    node.puppet("crashes").ends("exit 1");
    node.start_agent();
    assert_eq!(await_count(&consul, 1)[0]["Tags"], json!(["job-torn"]));
    node.cli(&["teardown"]).success();
    assert_eq!((consul.services("web").len(), consul.services("foreign").len()), (0, 1));
}

#[test]
fn checks_gate_a_deployment_and_restart_a_task_at_the_cost_of_an_attempt() {
    let node = need!(Node::start(""));
    let consul = need!(Consul::start(&node));
    let server = "mkdir -p local/site; cd local/site; exec busybox httpd -f -p $NOMAD_ADDR_http";
    let http = "type = \"http\"\npath = \"/ready\"";
    let script = "type = \"script\"\ncommand = \"sh\"\nargs = [\"-c\", \"cat local/site/ready || exit 2\"]";
    let jobs = [("nomad-http", "nomad", http), ("consul-http", "consul", http), ("script", "consul", script)];
    for (name, provider, probe) in jobs {
        let checks = check("type = \"tcp\"") + &check(&format!("name = \"ready\"\n{probe}"));
        let task = Task::shell(server).with("kill_signal = \"SIGTERM\"").with(&service(provider, &checks));
        node.submit(Job::service(name, task).port_with("http", "").update(DEPLOYED));
        let restarts = check("type = \"tcp\"\ncheck_restart {\nlimit = 2\ngrace = \"100ms\"\n}");
        if probe == http {
            let deaf = listener().with(&service(provider, &restarts));
            node.submit(
                Job::service(&format!("deaf-{provider}"), deaf)
                    .port_with("http", "")
                    .restart(1, "10ms", "10m", "fail"),
            );
        }
    }
    for (name, ..) in jobs {
        wait_until("one check to pass and one to fail", || {
            let table = node.cli(&["checks", name]).text();
            table.contains("success")
                && table.lines().any(|line| line.contains(" ready ") && line.contains("failure"))
        });
        assert_eq!(node.alloc(name).healthy(), None);
        // All at once, since Consul is slow to take a change in a check's output alone.
        let site = node.alloc_dir(&node.alloc(name)).join("main/local/site");
        std::fs::write(site.join("draft"), "fine").unwrap();
        std::fs::rename(site.join("draft"), site.join("ready")).unwrap();
    }
    for (name, ..) in jobs {
        node.await_alloc(name, "health", |alloc| alloc.healthy() == Some(true));
    }
    let checks: Value = node.json(&["checks", "--json", "nomad-http"]);
    assert_mentions!(checks, r#""Check":"ready""#, r#""Status":"success""#);
    wait_until("Consul to hear of the script", || {
        consul.get("health/state/passing").to_string().contains("\"Output\":\"fine\"")
    });
    for name in ["deaf-nomad", "deaf-consul"] {
        let alloc = node.await_status(name, "failed");
        assert_mentions!(alloc.main().all("Killing")[0].display_message, "check", "is failing");
        assert_eq!(alloc.main().restarts, 1);
    }
}

#[test]
fn a_frozen_consul_restarts_nothing_and_delays_no_stop() {
    let node = need!(Node::start(""));
    let consul = need!(Consul::start(&node));
    // A probe that the freeze catches must not time out, which would be a true failure.
    let tolerant =
        "type = \"tcp\"\ninterval = \"1s\"\ntimeout = \"60s\"\ncheck_restart {\nlimit = 1\ngrace = \"3s\"\n}";
    let checked = service("consul", &format!("check {{\n{tolerant}\n}}"));
    for (name, port) in [("stays", 8001), ("goes", 8002)] {
        let task = Task::workload(&[&format!("answer {name} tcp 0.0.0.0:{port}"), "hold"]).with(&checked);
        node.submit(Job::service(name, task).port_with("http", &format!("static = {port}")).update(DEPLOYED));
    }
    ["stays", "goes"]
        .iter()
        .for_each(|name| _ = node.await_alloc(name, "health", |alloc| alloc.healthy() == Some(true)));
    consul.process().signal(Signal::SIGSTOP);
    node.cli(&["stop", "goes"]).success();
    node.await_log("services in Consul may be out of date");
    consul.process().signal(Signal::SIGCONT);
    wait_until("the late deregistration", || consul.services("web").len() == 1);
    assert_eq!((&*node.alloc("stays").client_status, node.alloc("stays").main().restarts), ("running", 0));
}

#[test]
fn a_template_follows_local_services_at_the_addresses_of_each_mode() {
    let node = need!(Node::start(""));
    let _engine = need!(Engine::start(&node));
    let data = r#"{{ range nomadService "web" }}{{ .Address }}:{{ .Port }}{{ end }}"#;
    node.submit(Job::service("reader", listener().template("local/web", data, "change_mode = \"noop\"")));
    node.await_output("reader", "up\n");
    let file = node.alloc_dir(&node.alloc("reader")).join("main/local/web");
    let server = |name| {
        Task::workload(&[&format!("answer {name} tcp 0.0.0.0:80"), "hold"]).with("kill_timeout = \"10ms\"")
    };
    let container =
        server("driver").on(Driver::Docker, &node).with(&service("nomad", "address_mode = \"driver\""));
    let bridged =
        Job::service("alloc", server("alloc")).bridged().with(service("nomad", "address_mode = \"alloc\""));
    for job in [Job::service("driver", container), bridged] {
        let name = job.name().to_owned();
        node.submit(job.port_with("http", "to = 80"));
        let address = wait_for("its address", || Some(read(&file)).filter(|text| !text.is_empty()));
        assert!(address.starts_with("172.") && await_answer(&address) == name, "{address}");
        node.cli(&["stop", &name]).success();
        await_file(&node, "reader", "local/web", "");
    }
}

#[test]
fn a_groups_local_service_goes_before_the_groups_shutdown_delay() {
    let node = need!(Node::start(""));
    let data = r#"{{ len (nomadService "web") }}"#;
    node.submit(Job::service("reader", listener().template("local/web", data, "change_mode = \"noop\"")));
    let job = Job::service("slow", listener()).with(service("nomad", "")).with("shutdown_delay = \"1h\"");
    node.submit(job.port_with("http", ""));
    node.await_status("slow", "running");
    await_file(&node, "reader", "local/web", "1");

    node.cli(&["stop", "--detach", "slow"]).success();

    await_file(&node, "reader", "local/web", "0");
    assert_eq!(node.alloc("slow").main().state, "running");
}

#[test]
fn script_checks_and_change_scripts_run_inside_an_isolated_task() {
    let node = need!(Node::start(""));
    let (_consul, _engine) = (need!(Consul::start(&node)), need!(Engine::start(&node)));
    // Only from inside is the task's directory at this path.
    let changed = "change_mode = \"script\"\nchange_script {\ncommand = \"sh\"\nargs = [\"-c\", \"cat /local/v > /local/seen\"]\n}";
    let seen = "type = \"script\"\ninterval = \"1s\"\ntimeout = \"30s\"\ncommand = \"sh\"\nargs = [\"-c\", \"cat /local/seen || exit 2\"]";
    let drivers = [("exec", Driver::Exec), ("docker", Driver::Docker)];
    node.cli(&["var", "put", "v", "k=1"]).success();
    for (name, driver) in drivers {
        let task = Task::workload(&["hold"]).on(driver, &node);
        let task = task.template("local/v", r#"{{ (nomadVar "v").k }}"#, changed);
        let task = task.with(&service("consul", &format!("check {{\n{seen}\n}}")));
        node.submit(Job::service(name, task).port_with("http", "").update(DEPLOYED));
        assert_eq!(node.await_status(name, "running").healthy(), None);
    }

    node.cli(&["var", "put", "v", "k=2"]).success();

    for (name, _) in drivers {
        await_file(&node, name, "local/seen", "2");
        node.await_alloc(name, "health", |alloc| alloc.healthy() == Some(true));
    }
}
