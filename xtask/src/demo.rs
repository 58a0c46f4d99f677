//! A narrated tour, in a network namespace and a data directory of its own.

use std::fs::Permissions;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use rustix::thread::UnshareFlags;
use serde_json::Value;

use crate::host;

const PORT: u16 = 8080;

#[derive(clap::Args)]
pub struct Args {
    /// Leave no time to read
    #[arg(long)]
    pub quick: bool,
}

pub fn run(args: &Args) -> Result<()> {
    host::require_root("the demo makes cgroups and loads BPF programs")?;
    host::apt_install(&["iproute2"])?;
    let binary = match args.quick {
        true => crate::executables::build_taskward(),
        false => host::build(&["--package=taskward"]),
    }?;
    let pause = Duration::from_millis(if args.quick { 0 } else { 2000 });

    // Ctrl-C ends the tour through its clean-up.
    let interrupted = Arc::new(AtomicBool::new(false));
    let handler = signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&interrupted))?;
    // On a thread of its own, since a network namespace is a thread's.
    let tour = std::thread::spawn(move || {
        // SAFETY: only the network namespace is unshared, and no descriptor table.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }
            .context("make a network namespace")?;
        host::run(Command::new("ip").args(["link", "set", "lo", "up"]))?;
        let mut demo = Demo { binary, dir: tempfile::tempdir()?, agent: None, pause, interrupted };
        demo.exit_survives()?;
        demo.killer_is_named()?;
        demo.collision_is_named()?;
        demo.narrate("That is all. `taskward teardown` now removes every process, cgroup, mount and pin.")
    });
    let result = tour.join().ok().context("the demo panicked")?;
    signal_hook::low_level::unregister(handler);
    signal_hook::flag::register_conditional_default(
        signal_hook::consts::SIGINT,
        Arc::new(AtomicBool::new(true)),
    )?;
    result
}

struct Demo {
    binary: PathBuf,
    dir: tempfile::TempDir,
    agent: Option<Child>,
    pause: Duration,
    interrupted: Arc<AtomicBool>,
}

impl Demo {
    fn exit_survives(&mut self) -> Result<()> {
        self.narrate("Start an agent, and give it a batch job that exits with 42 when it is told to.")?;
        self.start_agent()?;
        let script = "until [ -e $NOMAD_ALLOC_DIR/../../../../go ]; do sleep 0.1; done; exit 42";
        self.submit("report", "batch", "", script)?;
        let task =
            self.await_event("report", "Started")?["Details"]["pid"].as_str().unwrap_or_default().to_owned();
        self.show(&["why", "report"])?;

        self.narrate(
            "Kill the agent and the supervisor with SIGKILL. The task lives on, with nobody above it.",
        )?;
        let supervisor = std::fs::read_to_string(self.dir.path().join("data/supervisor.pid"))?;
        let open = |pid: &str| {
            anyhow::Ok(pidfd_open(Pid::from_raw(pid.trim().parse()?).context("pid 0")?, PidfdFlags::empty())?)
        };
        let (supervisor, task) = (open(&supervisor)?, open(&task)?);
        self.kill_agent()?;
        pidfd_send_signal(&supervisor, Signal::KILL)?;
        self.wait("the supervisor to die", || has_exited(&supervisor))?;

        self.narrate("Let the task exit. No process of ours is there to see it.")?;
        std::fs::write(self.dir.path().join("go"), "")?;
        self.wait("the task to exit", || has_exited(&task))?;

        self.narrate(
            "Start a new agent. The kernel kept the exit code and the time, and nothing runs twice.",
        )?;
        self.start_agent()?;
        let exit = self.await_event("report", "Terminated")?;
        self.show(&["status", "report"])?;
        ensure!(exit["ExitCode"] == 42, "the exit was not recorded; see `taskward doctor`");
        Ok(())
    }

    fn killer_is_named(&mut self) -> Result<()> {
        self.narrate("Start a service. A script then kills it with SIGKILL, and exits.")?;
        self.submit("cache", "service", "", "echo ready; exec sleep 60")?;
        let task =
            self.await_event("cache", "Started")?["Details"]["pid"].as_str().unwrap_or_default().to_owned();
        let script = self.dir.path().join("deploy.sh");
        std::fs::write(&script, "#!/bin/sh\nkill -9 $1\n")?;
        std::fs::set_permissions(&script, Permissions::from_mode(0o755))?;
        println!("\n$ ./deploy.sh {task}");
        host::run(Command::new(script).arg(task))?;

        self.narrate("The kernel has recorded who it was.")?;
        let exit = self.await_event("cache", "Terminated")?;
        self.show(&["why", "cache"])?;
        ensure!(
            exit["Details"]["sender_command"] == "deploy.sh",
            "the sender was not recorded; see `taskward doctor`"
        );
        Ok(())
    }

