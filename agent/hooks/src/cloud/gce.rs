//! Google Compute Engine.

use anyhow::{Context, Result};
use aws_lc_rs::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use reqwest::Client;
use rustls_pki_types::PrivatePkcs8KeyDer;
use rustls_pki_types::pem::PemObject;
use serde_json::{Value, json};
use taskward_config::Cloud;
use taskward_runtime::blocking::aside;
use taskward_sys::On;

use super::{
    Attributes, MAX_PAGES, Metadata, Settings, access_token, items, named_by_operator, send_for_json, text,
    token_in, variable,
};

const INSTANCE: &str = "/computeMetadata/v1/instance";

async fn metadata() -> Result<Metadata> {
    Metadata::new(Cloud::Gce, &["GCE_METADATA_HOST", "GCE_ENV_URL"], ("Metadata-Flavor", "Google".into()))
        .await
}

/// Zones, types and networks are named by paths.
fn last_part(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub async fn attributes() -> Result<Attributes> {
    let (metadata, mut attributes) = (metadata().await?, Attributes::new());
    let scheduling =
        ["scheduling/automatic-restart", "scheduling/on-host-maintenance", "scheduling/preemptible"];
    for key in ["hostname", "id", "cpu-platform", "machine-type", "zone"].into_iter().chain(scheduling) {
        let prefix = if matches!(key, "hostname" | "id") { "unique." } else { "" };
        let value =
            metadata.get(&format!("{INSTANCE}/{key}")).await?.map(|value| last_part(&value).to_owned());
        attributes.push((format!("{prefix}platform.gce.{}", key.replace('/', ".")), value));
    }
    for interface in items(&metadata.json(&format!("{INSTANCE}/network-interfaces/?recursive=true")).await?) {
        let name =
            format!("platform.gce.network.{}", last_part(interface["network"].as_str().unwrap_or_default()));
        let external = items(&interface["accessConfigs"]).map(|access| text(&access["externalIp"]));
        attributes.extend(
            external.enumerate().map(|(index, ip)| (format!("unique.{name}.external-ip.{index}"), ip)),
        );
        attributes
            .extend([(format!("unique.{name}.ip"), text(&interface["ip"])), (name, Some("true".into()))]);
    }
    let tags = metadata.json(&format!("{INSTANCE}/tags")).await?;
    let tags = items(&tags).filter_map(Value::as_str);
    attributes.extend(tags.map(|tag| (named_by_operator("platform.gce.tag", tag), Some("true".into()))));
    let own = metadata.json(&format!("{INSTANCE}/attributes/?recursive=true")).await?;
    for (key, value) in own.as_object().into_iter().flatten() {
        attributes.push((
            named_by_operator("platform.gce.attr", key),
            value.as_str().map(|it| it.trim_matches('\n').into()),
        ));
    }
    Ok(attributes)
}

/// Logs in with a service account's key. Also returns the account's project.
async fn log_in(client: &Client, file: String) -> Result<(String, Option<String>)> {
    let contents = aside(move || std::fs::read_to_string(&file).on("read", &file)).await??;
    // The parser's own message could quote the key.
    let account: Value = serde_json::from_str(contents.trim_start_matches('\u{feff}'))
        .ok()
        .context("`credentials_file` is not JSON")?;
    let key = account["private_key"]
        .as_str()
        .and_then(|pem| PrivatePkcs8KeyDer::from_pem_slice(pem.as_bytes()).ok());
    let key = key.and_then(|key| RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok());
    let key = key.context("`credentials_file` has no key of a service account")?;

    let (url, now) = (
        account["token_uri"].as_str().context("`credentials_file` has no `token_uri`")?,
        jiff::Timestamp::now().as_second(),
    );
    let scope = "https://www.googleapis.com/auth/compute.readonly";
    let claims =
        json!({"iss": account["client_email"], "scope": scope, "aud": url, "iat": now, "exp": now + 600});
    let signed = [json!({"alg": "RS256", "typ": "JWT"}), claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    let mut signature = vec![0; key.public_modulus_len()];
    key.sign(&RSA_PKCS1_SHA256, &aws_lc_rs::rand::SystemRandom::new(), signed.as_bytes(), &mut signature)
        .ok()
        .context("sign with its key")?;
    let assertion = format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature));
    let form = [("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"), ("assertion", &assertion)];
    Ok((access_token(client, url, &form).await?, text(&account["project_id"])))
}

pub async fn discover(client: &Client, settings: &Settings) -> Result<Vec<String>> {
    let (token, project) = match settings
        .get("credentials_file")
        .cloned()
        .or_else(|| variable("GOOGLE_APPLICATION_CREDENTIALS"))
    {
        Some(file) => log_in(client, file).await?,
        None => {
            let metadata = metadata().await.context("find `credentials_file`")?;
            (token_in(&metadata.json(&format!("{INSTANCE}/service-accounts/default/token")).await?)?, None)
        }
    };
    let project = match settings.get("project_name").cloned().or(project) {
        Some(project) => project,
        None => {
            metadata()
                .await
                .context("find `project_name`")?
                .need("/computeMetadata/v1/project/project-id")
                .await?
        }
    };
    let pattern = format!("^(?:{})$", settings.get("zone_pattern").map_or(".*", String::as_str));
    let zones = regex::Regex::new(&pattern).context("read `zone_pattern`")?;
    let endpoint =
        settings.get("endpoint").map_or("https://compute.googleapis.com", |it| it.trim_end_matches('/'));
    let url = format!("{endpoint}/compute/v1/projects/{project}/aggregated/instances");

    let (mut addresses, mut page) = (Vec::new(), None);
    for _ in 0..MAX_PAGES {
        let request = client.get(&url).bearer_auth(&token).query(&[("pageToken", &page)]);
        let answer = send_for_json(request).await.context("list the instances")?;
        let listed = answer["items"]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(zone, _)| zones.is_match(last_part(zone)));
        let is_tagged = |instance: &&Value| {
            items(&instance["tags"]["items"])
                .any(|tag| tag.as_str() == settings.get("tag_value").map(|it| &**it))
        };
        let instances = listed.flat_map(|(_, zone)| items(&zone["instances"])).filter(is_tagged);
        addresses
            .extend(instances.filter_map(|instance| text(&instance["networkInterfaces"][0]["networkIP"])));
        page = text(&answer["nextPageToken"]);
        if page.is_none() {
            break;
        }
    }
    Ok(addresses)
}
