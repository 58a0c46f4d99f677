//! Finds the host's program behind a driver, and its version.
//!
//! Starting a JVM takes time and memory. So a standalone node does it only for a job, and the output is kept for as
//! long as the program's file stays the same.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use taskward_config::Config;
use taskward_model::job::DriverName;
use taskward_runtime::blocking::{self, aside};
use taskward_runtime::driver::Fingerprint;
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::host::Host;
use taskward_runtime::paths::DEFAULT_PATH;
use taskward_runtime::records::{read_record, write_record};
use tokio::sync::{Mutex, watch};

use crate::process;

const POLL: Duration = Duration::from_mins(1);
const TIMEOUT: Duration = Duration::from_secs(30);

type Attributes = Vec<(&'static str, String)>;

/// How to learn a driver's attributes.
#[derive(Clone, Copy)]
pub struct Version {
    /// Returns the program, and the attributes that are known without running it.
    pub find: fn(&Config) -> Result<(PathBuf, Attributes)>,
    pub flag: &'static str,
    /// Reads what the program prints for that flag.
    pub read: fn(&str) -> Option<Attributes>,
}

pub struct Installed {
    pub host: Arc<Host>,
    driver: DriverName,
    version: Mutex<Version>,
    found: watch::Sender<Fingerprint>,
}

impl Installed {
    pub fn new(host: Arc<Host>, driver: DriverName, version: Version) -> Self {
        let found = match process::fingerprint(&host, driver) {
            Fingerprint::Healthy => Fingerprint::Pending,
            disabled => disabled,
        };
        Self { host, driver, version: version.into(), found: watch::Sender::new(found) }
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.found.borrow().clone()
    }

    /// Fails if the program is known to be missing or broken.
    pub fn check(&self) -> Result<()> {
        match self.fingerprint() {
            Fingerprint::Undetected(message) => Err(StartError::Driver { message, is_retryable: true }),
            _ => Ok(()),
        }
    }

    pub async fn monitor(&self) {
        let record = self.record();
        let is_used = self.host.config.cluster().is_some()
            || tokio::task::spawn_blocking(move || record.exists()).await.unwrap_or(false);
        while is_used && self.host.config.is_enabled(self.driver) {
            self.detect().await;
            tokio::time::sleep(POLL).await;
        }
    }

    pub async fn detect(&self) {
        if !self.host.config.is_enabled(self.driver) {
            return;
        }
        let turn = self.version.lock().await;
        let (host, record, version) = (Arc::clone(&self.host), self.record(), *turn);
        let attributes = match aside(move || attributes(&host.config, version, &record)).await.flatten() {
            Ok(attributes) => attributes,
            Err(error) => {
                return drop(self.found.send_replace(Fingerprint::Undetected(format!("{error:#}"))));
            }
        };
        let prefix = format!("attr.driver.{}", self.driver);
        let own = attributes.into_iter().map(|(name, value)| (format!("{prefix}.{name}"), value));
        self.host.publish_facts(own.chain([(prefix.clone(), "1".into())]));
        self.found.send_replace(Fingerprint::Healthy);
    }

    fn record(&self) -> PathBuf {
        self.host.layout.program_versions().join(self.driver.as_str())
    }
}

/// The directories in which the agent looks for programs.
pub fn directories() -> Vec<PathBuf> {
    let own = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&own)
        .chain(std::env::split_paths(DEFAULT_PATH))
        .filter(|it| it.is_absolute())
        .collect()
}

/// The program's real path, since a link may lead through directories that the sandbox lacks. This blocks.
pub fn find(name: &str) -> Result<PathBuf> {
    let found = directories()
        .into_iter()
        .map(|directory| directory.join(name))
        .find(|file| process::is_executable(file));
    let missing = || StartError::Driver {
        message: format!("there is no `{name}` on the agent's PATH"),
        is_retryable: true,
    };
    found.and_then(|file| file.canonicalize().ok()).ok_or_else(missing)
}

fn attributes(config: &Config, version: Version, record: &Path) -> anyhow::Result<Attributes> {
    let (program, known) = (version.find)(config)?;
    let stamp = format!("{} {}", program.display(), program.metadata()?.ctime());
    let (stamped, mut output): (String, String) = read_record(record).unwrap_or_default();
    if stamped != stamp {
        // A JVM prints its version on standard error.
        let mut command = Command::new("/bin/sh");
        command.args(["-c", "exec \"$0\" \"$1\" 2>&1"]).arg(&program).arg(version.flag);
        let (status, bytes) = blocking::run(&mut command, b"", TIMEOUT)?;
        output = String::from_utf8_lossy(&bytes).into_owned();
        ensure!(status.success(), "`{} {}` failed: {:.200}", program.display(), version.flag, output.trim());
        // Without the record the program is only run again.
        let _ = record.parent().map(std::fs::create_dir_all);
        let _ = write_record(record, &serde_json::to_string(&(stamp, &output))?);
    }
    let read = (version.read)(&output).with_context(|| format!("{} names no version", program.display()))?;
    Ok([known, read].concat())
}
