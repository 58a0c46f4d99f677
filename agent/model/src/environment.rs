//! A task's environment, and `${...}` in its job.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use crate::ids::TaskName;
use crate::job::{Meta, Task, matches_pattern};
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
    pub secrets_dir: String,
    /// The initial variables, such as the agent's and the user's `HOME`. The job can override them.
    pub base: Variables,
    /// The group's address on the bridge.
    pub address: Option<IpAddr>,
    /// The variables from hooks, such as tokens and templates. They override all others.
    pub from_hooks: Variables,
    /// The values of `secret` blocks. References can use them, and they are not variables.
    pub secrets: Variables,
}

/// The name of the task API's socket, among a task's secrets.
pub const API_SOCKET: &str = "api.sock";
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
    secrets: Variables,
    /// How many bytes references have added. Beyond the limit they are no longer replaced.
    expanded: Cell<usize>,
}

impl<'a> Environment<'a> {
    pub fn new(alloc: &Alloc, name: &TaskName, task: &Task, node: &'a Node, around: Surroundings) -> Self {
        let mut this = Self { variables: around.base, secrets: around.secrets, ..Self::empty(&node.facts) };
        this.set_from_alloc(alloc, node);
        if task.identities.iter().any(|identity| identity.in_env) {
            this.set_own("UNIX_ADDR", format!("unix://{}/{API_SOCKET}", around.secrets_dir));
        }
        let own = [
            ("ALLOC_DIR", around.shared),
            ("TASK_DIR", around.local),
            ("SECRETS_DIR", around.secrets_dir),
            ("TASK_NAME", name.to_string()),
            ("CPU_LIMIT", task.resources.compute_mhz(node.mhz_a_core()).to_string()),
            ("MEMORY_LIMIT", task.resources.memory_mb.to_string()),
        ];
        let memory_max = task.resources.memory_max_mb.map(|mb| ("MEMORY_MAX_LIMIT", mb.to_string()));
        let cores = alloc.cpu_list(name).map(|list| ("CPU_CORES", list));
        own.into_iter().chain(memory_max).chain(cores).for_each(|(name, value)| this.set_own(name, value));
        this.set_ports(alloc, Some(name), around.address);
        this.set_meta(&task.meta);
        // `env` may use a token, but not what a template sets, and a hook's variables override its own.
        let tokens = around
            .from_hooks
            .iter()
            .filter(|(name, _)| ["VAULT_", "NOMAD_TOKEN"].iter().any(|it| name.starts_with(it)));
        this.variables.extend(tokens.map(|(name, value)| (name.clone(), value.clone())));
        this.set_from_env(&task.env);
        this.variables.extend(around.from_hooks);
        this
    }

    /// What a group's own services see, which is nothing of any task's.
    pub fn of_group(alloc: &Alloc, node: &'a Node, address: Option<IpAddr>) -> Self {
        let mut this = Self::empty(&node.facts);
        this.set_from_alloc(alloc, node);
        this.set_ports(alloc, None, address);
        alloc.group().into_iter().for_each(|group| this.set_meta(&group.meta));
        this
    }

    /// Only the variables from `meta` and `env`, to measure a task that has not been placed.
    pub(crate) fn from_job_alone(task: &Task, facts: &'a Variables) -> Self {
        let mut this = Self::empty(facts);
        this.set_meta(&task.meta);
        this.set_from_env(&task.env);
        this
    }

    fn empty(facts: &'a Variables) -> Self {
        Self { variables: Variables::new(), facts, secrets: Variables::new(), expanded: Cell::new(0) }
    }

    fn set_from_alloc(&mut self, alloc: &Alloc, node: &Node) {
        let (state, job) = (&alloc.state, &alloc.job.job);
        let own = [
            ("ALLOC_ID", state.id.to_string()),
            ("SHORT_ALLOC_ID", state.id.short()),
            ("ALLOC_NAME", alloc.name()),
            ("ALLOC_INDEX", state.index.to_string()),
            ("GROUP_NAME", state.group.to_string()),
            ("JOB_ID", job.key.id.to_string()),
            ("JOB_NAME", job.name.clone()),
            ("NAMESPACE", job.key.namespace.to_string()),
            ("DC", node.fact("node.datacenter")),
            ("REGION", node.fact("node.region")),
        ];
        let parent = alloc.job.parent.as_ref().map(|parent| ("JOB_PARENT_ID", parent.to_string()));
        own.into_iter().chain(parent).for_each(|(name, value)| self.set_own(name, value));
    }

    fn set_meta(&mut self, meta: &Meta) {
        let meta: Variables =
            meta.merged().into_iter().map(|(key, value)| (self.expand(key), value.clone())).collect();
        for key in in_order(&meta, "NOMAD_META_") {
            let value = self.expand(&meta[key]);
            self.set_own(&format!("META_{}", key.to_uppercase()), value.clone());
            self.set_own(&format!("META_{key}"), value);
        }
    }

