//! A task's environment, and `${...}` in its job.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use crate::ids::TaskName;
use crate::job::{DriverConfig, Task, matches_pattern};
use crate::lifecycle::Alloc;

pub type Variables = BTreeMap<String, String>;

/// The machine, as jobs see it.
#[derive(Clone, Debug, Default)]
pub struct Node {
    /// `node.*`, `attr.*` and `meta.*`.
    pub facts: Variables,
    /// What tasks inherit of the agent's environment.
    pub inherited: Variables,
}

impl Node {
    pub fn mhz_a_core(&self) -> u64 {
        let number = |name| self.fact(name).parse::<u64>().unwrap_or(1).max(1);
        number("attr.cpu.totalcompute") / number("attr.cpu.numcores")
    }

    /// Empty if the node has no such fact.
    pub fn fact(&self, name: &str) -> String {
        self.facts.get(name).cloned().unwrap_or_default()
    }
}

/// The parts of a task's environment that depend on where it runs.
pub struct Surroundings {
    /// The task's directories, as it sees them.
    pub shared: String,
    pub local: String,
    pub secrets: String,
    /// The initial variables, such as the agent's and the user's `HOME`. The job can override them.
    pub base: Variables,
    /// The group's address on the bridge.
    pub address: Option<IpAddr>,
    /// The variables from hooks, such as tokens and templates. They override all others.
    pub from_hooks: Variables,
}

/// The interface's name inside a group's network namespace.
pub const BRIDGE_INTERFACE: &str = "eth0";

/// The most that Linux takes as one argument or variable.
pub const MAX_TEXT: usize = 128 * 1024;
/// Linux's default limit on the size of all arguments and variables.
pub const MAX_TOTAL: usize = 2 << 20;
/// The most that references may add to all the texts of one task.
const MAX_EXPANSION: usize = 4 << 20;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the task's config refers to ${{{0}}}, which is not defined on this node")]
    Undefined(String),
    #[error("an argument grows past {MAX_TEXT} bytes, which is more than Linux takes")]
    LongArgument,
    #[error("the variable {0:.80} is longer than {MAX_TEXT} bytes, which is more than Linux takes")]
    LongVariable(String),
    #[error(
        "the arguments and environment come to more than {MAX_TOTAL} bytes, which is more than Linux takes"
    )]
    TooLarge,
    #[error("the task's references expand to more than the limit of {} MiB", MAX_EXPANSION >> 20)]
    Expansion,
}

pub struct Environment<'a> {
    pub variables: Variables,
    facts: &'a Variables,
    /// How many bytes references have added. Beyond the limit they are no longer replaced.
    expanded: Cell<usize>,
}

impl<'a> Environment<'a> {
    pub fn new(alloc: &Alloc, name: &TaskName, task: &Task, node: &'a Node, around: Surroundings) -> Self {
        let mut this = Self { variables: around.base, facts: &node.facts, expanded: Cell::new(0) };
        let (state, job) = (&alloc.state, &alloc.job.job);
        let own = [
            ("ALLOC_DIR", around.shared),
            ("TASK_DIR", around.local),
            ("SECRETS_DIR", around.secrets),
            ("ALLOC_ID", state.id.to_string()),
            ("SHORT_ALLOC_ID", state.id.short()),
            ("ALLOC_NAME", alloc.name()),
            ("ALLOC_INDEX", state.index.to_string()),
            ("TASK_NAME", name.to_string()),
            ("GROUP_NAME", state.group.to_string()),
            ("JOB_ID", job.key.id.to_string()),
            ("JOB_NAME", job.name.clone()),
            ("NAMESPACE", job.key.namespace.to_string()),
            ("DC", node.fact("node.datacenter")),
            ("REGION", node.fact("node.region")),
            ("CPU_LIMIT", task.resources.compute_mhz(node.mhz_a_core()).to_string()),
            ("MEMORY_LIMIT", task.resources.memory_mb.to_string()),
        ];
        let parent = alloc.job.parent.as_ref().map(|parent| ("JOB_PARENT_ID", parent.to_string()));
        let memory_max = task.resources.memory_max_mb.map(|mb| ("MEMORY_MAX_LIMIT", mb.to_string()));
        let cores = alloc.cpu_list(name).map(|list| ("CPU_CORES", list));
        for (name, value) in own.into_iter().chain(memory_max).chain(cores).chain(parent) {
            this.set_own(name, value);
        }

        this.set_ports(alloc, name, around.address);
        this.set_from_job(task);
        this.variables.extend(around.from_hooks);
        this
    }

