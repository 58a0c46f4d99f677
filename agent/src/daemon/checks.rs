//! Tries what a configuration asks of this machine, and changes nothing. `doctor` and `preflight` show the results.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use reqwest::redirect::Policy;
use taskward_config::Config;
use taskward_hooks::network::custom;
use taskward_hooks::web;
use taskward_sys::{On, cgroup};

use super::certificates::Certificates;
use super::node;

pub struct Trial {
    pub name: &'static str,
    pub result: Result<String>,
    pub fix: &'static str,
    /// The agent does not start if this fails.
    pub is_needed: bool,
}

/// Lists only what the configuration uses.
pub fn all(config: &Config, data_dir: &Path) -> Vec<Trial> {
    let (mut trials, client) = (Vec::new(), &config.client);
    let mut add = |name, result, fix| {
        let is_needed = !matches!(name, "Consul" | "Vault" | "CNI network" | "host volume" | "plugin");
        trials.push(Trial { name, result, fix, is_needed })
    };
    if config.tls.is_some() {
        add(
            "certificates",
            Certificates::load(config, &[]).map(|_| "can be used".into()),
            "see the `tls` block",
        );
    }
    for (name, endpoint) in [("Consul", &config.consul.endpoint)]
        .into_iter()
        .chain(config.vault.as_ref().map(|vault| ("Vault", &vault.endpoint)))
    {
        if endpoint.url.starts_with("https") {
            add(
                name,
                web::client(endpoint, Policy::none()).map(|_| "its certificates can be used".into()),
                "see its block's files",
            );
        }
    }
    let address = |pool: taskward_model::ports::Pool| {
        pool.networks.get("default").and_then(|it| Some(format!("{} on {}", it.address?, it.interface)))
    };
    add(
        "network",
        node::pool(client).map(|pool| address(pool).unwrap_or("no address".into())),
        "see `network_interface`",
    );
    if let Err(error) = node::usable(client, Vec::new(), node::total(client, &[])) {
        add("processors", Err(error), "reserve fewer");
    }
    host_volumes(config)
        .into_iter()
        .for_each(|result| add("host volume", result, "create it, or change its `path`"));
    for fault in custom::load(&client.bridge.cni_config_dir).1 {
        add("CNI network", Err(anyhow::Error::msg(fault)), "mend or remove the file");
    }
    for file in config.plugins.configured.keys().map(|file| config.plugins.directory(data_dir).join(file)) {
        let found =
            rustix::fs::access(&file, rustix::fs::Access::EXEC_OK).on("execute", &file).map_err(Into::into);
        add(
            "plugin",
            found.map(|()| format!("{} can be executed", file.display())),
            "put it in `plugin_dir` and make it executable, or remove its `plugin` block",
        );
    }
    if let Some(file) = config.log_file.as_ref().filter(|file| file.path.is_dir() || file.path.is_symlink()) {
        let error = anyhow::anyhow!("{} is a directory or a link", file.path.display());
        add("log file", Err(error), "name a file, or end a directory's name with `/`");
    }
    let log_dir = config.log_file.as_ref().and_then(|file| file.path.parent());
    for error in [Some(data_dir), client.alloc_dir.as_deref(), log_dir]
        .into_iter()
        .flatten()
        .filter_map(|path| creatable(path).err())
    {
        add("directory", Err(error), "choose another path");
    }
    if let Some(name) = &config.taskward.api_group {
        let group = nix::unistd::Group::from_name(name).ok().flatten().map(|group| group.name);
        add(
            "API group",
            group.with_context(|| format!("there is no group {name:?}")),
            "create it with `groupadd`",
        );
    }
    if let Some(missing) =
        cgroup::root().ok().map(|root| root.child(&config.taskward.host_cgroup)).filter(|host| !host.exists())
    {
        add(
            "host cgroup",
            Err(anyhow::anyhow!("{} does not exist", missing.path().display())),
            "see `taskward.host_cgroup`",
        );
    }
    trials
}

pub fn host_volumes(config: &Config) -> Vec<Result<String>> {
    let find = |(name, volume): (&String, &taskward_config::HostVolume)| {
        let found = volume
            .path
            .metadata()
            .on("find", &volume.path)
            .with_context(|| format!("the host volume {name:?} is missing"));
        found.map(|_| format!("{name}, at {}", volume.path.display()))
    };
    config.client.host_volumes.iter().map(find).collect()
}

fn creatable(directory: &Path) -> Result<()> {
    let path = std::path::absolute(Path::new(".").join(directory))?;
    let nearest = path.ancestors().find(|above| above.exists()).unwrap_or(&path);
    ensure!(
        nearest.is_dir(),
        "{} cannot be a directory, since {} is a file",
        path.display(),
        nearest.display()
    );
    let is_read_only = rustix::fs::statvfs(nearest)
        .on("measure", nearest)?
        .f_flag
        .contains(rustix::fs::StatVfsMountFlags::RDONLY);
    let kind = rustix::fs::statfs(nearest).on("measure", nearest)?.f_type;
    let is_kernels = [libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC].contains(&kind);
    ensure!(!is_read_only && !is_kernels, "{} is on a filesystem that is read-only", path.display());
    Ok(())
}