    fn set_from_env(&mut self, env: &Variables) {
        for name in in_order(env, "") {
            self.variables.insert(name.clone(), self.expand(&env[name]));
        }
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

    fn set_ports(&mut self, alloc: &Alloc, name: Option<&TaskName>, inside: Option<IpAddr>) {
        for (request, port) in alloc.ports() {
            let (owner, address) = (request.task.as_ref(), port.address);
            let is_others = owner.is_some() && owner != name;
            let mapped = owner
                .filter(|_| !is_others)
                .and_then(|owner| alloc.task(owner)?.driver.mapped_port(&port.label));
            let to = mapped.or(request.to).unwrap_or(address.port());
            let label = owner
                .filter(|_| is_others)
                .map_or_else(|| port.label.clone(), |other| format!("{other}_{}", port.label));
            let mut set = |kind: &str, value: &dyn ToString| {
                self.set_own(&format!("{kind}_{label}"), value.to_string())
            };
            set("ADDR", &address);
            set("IP", &address.ip());
            set("PORT", &to);
            if is_others {
                continue;
            }
            set("HOST_PORT", &address.port());
            if owner.is_some() {
                set(if address.is_ipv4() { "IPv4" } else { "IPv6" }, &address.ip());
                continue;
            }
            set("HOST_ADDR", &address);
            set("HOST_IP", &address.ip());
            set("ALLOC_PORT", &to);
            if let Some(inside) = inside {
                set("ALLOC_INTERFACE", &BRIDGE_INTERFACE);
                set("ALLOC_IP", &inside);
                set("ALLOC_ADDR", &SocketAddr::new(inside, to));
            }
        }
    }

    fn set_own(&mut self, name: &str, value: String) {
        self.variables.insert(exported(&format!("NOMAD_{name}")), value);
    }

    /// Drops the variables whose names match any of the patterns.
    pub fn deny(&mut self, patterns: &[String]) {
        self.variables.retain(|name, _| !patterns.iter().any(|pattern| matches_pattern(pattern, name)));
    }

    /// Interpolates text from `env` and `meta`, where an unknown reference is left as it is.
    pub fn expand(&self, text: &str) -> String {
        self.substitute(text, false, &mut None)
    }

    /// Interpolates a driver's config, which may also hold expressions. `$${` and `%%{` are a literal `${` and `%{`. An
    /// unknown reference is left for the task's shell, unless it has one of Nomad's own prefixes.
    pub fn expand_config(&self, text: &str) -> Result<String, Error> {
        let mut error = None;
        let expanded = self.substitute(&text.replace("%%{", "%{"), true, &mut error);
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
            } else if let Some((value, after)) = reference.and_then(|(name, after)| {
                Some((self.lookup(name).or_else(|| escapes.then(|| self.evaluate(name))?)?, after))
            }) {
                output.push_str(&value);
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

    /// What is found counts against the limit on expansion.
    fn lookup(&self, name: &str) -> Option<String> {
        let found = self
            .facts
            .get(name)
            .or_else(|| self.secrets.get(name))
            .or_else(|| self.variables.get(&exported(name)));
        let found = found.or_else(|| self.variables.get(name))?;
        self.expanded.set(self.expanded.get() + found.len());
        Some(found.clone())
    }

    fn evaluate(&self, expression: &str) -> Option<String> {
        taskward_jobspec::evaluate_at_start(expression, &mut |name| {
            self.check_expansion().ok()?;
            let alias = name.strip_prefix("env.").or(name.strip_prefix("node."));
            self.lookup(name).or_else(|| self.lookup(alias?))
        })
    }
}

/// The names, each after those that its value refers to with this prefix. So its own name, and one in a circle, mean
/// what they did before.
fn in_order<'a>(values: &'a Variables, prefix: &str) -> Vec<&'a String> {
    let siblings = |name: &String| {
        let references = values[name].split("${").skip(1).filter_map(|rest| rest.split_once('}'));
        references
            .filter_map(|(name, _)| values.get_key_value(name.strip_prefix(prefix)?))
            .map(|(name, _)| (name, false))
    };
    let (mut order, mut is_seen) = (Vec::new(), BTreeSet::new());
    let mut stack: Vec<_> = values.keys().rev().map(|name| (name, false)).collect();
    while let Some((name, are_siblings_listed)) = stack.pop() {
        if are_siblings_listed {
            order.push(name);
        } else if is_seen.insert(name) {
            stack.push((name, true));
            stack.extend(siblings(name));
        }
    }
    order
}

/// The name that a variable has in the environment. Nomad replaces unusual characters in these families only.
fn exported(name: &str) -> String {
    let family = name.strip_prefix("NOMAD_").unwrap_or_default();
    match ["ADDR_", "IP_", "PORT_", "HOST_PORT_", "META_"].iter().any(|start| family.starts_with(start)) {
        true => name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "_"),
        false => name.into(),
    }
}

/// Whether a reference is to one of Nomad's names. Shell expansions such as `${NOMAD_X:-default}` are not.
fn is_nomads(name: &str) -> bool {
    ["NOMAD_", "node.", "attr.", "meta.", "secret."].iter().any(|family| name.starts_with(family))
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
            ..Environment::empty(&facts)
        };
        let cases = [
            ("${A} on ${attr.kernel.name}", "${A}! on linux"),
            ("${env[\"A\"]} ${ A }", "${A}! ${A}!"),
            ("$${A} $A $$ %%{a}", "${A} $A $$ %{a}"),
            (
                "${upper(node.attr.kernel.name)} ${strlen(A) + 1} ${1} ${A%.x} ${file(A)}",
                "LINUX 6 ${1} ${A%.x} ${file(A)}",
            ),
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

    #[test]
    fn a_variable_sees_its_siblings_whatever_their_order() {
        let pairs =
            |all: &[(&str, &str)]| all.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let facts = Variables::new();
        let mut environment =
            Environment { variables: pairs(&[("PATH", "/bin")]), ..Environment::empty(&facts) };
        let env =
            [("A", "${Z}!"), ("Z", "${PATH}"), ("PATH", "/opt:${PATH}"), ("X", "${Y}"), ("Y", "<${X}>")];
        environment.set_from_env(&pairs(&env));
        let expected = [
            ("A", "/opt:/bin!"),
            ("Z", "/opt:/bin"),
            ("PATH", "/opt:/bin"),
            ("X", "<${X}>"),
            ("Y", "<${X}>"),
        ];
        assert_eq!(environment.variables, pairs(&expected));
    }
}
