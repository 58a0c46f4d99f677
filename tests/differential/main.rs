//! Runs jobs on Taskward, and compares what they do with what they do on Nomad's client.
//!
//! `cargo xtask differential` sets the variables, and `docs/testing.md` describes the files.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `TASKWARD_CASES` | A folder of cases, if not the project's |
//! | `TASKWARD_ONLY` | Only the cases whose names contain this |
//! | `TASKWARD_NOMADS_ANSWERS` | `run` gets them from Nomad's client, and `record` also saves them |

mod attributes;
mod cases;
mod observe;
mod runner;
mod world;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use taskward_tests::{Missing, need, read, taskward};

use self::cases::{Answers, Case};
use self::world::{Client, World};

/// The end of the name of Taskward's own answer to a case that is meant to differ.
const OURS: &str = " on Taskward";

fn in_package(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The page of intended differences names each case that shows one.
fn is_meant_to_differ(case: &Case) -> bool {
    read(in_package("../docs/differences.md")).contains(&format!("`{}`", case.name))
}

/// Each client gets a thread, since a network namespace belongs to one.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn run(client: Client, folder: &Path, cases: &[Case]) -> Result<Answers, Missing> {
    on_own_thread(|| World::with(client, folder, |world| runner::run(world, cases)))
}

#[test]
fn every_case_gives_nomads_answer() {
    let folder =
        std::env::var_os("TASKWARD_CASES").map_or_else(|| in_package("differential/cases"), PathBuf::from);
    let (only, source) =
        ["TASKWARD_ONLY", "TASKWARD_NOMADS_ANSWERS"].map(|name| std::env::var(name).ok()).into();
    let mut cases = cases::find(&folder);
    let mut expected = cases::recorded(&cases);
    cases.retain(|case| only.as_ref().is_none_or(|part| case.name.contains(part)));
    assert!(!cases.is_empty(), "no case was found in {}", folder.display());

    if source.is_some() {
        expected.extend(need!(run(Client::Nomad, &folder, &cases)));
    }
    let ours = need!(run(Client::Taskward, &folder, &cases));
    if source.as_deref() == Some("record") {
        let own = cases.iter().filter(|case| is_meant_to_differ(case));
        expected.extend(own.map(|case| (format!("{}{OURS}", case.name), ours[&case.name].clone())));
        cases::record(&cases::find(&folder), &expected);
    }

    let faults: BTreeMap<_, _> = cases
        .iter()
        .filter_map(|case| Some((&case.name, judge(case, &expected, &ours[&case.name])?)))
        .collect();
    faults.iter().for_each(|(name, fault)| eprintln!("== {name}\n{fault}"));
    assert!(faults.is_empty(), "{} of {} cases differ", faults.len(), cases.len());
    eprintln!("All {} cases agree.", cases.len());
}

#[test]
fn validate_accepts_every_job_that_nomad_runs() {
    let cases = cases::find(&in_package("differential/cases"));
    let (answers, directory) = (cases::recorded(&cases), tempfile::tempdir().expect("a directory"));
    let file = directory.path().join("job.hcl");
    for case in cases.iter().filter(|case| {
        answers[&case.name].lines().any(|line| line == "complete") && !is_meant_to_differ(case)
    }) {
        std::fs::write(&file, &case.job).expect("write a job");
        let output = Command::new(taskward()).arg("validate").arg(&file).output().expect("run taskward");
        assert!(output.status.success(), "{}: {}", case.name, String::from_utf8_lossy(&output.stderr));
    }
}

fn judge(case: &Case, expected: &Answers, ours: &str) -> Option<String> {
    let Some(nomads) = expected.get(&case.name) else {
        return Some("It has no answer. Run `cargo xtask differential --record`.".into());
    };
    let own = expected.get(&format!("{}{OURS}", case.name)).filter(|_| is_meant_to_differ(case));
    match own {
        Some(own) if own == nomads => {
            Some("It no longer differs, as docs/differences.md says that it does.".into())
        }
        Some(own) => (own != ours).then(|| contrast(["recorded", "now"], own, ours)),
        None => (nomads != ours).then(|| contrast(["Nomad", "Taskward"], nomads, ours)),
    }
}

fn contrast([first, second]: [&str; 2], theirs: &str, ours: &str) -> String {
    similar::TextDiff::from_lines(theirs, ours)
        .unified_diff()
        .context_radius(1)
        .header(first, second)
        .to_string()
}