    /// Only the variables from `meta` and `env`, to measure a task that has not been placed.
    pub(crate) fn from_job_alone(task: &Task, facts: &'a Variables) -> Self {
        let mut this = Self { variables: Variables::new(), facts, expanded: Cell::new(0) };
        this.set_from_job(task);
        this
    }

    fn set_from_job(&mut self, task: &Task) {
        for (key, value) in task.meta.merged() {
            let (key, value) = (self.expand(key), self.expand(value));
            self.set_own(&format!("META_{}", key.to_uppercase()), value.clone());
            self.set_own(&format!("META_{key}"), value);
        }
        // Expand every value before adding any, so that the result does not depend on their order.
        let job_variables: Vec<_> =
            task.env.iter().map(|(name, value)| (name.clone(), self.expand(value))).collect();
        self.variables.extend(job_variables);
    }

    /// Fails if a result of [`Environment::expand`] has kept references because of the limit.
    pub fn check_expansion(&self) -> Result<(), Error> {
        if self.expanded.get() > MAX_EXPANSION { Err(Error::Expansion) } else { Ok(()) }
    }

    /// Also fails if Linux would refuse the variables. Returns their size.
    pub fn check(&self) -> Result<usize, Error> {
        self.check_expansion()?;
        // Each has an `=` and a NUL.
        let mut sizes = self.variables.iter().map(|(name, value)| (name, name.len() + value.len() + 2));
        sizes.try_fold(0, |total, (name, size)| match total + size {
            _ if size > MAX_TEXT => Err(Error::LongVariable(name.clone())),
            total if total > MAX_TOTAL => Err(Error::TooLarge),
            total => Ok(total),
        })
    }

    fn set_ports(&mut self, alloc: &Alloc, name: &TaskName, inside: Option<IpAddr>) {
        for (request, port) in alloc.ports() {
            let owner = request.task.as_ref();
            let mapped = match owner.and_then(|owner| alloc.task(owner)).map(|task| &task.driver) {
                Some(DriverConfig::Docker(docker)) if owner == Some(name) => {
                    docker.settings.port_map.get(&port.label).copied()
                }
                _ => None,
            };
            let (address, ip, number) = (port.address, port.address.ip(), port.address.port());
            let to = mapped.or(request.to).unwrap_or(number);
            let label = match owner {
                Some(other) if other != name => format!("{other}_{}", port.label),
                _ => port.label.clone(),
            };
            let mut set = |kind: &str, value: &dyn ToString| {
                self.set_own(&format!("{kind}_{label}"), value.to_string())
            };
            ["ADDR", "HOST_ADDR"].into_iter().for_each(|kind| set(kind, &address));
            ["IP", "HOST_IP"].into_iter().for_each(|kind| set(kind, &ip));
            ["PORT", "ALLOC_PORT"].into_iter().for_each(|kind| set(kind, &to));
            set("HOST_PORT", &number);
            if let Some(inside) = inside {
                set("ALLOC_INTERFACE", &BRIDGE_INTERFACE);
                set("ALLOC_IP", &inside);
                set("ALLOC_ADDR", &SocketAddr::new(inside, to));
            }
        }
    }

