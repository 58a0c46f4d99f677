//! `taskward fetch`: gets one artifact into a directory, as a user that cannot write to our other directories.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::Url;
use serde::{Deserialize, Serialize};
use taskward_config::ArtifactLimits;
use taskward_model::job::Artifact;
use taskward_runtime::blocking::block_on;
use taskward_runtime::helper;

use super::checksum::{Checksum, Expected};
use super::git;
use super::s3::Bucket;
use super::source::{Protocol, Source};
use super::unpack::{self, Budget};
use crate::web;

/// The output directory, relative to the workspace.
pub const OUTPUT: &str = "output";
pub const DOWNLOAD: &str = "download";
const MEMORY_BYTES: u64 = 1 << 30;
/// A server that says nothing for this long has stalled.
pub const SILENCE: Duration = Duration::from_mins(2);
/// The limit on a file of checksums, and on a page of a bucket's list.
const MAX_LIST_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
pub struct FetchRequest {
    pub artifact: Artifact,
    pub limits: ArtifactLimits,
    pub workspace: PathBuf,
    pub cached: Option<PathBuf>,
    /// The agent's home directory, for the SSH hosts that it knows.
    pub home: PathBuf,
}

pub fn serve() -> Result<()> {
    helper::serve(|order| Ok(fetch(&order).map_err(|error| format!("{error:#}"))))
}

/// Returns what the task is to get, relative to the output: a directory, or with `mode = "file"` a file.
fn fetch(FetchRequest { artifact, limits, workspace, cached, home }: &FetchRequest) -> Result<PathBuf> {
    let source = Source::read(artifact)?;
    let is_whole = |file: &File| source.known_checksum().is_some_and(|checksum| checksum.check(file).is_ok());
    let cached = cached.as_ref().and_then(|path| File::open(path).ok()).filter(is_whole);
    let is_cached = cached.is_some();
    let create = |path: &Path| File::options().read(true).write(true).create_new(true).mode(0o600).open(path);
    let mut file = cached.map_or_else(|| create(&workspace.join(DOWNLOAD)), Ok)?;
    let ssh_files = workspace.join("ssh");
    let ssh = match &source.protocol {
        Protocol::Git { ssh_key, .. } if ssh_key.is_some() || source.url.scheme() == "ssh" => {
            Some(git::prepare_ssh(&ssh_files, ssh_key.as_deref(), home, artifact.insecure)?)
        }
        _ => None,
    };
    std::env::set_current_dir(workspace.join(OUTPUT))?;
    helper::confine(MEMORY_BYTES)?;

    let mut budget = Budget::new(limits);
    if let Protocol::Git { .. } = source.protocol {
        git::clone(&source, ssh.as_deref().map(|command| (command, &*ssh_files)), artifact.insecure, limits)?;
        budget.survey(Path::new("."))?;
    } else if is_cached || block_on(Downloads::new(artifact, limits)?.all(&source, &mut file, &mut budget))? {
        file.rewind()?;
        unpack::unpack(file, source.format, &source.file_name, &mut budget)?;
    }
    // Only this subdirectory is copied, so a link that stays within the download may still lead out of the task.
    let wanted = select(&source.within)?;
    unpack::check_links(&wanted, &wanted)?;
    let wanted = if artifact.is_file { only_file(wanted)? } else { wanted };
    Ok(wanted.strip_prefix(".")?.into())
}

/// The one directory that the path names, whose parts may be patterns.
fn select(within: &Path) -> Result<PathBuf> {
    let mut found = vec![PathBuf::from(".")];
    for part in within {
        let pattern = glob::Pattern::new(&part.to_string_lossy()).ok();
        let is_meant = |entry: &fs::DirEntry| {
            let is_named = entry.file_name() == part
                || pattern.as_ref().is_some_and(|it| it.matches(&entry.file_name().to_string_lossy()));
            is_named && entry.file_type().is_ok_and(|kind| kind.is_dir())
        };
        found = found
            .iter()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten()
            .filter(is_meant)
            .map(|entry| entry.path())
            .collect();
    }
    ensure!(found.len() < 2, "it has {} directories that match {within:?}", found.len());
    found.pop().with_context(|| format!("it has no directory {within:?}"))
}

