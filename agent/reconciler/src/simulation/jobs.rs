//! Random jobs.

use fastrand::Rng;
use serde_json::{Value, json};
use taskward_model::job::{Group, Job, Severity, Task};

use super::driver;

pub const STATIC_PORT: u16 = 80;

/// A prestart task that never ends: a wait on the outside world.
pub fn is_endless(task: &Task) -> bool {
    task.env.contains_key("ENDLESS")
}

pub fn read(source: &Value) -> Job {
    let (job, findings) = Job::read(source);
    assert!(findings.iter().all(|finding| finding.severity == Severity::Warning), "{findings:?}");
    job
}

pub fn group(job: &Job) -> &Group {
    &job.groups[0]
}

fn seconds(random: &mut Rng, choices: &[u64]) -> u64 {
    choices[random.usize(..choices.len())] * 1_000_000_000
}

/// Even numbers are services, and odd ones batch jobs.
pub fn generate(number: usize, random: &mut Rng) -> Value {
    let is_service = number.is_multiple_of(2);
    let mut tasks = vec![task("main", Value::Null, random)];
    for (name, lifecycle) in [
        ("peer", Value::Null),
        ("init", json!({"Hook": "prestart"})),
        ("proxy", json!({"Hook": "prestart", "Sidecar": true})),
        ("warm", json!({"Hook": "poststart"})),
        ("watch", json!({"Hook": "poststart", "Sidecar": true})),
        ("tidy", json!({"Hook": "poststop"})),
    ] {
        if random.u8(..4) == 0 {
            let mut task = task(name, lifecycle, random);
            if name == "init" && random.u8(..8) == 0 {
                task["Env"] = json!({"ENDLESS": "1"});
            }
            tasks.push(task);
        }
    }
    tasks[0]["Leader"] = (random.u8(..3) == 0).into();

    let networks = match random.u8(..6) {
        0 => json!([{"ReservedPorts": [{"Label": "web", "Value": STATIC_PORT}]}]),
        1 | 2 => json!([{"DynamicPorts": [{"Label": "web"}]}]),
        _ => Value::Null,
    };
    let update = json!({
        "MaxParallel": random.u8(..3),
        "MinHealthyTime": seconds(random, &[1, 10]),
        "HealthyDeadline": seconds(random, &[30]),
        "ProgressDeadline": seconds(random, &[0, 90]),
    });
    // Limited, so that a job which can never run comes to rest too.
    let reschedule = json!({
        "Attempts": random.u8(..3),
        "Unlimited": false,
        "Interval": seconds(random, &[86_400]),
        "Delay": seconds(random, &[1, 20]),
        "DelayFunction": "constant",
    });
    json!({
        "ID": format!("job{number}"),
        "Type": if is_service { "service" } else { "batch" },
        "TaskGroups": [{
            "Name": "group",
            "Count": random.u8(1..=2),
            "Networks": networks,
            "Update": is_service.then_some(update),
            "ReschedulePolicy": reschedule,
            "ShutdownDelay": seconds(random, &[0, 0, 3]),
            "Tasks": tasks,
        }],
    })
}

fn task(name: &str, lifecycle: Value, random: &mut Rng) -> Value {
    let attempts = random.u8(..4);
    json!({
        "Name": name,
        "Driver": if random.u8(..3) == 0 { driver::NAME } else { "raw_exec" },
        "Config": {"command": "work"},
        "Lifecycle": lifecycle,
        "KillTimeout": seconds(random, &[1, 5, 600]),
        "ShutdownDelay": seconds(random, &[0, 0, 2]),
        "RestartPolicy": {
            "Attempts": attempts,
            "Interval": seconds(random, &[30, 300]),
            "Delay": seconds(random, &[0, 1, 8]),
            "Mode": if attempts > 0 && random.bool() { "delay" } else { "fail" },
        },
    })
}

/// A new version that needs no new process.
pub fn rescaled(source: &Value, random: &mut Rng) -> Value {
    let mut source = source.clone();
    source["TaskGroups"][0]["Count"] = random.u32(0..=3).into();
    source
}
