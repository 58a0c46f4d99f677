//! Services, their checks, and Consul Connect.

use super::Kind::*;
use super::job::{IDENTITY, LOGS, RESOURCES, VOLUME_MOUNT};
use super::*;

pub(super) const SERVICE: Shape = shape(&[
    zero("Name", "name", Str),
    opt("Tags", "tags", STRINGS),
    opt("CanaryTags", "canary_tags", STRINGS),
    zero("EnableTagOverride", "enable_tag_override", Bool),
    zero("PortLabel", "port", Str),
    zero("AddressMode", "address_mode", Str),
    zero("Address", "address", Str),
    opt("Checks", "check", Blocks(&CHECK)),
    opt("CheckRestart", "check_restart", Block(&CHECK_RESTART)),
    opt("Connect", "connect", Block(&CONNECT)),
    opt("Meta", "meta", PAIRS),
    opt("CanaryMeta", "canary_meta", PAIRS),
    opt("TaggedAddresses", "tagged_addresses", PAIRS),
    zero("TaskName", "task", Str),
    zero("OnUpdate", "on_update", Str),
    opt("Identity", "identity", Block(&IDENTITY)),
    opt("Weights", "weights", Block(&SERVICE_WEIGHTS)),
    zero("Provider", "provider", Str),
    zero("Cluster", "cluster", Str),
    zero("Kind", "kind", Str),
])
.retired(&["Id", "Namespace"]);

const CHECK: Shape = shape(&[
    zero("Name", "name", Str),
    zero("Type", "type", Str),
    zero("Command", "command", Str),
    opt("Args", "args", STRINGS),
    zero("Path", "path", Str),
    zero("Protocol", "protocol", Str),
    zero("PortLabel", "port", Str),
    zero("Expose", "expose", Bool),
    zero("AddressMode", "address_mode", Str),
    zero("Advertise", "advertise", Str),
    zero("Interval", "interval", Duration),
    zero("Timeout", "timeout", Duration),
    zero("InitialStatus", "initial_status", Str),
    zero("Notes", "notes", Str),
    zero("TLSServerName", "tls_server_name", Str),
    zero("TLSSkipVerify", "tls_skip_verify", Bool),
    opt("Header", "header", Map(&STRINGS, Form::Block)),
    zero("Method", "method", Str),
    opt("CheckRestart", "check_restart", Block(&CHECK_RESTART)),
    zero("GRPCService", "grpc_service", Str),
    zero("GRPCUseTLS", "grpc_use_tls", Bool),
    zero("TaskName", "task", Str),
    zero("SuccessBeforePassing", "success_before_passing", INT),
    zero("FailuresBeforeCritical", "failures_before_critical", INT),
    zero("FailuresBeforeWarning", "failures_before_warning", INT),
    zero("Body", "body", Str),
    zero("OnUpdate", "on_update", Str),
])
.retired(&["Id"]);

const CHECK_RESTART: Shape = shape(&[
    zero("Limit", "limit", INT),
    opt("Grace", "grace", Duration),
    zero("IgnoreWarnings", "ignore_warnings", Bool),
]);

const CONNECT: Shape = shape(&[
    zero("Native", "native", Bool),
    opt("Gateway", "gateway", Block(&GATEWAY)),
    opt("SidecarService", "sidecar_service", Block(&SIDECAR_SERVICE)),
    opt("SidecarTask", "sidecar_task", Block(&SIDECAR_TASK)),
]);

const GATEWAY: Shape = shape(&[
    opt("Proxy", "proxy", Block(&GATEWAY_PROXY)),
    opt("Ingress", "ingress", Block(&INGRESS)),
    opt("Terminating", "terminating", Block(&TERMINATING)),
    opt("Mesh", "mesh", Block(&MESH)),
]);

const GATEWAY_PROXY: Shape = shape(&[
    opt("ConnectTimeout", "connect_timeout", Duration),
    zero("EnvoyGatewayBindTaggedAddresses", "envoy_gateway_bind_tagged_addresses", Bool),
    opt("EnvoyGatewayBindAddresses", "envoy_gateway_bind_addresses", Keyed(&GATEWAY_BIND_ADDRESS)),
    zero("EnvoyGatewayNoDefaultBind", "envoy_gateway_no_default_bind", Bool),
    zero("EnvoyDNSDiscoveryType", "envoy_dns_discovery_type", Str),
    opt("Config", "config", FREE_FORM),
]);

const GATEWAY_BIND_ADDRESS: Shape =
    shape(&[zero("Name", "", Str), zero("Address", "address", Str), zero("Port", "port", INT)]).label("Name");

const INGRESS: Shape =
    shape(&[opt("TLS", "tls", Block(&GATEWAY_TLS)), opt("Listeners", "listener", Blocks(&INGRESS_LISTENER))]);

const GATEWAY_TLS: Shape = shape(&[
    zero("Enabled", "enabled", Bool),
    zero("TLSMinVersion", "tls_min_version", Str),
    zero("TLSMaxVersion", "tls_max_version", Str),
    opt("CipherSuites", "cipher_suites", STRINGS),
    opt("SDS", "sds", Block(&GATEWAY_SDS)),
]);

const GATEWAY_SDS: Shape =
    shape(&[zero("ClusterName", "cluster_name", Str), zero("CertResource", "cert_resource", Str)]);

