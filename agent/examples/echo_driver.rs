//! Taskward with one more driver, which only the tests use. It shows all that a new driver needs.
//!
//! A task with `driver = "echo"` prints the `text` of its `config` and ends.

use std::process::ExitCode;
use std::sync::Arc;

use async_trait::async_trait;
use taskward_model::job::{DriverConfig, Task};
use taskward_runtime::capabilities::DriverCapabilities;
use taskward_runtime::context::TaskContext;
use taskward_runtime::driver::{Driver, Prepared};
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::{naming, resources};
use taskward_supervisor::protocol::{Bind, Launch};

struct Echo;

fn text(task: &Task) -> Result<&str> {
    let text = match &task.driver {
        DriverConfig::Other { config, .. } => config["text"].as_str(),
        _ => None,
    };
    text.ok_or(StartError::Driver { message: "an echo task needs `text`".into(), is_retryable: false })
}

#[async_trait]
impl Driver for Echo {
    fn name(&self) -> &str {
        "echo"
    }

    fn capabilities(&self) -> DriverCapabilities {
        DriverCapabilities::default()
    }

    fn admit(&self, task: &Task) -> Result<()> {
        text(task).map(drop)
    }

    async fn prepare(&self, context: &TaskContext, _mounts: Vec<Bind>) -> Result<Prepared> {
        Ok(Prepared::Launch(Box::new(Launch {
            program: "/bin/echo".into(),
            arguments: vec!["echo".into(), text(&context.task)?.into()],
            directory: context.task_dir(),
            logs: resources::log_spec(context.alloc.state.id, &context.task),
            tag: naming::tag(&context.alloc, &context.name),
            limits: context.limits(None),
            ..Launch::default()
        })))
    }
}

fn main() -> ExitCode {
    taskward::main(|host, reporter| [taskward::drivers(host, reporter), vec![Arc::new(Echo)]].concat())
}
