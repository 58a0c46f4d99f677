//! Keeps blocks allocated beyond the ends of the database and its log, so that a full disk does not
//! stop their writes. No task can take those blocks, as it could the room that a deleted file leaves.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};

/// SQLite reuses its log from the start once it has this many pages, which come to 1 MiB.
pub const LOG_PAGES: u32 = 256;
/// The WAL's size in bytes, plus room for one large batch.
const LOG_BYTES: u64 = 2 << 20;
const DATABASE_GROWTH_BYTES: u64 = 2 << 20;

/// This must outlive the connection, because closing any descriptor of a file drops SQLite's locks on it.
pub struct Reserve {
    database: File,
    /// `None` once the WAL's space has been reserved.
    log: Option<File>,
}

impl Reserve {
    pub fn open(path: &Path) -> std::io::Result<Self> {
        let open = |path: &Path| File::options().write(true).open(path);
        let mut log = path.as_os_str().to_owned();
        log.push("-wal");
        let mut reserve = Self { database: open(path)?, log: open(log.as_ref()).ok() };
        reserve.top_up();
        Ok(reserve)
    }

    /// A filesystem that cannot reserve room, or has none, is asked again at the next call.
    pub fn top_up(&mut self) {
        let allocate =
            |file: &File, offset, length| fallocate(file, FallocateFlags::KEEP_SIZE, offset, length).is_ok();
        self.log.take_if(|log| allocate(log, 0, LOG_BYTES));
        let is_short =
            |status: &std::fs::Metadata| status.blocks() * 512 < status.len() + DATABASE_GROWTH_BYTES;
        if let Some(status) = self.database.metadata().ok().filter(is_short) {
            allocate(&self.database, status.len(), DATABASE_GROWTH_BYTES);
        }
    }
}
