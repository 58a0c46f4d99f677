//! The command line.

/// Like `println!`, but a failure to write is left to [`output`].
macro_rules! say {
    () => { say!("") };
    ($($argument:tt)*) => {
        crate::cli::output::write(format!("{}\n", format_args!($($argument)*)).as_bytes())
    };
}

/// Like `eprintln!`, but a reader that has gone away is no error.
macro_rules! remark {
    ($($argument:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), $($argument)*);
    }};
}

mod client;
mod control;
mod dashes;
mod deployment;
mod dev;
mod doctor;
mod events;
mod exec;
mod format;
mod inspect;
mod internal;
mod job_file;
mod logs;
mod manual;
mod output;
mod plan;
mod preflight;
mod progress;
mod restart;
mod serve;
mod stats;
mod target;
mod var;
mod versions;
mod why;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{CommandFactory, Parser, Subcommand};
use taskward_runtime::blocking::block_on;
use taskward_supervisor::layout::Layout;

use self::client::Client;
use self::job_file::JobFile;
use crate::MakeDrivers;
use crate::daemon::systemd::DATA_LINK;

const DEFAULT_DATA_DIR: &str = "/var/lib/taskward";

const EXIT_STATUS: &str = "\
Exit status:
  0  Success, also when the reader of the output has gone away
  1  A failure: of the job, of the request, or to reach an agent
  2  Bad usage
`exec` exits with its command's status.";

/// A failure that has been shown already.
#[derive(Debug, thiserror::Error)]
#[error("see above")]
struct Reported;

/// Runs Nomad jobs on this machine, and always knows whether they live, how they died and who holds their ports
#[derive(Parser)]
#[command(name = "taskward", version, after_help = EXIT_STATUS)]
struct Cli<C: Subcommand> {
    /// The agent's data directory [default: that of taskward.service, or /var/lib/taskward]
    #[arg(long, global = true, env = "TASKWARD_DATA_DIR", value_name = "PATH")]
    data_dir: Option<PathBuf>,
    #[command(subcommand)]
    command: C,
}

#[derive(clap::Args)]
struct Configuration {
    /// A configuration file, or a directory of them; later ones override earlier ones
    #[arg(long = "config", value_name = "PATH")]
    paths: Vec<PathBuf>,
}

