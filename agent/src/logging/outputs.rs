//! Writes each line of our log to standard error and, if they are configured, to a file and to syslog.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::time::SystemTime;

use anyhow::Result;
use taskward_config::{Config, LogFile};
use taskward_runtime::metrics::METRICS;
use taskward_sys::On;
use tracing::Level;

pub struct Outputs {
    file: Option<LogFile>,
    syslog: Option<(UnixDatagram, u8)>,
}

impl Outputs {
    pub fn open(config: &Config) -> Result<Self> {
        if let Some(LogFile { path, .. }) = &config.log_file {
            path.parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| append(path))
                .on("open the log file", path)?;
        }
        let socket =
            || UnixDatagram::unbound().and_then(|socket| socket.set_nonblocking(true).map(|()| socket));
        let syslog =
            config.syslog_facility.map(|facility| socket().map(|socket| (socket, facility))).transpose()?;
        Ok(Self { file: config.log_file.clone(), syslog })
    }

    /// There is nowhere left to report that the log cannot be written, except in a metric.
    pub fn write(&mut self, level: Level, line: &[u8]) {
        let _ = io::stderr().write_all(line);
        let to_file = self.file.as_ref().map_or(Ok(()), |file| current(file)?.write_all(line));
        let to_syslog = self.syslog.as_ref().map_or(Ok(0), |(socket, facility)| {
            let severity = match level {
                Level::ERROR => 3,
                Level::WARN => 4,
                Level::INFO => 6,
                _ => 7,
            };
            let heading = format!("<{}>taskward[{}]: ", facility * 8 + severity, std::process::id());
            socket.send_to(&[heading.as_bytes(), line.trim_ascii()].concat(), "/dev/log")
        });
        if to_file.is_err() || to_syslog.is_err() {
            METRICS.own_lines_dropped.inc();
        }
    }
}

/// The directory may belong to the user that Nomad's package makes, so no link is followed.
fn append(path: &std::path::Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o640).custom_flags(libc::O_NOFOLLOW).open(path)
}

/// The file is opened for each line, so that another program may rotate it too.
fn current(settings: &LogFile) -> io::Result<File> {
    let file = append(&settings.path)?;
    let status = file.metadata()?;
    let age = status.created().ok().and_then(|created| created.elapsed().ok()).unwrap_or_default();
    let is_full = settings.rotate_bytes.is_some_and(|most| status.size() >= most.into());
    let is_old = !settings.rotate_after.is_zero() && age >= settings.rotate_after;
    if !status.is_file() || status.size() == 0 || !(is_full || is_old) {
        return Ok(file);
    }
    rotate(settings)?;
    append(&settings.path)
}

/// Rotated files have the names that Nomad gives them, so that its own are pruned too.
fn rotate(LogFile { path, kept_files, .. }: &LogFile) -> io::Result<()> {
    let prefix = format!("{}-", path.file_stem().unwrap_or_default().display());
    let suffix = format!(".{}", path.extension().unwrap_or("log".as_ref()).display());
    let named = |time: u128| path.with_file_name(format!("{prefix}{time}{suffix}"));
    fs::rename(path, named(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos()))?;
    let time_of = |entry: fs::DirEntry| {
        entry.file_name().to_str()?.strip_prefix(&prefix)?.strip_suffix(&suffix)?.parse().ok()
    };
    let mut times: Vec<u128> =
        fs::read_dir(std::path::absolute(path)?.with_file_name(""))?.flatten().filter_map(time_of).collect();
    times.sort_unstable();
    times
        .into_iter()
        .rev()
        .skip(kept_files.map_or(usize::MAX, |count| count as usize))
        .try_for_each(|time| fs::remove_file(named(time)))
}
