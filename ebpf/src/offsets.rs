//! The kernel fields that the programs read.

use crate::Error;
use crate::abi::Offsets;
use crate::btf::Btf;
use crate::error::During;

const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

pub fn of_running_kernel() -> Result<Offsets, Error> {
    let bytes = std::fs::read(KERNEL_BTF).during(|| format!("read {KERNEL_BTF}"))?;
    let btf = Btf::parse(&bytes)?;
    let at = |path| btf.bit_offset(path).map(|bits| bits / 8);
    Ok(Offsets {
        task_signal: at("task_struct.signal")?,
        task_leader: at("task_struct.group_leader")?,
        task_flags: at("task_struct.flags")?,
        task_exit_code: at("task_struct.exit_code")?,
        task_comm: at("task_struct.comm")?,
        task_css_set: at("task_struct.cgroups")?,
        signal_live: at("signal_struct.live")?,
        signal_flags: at("signal_struct.flags")?,
        signal_exit_code: at("signal_struct.group_exit_code")?,
        signal_pids: at("signal_struct.pids")?,
        signal_oom_mm: at("signal_struct.oom_mm")?,
        pid_level: at("pid.level")?,
        pid_numbers: at("pid.numbers")?,
        upid_size: btf.size("upid")?,
        upid_nr: at("upid.nr")?,
        upid_namespace: at("upid.ns")?,
        pid_namespace_inode: at("pid_namespace.ns.inum")?,
        css_set_cgroup: at("css_set.dfl_cgrp")?,
        cgroup_parent_css: at("cgroup.self.parent")?,
        css_cgroup: at("cgroup_subsys_state.cgroup")?,
        cgroup_node: at("cgroup.kn")?,
        node_id: at("kernfs_node.id")?,
        sock_protocol: at("sock.sk_protocol")?,
        sock_mark: at("sock.sk_mark")?,
        sock_port: at("sock.__sk_common.skc_num")?,
        sock_address4: at("sock.__sk_common.skc_rcv_saddr")?,
        sock_address6: at("sock.__sk_common.skc_v6_rcv_saddr")?,
        sock_v6only_bit: btf.bit_offset("sock.__sk_common.skc_ipv6only")?,
    })
}