fn only_file(mut path: PathBuf) -> Result<PathBuf> {
    while path.symlink_metadata()?.is_dir() {
        let [only] = &fs::read_dir(&path)?.collect::<Result<Vec<_>, _>>()?[..] else {
            bail!("`mode` is \"file\", and it is not one file")
        };
        path = only.path();
    }
    Ok(path)
}

struct Downloads<'a> {
    client: reqwest::Client,
    artifact: &'a Artifact,
    limits: &'a ArtifactLimits,
}

impl<'a> Downloads<'a> {
    fn new(artifact: &'a Artifact, limits: &'a ArtifactLimits) -> Result<Self> {
        let mut builder =
            reqwest::Client::builder().read_timeout(SILENCE).connect_timeout(SILENCE).user_agent("Taskward");
        if artifact.insecure {
            builder = builder.tls_certs_only([]).tls_danger_accept_invalid_certs(true);
        }
        Ok(Self { client: builder.build()?, artifact, limits })
    }

    /// Returns whether the artifact is in `file`. A folder of a bucket is written straight to the working directory.
    async fn all(self, source: &Source, file: &mut File, budget: &mut Budget) -> Result<bool> {
        let checksum = match &source.checksum {
            Some(Expected::Listed(list)) => {
                let text = self
                    .text(list.clone(), list.origin() == source.url.origin())
                    .await
                    .context("get its checksums")?;
                Some(Checksum::find(
                    &text,
                    &percent_encoding::percent_decode_str(source.url.path()).decode_utf8_lossy(),
                )?)
            }
            _ => source.known_checksum().cloned(),
        };
        let url = match &source.protocol {
            Protocol::S3(bucket) => {
                let may_be_folder = !self.artifact.is_file && source.format.is_none() && checksum.is_none();
                if may_be_folder && self.folder(bucket, file, budget).await? {
                    return Ok(false);
                }
                bucket.object(&bucket.key)
            }
            _ => source.url.clone(),
        };
        self.get(url, true, self.limits.download_bytes, file).await?;
        file.rewind()?;
        checksum.iter().try_for_each(|checksum| checksum.check(&*file)).map(|()| true)
    }

    /// Returns whether there is such a folder. One who may not list the bucket may still read an object.
    async fn folder(&self, bucket: &Bucket, scratch: &mut File, budget: &mut Budget) -> Result<bool> {
        let Ok(mut page) = self.text(bucket.listing(None), true).await else { return Ok(false) };
        let mut is_found = false;
        loop {
            let (keys, next) = Bucket::read_listing(&page)?;
            for key in keys.iter().filter(|key| !key.ends_with('/')) {
                let Some(name) = key.strip_prefix(&bucket.prefix()) else { continue };
                scratch.set_len(0).and_then(|()| scratch.rewind())?;
                self.get(bucket.object(key), true, self.limits.download_bytes, scratch).await?;
                scratch.rewind()?;
                unpack::unpack(scratch.try_clone()?, None, name, budget)?;
                is_found = true;
            }
            let Some(next) = next else { return Ok(is_found) };
            page = self.text(bucket.listing(Some(&next)), true).await?;
        }
    }

    async fn text(&self, url: Url, has_headers: bool) -> Result<String> {
        let mut bytes = Vec::new();
        self.get(url, has_headers, MAX_LIST_BYTES, &mut bytes).await?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    /// The job's headers may hold credentials, so they go only to the artifact's own server.
    async fn get(&self, url: Url, has_headers: bool, most: u64, output: &mut impl Write) -> Result<()> {
        let headers = self.artifact.headers.iter().filter(|_| has_headers);
        let request =
            headers.fold(self.client.get(url), |request, (name, value)| request.header(name, value));
        let mut response = request.send().await.map_err(web::root_cause)?;
        if !response.status().is_success() {
            // S3 tells a wrong key from a denial only by this code. The rest of its answer may quote the request.
            let start = response.chunk().await.ok().flatten().unwrap_or_default();
            let start = String::from_utf8_lossy(&start);
            let code = start.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>"));
            let code = code.map(|(code, _)| format!(" ({code:.60})")).unwrap_or_default();
            bail!("the server answers {}{code}", response.status());
        }
        let mut total = 0;
        while let Some(chunk) = response.chunk().await.map_err(web::root_cause)? {
            total += chunk.len() as u64;
            ensure!(total <= most, "it is larger than `http_max_size`, which is {most} bytes");
            output.write_all(&chunk)?;
        }
        Ok(())
    }
}
