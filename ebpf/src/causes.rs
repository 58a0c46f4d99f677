//! The records of what may explain a run's end. Each is reserved and freed with its run's exit slot.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use aya::maps::{Array, HashMap, MapData, MapError, RingBuf};
use taskward_causes::{Causes, FailedBind, OomKill, Origin, Process, Relation, Sender, SentSignal};

use crate::abi::{self, BindRecord, CauseRecord, ProcessRecord, SenderRecord, SignalRecord};
use crate::error::During;
use crate::ports::from_words;
use crate::{Error, name, pins};

const SIGSYS: u16 = 31;
/// The `si_code` of a fault for which the processor gives no address.
const SI_KERNEL: i32 = 0x80;

/// The records, keyed by cgroup id.
pub struct CauseRecords {
    records: HashMap<MapData, u64, CauseRecord>,
    /// A count rises before its record is made and falls after it is freed, so a crash can leave it only too high.
    filter: Array<MapData, u32>,
}

/// Who has last stopped a process of a run, and who has last frozen its cgroup.
#[derive(Default)]
pub struct Pauses {
    pub stop: Option<SentSignal>,
    pub freeze: Option<SentSignal>,
}

impl CauseRecords {
    pub fn open(bpffs: &Path) -> Result<Self, Error> {
        Ok(Self { records: pins::open_map(bpffs, "causes")?, filter: pins::open_map(bpffs, "filter")? })
    }

    /// Makes an empty record, unless there is one. The programs make none, since they run when memory is short.
    pub fn reserve(&mut self, cgroup: u64) -> Result<(), Error> {
        if self.records.get(&cgroup, 0).is_ok() {
            return Ok(());
        }
        // SAFETY: all zeroes is a valid record.
        let empty: CauseRecord = unsafe { std::mem::zeroed() };
        let reserved = self.count(cgroup, 1).and_then(|()| self.records.insert(cgroup, empty, 0));
        reserved.during(|| format!("write the causes of cgroup {cgroup}"))
    }

    fn count(&mut self, cgroup: u64, change: i32) -> Result<(), MapError> {
        let index = cgroup as u32 % abi::FILTER_SIZE;
        self.filter.set(index, self.filter.get(&index, 0)?.saturating_add_signed(change), 0)
    }

    /// What is recorded for a run. A container's has two cgroups, and the programs use the second once it has a slot.
    pub fn read(&self, cgroups: impl Iterator<Item = u64>) -> Causes {
        let (mut causes, mut earlier_kills) = (Causes::default(), 0);
        for record in cgroups.filter_map(|cgroup| self.records.get(&cgroup, 0).ok()) {
            let signal = |kind: usize| signal(&record.signals[kind]);
            // A signal that was blocked until the exit has done nothing.
            let taken = |kind| {
                signal(kind).filter(|sent| record.pending_at_exit >> ((sent.signal - 1) & 63) & 1 == 0)
            };
            causes.oom_kills.extend(oom_kills(&record, earlier_kills));
            earlier_kills += record.oom_count;
            causes = Causes {
                fatal: signal(abi::SIGNAL_FATAL).or(causes.fatal),
                stop_request: taken(abi::SIGNAL_STOP_REQUEST).or(causes.stop_request),
                handled: taken(abi::SIGNAL_HANDLED).or(causes.handled),
                exited_at_once: record.signals[abi::SIGNAL_HANDLED].sleeps == record.sleeps_at_exit,
                crash: signal(abi::SIGNAL_CRASH).or(causes.crash),
                to_child: signal(abi::SIGNAL_TO_CHILD).or(causes.to_child),
                failed_bind: bind(&record.attempt).or(bind(&record.failed)).or(causes.failed_bind),
                left_behind: Some(name(&record.left_behind))
                    .filter(|name| !name.is_empty())
                    .or(causes.left_behind),
                ..causes
            };
        }
        causes
    }

    pub fn pauses(&self, cgroups: impl Iterator<Item = u64>) -> Pauses {
        let records: Vec<_> = cgroups.filter_map(|cgroup| self.records.get(&cgroup, 0).ok()).collect();
        let latest = |kind: usize| {
            records.iter().filter_map(|it| signal(&it.signals[kind])).max_by_key(|sent| sent.time)
        };
        Pauses { stop: latest(abi::SIGNAL_PAUSE), freeze: latest(abi::SIGNAL_FREEZE) }
    }

