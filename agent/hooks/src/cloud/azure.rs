//! Microsoft Azure.

use anyhow::{Context, Result, ensure};
use reqwest::{Client, Url};
use serde_json::Value;
use taskward_config::Cloud;

use super::{
    Attributes, MAX_PAGES, Metadata, Settings, access_token, items, named_by_operator, send_for_json, text,
    token_in, variable,
};

const MANAGEMENT: &str = "https://management.azure.com";

const ATTRIBUTES: [(&str, &str); 13] = [
    ("unique.platform.azure.id", "compute/vmId"),
    ("unique.platform.azure.name", "compute/name"),
    ("platform.azure.location", "compute/location"),
    ("platform.azure.resource-group", "compute/resourceGroupName"),
    ("platform.azure.scale-set", "compute/vmScaleSetName"),
    ("platform.azure.vm-size", "compute/vmSize"),
    ("platform.azure.zone", "compute/zone"),
    ("unique.network.ip-address", "network/interface/0/ipv4/ipAddress/0/privateIpAddress"),
    ("unique.platform.azure.local-ipv4", "network/interface/0/ipv4/ipAddress/0/privateIpAddress"),
    ("unique.platform.azure.public-ipv4", "network/interface/0/ipv4/ipAddress/0/publicIpAddress"),
    ("unique.platform.azure.local-ipv6", "network/interface/0/ipv6/ipAddress/0/privateIpAddress"),
    ("unique.platform.azure.public-ipv6", "network/interface/0/ipv6/ipAddress/0/publicIpAddress"),
    ("unique.platform.azure.mac", "network/interface/0/macAddress"),
];

async fn metadata() -> Result<Metadata> {
    Metadata::new(Cloud::Azure, &["AZURE_ENV_URL"], ("Metadata", "true".into())).await
}

fn of_instance(path: &str, format: &str) -> String {
    format!("/metadata/instance/{path}?api-version=2019-06-04&format={format}")
}

pub async fn attributes() -> Result<Attributes> {
    let (metadata, mut attributes) = (metadata().await?, Attributes::new());
    for (name, path) in ATTRIBUTES {
        attributes.push((name.into(), metadata.get(&of_instance(path, "text")).await?));
    }
    let tags = metadata.json(&of_instance("compute/tagsList", "json")).await?;
    let tag = |tag: &Value| {
        Some((named_by_operator("platform.azure.tag", tag["name"].as_str()?), text(&tag["value"])))
    };
    attributes.extend(items(&tags).filter_map(tag));
    Ok(attributes)
}

pub async fn discover(client: &Client, settings: &Settings) -> Result<Vec<String>> {
    let setting = |key: &str, name: &str| settings.get(key).cloned().or_else(|| variable(name));
    let endpoint = |usual| settings.get("endpoint").map_or(usual, |it| it.trim_end_matches('/'));
    let client_id = setting("client_id", "ARM_CLIENT_ID");
    let token = match setting("secret_access_key", "ARM_CLIENT_SECRET") {
        Some(secret) => {
            let tenant = setting("tenant_id", "ARM_TENANT_ID").context("there is no `tenant_id`")?;
            let (id, scope) =
                (client_id.context("there is no `client_id`")?, format!("{MANAGEMENT}/.default"));
            let form = [
                ("grant_type", "client_credentials"),
                ("client_id", &id),
                ("client_secret", &secret),
                ("scope", &scope),
            ];
            let url = format!("{}/{tenant}/oauth2/v2.0/token", endpoint("https://login.microsoftonline.com"));
            access_token(client, &url, &form).await?
        }
        None => {
            let which = client_id.map(|id| format!("&client_id={id}")).unwrap_or_default();
            let path = format!(
                "/metadata/identity/oauth2/token?api-version=2018-02-01&resource={MANAGEMENT}/{which}"
            );
            token_in(&metadata().await.context("find `secret_access_key`")?.json(&path).await?)?
        }
    };
    let subscription = match setting("subscription_id", "ARM_SUBSCRIPTION_ID") {
        Some(id) => id,
        None => {
            metadata()
                .await
                .context("find `subscription_id`")?
                .need(&of_instance("compute/subscriptionId", "text"))
                .await?
        }
    };
    let scale_set = settings.get("resource_group").zip(settings.get("vm_scale_set"));
    let list = match scale_set {
        Some((group, set)) => format!(
            "resourceGroups/{group}/providers/Microsoft.Compute/virtualMachineScaleSets/{set}/networkInterfaces?api-version=2018-10-01"
        ),
        None => "providers/Microsoft.Network/networkInterfaces?api-version=2023-09-01".into(),
    };
    let tag = settings.get("tag_name").zip(settings.get("tag_value"));
    let is_wanted = |interface: &&Value| tag.is_none_or(|(name, value)| interface["tags"][name] == *value);

    let first = Url::parse(&format!("{}/subscriptions/{subscription}/{list}", endpoint(MANAGEMENT)))?;
    let (mut addresses, mut page) = (Vec::new(), first.clone());
    for _ in 0..MAX_PAGES {
        let answer = send_for_json(client.get(page).bearer_auth(&token))
            .await
            .context("list the network interfaces")?;
        let configurations = items(&answer["value"])
            .filter(is_wanted)
            .flat_map(|it| items(&it["properties"]["ipConfigurations"]));
        addresses.extend(configurations.filter_map(|it| text(&it["properties"]["privateIPAddress"])));
        let Some(next) = answer["nextLink"].as_str() else { break };
        page = Url::parse(next)?;
        ensure!(
            page.origin() == first.origin(),
            "the list goes on at another host, which must not get the token"
        );
    }
    Ok(addresses)
}
