//! Compares `taskward validate --json` with `nomad job run -output`. Neither runs the job.
//!
//! The only licence taken is that a field which is `null` on one side may be absent on the other.
//! A zero, a `false` or an empty list must be on both.

use std::collections::BTreeSet;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::nomad;

#[derive(clap::Args)]
pub struct Args {
    /// Searched, with its subfolders, for *.hcl, *.nomad and *.json
    dir: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    folder(&args.dir)
}

/// Fails if the two disagree about any job file under `dir`.
pub fn folder(dir: &Path) -> Result<()> {
    let mut files = Vec::new();
    find_jobs(dir, &mut files)?;
    files.sort();
    ensure!(!files.is_empty(), "there is no *.hcl, *.nomad or *.json file under {}", dir.display());
    let (nomad, taskward) = (nomad::ensure(nomad::VERSION)?, crate::executables::build_taskward()?);

    let (mut agree, mut random, mut refused, mut differ) = (0, 0, 0, 0);
    for file in &files {
        let name = file.display();
        match compare(&nomad, &taskward, file).with_context(|| format!("compare {name}"))? {
            Verdict::Agree => agree += 1,
            Verdict::AgreeButForRandom(paths) => {
                random += 1;
                println!("{name}: random in Nomad too, so compared by length: {}", paths.join(" "));
            }
            Verdict::BothRefuse => {
                refused += 1;
                println!("{name}: refused by both");
            }
            Verdict::Differ(lines) => {
                differ += 1;
                println!("{name}: DIFFERS");
                lines.iter().flat_map(|line| line.lines()).for_each(|line| println!("    {line}"));
            }
        }
    }
    println!(
        "{} files: {agree} agree, {random} agree but for random values, {refused} refused by both, {differ} differ",
        files.len()
    );
    ensure!(differ == 0, "{differ} of {} files differ from Nomad {}", files.len(), nomad::VERSION);
    Ok(())
}

fn find_jobs(dir: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    for entry in std::fs::read_dir(dir).with_context(|| format!("list {}", dir.display()))? {
        let entry = entry?;
        let path = entry.path();
        if entry.file_type()?.is_dir() {
            find_jobs(&path, files)?;
        } else if path.is_file()
            && path.extension().is_some_and(|end| end == "hcl" || end == "nomad" || end == "json")
        {
            files.push(path);
        }
    }
    Ok(())
}

enum Verdict {
    Agree,
    AgreeButForRandom(Vec<String>),
    BothRefuse,
    Differ(Vec<String>),
}

fn compare(nomad: &Path, taskward: &Path, file: &Path) -> Result<Verdict> {
    let file = std::path::absolute(file)?;
    // Both resolve `file("...")` from the working directory.
    let dir = file.parent().context("a file has a folder")?;
    let ours = Command::new(taskward).args(["validate", "--json"]).arg(&file).current_dir(dir).output()?;
    let theirs = ask_nomad(nomad, &file, dir)?;
    let said =
        |who: &str, output: &Output| format!("{who}: {}", String::from_utf8_lossy(&output.stderr).trim_end());
    // A signal, or Rust's exit status for a panic, is no refusal.
    if ours.status.code().is_none_or(|code| code == 101) {
        return Ok(Verdict::Differ(vec![said("taskward crashed", &ours)]));
    }
    // What counts is whether a job is printed: `validate` may go on to find that it makes no sense.
    let (theirs, ours) = match (job_in(&theirs), job_in(&ours)) {
        (Some(theirs), Some(ours)) => (theirs, ours),
        (None, None) => return Ok(Verdict::BothRefuse),
        (None, Some(_)) => return Ok(Verdict::Differ(vec![said("only Nomad refuses it", &theirs)])),
        (Some(_), None) => return Ok(Verdict::Differ(vec![said("only Taskward refuses it", &ours)])),
    };
    let found = differences(&theirs, &ours);
    if found.is_empty() {
        return Ok(Verdict::Agree);
    }

    let again = job_in(&ask_nomad(nomad, &file, dir)?).context("Nomad refused it the second time")?;
    let unstable: BTreeSet<String> = differences(&theirs, &again).into_iter().collect();
    let length = |job: &Value, path: &str| job.pointer(path).and_then(Value::as_str).map(str::len);
    let (random, real): (Vec<_>, Vec<_>) = found.into_iter().partition(|path| {
        unstable.contains(path)
            && length(&ours, path).is_some()
            && length(&ours, path) == length(&theirs, path)
    });
    let show = |job: &Value, path: &str| job.pointer(path).map_or("nothing".to_owned(), Value::to_string);
    let lines = real.iter().map(|path| {
        format!("{path}\n  nomad:    {}\n  taskward: {}", show(&theirs, path), show(&ours, path))
    });
    Ok(if real.is_empty() { Verdict::AgreeButForRandom(random) } else { Verdict::Differ(lines.collect()) })
}