    pub fn free(&mut self, cgroup: u64) -> Result<(), Error> {
        let freed = self.records.remove(&cgroup).and_then(|()| self.count(cgroup, -1));
        pins::tolerate_absence(freed).during(|| format!("free the causes of cgroup {cgroup}"))
    }

    pub fn cgroups(&self) -> Result<Vec<u64>, Error> {
        self.records.keys().collect::<Result<_, _>>().during(|| "list the records of causes".into())
    }
}

/// Readable when a run has had an OOM kill.
pub struct OomWakeups(RingBuf<MapData>);

impl OomWakeups {
    pub fn open(bpffs: &Path) -> Result<Self, Error> {
        pins::open_map(bpffs, "oom_wakeups").map(Self)
    }

    /// The ids of those runs' cgroups.
    pub fn drain(&mut self) -> Vec<u64> {
        let next = || Some(u64::from_ne_bytes(*self.0.next()?.first_chunk()?));
        std::iter::from_fn(next).take(abi::WAKE_RING_BYTES as usize / size_of::<u64>()).collect()
    }
}

impl AsFd for OomWakeups {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn signal(record: &SignalRecord) -> Option<SentSignal> {
    (record.time != 0).then(|| SentSignal {
        signal: record.signal as u8,
        time: Duration::from_nanos(record.time),
        target: process(&record.target),
        origin: match record.origin {
            abi::ORIGIN_PROCESS => Origin::Process(Box::new(sender(&record.sender))),
            abi::ORIGIN_FAULT if record.signal == SIGSYS => Origin::Seccomp(record.detail as u32),
            abi::ORIGIN_FAULT => Origin::Fault {
                code: record.code,
                address: (record.code != SI_KERNEL).then_some(record.detail),
            },
            abi::ORIGIN_INIT_ENDED => Origin::InitEnded,
            _ => Origin::Kernel,
        },
    })
}

fn process(record: &ProcessRecord) -> Process {
    Process { pid: Some(record.pid as u32).filter(|&pid| pid != 0), command: name(&record.command) }
}

fn sender(record: &SenderRecord) -> Sender {
    let names = record
        .cgroup
        .get(..record.cgroup_bytes.into())
        .unwrap_or_default()
        .split_inclusive(|&byte| byte == 0);
    let names: Vec<String> = names.rev().map(name).collect();
    Sender {
        process: process(&record.process),
        uid: record.uid,
        parent_command: name(&record.parent_command),
        cgroup: format!("{}/{}", if record.is_whole == 0 { "..." } else { "" }, names.join("/")),
        relation: match record.relation {
            abi::RELATION_SAME_PROCESS => Relation::SameProcess,
            abi::RELATION_SAME_RUN => Relation::SameRun,
            abi::RELATION_OTHER_RUN => Relation::OtherRun(record.owner[0], record.owner[1]),
            _ => Relation::Outsider,
        },
    }
}

fn bind(record: &BindRecord) -> Option<FailedBind> {
    (record.time != 0).then(|| FailedBind {
        time: Duration::from_nanos(record.time),
        netns: record.netns,
        is_udp: record.protocol == abi::UDP,
        address: SocketAddr::new(from_words(record.address), record.port),
        dual_stack: record.flags & u32::from(abi::DUAL_STACK) != 0,
        lacks_privilege: record.flags & abi::LACKS_PRIVILEGE != 0,
        has_bound_another: record.flags & abi::BOUND_ANOTHER != 0,
    })
}

fn oom_kills(record: &CauseRecord, earlier: u64) -> impl Iterator<Item = OomKill> {
    let (page, kept) = (rustix::param::page_size() as u64, abi::OOM_KILLS_KEPT as u64);
    (record.oom_count.saturating_sub(kept)..record.oom_count).map(move |index| {
        let kill = &record.oom_kills[(index % kept) as usize];
        OomKill {
            number: earlier + index + 1,
            time: Some(Duration::from_nanos(kill.time)),
            victim: Some(process(&kill.victim)),
            is_at_limit: Some(kill.is_at_limit != 0),
            limit_bytes: Some(kill.limit_pages * page).filter(|&limit| limit != 0),
            peak_bytes: Some(kill.peak_pages * page),
        }
    })
}