#[derive(clap::Args)]
struct Follow {
    /// Return as soon as the change is accepted
    #[arg(long)]
    detach: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon in the foreground. Ending it leaves tasks running
    Agent {
        #[command(flatten)]
        config: Configuration,
        #[command(flatten)]
        role: serve::Role,
    },
    /// Run one job on a throwaway agent, show its events and output, and remove everything
    Dev {
        #[command(flatten)]
        file: job_file::Args,
        #[command(flatten)]
        config: Configuration,
    },
    /// Submit a job, or all in a folder, and follow it until it is running or, if a batch job, has ended
    Run {
        #[command(flatten)]
        file: job_file::Args,
        /// Return as soon as the job is accepted
        #[arg(long)]
        detach: bool,
    },
    /// Show what `run` would change, and which allocations it would replace. Changes nothing
    Plan {
        #[command(flatten)]
        file: job_file::Args,
        /// Print Nomad's JSON for each job
        #[arg(long)]
        json: bool,
    },
    /// Stop a job, and wait for its tasks to end
    Stop {
        job: String,
        /// Also forget the job and its versions, and remove its allocations with their output
        #[arg(long)]
        purge: bool,
        /// Return as soon as the stop is accepted
        #[arg(long)]
        detach: bool,
    },
    /// Run a stopped job again, as it was
    Start {
        job: String,
        #[command(flatten)]
        follow: Follow,
    },
    /// Change how many allocations a group has
    Scale {
        job: String,
        /// The count, after the group's name if the job has several
        #[arg(value_name = "[GROUP] COUNT", required = true, num_args = 1..=2)]
        words: Vec<String>,
        #[command(flatten)]
        follow: Follow,
    },
    /// List a job's versions
    History {
        job: String,
        /// Also show what each version changed
        #[arg(short = 'p', long)]
        diff: bool,
        /// Print the versions as Nomad's JSON
        #[arg(long)]
        json: bool,
    },
    /// Go back to an earlier version of a job
    Revert {
        job: String,
        /// [default: the last stable one before the current]
        version: Option<u64>,
        #[command(flatten)]
        follow: Follow,
    },
    /// Show, promote or fail a job's deployment
    #[command(subcommand)]
    Deployment(deployment::Command),
    /// Run a periodic job now, and follow it to its end
    Launch {
        job: String,
        #[command(flatten)]
        follow: Follow,
    },
    /// Show all jobs, or the allocations and events of one
    Status {
        #[arg(value_name = "JOB|ALLOC")]
        target: Option<String>,
        /// Print the allocations as Nomad's JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a task's output
    Logs(logs::Args),
    /// Print what has happened to tasks, oldest first
    Events(events::Args),
    /// Run a command beside a running task, in its cgroup and with its user and environment
    Exec(exec::Args),
    /// Restart tasks at no cost in restart attempts: those of a service one allocation at a time
    Restart(restart::Args),
    /// Send a signal to a task's main process, or to those of all
    Signal {
        #[arg(value_name = "JOB|ALLOC")]
        target: String,
        task: Option<String>,
        /// Such as SIGHUP
        #[arg(short, long)]
        signal: String,
    },
    /// Run a parameterized job once, and follow it to its end
    Dispatch {
        job: String,
        #[arg(long, value_name = "K=V", value_parser = job_file::assignment)]
        meta: Vec<(String, String)>,
        /// `-` is standard input
        #[arg(long, value_name = "FILE")]
        payload: Option<PathBuf>,
        /// Return as soon as it is accepted
        #[arg(long)]
        detach: bool,
    },
    /// Remove the directories of all ended allocations now, and keep only the end of their output
    Gc,
    /// Say what a job or an allocation waits for, what is wrong with it or why it ended, and what to do
    Why {
        /// [default: everything on the node that needs attention]
        #[arg(value_name = "JOB|ALLOC")]
        target: Option<String>,
        /// Print the job's notes and an object for each task
        #[arg(long)]
        json: bool,
    },
    /// Show leases, who really holds each port, and conflicts
    Ports {
        /// Print the leases and the binds as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the CPU and memory that running tasks use now, and how long they wait for them
    Stats {
        #[arg(value_name = "JOB|ALLOC")]
        target: String,
        /// Print Nomad's JSON for each allocation, by its id
        #[arg(long)]
        json: bool,
    },
    /// Keep the variables that templates read with `nomadVar`
    Var(var::Args),
    /// Show what the checks of services have last found
    Checks {
        #[arg(value_name = "JOB|ALLOC")]
        target: String,
        /// Print Nomad's JSON for each allocation, by its id
        #[arg(long)]
        json: bool,
    },
    /// Check a job file. Needs no agent
    Validate {
        #[command(flatten)]
        file: job_file::Args,
        /// Print the job as Nomad's JSON, before defaults
        #[arg(long)]
        json: bool,
        /// Also fail if the job uses something that Taskward would refuse
        #[arg(long)]
        strict: bool,
    },
    /// Check what this host supports, and say how to fix what it lacks
    Doctor {
        #[command(flatten)]
        config: Configuration,
        /// Print an array with an object for each check
        #[arg(long)]
        json: bool,
    },
    /// Beside Nomad's client, list what would break or differ if Taskward took its place. Changes nothing
    Preflight {
        #[command(flatten)]
        config: Configuration,
        #[command(flatten)]
        args: preflight::Args,
    },
    /// Stop every task in its proper order before the machine goes down. Services return with the next agent
    Shutdown,
    /// Kill everything of this data directory, and remove its cgroups, mounts and pins
    Teardown,
    /// Print the script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

pub fn main(drivers: MakeDrivers) -> ExitCode {
    let result = match Cli::try_parse() {
        Ok(Cli { data_dir, command }) => internal::run(command, &data_dir.unwrap_or_else(usual_data_dir)),
        Err(_) => dispatch(
            Cli::parse_from(dashes::complete(Cli::<Command>::command(), std::env::args_os().collect())),
            drivers,
        ),
    };
    match result.and_then(|()| output::outcome()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<Reported>() => ExitCode::FAILURE,
        Err(error) => {
            // Diagnostics about a file come with their own heading.
            let text = format!("{error:#}");
            remark!("{}{}", if text.starts_with("error: ") { "" } else { "error: " }, text.trim_end());
            ExitCode::FAILURE
        }
    }
}

fn dispatch(Cli { data_dir: given, command }: Cli<Command>, drivers: MakeDrivers) -> Result<()> {
    let data_dir = given.clone().unwrap_or_else(usual_data_dir);
    let client = Client::new(&data_dir);
    match command {
        Command::Agent { config, role } => serve::agent(given, &config.paths, role, drivers),
        Command::Shutdown => serve::shutdown(&data_dir, drivers),
        Command::Completions { shell } => manual::completions(shell),
        Command::Dev { file, config } => dev::run(&file, &config.paths, given),
        Command::Validate { file, json, strict } => {
            JobFile::read_all(&file)?.iter().try_for_each(|file| file.validate(json, strict))
        }
        Command::Doctor { config, json } => doctor::run(given, &config.paths, json),
        Command::Exec(args) => std::process::exit(block_on(exec::run(&client, args))?),
        Command::Stats { target, json } => block_on(stats::run(&client, &target, json)),
        Command::Var(args) => block_on(var::run(&client, args)),
        Command::Checks { target, json } => block_on(stats::checks(&client, &target, json)),
        Command::Preflight { config, args } => preflight::run(given, &config.paths, &args),
        Command::Teardown => teardown(&data_dir),
        Command::Run { file, detach } => block_on(progress::run(&client, &JobFile::read_all(&file)?, detach)),
        Command::Plan { file, json } => block_on(plan::run(&client, &JobFile::read_all(&file)?, json)),
        Command::Stop { job, purge, detach } => block_on(progress::stop(&client, &job, purge, detach)),
        Command::Start { job, follow } => block_on(versions::start(&client, &job, follow.detach)),
        Command::Scale { job, words, follow } => {
            block_on(versions::scale(&client, &job, &words, follow.detach))
        }
        Command::History { job, diff, json } => block_on(versions::history(&client, &job, diff, json)),
        Command::Revert { job, version, follow } => {
            block_on(versions::revert(&client, &job, version, follow.detach))
        }
        Command::Deployment(command) => block_on(deployment::run(&client, command)),
        Command::Launch { job, follow } => block_on(control::launch(&client, &job, follow.detach)),
        Command::Status { target, json } => block_on(inspect::status(&client, target.as_deref(), json)),
        Command::Logs(args) => block_on(logs::run(&client, args)),
        Command::Events(args) => block_on(events::run(&client, args)),
        Command::Restart(args) => block_on(restart::run(&client, args)),
        Command::Signal { target, task, signal } => {
            block_on(control::signal(&client, &target, task.as_deref(), &signal))
        }
        Command::Dispatch { job, meta, payload, detach } => {
            block_on(control::dispatch(&client, &job, meta, payload.as_deref(), detach))
        }
        Command::Gc => block_on(control::collect(&client)),
        Command::Why { target, json } => block_on(why::run(&client, target.as_deref(), json)),
        Command::Ports { json } => block_on(inspect::ports(&client, json)),
    }
}

/// Where commands look for an agent.
fn usual_data_dir() -> PathBuf {
    std::fs::read_link(DATA_LINK).unwrap_or_else(|_| DEFAULT_DATA_DIR.into())
}

fn teardown(data_dir: &std::path::Path) -> Result<()> {
    require_root("teardown removes cgroups and mounts")?;
    if data_dir.exists() && crate::daemon::teardown::run(&Layout::open(data_dir)?)? {
        say!("Everything of {} has ended. Its files remain, and can be deleted.", data_dir.display());
    } else {
        say!("No agent has run in {}, so there is nothing to end.", data_dir.display());
    }
    Ok(())
}

fn require_root(reason: &str) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        bail!("{reason}, which needs root. Run:\n\n    {}\n", as_root());
    }
    Ok(())
}

/// The current command line, prefixed with sudo.
fn as_root() -> String {
    let program = std::env::current_exe().map_or_else(|_| "taskward".into(), PathBuf::into_os_string);
    // sudo drops the environment, so pass this variable explicitly.
    let data_dir = std::env::var_os("TASKWARD_DATA_DIR")
        .map(|dir| format!("TASKWARD_DATA_DIR={}", format::quoted(&dir)));
    let words = [program].into_iter().chain(std::env::args_os().skip(1)).map(|word| format::quoted(&word));
    ["sudo".to_owned()].into_iter().chain(data_dir).chain(words).collect::<Vec<_>>().join(" ")
}