/// Taskward promises that a byte order mark and CRLF change nothing, so Nomad is given the file without them.
fn ask_nomad(nomad: &Path, file: &Path, dir: &Path) -> Result<Output> {
    let mut bytes = std::fs::read(file)?;
    if let Ok(text) = std::str::from_utf8(&bytes) {
        bytes = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").into_bytes();
    }
    let mut input = tempfile::tempfile()?;
    input.write_all(&bytes)?;
    input.rewind()?;
    let mut command = nomad::command(nomad);
    command.args(["job", "run", "-output"]).args(is_api_json(&bytes).then_some("-json")).arg("-");
    command.stdin(input).current_dir(dir).output().with_context(|| format!("start {}", nomad.display()))
}

/// Without `-json`, Nomad reads JSON as HCL's own JSON syntax, which starts with a `job` block.
fn is_api_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<Value>(bytes).is_ok_and(|document| {
        let job = &document["job"];
        job.is_null() || job.as_object().is_some_and(|fields| fields.values().any(Value::is_string))
    })
}

fn job_in(output: &Output) -> Option<Value> {
    serde_json::from_slice(&output.stdout).ok()
}

/// The JSON pointers at which two jobs differ.
fn differences(left: &Value, right: &Value) -> Vec<String> {
    let mut found = Vec::new();
    walk(Some(left), Some(right), "", &mut found);
    found
}

fn walk(left: Option<&Value>, right: Option<&Value>, path: &str, found: &mut Vec<String>) {
    // These hold what the author wrote, so a null in them is a value.
    let free_form = path.contains("/Config/") || path.contains("/Policy/");
    match (left, right) {
        (Some(Value::Object(left)), Some(Value::Object(right))) => {
            for key in left.keys().chain(right.keys()).collect::<BTreeSet<_>>() {
                let step = key.replace('~', "~0").replace('/', "~1");
                walk(left.get(key), right.get(key), &format!("{path}/{step}"), found);
            }
        }
        (Some(Value::Array(left)), Some(Value::Array(right))) => {
            for index in 0..left.len().max(right.len()) {
                walk(left.get(index), right.get(index), &format!("{path}/{index}"), found);
            }
        }
        (Some(Value::Null), None) | (None, Some(Value::Null)) if !free_form => {}
        // Go prints a whole float without its point.
        (Some(Value::Number(left)), Some(Value::Number(right)))
            if (left.is_f64() || right.is_f64()) && left.as_f64() == right.as_f64() => {}
        _ if left == right => {}
        _ => found.push(path.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::differences;

    #[test]
    fn only_null_counts_as_unset() {
        let nomad =
            json!({"Region": null, "Attempts": 0, "Sticky": false, "Tags": [], "Config": {"a/b": null}});
        assert_eq!(
            differences(&nomad, &json!({"Config": {}})),
            ["/Attempts", "/Config/a~1b", "/Sticky", "/Tags"]
        );
    }

    #[test]
    fn large_whole_numbers_are_compared_exactly() {
        assert_eq!(
            differences(&json!([2, 9007199254740993_i64]), &json!([2.0, 9007199254740992_i64])),
            ["/1"]
        );
    }
}
