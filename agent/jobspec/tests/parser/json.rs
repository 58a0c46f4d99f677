use serde_json::json;
use taskward_jobspec::{Level, parse_json};

use crate::{SAMPLES, assert_mentions, config, job, parse};

#[test]
fn a_parsed_job_reads_back_unchanged_with_or_without_the_wrapper() {
    for job in SAMPLES.map(job) {
        assert_eq!(parse_json(job.to_string().as_bytes()).unwrap(), job);
        assert_eq!(parse(&json!({"Job": job}).to_string()).unwrap().job, job);
    }
}

#[test]
fn keys_are_respelt_and_leftovers_of_an_export_are_dropped() {
    let export = br#"{"job": {"id": "a", "Region": null, "VaultToken": "x", "Gone": "", "Version": 3,
        "taskgroups": [{"COUNT": 0, "meta": {"keep": "case"}}]}, "EnforceIndex": true}"#;
    let groups = json!([{"Count": 0, "Meta": {"keep": "case"}}]);
    assert_eq!(
        parse_json(export).unwrap(),
        json!({"ID": "a", "Version": 3, "Dispatched": false, "TaskGroups": groups})
    );
}

#[test]
fn a_mistake_shows_its_line_and_a_fix() {
    for (mistake, fix) in [
        (r#""Count": "1""#, "remove the quotes"),
        (r#""ShutdownDelay": "5s""#, "write 5000000000"),
        (r#""Cuont": 1"#, "did you mean `Count`?"),
        (r#""restart": {"Attempts": 1}"#, "in JSON this is `RestartPolicy`"),
        (r#""Tasks": [null]"#, "must be an object"),
        (r#""Count": 1,"#, "remove the comma"),
    ] {
        let text = format!("{{\"Job\": {{\n\"TaskGroups\": [\n{{{mistake}}}]}}}}");
        assert_mentions(&parse_json(text.as_bytes()).unwrap_err().to_string(), &["<job>:3:", fix]);
    }
}

#[test]
fn in_a_file_an_unknown_field_is_a_warning_and_findings_are_placed() {
    let parsed = parse("{\"id\": \"a\",\n\"Nmae\": \"b\",\n\"taskgroups\": [{},\n{\"count\": 2}]}").unwrap();
    assert_mentions(&parsed.warnings()[0], &["job.hcl:2:", "did you mean `Name`?"]);
    assert_mentions(&parsed.render(Level::Error, "/TaskGroups/1/Count", "m", None), &["job.hcl:4:11"]);
    assert_mentions(&parsed.render(Level::Error, "/TaskGroups/1/Name", "m", None), &["job.hcl:4:1\n"]);
}

#[test]
fn only_a_file_may_use_hcls_json_syntax() {
    assert_eq!(*config(&job(SAMPLES[4])), json!({"image": "A:1", "labels": {"a": 1}}));
    assert_mentions(&parse_json(SAMPLES[4].as_bytes()).unwrap_err().to_string(), &["unknown field `json`"]);
    assert_mentions(&parse_json(SAMPLES[0].as_bytes()).unwrap_err().to_string(), &["invalid JSON"]);
}
