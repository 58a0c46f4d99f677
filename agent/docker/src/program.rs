//! Looks for what is wrong with the command of a container that has failed at once.
//!
//! The runtime reports a failed exec as the container's own exit, so only the file can show the cause.

use std::io::Read;
use std::path::Path;

use bollard::query_parameters::DownloadFromContainerOptions;
use futures_util::StreamExt;
use taskward_supervisor::program::{self, Flaw, HEAD_BYTES};

use crate::engine::{Engine, absent_is_none};

/// Enough of an archive for its headers and the head of its one file.
const ARCHIVE_BYTES: usize = 4096 + HEAD_BYTES;

pub async fn flaw(engine: &Engine, id: &str) -> Option<String> {
    let container = engine.inspect(id).await.ok()??;
    // A command that was found on the `PATH` is one of the image's, and seldom at fault.
    let command = container.path.filter(|command| command.contains('/'))?;
    let path = Path::new("/").join(container.config?.working_dir.unwrap_or_default()).join(command);
    let flaw = program::flaw(&head(engine, id, &path.to_string_lossy()).await??)?;
    if let Flaw::Needs(interpreter) = &flaw
        && head(engine, id, interpreter).await?.is_some()
    {
        return None;
    }
    Some(flaw.explain("from the container"))
}

/// The first bytes of a file, which are none for a link. Returns `Some(None)` if there is no such file.
async fn head(engine: &Engine, id: &str, path: &str) -> Option<Option<Vec<u8>>> {
    let download = async |docker: bollard::Docker| {
        let mut chunks =
            docker.download_from_container(id, Some(DownloadFromContainerOptions { path: path.into() }));
        let mut archive = Vec::new();
        while archive.len() < ARCHIVE_BYTES
            && let Some(chunk) = chunks.next().await
        {
            archive.extend(chunk?);
        }
        Ok(archive)
    };
    let Some(archive) =
        absent_is_none(engine.try_once("read the container's command", download).await?).ok()?
    else {
        return Some(None);
    };
    let mut head = Vec::new();
    tar::Archive::new(&archive[..])
        .entries()
        .ok()?
        .next()?
        .ok()?
        .take(HEAD_BYTES as u64)
        .read_to_end(&mut head)
        .ok()?;
    Some(Some(head))
}
