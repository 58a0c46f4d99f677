//! What lies in the BPF filesystem.
//!
//! ```text
//! maps-v<format>/<map>                  shared by every generation of programs
//! links-<generation>/<feature>/<hook>   renamed into place once the feature's every hook is attached
//! ```

use std::path::{Path, PathBuf};

use aya::maps::{Map, MapData, MapError};

use crate::Error;
use crate::abi::FORMAT;
use crate::error::During;

pub const MAPS_PREFIX: &str = "maps-v";
pub const LINKS_PREFIX: &str = "links-";

pub fn maps_dir(bpffs: &Path) -> PathBuf {
    bpffs.join(format!("{MAPS_PREFIX}{FORMAT}"))
}

pub fn open_map<T: TryFrom<Map, Error = MapError>>(bpffs: &Path, name: &str) -> Result<T, Error> {
    let path = maps_dir(bpffs).join(name);
    MapData::from_pin(&path)
        .and_then(Map::from_map_data)
        .and_then(T::try_from)
        .during(|| format!("open the pinned map {}", path.display()))
}

/// The directories whose names have the prefix, each with the rest of its name.
pub fn list(bpffs: &Path, prefix: &str) -> Result<Vec<(PathBuf, String)>, Error> {
    let entries = std::fs::read_dir(bpffs).during(|| format!("list {}", bpffs.display()))?;
    Ok(entries
        .flatten()
        .filter_map(|entry| {
            Some((entry.path(), entry.file_name().to_str()?.strip_prefix(prefix)?.to_owned()))
        })
        .collect())
}

pub fn remove(dir: &Path) -> Result<(), Error> {
    std::fs::remove_dir_all(dir).during(|| format!("unpin {}", dir.display()))
}

/// Deleting a key that is not there has the wanted result.
pub fn tolerate_absence(result: Result<(), MapError>) -> Result<(), MapError> {
    match result {
        Err(MapError::SyscallError(error)) if error.io_error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
