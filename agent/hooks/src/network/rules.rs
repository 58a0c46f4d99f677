//! The firewall rules that the CNI plugins have made for a group, in the form that `iptables-save` prints.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Write;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// The same chain name as Nomad's, so that an operator's own rules in it still apply.
pub const ADMIN_CHAIN: &str = "NOMAD-ADMIN";
const FORWARD_CHAIN: &str = "CNI-FORWARD";
const DNAT_CHAIN: &str = "CNI-HOSTPORT-DNAT";
const MASQUERADE_CHAIN: &str = "CNI-HOSTPORT-MASQ";
const MARK_CHAIN: &str = "CNI-HOSTPORT-SETMARK";
const SHARED_CHAINS: [&str; 5] = [ADMIN_CHAIN, FORWARD_CHAIN, DNAT_CHAIN, MASQUERADE_CHAIN, MARK_CHAIN];

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rule {
    table: String,
    chain: String,
    /// The matches and the target.
    body: String,
}

impl Rule {
    /// The chain that the rule jumps to, if the plugins made that.
    fn jump(&self) -> Option<&str> {
        self.body.rsplit_once("-j ").map(|(_, target)| target).filter(|target| is_plugins(target))
    }

    /// Whether the plugins put this rule first in its chain.
    fn goes_first(&self) -> bool {
        matches!(self.jump(), Some(FORWARD_CHAIN | ADMIN_CHAIN | MASQUERADE_CHAIN))
    }
}

fn is_plugins(chain: &str) -> bool {
    chain == ADMIN_CHAIN || (chain.starts_with("CNI-") && !chain.contains(' '))
}

/// Every rule and chain of the host.
#[derive(Default)]
pub struct Firewall {
    rules: Vec<Rule>,
    present: HashSet<Rule>,
    /// Each chain, after its table.
    chains: HashSet<(String, String)>,
}

impl Firewall {
    pub fn parse(saved: &str) -> Self {
        let (mut firewall, mut table) = (Self::default(), "");
        for line in saved.lines() {
            if let Some(name) = line.strip_prefix('*') {
                table = name;
            } else if let Some((chain, _)) = line.strip_prefix(':').and_then(|rest| rest.split_once(' ')) {
                firewall.chains.insert((table.into(), chain.into()));
            } else if let Some((chain, body)) = line.strip_prefix("-A ").and_then(|rest| rest.split_once(' '))
            {
                firewall.rules.push(Rule {
                    table: table.into(),
                    chain: chain.into(),
                    body: body.trim_end().into(),
                });
            }
        }
        Self { present: firewall.rules.iter().cloned().collect(), ..firewall }
    }

    /// The rules that one group needs. `admission` is the body of our own rule in the admin chain.
    pub fn rules_of(&self, id: &str, address: IpAddr, admission: &str) -> Vec<Rule> {
        let named = self.rules.iter().filter(|rule| rule.body.contains(id));
        let (own_chains, address): (HashSet<_>, _) =
            (named.filter_map(Rule::jump).collect(), format!(" {address}/32 "));
        let is_needed = |rule: &&Rule| match &*rule.chain {
            FORWARD_CHAIN => rule.body.contains(&address) || rule.jump() == Some(ADMIN_CHAIN),
            // The other rules there are the operator's.
            ADMIN_CHAIN => rule.body == admission,
            MARK_CHAIN | MASQUERADE_CHAIN => true,
            "PREROUTING" | "OUTPUT" | "FORWARD" | "POSTROUTING"
                if rule.jump().is_some_and(|it| SHARED_CHAINS.contains(&it)) =>
            {
                true
            }
            chain => own_chains.contains(chain) || (rule.jump().is_some() && rule.body.contains(id)),
        };
        self.rules.iter().filter(is_needed).cloned().collect()
    }

    pub fn has_all(&self, rules: &[Rule]) -> bool {
        rules.iter().all(|rule| self.present.contains(rule))
    }

    /// The input for `iptables-restore --noflush` that adds what is missing of these rules.
    pub fn restoration(&self, wanted: &[&Rule]) -> String {
        let mut script = String::new();
        for table in wanted.iter().map(|rule| &*rule.table).collect::<BTreeSet<_>>() {
            let mut seen = HashSet::new();
            let rules: Vec<&Rule> =
                wanted.iter().copied().filter(|&rule| rule.table == table && seen.insert(rule)).collect();
            let missing = || rules.iter().filter(|&&rule| !self.present.contains(rule));
            // Declaring a chain empties it. That keeps the order of a group's own, and must not happen to a shared one.
            let is_declared = |chain: &&str| !self.chains.contains(&(table.into(), (*chain).into()));
            let absent =
                missing().flat_map(|rule| rule.jump().into_iter().chain([&*rule.chain])).filter(is_declared);
            let own = missing().map(|rule| &*rule.chain).filter(|chain| !SHARED_CHAINS.contains(chain));
            let declared: BTreeSet<&str> = absent.chain(own).filter(|chain| is_plugins(chain)).collect();

            let _ = writeln!(script, "*{table}");
            declared.iter().for_each(|chain| _ = writeln!(script, ":{chain} - [0:0]"));
            for rule in
                rules.iter().filter(|&&rule| declared.contains(&*rule.chain) || !self.present.contains(rule))
            {
                let _ = writeln!(
                    script,
                    "{} {} {}",
                    if rule.goes_first() { "-I" } else { "-A" },
                    rule.chain,
                    rule.body
                );
            }
            script.push_str("COMMIT\n");
        }
        script
    }
}

/// Whether the rules are all that the plugins make for so many port mappings, and were not read during a reload.
pub fn are_whole(rules: &[Rule], mappings: usize) -> bool {
    let jumps_to = |chain| rules.iter().any(|rule| rule.jump() == Some(chain));
    let forwards = rules.iter().filter(|rule| rule.body.contains("-j DNAT ")).count();
    let own = rules.iter().filter(|rule| rule.chain == FORWARD_CHAIN && rule.jump().is_none()).count();
    own > 0 && jumps_to(FORWARD_CHAIN) && forwards >= mappings && (mappings == 0 || jumps_to(DNAT_CHAIN))
}
