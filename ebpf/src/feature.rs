//! The groups of programs that load together. The kernel may refuse one and accept the rest.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    Exits,
    Ports,
    Signals,
    /// It needs [`Feature::Signals`], and so comes after it.
    OomKills,
    Freezes,
}

impl Feature {
    pub const ALL: [Self; 5] = [Self::Exits, Self::Ports, Self::Signals, Self::OomKills, Self::Freezes];

    /// Its name in the pins and for users.
    pub fn name(self) -> &'static str {
        match self {
            Self::Exits => "exits",
            Self::Ports => "ports",
            Self::Signals => "signals",
            Self::OomKills => "oom_kills",
            Self::Freezes => "freezes",
        }
    }

    /// What a node without it lacks.
    pub fn loss(self) -> &'static str {
        match self {
            Self::Exits => "an exit while no supervisor is alive is unknown",
            Self::Ports => "ports are not guarded, and failed binds are not seen",
            Self::Signals => "the senders of signals and the addresses of faults are unknown",
            Self::OomKills => "the victims of the OOM killer are unknown",
            Self::Freezes => "who froze a task is unknown",
        }
    }

    /// Its programs, each with the tracepoint that it attaches to. One that has none attaches to a cgroup.
    pub(crate) fn programs(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Exits => &[("record_exit", "sched_process_exit")],
            // A success must be seen from the moment that an attempt is, or the attempt would look like a failure.
            Self::Ports => &[
                ("run_bound4", ""),
                ("run_bound6", ""),
                ("host_bound4", ""),
                ("host_bound6", ""),
                ("run_bind4", ""),
                ("run_bind6", ""),
                ("host_bind4", ""),
                ("host_bind6", ""),
            ],
            Self::Signals => &[("record_signal", "signal_generate")],
            Self::OomKills => &[("record_oom_kill", "mark_victim")],
            Self::Freezes => &[("record_freeze", "cgroup_freeze")],
        }
    }
}
