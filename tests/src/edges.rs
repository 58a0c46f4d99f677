//! Jobs at the edges of the limits. The limits are written out here, so that a change to one fails the tests.

use fastrand::Rng;
use serde_json::{Value, json};

/// One way in which a job can be large.
pub struct Edge {
    /// A part of the refusal.
    pub name: &'static str,
    pub limit: usize,
    /// Makes the job so large in this way. Only the last two edges count what the others have added.
    pub grow: fn(&mut Value, usize),
}

fn list(count: usize, item: impl Fn(usize) -> Value) -> Value {
    (0..count).map(item).collect()
}

fn task(index: usize) -> Value {
    json!({"Name": format!("t{index}"), "Driver": "raw_exec", "Config": {"command": "true"}})
}

/// Adds a group of one task, and returns it. Its count is 0, so nothing of it runs.
fn group(job: &mut Value) -> &mut Value {
    let groups = job["TaskGroups"].as_array_mut().expect("groups");
    groups.push(json!({"Name": format!("g{}", groups.len()), "Count": 0, "Tasks": [task(0)]}));
    groups.last_mut().expect("a group")
}

fn set(job: &mut Value, key: &str, value: Value) {
    group(job)["Tasks"][0][key] = value;
}

fn constraint(operand: &str, value: String) -> Value {
    json!({"LTarget": "${attr.kernel.name}", "Operand": operand, "RTarget": value})
}

pub const EDGES: &[Edge] = &[
    Edge { name: "tasks in a group", limit: 1000, grow: |job, n| group(job)["Tasks"] = list(n, task) },
    Edge {
        name: "ports in a group",
        limit: 4096,
        grow: |job, n| {
            let ports = list(n, |index| json!({"Label": format!("p{index}")}));
            group(job)["Networks"] = json!([{"DynamicPorts": ports}]);
        },
    },
    Edge {
        name: "services and checks in a group",
        limit: 2000,
        grow: |job, n| group(job)["Services"] = list(n, |index| json!({"Name": format!("s{index}")})),
    },
    Edge {
        name: "templates in a task",
        limit: 500,
        grow: |job, n| {
            set(job, "Templates", list(n, |at| json!({"EmbeddedTmpl": "x", "DestPath": format!("f{at}")})))
        },
    },
    Edge {
        name: "artifacts in a task",
        limit: 500,
        grow: |job, n| set(job, "Artifacts", list(n, |_| json!({"GetterSource": "http://127.0.0.1/a"}))),
    },
    Edge {
        name: "items in a list",
        limit: 10_000,
        grow: |job, n| set(job, "Config", json!({"command": "true", "args": list(n, |_| "a".into())})),
    },
    Edge { name: "bytes in a name", limit: 1024, grow: |job, n| group(job)["Name"] = "n".repeat(n).into() },
    Edge {
        name: "constraints in one block",
        limit: 100,
        grow: |job, n| job["Constraints"] = list(n, |index| constraint("!=", index.to_string())),
    },
    Edge {
        name: "regexp constraints in a job",
        limit: 50,
        grow: |job, n| {
            set(job, "Constraints", list(n, |index| constraint("regexp", format!("l.{{1,99}}|{index}"))))
        },
    },
    Edge {
        name: "bytes in a constraint's value",
        limit: 4096,
        grow: |job, n| {
            set(job, "Constraints", json!([constraint("set_contains_any", "a,".repeat(n)[..n].into())]))
        },
    },
    Edge {
        name: "cron expressions in a job",
        limit: 32,
        grow: |job, n| {
            let crons = list(n, |index| ["0 0 1 1 * 4999", "0 0 30 2 *"][index % 2].into());
            job["Periodic"] = json!({"Specs": crons, "TimeZone": "Europe/Paris"});
        },
    },
    // The name, the `=` and the NUL count too.
    Edge {
        name: "longer than 131072 bytes",
        limit: 128 * 1024 - 6,
        grow: |job, n| set(job, "Env", json!({"PATH": "${".repeat(n)[..n - 1].to_owned() + "}"})),
    },
    Edge {
        name: "references expand to more than the limit of 4 MiB",
        limit: 4096,
        grow: |job, n| {
            let task = &mut group(job)["Tasks"][0];
            task["Meta"] = json!({"K": "m".repeat(1024)});
            task["Services"] = json!([{"Name": "s", "Tags": list(n, |_| "${NOMAD_META_K}".into())}]);
        },
    },
    Edge {
        name: "one allocation come to more than the limit of 16 MiB",
        limit: 167,
        grow: |job, n| {
            let group = group(job);
            (group["Meta"], group["Tasks"]) = (json!({"K": "m".repeat(100_000)}), list(n, task));
        },
    },
    // A constraint that no node meets keeps these from running.
    Edge {
        name: "tasks in a job",
        limit: 10_000,
        grow: |job, n| {
            let group = group(job);
            (group["Count"], group["Constraints"]) = (n.into(), json!([constraint("=", "none".into())]));
        },
    },
    Edge {
        name: "groups in a job",
        limit: 1000,
        grow: |job, n| {
            while job["TaskGroups"].as_array().expect("groups").len() < n {
                group(job);
            }
        },
    },
];

pub fn plain(id: &str) -> Value {
    let mut job = json!({"ID": id, "Type": "batch", "TaskGroups": []});
    group(&mut job);
    job
}

/// A job that is at or just past up to three limits, and the names of those that it is past.
pub fn random(id: &str, rng: &mut Rng) -> (Value, Vec<&'static str>) {
    let (mut job, mut past, mut chosen) = (plain(id), Vec::new(), rng.choose_multiple(0..EDGES.len(), 3));
    chosen.sort_unstable();
    for edge in chosen.into_iter().map(|index| &EDGES[index]) {
        let size = [edge.limit - 1, edge.limit, edge.limit, edge.limit, edge.limit + 1][rng.usize(..5)];
        (edge.grow)(&mut job, size);
        past.extend((size > edge.limit).then_some(edge.name));
    }
    (job, past)
}
