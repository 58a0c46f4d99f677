//! The job, its groups and its tasks.

use super::Kind::*;
use super::service::SERVICE;
use super::*;

pub(crate) const JOB: Shape = shape(&[
    opt("Region", "region", Str),
    opt("Namespace", "namespace", Str),
    opt("ID", "id", Str),
    opt("Name", "name", Str),
    opt("Type", "type", Str),
    opt("Priority", "priority", INT),
    opt("AllAtOnce", "all_at_once", Bool),
    opt("Datacenters", "datacenters", STRINGS),
    opt("NodePool", "node_pool", Str),
    opt("Constraints", "constraint", Blocks(&CONSTRAINT)),
    opt("Affinities", "affinity", Blocks(&AFFINITY)),
    opt("TaskGroups", "group", Blocks(&GROUP)),
    opt("Update", "update", Block(&UPDATE)),
    opt("Multiregion", "multiregion", Block(&MULTIREGION)),
    opt("Spreads", "spread", Blocks(&SPREAD)),
    opt("Periodic", "periodic", Block(&PERIODIC)),
    opt("ParameterizedJob", "parameterized", Block(&PARAMETERIZED)),
    opt("Reschedule", "reschedule", Block(&RESCHEDULE)),
    opt("Migrate", "migrate", Block(&MIGRATE)),
    opt("Meta", "meta", PAIRS_EITHER_WAY),
    opt("UI", "ui", Block(&UI)),
    opt("Stop", "", Bool),
    opt("ParentID", "", Str),
    zero("Dispatched", "", Bool),
    opt("DispatchIdempotencyToken", "", Str),
    opt("Payload", "", Bytes),
    opt("ConsulNamespace", "", Str),
    opt("VaultNamespace", "", Str),
    opt("NomadTokenID", "", Str),
    opt("Status", "", Str),
    opt("StatusDescription", "", Str),
    opt("Stable", "", Bool),
    opt("Version", "", U64),
    opt("SubmitTime", "", INT),
    opt("CreateIndex", "", U64),
    opt("ModifyIndex", "", U64),
    opt("JobModifyIndex", "", U64),
    opt("VersionTag", "", Block(&VERSION_TAG)),
    shorthand("task", Blocks(&TASK)),
    shorthand("vault", Block(&VAULT)),
    shorthand("secret", Blocks(&SECRET)),
])
.label("label")
.rule(Rule::Job)
.retired(&[
    "ConsulToken",
    "VaultToken",
    "VaultTokenID",
    "EnforceIndex",
    "PolicyOverride",
    "PreserveCounts",
    "PreserveResources",
    "EvalPriority",
    "Submission",
    "SecretID",
    "AuthToken",
]);

const CONSTRAINT: Shape = shape(&[
    zero("LTarget", "attribute", Str),
    zero("RTarget", "value", Str),
    zero("Operand", "operator", Str),
    shorthand("version", Str),
    shorthand("semver", Str),
    shorthand("regexp", Str),
    shorthand("set_contains", Str),
    shorthand("set_contains_all", Str),
    shorthand("set_contains_any", Str),
    shorthand("is_set", Str),
    shorthand("is_not_set", Str),
    shorthand("distinct_property", Str),
    shorthand("distinct_hosts", Bool),
])
.rule(Rule::Constraint)
.retired(&["Str"]);

const AFFINITY: Shape = shape(&[
    zero("LTarget", "attribute", Str),
    zero("RTarget", "value", Str),
    zero("Operand", "operator", Str),
    opt("Weight", "weight", I8),
    shorthand("version", Str),
    shorthand("semver", Str),
    shorthand("regexp", Str),
    shorthand("set_contains", Str),
    shorthand("set_contains_all", Str),
    shorthand("set_contains_any", Str),
])
.rule(Rule::Affinity)
.retired(&["Str"]);

