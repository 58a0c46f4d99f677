//! Amazon EC2.

use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use reqwest::{Client, Url};
use taskward_config::Cloud;

use super::{Attributes, MAX_PAGES, METADATA_TIMEOUT, Metadata, Settings, send, text, variable};

const SHARED: [&str; 4] = ["ami-id", "instance-life-cycle", "instance-type", "placement/availability-zone"];
const UNIQUE: [&str; 7] =
    ["hostname", "instance-id", "local-hostname", "local-ipv4", "public-hostname", "public-ipv4", "mac"];

async fn metadata() -> Result<Metadata> {
    let variables = ["AWS_EC2_METADATA_SERVICE_ENDPOINT"];
    let mut metadata = Metadata::new(Cloud::Aws, &variables, ("Accept", "*/*".into())).await?;
    // Version 1 of the service has no tokens.
    let request = metadata.client.put(metadata.origin.join("/latest/api/token")?).timeout(METADATA_TIMEOUT);
    if let Ok(Some(token)) = send(request.header("X-aws-ec2-metadata-token-ttl-seconds", "300")).await {
        metadata.header = ("X-aws-ec2-metadata-token", token);
    }
    Ok(metadata)
}

pub async fn attributes() -> Result<Attributes> {
    let (metadata, mut attributes) = (metadata().await?, Attributes::new());
    for (prefix, keys) in [("", &SHARED[..]), ("unique.", &UNIQUE)] {
        for key in keys {
            let value = metadata.get(&format!("/latest/meta-data/{key}")).await?;
            match (*key, &value) {
                ("local-ipv4", Some(_)) => {
                    attributes.push(("unique.network.ip-address".into(), value.clone()))
                }
                ("mac", Some(mac)) => {
                    let all = metadata
                        .get(&format!("/latest/meta-data/network/interfaces/macs/{mac}/ipv6s"))
                        .await?;
                    let first = all.and_then(|all| all.lines().next().map(str::to_owned));
                    attributes.push(("unique.platform.aws.public-ipv6".into(), first));
                }
                _ => {}
            }
            attributes.push((format!("{prefix}platform.aws.{}", key.replace('/', ".")), value));
        }
    }
    Ok(attributes)
}

/// From the settings, or else the environment, or else the machine's role.
async fn credentials(settings: &Settings) -> Result<Credentials> {
    let given = ["access_key_id", "secret_access_key", "session_token"].map(|key| settings.get(key).cloned());
    let inherited = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"].map(variable);
    let keys = match [given, inherited].into_iter().find(|[id, ..]| id.is_some()) {
        Some(keys) => keys,
        None => {
            const ROLES: &str = "/latest/meta-data/iam/security-credentials/";
            let metadata = metadata().await.context("find `access_key_id`")?;
            let role = metadata.json(&format!("{ROLES}{}", metadata.need(ROLES).await?)).await?;
            ["AccessKeyId", "SecretAccessKey", "Token"].map(|key| text(&role[key]))
        }
    };
    let [Some(id), Some(secret), token] = keys else { bail!("there is no `secret_access_key`") };
    Ok(Credentials::new(id, secret, token, None, "taskward"))
}

pub async fn discover(client: &Client, settings: &Settings) -> Result<Vec<String>> {
    let setting = |key: &str| settings.get(key).map_or("", String::as_str);
    let region = match settings.get("region").cloned().or_else(|| variable("AWS_REGION")) {
        Some(region) => region,
        None => metadata().await.context("find `region`")?.need("/latest/meta-data/placement/region").await?,
    };
    let field = match setting("addr_type") {
        "" | "private_v4" => "privateIpAddress",
        "public_v4" => "ipAddress",
        "public_v6" => "ipv6Address",
        other => bail!("`addr_type` is private_v4, public_v4 or public_v6, and not {other:?}"),
    };
    let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    let endpoint =
        settings.get("endpoint").cloned().unwrap_or_else(|| format!("https://ec2.{region}.{domain}"));
    let (endpoint, identity) =
        (Url::parse(&endpoint).context("read `endpoint`")?, credentials(settings).await?.into());

    let (mut addresses, mut page) = (Vec::new(), None);
    for _ in 0..MAX_PAGES {
        let form = [
            ("Action", "DescribeInstances"),
            ("Version", "2016-11-15"),
            ("Filter.1.Name", &format!("tag:{}", setting("tag_key"))),
            ("Filter.1.Value.1", setting("tag_value")),
            ("Filter.2.Name", "instance-state-name"),
            ("Filter.2.Value.1", "running"),
        ];
        let form = form.into_iter().chain(page.as_deref().map(|token| ("NextToken", token)));
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        let kind = ("content-type", "application/x-www-form-urlencoded");
        let parameters =
            SigningParams::builder().identity(&identity).region(&region).name("ec2").time(SystemTime::now());
        let parameters = parameters.settings(SigningSettings::default()).build()?.into();
        let signable = SignableRequest::new(
            "POST",
            endpoint.as_str(),
            [kind].into_iter(),
            SignableBody::Bytes(body.as_bytes()),
        )?;
        let (signature, _) = sign(signable, &parameters)?.into_parts();
        let headers = signature.headers().chain([kind]);
        let request =
            headers.fold(client.post(endpoint.clone()), |request, (name, value)| request.header(name, value));

        let answer = send(request.body(body)).await.context("list the instances")?.unwrap_or_default();
        let document = roxmltree::Document::parse(&answer).context("read the list of instances")?;
        let child = |node: roxmltree::Node<'_, '_>, name: &str| {
            node.children().find(|child| child.tag_name().name() == name)?.text().map(str::to_owned)
        };
        let sets = document.descendants().filter(|node| node.tag_name().name() == "instancesSet");
        addresses.extend(sets.flat_map(|set| set.children()).filter_map(|instance| child(instance, field)));
        page = child(document.root_element(), "nextToken");
        if page.is_none() {
            break;
        }
    }
    Ok(addresses)
}
