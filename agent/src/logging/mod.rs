//! The agent's own log: its format, and where it goes.

mod outputs;
mod queue;

use std::sync::OnceLock;

use anyhow::Result;
use taskward_config::Config;
use taskward_runtime::monitor::{self, Monitor};
use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::DynFilterFn;
use tracing_subscriber::fmt::{self, MakeWriter};
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use self::outputs::Outputs;
pub use self::queue::LogQueue;

type Reload = Box<dyn Fn(&Config) + Send + Sync>;

static RELOAD: OnceLock<Reload> = OnceLock::new();

/// Applies the configuration's `log_level`.
pub fn reload(config: &Config) {
    RELOAD.get().inspect(|reload| reload(config));
}

struct Watchers(&'static Monitor);

impl MakeWriter<'_> for Watchers {
    type Writer = monitor::Writer;

    fn make_writer(&self) -> Self::Writer {
        self.0.writer(Level::INFO)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self::Writer {
        self.0.writer(*event.level())
    }
}

/// `usual` is the level if the configuration names none.
pub fn start(config: &Config, usual: LevelFilter, is_in_journal: bool) -> Result<LogQueue> {
    let level_of = move |config: &Config| {
        config.log_level.as_deref().and_then(|level| level.parse().ok()).unwrap_or(usual)
    };
    let (level, handle) = tracing_subscriber::reload::Layer::new(level_of(config));
    RELOAD.get_or_init(|| Box::new(move |config| _ = handle.reload(level_of(config))));
    let queue = LogQueue::start(Outputs::open(config)?)?;
    let own = fmt::layer().with_target(false).with_writer(queue.clone());
    let own = match () {
        () if config.log_json => own.json().flatten_event(true).boxed(),
        // The journal notes the time itself.
        () if is_in_journal && config.log_file.is_none() => own.without_time().boxed(),
        () => own.boxed(),
    };
    // A watcher chooses its own level. The details that libraries log are left out, since they may hold a request.
    let watched = |monitor: &'static Monitor| {
        DynFilterFn::new(|event, _| monitor.is_watched() && event.target().starts_with("taskward"))
    };
    let text = fmt::layer().with_target(false).with_writer(Watchers(&monitor::TEXT));
    let json =
        fmt::layer().with_target(false).json().flatten_event(true).with_writer(Watchers(&monitor::JSON));
    let layers = vec![
        own.with_filter(level).boxed(),
        text.with_filter(watched(&monitor::TEXT)).boxed(),
        json.with_filter(watched(&monitor::JSON)).boxed(),
    ];
    tracing_subscriber::registry().with(layers).init();
    Ok(queue)
}
