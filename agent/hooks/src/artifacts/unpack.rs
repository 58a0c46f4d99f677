//! Unpacks an archive into the working directory, within limits, and lets no entry lead out of it.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use taskward_config::ArtifactLimits;
use taskward_sys::confined::Dir;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Zip,
    Tar(Option<Compression>),
    Single(Compression),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compression {
    Bzip2,
    Gzip,
    Xz,
    Zstd,
}

impl Format {
    /// Detects the format from a file name's extension. Also returns the name without it.
    pub fn of(name: &str) -> Option<(Self, &str)> {
        let (stem, extension) = name.rsplit_once('.')?;
        let compression = match extension {
            "zip" => return Some((Self::Zip, stem)),
            "tar" => return Some((Self::Tar(None), stem)),
            "bz2" | "tbz2" => Compression::Bzip2,
            "gz" | "tgz" => Compression::Gzip,
            "xz" | "txz" => Compression::Xz,
            "zst" | "tzst" => Compression::Zstd,
            _ => return None,
        };
        let is_tar = extension.starts_with('t') || stem.ends_with(".tar");
        Some((if is_tar { Self::Tar(Some(compression)) } else { Self::Single(compression) }, stem))
    }
}

impl Compression {
    fn decode(self, file: File) -> Result<Box<dyn Read>> {
        let input = BufReader::new(file);
        Ok(match self {
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
            Self::Xz => Box::new(lzma_rust2::XzReader::new(input, true)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(input)?),
        })
    }
}

pub struct Budget {
    limits: ArtifactLimits,
    bytes: u64,
    files: u64,
}

impl Budget {
    pub fn new(limits: &ArtifactLimits) -> Self {
        Self { limits: *limits, bytes: 0, files: 0 }
    }

    fn spend(&mut self, bytes: u64) -> Result<()> {
        (self.bytes, self.files) = (self.bytes.saturating_add(bytes), self.files + 1);
        let ArtifactLimits { unpacked_bytes, files, .. } = self.limits;
        ensure!(
            self.bytes <= unpacked_bytes,
            "it unpacks to more than `decompression_size_limit`, which is {unpacked_bytes} bytes"
        );
        ensure!(
            self.files <= files,
            "it has more files than `decompression_file_count_limit`, which is {files}"
        );
        Ok(())
    }

    /// Applies the same limits to the files that git has written.
    pub fn survey(&mut self, directory: &Path) -> Result<()> {
        for entry in fs::read_dir(directory)? {
            let (path, meta) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
            self.spend(meta.len())?;
            if meta.is_dir() {
                self.survey(&path)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, path: &Path, entry: Entry<'_>) -> Result<()> {
        let path = inside(path)?;
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        let owner = (taskward_runtime::helper::USER, taskward_runtime::helper::USER);
        let (top, name) = (Dir::trusted(".".as_ref())?, name.to_str().context("a name in it is not UTF-8")?);
        let parent = top
            .descend(parent, Some(owner))
            .with_context(|| format!("its entry {path:?} lies beneath a link or a file"))?;
        match entry {
            Entry::Directory => _ = parent.descend(name.as_ref(), Some(owner))?,
            Entry::Link(target) => {
                check_link(&path, &target)?;
                std::os::unix::fs::symlink(target, parent.handle_path().join(name))?;
            }
            Entry::File(contents, mode) => {
                let room = (self.limits.unpacked_bytes - self.bytes).saturating_add(1);
                let mut contents = contents.take(room);
                parent.replace_file(name, &mut contents, mode & 0o777 | 0o600, owner)?;
                return self.spend(room - contents.limit());
            }
        }
        self.spend(0)
    }
}

enum Entry<'a> {
    Directory,
    File(&'a mut dyn Read, u32),
    Link(PathBuf),
}

fn inside(path: &Path) -> Result<PathBuf> {
    let steps = || path.components().filter(|step| *step != Component::CurDir);
    ensure!(steps().all(|step| matches!(step, Component::Normal(_))), "its entry {path:?} leads outside it");
    Ok(steps().collect())
}

/// Allows `..` only at the start of a target, since after a symlink it could lead anywhere.
fn check_link(path: &Path, target: &Path) -> Result<()> {
    let ups = target.components().take_while(|step| *step == Component::ParentDir).count();
    let stays =
        ups < path.iter().count() && inside(&target.components().skip(ups).collect::<PathBuf>()).is_ok();
    ensure!(stays, "its link {path:?} leads outside it");
    Ok(())
}

/// No link beneath `directory` may lead out of `top`.
pub fn check_links(top: &Path, directory: &Path) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        let (path, kind) = entry.and_then(|entry| Ok((entry.path(), entry.file_type()?)))?;
        if kind.is_dir() {
            check_links(top, &path)?;
        } else if kind.is_symlink() {
            check_link(path.strip_prefix(top)?, &fs::read_link(&path)?)?;
        }
    }
    Ok(())
}

pub fn unpack(mut file: File, format: Option<Format>, name: &str, budget: &mut Budget) -> Result<()> {
    // Plain files are executable, because Nomad's drivers make a task's command executable when they start it.
    const PLAIN: u32 = 0o755;
    match format {
        None => budget.add(name.as_ref(), Entry::File(&mut file, PLAIN)),
        Some(Format::Single(compression)) => {
            budget.add(name.as_ref(), Entry::File(&mut compression.decode(file)?, PLAIN))
        }
        Some(Format::Tar(None)) => untar(BufReader::new(file), budget),
        Some(Format::Tar(Some(compression))) => untar(compression.decode(file)?, budget),
        Some(Format::Zip) => unzip(file, budget),
    }
}

fn untar(input: impl Read, budget: &mut Budget) -> Result<()> {
    for entry in tar::Archive::new(input).entries()? {
        let mut entry = entry.context("read the archive")?;
        let (path, mode) = (entry.path()?.into_owned(), entry.header().mode()?);
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            tar::EntryType::Directory => budget.add(&path, Entry::Directory)?,
            tar::EntryType::Regular | tar::EntryType::GNUSparse => {
                budget.add(&path, Entry::File(&mut entry, mode))?
            }
            tar::EntryType::Symlink => budget.add(&path, Entry::Link(target))?,
            tar::EntryType::Link => {
                let mut original =
                    Dir::trusted(".".as_ref())?.read_file(&inside(&target)?.to_string_lossy())?;
                let mode = original.metadata()?.permissions().mode();
                budget.add(&path, Entry::File(&mut original, mode))?;
            }
            tar::EntryType::XGlobalHeader => {}
            _ => bail!("its entry {path:?} is not a file, a directory or a link"),
        }
    }
    Ok(())
}

fn unzip(file: File, budget: &mut Budget) -> Result<()> {
    let mut archive = zip::ZipArchive::new(BufReader::new(file)).context("read the archive")?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).context("read the archive")?;
        let (path, mode) =
            (PathBuf::from(&*String::from_utf8_lossy(entry.name_raw())), entry.unix_mode().unwrap_or(0o644));
        if entry.is_dir() {
            budget.add(&path, Entry::Directory)?;
        } else if entry.is_symlink() {
            budget.add(&path, Entry::Link(io::read_to_string(entry.take(4096))?.into()))?;
        } else {
            budget.add(&path, Entry::File(&mut entry, mode))?;
        }
    }
    Ok(())
}
