//! The agent's wiring and start-up, and the command line.
//!
//! It is a library so that a test can build the same program with one more driver.

mod cli;
mod daemon;
mod logging;

use std::process::ExitCode;
use std::sync::Arc;

use taskward_config::Config;
use taskward_docker::DockerDriver;
use taskward_drivers::{Exec, Java, Qemu, RawExec};
use taskward_model::job::{DriverConfig, Task};
use taskward_runtime::driver::Driver;
use taskward_runtime::error::StartError;
use taskward_runtime::host::Host;
use taskward_runtime::report::Reporter;

pub type MakeDrivers = fn(&Arc<Host>, &Reporter) -> Vec<Arc<dyn Driver>>;

/// The built-in drivers and the configured plugins. This file is the only place that names every driver.
pub fn drivers(host: &Arc<Host>, reporter: &Reporter) -> Vec<Arc<dyn Driver>> {
    let built_in: Vec<Arc<dyn Driver>> = vec![
        Arc::new(RawExec(Arc::clone(host))),
        Arc::new(Exec(Arc::clone(host))),
        Arc::new(DockerDriver::new(Arc::clone(host), reporter.clone())),
        Arc::new(Java::new(Arc::clone(host))),
        Arc::new(Qemu::new(Arc::clone(host))),
    ];
    [built_in, taskward_plugins::load(host, reporter)].concat()
}

/// Whether a built-in driver would take the task, going by the configuration alone.
fn admit(config: &Config, task: &Task) -> Result<(), StartError> {
    match task.driver {
        DriverConfig::RawExec(_) => taskward_drivers::admit_raw_exec(config, task),
        DriverConfig::Exec(..) => taskward_drivers::admit_exec(config, task),
        DriverConfig::Docker(_) => taskward_docker::admit(config, task),
        DriverConfig::Java(..) => taskward_drivers::admit_java(config, task),
        DriverConfig::Qemu(_) => taskward_drivers::admit_qemu(config, task),
        DriverConfig::Other { .. } => Ok(()),
    }
}

pub fn main(drivers: MakeDrivers) -> ExitCode {
    // Whatever started us may have left signals blocked, and threads inherit that. The call cannot fail.
    let _ = nix::sys::signal::SigSet::empty().thread_set_mask();
    cli::main(drivers)
}
