use serde_json::{Value, json};

use super::*;

fn job_with(pointer: &str, key: &str, value: Value) -> Value {
    let task = json!({"Name": "t", "Driver": "raw_exec", "Config": {"command": "true"}});
    let mut job = json!({"ID": "j", "TaskGroups": [{"Name": "g", "Tasks": [task]}]});
    job.pointer_mut(pointer).unwrap()[key] = value;
    job
}

const GROUP: &str = "/TaskGroups/0";
const TASK: &str = "/TaskGroups/0/Tasks/0";

fn only_task(job: &Job) -> &Task {
    job.groups[0].tasks.values().next().unwrap()
}

#[test]
fn defaults_are_nomads() {
    for (kind, attempts, interval) in [("service", 2, 1800), ("system", 2, 1800), ("batch", 3, 86_400)] {
        let (job, findings) = Job::read(&job_with("", "Type", json!(kind)));
        assert_eq!(findings, []);
        let (interval, delay) = (Duration::from_secs(interval), Duration::from_secs(15));
        let task = only_task(&job);
        assert_eq!(
            task.restart,
            RestartPolicy { attempts, interval, delay, mode: RestartMode::Fail, renders_templates: false }
        );
        assert_eq!((task.kill_signal, task.kill_timeout), (Signal(2), Duration::from_secs(5)));
        assert_eq!((job.groups[0].count, task.logs), (1, Some(Logs { max_files: 10, max_file_mb: 10 })));
    }
}

#[test]
fn a_tasks_restart_block_overrides_its_groups_field_by_field() {
    let mut json = job_with(GROUP, "RestartPolicy", json!({"Attempts": 5, "Delay": 1_000_000_000}));
    json.pointer_mut(TASK).unwrap()["RestartPolicy"] = json!({"Attempts": 0});
    let restart = only_task(&Job::read(&json).0).restart;
    assert_eq!((restart.attempts, restart.delay), (0, Duration::from_secs(1)));
}

#[test]
fn each_problem_is_named_at_its_place() {
    use Severity::{Invalid, Unsupported, Warning};
    let twice = json!([{"ReservedPorts": [{"Label": "a", "Value": 80}, {"Label": "b", "Value": 80}]}]);
    let cases = [
        (TASK, "CSIPluginConfig", json!({"ID": "p"}), Invalid, "/CSIPluginConfig/Type", "monolith"),
        (TASK, "Templates", json!([{"EmbeddedTmpl": "x"}]), Invalid, "/Templates/0", "`destination`"),
        (
            TASK,
            "Services",
            json!([{"Name": "a", "PortLabel": "x"}]),
            Invalid,
            "/Services/0/PortLabel",
            "no port",
        ),
        (
            GROUP,
            "Services",
            json!([{"Name": "a", "Connect": {}}]),
            Unsupported,
            "/Services/0/Connect",
            "`connect`",
        ),
        (TASK, "Vault", json!({"Cluster": "b"}), Unsupported, "/Vault/Cluster", "second Vault"),
        (TASK, "FutureThing", json!(1), Unsupported, "/FutureThing", "`future_thing`"),
        (TASK, "Resources", json!({"IOPS": 50}), Warning, "/Resources/IOPS", "no effect"),
        (TASK, "Resources", json!({"CPU": 50, "Cores": 1}), Invalid, "/Resources", "not both"),
        (TASK, "Resources", json!({"MemoryMaxMB": 50}), Invalid, "/Resources/MemoryMaxMB", "below `memory`"),
        (
            GROUP,
            "Volumes",
            json!({"v": {"Type": "csi", "Source": "s", "AttachmentMode": "file-system"}}),
            Invalid,
            "/Volumes/v/AccessMode",
            "access_mode",
        ),
        (GROUP, "Networks", json!([{"Mode": "mesh"}]), Unsupported, "/Networks/0/Mode", "mesh"),
        (TASK, "KillSignal", json!("TERM"), Invalid, "/KillSignal", "not a signal"),
        (TASK, "Config", json!({"command": "x", "arg": []}), Invalid, "/Config/arg", "no setting `arg`"),
        (TASK, "Name", json!("../x"), Invalid, "", "slash"),
        (GROUP, "Count", json!(-1), Invalid, "/Count", "not -1"),
        (GROUP, "Update", json!({"AutoPromote": true}), Invalid, "/Update/AutoPromote", "`canary`"),
        (GROUP, "Update", json!({"HealthyDeadline": 1}), Invalid, "/Update", "below healthy_deadline"),
        (GROUP, "ReschedulePolicy", json!({"Attempts": 1}), Invalid, "/ReschedulePolicy", "ambiguous"),
        (TASK, "DispatchPayload", json!({"File": "../x"}), Invalid, "/DispatchPayload/File", "beneath"),
        (GROUP, "Networks", twice, Invalid, "/Networks/0/ReservedPorts/1", "80 is used twice"),
        (GROUP, "RestartPolicy", json!({"Attempts": 500}), Invalid, "/RestartPolicy", "do not fit in 30m0s"),
    ];
    for (parent, key, value, severity, place, text) in cases {
        let (_, findings) = Job::read(&job_with(parent, key, value));
        let [finding] = &findings[..] else { panic!("{key}: {findings:?}") };
        assert_eq!((finding.severity, &finding.pointer), (severity, &format!("{parent}{place}")));
        assert!(finding.message.contains(text), "{finding:?}");
    }
}

