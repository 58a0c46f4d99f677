//! A monolith whose volumes are directories. Staging and publishing are each a bind mount.

use std::fs;
use std::path::Path;

use nix::mount::{MsFlags, mount, umount};
use taskward_grpc::Code;
use taskward_grpc::csi::*;

use crate::server::{Call, Outcome};
use crate::{DIRECTORY, append};

const NONE: Option<&str> = None;

pub fn answer(call: &mut Call) {
    let capabilities = |numbers: &[i32]| {
        Ok(Capabilities {
            all: numbers.iter().map(|&number| Capability { kind: Some(Number { number }) }).collect(),
        })
    };
    let topology = Topology { segments: [("rack".into(), "one".into())].into() };
    call.on(PROBE, |()| Ok(Probed::default()));
    call.on(PLUGIN_INFO, |()| Ok(PluginInfo { name: "test.example".into(), version: "1.2".into() }));
    call.on(PLUGIN_CAPABILITIES, |()| capabilities(&[1, 2]));
    call.on(CONTROLLER_CAPABILITIES, |()| capabilities(&[1, 2, 3, 5, 6, 7, 9]));
    call.on(NODE_CAPABILITIES, |()| capabilities(&[1, 3]));
    call.on(NODE_INFO, |()| {
        Ok(NodeInfo { id: "here".into(), max_volumes: 0, topology: Some(topology.clone()) })
    });
    controller(call, topology);
    node(call);
}

fn controller(call: &mut Call, topology: Topology) {
    let volume = |id: String, capacity_bytes| Volume {
        id,
        capacity_bytes,
        context: [("tier".into(), "fast".into())].into(),
        source: None,
        topologies: vec![topology.clone()],
    };
    let snapshot = || SnapshotEntry {
        snapshot: Some(Snapshot {
            size_bytes: 7,
            id: "snap".into(),
            volume: "data".into(),
            created: None,
            is_ready: true,
        }),
    };
    let volumes = DIRECTORY.join("volumes");
    call.on(CREATE, |it| {
        fs::create_dir_all(volumes.join(&it.name)).map_err(internal)?;
        fs::set_permissions(volumes.join(&it.name), std::os::unix::fs::PermissionsExt::from_mode(0o777))
            .map_err(internal)?;
        Ok(Created { volume: Some(volume(it.name, it.capacity.unwrap_or_default().required_bytes)) })
    });
    call.on(VALIDATE, |it| {
        Ok(Validated { confirmed: Some(Confirmed { usages: it.usages }), message: String::new() })
    });
    call.on(DELETE, |it| {
        fs::remove_dir_all(volumes.join(it.id)).map_err(|error| (Code::NotFound, error.to_string()))
    });
    call.on(EXPAND, |it| {
        Ok(Expanded { capacity_bytes: it.capacity.unwrap_or_default().required_bytes, needs_node: true })
    });
    call.on(LIST, |_| {
        let entries = taskward_tests::names(&volumes)
            .into_iter()
            .map(|id| VolumeEntry { volume: Some(volume(id, 1)), status: None });
        Ok(Volumes { entries: entries.collect(), next_token: String::new() })
    });
    call.on(CREATE_SNAPSHOT, |_| Ok(snapshot()));
    call.on(LIST_SNAPSHOTS, |_| Ok(Snapshots { entries: vec![snapshot()], next_token: String::new() }));
    call.on(DELETE_SNAPSHOT, |_| Ok(()));
    call.on(ATTACH, |it| {
        fs::write(DIRECTORY.join(format!("attached-{}", it.id)), it.node).map_err(internal)?;
        Ok(Attached { publish_context: [("device".into(), "/dev/test".into())].into() })
    });
    call.on(DETACH, |it| {
        if mounts().contains(&format!("/volumes/{} ", it.id)) {
            append("faults", &format!("{} was detached while it was mounted", it.id));
        }
        let _ = fs::remove_file(DIRECTORY.join(format!("attached-{}", it.id)));
        Ok(())
    });
}

fn node(call: &mut Call) {
    call.on(STAGE, |it| bind(&DIRECTORY.join("volumes").join(it.id), &it.staging_path, false));
    call.on(PUBLISH, |it| {
        if !is_mounted(&it.staging_path) {
            append("faults", &format!("{} was published before it was staged", it.id));
        }
        let _ = fs::create_dir(&it.target_path);
        bind(it.staging_path.as_ref(), &it.target_path, it.read_only)
    });
    call.on(UNPUBLISH, |it| unbind(&it.path));
    call.on(UNSTAGE, |it| {
        if mounts()
            .lines()
            .any(|line| line.contains(&format!("/volumes/{} ", it.id)) && line.contains("/per-alloc/"))
        {
            append("faults", &format!("{} was unstaged while it was published", it.id));
        }
        unbind(&it.path)
    });
    call.on(NODE_EXPAND, |it| {
        Ok(Expanded { capacity_bytes: it.capacity.unwrap_or_default().required_bytes, needs_node: false })
    });
}

fn internal(error: impl ToString) -> (Code, String) {
    (Code::Internal, error.to_string())
}

/// Only those of this test's volumes.
fn mounts() -> String {
    let own = DIRECTORY
        .parent()
        .and_then(Path::parent)
        .and_then(Path::file_name)
        .expect("the test's directory")
        .to_string_lossy();
    taskward_tests::read("/proc/self/mountinfo")
        .lines()
        .filter(|line| line.contains(&*own))
        .collect::<Vec<_>>()
        .join("\n")
}

fn is_mounted(path: &str) -> bool {
    mounts().contains(&format!(" {path} "))
}

fn bind(source: &Path, target: &str, read_only: bool) -> Outcome<()> {
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    if !is_mounted(target) {
        mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE).map_err(internal)?;
    }
    if read_only {
        mount(NONE, target, NONE, MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, NONE)
            .map_err(internal)?;
    }
    Ok(())
}

fn unbind(target: &str) -> Outcome<()> {
    if is_mounted(target) { umount(target).map_err(internal) } else { Ok(()) }
}
