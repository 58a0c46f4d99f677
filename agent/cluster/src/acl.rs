//! Checks a user's token, as Nomad's client does.
//!
//! Servers check most calls before they pass them on, but not `alloc-node-exec`. Nothing is cached,
//! so a revoked token stops working at once.

use anyhow::{Result, bail};
use taskward_config::acl::{Access, Capability, Grants};
use taskward_hooks::clients::ServerRpc;
use taskward_model::ids::Namespace;
use taskward_nomad::messages::acl::{Identify, Identity, ReadClaimPolicies, ReadPolicies, ReadRoles};

use crate::session::TIMEOUT;

/// Servers and their clients recognise a refusal by this exact text.
pub const DENIED: &str = "Permission denied";

pub enum Rights {
    All,
    Some(Grants),
}

impl Rights {
    pub async fn of(rpc: &ServerRpc, token: &str) -> Result<Self> {
        let policies = match rpc.call_as(token, &Identify {}, TIMEOUT).await?.identity {
            Identity { token: Some(found), .. } if found.kind == "management" => return Ok(Self::All),
            Identity { token: Some(found), .. } => {
                let mut names = found.policies;
                if !found.roles.is_empty() {
                    let ids = found.roles.into_iter().map(|role| role.id).collect();
                    let roles = rpc.call_as(token, &ReadRoles { ids }, TIMEOUT).await?.roles;
                    names
                        .extend(roles.into_values().flat_map(|role| role.policies).map(|policy| policy.name));
                }
                rpc.call_as(token, &ReadPolicies { names }, TIMEOUT).await?
            }
            Identity { claims: Some(_), .. } => rpc.call_as(token, &ReadClaimPolicies {}, TIMEOUT).await?,
            Identity { .. } => bail!(DENIED),
        };
        let mut grants = Grants::default();
        policies.policies.iter().try_for_each(|(name, policy)| grants.add(name, &policy.rules))?;
        Ok(Self::Some(grants))
    }

    pub fn allow_node(&self, access: Access) -> bool {
        match self {
            Self::All => true,
            Self::Some(grants) => grants.allows_node(access),
        }
    }

    pub fn allow_agent(&self, access: Access) -> bool {
        match self {
            Self::All => true,
            Self::Some(grants) => grants.allows_agent(access),
        }
    }

    pub fn allow(&self, namespace: &Namespace, capability: Capability) -> bool {
        match self {
            Self::All => true,
            Self::Some(grants) => grants.allows(&namespace.0, capability),
        }
    }
}
