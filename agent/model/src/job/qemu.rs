//! The `config` of a `qemu` task.

use std::collections::BTreeMap;

use super::PortRequest;
use super::cursor::Cursor;

#[rustfmt::skip]
const KEYS: &[&str] = &[
    "image_path", "emulator", "machine_type", "drive_interface", "accelerator", "graceful_shutdown", "guest_agent",
    "args", "port_map",
];
const INTERFACES: [&str; 8] = ["ide", "scsi", "sd", "mtd", "floppy", "pflash", "virtio", "none"];
const MIN_MEMORY_MB: u32 = 128;

#[derive(Clone, Debug, PartialEq)]
pub struct Qemu {
    pub image_path: String,
    /// What follows `qemu-system-` in the program's name.
    pub emulator: String,
    pub machine_type: String,
    pub drive_interface: String,
    pub accelerator: String,
    /// A stop presses the guest's power button.
    pub graceful_shutdown: bool,
    pub guest_agent: bool,
    pub args: Vec<String>,
    /// The guest's port for each label.
    pub port_map: BTreeMap<String, u16>,
}

impl Qemu {
    pub(super) fn read(config: &Cursor<'_>) -> Self {
        config.check_keys("qemu", KEYS);
        let text = |key, default: &str| config.at(key).text().unwrap_or_else(|| default.into());
        let (emulator, drive_interface) = (text("emulator", "x86_64"), text("drive_interface", "ide"));
        if !INTERFACES.contains(&&*drive_interface) && !config.at("drive_interface").is_deferred() {
            config
                .at("drive_interface")
                .invalid::<()>(format!("`drive_interface` must be one of {}", INTERFACES.join(", ")));
        }
        let ports = config.at("port_map").entries().into_iter();
        Self {
            image_path: config
                .at("image_path")
                .text()
                .or_else(|| config.invalid("qemu needs an `image_path`"))
                .unwrap_or_default(),
            emulator: emulator.trim_start_matches("qemu-system-").into(),
            machine_type: text("machine_type", "pc"),
            drive_interface,
            accelerator: text("accelerator", "tcg"),
            graceful_shutdown: config.at("graceful_shutdown").flag(),
            guest_agent: config.at("guest_agent").flag(),
            args: config.at("args").texts(),
            port_map: ports
                .filter_map(|(label, port)| Some((label, port.number("a port", 1..=u16::MAX)?)))
                .collect(),
        }
    }

    /// Checks what depends on the rest of the task and its group.
    pub(super) fn check(&self, task: &Cursor<'_>, memory_mb: u32, ports: &[PortRequest]) {
        if memory_mb < MIN_MEMORY_MB {
            task.at("Resources")
                .at("MemoryMB")
                .invalid::<()>(format!("a guest needs a `memory` of at least {MIN_MEMORY_MB}"));
        }
        for label in self.port_map.keys().filter(|label| ports.iter().all(|port| port.label != **label)) {
            task.at("Config")
                .at("port_map")
                .invalid::<()>(format!("the group has no port labelled {label:?}"));
        }
    }
}
