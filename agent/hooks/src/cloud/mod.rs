//! A cloud's attributes of the node, and its list of a cluster's servers.
//!
//! A metadata service is asked only on a machine whose firmware names its cloud. Anywhere else its address may be
//! anyone's.

mod aws;
mod azure;
mod gce;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, StatusCode, Url};
use serde_json::Value;
use taskward_config::{Cloud, Endpoint};
use taskward_runtime::blocking::aside;

use crate::web;

const METADATA_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_BODY: usize = 16 << 20;
const MAX_PAGES: usize = 100;

type Attributes = Vec<(String, Option<String>)>;
/// What follows `provider=` in `retry_join`.
type Settings = BTreeMap<String, String>;

/// These files are in sysfs, so this does not block.
pub fn of_firmware() -> Option<Cloud> {
    let has = |file: &str, mark: &str| {
        std::fs::read_to_string(format!("/sys/class/dmi/id/{file}"))
            .is_ok_and(|text| text.to_lowercase().contains(mark))
    };
    Cloud::ALL.into_iter().find(|cloud| match cloud {
        Cloud::Aws => has("sys_vendor", "amazon ec2") || has("bios_version", "amazon"),
        Cloud::Gce => has("product_name", "google compute engine"),
        // Its vendor and product are those of any guest of Hyper-V.
        Cloud::Azure => has("chassis_asset_tag", "7783-7084-3265-9085-8269-3286-77"),
    })
}

pub async fn attributes(cloud: Cloud) -> Result<Attributes> {
    match cloud {
        Cloud::Aws => aws::attributes().await,
        Cloud::Gce => gce::attributes().await,
        Cloud::Azure => azure::attributes().await,
    }
}

/// The addresses of the machines that the settings describe.
pub async fn discover(cloud: Cloud, settings: &Settings) -> Result<Vec<String>> {
    let client = aside(|| Client::builder().timeout(web::TIMEOUT).redirect(Policy::none()).build()).await??;
    match cloud {
        Cloud::Aws => aws::discover(&client, settings).await,
        Cloud::Gce => gce::discover(&client, settings).await,
        Cloud::Azure => azure::discover(&client, settings).await,
    }
}

struct Metadata {
    client: Client,
    origin: Url,
    /// It goes with every request.
    header: (&'static str, String),
}

impl Metadata {
    /// The first of the variables that is set gives the service another address.
    async fn new(cloud: Cloud, variables: &[&str], header: (&'static str, String)) -> Result<Self> {
        ensure!(
            of_firmware() == Some(cloud),
            "that needs the metadata service, and this machine's firmware does not name {}; give the setting in `retry_join`",
            cloud.name()
        );
        let address = variables.iter().find_map(|name| variable(name)).unwrap_or("169.254.169.254".into());
        let origin =
            Url::parse(&if address.contains("://") { address } else { format!("http://{address}") })?;
        let client = aside(|| web::client(&Endpoint::default(), Policy::none())).await??;
        Ok(Self { client, origin, header })
    }

    /// `None` if the service has no such value.
    async fn get(&self, path: &str) -> Result<Option<String>> {
        let request = self.client.get(self.origin.join(path)?).header(self.header.0, &self.header.1);
        let text = send(request.timeout(METADATA_TIMEOUT)).await.context("ask the metadata service")?;
        Ok(text.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty()))
    }

    async fn need(&self, path: &str) -> Result<String> {
        self.get(path).await?.with_context(|| format!("the metadata service has no {path}"))
    }

    async fn json(&self, path: &str) -> Result<Value> {
        Ok(self.get(path).await?.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default())
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// `None` for "not found".
async fn send(request: RequestBuilder) -> Result<Option<String>> {
    let (mut response, mut body) = (request.send().await.map_err(web::root_cause)?, Vec::new());
    while let Some(chunk) = response.chunk().await.map_err(web::root_cause)? {
        body.extend(chunk);
        ensure!(body.len() <= MAX_BODY, "its answer is larger than {} MiB", MAX_BODY >> 20);
    }
    let (status, text) = (response.status(), String::from_utf8_lossy(&body).into_owned());
    ensure!(
        status.is_success() || status == StatusCode::NOT_FOUND,
        "it answers {status}: {:.300}",
        text.trim()
    );
    Ok(status.is_success().then_some(text))
}

async fn send_for_json(request: RequestBuilder) -> Result<Value> {
    serde_json::from_str(&send(request).await?.context("it answers 404 Not Found")?)
        .context("read its answer")
}

/// Exchanges a form for an OAuth access token.
async fn access_token(client: &Client, url: &str, form: &[(&str, &str)]) -> Result<String> {
    let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
    let request = client.post(url).header("Content-Type", "application/x-www-form-urlencoded").body(body);
    token_in(&send_for_json(request).await.context("log in")?)
}

fn token_in(answer: &Value) -> Result<String> {
    Ok(answer["access_token"].as_str().context("the cloud gave no access token")?.into())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

/// An attribute of the operator's naming, which is unique to the node if that starts with `unique.`.
fn named_by_operator(family: &str, name: &str) -> String {
    name.strip_prefix("unique.")
        .map_or_else(|| format!("{family}.{name}"), |name| format!("unique.{family}.{name}"))
}