    fn collision_is_named(&mut self) -> Result<()> {
        self.narrate(&format!(
            "Now this demo takes port {PORT} itself, and submits a service that needs it."
        ))?;
        let squatter = TcpListener::bind(("127.0.0.1", PORT))?;
        self.submit("web", "service", &format!("port \"http\" {{ static = {PORT} }}"), "exec sleep 60")?;
        let collision = self.await_event("web", "Port Collision")?;
        self.show(&["why", "web"])?;
        self.show(&["ports"])?;
        let own_pid = std::process::id().to_string();
        ensure!(collision["Details"]["holder_pid"] == own_pid, "the wrong holder was named");

        self.narrate("Give the port up. The service starts by itself, with no restart attempt spent.")?;
        drop(squatter);
        self.await_event("web", "Started")?;
        self.show(&["status", "web"])
    }

    fn narrate(&self, text: &str) -> Result<()> {
        std::thread::sleep(self.pause);
        println!("\n# {text}");
        self.wait("the reader", || true)
    }

    fn taskward(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command
            .args(args)
            .env("TASKWARD_DATA_DIR", self.dir.path().join("data"))
            .current_dir(self.dir.path());
        command
    }

    fn show(&self, args: &[&str]) -> Result<()> {
        println!("\n$ taskward {}", args.join(" "));
        host::run(&mut self.taskward(args))
    }

    fn submit(&self, name: &str, kind: &str, ports: &str, script: &str) -> Result<()> {
        let file = format!("{name}.nomad.hcl");
        let job = format!(
            r#"job "{name}" {{
              type = "{kind}"
              group "main" {{
                restart {{ attempts = 0 }}
                reschedule {{
                  attempts  = 0
                  unlimited = false
                }}
                network {{
                  {ports}
                }}
                task "main" {{
                  driver = "raw_exec"
                  config {{
                    command = "/bin/sh"
                    args    = ["-c", "{script}"]
                  }}
                }}
              }}
            }}"#
        );
        std::fs::write(self.dir.path().join(&file), job)?;
        self.show(&["run", "--detach", &file])
    }

    fn start_agent(&mut self) -> Result<()> {
        println!("\n$ taskward agent &");
        self.agent = Some(self.taskward(&["agent"]).stderr(Stdio::null()).spawn()?);
        self.wait("the agent; see `taskward doctor`", || {
            self.taskward(&["status"]).output().is_ok_and(|out| out.status.success())
        })
    }

    fn kill_agent(&mut self) -> Result<()> {
        if let Some(mut agent) = self.agent.take() {
            agent.kill()?;
            agent.wait()?;
        }
        Ok(())
    }

    fn await_event(&self, job: &str, kind: &str) -> Result<Value> {
        let find = || {
            let status: Value =
                serde_json::from_slice(&self.taskward(&["status", job, "--json"]).output().ok()?.stdout)
                    .ok()?;
            status[0]["TaskStates"]["main"]["Events"]
                .as_array()?
                .iter()
                .find(|event| event["Type"] == kind)
                .cloned()
        };
        self.wait(&format!("a {kind} event of {job}"), || find().is_some())?;
        find().context("the agent went away")
    }

    fn wait(&self, what: &str, done: impl Fn() -> bool) -> Result<()> {
        let start = Instant::now();
        loop {
            ensure!(!self.interrupted.load(Ordering::Relaxed), "interrupted");
            if done() {
                return Ok(());
            }
            ensure!(start.elapsed() < Duration::from_secs(20), "gave up waiting for {what}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

fn has_exited(pidfd: &impl std::os::fd::AsFd) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

impl Drop for Demo {
    fn drop(&mut self) {
        if let Err(error) =
            self.kill_agent().and_then(|()| host::run(self.taskward(&["teardown"]).stdout(Stdio::null())))
        {
            eprintln!("warning: the demo's clean-up failed: {error:#}");
        }
    }
}