    fn set_own(&mut self, name: &str, value: String) {
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "_");
        self.variables.insert(format!("NOMAD_{name}"), value);
    }

    /// Drops the variables whose names match any of the patterns.
    pub fn deny(&mut self, patterns: &[String]) {
        self.variables.retain(|name, _| !patterns.iter().any(|pattern| matches_pattern(pattern, name)));
    }

    /// Interpolates text from `env` and `meta`, where an unknown reference is left as it is.
    pub fn expand(&self, text: &str) -> String {
        self.substitute(text, false, &mut None)
    }

    /// Interpolates a driver's config. `$${` is a literal `${`. An unknown reference is left for the task's shell,
    /// unless it has one of Nomad's own prefixes.
    pub fn expand_config(&self, text: &str) -> Result<String, Error> {
        let mut error = None;
        let expanded = self.substitute(text, true, &mut error);
        self.check_expansion()?;
        if expanded.len() > MAX_TEXT.max(text.len()) {
            return Err(Error::LongArgument);
        }
        error.map_or(Ok(expanded), Err)
    }

    fn substitute(&self, mut rest: &str, escapes: bool, error: &mut Option<Error>) -> String {
        let mut output = String::new();
        while let Some((before, after)) =
            rest.split_once("${").filter(|_| self.expanded.get() <= MAX_EXPANSION)
        {
            output.push_str(before);
            // A name ends before the next reference, so no part of the text is searched twice.
            let bytes = after.as_bytes();
            let end = (0..bytes.len()).find(|&at| bytes[at] == b'}' || bytes[at..].starts_with(b"${"));
            let name = end.filter(|&at| bytes[at] == b'}').map(|at| &after[..at]);
            let reference = name.map(|name| (name, &after[name.len() + 1..]));
            rest = after;
            if escapes && before.ends_with('$') {
                output.push('{');
            } else if let Some((value, after)) =
                reference.and_then(|(name, after)| Some((self.lookup(name)?, after)))
            {
                self.expanded.set(self.expanded.get() + value.len());
                output.push_str(value);
                rest = after;
            } else {
                output.push_str("${");
                if let Some((name, _)) = reference.filter(|(name, _)| is_nomads(name)) {
                    error.get_or_insert_with(|| Error::Undefined(name.to_owned()));
                }
            }
        }
        output + rest
    }

    fn lookup(&self, reference: &str) -> Option<&String> {
        let name = reference.trim().replace("[\"", ".").replace("\"]", "");
        self.facts.get(&name).or_else(|| self.variables.get(name.strip_prefix("env.").unwrap_or(&name)))
    }
}

/// Whether a reference is to one of Nomad's names. Shell expansions such as `${NOMAD_X:-default}` are not.
fn is_nomads(name: &str) -> bool {
    ["NOMAD_", "node.", "attr.", "meta."].iter().any(|family| name.starts_with(family))
        && !name.contains([':', '%', '#', '/', '+', '?', '='])
}

/// Whether a variable of the agent's is withheld from tasks, whatever the configuration says: those
/// that steer Taskward, Nomad or systemd, and those named like a credential.
pub fn is_private(name: &str) -> bool {
    const PREFIXES: [&str; 4] = ["NOMAD_", "TASKWARD_", "LISTEN_", "WATCHDOG_"];
    const NAMES: [&str; 6] =
        ["NOTIFY_SOCKET", "INVOCATION_ID", "JOURNAL_STREAM", "CREDENTIALS_DIRECTORY", "PWD", "OLDPWD"];
    const WORDS: [&str; 6] = ["TOKEN", "SECRET", "PASSWORD", "CREDENTIAL", "API_KEY", "PRIVATE_KEY"];
    let name = name.to_ascii_uppercase();
    PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || NAMES.contains(&&*name)
        || WORDS.iter().any(|word| name.contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_in_a_config_expand_once() {
        let facts = [("attr.kernel.name".to_owned(), "linux".to_owned())].into();
        let environment = Environment {
            variables: [("A".to_owned(), "${A}!".to_owned())].into(),
            facts: &facts,
            expanded: Cell::new(0),
        };
        let cases = [
            ("${A} on ${attr.kernel.name}", "${A}! on linux"),
            ("${env[\"A\"]} ${ A }", "${A}! ${A}!"),
            ("$${A} $A $$", "${A} $A $$"),
            ("${i} ${i:-${A}} ${NOMAD_X:-1} ${", "${i} ${i:-${A}!} ${NOMAD_X:-1} ${"),
        ];
        for (text, expected) in cases {
            assert_eq!(environment.expand_config(text).as_deref(), Ok(expected));
        }
        assert_eq!(
            environment.expand_config("${NOMAD_PORT_htp}"),
            Err(Error::Undefined("NOMAD_PORT_htp".into()))
        );
        assert_eq!(environment.expand("${NOMAD_PORT_htp}"), "${NOMAD_PORT_htp}");
    }
}
