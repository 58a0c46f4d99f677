//! `preflight`: reads a live Nomad client's configuration, jobs and volumes, and says how Taskward would treat them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use reqwest::redirect::Policy;
use serde::Serialize;
use serde_json::Value;
use taskward_cluster::{takeover, translate};
use taskward_config::{Config, Endpoint};
use taskward_hooks::network::{Networks, Plugins};
use taskward_hooks::{precheck, web};
use taskward_model::job::{Job, Severity};
use taskward_runtime::error::StartError;

use super::client::encoded;
use super::{DEFAULT_DATA_DIR, block_on, format};
use crate::daemon::checks;

#[derive(clap::Args)]
#[command(
    after_help = "It reads NOMAD_TOKEN, NOMAD_CACERT, NOMAD_CLIENT_CERT, NOMAD_CLIENT_KEY and NOMAD_TLS_SERVER_NAME too."
)]
pub struct Args {
    /// Check every job and volume of the cluster, and not only those of this node
    #[arg(long)]
    cluster: bool,
    /// Nomad's HTTP API [default: that of the configuration]
    #[arg(long, env = "NOMAD_ADDR", value_name = "URL")]
    address: Option<String>,
    /// Print an array with an object for each finding
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Breaks,
    Differs,
    Works,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Finding {
    verdict: Verdict,
    subject: String,
    detail: String,
}

#[derive(Default)]
struct Findings(BTreeSet<Finding>);

impl Findings {
    fn add(&mut self, verdict: Verdict, subject: &str, detail: impl ToString) {
        self.0.insert(Finding { verdict, subject: subject.into(), detail: detail.to_string() });
    }
}

pub fn run(data_dir: Option<PathBuf>, paths: &[PathBuf], args: &Args) -> Result<()> {
    ensure!(!paths.is_empty(), "name the client's configuration, as with `--config /etc/nomad.d`");
    let mut findings = Findings::default();
    match taskward_config::load(paths) {
        Err(error) => error
            .into_each()
            .into_iter()
            .for_each(|error| findings.add(Verdict::Breaks, "configuration", error)),
        Ok(loaded) => {
            loaded
                .warnings
                .iter()
                .for_each(|warning| findings.add(Verdict::Differs, "configuration", warning));
            let data_dir = data_dir.or(loaded.config.data_dir.clone()).unwrap_or(DEFAULT_DATA_DIR.into());
            check_node(&loaded.config, &data_dir, &mut findings);
            if let Err(error) = block_on(check_work(&loaded.config, &data_dir, args, &mut findings)) {
                findings.add(
                    Verdict::Breaks,
                    "jobs and volumes",
                    format!("they could not be checked: {error:#}"),
                );
            }
        }
    }
    if args.json {
        format::json(&findings.0)?;
    } else {
        for Finding { verdict, subject, detail } in &findings.0 {
            let word = match verdict {
                Verdict::Breaks => "BREAKS",
                Verdict::Differs => "differs",
                Verdict::Works => "works",
            };
            say!("{word:9}{}", format::printable(&format!("{subject}: {detail}")));
        }
    }
    let count = findings.0.iter().filter(|finding| finding.verdict == Verdict::Breaks).count();
    ensure!(count == 0, "{count} of these would break");
    Ok(())
}

fn check_node(config: &Config, data_dir: &Path, findings: &mut Findings) {
    for trial in checks::all(config, data_dir) {
        if let Err(error) = trial.result {
            findings.add(Verdict::Breaks, trial.name, format!("{error:#}; {}", trial.fix));
        }
    }
    if config.cluster().is_none() {
        findings.add(
            Verdict::Breaks,
            "configuration",
            "it is not that of a cluster's client, so Taskward would stand alone",
        );
    }
    if !is_reachable(config) {
        findings.add(
            Verdict::Differs,
            "HTTP port",
            "it would be on loopback only, where other machines cannot scrape it; set `bind_addr`",
        );
    }
    if !config.has_acls()
        && !config.http.is_open
        && !config.https().is_some_and(|tls| tls.verify_https_client)
    {
        let text = "with neither ACLs nor client certificates, only root on this machine could change anything or read a secret there";
        findings.add(Verdict::Differs, "HTTP port", text);
    }
}

fn is_reachable(config: &Config) -> bool {
    config.http.reachable_at(Some(Ipv4Addr::UNSPECIFIED.into())).is_some()
}

struct Nomad {
    client: reqwest::Client,
    endpoint: Endpoint,
}

impl Nomad {
    fn new(config: &Config, address: Option<&str>) -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let own = config.http.addresses.first().map(|it| {
            if it.ip().is_unspecified() {
                SocketAddr::new(Ipv4Addr::LOCALHOST.into(), it.port())
            } else {
                *it
            }
        });
        let own = own.map(|own| format!("http{}://{own}", if config.https().is_some() { "s" } else { "" }));
        let (tls, given) =
            (config.tls.as_ref(), variable("NOMAD_CLIENT_CERT").zip(variable("NOMAD_CLIENT_KEY")));
        let endpoint = Endpoint {
            url: address.map(str::to_owned).or(own).context("name Nomad's API with `--address`")?,
            token: variable("NOMAD_TOKEN"),
            ca_file: variable("NOMAD_CACERT").map(PathBuf::from).or(tls.map(|tls| tls.ca_file.clone())),
            identity: given
                .map(|(certificate, key)| (certificate.into(), key.into()))
                .or(tls.map(|tls| (tls.cert_file.clone(), tls.key_file.clone()))),
            server_name: variable("NOMAD_TLS_SERVER_NAME")
                .or(address.is_none().then(|| format!("client.{}.nomad", config.region))),
            ..Endpoint::default()
        };
        Ok(Self { client: web::client(&endpoint, Policy::none())?, endpoint })
    }

