//! Linux capabilities by name.

use std::fmt;

use super::cursor::Cursor;

/// In the order of their bits.
#[rustfmt::skip]
const NAMES: [&str; 41] = [
    "CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETPCAP",
    "LINUX_IMMUTABLE", "NET_BIND_SERVICE", "NET_BROADCAST", "NET_ADMIN", "NET_RAW", "IPC_LOCK", "IPC_OWNER",
    "SYS_MODULE", "SYS_RAWIO", "SYS_CHROOT", "SYS_PTRACE", "SYS_PACCT", "SYS_ADMIN", "SYS_BOOT", "SYS_NICE",
    "SYS_RESOURCE", "SYS_TIME", "SYS_TTY_CONFIG", "MKNOD", "LEASE", "AUDIT_WRITE", "AUDIT_CONTROL", "SETFCAP",
    "MAC_OVERRIDE", "MAC_ADMIN", "SYSLOG", "WAKE_ALARM", "BLOCK_SUSPEND", "AUDIT_READ", "PERFMON", "BPF",
    "CHECKPOINT_RESTORE",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities(pub u64);

impl Capabilities {
    pub const ALL: Self = Self((1 << NAMES.len()) - 1);
    /// Nomad's default, which is Docker's without `NET_RAW`.
    pub const DEFAULT: Self = Self(0xa804_05fb);
    pub const NET_BIND_SERVICE: Self = Self(1 << 10);
    pub const SETUID: Self = Self(1 << 7);
    /// What a container has unless told otherwise.
    pub const DOCKER: Self = Self(0xa804_25fb);

    /// Takes any case, with or without `CAP_`, and `all`.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.trim().to_ascii_uppercase();
        match name.strip_prefix("CAP_").unwrap_or(&name) {
            "ALL" => Some(Self::ALL),
            name => NAMES.iter().position(|known| *known == name).map(|bit| Self(1 << bit)),
        }
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        NAMES.into_iter().enumerate().filter(move |(bit, _)| self.0 >> bit & 1 == 1).map(|(_, name)| name)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl FromIterator<Self> for Capabilities {
    fn from_iter<I: IntoIterator<Item = Self>>(sets: I) -> Self {
        Self(sets.into_iter().fold(0, |all, set| all | set.0))
    }
}

impl fmt::Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.names().collect::<Vec<_>>().join(", ").to_ascii_lowercase())
    }
}

/// A task's `cap_add` and `cap_drop`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CapabilityChange {
    pub add: Capabilities,
    pub drop: Capabilities,
}

impl CapabilityChange {
    pub(super) fn read(config: &Cursor<'_>) -> Self {
        let set = |list: Cursor<'_>| {
            let named = |name: String| {
                Capabilities::named(&name)
                    .or_else(|| list.invalid(format!("{name:?} is not a Linux capability")))
            };
            list.texts()
                .into_iter()
                .filter(|name| !name.is_empty() && !name.contains("${"))
                .filter_map(named)
                .collect()
        };
        Self { add: set(config.at("cap_add")), drop: set(config.at("cap_drop")) }
    }

    /// Returns the task's capabilities or, as the error, those that it asks for and is not allowed.
    pub fn apply(self, defaults: Capabilities, allowed: Capabilities) -> Result<Capabilities, Capabilities> {
        match self.add.without(allowed) {
            Capabilities(0) => Ok(Capabilities(defaults.0 & allowed.0 & !self.drop.0 | self.add.0)),
            denied => Err(denied),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(names: &str) -> Capabilities {
        names.split_whitespace().map(|name| Capabilities::named(name).unwrap()).collect()
    }

    #[test]
    fn a_task_gets_the_allowed_defaults_with_its_changes() {
        let defaults = "audit_write chown dac_override fowner fsetid kill mknod net_bind_service setfcap setgid setpcap setuid sys_chroot";
        assert_eq!(Capabilities::DEFAULT, set(defaults));
        assert_eq!(Capabilities::DOCKER.without(Capabilities::DEFAULT), set("CAP_NET_RAW"));
        assert_eq!(
            [Capabilities::NET_BIND_SERVICE, Capabilities::SETUID],
            ["net_bind_service", "setuid"].map(set)
        );
        let apply = |add, drop, allowed| {
            CapabilityChange { add: set(add), drop: set(drop) }.apply(Capabilities::DEFAULT, set(allowed))
        };
        assert_eq!(apply("", "kill", "kill chown sys_time"), Ok(set("chown")));
        assert_eq!(apply("sys_time kill", "all", "all"), Ok(set("sys_time kill")));
        assert_eq!(apply("sys_time kill", "", "kill"), Err(set("sys_time")));
    }
}
