//! The `taskward` block.

use crate::block::{Block, Setting};
use crate::error::Warnings;
use crate::{BpfMode, Error, Taskward};

pub fn read(mut block: Block, warnings: &mut Warnings) -> Result<Taskward, Error> {
    let defaults = Taskward::default();
    let parent = block.text("cgroup_parent")?.map(cgroup_parent).transpose()?;
    let host = block.text("host_cgroup")?.map(cgroup).transpose()?;
    let enforce = block.last_boolean("enforce_host_ports")?.filter(|setting| setting.value);
    let taskward = Taskward {
        cgroup_parent: parent.unwrap_or(defaults.cgroup_parent),
        host_cgroup: host.map_or(defaults.host_cgroup, |setting| setting.value),
        enforce_host_ports: enforce.is_some(),
        bpf: block.text("bpf")?.map(bpf).transpose()?.unwrap_or(defaults.bpf),
        port_wait: block.duration("port_wait")?.unwrap_or(defaults.port_wait),
        gc_timeout: block.period("gc_timeout")?.unwrap_or(defaults.gc_timeout),
        history: block.duration("history")?.unwrap_or(defaults.history),
        history_limit: block.number("history_limit")?.unwrap_or(defaults.history_limit),
        api_group: block.string("api_group")?,
        offline_start: block.boolean("offline_start")?.unwrap_or(defaults.offline_start),
        pids_limit: block.count("pids_limit")?,
        secret_poll: block.period("secret_poll")?.unwrap_or(defaults.secret_poll),
        consul_version: block.string("consul_version")?,
        http_hosts: block.list("http_hosts")?.map(|hosts| hosts.value).unwrap_or_default(),
    };
    block.finish_strictly(&[], warnings)?;
    match enforce {
        Some(enforce) if taskward.bpf == BpfMode::Off => {
            Err(enforce.invalid("needs BPF; remove it, or remove `bpf = \"off\"`"))
        }
        _ => Ok(taskward),
    }
}

fn cgroup(setting: Setting<String>) -> Result<Setting<String>, Error> {
    if setting.value.contains(char::is_control)
        || setting.value.split('/').any(|part| part == ".." || part == ".")
    {
        return Err(setting
            .invalid("must be a path from the cgroup v2 root, without `.`, `..` or control characters"));
    }
    Ok(setting)
}

fn cgroup_parent(setting: Setting<String>) -> Result<String, Error> {
    let setting = cgroup(setting)?;
    if setting.value.split('/').all(str::is_empty) {
        return Err(setting.invalid("must not be the root cgroup; name one beneath it, such as \"taskward\""));
    }
    Ok(setting.value)
}

fn bpf(setting: Setting<String>) -> Result<BpfMode, Error> {
    match setting.value.as_str() {
        "auto" => Ok(BpfMode::Auto),
        "required" => Ok(BpfMode::Required),
        "off" => Ok(BpfMode::Off),
        _ => Err(setting.invalid("must be \"auto\", \"required\" or \"off\"")),
    }
}
