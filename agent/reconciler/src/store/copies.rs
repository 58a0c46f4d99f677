//! Each job version and allocation as a root-only file, in `records/jobs` and `records/allocs`.
//!
//! An allocation's file is rewritten only when something changes that decides what runs.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use taskward_model::ids::AllocId;
use taskward_model::lifecycle::AllocState;
use taskward_sys::{On, Result};

use super::{Contents, JobRecord, RecordId};

/// The suffix carries the format's version.
const SUFFIX: &str = ".v1.json";

pub struct Copies {
    root: PathBuf,
    /// A digest of the significant fields of each file.
    written: HashMap<PathBuf, u64>,
    /// New file contents that could not be written because the disk was full.
    owed: HashMap<PathBuf, (u64, Vec<u8>)>,
}

/// A file's contents.
#[derive(Default, Serialize, Deserialize)]
pub struct Copied<T> {
    /// The number of the write that made this copy. It reveals a database that has lost later writes.
    pub write: u64,
    pub record: T,
}

pub struct Found {
    pub boot_id: Copied<String>,
    pub jobs: Vec<Copied<JobRecord>>,
    pub allocs: Vec<Copied<AllocState>>,
}

/// Files that are written, and not yet in place. Dropping them removes them.
#[derive(Default)]
pub struct Staged {
    files: Vec<(PathBuf, u64)>,
    owed: HashMap<PathBuf, (u64, Vec<u8>)>,
}

impl Copies {
    pub fn open(root: &Path) -> Result<(Self, Found)> {
        let mut copies = Self { root: root.to_owned(), written: HashMap::new(), owed: HashMap::new() };
        let found = Found {
            boot_id: read(&copies.boot_path()).unwrap_or_default(),
            jobs: read_all(&root.join("jobs"))?,
            allocs: read_all(&root.join("allocs"))?,
        };
        let boot_id = &found.boot_id.record;
        let jobs =
            found.jobs.iter().map(|Copied { record, .. }| (copies.path(&record.id()), job_digest(record)));
        let allocs = found.allocs.iter().map(|Copied { record, .. }| {
            (copies.path(&RecordId::Alloc(record.id)), alloc_digest(record, boot_id))
        });
        copies.written = jobs.chain(allocs).chain([(copies.boot_path(), digest(boot_id))]).collect();
        Ok((copies, found))
    }

    /// Whether the disk had no room for some file.
    pub fn are_behind(&self) -> bool {
        !self.owed.is_empty()
    }

    fn boot_path(&self) -> PathBuf {
        self.root.join(format!("boot{SUFFIX}"))
    }

    fn path(&self, id: &RecordId) -> PathBuf {
        match id {
            RecordId::Alloc(id) => alloc_path(&self.root, *id),
            RecordId::Job(key, version) => {
                // The id is there for people, and the digest tells jobs apart.
                let readable: String = key
                    .id
                    .0
                    .chars()
                    .take(64)
                    .map(|c| if c.is_ascii_alphanumeric() { c } else { '-' })
                    .collect();
                let digest = Sha256::digest(format!("{}\0{}", key.namespace, key.id));
                let digest: String = hex::encode(&digest[..12]);
                self.root.join(format!("jobs/{readable}.{digest}.{version}{SUFFIX}"))
            }
        }
    }

    /// Writes the copies under temporary names. Only jobs are synced, since nothing else could rebuild one.
    pub fn stage(&self, write: u64, changes: &Contents, durable: bool) -> Result<Staged> {
        let mut staged = Staged::default();
        for job in &changes.jobs {
            self.stage_one(
                &mut staged,
                self.path(&job.id()),
                job_digest(job),
                &Copied { write, record: job },
                durable,
            )?;
        }
        for alloc in &changes.allocs {
            self.stage_one(
                &mut staged,
                self.path(&RecordId::Alloc(alloc.id)),
                alloc_digest(alloc, &changes.boot_id),
                &Copied { write, record: alloc },
                false,
            )?;
        }
        let boot_id = Copied { write, record: &changes.boot_id };
        self.stage_one(&mut staged, self.boot_path(), digest(&changes.boot_id), &boot_id, false)?;
        Ok(staged)
    }

