//! Shell completions and manual pages, made from the commands' own help.

use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;

use super::{Cli, Command, output};

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::<Command>::command(), "taskward", &mut script);
    output::write(&script);
    Ok(())
}

pub fn pages(directory: &Path) -> Result<()> {
    clap_mangen::generate_to(Cli::<Command>::command(), directory)
        .with_context(|| format!("write into {}", directory.display()))
}