const GROUP: Shape = shape(&[
    opt("Name", "", Str),
    opt("Count", "count", INT),
    opt("Constraints", "constraint", Blocks(&CONSTRAINT)),
    opt("Affinities", "affinity", Blocks(&AFFINITY)),
    opt("Tasks", "task", Blocks(&TASK)),
    opt("Spreads", "spread", Blocks(&SPREAD)),
    opt("Volumes", "volume", Keyed(&VOLUME)),
    opt("RestartPolicy", "restart", Block(&RESTART)),
    opt("Disconnect", "disconnect", Block(&DISCONNECT)),
    opt("ReschedulePolicy", "reschedule", Block(&RESCHEDULE)),
    opt("EphemeralDisk", "ephemeral_disk", Block(&EPHEMERAL_DISK)),
    opt("Update", "update", Block(&UPDATE)),
    opt("Migrate", "migrate", Block(&MIGRATE)),
    opt("Networks", "network", Blocks(&NETWORK)),
    opt("Meta", "meta", PAIRS_EITHER_WAY),
    opt("Services", "service", Blocks(&SERVICE)),
    opt("ShutdownDelay", "shutdown_delay", Duration),
    opt("MaxRunDuration", "max_run_duration", Duration),
    opt("StopAfterClientDisconnect", "stop_after_client_disconnect", Duration),
    opt("MaxClientDisconnect", "max_client_disconnect", Duration),
    opt("Scaling", "scaling", Block(&GROUP_SCALING)),
    opt("Consul", "consul", Block(&CONSUL)),
    opt("PreventRescheduleOnLost", "prevent_reschedule_on_lost", Bool),
    shorthand("vault", Block(&VAULT)),
    shorthand("secret", Blocks(&SECRET)),
])
.label("Name")
.rule(Rule::Group);

const TASK: Shape = shape(&[
    zero("Name", "", Str),
    zero("Driver", "driver", Str),
    zero("User", "user", Str),
    opt("Lifecycle", "lifecycle", Block(&LIFECYCLE)),
    opt("Config", "config", FREE_FORM),
    opt("Constraints", "constraint", Blocks(&CONSTRAINT)),
    opt("Affinities", "affinity", Blocks(&AFFINITY)),
    opt("Env", "env", PAIRS_EITHER_WAY),
    opt("Services", "service", Blocks(&SERVICE)),
    opt("Resources", "resources", Block(&RESOURCES)),
    opt("RestartPolicy", "restart", Block(&RESTART)),
    opt("Meta", "meta", PAIRS_EITHER_WAY),
    opt("KillTimeout", "kill_timeout", Duration),
    opt("LogConfig", "logs", Block(&LOGS)),
    opt("Artifacts", "artifact", Blocks(&ARTIFACT)),
    opt("Vault", "vault", Block(&VAULT)),
    opt("Consul", "consul", Block(&CONSUL)),
    opt("Templates", "template", Blocks(&TEMPLATE)),
    opt("DispatchPayload", "dispatch_payload", Block(&DISPATCH_PAYLOAD)),
    opt("VolumeMounts", "volume_mount", Blocks(&VOLUME_MOUNT)),
    opt("CSIPluginConfig", "csi_plugin", Block(&CSI_PLUGIN)),
    zero("Leader", "leader", Bool),
    zero("ShutdownDelay", "shutdown_delay", Duration),
    zero("KillSignal", "kill_signal", Str),
    zero("Kind", "kind", Str),
    opt("ScalingPolicies", "scaling", Blocks(&TASK_SCALING)),
    opt("Secrets", "secret", Blocks(&SECRET)),
    opt("Identity", "", Block(&IDENTITY)),
    opt("Identities", "identity", Blocks(&IDENTITY)),
    opt("Actions", "action", Blocks(&ACTION)),
    opt("Schedule", "schedule", Block(&SCHEDULE)),
])
.label("Name")
.rule(Rule::Task);

const LIFECYCLE: Shape = shape(&[required("Hook", "hook", Str), zero("Sidecar", "sidecar", Bool)]);

