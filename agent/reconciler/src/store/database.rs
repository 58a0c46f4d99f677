//! `state.db`: SQLite in WAL mode, with one JSON row for each job version and allocation.

use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, ErrorCode, OptionalExtension, params};
use serde::de::DeserializeOwned;

use super::reserve::{LOG_PAGES, Reserve};
use super::{Contents, Error, RecordId};

/// The format's version, stored as SQLite's `user_version`.
const FORMAT: u32 = 1;

const SCHEMA: &str = "
    CREATE TABLE node (only INTEGER PRIMARY KEY CHECK (only = 1), boot_id TEXT NOT NULL, last_index INTEGER NOT NULL, writes INTEGER NOT NULL);
    CREATE TABLE jobs (namespace TEXT, id TEXT, version INTEGER, record TEXT NOT NULL, PRIMARY KEY (namespace, id, version));
    CREATE TABLE allocs (id TEXT PRIMARY KEY, state TEXT NOT NULL);
";

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(transparent)]
    File(#[from] std::io::Error),
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Row(#[from] serde_json::Error),
    #[error("{0}")]
    Contents(String),
    #[error("it has format {0}")]
    Newer(u32),
}

impl Fault {
    /// Whether the file's contents are at fault, and not the machine.
    fn is_damage(&self) -> bool {
        match self {
            Self::Row(_) | Self::Contents(_) => true,
            Self::File(_) | Self::Newer(_) => false,
            // A missing table gives `Unknown`, and a value of the wrong type gives no code at all.
            Self::Sqlite(error) => matches!(
                error.sqlite_error_code(),
                None | Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt | ErrorCode::Unknown)
            ),
        }
    }
}

pub struct Database {
    connection: Connection,
    /// Declared after the connection, so that it is dropped later.
    reserve: Reserve,
    path: PathBuf,
}

impl Database {
    /// Also returns the contents and the number of the last write. If contents are `expected`, an empty database counts
    /// as damaged.
    pub fn open(path: &Path, expected: bool) -> Result<(Self, Contents, u64), Error> {
        let path = path.to_owned();
        match load(&path, expected).and_then(|loaded| Ok((loaded, Reserve::open(&path)?))) {
            Ok(((connection, contents, writes), reserve)) => {
                Ok((Self { connection, reserve, path }, contents, writes))
            }
            Err(Fault::Newer(format)) => Err(Error::Newer(path, format)),
            Err(fault) if fault.is_damage() => Err(Error::Damaged(path, fault.to_string())),
            Err(fault) => Err(Error::Failed("open the store", path, fault.to_string())),
        }
    }

    pub fn write(
        &mut self,
        number: u64,
        changes: &Contents,
        removed: &[RecordId],
        durable: bool,
    ) -> Result<(), Error> {
        let written = write(&mut self.connection, number, changes, removed, durable);
        // Top up immediately, since a checkpoint truncates the database, which frees its reserved space.
        self.reserve.top_up();
        written.map_err(|fault| Error::Failed("write", self.path.clone(), fault.to_string()))
    }
}

impl Drop for Database {
    /// Checkpoints the WAL, so that `state.db` is complete for anyone who copies it.
    fn drop(&mut self) {
        let _ = self.connection.execute_batch("PRAGMA wal_checkpoint(PASSIVE);");
        self.reserve.top_up();
    }
}

fn load(path: &Path, expected: bool) -> Result<(Connection, Contents, u64), Fault> {
    // Jobs may hold secrets. SQLite gives its other files the mode of this one.
    std::fs::File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
    let connection = Connection::open(path)?;
    // Closing would otherwise change a file that we may have to leave as it is, and delete the log with its reserve.
    connection.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    // This keeps the WAL index in memory. As a file it is recreated at each start, which a full disk would prevent.
    connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
    let format: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    match format {
        _ if format > FORMAT => return Err(Fault::Newer(format)),
        0 if expected => return Err(Fault::Contents("it is empty".into())),
        _ => {}
    }
    let verdict: String = connection.pragma_query_value(None, "quick_check", |row| row.get(0))?;
    if verdict != "ok" {
        return Err(Fault::Contents(verdict));
    }

    // Rows are read once, so a large cache would only take memory.
    connection.execute_batch("PRAGMA cache_size = -256;")?;
    if format == 0 {
        // Do this before the WAL exists, so that the format is in the database file itself from the start.
        connection.execute_batch(&format!("BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;"))?;
    }
    connection.execute_batch("PRAGMA journal_mode = WAL;")?;
    connection.pragma_update(None, "wal_autocheckpoint", LOG_PAGES)?;
    let node = connection.query_row("SELECT boot_id, last_index, writes FROM node", [], |row| {
        Ok((row.get(0)?, row.get(1)?, row.get(2)?))
    });
    let (boot_id, index, writes): (String, i64, i64) = node.optional()?.unwrap_or_default();
    let (jobs, allocs) =
        (rows(&connection, "SELECT record FROM jobs")?, rows(&connection, "SELECT state FROM allocs")?);
    Ok((connection, Contents { boot_id, index: index.cast_unsigned(), jobs, allocs }, writes.cast_unsigned()))
}

fn rows<T: DeserializeOwned>(connection: &Connection, query: &str) -> Result<Vec<T>, Fault> {
    let mut statement = connection.prepare(query)?;
    let texts = statement.query_map([], |row| row.get::<_, String>(0))?;
    texts.map(|text| Ok(serde_json::from_str(&text?)?)).collect()
}

fn write(
    connection: &mut Connection,
    number: u64,
    changes: &Contents,
    removed: &[RecordId],
    durable: bool,
) -> Result<(), Fault> {
    connection.pragma_update(None, "synchronous", if durable { "FULL" } else { "NORMAL" })?;
    let transaction = connection.transaction()?;
    // Always changes a page, so that a durable write syncs even if it has nothing new.
    transaction.execute(
        "REPLACE INTO node VALUES (1, ?, ?, ?)",
        params![changes.boot_id, changes.index.cast_signed(), number.cast_signed()],
    )?;
    for id in removed {
        match id {
            RecordId::Alloc(id) => {
                transaction.execute("DELETE FROM allocs WHERE id = ?", [id.to_string()])?
            }
            RecordId::Job(key, version) => transaction.execute(
                "DELETE FROM jobs WHERE (namespace, id, version) = (?, ?, ?)",
                params![key.namespace.0, key.id.0, version.cast_signed()],
            )?,
        };
    }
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
    fn a_store_of_format_1_opens_whole() {
        let temp = tempfile::tempdir().unwrap();
        let path = temp.path().join("state.db");
        let original = Connection::open(&path).unwrap();
        original.execute_batch(include_str!("format-1.sql")).unwrap();

        let contents = Database::open(&path, true).unwrap().1;

        let stored = |query| serde_json::Value::Array(rows(&original, query).unwrap());
        assert_eq!((contents.jobs.len(), contents.allocs.len()), (3, 2));
        assert_eq!(serde_json::to_value(contents.jobs).unwrap(), stored("SELECT record FROM jobs"));
        assert_eq!(serde_json::to_value(contents.allocs).unwrap(), stored("SELECT state FROM allocs"));
    }

    #[test]
    fn a_store_from_a_newer_release_is_refused_untouched() {
        let temp = tempfile::tempdir().unwrap();
        let path = temp.path().join("state.db");
        Connection::open(&path)
            .unwrap()
            .execute_batch("CREATE TABLE future (x); PRAGMA user_version = 2;")
            .unwrap();
        let before = std::fs::read(&path).unwrap();
        assert!(matches!(Database::open(&path, true), Err(Error::Newer(_, 2))));
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}
