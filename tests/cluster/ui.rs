//! Nomad's own UI, which a server serves, in a real browser.

use taskward_tests::{Browser, Cluster, Job, Signal, need, wait_until};

#[test]
fn the_ui_shows_live_logs_a_file_statistics_and_a_cause_of_death() {
    // The browser asks the node first, is refused, and falls back on the server.
    let cluster = need!(Cluster::start("advertise { http = \"127.0.0.1\" }"));
    let mut browser = need!(Browser::start(&cluster));
    cluster.register(Job::service("web", cluster.puppet_task("web")));
    let (id, web) = (cluster.await_one("web", "running").id, cluster.puppet("web"));
    let page = |path: &str| format!("http://127.0.0.1:5646/ui/allocations/{id}/main{path}");
    web.does("sh echo earlier output; echo its contents > local/note.txt");

    browser.open(&page("/logs"));
    browser.sees("earlier output");
    web.does("sh echo later output");
    browser.sees("later output");
    browser.open(&page("/fs/local/note.txt"));
    browser.sees("its contents");
    browser.open(&page(""));
    browser.sees("/ 300 MiB");
    let memory = r"parseFloat(document.body.innerText.match(/([\d.]+) .iB\s*\/ 300 MiB/)?.[1])";
    wait_until("its memory", || browser.evaluate(memory).as_f64() > Some(0.0));
    web.process().signal(Signal::SIGKILL);
    browser.sees("SIGKILL");
    if cluster.bpf().is_ok() {
        browser.sees(&format!("pid {}", std::process::id()));
    }
}
