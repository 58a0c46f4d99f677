//! A group's volumes, and where its tasks mount them.

use std::collections::BTreeMap;

use super::cursor::Cursor;
use super::support::{check_rest, refuse};
use super::{CsiUsage, DriverConfig, DriverName};

#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    source: String,
    pub per_alloc: bool,
    pub read_only: bool,
    /// `None` for a host volume.
    pub csi: Option<Box<CsiUsage>>,
}

impl Volume {
    /// The name of the host volume or the id of the CSI volume, for the allocation with this index.
    pub fn source(&self, index: u32) -> String {
        if self.per_alloc { format!("{}[{index}]", self.source) } else { self.source.clone() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeMount {
    /// The name of one of the group's volumes.
    pub volume: String,
    pub destination: String,
    pub read_only: bool,
    pub propagation: Propagation,
    pub selinux_label: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Propagation {
    Private,
    HostToTask,
    Bidirectional,
}

pub(super) fn volumes(block: &Cursor<'_>) -> BTreeMap<String, Volume> {
    let read = |name: &str| {
        let volume = block.at(name);
        const FIELDS: [&str; 8] = [
            "Name",
            "Type",
            "Source",
            "ReadOnly",
            "PerAlloc",
            "AccessMode",
            "AttachmentMode",
            "MountOptions",
        ];
        let mut csi = None;
        match volume.at("Type").text().as_deref() {
            None | Some("host") if volume.at("MountOptions").is_set() => {
                _ = volume.at("MountOptions").invalid::<()>("a host volume cannot have `mount_options`")
            }
            None | Some("host") => {}
            Some("csi") => csi = Some(Box::new(CsiUsage::read(&volume))),
            Some(other) => {
                _ = volume.invalid::<()>(format!("a volume's type is \"host\" or \"csi\", not {other:?}"))
            }
        }
        check_rest(&volume, &FIELDS);
        let is_host = volume.at("Type").text().is_none_or(|kind| kind == "host");
        let access = volume.at("AccessMode").text().unwrap_or_default();
        if is_host
            && !matches!(
                &*access,
                "" | "single-node-writer" | "single-node-multi-writer" | "single-node-reader-only"
            )
        {
            refuse(&volume.at("AccessMode"), &format!("the access mode {access:?}"));
        }
        if is_host && volume.at("AttachmentMode").text().is_some_and(|mode| mode != "file-system") {
            refuse(&volume.at("AttachmentMode"), "attaching a volume other than as a filesystem");
        }
        let source = volume.at("Source").text().or_else(|| volume.invalid("this volume has no `source`"));
        let read_only = volume.at("ReadOnly").is_set() || access == "single-node-reader-only";
        (
            name.to_owned(),
            Volume {
                source: source.unwrap_or_default(),
                per_alloc: volume.at("PerAlloc").is_set(),
                read_only,
                csi,
            },
        )
    };
    block.keys().map(read).collect()
}

pub(super) fn mounts(
    list: &Cursor<'_>,
    driver: &DriverConfig,
    volumes: &BTreeMap<String, Volume>,
) -> Vec<VolumeMount> {
    if driver.is(DriverName::RawExec) && list.is_set() {
        refuse(list, "`volume_mount` for raw_exec, whose tasks see the host's own files");
    }
    let read = |mount: &Cursor<'_>| {
        check_rest(mount, &["Volume", "Destination", "ReadOnly", "PropagationMode", "SELinuxLabel"]);
        let volume = mount.at("Volume").text().unwrap_or_default();
        if !volumes.contains_key(&volume) {
            mount.invalid::<()>(format!("the group has no volume named {volume:?}"));
        }
        let mode = mount.at("PropagationMode");
        let propagation = match mode.text().as_deref() {
            None | Some("private") => Propagation::Private,
            Some("host-to-task") => Propagation::HostToTask,
            Some("bidirectional") => Propagation::Bidirectional,
            Some(_) => mode
                .invalid("`propagation_mode` must be \"private\", \"host-to-task\" or \"bidirectional\"")
                .unwrap_or(Propagation::Private),
        };
        let selinux_label = mount.at("SELinuxLabel").text();
        if selinux_label.as_deref().is_some_and(|label| !matches!(label, "z" | "Z")) {
            mount.at("SELinuxLabel").invalid::<()>("`selinux_label` must be \"z\" or \"Z\"");
        }
        if driver.is_sandboxed() && (propagation == Propagation::Bidirectional || selinux_label.is_some()) {
            refuse(mount, &format!("bidirectional propagation or `selinux_label` for {}", driver.name()));
        }
        let usage = volumes.get(&volume).and_then(|volume| volume.csi.as_ref());
        if driver.is_sandboxed() && usage.is_some_and(|usage| usage.attachment_mode == CsiUsage::BLOCK_DEVICE)
        {
            refuse(
                mount,
                &format!("a block device for {}, whose tasks cannot open the host's devices", driver.name()),
            );
        }
        let destination =
            mount.at("Destination").text().or_else(|| mount.invalid("this mount has no `destination`"));
        if destination.as_deref() == Some("/") && driver.is_sandboxed() {
            refuse(mount, "a volume in place of the task's root");
        }
        VolumeMount {
            volume,
            destination: destination.unwrap_or_default(),
            read_only: mount.at("ReadOnly").is_set(),
            propagation,
            selinux_label,
        }
    };
    list.items().iter().map(read).collect()
}
