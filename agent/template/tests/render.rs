//! What the comparison with Nomad's client cannot show: waiting, limits and errors.

use serde_json::{Value, json};
use taskward_template::{Outcome, Query, Request, read_env, render};

fn key(path: &str) -> Query {
    Query::Key { path: path.into(), place: Vec::new() }
}

fn outcome(text: &str, answers: &[(Query, Value)]) -> Outcome {
    render(Request { text: text.into(), answers: answers.into(), ..Request::default() }).outcome
}

#[test]
fn one_pass_finds_all_lookups_and_a_missing_key_is_awaited() {
    let text = r#"{{ key "a" | parseInt | add 1 }} {{ keyOrDefault "b" "x" }}"#;
    let first = render(Request { text: text.into(), ..Request::default() });
    assert_eq!((first.outcome, first.used), (Outcome::Unanswered(key("a")), vec![key("a"), key("b")]));
    assert_eq!(outcome(text, &[(key("a"), Value::Null), (key("b"), Value::Null)]), Outcome::Absent(key("a")));
    assert_eq!(
        outcome(text, &[(key("a"), json!([{"Value": "NA=="}])), (key("b"), Value::Null)]),
        Outcome::Rendered("5 x".into())
    );
}

#[test]
fn a_failure_names_its_cause_and_no_secret() {
    let answers = [(
        Query::Variable { path: "v".into(), namespace: None, region: None },
        json!({"Items": {"k": "hunter2"}}),
    )];
    for (text, cause) in [
        ("\n{{ if false }}{{ nope }}{{ end }}", "line 2: `nope`"),
        ("{{ if }}", "line 1: a value is missing"),
        (r#"{{ (nomadVar "v").k.Value | parseInt }}"#, "`parseInt`"),
        ("A\n{{ if false }}B\nC", "line 2: this `if` has no `end`"),
        (r#"{{ sprig_fail (nomadVar "v").k.Value }}"#, "`sprig_fail`"),
        (r#"{{ 1 | divide 0 }}"#, "by zero"),
        (r#"{{ range $a, $b := (nomadVar "v").k }}{{ end }}"#, "range"),
        (r#"{{ range loop 1000000 }}12345{{ end }}"#, "more than 4 MiB"),
        (r#"{{ define "a" }}{{ template "a" }}{{ end }}{{ template "a" }}"#, "recursion"),
        (r#"{{ range loop 2000 }}{{ key (print .) }}{{ end }}"#, "more than 1000"),
    ] {
        let failure = outcome(text, &answers);
        let is_named =
            matches!(&failure, Outcome::Failed(said) if said.contains(cause) && !said.contains("hunter2"));
        assert!(is_named, "{text}: {failure:?}");
    }
}

#[test]
fn env_files_take_quotes_and_comments() {
    let text = "# note\nexport A = b c # why\r\nB=\"x\\n\\u003c#\"y'\\n#'\n\nC=\n";
    let expected = [("A", "b c"), ("B", "x\n<#y\\n#"), ("C", "")];
    assert_eq!(read_env(text), Ok(expected.map(|(name, value)| (name.into(), value.into())).into()));
    for (text, problem) in
        [("A=1\nhunter2", "line 2 has no `=`"), ("A=it's", "line 1 has a `'` that is not closed")]
    {
        assert_eq!(read_env(text), Err(problem.into()));
    }
}
