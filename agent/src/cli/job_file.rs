//! A job file, read and checked. Only here is HCL evaluated; the agent takes JSON.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use taskward_jobspec::{Level, Options, Parsed};
use taskward_model::job::{Finding, Job, Severity};
use taskward_operations::types::Accepted;

use super::client::{Client, Refused, job_path};

#[derive(clap::Args)]
pub struct Args {
    /// HCL2 or JSON, or a folder of such files; `-` is standard input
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

/// Hidden files, such as an editor's, and the files of variables are not jobs.
fn jobs_in(folder: &Path, var_files: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let variables: Vec<_> = var_files.iter().filter_map(|path| path.canonicalize().ok()).collect();
    let list = || folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>();
    let mut paths = list().with_context(|| format!("read {}", folder.display()))?;
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_job =
            !name.starts_with('.') && [".nomad", ".hcl", ".json"].iter().any(|end| name.ends_with(end));
        is_job && !path.is_dir() && !path.canonicalize().is_ok_and(|path| variables.contains(&path))
    });
    paths.sort();
    Ok(paths)
}

pub struct JobFile {
    pub job: Job,
    parsed: Parsed,
    findings: Vec<Finding>,
}

impl JobFile {
    pub fn read(args: &Args) -> Result<Self> {
        Self::read_one(&args.file, args, false)
    }

    /// Reads the one file, or each job in a folder, in the order of their names.
    pub fn read_all(args: &Args) -> Result<Vec<Self>> {
        if !args.file.is_dir() {
            return Ok(vec![Self::read(args)?]);
        }
        let (folder, paths) = (args.file.display(), jobs_in(&args.file, &args.var_files)?);
        ensure!(!paths.is_empty(), "{folder} has no file that ends in .nomad, .hcl or .json");
        let files = paths.iter().map(|path| Self::read_one(path, args, true)).collect::<Result<Vec<_>>>()?;

        let mut seen = BTreeMap::new();
        for (file, path) in files.iter().zip(&paths) {
            if let Some(first) = seen.insert(&file.job.key, path) {
                bail!("{} and {} both have the job {:?}", first.display(), path.display(), file.job.key.id.0);
            }
        }
        let unused = files.iter().filter_map(|file| file.parsed.undeclared.clone()).reduce(|a, b| &a & &b);
        ensure!(
            unused.is_some() || (args.vars.is_empty() && args.var_files.is_empty()),
            "no job in {folder} has variables"
        );
        match unused.unwrap_or_default().first() {
            Some(name) => bail!("no job in {folder} has a variable `{name}`"),
            None => Ok(files),
        }
    }

    fn read_one(path: &Path, args: &Args, is_shared: bool) -> Result<Self> {
        let env = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        let options = Options {
            vars: args.vars.clone(),
            var_files: args.var_files.clone(),
            env: env.collect(),
            is_shared,
        };
        let parsed = taskward_jobspec::parse_file(path, &options).map_err(|error| anyhow!("{error}"))?;
        parsed.warnings().iter().for_each(|warning| remark!("{warning}"));
        let (job, mut findings) = Job::read(&parsed.job);
        findings.extend(taskward_hooks::precheck::check(&job, &parsed.job));
        Ok(Self { job, parsed, findings })
    }

    /// Unless it `is_strict`, an unsupported feature is only a warning, since the job may be meant for another node.
    pub fn validate(&self, json: bool, is_strict: bool) -> Result<()> {
        if json {
            say!("{:#}", json!({ "Job": self.parsed.job }));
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

    pub fn source(&self) -> &Value {
        &self.parsed.job
    }

    /// Fails for a job that no agent of ours would run.
    pub fn check(&self) -> Result<()> {
        self.show(&self.findings, &[Severity::Invalid, Severity::Unsupported])
    }

    /// Returns the job's version.
    pub async fn submit(&self, client: &Client) -> Result<u64> {
        let accepted: Accepted = self.post(client, "/v1/jobs").await?;
        self.show_warnings(&accepted.warnings);
        Ok(accepted.version)
    }

    /// Fails, as a submission would, if the node refuses the job.
    pub async fn plan(&self, client: &Client) -> Result<Value> {
        self.post(client, &job_path(&self.job.key, "/plan")).await
    }

    async fn post<T: DeserializeOwned>(&self, client: &Client, path: &str) -> Result<T> {
        let result = client.post(path, &json!({ "Job": self.parsed.job })).await;
        if let Some(Refused(failure)) = result.as_ref().err().and_then(|error| error.downcast_ref()) {
            self.show(&failure.findings, &[Severity::Invalid, Severity::Unsupported])?;
        }
        result
    }

    /// Shows those of the node's warnings that reading the file has not shown already.
    pub fn show_warnings(&self, warnings: &str) {
        let is_news = |warning: &&str| self.findings.iter().all(|finding| finding.message != *warning);
        warnings.lines().filter(is_news).for_each(|warning| remark!("warning: {warning}"));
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
