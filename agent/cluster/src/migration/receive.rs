//! `taskward receive`: unpacks another node's snapshot.
//!
//! The archive is hostile: a task chose its names and links, and the other node may be in anyone's hands. Owners have to
//! be restored, which takes root, so this process changes its root to the new directory before it reads a byte.

use std::fs::{self, File, FileTimes, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use reqwest::redirect::Policy;
use reqwest::{Response, StatusCode};
use serde::{Deserialize, Serialize};
use tar::EntryType;
use taskward_config::Endpoint;
use taskward_hooks::web;
use taskward_model::ids::AllocId;
use taskward_runtime::helper;
use tokio::runtime::Runtime;
use tokio::time::timeout;

use super::{Part, error_entry, prepare, publish};

const TO_ANSWER: Duration = Duration::from_secs(15);
/// A sender that says nothing for this long has stalled.
const SILENCE: Duration = Duration::from_mins(1);
const MEMORY_BYTES: u64 = 256 << 20;
/// A snapshot must leave this much of the disk to the node's other work.
const SPARE_BYTES: u64 = 256 << 20;
const SPARE_INODES: u64 = 1024;

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub endpoint: Endpoint,
    pub allocs: PathBuf,
    pub alloc: AllocId,
    pub earlier: String,
    pub parts: Vec<Part>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Failure {
    pub cause: String,
    /// Another attempt would fail too.
    pub is_final: bool,
}

/// The connection failed, which says nothing about the snapshot.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Cut(String);

pub fn serve() -> Result<()> {
    helper::serve(|order| {
        Ok(receive(&order)
            .map_err(|error| Failure { cause: format!("{error:#}"), is_final: !error.is::<Cut>() }))
    })
}

fn receive(order: &Order) -> Result<()> {
    helper::limit(MEMORY_BYTES)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let response = runtime.block_on(request(order))?;
    let (own, arriving) = prepare(&order.allocs, order.alloc, false)?;
    rustix::process::chroot(arriving.handle_path())?;
    std::env::set_current_dir("/")?;
    let mut download = Download { runtime, response, rest: Default::default(), failure: None };
    if let Err(error) = unpack(&mut download, order) {
        // A part is of no use, and may have filled the disk.
        let _ = own.remove_tree(super::ARRIVING.as_ref());
        return Err(download.failure.map_or(error, |cause| Cut(cause).into()));
    }
    // The other node may remove its copy at any time now.
    rustix::fs::syncfs(File::open("/")?)?;
    publish(&own, order.alloc)
}

async fn request(Order { endpoint, earlier, .. }: &Order) -> Result<Response> {
    let url = web::base_url(endpoint)?.join(&format!("/v1/client/allocation/{earlier}/snapshot"))?;
    let request = web::client(endpoint, Policy::none())?
        .get(url)
        .header("X-Nomad-Token", endpoint.token.clone().unwrap_or_default());
    let sent = timeout(TO_ANSWER, request.send()).await.map_err(|_| Cut("it does not answer".into()))?;
    let mut response = sent.map_err(|error| Cut(web::root_cause(error).to_string()))?;
    let status = response.status();
    if !status.is_success() {
        let start = timeout(TO_ANSWER, response.chunk())
            .await
            .ok()
            .and_then(Result::ok)
            .flatten()
            .unwrap_or_default();
        let text = format!(
            "it answers {status}: {:.200}",
            String::from_utf8_lossy(&start).trim().escape_debug().to_string()
        );
        ensure!(matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS), text);
        bail!(Cut(text));
    }
    Ok(response)
}

struct Download {
    runtime: Runtime,
    response: Response,
    rest: axum::body::Bytes,
    failure: Option<String>,
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.rest.is_empty() {
            let chunk = match self.runtime.block_on(async { timeout(SILENCE, self.response.chunk()).await }) {
                Ok(chunk) => chunk.map_err(|error| web::root_cause(error).to_string()),
                Err(_) => Err("it has stalled".into()),
            };
            self.rest = chunk
                .map_err(|cause| io::Error::other(self.failure.insert(cause).clone()))?
                .unwrap_or_default();
        }
        (&*self.rest.split_to(self.rest.len().min(buffer.len()))).read(buffer)
    }
}

fn unpack(input: impl Read, order: &Order) -> Result<()> {
    for entry in tar::Archive::new(input).entries()? {
        let mut entry = entry.context("read the snapshot")?;
        let written = entry.path()?.into_owned();
        if written == Path::new(&error_entry(&order.earlier)) {
            bail!("its snapshot is incomplete: {}", io::read_to_string(entry.take(300))?.escape_debug());
        }
        // A task that the job no longer has leaves its files behind.
        if let Some(path) = place(&written, &order.parts)? {
            add(&mut entry, &path).with_context(|| format!("unpack {written:?}"))?;
        }
    }
    Ok(())
}

fn place(written: &Path, parts: &[Part]) -> Result<Option<PathBuf>> {
    ensure!(
        written.components().all(|step| matches!(step, Component::Normal(_))),
        "its entry {written:?} leads outside it"
    );
    let place = |(parent, on_disk, name): &Part| {
        let rest = written.strip_prefix(Path::new(parent).join(name)).ok()?;
        Some(Path::new("/").join(on_disk).join(name).join(rest).components().collect())
    };
    Ok(parts.iter().find_map(place))
}

fn add(entry: &mut tar::Entry<'_, impl Read>, path: &Path) -> Result<()> {
    let (header, disk) = (entry.header().clone(), rustix::fs::statvfs("/")?);
    let has_inodes = disk.f_files == 0 || disk.f_favail > SPARE_INODES;
    ensure!(
        has_inodes && disk.f_bavail.saturating_mul(disk.f_frsize) > entry.size().saturating_add(SPARE_BYTES),
        "this node's disk has no room for it"
    );
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mode = match header.entry_type() {
        EntryType::Directory => {
            fs::create_dir_all(path).map(|()| Some(header.mode().unwrap_or(0o755) & 0o3777))?
        }
        EntryType::Symlink => {
            std::os::unix::fs::symlink(entry.link_name()?.unwrap_or_default(), path).map(|()| None)?
        }
        EntryType::Regular => {
            let mut file = File::create_new(path)?;
            ensure!(io::copy(entry, &mut file)? == entry.size(), "the snapshot ends in the middle of it");
            let modified = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime()?));
            file.set_times(FileTimes::new().set_modified(modified.unwrap_or(SystemTime::UNIX_EPOCH)))?;
            // A program that sets its user would give the task rights that its job did not ask for.
            Some(header.mode()? & 0o777)
        }
        // Pipes and devices hold no data.
        _ => return Ok(()),
    };
    lchown(path, header.uid()?.try_into().ok(), header.gid()?.try_into().ok())?;
    Ok(mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))?)
}
