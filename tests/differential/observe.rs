//! Describes what an allocation did, in words that are the same on every machine and in every run.

use std::path::Path;

use serde_json::Value;
use taskward_tests::{names, read};

use crate::world::World;

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

fn word(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Quotes each line, so that spaces and line ends show. An empty text is left out.
pub fn text(title: &str, text: &str) -> String {
    let lines: Vec<_> = text.split_inclusive('\n').map(|line| Value::from(line).to_string()).collect();
    match &lines[..] {
        [] => String::new(),
        [line] => format!("{title}: {line}\n"),
        _ => format!("{title}:\n  {}\n", lines.join("\n  ")),
    }
}

/// The status, and each task's end, output and files.
pub fn tasks(world: &World<'_>, alloc: &Value) -> String {
    let directory = world.cluster.data_dir().join("alloc").join(word(&alloc["ID"]));
    let mut answer = format!("{}\n", word(&alloc["ClientStatus"]));
    for (name, task) in entries(&alloc["TaskStates"]) {
        let latest = task["Events"]
            .as_array()
            .and_then(|all| all.rsplit(|event| event["Type"] == "Restarting").next());
        let last = |kind: &str| latest.into_iter().flatten().rfind(|event| event["Type"] == kind);
        // Whether Nomad's client records the exit of a task that it stops differs from run to run.
        let end = match (last("Started"), last("Killing"), last("Terminated")) {
            (None, ..) => "never started".into(),
            (_, None, Some(event)) => format!("exit {}", event["ExitCode"]),
            _ => "stopped".into(),
        };
        let restarts =
            if task["Restarts"] == 0 { String::new() } else { format!(", {} restarts", task["Restarts"]) };
        answer +=
            &format!("{name}: {end}{restarts}{}\n", if task["Failed"] == true { ", failed" } else { "" });
        for stream in ["stdout", "stderr"] {
            answer += &text(
                &format!("{name} {stream}"),
                &read(directory.join(format!("alloc/logs/{name}.{stream}.0"))),
            );
        }
        if last("Started").is_some() {
            answer += &files(&directory, &format!("{name}/local"));
        }
    }
    // Every field that these servers send must be one that Taskward knows.
    answer.extend(events(alloc).lines().filter(|event| event.contains("does not know these fields")));
    answer + &files(&directory, "alloc/data")
}

fn files(root: &Path, relative: &str) -> String {
    let path = root.join(relative);
    match path.symlink_metadata() {
        Ok(_) if relative.ends_with("/.git") => format!("{relative}\n"),
        Ok(found) if found.is_dir() => {
            names(&path).iter().map(|name| files(root, &format!("{relative}/{name}"))).collect()
        }
        Ok(found) if found.is_file() => match std::fs::read_to_string(&path) {
            Ok(contents) if !contents.is_empty() => text(relative, &contents),
            Ok(_) => format!("{relative}: empty\n"),
            Err(_) => format!("{relative}: not text\n"),
        },
        Ok(_) => format!("{relative} -> {:?}\n", path.read_link().unwrap_or_default()),
        Err(_) => String::new(),
    }
}

pub fn events(alloc: &Value) -> String {
    let all = entries(&alloc["TaskStates"]).flat_map(|(_, task)| items(&task["Events"]));
    all.map(|event| {
        format!(
            "\n  {}: {} {}",
            word(&event["Type"]),
            word(&event["DisplayMessage"]),
            word(&event["DriverError"])
        )
    })
    .collect()
}

/// The allocation's registrations and checks, in Consul and in Nomad.
fn registered(world: &World<'_>, alloc: &Value) -> [Vec<Value>; 4] {
    let id = word(&alloc["ID"]);
    let own = |path, field: &str| {
        let all = world.consul.get(path);
        entries(&all)
            .map(|(_, entry)| entry.clone())
            .filter(|entry| word(&entry[field]).contains(id))
            .collect()
    };
    let services = world.cluster.api("GET", &format!("/v1/allocation/{id}/services"));
    let checks = world.cluster.api("GET", &format!("/v1/client/allocation/{id}/checks"));
    [
        own("agent/services", "ID"),
        own("agent/checks", "ServiceID"),
        items(&services).cloned().collect(),
        entries(&checks).map(|(_, check)| check.clone()).collect(),
    ]
}

/// Whether every task has started, every service is registered and every check has run.
pub fn is_settled(world: &World<'_>, alloc: &Value) -> bool {
    let Some(group) = items(&alloc["Job"]["TaskGroups"]).find(|group| group["Name"] == alloc["TaskGroup"])
    else {
        return false;
    };
    let has_started = |task: &Value| {
        task["Lifecycle"]["Hook"] == "poststop"
            || alloc["TaskStates"][word(&task["Name"])]["State"] != "pending"
    };
    let declared: Vec<_> =
        items(&group["Tasks"]).chain([group]).flat_map(|it| items(&it["Services"])).collect();
    let [consul_services, consul_checks, services, checks] = registered(world, alloc);
    let results = consul_checks
        .iter()
        .filter(|check| check["Output"] != "")
        .chain(checks.iter().filter(|check| check["Status"] != "pending"));
    items(&group["Tasks"]).all(has_started)
        && consul_services.len() + services.len() >= declared.len()
        && results.count() >= declared.iter().flat_map(|service| items(&service["Checks"])).count()
}

pub fn services(world: &World<'_>, alloc: &Value) -> String {
    let kinds: [(&str, &[&str]); 4] = [
        (
            "Consul service",
            &[
                "ID",
                "Service",
                "Address",
                "Port",
                "Tags",
                "Meta",
                "TaggedAddresses",
                "Weights",
                "EnableTagOverride",
            ],
        ),
        ("Consul check", &["ServiceName", "Name", "Type", "Status", "Notes", "Output"]),
        ("Nomad service", &["ID", "ServiceName", "Address", "Port", "Tags", "Namespace", "Datacenter"]),
        ("Nomad check", &["Service", "Check", "Group", "Task", "Mode", "Status", "StatusCode"]),
    ];
    let mut lines = Vec::new();
    for ((kind, fields), found) in kinds.into_iter().zip(registered(world, alloc)) {
        for mut entry in found {
            // This mark is on each of Taskward's services in Consul, as the page of differences says.
            entry["Meta"].as_object_mut().map(|meta| meta.remove("taskward"));
            let set = fields.iter().filter(|field| {
                !["null", "\"\"", "[]", "{}", "false"].contains(&&*entry[**field].to_string())
            });
            lines.push(format!(
                "{kind}:{}\n",
                set.map(|field| format!(" {field}={}", entry[*field])).collect::<String>()
            ));
        }
    }
    lines.sort();
    lines.concat()
}

pub fn without_ids(world: &World<'_>, alloc: &Value, answer: &str) -> String {
    let (id, root) = (word(&alloc["ID"]), world.cluster.path("").to_string_lossy().into_owned());
    let names = [
        (id, "<alloc>"),
        (&id[..8], "<short alloc>"),
        (word(&alloc["NodeID"]), "<node>"),
        (&root, "<root>/"),
    ];
    let answer = names.iter().fold(answer.to_owned(), |answer, (from, to)| answer.replace(from, to));
    let networks = items(&alloc["AllocatedResources"]["Shared"]["Networks"]);
    let dynamic = networks.flat_map(|network| items(&network["DynamicPorts"]));
    dynamic.fold(answer, |answer, port| {
        answer.replace(&port["Value"].to_string(), &format!("<port {}>", word(&port["Label"])))
    })
}
