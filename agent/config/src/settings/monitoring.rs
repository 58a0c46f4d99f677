//! The settings of the log, and the `telemetry` block.

use std::path::PathBuf;
use std::time::Duration;

use crate::block::{Block, Setting};
use crate::error::Warnings;
use crate::{Error, LogFile, Telemetry};

/// In the order of their numbers, with nothing for those that have no name.
#[rustfmt::skip]
const FACILITIES: [&str; 24] = [
    "kern", "user", "mail", "daemon", "auth", "syslog", "lpr", "news", "uucp", "cron", "authpriv", "ftp", "", "", "", "",
    "local0", "local1", "local2", "local3", "local4", "local5", "local6", "local7",
];
const LOCAL0: u8 = 16;

pub fn log_level(setting: Setting<String>) -> Result<String, Error> {
    let level = setting.value.to_ascii_lowercase();
    match level.as_str() {
        "trace" | "debug" | "info" | "warn" | "error" | "off" => Ok(level),
        _ => Err(setting.invalid("must be trace, debug, info, warn, error or off")),
    }
}

pub fn log_file(root: &mut Block) -> Result<Option<LogFile>, Error> {
    let rotate_after = root.period("log_rotate_duration")?.unwrap_or(Duration::from_hours(24));
    let (rotate_bytes, kept_files) = (root.count("log_rotate_bytes")?, root.count("log_rotate_max_files")?);
    let path = |text: String| PathBuf::from(if text.ends_with('/') { text + "nomad.log" } else { text });
    Ok(root.string("log_file")?.map(|text| LogFile {
        path: path(text),
        rotate_after,
        rotate_bytes,
        kept_files,
    }))
}

pub fn syslog_facility(root: &mut Block) -> Result<Option<u8>, Error> {
    let number = |setting: Setting<String>| {
        let found = (0..).zip(FACILITIES).find(|(_, name)| name.eq_ignore_ascii_case(&setting.value));
        found
            .map(|(number, _)| number)
            .ok_or_else(|| setting.invalid("must be a facility, such as \"LOCAL0\" or \"DAEMON\""))
    };
    let facility = root.text("syslog_facility")?.map(number).transpose()?;
    Ok(root.switched_on("enable_syslog")?.map(|_| facility.unwrap_or(LOCAL0)))
}

pub fn telemetry(mut block: Block, warnings: &mut Warnings) -> Result<Telemetry, Error> {
    let usual = Telemetry::default();
    let filters = block.list("prefix_filter")?.map(filters).transpose()?.unwrap_or_default();
    let keys = block.list("allowed_metadata_keys_in_metrics")?.map(|list| list.value).unwrap_or_default();
    let telemetry = Telemetry {
        prometheus: block.switched_on("prometheus_metrics")?.is_some(),
        node_metrics: block.switched_on("publish_node_metrics")?.is_some(),
        allocation_metrics: block.switched_on("publish_allocation_metrics")?.is_some(),
        names_host: block.switched_on("disable_hostname")?.is_none(),
        uses_node_name: block.switched_on("use_node_name")?.is_some(),
        interval: block.period("collection_interval")?.unwrap_or(usual.interval),
        meta_labels: block.switched_on("include_alloc_metadata_in_metrics")?.map(|_| keys),
        filters,
        publishes_by_default: block.boolean("filter_default")?.unwrap_or(usual.publishes_by_default),
    };
    block.pass_over(&[
        "disable_allocation_hook_metrics",
        "disable_dispatched_job_summary_metrics",
        "disable_quota_utilization_metrics",
        "disable_rpc_rate_metrics_labels",
        "in_memory_collection_interval",
        "in_memory_retention_period",
    ]);
    block.finish_lacking(warnings);
    Ok(telemetry)
}

fn filters(list: Setting<Vec<String>>) -> Result<Vec<(String, bool)>, Error> {
    let filter = |text: &String| match text.split_at_checked(1) {
        Some((sign @ ("+" | "-"), prefix)) => Ok((prefix.to_owned(), sign == "+")),
        _ => Err(list.invalid(format!("lists {text:?}, which does not start with `+` or `-`"))),
    };
    list.value.iter().filter(|text| !text.is_empty()).map(filter).collect()
}
