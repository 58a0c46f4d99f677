//! Writes an allocation's snapshot for the node of its replacement.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_URL_SAFE, Engine};
use blake2::Blake2bMac512;
use blake2::digest::Mac;
use rustix::fs::{FileType, Stat};
use tar::{Builder, EntryType, Header};
use taskward_model::ids::AllocId;
use taskward_sys::On;
use taskward_sys::confined::{Dir, handle_path};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::timeout;

use super::{Part, error_entry, parts};
use crate::Member;
use crate::acl::DENIED;

const MAX_TRANSFERS: u32 = 16;
/// Each level holds descriptors.
const MAX_DEPTH: usize = 128;
/// A receiver that takes nothing for this long has stalled.
const SILENCE: Duration = Duration::from_mins(2);
/// How long a drained node waits for a replacement to ask for a disk.
const TO_ASK: Duration = Duration::from_secs(30);

pub struct Departures {
    transfers: Arc<Semaphore>,
    /// The allocations whose snapshots have been sent whole.
    sent: watch::Sender<HashSet<AllocId>>,
}

impl Default for Departures {
    fn default() -> Self {
        Self { transfers: Arc::new(Semaphore::new(MAX_TRANSFERS as usize)), sent: watch::Sender::default() }
    }
}

impl Departures {
    /// Waits for the disks that are still to be fetched, since nobody could get them once the agent has ended.
    pub async fn finish(&self, member: &Member) {
        let now = taskward_runtime::clock::now().instant;
        let is_recent =
            |alloc: &&taskward_model::lifecycle::Alloc| now.since(alloc.state.since.instant) < 10 * TO_ASK;
        let due: HashSet<_> = member
            .reconciler()
            .allocs()
            .filter(|alloc| alloc.may_migrate() && alloc.has_ended())
            .filter(is_recent)
            .map(|alloc| alloc.state.id)
            .collect();
        if member.host.http_address().is_some() {
            let _ = timeout(TO_ASK, self.sent.subscribe().wait_for(|sent| due.is_subset(sent))).await;
            let _ = self.transfers.acquire_many(MAX_TRANSFERS).await;
        }
    }
}

/// Returns the archive in pieces, or a status and a reason. The servers make the token from this node's secret.
pub fn snapshot(
    member: &Arc<Member>,
    id: &str,
    token: &str,
) -> Result<mpsc::Receiver<Vec<u8>>, (u16, String)> {
    let mac = Blake2bMac512::new_from_slice(member.identity.secret.as_bytes())
        .ok()
        .zip(BASE64_URL_SAFE.decode(token).ok());
    if mac.is_none_or(|(mac, given)| mac.chain_update(id).verify_slice(&given).is_err()) {
        return Err((403, DENIED.into()));
    }
    let reconciler = member.reconciler();
    let alloc =
        id.parse().ok().filter(|&id| reconciler.has_directory(id)).and_then(|id| reconciler.alloc(id));
    let alloc =
        alloc.ok_or((404, "the allocation's directory has been collected, or never existed".into()))?;
    let busy = |_| (503, "too many disks are being sent".to_owned());
    let turn = Arc::clone(&member.departures.transfers).try_acquire_owned().map_err(busy)?;
    let (id, parts, member, (sender, pieces)) =
        (alloc.state.id, parts(alloc), Arc::clone(member), mpsc::channel(2));
    let output = BufWriter::with_capacity(64 << 10, Pieces(sender, tokio::runtime::Handle::current()));
    let work = move || {
        let (mut archive, _turn) = (Builder::new(output), turn);
        let written = write(&mut archive, &member, id, &parts);
        if let Err(error) = &written {
            let text = format!("{error:#}");
            tracing::warn!(alloc = id.short(), "send the disk to another node: {text}");
            let mut header = Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(0o644);
            let _ = archive.append_data(&mut header, error_entry(&id.to_string()), text.as_bytes());
        }
        if archive.into_inner().and_then(|mut output| output.flush()).is_ok() && written.is_ok() {
            let reconciler = member.reconciler();
            member.departures.sent.send_modify(|sent| {
                sent.retain(|&other| reconciler.has_directory(other));
                sent.insert(id);
            });
        }
    };
    std::thread::Builder::new()
        .name("snapshot".into())
        .spawn(work)
        .map_err(|error| (503, error.to_string()))?;
    Ok(pieces)
}

