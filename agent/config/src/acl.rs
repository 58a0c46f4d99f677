//! What Nomad's ACL policies grant, as far as a node needs to know. They share the configuration's syntax.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use taskward_model::job::matches_pattern;

use crate::block::Block;
use crate::{Error, Location, syntax};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Capability {
    ReadJob,
    SubmitJob,
    CollectAlloc,
    ReadLogs,
    ReadFs,
    AllocExec,
    AllocNodeExec,
    AllocLifecycle,
}

/// In the order in which they override each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
    Deny,
}

/// The combined grants of some policies. The default grants nothing.
#[derive(Debug, Default)]
pub struct Grants {
    /// The rules, by namespace name or pattern.
    namespaces: BTreeMap<String, Rule>,
    node: Option<Access>,
    agent: Option<Access>,
}

#[derive(Debug, Default)]
struct Rule {
    denied: bool,
    capabilities: BTreeSet<Capability>,
}

impl Capability {
    const NAMES: [(Self, &str); 8] = [
        (Self::ReadJob, "read-job"),
        (Self::SubmitJob, "submit-job"),
        (Self::CollectAlloc, "gc-allocation"),
        (Self::ReadLogs, "read-logs"),
        (Self::ReadFs, "read-fs"),
        (Self::AllocExec, "alloc-exec"),
        (Self::AllocNodeExec, "alloc-node-exec"),
        (Self::AllocLifecycle, "alloc-lifecycle"),
    ];

    /// The capabilities that a `policy` stands for. No policy includes `alloc-node-exec`.
    fn of_policy(policy: &str) -> &'static [Self] {
        match policy {
            "read" | "scale" => &[Self::ReadJob],
            "write" => &[
                Self::ReadJob,
                Self::SubmitJob,
                Self::ReadLogs,
                Self::ReadFs,
                Self::AllocExec,
                Self::AllocLifecycle,
            ],
            _ => &[],
        }
    }
}

impl Grants {
    /// Adds a policy. After an error the grants may lack a denial, so they must not be used.
    pub fn add(&mut self, name: &str, rules: &str) -> Result<(), Error> {
        let start = Location { order: 0, file: Path::new(name).into(), line: 1 };
        let mut root = Block::root(syntax::parse(rules, start)?);
        for (pattern, mut block) in root.labelled("namespace")? {
            let rule = self.namespaces.entry(pattern).or_default();
            let policy = block.value.string("policy")?.unwrap_or_default();
            let listed: Vec<String> =
                block.value.lists("capabilities")?.into_iter().flat_map(|list| list.value).collect();
            let is_listed = |name: &str| listed.iter().any(|listed| listed == name);
            rule.denied |= policy == "deny" || is_listed("deny");
            rule.capabilities.extend(Capability::of_policy(&policy));
            rule.capabilities
                .extend(Capability::NAMES.iter().filter(|(_, name)| is_listed(name)).map(|(it, _)| it));
        }
        for (key, granted) in [("node", &mut self.node), ("agent", &mut self.agent)] {
            for policy in root.block(key)?.texts("policy")? {
                *granted = (*granted).max(Some(match &*policy.value {
                    "read" => Access::Read,
                    "write" => Access::Write,
                    _ => Access::Deny,
                }));
            }
        }
        Ok(())
    }

    pub fn allows_node(&self, wanted: Access) -> bool {
        self.node.is_some_and(|access| access >= wanted && access != Access::Deny)
    }

    pub fn allows_agent(&self, wanted: Access) -> bool {
        self.agent.is_some_and(|access| access >= wanted && access != Access::Deny)
    }

    /// Only the closest rule counts: the name itself, or else the pattern that spells out most of it.
    /// Where two are as close, both must allow it.
    pub fn allows(&self, namespace: &str, capability: Capability) -> bool {
        let closeness = |pattern: &str| (pattern == namespace, pattern.chars().filter(|&c| c != '*').count());
        let matching = || self.namespaces.iter().filter(|(pattern, _)| matches_pattern(pattern, namespace));
        matching().map(|(pattern, _)| closeness(pattern)).max().is_some_and(|best| {
            let mut closest = matching().filter(|(pattern, _)| closeness(pattern) == best);
            closest.all(|(_, rule)| !rule.denied && rule.capabilities.contains(&capability))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Capability::*;
    use super::*;

    fn grants(policies: &[&str]) -> Grants {
        let mut grants = Grants::default();
        policies.iter().for_each(|rules| grants.add("test", rules).unwrap());
        grants
    }

    #[test]
    fn only_the_closest_rule_counts() {
        let grants = grants(&[
            r#"namespace "*" { policy = "write" } namespace "prod-*" { policy = "read" }"#,
            r#"{"namespace": {"prod-web": {"capabilities": ["read-logs"]}, "*prod-web": {"policy": "write"}}}"#,
        ]);
        let found = ["dev", "prod-db", "prod-web"]
            .map(|name| [ReadJob, ReadLogs, AllocNodeExec].map(|it| grants.allows(name, it)));
        assert_eq!(found, [[true, true, false], [true, false, false], [false, true, false]]);
    }

    #[test]
    fn policies_add_up_and_a_denial_wins() {
        let (read, exec) = (
            r#"namespace "a" { policy = "read" } node { policy = "read" }"#,
            r#"namespace "a" { capabilities = ["alloc-exec"] }"#,
        );
        let sum = grants(&[read, exec]);
        assert!(sum.allows("a", ReadJob) && sum.allows("a", AllocExec) && !sum.allows("b", ReadJob));
        assert!(sum.allows_node(Access::Read) && !sum.allows_node(Access::Write));

        let denied = grants(&[r#"namespace "a" { capabilities = ["deny"] } node { policy = "deny" }"#, read]);
        assert!(!denied.allows("a", ReadJob) && !denied.allows_node(Access::Read));
        assert!(!grants(&[""]).allows_node(Access::Read));
    }
}