    fn stage_one(
        &self,
        staged: &mut Staged,
        path: PathBuf,
        digest: u64,
        value: &impl Serialize,
        sync: bool,
    ) -> Result<()> {
        if self.written.get(&path) == Some(&digest) && !self.owed.contains_key(&path) {
            return Ok(());
        }
        let bytes = serde_json::to_vec(value).on("encode", &path)?;
        staged.files.retain(|(earlier, _)| *earlier != path);
        match write_partial(&path, &bytes, sync) {
            Ok(()) => staged.files.push((path, digest)),
            // The database has space reserved for changes to existing records, so only new records are refused.
            Err(error) if error.kind() == io::ErrorKind::StorageFull && self.written.contains_key(&path) => {
                staged.owed.insert(path, (digest, bytes));
            }
            Err(error) => return Err(error).on("write", partial(&path)),
        }
        Ok(())
    }

    pub fn commit(&mut self, mut staged: Staged) -> Result<()> {
        self.owed.retain(|path, _| staged.files.iter().all(|(newer, _)| newer != path));
        self.owed.extend(std::mem::take(&mut staged.owed));
        let has_room =
            |path: &PathBuf, (_, bytes): &mut (u64, Vec<u8>)| write_partial(path, bytes, true).is_ok();
        staged.files.extend(self.owed.extract_if(has_room).map(|(path, (digest, _))| (path, digest)));
        for (path, digest) in std::mem::take(&mut staged.files) {
            fs::rename(partial(&path), &path).on("replace", &path)?;
            self.written.insert(path, digest);
        }
        Ok(())
    }

    pub fn remove(&mut self, ids: &[RecordId]) -> Result<()> {
        for id in ids {
            let path = self.path(id);
            self.written.remove(&path);
            self.owed.remove(&path);
            match fs::remove_file(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                other => other.on("remove", &path)?,
            }
        }
        Ok(())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        for (path, _) in &self.files {
            let _ = fs::remove_file(partial(path));
        }
    }
}

pub fn alloc_path(root: &Path, id: AllocId) -> PathBuf {
    root.join(format!("allocs/{id}{SUFFIX}"))
}

fn partial(path: &Path) -> PathBuf {
    path.with_extension("new")
}

fn write_partial(path: &Path, bytes: &[u8], sync: bool) -> io::Result<()> {
    let write = || {
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(partial(path))?;
        file.write_all(bytes)?;
        if sync { file.sync_data() } else { Ok(()) }
    };
    write().inspect_err(|_| _ = fs::remove_file(partial(path)))
}

fn digest(value: &impl Serialize) -> u64 {
    let mut hasher = DefaultHasher::new();
    serde_json::to_vec(value).ok().hash(&mut hasher);
    hasher.finish()
}

/// Covers only the fields that can change within a version.
fn job_digest(job: &JobRecord) -> u64 {
    digest(&(job.submitted, job.stopped, &job.deployment, job.launched_until))
}

fn alloc_digest(alloc: &AllocState, boot_id: &str) -> u64 {
    let tasks: Vec<_> = alloc
        .tasks
        .values()
        .map(|task| (task.run, task.restarts, task.is_running(), task.is_dead()))
        .collect();
    digest(&(
        boot_id,
        alloc.version,
        &alloc.stop,
        &alloc.ports,
        alloc.health,
        &alloc.collection,
        &alloc.assignment,
        tasks,
    ))
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&fs::read(path).on("read", path)?).on("decode", path)
}

fn read_all<T: DeserializeOwned>(directory: &Path) -> Result<Vec<T>> {
    fs::create_dir_all(directory).on("create", directory)?;
    let paths = fs::read_dir(directory).on("list", directory)?.flatten().map(|entry| entry.path());
    let copies = paths.filter(|path| path.to_string_lossy().ends_with(SUFFIX));
    Ok(copies.filter_map(|path| read(&path).inspect_err(|error| tracing::warn!("{error}")).ok()).collect())
}
