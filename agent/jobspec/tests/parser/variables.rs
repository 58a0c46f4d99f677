use serde_json::{Value, json};
use taskward_jobspec::{Options, parse_bytes};

use crate::{assert_mentions, config, holding};

const DECLARATIONS: &str = r#"
variable "tags" { default = ["a"] }
variable "port" {
  type = number
  validation {
    condition     = var.port > 0
    error_message = "The port must be positive."
  }
}
"#;

fn values(env: &[(&str, &str)], files: &[&str], vars: &[(&str, &str)]) -> Result<Value, String> {
    let dir = tempfile::tempdir().unwrap();
    let owned = |pairs: &[(&str, &str)]| {
        pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
    };
    let mut options = Options { is_shared: false, env: owned(env), vars: owned(vars), var_files: Vec::new() };
    for (index, text) in files.iter().enumerate() {
        options.var_files.push(dir.path().join(format!("{index}.vars")));
        std::fs::write(&options.var_files[index], text).unwrap();
    }
    let text = DECLARATIONS.to_owned() + &holding("[var.port, var.tags]");
    let parsed = parse_bytes("job.hcl", text.as_bytes(), &options).map_err(|error| error.to_string())?;
    Ok(config(&parsed.job)["value"].clone())
}

#[test]
fn flags_beat_files_which_beat_the_environment() {
    let env = [("NOMAD_VAR_port", "1"), ("NOMAD_VAR_other", "x")];
    let files = ["port = 2\ntags = [\"hcl\"]", r#"{"port": "3", "tags": ["${json}"]}"#];
    assert_eq!(values(&env, &[], &[]), Ok(json!([1, ["a"]])));
    assert_eq!(values(&env, &files[..1], &[]), Ok(json!([2, ["hcl"]])));
    assert_eq!(values(&env, &files, &[]), Ok(json!([3, ["${json}"]])));
    assert_eq!(values(&env, &files, &[("port", "4"), ("tags", "[5]")]), Ok(json!([4, ["5"]])));
}

#[test]
fn a_missing_or_wrong_value_says_where_it_came_from() {
    assert_mentions(&values(&[], &[], &[]).unwrap_err(), &["job.hcl:3:", "--var port="]);
    assert_mentions(&values(&[], &[], &[("port", "0")]).unwrap_err(), &["job.hcl:6:", "must be positive"]);
    assert_mentions(
        &values(&[], &[], &[("prot", "1")]).unwrap_err(),
        &["--var prot", "did you mean `port`?"],
    );
    assert_mentions(
        &values(&[("NOMAD_VAR_port", "x")], &[], &[]).unwrap_err(),
        &["NOMAD_VAR_port", "a number"],
    );
    assert_mentions(&values(&[], &["\nport = max(1)"], &[]).unwrap_err(), &["0.vars:2:", "cannot call"]);
}
