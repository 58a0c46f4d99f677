//! A small healthy service, which no other job may harm.

use std::cell::Cell;
use std::time::Duration;

use crate::{Endpoint, Job, Node, Task, scaled_timeout, wait_until};

pub struct Bystander<'a> {
    node: &'a Node,
    restarts: Cell<u64>,
}

impl<'a> Bystander<'a> {
    /// One failure of its check restarts it, which [`Bystander::assert_unharmed`] would notice.
    pub fn job(node: &Node) -> Job {
        let steps = ["answer up tcp 0.0.0.0:7999 reuseaddr", &node.puppet("bystander").obey()];
        let check = "type = \"tcp\"\ninterval = \"1s\"\ntimeout = \"5s\"\ncheck_restart {\nlimit = 1\ngrace = \"5s\"\n}";
        let service = format!(
            "service {{\nname = \"bystander\"\nprovider = \"nomad\"\nport = \"p7999\"\ncheck {{\n{check}\n}}\n}}"
        );
        Job::service("bystander", Task::workload(&steps))
            .ports(&[7999])
            .with(service)
            .restart(1000, "0s", "1h", "fail")
    }

    #[track_caller]
    pub fn start(node: &'a Node) -> Self {
        node.submit(Self::job(node));
        Self::adopt(node)
    }

    /// For one that the test has submitted itself.
    #[track_caller]
    pub fn adopt(node: &'a Node) -> Self {
        let this = Self { node, restarts: Cell::new(0) };
        node.puppet("bystander").process();
        this.await_passing_check();
        this
    }

    /// Asserts that it has kept running, that it restarts promptly, that its check passes, and that health answers.
    #[track_caller]
    pub fn assert_unharmed(&self) {
        let node = self.node;
        assert_eq!(node.alloc("bystander").main().restarts, self.restarts.get(), "it was restarted");
        assert!(node.http("GET", "/v1/agent/health").1.contains("\"ok\""));
        node.puppet("bystander").ends("exit 1");
        self.restarts.set(self.restarts.get() + 1);
        let alloc = node.await_alloc("bystander", "restart", |alloc| {
            alloc.main().restarts == self.restarts.get() && alloc.main().state == "running"
        });
        let last = |kind| alloc.main().all(kind).last().expect(kind).time();
        let delay = last("Started").saturating_sub(last("Terminated"));
        assert!(delay < scaled_timeout(Duration::from_secs(10)), "its restart took {delay:?}");
        self.await_passing_check();
    }

    #[track_caller]
    fn await_passing_check(&self) {
        let route = format!("/v1/client/allocation/{}/checks", self.node.alloc("bystander").id);
        let api = Endpoint::Socket(self.node.api_socket());
        wait_until("the bystander's check to pass", || api.call("GET", &route, "").contains("\"success\""));
    }
}
