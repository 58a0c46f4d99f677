//! Finds and reads configuration files.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::{Error, Location};

const MAX_BYTES: u64 = 1 << 20;

/// The path itself, or the configuration files directly in it, in name order.
pub fn list(path: &Path) -> Result<Vec<PathBuf>, Error> {
    if !fs::metadata(path).map_err(failed(path))?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path).map_err(failed(path))? {
        let entry = entry.map_err(failed(path))?;
        let name = entry.file_name();
        let name = name.as_encoded_bytes();
        // Emacs marks a file that is being edited with a dangling link named `.#<file>`.
        if name.starts_with(b".#") || !(name.ends_with(b".hcl") || name.ends_with(b".json")) {
            continue;
        }
        let file = entry.path();
        let kind = fs::metadata(&file).map_err(failed(&file))?;
        if kind.is_file() {
            files.push(file);
        } else if !kind.is_dir() {
            // Refuse special files, since opening a FIFO would block for ever.
            return Err(failed(&file)(io::Error::other("not a regular file")));
        }
    }
    files.sort();
    Ok(files)
}

/// The text of a file, without a BOM and with plain line ends.
pub fn read(start: &Location) -> Result<String, Error> {
    let path = &*start.file;
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(failed(path))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Error::TooLarge { path: path.to_owned(), limit: MAX_BYTES });
    }
    let text = str::from_utf8(&bytes).map_err(|error| {
        let line = 1 + bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
        let problem = "the text is not UTF-8; save the file in that encoding".into();
        Error::Syntax { place: Location { line, ..start.clone() }, problem }
    })?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n").replace('\r', "\n"))
}

fn failed(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Read { path: path.to_owned(), cause }
}