const INGRESS_LISTENER: Shape = shape(&[
    zero("Port", "port", INT),
    zero("Protocol", "protocol", Str),
    opt("Services", "service", Blocks(&INGRESS_SERVICE)),
]);

const INGRESS_SERVICE: Shape = shape(&[
    zero("Name", "name", Str),
    opt("Hosts", "hosts", STRINGS),
    opt("TLS", "tls", Block(&GATEWAY_TLS)),
    opt("RequestHeaders", "request_headers", Block(&HTTP_HEADER_MODIFIERS)),
    opt("ResponseHeaders", "response_headers", Block(&HTTP_HEADER_MODIFIERS)),
    opt("MaxConnections", "max_connections", U32),
    opt("MaxPendingRequests", "max_pending_requests", U32),
    opt("MaxConcurrentRequests", "max_concurrent_requests", U32),
]);

const HTTP_HEADER_MODIFIERS: Shape =
    shape(&[opt("Add", "add", PAIRS), opt("Set", "set", PAIRS), opt("Remove", "remove", STRINGS)]);

const TERMINATING: Shape = shape(&[opt("Services", "service", Blocks(&LINKED_SERVICE))]);

const LINKED_SERVICE: Shape = shape(&[
    zero("Name", "name", Str),
    zero("CAFile", "ca_file", Str),
    zero("CertFile", "cert_file", Str),
    zero("KeyFile", "key_file", Str),
    zero("SNI", "sni", Str),
]);

const MESH: Shape = shape(&[]);

const SIDECAR_SERVICE: Shape = shape(&[
    opt("Tags", "tags", STRINGS),
    zero("Port", "port", Str),
    opt("Proxy", "proxy", Block(&PROXY)),
    zero("DisableDefaultTCPCheck", "disable_default_tcp_check", Bool),
    opt("Meta", "meta", PAIRS),
]);

const PROXY: Shape = shape(&[
    zero("LocalServiceAddress", "local_service_address", Str),
    zero("LocalServicePort", "local_service_port", INT),
    opt("Expose", "expose", Block(&EXPOSE)),
    opt("ExposeConfig", "", Block(&EXPOSE)),
    opt("Upstreams", "upstreams", Blocks(&UPSTREAM)),
    opt("TransparentProxy", "transparent_proxy", Block(&TRANSPARENT_PROXY)),
    opt("Config", "config", FREE_FORM),
]);

const EXPOSE: Shape =
    shape(&[opt("Paths", "path", Blocks(&EXPOSE_PATH)), opt("Path", "", Blocks(&EXPOSE_PATH))]);

const EXPOSE_PATH: Shape = shape(&[
    zero("Path", "path", Str),
    zero("Protocol", "protocol", Str),
    zero("LocalPathPort", "local_path_port", INT),
    zero("ListenerPort", "listener_port", Str),
]);

const UPSTREAM: Shape = shape(&[
    zero("DestinationName", "destination_name", Str),
    zero("DestinationNamespace", "destination_namespace", Str),
    zero("DestinationPeer", "destination_peer", Str),
    zero("DestinationPartition", "destination_partition", Str),
    zero("DestinationType", "destination_type", Str),
    zero("LocalBindPort", "local_bind_port", INT),
    zero("Datacenter", "datacenter", Str),
    zero("LocalBindAddress", "local_bind_address", Str),
    zero("LocalBindSocketPath", "local_bind_socket_path", Str),
    zero("LocalBindSocketMode", "local_bind_socket_mode", Str),
    opt("MeshGateway", "mesh_gateway", Block(&MESH_GATEWAY)),
    opt("Config", "config", FREE_FORM),
]);

const MESH_GATEWAY: Shape = shape(&[zero("Mode", "mode", Str)]);

const TRANSPARENT_PROXY: Shape = shape(&[
    zero("UID", "uid", Str),
    zero("OutboundPort", "outbound_port", U16),
    opt("ExcludeInboundPorts", "exclude_inbound_ports", STRINGS),
    opt("ExcludeOutboundPorts", "exclude_outbound_ports", List(&U16)),
    opt("ExcludeOutboundCIDRs", "exclude_outbound_cidrs", STRINGS),
    opt("ExcludeUIDs", "exclude_uids", STRINGS),
    zero("NoDNS", "no_dns", Bool),
]);

const SIDECAR_TASK: Shape = shape(&[
    zero("Name", "name", Str),
    zero("Driver", "driver", Str),
    zero("User", "user", Str),
    opt("Config", "config", FREE_FORM),
    opt("Env", "env", PAIRS),
    opt("Resources", "resources", Block(&RESOURCES)),
    opt("Meta", "meta", PAIRS),
    opt("KillTimeout", "kill_timeout", Duration),
    opt("LogConfig", "logs", Block(&LOGS)),
    opt("ShutdownDelay", "shutdown_delay", Duration),
    zero("KillSignal", "kill_signal", Str),
    opt("VolumeMounts", "volume_mount", Blocks(&VOLUME_MOUNT)),
    opt("Identities", "identity", Blocks(&IDENTITY)),
]);

const SERVICE_WEIGHTS: Shape = shape(&[zero("Passing", "passing", INT), zero("Warning", "warning", INT)]);
