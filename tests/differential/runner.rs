//! Takes cases from submission to their end, several at a time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use taskward_tests::{Running, scaled_timeout, wait_for_within};

use crate::cases::{Answers, Case};
use crate::observe;
use crate::world::{Client, World};

const AT_ONCE: usize = 12;
/// A case that takes longer has that as its answer.
const TIME_LIMIT: Duration = Duration::from_secs(40);
/// Nomad's client reports a task as dead before its last output is in the file, and nothing says when it is.
const NOMADS_FLUSH: Duration = Duration::from_secs(1);

enum Stage {
    Starting,
    Scripted(Running),
    Ending,
    Ended(Instant),
}

struct Run<'a> {
    case: &'a Case,
    is_batch: bool,
    began: Instant,
    stage: Stage,
    answer: String,
}

pub fn run(world: &World<'_>, cases: &[Case]) -> Answers {
    let (mut waiting, mut runs, mut answers) = (VecDeque::from_iter(cases), Vec::new(), Answers::new());
    wait_for_within(TIME_LIMIT * cases.len() as u32, "the cases to end", || {
        while runs.len() < AT_ONCE
            && let Some(case) = waiting.pop_front()
        {
            match submit(world, case) {
                Ok(is_batch) => runs.push(Run {
                    case,
                    is_batch,
                    began: Instant::now(),
                    stage: Stage::Starting,
                    answer: String::new(),
                }),
                Err(refusal) => {
                    _ = answers
                        .insert(case.name.clone(), format!("refused by the servers: {}\n", refusal.trim()))
                }
            }
        }
        runs.retain_mut(|run| {
            let Some(answer) = run.advance(world) else { return true };
            world.cluster.api("DELETE", &format!("/v1/job/{}", run.case.job_id()));
            answers.insert(run.case.name.clone(), answer);
            false
        });
        (runs.is_empty() && waiting.is_empty()).then_some(())
    });
    answers
}

/// Returns whether the job ends by itself.
fn submit(world: &World<'_>, case: &Case) -> Result<bool, String> {
    let (cluster, id) = (world.cluster, case.job_id());
    let mut job = if case.is_file {
        let mut command = cluster.program();
        command.args(["job", "run", "-output"]).arg(&case.file).current_dir(case.file.with_file_name(""));
        let outcome = cluster.spawn(&mut command).finish();
        serde_json::from_str::<Value>(&outcome.stdout).map_err(|_| outcome.stderr)?["Job"].take()
    } else {
        cluster.post("/v1/jobs/parse", &json!({"JobHCL": case.job}))?
    };
    (job["ID"], job["Name"]) = (json!(id), json!(id));
    // Without a constraint of its own on Consul's version, a group gets one that the tested Consul does not meet.
    let constrain = |owner: &mut Value| {
        let own = json!({"LTarget": "${attr.consul.version}", "Operand": "is_set"});
        owner["Constraints"] =
            owner["Constraints"].as_array().into_iter().flatten().cloned().chain([own]).collect();
    };
    for group in job["TaskGroups"].as_array_mut().into_iter().flatten() {
        constrain(group);
        group["Tasks"].as_array_mut().into_iter().flatten().for_each(constrain);
    }
    cluster.post("/v1/jobs", &json!({"Job": job}))?;
    Ok(job["Type"].as_str().is_some_and(|kind| kind.ends_with("batch")))
}

impl Run<'_> {
    /// Returns the answer once there is one. Only the job's first allocation counts.
    fn advance(&mut self, world: &World<'_>) -> Option<String> {
        let (cluster, id) = (world.cluster, self.case.job_id());
        let is_late = self.began.elapsed() > scaled_timeout(TIME_LIMIT);
        let stubs = cluster.api("GET", &format!("/v1/job/{id}/allocations"));
        let first =
            stubs.as_array()?.iter().min_by_key(|stub| (stub["CreateIndex"].as_u64(), stub["Name"].as_str()));
        let Some(stub) = first else { return is_late.then(|| "not placed\n".into()) };
        let whole =
            || cluster.api("GET", &format!("/v1/allocation/{}", stub["ID"].as_str().unwrap_or_default()));
        let states: Vec<_> =
            stub["TaskStates"].as_object().into_iter().flatten().map(|(_, task)| &task["State"]).collect();
        let has_ended = states.iter().all(|&state| state == "dead")
            && matches!(stub["ClientStatus"].as_str(), Some("complete" | "failed"));

        match &mut self.stage {
            _ if is_late => self.answer += "unfinished\n",
            Stage::Starting if has_ended || (self.is_batch && self.case.script().is_empty()) => {
                self.stage = Stage::Ending
            }
            Stage::Starting if stub["ClientStatus"] == "running" && observe::is_settled(world, &whole()) => {
                let alloc = stub["ID"].as_str()?;
                let mut script = world.shell(&self.case.script());
                script
                    .env("JOB", &id)
                    .env("ALLOC", alloc)
                    .env("ALLOC_DIR", cluster.data_dir().join("alloc").join(alloc));
                self.stage = Stage::Scripted(cluster.spawn(&mut script));
            }
            Stage::Scripted(script) => {
                script.has_ended().then_some(())?;
                self.answer += &observe::text("then", &(script.stdout() + &script.stderr()));
                if !self.is_batch {
                    self.answer += &observe::services(world, &whole());
                    cluster.api("DELETE", &format!("/v1/job/{id}"));
                }
                self.stage = Stage::Ending;
            }
            Stage::Ending if has_ended => self.stage = Stage::Ended(Instant::now()),
            _ => {}
        }
        let is_flushed = |since: Instant| world.client == Client::Taskward || since.elapsed() > NOMADS_FLUSH;
        (is_late || matches!(self.stage, Stage::Ended(since) if is_flushed(since))).then(|| {
            let alloc = whole();
            if std::env::var_os("TASKWARD_ONLY").is_some() {
                eprintln!("{}: {}", self.case.name, observe::events(&alloc));
            }
            observe::without_ids(world, &alloc, &(self.answer.clone() + &observe::tasks(world, &alloc)))
        })
    }
}