struct Pieces(mpsc::Sender<Vec<u8>>, tokio::runtime::Handle);

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.1.block_on(async { self.0.send_timeout(bytes.into(), SILENCE).await });
        sent.map(|()| bytes.len()).map_err(|_| io::Error::other("the other node has stopped reading"))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write(archive: &mut Builder<impl Write>, member: &Member, id: AllocId, parts: &[Part]) -> Result<()> {
    let own = Dir::trusted(&member.host.layout.allocs())?.dir(id.to_string())?;
    // An allocation that never ran may hold a disk that it had fetched.
    let root = own.dir(taskward_runtime::allocdir::migrated(id).file_name().unwrap_or_default());
    for (written, on_disk, name) in parts {
        let mut parents = root.iter().chain([&own]).filter_map(|root| root.dir(on_disk).ok());
        if let Some(parent) = parents.find(|parent| parent.dir(name).is_ok()) {
            add(archive, &parent, name.as_ref(), &Path::new(written).join(name))?;
        }
    }
    ensure!(member.reconciler().has_directory(id), "the directory was collected meanwhile");
    Ok(())
}

/// A file keeps its owner and mode, so a hard link to one of the host's gives the task nothing that it could not read.
fn add(archive: &mut Builder<impl Write>, parent: &Dir, name: &Path, path: &Path) -> Result<()> {
    ensure!(path.iter().count() <= MAX_DEPTH, "its directories are more than {MAX_DEPTH} levels deep");
    let entry = match parent.entry(name) {
        // What is mounted there is not part of the disk.
        Err(error) if error.is(rustix::io::Errno::XDEV) => return Ok(()),
        other => other?,
    };
    let status = rustix::fs::fstat(&entry)?;
    match FileType::from_raw_mode(status.st_mode) {
        FileType::Directory => {
            archive.append_data(&mut header(EntryType::Directory, &status, 0), path, io::empty())?;
            let directory = parent.dir(name)?;
            for inner in std::fs::read_dir(directory.handle_path())? {
                let name = inner?.file_name();
                add(archive, &directory, name.as_ref(), &path.join(&name))?;
            }
        }
        FileType::Symlink => {
            let target = rustix::fs::readlinkat(&entry, "", Vec::new())?;
            archive.append_link(
                &mut header(EntryType::Symlink, &status, 0),
                path,
                OsStr::from_bytes(target.as_bytes()),
            )?;
        }
        FileType::RegularFile => {
            let (file, size) =
                (File::open(handle_path(entry.as_fd())).on("open", path)?, status.st_size.cast_unsigned());
            // The archive stays readable even if the file shrinks or fails, so that the error can follow in it.
            let mut contents = Tolerant { file: file.take(size), error: None };
            archive.append_data(
                &mut header(EntryType::Regular, &status, size),
                path,
                (&mut contents).chain(io::repeat(0)).take(size),
            )?;
            contents.error.map_or(Ok(()), Err).on("read", path)?;
            ensure!(contents.file.limit() == 0, "{path:?} has shrunk meanwhile");
        }
        _ => {}
    }
    Ok(())
}

/// Ends at an error, and keeps it.
struct Tolerant {
    file: io::Take<File>,
    error: Option<io::Error>,
}

impl Read for Tolerant {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.file.read(buffer).map_err(|error| self.error = Some(error)).unwrap_or(0))
    }
}

fn header(kind: EntryType, status: &Stat, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(status.st_mode & 0o7777);
    header.set_uid(status.st_uid.into());
    header.set_gid(status.st_gid.into());
    header.set_mtime(status.st_mtime.max(0).cast_unsigned());
    header
}
