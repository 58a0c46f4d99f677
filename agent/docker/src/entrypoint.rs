//! Gives a container its command and environment, and keeps the secrets among them off the Engine's disk.
//!
//! The Engine stores both in the container's `config.v2.json`. So a task that has variables from a template, Vault,
//! Consul or an identity starts with a small program of ours instead, which reads them from memory and executes the
//! real command in its place.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bollard::models::ImageConfig;
use rustix::mount::MountFlags;
use serde_json::{Value, json};
use taskward_model::environment::{self, MAX_TOTAL, Variables};
use taskward_model::job::docker::Settings;
use taskward_runtime::context::TaskContext;
use taskward_runtime::paths::DEFAULT_PATH;
use taskward_runtime::staging;
use taskward_supervisor::ENTRYPOINT;
use taskward_sys::On;

use crate::{DockerTask, Error};

/// The directory in the container that holds our program and the file that it reads.
const DIRECTORY: &str = "/.taskward";
/// The name, in the task's hook state, of the variables that were kept from the Engine.
const SECRET_VARIABLES: &str = "container-variables";

/// Completes the request that creates the container.
pub async fn set_command(
    context: &DockerTask,
    settings: &Settings,
    variables: Variables,
    body: &mut Value,
) -> taskward_runtime::error::Result<()> {
    let from_hooks = context.hook_state().variables(context.task.hooks());
    // The job's `env` block may have built a variable from one that a hook provided.
    let is_secret = |(name, value): &(String, String)| {
        from_hooks.contains_key(name)
            || from_hooks.values().any(|secret| !secret.is_empty() && value.contains(secret))
    };
    let path = variables.get("PATH").cloned();
    let (secret, plain): (Vec<_>, Vec<_>) = variables.into_iter().partition(is_secret);
    let [secret, plain]: [Vec<String>; 2] =
        [secret, plain].map(|pairs| pairs.iter().map(|(name, value)| format!("{name}={value}")).collect());
    body["Env"] = plain.into();
    if from_hooks.is_empty() {
        body["Entrypoint"] = json!(settings.entrypoint);
        body["Cmd"] = json!(Some(&settings.command).filter(|words| !words.is_empty()));
        return Ok(());
    }

    let name = &settings.image.to_string();
    let image =
        context.docker.engine.call("inspect the image", async |docker| docker.inspect_image(name).await);
    let image = image.await?.config.unwrap_or_default();
    let arguments = command(settings, &image);
    let program = arguments
        .first()
        .ok_or_else(|| Error::Fatal("neither the task nor its image names a command".into()))?;
    let of_image = || image.env.iter().flatten().find_map(|variable| variable.strip_prefix("PATH="));
    let paths = match program.contains('/') {
        true => vec![program.clone()],
        false => {
            let directories = path.as_deref().or_else(of_image).unwrap_or(DEFAULT_PATH).split(':');
            directories
                .map(|directory| Path::new(directory).join(program).to_string_lossy().into_owned())
                .collect()
        }
    };
    let file = encode([&paths, &arguments, &secret])?;
    context
        .hook_state()
        .put(SECRET_VARIABLES, &secret)
        .map_err(|error| Error::Retryable(format!("{error:#}")))?;
    let directory = staging::path(context).join("entrypoint");
    let directory = tokio::task::spawn_blocking(move || stage(directory, &file)).await??;

    body["Entrypoint"] = json!([format!("{DIRECTORY}/entrypoint")]);
    if let Some(mounts) = body["HostConfig"]["Mounts"].as_array_mut() {
        mounts.push(json!({"Type": "bind", "Source": directory, "Target": DIRECTORY, "ReadOnly": true}));
    }
    Ok(())
}

/// What a command in the running container needs, beyond the variables that the Engine gives it.
pub fn secret_variables(context: &TaskContext) -> Vec<String> {
    context.hook_state().get(SECRET_VARIABLES)
}

/// Chooses the command as the Engine would: a task's own entrypoint also discards the image's command.
fn command(settings: &Settings, image: &ImageConfig) -> Vec<String> {
    let has_own = settings.entrypoint.as_ref().is_some_and(|words| !words.is_empty());
    let command = match settings.command.is_empty() && !has_own {
        true => image.cmd.clone().unwrap_or_default(),
        false => settings.command.clone(),
    };
    let entrypoint = settings.entrypoint.clone().or(image.entrypoint.clone()).unwrap_or_default();
    // A single empty string means no entrypoint at all.
    let entrypoint = if entrypoint == [""] { Vec::new() } else { entrypoint };
    [entrypoint, command].concat()
}

/// The format is described in the program's source.
fn encode(lists: [&[String]; 3]) -> taskward_runtime::error::Result<Vec<u8>> {
    if lists.iter().copied().flatten().any(|item| item.contains('\0')) {
        return Err(Error::Fatal("an argument or a variable holds a NUL character".into()).into());
    }
    let items = |list: &[String]| list.iter().map(|item| format!("+{item}\0")).collect::<String>() + "\0";
    let file = lists.map(items).concat().into_bytes();
    // The program keeps a few nulls after the file.
    if file.len() + 4 > MAX_TOTAL { Err(environment::Error::TooLarge.into()) } else { Ok(file) }
}

/// Writes the program to its own tmpfs, because nothing in the staging directory may be executed.
fn stage(directory: PathBuf, command: &[u8]) -> taskward_sys::Result<PathBuf> {
    std::fs::create_dir_all(&directory).on("create", &directory)?;
    rustix::mount::mount(
        "taskward",
        &directory,
        "tmpfs",
        MountFlags::NOSUID | MountFlags::NODEV,
        c"mode=755,size=4m",
    )
    .on("mount", &directory)?;
    // The files are world-readable since the container may run as any user. Host users cannot reach the directory.
    for (name, contents, mode) in [("entrypoint", ENTRYPOINT, 0o555), ("command", command, 0o444)] {
        let path = directory.join(name);
        std::fs::write(&path, contents)
            .and_then(|()| std::fs::set_permissions(&path, PermissionsExt::from_mode(mode)))
            .on("write", &path)?;
    }
    Ok(directory)
}
