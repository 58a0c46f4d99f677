//! Reads cases, and reads and writes their answers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::json;
use taskward_tests::{names, read};

/// What was observed of each case, by its name.
pub type Answers = BTreeMap<String, String>;

pub struct Case {
    /// The stem of its file, and for one of several in a file also a slash and its own name.
    pub name: String,
    pub job: String,
    /// Whether the job is a file of its own, whose paths are relative to its folder.
    pub is_file: bool,
    pub file: PathBuf,
}

impl Case {
    pub fn job_id(&self) -> String {
        self.name.replace('/', "-")
    }

    /// The shell script to run once the tasks have started.
    pub fn script(&self) -> String {
        let lines = self.job.lines().filter_map(|line| line.trim_start().strip_prefix("# then: "));
        lines.map(|line| format!("{line}\n")).collect()
    }
}

pub fn find(folder: &Path) -> Vec<Case> {
    let mut cases = Vec::new();
    for name in names(folder) {
        let file = folder.join(&name);
        if let Some(stem) = name.strip_suffix(".nomad.hcl").or(name.strip_suffix(".nomad")) {
            cases.push(Case { name: stem.into(), job: read(&file), is_file: true, file });
        } else if let Some(stem) = name.strip_suffix(".cases") {
            for (header, body) in sections(&read(&file)) {
                let (kind, name) = header.split_once(' ').unwrap_or_else(|| panic!("{header:?} has no kind"));
                let name = format!("{stem}/{name}");
                assert!(cases.iter().all(|case: &Case| case.name != name), "{name} is given twice");
                cases.push(Case {
                    name,
                    job: job(kind, body.trim_end()),
                    is_file: false,
                    file: file.clone(),
                });
            }
        }
    }
    cases
}

/// Each line that starts with `== `, and the text up to the next.
fn sections(text: &str) -> Vec<(String, String)> {
    let section = |part: &str| {
        let (header, body) = part.split_once('\n').unwrap_or((part, ""));
        (header.trim().to_owned(), format!("{}\n", body.trim_end()))
    };
    format!("\n{text}").split("\n== ").skip(1).map(section).collect()
}

fn quoted(text: &str) -> String {
    json!(text).to_string().replace("${", "$${").replace("%{", "%%{")
}

/// Makes a whole job of a part of one.
fn job(kind: &str, body: &str) -> String {
    let expand = |line: &str| match line.trim_start().strip_prefix("$ ") {
        Some(script) => format!(
            "driver = \"raw_exec\"\nconfig {{\ncommand = \"/bin/sh\"\nargs = [\"-c\", {}]\n}}\n",
            quoted(script)
        ),
        None => format!("{line}\n"),
    };
    let once = "reschedule {\nattempts = 0\nunlimited = false\n}";
    let restart = if body.contains("restart {") { "" } else { "restart {\nattempts = 0\nmode = \"fail\"\n}" };
    match kind {
        "template" => {
            let vault =
                if ["secret", "pkiCert"].iter().any(|name| body.contains(name)) { "vault {}" } else { "" };
            let template = format!("template {{\ndestination = \"local/out\"\ndata = {}\n}}", quoted(body));
            job("task", &format!("$ true\nenv {{\nWORD = \"hi\"\nEMPTY = \"\"\n}}\n{vault}\n{template}"))
        }
        "task" => job("group", &format!("task \"main\" {{\n{body}\n}}")),
        "group" => job("job", &format!("type = \"batch\"\ngroup \"g\" {{\n{once}\n{restart}\n{body}\n}}")),
        "service" => job("job", &format!("group \"g\" {{\n{once}\n{restart}\n{body}\n}}")),
        "job" => format!("job \"case\" {{\n{}}}\n", body.lines().map(expand).collect::<String>()),
        _ => panic!("{kind:?} is not a kind of case"),
    }
}

fn answers_file(case: &Case) -> PathBuf {
    case.file.with_file_name(format!("{}.answers", case.name.split('/').next().unwrap_or_default()))
}

pub fn recorded(cases: &[Case]) -> Answers {
    let mut files: Vec<_> = cases.iter().map(answers_file).collect();
    files.dedup();
    files.iter().flat_map(|file| sections(&read(file))).collect()
}

/// Rewrites the files of answers, without those of cases that are gone.
pub fn record(cases: &[Case], answers: &Answers) {
    let mut files: BTreeMap<PathBuf, String> = BTreeMap::new();
    for case in cases {
        let own = crate::is_meant_to_differ(case).then(|| format!("{}{}", case.name, crate::OURS));
        for name in [case.name.clone()].into_iter().chain(own) {
            let section = answers.get(&name).map(|answer| format!("== {name}\n{answer}"));
            files.entry(answers_file(case)).or_default().extend(section);
        }
    }
    files.into_iter().for_each(|(file, text)| std::fs::write(file, text).expect("write the answers"));
}
