//! `taskward fetch`: gets one artifact into a directory, as a user that cannot write to our other directories.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit};
use serde::{Deserialize, Serialize};
use taskward_config::ArtifactLimits;
use taskward_model::job::Artifact;
use taskward_runtime::helper;
use taskward_runtime::paths::DEFAULT_PATH;
use taskward_sys::confined::Dir;

use super::source::{Protocol, Source};
use super::unpack::{self, Budget};
use crate::web;

/// The output directory, relative to the workspace.
pub const OUTPUT: &str = "output";
pub const DOWNLOAD: &str = "download";
const MEMORY_BYTES: u64 = 1 << 30;
/// A server that says nothing for this long has stalled.
const SILENCE: Duration = Duration::from_mins(2);

#[derive(Serialize, Deserialize)]
pub struct FetchRequest {
    pub artifact: Artifact,
    pub limits: ArtifactLimits,
    pub workspace: PathBuf,
    pub cached: Option<PathBuf>,
}

pub fn serve() -> Result<()> {
    helper::serve(|order| Ok(fetch(&order).map_err(|error| format!("{error:#}"))))
}

fn fetch(FetchRequest { artifact, limits, workspace, cached }: &FetchRequest) -> Result<()> {
    let source = Source::read(artifact)?;
    let is_whole =
        |file: &File| source.checksum.as_ref().is_some_and(|checksum| checksum.check(file).is_ok());
    let cached = cached.as_ref().and_then(|path| File::open(path).ok()).filter(is_whole);
    let is_cached = cached.is_some();
    let create = |path: &Path| File::options().read(true).write(true).create_new(true).mode(0o600).open(path);
    let mut file = cached.map_or_else(|| create(&workspace.join(DOWNLOAD)), Ok)?;
    std::env::set_current_dir(workspace.join(OUTPUT))?;
    helper::confine(MEMORY_BYTES)?;

    let mut budget = Budget::new(limits);
    if source.protocol == Protocol::Git {
        clone(&source, artifact.insecure, limits)?;
        budget.survey(Path::new("."))?;
    } else {
        if !is_cached {
            taskward_runtime::blocking::block_on(download(
                &source,
                artifact,
                limits.download_bytes,
                &mut file,
            ))?;
            file.rewind()?;
            source.checksum.iter().try_for_each(|checksum| checksum.check(&file))?;
        }
        file.rewind()?;
        unpack::unpack(file, source.format, &source.file_name, &mut budget)?;
    }
    // Only this subdirectory is copied, so a link that stays within the download may still lead out of the task.
    Dir::trusted(".".as_ref())?
        .descend(&source.within, None)
        .with_context(|| format!("it has no directory {:?}", source.within))?;
    let wanted = Path::new(".").join(&source.within);
    unpack::check_links(&wanted, &wanted)
}

async fn download(source: &Source, artifact: &Artifact, most: u64, file: &mut File) -> Result<()> {
    let mut builder =
        reqwest::Client::builder().read_timeout(SILENCE).connect_timeout(SILENCE).user_agent("Taskward");
    if artifact.insecure {
        builder = builder.tls_certs_only([]).tls_danger_accept_invalid_certs(true);
    }
    let request = builder.build()?.get(source.url.clone());
    let request = artifact.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
    let mut response = request.send().await.map_err(web::root_cause)?;
    ensure!(response.status().is_success(), "the server answers {}", response.status());
    let mut total = 0;
    while let Some(chunk) = response.chunk().await.map_err(web::root_cause)? {
        total += chunk.len() as u64;
        ensure!(total <= most, "it is larger than `http_max_size`, which is {most} bytes");
        file.write_all(&chunk)?;
    }
    Ok(())
}

fn clone(source: &Source, insecure: bool, limits: &ArtifactLimits) -> Result<()> {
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
        // SAFETY: between fork and exec this makes one system call.
        unsafe {
            git.pre_exec(|| {
                Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?)
            })
        };
        let output = git.output().context("start git")?;
        let said = String::from_utf8_lossy(&output.stderr).replace(source.url.as_str(), &source.to_string());
        ensure!(
            output.status.success(),
            "git {} ended with {}: {}",
            arguments[0],
            output.status,
            said.lines().last().unwrap_or_default()
        );
        Ok(())
    };
    let depth = source.depth.filter(|&depth| depth > 0).map(|depth| format!("--depth={depth}"));
    // A shallow clone has only the branch or tag that it is told of.
    let branch = source.reference.as_ref().filter(|_| depth.is_some()).map(|name| format!("--branch={name}"));
    let options = depth.iter().chain(&branch).map(String::as_str);
    git(&["clone", "--quiet"]
        .into_iter()
        .chain(options)
        .chain(["--", source.url.as_str(), "."])
        .collect::<Vec<_>>())?;
    source.reference.iter().try_for_each(|name| git(&["checkout", "--quiet", name, "--"]))?;
    git(&["submodule", "--quiet", "update", "--init", "--recursive"])
}
