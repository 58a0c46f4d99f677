//! What Nomad's parser does to a block after decoding it: shorthands, inheritance and a few defaults.

use super::Node;
use super::eval::Evaluator;
use crate::diagnostic::{Fault, Result};
use crate::functions::Host;
use crate::schema::Rule;

const FIVE_SECONDS: i64 = 5_000_000_000;

/// A block's children have had their rules applied before it.
pub(super) fn apply(evaluator: &Evaluator, rule: Rule, node: &mut Node) -> Result<()> {
    match rule {
        Rule::None => {}
        Rule::Job => job(evaluator, node)?,
        Rule::Group => group(evaluator, node)?,
        Rule::Task => task(evaluator, node)?,
        Rule::Constraint => constraint(evaluator, node),
        Rule::Affinity => {
            operators(
                node,
                &["version", "semver", "regexp", "set_contains_any", "set_contains_all", "set_contains"],
            );
        }
        Rule::Periodic => {
            if node.get("Spec").or(node.get("Specs")).is_some() {
                node.default("SpecType", "cron");
            }
        }
        Rule::Vault => {
            node.default("Env", true);
            node.default("DisableFile", false);
            node.default("ChangeMode", "restart");
        }
        Rule::Template => {
            node.default("ChangeMode", "restart");
            node.default("Perms", "0644");
            node.default("Splay", FIVE_SECONDS);
            node.default("ErrMissingKey", false);
        }
        Rule::ChangeScript => {
            node.default("Args", Vec::<String>::new());
            node.default("Timeout", FIVE_SECONDS);
            node.default("FailOnError", false);
        }
        Rule::GroupScaling => {
            if node.get("Max").is_none() {
                return Err(Fault::new("a group's `scaling` needs `max`").help("add `max = 10`, say"));
            }
            scaling_type(node, "horizontal")?;
        }
        Rule::TaskScaling => {
            let resource = node.text("label").to_lowercase();
            if resource != "cpu" && resource != "mem" {
                return Err(
                    Fault::new("a task can scale only \"cpu\" or \"mem\"").help("write `scaling \"cpu\" {`")
                );
            }
            node.take("label");
            scaling_type(node, &format!("vertical_{resource}"))?;
        }
    }
    Ok(())
}

fn job(evaluator: &Evaluator, job: &mut Node) -> Result<()> {
    if let Some(label) = job.take("label") {
        for key in ["ID", "Name"] {
            if job.get(key).is_none() {
                job.set(key, label.clone());
            }
        }
    }
    // A task outside any group gets a group of its own name, ahead of the others.
    let groups = job.take_items("TaskGroups");
    for task in job.take_items("task") {
        let mut group = Node::object(task.span);
        group.default("Name", task.text("Name"));
        group.push("Tasks", task);
        job.push("TaskGroups", group);
    }
    job.extend("TaskGroups", groups);

    let (vault, secrets) = (job.take("vault"), job.take_items("secret"));
    for task in job.items_mut("TaskGroups").iter_mut().flat_map(|group| group.items_mut("Tasks")) {
        inherit(evaluator, task, vault.as_ref(), &secrets)?;
    }
    Ok(())
}

fn group(evaluator: &Evaluator, group: &mut Node) -> Result<()> {
    split_ports(evaluator, group);
    let (vault, secrets) = (group.take("vault"), group.take_items("secret"));
    for task in group.items_mut("Tasks") {
        let own = match task.get("Secrets") {
            Some(own) if !secrets.is_empty() => {
                let warning = Fault::new("Nomad gives this task its own secrets twice, and not the group's");
                evaluator.warn(
                    warning.at(own.span).help("move the group's `secret` blocks to the job or the task"),
                );
                Some(task.items_mut("Secrets").to_vec())
            }
            _ => None,
        };
        inherit(evaluator, task, vault.as_ref(), own.as_ref().unwrap_or(&secrets))?;
    }
    Ok(())
}

