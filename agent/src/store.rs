//! `state.db`: jobs as they were submitted, and allocations. All of it blocks on the disk.

use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OptionalExtension, params};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use taskward_model::ids::JobKey;
use taskward_model::lifecycle::AllocState;
use taskward_model::time::Wall;

/// Kept as SQLite's `user_version`.
const FORMAT: u32 = 1;

const SCHEMA: &str = "
    CREATE TABLE node (only INTEGER PRIMARY KEY CHECK (only = 1), boot_id TEXT NOT NULL, last_index INTEGER NOT NULL);
    CREATE TABLE jobs (namespace TEXT, id TEXT, version INTEGER, record TEXT NOT NULL, PRIMARY KEY (namespace, id, version));
    CREATE TABLE allocs (id TEXT PRIMARY KEY, state TEXT NOT NULL);
";

/// One version of a job. The latest says whether the job is stopped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub key: JobKey,
    pub version: u64,
    pub stopped: bool,
    pub submitted: Wall,
    /// Nomad's JSON, before defaults, so that a later release can honour more of it.
    pub source: std::sync::Arc<serde_json::Value>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Contents {
    /// The boot to which the allocations' instants and pids belong.
    pub boot_id: String,
    pub index: u64,
    pub jobs: Vec<JobRecord>,
    pub allocs: Vec<AllocState>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} {path}: {2}", path = .1.display())]
    Failed(&'static str, PathBuf, Box<dyn std::error::Error + Send + Sync>),
    #[error("{} has format {}, from a newer Taskward; this one reads format {FORMAT}, and has not changed it", .0.display(), .1)]
    Newer(PathBuf, u32),
}

type Attempt<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub struct Store {
    connection: Connection,
    path: PathBuf,
}

impl Store {
    pub fn open(path: &Path) -> Result<(Self, Contents), Error> {
        let failed = |cause| Error::Failed("open the store", path.to_owned(), cause);
        let (connection, format) = connect(path).map_err(failed)?;
        if format > FORMAT {
            return Err(Error::Newer(path.to_owned(), format));
        }
        let contents = load(&connection, format).map_err(failed)?;
        Ok((Self { connection, path: path.to_owned() }, contents))
    }

    /// Writes the changes as one. They survive our death, and a power cut too if `durable`.
    pub fn write(&mut self, changes: &Contents, durable: bool) -> Result<(), Error> {
        write(&mut self.connection, changes, durable)
            .map_err(|cause| Error::Failed("write", self.path.clone(), cause))
    }
}

fn connect(path: &Path) -> Attempt<(Connection, u32)> {
    // Jobs may hold secrets. SQLite gives its other files the mode of this one.
    std::fs::File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
    let connection = Connection::open(path)?;
    let format = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    Ok((connection, format))
}

fn load(connection: &Connection, format: u32) -> Attempt<Contents> {
    // Rows are read once, so a large cache would only take memory.
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA cache_size = -256;")?;
    if format == 0 {
        connection.execute_batch(&format!("BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;"))?;
    }
    let node = connection
        .query_row("SELECT boot_id, last_index FROM node", [], |row| Ok((row.get(0)?, row.get(1)?)));
    let (boot_id, index): (String, i64) = node.optional()?.unwrap_or_default();
    Ok(Contents {
        boot_id,
        index: index.cast_unsigned(),
        jobs: rows(connection, "SELECT record FROM jobs ORDER BY version")?,
        allocs: rows(connection, "SELECT state FROM allocs")?,
    })
}

fn rows<T: DeserializeOwned>(connection: &Connection, query: &str) -> Attempt<Vec<T>> {
    let mut statement = connection.prepare(query)?;
    let texts = statement.query_map([], |row| row.get::<_, String>(0))?;
    texts.map(|text| Ok(serde_json::from_str(&text?)?)).collect()
}

fn write(connection: &mut Connection, changes: &Contents, durable: bool) -> Attempt<()> {
    connection.pragma_update(None, "synchronous", if durable { "FULL" } else { "NORMAL" })?;
    let transaction = connection.transaction()?;
    // Always changes a page, so that a durable write syncs even if it has nothing new.
    transaction.execute(
        "REPLACE INTO node VALUES (1, ?, ?)",
        params![changes.boot_id, changes.index.cast_signed()],
    )?;
    for job in &changes.jobs {
        let row = params![
            job.key.namespace.0,
            job.key.id.0,
            job.version.cast_signed(),
            serde_json::to_string(job)?
        ];
        transaction.prepare_cached("REPLACE INTO jobs VALUES (?, ?, ?, ?)")?.execute(row)?;
    }
    for alloc in &changes.allocs {
        let row = params![alloc.id.to_string(), serde_json::to_string(alloc)?];
        transaction.prepare_cached("REPLACE INTO allocs VALUES (?, ?)")?.execute(row)?;
    }
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_from_a_newer_release_is_refused_untouched() {
        let temp = tempfile::tempdir().unwrap();
        let path = temp.path().join("state.db");
        Connection::open(&path)
            .unwrap()
            .execute_batch("CREATE TABLE future (x); PRAGMA user_version = 2;")
            .unwrap();
        let before = std::fs::read(&path).unwrap();
        assert!(matches!(Store::open(&path), Err(Error::Newer(_, 2))));
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}
