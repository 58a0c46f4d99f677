//! What a cluster's servers have decided for an allocation, which the local planner otherwise would.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::HealthRule;
use crate::ids::{AllocId, DeploymentId};
use crate::ports::Port;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub deployment: Option<DeploymentId>,
    pub health: Option<HealthRule>,
    pub ports: Vec<Port>,
    /// The allocations that were preempted to make room for this one.
    pub preempted: Vec<AllocId>,
    pub no_shutdown_delay: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_canary: bool,
    /// How long the allocation may keep running after our last contact with the servers.
    pub stop_after_disconnect: Option<Duration>,
    /// The reason that this node cannot run the allocation, if there is one.
    pub refusal: Option<String>,
    /// The job's fields that this release does not know, and so cannot act on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unknown_fields: Vec<String>,
}
