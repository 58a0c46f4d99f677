//! The `plugin` blocks, and the client options that turn `raw_exec` on and off.

use super::option_list;
use crate::block::{Block, LACKING, Setting};
use crate::error::Warnings;
use crate::{Error, Mode, Ranges, RawExec};

pub fn read(
    root: &mut Block,
    options: &mut Block,
    mode: &Mode,
    warnings: &mut Warnings,
) -> Result<RawExec, Error> {
    let mut raw_exec = RawExec::default();
    let mut enabled = options.boolean("driver.raw_exec.enable")?;

    // As in Nomad, each `config` block replaces the option and the block before it, whole.
    let mut configs = configs(root, warnings)?.into_iter().peekable();
    while let Some(mut config) = configs.next() {
        // Nomad takes a block that says nothing as "off". Our default must not undo an earlier "off".
        enabled = config.value.boolean("enabled")?.or(enabled.filter(|on| !on));
        raw_exec.denied_host_uids = ids(&mut config.value, "denied_host_uids")?;
        raw_exec.denied_host_gids = ids(&mut config.value, "denied_host_gids")?;
        raw_exec.denied_envvars =
            config.value.lists("denied_envvars")?.into_iter().flat_map(|list| list.value).collect();
        if let Some(next) = configs.peek() {
            config.warn(warnings, &format!("is replaced as a whole by the one at {}", next.place));
        }
        config.value.finish_strictly(&["no_cgroups"], warnings)?;
    }

    let allowed = option_list(options, &["driver.allowlist", "driver.whitelist"])?.unwrap_or_default();
    let denied = option_list(options, &["driver.denylist", "driver.blacklist"])?.unwrap_or_default();
    let names_us = |list: &[String]| list.iter().any(|driver| driver == "raw_exec");
    raw_exec.enabled = enabled.unwrap_or(*mode == Mode::Standalone)
        && (allowed.is_empty() || names_us(&allowed))
        && !names_us(&denied);
    Ok(raw_exec)
}

/// The `config` blocks of `raw_exec` that set anything.
fn configs(root: &mut Block, warnings: &mut Warnings) -> Result<Vec<Setting<Block>>, Error> {
    let mut configs = Vec::new();
    for (name, mut plugin) in root.labelled("plugin")? {
        if name == "raw_exec" {
            configs
                .extend(plugin.value.blocks("config")?.into_iter().filter(|config| !config.value.is_empty()));
            plugin.value.finish_strictly(&["args"], warnings)?;
        } else {
            plugin.warn(warnings, &format!("{LACKING}; the only driver is `raw_exec`"));
        }
    }
    Ok(configs)
}

fn ids(config: &mut Block, key: &'static str) -> Result<Ranges<u32>, Error> {
    let Some(setting) = config.text(key)? else { return Ok(Ranges::default()) };
    setting.value.parse().map_err(|error| setting.invalid(format!("must list numeric ids: {error}")))
}
