//! The `plugin` blocks, and the client options that turn drivers on and off.

use taskward_model::job::{Capabilities, DriverName};

use super::{absolute, docker, option_list};
use crate::block::{Block, LACKING, Setting};
use crate::error::Warnings;
use crate::{Accounts, Docker, Error, Exec, Mode, Plugin, Plugins, Qemu, Ranges, RawExec};

pub struct Drivers {
    pub raw_exec: RawExec,
    pub exec: Exec,
    pub docker: Docker,
    pub java: Exec,
    pub qemu: Qemu,
    pub plugins: Plugins,
}

pub fn read(
    root: &mut Block,
    options: &mut Block,
    mode: &Mode,
    warnings: &mut Warnings,
) -> Result<Drivers, Error> {
    let mut plugins = Plugins {
        directory: root.text("plugin_dir")?.map(absolute).transpose()?,
        allowed: option_list(options, &["driver.allowlist", "driver.whitelist"])?.unwrap_or_default(),
        denied: option_list(options, &["driver.denylist", "driver.blacklist"])?.unwrap_or_default(),
        ..Plugins::default()
    };
    let [raw_execs, execs, dockers, javas, qemus] = configs(root, &mut plugins, warnings)?;
    let mut raw_exec = RawExec::default();
    let mut enabled = options.boolean("driver.raw_exec.enable")?;
    for mut config in raw_execs {
        // Nomad treats a block without `enabled` as "off". Our default must not undo an earlier "off".
        enabled = config.boolean("enabled")?.or(enabled.filter(|on| !on));
        raw_exec.accounts = accounts(&mut config)?;
        raw_exec.denied_envvars =
            config.lists("denied_envvars")?.into_iter().flat_map(|list| list.value).collect();
        config.finish_strictly(&["no_cgroups"], warnings)?;
    }

    let mut docker = docker::from_options(options)?;
    for config in dockers {
        docker = docker::read(config, warnings)?;
    }
    let mut qemu = Qemu::default();
    for mut config in qemus {
        let mut list = |key| config.list(key).map(|list| list.map(|list| list.value).unwrap_or_default());
        qemu.image_paths = list("image_paths")?.into_iter().map(Into::into).collect();
        (qemu.args_allowlist, qemu.emulators_allowlist) =
            (list("args_allowlist")?, list("emulators_allowlist")?);
        config.finish_strictly(&[], warnings)?;
    }

    let is_on = |driver: DriverName| plugins.allows(driver.as_str());
    raw_exec.enabled = enabled.unwrap_or(*mode == Mode::Standalone) && is_on(DriverName::RawExec);
    (docker.enabled, qemu.enabled) = (is_on(DriverName::Docker), is_on(DriverName::Qemu));
    let exec = Exec { enabled: is_on(DriverName::Exec), ..sandbox(execs, warnings)? };
    let java = Exec { enabled: is_on(DriverName::Java), ..sandbox(javas, warnings)? };
    Ok(Drivers { raw_exec, exec, docker, java, qemu, plugins })
}

fn sandbox(configs: Vec<Block>, warnings: &mut Warnings) -> Result<Exec, Error> {
    let mut exec = Exec::default();
    for mut config in configs {
        exec.accounts = accounts(&mut config)?;
        exec.allow_caps = capabilities(config.list("allow_caps")?)?;
        for key in ["default_pid_mode", "default_ipc_mode"] {
            if let Some(setting) = config.text(key)?.filter(|setting| setting.value != "private") {
                setting.warn(warnings, &format!("{LACKING}; such a task always has namespaces of its own"));
            }
        }
        config.finish_strictly(&["no_pivot_root"], warnings)?;
    }
    Ok(exec)
}

fn external(mut block: Block, plugin: &mut Plugin, warnings: &mut Warnings) -> Result<(), Error> {
    plugin.args = block.list("args")?.map_or(std::mem::take(&mut plugin.args), |args| args.value);
    if let Some(config) = block.blocks("config")?.into_iter().rfind(|config| !config.value.is_empty()) {
        plugin.config = config.value.into_json();
    }
    block.finish_strictly(&[], warnings)
}

/// Each built-in driver's `config` blocks that set anything. As in Nomad, each replaces the options and the
/// block before it, whole.
fn configs(
    root: &mut Block,
    plugins: &mut Plugins,
    warnings: &mut Warnings,
) -> Result<[Vec<Block>; 5], Error> {
    let mut configs: [Vec<Setting<Block>>; 5] = Default::default();
    for (name, mut plugin) in root.labelled("plugin")? {
        let Some((_, found)) =
            DriverName::ALL.iter().zip(&mut configs).find(|(driver, _)| driver.as_str() == name)
        else {
            if name.contains('/') || name.starts_with('.') {
                return Err(plugin.invalid("must be the name of a file in `plugin_dir`"));
            }
            external(plugin.value, plugins.configured.entry(name).or_default(), warnings)?;
            continue;
        };
        found.extend(plugin.value.blocks("config")?.into_iter().filter(|config| !config.value.is_empty()));
        plugin.value.finish_strictly(&["args"], warnings)?;
    }
    for pair in configs.iter().flat_map(|configs| configs.windows(2)) {
        pair[0].warn(warnings, &format!("is replaced as a whole by the one at {}", pair[1].place));
    }
    Ok(configs.map(|configs| configs.into_iter().map(|config| config.value).collect()))
}

fn accounts(config: &mut Block) -> Result<Accounts, Error> {
    let mut ids = |key| {
        let Some(setting) = config.text(key)? else { return Ok(Ranges::default()) };
        setting.value.parse().map_err(|error| setting.invalid(format!("must list numeric ids: {error}")))
    };
    Ok(Accounts { denied_host_uids: ids("denied_host_uids")?, denied_host_gids: ids("denied_host_gids")? })
}

pub fn capabilities(list: Option<Setting<Vec<String>>>) -> Result<Capabilities, Error> {
    let Some(list) = list else { return Ok(Capabilities::DEFAULT) };
    let named = |name: &String| {
        Capabilities::named(name)
            .ok_or_else(|| list.invalid(format!("lists {name:?}, which is not a Linux capability")))
    };
    list.value.iter().filter(|name| !name.is_empty()).map(named).collect()
}
