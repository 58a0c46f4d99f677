//! Job files, written as HCL.

use std::fmt::{self, Display, Write};

use crate::Node;

/// A job of one group, named `group`. Unless told otherwise, its tasks are never restarted, its
/// allocations are never rescheduled, and a new version replaces them all at once with no deployment.
#[derive(Clone)]
pub struct Job {
    name: String,
    kind: String,
    head: String,
    restart: String,
    reschedule: Option<String>,
    update: Option<String>,
    ports: String,
    body: String,
}

impl Job {
    pub fn new(kind: &str, name: &str, task: Task) -> Self {
        let job = Self {
            name: name.into(),
            kind: kind.into(),
            head: String::new(),
            restart: String::new(),
            reschedule: matches!(kind, "service" | "batch").then(|| "attempts = 0\nunlimited = false".into()),
            update: (kind == "service").then(|| "max_parallel = 0".into()),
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

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Adds a task, or any HCL, to the group.
    pub fn with(mut self, hcl: impl Display) -> Self {
        let _ = writeln!(self.body, "{hcl}");
        self
    }

    /// Adds HCL to the job itself, outside the group.
    pub fn with_top(mut self, hcl: &str) -> Self {
        let _ = writeln!(self.head, "{hcl}");
        self
    }

    /// Replaces the contents of the `reschedule` block.
    pub fn reschedule(mut self, hcl: &str) -> Self {
        self.reschedule = Some(hcl.into());
        self
    }

    /// Replaces the contents of the `update` block.
    pub fn update(mut self, hcl: &str) -> Self {
        self.update = Some(hcl.into());
        self
    }

    /// Leaves out `reschedule` and `update`, so that Nomad's defaults apply.
    pub fn default_policies(self) -> Self {
        Self { reschedule: None, update: None, ..self }
    }

    pub fn restart(mut self, attempts: u32, delay: &str, interval: &str, mode: &str) -> Self {
        self.restart =
            format!("attempts = {attempts}\ndelay = {delay:?}\ninterval = {interval:?}\nmode = {mode:?}");
        self
    }

    /// Adds HCL to the group's `network` block.
    pub fn network(mut self, hcl: &str) -> Self {
        let _ = writeln!(self.ports, "{hcl}");
        self
    }

    pub fn bridged(self) -> Self {
        self.network("mode = \"bridge\"")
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
        let Self { name, kind, head, restart, reschedule, update, ports, body } = self;
        writeln!(f, "job {name:?} {{\ntype = {kind:?}\n{head}group \"group\" {{\nrestart {{\n{restart}\n}}")?;
        for (block, contents) in [("reschedule", reschedule), ("update", update)] {
            if let Some(contents) = contents {
                writeln!(f, "{block} {{\n{contents}\n}}")?;
            }
        }
        if !ports.is_empty() {
            writeln!(f, "network {{\n{ports}}}")?;
        }
        for volume in
            ["shared", "programs"].into_iter().filter(|volume| body.contains(&format!("volume = {volume:?}")))
        {
            writeln!(f, "volume {volume:?} {{\ntype = \"host\"\nsource = {volume:?}\n}}")?;
        }
        writeln!(f, "{body}}}\n}}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    RawExec,
    Exec,
    Docker,
    Named(&'static str),
}

impl Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RawExec => "raw_exec",
            Self::Exec => "exec",
            Self::Docker => "docker",
            Self::Named(name) => name,
        })
    }
}

/// A task, named `main` and run by `raw_exec` unless told otherwise.
#[derive(Clone)]
pub struct Task {
    driver: Driver,
    name: String,
    config: String,
    body: String,
}

impl Task {
    pub fn command(command: &str, args: &[&str]) -> Self {
        let config = format!("command = {command:?}\nargs = {args:?}\n");
        Self { driver: Driver::RawExec, name: "main".into(), config, body: String::new() }
    }

    pub fn workload(steps: &[&str]) -> Self {
        Self::command(&crate::workload().to_string_lossy(), steps)
    }

    pub fn shell(script: &str) -> Self {
        Self::command("/bin/sh", &["-c", script])
    }

    /// A container of this image, with only what the test adds.
    pub fn image(image: &str) -> Self {
        Self {
            driver: Driver::Docker,
            name: "main".into(),
            config: format!("image = {image:?}\n"),
            body: String::new(),
        }
    }

    /// A task of another driver, with this in its `config`.
    pub fn of(driver: &'static str, config: &str) -> Self {
        Self {
            driver: Driver::Named(driver),
            name: "main".into(),
            config: format!("{config}\n"),
            body: String::new(),
        }
    }

    /// With no volumes. A container is of the test image.
    pub fn by(self, driver: Driver) -> Self {
        let task = Self { driver, ..self };
        if driver == Driver::Docker { task.with_config(&format!("image = {:?}", crate::IMAGE)) } else { task }
    }

    /// The same, with the test programs and the node's `shared` directory where the host has them.
    pub fn on(self, driver: Driver, node: &Node) -> Self {
        let volumes = [("shared", node.path("shared")), ("programs", crate::workload().with_file_name(""))];
        let needed = volumes.into_iter().filter(|_| driver != Driver::RawExec);
        needed.fold(self.by(driver), |task, (volume, path)| {
            task.with(&format!("volume_mount {{\nvolume = {volume:?}\ndestination = {path:?}\n}}"))
        })
    }

    pub fn named(mut self, name: &str) -> Self {
        self.name = name.into();
        self
    }

    pub fn with(mut self, hcl: &str) -> Self {
        let _ = writeln!(self.body, "{hcl}");
        self
    }

    /// A change in it is acted on at once.
    pub fn template(self, destination: &str, data: &str, hcl: &str) -> Self {
        let wait = if hcl.contains("wait") { "" } else { "wait { min = \"0s\" }" };
        self.with(&format!(
            "template {{\ndestination = {destination:?}\ndata = {data:?}\nsplay = \"0s\"\n{wait}\n{hcl}\n}}"
        ))
    }

    /// Makes it a `prestart`, `poststart` or `poststop` task that runs to its end.
    pub fn hook(self, hook: &str) -> Self {
        self.with(&format!("lifecycle {{ hook = {hook:?} }}"))
    }

    pub fn sidecar(self, hook: &str) -> Self {
        self.with(&format!("lifecycle {{\nhook = {hook:?}\nsidecar = true\n}}"))
    }

    pub fn with_config(mut self, hcl: &str) -> Self {
        let _ = writeln!(self.config, "{hcl}");
        self
    }
}

impl Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { driver, name, config, body } = self;
        write!(f, "task {name:?} {{\ndriver = \"{driver}\"\nconfig {{\n{config}}}\n{body}}}")
    }
}
