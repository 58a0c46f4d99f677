//! Reads the agent configuration: Nomad's client configuration, plus a `taskward` block.
//!
//! `files` finds and reads the files and `syntax` parses each. Their entries, end to end, form one
//! `block::Block`, from which `settings` takes what we honour. Whatever is left over is reported.

pub mod acl;
mod block;
mod config;
mod drivers;
mod environment;
mod error;
mod files;
mod http;
mod join;
mod monitoring;
mod ranges;
mod services;
mod settings;
mod syntax;
mod templates;

use std::path::PathBuf;

pub use config::{
    BpfMode, Bridge, Client, Cloud, Cluster, Config, Drain, HostNetwork, HostVolume, Mode, Taskward,
};
pub use drivers::{Accounts, Docker, Exec, Plugin, Plugins, Qemu, RawExec};
pub use error::{Error, Location};
pub use http::{Http, Tls};
pub use join::{Discovery, server_address};
pub use monitoring::{LogFile, Telemetry};
pub use ranges::{Ranges, RangesError};
pub use services::{Advertisement, ArtifactLimits, Consul, Endpoint, Vault};
pub use templates::Templates;

use self::syntax::{Entry, Value};

const MAX_ERRORS: usize = 50;

#[derive(Clone, Debug)]
pub struct Loaded {
    pub config: Config,
    /// The warnings, one line each, in the order of the files.
    pub warnings: Vec<String>,
}

/// Reads and merges the files and directories in order, over the variables of Consul and Vault. No paths gives the
/// defaults. The error has everything that is wrong.
pub fn load(paths: &[PathBuf]) -> Result<Loaded, Error> {
    let (mut warnings, mut errors, mut entries) = (Vec::new(), Vec::new(), environment::entries());
    let mut order = 0;
    for path in paths {
        let found = files::list(path)?;
        if found.is_empty() {
            warnings.push(format!("{}: the directory has no *.hcl or *.json file", path.display()));
        }
        for file in found {
            order += 1;
            let start = Location { order, file: file.as_path().into(), line: 1 };
            match files::read(&start).and_then(|text| syntax::parse(&text, start)) {
                Ok(own) => entries.extend(own),
                Err(error) => errors.push(error),
            }
        }
    }
    // Without one of the files, the others might seem wrong.
    if !errors.is_empty() {
        return Err(Error::of_all(errors));
    }
    // Reading stops at the first wrong setting, so it is repeated without that one.
    while errors.len() < MAX_ERRORS {
        let mut found = error::Warnings::default();
        match settings::read(block::Block::root(entries.clone()), &mut found) {
            Ok(config) if errors.is_empty() => {
                warnings.extend(found.into_lines());
                return Ok(Loaded { config, warnings });
            }
            Ok(_) => break,
            Err(error) => {
                let is_removed =
                    error.setting().is_some_and(|(name, place)| remove(&mut entries, name, place));
                if !errors.iter().any(|earlier| error.follows_from(earlier)) {
                    errors.push(error);
                }
                if !is_removed {
                    break;
                }
            }
        }
    }
    Err(Error::of_all(errors))
}

/// Removes the setting with this full name at this place, and returns whether there was one.
fn remove(entries: &mut Vec<Entry>, name: &str, place: &Location) -> bool {
    fn remove_within(value: &mut Value, name: &str, place: &Location) -> bool {
        match value {
            Value::Scalar(_) => false,
            Value::List(items) => items.iter_mut().any(|item| remove_within(item, name, place)),
            Value::Object(entries) => remove(entries, name, place),
        }
    }
    let count = entries.len();
    entries.retain(|entry| !(entry.key.eq_ignore_ascii_case(name) && entry.place == *place));
    entries.len() < count
        || entries.iter_mut().any(|entry| {
            let parts = name
                .split_at_checked(entry.key.len())
                .filter(|(first, _)| first.eq_ignore_ascii_case(&entry.key));
            let rest = parts.and_then(|(_, rest)| rest.strip_prefix('.'));
            rest.is_some_and(|rest| remove_within(&mut entry.value, rest, place))
        })
}