    async fn get(&self, path: &str) -> Result<Value> {
        let request = self.client.get(web::base_url(&self.endpoint)?.join(path)?).timeout(6 * web::TIMEOUT);
        let response =
            request.header("X-Nomad-Token", self.endpoint.token.as_deref().unwrap_or_default()).send().await;
        let response =
            response.map_err(web::root_cause).with_context(|| format!("ask {}", self.endpoint.url))?;
        let status = response.status();
        ensure!(
            status != 403,
            "Nomad denies {path}; set NOMAD_TOKEN to a token that may read nodes, and jobs and volumes in every namespace"
        );
        ensure!(
            status.is_success(),
            "Nomad answers {path} with {status}: {:.200}",
            response.text().await?.trim()
        );
        Ok(response.json().await?)
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn name(kind: &str, object: &Value, field: &str) -> String {
    match text(&object["Namespace"]) {
        "" | "default" => format!("{kind} {:?}", text(&object[field])),
        namespace => format!("{kind} {:?} in {namespace:?}", text(&object[field])),
    }
}

async fn check_work(config: &Config, data_dir: &Path, args: &Args, findings: &mut Findings) -> Result<()> {
    let nomad = Nomad::new(config, args.address.as_deref().filter(|address| !address.is_empty()))?;
    let node = takeover::node_id(config, data_dir)?.filter(|_| !args.cluster);
    ensure!(
        args.cluster || node.is_some(),
        "{} has no node's id; run this as root on the node, or add `--cluster`",
        data_dir.display()
    );
    // A token sees only some namespaces, and the lists say nothing of the others.
    if config.has_acls()
        && nomad.get("/v1/acl/token/self").await.map_or(true, |token| token["Type"] != "management")
    {
        findings.add(
            Verdict::Differs,
            "jobs and volumes",
            "only those that NOMAD_TOKEN may read were checked",
        );
    }
    let mut jobs = BTreeMap::<String, Vec<Value>>::new();
    if let Some(node) = &node {
        let allocs = nomad.get(&format!("/v1/node/{node}/allocations")).await?;
        for alloc in
            items(&allocs).filter(|alloc| matches!(text(&alloc["ClientStatus"]), "pending" | "running"))
        {
            let mut job = alloc["Job"].clone();
            job.get_mut("TaskGroups")
                .and_then(Value::as_array_mut)
                .into_iter()
                .for_each(|groups| groups.retain(|group| group["Name"] == alloc["TaskGroup"]));
            jobs.entry(name("job", &job, "ID")).or_default().push(job);
        }
    } else {
        let listed = nomad.get("/v1/jobs?namespace=*").await?;
        // A service with a count of zero is dead too, and may be scaled up at any time.
        let is_over = |job: &Value| {
            job["Stop"] == true || (job["Status"] == "dead" && text(&job["Type"]).ends_with("batch"))
        };
        for job in items(&listed).filter(|job| !is_over(job) && text(&job["ParentID"]).is_empty()) {
            let path = format!(
                "/v1/job/{}?namespace={}",
                encoded(text(&job["ID"])),
                encoded(text(&job["Namespace"]))
            );
            jobs.insert(name("job", job, "ID"), vec![nomad.get(&path).await?]);
        }
    }
    let networks =
        node.is_some().then(|| Networks::new(Plugins::find(&config.client.bridge), &config.client.bridge));
    for (subject, mut versions) in jobs {
        let before = findings.0.len();
        versions.dedup();
        versions.into_iter().for_each(|job| check_job(config, networks.as_ref(), job, &subject, findings));
        if findings.0.len() == before {
            findings.add(Verdict::Works, &subject, "it would run as it does now");
        }
    }
    let scope = node.map(|id| format!("&node_id={id}")).unwrap_or_default();
    for volume in items(&nomad.get(&format!("/v1/volumes?type=host&namespace=*{scope}")).await?) {
        findings.add(Verdict::Works, &name("host volume", volume, "Name"), "it would be kept");
    }
    for volume in items(&nomad.get(&format!("/v1/volumes?type=csi&namespace=*{scope}")).await?) {
        findings.add(Verdict::Works, &name("CSI volume", volume, "ID"), "its plugin would mount it");
    }
    Ok(())
}

/// Without `networks` the job may be another node's, so what only this one lacks is no finding.
fn check_job(
    config: &Config,
    networks: Option<&Networks>,
    mut written: Value,
    subject: &str,
    findings: &mut Findings,
) {
    for field in taskward_jobspec::take_unknown_fields(&mut written) {
        findings.add(
            Verdict::Differs,
            subject,
            format!("Taskward does not know {field}, and would ignore it"),
        );
    }
    for group in items(&written["TaskGroups"]) {
        let source = translate::of_group(&written, group);
        let (job, mut found) = Job::read(&source);
        found.extend(precheck::check(&job, &source));
        let mut add = |verdict, detail: String| {
            findings.add(verdict, subject, format!("in the group {}: {detail}", group["Name"]))
        };
        found.into_iter().for_each(|it| {
            add(if it.severity == Severity::Warning { Verdict::Differs } else { Verdict::Breaks }, it.message)
        });
        for warning in job.tasks_at(&source).filter_map(|(place, task)| task.warn_of_plugin(&place)) {
            let is_lacking = networks.is_some() && config.plugins.configured.is_empty();
            add(if is_lacking { Verdict::Breaks } else { Verdict::Differs }, warning.message);
        }
        for group in &job.groups {
            for error in group.tasks.values().filter_map(|task| crate::admit(config, task).err()) {
                if networks.is_some() || !matches!(error, StartError::Disabled(_)) {
                    add(Verdict::Breaks, error.to_string());
                }
            }
            networks
                .and_then(|networks| networks.admit(&group.network).err())
                .into_iter()
                .for_each(|missing| add(Verdict::Breaks, missing));
            if group.migrates && !is_reachable(config) {
                add(Verdict::Breaks, "its disk could not migrate from this node, whose HTTP port would be on loopback only; set `bind_addr`".into());
            }
        }
    }
}