pub(super) const RESOURCES: Shape = shape(&[
    opt("CPU", "cpu", INT),
    opt("Cores", "cores", INT),
    opt("MemoryMB", "memory", INT),
    opt("MemoryMaxMB", "memory_max", INT),
    opt("DiskMB", "disk", INT),
    opt("Networks", "network", Blocks(&NETWORK)),
    opt("Devices", "device", Blocks(&DEVICE)),
    opt("NUMA", "numa", Block(&NUMA)),
    opt("SecretsMB", "secrets", INT),
    opt("IOPS", "iops", INT),
]);

const NETWORK: Shape = shape(&[
    zero("Mode", "mode", Str),
    zero("Device", "device", Str),
    zero("CIDR", "cidr", Str),
    zero("IP", "ip", Str),
    opt("DNS", "dns", Block(&DNS)),
    opt("ReservedPorts", "reserved_ports", Blocks(&PORT)),
    opt("DynamicPorts", "port", Blocks(&PORT)),
    zero("Hostname", "hostname", Str),
    opt("MBits", "mbits", INT),
    opt("CNI", "cni", Block(&CNI)),
]);

const DNS: Shape = shape(&[
    opt("Servers", "servers", STRINGS),
    opt("Searches", "searches", STRINGS),
    opt("Options", "options", STRINGS),
]);

const PORT: Shape = shape(&[
    zero("Label", "", Str),
    zero("Value", "static", INT),
    zero("To", "to", INT),
    zero("HostNetwork", "host_network", Str),
    zero("IgnoreCollision", "ignore_collision", Bool),
])
.label("Label");

const CNI: Shape = shape(&[opt("Args", "args", Map(&Str, Form::Attribute))]);

const DEVICE: Shape = shape(&[
    zero("Name", "", Str),
    opt("Count", "count", U64),
    opt("Constraints", "constraint", Blocks(&CONSTRAINT)),
    opt("Affinities", "affinity", Blocks(&AFFINITY)),
])
.label("Name");

const NUMA: Shape = shape(&[zero("Affinity", "affinity", Str), opt("Devices", "devices", STRINGS)]);

pub(super) const LOGS: Shape = shape(&[
    opt("MaxFiles", "max_files", INT),
    opt("MaxFileSizeMB", "max_file_size", INT),
    opt("Enabled", "enabled", Bool),
    opt("Disabled", "disabled", Bool),
]);

pub(super) const VOLUME_MOUNT: Shape = shape(&[
    opt("Volume", "volume", Str),
    opt("Destination", "destination", Str),
    opt("ReadOnly", "read_only", Bool),
    opt("PropagationMode", "propagation_mode", Str),
    opt("SELinuxLabel", "selinux_label", Str),
]);

pub(super) const IDENTITY: Shape = shape(&[
    zero("Name", "name", Str),
    opt("Audience", "aud", STRINGS),
    zero("ChangeMode", "change_mode", Str),
    zero("ChangeSignal", "change_signal", Str),
    zero("Env", "env", Bool),
    zero("File", "file", Bool),
    zero("Filepath", "filepath", Str),
    zero("ServiceName", "service_name", Str),
    zero("TTL", "ttl", Duration),
]);

const RESTART: Shape = shape(&[
    opt("Interval", "interval", Duration),
    opt("Attempts", "attempts", INT),
    opt("Delay", "delay", Duration),
    opt("Mode", "mode", Str),
    opt("RenderTemplates", "render_templates", Bool),
]);

const ARTIFACT: Shape = shape(&[
    opt("GetterSource", "source", Str),
    opt("GetterOptions", "options", PAIRS),
    opt("GetterHeaders", "headers", PAIRS),
    opt("GetterMode", "mode", Str),
    opt("GetterInsecure", "insecure", Bool),
    opt("RelativeDest", "destination", Str),
    zero("Chown", "chown", Bool),
]);

const VAULT: Shape = shape(&[
    opt("Policies", "policies", STRINGS),
    zero("Role", "role", Str),
    opt("Namespace", "namespace", Str),
    zero("Cluster", "cluster", Str),
    opt("Env", "env", Bool),
    opt("DisableFile", "disable_file", Bool),
    opt("ChangeMode", "change_mode", Str),
    opt("ChangeSignal", "change_signal", Str),
    opt("AllowTokenExpiration", "allow_token_expiration", Bool),
])
.rule(Rule::Vault);

