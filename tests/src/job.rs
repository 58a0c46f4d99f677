//! Job files, written as HCL.

use std::fmt::{self, Display, Write};

/// A job of one group, named `group`. Unless told otherwise, its tasks are never restarted.
#[derive(Clone)]
pub struct Job {
    name: String,
    kind: String,
    restart: String,
    ports: String,
    body: String,
}

impl Job {
    pub fn new(kind: &str, name: &str, task: Task) -> Self {
        let job = Self {
            name: name.into(),
            kind: kind.into(),
            restart: String::new(),
            ports: String::new(),
            body: String::new(),
        };
        job.restart(0, "1s", "10m", "fail").with(task)
    }

    pub fn service(name: &str, task: Task) -> Self {
        Self::new("service", name, task)
    }

    pub fn batch(name: &str, task: Task) -> Self {
        Self::new("batch", name, task)
    }

    /// Adds a task, or any HCL, to the group.
    pub fn with(mut self, hcl: impl Display) -> Self {
        let _ = writeln!(self.body, "{hcl}");
        self
    }

    pub fn restart(mut self, attempts: u32, delay: &str, interval: &str, mode: &str) -> Self {
        self.restart =
            format!("attempts = {attempts}\ndelay = {delay:?}\ninterval = {interval:?}\nmode = {mode:?}");
        self
    }

    pub fn port_with(mut self, label: &str, hcl: &str) -> Self {
        let _ = writeln!(self.ports, "port {label:?} {{\n{hcl}\n}}");
        self
    }

    /// Static ports, labelled `p<number>`.
    pub fn ports(self, ports: &[u16]) -> Self {
        ports.iter().fold(self, |job, port| job.port_with(&format!("p{port}"), &format!("static = {port}")))
    }

    /// Dynamic ports, labelled from `d0`.
    pub fn dynamic_ports(self, count: usize) -> Self {
        (0..count).fold(self, |job, index| job.port_with(&format!("d{index}"), ""))
    }
}

impl Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, kind, restart, ports, body } = self;
        writeln!(f, "job {name:?} {{\ntype = {kind:?}\ngroup \"group\" {{\nrestart {{\n{restart}\n}}")?;
        if !ports.is_empty() {
            writeln!(f, "network {{\n{ports}}}")?;
        }
        writeln!(f, "{body}}}\n}}")
    }
}

/// A `raw_exec` task, named `main` unless renamed.
#[derive(Clone)]
pub struct Task {
    name: String,
    config: String,
    body: String,
}

impl Task {
    pub fn command(command: &str, args: &[&str]) -> Self {
        let config = format!("command = {command:?}\nargs = {args:?}\n");
        Self { name: "main".into(), config, body: String::new() }
    }

    pub fn workload(steps: &[&str]) -> Self {
        Self::command(&crate::workload().to_string_lossy(), steps)
    }

    pub fn shell(script: &str) -> Self {
        Self::command("/bin/sh", &["-c", script])
    }

    pub fn named(mut self, name: &str) -> Self {
        self.name = name.into();
        self
    }

    pub fn with(mut self, hcl: &str) -> Self {
        let _ = writeln!(self.body, "{hcl}");
        self
    }

    pub fn with_config(mut self, hcl: &str) -> Self {
        let _ = writeln!(self.config, "{hcl}");
        self
    }
}

impl Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, config, body } = self;
        write!(f, "task {name:?} {{\ndriver = \"raw_exec\"\nconfig {{\n{config}}}\n{body}}}")
    }
}
