//! Functions on files and paths. As in Nomad, a relative path starts at the working directory.

use std::io;
use std::path::{Component, Path, PathBuf};

use base64::Engine;

use super::encoding::{BASE64, utf8};
use super::{Arguments, Function, function};
use crate::diagnostic::{Fault, Result, fail};
use crate::limits::{MAX_BYTES, MAX_DEPTH, STEP, too_deep, too_large};
use crate::source::read_bounded;
use crate::value::{SeqKind, Type, Value};

pub(super) const FUNCTIONS: &[Function] = &[
    function("abspath", 1..=1, abspath),
    function("basename", 1..=1, basename),
    function("dirname", 1..=1, |a| {
        a.text(0).map(|path| clean(Path::new(&path[..path.rfind('/').map_or(0, |at| at + 1)])))
    }),
    function("file", 1..=1, |a| {
        utf8(read(a)?).map_err(|fault| fault.help("use `filebase64` for a binary file"))
    }),
    function("filebase64", 1..=1, |a| Ok(BASE64.encode(read(a)?).into())),
    function("fileexists", 1..=1, |a| is_file(a, &expand(a)?).map(Value::from)),
    function("fileset", 2..=2, fileset),
    function("pathexpand", 1..=1, |a| Ok((*expand(a)?.to_string_lossy()).into())),
];

/// The work charged for a system call.
const LOOKUP: usize = 16 * STEP;

fn unreadable(path: &Path, error: &io::Error) -> Fault {
    Fault::new(format!("cannot read {}: {error}", path.display()))
}

/// Resolves `.` and `..` by the text alone.
fn clean(path: &Path) -> Value {
    let mut parts: Vec<Component> = Vec::new();
    for part in path.components() {
        match (part, parts.last()) {
            (Component::CurDir, _) | (Component::ParentDir, Some(Component::RootDir)) => {}
            (Component::ParentDir, Some(Component::Normal(_))) => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    if parts.is_empty() { ".".into() } else { (*parts.iter().collect::<PathBuf>().to_string_lossy()).into() }
}

fn abspath(arguments: &Arguments) -> Result<Value> {
    let here = std::env::current_dir().map_err(|error| unreadable(Path::new("."), &error))?;
    Ok(clean(&here.join(&*arguments.text(0)?)))
}

fn basename(arguments: &Arguments) -> Result<Value> {
    let path = arguments.text(0)?;
    Ok(path
        .rsplit('/')
        .find(|part| !part.is_empty())
        .unwrap_or(if path.is_empty() { "." } else { "/" })
        .into())
}

/// The first argument, with a leading `~` replaced.
fn expand(arguments: &Arguments) -> Result<PathBuf> {
    let path = arguments.text(0)?;
    match (path.strip_prefix('~'), arguments.host.home()) {
        (None, _) => Ok(PathBuf::from(&*path)),
        (Some(rest), _) if !rest.is_empty() && !rest.starts_with('/') => {
            fail!("`~` can stand only for your own home")
        }
        (Some(rest), Some(home)) => {
            Ok(PathBuf::from(&*clean(Path::new(&format!("{home}{rest}"))).to_text()?))
        }
        (Some(_), None) => fail!("`~` needs HOME to be set"),
    }
}

/// Anything but a regular file is an error: a pipe or a device could keep us waiting.
fn is_file(arguments: &Arguments, path: &Path) -> Result<bool> {
    arguments.host.charge(LOOKUP)?;
    match std::fs::metadata(path) {
        Ok(metadata) if metadata.is_file() => Ok(true),
        Ok(_) => fail!("{} is not a regular file", path.display()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(unreadable(path, &error)),
    }
}

fn read(arguments: &Arguments) -> Result<Vec<u8>> {
    let path = expand(arguments)?;
    if !is_file(arguments, &path)? {
        let fault = Fault::new(format!("there is no file {}", path.display()));
        return Err(fault.help("a relative path starts at the working directory, not at the job file"));
    }
    let bytes =
        std::fs::File::open(&path).and_then(read_bounded).map_err(|error| unreadable(&path, &error))?;
    arguments.host.charge(bytes.len())?;
    if bytes.len() > MAX_BYTES { Err(too_large(&path.display().to_string())) } else { Ok(bytes) }
}

fn fileset(arguments: &Arguments) -> Result<Value> {
    let (root, pattern) = (arguments.text(0)?, clean(Path::new(&*arguments.text(1)?)).to_text()?);
    if pattern.matches('{').count() > MAX_DEPTH {
        return Err(too_deep(MAX_DEPTH));
    }
    arguments.host.charge(LOOKUP * pattern.len())?;
    let invalid = |error: globset::Error| Fault::new(error.to_string());
    let glob = globset::GlobBuilder::new(&pattern).literal_separator(true).build().map_err(invalid)?;
    let glob = globset::GlobSet::new([glob]).map_err(invalid)?;
    // Start below the folders that the pattern spells out, and go no deeper than it can match.
    let fixed = &pattern[..pattern.find(['*', '?', '[', '{', '\\']).unwrap_or(pattern.len())];
    let start = PathBuf::from(&fixed[..fixed.rfind('/').unwrap_or(0)]);
    let deepest = if pattern.contains("**") { MAX_DEPTH } else { pattern.split('/').count() };
    let (root, mut folders, mut found) = (Path::new(".").join(&*root), vec![start], Vec::new());
    while let Some(folder) = folders.pop() {
        let entries = match std::fs::read_dir(root.join(&folder)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            entries => entries.map_err(|error| unreadable(&root.join(&folder), &error))?,
        };
        for entry in entries {
            arguments.host.charge(LOOKUP)?;
            let entry = entry.map_err(|error| unreadable(&root.join(&folder), &error))?;
            let path = folder.join(entry.file_name());
            if entry.path().is_dir() && path.components().count() < deepest {
                folders.push(path);
            } else if entry.path().is_file() && glob.is_match(&path) {
                found.push((*path.to_string_lossy()).into());
            }
        }
    }
    Ok(Value::seq(SeqKind::Set(Type::String), found))
}