#[test]
fn each_problem_of_a_docker_config_is_named_at_its_place() {
    for (key, value, place, text) in [
        ("image", json!("../x"), "/image", "not the name of an image"),
        ("imag", json!("x"), "/imag", "no setting `imag`"),
        ("isolation", json!("hyperv"), "/isolation", "does not support docker's `isolation`"),
        ("command", json!("sleep "), "/command", "end with a space"),
        ("ports", json!(["http"]), "/ports", "labelled \"http\""),
        ("port_map", json!([{"http": 80}]), "/port_map", "own `network` block"),
        ("volumes", json!(["/only"]), "/volumes/0", "source:/target"),
        ("cap_add", json!(["net_rw"]), "/cap_add", "not a Linux capability"),
        ("mount", json!([{"type": "bind", "target": "/t"}]), "/mount/0", "no `source`"),
        ("labels", json!(["a=b"]), "/labels/0", "must be a block"),
        ("privileged", json!("yes"), "/privileged", "true or false"),
    ] {
        let mut job = job_with(TASK, "Driver", json!("docker"));
        let config = &mut job.pointer_mut(TASK).unwrap()["Config"];
        *config = json!({"image": "${meta.image}", "shm_size": "${SIZE}", "auth": null, "mounts": []});
        config[key] = value;
        let [finding] = &Job::read(&job).1[..] else { panic!("{key}: {:?}", Job::read(&job).1) };
        assert_eq!(finding.pointer, format!("{TASK}/Config{place}"));
        assert!(finding.message.contains(text), "{finding:?}");
    }
}

#[test]
fn the_zeroes_of_an_export_ask_for_nothing() {
    for (key, value) in [("Services", json!([])), ("Leader", json!(false)), ("ShutdownDelay", json!(0))] {
        assert_eq!(Job::read(&job_with(TASK, key, value)).1, []);
    }
}

#[test]
fn a_star_stands_for_any_text() {
    for (pattern, text, expected) in [
        ("*", "", true),
        ("dc*", "dc1", true),
        ("dc", "dc1", false),
        ("a*a", "a", false),
        ("*b*d", "abcd", true),
        ("X*_*X", "X_X", true),
        ("X*_*X", "XX", false),
    ] {
        assert_eq!(matches_pattern(pattern, text), expected, "{pattern} on {text}");
    }
}
