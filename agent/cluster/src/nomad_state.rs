//! Takes over what only Nomad's client knew: its dynamic host volumes, and the metadata that was applied to it.
//!
//! They are in its `state.db`, a Bolt database, which is only read here.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use taskward_nomad::codec::Decoder;
use taskward_nomad::messages::volumes::{HostVolume, Stored};
use taskward_runtime::records::{read_text, write_record};
use taskward_supervisor::layout::Layout;

use crate::meta::Meta;
use crate::volumes::Volumes;

const MAGIC: u64 = 0xED0C_DAED;
const PAGE_HEADER: usize = 16;
const MAX_PAGE_BYTES: u64 = 64 << 20;
const MAX_DEPTH: u32 = 8;

/// Does nothing unless Nomad's client has run here since we last did.
pub fn take_over(state_dir: &Path, layout: &Layout, meta: &Meta, volumes: &Volumes) -> Result<()> {
    let (path, record) = (state_dir.join("state.db"), layout.records().join("nomad_transaction"));
    let Some(file) = File::open(&path).ok().filter(|file| file.metadata().is_ok_and(|it| it.len() > 0))
    else {
        return Ok(());
    };
    let read = || {
        let database = Database::open(file)?;
        let transaction = database.transaction.to_string();
        if read_text(&record)?.as_ref() == Some(&transaction) {
            return Ok(());
        }
        let stored =
            database.bucket("host_volumes_to_create")?.into_iter().map(|(_, value)| decode::<Stored>(value));
        volumes.take_over(
            stored
                .map(|it| it.map(|it| HostVolume { host_path: it.host_path, ..it.create_req }))
                .collect::<Result<_>>()?,
        )?;
        if let Some((_, value)) = database.bucket("nodemeta")?.into_iter().find(|(key, _)| key == b"meta") {
            meta.replace(decode(value)?)?;
        }
        anyhow::Ok(write_record(&record, &transaction)?)
    };
    read().with_context(|| {
        format!(
            "take over the volumes and metadata in {}; to go on without them, move it away",
            path.display()
        )
    })
}

fn decode<T: DeserializeOwned>(value: Vec<u8>) -> Result<T> {
    let mut decoder = Decoder::default();
    decoder.buffer = value;
    decoder.take()?.context("a value is cut short")
}

struct Database {
    file: File,
    page_bytes: u64,
    root: u64,
    transaction: u64,
}

type Entries = Vec<(Vec<u8>, Vec<u8>)>;

fn slice(bytes: &[u8], at: usize, length: usize) -> Result<&[u8]> {
    bytes.get(at..at.saturating_add(length)).context("a page is cut short")
}

fn number(bytes: &[u8], at: usize, width: usize) -> Result<u64> {
    Ok(slice(bytes, at, width)?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}

impl Database {
    /// The first two pages each name a root, and the later one counts.
    fn open(file: File) -> Result<Self> {
        let header = |offset| {
            let mut page = [0; 80];
            file.read_exact_at(&mut page, offset)?;
            ensure!(number(&page, 16, 4)? == MAGIC, "it is not a Bolt database");
            Ok((number(&page, 64, 8)?, number(&page, 32, 8)?, number(&page, 24, 4)?))
        };
        let first = header(0)?;
        let (transaction, root, page_bytes) = header(first.2).map_or(first, |second| first.max(second));
        Ok(Self { file, page_bytes, root, transaction })
    }

    fn page(&self, id: u64) -> Result<Vec<u8>> {
        let (offset, mut header) = (id.saturating_mul(self.page_bytes), [0; PAGE_HEADER]);
        self.file.read_exact_at(&mut header, offset)?;
        let length = (number(&header, 12, 4)? + 1).saturating_mul(self.page_bytes);
        ensure!(length <= MAX_PAGE_BYTES, "a page is too large");
        let mut page = vec![0; length as usize];
        Ok(self.file.read_exact_at(&mut page, offset).map(|()| page)?)
    }

    fn bucket(&self, name: &str) -> Result<Entries> {
        let top = self.entries(&self.page(self.root)?, 0)?;
        let Some((_, bucket)) = top.iter().find(|(key, _)| key == name.as_bytes()) else {
            return Ok(Vec::new());
        };
        match number(bucket, 0, 8)? {
            // A small bucket has its one page within itself.
            0 => self.entries(bucket.get(16..).unwrap_or_default(), 0),
            root => self.entries(&self.page(root)?, 0),
        }
    }

    fn entries(&self, page: &[u8], depth: u32) -> Result<Entries> {
        const BRANCH: u64 = 1;
        const LEAF: u64 = 2;
        let mut entries = Entries::new();
        for at in (0..number(page, 10, 2)? as usize).map(|index| PAGE_HEADER + 16 * index) {
            let field = |offset| number(page, at + offset, 4).map(|value| value as usize);
            match number(page, 8, 2)? {
                BRANCH if depth < MAX_DEPTH => {
                    entries.extend(self.entries(&self.page(number(page, at + 8, 8)?)?, depth + 1)?)
                }
                LEAF => {
                    let (start, key, value) = (at + field(4)?, field(8)?, field(12)?);
                    entries.push((slice(page, start, key)?.into(), slice(page, start + key, value)?.into()));
                }
                _ => bail!("a page is of an unknown kind"),
            }
        }
        Ok(entries)
    }
}
