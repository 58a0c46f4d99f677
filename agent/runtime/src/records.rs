//! Small files that are replaced whole. All of it blocks on the disk.

use std::fs;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use taskward_sys::On;

/// Reads a file and trims it. Returns `None` if it is empty or missing.
pub fn read_text(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        other => Ok(Some(other.on("read", path)?.trim().to_owned()).filter(|text| !text.is_empty())),
    }
}

/// Reads a JSON file. A missing file gives the default value.
pub fn read_record<T: serde::de::DeserializeOwned + Default>(path: &Path) -> Result<T> {
    match fs::read(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(T::default()),
        other => Ok(serde_json::from_slice(&other.on("read", path)?).on("decode", path)?),
    }
}

/// Replaces a small file so that a power cut leaves the old contents or the new.
pub fn write_record(path: &Path, text: &str) -> taskward_sys::Result<()> {
    let write = || {
        let partial = path.with_extension("new");
        let mut file =
            fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
        std::io::Write::write_all(&mut file, text.as_bytes())?;
        file.sync_all()?;
        fs::rename(partial, path)?;
        path.parent().map_or(Ok(()), |parent| fs::File::open(parent)?.sync_all())
    };
    write().on("write", path)
}

/// Tells whether some files have changed, or been replaced.
#[derive(Clone, PartialEq)]
pub struct Stamps(Vec<Option<(u64, u64, i64, i64)>>);

impl Stamps {
    pub fn of(paths: &[PathBuf]) -> Self {
        let stamp = |file: fs::Metadata| (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
        Self(paths.iter().map(|path| path.metadata().map(stamp).ok()).collect())
    }
}
