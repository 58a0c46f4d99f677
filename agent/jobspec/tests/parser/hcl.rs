use serde_json::json;
use taskward_jobspec::{DurationError, Level, Options, parse_bytes, parse_duration};

use crate::{SAMPLES, assert_mentions, config, holding, job, parse};

#[test]
fn a_small_job_has_nomads_fields_and_no_defaults() {
    let text = "job \"web\" {\n group \"g\" {\n count = 0\n task \"t\" {\n driver = \"exec\"\n kill_timeout = \"1.5s\"\n}\n}\n}";
    let task = json!({"Name": "t", "Driver": "exec", "KillTimeout": 1_500_000_000, "User": "", "Leader": false,
        "ShutdownDelay": 0, "KillSignal": "", "Kind": ""});
    let groups = json!([{"Name": "g", "Count": 0, "Tasks": [task]}]);
    assert_eq!(job(text), json!({"ID": "web", "Name": "web", "Dispatched": false, "TaskGroups": groups}));
}

#[test]
fn shorthands_and_inheritance_are_resolved() {
    let job = job(SAMPLES[0]);
    for (pointer, expected) in [
        ("/Priority", json!(70)),
        ("/Meta", json!({"a.b": "1", "c": "true"})),
        ("/Periodic/SpecType", json!("cron")),
        ("/Constraints/0", json!({"LTarget": "", "Operand": "distinct_hosts", "RTarget": "false"})),
        ("/Constraints/1", json!({"LTarget": "${meta.rack}", "Operand": "distinct_property", "RTarget": ""})),
        ("/TaskGroups/0/Name", json!("alone")),
        ("/TaskGroups/0/Tasks/0/Vault/Role", json!("job")),
        (
            "/TaskGroups/1/RestartPolicy",
            json!({"Attempts": 0, "Delay": 1500, "Interval": 3_723_500_000_000_i64}),
        ),
        ("/TaskGroups/1/Networks/0/ReservedPorts/0/Label", json!("fixed")),
        ("/TaskGroups/1/Networks/0/DynamicPorts/1/To", json!(-1)),
        ("/TaskGroups/1/Tasks/0/Vault/Env", json!(false)),
        ("/TaskGroups/1/Tasks/0/Secrets/1/Name", json!("shared")),
        ("/TaskGroups/1/Tasks/0/Templates/0/Perms", json!("0644")),
        ("/TaskGroups/1/Tasks/0/Config/in_place", json!([{"a": {"b": 1}}])),
        ("/TaskGroups/1/Tasks/0/Config/from_local", json!({"team": "web"})),
        ("/TaskGroups/1/Tasks/0/Config/labelled", json!([{"a": [{"b": [{"c": 1}]}]}])),
        ("/TaskGroups/1/Tasks/1/Identity/Name", json!("default")),
    ] {
        assert_eq!(job.pointer(pointer), Some(&expected), "{pointer}");
    }
    assert_eq!(job.pointer("/TaskGroups/1/Tasks/0/Config/nothing"), None);
    assert_eq!(job.pointer("/TaskGroups/1/Tasks/0/Config/mount/0"), Some(&json!({"target": null})));
}

#[test]
fn dynamic_blocks_nest_and_heredocs_lose_their_indentation() {
    let job = job(SAMPLES[1]);
    assert_eq!(job["TaskGroups"][1]["Name"], "10-10");
    assert_eq!(job["TaskGroups"][2]["Meta"], json!({"first": "true"}));
    assert_eq!(job["TaskGroups"][3]["Networks"][0]["ReservedPorts"][0]["Value"], 80);
    assert_eq!(job["TaskGroups"][3]["Tasks"][0]["Config"]["args"], json!(["b", 0]));
    assert_eq!(config(&job)["variables"][0], "LATE-north");
    assert_eq!(config(&job)["indented"], "first\n  north\n\n      \t\n${NOMAD_TASK_DIR}/x ${HOME}\n");
}

