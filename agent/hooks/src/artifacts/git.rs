//! Clones a repository into the working directory, in the child that fetches.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::mount::MountPropagationFlags;
use rustix::process::{Resource, Rlimit};
use rustix::thread::UnshareFlags;
use taskward_config::ArtifactLimits;
use taskward_runtime::helper;
use taskward_runtime::paths::DEFAULT_PATH;
use taskward_sys::{On, mount};

use super::child::SILENCE;
use super::source::{Protocol, Source};

/// Gives SSH the job's key, the hosts that root knows, and an account, without which it refuses to run. They are in
/// memory, in a mount namespace that ends with this process. Returns the command that git is to use. This needs root.
pub fn prepare_ssh(directory: &Path, key: Option<&[u8]>, root_home: &Path, insecure: bool) -> Result<String> {
    // SAFETY: this process has one thread, and no other shares its descriptors.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.on("unshare", "the mounts")?;
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .on("isolate", "the mounts")?;
    fs::create_dir(directory).on("create", directory)?;
    mount::ensure("tmpfs", directory, "size=16m,mode=711")?;

    let write = |name: &str, contents: &[u8]| -> Result<PathBuf> {
        let path = directory.join(name);
        fs::write(&path, contents)
            .and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(0o400)))
            .and_then(|()| chown(&path, Some(helper::USER), None))
            .on("write", &path)?;
        Ok(path)
    };
    let account =
        write("passwd", format!("taskward:x:{0}:{0}::/nonexistent:/bin/sh\n", helper::USER).as_bytes())?;
    rustix::mount::mount_bind(account, "/etc/passwd").on("mount an account at", "/etc/passwd")?;
    write("known_hosts", &fs::read(root_home.join(".ssh/known_hosts")).unwrap_or_default())?;
    // A key is often saved without its last line end, or with those of Windows, and OpenSSH takes neither.
    let key = key
        .map(|key| {
            write("key", format!("{}\n", String::from_utf8_lossy(key).replace('\r', "").trim()).as_bytes())
        })
        .transpose()?;
    Ok(format!(
        r#"ssh -o BatchMode=yes -o ServerAliveInterval=40 -o ConnectTimeout={} -o StrictHostKeyChecking={} -o "UserKnownHostsFile=\"$SSH_FILES/known_hosts\"" {}"#,
        SILENCE.as_secs(),
        if insecure { "no" } else { "yes" },
        if key.is_some() { r#"-o IdentitiesOnly=yes -i "$SSH_FILES/key""# } else { "" },
    ))
}

/// `ssh` is the command from [`prepare_ssh`], with the directory that was given to it.
pub fn clone(
    source: &Source,
    ssh: Option<(&str, &Path)>,
    insecure: bool,
    limits: &ArtifactLimits,
) -> Result<()> {
    let Protocol::Git { reference, depth, .. } = &source.protocol else { return Ok(()) };
    let most = Some(limits.unpacked_bytes).filter(|&bytes| bytes < u64::MAX);
    rustix::process::setrlimit(Resource::Fsize, Rlimit { current: most, maximum: most })?;
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.args(["-c", &format!("http.sslVerify={}", !insecure)]).args(arguments).stdin(Stdio::null());
        git.envs([
            ("PATH", DEFAULT_PATH),
            ("GIT_ALLOW_PROTOCOL", "http:https:git"),
            ("GIT_TERMINAL_PROMPT", "0"),
        ]);
        git.env("GIT_HTTP_LOW_SPEED_LIMIT", "1")
            .env("GIT_HTTP_LOW_SPEED_TIME", SILENCE.as_secs().to_string());
        if let Some((command, files)) = ssh {
            git.env("GIT_ALLOW_PROTOCOL", "http:https:git:ssh")
                .env("GIT_SSH_COMMAND", command)
                .env("SSH_FILES", files);
        }
        // SAFETY: between fork and exec this makes one system call.
        unsafe {
            git.pre_exec(|| {
                Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?)
            })
        };
        let output = git.output().context("start git")?;
        let said = String::from_utf8_lossy(&output.stderr).replace(source.url.as_str(), &source.to_string());
        // What SSH has to say comes before git's own first line.
        let lines: Vec<_> = said.lines().map(str::trim).collect();
        let last =
            lines.iter().position(|line| line.starts_with("fatal:")).unwrap_or(lines.len().saturating_sub(1));
        let cause = lines.get(last.saturating_sub(1)..=last).unwrap_or_default().join(" ");
        ensure!(output.status.success(), "git {} ended with {}: {cause}", arguments[0], output.status);
        Ok(())
    };
    let depth = depth.filter(|&depth| depth > 0).map(|depth| format!("--depth={depth}"));
    // A shallow clone has only the branch or tag that it is told of.
    let branch = reference.as_ref().filter(|_| depth.is_some()).map(|name| format!("--branch={name}"));
    let options = depth.iter().chain(&branch).map(String::as_str);
    git(&["clone", "--quiet"]
        .into_iter()
        .chain(options)
        .chain(["--", source.url.as_str(), "."])
        .collect::<Vec<_>>())?;
    reference.iter().try_for_each(|name| git(&["checkout", "--quiet", name, "--"]))?;
    git(&["submodule", "--quiet", "update", "--init", "--recursive"])
}
