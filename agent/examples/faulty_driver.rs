//! Taskward with a driver that crashes or hangs the agent, for the test of setting a job aside.
//!
//! A task's `config` names a `file`. The driver hangs if that holds `hang`, and otherwise panics.

use std::process::ExitCode;
use std::sync::Arc;

use async_trait::async_trait;
use taskward_model::job::{DriverConfig, Task};
use taskward_runtime::capabilities::DriverCapabilities;
use taskward_runtime::context::TaskContext;
use taskward_runtime::driver::{Driver, Prepared};
use taskward_runtime::error::Result;
use taskward_supervisor::protocol::Bind;

struct Faulty;

#[async_trait]
impl Driver for Faulty {
    fn name(&self) -> &str {
        "faulty"
    }

    fn capabilities(&self) -> DriverCapabilities {
        DriverCapabilities::default()
    }

    fn admit(&self, _task: &Task) -> Result<()> {
        Ok(())
    }

    async fn prepare(&self, context: &TaskContext, _mounts: Vec<Bind>) -> Result<Prepared> {
        if let DriverConfig::Other { config, .. } = &context.task.driver
            && std::fs::read(config["file"].as_str().unwrap_or_default()).is_ok_and(|fault| fault == b"hang")
        {
            loop {
                std::thread::park();
            }
        }
        panic!("the faulty driver was asked to")
    }
}

fn main() -> ExitCode {
    taskward::main(|host, reporter| [taskward::drivers(host, reporter), vec![Arc::new(Faulty)]].concat())
}