#[test]
fn expressions_and_functions_give_nomads_answers() {
    for (expression, expected) in [
        ("1 + 2 * 3 - 4", json!(3)),
        (r#""${0.1 + 0.2} ${12345678901234567890 + 1}""#, json!("0.3 12345678901234567891")),
        (r#"true ? 1 : "a""#, json!("1")),
        (r#""${attr.a["b"]} ${ c } $${d}""#, json!(r#"${attr.a["b"]} ${ c } ${d}"#)),
        (r#""%{ for x in [1, 2] ~} ${x}%{ if x < 2 },%{ endif }%{ endfor }""#, json!("1,2")),
        (r#"{ for x in ["a", "a"] : x => 1... }"#, json!({"a": [1, 1]})),
        ("[{ a = 1 }, { a = 2 }][*].a", json!([1, 2])),
        ("try([][0], setunion([10, 2], [2]))", json!([2, 10])),
        (r#"setproduct([1, 2], ["a"])"#, json!([[1, "a"], [2, "a"]])),
        (r#"format("%05.1f %-3s| %x %v", 2.25, "a", 255, 1000000)"#, json!("002.2 a  | ff 1e+06")),
        (r#"formatdate("EEE D MMM YY", timeadd("2030-01-31T23:00:00Z", "1h"))"#, json!("Fri 1 Feb 30")),
        (r#"regex_replace("é1", "\\w", "<$0>")"#, json!("é<1>")),
        (r#"jsonencode({ b = "<", a = [1.5] })"#, json!(r#"{"a":[1.5],"b":"\u003c"}"#)),
        (r#"yamlencode({ a = [1, { b = "c\n" }] })"#, json!("\"a\":\n- 1\n- \"b\": |\n    c\n")),
        (r#"yamldecode("a: [on, '1', 0x10]")"#, json!({"a": [true, "1", 16]})),
        (r#"cidrsubnets("10.0.0.0/8", 4, 8, 4)"#, json!(["10.0.0.0/12", "10.16.0.0/16", "10.32.0.0/12"])),
        (r#"md5("a")"#, json!("0cc175b9c0f1b6a831c399e269772661")),
        (r#"uuidv5("dns", "example.com")"#, json!("cfbff0d1-9375-5685-968c-48ce8b15ae17")),
        (r#"file("tests/jobs/files/a.txt")"#, json!("hello\n")),
        (r#"fileset("tests/jobs/files", "**/*.txt")"#, json!(["a.txt", "sub/b.txt"])),
        ("uuidv4() == uuidv4()", json!(false)),
    ] {
        assert_eq!(config(&job(&holding(expression)))["value"], expected, "{expression}");
    }
    assert_eq!(config(&job(SAMPLES[2]))["hashes"][4], "secret");
}

#[test]
fn bcrypt_makes_a_hash_of_the_password() {
    let job = job(&holding(r#"bcrypt("password", 4)"#));
    assert!(bcrypt::verify("password", config(&job)["value"].as_str().unwrap()).unwrap());
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    for sample in SAMPLES {
        let windows = format!("\u{feff}{}", sample.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(job(&windows), job(sample));
        assert_eq!(parse_bytes("job.hcl", &utf16, &Options::default()).unwrap().job, job(sample));
    }
}

#[test]
fn a_finding_is_placed_at_its_field_or_the_nearest_block() {
    let text =
        "job \"j\" {\n group \"g\" {}\n task \"t\" {\n  driver = \"qemu\"\n  config {\n   a = 1\n  }\n }\n}";
    let parsed = parse(text).unwrap();
    let at = |pointer| parsed.render(Level::Warning, pointer, "no such driver", Some("use exec"));
    let driver = at("/TaskGroups/0/Tasks/0/Driver");
    assert_mentions(
        &driver,
        &["warning: no such driver", "job.hcl:4:3", "driver = \"qemu\"", "help: use exec"],
    );
    assert_mentions(&at("/TaskGroups/0/Tasks/0/Config/a"), &["job.hcl:6:4"]);
    assert_mentions(&at("/TaskGroups/1/Count"), &["job.hcl:2:2"]);
}

#[test]
fn what_nomad_drops_silently_gets_a_warning() {
    let warnings = parse(SAMPLES[0]).unwrap().warnings().join("\n");
    assert_mentions(&warnings, &["operator = \"is_set\"", "its own secrets twice"]);
    assert_mentions(&parse(&holding("\"${a}}\"")).unwrap().warnings()[0], &["`${a}}`"]);
    assert_eq!(parse(SAMPLES[3]).unwrap().warnings(), [""; 0]);
}

#[test]
fn durations_follow_go() {
    for (text, nanoseconds) in
        [("0", 0), ("-1.5h", -5_400_000_000_000), ("1m.5s", 60_500_000_000), ("+2µs", 2000)]
    {
        assert_eq!(parse_duration(text), Ok(nanoseconds));
    }
    assert_eq!(parse_duration(""), Err(DurationError::Malformed(String::new())));
    assert_eq!(parse_duration("5"), Err(DurationError::MissingUnit("5".into())));
    assert_eq!(parse_duration("1d"), Err(DurationError::UnknownUnit("1d".into())));
    assert_eq!(parse_duration("2562048h"), Err(DurationError::Overflow("2562048h".into())));
}
