//! Where CSI plugins listen and mount, and what their tasks and the users of their volumes are given.
//!
//! ```text
//! csi/sockets/<alloc>/<n>/csi.sock  the socket of the allocation's nth task
//! csi/volumes/<plugin>/             where a node's plugin mounts volumes
//! csi/controllers/<plugin>/         the same for a controller
//! ```

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use taskward_model::ids::AllocId;
use taskward_model::job::{CsiPlugin, DriverConfig, Propagation, VolumeMount};
use taskward_supervisor::layout::Layout;
use taskward_supervisor::protocol::Name;

use super::TaskContext;
use crate::capabilities::Isolation;
use crate::error::{Result, StartError};
use crate::naming;

/// The name, in a task's hook state, of the host's path for each of its group's CSI volumes.
pub const PUBLISHED: &str = "csi-volumes";
const SOCKET: &str = "csi.sock";
const ENDPOINT: &str = "CSI_ENDPOINT";

pub fn sockets(layout: &Layout, alloc: AllocId) -> PathBuf {
    layout.csi().join("sockets").join(alloc.to_string())
}

fn socket_dir(context: &TaskContext) -> PathBuf {
    sockets(&context.host.layout, context.alloc.state.id)
        .join(naming::tag(&context.alloc, &context.name).member.to_string())
}

pub fn socket(context: &TaskContext) -> PathBuf {
    socket_dir(context).join(SOCKET)
}

pub fn volumes(layout: &Layout, plugin: &str) -> PathBuf {
    layout.csi().join("volumes").join(Name::escape(plugin).as_str())
}

/// The directory in which the plugin mounts volumes, as the host sees it.
pub fn base(layout: &Layout, plugin: &CsiPlugin) -> PathBuf {
    match plugin.serves_node {
        true => volumes(layout, &plugin.id),
        false => layout.csi().join("controllers").join(Name::escape(&plugin.id).as_str()),
    }
}

/// The same directory, as the plugin sees it.
pub fn inner_base(context: &TaskContext, plugin: &CsiPlugin) -> PathBuf {
    match context.driver.isolation {
        Isolation::None => base(&context.host.layout, plugin),
        Isolation::Chroot | Isolation::Image => plugin.base_dir.clone().into(),
    }
}

/// The variable that tells a plugin where to listen, unless its job sets that.
pub(crate) fn endpoint(context: &TaskContext) -> Option<(String, String)> {
    let plugin = context.task.csi_plugin.as_ref().filter(|_| !context.task.env.contains_key(ENDPOINT))?;
    let socket = match context.driver.isolation {
        Isolation::None => socket(context),
        Isolation::Chroot | Isolation::Image => Path::new(&plugin.mount_dir).join(SOCKET),
    };
    Some((ENDPOINT.into(), format!("unix://{}", socket.display())))
}

/// The mounts that a plugin's own task needs.
pub(crate) fn plugin_mounts(context: &TaskContext) -> Vec<(VolumeMount, PathBuf, bool)> {
    let Some(plugin) =
        context.task.csi_plugin.as_ref().filter(|_| context.driver.isolation != Isolation::None)
    else {
        return Vec::new();
    };
    let mount = |source, destination: &str, propagation| {
        let (volume, destination) = (String::new(), destination.into());
        (
            VolumeMount { volume, destination, read_only: false, propagation, selinux_label: None },
            source,
            false,
        )
    };
    let mut mounts = vec![
        mount(socket_dir(context), &plugin.mount_dir, Propagation::Private),
        mount(base(&context.host.layout, plugin), &plugin.base_dir, Propagation::Bidirectional),
    ];
    // Disks that are attached later appear only in the host's `/dev`, which is no place for a confined task.
    let is_privileged = match &context.task.driver {
        DriverConfig::Docker(docker) => docker.settings.privileged,
        DriverConfig::Other { config, .. } => config["privileged"] == true,
        _ => false,
    };
    mounts.extend(is_privileged.then(|| mount("/dev".into(), "/dev", Propagation::Private)));
    mounts
}

/// Where one of the group's CSI volumes is mounted on the host.
pub(crate) fn published(context: &TaskContext, name: &str) -> Result<PathBuf> {
    let mut paths: BTreeMap<String, PathBuf> = context.hook_state().get(PUBLISHED);
    paths.remove(name).ok_or_else(|| StartError::Hook(format!("the CSI volume {name:?} is not mounted")))
}