const CONSUL: Shape = shape(&[
    zero("Namespace", "namespace", Str),
    zero("Cluster", "cluster", Str),
    zero("Partition", "partition", Str),
]);

const TEMPLATE: Shape = shape(&[
    opt("SourcePath", "source", Str),
    opt("DestPath", "destination", Str),
    opt("EmbeddedTmpl", "data", Str),
    opt("ChangeMode", "change_mode", Str),
    opt("ChangeScript", "change_script", Block(&CHANGE_SCRIPT)),
    opt("ChangeSignal", "change_signal", Str),
    opt("Once", "once", Bool),
    opt("Splay", "splay", Duration),
    opt("Perms", "perms", Str),
    opt("Uid", "uid", INT),
    opt("Gid", "gid", INT),
    opt("LeftDelim", "left_delimiter", Str),
    opt("RightDelim", "right_delimiter", Str),
    opt("Envvars", "env", Bool),
    opt("VaultGrace", "vault_grace", Duration),
    opt("Wait", "wait", Block(&WAIT)),
    opt("ErrMissingKey", "error_on_missing_key", Bool),
])
.rule(Rule::Template);

const CHANGE_SCRIPT: Shape = shape(&[
    opt("Command", "command", Str),
    opt("Args", "args", STRINGS),
    opt("Timeout", "timeout", Duration),
    opt("FailOnError", "fail_on_error", Bool),
    opt("RunOnFirstRender", "run_on_first_render", Bool),
])
.rule(Rule::ChangeScript);

const WAIT: Shape = shape(&[opt("Min", "min", Duration), opt("Max", "max", Duration)]);

const DISPATCH_PAYLOAD: Shape = shape(&[zero("File", "file", Str)]);

const CSI_PLUGIN: Shape = shape(&[
    zero("ID", "id", Str),
    zero("Type", "type", Str),
    zero("MountDir", "mount_dir", Str),
    zero("StagePublishBaseDir", "stage_publish_base_dir", Str),
    zero("HealthTimeout", "health_timeout", Duration),
]);

const SCALING: &[Field] = &[
    opt("Min", "min", INT),
    opt("Max", "max", INT),
    opt("Policy", "policy", FREE_FORM),
    opt("Enabled", "enabled", Bool),
    zero("Type", "type", Str),
    zero("ID", "", Str),
    zero("Namespace", "", Str),
    opt("Target", "", PAIRS),
    zero("CreateIndex", "", U64),
    zero("ModifyIndex", "", U64),
];

const GROUP_SCALING: Shape = shape(SCALING).rule(Rule::GroupScaling);

const TASK_SCALING: Shape = shape(SCALING).label("label").rule(Rule::TaskScaling);

const SECRET: Shape = shape(&[
    zero("Name", "", Str),
    zero("Provider", "provider", Str),
    zero("Path", "path", Str),
    opt("Config", "config", FREE_FORM),
    opt("Env", "env", PAIRS),
])
.label("Name");

const ACTION: Shape =
    shape(&[zero("Name", "", Str), required("Command", "command", Str), opt("Args", "args", STRINGS)])
        .label("Name");

const SCHEDULE: Shape = shape(&[opt("Cron", "cron", Block(&SCHEDULE_CRON))]);

const SCHEDULE_CRON: Shape =
    shape(&[zero("Start", "start", Str), zero("End", "end", Str), zero("Timezone", "timezone", Str)]);

const SPREAD: Shape = shape(&[
    zero("Attribute", "attribute", Str),
    opt("Weight", "weight", I8),
    opt("SpreadTarget", "target", Blocks(&SPREAD_TARGET)),
])
.retired(&["Str"]);

const SPREAD_TARGET: Shape =
    shape(&[zero("Value", "", Str), zero("Percent", "percent", U8)]).label("Value").retired(&["Str"]);