fn inherit(evaluator: &Evaluator, task: &mut Node, vault: Option<&Node>, secrets: &[Node]) -> Result<()> {
    evaluator.charge(secrets.iter().chain(vault).map(Node::weight).sum())?;
    if let (None, Some(vault)) = (task.get("Vault"), vault) {
        task.set("Vault", vault.clone());
    }
    task.extend("Secrets", secrets.iter().cloned());
    Ok(())
}

fn task(evaluator: &Evaluator, task: &mut Node) -> Result<()> {
    if let Some(resources) = task.get_mut("Resources") {
        split_ports(evaluator, resources);
    }
    let is_default = |identity: &Node| matches!(identity.text("Name"), "" | "default");
    if let Some(index) = task.items_mut("Identities").iter().position(is_default) {
        let mut others = task.take_items("Identities");
        task.set("Identity", others.remove(index));
        task.set("Identities", Node::list(task.span, others));
    }
    // There are two types, so any repeat shows among the first three.
    let policies = task.items_mut("ScalingPolicies");
    for (index, policy) in policies.iter().enumerate().take(3) {
        if policies[..index].iter().any(|earlier| earlier.text("Type") == policy.text("Type")) {
            return Err(Fault::new("this `scaling` block is given twice")
                .at(policy.span)
                .help("merge the two"));
        }
    }
    Ok(())
}

/// Every `port` block is decoded as dynamic. Those with a `static` number are the reserved ones.
fn split_ports(evaluator: &Evaluator, owner: &mut Node) {
    for network in
        owner.items_mut("Networks").iter_mut().filter(|network| network.get("DynamicPorts").is_some())
    {
        if let Some(replaced) = network.take("ReservedPorts") {
            let warning =
                Fault::new("ignored: Nomad drops `reserved_ports` from a network that has a `port`");
            evaluator.warn(warning.at(replaced.span).help("write it as a `port` block with `static`"));
        }
        for port in network.take_items("DynamicPorts") {
            let is_static = port.get("Value").and_then(|number| number.value().as_i64()) > Some(0);
            network.push(if is_static { "ReservedPorts" } else { "DynamicPorts" }, port);
        }
    }
}

fn constraint(evaluator: &Evaluator, node: &mut Node) {
    operators(node, &["version", "semver", "regexp", "set_contains"]);
    if let Some(distinct) = node.take("distinct_hosts") {
        node.set("Operand", Node::leaf(distinct.span, "distinct_hosts"));
        node.set("RTarget", Node::leaf(distinct.span, distinct.value().to_string()));
    }
    shorthand(node, "distinct_property", "LTarget");
    for name in ["set_contains_all", "set_contains_any", "is_set", "is_not_set"] {
        if let Some(dropped) = node.take(name) {
            let warning =
                Fault::new(format!("ignored: Nomad accepts `{name}` in a constraint, and drops it"));
            evaluator.warn(warning.at(dropped.span).help(format!("write `operator = \"{name}\"`")));
        }
    }
}

/// `regexp = "x"` stands for `operator = "regexp"` and `value = "x"`. Of several, the last here wins.
fn operators(node: &mut Node, names: &[&str]) {
    for name in names {
        shorthand(node, name, "RTarget");
    }
    if node.text("Operand").is_empty() {
        node.set("Operand", Node::leaf(node.span, "="));
    }
}

fn shorthand(node: &mut Node, name: &str, target: &str) {
    if let Some(operand) = node.take(name).filter(|operand| operand.value() != "") {
        node.set("Operand", Node::leaf(operand.span, name));
        node.set(target, operand);
    }
}

fn scaling_type(policy: &mut Node, expected: &str) -> Result<()> {
    let (written, span) = (policy.text("Type"), policy.locate(&["Type".to_owned()]));
    if !written.is_empty() && written != expected {
        let fault = Fault::new(format!("the type of this scaling policy must be \"{expected}\""));
        return Err(fault.at(span).help("leave `type` out"));
    }
    policy.set("Type", Node::leaf(span, expected));
    Ok(())
}
