//! The kernel fields that the programs read.

use crate::Feature::{Exits, Freezes, OomKills, Ports, Signals};
use crate::abi::Offsets;
use crate::btf::Btf;
use crate::{Error, Feature, Refusals};

pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
const ALL: &[Feature] = &Feature::ALL;

/// Also returns the features that need a field which this kernel lacks.
pub fn find(kernel_btf: &[u8]) -> Result<(Offsets, Refusals), Error> {
    let btf = Btf::parse(kernel_btf)?;
    let at = |path| btf.bit_offset(path).map(|bits| bits / 8);
    // The element, in an array of pointers or longs, whose index is a constant of an enum.
    let word_at = |array, enumeration, index| Ok(at(array)? + 8 * btf.constant(enumeration, index)?);
    let mut refusals = Refusals::new();
    let mut need = |features: &[Feature], offset: Result<u32, Error>| {
        let refuse =
            |error: &Error| refusals.extend(features.iter().map(|&feature| (feature, error.to_string())));
        offset.inspect_err(refuse).unwrap_or(0)
    };
    let offsets = Offsets {
        task_signal: need(ALL, at("task_struct.signal")),
        task_leader: need(ALL, at("task_struct.group_leader")),
        task_flags: need(&[Exits, Signals], at("task_struct.flags")),
        task_exit_code: need(&[Exits], at("task_struct.exit_code")),
        task_comm: need(ALL, at("task_struct.comm")),
        task_css_set: need(ALL, at("task_struct.cgroups")),
        signal_live: need(&[Exits], at("signal_struct.live")),
        signal_flags: need(&[Exits, Signals], at("signal_struct.flags")),
        signal_exit_code: need(&[Exits, Signals], at("signal_struct.group_exit_code")),
        signal_pids: need(ALL, at("signal_struct.pids")),
        signal_oom_mm: need(&[Exits], at("signal_struct.oom_mm")),
        pid_level: need(ALL, at("pid.level")),
        pid_numbers: need(ALL, at("pid.numbers")),
        upid_size: need(ALL, btf.size("upid")),
        upid_nr: need(ALL, at("upid.nr")),
        upid_namespace: need(ALL, at("upid.ns")),
        pid_namespace_inode: need(ALL, at("pid_namespace.ns.inum")),
        css_set_cgroup: need(ALL, at("css_set.dfl_cgrp")),
        cgroup_parent_css: need(ALL, at("cgroup.self.parent")),
        css_cgroup: need(ALL, at("cgroup_subsys_state.cgroup")),
        cgroup_node: need(ALL, at("cgroup.kn")),
        node_id: need(ALL, at("kernfs_node.id")),
        sock_protocol: need(&[Ports], at("sock.sk_protocol")),
        sock_mark: need(&[Ports], at("sock.sk_mark")),
        sock_port: need(&[Ports], at("sock.__sk_common.skc_num")),
        sock_address4: need(&[Ports], at("sock.__sk_common.skc_rcv_saddr")),
        sock_address6: need(&[Ports], at("sock.__sk_common.skc_v6_rcv_saddr")),
        sock_v6only_bit: need(&[Ports], btf.bit_offset("sock.__sk_common.skc_ipv6only")),
        sock_net: need(&[Ports], at("sock.__sk_common.skc_net.net")),
        net_first_open_port: need(&[Ports], at("net.ipv4.sysctl_ip_prot_sock")),
        task_cred: need(&[Ports], at("task_struct.cred")),
        cred_capabilities: need(&[Ports], at("cred.cap_effective")),
        task_pid: need(&[OomKills], at("task_struct.pid")),
        task_parent: need(&[Signals, Freezes], at("task_struct.real_parent")),
        task_sleeps: need(&[Signals], at("task_struct.nvcsw")),
        task_blocked: need(&[Signals], at("task_struct.blocked")),
        task_real_blocked: need(&[Signals], at("task_struct.real_blocked")),
        task_pending: need(&[Signals], at("task_struct.pending.signal")),
        task_sighand: need(&[Signals], at("task_struct.sighand")),
        signal_pending: need(&[Signals], at("signal_struct.shared_pending.signal")),
        sighand_actions: need(&[Signals], at("sighand_struct.action")),
        action_size: need(&[Signals], btf.size("k_sigaction")),
        action_handler: need(&[Signals], at("k_sigaction.sa.sa_handler")),
        node_name: need(&[Signals, Freezes], at("kernfs_node.name")),
        css_set_memory: need(&[OomKills], word_at("css_set.subsys", "cgroup_subsys_id", "memory_cgrp_id")),
        css_parent: need(&[OomKills], at("mem_cgroup.css.parent")),
        memcg_usage: need(&[OomKills], at("mem_cgroup.memory.usage")),
        memcg_limit: need(&[OomKills], at("mem_cgroup.memory.max")),
        memcg_peak: need(&[OomKills], at("mem_cgroup.memory.watermark")),
        memcg_limit_hits: need(
            &[OomKills],
            word_at("mem_cgroup.memory_events_local", "memcg_memory_event", "MEMCG_OOM"),
        ),
    };
    Ok((offsets, refusals))
}