const VOLUME: Shape = shape(&[
    zero("Name", "", Str),
    zero("Type", "type", Str),
    zero("Source", "source", Str),
    zero("ReadOnly", "read_only", Bool),
    zero("Sticky", "sticky", Bool),
    zero("AccessMode", "access_mode", Str),
    zero("AttachmentMode", "attachment_mode", Str),
    opt("MountOptions", "mount_options", Block(&CSI_MOUNT_OPTIONS)),
    zero("PerAlloc", "per_alloc", Bool),
])
.label("Name");

const CSI_MOUNT_OPTIONS: Shape =
    shape(&[zero("FSType", "fs_type", Str), opt("MountFlags", "mount_flags", STRINGS)]);

const DISCONNECT: Shape = shape(&[
    opt("LostAfter", "lost_after", Duration),
    opt("StopOnClientAfter", "stop_on_client_after", Duration),
    opt("Replace", "replace", Bool),
    opt("Reconcile", "reconcile", Str),
]);

const RESCHEDULE: Shape = shape(&[
    opt("Attempts", "attempts", INT),
    opt("Interval", "interval", Duration),
    opt("Delay", "delay", Duration),
    opt("DelayFunction", "delay_function", Str),
    opt("MaxDelay", "max_delay", Duration),
    opt("Unlimited", "unlimited", Bool),
]);

const EPHEMERAL_DISK: Shape =
    shape(&[opt("Sticky", "sticky", Bool), opt("Migrate", "migrate", Bool), opt("SizeMB", "size", INT)]);

const UPDATE: Shape = shape(&[
    opt("Stagger", "stagger", Duration),
    opt("MaxParallel", "max_parallel", INT),
    opt("HealthCheck", "health_check", Str),
    opt("MinHealthyTime", "min_healthy_time", Duration),
    opt("HealthyDeadline", "healthy_deadline", Duration),
    opt("ProgressDeadline", "progress_deadline", Duration),
    opt("Canary", "canary", INT),
    opt("AutoRevert", "auto_revert", Bool),
    opt("AutoPromote", "auto_promote", Bool),
]);

const MIGRATE: Shape = shape(&[
    opt("MaxParallel", "max_parallel", INT),
    opt("HealthCheck", "health_check", Str),
    opt("MinHealthyTime", "min_healthy_time", Duration),
    opt("HealthyDeadline", "healthy_deadline", Duration),
]);

const MULTIREGION: Shape = shape(&[
    opt("Strategy", "strategy", Block(&MULTIREGION_STRATEGY)),
    opt("Regions", "region", Blocks(&MULTIREGION_REGION)),
]);

const MULTIREGION_STRATEGY: Shape =
    shape(&[opt("MaxParallel", "max_parallel", INT), opt("OnFailure", "on_failure", Str)]);

const MULTIREGION_REGION: Shape = shape(&[
    zero("Name", "", Str),
    opt("Count", "count", INT),
    opt("Datacenters", "datacenters", STRINGS),
    zero("NodePool", "node_pool", Str),
    opt("Meta", "meta", PAIRS),
])
.label("Name");

const PERIODIC: Shape = shape(&[
    opt("Enabled", "enabled", Bool),
    opt("Spec", "cron", Str),
    opt("Specs", "crons", STRINGS),
    opt("SpecType", "", Str),
    opt("ProhibitOverlap", "prohibit_overlap", Bool),
    opt("TimeZone", "time_zone", Str),
])
.rule(Rule::Periodic);

const PARAMETERIZED: Shape = shape(&[
    zero("Payload", "payload", Str),
    opt("MetaRequired", "meta_required", STRINGS),
    opt("MetaOptional", "meta_optional", STRINGS),
]);

const UI: Shape = shape(&[zero("Description", "description", Str), opt("Links", "link", Blocks(&UI_LINK))]);

const UI_LINK: Shape = shape(&[zero("Label", "label", Str), zero("URL", "url", Str)]);

const VERSION_TAG: Shape =
    shape(&[zero("Name", "", Str), zero("Description", "", Str), zero("TaggedTime", "", INT)]);
