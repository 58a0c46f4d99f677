//! Reads a job from a request, checks it against this node, and submits it.

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::Value;
use taskward_model::job::{Finding, Job, Severity};
use taskward_operations::Operations;
use taskward_operations::types::{Accepted, Failure};
use taskward_reconciler::store::Origin;
use taskward_reconciler::{Change, Command};
use taskward_runtime::blocking::PARSING;
use taskward_runtime::clock;

use crate::error::{Error, Result};
use crate::query::{Scope, refuse_any};
use crate::{admission, rollouts};

/// A job that this node can run.
pub struct Submission {
    pub job: Job,
    pub source: Arc<Value>,
    pub warnings: String,
    /// The modify index that the job must have for this to be accepted.
    pub if_index: Option<u64>,
}

/// Fields that may accompany the job in a request, and would change its meaning.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Conditions {
    enforce_index: Option<bool>,
    job_modify_index: Option<u64>,
    preserve_counts: Option<bool>,
    preserve_resources: Option<bool>,
}

fn parse(body: &[u8], scope: &Scope) -> Result<(Value, Option<u64>)> {
    let mut source = taskward_jobspec::parse_json(body).map_err(Error::invalid)?;
    let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let conditions: Conditions = serde_json::from_slice(text).map_err(Error::invalid)?;
    refuse_any([
        (conditions.preserve_counts, "PreserveCounts (-preserve-counts)"),
        (conditions.preserve_resources, "PreserveResources (-preserve-resources)"),
    ])?;
    // As in Nomad, the request's namespace prevails over the job's.
    let namespace = source["Namespace"].as_str().filter(|name| !name.is_empty()).unwrap_or("default");
    if scope.0.as_ref().is_some_and(|name| !name.is_empty() && name != "*" && name != namespace) {
        source["Namespace"] = scope.namespace().into();
    }
    Ok((source, (conditions.enforce_index == Some(true)).then(|| conditions.job_modify_index.unwrap_or(0))))
}

impl Submission {
    /// `id` is the job that the request's path names, if it does.
    pub async fn from_body(api: &Operations, id: Option<String>, scope: Scope, body: Bytes) -> Result<Self> {
        let (source, if_index) =
            PARSING.run(move || parse(&body, &scope)).await.map_err(Error::internal)??;
        let submission = Self::check(api, Arc::new(source), if_index).await?;
        match id.filter(|id| *id != submission.job.key.id.0) {
            Some(id) => Err(Error::invalid(format!(
                "the path names the job {id:?}, and the body {:?}",
                submission.job.key.id.0
            ))),
            None => Ok(submission),
        }
    }

    pub async fn check(api: &Operations, source: Arc<Value>, if_index: Option<u64>) -> Result<Self> {
        // A large job takes long enough to read that it would delay others.
        let read = PARSING.run(move || (Job::read(&source), source));
        let ((job, mut findings), source) = read.await.map_err(Error::internal)?;
        api.drivers.detect_for(&job).await;
        let node = api.clone();
        let check = PARSING.run(move || {
            findings.extend(taskward_hooks::precheck::check(&job, &source));
            findings.extend(admission::check(&node, &job, &source));
            job.precompute(&node.host.node().facts, clock::now().wall);
            (source, job, findings)
        });
        let (source, job, findings) = check.await.map_err(Error::internal)?;

        let (warnings, findings): (Vec<_>, Vec<_>) =
            findings.into_iter().partition(|finding| finding.severity == Severity::Warning);
        let text = |findings: &[Finding]| {
            findings.iter().map(|finding| &*finding.message).collect::<Vec<_>>().join("\n")
        };
        if !findings.is_empty() {
            return Err(Error(StatusCode::BAD_REQUEST, Failure { error: text(&findings), findings }));
        }
        Ok(Self { job, source, warnings: text(&warnings), if_index })
    }

    pub async fn submit(self, api: &Operations, origin: Origin) -> Result<Accepted> {
        let Self { job, source, warnings, if_index } = self;
        let (key, is_template) = (job.key.clone(), job.is_template());
        let change = Change::Submit(Box::new(job), source, origin);
        let change = if_index.into_iter().fold(change, |change, index| Change::If(index, Box::new(change)));
        let version = api.reconciler.send(Command::ChangeJob(change)).await?;
        let eval_id = if is_template { String::new() } else { rollouts::eval_id(&key, version) };
        Ok(Accepted { version, eval_id, warnings })
    }
}
