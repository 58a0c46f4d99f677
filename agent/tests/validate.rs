//! `validate` through the real binary. It needs neither an agent nor root.

use std::io::Write;
use std::process::{Command, Stdio};

const HELLO: &str = include_str!("../../examples/hello.nomad.hcl");

/// Whether it succeeded, and its standard output and error.
fn validate(text: &str, flags: &[&str]) -> (bool, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_taskward"));
    command
        .args(["validate", "-"])
        .args(flags)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().expect("the binary starts");
    child.stdin.take().expect("it is piped").write_all(text.as_bytes()).expect("it reads its input");
    let output = child.wait_with_output().expect("it ends");
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    (output.status.success(), text(&output.stdout), text(&output.stderr))
}

#[test]
fn the_example_is_valid_and_asks_for_nothing_that_we_lack() {
    assert_eq!(validate(HELLO, &[]), (true, "The job is valid.\n".into(), String::new()));
}

#[test]
fn its_json_reads_back_as_the_same_job() {
    let (_, json, _) = validate(HELLO, &["--json", "--var", "name=you"]);
    assert!(json.contains("Hello, you!"), "{json}");
    assert_eq!(validate(&json, &["--json"]), (true, json, String::new()));
}

#[test]
fn a_byte_order_mark_and_windows_line_ends_change_nothing() {
    let saved_on_windows = format!("\u{feff}{}", HELLO.replace('\n', "\r\n"));
    assert_eq!(validate(&saved_on_windows, &["--json"]), validate(HELLO, &["--json"]));
}

#[test]
fn what_we_lack_is_a_warning_with_its_name_and_line() {
    let job = HELLO.replace("restart {", "service { kind = \"x\" }\nrestart {");
    let (valid, _, warnings) = validate(&job, &[]);
    assert!(valid && warnings.contains("does not support `kind`") && warnings.contains(":17:"), "{warnings}");
}

#[test]
fn an_invalid_job_fails_with_its_line_and_a_likely_fix() {
    let (valid, _, errors) = validate(&HELLO.replacen("command =", "comand =", 1), &[]);
    assert!(!valid && errors.contains(":25:") && errors.contains("did you mean `command`?"), "{errors}");
}
