//! A task's `csi_plugin`, and how a group uses a CSI volume.

use std::time::Duration;

use super::DriverConfig;
use super::cursor::Cursor;
use super::support::{check_rest, refuse};

#[derive(Clone, Debug, PartialEq)]
pub struct CsiPlugin {
    pub id: String,
    /// A monolith serves both the node and the controller.
    pub serves_node: bool,
    pub serves_controller: bool,
    /// The task's directory for its socket.
    pub mount_dir: String,
    /// The task's directory for staging and publishing volumes.
    pub base_dir: String,
    /// How long the plugin may take to become healthy.
    pub health_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CsiUsage {
    pub access_mode: String,
    pub attachment_mode: String,
    /// These two override the volume's own mount options.
    pub fs_type: Option<String>,
    pub mount_flags: Vec<String>,
}

impl CsiPlugin {
    pub(super) fn read(block: &Cursor<'_>, driver: &DriverConfig) -> Option<Self> {
        block.is_set().then_some(())?;
        check_rest(block, &["ID", "Type", "MountDir", "StagePublishBaseDir", "HealthTimeout"]);
        let (serves_node, serves_controller) = match block.at("Type").text().as_deref() {
            Some("node") => (true, false),
            Some("controller") => (false, true),
            Some("monolith") => (true, true),
            _ => block
                .at("Type")
                .invalid("a `csi_plugin` has the type \"node\", \"controller\" or \"monolith\"")?,
        };
        if serves_node && driver.is_sandboxed() {
            refuse(
                block,
                &format!("a node's CSI plugin under {}, whose mounts never reach the host", driver.name()),
            );
        }
        let directory = |key, default: &str| {
            let path = block.at(key).text().unwrap_or_else(|| default.into());
            format!("/{}", path.trim_start_matches('/'))
        };
        let health_timeout = block.at("HealthTimeout").duration("health_timeout").filter(|it| !it.is_zero());
        Some(Self {
            id: block.at("ID").text().or_else(|| block.invalid("a `csi_plugin` needs an `id`"))?,
            serves_node,
            serves_controller,
            mount_dir: directory("MountDir", "/csi"),
            base_dir: directory("StagePublishBaseDir", "/local/csi"),
            health_timeout: health_timeout.unwrap_or(Duration::from_secs(30)),
        })
    }
}

impl CsiUsage {
    /// In the order of their numbers in CSI, which begin at 1.
    pub const ACCESS_MODES: [&str; 5] = [
        "single-node-writer",
        "single-node-reader-only",
        "multi-node-reader-only",
        "multi-node-single-writer",
        "multi-node-multi-writer",
    ];
    pub const BLOCK_DEVICE: &str = "block-device";

    pub(super) fn read(volume: &Cursor<'_>) -> Self {
        let one_of = |key, name: &str, allowed: &[&str]| {
            let mode = volume.at(key).text().filter(|mode| allowed.contains(&mode.as_str()));
            let fault = || format!("a CSI volume needs an `{name}`, which is one of {}", allowed.join(", "));
            mode.or_else(|| volume.at(key).invalid(fault())).unwrap_or_default()
        };
        let options = volume.at("MountOptions");
        check_rest(&options, &["FSType", "MountFlags"]);
        let usage = Self {
            access_mode: one_of("AccessMode", "access_mode", &Self::ACCESS_MODES),
            attachment_mode: one_of(
                "AttachmentMode",
                "attachment_mode",
                &["file-system", Self::BLOCK_DEVICE],
            ),
            fs_type: options.at("FSType").text(),
            mount_flags: options.at("MountFlags").texts(),
        };
        if usage.access_mode.ends_with("reader-only") && !volume.at("ReadOnly").is_set() {
            volume.invalid::<()>(format!("a volume that is {} needs `read_only = true`", usage.access_mode));
        }
        if usage.attachment_mode == Self::BLOCK_DEVICE && options.is_set() {
            options.invalid::<()>("a block device cannot have `mount_options`");
        }
        usage
    }
}
