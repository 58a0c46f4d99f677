//! Finding the servers with a program or in a cloud, and a cloud's attributes. The cloud is a server on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::sync::{Arc, Mutex};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use serde_json::Value;
use taskward_tests::{Cluster, Missing, Release, need, write, write_executable};

const CLOUD: &str = "http://127.0.0.1:8169";

/// Answers each request whose text holds all the words of a pattern. Returns the requests.
fn serve(answers: &'static [(&str, &str)]) -> Arc<Mutex<Vec<String>>> {
    let (listener, requests) =
        (TcpListener::bind(&CLOUD[7..]).expect("a free port"), Arc::<Mutex<Vec<String>>>::default());
    let seen = Arc::clone(&requests);
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut reader = BufReader::new(&stream);
            let head: String = (&mut reader)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .map(|line| line + "\n")
                .collect();
            let length = head
                .lines()
                .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
                .unwrap_or(0);
            let request = head + &std::io::read_to_string(reader.take(length)).unwrap_or_default();
            let found =
                answers.iter().find(|(pattern, _)| pattern.split(' ').all(|word| request.contains(word)));
            seen.lock().expect("the requests").push(request);
            let _ = write!(
                &stream,
                "HTTP/1.0 {}\r\n\r\n{}",
                if found.is_some() { "200 OK" } else { "404 Not Found" },
                found.map_or("", |it| it.1)
            );
        }
    });
    requests
}

/// Starts an agent that knows no server, on a machine whose firmware has this file. Returns the node's attributes.
fn join(cluster: &Cluster, way: &str, (file, text): (&str, &str)) -> Value {
    let classes = cluster.path("classes");
    std::fs::create_dir_all(classes.join("dmi/id")).expect("a directory");
    write(classes.join("dmi/id").join(file), text);
    cluster.configure(&format!(
        "client {{\nenabled = true\nnetwork_interface = \"lo\"\nserver_join {{ retry_join = [{way:?}] }}\n}}"
    ));
    let (mut agent, classes) = (
        cluster.command(&["agent"]),
        std::ffi::CString::new(classes.to_str().expect("a plain path")).expect("a plain path"),
    );
    agent.env_clear().envs(
        ["AWS_EC2_METADATA_SERVICE_ENDPOINT", "GCE_METADATA_HOST", "AZURE_ENV_URL"].map(|name| (name, CLOUD)),
    );
    agent.env("DOCKER_HOST", "unix:///nonexistent");
    let pretend = move || {
        const NONE: Option<&std::ffi::CStr> = None;
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(NONE, c"/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
        Ok(mount(Some(&*classes), c"/sys/class", NONE, MsFlags::MS_BIND, NONE)?)
    };
    // SAFETY: between fork and exec this only makes system calls, on strings that were made before.
    unsafe { agent.pre_exec(pretend) };
    cluster.spawn_agent(&mut agent);
    cluster.await_node(cluster, "ready")["Attributes"].take()
}

/// A cloud gives no port, so the server has the usual one.
fn servers() -> Result<Cluster, Missing> {
    let cluster = Cluster::new(Release::Current)?;
    cluster.start_servers(1, "ports { rpc = 4647 }");
    Ok(cluster)
}

#[test]
fn a_program_names_the_servers_and_no_metadata_service_is_asked_elsewhere() {
    let (cluster, requests) = (need!(servers()), serve(&[]));
    write_executable(cluster.path("find"), "#!/bin/sh\necho 127.0.0.1:1 $1");
    let attributes =
        join(&cluster, &format!("exec={} 127.0.0.1", cluster.path("find").display()), ("sys_vendor", "QEMU"));
    assert!(
        !attributes.to_string().contains("platform.") && requests.lock().unwrap().is_empty(),
        "{attributes}"
    );
}

#[test]
fn on_aws_the_machines_role_lists_the_servers() {
    let cluster = need!(servers());
    serve(&[
        ("PUT /latest/api/token", "session"),
        (
            "/security-credentials/role session",
            r#"{"AccessKeyId": "AKID", "SecretAccessKey": "s", "Token": "temporary"}"#,
        ),
        ("/security-credentials/ session", "role"),
        ("/placement/region session", "eu-west-1"),
        ("/placement/availability-zone session", "eu-west-1a"),
        ("/instance-id session", "i-123"),
        (
            "DescribeInstances tag%3Arole Value.1=server Credential=AKID/ /eu-west-1/ec2/ temporary",
            "<r><reservationSet><item><instancesSet><item><privateIpAddress>127.0.0.1</privateIpAddress></item></instancesSet></item></reservationSet></r>",
        ),
    ]);
    let found = join(
        &cluster,
        &format!("provider=aws tag_key=role tag_value=server endpoint={CLOUD}"),
        ("sys_vendor", "Amazon EC2\n"),
    );
    assert_eq!(
        [&found["platform.aws.placement.availability-zone"], &found["unique.platform.aws.instance-id"]],
        ["eu-west-1a", "i-123"]
    );
}

#[test]
fn on_gce_the_service_account_lists_the_servers() {
    let cluster = need!(servers());
    serve(&[
        ("/service-accounts/default/token Google", r#"{"access_token": "granted"}"#),
        ("/project/project-id Google", "shop"),
        ("/instance/zone Google", "projects/1/zones/us-east1-b"),
        ("/instance/tags Google", r#"["web"]"#),
        (
            "/projects/shop/aggregated/instances granted",
            r#"{"items": {"zones/us-east1-b": {"instances": [{"tags": {"items": ["server"]}, "networkInterfaces": [{"networkIP": "127.0.0.1"}]}]}}}"#,
        ),
    ]);
    let found = join(
        &cluster,
        &format!("provider=gce tag_value=server zone_pattern=us-.* endpoint={CLOUD}"),
        ("product_name", "Google Compute Engine\n"),
    );
    assert_eq!([&found["platform.gce.zone"], &found["platform.gce.tag.web"]], ["us-east1-b", "true"]);
}

#[test]
fn on_azure_the_managed_identity_lists_the_servers() {
    let cluster = need!(servers());
    serve(&[
        ("/identity/oauth2/token metadata:", r#"{"access_token": "granted"}"#),
        ("/compute/subscriptionId metadata:", "sub"),
        ("/compute/location metadata:", "westeurope"),
        ("/compute/tagsList metadata:", r#"[{"name": "team", "value": "ops"}]"#),
        (
            "/subscriptions/sub/providers granted",
            r#"{"value": [{"tags": {"role": "server"}, "properties": {"ipConfigurations": [{"properties": {"privateIPAddress": "127.0.0.1"}}]}}]}"#,
        ),
    ]);
    let found = join(
        &cluster,
        &format!("provider=azure tag_name=role tag_value=server endpoint={CLOUD}"),
        ("chassis_asset_tag", "7783-7084-3265-9085-8269-3286-77\n"),
    );
    assert_eq!([&found["platform.azure.location"], &found["platform.azure.tag.team"]], ["westeurope", "ops"]);
}
