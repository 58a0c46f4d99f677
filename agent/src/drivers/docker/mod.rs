//! The `docker` driver.
//!
//! The Engine starts a container and passes on its output. All else is the kernel's: once started, a
//! container is a run like any other, whose state, signals and end need no Engine.
//!
//! | Module | Concern |
//! |---|---|
//! | `engine` | calls to the Engine, and its health |
//! | `policy` | what the operator allows |
//! | `images`, `auth` | pulls, their credentials, and the removal of what we pulled |
//! | `body`, `mounts` | a task as the Engine takes it |
//! | `boot`, `anchor` | the start of a container, in the group's network namespace if it has one |
//! | `entrypoint` | how secrets reach it without lying on the Engine's disk |
//! | `attach`, `backfill` | the connection to its output, and what was printed while there was none |
//! | `keeper`, `end` | the rest of its life, and the Engine's word on its end |
//! | `sweep` | containers that an earlier agent left |
//! | `command` | `exec` |

mod anchor;
mod attach;
mod auth;
mod backfill;
mod body;
mod boot;
pub mod command;
mod end;
mod engine;
mod entrypoint;
mod images;
mod keeper;
mod mounts;
mod policy;
mod sweep;

use std::net::IpAddr;
use std::time::Duration;

use taskward_config::Config;
use taskward_model::environment::Variables;
use taskward_model::job::docker::{self, Image, Settings};
use taskward_model::lifecycle::{Awaited, Wait};
use taskward_supervisor::layout::Layout;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

pub use self::attach::log_spec;
pub use self::boot::boot;
pub use self::end::conclude;
pub use self::engine::{Boots, Engine, Health};
pub use self::keeper::{Detachment, is_reattaching, reattach, release, watch};
pub use self::policy::admit;
pub use self::sweep::{remove_all, tend};
use super::TaskContext;

/// How long a start waits for an Engine that does not answer, or is slow.
const ENGINE_TIMEOUT: Duration = Duration::from_mins(2);
/// When a start that is only slow is said to be waiting.
const SLOW: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] docker::Error),
    #[error("{operation}: {message}")]
    Refused { operation: String, status: u16, message: String },
    #[error("pull the image {0}: {1}")]
    Pull(Image, String),
    #[error("find the credentials for {0}: {1:#}")]
    Credentials(Image, anyhow::Error),
    #[error("{0}")]
    Unfit(String),
    #[error("{0}")]
    Passing(String),
}

impl Error {
    pub fn is_retryable(&self) -> bool {
        match self {
            // Below that, the Engine blames the request.
            Self::Refused { status, .. } => *status >= 500 || matches!(status, 404 | 409),
            Self::Pull(..) | Self::Credentials(..) | Self::Passing(_) => true,
            Self::Config(_) | Self::Unfit(_) => false,
        }
    }

    fn is(&self, wanted: u16) -> bool {
        matches!(self, Self::Refused { status, .. } if *status == wanted)
    }
}

/// All of it can be learned again from the Engine and the supervisor.
pub struct Docker {
    pub engine: Engine,
    pub images: images::Images,
    monitors: keeper::Monitors,
    /// Asks for the next sweep to come early.
    untidy: Notify,
}

impl Docker {
    pub fn new(config: &Config, layout: &Layout, boot_id: &str) -> Self {
        let engine = Engine::new(engine::socket(&config.docker), layout.instance(), boot_id.into());
        Self {
            engine,
            images: images::Images::load(layout),
            monitors: Default::default(),
            untidy: Notify::new(),
        }
    }
}

/// Where the Engine is, by the configuration or else the environment.
pub fn socket(config: &Config) -> std::path::PathBuf {
    engine::socket(&config.docker)
}

/// The task's settings and variables, with references filled in, if the operator allows them.
fn settings(
    context: &TaskContext,
    config: &docker::Docker,
    address: Option<IpAddr>,
) -> super::Result<(Settings, Variables)> {
    let node = context.host.node();
    let environment = context.inner_environment(&node, Default::default(), address);
    let settings = config.expand(&|text| environment.expand_config(text)).map_err(Error::from)?;
    admit(&context.host, &settings, Some(context))?;
    Ok((settings, environment.variables))
}

/// Gets the images that the start will need.
pub async fn prepare(
    context: &TaskContext,
    config: &docker::Docker,
    address: Option<IpAddr>,
) -> super::Result<()> {
    let (settings, _) = settings(context, config, address)?;
    let _interest = context.host.docker.engine.interest();
    sweep::note_engine(&context.host).await?;
    images::ensure(context, &settings).await?;
    if settings.joins(context.network_mode()) {
        noting(context, "import an image", anchor::ensure_image(context)).await?;
    }
    Ok(())
}

/// Does work that needs the Engine, and says meanwhile if that is what the start waits for.
async fn noting<T>(context: &TaskContext, deed: &str, work: impl Future<Output = T>) -> T {
    let (began, mut noted) = (Instant::now(), None);
    let note = async {
        loop {
            sleep(Duration::from_millis(500)).await;
            let text = match context.host.docker.engine.health() {
                Health::Down(cause) => Some(format!("Waiting for the Docker Engine, because {cause}")),
                _ => (began.elapsed() > SLOW).then(|| format!("Waiting for the Docker Engine to {deed}")),
            };
            if let Some(text) = text.filter(|text| noted.as_ref() != Some(text)) {
                noted = Some(text.clone());
                context
                    .report(Some(Wait { subject: Awaited::Driver, text, time_limit: ENGINE_TIMEOUT }))
                    .await;
            }
        }
    };
    tokio::select! {
        done = work => done,
        never = note => never,
    }
}
