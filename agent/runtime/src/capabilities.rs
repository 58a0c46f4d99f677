//! What the rest of the agent needs to know of a driver.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DriverCapabilities {
    pub isolation: Isolation,
    /// The host's user that a task runs as if it names none. `None` is root.
    pub default_user: Option<&'static str>,
    /// The driver starts a run's process, and the supervisor only watches it.
    pub is_external: bool,
}

/// Which files a task sees. The three kinds are Nomad's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Isolation {
    /// The task sees the host's filesystem.
    #[default]
    None,
    /// The task's own directory is its root.
    Chroot,
    /// The task sees an image's filesystem, which also has its own users.
    Image,
}
