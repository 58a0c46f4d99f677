//! Reads the agent configuration: Nomad's client configuration, plus a `taskward` block.
//!
//! `files` finds and reads the files and `syntax` parses each. Their entries, end to end, form one
//! `block::Block`, from which `settings` takes what we honour. Whatever is left over is reported.

pub mod acl;
mod block;
mod config;
mod drivers;
mod error;
mod files;
mod ranges;
mod services;
mod settings;
mod syntax;
mod templates;

use std::path::PathBuf;

pub use config::{
    BpfMode, Bridge, Client, Cluster, Config, Drain, HostNetwork, HostVolume, Mode, Taskward, Tls,
};
pub use drivers::{Accounts, Docker, Exec, RawExec};
pub use error::{Error, Location};
pub use ranges::{Ranges, RangesError};
pub use services::{ArtifactLimits, Consul, Endpoint, Vault};
pub use templates::Templates;

#[derive(Clone, Debug)]
pub struct Loaded {
    pub config: Config,
    /// The warnings, one line each, in the order of the files.
    pub warnings: Vec<String>,
}

/// Reads and merges the files and directories in order. No paths gives the defaults.
pub fn load(paths: &[PathBuf]) -> Result<Loaded, Error> {
    let mut warnings = Vec::new();
    let mut entries = Vec::new();
    let mut order = 0;
    for path in paths {
        let found = files::list(path)?;
        if found.is_empty() {
            warnings.push(format!("{}: the directory has no *.hcl or *.json file", path.display()));
        }
        for file in found {
            let start = Location { order, file: file.as_path().into(), line: 1 };
            entries.extend(syntax::parse(&files::read(&start)?, start)?);
            order += 1;
        }
    }
    let mut found = error::Warnings::default();
    let config = settings::read(block::Block::root(entries), &mut found)?;
    warnings.extend(found.into_lines());
    Ok(Loaded { config, warnings })
}
