//! A job file, read and checked. Only here is HCL evaluated; the agent takes JSON.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use taskward_jobspec::{Level, Options, Parsed};
use taskward_model::job::{Finding, Job, Severity};

use super::client::{Client, Refused};

#[derive(clap::Args)]
pub struct Args {
    /// HCL2 or JSON; `-` is standard input
    file: PathBuf,
    /// Set one of the job's variables
    #[arg(long = "var", value_name = "K=V", value_parser = assignment)]
    vars: Vec<(String, String)>,
    /// Set variables from a file
    #[arg(long = "var-file", value_name = "F")]
    var_files: Vec<PathBuf>,
}

pub fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("write it as NAME=VALUE")
}

pub struct JobFile {
    pub job: Job,
    parsed: Parsed,
    findings: Vec<Finding>,
}

impl JobFile {
    pub fn read(args: &Args) -> Result<Self> {
        let env = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        let options =
            Options { vars: args.vars.clone(), var_files: args.var_files.clone(), env: env.collect() };
        let parsed =
            taskward_jobspec::parse_file(&args.file, &options).map_err(|error| anyhow!("{error}"))?;
        parsed.warnings().iter().for_each(|warning| remark!("{warning}"));
        let (job, mut findings) = Job::read(&parsed.job);
        findings.extend(taskward_hooks::precheck::check(&job, &parsed.job));
        Ok(Self { job, parsed, findings })
    }

    /// Unless it `is_strict`, an unsupported feature is only a warning, since the job may be meant for another node.
    pub fn validate(&self, json: bool, is_strict: bool) -> Result<()> {
        if json {
            say!("{:#}", serde_json::json!({ "Job": self.parsed.job }));
        }
        let usual = taskward_config::Client::default().max_kill_timeout;
        let doubts = self.job.tasks_at(&self.parsed.job).flat_map(|(place, task)| {
            [task.warn_of_kill_timeout(usual, &place), task.warn_of_plugin(&place)]
        });
        self.show(&doubts.flatten().collect::<Vec<_>>(), &[])?;
        if is_strict {
            self.check()?
        } else {
            self.show(&self.findings, &[Severity::Invalid])?
        }
        if self.findings.iter().any(|finding| finding.severity == Severity::Unsupported) {
            remark!("The job is valid, but Taskward would refuse to run it.");
        } else if !json {
            say!("The job is valid.");
        }
        Ok(())
    }

    /// Whether the job's author wrote an `update` block, and did not just get the default.
    pub fn asks_for_deployment(&self) -> bool {
        let groups = self.parsed.job["TaskGroups"].as_array().into_iter().flatten();
        groups.chain([&self.parsed.job]).any(|owner| owner["Update"].is_object())
    }

    /// Fails for a job that no agent of ours would run.
    pub fn check(&self) -> Result<()> {
        self.show(&self.findings, &[Severity::Invalid, Severity::Unsupported])
    }

    /// Returns the job's version.
    pub async fn submit(&self, client: &Client) -> Result<u64> {
        let result = client.submit(&self.parsed.job).await;
        if let Some(Refused(failure)) = result.as_ref().err().and_then(|error| error.downcast_ref()) {
            self.show(&failure.findings, &[Severity::Invalid, Severity::Unsupported])?;
        }
        let accepted = result?;
        let is_news = |warning: &&str| self.findings.iter().all(|finding| finding.message != *warning);
        accepted.warnings.lines().filter(is_news).for_each(|warning| remark!("warning: {warning}"));
        Ok(accepted.version)
    }

    fn show(&self, findings: &[Finding], fatal: &[Severity]) -> Result<()> {
        for Finding { severity, pointer, message, help } in findings {
            let level = if fatal.contains(severity) { Level::Error } else { Level::Warning };
            remark!("{}\n", self.parsed.render(level, pointer, message, help.as_deref()).trim_end());
        }
        match findings.iter().filter(|finding| fatal.contains(&finding.severity)).count() {
            0 => Ok(()),
            1 => bail!("the job is refused, for the reason above"),
            count => bail!("the job is refused, for the {count} reasons above"),
        }
    }
}
