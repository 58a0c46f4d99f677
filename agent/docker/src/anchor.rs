//! Gets a container into the group's network namespace.
//!
//! Docker can only put a container in another container's namespace. So we briefly run an "anchor" container, whose
//! program enters the group's namespace. It is removed once the task's container has started.

use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use std::time::Duration;

use bollard::query_parameters::CreateImageOptions;
use futures_util::TryStreamExt;
use serde_json::json;
use sha2::{Digest, Sha256};
use taskward_runtime::netns;
use taskward_supervisor::ANCHOR;
use taskward_sys::process::Pidfd;
use tokio::sync::Mutex;

use crate::{DockerTask, Error};

/// The tag is a digest of the program, so that one release never runs another release's image.
static IMAGE: LazyLock<String> =
    LazyLock::new(|| format!("taskward-anchor:{}", hex::encode(&Sha256::digest(ANCHOR)[..6])));

pub async fn ensure_image(context: &DockerTask) -> Result<(), Error> {
    // Two imports would make two images.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
    let (_turn, docker) = (ONE_AT_A_TIME.lock().await, &context.docker);
    let archive = archive().map_err(|error| Error::Fatal(format!("pack the anchor: {error}")))?;
    while docker.images.hold(&docker.engine, context.alloc.state.id, &IMAGE).await?.is_none() {
        let options = CreateImageOptions {
            from_src: Some("-".into()),
            repo: Some(IMAGE.clone()),
            ..Default::default()
        };
        let body = bollard::body_full(archive.clone().into());
        let import = async |client: bollard::Docker| {
            client.create_image(Some(options), Some(body), None).try_collect::<Vec<_>>().await
        };
        if docker.engine.try_once("import the anchor's image", import).await.transpose()?.is_some() {
            return docker.images.adopt(&docker.engine, &IMAGE, None).await;
        }
    }
    Ok(())
}

fn archive() -> std::io::Result<Vec<u8>> {
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(ANCHOR.len() as u64);
    header.set_mode(0o755);
    archive.append_data(&mut header, "taskward-anchor", ANCHOR)?;
    archive.into_inner()
}

/// Starts the anchor, and returns its id once it is in the namespace. A container that joins it gets its hostname too.
pub async fn start(context: &DockerTask, hostname: &str) -> Result<String, Error> {
    let (engine, namespace) =
        (&context.docker.engine, netns::namespace(&context.host.layout, context.alloc.state.id));
    let body = json!({
        "Image": *IMAGE, "Entrypoint": ["/taskward-anchor"], "Hostname": hostname, "Labels": engine.labels(&context.id(), true),
        "HostConfig": {
            "NetworkMode": "none", "CapDrop": ["ALL"], "CapAdd": ["SYS_ADMIN"], "ReadonlyRootfs": true, "Init": false,
            "UsernsMode": "host", "LogConfig": {"Type": "none"},
            "Mounts": [{"Type": "bind", "Source": namespace, "Target": "/netns", "ReadOnly": true}],
        },
    });
    // Use a new name each time, since an anchor that an earlier agent began may be in any state.
    let id = loop {
        if let Some(created) =
            engine.create(&format!("taskward-anchor-{}", uuid::Uuid::new_v4()), &body).await
        {
            break created?;
        }
    };
    while engine.start(&id).await.transpose()?.is_none() {}

    let state = engine.inspect(&id).await?.and_then(|anchor| anchor.state).unwrap_or_default();
    let identity = |path: &std::path::Path| path.metadata().ok().map(|meta| (meta.dev(), meta.ino()));
    let process = crate::engine::pid(state.pid).and_then(|pid| Some((pid, Pidfd::open(pid).ok()??)));
    // Poll, since the kernel gives no notice when the program enters the namespace. That is the first thing it does.
    while let Some((pid, _)) = process.as_ref().filter(|(_, process)| !process.wait_for_exit(Duration::ZERO))
    {
        if identity(format!("/proc/{pid}/ns/net").as_ref())
            .is_some_and(|found| Some(found) == identity(&namespace))
        {
            return Ok(id);
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Err(Error::Retryable(
        "no container could enter the group's network namespace; does the Engine see this machine's mounts?"
            .into(),
    ))
}
